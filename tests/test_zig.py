"""A real zig as the only compiler, and as a cross compiler for Macs. `tox -e installs` has one."""

import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import uop_ir
from uop_ir import Graph, Op, Target, UOp, dtypes
from uop_render_c import render
from uop_render_c.runtime import compiler, program

pytest.importorskip("ziglang")
pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parent.parent
# For each processor: zig's flags, the target that uop finds there, and its number in a Mach-O file.
MACS = {
    "intel": ("-target x86_64-macos -march=haswell", (32, 16), 0x01000007),
    "apple": ("-target aarch64-macos", (16, 32), 0x0100000C),
}


@pytest.fixture(autouse=True)
def no_other_compiler(tmp_path, monkeypatch):
    for name in ("CC", "ZIG_GLOBAL_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("PATH", "HOME"):
        monkeypatch.setenv(name, str(tmp_path / "empty"))
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "empty").exists()  # so all of zig's cache is in ours


def uop(*words, **env):
    command = [sys.executable, "-m", "uop_ir", *words]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_trains_a_digit_classifier():
    assert "-m ziglang cc" in uop("doctor")
    assert float(re.findall(r"accuracy\D*([\d.]+)%", uop("train"))[-1]) > 90


def test_it_serves_the_runtime_lab_and_the_grader():
    labs = str(ROOT / "examples" / "labs")
    uop("check", "runtime", "my_runtime:load", "--level", "call", "--own-work", PYTHONPATH=labs)
    Path("case.uir").write_text(
        "# render\n%b = buffer 1 dtype=i32 slot=0\n%v = shrink %b 0 shape=[]\n%s = store %v 1\n"
        "%out = after %b %s\n"
    )
    uop("check", "cli", "--command", f"{sys.executable} -m uop_ir", "case.uir")


def source_for(vectors, numerics):
    """Tiles on threads, a fold, math functions and the narrow floats."""
    a, b = (UOp.param(k, dtypes.f32, (256, 256)) for k in range(2))
    wide = (256, 256, 256)
    terms = a.reshape((256, 256, 1)).expand(wide) * b.reshape((256, 1, 256)).expand(wide)
    product = terms.reduce(Op.ADD)
    results = [product, *(a.apply(op) for op in (Op.EXP, Op.SIN, Op.SQRT, Op.TANH))]
    results += [a.cast(dtypes.bf16), a.cast(dtypes.f16), b.cast(dtypes.f64).apply(Op.LOG)]
    target = Target(*vectors, threads=True, ops=render.ops | {Op.PREFETCH}, parallel_loops=True)
    graph = Graph.of([a, b], results)
    return render(*uop_ir.make_plan(graph, default_numerics=numerics, target=target)[:2])


@pytest.mark.parametrize("mac", MACS)
def test_generated_code_and_the_pool_build_for_a_mac(mac):
    flags, vectors, processor = MACS[mac]
    cc = uop_ir.c_compiler()
    sources = [source_for(vectors, numerics) for numerics in ("exact", "fast")]
    assert all("spread" in source and "vector_size" in source for source in sources)
    for source in (*sources, program._launcher_source()):
        Path("a.c").write_text(source)
        command = [*cc.command, *flags.split(), *compiler.FLAGS, "-Wall", "-Werror", "-shared"]
        command += ["a.c", "-o", "a.so", *compiler.LIBRARIES]
        subprocess.run(command, env=cc.environment() | {"ZIG_LOCAL_CACHE_DIR": "zig"}, check=True)
        assert struct.unpack_from("<II", Path("a.so").read_bytes()) == (0xFEEDFACF, processor)

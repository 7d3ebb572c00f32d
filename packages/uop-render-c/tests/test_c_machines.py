"""Code for processors that this machine need not have: NEON under an emulator, and AVX-512."""

import platform
import shutil
import subprocess

import numpy as np
import pytest
from c_plans import Builder, context, matmul
from test_c_elementwise import edges, table
from test_c_fast_math import REFERENCES, ulps
from test_c_loops import add_strides, add_transposes

from uop_ir import Context, Op, Target, c_compiler, dtypes
from uop_render_c import cpu, render
from uop_render_c.runtime import compiler as compilers

pytestmark = pytest.mark.slow

FLAGS = "-O2 -ffp-contract=off -fno-math-errno -Wall -Wextra -Werror"
MAIN = """
#include <stdio.h>
#include <stdlib.h>
int main(void) {
  size_t sizes[] = {%s}, count = sizeof sizes / sizeof *sizes;
  void *buffers[count];
  for (size_t k = 0; k < count; k++)
    if (fread(buffers[k] = malloc(sizes[k]), sizes[k], 1, stdin) != 1) return 1;
  uop_run(buffers, 0, count, 0);
  for (size_t k = 0; k < count; k++) fwrite(buffers[k], sizes[k], 1, stdout);
}
"""


def machine(vector_bytes, numerics):
    return Context(numerics, target=Target(vector_bytes, 32, threads=True, ops=render.ops))


def on_arm(folder, builder, numerics):
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("needs aarch64-linux-gnu-gcc and qemu-aarch64")
    sizes = [array.nbytes for array in builder.arrays]
    source = render(builder.plan, machine(16, numerics)) + MAIN % ", ".join(map(str, sizes))
    (folder / "a.c").write_text(source)
    command = f"aarch64-linux-gnu-gcc {FLAGS} -march=armv8.2-a+dotprod -static a.c -lm"
    subprocess.run(command.split(), cwd=folder, check=True)
    given = b"".join(array.tobytes() for array in builder.arrays)
    output = subprocess.check_output(["qemu-aarch64", "a.out"], cwd=folder, input=given)
    parts = np.split(np.frombuffer(output, np.uint8), np.cumsum(sizes)[:-1])
    return [part.view(array.dtype) for part, array in zip(parts, builder.arrays, strict=True)]


def fast_mix(lanes):
    builder = Builder()
    x = np.concatenate([edges(dtypes.f32), np.linspace(-9, 9, 1008, dtype=np.float32)])
    for name in REFERENCES:
        builder.map(name, lambda v, name=name: v.apply(Op(name)), x, lanes=lanes)
    matmul(builder, 13, 4 * lanes, 9, lanes)
    add_strides(builder)
    add_transposes(builder)
    return builder


def test_neon_has_the_interpreters_bits(tmp_path):
    builder = table(4)
    builder.compare(on_arm(tmp_path, builder, "exact"), builder.expected(context())[1])


def test_neon_fast_math_is_within_three_ulp(tmp_path):
    arrays = on_arm(tmp_path, fast_mix(4), "fast")
    for k, (name, reference) in enumerate(REFERENCES.items()):
        with np.errstate(all="ignore"):
            assert ulps(arrays[2 * k + 1], reference(arrays[2 * k].astype(float))).max() <= 3, name
    a, b, product = arrays[2 * len(REFERENCES) :][:3]
    np.testing.assert_allclose(product, (a.reshape(13, 9) @ b.reshape(9, 16)).ravel(), atol=1e-5)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_avx512_code_compiles_to_full_width(compiler):
    if platform.machine() != "x86_64" or not shutil.which(compiler):
        pytest.skip(f"needs {compiler} for x86-64")
    command = f"{compiler} {FLAGS} -march=skylake-avx512 -mprefer-vector-width=512 -S -xc - -o -"
    for builder, wanted in ((table(16), b"vpmovzxbd"), (fast_mix(16), b"vfmadd231ps")):
        source = render(builder.plan, machine(64, "fast")).encode()
        lines = subprocess.check_output(command.split(), input=source).splitlines()
        assert any(wanted in line and b"zmm" in line for line in lines)


def test_avx512_code_compiles_without_optimisation():
    if platform.machine() != "x86_64" or not shutil.which("gcc"):
        pytest.skip("needs gcc for x86-64")
    logs = Builder()
    logs.map("log", lambda v: v.apply(Op.LOG), np.arange(64, dtype=np.float32), lanes=16)
    command = ["gcc", "-O0", "-march=skylake-avx512", "-w", "-S", "-xc", "-", "-o", "-"]
    for builder in (logs, table(16)):
        source = render(builder.plan, machine(64, "exact"))
        assert "zmm" in subprocess.check_output(command, input=source, text=True)


def test_gcc_gets_the_single_instructions_of_avx512():
    if platform.machine() != "x86_64" or not shutil.which("gcc"):
        pytest.skip("needs gcc for x86-64")
    builder, x = Builder(), np.arange(64, dtype=np.float32)
    builder.map("exp", lambda v: v.apply(Op.EXP), x, lanes=16)
    builder.map("max", lambda a, b: a.apply(Op.MAX, b), x, x, lanes=16)
    builder.map("floor", lambda v: v.apply(Op.FLOOR), x, lanes=16)
    command = f"gcc {FLAGS} -march=skylake-avx512 -S -xc - -o -".split()
    source = render(builder.plan, machine(64, "fast"))
    assembly = subprocess.check_output(command, input=source, text=True)
    assert [x for x in ("vscalefps", "vrangeps", "vrndscaleps") if x not in assembly] == []


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    "processor, lanes, instructions",
    [
        ("haswell", 8, "vpmaddubsw vpmaddwd vcvtph2ps vcvtps2ph"),
        ("alderlake", 8, "vpdpwssd vpdpbusd"),
        ("skylake-avx512", 16, "vpmaddubsw vpmaddwd vcvtph2ps vcvtps2ph"),
        ("icelake-server", 16, "vpdpwssd vpdpbusd"),
    ],
)
def test_narrow_types_get_their_instructions(compiler, processor, lanes, instructions, tmp_path):
    if platform.machine() != "x86_64" or not shutil.which(compiler):
        pytest.skip(f"needs {compiler} for x86-64")
    builder, words = Builder(), np.arange(64, dtype=np.int32)
    for op in (Op.DOT_I16, Op.DOT_U8_I8, Op.DOT_SATURATING):
        builder.map(op, lambda a, b, op=op: a + a.apply(op, b), words, words, lanes=lanes)
    builder.map("unpack", lambda x: x.cast(dtypes.f32), words.astype(np.float16), lanes=lanes)
    builder.map("pack", lambda x: x.cast(dtypes.f16), words.astype(np.float32), lanes=lanes)
    (tmp_path / "a.c").write_text(render(builder.plan, machine(4 * lanes, "fast")))
    command = f"{compiler} {FLAGS} -march={processor} -mprefer-vector-width=512 -c -save-temps a.c"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    lines, register = (tmp_path / "a.s").read_text().splitlines(), "ymm" if lanes == 8 else "zmm"
    for instruction in instructions.split():
        assert any(instruction in line and register in line for line in lines), instruction


@pytest.mark.parametrize(("own", "ours"), [("", ["-mtune=skylake-avx512"]), (" -mtune=znver3", [])])
def test_gcc_is_tuned_for_avx512_unless_the_user_has_tuned_it(monkeypatch, own, ours):
    if not shutil.which("gcc") or not compilers._is_gcc(shutil.which("gcc")) or not cpu.is_x86():
        pytest.skip("needs gcc for x86-64")
    monkeypatch.setattr(cpu, "vector_unit", lambda: (64, 32))
    monkeypatch.setenv("CC", f"gcc{own}")
    flags = compilers._find.__wrapped__(c_compiler()).flags
    assert [flag for flag in flags if flag.startswith("-mtune")] == ours


def test_the_target_has_the_sizes_of_this_machines_caches(monkeypatch, tmp_path):
    described = [
        "1 Data 48K 3",
        "1 Instruction 32K 3",
        "2 Unified 2048K 00,03",
        "3 Unified 9000K ff",
    ]
    for k, words in enumerate(described):
        (folder := tmp_path / f"index{k}").mkdir()
        for name, word in zip(
            ("level", "type", "size", "shared_cpu_map"), words.split(), strict=True
        ):
            (folder / name).write_text(f"{word}\n")
    monkeypatch.setattr(cpu, "CACHES", tmp_path)
    monkeypatch.setattr(cpu, "caches", cpu.caches.__wrapped__)
    target = render.target(Context())
    assert (target.l1_bytes, target.l2_bytes) == (48 << 10, 1024 << 10)

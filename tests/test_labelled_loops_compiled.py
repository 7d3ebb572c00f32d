"""Labelled loops as C: rendered for `uir_parallel_for`, and run on our own threads."""

import ctypes
import random
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

import uop_ir
from uop_ir.cli import main

ROOT = Path(__file__).resolve().parents[1]
LOOPS = runpy.run_path(str(ROOT / "packages/uop-ir/tests/naive_loops.py"))
CC = ["cc", "-std=c11", "-pedantic-errors", "-O1", "-ffp-contract=off", "-shared", "-fPIC"]
BACKWARDS = """
int calls;
void uir_parallel_for(int32_t n, void (*body)(int32_t, void *), void *ctx) {
  for (calls++; n > 0; n--) body(n - 1, ctx);
}
"""

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler named cc")


@pytest.fixture
def uop(tmp_path, capsys):
    def run(verb, text):
        (tmp_path / "p.uir").write_text(text.replace(";", "\n"))
        return main([*verb.split(), str(tmp_path / "p.uir")]), *capsys.readouterr()

    return run


def agree(text, uop, folder):
    """Run a program in all three ways. Gives its C, and how often that asked for threads."""
    module = uop_ir.parse(text.replace(";", "\n"))
    expected, compiled, rendered = module.arrays(), module.arrays(), module.arrays()
    uop_ir.interpret(module.graph(), expected)
    with uop_ir.options(threads=3):
        uop_ir.compile(module.graph()).run(compiled)
    source = uop("render", text)[1]
    name = folder / f"kernel{len(list(folder.iterdir()))}.so"
    subprocess.run([*CC, "-xc", "-", "-o", name], input=source + BACKWARDS, text=True, check=True)
    library = ctypes.CDLL(name)
    library.kernel(*(ctypes.c_void_p(a.ctypes.data) for a in rendered))
    for arrays in (compiled, rendered):
        assert [a.tolist() for a in arrays] == [a.tolist() for a in expected], text
    return source, ctypes.c_int.in_dll(library, "calls").value


# An outer loop keeps a sum, and computes values that a thread loop of a loaded count takes from it.
NESTED = """%n = buffer 2 dtype=i32 slot=0 data=[{count} 3]; %o = buffer 40 dtype=i32 slot=1
%sum = alloc 1 dtype=i32; %own = alloc {size} dtype=i32
%nv = shrink %n 0 shape=[]; %loaded = load %nv; %count = mod %loaded 41
%dv = shrink %n 1 shape=[]; %d = load %dv; %k = range 3 axis={outer}
%sv = shrink %sum 0 shape=[]; %old = load %sv; %new = add %old %k; %keep = store %sv %new
%q = div %new %d; %t = range %count axis=thread; %at = mod %t {size}
%pv = shrink %own %at shape=[]; %zero = load %pv; %tq = add %t %q; %x = add %zero %tq
%ps = store %pv %x; %own1 = after %own %ps; %pv1 = shrink %own1 %at shape=[]; %y = load %pv1
%ov = shrink %o %t shape=[]; %was = load %ov; %z = mul %was 3; %yk = add %y %k; %w = add %z %yk
%os = store %ov %w; %et = end %os %t; %ek = end %keep %et %k
%o1 = after %o %ek; %sum1 = after %sum %ek"""


@pytest.mark.parametrize(
    ("count", "size", "outer"),
    [(40, 1, "loop"), (17, 5, "upcast"), (-4, 5, "loop"), (9, 3_000_000, "loop")],
)
def test_a_thread_loop_takes_what_it_needs_from_outside(count, size, outer, uop, tmp_path):
    text = NESTED.format(count=count, size=size, outer=outer)
    source, calls = agree(text, uop, tmp_path)
    assert calls == 3 and len(re.findall(r"\bfor\b", source)) == (outer == "loop")
    assert "uop_spread(host" in uop_ir.compile(uop_ir.parse(text.replace(";", "\n")).graph()).source


def test_a_fault_in_a_nested_thread_loop_is_reported(uop):
    text = NESTED.format(count=40, size=2, outer="loop")
    text = text.replace("add %t %q", "div %q %t") + "; %l = load %o1; %ok = assert %l %l"
    status, _, errors = uop("run --compiled", text)
    assert status == 2 and "fault in this loop: div by zero" in errors


def test_a_renderer_that_knows_no_parallel_loop_meets_none():
    module = uop_ir.parse(NESTED.format(count=9, size=2, outer="loop").replace(";", "\n"))
    plan, _, _ = uop_ir.make_plan(module.graph(), target=uop_ir.Target(threads=True))
    assert "parallel" not in uop_ir.format_plan(plan)
    expected, arrays = module.arrays(), module.arrays()
    uop_ir.interpret(module.graph(), expected)
    assert uop_ir.interpret_plan(plan, arrays) == -1 and (arrays[1] == expected[1]).all()


SCALE = """extensions 1; %b = buffer 8 dtype=f32 slot=0 data=[1.0 2.0 3.0 4.0 5.0 6.0 7.0 8.0]
%n = buffer 1 dtype=i32 slot=1 data=[5]; %nv = shrink %n 0 shape=[]; %l = load %nv; %m = mod %l 9
%i = range {}; %v = shrink %b %i shape=[]; %x = load %v; %y = mul %x %x; %z = add %y 1.0
%s = store %v %z; %e = end %s %i; %b1 = after %b %e"""


@pytest.mark.parametrize(
    ("label", "shown"),
    [
        ("axis=upcast", "unroll"),
        ("axis=thread", "thread"),
        *((f"kind={kind}", kind) for kind in ("unroll", "vector", "thread")),
    ],
)
def test_a_label_reaches_the_plan(label, shown, uop, tmp_path):
    text = SCALE.format(f"8 {label}")
    assert f"in {shown}(8)" in uop("kernelize", text)[1]
    assert agree(text, uop, tmp_path)[1] == (label == "axis=thread")
    assert ("warning" in uop("render", text)[2]) == (label in ("kind=vector", "kind=thread"))


@pytest.mark.parametrize(("count", "flops"), [("8", 16), ("%m", 10), ("%m axis=thread", 10)])
def test_bench_counts_the_float_ops_of_a_hand_written_loop(count, flops, uop, monkeypatch):
    def profile(self, buffers):
        return [uop_ir.KernelTime(kernel, 1e-9) for kernel in self.plan.kernels]

    monkeypatch.setattr(uop_ir.Compiled, "profile", profile)
    assert re.search(rf"l_\d+ .* {flops}\.00 GFLOP/s", uop("bench", SCALE.format(count))[1])


def test_upcast_loops_that_write_out_too_much_are_refused_at_once_by_render_alone(uop):
    ranges = "".join(
        f"%i{k} = range 32 axis=upcast; %x{k + 1} = add %x{k} %i{k};" for k in range(6)
    )
    ends = "".join(f"%e{k + 1} = end %e{k} %i{k};" for k in range(6))
    text = f"%b = buffer 1 dtype=i32 slot=0; %x0 = const 0; {ranges} %v = shrink %b 0 shape=[];"
    text += f"%e0 = store %v %x6; {ends} %b1 = after %b %e6"
    status, _, errors = uop("render", text)
    assert status == 2 and "at most 100000 statements" in errors
    assert uop("kernelize", text)[1].count("unroll(32)") == 3


@pytest.mark.slow
def test_labels_change_no_result_of_a_random_program(uop, tmp_path):
    def label(found):
        return f"{found[0]} {dice.choice(['axis=upcast', 'kind=vector', 'kind=thread'])}"

    tried = 0
    for seed in range(60):
        dice, plain = random.Random(seed), LOOPS["random_program"](seed)
        text = "extensions 1\n" + re.sub(r"(?m)range [123]$", label, plain)
        try:
            module = uop_ir.parse(text)
            expected = LOOPS["Naive"](plain).outputs()
        except (uop_ir.ParseError, LOOPS["Fault"]):
            continue
        uop_ir.interpret(module.graph(), arrays := module.arrays())
        assert [array.tolist() for array in arrays] == expected, text
        if " axis=" in text and tried < 12:
            tried += 1
            agree(text, uop, tmp_path)
    assert tried == 12


# Each of 3 steps updates a row of totals, which are then copied out.
TOTALS = """%x = buffer 64 dtype=f32 slot=0 data=[{data}]; %o = buffer 64 dtype=f32 slot=1
%acc = alloc 64 dtype=f32; %row = range 1; %k = range 3; %j = range {count} axis=upcast
%next = add %j 1; %twice = mul %j 2; %kj = add %k %j; %at = add %kj %row
%xv = shrink %x %at shape=[]; %term = load %xv
%from = shrink %acc %{read} shape=[]; %old = load %from; %half = mul %old 0.3
%new = add %half %term; %to = shrink %acc %{written} shape=[]; %s = store %to %new
%ej = end %s %j; %ek = end %ej %k; %acc1 = after %acc %ek
%c = range 64; %cv = shrink %acc1 %c shape=[]; %total = load %cv; %ov = shrink %o %c shape=[]
%copy = store %ov %total; %ec = end %copy %c; %e = end %ek %ec %row; %o1 = after %o %e"""


@pytest.mark.parametrize(
    ("count", "read", "written", "lanes"),
    [
        (4, "j", "j", 4),
        (6, "kj", "kj", 2),
        (32, "next", "next", 4),
        (7, "j", "j", None),
        (8, "j", "next", None),
        (8, "kj", "j", None),
        (8, "twice", "twice", None),
    ],
)
def test_upcast_totals_become_vectors_if_each_count_has_its_own(count, read, written, lanes):
    data = " ".join(str(k / 7) for k in range(64))
    text = TOTALS.format(data=data, count=count, read=read, written=written)
    module = uop_ir.parse(text.replace(";", "\n"))
    plan = uop_ir.make_plan(module.graph(), target=uop_ir.Target(vector_bytes=16))[0]
    assert re.findall(r"vector\((\d+)\)", uop_ir.format_plan(plan)) == [str(lanes)] * bool(lanes)
    uop_ir.interpret(module.graph(), expected := module.arrays())
    uop_ir.compile(module.graph()).run(compiled := module.arrays())
    assert compiled[1].tobytes() == expected[1].tobytes()

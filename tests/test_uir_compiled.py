"""The verbs that compile a .uir program: render, run --compiled, kernelize and bench."""

import ctypes
import random
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import uop_ir
from uop_ir.cli import main

ROOT = Path(__file__).resolve().parents[1]
LOOPS = runpy.run_path(str(ROOT / "packages/uop-ir/tests/naive_loops.py"))
CC = ["cc", "-std=c11", "-pedantic-errors", "-O2", "-ffp-contract=off", "-shared", "-fPIC"]

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler named cc")


@pytest.fixture
def uop(tmp_path, capsys):
    def run(*argv, program):
        path = program if isinstance(program, Path) else tmp_path / "program.uir"
        if path is not program:
            path.write_text(program.replace(";", "\n"))
        return main([*argv, str(path)]), *capsys.readouterr()

    return run


def run_rendered(source, arrays, folder):
    (folder / "kernel.c").write_text(source)
    subprocess.run([*CC, folder / "kernel.c", "-o", folder / "kernel.so", "-lm"], check=True)
    ctypes.CDLL(folder / "kernel.so").kernel(*(ctypes.c_void_p(a.ctypes.data) for a in arrays))
    return [array.tolist() for array in arrays]


def interpreted(module):
    arrays = module.arrays()
    uop_ir.interpret(module.graph(), arrays)
    return [array.tolist() for array in arrays]


def numbers(count):
    return " ".join(str(k * 7 % 11) for k in range(count))


def pair(size):
    return (
        f"%a = buffer {size} dtype=i32 slot=3 data=[{numbers(size)}];"
        f"%b = buffer {size} dtype=i32 slot=8; %a0 = shrink %a 0 shape=[]; %k = load %a0;"
    )


def into_b(value):
    return f"%store = store %b {value}; %b1 = after %b %store"


WITHOUT_FOR = {
    "nothing": "",
    "copy": pair(32) + "%x = load %a;" + into_b("%x"),
    "stack": pair(32) + f"%x = stack {numbers(31)} %k;" + into_b("%x"),
    "repeated": pair(32) + f"%x = stack {'%k ' * 32};" + into_b("%x"),
    "zeros": pair(32) + "%z = alloc 32 dtype=i32; %x = load %z;" + into_b("%x"),
    "detach_scalar": pair(1) + "%d = detach %k; %x = stack %d;" + into_b("%x"),
    "overlap": pair(33) + "%v = shrink %a 0 shape=[32]; %w = shrink %a 1 shape=[32]; %x = load %v;"
    "%s = store %w %x; %a1 = after %a %s",
    "swap": pair(32)
    + "%x = load %a; %y = load %b; %s = store %a %y; %a1 = after %a %s;"
    + into_b("%x"),
    "big_scratch": pair(1) + "%t = alloc 100000 dtype=i32; %v = shrink %t 99999 shape=[];"
    "%s = store %v %k; %t1 = after %t %s; %w = shrink %t1 99999 shape=[1]; %x = load %w;"
    + into_b("%x"),
    "call": pair(2) + "%p = param 0 dtype=i32 shape=[2]; %e = index %p 1; %f = stack %e %e;"
    "%l = load %a; %x = call %f %l;" + into_b("%x"),
    "math": pair(1) + "%f = cast %k dtype=f32; %e = exp %f; %r = sqrt %e; %s = sin %r;"
    "%l = log %s; %w = floor %l; %g = gradient %w %f; %h = gradient %l %f; %y = add %g %h;"
    "%bits = bitcast %y dtype=i32; %x = stack %bits;" + into_b("%x"),
    "wrapping_chain": pair(1)
    + "%v0 = add %k 2147483647;"
    + "".join(
        f"%p{k} = mul %v{k} -3; %q{k} = add %p{k} {k}; %v{k + 1} = mul %q{k} 5;" for k in range(400)
    )
    + "%x = stack %v400;"
    + into_b("%x"),
    "many_copies": "".join(
        f"%m{k} = buffer 32 dtype=i32 slot={k} data=[{k} {numbers(31)}];" for k in range(9)
    )
    + "".join(
        f"%x{k} = load %m{k}; %s{k} = store %m{k + 1} %x{k}; %n{k} = after %m{k + 1} %s{k};"
        for k in range(8)
    ),
}
WITH_FOR = {
    "long_copy": pair(5000) + "%x = load %a;" + into_b("%x"),
    "long_stack": pair(2000) + f"%x = stack {numbers(1000)} %k {numbers(999)};" + into_b("%x"),
    "tables": pair(40) + f"%f = stack {'nan -0.0 1e-45 -inf 0.1 ' * 8};"
    f"%i = stack {'-2147483648 7 ' * 20}; %c = stack {'true false false true ' * 10};"
    "%bits = bitcast %f dtype=i32; %x = where %c %bits %i;" + into_b("%x"),
    "many_steps": pair(64)
    + "%w0 = load %a;"
    + "".join(
        f"%m{k} = reshape %w{k} shape=[8 8]; %p{k} = matmul %m{k} %m{k};"
        f"%t{k} = reduce %p{k} op=add pop=2; %e{k} = expand %t{k} shape=[8 8];"
        f"%d{k} = xor %p{k} %e{k}; %w{k + 1} = reshape %d{k} shape=[64];"
        for k in range(60)
    )
    + into_b("%w60"),
    "long_loop": pair(4096) + "%x = load %a; %i = range 4096; %j = sub 4095 %i; %e = index %x %j;"
    "%v = shrink %a %i shape=[]; %s = store %v %e; %l = end %s %i; %a1 = after %a %l",
    "value_and_memory": pair(4) + "%x = load %a; %i = range 4; %e = index %x %i;"
    "%v = shrink %a %i shape=[]; %y = load %v; %z = mul %e %y; %w = shrink %b %i shape=[];"
    "%s = store %w %z; %l = end %s %i; %b1 = after %b %l",
    "old_value": pair(4) + "%x = load %a; %pin = detach %x; %i = range 4; %j = sub 3 %i;"
    "%e = index %x %j; %v = shrink %a %i shape=[]; %s = store %v %e; %l = end %s %i;"
    "%a1 = after %a %l",
    "overwritten_count": pair(4) + "%v = shrink %a 1 shape=[]; %n = load %v; %i = range %n;"
    "%y = add %n %i; %s = store %v %y; %l = end %s %i; %a1 = after %a %l",
    # Once `mul %new 0` is simplified away, nothing says that the loop writes %t.
    "dropped_version": pair(1) + "%t = alloc 1 dtype=i32; %t0 = shrink %t 0 shape=[];"
    "%i = range 3; %s = store %t0 %i; %u = store %a0 %i; %l = end %s %u %i; %t1 = after %t %l;"
    "%a1 = after %a %l; %tl = load %t1; %new = index %tl 0; %al = load %a1; %two = index %al 0;"
    "%zero = mul %new 0; %y = add %two %zero; %old = load %t0; %z = add %y %old; %x = stack %z;"
    + into_b("%x"),
    "math_matmul": pair(4096) + "%l = load %a; %f = cast %l dtype=f32;"
    "%m = reshape %f shape=[64 64]; %s = sin %m; %r = sqrt %m; %p = matmul %s %r; %q = exp %s;"
    "%y = matmul %p %q; %t = reduce %y op=add pop=2; %g = gradient %t %s;"
    "%bits = bitcast %g dtype=i32; %x = reshape %bits shape=[4096];" + into_b("%x"),
}


@pytest.mark.parametrize("name", [*WITHOUT_FOR, *WITH_FOR])
def test_rendered_c_is_small_plain_and_right(uop, tmp_path, name):
    program = (WITHOUT_FOR | WITH_FOR)[name]
    status, source, err = uop("render", program=program)
    assert (status, err) == (0, "") and len(source) <= 20_000
    code = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", source)
    assert not re.search(r"\b(while|do|goto)\b", code)
    assert name in WITH_FOR or not re.search(r"\bfor\b", code)
    module = uop_ir.parse(program.replace(";", "\n"))
    assert run_rendered(source, module.arrays(), tmp_path) == interpreted(module)


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 80), marks=pytest.mark.slow)])
def test_compiled_loops_agree_with_a_naive_evaluator(seeds):
    compared = 0
    for text in map(LOOPS["random_program"], seeds):
        try:
            module = uop_ir.parse(text)
        except uop_ir.ParseError:
            continue
        compiled, arrays = uop_ir.compile(module.graph()), module.arrays()
        try:
            expected = LOOPS["Naive"](text).outputs()
        except LOOPS["Fault"]:
            with pytest.raises(uop_ir.FaultError):
                compiled.run(arrays)
        else:
            compiled.run(arrays)
            assert [array.tolist() for array in arrays] == expected, text
            compared += 1
    assert compared > len(seeds) // 3


@pytest.mark.parametrize(
    ("program", "status", "start"),
    [
        ("%t = assert %k 0; %u = assert %k 1; %d = div 1 %k; %v = assert %d 0", 1, "%u"),
        ("%t = assert %k 0; %d = div 1 %k; %v = assert %d 0; %u = assert %k 1", 2, ":6:7: fault"),
        ("%d = mod 1 %k; %c = call 1 %d; %t = assert %c 1", 2, ":5:6: fault"),
        ("%d = shl 1 32; %w = where true 1 %d; %t = assert %w 1", 2, ":5:6: fault"),
        (
            "%s = store %a0 5; %a1 = after %a %s; %x = load %a1; %y = stack 6; %t = assert %x %y;"
            "%d = div 1 %k; %o = mul %d 0; %v = shrink %a %o shape=[]; %z = load %v;"
            "%u = assert %z 0",
            1,
            "%t",
        ),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--compiled"]])
def test_the_first_verdict_wins(uop, flags, program, status, start):
    found, _, err = uop("run", *flags, program=pair(1) + program)
    assert found == status and start in err.splitlines()[0]


SQUARE = pair(64) + "%l = load %a; %m = reshape %l shape=[8 8]; %p = matmul %m %m;"
SQUARE += "%x = reshape %p shape=[64];" + into_b("%x")


def test_compiled_code_prints_and_explains_as_the_interpreter_does(uop):
    flags, program = ["--print", "%p", "--explain"], SQUARE + "; %t = assert %x %l"
    result = uop("run", *flags, program=program)
    assert result == uop("run", "--compiled", *flags, program=program)
    assert result[0] == 1 and "i32[8 8]" in result[1] and "differ" in result[2]


def test_kernelize_prints_the_plan_and_bench_times_it(uop):
    plan, _, _ = uop_ir.make_plan(uop_ir.parse(SQUARE.replace(";", "\n")).graph())
    assert uop("kernelize", program=SQUARE) == (0, uop_ir.format_plan(plan), "")
    status, table, _ = uop("bench", "--repeats", "2", program=SQUARE)
    rows = re.findall(r"(?m)^ +\d+ (\w+) +[\d.]+ ms +[\d.]+ GFLOP/s", table)
    assert status == 0 and rows == [kernel.name for kernel in plan.kernels]


@pytest.mark.slow
def test_the_lab_program_gets_864_right_three_ways(uop, tmp_path):
    path = runpy.run_path(str(ROOT / "examples/mnist_uir.py"))["write_lab"](tmp_path)
    for flags in ([], ["--compiled"]):
        assert uop("run", *flags, "--print", "%right", program=path) == (
            0,
            "%right: i32 = 864\n",
            "",
        )
    source, text = uop("render", program=path)[1], path.read_text()
    assert len(source) < 100_000 and "# time: 10\n# max_bytes: 100000\n" in text
    module = uop_ir.parse(text, path=path)
    *_, weights, score = run_rendered(source, module.arrays(), tmp_path)
    assert score == [864]
    assert np.float32(weights).tobytes() == np.float32(interpreted(module)[4]).tobytes()


@pytest.mark.parametrize("flags", [[], ["--compiled"]])
def test_checks_and_guards_are_faults_whatever_their_kind(uop, flags):
    head = "extensions 1;" + pair(4) + "%t = assert %k 0; %ok = cmplt %k {};"
    words = 'kind=assert message="too big"'
    for tail in (
        f"%c = check %ok code=0 {words}",
        f"%g = guard %k %ok {words}; %u = assert %g 0",
        "%i = range 4; %v = shrink %b %i shape=[]; %s = store %v %i; %low = cmplt %i 9;"
        f"%both = and %low %ok; %c = check %both code=0 {words}; %e = end %s %c %i;"
        "%b1 = after %b %e",
    ):
        assert uop("run", *flags, program=head.format(1) + tail) == (0, "", "")
        status, _, err = uop("run", *flags, program=head.format(0) + tail)
        assert status == 2 and "too big" in err.splitlines()[0]


def test_a_tensors_graph_prints_and_runs(uop):
    from uop_tensor import Tensor

    rng = np.random.default_rng(0)
    x = Tensor(rng.standard_normal((2, 1, 4, 4), np.float32))
    w = Tensor(rng.standard_normal((3, 1, 3, 3), np.float32), requires_grad=True)
    logits = x.conv2d(w, padding=1).gelu().max_pool2d().flatten(1)
    logits.cross_entropy(Tensor([1, 7])).backward([w])
    text = uop_ir.format_uir(w.grad.uop)
    back = uop_ir.parse(text)["out"]
    assert text.startswith("extensions 1\n") and uop_ir.format_uir(back) == text
    assert np.array_equal(*uop_ir.evaluate([back, w.grad.uop]))


def test_the_references_examples_do_what_it_says(uop):
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / "docs/uir.md").read_text("utf-8"))
    programs = [text for _, text in blocks if re.match(r"(extensions 1\n)?%(?!name)", text)]
    assert len(programs) == 6
    for program in programs:
        assert uop("run", program=program) == (0, "", "")
        for name, value in re.findall(r"(?m)^(%\w+) .*# (\[.*\])$", program):
            assert uop("run", "--print", name, program=program)[1].endswith(f" = {value}\n")
    [code] = [text for language, text in blocks if language == "python"]
    exec(code, {})


def random_short_vectors(seed):
    """Scalar arithmetic, and vectors of up to 32 that are stacked, indexed, loaded and stored."""
    rng, rows = random.Random(seed), []

    def line(text):
        rows.append(f"%{len(rows)} = {text}")
        return f"%{len(rows) - 1}"

    def offset(count):
        computed = line(f"mod {line(f'max {rng.choice(scalars)} 0')} {count}")
        return rng.choice([computed, rng.randrange(count)])

    def view(k, size):
        return line(f"shrink {versions[k]} {offset(41 - size)} shape=[{size}]")

    versions = [line(f"buffer 40 dtype=i32 slot={k} data=[{numbers(40)}]") for k in range(2)]
    versions.append(line("alloc 40 dtype=i32"))
    scalars, vectors = [line(f"load {line(f'shrink {versions[0]} 1 shape=[]')}")], []
    for _ in range(14):
        k, size, choice = rng.randrange(3), rng.choice([1, 2, 7, 16, 32]), rng.randrange(6)
        if choice == 0 or not vectors:
            vectors.append((line(f"load {view(k, size)}"), size))
        elif choice == 1:
            vectors.append((line("stack " + " ".join(rng.choices([*scalars, "3"], k=size))), size))
        elif choice == 2:
            vector, size = rng.choice(vectors)
            element = line(f"index {vector} {offset(size)}")
            scalars.append(line(f"add {element} {rng.choice(scalars)}"))
        else:
            vector, size = rng.choice(vectors)
            versions[k] = line(f"after {versions[k]} {line(f'store {view(k, size)} {vector}')}")
    return "\n".join(rows)


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 60), marks=pytest.mark.slow)])
def test_short_vectors_are_written_out_within_the_size_limit(uop, tmp_path_factory, seeds):
    for program in map(random_short_vectors, seeds):
        status, source, err = uop("render", program=program)
        assert (status, err) == (0, ""), program
        assert len(source) <= 20_000 and not re.search(r"\bfor \(", source), program
        module, folder = uop_ir.parse(program), tmp_path_factory.mktemp("short")
        assert run_rendered(source, module.arrays(), folder) == interpreted(module), program

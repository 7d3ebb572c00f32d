"""The `uop` command, with the verbs that need no other package."""

import importlib.metadata
import io
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import pytest

from uop_ir import UopError
from uop_ir.cli import main


@pytest.fixture
def uop(capsys, monkeypatch):
    def run(*argv, program=""):
        stdin = io.BytesIO(program.replace(";", "\n").encode())
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=stdin))
        return main(argv), *capsys.readouterr()

    return run


def test_the_first_assert_that_fails_is_the_only_line(uop):
    program = "%a = assert 1 1; %b = assert 1 2; %same = assert 1 2; %d = div 1 0; %c = assert %d 0"
    assert uop("run", "-", program=program) == (1, "", "assert failed: %b\n")
    assert uop("run", "-", program="%a = assert 1 1") == (0, "", "")


def test_the_whole_file_is_checked_before_any_assert(uop):
    status, _, err = uop("run", "-", program="%t = assert 1 2;%a = add 1 2.0")
    assert status == 2 and err.startswith("invalid: <stdin>:2:6: add: expected")


def test_a_fault_is_reported_at_its_line(uop):
    program = "%a = div 4 2;%b = shl %a 1;%c = mod %b 0;%d = div %c 0;%t = assert %d 0"
    status, _, err = uop("run", "-", program=program)
    assert status == 2 and err.startswith("invalid: <stdin>:3:6: fault: ")
    assert "%c = mod %b 0" in err


def test_explain_shows_the_first_difference_and_its_bits(uop):
    program = "%a = stack nan 0.0 1.0 5.0; %b = stack nan -0.0 1.0000001 6.0; %t = assert %a %b"
    status, _, err = uop("run", "--explain", "-", program=program)
    assert status == 1
    assert [" ".join(line.split()) for line in err.splitlines()] == [
        "assert failed: %t",
        "2 of 4 elements differ, first at [2]",
        "left: 1.0 0x3f800000",
        "right: 1.0000001 0x3f800001",
    ]


def test_print_shows_values_and_memory(uop):
    program = "%m = buffer 2 dtype=bool slot=0; %r = stack 0.1 -0.0; %a = stack %r %r; %n = const 3"
    flags = ["--print", "%a", "--print", "m", "--print", "%n"]
    expected = "%a: f32[2 2] = [[0.1 -0.0]\n                [0.1 -0.0]]\n"
    expected += "%m: bool[2] = [false false]\n%n: i32 = 3\n"
    assert uop("run", *flags, "-", program=program) == (0, expected, "")
    assert uop("run", *flags, "-", program=program + "; %t = assert 1 2")[:2] == (1, expected)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("%totl", "did you mean `%total`"), ("%s", "effect"), ("%i", "a loop"), ("%x", "a loop")],
)
def test_print_refuses_what_has_no_one_value(uop, name, reason):
    program = """%total = alloc 1 dtype=i32; %v = shrink %total 0 shape=[]; %x = load %v
    %i = range 3; %y = add %x %i; %s = store %v %y; %e = end %s %i; %m = after %total %e"""
    status, _, err = uop("run", "--print", name, "-", program=program)
    assert status == 2 and reason in err


def test_a_verdict_does_not_depend_on_the_numerics_setting(uop, monkeypatch):
    monkeypatch.setenv("UOP_NUMERICS", "fast")
    row = "%a = stack 16777216.0" + " 1.0" * 300
    assert (
        uop("run", "-", program=f"{row}; %s = reduce %a op=add; %t = assert %s 16777216.0")[0] == 0
    )


def test_simplify_prints_a_program(uop):
    program = "%x = param 1 dtype=f32; %a = add %x -0.0; %out = mul %a 0.0"
    assert uop("simplify", "-", program=program)[:2] == (
        0,
        "%0 = param 1 dtype=f32\n%out = mul %0 0.0\n",
    )
    assert uop("simplify", "-", program="%out = add 1 2")[1] == "%out = const 3\n"
    status, _, err = uop("simplify", "-", program="%a = add 1 2")
    assert status == 2 and err.startswith("invalid:") and "`%out`" in err


def test_simplify_keeps_what_memory_and_loops_compute(uop):
    program = """%b = buffer 1 dtype=i32 slot=0 data=[10]; %v = shrink %b 0 shape=[]; %x = load %v
    %i = range 3; %z = mul %i 0; %xz = add %x %z; %y = add %xz 1; %s = store %v %y
    %e = end %s %i; %b1 = after %b %e; %out = load %b1"""
    simpler = uop("simplify", "-", program=program)[1]
    assert uop("run", "--print", "%out", "-", program=simpler)[1] == "%out: i32[1] = [13]\n"


@pytest.mark.parametrize("verb", ["run", "simplify", "render", "kernelize", "bench"])
def test_each_help_has_an_example(uop, verb):
    status, out, _ = uop(verb, "--help")
    assert status == 0 and "example" in out and f"uop {verb} " in out.partition("example")[2]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["rnu"], "did you mean `uop run`"),
        (["p.uir"], "`uop run p.uir`"),
        (["run"], "FILE"),
        (["run", "no such.uir"], "no such.uir: No such file"),
        (["run", "."], "directory"),
        (["bench", "--repeats", "0", "-"], "1 or more"),
        (["bench", "-"], "writes no buffer"),
    ],
)
def test_a_mistake_gets_a_message(uop, argv, message):
    status, out, err = uop(*argv)
    assert (status, out) == (2, "") and message in err


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (UopError("no such data"), (2, "", "uop: no such data\n")),
        (MemoryError(), (2, "", "uop: out of memory\n")),
        (KeyboardInterrupt(), (130, "", "")),
    ],
)
def test_another_package_adds_a_verb(uop, monkeypatch, outcome, expected):
    def run(args):
        assert args.loudly
        raise outcome

    verb = ModuleType("greeting_verb", "Say hello.\n\nMore words.")
    verb.add_arguments = lambda parser: parser.add_argument("--loudly", action="store_true")
    verb.run = run
    entries = [SimpleNamespace(name="greet", module="greeting_verb")]
    entries.append(SimpleNamespace(name="broken", module="a_module_that_is_not_there"))
    monkeypatch.setitem(sys.modules, "greeting_verb", verb)
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: entries)
    assert uop("greet", "--loudly") == expected
    overview = uop("--help")[1]
    assert "greet      Say hello.\n" in overview and "cannot be loaded" in overview


def test_version(uop):
    status, out, _ = uop("--version")
    assert status == 0 and out.startswith("uop-ir ")


def test_run_imports_no_other_stage():
    code = "import sys, uop_ir.cli; assert uop_ir.cli.main(['run', '-']) == 0; print(*sys.modules)"
    program = "%a = add 1.0 2.0\n%b = exp %a\n%g = gradient %b %a\n%t = assert %g %g"
    done = subprocess.run(
        [sys.executable, "-c", code], input=program, capture_output=True, text=True, check=True
    )
    heavy = {"requests", "uop_kernelize", "uop_render_c", "uop_tensor", "uop_data", "ml_dtypes"}
    assert heavy.isdisjoint(done.stdout.split())
    assert {"uop_ir.driver.pipeline", "importlib.metadata"}.isdisjoint(done.stdout.split())


def test_doubling_chains_share_their_work(uop):
    rows = ["%0 = const 1", "%f0 = param 0 dtype=i32"]
    for k in range(300):
        rows += [f"%{k + 1} = add %{k} %{k}", f"%c{k} = call %f{k} %f0"]
        rows.append(f"%f{k + 1} = add %c{k} %c{k}")
    rows += ["%r = call %f300 1", "%t = assert %r %300", "%u = assert %r 0"]
    assert uop("run", "-", program=";".join(rows)) == (0, "", "")


@pytest.mark.slow
def test_a_chain_of_100_000_lines(uop):
    steps = [f"%{k + 1} = add %{k} 1" for k in range(100_000)]
    program = ";".join(["%0 = const 0", *steps, "%t = assert %100000 100001"])
    assert uop("run", "-", program=program) == (1, "", "assert failed: %t\n")
    program = ";".join(["%0 = param 0 dtype=i32", *steps, "%out = stage %100000"])
    simpler = uop("simplify", "-", program=program)[1]
    assert uop("run", "-", program=simpler + "%r = call %out 5; %t = assert %r 100005")[0] == 0

"""`uop check` and `uop lab`: whatever a student's code does, the run ends in a useful report."""

import json
import os
import select
import shlex
import signal
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from uop_ir import parse
from uop_ir.cli import main
from uop_ir.course.grader.cases import case, floats
from uop_ir.course.grader.levels import choose_levels
from uop_ir.course.grader.listing import joined, read, with_buffers, write
from uop_ir.course.lab import FUNCTIONS


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(capsys, *words):
    status = main(["check", *words, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert status == (0 if report["ok"] else 1)
    return report["levels"]


def expander_whose_floor(does):
    Path("theirs.py").write_text(
        "import ctypes, os, sys\nfrom uop_ir.expander import expander\n"
        "def expand(name, operands, context):\n    if name == 'floor':\n"
        f"{textwrap.indent(does, ' ' * 8)}\n    return expander(name, operands, context)\n"
    )
    return "theirs:expand"


def test_the_module_in_this_folder_is_graded_and_not_an_installed_one(capsys, monkeypatch):
    Path("installed").mkdir()
    Path("installed/theirs.py").write_text("from uop_ir.expander import expander as expand")
    monkeypatch.syspath_prepend(Path("installed").absolute())
    step = ["--level", "floor", "--random", "0"]
    Path("theirs").mkdir()
    assert check(capsys, "expander", "theirs:expand", *step)[0]["ok"]
    assert not check(capsys, "expander", expander_whose_floor("1 / 0"), *step)[0]["ok"]


@pytest.mark.parametrize(
    ("does", "kind", "said"),
    [
        ("print('got here'); 1 / 0", "error", "got here"),
        ("1 / 0", "error", 'theirs.py", line 5'),
        ("sys.exit(0)", "error", "SystemExit"),
        ("input()", "error", "EOFError"),
        ("return operands[0] + operands[0].lt(0)", "error", "expected operands of one dtype"),
        ("return 3", "error", "the expander theirs:expand broke a rule"),
        ("return None", "unfinished", "None for `floor`"),
        ("os._exit(0)", "crash", "exit status 0"),
        ("ctypes.string_at(0)", "crash", 'theirs.py", line 5'),
        ("while True: pass", "hang", 'theirs.py", line 5'),
    ],
)
def test_an_accident_is_a_failed_case_and_the_run_goes_on(does, kind, said, capsys):
    limit = ["--timeout", "4"] * (kind == "hang")
    steps = ["--level", "floor", "--level", "5", "--random", "0", *limit]
    broken, later = check(capsys, "expander", expander_whose_floor(does), *steps)
    [failure] = broken["failures"]
    assert failure["kind"] == kind
    assert said in failure["message"] + failure["detail"]
    assert "floor" in Path(failure["file"]).read_text()
    assert (later["name"], later["ok"]) == ("sqrt", True)


def test_a_hung_stage_does_not_outlive_a_grader_that_is_killed():
    os.mkfifo("alive")  # it reads as ended once the process that writes to it is gone
    spec = expander_whose_floor(
        "os.write(os.open('alive', os.O_WRONLY), b'%d' % os.getpid())\nwhile True: pass"
    )
    command = [sys.executable, "-m", "uop_ir", "check", "expander", spec, "--level", "floor"]
    with subprocess.Popen(command) as grader, open("alive", "rb", buffering=0) as alive:
        worker = int(alive.read(20))
        grader.kill()
        if not select.select([alive], [], [], 20)[0]:
            os.kill(worker, signal.SIGKILL)
            pytest.fail("the stage is still running")


def test_a_failure_shows_only_what_its_own_case_printed(capsys):
    spec = expander_whose_floor("print('got here'); return operands[0]")
    [level] = check(capsys, "expander", spec, "--level", "floor", "--random", "0")
    heading, *lines = level["failures"][0]["detail"].splitlines()
    assert (heading, set(lines)) == ("its output:", {"got here"})


@pytest.mark.parametrize("source", ["def expand(:", "import os; os.abort()", "expand = 3"])
def test_a_stage_that_cannot_be_loaded_fails_every_level(source, capsys):
    Path("theirs.py").write_text(source)
    levels = check(capsys, "expander", "theirs:expand", "--random", "0")
    assert [level["ok"] for level in levels] == [False] * len(choose_levels("expander"))


def test_other_stages_in_the_environment_are_shut_out(capsys, monkeypatch):
    for name in ("AUTODIFF", "SIMPLIFIER", "KERNELIZER"):
        monkeypatch.setenv(f"UOP_{name}", "nowhere:nothing")
    monkeypatch.setenv("UOP_NUMERICS", "fast")
    assert check(capsys, "expander", "--level", "sugar")[0]["ok"]
    assert not Path("uop-failures").exists()


def test_junit_and_json_files(capsys):
    spec = expander_whose_floor("print('\\x1b<&'); return operands[0]")
    files = ["--junit", "r.xml", "--json", "r.json", "--out", "a b"]
    assert main(["check", "expander", spec, "--level", "2", "--level", "sqrt", *files]) == 1
    assert "--case 'a b/expander-floor.uir'" in capsys.readouterr().out
    [suite] = ElementTree.parse("r.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "<&" in suite.find("testcase/failure").text
    assert json.loads(Path("r.json").read_text())["ok"] is False


def test_a_reproducer_passes_once_the_stage_is_mended(capsys):
    [level] = check(capsys, "expander", expander_whose_floor("return operands[0]"), "--level", "2")
    again = shlex.split(level["failures"][0]["command"])[2:]
    assert not check(capsys, *again)[0]["ok"]
    expander_whose_floor("pass")
    assert check(capsys, *again)[0]["ok"]


def test_a_simplifier_that_does_nothing_is_right_but_over_the_limit(capsys):
    Path("theirs.py").write_text("def simplify(roots, context): return roots")
    [level] = check(capsys, "simplifier", "theirs:simplify", "--level", "1")
    assert level["failures"][0]["kind"] == "limit"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("check expander --level 99", "1 sugar, 2 floor"),
        ("check expander nobody", "no expander is registered"),
        ("check expander --case none.uir", "none.uir"),
        ("check expander --case empty.uir", "no result"),
        ("check expander --timeout 0", "positive"),
        ("check expander --junit no/where.xml", "cannot write"),
        ("check expander --json nobody", "no expander is registered"),
        ("check cli --command true", "expected a folder"),
        ("check cli --command no-such-program .", "no such program"),
        ("check cli --command true nowhere", "found none"),
        ("lab new expander .", "in the way"),
        ("lab new expander lab --name json", "taken"),
        ("lab new expander lab --name a-b", "lower case"),
    ],
)
def test_a_mistake_in_the_command(words, said, capsys):
    Path("empty.uir").touch()
    assert main(words.split()) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_scaffold_has_its_entry_point_and_every_step(kind):
    assert main(["lab", "new", kind, "a/lab", "--name", "mine"]) == 0
    project = tomllib.loads(Path("a/lab/pyproject.toml").read_text())["project"]
    if kind == "scheduler":
        pytest.importorskip("uop_kernelize", reason="its skeleton imports the records")
    names = {}
    exec(Path("a/lab/mine.py").read_text(), names)
    assert callable(names[project["entry-points"][f"uop.{kind}"]["mine"].removeprefix("mine:")])
    for step, level in choose_levels(kind):
        assert f"### {step}. {level.name}" in Path("a/lab/README.md").read_text()
        assert f'"{level.name}"' in Path("a/lab/tests/test_steps.py").read_text()


def test_a_seed_gives_the_same_programs_and_another_seed_others():
    [(_, level)] = choose_levels("autodiff", ["movement"])
    assert level.cases(1, 3) == level.cases(1, 3) != level.cases(2, 3)


def test_listings_survive_writing_joining_and_buffers():
    listing = case("add x (mul x ~2.0)", x=floats(2, 2)).listing
    assert read(write(listing)) == listing
    module = parse(write(joined([with_buffers(listing)] * 2), extended=False))
    assert [b.arg for b in module.buffers] == [0, 1]
    assert module["out_0"].shape == module["out_1"].shape == (2, 2)


SIMPLIFY = "# simplify: max_ops=1\n%x = param 0 dtype=f32\n%a = add %x 0.0\n%out = mul %a 1.0\n"
RENDER = "# render\n%b = buffer 2 dtype=i32 slot=0\n%v = shrink %b 1 shape=[]\n%s = store %v 5\n"
RENDER += "%c = after %b %s\n"
KERNEL = "#include <stdint.h>\nvoid kernel(int32_t *b) { %s }"


@pytest.mark.parametrize(
    ("text", "does", "said"),
    [
        ("# expect: pass\n%t = assert 1 1", "pass", None),
        ("# expect: pass\n%t = assert 1 2", "pass", "the case itself is wrong"),
        ("# expected to work\n%t = assert 1 1", "pass", "header"),
        ("# expect: assert_fail\n%t = assert 1 2", "sys.exit('assert failed: %t')", None),
        ("# expect: assert_fail\n%t = assert 1 2", "sys.exit('assert failed: %u')", "stderr"),
        ("# expect: invalid\n%t = frob 1", "pass", "exit status"),
        ("# expect: invalid\n%t = frob 1", "sys.exit(2)", "starts `invalid:`"),
        ("# expect: pass\n%t = assert 1 1", "os.abort()", "died"),
        ("# expect: pass\n# time: 0.5\n%t = assert 1 1", "time.sleep(99)", "no answer"),
        (SIMPLIFY, r"print('%x = param 0 dtype=f32\n%out = add %x 0.0')", None),
        (SIMPLIFY, "print('%out = param 0 dtype=f32')", "sign of its zero"),
        (SIMPLIFY, "print(open(sys.argv[2]).read())", "too many lines"),
        (SIMPLIFY, "print('%out = const 1')", "changed type"),
        (RENDER, f"print({KERNEL % 'b[1] = 5;'!r})", None),
        (RENDER, f"print({KERNEL % 'b[0] = 5;'!r})", "slot 0[0] is wrong"),
        (RENDER, f"print({KERNEL % 'b[1] = 5; volatile int x = b[2];'!r})", "sanitizers"),
        (RENDER, f"print({KERNEL % 'for (;;);'!r})", "may not use `for`"),
        (RENDER, f"print({KERNEL % 'kernel(b);'!r})", "recurse"),
    ],
)
def test_another_compiler(text, does, said, capsys):
    Path("case.uir").write_text(text)
    Path("compiler.py").write_text(f"import os, sys, time\n{does}")
    command = shlex.join([sys.executable, "-S", "compiler.py"])
    [level] = check(capsys, "cli", "--command", command, "case.uir")
    assert level["ok"] == (said is None)
    assert all(said in failure["message"] for failure in level["failures"])


FAILING = "# café\n# expect: assert_fail\n# failing: %t\n%t = assert 1 2\n"


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (FAILING.replace("\n", "\r\n").encode("utf-8-sig"), "stderr is not the one line"),
        (FAILING.replace(" ", "\t").encode(), "stderr is not the one line"),
        (FAILING.replace("\n", "  \n  ").encode(), "stderr is not the one line"),
        (FAILING.replace("# failing: %t", "#\tfailing:\t%u").encode(), "header disagrees"),
        (FAILING.encode("utf-16"), "found UTF-16"),
    ],
    ids=["windows", "tabs", "spaces", "one_tabbed_header", "utf16"],
)
def test_a_cases_header_as_people_save_it(saved, said, capsys):
    Path("case.uir").write_bytes(saved)
    [level] = check(capsys, "cli", "--command", "false", "case.uir")
    [failure] = level["failures"]
    assert said in failure["message"]
    assert failure["actual"] == ("nothing" if failure["kind"] == "wrong" else "")


def test_another_compilers_failure_is_cut_down_to_one_assert(capsys):
    lines = [f"%a{k} = add {k} 1\n%t{k} = assert %a{k} {k + 1}\n" for k in range(20)]
    Path("case.uir").write_text(
        "".join(["# expect: pass\n", *lines, "%m = mod 7 2\n%t = assert %m 1"])
    )
    Path("compiler.py").write_text("import sys; sys.exit('= mod' in open(sys.argv[2]).read())")
    command = shlex.join([sys.executable, "-S", "compiler.py"])
    [level] = check(capsys, "cli", "--command", command, "case.uir")
    assert level["failures"][0]["program"] == "# expect: pass\n%m = mod 7 2\n%t = assert %m 1\n"

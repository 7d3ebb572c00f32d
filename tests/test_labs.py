"""The labs as a student meets them, swapping a stage, and the page that describes both."""

import ast
import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import uop_ir
import uop_kernelize
from uop_ir.cli import main
from uop_ir.course.grader.levels import choose_levels
from uop_ir.course.lab import FUNCTIONS
from uop_ir.swap.boundary import PAGE_VALUE_OPS

ROOT = Path(__file__).resolve().parent.parent
SOLUTIONS = ROOT / "examples" / "labs"
PAGE = (ROOT / "docs" / "labs.md").read_text("utf-8")
CASES = ROOT.parent / "shared" / "uir" / "cases"
# With this, every timed run takes one tick, so no verdict depends on the machine.
STEADY_CLOCK = """
import itertools, uop_ir.course.grader.speed
uop_ir.course.grader.speed.clock = itertools.count().__next__
"""
TELLTALE = """
def {0}(*given, solved={0}):
    open("called", "w").close()
    return solved(*given)
"""


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*command, status=0, **variables):
    env = {
        k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    }
    done = subprocess.run(command, capture_output=True, text=True, env=env | variables)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def install(python, *what):
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "--python", python, "install", "-I", *options, *what)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    """The `bin` of a new venv with our five packages. It borrows the others, to stay offline."""
    home = tmp_path_factory.mktemp("venv")
    venv.create(home, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": home})
    Path(packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = home / "bin" / "python"
    install(python, *sorted((ROOT / "packages").glob("uop-*")))
    assert str(home) in run(python, "-c", "import uop_ir; print(uop_ir.__file__)")
    return home / "bin"


@pytest.mark.slow
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_new_student_does_the_lab(kind, student):
    uop, name = student / "uop", f"my_{kind}"
    assert f"uop check {kind} {name}" in run(uop, "lab", "new", kind, "lab")
    install(student / "python", "-e", "./lab")
    assert f"{name}:{FUNCTIONS[kind]}" in run(uop, "stages", kind)

    first = run(uop, "check", kind, name, "--level", "1", "--random", "0", status=1)
    assert "First failure, in step 1" in first
    assert "not written yet: " in first
    assert f'lab/{name}.py", line' in first
    assert "Traceback" not in first

    Path(f"lab/{name}.py").write_text((SOLUTIONS / f"{name}.py").read_text() + STEADY_CLOCK)
    report = json.loads(run(uop, "check", kind, name, "--random", "10", "--json"))
    assert [level["ok"] for level in report["levels"]] == [True] * len(choose_levels(kind))

    # The solution says when it is called, to show that training goes through it.
    with open(f"lab/{name}.py", "a") as file:
        file.write(TELLTALE.format(FUNCTIONS[kind]))
    flags = ["--steps", "30", "--batch-size", "32", "--json"]
    trained = json.loads(run(uop, "train", *flags, **{f"UOP_{kind.upper()}": name}))
    assert Path("called").exists()
    assert trained["losses"][0] > 2
    assert trained["losses"][-1] < 1.6
    assert trained["accuracy"] > 0.55


@pytest.mark.slow
def test_a_labs_own_tests_follow_its_steps(student):
    run(student / "uop", "lab", "new", "expander", "lab", "--name", "tested")
    pytest_ = [student / "python", "-m", "pytest", "-q", "lab", "-k", "sugar"]
    shown = run(*pytest_, status=1, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "not written yet: `sub`" in shown
    shutil.copyfile(SOLUTIONS / "my_expander.py", "lab/tested.py")
    assert "1 passed" in run(*pytest_, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


@pytest.mark.slow
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_our_own_stage_passes(kind, capsys):
    Path("steady.py").write_text(STEADY_CLOCK + "from uop_kernelize import schedule")
    spec = ["steady:schedule"] if kind == "scheduler" else []
    assert main(["check", kind, *spec, "--random", "2"]) == 0, capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(not CASES.is_dir(), reason="../shared is missing")
def test_our_own_command_line_passes(capsys):
    kinds = {re.search(r"(?m)^# (expect: \w+|simplify|render check|render)", p.read_text())[1]: p
             for p in sorted(CASES.glob("week[36]/*/*.uir"))}  # fmt: skip
    assert len(kinds) >= 5
    command = f"{sys.executable} -m uop_ir"
    words = ["check", "cli", "--command", command, "--timeout", "120", *map(str, kinds.values())]
    assert main(words) == 0, capsys.readouterr().out


def test_a_whole_cast_there_and_back_has_no_negative_zero():
    """GCC 12.2 makes it a `truncf` under -fno-trapping-math."""
    module = uop_ir.parse(
        "%b = buffer 1 dtype=f32 slot=0 data=[-0.5]\n%x = load %b\n%i = cast %x dtype=i32\n"
        "%y = cast %i dtype=f32\n%s = store %b %y\n%c = after %b %s"
    )
    uop_ir.compile(module.graph()).run(arrays := module.arrays())
    assert arrays[0].tobytes() == bytes(4)


EDITED = """
import uop_render_c

def render(plan, context):
    return uop_render_c.render(plan, context).replace("7.0f", "{}.0f")
"""


def test_an_edit_to_a_swapped_stage_takes_effect_on_the_next_run(tmp_path):
    """Even one that keeps the file's size and time, which Python's bytecode goes by."""
    Path("p.uir").write_text("%b = buffer 1 dtype=f32 slot=0 data=[1.0]\n%x = load %b\n"
                             "%c = expand 7.0 shape=[1]\n%y = mul %x %c")  # fmt: skip
    for digit in (3, 4):
        Path("edited.py").write_text(EDITED.format(digit))
        os.utime("edited.py", (1e9, 1e9))
        command = [sys.executable, "-m", "uop_ir", "run", "--compiled", "--print", "%y", "p.uir"]
        assert f"[{digit}.0]" in run(*command, UOP_RENDERER="edited:render")


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_solution_is_short_and_uses_only_public_names(kind):
    source = (SOLUTIONS / f"my_{kind}.py").read_text()
    assert len(source.splitlines()) <= 230
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("uop"):
            package = uop_kernelize if kind == "scheduler" else uop_ir
            assert node.module == package.__name__
            assert {alias.name for alias in node.names} <= set(package.__all__)
        elif isinstance(node, ast.Import):
            assert not any(alias.name.startswith("uop") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")


def test_the_pages_code_runs():
    names = {"__name__": "page"}
    blocks = re.findall(r"```python\n(.*?)```", PAGE, re.S)
    assert len(blocks) == 4
    for code in blocks:
        exec(code, names)


def test_the_pages_failure_is_what_the_grader_prints(capsys):
    source = (SOLUTIONS / "my_expander.py").read_text()
    Path("my_expander.py").write_text(
        source.replace("x.lt(whole).where(whole - 1.0, whole)", "whole")
    )
    assert main(["check", "expander", "my_expander:expand", "--level", "floor"]) == 1
    assert re.search(r"```text\n(.*?)```", PAGE, re.S)[1] in capsys.readouterr().out


def test_the_page_lists_each_step_and_each_closed_set_of_ops():
    for kind in FUNCTIONS:
        assert ", ".join(level.name for _, level in choose_levels(kind)) in PAGE
    rows = re.findall(r"(?m)^\| (\w+) \| ((?:`[A-Z0-9]+` ?)+)\|", PAGE)

    def listed(kind):
        meets = re.search(rf"### {kind}\n.*?\*\*Meets:\*\*.*?the ([^.]*?) ops", PAGE, re.S)[1]
        named = [ops for group, ops in rows if group in re.findall(r"\w+", meets)]
        return {uop_ir.Op[name] for name in re.findall(r"\w+", " ".join(named))}

    assert listed("Autodiff") == listed("Simplifier") == PAGE_VALUE_OPS
    assert listed("Kernelizer") == uop_ir.CORE_GRAPH_OPS
    assert listed("Renderer") | {uop_ir.Op.SHRINK} == uop_ir.CORE_KERNEL_OPS

"""The teacher's kit with all five packages: the handout, a lab's workflow, and own work."""

import csv
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from uop_ir.cli import main
from uop_ir.course.grader.levels import choose_levels
from uop_ir.course.grader.worker import Terms, Worker
from uop_ir.course.lab import FUNCTIONS
from uop_ir.swap.registry import DEFAULTS

ROOT = Path(__file__).resolve().parent.parent
SOLUTIONS = ROOT / "examples" / "labs"
PAGE = (ROOT / "docs" / "teaching.md").read_text("utf-8")
WORKFLOW = ".github/workflows/classroom.yml"
EVERY_STAGE_IS_CALLED = """
%b = buffer 3 dtype=f32 slot=0 data=[1.0 2.0 3.0]
%x = load %b
%n = neg %x
%y = reduce %n op=add
%out = gradient %y %x
%out_y = mul %y %y
"""


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_handout_has_no_solution_and_never_asks_an_index_for_ours():
    assert main(["lab", "new", "expander", "lab"]) == 0
    assert main(["lab", "handout", "lab/handout", "--docs", str(ROOT / "docs")]) == 0
    wheels = list(Path("lab/handout/wheels").iterdir())
    assert len(wheels) == 5
    packed = [name for wheel in wheels for name in zipfile.ZipFile(wheel).namelist()]
    handed = {Path(name).name for name in (*packed, *Path("lab/handout").rglob("*"))}
    assert {"pool.c", "labs.md", "classroom.yml.in"} <= handed
    assert handed.isdisjoint(file.name for file in SOLUTIONS.glob("*.py"))

    requirements = Path("lab/handout/requirements.txt").read_text()
    assert "numpy" in requirements
    assert "uop" not in requirements
    texts = [Path("lab", x).read_text() for x in ("handout/README.md", WORKFLOW)]
    for text in (*texts, PAGE):
        [others, ours] = re.findall(r"(?m)-m pip install (.*)", text)
        assert re.fullmatch(r"-r \S*requirements.txt", others)
        assert ours.startswith("--no-index --no-deps")


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_labs_workflow_reports_every_step(kind):
    assert main(["lab", "new", kind, "lab", "--name", "mine"]) == 0
    workflow, levels = Path("lab", WORKFLOW).read_text(), choose_levels(kind)
    graded = re.findall(
        rf"id: (\w+)\n(?:.*\n){{3}} +command: uop check {kind} mine:\w+ (.*)", workflow
    )
    assert [flags for _, flags in graded] == [f"--level {x.name} --own-work" for _, x in levels]
    assert f"runners: {','.join(name for name, _ in graded)}\n" in workflow
    for name, _ in graded:
        assert f"{name.upper()}_RESULTS: ${{{{ steps.{name}.outputs.result }}}}" in workflow


@pytest.mark.slow
def test_a_student_installs_the_handout_and_a_teacher_marks_the_lab():
    """The new venv borrows the packages of others, to stay offline."""
    assert main(["lab", "handout", "handout"]) == 0
    venv.create(home := Path("env").absolute(), symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": home})
    Path(packages, "borrowed.pth").write_text("\n".join(x for x in sys.path if "-packages" in x))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return subprocess.run(
            command, check=True, stdout=subprocess.PIPE, text=True, env=env
        ).stdout

    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "-q", "-I"]
    run(*pip, "--no-index", "--no-deps", "--no-compile", *Path("handout/wheels").iterdir())
    assert str(home) in run(home / "bin/python", "-c", "import uop_ir; print(uop_ir.__file__)")
    for student in ("class/idle", "class/solved"):
        run(home / "bin/uop", "lab", "new", "expander", student)
    shutil.copy(SOLUTIONS / "my_expander.py", "class/solved")
    Path("hidden").mkdir()
    Path("hidden/a.uir").write_text(re.search(r"```text\n(.*?)```", PAGE, re.S)[1])
    flags = ["--level", "floor", "--random", "1", "--hidden", "hidden", "--points", "floor=2"]
    run(home / "bin/uop", "grade", "expander", "class", *flags)
    with open("grades.csv", encoding="utf-8-sig", newline="") as table:
        totals = {row["name"]: row["total"] for row in csv.DictReader(table)}
    assert totals == {"idle": "0", "solved": "3"}


def verdict(kind, spec, folder=Path()):
    worker = Worker(kind, spec, Terms(own_work=True), folder)
    try:
        return worker.judge(EVERY_STAGE_IS_CALLED, ())
    finally:
        worker.close()


@pytest.mark.slow
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_solution_is_own_work_and_our_stage_is_not(kind):
    assert verdict(kind, f"my_{kind}:{FUNCTIONS[kind]}", SOLUTIONS) is None
    assert verdict(kind, DEFAULTS[kind]).kind == "borrowed"


@pytest.mark.slow
def test_a_runtime_that_calls_ours_only_when_it_runs_is_seen():
    Path("late.py").write_text(
        "import uop_render_c\nclass Program:\n"
        "    def __init__(self, *given): self.given = given\n"
        "    def run(self, *buffers): return uop_render_c.load(*self.given).run(*buffers)\n"
    )
    assert verdict("runtime", "late:Program").kind == "borrowed"

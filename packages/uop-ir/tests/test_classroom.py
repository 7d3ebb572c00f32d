"""`uop grade`: submissions as students hand them in, and the marks as a teacher reads them."""

import csv
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from uop_ir.cli import main
from uop_ir.course.classroom import submissions
from uop_ir.course.classroom.results import _as_text
from uop_ir.course.classroom.submissions import (
    SubmissionError,
    copy_submission,
    find_stage,
    printable,
    submissions_in,
)
from uop_ir.course.grader import meter
from uop_ir.course.grader.worker import Terms, Worker

# A simplifier that changes nothing is right, unless a case sets a limit on what is left.
IDLE = "def simplify(roots, context):\n    return roots\n"
FOLDS = """
from uop_ir import CORE_ALU_OPS, FaultError, Op, evaluate, transform

def fold(node):
    if node.op in CORE_ALU_OPS and all(x.op is Op.CONST for x in node.src):
        return node.like(evaluate([node])[0].item())

def simplify(roots, context):
    return transform(roots, fold)
"""
PROJECT = '[project.entry-points."uop.simplifier"]\nmine = "{}"\n'
CASE = "%out = add 2 3\n"
NEEDS_PROC = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's own calls")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def zipped(name, files):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, text in files.items():
            archive.writestr(member, text)


def stage_in(source):
    """The text of the module that would be graded, and the stage's name."""
    Path("copy").mkdir()
    copy_submission(Path(source), Path("copy"))
    folder, spec = find_stage("simplifier", Path("copy"))
    return (folder / f"{spec.partition(':')[0].replace('.', '/')}.py").read_text("utf-8-sig"), spec


def table():
    with open("grades.csv", encoding="utf-8-sig", newline="") as stream:
        return {row.pop("name"): row for row in csv.DictReader(stream)}


# ---- Finding the stage


@pytest.mark.parametrize(
    "files",
    [
        {"s/my_simplifier.py": IDLE, "s/helper.py": FOLDS},
        {"s/lab 2/final/my_simplifier.py": IDLE, "s/lab 2/final/old/my_simplifier.py": FOLDS},
        {"s/My_Simplifier (1).PY": "\ufeff" + IDLE, "s/util.py": "", "s/test_it.py": FOLDS},
        {"s/random.py": IDLE, "s/._random.py": FOLDS, "s/env/site-packages/x.py": FOLDS},
        {"s/my_simplifier.py": IDLE, "s/pyproject.toml": "[project"},
        {"s/my_simplifier.py": IDLE, "s/pyproject.toml": PROJECT.format("uop_ir.simplifier:x")},
    ],
)
def test_the_stage_is_found_in_a_folder(files):
    write(files)
    assert stage_in("s") == (IDLE, "my_simplifier:simplify")


def test_an_entry_point_names_the_stage():
    write({"s/pyproject.toml": PROJECT.format("a.b:go"), "s/my_simplifier.py": FOLDS})
    write({"s/src/a/__init__.py": "", "s/src/a/b.py": IDLE})
    assert stage_in("s") == (IDLE, "a.b:go")


def test_an_archive_in_a_folder_is_unpacked_and_stays_inside_the_copy():
    members = {"lab\\my_simplifier.py": IDLE, "__MACOSX/my_simplifier.py": "", "../../out.py": ""}
    zipped("s/lab.ZIP", members)
    assert stage_in("s")[0] == IDLE
    assert not list(Path().rglob("out.py"))


def test_a_tar_file_is_unpacked():
    write({"lab/my_simplifier.py": IDLE})
    assert stage_in(shutil.make_archive("s", "gztar", base_dir="lab"))[0] == IDLE


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"s/report.pdf": ""}, "no Python file"),
        ({"s/one.py": IDLE, "s/two.py": IDLE}, "one.py or two.py"),
        ({"s/lab.zip": "half a download"}, "cannot be read"),
        ({"s/lab.tgz": "half a download"}, "cannot be read"),
    ],
)
def test_a_submission_with_no_one_stage_says_why(files, said):
    write(files)
    with pytest.raises(SubmissionError, match=said):
        stage_in("s")


def test_a_link_to_other_work_is_not_followed_and_a_pipe_is_not_read():
    write({"other/my_simplifier.py": IDLE, "s/notes.txt": ""})
    os.symlink("../other/my_simplifier.py", "s/my_simplifier.py")
    os.symlink("../other", "s/lab")
    os.mkfifo("s/pipe.py")
    with pytest.raises(SubmissionError, match="no Python file"):
        stage_in("s")


def test_an_archive_that_unpacks_to_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(submissions, "MAX_MEGABYTES", 1)
    zipped("s.zip", {"a.py": " " * 600_000, "b.py": " " * 600_000})
    with pytest.raises(SubmissionError, match="larger than 1 MB"):
        stage_in("s.zip")


# ---- Names


def test_each_entry_has_a_name_of_its_own():
    write(dict.fromkeys(["c/al.py", "c/al/x", "c/b.c/x", "c/Di.tar.gz", "c/.DS_Store"], ""))
    write({"c/grades.csv": ""})
    found = submissions_in(Path("c"), leave_out=[Path("c/../c/grades.csv"), None])
    assert [x.name for x in found] == ["al", "al.py", "b.c", "Di"]


def test_a_name_stays_text_in_a_spreadsheet():
    for name in ("=1+1", "+x", "-x", "@x", " =1", "007", "1e5", "3-4", "TRUE", "march1", "May 5"):
        assert _as_text(name) == f"'{name}"
    for name in ("Zoë, Å", "李雷", "May", "s1234567", "o'neil", "marco_123_lab"):
        assert _as_text(name) == name
    assert _as_text("\t=1") == "' =1"
    assert printable("Zoe\u0308\n\udcff") == "Zoë \\udcff"


# ---- Marks


QUICK = ["grade", "simplifier", "--level", "1", "--random", "0"]
HIDDEN = {"hidden/sum.uir": CASE, "hidden/small/secret.uir": f"#asks: max_ops=0\n{CASE}"}


@pytest.mark.slow
def test_a_class_is_marked_and_nobody_spoils_the_mark_of_another(capsys):
    meddles = "import os, tempfile, uop_ir\nuop_ir.transform = None\n"
    meddles += "for folder in ('.', '..', os.environ['HOME'], tempfile.gettempdir()):\n"
    meddles += "    open(f'{folder}/left.behind', 'x')\n"
    write(HIDDEN)
    write(
        {
            "class/1 meddles/my_simplifier.py": meddles + IDLE,
            "class/2 meddles/my_simplifier.py": meddles + IDLE,
            "class/=borrows.py": "from uop_ir.simplifier import simplifier as simplify",
            "class/broken.py": "def simplify(:",
            "class/empty/notes.txt": "",
            "class/Zoë, 李/lab/my_simplifier.py": "from helper import simplify",
            "class/Zoë, 李/lab/helper.py": FOLDS,
        }
    )
    flags = ["--hidden", "hidden", "--points", "1=4,hidden=0.1", "--points", "hidden/small=0.2"]
    assert main([*QUICK, "class", *flags, "--jobs", "2", "--feedback", "feedback"]) == 0
    rows = table()
    marks = {name: [row[x] for x in ("hidden", "hidden/small")] for name, row in rows.items()}
    assert marks == {
        "'1 meddles": ["0.1", "0"],
        "'2 meddles": ["0.1", "0"],
        "'=borrows": ["0", "0"],
        "broken": ["0", "0"],
        "empty": ["0", "0"],
        "Zoë, 李": ["0.1", "0.2"],
    }
    assert {row["out of"] for row in rows.values()} == {"4.3"}
    assert rows["'1 meddles"]["total"] == "0.1"
    assert "calls our simplifier" in rows["'=borrows"]["note"]
    assert "SyntaxError" in rows["broken"]["note"]
    assert "no Python file" in rows["empty"]["note"]
    assert not list(Path().rglob("left.behind"))
    feedback = Path("feedback/1 meddles.txt").read_text()
    assert "too many nodes" in feedback
    assert "secret" not in feedback


def test_gradescopes_results_show_nothing_of_a_hidden_case():
    write({**HIDDEN, "submission/mine.py": IDLE})
    flags = ["--hidden", "hidden", "--points", "hidden=2.5", "--gradescope", "results.json"]
    assert main([*QUICK, "submission", *flags]) == 0
    results = json.loads(text := Path("results.json").read_text())
    assert results["score"] == 2.5
    assert [
        (x["score"], x["max_score"], x["status"], x["visibility"]) for x in results["tests"]
    ] == [
        (0, 1, "failed", "visible"),
        (2.5, 2.5, "passed", "after_published"),
        (0, 1, "failed", "after_published"),
    ]
    assert "too many nodes" in results["tests"][0]["output"]
    assert "secret" not in text
    assert not Path("grades.csv").exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("nowhere", "not a folder"),
        ("class --points sin=2", "no level `sin`"),
        ("class --points 1=-2", "expected points like"),
        ("class --hidden class", "found none"),
        ("class --hidden invalid", "a.uir"),
        ("class --hidden unfair", "even our own simplifier fails a.uir"),
        ("class --hidden misspelt", "a.uir: `maxops=0` cannot be asked for"),
        ("class --hidden spaced", "a.uir: `max_ops` cannot be asked for"),
        ("class --csv no/where.csv", "cannot write"),
        ("class --memory 0", "positive"),
    ],
)
def test_a_teachers_mistake_leaves_the_old_table_alone(words, said, capsys):
    unfair = "# asks: max_ops=0\n%b = buffer 1 dtype=f32 slot=0\n%x = load %b\n%out = mul %x %x"
    write({"class/a.py": IDLE, "invalid/a.uir": "%out = frob", "unfair/a.uir": unfair})
    write({"misspelt/a.uir": unfair.replace("max_ops", "maxops")})
    write({"spaced/a.uir": unfair.replace("max_ops=", "max_ops = ")})
    write({"grades.csv": "old"})
    assert main([*QUICK, *words.split()]) == 2
    assert said in capsys.readouterr().err
    assert Path("grades.csv").read_text() == "old"


# ---- Limits


def verdict(does, **terms):
    head = "import os, subprocess, sys, time\ndef simplify(roots, context):\n"
    write({"theirs.py": f"{head}    {does}\n    return roots\n"})
    worker = Worker("simplifier", "theirs:simplify", Terms(**terms))
    try:
        return worker.judge(CASE, ())
    finally:
        worker.close()


@pytest.mark.parametrize(
    ("does", "said"),
    [
        ("time.sleep(1e6)", "asleep"),
        ("while True: time.sleep(0.001)", "no answer in 0.3 s"),
        ("subprocess.run(['sh', '-c', 'while :; do :; done'])", "processor time"),
    ],
)
def test_a_stage_that_never_ends_is_stopped(does, said):
    failure = verdict(does, seconds=0.3)
    assert failure.kind == "hang"
    assert said in failure.message
    assert 'theirs.py", line 3' in failure.detail


@pytest.mark.parametrize(("written", "kind"), [(b"junk\n", "crash"), (b"junk", "hang")])
def test_a_stray_write_to_the_graders_pipe_is_a_failed_case(written, kind):
    assert verdict(f"os.write(4, {written!r}); time.sleep(1e6)", seconds=0.2).kind == kind


def test_a_stage_that_takes_too_much_memory_is_stopped():
    failure = verdict("kept = b'x' * 2**28; time.sleep(1e6)", megabytes=200)
    assert (failure.kind, failure.message) == ("memory", "it took more than 200 MB of memory")


@NEEDS_PROC
@pytest.mark.slow
def test_waiting_for_a_processor_costs_a_stage_nothing():
    """It needs a tenth of a second, on a core where a rival leaves it a tenth of the time."""
    core = min(os.sched_getaffinity(0))
    does = f"os.sched_setaffinity(0, [{core}]); os.nice(10); start = time.process_time()\n"
    does += "    while time.process_time() < start + 0.15: pass"
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as rival:
        try:
            os.sched_setaffinity(rival.pid, [core])
            assert verdict(does, seconds=0.3) is None
        finally:
            rival.kill()


def test_ps_is_read_as_macos_writes_it(monkeypatch):
    printed = "    1  12:01.50  9000 Ss\n   77   1:02.25  2048 R+\n   77   0:00.50  1024 S\n"
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: printed)
    assert list(meter._from_ps(77)) == [(62.25, 2**21, True), (0.5, 2**20, False)]

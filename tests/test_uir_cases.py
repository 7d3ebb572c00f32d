"""The course's public cases, read from ../shared/uir."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import uop_ir
from uop_ir.cli import main

SUITE = Path(__file__).resolve().parents[2] / "shared" / "uir"
WEEKS = [*sorted(SUITE.glob("cases/week*")), SUITE / "week7"]
RUN_CASES = [case for week in WEEKS for case in sorted(week.glob("run/*.uir"))]

pytestmark = pytest.mark.skipif(not SUITE.is_dir(), reason=f"the cases are not at {SUITE}")


def disagreements(capsys, *flags):
    """The run cases whose status or stderr is not what their headers say."""
    wrong = []
    for case in RUN_CASES:
        headers = dict(re.findall(r"(?m)^# (expect|failing): *(\S+)", case.read_text("utf-8-sig")))
        expected = ["pass", "assert_fail", "invalid"].index(headers["expect"])
        status, err = main(["run", *flags, str(case)]), capsys.readouterr().err
        name = headers.get("failing", r"%\w+")
        pattern = ["", f"assert failed: {name}\n", rf"invalid: .*{case.name}:\d+:\d+: .*"][expected]
        if status != expected or not re.fullmatch(pattern, err, re.DOTALL):
            wrong.append((case.name, status, err))
    assert len(RUN_CASES) > 200
    return wrong


def test_the_interpreter_gives_each_verdict(capsys):
    assert disagreements(capsys) == []


@pytest.mark.slow
def test_compiled_code_gives_the_same_verdicts_without_the_interpreter(capsys, monkeypatch):
    monkeypatch.delattr(uop_ir, "interpret")
    assert disagreements(capsys, "--compiled") == []


def test_every_valid_case_prints_as_standard_text_with_the_same_nodes():
    for case in (case for week in WEEKS for case in week.glob("*/*.uir")):
        if "expect: invalid" not in (text := case.read_text("utf-8")):
            module = uop_ir.parse(text, path=case)
            printed = uop_ir.format_uir(module)
            assert not printed.startswith("extensions"), case
            assert uop_ir.parse(printed).names.items() >= module.names.items(), case


@pytest.mark.slow
def test_the_whole_suite_passes_by_its_own_runner():
    tool = shlex.join([sys.executable, "-m", "uop_ir"])
    command = [sys.executable, SUITE / "conform.py", "--uop", tool, *WEEKS]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    count = sum(len(list(week.rglob("*.uir"))) for week in WEEKS)
    assert done.stdout == f"{count} passed, 0 failed\n", done.stderr

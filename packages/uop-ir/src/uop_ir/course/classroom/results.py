"""Marks as a table for the teacher, and as feedback or Gradescope's results for a student."""

from __future__ import annotations

import csv
import json
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

from uop_ir.course.classroom.marking import Mark
from uop_ir.course.classroom.scheme import Part
from uop_ir.course.classroom.submissions import printable
from uop_ir.course.grader.grading import LOADING
from uop_ir.course.grader.report import LevelResult

# What a spreadsheet may take for a formula, a number, a truth value or a date.
_NOT_PLAIN_TEXT = re.compile(
    r"[\W\d]|(true|false)\s*$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d[\d\W]*$",
    re.IGNORECASE,
)


def summary(mark: Mark) -> str:
    """One line for the terminal."""
    points = f"{_number(sum(mark.earned))} of {_number(mark.out_of)}"
    return f"{printable(mark.name):<28} {points:>10}  {_note(mark, 100)}".rstrip()


def write_table(marks: Sequence[Mark], file: Path) -> None:
    """The file starts with a byte-order mark, without which Excel garbles an accent."""
    levels = [_as_text(part.level.name) for part, _ in marks[0].parts]
    with file.open("w", encoding="utf-8-sig", newline="") as stream:
        table = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(["name", *levels, "total", "out of", "note"])
        for mark in marks:
            numbers = map(_number, [*mark.earned, sum(mark.earned), mark.out_of])
            table.writerow([_as_text(mark.name), *numbers, _as_text(_note(mark, 300))])


def write_feedback(mark: Mark, folder: Path) -> None:
    sections = [f"{printable(mark.name)}: {_number(sum(mark.earned))} of {_number(mark.out_of)}"]
    for (part, result), earned in zip(mark.parts, mark.earned, strict=True):
        title = f"{result.title}: {_number(earned)} of {_number(part.points)}"
        sections.append(f"{title}\n{_for_the_student(part, result)}")
    text = "\n\n".join(sections) + "\n"
    (folder / f"{mark.name}.txt").write_text(text, encoding="utf-8", errors="replace")


def write_gradescope(mark: Mark, file: Path) -> None:
    tests = [
        {
            "name": result.title,
            "score": _number(earned),
            "max_score": _number(part.points),
            "status": "failed" if result.failures else "passed",
            "output": _for_the_student(part, result).encode(errors="replace").decode(),
            "visibility": "after_published" if part.is_hidden else "visible",
        }
        for (part, result), earned in zip(mark.parts, mark.earned, strict=True)
    ]
    results = {"score": _number(sum(mark.earned)), "stdout_visibility": "hidden", "tests": tests}
    file.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


def _for_the_student(part: Part, result: LevelResult) -> str:
    """Nothing of a hidden case is shown, not even what the stage printed while it ran."""
    if not result.failures:
        return "  Every case passes."
    found = result.failures[0]
    return "  A hidden case fails." if part.is_hidden else f"  case      {found.case}\n{found}"


def _note(mark: Mark, width: int) -> str:
    """The failure that a teacher should see: a call of our stage, or else the first."""
    failures = [(result, found) for _, result in mark.parts for found in result.failures]
    if not failures:
        return ""
    result, found = min(failures, key=lambda x: x[1].failure.kind != "borrowed")
    where = result.name if result.step else f"{result.name}, {found.case}"
    note = found.failure.message if found.case == LOADING else f"{where}: {found.failure.message}"
    return textwrap.shorten(printable(note), width)


def _as_text(text: str) -> str:
    text = printable(text)
    return f"'{text}" if _NOT_PLAIN_TEXT.match(text) else text


def _number(points: float) -> float:
    """2 and not 2.0, and 0.3 and not 0.30000000000000004."""
    rounded = round(float(points), 9)
    return int(rounded) if rounded.is_integer() else rounded

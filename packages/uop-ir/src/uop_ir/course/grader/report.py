"""The results of a check, for a student (text) and for an autograder (JSON, JUnit XML)."""

from __future__ import annotations

import json
import re
import textwrap
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from uop_ir.course.grader.compare import Failure

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_MOST_LINES, _WIDTH = 30, 100


@dataclass(frozen=True)
class Reproducer:
    """A failure, the small program that shows it, and the command that runs that program again."""

    case: str
    failure: Failure
    hint: str = ""
    program: str = ""
    file: str = ""
    command: str = ""

    def __str__(self) -> str:
        failure = self.failure
        parts = [
            _labelled(problem=failure.message, expected=failure.expected, actual=failure.actual)
        ]
        parts += [_quoted(text) for text in (self.program, failure.detail) if text]
        parts.append(_labelled(hint=self.hint))
        if self.command:
            parts[-1] = f"{parts[-1]}\n  {'repeat':<9} {self.command}".lstrip("\n")
        return "\n\n".join(filter(None, parts))


@dataclass
class LevelResult:
    """A level stops at a failure that leaves little to learn, so some cases may not be run."""

    name: str
    step: int | None
    total: int
    passed: list[str] = field(default_factory=list)
    failures: list[Reproducer] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"step {self.step}, {self.name}" if self.step else self.name

    def __str__(self) -> str:
        return "\n        ".join([self._verdict(), *self.remarks])

    def _verdict(self) -> str:
        if not self.failures:
            return f"  ok    {self.title:<24} {self.total} case{'s' * (self.total != 1)}"
        first = self.failures[0].failure
        word = "todo" if first.kind == "unfinished" else "FAIL"
        values = f": expected {first.expected}, actual {first.actual}" if first.expected else ""
        return f"  {word}  {self.title:<24} {textwrap.shorten(first.message + values, 90)}"


@dataclass
class Report:
    """`subject` is the stage's "module:attribute", or a command."""

    stage: str
    subject: str
    seed: int
    levels: list[LevelResult] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not any(level.failures for level in self.levels)

    def details(self) -> str:
        """The first failure in full, since that is the one to work on, and where the rest are."""
        failures = [(level, x) for level in self.levels for x in level.failures]
        parts = []
        if failures:
            (level, first), *rest = failures
            parts.append(f"First failure, in {level.title}: {first.case}\n\n{first}")
            others = [x for _, x in rest if x.command and x.failure.kind != "unfinished"]
            if others:
                parts.append("\n  ".join(["To see the others:", *(x.command for x in others)]))
        levels = f"{sum(not x.failures for x in self.levels)} of {len(self.levels)} levels"
        cases = f"{sum(len(x.passed) for x in self.levels)} of {sum(x.total for x in self.levels)}"
        return "\n\n".join([*parts, f"{levels} passed, and {cases} cases"])

    def json(self) -> str:
        levels = [
            {"name": x.name, "step": x.step, "ok": not x.failures, "cases": x.total}
            | {"passed": len(x.passed), "failures": [_fields(found) for found in x.failures]}
            | ({"remarks": x.remarks} if x.remarks else {})
            for x in self.levels
        ]
        head = {"format": 1, "stage": self.stage, "subject": self.subject, "seed": self.seed}
        return json.dumps({**head, "ok": self.ok, "levels": levels}, indent=2)

    def junit(self) -> str:
        """A stage has a test for each level, and a command has one for each case."""
        root = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(root, "testsuite", name=f"uop check {self.stage}")
        for level in self.levels:
            tests: list[tuple[str, Reproducer | None]]
            if self.stage == "cli":
                tests = [(name, None) for name in level.passed]
                tests += [(found.case, found) for found in level.failures]
            else:
                tests = [(level.title, level.failures[0] if level.failures else None)]
            for name, found in tests:
                test = ElementTree.SubElement(suite, "testcase", classname=self.stage, name=name)
                if found:
                    kind, message = found.failure.kind, found.failure.message
                    ElementTree.SubElement(test, "failure", type=kind, message=message).text = str(
                        found
                    )
        suite.set("tests", str(len(suite)))
        suite.set("failures", str(len(suite.findall("*/failure"))))
        ElementTree.indent(root)
        return _NOT_XML.sub("\ufffd", ElementTree.tostring(root, "unicode")) + "\n"


def _fields(found: Reproducer) -> dict[str, Any]:
    failure = {k: v for k, v in vars(found.failure).items() if k != "element"}
    return {"case": found.case, **failure} | {
        k: v for k, v in vars(found).items() if k != "failure"
    }


def _labelled(**texts: str) -> str:
    wrap = textwrap.TextWrapper(_WIDTH, subsequent_indent=" " * 12, break_long_words=False)
    return "\n".join(wrap.fill(f"  {label:<9} {text}") for label, text in texts.items() if text)


def _quoted(text: str) -> str:
    lines = [x if len(x) <= 200 else x[:197] + "..." for x in text.rstrip().splitlines()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"... and {len(lines) - _MOST_LINES} more lines"]
    return textwrap.indent("\n".join(lines), "      ")

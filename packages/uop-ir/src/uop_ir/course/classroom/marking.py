"""Marking submissions, so that none affects the mark of another.

Each is copied to a new folder, and graded in processes of its own, whose home, cache and temporary
files are there too. None of a student's code runs in this process.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

from uop_ir.course.classroom.scheme import Part
from uop_ir.course.classroom.submissions import Submission, copy_submission, find_stage
from uop_ir.course.grader.compare import Failure
from uop_ir.course.grader.grading import LOADING, Grader
from uop_ir.course.grader.report import LevelResult, Reproducer
from uop_ir.course.grader.worker import Terms, Worker
from uop_ir.errors import UopError
from uop_ir.swap.registry import DEFAULTS

_PRIVATE_FOLDERS = ("HOME", "TMPDIR", "XDG_CACHE_HOME", "UOP_CACHE")


@dataclass(frozen=True)
class Mark:
    """How one submission did on each part of the scheme."""

    name: str
    parts: list[tuple[Part, LevelResult]]

    @property
    def earned(self) -> list[float]:
        return [0 if result.failures else part.points for part, result in self.parts]

    @property
    def out_of(self) -> float:
        return sum(part.points for part, _ in self.parts)


@dataclass(frozen=True)
class Marker:
    """With `shrinks`, each failure in a level of the lab is cut down for the student to read."""

    kind: str
    scheme: Sequence[Part]
    terms: Terms
    shrinks: bool

    def try_our_stage(self) -> None:
        """A wrong hidden case, or a machine with no C compiler, must not cost the class marks."""
        parts = [self.scheme[0], *(part for part in self.scheme if part.is_hidden)]
        worker = Worker(self.kind, DEFAULTS[self.kind], replace(self.terms, own_work=False))
        for result in Grader(worker, None).grade([(x.step, x.level) for x in parts]):
            for found in result.failures:
                raise UopError(
                    f"nothing was graded, as even our own {self.kind} fails {found.case} "
                    f"in the level {result.name}:\n{found}"
                )

    def mark_all(self, submissions: Sequence[Submission], jobs: int) -> Iterator[Mark]:
        """The marks, in the order of the submissions."""
        with (
            tempfile.TemporaryDirectory(prefix="uop-grade-", ignore_cleanup_errors=True) as scratch,
            ThreadPool(max(jobs, 1)) as pool,  # whose threads do not hold up Ctrl-C
        ):
            yield from pool.imap(lambda submission: self._mark(submission, scratch), submissions)

    def _mark(self, submission: Submission, scratch: str) -> Mark:
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as own:
            home = Path(os.path.realpath(own))
            try:
                results = self._grade(submission, home)
            except Exception as error:  # Whatever one hands in, the rest are still marked.
                reason = str(error) if isinstance(error, UopError) else f"not graded: {error!r}"
                found = Reproducer(LOADING, Failure("error", reason))
                results = [
                    LevelResult(x.level.name, x.step, len(x.level.fixed), failures=[found])
                    for x in self.scheme
                ]
        for result in results:
            result.failures = [_without_paths(found, home / "copy") for found in result.failures]
        return Mark(submission.name, list(zip(self.scheme, results, strict=True)))

    def _grade(self, submission: Submission, home: Path) -> list[LevelResult]:
        variables = {name: str(home / name.lower()) for name in _PRIVATE_FOLDERS}
        for folder in (home / "copy", *map(Path, variables.values())):
            folder.mkdir()
        copy_submission(submission.path, home / "copy")
        folder, spec = find_stage(self.kind, home / "copy")
        worker = Worker(self.kind, spec, self.terms, folder, variables)
        grader = Grader(worker, home / "failures" if self.shrinks else None)
        return list(grader.grade([(part.step, part.level) for part in self.scheme]))


def _without_paths(found: Reproducer, copy: Path) -> Reproducer:
    """The copy is gone by the time that anybody reads about it."""
    message, detail = (
        text.replace(f"{copy}/", "") for text in (found.failure.message, found.failure.detail)
    )
    failure = replace(found.failure, message=message, detail=detail)
    return replace(found, failure=failure, file="", command="")

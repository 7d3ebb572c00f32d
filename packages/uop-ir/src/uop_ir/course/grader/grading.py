"""Grading a stage: each level's cases in order, and a reproducer for the first that fails."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import uop_ir
from uop_ir.course.grader.cases import Case, Level
from uop_ir.course.grader.compare import Failure
from uop_ir.course.grader.judges import ASK, Trial, our_stages
from uop_ir.course.grader.listing import Listing, joined, read, with_buffers, write
from uop_ir.course.grader.report import LevelResult, Reproducer
from uop_ir.course.grader.shrinking import is_valid, shrink
from uop_ir.course.grader.worker import Terms, Worker

LOADING = "loading the stage"  # the case that a failure names if none could be run

# A C compiler takes longer to start than to compile a case, so these stages get them in batches.
_COMPILED, _BATCH = ("renderer", "runtime"), 40
# A reproducer is put in the standard language if it then has no more lines of code than this.
_SHORT = 11
_PAST_A_LIMIT = ("hang", "memory")
_EXCEPTION = re.compile(r"\w+(Error|Exit): ")
_ASKS = re.compile(r"^[ \t]*#[ \t]*asks:(.*)", re.MULTILINE)


@dataclass(frozen=True)
class Grader:
    """Grades the stage of `worker`, and writes its reproducers to `folder`.

    `count` replaces a level's number of random cases. With no folder, failures are not shrunk.
    """

    worker: Worker
    folder: Path | None
    seed: int = 0
    count: int | None = None

    @property
    def kind(self) -> str:
        return self.worker.kind

    def grade(self, levels: Sequence[tuple[int | None, Level]]) -> Iterator[LevelResult]:
        """A result for each numbered level. One that fails does not stop those after it."""
        if self.kind in (*_COMPILED, "scheduler"):
            with our_stages():
                for kind in {"kernelizer", *_COMPILED} - {self.kind}:
                    uop_ir.stage(kind)  # a package that is missing is no fault of the student's
        with closing(self.worker):
            unloadable = self.worker.load()
            for step, level in levels:
                with our_stages():
                    cases = level.cases(self.seed, self.count)
                    result = LevelResult(level.name, step, len(cases))
                    if unloadable:
                        result.failures.append(Reproducer(LOADING, unloadable))
                    else:
                        self._run(cases, result)
                yield result

    def repeat(self, file: Path) -> Iterator[LevelResult]:
        """Judge one program as it stands: a reproducer, or a case of the user's own."""
        text, asks = read_case(file)
        result = LevelResult(file.name, None, 1)
        with closing(self.worker):
            if failure := self.worker.judge(text, asks):
                code = re.sub(r"(?m)^#.*\n", "", text)
                found = Reproducer(str(file), failure, "", code, str(file), self._command(file))
                result.failures.append(found)
            else:
                self._passed(str(file), result)
        yield result

    def _run(self, cases: list[Case], result: LevelResult) -> None:
        """A mistake is worth more than a part not yet written, so one of those is looked past."""
        first = None
        for case, failure in self._verdicts(cases):
            if failure is None:
                self._passed(case.name, result)
            elif failure.kind not in ("unfinished", "limit"):
                first = case, failure
                break
            else:
                first = first or (case, failure)
        if first and self.folder and not first[0].source:
            file = self.folder / f"{self.kind}-{result.name}.uir"
            result.failures.append(self._reproducer(*first, file))
        elif first:
            result.failures.append(Reproducer(first[0].name, first[1]))

    def _passed(self, case: str, result: LevelResult) -> None:
        result.passed.append(case)
        if self.worker.remark:
            result.remarks.append(f"{self.worker.remark}, on {case}")

    def _verdicts(self, cases: list[Case]) -> Iterator[tuple[Case, Failure | None]]:
        for batch in self._batches(cases):
            whole = Case(
                "several programs as one", joined([x.listing for x in batch]), "", batch[0].asks
            )
            together = None
            if len(batch) > 1:
                together = self.worker.judge(write(whole.listing), whole.asks)
                if together is None:
                    yield from ((case, None) for case in batch)
                    continue
            for case in batch:
                failure = self.worker.judge(case.source or write(case.listing), case.asks)
                together = None if failure else together
                yield case, failure
            if together and together.kind not in _PAST_A_LIMIT:  # as a batch may well be
                yield whole, together

    def _batches(self, cases: list[Case]) -> list[list[Case]]:
        """A program that faults has no values, so it would hide those of the rest of its batch."""
        batches: list[list[Case]] = []
        filling: dict[tuple[str, ...], list[Case]] = {}
        for case in cases:
            if self.kind not in _COMPILED or case.source or "large" in case.asks or _faults(case):
                batches.append([case])
            elif 0 < len(filling.get(case.asks, ())) < _BATCH:
                filling[case.asks].append(case)
            else:
                filling[case.asks] = [case]
                batches.append(filling[case.asks])
        return batches

    def _reproducer(self, case: Case, failure: Failure, file: Path) -> Reproducer:
        def judge(listing: Listing) -> Failure | None:
            return self.worker.judge(write(listing), case.asks)

        listing = case.listing
        is_small = len(listing) <= _SHORT and len(write(listing)) < 400
        is_large = "large" in case.asks  # its size is the point, and each attempt would be slow
        if not is_large and not (is_small and failure.kind in (*_PAST_A_LIMIT, "unfinished")):
            listing, failure = shrink(listing, failure, judge)
        standard = with_buffers(listing)
        if not is_large and failure.kind not in _PAST_A_LIMIT and len(standard) <= _SHORT:
            again = judge(standard)
            if again and again.kind == failure.kind:
                listing, failure = standard, again
        code = write(listing, extended=not is_valid(write(listing, extended=False)))
        command = self._command(file)
        asks = [f"asks: {' '.join(case.asks)}"] if case.asks else []
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(heading(failure, command, asks) + code, encoding="utf-8")
        is_slip = failure.kind in ("unfinished", "borrowed", "memory") or _EXCEPTION.match(
            failure.message
        )
        hint = "" if is_slip else case.hint
        return Reproducer(case.name, failure, hint, code, str(file), command)

    def _command(self, file: Path) -> str:
        terms, words = self.worker.terms, [self.kind, self.worker.spec, "--case", str(file)]
        words += ["--timeout", f"{terms.seconds:g}"] if terms.seconds != Terms.seconds else []
        words += ["--memory", f"{terms.megabytes:g}"] if terms.megabytes != Terms.megabytes else []
        words += ["--own-work"] if terms.own_work else []
        return shlex.join(["uop", "check", *words])


def read_case(file: Path) -> tuple[str, list[str]]:
    """The text of a case that somebody wrote, and what its header asks for."""
    with our_stages():
        uop_ir.parse(file.read_bytes(), path=file)
        text = file.read_text(encoding="utf-8-sig")
        if any("url" in line.attributes for line in read(text)):
            raise uop_ir.UopError(f"{file}: a case holds its own data; write it with `data=`")
        if not (trial := Trial(text)).results and not trial.graph.roots:
            raise uop_ir.UopError(f"{file} has no result: name a value %out, or write a buffer")
    asks = " ".join(_ASKS.findall(text)).split()
    for ask in asks:
        if not ASK.fullmatch(ask):  # to pass over it would give marks for a test that never ran
            example = "`# asks: max_ops=2` or `# asks: large speed=0.5`"
            raise uop_ir.UopError(f"{file}: `{ask}` cannot be asked for; write as in {example}")
    return text, asks


def heading(failure: Failure, command: str, more: Sequence[str] = ()) -> str:
    """The comments that start a reproducer."""
    values = f": expected {failure.expected}, actual {failure.actual}" if failure.expected else ""
    lines = [*more, f"Problem: {failure.message}{values}", f"Repeat: {command}"]
    return "".join(f"# {' '.join(line.splitlines())}\n" for line in lines)


def _faults(case: Case) -> bool:
    return "checks" in case.asks and Trial(write(case.listing)).expected is None

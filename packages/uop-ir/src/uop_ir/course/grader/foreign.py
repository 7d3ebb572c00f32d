"""`uop check cli`: cases, by their headers, against a compiler in any language.

The compiler is a command that takes `run`, `simplify` or `render` and a file, as `uop` does. What
it prints is judged by our interpreter, so a case needs no file of expected results.
"""

from __future__ import annotations

import hashlib
import re
import shlex
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import uop_ir
from uop_ir.course.grader.compare import Failure
from uop_ir.course.grader.foreign_judges import Header, judge
from uop_ir.course.grader.grading import heading
from uop_ir.course.grader.judges import our_stages
from uop_ir.course.grader.listing import Line, Listing, needed_by, read, write
from uop_ir.course.grader.report import LevelResult, Reproducer
from uop_ir.course.grader.shrinking import as_only_result, is_valid
from uop_ir.swap.cores import usable_cores

# Each attempt to shrink a case runs the compiler, so only the first few failures are shrunk.
_SHRUNK, _ATTEMPTS = 3, 30
_URL = re.compile(r"^[^#\n]*\burl=(\S+)", re.MULTILINE)


def _find_cases(paths: Sequence[Path]) -> list[Path]:
    cases = []
    for path in paths:
        found = [path] if path.is_file() else sorted(path.rglob("*.uir"))
        if not found:
            raise uop_ir.UopError(f"{path}: expected a .uir case or a folder of them, found none")
        cases += found
    return list(dict.fromkeys(cases))


@dataclass(frozen=True)
class Compiler:
    """`seconds`, if given, replaces each case's own limit."""

    command: str
    folder: Path
    seconds: float | None = None
    seed: int = 0

    def grade(self, paths: Sequence[Path], jobs: int = 0) -> Iterator[LevelResult]:
        """A result for each folder of cases. If they read data files, our probes join them."""
        cases, probe = _find_cases(paths), any(path.is_dir() for path in paths)
        try:
            words = shlex.split(self.command)
        except ValueError as error:
            raise uop_ir.UopError(f"--command {self.command!r}: {error}") from None
        if not words or not shutil.which(words[0]):
            raise uop_ir.UopError(f"--command {self.command!r}: there is no such program to run")
        groups: dict[str, list[Path]] = {}
        for case in cases:
            groups.setdefault(str(case.parent), []).append(case)
        shrunk, pool = 0, ThreadPoolExecutor(jobs or usable_cores())
        with tempfile.TemporaryDirectory() as scratch:
            if probe and any(_URL.search(_text(case)) for case in cases):
                groups["data files"] = _write_data_probes(Path(scratch))
            try:
                for name, group in groups.items():
                    result = LevelResult(name, None, len(group))
                    # A timed case runs alone, after the others.
                    timed = [x for x in group if "speed" in Header.of(_text(x)).fields]
                    others = [x for x in group if x not in timed]
                    verdicts = chain(pool.map(self._judge, others), map(self._judge, timed))
                    for case, failure in zip(others + timed, verdicts, strict=True):
                        ours = case.is_relative_to(scratch)
                        label = f"{name}/{case.name}" if ours else str(case)
                        if failure is None:
                            result.passed.append(label)
                            continue
                        shrunk += 1
                        result.failures.append(self._reproducer(case, label, failure, shrunk))
                    yield result
            finally:
                pool.shutdown(cancel_futures=True)

    def _judge(self, case: Path) -> Failure | None:
        try:
            with our_stages():
                judge(shlex.split(self.command), case, self.seconds, self.seed)
        except Failure as failure:
            return failure
        return None

    def _reproducer(self, case: Path, label: str, failure: Failure, number: int) -> Reproducer:
        """A copy of the case with its data, in a folder of its own; cut down if that can be."""
        file = self.folder / f"cli-{number}-{case.stem}" / case.name
        file.parent.mkdir(parents=True, exist_ok=True)
        original, text = case.read_bytes(), _text(case)
        for url in _URL.findall(text):
            source = case.parent / url
            if source.is_file() and source.resolve().is_relative_to(case.parent.resolve()):
                target = file.parent / source.resolve().relative_to(case.parent.resolve())
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(source.read_bytes())
        limit = ["--timeout", f"{self.seconds:g}"] if self.seconds else []
        seed = ["--seed", str(self.seed)] if self.seed else []
        words = ["uop", "check", "cli", "--command", self.command, str(file), *limit, *seed]
        command, code = shlex.join(words), ""
        if number <= _SHRUNK and failure.kind == "wrong" and not _URL.search(text):
            with our_stages():
                code, failure = self._shrink(text, failure, file)
        head = heading(failure, command)
        if code:
            file.write_text(head + code, encoding="utf-8")
        else:  # its very bytes may be what the case is about
            file.write_bytes(original + b"\n"[original.endswith(b"\n") :] + head.encode())
        return Reproducer(label, failure, "", code or text, str(file), command)

    def _shrink(self, text: str, failure: Failure, file: Path) -> tuple[str, Failure]:
        """The smallest part of a valid case that fails in the same way, if any does."""
        if not is_valid(text):
            return "", failure
        header = Header.of(text)
        kept = "".join(f"# {k}: {v}\n".replace(": \n", "\n") for k, v in header.fields.items())
        for part in sorted(_parts(read(text), header), key=len)[:_ATTEMPTS]:
            code = kept + write(part, extended=not is_valid(write(part, extended=False)))
            file.write_text(code, encoding="utf-8")
            if is_valid(code) and (found := self._judge(file)) and found.kind == failure.kind:
                return code, found
        return "", failure


def _parts(listing: Listing, header: Header) -> Iterator[Listing]:
    """Each assert alone, each version of memory, or each value as `%out`."""
    for line in listing:
        if line.op == {"run": "assert", "render": "after"}.get(header.verb):
            yield needed_by(listing, [line.name])
        elif header.verb == "simplify" and line.uses:
            yield as_only_result(listing, line)


def _text(case: Path) -> str:
    return case.read_bytes().decode("utf-8-sig", errors="replace")


def _write_data_probes(folder: Path) -> list[Path]:
    """Cases in which just one thing is wrong with a data file, so that no other check can help."""
    good, cases = struct.pack("<2i", 1, 2), []
    probes = {
        "sound": (good, good, "pass", "The file has the hash and the size that the line states."),
        "wrong_hash": (good[:4] * 2, good, "invalid", "The size is right, but not the sha256."),
        "too_long": (good * 2, good * 2, "invalid", "The sha256 is right, but the file is long."),
        "too_short": (good[:4], good[:4], "invalid", "The sha256 is right, but the file is short."),
        "odd_size": (good + b"\0", good + b"\0", "invalid", "The file has one byte too many."),
    }
    (folder / "data").mkdir()
    for name, (contents, hashed, verdict, reason) in probes.items():
        (folder / "data" / f"{name}.bin").write_bytes(contents)
        source = {"url": f"data/{name}.bin", "sha256": hashlib.sha256(hashed).hexdigest()}
        buffer = Line("b", "buffer", ("2",), {"dtype": "i32", "slot": "0", **source})
        rest = "%v = shrink %b 0 shape=[]\n%x = load %v\n%t = assert %x 1\n"
        cases.append(folder / f"{name}.uir")
        cases[-1].write_text(f"# expect: {verdict}\n# {reason}\n{buffer}\n{rest}", encoding="utf-8")
    return cases

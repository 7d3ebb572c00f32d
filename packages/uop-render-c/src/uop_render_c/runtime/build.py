"""One library on its way through the C compiler, which starts while parts are still arriving.

    parts -> batches, each compiled on a core of its own -> objects -> the library

Starting a compiler costs as much as a small kernel, so parts are compiled in batches. The object of
a batch is kept in the cache, with a pointer to it for each reusable part. A later library that has
such a part links that object, and so compiles only what is new. The object's other functions come
along unused.

A small library is one batch, and then the tools take as long to start as to do their work. So each
starts one step early, on the core that is idle: the compiler while Python makes the plan, and the
linker while the compiler works. Each then waits for a file that is really a pipe from us.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from uop_ir import CompilerError, DiskCache
from uop_render_c import cpu
from uop_render_c.abi import Part
from uop_render_c.runtime.compiler import INPUT, LIBRARIES, Compiler, Jobs

# Starting a compiler takes about as long as 6,000 bytes of kernels, so a batch is several times as
# long. It is no longer than that, so that the first starts early and the last ends with the others.
BATCH_BYTES = 24_000

# The linker reads its list of the symbols to export before it opens any object.
_EARLY_SOURCE = f'#include <stdint.h>\n#include "{INPUT}"\n'
_EARLY_LINK, _EXPORT_ALL = f"-Wl,--version-script={INPUT},early.o", "{ global: *; };"


def entry_name(compiler: Compiler, texts: Iterable[str], suffix: str) -> str:
    """The name in the cache for what this compiler, with its flags and processor, makes of them."""
    key = "\0".join([compiler.identity, *texts]).encode(errors="replace")
    return hashlib.sha256(key).hexdigest()[:40] + suffix


class Build:
    """Call `add` for each part, then `close`, then `finish`. Only the last of them waits."""

    def __init__(self, jobs: Jobs, cache: DiskCache) -> None:
        self._jobs, self._compiler, self._cache = jobs, jobs.compiler, cache
        self._unsent: list[Part] = []
        self._added: set[Part] = set()
        self._batches: dict[str, Sequence[Part]] = {}  # by the name of the object that each makes
        self._reused: set[str] = set()
        self._libraries = self._compiler.no_libraries
        self._numbers = itertools.count()

    def expect_little(self) -> None:
        """Get the compiler ready for a small batch of scheduled parts, before any has come."""
        if self._compiler.starts_early and cpu.cores() > 1:
            source = self._write(_EARLY_SOURCE)
            self._jobs.start_early([*self._compiler.few_passes, "-c", source, "-o", "early.o"])

    def add(self, part: Part) -> None:
        """A part may be added more than once."""
        if part.calls_libraries:
            self._libraries = LIBRARIES
        if part not in self._added and not (part.is_reusable and self._reuse(part)):
            self._unsent.append(part)
            if _size(alike := self._unsent_like(part)) >= BATCH_BYTES:
                self._send(alike)
        self._added.add(part)
        self._jobs.advance()

    def close(self) -> None:
        """There are no more parts."""
        if self._batches or _size(self._unsent) >= BATCH_BYTES:
            while self._unsent:
                self._send(self._unsent_like(self._unsent[0]))
        elif self._jobs.is_paused and self._optimisation(self._unsent):
            self._jobs.resume(_source(self._unsent))
            self._jobs.start_early([_EARLY_LINK, *self._linking()])
        else:  # in one command
            source = self._write(_source(self._unsent))
            self._jobs.start([*self._optimisation(self._unsent), source, *self._linking()])

    def finish(self) -> Path:
        """Wait for the library, and give its path."""
        self._jobs.wait()
        if self._jobs.is_paused:
            try:
                self._jobs.resume(_EXPORT_ALL)
                self._jobs.wait()
            except CompilerError:  # some linkers, such as gold, cannot read from a pipe
                self._jobs.start(["early.o", *self._linking()])
                self._jobs.wait()
        elif self._batches:
            self._jobs.start(self._linking())
            for name, parts in self._batches.items():
                self._keep(name, [part for part in parts if part.is_reusable])
            self._jobs.wait()
        if not (library := self._jobs.folder / "out.so").is_file():
            raise CompilerError(f"`{self._compiler.name}` wrote no library; is it a C compiler?")
        return library

    def _unsent_like(self, part: Part) -> list[Part]:
        """The parts that can share a batch with this one."""
        kind = (part.is_scheduled, part.is_reusable)
        return [other for other in self._unsent if (other.is_scheduled, other.is_reusable) == kind]

    def _send(self, batch: Sequence[Part]) -> None:
        self._unsent = [part for part in self._unsent if part not in batch]
        name = entry_name(self._compiler, map(self._pointer, batch), ".o")
        self._batches[name] = batch
        source = self._write(_source(batch))
        self._jobs.start([*self._optimisation(batch), "-c", source, "-o", name])

    def _linking(self) -> list[str]:
        objects = [*self._batches, *sorted(self._reused - set(self._batches))]
        return ["-shared", *objects, "-o", "out.so", *self._libraries]

    def _optimisation(self, parts: Sequence[Part]) -> Sequence[str]:
        is_scheduled = all(part.is_scheduled for part in parts)
        return self._compiler.few_passes if is_scheduled else ()

    def _write(self, source: str) -> str:
        name = f"{next(self._numbers)}.c"
        (self._jobs.folder / name).write_text(source, encoding="utf-8")
        return name

    # ---- Objects in the cache

    def _pointer(self, part: Part) -> str:
        return entry_name(self._compiler, [*part.needs, part.text], ".part")

    def _reuse(self, part: Part) -> bool:
        """Copy in an object that holds the part, if the cache has one."""
        if (pointer := self._cache.read(self._pointer(part))) is None:
            return False
        if (name := pointer.decode()) not in self._reused:
            if (contents := self._cache.read(name)) is None:
                return False
            (self._jobs.folder / name).write_bytes(contents)
            self._reused.add(name)
        return True

    def _keep(self, name: str, parts: Sequence[Part]) -> None:
        if parts:
            self._cache.write(name, (self._jobs.folder / name).read_bytes())
        for part in parts:
            self._cache.write(self._pointer(part), name.encode())


def _size(parts: Iterable[Part]) -> int:
    return sum(len(part.text) for part in parts)


def _source(parts: Sequence[Part]) -> str:
    needs = dict.fromkeys(text for part in parts for text in part.needs)
    return "\n".join([*needs, *(part.text for part in parts), ""])

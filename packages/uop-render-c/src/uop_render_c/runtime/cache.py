"""Libraries, from the disk cache or else from the compiler.

A library's name is a hash of its source, the compiler, the flags and the processor. The cache
checks it before it is loaded: the loader can crash on a truncated file.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from uop_ir import CompilerError, DiskCache
from uop_render_c import cpu
from uop_render_c.abi import Part, parts_of
from uop_render_c.runtime.build import Build, entry_name
from uop_render_c.runtime.compiler import Jobs, find_compiler

_FAILURES = (OSError, CompilerError)  # a full disk shows itself in either way
_Add = Callable[[Iterable[Part]], None]
_Submit = Callable[[Iterable[Part], Callable[[], str]], None]


def library(source: str) -> ctypes.CDLL:
    """A source, compiled and loaded. Where the cache is of no use, a temporary folder serves."""
    cache, name = DiskCache.current(), _name(source)
    if cache.read(name) is not None:
        with contextlib.suppress(OSError):  # another process has just removed it
            return ctypes.CDLL(str(cache.folder / name))
    with contextlib.suppress(*_FAILURES), cache.workspace() as folder:
        return _build_and_load(source, folder, cache)
    import tempfile  # slow to import, and seldom needed

    try:
        with tempfile.TemporaryDirectory(prefix="build-", ignore_cleanup_errors=True) as temporary:
            return _build_and_load(source, Path(temporary).absolute(), cache)
    except OSError as error:
        raise CompilerError(
            f"cannot build and load a library, in {cache.folder} or in a temporary folder: {error}"
        ) from None


@contextlib.contextmanager
def building_ahead(expect_little: bool) -> Iterator[tuple[_Add, _Submit]]:
    """Builds a library beside the `with` block, at whose end it is put in the cache.

    The block gets two functions. The first takes parts as soon as they are written. The second is
    called once, with all the parts and with what then gives their sum. This only fills the cache,
    so a failure is left for `library` to meet again and to report.
    """
    cache, build, name = DiskCache.current(), None, None

    def add(parts: Iterable[Part]) -> None:
        nonlocal build
        try:
            if build and cpu.cores() > 1:  # An early start gains nothing without an idle core.
                for part in parts:
                    build.add(part)
        except _FAILURES:
            build = None

    def submit(parts: Iterable[Part], source: Callable[[], str]) -> None:
        nonlocal name
        with contextlib.suppress(*_FAILURES):
            if build:
                for part in parts:
                    build.add(part)
                if cache.read(wanted := _name(source())) is None:
                    build.close()
                    name = wanted

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(*_FAILURES):
            if cache.limit:
                jobs = stack.enter_context(_jobs(stack.enter_context(cache.workspace())))
                build = Build(jobs, cache)
                if expect_little:
                    build.expect_little()
        yield add, submit
        with contextlib.suppress(*_FAILURES):
            if build and name:
                cache.write(name, build.finish().read_bytes())


@contextlib.contextmanager
def building_meanwhile(source: str) -> Iterator[None]:
    """Like `building_ahead`, for a source that is written already."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(CompilerError):
            if DiskCache.current().read(_name(source)) is None:
                _, submit = stack.enter_context(building_ahead(expect_little=False))
                submit(parts_of(source), lambda: source)
        yield


def _name(source: str) -> str:
    return entry_name(find_compiler(), [source], ".so")


def _jobs(folder: Path) -> contextlib.closing[Jobs]:
    return contextlib.closing(Jobs(find_compiler(), folder))


def _build_and_load(source: str, folder: Path, cache: DiskCache) -> ctypes.CDLL:
    with _jobs(folder) as jobs:
        build = Build(jobs, cache)
        for part in parts_of(source):
            build.add(part)
        build.close()
        path = build.finish()
    # The loader knows a library by its path, and another source's may once have had this one.
    path = path.replace(folder / _name(source))
    loaded = ctypes.CDLL(str(path))
    cache.write(path.name, path.read_bytes())
    return loaded

"""Libraries, from the disk cache or else from the compiler.

A library's name is a hash of its source, the compiler, the flags and the processor. The cache
checks it before it is loaded: the loader can crash on a truncated file.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from uop_ir import DiskCache
from uop_render_c.abi import Part, parts_of
from uop_render_c.runtime.build import Build, entry_name
from uop_render_c.runtime.compiler import CompilerError, Jobs, find_compiler

_FAILURES = (OSError, CompilerError)  # a full disk shows itself in either way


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


def build_ahead(parts: Iterable[Part], source: Callable[[], str]) -> None:
    """Compile `parts` as they come, and keep the library as that of `source()`, their sum.

    This only fills the cache, so a failure is left for `library` to meet again and to report.
    """
    if not (cache := DiskCache.current()).limit:
        return
    with contextlib.suppress(*_FAILURES), cache.workspace() as folder, _jobs(folder) as jobs:
        build = Build(jobs, cache)
        for part in parts:
            build.add(part)
        if cache.read(name := _name(source())) is None:
            build.close()
            cache.write(name, build.finish().read_bytes())


@contextlib.contextmanager
def building_meanwhile(source: str) -> Iterator[None]:
    """Like `build_ahead`, for a small source, whose compiler runs beside the `with` block."""
    cache, build = DiskCache.current(), None
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(*_FAILURES):
            if cache.limit and cache.read(name := _name(source)) is None:
                jobs = stack.enter_context(_jobs(stack.enter_context(cache.workspace())))
                build = _started(source, jobs, cache)
        yield
        with contextlib.suppress(*_FAILURES):
            if build:
                cache.write(name, build.finish().read_bytes())


def _name(source: str) -> str:
    return entry_name(find_compiler(), [source], ".so")


def _jobs(folder: Path) -> contextlib.closing[Jobs]:
    return contextlib.closing(Jobs(find_compiler(), folder))


def _started(source: str, jobs: Jobs, cache: DiskCache) -> Build:
    build = Build(jobs, cache)
    for part in parts_of(source):
        build.add(part)
    build.close()
    return build


def _build_and_load(source: str, folder: Path, cache: DiskCache) -> ctypes.CDLL:
    with _jobs(folder) as jobs:
        path = _started(source, jobs, cache).finish()
    # The loader knows a library by its path, and another source's may once have had this one.
    path = path.replace(folder / _name(source))
    loaded = ctypes.CDLL(str(path))
    cache.write(path.name, path.read_bytes())
    return loaded

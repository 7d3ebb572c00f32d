"""The disk cache of compiled libraries.

A library is named by a hash of its source, the compiler, the flags and the processor. It is built
in a folder of its own and renamed into place, so processes need no lock and a killed one leaves no
half-written entry. It ends with a seal, a hash of its name and contents, which is checked before
loading: the loader can crash on a truncated file, and would happily run a foreign one.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from uop_ir import SettingError
from uop_render_c.runtime.compiler import Compiler, CompilerError, find_compiler

DEFAULT_MEGABYTES = 512
ABANDONED_SECONDS = 3600  # no compile takes this long, so an older build folder has no owner
_SEAL_BYTES = hashlib.sha256().digest_size


def location() -> Path:
    """This user's folder of libraries. It may not exist yet."""
    if not (root := os.environ.get("UOP_CACHE")):
        import platformdirs

        root = platformdirs.user_cache_dir("uop")
    return Path(os.path.abspath(os.path.expanduser(root)), f"compiled-{os.geteuid()}")


def size_limit() -> int:
    """The most bytes that the cache keeps."""
    setting = os.environ.get("UOP_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not setting.isdecimal():
        raise SettingError(f"UOP_CACHE_MB={setting}: expected a whole number of megabytes")
    return int(setting) << 20


def entries(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """The libraries in `folder`, the least recently used first."""
    found = []
    for path in folder.glob("*.so"):
        with contextlib.suppress(OSError):  # another process may be trimming too
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime_ns)


def trim(folder: Path, limit: int) -> None:
    """Remove libraries until the rest fit in `limit` bytes, and what killed builds left."""
    found = entries(folder)
    total = sum(status.st_size for _, status in found)
    for path, status in found:
        if total > limit:
            with contextlib.suppress(OSError):
                path.unlink()
            total -= status.st_size
    for path in folder.glob("build-*"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(path)


def clear(folder: Path) -> None:
    trim(folder, -1)


def library(pieces: Sequence[str]) -> ctypes.CDLL:
    """A source, compiled and loaded. Where the cache is of no use, a temporary folder serves."""
    compiler, limit = find_compiler(), size_limit()
    key = hashlib.sha256("\0".join([compiler.identity, *pieces]).encode(errors="replace"))
    name = f"{key.hexdigest()[:40]}.so"
    if folder := _private_folder():
        with contextlib.suppress(OSError):
            return _load(folder / name)
        with contextlib.suppress(OSError, CompilerError):  # a full disk fails in either way
            loaded = _build(compiler, pieces, name, folder)
            trim(folder, limit)
            return loaded
    try:
        return _build(compiler, pieces, name, None)
    except OSError as error:
        raise CompilerError(
            f"cannot build and load a library, in {location()} or in a temporary folder: {error}"
        ) from None


def _private_folder() -> Path | None:
    """The cache, if it can be had and nobody else can write to it."""
    folder = location()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            return None
        if status.st_mode & 0o077:
            folder.chmod(0o700)
            if status.st_mode & 0o022:  # anyone could have put a library here, seal and all
                clear(folder)
        return None if folder.stat().st_mode & 0o022 else folder
    except OSError:
        return None


def _seal(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _load(path: Path) -> ctypes.CDLL:
    contents = path.read_bytes()
    if contents[-_SEAL_BYTES:] != _seal(path.name, contents[:-_SEAL_BYTES]):
        raise OSError(f"{path} is damaged")
    with contextlib.suppress(OSError):
        os.utime(path)
    return ctypes.CDLL(str(path))


def _build(compiler: Compiler, pieces: Sequence[str], name: str, cache: Path | None) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(
        prefix="build-", dir=cache, ignore_cleanup_errors=True
    ) as work:
        path = compiler.build(pieces, Path(work).absolute())
        seal = _seal(name, path.read_bytes())
        with path.open("ab") as file:
            file.write(seal)
        path = path.replace((cache or path.parent) / name)
        return ctypes.CDLL(str(path))

"""The cache: one file for each sha256, named by it.

Bytes arrive in a scratch file that has no name, so a failure or a kill leaves nothing behind.
Only once they are verified are they copied beside their final place and renamed into it. That
needs no lock: two processes that race each put the same bytes there.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
import tempfile
from pathlib import Path
from typing import IO

CHUNK = 1 << 16


def digest(file: IO[bytes]) -> str:
    """The sha256 of all of an open file."""
    file.seek(0)
    state = hashlib.sha256()
    while chunk := file.read(CHUNK):
        state.update(chunk)
    return state.hexdigest()


def preferred_folder() -> Path:
    if root := os.environ.get("UOP_CACHE"):
        return Path(os.path.expanduser(root)).absolute() / "data"
    import platformdirs

    return Path(platformdirs.user_cache_dir("uop"), "data")


def writable_folder() -> Path:
    """The cache folder or, if that cannot be written, a private one among the temporary files."""
    folder = preferred_folder()
    try:
        if folder.is_absolute():  # with no home, the path still starts with "~"
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    except OSError:
        pass
    return _temporary_folder()


def _temporary_folder() -> Path:
    if hasattr(os, "getuid"):
        folder = Path(tempfile.gettempdir(), f"uop-data-{os.getuid()}")
        if not os.path.lexists(folder):
            folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        ours = status.st_uid == os.getuid() and not status.st_mode & 0o077
        if ours and stat.S_ISDIR(status.st_mode):
            return folder
    return Path(tempfile.mkdtemp(prefix="uop-data-"))


def stored_digest(path: Path) -> str | None:
    """The sha256 of a cached file as it is now, or None if there is none to read."""
    try:
        with path.open("rb") as file:
            return digest(file)
    except OSError:
        return None


def publish(verified: IO[bytes], path: Path) -> None:
    """Make `path` hold the bytes of `verified`, all at once."""
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=".new-")
    try:
        with os.fdopen(handle, "wb") as copy:
            verified.seek(0)
            shutil.copyfileobj(verified, copy)
        os.replace(name, path)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise

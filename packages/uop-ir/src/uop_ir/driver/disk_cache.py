"""The folder in which stages keep their work from one process to the next.

An entry is written under a name of its own and renamed into place, so processes need no lock, and a
killed one leaves no half-written entry. It ends with a seal, a hash of its name and contents, which
is checked before use. So a damaged entry, or one under another's name, is the same as none.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from uop_ir.errors import SettingError
from uop_ir.swap.system import user_id

DEFAULT_MEGABYTES = 512
ABANDONED_SECONDS = 3600  # no compile takes this long, so an older workspace has no owner
SPARE_SHARE = 0.1  # a full cache is trimmed this far below its limit, so that trimming is rare
_SEAL_BYTES = hashlib.sha256().digest_size
_KILOBYTE = 1024


def verdict_folder() -> Path:
    """Where this user's verdicts of `UOP_OPT=2` are kept. It may not exist yet."""
    return _users_folder("search")


def _users_folder(purpose: str) -> Path:
    if not (root := os.environ.get("UOP_CACHE")):
        import platformdirs

        root = platformdirs.user_cache_dir("uop")
    return Path(os.path.abspath(os.path.expanduser(root)), f"{purpose}-{user_id()}")


@dataclass(frozen=True)
class DiskCache:
    """Named strings of bytes in `folder`. Past `limit` bytes, the least recently used go.

    An entry's name is a file name with a suffix, such as `3fa9.so`. A cache that cannot be read or
    written is no error: it merely holds nothing.
    """

    folder: Path
    limit: int

    @staticmethod
    def current() -> DiskCache:
        """This user's cache, as `UOP_CACHE` and `UOP_CACHE_MB` now have it."""
        setting = os.environ.get("UOP_CACHE_MB") or str(DEFAULT_MEGABYTES)
        if not setting.isdecimal():
            raise SettingError(f"UOP_CACHE_MB={setting}: expected a whole number of megabytes")
        return DiskCache(_users_folder("compiled"), int(setting) << 20)

    def read(self, name: str) -> bytes | None:
        """What was written under `name`, if it is still there and whole."""
        try:
            self._make_private()
            sealed = (self.folder / name).read_bytes()
        except OSError:
            return None
        contents = sealed[:-_SEAL_BYTES]
        if sealed[-_SEAL_BYTES:] != _seal(name, contents):
            return None
        with contextlib.suppress(OSError):
            os.utime(self.folder / name)
        return contents

    def write(self, name: str, contents: bytes) -> None:
        """Keep `contents`, if there is room. They start the file `folder / name`."""
        with contextlib.suppress(OSError):
            draft = self._unused_path()
            try:
                draft.write_bytes(contents + _seal(name, contents))
                draft.replace(self._place_for(name))
            finally:
                draft.unlink(missing_ok=True)
            if self._add_to_tally(len(contents) + _SEAL_BYTES) > self.limit:
                self._trim(int(self.limit * (1 - SPARE_SHARE)))

    @contextlib.contextmanager
    def workspace(self) -> Iterator[Path]:
        """An empty folder on the cache's disk, for a `with` block. Raises `OSError` if none."""
        path = self._unused_path()
        self._remove_abandoned()
        try:
            path.mkdir()
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def tool_folder(self, name: str) -> Path:
        """A folder for another program's cache, outside the limit. Raises `OSError` if none."""
        self._make_private()
        (folder := self.folder / "tools" / name).mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} is read-only")
        return folder

    def entries(self) -> list[tuple[Path, os.stat_result]]:
        """The files of all entries, the least recently used first."""
        found = []
        for path in self.folder.glob("*.*"):
            with contextlib.suppress(OSError):  # another process may be trimming too
                found.append((path, path.lstat()))
        return sorted(found, key=lambda entry: entry[1].st_mtime_ns)

    def clear(self) -> None:
        """Remove every entry that can be removed."""
        self._trim(-1)
        shutil.rmtree(self.folder / "tools", ignore_errors=True)
        self._remove_abandoned()

    def _place_for(self, name: str) -> Path:
        """The path for a file, cleared of any folder that stands in its way."""
        if (path := self.folder / name).is_dir():
            _remove(path)
        return path

    def _unused_path(self) -> Path:
        self._make_private()
        (work := self.folder / "work").mkdir(exist_ok=True)
        return work / os.urandom(8).hex()

    def _make_private(self) -> None:
        """Make the folder, or raise `OSError` unless it is ours and closed to everybody else."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not hasattr(os, "geteuid"):  # on Windows, a file's mode does not say who may write it
            return
        status = self.folder.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise PermissionError(f"{self.folder} is not a folder of this user's")
        if status.st_mode & 0o077:
            self.folder.chmod(0o700)
            if status.st_mode & 0o022:  # anyone could have put an entry here, seal and all
                self.clear()
            if self.folder.stat().st_mode & 0o022:
                raise PermissionError(f"others can write to {self.folder}")

    def _add_to_tally(self, size: int) -> int:
        """Count `size` more bytes, and give a bound on the size of all the entries.

        Listing a full cache takes longer than a small compile. So the file `tally` grows by a byte
        for each kilobyte that is written, which needs no lock, and only a trim lists the entries.
        """
        with self._place_for("tally").open("ab", buffering=0) as tally:
            if not tally.tell():  # it is new, though there may be entries
                size = sum(status.st_size for _, status in self.entries())
            tally.write(bytes(size // _KILOBYTE + 1))
            return tally.tell() * _KILOBYTE

    def _trim(self, limit: int) -> None:
        entries = self.entries()
        total = sum(status.st_size for _, status in entries)
        for path, status in entries:
            if total > limit:
                _remove(path)
                total -= status.st_size
        _remove(self.folder / "tally")  # the next write counts afresh

    def _remove_abandoned(self) -> None:
        for path in self.folder.glob("work/*"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    _remove(path)


def _remove(path: Path) -> None:
    """Remove a file or a folder, if that can be done. What a link points to is left alone."""
    with contextlib.suppress(OSError):
        (shutil.rmtree if stat.S_ISDIR(path.lstat().st_mode) else os.unlink)(path)


def _seal(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()

"""Writing files so that a kill leaves the old ones whole, and no pile of half-written ones.

Drafts are written in a scratch folder beside their destination, and then renamed onto it. A writer
holds a lock on its scratch folder, which the system lets go of when the process dies. So a folder
that can be locked is a dead writer's, and the next writer removes it.
"""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

# Between its making and its locking, a folder looks abandoned, and another writer may remove it.
_ATTEMPTS = 100


@contextmanager
def replacing(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """A draft for each of these files of one folder. They take their places if the block succeeds.

    No file is replaced until all are on the disk, and one that is replaced keeps its permissions.
    """
    for path in paths:
        if path.exists() and not path.is_file():
            raise OSError(f"{path.name} is not a regular file")
    user = os.getuid() if hasattr(os, "getuid") else 0
    with _scratch_folder(paths[0].parent / f".uop-drafts-{user}") as scratch:
        drafts = [scratch / f"{k}.draft" for k in range(len(paths))]
        yield drafts
        for draft, path in zip(drafts, paths, strict=True):
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            # The lock has the permissions of a new file, whatever the draft's writer gave it.
            shutil.copymode(path if path.exists() else scratch / "lock", draft)
        for draft, path in zip(drafts, paths, strict=True):
            draft.replace(path)


@contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`, which itself exists only while it holds any."""
    if not parent.is_symlink():
        _remove_abandoned(parent)
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, parent)
        for _ in range(_ATTEMPTS):
            mine = parent / secrets.token_hex(8)
            stack.callback(shutil.rmtree, mine, ignore_errors=True)
            with suppress(FileExistsError):
                parent.mkdir()
            with suppress(FileNotFoundError):
                mine.mkdir()
                lock = stack.enter_context((mine / "lock").open("a"))
                with suppress(OSError):  # where there are no locks, no writer removes another's
                    _lock(lock, wait=True)
                if _still_in_place(lock):
                    break
        else:
            raise OSError(f"cannot make a folder in {parent}")
        yield mine


def _remove_abandoned(parent: Path) -> None:
    with suppress(OSError):  # most often, there is no such folder
        for folder in list(parent.iterdir()):
            with suppress(OSError), (folder / "lock").open("a") as lock:
                _lock(lock, wait=False)
                if _still_in_place(lock):
                    shutil.rmtree(folder)


def _still_in_place(lock: IO[str]) -> bool:
    """Whether this open file still has its name. One that was removed guards nothing."""
    return os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name))


def _lock(file: IO[str], wait: bool) -> None:
    try:
        import fcntl
    except ImportError:
        raise OSError("Windows has no such locks") from None
    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()

"""`fetch`: the cache, then the user's mirror, then each URL, until one has the right bytes."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import quote, unquote, urlsplit

from uop_data import store
from uop_data.errors import FetchError, SourceError
from uop_data.wanted import Wanted


def fetch(
    url: str,
    sha256: str,
    *,
    size: int | None = None,
    mirrors: Sequence[str] = (),
    name: str | None = None,
    timeout: float = 30.0,
    progress: bool | None = None,
) -> Path:
    """The path of a cached file with this sha256, downloaded if need be, and checked on each call.

    `UOP_DATA_MIRROR` (a folder or a URL) is tried first, under `name` and under the file name in
    `url`; then `url`; then each of `mirrors`, which are whole URLs. A body longer than `size`
    bytes is dropped at once. `timeout` is the longest silence, in seconds. The progress bar goes
    to stderr, by default if that is a terminal. Raises `FetchError` if every source fails.
    """
    urls = [url, *([mirrors] if isinstance(mirrors, str) else mirrors)]
    _check_arguments(urls, sha256, size, timeout)
    names = _file_names(name, url) or [sha256]
    wanted = Wanted(names[0], sha256.lower(), size)
    path = store.preferred_folder() / wanted.sha256
    if (found := store.stored_digest(path)) == wanted.sha256:
        return path
    report = [f"{path}: the cached copy is damaged: sha256 {found}"] if found else []
    path = store.writable_folder() / wanted.sha256
    if store.stored_digest(path) == wanted.sha256:
        return path
    if progress is None:
        progress = sys.stderr is not None and sys.stderr.isatty()
    with tempfile.TemporaryFile(dir=path.parent) as scratch:
        for source in [*_user_mirror(names), *urls]:
            try:
                _obtain(source, wanted, scratch, timeout, progress)
                store.publish(scratch, path)
                return path
            except (SourceError, OSError) as error:
                reason = getattr(error, "strerror", None) or error
                report.append(f"{_without_password(source)}: {reason}")
    raise FetchError(
        f"could not get {wanted.name}, with sha256 {wanted.sha256}:\n"
        + "".join(f"  {line}\n" for line in report)
        + f"Get it by hand and save it as {path}\n"
        + f"or as {wanted.name} in a folder that UOP_DATA_MIRROR names."
    )


def _check_arguments(urls: list[str], sha256: str, size: int | None, timeout: float) -> None:
    if not isinstance(sha256, str) or not re.fullmatch(r"[0-9a-fA-F]{64}", sha256):
        raise ValueError(f"sha256 must be 64 hex digits, as sha256sum prints them; got {sha256!r}")
    for url in urls:
        if not _is_url(url):
            raise ValueError(f"expected a URL that starts with https:// or http://, got {url!r}")
    if size is not None and size < 0:
        raise ValueError(f"size is a count of bytes; got {size}")
    if timeout is None or not 0 < timeout < float("inf"):
        raise ValueError(f"timeout must be a positive number of seconds; got {timeout}")


def _is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("https://", "http://"))


def _without_password(source: str | Path) -> str:
    return re.sub(r"(?<=://)[^/@]*@", "", str(source))


def _file_names(name: str | None, url: str) -> list[str]:
    """The names that a mirror may know the file by. None of them can lead out of a folder."""
    names = (PurePosixPath(path).name for path in (name or "", unquote(urlsplit(url).path)))
    return [name for name in dict.fromkeys(names) if name not in ("", "..") and "\0" not in name]


def _user_mirror(names: list[str]) -> list[str | Path]:
    mirror = os.environ.get("UOP_DATA_MIRROR")
    if not mirror:
        return []
    if _is_url(mirror):
        return [f"{mirror.rstrip('/')}/{quote(name)}" for name in names]
    folder = unquote(urlsplit(mirror).path) if mirror.startswith("file://") else mirror
    return [Path(os.path.expanduser(folder), name) for name in names]


def _obtain(
    source: str | Path, wanted: Wanted, scratch: IO[bytes], timeout: float, progress: bool
) -> None:
    if isinstance(source, Path):
        with source.open("rb") as file:
            wanted.copy(file, scratch)
    else:
        from uop_data.download import download  # requests takes 0.1 s to import

        download(source, wanted, scratch, timeout, progress)

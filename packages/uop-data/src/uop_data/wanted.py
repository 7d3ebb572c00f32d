"""What is known of a file before it arrives, and the checks that follow from that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import IO

from uop_data.errors import SourceError
from uop_data.store import CHUNK, digest

# A file whose size is not given may be this big. The limit stops a body that never ends.
MAX_UNSTATED_SIZE = 4 << 30


@dataclass(frozen=True)
class Wanted:
    """A file's name (for messages), its sha256, and its size in bytes if that is known."""

    name: str
    sha256: str
    size: int | None

    def check_length(self, length: int, *, slack: int = 0) -> None:
        """Refuse a body of `length` bytes or more, if that is too long to be this file."""
        if self.size is None and length > MAX_UNSTATED_SIZE:
            raise SourceError(f"over {MAX_UNSTATED_SIZE >> 30} GiB; give the size to allow that")
        if self.size is not None and length > self.size + slack:
            raise SourceError(f"too big: {length:,} bytes or more, expected {self.size:,}")

    def mismatch(self, file: IO[bytes]) -> str | None:
        """How `file` differs from the one wanted, or None if it is the one."""
        found = digest(file)
        if found == self.sha256:
            return None
        length = file.tell()
        file.seek(0)
        is_page = file.read(256).lstrip().lower().startswith((b"<!doctype html", b"<html"))
        what = "an HTML page (a login or error page?)" if is_page else "wrong contents"
        return f"{what}: {length:,} bytes with sha256 {found}"

    def copy(self, source: IO[bytes], scratch: IO[bytes]) -> None:
        """Fill `scratch` from `source`, and raise unless it then is the file wanted."""
        empty(scratch)
        while chunk := source.read(CHUNK):
            self.check_length(scratch.tell() + len(chunk))
            scratch.write(chunk)
        if reason := self.mismatch(scratch):
            raise SourceError(reason)


def empty(file: IO[bytes]) -> None:
    file.seek(0)
    file.truncate()

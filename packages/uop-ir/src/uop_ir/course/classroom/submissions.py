"""What students hand in: a lab's folder, a file or an archive, under any name."""

from __future__ import annotations

import os
import re
import shutil
import tarfile
import tomllib
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from uop_ir.course.lab import FUNCTIONS
from uop_ir.errors import UopError

# A lab has ten files, of a few kilobytes. These leave room for a report and a handout as well.
MAX_MEGABYTES, MAX_FILES = 100, 5000

_CLUTTER = re.compile(r"\..*|__MACOSX|__pycache__|site-packages|Thumbs\.db|desktop\.ini")
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.gz)$", re.IGNORECASE)
_TEST = re.compile(r"test_.*|conftest|setup")
# What a damaged archive raises. A zip with a password raises RuntimeError.
_UNREADABLE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, tarfile.TarError, zlib.error)


class SubmissionError(UopError):
    """There is no stage to grade in a submission."""


class Submission(NamedTuple):
    name: str
    path: Path


def submissions_in(folder: Path, leave_out: Sequence[Path | None] = ()) -> list[Submission]:
    """One for each entry of `folder`. Its name is the entry's, less the ending if that is clear."""
    others = {os.path.realpath(path) for path in leave_out if path}
    paths = [path for path in folder.iterdir() if not _CLUTTER.fullmatch(path.name)]
    paths = [path for path in paths if os.path.realpath(path) not in others]
    if not paths:
        raise UopError(f"{folder} is empty; it should have a folder or a file for each student")
    short = {p: p.name if p.is_dir() else _without_ending(p.name) for p in paths}
    uses = Counter(name.casefold() for p in paths for name in {p.name, short[p]})
    names = {p: short[p] if uses[short[p].casefold()] == 1 else p.name for p in paths}
    return sorted((Submission(names[p], p) for p in paths), key=lambda x: (x.name.casefold(), x))


def _without_ending(name: str) -> str:
    return re.sub(r"(?i)\.(py|zip|tar|tgz|tar\.gz)$", "", name)


def printable(name: str) -> str:
    """A file's name as text on one line, with accents joined to their letters as on Linux."""
    text = unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


# ---- Making a copy


def copy_submission(source: Path, target: Path) -> None:
    """Copy the plain files of a submission into the folder `target`, unpacking its archives."""
    room = MAX_MEGABYTES * 2**20
    try:
        for count, (path, stream) in enumerate(_contents(source), 1):
            if count > MAX_FILES:
                raise SubmissionError(f"it has more than {MAX_FILES} files")
            if (room := room - len(data := stream.read(room + 1))) < 0:
                raise SubmissionError(f"it is larger than {MAX_MEGABYTES} MB")
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            (target / path).write_bytes(data)
    except _UNREADABLE as error:
        raise SubmissionError(f"it cannot be read: {error}") from None


def _contents(source: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    """Each file, and its place in the copy. An archive becomes a folder of the same name."""
    for file in _files_under(source) if source.is_dir() else [source] * source.is_file():
        place = file.relative_to(source) if source.is_dir() else Path(file.name)
        if not _ARCHIVE.search(file.name):
            with file.open("rb") as stream:
                yield place, stream
            continue
        for name, member in _members(file):
            # This also leaves out a name with "..", which would lead out of the copy.
            parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
            if parts and not any(map(_CLUTTER.fullmatch, parts)):
                yield place.joinpath(*parts), member


def _files_under(folder: Path) -> Iterator[Path]:
    """Links are not followed, as one could lead to the work of somebody else."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _CLUTTER.fullmatch(name)]
        files = (Path(parent, name) for name in names if not _CLUTTER.fullmatch(name))
        yield from (file for file in files if file.is_file() and not file.is_symlink())


def _members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.filename.endswith(("/", "\\")):
                    with zipped.open(entry) as stream:
                        yield entry.filename, stream
    else:
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isfile() and (found := tar.extractfile(member)):
                    yield member.name, found


# ---- Finding the stage in a copy


def find_stage(kind: str, copy: Path) -> tuple[Path, str]:
    """The folder to run in, and the stage's "module:attribute".

    The best sign is an entry point, then the lab's name for the file, then its name for the
    function. A file that is found by the last is given the lab's name, so that it can be imported.
    """
    module, function = f"my_{kind}", FUNCTIONS[kind]
    files = sorted(file for file in copy.rglob("*") if file.is_file())
    projects = {file: found for file in files if (found := _entry_point(kind, file))}
    if projects:
        return projects[_topmost(list(projects), copy)]
    sources = [x for x in files if x.suffix.lower() == ".py" and not _TEST.fullmatch(x.stem)]
    defines = re.compile(rf"(?m)^(\xef\xbb\xbf)?(def +{function}\b|{function} *=)".encode())
    candidates = (
        [file for file in sources if file.name == f"{module}.py"]
        or [file for file in sources if defines.search(file.read_bytes())]
        or sources
    )
    if not candidates:
        raise SubmissionError(f"it has no Python file; expected {module}.py")
    file = _topmost(candidates, copy)
    if file.name.lower() != f"{module}.py":
        shutil.copyfile(file, file.with_name(f"{module}.py"))
    else:
        file.rename(file.with_name(f"{module}.py"))
    return file.parent, f"{module}:{function}"


def _entry_point(kind: str, file: Path) -> tuple[Path, str] | None:
    """The stage that a pyproject.toml registers, if its module is in the submission."""
    if file.name != "pyproject.toml":
        return None
    try:
        project = tomllib.loads(file.read_text("utf-8-sig"))["project"]
        [spec] = project["entry-points"][f"uop.{kind}"].values()
        top = re.split(r"[.:]", spec)[0]
    except (ValueError, KeyError, TypeError, AttributeError):
        return None  # The stage may be sound, though this file is not.
    for folder in (file.parent, file.parent / "src") if top.isidentifier() else ():
        if (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file():
            return folder, spec
    return None


def _topmost(files: Sequence[Path], copy: Path) -> Path:
    """A file in a deeper folder is taken for a spare. Between equals we do not guess."""
    depth = min(len(file.parts) for file in files)
    first, *others = [file for file in files if len(file.parts) == depth]
    if others:
        names = " or ".join(str(file.relative_to(copy)) for file in (first, *others[:3]))
        raise SubmissionError(f"the stage could be in {names}; leave only one")
    return first

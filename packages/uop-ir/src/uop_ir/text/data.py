"""A buffer's first contents: the literals of `data=`, or the file that `url=` names."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.dtype import DType, Scalar, dtypes
from uop_ir.text.syntax import Statement, dtype_of_literal, read_literal

_DIGEST = re.compile(r"[0-9a-f]{64}")
_RELATIVE_PATH = re.compile(r"[A-Za-z0-9_.-][A-Za-z0-9_./-]*")


def fits(value: Scalar, dtype: DType) -> bool:
    """Whether a literal is of `dtype`'s kind, and within its limits."""
    if dtype_of_literal(value).kind != dtype.kind:
        return False
    return not dtype.is_int or dtype.limits[0] <= value <= dtype.limits[1]


def read_literals(statement: Statement, dtype: DType, count: int) -> NDArray[Any]:
    items = statement.items("data")
    if len(items) != count:
        reason = f"{statement.op}: expected {count} literals in `data=`, found {len(items)}"
        raise statement.error(reason, "data")
    values = [read_literal(item) for item in items]
    for k, value in enumerate(values):
        if value is None or not fits(value, dtype):
            raise statement.bad_item(f"literals of dtype {dtype}", "data", k, items[k])
    with np.errstate(over="ignore"):
        return np.array(values, np.float64 if dtype.is_float else dtype.numpy).astype(dtype.numpy)


def read_contents(
    statement: Statement, dtype: DType, count: int, folder: Path
) -> NDArray[Any] | None:
    """What a `buffer` line fills its buffer with, or None for zeros."""
    given = statement.attributes
    for key, partner in (("url", "sha256"), ("sha256", "url")):
        if key in given and partner not in given:
            raise statement.error(f"buffer: expected `{partner}=` with `{key}=`, found none", key)
    if "url" not in given:
        return read_literals(statement, dtype, count) if "data" in given else None
    if "data" in given:
        raise statement.error("buffer: expected `data=` or `url=`, found both", "data")
    if not _DIGEST.fullmatch(given["sha256"]):
        raise statement.mismatch("64 lower-case hex digits", "sha256")
    remote = given["url"].startswith("https://")
    raw = _read_file(
        statement,
        _fetch(statement, count * dtype.itemsize) if remote else _locate(statement, folder),
        dtype,
        count,
    )
    if (digest := hashlib.sha256(raw).hexdigest()) != given["sha256"]:
        reason = f"buffer: expected a file with sha256 {given['sha256']}, found {digest}"
        raise statement.error(reason, "sha256")
    if dtype is dtypes.bool and (largest := np.frombuffer(raw, np.uint8).max(initial=0)) > 1:
        raise statement.error(f"buffer: expected bool bytes of 0 or 1, found {largest}", "url")
    bits = np.frombuffer(raw, f"<u{dtype.itemsize}").astype(f"=u{dtype.itemsize}", copy=False)
    return bits.view(dtype.numpy)


def _locate(statement: Statement, folder: Path) -> Path:
    url = statement.attributes["url"]
    if not _RELATIVE_PATH.fullmatch(url) or ".." in url.split("/"):
        expected = "`https://...`, or a relative path of letters, digits and `_.-/` with no `..`"
        raise statement.mismatch(expected, "url")
    path = Path(os.path.realpath(folder / url))
    if not path.is_relative_to(os.path.realpath(folder)):
        reason = f"buffer: expected a file inside the program's folder, found a link to {path}"
        raise statement.error(reason, "url")
    return path


def _fetch(statement: Statement, size: int) -> Path:
    from importlib.metadata import entry_points  # slow, and seldom needed

    url, sha256 = statement.attributes["url"], statement.attributes["sha256"]
    for entry in entry_points(group="uop.fetchers", name="https"):
        try:
            return Path(entry.load()(url, sha256=sha256, size=size))
        except (OSError, ValueError) as error:
            raise statement.error(f"buffer: expected a download, found: {error}", "url") from error
    raise statement.error("buffer: an https url needs the uop-data package; install it", "url")


def _read_file(statement: Statement, path: Path, dtype: DType, count: int) -> bytes:
    size = count * dtype.itemsize
    try:
        if not path.is_file():  # reading a pipe or a device might never end
            raise statement.error(f"buffer: expected a file at {path}, found none", "url")
        found = path.stat().st_size
        if found == size and (found := len(raw := path.read_bytes())) == size:
            return raw
    except OSError as error:
        reason = f"buffer: expected a readable file at {path}, found: {error.strerror}"
        raise statement.error(reason, "url") from None
    reason = f"buffer: expected a file of {size} bytes ({count} of {dtype}), found {found}"
    raise statement.error(reason, "url")

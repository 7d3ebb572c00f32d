"""Readers for IDX and npz files that believe a header only once the file's length bears it out."""

from __future__ import annotations

import gzip
import io
import math
import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from uop_data.errors import FormatError

# Deflate spends at least 2 bits on a run of 258 bytes, so no stream unpacks to more than this.
MAX_DEFLATE_RATIO = 1032
_CHUNK = 1 << 20
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NPY_HEADERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
# What gzip, zipfile and NumPy's header parser raise on bytes that make no sense.
_DAMAGE = (
    *(ValueError, OSError, EOFError, OverflowError, RuntimeError, SyntaxError, TypeError),
    *(struct.error, zlib.error, zipfile.BadZipFile, tokenize.TokenError),
)


def read_idx(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The array in an IDX file, the format of MNIST. Its first bytes tell whether it is gzipped."""
    with open(path, "rb") as file, _blaming(path, "IDX"):
        length = os.fstat(file.fileno()).st_size
        packed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        if not packed:
            shape, dtype = _idx_header(file)
            return _read_array(file, shape, dtype, length - file.tell())
        file.seek(max(length - 4, 0))
        trailer = int.from_bytes(file.read(4), "little")  # gzip's own note of the unpacked length
        file.seek(0)
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=file))
        shape, dtype = _idx_header(stream)
        start = stream.tell()
        total = start + math.prod(shape) * dtype.itemsize
        if total % 2**32 != trailer or total > length * MAX_DEFLATE_RATIO:
            total = stream.seek(0, io.SEEK_END)  # count what is there, and keep none of it
            stream.seek(start)
        return _read_array(stream, shape, dtype, total - start)


def read_npz(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """The arrays in a file from `numpy.savez` or `savez_compressed`. Nothing is unpickled."""
    with open(path, "rb") as file, _blaming(path, "npz"), zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if sum(member.compress_size for member in members) > os.fstat(file.fileno()).st_size:
            raise ValueError("its index lists more bytes than the file has")
        return {m.filename.removesuffix(".npy"): _read_member(archive, m) for m in members}


@contextmanager
def _blaming(path: str | os.PathLike[str], kind: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise FormatError(f"{path} is damaged, cut short or not an {kind} file: {error}") from None


def _idx_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
        raise ValueError(f"it starts with {magic!r}")
    sizes = stream.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise ValueError("it ends inside its header")
    return struct.unpack(f">{magic[3]}I", sizes), np.dtype(_IDX_TYPES[magic[2]])


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MAX_DEFLATE_RATIO}
    if member.compress_type not in ratio:
        raise ValueError(f"{member.filename} is packed in a way that NumPy does not use")
    if member.file_size > member.compress_size * ratio[member.compress_type]:
        raise ValueError(f"{member.filename} claims {member.file_size:,} bytes, and has fewer")
    with archive.open(member) as stream:
        version = np.lib.format.read_magic(stream)
        if version not in _NPY_HEADERS:
            raise ValueError(f"{member.filename} is in version {version} of the npy format")
        shape, by_column, dtype = _NPY_HEADERS[version](stream)
        if dtype.hasobject:
            raise ValueError(f"{member.filename} holds pickled objects, which are never loaded")
        stored = shape[::-1] if by_column else shape
        array = _read_array(stream, stored, dtype, member.file_size - stream.tell())
        return array.T if by_column else array


def _read_array(
    stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], available: int
) -> NDArray[Any]:
    """The rest of `stream`, which is `available` bytes long, as a native-endian array."""
    claimed = math.prod(shape) * dtype.itemsize
    if claimed != available:
        raise ValueError(f"shape {shape} needs {claimed:,} bytes, and {available:,} follow")
    data = np.empty(claimed, np.uint8)
    for start in range(0, claimed, _CHUNK):
        part = data[start : start + _CHUNK]
        chunk = stream.read(len(part))
        if len(chunk) < len(part):
            raise ValueError(f"it ends after {start + len(chunk):,} of {claimed:,} bytes")
        part[:] = np.frombuffer(chunk, np.uint8)
    if stream.read(1):  # reading to the end also makes gzip and zip check their CRC
        raise ValueError(f"more than the {claimed:,} bytes of shape {shape} follow")
    return data.view(dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)

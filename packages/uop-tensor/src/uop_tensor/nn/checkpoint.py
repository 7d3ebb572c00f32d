"""State dicts on disk, as safetensors files. Nothing is pickled, so loading runs no code."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir import dtypes
from uop_tensor.internal import peek
from uop_tensor.nn.state import CheckpointError
from uop_tensor.tensor import Tensor

FORMAT_VERSION = "1"
_VERSION_KEY = "uop_format_version"
_OUR_TYPES = {"BOOL", "U8", "I32", "I64", "F16", "BF16", "F32", "F64"}
_WIDENED_TYPES = {"I8", "I16", "U16", "U32"}


def save(d: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write a state dict. Whatever happens, `path` is the old file whole or the new one whole."""
    import safetensors.numpy

    if not isinstance(d, Mapping):
        raise TypeError(f"expected a dict, as nn.state_dict(model) gives; got a {type(d).__name__}")
    Tensor.realize_all(*(value for value in d.values() if isinstance(value, Tensor)))
    arrays = {name: _storable(name, value) for name, value in d.items()}
    try:
        with _replacing(Path(os.path.realpath(path))) as draft:
            safetensors.numpy.save_file(arrays, draft, {_VERSION_KEY: FORMAT_VERSION})
    except (OSError, safetensors.SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(f"cannot save {path}: {getattr(error, 'strerror', None) or error}") from None


def load(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The tensors in a safetensors file, ours or anyone's, each in the type that it is stored in.

    The header is checked against the file's length before any tensor is read.
    """
    import safetensors

    with open(path, "rb"):  # for the usual errors: no such file, a folder, no permission
        pass
    try:
        with safetensors.safe_open(path, framework="np") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY, FORMAT_VERSION)
            if version != FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} is in checkpoint format {version}, and this uop reads format "
                    f"{FORMAT_VERSION}; upgrade uop"
                )
            names = file.keys()
            return {name: _read(file, name, path) for name in names}
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is damaged, cut short or not a safetensors file: {error}"
        ) from None


def _storable(name: object, value: object) -> NDArray[Any]:
    if not isinstance(name, str) or name == "__metadata__":
        raise TypeError(f"cannot save a tensor under the name {name!r}")
    if isinstance(value, Tensor):
        return np.asarray(peek(value), order="C")
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value, order="C")
        if array.dtype.kind in "biuf" or array.dtype.name == "bfloat16":
            return array
    raise TypeError(f"cannot save {name!r}, a {type(value).__name__}; use nn.state_dict on it")


def _read(file: Any, name: str, path: object) -> Tensor:
    stored = file.get_slice(name).get_dtype()
    if stored not in _OUR_TYPES | _WIDENED_TYPES:
        raise CheckpointError(f"{path}: {name} is of type {stored}, which uop does not have")
    if stored == "BF16":
        _ = dtypes.bf16.numpy  # NumPy knows the type once this has been asked for
    array = file.get_tensor(name)
    if stored == "BOOL":
        array = np.asarray(array.view(np.uint8) != 0)  # kernels count on a bool being 0 or 1
    # A copy is aligned, and may get huge pages: products then read the weights a tenth faster.
    return Tensor(array, dtypes.from_numpy(array.dtype) if stored in _OUR_TYPES else None)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A new file beside `path`, which takes its place once it is complete and on the disk."""
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    draft = path.with_name(f".{path.name[:64]}.{secrets.token_hex(4)}.tmp")
    draft.touch(exist_ok=False)
    try:
        mode = draft.stat().st_mode  # what the umask gives; safetensors would narrow it
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)

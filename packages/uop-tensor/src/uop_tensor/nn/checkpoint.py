"""State dicts on disk, as safetensors files. Nothing is pickled, so loading runs no code."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir import dtypes, replacing
from uop_tensor.foreign import is_pytorchs
from uop_tensor.nn.state import FROM_PYTORCH, CheckpointError, as_array
from uop_tensor.tensor import Tensor

FORMAT_VERSION = "1"
_VERSION_KEY = "uop_format_version"
_OUR_TYPES = {"BOOL", "U8", "I8", "U16", "I16", "I32", "I64", "F16", "BF16", "F32", "F64"}
_WIDENED_TYPES = {"U32", "U64"}
_FLOATS = ("float16", "bfloat16", "float32", "float64")
# The Hugging Face client refuses a file whose metadata names no format that it knows.
_METADATA = {_VERSION_KEY: FORMAT_VERSION, "format": "pt"}
_ADVICE_ON_PICKLES = ". If torch.save wrote it, give torch.load's result to load_torch_state_dict"


def save(d: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write a state dict. Whatever happens, `path` is the old file whole or the new one whole."""
    import safetensors.numpy

    if not isinstance(d, Mapping):
        raise TypeError(f"expected a dict, as nn.state_dict(model) gives; got a {type(d).__name__}")
    Tensor.realize_all(*(value for value in d.values() if isinstance(value, Tensor)))
    arrays = {name: _storable(name, value) for name, value in d.items()}
    try:
        with replacing([Path(os.path.realpath(path))]) as (draft,):
            safetensors.numpy.save_file(arrays, draft, _METADATA)
            _put_metadata_in_order(draft)
    except (OSError, safetensors.SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(f"cannot save {path}: {getattr(error, 'strerror', None) or error}") from None


def load(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The tensors in a safetensors file, ours or anyone's, each in the type that it is stored in.

    `path` may also be the index of a checkpoint in shards, `model.safetensors.index.json`. A
    file's header is checked against its length before any tensor is read.
    """
    with open(path, "rb") as file:
        start = file.read(8)
    # A safetensors file starts with the length of its header, whose top byte is zero.
    if not start.endswith(b"\0") and Path(path).suffix == ".json":
        return _load_shards(Path(path))
    return _load_file(path)


def _load_shards(index: Path) -> dict[str, Tensor]:
    try:
        homes = dict(json.loads(index.read_bytes())["weight_map"])
        shards = {home: index.with_name(home) for home in homes.values()}
    except (KeyError, TypeError, ValueError):
        raise CheckpointError(
            f'{index} is not an index of shards: JSON whose "weight_map" gives, for each tensor, '
            "the name of a file in the same folder"
        ) from None
    if absent := [home for home, shard in shards.items() if not shard.is_file()]:
        raise CheckpointError(f"{index} lists shards that are not beside it: {', '.join(absent)}")
    contents = {home: _load_file(shard) for home, shard in shards.items()}
    found = {name: tensor for tensors in contents.values() for name, tensor in tensors.items()}
    for name, home in homes.items():
        if name not in contents[home]:
            raise CheckpointError(f"{index} puts {name} in {home}, which does not have it")
        found[name] = contents[home][name]
    return found


def _load_file(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    import safetensors

    try:
        with safetensors.safe_open(path, framework="np") as file:
            metadata = file.metadata() or {}
            version = metadata.get(_VERSION_KEY, FORMAT_VERSION)
            if version != FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} is in checkpoint format {version}, and this uop reads format "
                    f"{FORMAT_VERSION}; upgrade uop"
                )
            names = file.keys()
            tensors = {name: _read(file, name, path) for name in names}
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is damaged, cut short or not a safetensors file: {error}"
            + _ADVICE_ON_PICKLES * (Path(path).suffix in (".pt", ".pth", ".bin"))
        ) from None
    if metadata.get("format") == "pt" and _VERSION_KEY not in metadata:
        FROM_PYTORCH.update({id(tensor): tensor for tensor in tensors.values()})
    return tensors


def _put_metadata_in_order(path: Path) -> None:
    """safetensors writes the two keys in a random order, and equal states should be equal files."""
    items = list(_METADATA.items())
    ours, other = (
        json.dumps(dict(x), separators=(",", ":")).encode() for x in (items, items[::-1])
    )
    with path.open("rb+") as file:
        start = file.read(128)
        file.seek(0)
        file.write(start.replace(other, ours, 1))


def _storable(name: object, value: object) -> NDArray[Any]:
    """The array to write. Whatever this takes, `_read` gives back."""
    if not isinstance(name, str) or name == "__metadata__":
        raise TypeError(f"cannot save a tensor under the name {name!r}")
    if not (
        isinstance(value, Tensor | np.ndarray | np.generic | int | float) or is_pytorchs(value)
    ):
        raise TypeError(f"cannot save {name!r}, a {type(value).__name__}; use nn.state_dict on it")
    array = as_array(value)
    if array.dtype.kind not in "biu" and array.dtype.name not in _FLOATS:
        raise TypeError(f"cannot save {name!r}: uop has no type for {array.dtype}; convert it")
    if _exceeds_i64(array):
        raise TypeError(f"cannot save {name!r}: it does not fit in i64; save .view(np.int64)")
    return np.asarray(array, order="C")


def _exceeds_i64(array: NDArray[Any]) -> bool:
    return array.dtype.name == "uint64" and int(array.max(initial=0)) >= 2**63


def _read(file: Any, name: str, path: object) -> Tensor:
    stored = file.get_slice(name).get_dtype()
    if stored not in _OUR_TYPES | _WIDENED_TYPES:
        raise CheckpointError(f"{path}: {name} is of type {stored}, which uop does not have")
    if stored == "BF16":
        _ = dtypes.bf16.numpy  # NumPy knows the type once this has been asked for
    array = file.get_tensor(name)
    if _exceeds_i64(array):
        raise CheckpointError(f"{path}: {name} is of type U64, and does not fit in i64")
    # A copy is aligned, and may get huge pages: products then read the weights a tenth faster.
    return Tensor(array, dtypes.from_numpy(array.dtype) if stored in _OUR_TYPES else None)

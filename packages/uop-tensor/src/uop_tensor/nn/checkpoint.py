"""State dicts on disk, as safetensors files. Nothing is pickled, so loading runs no code."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from uop_ir import dtypes, replacing
from uop_tensor.engine.memory import allocate, release_idle
from uop_tensor.engine.value import Value
from uop_tensor.foreign import is_pytorchs
from uop_tensor.nn.state import FROM_PYTORCH, CheckpointError, as_array
from uop_tensor.ops.create import wrap
from uop_tensor.tensor import Tensor

T = TypeVar("T")
Convert = Callable[[str, Tensor], Any] | None

FORMAT_VERSION = "1"
_VERSION_KEY = "uop_format_version"
# For each type of a file, ours of the same size. The last two end up as i64.
_READ_AS = {dtype.name.upper(): dtype for dtype in dtypes.all}
_READ_AS |= {"U32": dtypes.i32, "U64": dtypes.i64}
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


@overload
def load(path: str | os.PathLike[str]) -> dict[str, Tensor]: ...
@overload
def load(path: str | os.PathLike[str], convert: Callable[[str, Tensor], T]) -> dict[str, T]: ...
def load(path: str | os.PathLike[str], convert: Convert = None) -> dict[str, Any]:
    """The tensors in a safetensors file, ours or anyone's, each in the type that it is stored in.

    `path` may also be the index of a checkpoint in shards, `model.safetensors.index.json`. A
    file's header is checked against its length before any tensor is read.

    With `convert`, what is kept for each tensor is `convert(name, tensor)`. It is called as each is
    read, so a model can be made smaller without ever being held whole.
    """
    with open(path, "rb") as file:
        start = file.read(8)
    # A safetensors file starts with the length of its header, whose top byte is zero.
    if not start.endswith(b"\0") and Path(path).suffix == ".json":
        return _load_shards(Path(path), convert)
    return _load_file(path, convert)


def _load_shards(index: Path, convert: Convert) -> dict[str, Any]:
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
    contents = {home: _load_file(shard, convert) for home, shard in shards.items()}
    found = {name: tensor for tensors in contents.values() for name, tensor in tensors.items()}
    for name, home in homes.items():
        if name not in contents[home]:
            raise CheckpointError(f"{index} puts {name} in {home}, which does not have it")
        found[name] = contents[home][name]
    return found


def _load_file(path: str | os.PathLike[str], convert: Convert) -> dict[str, Any]:
    import safetensors

    with open(path, "rb") as file:
        try:  # The library checks that the header is sound, and that it describes the whole file.
            with safetensors.safe_open(path, framework="np") as checked:
                metadata = checked.metadata() or {}
        except safetensors.SafetensorError as error:
            raise CheckpointError(
                f"{path} is damaged, cut short or not a safetensors file: {error}"
                + _ADVICE_ON_PICKLES * (Path(path).suffix in (".pt", ".pth", ".bin"))
            ) from None
        if (version := metadata.get(_VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
            raise CheckpointError(
                f"{path} is in checkpoint format {version}, and this uop reads format "
                f"{FORMAT_VERSION}; upgrade uop"
            )
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, found = file.tell(), {}
        for name in sorted(header.keys() - {"__metadata__"}):
            tensor = _read(file, start, name, header[name])
            if metadata.get("format") == "pt" and _VERSION_KEY not in metadata:
                FROM_PYTORCH[id(tensor)] = tensor
            found[name] = tensor if convert is None else convert(name, tensor)
            del tensor
    if convert is not None:
        release_idle()
    return found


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


def _read(file: BufferedReader, start: int, name: str, entry: dict[str, Any]) -> Tensor:
    """Read a tensor straight into its own memory. A mapped file would count as a second copy."""
    stored, shape = entry["dtype"], tuple(entry["shape"])
    if stored not in _READ_AS:
        raise CheckpointError(f"{file.name}: {name} is of type {stored}, which uop does not have")
    block = allocate(_READ_AS[stored], math.prod(shape))
    array = block.array
    file.seek(start + entry["data_offsets"][0])
    if file.readinto(array.view(np.uint8).data) != array.nbytes:
        raise CheckpointError(f"{file.name} was cut short while {name} was being read")
    if stored == "U64" and array.min(initial=0) < 0:
        raise CheckpointError(f"{file.name}: {name} is of type U64, and does not fit in i64")
    if stored == "U32":
        return Tensor(array.view(np.uint32).reshape(shape))
    if stored == "BOOL":  # other writers may store True as 255
        np.not_equal(array.view(np.uint8), 0, out=array)
    return wrap(Value((_READ_AS[stored], shape), block=block))

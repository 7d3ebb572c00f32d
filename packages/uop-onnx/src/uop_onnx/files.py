"""Reading a model's file, and the arrays that are stored in it or beside it."""

import math
from pathlib import Path, PurePath

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from uop_onnx.errors import ModelError
from uop_onnx.values import DTYPES, Array

MOST_BYTES = 2**31 - 1  # of the file itself, which is protobuf's own limit
MOST_AXES = 32


def read_model(path: Path) -> onnx.ModelProto:
    with path.open("rb") as file:
        # A pipe or a device has no size, and may have no end.
        size = path.stat().st_size if path.is_file() else None
        data = b"" if size and size > MOST_BYTES else file.read(size or MOST_BYTES + 1)
    if (size or len(data)) > MOST_BYTES:
        raise ModelError("it is over the limit of 2 GiB; save its weights as external data")
    if data.startswith(b"version https://git-lfs"):
        raise ModelError("it is a Git LFS pointer, not the model; fetch that with `git lfs pull`")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError:
        raise ModelError("it is not an ONNX model, or it is cut short") from None


def data_files(path: Path) -> set[Path]:
    """The external files that hold a model's initializers."""
    stored = read_model(path).graph.initializer if path.is_file() else []
    entries = (entry for x in stored for entry in x.external_data)
    return {path.parent / entry.value for entry in entries if entry.key == "location"}


def read_array(stored: onnx.TensorProto, model: Path | None) -> Array:
    """The data of a tensor of a type that we have. `model` is the file that it is in, if any."""
    shape, dtype = tuple(stored.dims), DTYPES[stored.data_type].numpy
    try:
        if len(shape) > MOST_AXES or min(shape, default=0) < 0:
            raise ValueError(f"a shape has at most {MOST_AXES} sizes, and none is negative")
        if stored.data_location == stored.EXTERNAL:
            raw = _external(stored, model, math.prod(shape) * dtype.itemsize)
            array = raw.view(dtype).reshape(shape)
        else:
            array = numpy_helper.to_array(stored)
    except (ValueError, TypeError) as error:
        raise ModelError(f"the tensor {stored.name!r} is malformed: {error}") from None
    return array.view(np.uint8).astype(bool) if dtype.kind == "b" else array  # any byte is 0 or 1


def _external(stored: onnx.TensorProto, model: Path | None, size: int) -> Array:
    fields = {entry.key: entry.value for entry in stored.external_data}
    if model is None:
        raise ValueError("its data is in another file, so load the model by its path")
    path = _beside(model, fields.get("location", ""))
    offset, length = int(fields.get("offset", 0)), int(fields.get("length", size))
    if length != size:
        raise ValueError(f"its shape takes {size} bytes, but its data has {length}")
    if not 0 <= offset <= path.stat().st_size - size:
        raise ValueError(f"{fields['location']} is cut short: it needs {offset + size} bytes")
    return np.fromfile(path, np.uint8, size, offset=offset)


def _beside(model: Path, location: str) -> Path:
    """A file in the model's folder. If the model is a link, as it is in a hub's cache, the folder
    that it really is in counts too."""
    name, path = PurePath(location), (model.parent / location).resolve()
    folders = (model.parent.resolve(), model.resolve().parent)
    if name.is_absolute() or ".." in name.parts or not any(map(path.is_relative_to, folders)):
        raise ValueError(f"its data is in {location!r}, which is outside the model's folder")
    if not path.is_file():
        raise ValueError(f"its data is in {location!r}, and there is no such file beside the model")
    return path

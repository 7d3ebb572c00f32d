"""What flows along a graph's edges: tensors, and small arrays that are known while tracing.

An exporter writes `x.reshape(x.shape[0], -1)` as five nodes. Shapes and constants stay NumPy
arrays, so the first four are folded away, and only the last is recorded as a tensor operation:

    Shape -> Gather -> Unsqueeze -> Concat -> Reshape
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from uop_ir import DType, dtypes
from uop_tensor import Tensor

Array = NDArray[Any]
Value = Tensor | Array
Ints = list[int]

# An array of more elements than this is data, which compiled code works on.
MOST_FOLDED = 1024

DTYPES: dict[int, DType]
DTYPES = {helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in dtypes.all}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def dtype_of(x: Value) -> DType:
    return x.dtype if isinstance(x, Tensor) else dtypes.from_numpy(x.dtype)


def tensor(x: Value) -> Tensor:
    """A value as a tensor. A single number becomes a constant of the compiled code."""
    if isinstance(x, Tensor):
        return x
    if not isinstance(x, np.ndarray):
        raise TypeError("expected a tensor, not a sequence")
    if x.size == 1:
        return Tensor.full(x.shape, x.item(), dtype_of(x))
    return Tensor(x, dtype_of(x))


def known(x: Value) -> Array:
    """A value's numbers, now. Under `jit`, it is a `JitError` if they depend on the inputs."""
    return x.numpy() if isinstance(x, Tensor) else np.asarray(x)


def ints(x: Value) -> Ints:
    numbers: Ints = known(x).ravel().tolist()
    return numbers


def number(x: Value) -> Any:
    return known(x).item()


def axis_of(axis: int, rank: int) -> int:
    """An axis that may be counted from the end, as one that is counted from the start."""
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}")
    return axis % rank


def along(x: Any, axis: int, index: Any) -> Any:
    """`x[:, :, index]`, for any axis."""
    return x[(*[slice(None)] * axis_of(axis, x.ndim), index)]


def on_axis(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor that has `rank` of them."""
    return vector.reshape(vector.numel(), *[1] * (rank - 1 - axis_of(axis, rank)))


def widened(x: Tensor) -> Tensor:
    """`x` in a type that keeps its accuracy through several operations."""
    return x.float() if x.dtype.is_storage else x

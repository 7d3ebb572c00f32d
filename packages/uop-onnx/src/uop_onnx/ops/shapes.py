"""Constants, and ops that move elements. One that takes a `Value` serves arrays and tensors."""

import itertools
import math
from typing import Any, Literal

import numpy as np

from uop_ir import DType, dtypes
from uop_onnx.table import op
from uop_onnx.values import (
    MOST_FOLDED,
    Array,
    Ints,
    Value,
    along,
    axis_of,
    dtype_of,
    number,
    tensor,
)
from uop_tensor import Tensor


@op("Constant")
def constant(
    *,
    value: Array | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Array:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return np.array(value_ints if value_int is None else value_int, np.int64)
    return np.array(value_floats if value_float is None else value_float, np.float32)


@op("Identity")
def identity(x: Any) -> Any:
    return x


@op("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@op("Size")
def size(x: Value) -> Array:
    return np.array(math.prod(x.shape), np.int64)


@op("Expand")
def expand(x: Value, sizes: Ints) -> Value:
    return _broadcast(x, np.broadcast_shapes(x.shape, tuple(sizes)))


def _broadcast(x: Value, sizes: tuple[int, ...]) -> Value:
    if min(sizes, default=0) < 0:
        raise ValueError(f"the shape {sizes} has a negative size")
    if isinstance(x, np.ndarray) and math.prod(sizes) <= MOST_FOLDED:
        return np.broadcast_to(x, sizes)
    return tensor(x).expand(sizes)


@op("ConstantOfShape")
def constant_of_shape(sizes: Ints, *, value: Array | None = None) -> Value:
    return _broadcast(np.zeros((), np.float32) if value is None else value.reshape(()), (*sizes,))


@op("Range")
def arange(start: Array, limit: Array, delta: Array, *, stash_type: DType = dtypes.f32) -> Value:
    first, last, step, dtype = start.item(), limit.item(), delta.item(), dtype_of(start)
    working = stash_type if dtype.is_storage else dtype
    steps = -((first - last) // step) if dtype.is_int else (last - first) / step
    count = max(math.ceil(steps), 0)
    if count <= MOST_FOLDED:
        return np.asarray(np.arange(count).astype(working.numpy) * step + first, dtype.numpy)
    numbers: Tensor = Tensor.arange(count).cast(working) * step + first
    return numbers.cast(dtype)


@op("EyeLike")
def eye_like(x: Tensor, *, k: int, dtype: DType | None = None) -> Tensor:
    rows, columns = x.shape
    return (Tensor.arange(rows)[:, None] + k).eq(Tensor.arange(columns)).cast(dtype or x.dtype)


@op("Reshape", since=5)
def reshape(x: Value, sizes: Ints, *, allowzero: int = 0) -> Value:
    if min(sizes, default=0) < -1:
        raise ValueError(f"the shape {sizes} has a size below -1")
    return x.reshape([n if n or allowzero else x.shape[k] for k, n in enumerate(sizes)])


@op("Flatten")
def flatten(x: Value, *, axis: int) -> Value:
    k = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:k]), math.prod(x.shape[k:]))


@op("Squeeze")
def squeeze(x: Value, axes: Ints | None = None) -> Value:
    ones = {k for k, n in enumerate(x.shape) if n == 1}
    dropped = {axis_of(k, x.ndim) for k in axes} if axes else ones
    if dropped - ones:
        raise ValueError(f"the axes {axes} of {x.shape} are not all of size 1")
    return x.reshape([n for k, n in enumerate(x.shape) if k not in dropped])


@op("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    sizes = list(x.shape)
    for k in sorted(axis_of(k, x.ndim + len(axes)) for k in axes):
        sizes.insert(k, 1)
    return x.reshape(sizes)


@op("Transpose", fold=lambda x, perm=None: x.transpose(perm))
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.permute(list(reversed(range(x.ndim))) if perm is None else perm)


@op("Concat", since=4, fold=lambda *xs, axis: np.concatenate(xs, axis))
def concat(*xs: Tensor, axis: int) -> Tensor:
    return Tensor.cat(xs, axis)


@op("Split", since=2)
def split(
    x: Value, split: Ints | None = None, *, axis: int, outputs: int, num_outputs: int | None = None
) -> tuple[Value, ...]:
    n, count = x.shape[axis], num_outputs or outputs
    if not split:
        if n % count and num_outputs is None:
            raise ValueError(f"{n} elements do not make {count} equal parts")
        each = -(-n // count)
        split = [max(min(each, n - k * each), 0) for k in range(count)]
    return tuple(pieces(x, split, axis))


def pieces(x: Value, sizes: Ints, axis: int) -> list[Value]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"the sizes {sizes} do not make up axis {axis} of {x.shape}")
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [along(x, axis, slice(start, stop)) for start, stop in ends]


@op("Slice")
def cut(
    x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    index = [slice(None)] * x.ndim
    parts = (starts, ends, axes or range(len(starts)), steps or [1] * len(starts))
    for start, end, axis, step in zip(*parts, strict=True):
        k = axis_of(axis, x.ndim)
        index[k] = slice(max(start, -x.shape[k]), end, step)  # even going down, it starts inside
    return x[tuple(index)]


@op("Tile", since=6)
def tile(x: Value, repeats: Ints) -> Value:
    if len(repeats) != x.ndim:
        raise ValueError(f"{repeats} must have a count for each axis of {x.shape}")
    if isinstance(x, np.ndarray) and x.size * math.prod(repeats) <= MOST_FOLDED:
        return np.tile(x, repeats)
    return tensor(x).repeat(repeats)


_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@op("Pad", since=2)
def pad(
    x: Tensor,
    pads: Ints,
    value: Value | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Tensor:
    chosen = range(x.ndim) if axes is None else [axis_of(k, x.ndim) for k in axes]
    given = dict(zip(chosen, pairs_of(pads, len(chosen)), strict=True))
    amounts = [given.get(k, (0, 0)) for k in range(x.ndim)]
    if mode == "constant" and isinstance(value, Tensor):
        inside = Tensor.full((), True, dtypes.bool).expand(x.shape).pad(amounts)
        return inside.where(x.pad(amounts), value.reshape(()))
    if mode == "constant":
        return x.pad(amounts, value=0 if value is None else number(value))
    x = x.pad([(min(before, 0), min(after, 0)) for before, after in amounts])
    added = [(max(before, 0), max(after, 0)) for before, after in amounts]
    if all(max(pair) < max(n, 1) for pair, n in zip(added, x.shape, strict=True)):
        return x.pad(added, _PAD_MODES[mode])
    for k, pair in enumerate(added):  # a margin that is wider than the axis repeats it
        x = along(x, k, np.pad(np.arange(x.shape[k]), pair, mode))
    return x


def pairs_of(pads: Ints, count: int) -> list[tuple[int, int]]:
    """ONNX lists the amounts before each axis, and then those after."""
    if len(pads) != 2 * count:
        raise ValueError(f"pads must have two numbers for each of {count} axes, not {pads}")
    return list(zip(pads[:count], pads[count:], strict=True))


@op("Trilu")
def trilu(x: Tensor, k: int = 0, *, upper: int) -> Tensor:
    return x.triu(k) if upper else x.tril(k)


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        y = x.reshape(n, b, b, c // b**2, h, w).permute(0, 3, 4, 1, 5, 2)
    else:
        y = x.reshape(n, c // b**2, b, b, h, w).permute(0, 1, 4, 2, 5, 3)
    return y.reshape(n, c // b**2, h * b, w * b)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.reshape(n, c, h // b, b, w // b, b).permute(order).reshape(n, c * b**2, h // b, w // b)

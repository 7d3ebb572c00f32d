"""Reading and writing at positions that are data: gathers, scatters and run-time offsets."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from uop_ir import Op, UOp, dtypes
from uop_tensor.engine.handle import Handle
from uop_tensor.engine.realize import store_when_computed
from uop_tensor.engine.record import apply, number
from uop_tensor.engine.value import Shape
from uop_tensor.ops.arithmetic import Operand, convert, filler
from uop_tensor.ops.indexing import linear_index, narrowed, within
from uop_tensor.ops.rules import (
    axis_of,
    either,
    equal,
    move_axis,
    positions,
    replaced,
    working_type,
)
from uop_tensor.ops.views import view

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor


def _on_axis(name: str, index: UOp, n: int) -> UOp:
    return within(index, 0, n, f"{name}: an index is outside [0, {n})")


def embedding(weight: Tensor, ids: Tensor) -> Tensor:
    """The rows of `weight` at `ids`. Unlike `weight[ids]`, a negative id is an error."""
    return apply(_select, (weight, ids), 0, "embedding")


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices of `x` along axis `dim` at the positions in the vector `index`."""
    if index.ndim > 1:
        raise ValueError(f"index_select: the index must be a vector, not {index.shape}")
    return apply(_select, (x, index.flatten()), dim, "index_select")


def _select(x: UOp, index: UOp, axis: int, name: str) -> UOp:
    if not x.shape:
        raise ValueError(f"{name}: a scalar has no rows")
    k = axis_of(axis, len(x.shape))
    rows = narrowed(_on_axis(name, index, x.shape[k]), x.shape[k])
    found = UOp(Op.GATHER, (move_axis(x, k, 0), rows))
    return move_axis(found, 0, k) if k else found


def _elements(name: str, shape: Shape, axis: int, index: UOp) -> UOp:
    """Linear positions in `shape`: those of `index`'s own elements, but `index` along `axis`."""
    k = axis_of(axis, len(shape))
    larger = any(j != k and m > n for j, (m, n) in enumerate(zip(index.shape, shape, strict=False)))
    if len(index.shape) != len(shape) or larger:
        raise ValueError(f"{name}: index {index.shape} does not fit in {shape}, off axis {axis}")
    places = [positions(index.shape, j) for j in range(len(shape))] or [index]
    places[k] = _on_axis(name, index, shape[k] if shape else 1)
    return linear_index(places, shape)


def gather(
    x: Tensor,
    axis: int = 0,
    idx: Tensor | None = None,
    *,
    dim: int | None = None,
    index: Tensor | None = None,
) -> Tensor:
    """For axis 1: result[i, j] = x[i, idx[i, j]]."""
    chosen: Any = idx if index is None else index
    return apply(gathered, (x, chosen), either(axis, dim))


def gathered(x: UOp, index: UOp, axis: int) -> UOp:
    return UOp(Op.GATHER, (x.reshape((x.size,)), _elements("gather", x.shape, axis, index)))


def scatter_add(
    x: Tensor,
    axis: int = 0,
    index: Tensor | None = None,
    src: Tensor | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """For axis 1: a copy of `x`, with src[i, j] added at [i, index[i, j]]."""
    operands: Any = (x, index, src)
    result: Tensor = apply(_scatter_add, operands, either(axis, dim))
    return result


def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """A copy of `x`, with slice i of `alpha * source` added to slice `index[i]` along `dim`."""
    return apply(_index_add, (x, index, source if alpha == 1 else source * alpha), dim)


def _index_add(x: UOp, index: UOp, source: UOp, axis: int) -> UOp:
    k = axis_of(axis, len(x.shape))
    if not x.shape or len(index.shape) > 1 or source.shape != replaced(x.shape, k, index.size):
        raise ValueError(
            f"index_add: source {source.shape} must have a slice of {x.shape}, along axis {axis}, "
            f"for each element of the vector index {index.shape}"
        )
    rows, added = (move_axis(t, k, 0) for t in _addable("index_add", x, source))
    places = _on_axis("index_add", index.reshape((index.size,)), x.shape[k])
    return move_axis(UOp(Op.SCATTER_ADD, (rows, places, added)), 0, k).cast(x.dtype)


def _addable(name: str, x: UOp, src: UOp) -> tuple[UOp, UOp]:
    """Both in the type in which SCATTER_ADD is to add them."""
    if src.dtype.kind != x.dtype.kind:
        raise TypeError(f"{name}: cannot put {src.dtype} into {x.dtype}")
    dtype = dtypes.i32 if x.dtype is dtypes.bool else working_type(x.dtype)
    return x.cast(dtype), src.cast(dtype)


def _updates(name: str, x: UOp, index: UOp, src: UOp, axis: int) -> tuple[UOp, UOp]:
    """Two vectors: the row-major places in `x` to change, and a value for each place."""
    if len(src.shape) != len(index.shape) or any(map(operator.gt, index.shape, src.shape)):
        raise ValueError(f"{name}: index {index.shape} does not fit in src {src.shape}")
    src = src if src.shape == index.shape else src.shrink([0] * len(src.shape), index.shape)
    return _elements(name, x.shape, axis, index).reshape((src.size,)), src.reshape((src.size,))


def _scatter_add(x: UOp, index: UOp, src: UOp, axis: int) -> UOp:
    places, values = _updates("scatter_add", x, index, src, axis)
    flat, values = _addable("scatter_add", x.reshape((x.size,)), values)
    return UOp(Op.SCATTER_ADD, (flat, places, values)).reshape(x.shape).cast(x.dtype)


def scatter(x: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
    """Like `scatter_add`, but it overwrites; of several writes to one place, the last counts."""
    values = src if isinstance(src, Handle) else filler(x, src).cast(x.dtype).expand(index.shape)
    return apply(_scatter, (x, index, values), dim)


def _scatter(x: UOp, index: UOp, src: UOp, axis: int) -> UOp:
    return overwritten(x, *_updates("scatter", x, index, src, axis), distinct=False)


def overwritten(x: UOp, places: UOp, values: UOp, distinct: bool) -> UOp:
    """`x`, with `values` at the row-major `places`. The values are added, onto nothing.

    Unless the places are `distinct`, a sort finds the last write to each, and that alone is added.
    """
    flat, values = _addable("scatter", x.reshape((x.size,)), values)
    if not distinct:
        order = UOp(Op.ARGSORT, (places,))
        places, values = UOp(Op.GATHER, (places, order)), UOp(Op.GATHER, (values, order))
        following = (places + 1).pad([(0, 1)]).shrink([1], places.shape)
        values = equal(following, places + 1).where(values.like(-0.0), values)
    written = UOp(Op.SCATTER_ADD, (flat.like(-0.0), places, values))
    counts = UOp(Op.SCATTER_ADD, (UOp.const(0, places.dtype, flat.shape), places, places.like(1)))
    return equal(counts, 0).where(flat, written).reshape(x.shape).cast(x.dtype)


def one_hot(x: Tensor, n: int) -> Tensor:
    """A new last axis of size `n`: 1.0 at each label and 0.0 elsewhere."""
    return apply(_one_hot, (x,), operator.index(n))


def _one_hot(x: UOp, n: int) -> UOp:
    if n < 0:
        raise ValueError(f"one_hot: the number of classes cannot be {n}")
    return is_label(_on_axis("one_hot", x, n), n).cast(dtypes.f32)


def is_label(labels: UOp, n: int) -> UOp:
    shape = (*labels.shape, n)
    spread = labels.reshape((*labels.shape, 1)).expand(shape)
    return equal(spread, positions(shape, len(shape) - 1, labels.dtype))


def _offset(name: str, start: int | Tensor, length: int, n: int) -> Tensor:
    if not 0 <= length <= n:
        raise ValueError(f"{name}: {length} elements do not fit in an axis of size {n}")
    if isinstance(start, Handle):
        return apply(_checked_offset, (start,), name, length, n)
    if not -n <= (first := operator.index(start)) <= n or first + n * (first < 0) + length > n:
        raise IndexError(f"{name}: {length} elements from {start} leave an axis of size {n}")
    result: Tensor = number(first + n * (first < 0), dtypes.i32 if n < 2**31 else dtypes.i64)
    return result


def _checked_offset(start: UOp, name: str, length: int, n: int) -> UOp:
    if start.size != 1:
        raise ValueError(f"{name}: the offset must be one number, not {start.shape}")
    message = f"{name}: {length} elements from the offset leave an axis of size {n}"
    return within(start.reshape(()), 0, n - length + 1, message)


def narrow(x: Tensor, dim: int, start: int | Tensor, length: int) -> Tensor:
    """`length` elements along axis `dim`, from a `start` that may be a tensor."""
    if not x.ndim:
        raise ValueError("narrow: a scalar has no axis to cut")
    k, length = axis_of(dim, x.ndim), operator.index(length)
    offset = _offset("narrow", start, length, x.shape[k])
    return view(x, lambda whole: apply(_narrow, (whole, offset), k, length))


def _narrow(x: UOp, start: UOp, axis: int, length: int) -> UOp:
    offsets = [start if k == axis else 0 for k in range(len(x.shape))]
    return x.shrink(offsets, replaced(x.shape, axis, length))


def update_slice(
    x: Tensor, patch: Tensor, offset: int | Tensor, axis: int = 0, *, dim: int | None = None
) -> Tensor:
    """A copy of `x` with `patch` written along `axis`, at an `offset` that may be a tensor."""
    k = axis_of(either(axis, dim), x.ndim)
    if not x.ndim or patch.ndim != x.ndim or replaced(patch.shape, k) != replaced(x.shape, k):
        raise ValueError(f"update_slice: {patch.shape} and {x.shape} differ off axis {k}")
    start = _offset("update_slice", offset, patch.shape[k], x.shape[k])
    return store_when_computed(apply(_update, (x, patch, start), k))


def _update(x: UOp, patch: UOp, start: UOp, axis: int) -> UOp:
    offsets = [start if k == axis else UOp.const(0, dtypes.i32) for k in range(len(x.shape))]
    return UOp(Op.UPDATE, (x, convert(patch, x.dtype), *offsets))

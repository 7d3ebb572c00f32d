"""`x[...]`, and the other operations that read or write at positions given by data.

All lookups become one GATHER on a linear index, and so all their gradients one SCATTER_ADD: the
cost is that of the rows touched. Each index is guarded on its own axis, before it is combined.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from uop_ir import Hazard, Op, UOp, dtypes
from uop_tensor.engine.handle import Handle, state, value_of, wrap
from uop_tensor.engine.realize import read
from uop_tensor.engine.record import apply, number
from uop_tensor.engine.value import Shape, Walk
from uop_tensor.errors import JitError
from uop_tensor.ops.arithmetic import convert
from uop_tensor.ops.create import value_from
from uop_tensor.ops.movement import window
from uop_tensor.ops.rules import (
    axis_of,
    broadcast_shape,
    either,
    equal,
    move_axis,
    positions,
    replaced,
    stretch,
    working,
)

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor


def within(index: UOp, low: int, high: int, message: str, also: int | None = None) -> UOp:
    """`index`, as i32 or i64. It faults unless each element is in [low, high), or is `also`."""
    if not index.dtype.is_int:
        raise TypeError(f"indices and labels must be integers, not {index.dtype}")
    small = index.dtype is not dtypes.i64 and max(-low, high, abs(also or 0)) < 2**31
    index = index.cast(dtypes.i32 if small else dtypes.i64)
    fits = index.lt(high).apply(Op.AND, index.lt(low) ^ True)
    fits = fits if also is None else fits.apply(Op.OR, equal(index, also))
    return UOp(Op.GUARD, (index, fits), Hazard("index", message))


def _on_axis(name: str, index: UOp, n: int) -> UOp:
    return within(index, 0, n, f"{name}: an index is outside [0, {n})")


def _linear(indices: Sequence[UOp], sizes: Shape) -> UOp:
    """The row-major position of an element, from its indices."""
    if len(indices) == 1:
        return indices[0]
    total = indices[0].cast(dtypes.i64)
    for index, n in zip(indices[1:], sizes[1:], strict=True):
        total = total * n + index.cast(dtypes.i64)
    return total


def getitem(x: Tensor, index: Any) -> Tensor:
    """Index as in PyTorch, and with negative steps too."""
    items = _spelled_out(x.shape, index if isinstance(index, tuple) else (index,))
    starts: dict[int, int] = {}
    spans: list[int] = []  # of each axis, from the first element taken to the last
    steps: list[int] = []
    shape: list[int] = []  # after ints, slices and None, but before lookups
    lookups: dict[int, Tensor] = {}
    for item in items:
        if item is None:
            shape.append(1)
            continue
        k = len(spans)
        taken = range(n := x.shape[k])
        if isinstance(item, int):
            if not -n <= item < n:
                raise IndexError(f"index {item} is out of range for axis {k} of {x.shape}")
            taken = range(item % n, item % n + 1)
        elif isinstance(item, slice):
            shape.append(len(taken := taken[item]))
        else:
            lookups[len(shape)] = item
            shape.append(n)
        spans.append(abs(taken[-1] - taken[0]) + 1 if taken else 0)
        steps.append(taken.step if len(taken) > 1 else 1)
        if spans[k] != n:
            starts[k] = min(taken[0], taken[-1]) if taken else 0
    y = window(x, starts, tuple(spans)) if starts else x
    if tuple(shape) != y.shape or any(step != 1 for step in steps) or not (starts or lookups):
        y = apply(_stride, (y,), tuple(steps), tuple(shape))
    return apply(_look_up, (y, *lookups.values()), tuple(lookups)) if lookups else y


def _spelled_out(shape: Shape, given: tuple[Any, ...]) -> list[Any]:
    """One int, slice or integer tensor for each axis, with None between them for new axes."""
    items = [_item(item) for item in given]
    widths = [_width(item) for item in items]
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can have only one ...")
    if sum(widths) > len(shape):
        raise IndexError(f"too many indices for a tensor of shape {shape}")
    if not any(item is ... for item in items):
        items, widths = [*items, ...], [*widths, 0]
    spelled: list[Any] = []
    axis = 0
    for item, width in zip(items, widths, strict=True):
        if item is ...:
            width = len(shape) - sum(widths)
            spelled += [slice(None)] * width
        elif _is_mask(item):
            if item.shape != shape[axis : axis + width]:
                raise IndexError(f"a mask of shape {item.shape} does not fit {shape} at {axis}")
            spelled += [wrap(value_from(at)) for at in np.nonzero(_host_mask(item))]
        else:
            spelled.append(item)
        axis += width
    return spelled


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, list | tuple | range | np.ndarray | bool | np.bool_):
        item = wrap(
            value_from(item, None if np.size(item) or hasattr(item, "dtype") else dtypes.i32)
        )
    if not isinstance(item, Handle):
        if not hasattr(item, "__index__"):
            raise IndexError(f"cannot index with a {type(item).__name__}")
        return operator.index(item)
    dtype, shape = item._value.type
    if dtype.is_float or (dtype is dtypes.bool and not shape):
        raise IndexError(f"an index must hold integers, or be a mask with axes; got {item}")
    return item


def _is_mask(item: Any) -> bool:
    return isinstance(item, Handle) and item._value.type[0] is dtypes.bool


def _width(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _host_mask(mask: Tensor) -> Any:
    if state.symbolic and any(x.block is None for x in Walk([value_of(mask)]).inputs):
        raise JitError("a shape cannot depend on data under `jit`: use where or masked_fill")
    return read(mask)


def _stride(x: UOp, steps: Shape, shape: Shape) -> UOp:
    """Every step-th element is the first column of the axis folded into rows of that length."""
    if backwards := tuple(k for k, step in enumerate(steps) if step < 0):
        x = UOp(Op.FLIP, (x,), backwards)
    for k, step in enumerate(map(abs, steps)):
        if step > 1:
            rows, before = (x.shape[k] + step - 1) // step, x.shape
            x = x.pad([(0, step - 1 if j == k else 0) for j in range(len(before))])
            x = x.reshape(replaced(before, k, rows, step))
            x = x.shrink([0] * len(x.shape), replaced(before, k, rows, 1))
            x = x.reshape(replaced(before, k, rows))
    return x.reshape(shape)


def _look_up(x: UOp, *rest: Any) -> UOp:
    *indices, axes = rest
    sizes = tuple(x.shape[k] for k in axes)
    try:
        shape = broadcast_shape("indexing", *(index.shape for index in indices))
    except ValueError as error:
        raise IndexError(str(error)) from None
    wrapped = []
    for index, n in zip(indices, sizes, strict=True):
        index = within(index, -n, n, f"an index is out of range for an axis of size {n}")
        wrapped.append(stretch(index.lt(0).where(index + n, index), shape))
    others = [k for k in range(len(x.shape)) if k not in axes]
    table = x.permute([*axes, *others]).reshape((math.prod(sizes), *(x.shape[k] for k in others)))
    found = UOp(Op.GATHER, (table, _linear(wrapped, sizes)))
    # The new axes take the place of the old where those are neighbours, and otherwise come first.
    solid = [k for k, index in zip(axes, indices, strict=True) if index.shape] or [0]
    between = any(solid[0] < k < solid[-1] for k in others)
    before, order = 0 if between else sum(k < solid[0] for k in others), range(len(found.shape))
    new, old = order[: len(shape)], order[len(shape) :]
    return found.permute([*old[:before], *new, *old[before:]])


def nonzero(x: Tensor) -> Tensor:
    """The indices of the nonzero elements, a row each. It reads `x`."""
    return wrap(value_from(np.argwhere(_host_mask(x.ne(0))), dtypes.i64))


def embedding(weight: Tensor, ids: Tensor) -> Tensor:
    """The rows of `weight` at `ids`. Unlike `weight[ids]`, a negative id is an error."""
    return apply(_select, (weight, ids), 0, "embedding")


def index_select(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """The slices of `x` along `axis` at the positions in the vector `index`."""
    if index.ndim > 1:
        raise ValueError(f"index_select: the index must be a vector, not {index.shape}")
    return apply(_select, (x, index.flatten()), axis, "index_select")


def _select(x: UOp, index: UOp, axis: int, name: str) -> UOp:
    if not x.shape:
        raise ValueError(f"{name}: a scalar has no rows")
    k = axis_of(axis, len(x.shape))
    found = UOp(Op.GATHER, (move_axis(x, k, 0), _on_axis(name, index, x.shape[k])))
    return move_axis(found, 0, k) if k else found


def _elements(name: str, shape: Shape, axis: int, index: UOp) -> UOp:
    """Linear positions in `shape`: those of `index`'s own elements, but `index` along `axis`."""
    k = axis_of(axis, len(shape))
    larger = any(j != k and m > n for j, (m, n) in enumerate(zip(index.shape, shape, strict=False)))
    if len(index.shape) != len(shape) or larger:
        raise ValueError(f"{name}: index {index.shape} does not fit in {shape}, off axis {axis}")
    places = [positions(index.shape, j) for j in range(len(shape))] or [index]
    places[k] = _on_axis(name, index, shape[k] if shape else 1)
    return _linear(places, shape)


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
    return apply(_scatter_add, operands, either(axis, dim))


def _scatter_add(x: UOp, index: UOp, src: UOp, axis: int) -> UOp:
    if len(src.shape) != len(index.shape) or any(map(operator.gt, index.shape, src.shape)):
        raise ValueError(f"scatter_add: index {index.shape} does not fit in src {src.shape}")
    if src.dtype.kind != x.dtype.kind:
        raise TypeError(f"scatter_add: cannot add {src.dtype} into {x.dtype}")
    src = src if src.shape == index.shape else src.shrink([0] * len(src.shape), index.shape)
    flat, places = working(x).reshape((x.size,)), _elements("scatter_add", x.shape, axis, index)
    return UOp(Op.SCATTER_ADD, (flat, places, src.cast(flat.dtype))).reshape(x.shape).cast(x.dtype)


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
    return number(first + n * (first < 0), dtypes.i32 if n < 2**31 else dtypes.i64)


def _checked_offset(start: UOp, name: str, length: int, n: int) -> UOp:
    if start.size != 1:
        raise ValueError(f"{name}: the offset must be one number, not {start.shape}")
    message = f"{name}: {length} elements from the offset leave an axis of size {n}"
    return within(start.reshape(()), 0, n - length + 1, message)


def narrow(x: Tensor, axis: int, start: int | Tensor, length: int) -> Tensor:
    """`length` elements along `axis`, from a `start` that may be a tensor."""
    k, length = axis_of(axis, x.ndim), operator.index(length)
    return apply(_narrow, (x, _offset("narrow", start, length, x.shape[k])), k, length)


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
    return apply(
        _update, (x, patch, _offset("update_slice", offset, patch.shape[k], x.shape[k])), k
    )


def _update(x: UOp, patch: UOp, start: UOp, axis: int) -> UOp:
    offsets = [start if k == axis else UOp.const(0, dtypes.i32) for k in range(len(x.shape))]
    return UOp(Op.UPDATE, (x, convert(patch, x.dtype), *offsets))

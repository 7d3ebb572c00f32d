"""`x[...]`: a window, then strides, then a lookup for the indices that are tensors.

All lookups become one GATHER on a linear index, and so all their gradients one SCATTER_ADD: the
cost is that of the rows touched. Each index is guarded on its own axis, before it is combined.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from uop_ir import Hazard, Op, UOp, dtypes
from uop_tensor.engine.handle import Handle, state, value_of, wrap
from uop_tensor.engine.realize import read
from uop_tensor.engine.record import apply
from uop_tensor.engine.value import Shape, Walk
from uop_tensor.errors import JitError
from uop_tensor.ops.create import value_from
from uop_tensor.ops.movement import window
from uop_tensor.ops.rules import (
    broadcast_shape,
    equal,
    replaced,
    stretch,
)
from uop_tensor.ops.views import view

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


def narrowed(index: UOp, reach: int) -> UOp:
    """An index that was checked to lie within `reach` of 0, as i32 if that will do.

    It is for one that is read many times. A vector of i64 takes two registers.
    """
    return index.cast(dtypes.i32) if reach < 2**31 else index


def position_on_axis(index: UOp, n: int) -> UOp:
    """An index that may count from the end, as one that counts from the start."""
    index = within(index, -n, n, f"an index is out of range for an axis of size {n}")
    return index.lt(0).where(index + n, index)


def linear_index(indices: Sequence[UOp], sizes: Shape) -> UOp:
    """The row-major position of an element, from its indices."""
    if len(indices) == 1:
        return indices[0]
    total = indices[0].cast(dtypes.i64)
    for index, n in zip(indices[1:], sizes[1:], strict=True):
        total = total * n + index.cast(dtypes.i64)
    return total


class Selection(NamedTuple):
    """What an index takes: a window, every `steps[k]`-th element of that, and then lookups."""

    starts: dict[int, int]  # of the window, on the axes where it is not the whole
    spans: Shape  # its shape: from the first element taken to the last
    steps: Shape
    shape: Shape  # after ints, slices and None, but before lookups
    lookups: dict[int, Tensor]  # by the axis of that shape


def getitem(x: Tensor, index: Any) -> Tensor:
    """Index as in PyTorch, and with negative steps too."""
    starts, spans, steps, shape, lookups = selection(x.shape, tidied(index))

    def sliced(whole: Tensor) -> Tensor:
        y = window(whole, starts, spans) if starts else whole
        if shape != spans or any(step != 1 for step in steps) or y is whole:
            y = apply(_stride, (y,), steps, shape)
        return y

    if not lookups:
        return view(x, sliced)
    y = x if spans == shape == x.shape and set(steps) <= {1} else sliced(x)
    return apply(_look_up, (y, *lookups.values()), tuple(lookups))


def tidied(index: Any) -> tuple[Any, ...]:
    """The parts of an index, each None, `...`, an int, a slice or a tensor."""
    return tuple(map(_item, index)) if isinstance(index, tuple) else (_item(index),)


def selection(whole: Shape, items: tuple[Any, ...]) -> Selection:
    starts: dict[int, int] = {}
    spans: list[int] = []
    steps: list[int] = []
    shape: list[int] = []
    lookups: dict[int, Tensor] = {}
    for item in _spelled_out(whole, items):
        if item is None:
            shape.append(1)
            continue
        k = len(spans)
        taken = range(n := whole[k])
        if isinstance(item, int):
            if not -n <= item < n:
                raise IndexError(f"index {item} is out of range for axis {k} of {whole}")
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
    return Selection(starts, tuple(spans), tuple(steps), tuple(shape), lookups)


def _spelled_out(shape: Shape, items: tuple[Any, ...]) -> list[Any]:
    """One int, slice or integer tensor for each axis, with None between them for new axes."""
    widths = [_width(item) for item in items]
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can have only one ...")
    if sum(widths) > len(shape):
        raise IndexError(f"too many indices for a tensor of shape {shape}")
    if not any(item is ... for item in items):
        items, widths = (*items, ...), [*widths, 0]
    spelled: list[Any] = []
    axis = 0
    for item, width in zip(items, widths, strict=True):
        if item is ...:
            width = len(shape) - sum(widths)
            spelled += [slice(None)] * width
        elif is_mask(item):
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
        raise IndexError(f"an index must hold integers, or be a mask with axes; got {item!r}")
    return item


def is_mask(item: Any) -> bool:
    return isinstance(item, Handle) and item._value.type[0] is dtypes.bool


def _width(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if is_mask(item) else 1


def _host_mask(mask: Tensor) -> Any:
    if state.symbolic and any(x.block is None for x in Walk([value_of(mask)]).inputs):
        if state.trace is None or (data := state.trace.peek(value_of(mask))) is None:
            raise JitError("a shape cannot depend on data here: use where or masked_fill")
        return data
    return read(mask, np.ndarray.copy)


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
    wrapped = [stretch(position_on_axis(*x), shape) for x in zip(indices, sizes, strict=True)]
    others = [k for k in range(len(x.shape)) if k not in axes]
    table = x.permute([*axes, *others]).reshape((math.prod(sizes), *(x.shape[k] for k in others)))
    rows = linear_index(wrapped, sizes)
    found = UOp(Op.GATHER, (table, narrowed(rows, table.shape[0]) if others else rows))
    # The new axes take the place of the old where those are neighbours, and otherwise come first.
    solid = [k for k, index in zip(axes, indices, strict=True) if index.shape] or [0]
    between = any(solid[0] < k < solid[-1] for k in others)
    before, order = 0 if between else sum(k < solid[0] for k in others), range(len(found.shape))
    new, old = order[: len(shape)], order[len(shape) :]
    return found.permute([*old[:before], *new, *old[before:]])


def nonzero(x: Tensor) -> Tensor:
    """The indices of the nonzero elements, a row each. It reads `x`."""
    result: Tensor = wrap(value_from(np.argwhere(_host_mask(x.ne(0))), dtypes.i64))
    return result

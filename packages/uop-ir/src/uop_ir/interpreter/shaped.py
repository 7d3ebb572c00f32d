"""What each op that moves or folds elements does to NumPy arrays.

A function takes the node, and then the values of its operands. None changes an operand, so a
result may be a view of one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from uop_ir.errors import FaultError
from uop_ir.interpreter.elementwise import Function, Value
from uop_ir.node import UOp
from uop_ir.ops import Op, Window

# From this many elements a row, a Python loop over the rows beats NumPy's accumulate.
_WIDE_ROW = 64

_FOLDS: dict[Op, Any] = {Op.ADD: np.add, Op.MUL: np.multiply, Op.MAX: np.maximum}


def window_at(
    op: Op, offsets: Sequence[Value], part: Sequence[int], whole: Sequence[int]
) -> tuple[slice, ...]:
    """The slices that take a window of shape `part` out of shape `whole`."""
    slices = []
    for offset, size, extent in zip(map(int, offsets), part, whole, strict=True):
        if not 0 <= offset <= extent - size:
            raise FaultError(f"{op}: offset {offset} is outside 0..{extent - size}", kind="index")
        slices.append(slice(offset, offset + size))
    return tuple(slices)


def _in_range(op: Op, indices: Value, size: int) -> Value:
    outside = (indices < 0) | (indices >= size)
    if outside.any():
        first = np.asarray(indices)[outside][0]
        raise FaultError(f"{op}: {first} is out of range for an axis of size {size}", kind="index")
    return indices


def _index(u: UOp, x: Value, *indices: Value) -> Value:
    return x[tuple(_in_range(u.op, i, n) for i, n in zip(indices, x.shape, strict=False))]


def _pad(u: UOp, x: Value) -> Value:
    result = np.zeros(u.shape, x.dtype)
    result[window_at(u.op, [before for before, _ in u.arg], x.shape, u.shape)] = x
    return result


def _update(u: UOp, x: Value, patch: Value, *offsets: Value) -> Value:
    result = np.array(x)
    result[window_at(u.op, offsets, patch.shape, x.shape)] = patch
    return result


def _scatter_add(u: UOp, x: Value, indices: Value, rows: Value) -> Value:
    result = np.array(x)
    indices = _in_range(u.op, indices, len(x)).reshape(-1)
    np.add.at(result, indices, np.ascontiguousarray(rows).reshape(len(indices), *x.shape[1:]))
    return result


def _taps(window: Window, shape: Sequence[int]) -> Iterator[tuple[Any, Any]]:
    """For each tap, in row-major order: its place in windows of `shape`, and in their source."""
    count = len(window.size)
    positions = shape[-2 * count : -count]
    for tap in np.ndindex(*window.size):
        axes = zip(tap, positions, window.step, window.dilation, strict=True)
        yield (..., *tap), (..., *(slice(k * d, k * d + n * s, s) for k, n, s, d in axes))


def _window(u: UOp, x: Value) -> Value:
    result = np.empty(u.shape, x.dtype)
    for tap, source in _taps(u.arg, u.shape):
        result[tap] = x[source]
    return result


def _fold(u: UOp, windows: Value) -> Value:
    """Each sum starts from +0.0."""
    result = np.zeros(u.shape, windows.dtype)
    for tap, source in _taps(u.arg, windows.shape):
        result[source] += windows[tap]
    return result


def _identity(u: UOp) -> float:
    if u.arg.op is Op.MAX:
        return -math.inf if u.dtype.is_float else u.dtype.limits[0]
    return int(u.arg.op is Op.MUL)


def _signed(maxima: Value, saw_positive_zero: Value) -> Value:
    """NumPy lets either zero win a maximum; here +0.0 does."""
    return np.where(maxima == 0, np.where(saw_positive_zero, 0.0, -0.0), maxima).astype(
        maxima.dtype
    )


def _reduce(u: UOp, x: Value) -> Value:
    """Left to right from the first element. NumPy's own float sums go in another order."""
    shape = x.shape[u.arg.pop :]
    if not x.size:
        return np.full(shape, _identity(u), x.dtype)
    fold, axes = _FOLDS[u.arg.op], tuple(range(u.arg.pop))
    if not u.dtype.is_float:
        return fold.reduce(x, axes, dtype=x.dtype)
    if u.arg.op is Op.MAX:
        return _signed(x.max(axes), ((x == 0) & ~np.signbit(x)).any(axes))
    rows = x.reshape(-1, *shape)
    if u.size < _WIDE_ROW:
        return fold.accumulate(rows)[-1].copy()
    total = rows[0].copy(order="K")
    for row in rows[1:]:
        fold(total, row, out=total)
    return total


def fast_sum(u: UOp, x: Value) -> Value:
    """A float sum in `fast` numerics, where the order is free."""
    return x.sum(tuple(range(u.arg.pop)), dtype=np.float64, initial=-0.0).astype(x.dtype)


def _within(lengths: Sequence[Value]) -> tuple[slice, ...]:
    return tuple(slice(int(length)) for length in lengths)


def _padded(u: UOp, known: Value) -> Value:
    """A result whose first places are known. Floats are NaN elsewhere, so that any use shows."""
    result = np.full(u.shape, np.nan if known.dtype.kind == "f" else 0, known.dtype)
    result[_within(known.shape)] = known
    return result


def reduce_prefix(u: UOp, x: Value, *lengths: Value, fold: Function = _reduce) -> Value:
    return _padded(u, fold(u, np.array(x[_within(lengths)])))


def _scan(u: UOp, x: Value) -> Value:
    result = _FOLDS[u.arg].accumulate(x, dtype=x.dtype)
    if u.arg is Op.MAX and u.dtype.is_float:
        return _signed(result, np.logical_or.accumulate((x == 0) & ~np.signbit(x)))
    return result


def _guard(u: UOp, x: Value, condition: Value) -> Value:
    if not condition.all():
        raise FaultError(u.arg.message, kind=u.arg.kind)
    return x


SHAPED: dict[Op, Function] = {
    Op.CONST: lambda u: u.dtype.numpy.type(u.arg),
    Op.ARRAY: lambda u: u.arg.data,
    Op.IOTA: lambda u: np.arange(u.size).astype(u.dtype.numpy),
    Op.DETACH: lambda u, x: x,
    Op.STAGE: lambda u, x: x,
    Op.GUARD: _guard,
    Op.RESHAPE: lambda u, x: x.reshape(u.shape),
    Op.PERMUTE: lambda u, x: x.transpose(u.arg),
    Op.PAD: _pad,
    Op.SHRINK: lambda u, x, *offsets: x[window_at(u.op, offsets, u.shape, x.shape)],
    Op.EXPAND: lambda u, x: np.broadcast_to(x, u.shape),
    Op.STACK: lambda u, *xs: np.array(xs, u.dtype.numpy),
    Op.INDEX: _index,
    Op.REDUCE: _reduce,
    Op.PREFIX: lambda u, x, *lengths: _padded(u, x[_within(lengths)]),
    Op.REDUCE_PREFIX: reduce_prefix,
    Op.FLIP: lambda u, x: np.flip(x, u.arg),
    Op.CAT: lambda u, *xs: np.concatenate(xs, u.arg),
    Op.WINDOW: _window,
    Op.FOLD: _fold,
    Op.GATHER: lambda u, x, indices: x[_in_range(u.op, indices, len(x))],
    Op.SCATTER_ADD: _scatter_add,
    Op.UPDATE: _update,
    Op.SCAN: _scan,
    Op.ARGSORT: lambda u, x: np.argsort(x, kind="stable").astype(np.int64),
}

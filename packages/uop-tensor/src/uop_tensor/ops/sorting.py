"""Putting an axis in order: `argsort`, `sort` and `topk`."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from uop_ir import Op, UOp, dtypes
from uop_tensor.engine.record import apply
from uop_tensor.engine.value import detached
from uop_tensor.ops.lookups import gathered
from uop_tensor.ops.reductions import Ranked, argmax
from uop_tensor.ops.rules import axis_of, either, move_axis, replaced, working

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor


def argsort(
    x: Tensor,
    axis: int = -1,
    descending: bool = False,
    *,
    dim: int | None = None,
    stable: bool = True,
) -> Tensor:
    """The i64 positions that sort an axis. Ties always keep their order; NaN is the greatest."""
    return apply(_order, (x,), either(axis, dim), descending, None)


def _order(x: UOp, axis: int, descending: bool, count: int | None) -> UOp:
    """The first `count` positions of the order, or all. The driver sorts no more than it must."""
    k, last = axis_of(axis, len(x.shape)), len(x.shape) - 1
    if not x.shape:
        return UOp.const(0, dtypes.i64)
    rows = move_axis(detached(working(x)), k, last)
    order = UOp(Op.ARGSORT, (_reversing(rows) if descending else rows,))
    if count is not None:
        order = order.shrink([0] * len(x.shape), replaced(order.shape, last, count))
    return move_axis(order, last, k)


def _reversing(x: UOp) -> UOp:
    """Integers in the opposite order to `x`. Negating floats would leave NaN last."""
    if not x.dtype.is_float:
        return x ^ -1
    bits = x.bitcast(dtypes.i64 if x.dtype is dtypes.f64 else dtypes.i32)  # a sign and a magnitude
    return bits.lt(0).where(bits ^ bits.dtype.limits[0], -bits)


def sort(
    x: Tensor,
    axis: int = -1,
    descending: bool = False,
    *,
    dim: int | None = None,
    stable: bool = True,
) -> Ranked:
    """The sorted values, and their `argsort`."""
    order = argsort(x, axis, descending, dim=dim)
    return Ranked(apply(gathered, (x, order), either(axis, dim)), order)


def topk(
    x: Tensor,
    k: int,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    dim: int | None = None,
) -> Ranked:
    """The `k` greatest (or least) values along an axis, always in order, and their positions."""
    axis = axis_of(either(axis, dim), x.ndim)
    if not 0 <= k <= (x.shape[axis] if x.ndim else 1):
        raise ValueError(f"topk: cannot take {k} along axis {axis} of {x.shape}")
    if operator.index(k) == 1 and largest:  # one pass finds what a sort would put first
        order = argmax(x, axis, True).cast(dtypes.i64)
    else:
        order = apply(_order, (x,), axis, largest, operator.index(k))
    return Ranked(apply(gathered, (x, order), axis), order)

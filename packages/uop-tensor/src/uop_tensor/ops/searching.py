"""`searchsorted`: a binary search for every value at once, with its few steps written out."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from uop_ir import DType, Op, UOp, dtypes
from uop_tensor.engine.record import apply
from uop_tensor.ops.arithmetic import Operand, pair
from uop_tensor.ops.rules import equal, is_nan, positions, promote, working

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor


def searchsorted(
    sorted_sequence: Tensor,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where in the sorted last axis each value would go: before its equals, or `right` of them."""
    if side not in (None, "right") and (side != "left" or right):
        raise ValueError(f"searchsorted: side cannot be {side!r} with {right=}")
    rows = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)
    wanted, dtype = pair(rows, values)
    dtype = dtype if dtype.is_float else promote(rows.dtype, wanted.dtype)  # as in a comparison
    found = apply(search, (rows, wanted), dtype, right or side == "right")
    return found.int() if out_int32 else found


def search(rows: UOp, values: UOp, dtype: DType, right: bool) -> UOp:
    if not rows.shape or (len(rows.shape) > 1 and rows.shape[:-1] != values.shape[:-1]):
        raise ValueError(
            f"searchsorted: {rows.shape} must be a vector, or have a row for each of {values.shape}"
        )
    n, count = rows.shape[-1], math.prod(rows.shape[:-1])
    passed = UOp.const(0, dtypes.i64, values.shape)  # how many elements are known to come before
    if not (n and values.size):
        return passed
    flat, values = working(rows.cast(dtype)).reshape((rows.size,)), working(values.cast(dtype))
    start = positions((count, values.size // count), 0, dtypes.i64).reshape(values.shape) * n
    for bit in reversed(range(n.bit_length())):
        further = (passed + (1 << bit)).apply(Op.MIN, n)
        element = UOp(Op.GATHER, (flat, start + further - 1))
        before = element.lt(values).apply(Op.OR, is_nan(values))  # NaN is the greatest
        before = before.apply(Op.OR, equal(element, values)) if right else before
        passed = before.where(further, passed)
    return passed

"""Numbers of about 106 bits, each the sum of two f64 nodes.

The rounding error of a float sum or product is itself a float, and a few more operations find it.
They need every operation rounded on its own, with no fused multiply-add and no reordering.
"""

from __future__ import annotations

from typing import NamedTuple

from uop_ir.dtype import dtypes
from uop_ir.node import UOp
from uop_ir.ops import Op


class Pair(NamedTuple):
    """`high + low`, where low is too small to change high by much."""

    high: UOp
    low: UOp

    def plus(self, other: Pair) -> Pair:
        high, low = exact_sum(self.high, other.high)
        return exact_sum(high, low + (self.low + other.low))

    def times(self, other: Pair) -> Pair:
        high, low = exact_product(self.high, other.high)
        return Pair(high, low + (self.high * other.low + self.low * other.high))

    def rounded(self) -> UOp:
        return self.high + self.low


def constant(like: UOp, high: float, low: float) -> Pair:
    return Pair(like.like(high), like.like(low))


def exact_sum(a: UOp, b: UOp) -> Pair:
    total = a + b
    from_b = total - a
    return Pair(total, (a - (total - from_b)) + (b - from_b))


def exact_product(a: UOp, b: UOp) -> Pair:
    """Products of halves fit in 53 bits, but for the smallest, whose error is negligible."""
    (a1, a0), (b1, b0), product = _halves(a), _halves(b), a * b
    return Pair(product, (a1 * b1 - product) + a1 * b0 + a0 * b1 + a0 * b0)


def _halves(x: UOp) -> Pair:
    """The leading 26 bits, and the rest. Masking, unlike scaling, cannot overflow."""
    high = x.bitcast(dtypes.i64).apply(Op.AND, -(2**27)).bitcast(dtypes.f64)
    return Pair(high, x - high)

"""`atan2`, from a series. The IR has no inverse of the tangent, and needs none."""

from __future__ import annotations

import math

from uop_ir import Op, UOp, dtypes
from uop_tensor.ops.rules import choose, equal

_TAN_EIGHTH = math.tan(math.pi / 8)


def atan2(y: UOp, x: UOp) -> UOp:
    """Mirror the point into the first octant, take its angle there, and mirror that back.

    Each mirror is a choice, and not an ABS or a MAX, so the gradient is right on its axis too.
    """
    below, left = _has_minus(y), _has_minus(x)
    y, x = below.where(-y, y), left.where(-x, x)
    steep = x.lt(y)
    angle = _atan(_ratio(steep.where(x, y), steep.where(y, x)))
    angle = steep.where(-angle + math.pi / 2, angle)
    angle = left.where(-angle + math.pi, angle)
    return below.where(-angle, angle)


def _has_minus(x: UOp) -> UOp:
    """Whether the sign is minus, as that of -0.0 is."""
    return equal(x, 0).where(x.apply(Op.RECIP), x).lt(0)


def _ratio(small: UOp, large: UOp) -> UOp:
    """small / large, where 0 / 0 is 0 and inf / inf is 1, as C's atan2 has them."""
    origin = equal(small + large, 0)
    corner = equal(small, math.inf).apply(Op.AND, equal(large, math.inf))
    top = choose(origin, 0, choose(corner, 1, small))
    return top.apply(Op.FDIV, choose(origin.apply(Op.OR, corner), 1, large))


def _atan(t: UOp) -> UOp:
    """For t in [0, 1]: t - t³/3 + t⁵/5 - …, about 0 or about π/4, whichever is nearer."""
    far = t.like(_TAN_EIGHTH).lt(t)
    t = far.where((t - 1).apply(Op.FDIV, t + 1), t)
    # Each term is under 0.172 of the one before, so these are enough for the derivative too.
    terms, total = 22 if t.dtype is dtypes.f64 else 11, t.like(0)
    for k in reversed(range(terms)):
        total = total * (t * t) + (-1) ** k / (2 * k + 1)
    return far.where(total * t + math.pi / 4, total * t)

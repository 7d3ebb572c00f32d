"""The language's four f32 math functions, to the bit, in core ops.

Each brings its argument into a small interval, takes a polynomial there, and undoes the first
step. `where` evaluates both arms, so no arm may fault on any input.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from uop_ir.dtype import dtypes
from uop_ir.expander.sugar import floor
from uop_ir.node import UOp
from uop_ir.ops import Op

_EXP2 = (
    *(1.5252734e-05, 0.0001540353, 0.0013333558, 0.009618129),
    *(0.05550411, 0.2402265, 0.6931472, 1.0),
)
_LOG2 = (0.3205989, 0.41219857, 0.57707804, 0.9617967, 2.88539)
_SIN = (1.6059044e-10, -2.5052108e-08, 2.7557319e-06, -0.0001984127, 0.008333334, -0.16666667, 1.0)
_PI, _HALF_PI = 3.1415927, 1.5707964


def polynomial(t: UOp, coefficients: Sequence[float]) -> UOp:
    """Horner's rule, from the highest power down."""
    p = t.like(coefficients[0])
    for c in coefficients[1:]:
        p = p * t + c
    return p


def above(x: UOp, limit: float) -> UOp:
    return x.like(limit).lt(x)


def clamp(x: UOp, low: float, high: float) -> UOp:
    """`x` in [low, high], or NaN if it is NaN."""
    return above(x, high).where(x.like(high), x.maximum(low))


def _pow2(j: UOp) -> UOp:
    return ((j + 127) * 2**23).bitcast(dtypes.f32)


def exp2(x: UOp) -> UOp:
    """2^n · 2^f. The power 2^n comes in two halves, as it may be subnormal or infinite."""
    x = clamp(x, -150.0, 128.0)
    shifted = above(x, -150.0).where(x, -150.0) + 0.5  # never NaN, so it can be cast
    n = shifted.cast(dtypes.i32)
    n = shifted.lt(n.cast(dtypes.f32)).where(n - 1, n)
    half = n // 2
    return polynomial(x - n.cast(dtypes.f32), _EXP2) * _pow2(half) * _pow2(n - half)


def log2(x: UOp) -> UOp:
    """e + log2(m), by the series of atanh((m - 1) / (m + 1))."""
    subnormal = x.lt(1.1754944e-38)
    bits = subnormal.where(x * 2.0**23, x).bitcast(dtypes.i32)
    e, m = bits // 2**23 - 127, (bits % 2**23 + 127 * 2**23).bitcast(dtypes.f32)
    high = above(m, 1.4142135)
    e, m = high.where(e + 1, e), high.where(m * 0.5, m)
    s = (m - 1.0) * (m + 1.0).apply(Op.RECIP)
    whole = e.cast(dtypes.f32) + subnormal.where(x.like(-23.0), 0.0)
    return with_log_edges(x, whole + s * polynomial(s * s, _LOG2))


def sqrt(x: UOp) -> UOp:
    """A first guess from logarithms, and one step of Newton's method."""
    y = exp2(log2(x) * 0.5)
    return with_sqrt_edges(x, (y + x * y.apply(Op.RECIP)) * 0.5)


def sin(x: UOp) -> UOp:
    """Take away whole turns, with 2π in two parts, and reflect into [-π/2, π/2]."""
    k = floor(x * 0.15915494 + 0.5)
    r = x + k * -6.28125 + k * -0.0019353072
    r = above(r, _HALF_PI).where(-r + _PI, r.lt(-_HALF_PI).where(-r - _PI, r))
    r = clamp(r, -_HALF_PI, _HALF_PI)
    return r * polynomial(r * r, _SIN)


def with_log_edges(x: UOp, y: UOp) -> UOp:
    """`y` where x is positive and finite; elsewhere, what every logarithm of x is."""
    not_positive = x.lt(0.0).where(x.like(math.nan), x - math.inf)
    return above(x, 0.0).where(x.lt(math.inf).where(y, x), not_positive)


def with_sqrt_edges(x: UOp, y: UOp) -> UOp:
    """`y` where x is positive and finite; elsewhere, the square root of x."""
    return above(x, 0.0).where(x.lt(math.inf).where(y, x), x.lt(0.0).where(x.like(math.nan), x))

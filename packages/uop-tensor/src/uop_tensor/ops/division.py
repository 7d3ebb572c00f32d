"""Python's `//` and `%`, which round down. The IR's round toward zero, and take only integers."""

from __future__ import annotations

import math

from uop_ir import Op, UOp, dtypes
from uop_tensor.engine.value import detached
from uop_tensor.ops.rules import choose, equal

# The long division of floats finds this many bits of the quotient at a time, and has enough digits
# for any two f32 values. Where two f64 values are further apart than that, the result is NaN.
_DIGIT_BITS, _DIGITS = 24, 12


def floor_divide(a: UOp, b: UOp) -> UOp:
    if a.dtype.is_int:
        return a // b - _wrong_sign(a % b, b).cast(a.dtype)
    x, y = detached(a).cast(dtypes.f64), detached(b).cast(dtypes.f64)
    rough, floored = x.apply(Op.FDIV, y), _quotient(x, y, _fmod(x, y))
    plain = equal(y, 0).apply(Op.OR, rough.apply(Op.ABS).lt(2.0**53) ^ True)
    plain = plain.apply(Op.AND, x.apply(Op.ABS).lt(math.inf).apply(Op.OR, equal(y, 0)))
    return plain.where(rough, equal(floored, 0).where(rough * 0, floored)).cast(a.dtype)


def remainder(a: UOp, b: UOp) -> UOp:
    if a.dtype.is_int:
        return _wrong_sign(a % b, b).where(a % b + b, a % b)
    x, y = a.cast(dtypes.f64), b.cast(dtypes.f64)
    fixed_x, fixed_y = detached(x), detached(y)
    rest = _fmod(fixed_x, fixed_y)
    value = _wrong_sign(rest, fixed_y).where(rest + fixed_y, rest)
    # This term is zero. It carries the gradient of x - quotient * y.
    change = fixed_y.apply(Op.ABS).lt(math.inf).where(y - fixed_y, 0)
    carrier = (fixed_x - x) + _quotient(fixed_x, fixed_y, rest) * change
    return (value - carrier).cast(a.dtype)


def _wrong_sign(rest: UOp, b: UOp) -> UOp:
    return (rest.lt(0) ^ b.lt(0)).apply(Op.AND, equal(rest, 0) ^ True)


def _quotient(a: UOp, b: UOp, rest: UOp) -> UOp:
    return (a - rest).apply(Op.FDIV, b).apply(Op.ROUND) - _wrong_sign(rest, b).cast(a.dtype)


def _fmod(a: UOp, b: UOp) -> UOp:
    """C's fmod on f64, by long division, in which every step is exact."""
    rest, size = a.apply(Op.ABS), b.apply(Op.ABS)
    in_reach = (rest * 2.0 ** (-_DIGIT_BITS * _DIGITS)).lt(size)
    high = size.bitcast(dtypes.i64).apply(Op.AND, -(1 << 27)).bitcast(dtypes.f64)
    low = size - high  # each half times a digit fits in 53 bits
    for place in reversed(range(_DIGITS)):
        scale = 2.0 ** (_DIGIT_BITS * place)
        divisor = size * scale
        digit = rest.apply(Op.FDIV, divisor).apply(Op.FLOOR)
        less = rest - digit * (high * scale) - digit * (low * scale)
        rest = rest.lt(divisor).where(rest, less.lt(0).where(less + divisor, less))
    negative = a.bitcast(dtypes.i64).lt(0)
    return choose(in_reach ^ True, math.nan, negative.where(-rest, rest))

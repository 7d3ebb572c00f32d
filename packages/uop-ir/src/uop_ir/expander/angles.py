"""Sine and cosine in f64, for angles of any size.

The hard part is the fraction of a turn in x, as x may be 10^300 turns. It is the fraction of
x · 1/(2π), found by long multiplication in base 2^30. The leading digits of 1/(2π) add only whole
turns and the late ones add nothing that matters, so x's exponent picks a few digits out of a table.
This is the method of Payne and Hanek.
"""

from __future__ import annotations

import functools
import math

from uop_ir.dtype import DType, dtypes
from uop_ir.expander.pairs import Pair, constant, exact_sum
from uop_ir.expander.single import clamp, polynomial
from uop_ir.node import UOp
from uop_ir.ops import Op

_BITS = 30  # three products of two digits, and a carry, fit in an i64
_MASK = 2**_BITS - 1
_TWO_PI = (6.283185307179586, 2.4492935982947064e-16)
_SIN_TAIL = [(-1) ** (n // 2) / math.factorial(n) for n in range(17, 1, -2)]
_COS_TAIL = [(-1) ** (n // 2) / math.factorial(n) for n in range(16, 0, -2)]

# For each dtype: its exponents' limit, and how many digits of the fraction to work out. An f32
# can come within about 2^-30 of a quarter turn, and an f64 within 2^-61.
_REACH = {dtypes.f32: (128, 4), dtypes.f64: (1024, 6)}


def sin(x: UOp) -> UOp:
    y = _sin_of_size(x, 0)
    return x.lt(0.0).where(-y, x.apply(Op.CMPEQ, 0.0).where(x, y))


def cos(x: UOp) -> UOp:
    return _sin_of_size(x, 1)


def _sin_of_size(x: UOp, quarters: int) -> UOp:
    """The sine of |x| plus some quarter turns."""
    size = x.cast(dtypes.f64).apply(Op.ABS)
    quadrant, rest = _reduce(size, x.dtype)
    small = size.lt(math.pi / 4)
    r, low = small.where(size, rest.high), small.where(size.like(0.0), rest.low)
    quadrant = small.where(quadrant.like(0), quadrant) + quarters
    square = r * r
    sine = r + (r * square * polynomial(square, _SIN_TAIL) + low)
    cosine = (square * polynomial(square, _COS_TAIL) - r * low) + 1.0
    y = _has_bit(quadrant, 1).where(cosine, sine)
    return size.lt(math.inf).where(_has_bit(quadrant, 2).where(-y, y), math.nan).cast(x.dtype)


def _has_bit(n: UOp, bit: int) -> UOp:
    return n.apply(Op.AND, bit).cast(dtypes.bool)


def _reduce(size: UOp, dtype: DType) -> tuple[UOp, Pair]:
    """(q, r) such that an angle of 1/2 or more is q quarter turns plus r, with |r| ≤ π/4."""
    first, *later = _fraction_of_turn(size, dtype)
    quadrant = (first + 2 ** (_BITS - 3)).apply(Op.SHR, _BITS - 2)
    total = (first - quadrant * 2 ** (_BITS - 2)).cast(dtypes.f64) * 2.0**-_BITS
    lost = size.like(0.0)
    for place, digit in enumerate(later, 2):
        total, error = exact_sum(total, digit.cast(dtypes.f64) * 2.0 ** (-_BITS * place))
        lost += error
    return quadrant, Pair(total, lost).times(constant(size, *_TWO_PI))


def _fraction_of_turn(size: UOp, dtype: DType) -> list[UOp]:
    """The digits of size / 2π after the point."""
    limit, count = _REACH[dtype]
    bits = clamp(size, 0.5, math.inf).bitcast(dtypes.i64)
    mantissa = bits.apply(Op.AND, 2**52 - 1) + 2**52
    # size is (mantissa << shift) · 2^(30 (place - 2)), and the first factor has three digits.
    exponent = (bits.apply(Op.SHR, 52) + (2 * _BITS - 1075)).maximum(0)
    place, shift = exponent // _BITS, exponent % _BITS
    angle = [
        mantissa.apply(Op.SHL, shift).apply(Op.AND, _MASK),
        mantissa.apply(Op.SHR, -shift + _BITS).apply(Op.AND, _MASK),
        mantissa.apply(Op.SHR, -shift + 2 * _BITS),
    ]
    inverse = _digits_from(place, (limit + 7) // _BITS, count + 2)
    digits, carry = [], bits.like(0)
    for column in reversed(range(count)):
        total = sum((a * inverse[column + i] for i, a in enumerate(angle)), carry)
        digits.append(total.apply(Op.AND, _MASK))
        carry = total.apply(Op.SHR, _BITS)
    return digits[::-1]


def _digits_from(place: UOp, last: int, count: int) -> list[UOp]:
    """`count` digits of 1/(2π) from `place` on. Each bit of place slides the table, or does not."""
    table = [place.like(digit) for digit in _inverse_turn(last + count)]
    for power in reversed(range(last.bit_length())):
        step = 2**power
        slide = _has_bit(place, step)
        table = [slide.where(b, a) for a, b in zip(table, table[step:], strict=False)] + table[
            -step:
        ]
    return table[:count]


@functools.cache
def _inverse_turn(count: int) -> list[int]:
    """Digits of 1/(2π), starting with two zeros before the point. π is by Machin's formula."""
    one = 1 << (_BITS * count + 64)

    def arctan_of_inverse(n: int) -> int:
        odd = range(1, one.bit_length() // 2, 2)
        return sum((-1 if k % 4 == 3 else 1) * (one // (k * n**k)) for k in odd)

    two_pi = 32 * arctan_of_inverse(5) - 8 * arctan_of_inverse(239)
    scaled = (one << (_BITS * (count - 2))) // two_pi
    return [scaled >> (_BITS * k) & _MASK for k in reversed(range(count))]

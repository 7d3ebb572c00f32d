"""The elementwise extensions, each built of core ops, to the bit.

    abs x  ->  max x (-x)        a or b  ->  a ^ b ^ (a and b)

A definition may use another extension; the rewriter goes on until only the core is left. All work
on any shape, so they serve graphs and the scalars of kernels alike.
"""

from __future__ import annotations

import math

from uop_ir.dtype import dtypes
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.rewrite import Rules, pattern, var

rule = Rules()
A, B = var("a"), var("b")


@rule(pattern(Op.MIN, A, B))
def lower_min(a: UOp, b: UOp) -> UOp:
    """Negation turns the order round. It keeps intervals too, unless an integer could wrap."""
    if a.dtype.is_float or (a.dtype.limits[0] < min(a.bounds[0], b.bounds[0], 0)):
        return -(-a).maximum(-b)
    return a.lt(b).where(a, b)


@rule(pattern(Op.CMPEQ, A, B))
def lower_cmpeq(a: UOp, b: UOp) -> UOp:
    """Equal means that no bit differs; for floats, that neither is less and neither is NaN."""
    if not a.dtype.is_float:
        return (a ^ b).cast(dtypes.bool) ^ True
    larger = a.maximum(b)
    ordered = larger.lt(math.inf).apply(Op.OR, larger.like(0).lt(larger))
    return a.lt(b).apply(Op.OR, b.lt(a)).where(ordered.like(False), ordered)


@rule(pattern(Op.AND, A, B))
def lower_and(a: UOp, b: UOp) -> UOp:
    """a + b is (a ^ b) + 2 * (a and b): the carries are the bits that both have."""
    if a.dtype is dtypes.bool:
        return a.where(b, False)
    if a.dtype.itemsize < 4:
        return a.cast(dtypes.i32).apply(Op.AND, b.cast(dtypes.i32)).cast(a.dtype)
    carries = (a + b - (a ^ b)) // 2  # Right in all but the sign bit, which the doubling lost.
    negative = a.lt(0).apply(Op.AND, b.lt(0))
    return (carries.lt(0) ^ negative).where(carries ^ a.dtype.limits[0], carries)


@rule(pattern(Op.OR, A, B))
def lower_or(a: UOp, b: UOp) -> UOp:
    """The bits that one has, and those that both have."""
    return a.where(a.like(True), b) if a.dtype is dtypes.bool else a ^ b ^ a.apply(Op.AND, b)


@rule(pattern(Op.SHR, A, B))
def lower_shr(a: UOp, b: UOp) -> UOp:
    """Divide by 2^b. A negative number is inverted before and after, so that it rounds down."""
    power = a.like(1).apply(Op.SHL, b)
    if a.bounds[0] >= 0:
        return a // power
    sign = a.lt(0).where(a.like(-1), 0)
    return (a ^ sign) // power ^ sign


@rule(pattern(Op.ABS, A))
def lower_abs(a: UOp) -> UOp:
    """MAX prefers +0.0 to -0.0, and keeps NaN."""
    return a.maximum(-a)


@rule(pattern(Op.ROUND, A))
def lower_round(a: UOp) -> UOp:
    """Adding the first float with no fraction makes the hardware round, halves to even."""
    big = 2.0**23 if a.dtype is dtypes.f32 else 2.0**52
    size = a.apply(Op.ABS)
    whole = size.lt(big).where(size + big - big, size)
    return a.lt(0).where(-whole, a.like(0).lt(a).where(whole, a))


@rule(pattern(Op.FLOOR, A))
def lower_floor(a: UOp) -> UOp:
    """The nearest whole number, less 1 if that went up."""
    nearest = a.apply(Op.ROUND)
    return a.lt(nearest).where(nearest - 1, nearest)


@rule(pattern(Op.FDIV, A, B))
def lower_fdiv(a: UOp, b: UOp) -> UOp:
    """a * recip(b) rounds twice, so f32 divides in f64, and f64 divides in integers."""
    return _divide_f32(a, b) if a.dtype is dtypes.f32 else _divide_f64(a, b)


def _divide_f32(a: UOp, b: UOp) -> UOp:
    a, b = a.cast(dtypes.f64), b.cast(dtypes.f64)
    quotient = a * b.apply(Op.RECIP)
    # Its error is too small to cross a point halfway between two f32s, unless the true quotient is
    # such a point. Only subnormal ones can be, and they have few bits: round, and multiply back.
    short = (quotient * 2.0**64).cast(dtypes.f32).cast(dtypes.f64) * 2.0**-64
    return (short * b).apply(Op.CMPEQ, a).where(short, quotient).cast(dtypes.f32)


def _divide_f64(a: UOp, b: UOp) -> UOp:
    a_unit, a_is_plain, top, a_exponent = _unpack(a)
    b_unit, b_is_plain, bottom, b_exponent = _unpack(b)
    # Long division, ten bits at a time, as a remainder has 53 and an i64 holds 63.
    digits, rest = top * 0, top
    for bits in (6, 10, 10, 10, 10, 10):
        digits, rest = digits * 2**bits + rest * 2**bits // bottom, rest * 2**bits % bottom
    digits = digits * 2 + rest.cast(dtypes.bool).cast(dtypes.i64)  # The last bit says "and more".
    exponent = a_exponent - b_exponent - 57
    # Round to 53 bits, or to fewer if the result is subnormal.
    extra = digits.lt(2**57).where(digits.like(4), 5)
    extra = extra.maximum(-exponent - 1074).apply(Op.MIN, 60)
    unit = digits.like(1).apply(Op.SHL, extra)
    rounded = (digits + unit // 2 - 1 + digits // unit % 2) // unit
    exponent = (exponent + extra).maximum(-1100).apply(Op.MIN, 1100)
    size = rounded.cast(dtypes.f64) * _power(exponent // 2) * _power(exponent - exponent // 2)
    both_plain = a_is_plain.apply(Op.AND, b_is_plain)
    return both_plain.where(size, 1) * a_unit * b_unit.apply(Op.RECIP)


def _unpack(x: UOp) -> tuple[UOp, UOp, UOp, UOp]:
    """x's sign as ±1, whether it is finite and not 0, its 53-bit mantissa, and its biased exponent.

    A zero, an infinity or a NaN stands for its own sign.
    """
    size = x.apply(Op.ABS)
    plain = x.like(0).lt(size).apply(Op.AND, size.lt(math.inf))
    sign = plain.where(x.lt(0).where(x.like(-1), 1), x)
    tiny = size.lt(2.0**-1022)
    bits = plain.where(tiny.where(size * 2.0**64, size), 1).bitcast(dtypes.i64)
    return sign, plain, bits % 2**52 + 2**52, bits // 2**52 - tiny.where(bits.like(64), 0)


def _power(exponent: UOp) -> UOp:
    return ((exponent + 1023) * 2**52).bitcast(dtypes.f64)

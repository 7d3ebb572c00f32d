"""Arithmetic identities.

Integers wrap, which leaves sums and products a ring, so those rules need no side condition. Rules
that divide or compare do: they ask the intervals whether anything wraps. A float rule must hold
for NaN, the infinities and both zeros, so there are few.
"""

from __future__ import annotations

import math

from uop_ir.dtype import Scalar, dtypes
from uop_ir.interval import may_wrap
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.rewrite import COMMUTATIVE_OPS, Rules, const, pattern, splat, var

rule = Rules()
X, Y, C, D = var("x"), var("y"), const("c"), const("d")

_ASSOCIATIVE = (Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.XOR, Op.AND, Op.OR)
_IDEMPOTENT = (Op.MAX, Op.MIN, Op.AND, Op.OR)


def _fits(node: UOp, value: int) -> bool:
    return node.dtype.limits[0] <= value <= node.dtype.limits[1]


@rule(pattern(COMMUTATIVE_OPS, const(), X))
def constant_goes_right(node: UOp) -> UOp | None:
    """c + x is x + c, so that there is one form to look for."""
    return node.with_src(node.src[::-1]) if splat(node.src[1]) is None else None


# ---- Sums and products


@rule(X + const("c", 0))
def add_zero(x: UOp, c: Scalar) -> UOp | None:
    """x + 0 is x. Among floats only -0.0 does that, as -0.0 + 0.0 is 0.0."""
    from_integer = x.op is Op.CAST and not x.src[0].dtype.is_float
    plus_zero = x.op is Op.ADD and (d := splat(x.src[1])) == 0 and math.copysign(1, d) > 0
    return x if x.dtype.is_int or math.copysign(1, c) < 0 or from_integer or plus_zero else None


@rule(X * 1, X // 1, X ^ 0, pattern(Op.OR, X, 0), pattern((Op.SHL, Op.SHR), X, 0))
@rule(pattern(Op.FDIV, X, 1))
def drop_identity(x: UOp) -> UOp:
    """x * 1 is x, and likewise for each op's identity."""
    return x


@rule(*(pattern(op, pattern(op, X, C), D) for op in _ASSOCIATIVE))
def join_constants(node: UOp, x: UOp, c: Scalar, d: Scalar) -> UOp | None:
    """(x + c) + d is x + (c + d), where nothing rounds: not for a float sum, or most products."""
    exact = node.op in _IDEMPOTENT or (node.op is Op.MUL and 1 in (abs(c), abs(d)))
    return x.apply(node.op, x.like(c).apply(node.op, d)) if exact or not x.dtype.is_float else None


@rule(-X * -Y)
def cancel_signs(x: UOp, y: UOp) -> UOp:
    """-x * -y is x * y: rounding does not look at the sign."""
    return x * y


@rule(X * C + X)
def collect_one_more(x: UOp, c: int) -> UOp | None:
    """x * c + x is x * (c + 1), for integers. So x - x is 0."""
    return x * (c + 1) if x.dtype.is_int else None


@rule(X * C + X * D)
def collect_multiples(x: UOp, c: int, d: int) -> UOp | None:
    """x * c + x * d is x * (c + d), for integers."""
    return x * (c + d) if x.dtype.is_int else None


@rule((X + Y) + -Y, (X + -Y) + Y)
def cancel_term(x: UOp) -> UOp | None:
    """(x + y) - y is x for integers, even if the sum wraps."""
    return x if x.dtype.is_int else None


@rule(pattern(Op.SHL, X, C))
def shift_is_product(x: UOp, c: int) -> UOp | None:
    """x << c is x * 2^c, which the rules for products can go on with."""
    return x * (1 << c) if 0 <= c < x.dtype.itemsize * 8 else None


@rule(pattern(Op.FDIV, X, C))
def divide_by_power_of_two(x: UOp, c: float) -> UOp | None:
    """x / 2^n is x * 2^-n, as that reciprocal is exact."""
    return x * (1 / c) if abs(math.frexp(c)[0]) == 0.5 and 2.0**-126 <= abs(c) <= 2.0**126 else None


# ---- Quotients and remainders


@rule(X // -1)
def divide_by_minus_one(x: UOp) -> UOp:
    """x // -1 is -x; both wrap on the least integer."""
    return -x


@rule(X // X, X % X)
def divide_by_itself(node: UOp) -> UOp:
    """x // x is 1 and x % x is 0, unless they fault."""
    return node.like(node.op is Op.DIV)


@rule(X % Y)
def drop_small_remainder(x: UOp, y: UOp) -> UOp | None:
    """x % y is x when x is provably nearer to 0 than y is."""
    return x if max(map(abs, x.bounds)) < max(y.bounds[0], -y.bounds[1]) else None


@rule(X % Y % Y)
def repeat_remainder(node: UOp) -> UOp:
    """x % y % y is x % y."""
    return node.src[0]


@rule(X % C % D)
def join_remainders(x: UOp, c: int, d: int) -> UOp | None:
    """x % c % d is x % d when d divides c; both have the sign of x."""
    return x % d if c and d and c % d == 0 else None


@rule(X // C // D)
def join_quotients(x: UOp, c: int, d: int) -> UOp | None:
    """x // c // d is x // (c * d), as both round toward zero."""
    return x // (c * d) if min(abs(c), abs(d)) > 1 and _fits(x, c * d) else None


@rule((X * C).named("y") // D)
def cancel_factor(x: UOp, y: UOp, c: int, d: int) -> UOp | None:
    """x * 6 // 2 is x * 3, and x * 2 // 6 is x // 3, provided that the product cannot wrap."""
    if not (c and d) or may_wrap(y):
        return None
    if c % d == 0:
        return x * (c // d)
    return x // (d // c) if d % c == 0 and _fits(x, d // c) else None


@rule((X * C).named("y") % D)
def remainder_of_multiple(y: UOp, c: int, d: int) -> UOp | None:
    """x * 6 % 3 is 0 if the product cannot wrap. Wrapping keeps a multiple of a power of two."""
    return y.like(0) if d and c % d == 0 and (abs(d).bit_count() == 1 or not may_wrap(y)) else None


@rule(X // Y * Y + X % Y)
def rejoin_division(x: UOp) -> UOp:
    """x // y * y + x % y is x: that is how the remainder is defined."""
    return x


@rule(X // C * D + X)
def spell_remainder(x: UOp, c: int, d: int) -> UOp | None:
    """x - x // c * c is x % c."""
    return x % c if c and c == -d else None


# ---- Maxima, minima and bits


@rule(*(pattern(op, X, X) for op in _IDEMPOTENT))
def same_operands(x: UOp) -> UOp:
    """max(x, x) is x, and likewise for min, and, or."""
    return x


@rule(*(pattern(op, pattern(op, X, Y).named("inner"), X) for op in _IDEMPOTENT))
def repeat_operand(inner: UOp) -> UOp:
    """max(max(x, y), x) is max(x, y)."""
    return inner


@rule(pattern((Op.MAX, Op.MIN), X, Y))
def choose_by_interval(node: UOp, x: UOp, y: UOp) -> UOp | None:
    """max(x, y) is x when y is provably no greater. Of floats, that is known only of -inf."""
    if x.dtype.is_float:
        return x if splat(y) == (-math.inf if node.op is Op.MAX else math.inf) else None
    below, above = (y, x) if node.op is Op.MAX else (x, y)
    return x if below.bounds[1] <= above.bounds[0] else None


@rule(X ^ X)
def xor_itself(x: UOp) -> UOp:
    """x ^ x is 0."""
    return x.like(0)


@rule((X ^ Y) ^ Y)
def xor_twice(x: UOp) -> UOp:
    """(x ^ y) ^ y is x."""
    return x


@rule((X ^ var("z")) ^ (Y ^ var("z")))
def xor_both_sides(x: UOp, y: UOp) -> UOp:
    """(x ^ z) ^ (y ^ z) is x ^ y."""
    return x ^ y


@rule(pattern(Op.AND, X, C))
def drop_full_mask(x: UOp, c: int) -> UOp | None:
    """x and c is x when c has every bit that x can have."""
    bits = (1 << x.bounds[1].bit_length()) - 1 if x.bounds[0] >= 0 else -1
    return x if c & bits == bits else None


@rule(pattern(Op.ABS, -X), pattern(Op.ABS, pattern(Op.ABS, X)))
def abs_ignores_sign(x: UOp) -> UOp:
    """abs(-x) and abs(abs(x)) are abs(x)."""
    return x.apply(Op.ABS)


# ---- Casts


@rule(pattern((Op.CAST, Op.BITCAST), X))
def cast_to_own_type(node: UOp, x: UOp) -> UOp | None:
    """A cast to the type that x has is x."""
    return x if node.dtype is x.dtype else None


@rule(pattern(Op.CAST, pattern(Op.CAST, X).named("y")))
def skip_exact_cast(node: UOp, x: UOp, y: UOp) -> UOp | None:
    """A cast that changes no value need not come before another."""
    if x.dtype.is_float:
        widens = y.dtype.is_float and y.dtype.itemsize > x.dtype.itemsize
        return x.cast(node.dtype) if widens else None
    if y.dtype.is_float:
        digits = {dtypes.f32: 24, dtypes.f64: 53}.get(y.dtype, 8)
        exact = max(map(abs, x.bounds)) <= 2**digits
    else:
        exact = _fits(y, x.bounds[0]) and _fits(y, x.bounds[1])
    # No integer but 0 rounds to 0.0.
    exact = exact or (y.dtype.is_float and node.dtype is dtypes.bool)
    return x.cast(node.dtype) if exact else None


@rule(pattern(Op.BITCAST, pattern(Op.BITCAST, X)))
def bitcast_and_back(node: UOp, x: UOp) -> UOp | None:
    """A float comes back from its bits. Bits do not come back from a float, which may be NaN."""
    return x if x.dtype.is_float and node.dtype is x.dtype else None

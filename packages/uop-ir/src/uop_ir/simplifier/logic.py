"""Comparisons and choices.

    where c x x  ->  x        where (not c) x y  ->  where c y x        x < x  ->  false

"Not" is `c ^ true`. With NaN about, "not a < b" is not "b <= a", so floats get few rules here too.
"""

from __future__ import annotations

import math

from uop_ir.dtype import Scalar, dtypes
from uop_ir.interval import may_wrap
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.rewrite import Rules, const, pattern, splat, var

rule = Rules()
P, Q, X, Y, Z, C, D = var("p"), var("q"), var("x"), var("y"), var("z"), const("c"), const("d")


# ---- Comparisons


@rule(X.lt(X), X.maximum(Y).lt(X), X.lt(pattern(Op.MIN, X, Y)))
def never_less(node: UOp) -> UOp:
    """x < x and max(x, y) < x are false, even for NaN."""
    return node.like(False)


@rule(X.lt(C), C.lt(X))
def compare_with_extreme(node: UOp, x: UOp, c: Scalar) -> UOp | None:
    """Nothing is below -inf, above inf, or on either side of NaN."""
    return (
        node.like(False) if c != c or c == (-math.inf if x is node.src[0] else math.inf) else None
    )


@rule(pattern(Op.CMPEQ, X, X))
def equal_to_itself(node: UOp, x: UOp) -> UOp | None:
    """x == x is true, unless x can be NaN."""
    return None if x.dtype.is_float else node.like(True)


@rule(pattern(Op.CMPEQ, X, C))
def compare_bool(x: UOp, c: Scalar) -> UOp | None:
    """x == true is x, and x == false is not x."""
    return x ^ (not c) if x.dtype is dtypes.bool else None


@rule((X + C).named("y").lt(D), D.lt((X + C).named("y")), pattern(Op.CMPEQ, (X + C).named("y"), D))
def move_constant_across(node: UOp, x: UOp, y: UOp, c: int, d: int) -> UOp | None:
    """x + c < d is x < d - c, for integers, when neither side wraps."""
    if not x.dtype.is_int or may_wrap(y) or x.dtype.convert(d - c) != d - c:
        return None
    return node.with_src(tuple(x if side is y else x.like(d - c) for side in node.src))


@rule((X * C).named("y").lt(D))
def divide_both_sides(x: UOp, y: UOp, c: int, d: int) -> UOp | None:
    """x * c < d is x < ceil(d / c), for integers, when c is positive and nothing wraps."""
    return x.lt(-(-d // c)) if x.dtype.is_int and c > 0 and not may_wrap(y) else None


@rule((X // C).lt(D))
def multiply_both_sides(x: UOp, c: int, d: int) -> UOp | None:
    """x // c < d is x < c * d, when both constants are positive."""
    return x.lt(c * d) if min(c, d) > 0 and c * d <= x.dtype.limits[1] else None


@rule((X + C).named("y").lt(X), X.lt((X + C).named("y")))
def compare_with_neighbour(node: UOp, x: UOp, y: UOp, c: int) -> UOp | None:
    """x < x + c is 0 < c, for integers, when the sum cannot wrap."""
    if not x.dtype.is_int or may_wrap(y):
        return None
    return node.like(c > 0 if node.src[0] is x else c < 0)


@rule(X.maximum(C).lt(D))
def compare_past_floor(x: UOp, c: Scalar, d: Scalar) -> UOp | None:
    """max(x, c) < d is x < d if c < d, and otherwise false."""
    return x.lt(d) if c < d else UOp.const(False, dtypes.bool, x.shape)


@rule(X.lt(C) ^ True)
def negate_upper_bound(x: UOp, c: int) -> UOp | None:
    """Not x < c is c - 1 < x, for integers."""
    return x.like(c - 1).lt(x) if x.dtype.is_int and c > x.dtype.limits[0] else None


@rule(C.lt(X) ^ True)
def negate_lower_bound(x: UOp, c: int) -> UOp | None:
    """Not c < x is x < c + 1, for integers."""
    return x.lt(c + 1) if x.dtype.is_int and c < x.dtype.limits[1] else None


# ---- Choices


@rule(C.where(X, Y))
def choose_known(c: bool, x: UOp, y: UOp) -> UOp:
    """A constant condition picks its arm."""
    return x if c else y


@rule(P.where(X, X))
def choose_same(x: UOp) -> UOp:
    """Equal arms need no condition. 0.0 and -0.0 are two nodes, so they are not equal here."""
    return x


@rule((P ^ True).where(X, Y))
def swap_arms(p: UOp, x: UOp, y: UOp) -> UOp:
    """where (not p) x y is where p y x."""
    return p.where(y, x)


@rule(P.where(P.where(X, Z), Y), P.where(X, P.where(Z, Y)))
def condition_again(p: UOp, x: UOp, y: UOp) -> UOp:
    """Inside an arm, the condition is known."""
    return p.where(x, y)


@rule(P.where(P, Y), P.where(X, P))
def condition_as_arm(node: UOp, p: UOp) -> UOp:
    """As its own first arm the condition is true, and as its second, false."""
    _, x, y = node.src
    return p.where(p.like(True) if x is p else x, False if y is p else y)


@rule(P.where(C, D))
def choose_between_bits(node: UOp, p: UOp, c: Scalar, d: Scalar) -> UOp | None:
    """where p 1 0 is p as a number, and where p false true is not p."""
    if (c, d) == (1, 0) and not node.dtype.is_float:
        return p.cast(node.dtype)
    return p ^ True if (c, d) == (0, 1) and node.dtype is dtypes.bool else None


@rule(P.where(X ^ True, X))
def choose_negation(p: UOp, x: UOp) -> UOp | None:
    """where p (not x) x is p ^ x."""
    return p ^ x if x.dtype is dtypes.bool else None


@rule(X.lt(Y).where(Y, X))
def choose_greater(x: UOp, y: UOp) -> UOp | None:
    """where (x < y) y x is max(x, y), for integers. For floats, NaN and the zeros differ."""
    return x.maximum(y) if x.dtype.is_int else None


@rule(pattern(Op.CMPEQ, X.maximum(C), 0).where(D, X))
def choose_above_zero(x: UOp, c: Scalar, d: Scalar) -> UOp | None:
    """where (max(x, 0) == 0) 0 x is max(x, 0), even for NaN and -0.0. It is Tensor's relu."""
    return x.maximum(0) if all(n == 0 and math.copysign(1, n) > 0 for n in (c, d)) else None


@rule(X.lt(Y).where(P, Q))
def choose_by_order(node: UOp, x: UOp, y: UOp, p: UOp, q: UOp) -> UOp | None:
    """Where x < y holds, y < x does not."""
    if p.op is Op.WHERE and p.src[0].op is Op.CMPLT and p.src[0].src == (y, x):
        return node.src[0].where(p.src[2], q)
    if p.op is Op.CMPLT and p.src == (y, x):
        return node.src[0].where(p.like(False), q)
    return None


@rule(pattern(Op.CHECK, pattern((Op.EXPAND, Op.RESHAPE, Op.PERMUTE, Op.FLIP), X)))
def check_each_once(node: UOp, x: UOp) -> UOp | None:
    """A check looks at every element, whatever their order and however often they repeat."""
    return node.with_src((x,)) if node.src[0].size and splat(x) is not True else None

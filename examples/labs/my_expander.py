"""A solution to the expander lab: nine pieces of sugar, and four math functions to the bit.

uop check expander my_expander:expand
"""

import math

from uop_ir import Op, UOp, dtypes

EXP2_HIGH = [1.5252734e-05, 0.0001540353, 0.0013333558, 0.009618129]
EXP2 = [*EXP2_HIGH, 0.05550411, 0.2402265, 0.6931472, 1.0]
LOG2 = [0.3205989, 0.41219857, 0.57707804, 0.9617967, 2.88539]
SIN = [1.6059044e-10, -2.5052108e-08, 2.7557319e-06, -0.0001984127, 0.008333334, -0.16666667, 1.0]
PI, HALF_PI = 3.1415927, 1.5707964


def expand(name, operands, context):
    """The op `name` built of simpler ones, or None to leave it to uop."""
    if name in SUGAR:
        return SUGAR[name](*operands)
    if name in MATH and operands[0].dtype is dtypes.f32:
        return MATH[name](*operands)
    return None


def cmpeq(a, b):
    if a.dtype is dtypes.bool:
        return a ^ b ^ True
    no = UOp.const(False, dtypes.bool, a.shape)
    return a.lt(b).where(no, b.lt(a).where(no, True))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    left = a.permute((1, 0)).reshape((k, m, 1)).expand((k, m, n))
    right = b.reshape((k, 1, n)).expand((k, m, n))
    return (left * right).reduce(Op.ADD)


def floor(x):
    small = x.maximum(-x).lt(2.0**23)  # false for NaN, which must not reach the cast either
    whole = small.where(x, 0.0).cast(dtypes.i32).cast(dtypes.f32)
    return small.where(x.lt(whole).where(whole - 1.0, whole), x)


def above(x, limit):
    return x.like(limit).lt(x)


def clamp(x, low, high):
    """NaN stays NaN."""
    return above(x, high).where(x.like(high), x.maximum(low))


def poly(t, coefficients):
    p = t.like(coefficients[0])
    for c in coefficients[1:]:
        p = p * t + c
    return p


def pow2(j):
    return ((j + 127) * 2**23).bitcast(dtypes.f32)


def exp2(x):
    x = clamp(x, -150.0, 128.0)
    whole = floor(x + 0.5)
    n = whole.lt(200.0).where(whole, 0.0).cast(dtypes.i32)  # a NaN lives on in the polynomial
    half = n // 2
    return poly(x - whole, EXP2) * pow2(half) * pow2(n - half)


def log2(x):
    tiny = x.lt(1.1754944e-38)
    bits = tiny.where(x * 2.0**23, x).bitcast(dtypes.i32)
    e, m = bits // 2**23 - 127, (bits % 2**23 + 127 * 2**23).bitcast(dtypes.f32)
    high = above(m, 1.4142135)
    e, m = high.where(e + 1, e), high.where(m * 0.5, m)
    s = (m - 1.0) * (m + 1.0).apply(Op.RECIP)
    y = e.cast(dtypes.f32) + tiny.where(x.like(-23.0), 0.0) + s * poly(s * s, LOG2)
    return with_edges(x, y, at_zero=x - math.inf)


def sqrt(x):
    y = exp2(log2(x) * 0.5)
    return with_edges(x, (y + x * y.apply(Op.RECIP)) * 0.5, at_zero=x)


def with_edges(x, y, at_zero):
    """y for a positive, finite x; inf for inf; NaN below zero. `at_zero` also serves for NaN."""
    rest = x.lt(0.0).where(x.like(math.nan), at_zero)
    return above(x, 0.0).where(x.lt(math.inf).where(y, x), rest)


def sin(x):
    k = floor(x * 0.15915494 + 0.5)
    r = x + k * -6.28125 + k * -0.0019353072  # for an infinity this is inf - inf, a NaN
    r = above(r, HALF_PI).where(-r + PI, r.lt(-HALF_PI).where(-r - PI, r))
    r = clamp(r, -HALF_PI, HALF_PI)
    return r * poly(r * r, SIN)


SUGAR = {
    "neg": lambda x: x * -1,
    "sub": lambda a, b: a + b * -1,
    "fdiv": lambda a, b: a * b.apply(Op.RECIP),
    "relu": lambda x: x.maximum(0),
    "cmpeq": cmpeq,
    "matmul": matmul,
    "floor": floor,
    "exp": lambda x: (x * 1.442695).apply(Op.EXP2),
    "log": lambda x: x.apply(Op.LOG2) * 0.6931472,
}
MATH = {"exp2": exp2, "log2": log2, "sqrt": sqrt, "sin": sin}

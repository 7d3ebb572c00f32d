"""Exponentials, logarithms and their relatives in f64, from arithmetic and bits alone.

The polynomials are Taylor series, cut where the next term is far below an ulp, except for erf's
tail. `where` evaluates both arms, so no arm may fault on any input.
"""

from __future__ import annotations

import math

from uop_ir.dtype import dtypes
from uop_ir.expander.pairs import Pair, constant, exact_product, exact_sum
from uop_ir.expander.single import above, clamp, polynomial, with_log_edges, with_sqrt_edges
from uop_ir.node import UOp
from uop_ir.ops import Op

# ln 2, with 32 bits in the first part so that a whole number of up to 21 bits times it is exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_LOG2_E = (1.4426950408889634, 2.0355273740931033e-17)
_TWO_THIRDS = (0.6666666666666666, 3.700743415417188e-17)

_EXP_TAIL = [1 / math.factorial(n) for n in range(13, 1, -1)]
_ATANH_TAIL = [2 / n for n in range(25, 3, -2)]
_ERF = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18)]
# exp(x²)·erfc(x) for x in [1, 6], interpolated at 16 Chebyshev points of t = (x - 3) / (x + 3).
_ERFC = (
    3.381355142042904e-09,
    1.2755818949624478e-06,
    2.0135111426447427e-06,
    -8.00978093907608e-06,
    -1.2845780030775907e-05,
    6.406279226046039e-05,
    4.525434558991009e-05,
    -0.0005970624964924544,
    0.0007077464666941425,
    0.004269136356961225,
    -0.024392499318915004,
    0.07166583719747308,
    -0.15011593650077898,
    0.24560380171233487,
    -0.3262335600430372,
    0.17900115118138996,
)


def _over(a: UOp, b: UOp) -> UOp:
    return a.apply(Op.FDIV, b)


def _equal(a: UOp, b: UOp | float) -> UOp:
    return a.apply(Op.CMPEQ, b)


def _pow2(n: UOp) -> UOp:
    return (n + 1023).apply(Op.SHL, 52).bitcast(dtypes.f64)


def _scale(x: UOp, n: UOp) -> UOp:
    """x·2^n, in two steps, as 2^n itself may be out of range."""
    half = n.apply(Op.SHR, 1)
    return x * _pow2(half) * _pow2(n - half)


def _nearest(x: UOp) -> UOp:
    """The nearest whole number to a small x, as i64; 0 for NaN."""
    return _equal(x, x).where(x, 0.0).apply(Op.ROUND).cast(dtypes.i64)


def _small_expm1(r: UOp) -> UOp:
    return r + r * r * polynomial(r, _EXP_TAIL)


def _exp_parts(x: UOp, low: UOp | float = 0.0) -> tuple[UOp, UOp]:
    """(p, n) such that e^(x + low) is (1 + p)·2^n."""
    x = clamp(x, -760.0, 720.0)
    n = _nearest(x * _LOG2_E[0])
    whole = n.cast(dtypes.f64)
    return _small_expm1((x + whole * -_LN2_HIGH) + (whole * -_LN2_LOW + low)), n


def exp(x: UOp, low: UOp | float = 0.0) -> UOp:
    p, n = _exp_parts(x, low)
    return _scale(p + 1.0, n)


def exp2(x: UOp) -> UOp:
    x = clamp(x, -1080.0, 1030.0)
    n = _nearest(x)
    return _scale(_small_expm1((x - n.cast(dtypes.f64)) * math.log(2)) + 1.0, n)


def expm1(x: UOp) -> UOp:
    """(p + 1 - 2^-n)·2^n, with the ones cancelled before p is added."""
    p, n = _exp_parts(x.maximum(-40.0))
    y = _scale(p + (-_pow2(-n.apply(Op.MIN, 100)) + 1.0), n)
    return _equal(x, 0.0).where(x, y)


def tanh(x: UOp) -> UOp:
    t = expm1(clamp(x.apply(Op.ABS), 0.0, 20.0) * 2.0)
    return _odd(x, _over(t, t + 2.0))


def sigmoid(x: UOp) -> UOp:
    """Only e^-|x| is taken, which cannot overflow."""
    e = exp(-x.apply(Op.ABS))
    return _over(x.lt(0.0).where(e, 1.0), e + 1.0)


def erf(x: UOp) -> UOp:
    size = x.apply(Op.ABS)
    near = size + size * polynomial(x * x, [*_ERF[:0:-1], _ERF[0] - 1])
    far = clamp(size, 1.0, 6.0)
    tail = exp(-(far * far)) * polynomial(_over(far - 3.0, far + 3.0), _ERFC)
    return _odd(x, size.lt(1.0).where(near, -tail + 1.0))


def _odd(x: UOp, y: UOp) -> UOp:
    """f(x) for an odd f, given y = f(|x|)."""
    return _has_sign(x).where(-y, y)


def _has_sign(x: UOp) -> UOp:
    return x.bitcast(dtypes.i64).lt(0)


def _split(x: UOp) -> tuple[UOp, UOp]:
    """(m, e) such that a positive x is m·2^e, with m in [1, 2)."""
    subnormal = x.lt(2.0**-1022)
    bits = subnormal.where(x * 2.0**54, x).bitcast(dtypes.i64)
    m = bits.apply(Op.AND, 2**52 - 1).apply(Op.OR, 1023 << 52).bitcast(dtypes.f64)
    return m, bits.apply(Op.SHR, 52) + subnormal.where(bits.like(-1023 - 54), -1023)


def _log_parts(x: UOp) -> tuple[UOp, Pair]:
    """(e, ln m) such that x is m·2^e, with m near 1.

    ln m = 2s + 2s³/3 + 2s⁵/5 + ..., where s = (m - 1) / (m + 1). The first two terms are pairs,
    since `power` magnifies the error up to 700 times.
    """
    m, e = _split(x)
    high = above(m, math.sqrt(2))
    m, e = high.where(m * 0.5, m), high.where(e + 1, e)
    top, bottom = m - 1.0, exact_sum(m, m.like(1.0))
    guess = _over(top, bottom.high)
    back = exact_product(guess, bottom.high)
    s = Pair(guess, _over(top - back.high - back.low - guess * bottom.low, bottom.high))
    square = s.times(s)
    rest = square.high * polynomial(square.high, _ATANH_TAIL)
    series = exact_sum(x.like(_TWO_THIRDS[0]), rest + _TWO_THIRDS[1])
    return e.cast(dtypes.f64), Pair(s.high * 2.0, s.low * 2.0).plus(s.times(square).times(series))


def _log(x: UOp) -> Pair:
    e, log_m = _log_parts(x)
    return Pair(e * _LN2_HIGH, e * _LN2_LOW).plus(log_m)


def log(x: UOp) -> UOp:
    return with_log_edges(x, _log(x).high)


def log2(x: UOp) -> UOp:
    e, log_m = _log_parts(x)
    return with_log_edges(x, Pair(e, e.like(0.0)).plus(log_m.times(constant(x, *_LOG2_E))).high)


def log1p(x: UOp) -> UOp:
    """The logarithm of 1 + x as rounded, put right for what the rounding lost."""
    u, lost = exact_sum(x.like(1.0), x)
    high, low = _log(u)
    return _equal(x, 0.0).where(x, with_log_edges(u, high + (low + _over(lost, u))))


def sqrt(x: UOp) -> UOp:
    """Newton's method on a mantissa in [1, 4); the last step uses the exact residual."""
    m, e = _split(x)
    m = _equal(e.apply(Op.AND, 1), 0).where(m, m * 2.0)
    y = m * 0.34 + 0.69
    for _ in range(3):
        y = (y + _over(m, y)) * 0.5
    square = exact_product(y, y)
    y += _over(m - square.high - square.low, y * 2.0)
    return with_sqrt_edges(x, y * _pow2(e.apply(Op.SHR, 1)))


def power(a: UOp, b: UOp) -> UOp:
    """e^(b·ln|a|), with the sign and the special cases of C's pow."""
    size = a.apply(Op.ABS)
    ln = _log(size)
    high, low = Pair(with_log_edges(size, ln.high), ln.low).times(Pair(b, b.like(0.0)))
    y = exp(high, high.apply(Op.ABS).lt(800.0).where(low, 0.0))
    is_infinite = _equal(b.apply(Op.ABS), math.inf)
    y = _equal(size, 1.0).apply(Op.AND, is_infinite).where(y.like(1.0), y)
    is_whole = _equal(b.apply(Op.FLOOR), b)
    is_odd = is_whole.apply(Op.AND, (b * 0.5).apply(Op.FLOOR).lt(b * 0.5))
    y = is_odd.where(_odd(a, y), y)
    has_no_root = a.lt(0.0).apply(Op.AND, above(a, -math.inf)).apply(Op.AND, is_whole ^ True)
    y = has_no_root.where(y.like(math.nan), y)
    return _equal(a, 1.0).apply(Op.OR, _equal(b, 0.0)).where(y.like(1.0), y)

"""Elementwise functions of one tensor, activations among them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from uop_ir import Op, UOp, dtypes
from uop_tensor.engine.record import apply, number
from uop_tensor.engine.value import detached
from uop_tensor.ops.rules import (
    as_method,
    choose,
    equal,
    is_nan,
    real,
    real_type,
    working,
    working_type,
)

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

Unary = Callable[["Tensor"], "Tensor"]
Rule = Callable[[UOp], UOp]


def _method(name: str, build: Rule, doc: str) -> Unary:
    def method(x: Tensor) -> Tensor:
        return apply(build, (x,))

    return as_method(method, name, doc)


def _real(name: str, rule: Rule | Op, doc: str) -> Unary:
    """A function of real numbers: integers give f32."""

    def build(x: UOp) -> UOp:
        y = real(x).apply(rule) if isinstance(rule, Op) else rule(real(x))
        return y.cast(real_type(x.dtype))

    return _method(name, build, doc)


def _same(name: str, rule: Rule, doc: str) -> Unary:
    """A function that keeps the dtype."""
    return _method(name, lambda x: rule(working(x)).cast(x.dtype), doc)


def _rounding(name: str, rule: Rule, doc: str) -> Unary:
    return _same(name, lambda x: rule(x) if x.dtype.is_float else x, doc)


def _test(name: str, rule: Rule, doc: str) -> Unary:
    return _method(name, lambda x: rule(real(x)), doc)


def _neg(x: UOp) -> UOp:
    if x.dtype is dtypes.bool:
        raise TypeError("neg does not take bool; use ~ or logical_not")
    return (-working(x)).cast(x.dtype)


def _invert(x: UOp) -> UOp:
    if x.dtype.is_float:
        raise TypeError(f"~ does not take {x.dtype}; use logical_not")
    return x ^ -1


def _abs(x: UOp) -> UOp:
    return x.apply(Op.ABS) if x.dtype.is_float else x.lt(0).where(-x, x)


def _sign(x: UOp) -> UOp:
    return choose(x.lt(0), -1, x.like(0).lt(x).cast(x.dtype))


def _ceil(x: UOp) -> UOp:
    return -(-x).apply(Op.FLOOR)


def _relu(x: UOp) -> UOp:
    """A choice and not a MAX, which would give half the gradient at 0."""
    return choose(equal(detached(x).maximum(0), 0), 0, x)


def _relu6(x: UOp) -> UOp:
    return choose(equal(detached(x).apply(Op.MIN, 6), 6), 6, _relu(x))


def log_sigmoid(x: UOp) -> UOp:
    negative = x.lt(0)  # one test for both terms keeps every derivative right at 0
    return negative.where(x, 0) - negative.where(x, -x).apply(Op.EXP).apply(Op.LOG1P)


neg = _method("neg", _neg, "-x.")
bitwise_not = _method("bitwise_not", _invert, "~x.")
logical_not = _method("logical_not", lambda x: equal(working(x), 0), "Whether x is zero.")
abs = _same("abs", _abs, "|x|.")
sign = _same("sign", _sign, "-1, 0 or 1.")
square = _same("square", lambda x: x * x, "x * x.")
relu = _same("relu", _relu, "max(x, 0). Its gradient at 0 is 0.")
relu6 = _same("relu6", _relu6, "min(max(x, 0), 6). Its gradient at 0 and at 6 is 0.")

floor = _rounding("floor", lambda x: x.apply(Op.FLOOR), "Round down.")
ceil = _rounding("ceil", _ceil, "Round up.")
round = _rounding("round", lambda x: x.apply(Op.ROUND), "Round to nearest, halves to even.")
trunc = _rounding("trunc", lambda x: x.lt(0).where(_ceil(x), x.apply(Op.FLOOR)), "Round to zero.")

isnan = _test("isnan", is_nan, "Whether x is NaN.")
isinf = _test("isinf", lambda x: equal(_abs(x), math.inf), "Whether x is infinite.")
isfinite = _test("isfinite", lambda x: _abs(x).lt(math.inf), "Whether x is neither.")

reciprocal = _real("reciprocal", Op.RECIP, "1 / x.")
sqrt = _real("sqrt", Op.SQRT, "The square root.")
rsqrt = _real("rsqrt", lambda x: x.apply(Op.SQRT).apply(Op.RECIP), "1 / sqrt(x).")
exp = _real("exp", Op.EXP, "e ** x.")
exp2 = _real("exp2", Op.EXP2, "2 ** x.")
expm1 = _real("expm1", Op.EXPM1, "exp(x) - 1, accurate near 0.")
log = _real("log", Op.LOG, "The natural logarithm.")
log2 = _real("log2", Op.LOG2, "The logarithm to base 2.")
log10 = _real("log10", lambda x: x.apply(Op.LOG2) * math.log10(2), "The logarithm to base 10.")
log1p = _real("log1p", Op.LOG1P, "log(1 + x), accurate near 0.")
sin = _real("sin", Op.SIN, "The sine.")
cos = _real("cos", Op.COS, "The cosine.")
tan = _real("tan", lambda x: x.apply(Op.SIN).apply(Op.FDIV, x.apply(Op.COS)), "The tangent.")
tanh = _real("tanh", Op.TANH, "The hyperbolic tangent.")
erf = _real("erf", Op.ERF, "The error function.")
sigmoid = _real("sigmoid", Op.SIGMOID, "1 / (1 + exp(-x)).")
logsigmoid = _real("logsigmoid", log_sigmoid, "log(sigmoid(x)), without underflow.")
silu = _real("silu", lambda x: x * x.apply(Op.SIGMOID), "x * sigmoid(x).")

_GELU = 2 * math.sqrt(2 / math.pi)
_GELUS = {
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the negative tail.
    "tanh": _real(
        "gelu", lambda x: x * (x * (x * x * (_GELU * 0.044715) + _GELU)).apply(Op.SIGMOID), ""
    ),
    "none": _real("gelu", lambda x: x * 0.5 * ((x * math.sqrt(0.5)).apply(Op.ERF) + 1), ""),
}


def gelu(x: Tensor, *, approximate: str = "tanh") -> Tensor:
    """x times the normal distribution function: by the tanh formula, or exactly with "none"."""
    if approximate not in _GELUS:
        raise ValueError(f"gelu: approximate must be 'tanh' or 'none', not {approximate!r}")
    return _GELUS[approximate](x)


def real_number(value: float, x: Tensor) -> Tensor:
    """A Python number, in the type in which a real function of `x` is computed."""
    result: Tensor = number(float(value), working_type(real_type(x.dtype)))
    return result


def _with_numbers(x: UOp, *rest: UOp | Callable[..., UOp]) -> UOp:
    *numbers, rule = rest
    y = rule(real(x), *(n.expand(x.shape) for n in numbers))  # type: ignore[operator, union-attr]
    return y.cast(real_type(x.dtype))


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, and x * negative_slope elsewhere."""
    return apply(_with_numbers, (x, real_number(negative_slope, x)), _leaky_relu)


def _leaky_relu(x: UOp, slope: UOp) -> UOp:
    return x.like(0).lt(x).where(x, x * slope)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    return apply(_with_numbers, (x, real_number(alpha, x)), _elu)


def _elu(x: UOp, alpha: UOp) -> UOp:
    positive = x.like(0).lt(x)
    return positive.where(x, choose(positive, 0, x).apply(Op.EXPM1) * alpha)


def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta; just x where beta * x is over `threshold`."""
    return apply(_with_numbers, (x, real_number(beta, x), real_number(threshold, x)), _softplus)


def _softplus(x: UOp, beta: UOp, threshold: UOp) -> UOp:
    return threshold.lt(x * beta).where(
        x, (x.like(0) - log_sigmoid(-(x * beta))).apply(Op.FDIV, beta)
    )

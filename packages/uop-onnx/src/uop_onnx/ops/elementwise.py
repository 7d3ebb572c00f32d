"""Arithmetic, comparisons, casts, activations and random numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from uop_ir import DType, dtypes
from uop_onnx.errors import UnsupportedError
from uop_onnx.table import op
from uop_onnx.values import Array, Ints, Value, dtype_of, number, tensor
from uop_tensor import Tensor

# Each of these is a method of `Tensor`, and NumPy's function where shape arithmetic uses it.
Methods = dict[str, tuple[Callable[..., Tensor], Any]]
_ARITHMETIC: Methods = {
    "Abs": (Tensor.abs, np.abs),
    "Add": (Tensor.add, np.add),
    "Ceil": (Tensor.ceil, np.ceil),
    "Cos": (Tensor.cos, None),
    "Erf": (Tensor.erf, None),
    "Exp": (Tensor.exp, None),
    "Expm1": (Tensor.expm1, None),
    "Floor": (Tensor.floor, np.floor),
    "Log": (Tensor.log, None),
    "Log1p": (Tensor.log1p, None),
    "Mul": (Tensor.mul, np.multiply),
    "Neg": (Tensor.neg, np.negative),
    "Reciprocal": (Tensor.reciprocal, np.reciprocal),
    "Relu": (Tensor.relu, None),
    "Round": (Tensor.round, np.rint),
    "Sigmoid": (Tensor.sigmoid, None),
    "Sin": (Tensor.sin, None),
    "Sqrt": (Tensor.sqrt, np.sqrt),
    "Sub": (Tensor.sub, np.subtract),
    "Tan": (Tensor.tan, None),
    "Tanh": (Tensor.tanh, None),
}
_LOGIC: Methods = {
    "And": (Tensor.bitwise_and, np.logical_and),
    "BitwiseAnd": (Tensor.bitwise_and, np.bitwise_and),
    "BitwiseNot": (Tensor.bitwise_not, None),
    "BitwiseOr": (Tensor.bitwise_or, np.bitwise_or),
    "BitwiseXor": (Tensor.bitwise_xor, None),
    "Equal": (Tensor.eq, np.equal),
    "Greater": (Tensor.gt, np.greater),
    "GreaterOrEqual": (Tensor.ge, np.greater_equal),
    "IsNaN": (Tensor.isnan, None),
    "Less": (Tensor.lt, np.less),
    "LessOrEqual": (Tensor.le, np.less_equal),
    "Not": (Tensor.logical_not, np.logical_not),
    "Or": (Tensor.bitwise_or, np.logical_or),
    "Where": (Tensor.where, np.where),
    "Xor": (Tensor.bitwise_xor, np.logical_xor),
}
# Before opset 7 these broadcast in another way, which `legacy.py` has.
NEW_IN_7 = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")
for _name, (_method, _fold) in (_ARITHMETIC | _LOGIC).items():
    op(_name, since=7 if _name in NEW_IN_7 else 1, fold=_fold, widens=_name in _ARITHMETIC)(_method)


def _variadic(name: str, method: Callable[..., Tensor], fold: Any) -> None:
    enter = op(name, fold=lambda *xs: functools.reduce(fold, xs), widens=True)
    enter(lambda *xs: functools.reduce(method, xs))


_variadic("Max", Tensor.maximum, np.maximum)
_variadic("Min", Tensor.minimum, np.minimum)
_variadic("Sum", Tensor.add, np.add)


@op("Mean", widens=True)
def mean(*xs: Tensor) -> Tensor:
    return functools.reduce(Tensor.add, xs) / len(xs)


@op("Sign")
def sign(x: Tensor) -> Tensor:
    return x.isnan().where(x, x.sign()) if x.dtype.is_float else x.sign()


def _divisor(b: Array) -> Array:
    if b.dtype.kind in "iu" and not b.all():
        raise ZeroDivisionError("an integer is divided by zero")
    return b


def _folded_div(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, _divisor(b))) // b if a.dtype.kind in "iu" else a / b


@op("Div", since=7, fold=_folded_div, widens=True)
def div(a: Tensor, b: Tensor) -> Tensor:
    """A quotient of integers is rounded toward zero, where `//` rounds down."""
    return a / b if a.dtype.is_float else a // b + _was_rounded_away(a, b).cast(a.dtype)


def _was_rounded_away(a: Tensor, b: Tensor) -> Tensor:
    return (a % b).ne(0) & (a.lt(0) ^ b.lt(0))


@op("Mod", fold=lambda a, b, fmod: (np.fmod if fmod else np.mod)(a, _divisor(b)))
def mod(a: Tensor, b: Tensor, *, fmod: Literal[0, 1]) -> Tensor:
    """The remainder has the sign of `b`, or with `fmod` that of `a`."""
    if not a.dtype.is_float:
        return _was_rounded_away(a, b).where(a % b - b, a % b) if fmod else a % b
    rest = a.abs() % b.abs() if fmod else a % b
    signed = a if fmod else b
    is_negative = signed.lt(0) | signed.reciprocal().lt(0)  # which -0.0 is too
    return is_negative.where(-rest.abs(), rest.abs())


@op("Pow", since=7, widens=True)
def power(x: Tensor, exponent: Value) -> Tensor:
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and x.dtype.is_float:
        return (x ** float(number(exponent))).reshape(np.broadcast_shapes(x.shape, exponent.shape))
    y = tensor(exponent)
    if x.dtype is y.dtype:
        return x**y
    common = dtypes.i64 if x.dtype.is_int and y.dtype.is_int else dtypes.f64
    return (x.cast(common) ** y.cast(common)).cast(x.dtype)


@op("BitShift")
def bit_shift(x: Tensor, by: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << by if direction == "LEFT" else x >> by


@op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return (x.eq(-math.inf) & bool(detect_negative)) | (x.eq(math.inf) & bool(detect_positive))


@op("Cast")
def cast(x: Value, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` apply only to floats of 8 bits, which are refused."""
    if isinstance(x, Tensor):
        return x.cast(to)
    if to.is_int and dtype_of(x).is_float and not np.all(np.abs(x.astype(float)) < to.limits[1]):
        return tensor(x).cast(to)  # NumPy's result would be undefined
    return x.astype(to.numpy)


@op("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, to=dtype_of(like))


# ---- Inverse and hyperbolic functions, in forms that neither cancel nor overflow


def _real(name: str, formula: Callable[[Tensor], Tensor]) -> None:
    op(name, widens=True)(lambda x: formula(x))


def _odd(formula: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A function with f(-x) = -f(x), from its formula for x >= 0. Its gradient is right at 0."""

    def mirrored(x: Tensor) -> Tensor:
        y = formula(x.lt(0).where(-x, x))
        return x.lt(0).where(-y, y)

    return mirrored


def _split(x: Tensor, near: Callable[[Tensor], Tensor], far: Callable[[Tensor], Tensor]) -> Tensor:
    """One formula up to 16 and another beyond. Neither sees what could spoil a gradient."""
    is_far = x.gt(16)
    return is_far.where(far(is_far.where(x, 16)), near(is_far.where(16, x)))


def _half_exp(x: Tensor) -> Tensor:
    root = (x * 0.5).exp()
    return root * 0.5 * root


def _sinh(x: Tensor) -> Tensor:
    return _split(
        x, lambda x: (x.expm1() - (-x).expm1()) * 0.5, lambda x: _half_exp(x) - _half_exp(-x)
    )


def _area(x: Tensor, near: Callable[[Tensor], Tensor], one: int) -> Tensor:
    """log(x + sqrt(x * x + one))."""
    return _split(x, near, lambda x: x.log() + (1 + (1 + one / x / x).sqrt()).log())


_real("Asin", lambda x: x.atan2(((1 - x) * (1 + x)).sqrt()))
_real("Acos", lambda x: ((1 - x) * (1 + x)).sqrt().atan2(x))
_real("Atan", lambda x: x.atan2(1.0))
_real("Sinh", _odd(_sinh))
_real("Cosh", lambda x: _half_exp(x) + _half_exp(-x))
_real(
    "Asinh", _odd(lambda x: _area(x, lambda x: (x + x * x / (1 + (1 + x * x).sqrt())).log1p(), 1))
)
_real("Acosh", lambda x: _area(x, lambda x: (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p(), -1))
_real("Atanh", lambda x: (x.log1p() - (-x).log1p()) * 0.5)


# ---- Activations. The others are expanded from the standard's definitions.


@op("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return x if min is None and max is None else x.clip(min, max)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return x.leaky_relu(alpha)


@op("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return x.gt(0).where(x, x * slope)


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.elu(alpha)


@op("Selu", widens=True)
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return x.elu(alpha) * gamma


@op("Softplus", widens=True)
def softplus(x: Tensor) -> Tensor:
    return -(-x).logsigmoid()


@op("Mish", widens=True)
def mish(x: Tensor) -> Tensor:
    return x * softplus(x).tanh()


@op("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return x.gelu(approximate=approximate)


@op("HardSigmoid", widens=True)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clip(0, 1)


@op("HardSwish", widens=True)
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


# ---- Random numbers. They follow `Tensor.manual_seed`, so a node's own `seed` is refused.


@op("Dropout", since=7)
def dropout(
    x: Tensor, ratio: float = 0.5, training: int = False, *, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    ratio = 0.5 if ratio is None else ratio
    if not (training and ratio):
        return x, Tensor.full((), True, dtypes.bool).expand(x.shape)
    if seed is not None:
        raise UnsupportedError("uop lacks a seed for one Dropout; use Tensor.manual_seed")
    kept = x.float().rand_like().ge(ratio)
    return kept.where(x / (1 - ratio), 0), kept


def _blank(shape: Ints | tuple[int, ...]) -> Tensor:
    return Tensor.zeros(()).expand(shape)


@op("RandomUniform")
def random_uniform(*, shape: Ints, low: float, high: float, dtype: DType) -> Tensor:
    return (_blank(shape).rand_like() * (high - low) + low).cast(dtype)


@op("RandomNormal")
def random_normal(*, shape: Ints, mean: float, scale: float, dtype: DType) -> Tensor:
    return (_blank(shape).randn_like() * scale + mean).cast(dtype)


@op("RandomUniformLike")
def random_uniform_like(
    x: Tensor, *, low: float, high: float, dtype: DType | None = None
) -> Tensor:
    return random_uniform(shape=[*x.shape], low=low, high=high, dtype=dtype or x.dtype)


@op("RandomNormalLike")
def random_normal_like(
    x: Tensor, *, mean: float, scale: float, dtype: DType | None = None
) -> Tensor:
    return random_normal(shape=[*x.shape], mean=mean, scale=scale, dtype=dtype or x.dtype)


@op("Bernoulli")
def bernoulli(p: Tensor, *, dtype: DType | None = None) -> Tensor:
    return _blank(p.shape).rand_like().lt(p).cast(dtype or p.dtype)


@op("Multinomial")
def multinomial(logits: Tensor, *, sample_size: int, dtype: DType) -> Tensor:
    return logits.softmax().multinomial(sample_size, replacement=True).cast(dtype)

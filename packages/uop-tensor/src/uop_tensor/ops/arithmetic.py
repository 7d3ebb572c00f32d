"""Elementwise operations on two or three operands, which promote and broadcast; and casts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Union

import numpy as np
from numpy.typing import NDArray

from uop_ir import DType, Op, UOp, dtypes
from uop_tensor.engine.handle import Handle, state, wrap
from uop_tensor.engine.record import apply, number
from uop_tensor.engine.value import detached
from uop_tensor.ops import angles, division
from uop_tensor.ops.create import check_fits, value_from
from uop_tensor.ops.rules import (
    as_method,
    broadcast,
    broadcast_shape,
    check_dtype,
    choose,
    equal,
    is_nan,
    promote,
    real_type,
    result_type,
    working,
    working_type,
)

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

Operand = Union["Tensor", float, np.generic, NDArray[Any]]
Binary = Callable[["Tensor", Operand], "Tensor"]
Rule = Callable[[UOp, UOp], UOp]


def pair(x: Tensor, other: Any, wraps: bool = False) -> tuple[Tensor, DType]:
    """`other` as a tensor, and the dtype that it and `x` promote to.

    A Python number takes the dtype of `x`, unless it is of a higher kind or does not fit. With
    `wraps`, an integer of 8 or 16 bits stays as it is even then, as in PyTorch.
    """
    mine = x._value.type
    dtype = mine[0]
    if isinstance(other, Handle):
        if state.trace is not None:  # where a NumPy integer is a tensor, but promotes as a number
            operand: Any = other
            for a, b in ((x, operand), (operand, x)):
                if a._value.type[1] and b._value in (known := state.trace.precision.integers):
                    return operand, pair(a, known[b._value], wraps)[1]
        return other, result_type(mine, other._value.type)  # type: ignore[return-value]
    if isinstance(other, np.generic):
        other = other.item()
    if isinstance(other, np.ndarray | list | tuple):
        precise = dtype is dtypes.f64 and np.asarray(other).dtype.kind == "f"
        return pair(x, wrap(value_from(other, dtype if precise else None)))
    if not isinstance(other, int | float):
        raise TypeError(f"expected a Tensor or a real number, not {type(other).__name__}")
    if dtype.kind == "float" or isinstance(other, float):
        dtype = real_type(dtype)
        return number(float(other), working_type(dtype)), dtype
    if dtype is dtypes.bool and not isinstance(other, bool):
        dtype = dtypes.i32
    if not dtype.limits[0] <= other <= dtype.limits[1] and not (wraps and dtype.itemsize < 4):
        if not -(2**63) <= other < 2**63:
            raise OverflowError(f"{other} does not fit in i64")
        dtype = dtypes.i32 if -(2**31) <= other < 2**31 else dtypes.i64
    return number(other, dtype), dtype


def filler(x: Tensor, value: Any) -> Tensor:
    """`value`, which is to be put into `x`. A number must fit the dtype of `x`."""
    if isinstance(value, int | float | np.generic):
        check_fits(value, x.dtype)
        value = int(value) if x.dtype.is_int else value
    return pair(x, value)[0]


def _binary(name: str, rule: Rule, doc: str, kind: str = "number") -> tuple[Binary, Binary]:
    """A method, and its mirror for when the tensor is on the right of the operator."""
    wraps = name in ("add", "sub", "mul") or kind == "bits"

    def build(a: UOp, b: UOp, dtype: DType) -> UOp:
        if kind == "real":
            dtype = real_type(dtype)
        if (kind == "bits" and dtype.is_float) or (name == "sub" and dtype is dtypes.bool):
            raise TypeError(f"{name} does not take {dtype}; cast the operands first")
        if kind == "test":
            dtype = dtype if dtype.is_float else promote(a.dtype, b.dtype)  # no integer is narrowed
            return rule(*broadcast(name, working(a.cast(dtype)), working(b.cast(dtype))))
        wide = dtype if name.startswith("bitwise") else working_type(dtype)
        return rule(*broadcast(name, a.cast(wide), b.cast(wide))).cast(dtype)

    def method(x: Tensor, other: Operand) -> Tensor:
        y, dtype = pair(x, other, wraps)
        return apply(build, (x, y), dtype)

    def mirror(x: Tensor, other: Operand) -> Tensor:
        y, dtype = pair(x, other, wraps)
        return apply(build, (y, x), dtype)

    mirror.__code__ = mirror.__code__.replace(co_name=name)
    return as_method(method, name, doc), mirror


def _op(op: Op) -> Rule:
    return lambda a, b: a.apply(op, b)


def _at_most(a: UOp, b: UOp) -> UOp:
    if not a.dtype.is_float:
        return b.lt(a) ^ True
    return a.lt(b).apply(Op.OR, equal(a, b))  # and not "not greater", which a NaN would pass


def _logical(op: Op) -> Rule:
    return lambda a, b: (equal(a, 0) ^ True).apply(op, equal(b, 0) ^ True)


def _power(a: UOp, b: UOp) -> UOp:
    if a.dtype.is_float:
        return a.apply(Op.POW, b)
    result, square = a.like(1), a
    for bit in range(a.dtype.limits[1].bit_length()):
        result = equal(b.apply(Op.AND, 1 << bit), 0).where(result, result * square)
        square = square * square
    unit = equal(a, 1).apply(Op.OR, equal(a, -1))  # only these have a whole reciprocal
    return choose(b.lt(0).apply(Op.AND, unit ^ True), 0, result)


def _shift(op: Op) -> Rule:
    def rule(a: UOp, b: UOp) -> UOp:
        last = a.dtype.itemsize * 8 - 1
        amount = b.maximum(0).apply(Op.MIN, last)
        gone = choose(a.lt(0), -1, a.like(0)) if op is Op.SHR else a.like(0)
        return equal(amount, b).where(a.apply(op, amount), gone)

    return rule


add, radd = _binary("add", _op(Op.ADD), "x + other.")
sub, rsub = _binary("sub", lambda a, b: a - b, "x - other.")
mul, rmul = _binary("mul", _op(Op.MUL), "x * other.")
div, rdiv = _binary("div", _op(Op.FDIV), "x / other. Integers give f32.", "real")
floor_divide, rfloor_divide = _binary("floor_divide", division.floor_divide, "x // other.")
remainder, rremainder = _binary("remainder", division.remainder, "x % other, signed like other.")
_pow, rpow = _binary("pow", _power, "")
maximum, _ = _binary("maximum", _op(Op.MAX), "The greater; NaN if either is.")
minimum, _ = _binary("minimum", _op(Op.MIN), "The lesser; NaN if either is.")
atan2, _ = _binary("atan2", angles.atan2, "The angle of the point (other, x).", "real")

eq, _ = _binary("eq", equal, "x == other.", "test")
ne, _ = _binary("ne", lambda a, b: equal(a, b) ^ True, "x != other.", "test")
lt, _ = _binary("lt", lambda a, b: a.lt(b), "x < other.", "test")
gt, _ = _binary("gt", lambda a, b: b.lt(a), "x > other.", "test")
le, _ = _binary("le", _at_most, "x <= other.", "test")
ge, _ = _binary("ge", lambda a, b: _at_most(b, a), "x >= other.", "test")
logical_and, _ = _binary("logical_and", _logical(Op.AND), "Whether both are nonzero.", "test")
logical_or, _ = _binary("logical_or", _logical(Op.OR), "Whether either is nonzero.", "test")
logical_xor, _ = _binary("logical_xor", _logical(Op.XOR), "Whether just one is nonzero.", "test")

bitwise_and, rbitwise_and = _binary("bitwise_and", _op(Op.AND), "x & other.", "bits")
bitwise_or, rbitwise_or = _binary("bitwise_or", _op(Op.OR), "x | other.", "bits")
bitwise_xor, rbitwise_xor = _binary("bitwise_xor", _op(Op.XOR), "x ^ other.", "bits")
lshift, rlshift = _binary("lshift", _shift(Op.SHL), "x << other.", "bits")
rshift, rrshift = _binary("rshift", _shift(Op.SHR), "x >> other.", "bits")

# Exponents that need no general power, as PyTorch has them.
_POWERS: dict[float, Callable[[UOp], UOp]] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply(Op.SQRT),
    -0.5: lambda x: x.apply(Op.SQRT).apply(Op.RECIP),
    -1: lambda x: x.apply(Op.RECIP),
    -2: lambda x: (x * x).apply(Op.RECIP),
}


def pow(x: Tensor, exponent: Operand) -> Tensor:
    """x ** exponent."""
    if isinstance(exponent, np.generic):
        exponent = exponent.item()
    if isinstance(exponent, int | float):
        dtype = pair(x, exponent)[1]
        if exponent < 0 and not dtype.is_float:
            raise ValueError(f"pow: integers to the negative power {exponent}; use float() first")
        if exponent in _POWERS:
            return apply(_small_power, (x,), exponent, dtype)
    return _pow(x, exponent)


def _small_power(x: UOp, exponent: float, dtype: DType) -> UOp:
    return _POWERS[exponent](x.cast(working_type(dtype))).cast(dtype)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition holds, and `b` elsewhere."""
    if isinstance(a, Handle):
        first, (second, dtype) = a, pair(a, b)
    elif isinstance(b, Handle):
        second, (first, dtype) = b, pair(b, a)
    else:
        first = pair(number(False, dtypes.bool), a)[0]
        second, dtype = pair(first, b)
    for given in (a, b):
        if isinstance(given, int | float | np.generic):
            check_fits(given, dtype)
    return apply(_where, (condition, first, second), dtype)


def _where(condition: UOp, a: UOp, b: UOp, dtype: DType) -> UOp:
    if condition.dtype is not dtypes.bool:
        raise TypeError(
            f"the condition must be bool, not {condition.dtype}: write condition.where(a, b) "
            "or x.masked_fill(condition, value)"
        )
    return UOp(Op.WHERE, tuple(broadcast("where", condition, a.cast(dtype), b.cast(dtype))))


def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`x`, with `value` where `mask` is true. The dtype stays."""
    return apply(_masked_fill, (x, mask, filler(x, value)))


def _masked_fill(x: UOp, mask: UOp, value: UOp) -> UOp:
    broadcast_shape("masked_fill", x.shape, mask.shape)
    return _where(mask, convert(value, x.dtype), x, x.dtype)


def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x` limited to [min, max]. At a bound itself, the gradient goes to `x`."""
    if min is None and max is None:
        raise ValueError("clip: give min, max or both")
    for bound, is_upper in ((min, False), (max, True)):
        if bound is not None:
            limit, dtype = pair(x, bound)
            x = apply(_limit, (x, limit), is_upper, dtype)
    return x


def _limit(x: UOp, bound: UOp, is_upper: bool, dtype: DType) -> UOp:
    x, bound = broadcast("clip", x.cast(working_type(dtype)), bound.cast(working_type(dtype)))
    beyond = bound.lt(x) if is_upper else x.lt(bound)
    return beyond.apply(Op.OR, is_nan(bound)).where(bound, x).cast(dtype)


def cast(x: Tensor, dtype: DType) -> Tensor:
    """`x` in another dtype. Floats go to integers toward zero; they saturate, and NaN gives 0."""
    return apply(convert, (x,), check_dtype(dtype))


def convert(x: UOp, dtype: DType) -> UOp:
    if not (x.dtype.is_float and dtype.is_int):
        return x.cast(dtype)
    x, (low, high) = detached(working(x)), dtype.limits
    # The greatest float that fits. A cast of a value that is clamped like this needs no check.
    top = min(high, float(np.nextafter(x.dtype.numpy.type(high + 1), 0)))
    inside = equal(x, x).where(x, 0).maximum(low).apply(Op.MIN, top).cast(dtype)
    return inside if top == high else choose(x.like(top).lt(x), high, inside)

"""What each elementwise op does to NumPy arrays, or to NumPy scalars.

NumPy already wraps integers and rounds after every float op. The functions here cover where it
differs from the IR: signed zeros, division toward zero, NaN bits, and faults. Callers turn NumPy's
warnings off.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from uop_ir.dtype import DType, dtypes
from uop_ir.errors import FaultError
from uop_ir.node import UOp
from uop_ir.ops import DOT_OPS, MATH_OPS, Op

Value = Any  # an array, or a NumPy scalar for shape ()
Function = Callable[..., Value]


def function_of(node: UOp, on_arrays: bool = False) -> Function:
    """The function of an elementwise node's operands. For math ops, that of `fast` numerics.

    With `on_arrays`, it takes arrays even if the node is a scalar.
    """
    if node.op is Op.CAST:
        return partial(_cast, node.src[0].dtype, node.dtype)
    if node.op is Op.BITCAST:
        return partial(_bitcast, node.src[0].dtype, node.dtype)
    if node.op in DOT_OPS:
        return partial(_dot, node.op)
    if node.op in MATH_OPS:
        return partial(_in_float64, _MATH[node.op])
    if not (node.shape or on_arrays) and node.op in _ON_SCALARS:
        return _ON_SCALARS[node.op]
    return _ON_ARRAYS[node.op]


def _all(holds: Value) -> bool:
    return bool(holds.all() if holds.ndim else holds)


def _first_failure(values: Value, holds: Value) -> Value:
    return np.asarray(values)[~np.asarray(holds)][0]


def _maximum(a: Value, b: Value) -> Value:
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def _minimum(a: Value, b: Value) -> Value:
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


def _scalar_maximum(a: Value, b: Value) -> Value:
    return b if a < b or b != b or (a == b and math.copysign(1, a) < 0) else a


def _scalar_minimum(a: Value, b: Value) -> Value:
    return b if b < a or b != b or (a == b and math.copysign(1, b) < 0) else a


def _remainder(a: Value, b: Value) -> Value:
    if not _all(b != 0):
        raise FaultError("division by zero", kind="division")
    rest = a % b  # NumPy's has the sign of b
    return rest - b * ((rest != 0) & ((a < 0) != (b < 0)))


def _quotient(a: Value, b: Value) -> Value:
    return (a - _remainder(a, b)) // b


def _shift(move: Function, a: Value, amount: Value) -> Value:
    width = a.dtype.itemsize * 8
    if not _all(holds := (amount >= 0) & (amount < width)):
        raise FaultError(f"a shift by {_first_failure(amount, holds)} is outside 0..{width - 1}")
    return move(a, amount)


def _cast(old: DType, new: DType, a: Value) -> Value:
    if old is new:
        return a
    if old.is_storage or new.is_storage:
        a = a.astype(np.float32)
    if new is dtypes.bool:
        return a != 0
    if old.is_float and new.is_int:
        whole, (low, high) = np.trunc(a), new.limits
        if not _all(holds := (whole >= float(low)) & (whole < float(high + 1))):
            raise FaultError(f"cast: {_first_failure(a, holds)!s} does not fit in {new}")
    return a.astype(new.numpy)


def _bitcast(old: DType, new: DType, a: Value) -> Value:
    if old.is_float and not _all(a == a):
        a = np.where(a == a, a, old.numpy.type(math.nan))[()]
    return a.view(new.numpy)


def _dot(op: Op, a: Value, b: Value) -> Value:
    def parts(words: Value, dtype: DType) -> Value:
        shifts = np.arange(0, 32, 8 * dtype.itemsize, dtype=np.int32)
        return (np.expand_dims(words, -1) >> shifts).astype(dtype.numpy).astype(np.int32)

    terms = parts(a, DOT_OPS[op][0]) * parts(b, DOT_OPS[op][1])
    if op is Op.DOT_SATURATING:
        terms = (terms[..., ::2] + terms[..., 1::2]).clip(*dtypes.i16.limits)
    return terms.sum(-1, dtype=np.int32)


def _in_float64(f: Function, *operands: Value) -> Value:
    return f(*[x.astype(np.float64) for x in operands]).astype(operands[0].dtype)[()]


def _sigmoid(x: Value) -> Value:
    e = np.exp(-np.abs(x))
    return np.where(x < 0, e, 1.0) / (1.0 + e)


def _power(a: Value, b: Value) -> Value:
    """NumPy takes a square root for a repeated exponent of 0.5, unlike C at -0.0 and -inf."""
    return np.where((b == 0.5) & ((a == 0) | np.isinf(a)), np.abs(a), np.power(a, b))


_ON_ARRAYS: dict[Op, Function] = {
    Op.ADD: operator.add,
    Op.MUL: operator.mul,
    Op.MAX: _maximum,
    Op.MIN: _minimum,
    Op.RECIP: lambda a: 1 / a,
    Op.FDIV: operator.truediv,
    Op.DIV: _quotient,
    Op.MOD: _remainder,
    Op.SHL: partial(_shift, operator.lshift),
    Op.SHR: partial(_shift, operator.rshift),
    Op.XOR: operator.xor,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.CMPLT: operator.lt,
    Op.CMPEQ: operator.eq,
    Op.WHERE: np.where,
    Op.ABS: operator.abs,
    Op.FLOOR: np.floor,
    Op.ROUND: np.rint,
}
_ON_SCALARS: dict[Op, Function] = {
    Op.MAX: _scalar_maximum,
    Op.MIN: _scalar_minimum,
    Op.WHERE: lambda condition, a, b: a if condition else b,
}
_MATH: dict[Op, Function] = {
    Op.EXP2: np.exp2,
    Op.LOG2: np.log2,
    Op.SQRT: np.sqrt,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.EXP: np.exp,
    Op.LOG: np.log,
    Op.EXPM1: np.expm1,
    Op.LOG1P: np.log1p,
    Op.TANH: np.tanh,
    Op.SIGMOID: _sigmoid,
    Op.ERF: np.vectorize(math.erf, otypes=[np.float64]),
    Op.POW: _power,
}

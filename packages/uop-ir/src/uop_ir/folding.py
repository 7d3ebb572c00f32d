"""What an elementwise op gives on known operands, worked out in Python.

    add 3 4  ->  7        div -7 2  ->  -3        div 1 0  ->  None, as it faults

Python's floats are f64, which has over twice the bits of f32. So one operation in Python and one
rounding give exactly the f32 result. The interpreter has its own arithmetic, to check this by.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from uop_ir.dtype import DType, Scalar, dtypes
from uop_ir.ops import Op

if TYPE_CHECKING:
    from uop_ir.node import UOp

_QUIET_NAN = {4: 0x7FC00000, 8: 0x7FF8000000000000}


def quotient(a: int, b: int) -> int:
    """a / b, rounded toward zero."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def fold_op(node: UOp, values: Sequence[Any]) -> Scalar | None:
    """What an elementwise op gives on these operands. None if it faults, or is a math op."""
    op = node.op
    if op is Op.CAST:
        return _cast(values[0], node.src[0].dtype, node.dtype)
    if op is Op.BITCAST:
        return _bitcast(values[0], node.src[0].dtype, node.dtype)
    if op in (Op.DIV, Op.MOD) and values[1] == 0:
        return None
    if op in (Op.SHL, Op.SHR) and not 0 <= values[1] < node.dtype.itemsize * 8:
        return None
    return node.dtype.convert(_ARITHMETIC[op](*values)) if op in _ARITHMETIC else None


def _cast(value: Any, old: DType, new: DType) -> Scalar | None:
    if old.is_float and new.is_int:
        fits = math.isfinite(value) and new.limits[0] <= int(value) <= new.limits[1]
        return int(value) if fits else None
    if new.is_float and new is not dtypes.f64:
        # Straight to f32, as a long integer would round twice by way of f64.
        value = dtypes.f32.convert(value if old.is_float else float(np.int64(value).astype("f4")))
    return new.convert(value)


def _bitcast(value: Any, old: DType, new: DType) -> Scalar:
    if value != value:
        return value if new.is_float else _QUIET_NAN[old.itemsize]
    return new.convert(np.array(value, old.numpy).view(new.numpy).item())


def _divide(a: float, b: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.float64(a) / np.float64(b))


def _extreme(pick: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    def choose(a: Any, b: Any) -> Any:
        return math.nan if a != a or b != b else pick(a, b, key=lambda v: (v, math.copysign(1, v)))

    return choose


_ARITHMETIC: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.MUL: operator.mul,
    Op.MAX: _extreme(max),
    Op.MIN: _extreme(min),
    Op.RECIP: lambda a: _divide(1.0, a),
    Op.FDIV: _divide,
    Op.DIV: quotient,
    Op.MOD: lambda a, b: a - quotient(a, b) * b,
    Op.SHL: operator.lshift,
    Op.SHR: operator.rshift,
    Op.XOR: operator.xor,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.CMPLT: operator.lt,
    Op.CMPEQ: operator.eq,
    Op.WHERE: lambda c, a, b: a if c else b,
    Op.ABS: abs,
    Op.FLOOR: lambda a: float(np.floor(a)),
    Op.ROUND: lambda a: float(np.rint(a)),
}

"""Constant folding: ops whose operands are known, or whose interval holds one value.

    3 * 4  ->  12        max(x, 0) % 8 < 8  ->  true        1 // 0 stays, and faults when it runs

Python's floats are f64, which has over twice the bits of f32. So one operation in Python and one
rounding give exactly the f32 result.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from uop_ir.dtype import DType, Scalar, dtypes
from uop_ir.interval import quotient
from uop_ir.node import UOp
from uop_ir.ops import CORE_ALU_OPS, ELEMENTWISE_OPS, EXTRA_ALU_OPS, MATH_OPS, Op
from uop_ir.rewrite import Rules, const, pattern, splat, var
from uop_ir.stages import Context
from uop_ir.walk import toposort

rule = Rules()

_ALU_OPS = CORE_ALU_OPS | EXTRA_ALU_OPS
_QUIET_NAN = {4: 0x7FC00000, 8: 0x7FF8000000000000}


def fold(node: UOp, values: Sequence[Any]) -> Scalar | None:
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

_UNARY_OR_BINARY = (pattern(_ALU_OPS, const()), pattern(_ALU_OPS, const(), const()))


@rule(*_UNARY_OR_BINARY)
def fold_constants(node: UOp) -> UOp | None:
    """An op on constants is a constant, unless it faults."""
    value = fold(node, [splat(x) for x in node.src])
    return None if value is None else node.like(value)


@rule(pattern(MATH_OPS, const()), pattern(Op.POW, const(), const()))
def fold_math(node: UOp, context: Context) -> UOp | None:
    """In exact numerics a math op is its definition, which folds one op at a time."""
    if context.numerics != "exact":
        return None
    from uop_ir.expander import expand_math  # Most graphs need no expander.

    scalar = UOp(node.op, tuple(UOp.const(splat(x), x.dtype) for x in node.src))
    values: dict[UOp, Scalar | None] = {}
    for u in toposort([expand_math(scalar, context)]):
        values[u] = value = u.arg if u.op is Op.CONST else fold(u, [values[x] for x in u.src])
        if value is None:
            return None
    return None if value is None else node.like(value)


@rule(pattern((ELEMENTWISE_OPS - MATH_OPS) | {Op.INDEX, Op.GATHER, Op.STACK, Op.CAT, Op.IOTA}))
def fold_interval(node: UOp) -> UOp | None:
    """An integer or bool whose interval holds one value is that value."""
    low, high = node.bounds
    if low != high or node.dtype.is_float:
        return None
    faults = node.op in (Op.SHL, Op.SHR) and all(splat(x) is not None for x in node.src)
    return None if faults else node.like(low)


@rule(*(pattern(op, var("x"), const("c")) for op in (Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.FDIV)))
def spread_nan(node: UOp, c: Scalar) -> UOp | None:
    """Arithmetic with NaN gives NaN."""
    return node.like(c) if c != c else None


@rule(pattern(_ALU_OPS - {Op.WHERE}))
def fold_both_cases(node: UOp) -> UOp | None:
    """An op on constants that one condition chooses between is a choice between two constants."""
    condition, cases = None, []
    for x in node.src:
        if (value := splat(x)) is not None:
            cases.append((value, value))
            continue
        choice = _as_choice(x)
        if choice is None or condition not in (None, choice[0]):
            return None
        condition = choice[0]
        cases.append(choice[1:])
    if condition is None:
        return None
    a, b = (fold(node, values) for values in zip(*cases, strict=True))
    return None if a is None or b is None else condition.where(node.like(a), b)


def _as_choice(x: UOp) -> tuple[UOp, Any, Any] | None:
    """(c, a, b), if `x` is `where c a b` for constants a and b, in one of its guises."""
    if x.op is Op.WHERE:
        a, b = splat(x.src[1]), splat(x.src[2])
        return None if a is None or b is None else (x.src[0], a, b)
    if x.op is Op.CAST and x.src[0].dtype is dtypes.bool:
        return x.src[0], x.dtype.convert(1), x.dtype.convert(0)
    return None

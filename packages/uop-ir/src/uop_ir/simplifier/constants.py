"""Constant folding: ops whose operands are known, or whose interval holds one value.

3 * 4  ->  12        max(x, 0) % 8 < 8  ->  true        1 // 0 stays, and faults when it runs
"""

from __future__ import annotations

from typing import Any

from uop_ir.dtype import Scalar, dtypes
from uop_ir.folding import fold_op
from uop_ir.hazards import may_fault
from uop_ir.node import UOp
from uop_ir.ops import CORE_ALU_OPS, ELEMENTWISE_OPS, EXTRA_ALU_OPS, MATH_OPS, Op
from uop_ir.rewrite import Rules, const, pattern, splat, var
from uop_ir.stages import Context
from uop_ir.walk import toposort

rule = Rules()

_ALU_OPS = CORE_ALU_OPS | EXTRA_ALU_OPS
_UNARY_OR_BINARY = (pattern(_ALU_OPS, const()), pattern(_ALU_OPS, const(), const()))


@rule(*_UNARY_OR_BINARY)
def fold_constants(node: UOp) -> UOp | None:
    """An op on constants is a constant, unless it faults."""
    value = fold_op(node, [splat(x) for x in node.src])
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
        values[u] = value = u.arg if u.op is Op.CONST else fold_op(u, [values[x] for x in u.src])
        if value is None:
            return None
    return None if value is None else node.like(value)


@rule(pattern((ELEMENTWISE_OPS - MATH_OPS) | {Op.INDEX, Op.GATHER, Op.STACK, Op.CAT, Op.IOTA}))
def fold_interval(node: UOp) -> UOp | None:
    """An integer or bool whose interval holds one value is that value."""
    low, high = node.bounds
    if low != high or node.dtype.is_float:
        return None
    is_constant_fault = may_fault(node) and all(splat(x) is not None for x in node.src)
    return None if is_constant_fault else node.like(low)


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
    a, b = (fold_op(node, values) for values in zip(*cases, strict=True))
    return None if a is None or b is None else condition.where(node.like(a), b)


def _as_choice(x: UOp) -> tuple[UOp, Any, Any] | None:
    """(c, a, b), if `x` is `where c a b` for constants a and b, in one of its guises."""
    if x.op is Op.WHERE:
        a, b = splat(x.src[1]), splat(x.src[2])
        return None if a is None or b is None else (x.src[0], a, b)
    if x.op is Op.CAST and x.src[0].dtype is dtypes.bool:
        return x.src[0], x.dtype.convert(1), x.dtype.convert(0)
    return None

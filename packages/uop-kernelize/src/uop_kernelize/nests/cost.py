"""Rough costs, in cycles of one core, for the choices that the passes make."""

from __future__ import annotations

from collections.abc import Iterable

from uop_ir import ELEMENTWISE_OPS, MATH_OPS, Op, UOp, dtypes, toposort

# Other ops take one cycle. Dividers are not pipelined in full, and a math op is a polynomial.
_SLOW = {Op.FDIV: 4, Op.RECIP: 4, Op.DIV: 8, Op.MOD: 8} | dict.fromkeys(MATH_OPS, 12)


def op_cost(node: UOp) -> int:
    """The cost of one scalar, or one vector, of this node's op."""
    return _SLOW.get(node.op, 1) if node.op in ELEMENTWISE_OPS else 0


def _values(roots: Iterable[UOp]) -> list[UOp]:
    return toposort(roots, lambda u: () if u.op is Op.SHRINK else u.src)


def expression_cost(roots: Iterable[UOp]) -> int:
    """The cost of some scalar expressions or statements, less their addressing."""
    return sum(op_cost(u) + (u.op is Op.SHRINK) for u in _values(roots)) or 1


def flops(roots: Iterable[UOp]) -> int:
    """How many floating-point operations some scalar expressions hold."""
    counted = (u for u in _values(roots) if u.op in ELEMENTWISE_OPS and u.op is not Op.CAST)
    return sum(u.dtype in (dtypes.f32, dtypes.f64) for u in counted)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b

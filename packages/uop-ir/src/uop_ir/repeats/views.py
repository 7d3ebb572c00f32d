"""Values that are not worth storing, because they are only another way to read others.

A matrix product is the sum of `expand(a) * expand(b)`. Those terms are *wide*: there are far more
of them than there are elements in a and b. So a loop hands on a and b, and never the terms.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, Op

_WIDENING = frozenset((Op.EXPAND, Op.WINDOW))
_REARRANGING = frozenset((Op.RESHAPE, Op.PERMUTE, Op.FLIP))
_VIEWS = _WIDENING | _REARRANGING | {Op.PAD}
_KEEP_WIDTH = _REARRANGING | ELEMENTWISE_OPS


def wide_among(nodes: Iterable[UOp]) -> set[UOp]:
    """Those that are made of broadcast values alone. Operands come before their users."""
    wide: set[UOp] = set()
    for node in nodes:
        if node.op in _WIDENING or (node.op in _KEEP_WIDTH and wide.issuperset(node.src)):
            wide.add(node)
    return wide


def views_among(nodes: Sequence[UOp]) -> set[UOp]:
    """Those that are wide, or only move their operand's elements."""
    return wide_among(nodes).union(node for node in nodes if node.op in _VIEWS)


def repeated(x: UOp, steps: int) -> UOp:
    """`x`, with a first axis along which it does not change."""
    return (x.reshape((1, *x.shape)) if x.shape else x).expand((steps, *x.shape))


def lifted(view: UOp, operands: Sequence[UOp]) -> UOp:
    """A view of all the steps at once: its `operands` have a first axis for the steps."""
    x = operands[0]
    match view.op:
        case Op.RESHAPE:
            return x.reshape((x.shape[0], *view.shape))
        case Op.EXPAND:
            ones = (1,) * (1 + len(view.shape) - len(x.shape))
            return x.reshape(x.shape + ones).expand((x.shape[0], *view.shape))
        case Op.PERMUTE:
            return x.permute([0, *(k + 1 for k in view.arg)])
        case Op.FLIP:
            return UOp(Op.FLIP, (x,), tuple(k + 1 for k in view.arg))
        case Op.PAD:
            return x.pad([(0, 0), *view.arg])
    return view.with_src(tuple(operands))

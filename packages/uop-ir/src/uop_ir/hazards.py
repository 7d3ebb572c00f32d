"""Which ops can fault, and on which operands.

    div a b  faults if b is 0        shl a n  if n is negative, or the width of a or more

An op whose operands' intervals rule its fault out is safe, whatever the data. The interpreter does
not ask this module, since it is the reference that intervals are tested against.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from uop_ir.node import UOp
from uop_ir.ops import Op

# Whether these fault depends on more than the intervals of their operands.
_ALWAYS_SUSPECT = frozenset((Op.GUARD, Op.CHECK, Op.PARAM, Op.CALL))


class Offset(NamedTuple):
    """Operand number `position` says where `width` places start, among `size` of them."""

    position: int
    size: int
    width: int = 1

    @property
    def last(self) -> int:
        """The largest value that the operand may have. The smallest is 0."""
        return self.size - self.width


def offsets_of(node: UOp) -> list[Offset]:
    """The operands that must be in range: indices, the corner of a window, a shift's amount."""
    if node.op in (Op.SHL, Op.SHR):
        return [Offset(1, 8 * node.dtype.itemsize)]
    if node.op in (Op.GATHER, Op.SCATTER_ADD):
        return [Offset(1, node.src[0].shape[0])]
    if node.op is Op.INDEX:
        indexed_axes = node.src[0].shape[: len(node.src) - 1]
        return [Offset(1 + axis, size) for axis, size in enumerate(indexed_axes)]
    if node.op in (Op.SHRINK, Op.UPDATE):
        first, window = (2, node.src[1]) if node.op is Op.UPDATE else (1, node)
        positions = range(first, len(node.src))
        return list(map(Offset, positions, node.src[0].shape or (1,), window.shape or (1,)))
    return []


def is_in_range(node: UOp, offset: Offset) -> bool:
    """Whether the interval of one of `node`'s offsets proves it to be in range."""
    low, high = node.src[offset.position].bounds
    return low >= 0 and high <= offset.last


def may_fault(node: UOp) -> bool:
    """Whether this one op could fault, for all that intervals tell.

    A failed assert is no fault, and the statements of a loop or a kernel answer for themselves.
    """
    if node.op in (Op.DIV, Op.MOD):
        low, high = node.src[1].bounds
        return low <= 0 <= high
    if node.op is Op.CAST:
        to_integer = node.dtype.is_int and node.src[0].dtype.is_float
        return to_integer and not _is_clamped(node.src[0], *node.dtype.limits)
    return node.op in _ALWAYS_SUSPECT or not all(is_in_range(node, x) for x in offsets_of(node))


def _is_clamped(x: UOp, low: int, high: int) -> bool:
    """Floats have no intervals, but `min(max(where(y == y, y, a), b), c)` is plainly in [b, c]."""
    if x.op is not Op.MIN or (at_least := x.src[0]).op is not Op.MAX:
        return False
    if (number := at_least.src[0]).op is not Op.WHERE:
        return False
    condition, y, otherwise = number.src
    is_number = condition.op is Op.CMPEQ and condition.src == (y, y)
    constants = map(_constant, (otherwise, at_least.src[1], x.src[1]))
    return is_number and all(low <= c <= high for c in constants)


def _constant(x: UOp) -> float:
    """The one value that `x` has throughout; NaN, which is in no range, if it has none."""
    x = x.src[0] if x.op is Op.EXPAND else x
    return float(x.arg) if x.op is Op.CONST else math.nan

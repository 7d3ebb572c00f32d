"""The rule that every `shrink` is provably in range.

The IR's own intervals see through more ops than the language promises, such as `xor` and
comparisons. A standard file must be valid everywhere, so its offsets get only the promised rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from uop_ir.dtype import dtypes
from uop_ir.errors import InvalidGraphError
from uop_ir.interval import Interval, interval_of
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import toposort

_COMBINING = frozenset(
    (Op.CONST, Op.RANGE, Op.ADD, Op.MUL, Op.MAX, Op.DIV, Op.MOD, Op.SHL)
) | frozenset((Op.WHERE, Op.STACK, Op.INDEX, Op.DETACH, Op.STAGE))


class Offsets:
    """Checks the offsets of one file, remembering the intervals that it has worked out."""

    def __init__(self, extended: bool) -> None:
        self._extended = extended
        self._known: dict[UOp, Interval] = {}

    def check(self, shrink: UOp) -> None:
        if unproven := self.first_unproven(shrink):
            (low, high), most = unproven
            found = str(low) if low == high else f"one in [{low}, {high}]"
            hint = f"; `mod (max i 0) {most + 1}` is in range" * (low != high)
            raise InvalidGraphError(
                f"shrink: expected an offset provably in [0, {most}], found {found}{hint}"
            )

    def first_unproven(self, shrink: UOp) -> tuple[Interval, int] | None:
        """The interval of the first offset that may be out of range, and the most it may be."""
        x, *offsets = shrink.src
        axes = zip(offsets, shrink.shape or (1,), x.shape or (1,), strict=False)
        for offset, size, extent in axes:
            low, high = self.interval(offset)
            if low < 0 or high + size > extent:
                return (low, high), extent - size
        return None

    def interval(self, node: UOp) -> Interval:
        if self._extended or node.op is Op.CONST:
            return node.bounds
        for u in toposort([node], self._unknown_operands):
            if u not in self._known:
                self._known[u] = self._rule(u)
        return self._known[node]

    def _unknown_operands(self, node: UOp) -> Sequence[UOp]:
        combines = node.op in _COMBINING and node.dtype is dtypes.i32
        return node.src if combines and node not in self._known else ()

    def _rule(self, node: UOp) -> Interval:
        if node.dtype is dtypes.bool or (node.op is Op.CAST and node.src[0].dtype is dtypes.bool):
            return 0, 1
        if node.op not in _COMBINING:
            return dtypes.i32.limits
        src = [SimpleNamespace(bounds=self._known[x], dtype=x.dtype) for x in node.src]
        stand_in: Any = SimpleNamespace(op=node.op, dtype=node.dtype, arg=node.arg, src=src)
        return interval_of(stand_in)

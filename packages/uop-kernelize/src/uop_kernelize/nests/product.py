"""Recognise a contraction: a fold in which what is read can be reused.

    out[m, n] = sum over k of (a[m, k] - b[k, n]) ** 2

Nothing that is read depends on both m and n. So `a[m, k]` serves every n, and `b[k, n]` every m,
and a tile of outputs needs far fewer loads than it has terms. The operator does not matter. Matrix
products of any layout, convolutions and their gradients, and pairwise distances are all like this.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from uop_ir import Op, UOp, toposort
from uop_kernelize.nests.access import in_memory_order
from uop_kernelize.nests.cost import op_cost
from uop_kernelize.nests.nest import Nest, views_in

# The most cycles that combining the sides may take for each term. Past a few, the arithmetic takes
# longer than the loads that reuse would save, and an unrolled tile only makes the code long.
MOST_COMBINING = 8

# A tile also combines the zeros that fill up its edge, and these ops could fault on them.
_UNSAFE = (Op.DIV, Op.MOD, Op.SHL, Op.SHR)

Uses = Mapping[UOp, frozenset[UOp]]


class Side(NamedTuple):
    """Some output axes, and the largest parts of the term that use them but not the other side."""

    axes: tuple[UOp, ...]
    operands: tuple[UOp, ...]

    @property
    def views(self) -> list[UOp]:
        return views_in(*self.operands)

    @property
    def axes_in_memory_order(self) -> list[UOp]:
        return in_memory_order(self.axes, self.views)


class Product(NamedTuple):
    """The two sides of a contraction. Any other output axis is a batch."""

    sides: tuple[Side, Side]

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(nest: Nest) -> Product | None:
        if nest.term is None or len(nest.axes) < 2:
            return None
        uses: dict[UOp, frozenset[UOp]] = {}
        for node in toposort([nest.term]):
            own = [node] if node in nest.axes and node not in nest.steering else []
            uses[node] = frozenset(own).union(*(uses[x] for x in node.src))
        # The sides meet at an op whose two operands each use an axis that the other does not.
        for node in reversed(toposort([nest.term], lambda u: () if u.op is Op.LOAD else u.src)):
            for a, b in zip(node.src, node.src[1:] + node.src[:1], strict=True):
                left, right = uses[a] - uses[b], uses[b] - uses[a]
                if left and right and (found := _split(nest, uses, left, right)):
                    return found
        return None

    @property
    def axes(self) -> tuple[UOp, ...]:
        return self.sides[0].axes + self.sides[1].axes

    def facing(self, lane: UOp) -> tuple[Side, Side]:
        """The side that `lane` is not on, which gives a tile its rows, and the side that it is."""
        first, second = self.sides
        return (first, second) if lane in second.axes else (second, first)


def _split(nest: Nest, uses: Uses, left: frozenset[UOp], right: frozenset[UOp]) -> Product | None:
    """The contraction with these sides, unless something that is read depends on both."""
    assert nest.term is not None

    def is_mixed(node: UOp) -> bool:
        return bool(uses[node] & left and uses[node] & right)

    nodes = toposort([nest.term], lambda u: u.src if is_mixed(u) else ())
    mixed = list(filter(is_mixed, nodes))
    if any(u.op is Op.LOAD or u.op in _UNSAFE for u in mixed):
        return None
    if sum(map(op_cost, mixed)) > MOST_COMBINING:
        return None

    def side(axes: frozenset[UOp]) -> Side:
        operands: Sequence[UOp] = [u for u in nodes if uses[u] & axes and not is_mixed(u)]
        return Side(tuple(axis for axis in nest.axes if axis in axes), tuple(operands))

    return Product((side(left), side(right)))

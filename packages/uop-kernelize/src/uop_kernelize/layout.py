"""Where a block's elements lie, and how an access moves through them.

Nests index every block in row-major order. The nest that fills a temporary may put its vector axis
innermost instead, and its readers follow. So a convolution that runs channels in the vector lanes
leaves its result channels-last, and the pooling after it has contiguous vectors too.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from uop_ir import Linear, Op, UOp, dtypes, toposort
from uop_kernelize.nest import Nest, extent, views_in


class Layout(NamedTuple):
    """Row-major, except that the axis with this stride and size comes last."""

    stride: int
    size: int

    def place(self, offset: Linear) -> Linear:
        span = self.stride * self.size
        return (
            offset // span * span
            + offset % self.stride * self.size
            + offset // self.stride % self.size
        )


@dataclass
class Layouts:
    """The blocks that are not row-major, and those whose layout is still `open`.

    A `partial` axis covers one tile of a longer one.
    """

    chosen: dict[UOp, Layout] = field(default_factory=dict)
    open: set[UOp] = field(default_factory=set)
    partial: set[UOp] = field(default_factory=set)

    def apply(self, nest: Nest, only: set[UOp] | None = None) -> Nest:
        """The nest with its row-major offsets turned into real ones."""
        blocks = self.chosen.keys() & (nest.nodes if only is None else only)

        def move(node: UOp) -> UOp | None:
            if node.op is not Op.SHRINK or node.src[0] not in blocks:
                return None
            return node.src[0].at(self.chosen[node.src[0]].place(Linear.of(node.src[1])).node())

        return nest.rewritten({}, move) if blocks else nest

    def layout_for(self, view: UOp, lane: UOp) -> Layout | None:
        """The layout that would make a write contiguous along `lane`, if its block can take it."""
        block, form = view.src[0], Linear.of(view.src[1])
        layout = Layout(form.terms.get(lane, 0), extent(lane))
        if (
            block not in self.open
            or not layout.stride
            or block.size % (layout.stride * layout.size)
        ):
            return None
        # Other kernels would have to split an axis to follow a layout that moves only part of it.
        splits = lane in self.partial or layout.place(form).terms.keys() != form.terms.keys()
        return None if splits and block.op is Op.BUFFER and layout.stride > 1 else layout

    def settle(self, nest: Nest, lane: UOp | None) -> Nest:
        """Fix the layouts of the blocks that a nest fills, given its vector axis."""
        moved = set()
        for view in nest.writes:
            layout = self.layout_for(view, lane) if lane is not None else None
            if layout and layout.stride > 1:
                self.chosen[view.src[0]] = layout
                moved.add(view.src[0])
            self.open.discard(view.src[0])
        return self.apply(nest, moved)


def wanted_layouts(nest: Nest) -> dict[UOp, Layout]:
    """For each block that a fold reads at clamped indices, a layout that has a plain axis last.

    Lanes along a clamped axis must be read one by one, and that would be paid for every term.
    """
    wanted = {}
    for view in views_in(nest.term) if nest.term is not None else ():
        terms = Linear.of(view.src[1]).terms
        plain = [axis for axis in nest.axes if axis in terms and extent(axis) >= 4]
        if plain and any(u.op is Op.MIN for u in toposort(terms)):
            layout = min(Layout(terms[axis], extent(axis)) for axis in plain)
            if layout.stride > 1 and view.src[0].size % (layout.stride * layout.size) == 0:
                wanted[view.src[0]] = layout
    return wanted


_ARITHMETIC: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.MUL: operator.mul,
    Op.MAX: max,
    Op.MIN: min,
    Op.DIV: lambda a, b: a // (b or 1),
    Op.MOD: lambda a, b: a % (b or 1),
}
SCATTERED = 1 << 40  # the stride of an access whose offset is read from memory


@lru_cache(maxsize=4096)
def strides(view: UOp) -> Mapping[UOp, int]:
    """How far an access moves for one step along each range that it depends on.

    This guides choices, and need not be exact: a clamped index is measured in its middle.
    """
    found: dict[UOp, int] = {}
    for term, coefficient in Linear.of(view.src[1]).terms.items():
        nodes = toposort([term], lambda u: () if u.op is Op.RANGE else u.src)
        loaded = any(u.op is Op.LOAD for u in nodes)
        for axis in (u for u in nodes if u.op is Op.RANGE):
            step = SCATTERED if loaded else _sample(nodes, axis) - _sample(nodes, None) or SCATTERED
            found[axis] = found.get(axis, 0) + step * coefficient
    return found


def _sample(nodes: list[UOp], advanced: UOp | None) -> int:
    values: dict[UOp, int] = {}
    for u in nodes:
        if u.op in _ARITHMETIC and u.dtype is dtypes.i64:
            values[u] = _ARITHMETIC[u.op](values[u.src[0]], values[u.src[1]])
        else:
            values[u] = sum(u.bounds) // 2 + (u is advanced)
    return values[nodes[-1]]

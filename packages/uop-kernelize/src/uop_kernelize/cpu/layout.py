"""Where a block's elements lie.

Nests index every block in row-major order. The nest that fills a temporary may put its vector axis
innermost instead, and its readers follow. So a convolution that runs channels in the vector lanes
leaves its result channels-last, and the pooling after it has contiguous vectors too.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from uop_ir import Linear, Op, UOp, toposort
from uop_kernelize.nests.nest import Nest, extent

# The f32 lanes of the narrowest register. A shorter axis is not worth moving innermost.
FEWEST_LANES = 4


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

        def place(block: UOp, offset: Linear) -> Linear:
            return self.chosen[block].place(offset) if block in blocks else offset

        return nest.rewritten({}, place) if blocks else nest

    def layout_for(self, view: UOp, lane: UOp) -> Layout | None:
        """The layout that would make a write contiguous along `lane`, if its block can take it."""
        block, form = view.memory, Linear.of(view.src[1])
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
                self.chosen[view.memory] = layout
                moved.add(view.memory)
            self.open.discard(view.memory)
        return self.apply(nest, moved)


def wanted_layouts(nest: Nest, staged: Mapping[UOp, int]) -> dict[UOp, Layout]:
    """The layouts in which a nest would like to find the blocks that it reads."""
    lasts = [staged[view.memory] for view in nest.writes if view.memory in staged]
    if lasts and nest.term is None:
        found = [(view.memory, _with_last(nest, view, lasts[0])) for view in nest.reads]
    else:
        found = [(view.memory, _with_plain_last(nest, view)) for view in nest.term_reads]
    moved = ((block, x) for block, x in found if x and x.stride > 1 and x.size >= FEWEST_LANES)
    return {block: x for block, x in moved if block.size % (x.stride * x.size) == 0}


def _with_last(nest: Nest, view: UOp, size: int) -> Layout | None:
    """The layout that makes a read contiguous over the nest's last `size` points."""
    terms, layout = Linear.of(view.src[1]).terms, None
    for axis in reversed(nest.axes):
        layout = layout or Layout(terms.get(axis, 0), 1)
        if layout.size == size or terms.get(axis) != layout.stride * layout.size:
            break
        layout = Layout(layout.stride, layout.size * extent(axis))
    return layout if layout and layout.size == size else None


def _with_plain_last(nest: Nest, view: UOp) -> Layout | None:
    """For a fold's read at clamped indices, a layout that has an axis with no clamp last.

    Lanes along a clamped axis must be read one by one, and that would be paid for every term.
    """
    terms = Linear.of(view.src[1]).terms
    plain = [axis for axis in nest.axes if axis in terms and extent(axis) >= FEWEST_LANES]
    in_clamps = toposort(u for u in toposort(terms) if u.op is Op.MIN)
    # An axis that counts the pieces of a long fold is clamped too, but never goes in the lanes.
    clamped = any(axis in in_clamps for axis in nest.axes if axis not in nest.steering)
    return min(Layout(terms[axis], extent(axis)) for axis in plain) if plain and clamped else None

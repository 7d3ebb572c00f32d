"""`Cut`: a contraction's axes, cut into the blocks, slices, panels and tiles of a `Tiles`.

         <-------- width -------->
         <- span ->
       ^ +--------+--------+-----+     A block is one task. It is a row of panels.
rows { | |  tile  |        |     |     A panel is a column of register tiles.
       | +--------+--------+-----+     The sum is taken a slice of `depth` terms at a time,
height | |        |        |     |     over all of the block's tiles.
       v +--------+--------+-----+
"""

from __future__ import annotations

from dataclasses import replace

from uop_ir import UOp, substitute
from uop_kernelize.cpu.emit.slices import slices_of
from uop_kernelize.cpu.schedules import Tiles
from uop_kernelize.cpu.work import Problem
from uop_kernelize.cpu.writer import Writer
from uop_kernelize.nests.cost import ceil_div
from uop_kernelize.nests.nest import ZERO, extent, product_of, resolve, steps_for, volume

# A slice's depth is rounded to a multiple of this, so that packing it takes whole vectors.
DEPTH_MULTIPLE = 8


class Cut:
    """The loops of one contraction, and its expressions in terms of them.

    `blocks` count the tasks, `strips` a task's strips (it has one without `Tiles.strips`), and
    `slices` the terms. Inside those, `rows`, `column` and `slices.inner` name a term.
    `term` is what is folded, with a param for each of `row_operands + panel_operands`.
    """

    def __init__(self, work: Problem, schedule: Tiles, writer: Writer) -> None:
        lane = work.axis(schedule.lane)
        nest = writer.layouts.settle(work.nest, lane)
        row_side, panel_side = work.product.facing(lane)
        row_axes = row_side.axes_in_memory_order
        self.span = schedule.vectors * schedule.lanes

        down = writer.box(row_axes, schedule.height or volume(row_axes), schedule.rows)
        strip_height = schedule.rows if schedule.strips else volume(down.inner)
        strips = writer.box(down.inner, strip_height, schedule.rows)
        across = writer.box([lane], schedule.width or extent(lane), self.span)
        if schedule.strips:  # a strip is finished in one go
            nest = nest.with_spans(s._replace(run=ZERO.like(extent(s.axis))) for s in nest.spans)
        self.slices = slices_of(nest, schedule.depth, writer, DEPTH_MULTIPLE)
        nest = replace(nest, spans=(), limits=())
        batch = [axis for axis in nest.axes if axis not in row_axes and axis is not lane]
        self.blocks, self.strips = [*batch, *down.outer, *across.outer], strips.outer
        self.rows, (self.column,) = strips.inner, across.inner

        self.tile = writer.axis(ceil_div(volume(self.rows), schedule.rows))
        # The rows that are needed fill the tiles without gaps.
        self.lengths = [writer.needed(axis) for axis in self.rows]
        if not writer.limits.keys().isdisjoint(self.rows):
            # The last step may read a vector of rows past the limit. A mask's rows are real.
            slack = writer.widest_step * writer.is_masked
            writer.limit(self.tile, steps_for(product_of(self.lengths) + slack, schedule.rows))
        self.panel = writer.steps(self.column, self.span)

        operands = row_side.operands + panel_side.operands
        self.params = [UOp.param(1 + k, x.dtype) for k, x in enumerate(operands)]
        roots = substitute(work.nest.roots[-1:], dict(zip(operands, self.params, strict=True)))
        roots += operands
        in_block = down.origin | across.origin | self.slices.origin
        for origin in filter(None, (in_block, strips.origin)):
            nest, roots = nest.rewritten(origin), resolve(roots, origin)
        self.nest, self.term = nest, roots[0]
        self.row_operands = roots[1 : 1 + len(row_side.operands)]
        self.panel_operands = roots[1 + len(row_side.operands) :]

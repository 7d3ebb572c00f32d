"""A kernel's statements: its nests one after another, or all of them for each tile of rows."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from uop_ir import Context, Linear, Op, UOp, substitute
from uop_kernelize.cpu.choose.rows import row_candidates
from uop_kernelize.cpu.layout import Layout, Layouts
from uop_kernelize.cpu.machine import is_worth_prefetching
from uop_kernelize.cpu.masks import MaskSkipper
from uop_kernelize.cpu.schedules import Rows
from uop_kernelize.cpu.scheduling import Scheduling, write_chore
from uop_kernelize.cpu.writer import Body, Writer
from uop_kernelize.fusion.rows import Tiling, row_axes, within_row
from uop_kernelize.nests.nest import (
    ZERO,
    Nest,
    extent,
    flatten,
    steps_for,
    tidy_node,
    unflatten,
    volume,
)
from uop_kernelize.nests.reshaping import axis_limits


class Job(NamedTuple):
    """All that a kernel's body depends on. Blocks are renumbered, so equal layers are one job.

    `local` blocks are used by no other kernel, and the job chooses the layouts of the `open` ones.
    """

    nests: tuple[Nest, ...]
    tiling: Tiling | None
    local: tuple[UOp, ...]
    open: frozenset[UOp]
    layouts: tuple[tuple[UOp, Layout], ...]


class Scheduled(NamedTuple):
    body: tuple[UOp, ...]
    layouts: dict[UOp, Layout]
    schedules: tuple[str, ...]


def write_body(job: Job, context: Context, variant: int = 0) -> Scheduled:
    """The job's statements. Other variants are for a search to try: they give the same bits."""
    writer = Writer(context, Layouts(dict(job.layouts), set(job.open)), write_chore)
    scheduling = Scheduling(variant)
    body: Body = []
    if job.tiling is None:
        scratch = {block: writer.scratch(block.dtype, block.size) for block in job.local}
        for nest in job.nests:
            body += scheduling.write(nest.renamed(scratch), writer)
    else:
        rivals = row_candidates(job.nests, job.tiling, job.local, context)
        rows = rivals[variant % len(rivals)]
        scheduling.lines.append(str(rows))
        whole, rest = divmod(rows.period, rows.height)
        body += _tiles(job, rows, 0, whole, scheduling, writer)
        if rest:  # each period ends with a shorter tile
            last = replace(rows, height=rest, tasks=max(rows.tasks * rest // rows.period, 1))
            body += _tiles(job, last, rows.period - rest, 1, scheduling, writer)
    return Scheduled(tuple(body), writer.layouts.chosen, tuple(scheduling.lines))


def _tiles(
    job: Job, rows: Rows, first: int, count: int, scheduling: Scheduling, writer: Writer
) -> Body:
    """`count` tiles of each period, from row `first` on, with all the nests inside each."""
    period, tile = writer.axis(rows.rows // rows.period), writer.axis(count)
    top = Linear.of(period) * rows.period + Linear.of(tile) * rows.height + first
    scratch = _scratch_for_a_tile(job, rows, writer)
    masks = MaskSkipper(writer, scheduling.write)
    body: Body = []
    with writer.inside_task():
        for number, nest in enumerate(job.nests):
            row = writer.axis(rows.height)
            if rows.height < rows.period:
                writer.layouts.partial.add(row)
            nest = _in_tile(nest, rows, top, row, scratch)
            if number == rows.prefetch:
                nest = _with_hints(nest, job, rows, top, row, writer)
            body += masks.write(nest)
    _limit_tiles(job, rows, first, period, tile, writer)
    body = writer.spread([period, tile], body, rows.tasks)
    writer.limits.clear()
    return body


def _limit_tiles(job: Job, rows: Rows, first: int, period: UOp, tile: UOp, writer: Writer) -> None:
    """Leave out the tiles that no nest needs, so that the threads share only the others."""
    outer, inner = set(), set()
    for nest in job.nests:
        limits, axes = axis_limits(nest), row_axes(nest, rows.rows)
        lead, last = (limits.get(axis) for axis in (axes[0], axes[-1]))
        outer.add(lead and steps_for(lead * volume(axes[1:]), rows.period))
        is_period = last and extent(axes[-1]) == rows.period
        inner.add(steps_for(last - first, rows.height) if last and is_period else None)
    for axis, (count, *others) in ((period, outer), (tile, inner)):
        if count and not others:
            writer.limit(axis, count)


def _scratch_for_a_tile(job: Job, rows: Rows, writer: Writer) -> dict[UOp, UOp]:
    """For each local block, scratch that holds one tile's rows of it."""
    scratch = {}
    for block in job.local:
        width, layout = block.size // rows.rows, writer.layouts.chosen.get(block)
        scratch[block] = writer.scratch(block.dtype, width * rows.height)
        if layout and width % (layout.stride * layout.size) == 0:
            writer.layouts.chosen[scratch[block]] = layout
        elif layout or block in job.open:
            writer.layouts.open.add(scratch[block])
    for block, earlier in _in_place(job).items():
        scratch[block] = scratch[earlier]
    return scratch


def _in_place(job: Job) -> dict[UOp, UOp]:
    """Local blocks that can overwrite the one that they are made from, element by element."""
    last_reader = {view.memory: nest for nest in job.nests for view in nest.reads}
    found = {}
    for nest in job.nests:
        block, offset = nest.writes[0].src
        if nest.term is not None or len(nest.effects) > 1 or block not in job.local:
            continue
        for source in job.local:
            views = [view for view in nest.reads if view.memory is source]
            alike = (source.dtype, source.size) == (block.dtype, block.size)
            if alike and views == [source.at(offset)] and last_reader[source] is nest:
                found[block] = source
    return found


def _in_tile(nest: Nest, rows: Rows, top: Linear, row: UOp, scratch: dict[UOp, UOp]) -> Nest:
    """The nest on the rows from `top` on, which `row` counts, with its local blocks in scratch."""
    axes = row_axes(nest, rows.rows)
    views: dict[UOp, UOp] = {}
    for view in (view for view in nest.reads + nest.writes if view.memory in scratch):
        inside = within_row(view, axes)
        assert inside is not None, "grouping checked that each nest keeps to its row"
        width = view.memory.size // rows.rows
        moved = scratch[view.memory].at((Linear.of(row) * width + inside).node())
        views[view] = substitute([moved], views)[0]  # its index may read a local block too
    indices = unflatten(top + Linear.of(row), [extent(axis) for axis in axes])
    nest = nest.rewritten(views).rewritten(dict(zip(axes, indices, strict=True)))
    return replace(nest, axes=tuple(x for x in (row, *nest.axes[len(axes) :]) if x is not ZERO))


def _with_hints(nest: Nest, job: Job, rows: Rows, top: Linear, row: UOp, writer: Writer) -> Nest:
    """The nest, also fetching what this tile has yet to write and what the next will read."""
    within = [axis for axis in nest.axes if axis is not row]
    next_top = tidy_node((top + rows.height).node().apply(Op.MIN, rows.rows - rows.height))
    written = [view.memory for other in job.nests for view in other.writes]
    read = [view.memory for other in job.nests for view in other.reads]
    hints = []
    for block in dict.fromkeys(read + written):
        in_step = block.size == rows.rows * volume(within) and block not in job.local
        if in_step and is_worth_prefetching(block, writer.context.target):
            first = top if block in written else Linear.of(next_top)
            offset = (first + Linear.of(row)) * volume(within) + flatten(within)
            hints.append(UOp(Op.PREFETCH, (block.at(offset.node()),)))
    return replace(nest, effects=(*nest.effects, *hints))

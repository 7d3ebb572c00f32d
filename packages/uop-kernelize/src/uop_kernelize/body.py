"""Write a kernel's statements: pick a schedule for each nest, and tile a group of rows."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from uop_ir import Context, Linear, Op, UOp
from uop_kernelize.contraction import contraction
from uop_kernelize.cost import expression_cost
from uop_kernelize.elementwise import elementwise
from uop_kernelize.layout import Layout, Layouts
from uop_kernelize.loops import Body, Loops
from uop_kernelize.masks import MaskSkipper
from uop_kernelize.nest import (
    ZERO,
    Nest,
    coalesce,
    extent,
    flatten,
    refine,
    tidy_node,
    unflatten,
    volume,
)
from uop_kernelize.plain import plain
from uop_kernelize.product import Product, choose_blocking
from uop_kernelize.reduction import may_reorder, reduction
from uop_kernelize.rows import LANES, Tiling, row_axes, within_row

# The cycles a vector that make a nest long enough for prefetches to finish behind it.
BUSY = 12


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


def write_body(job: Job, context: Context, variant: int = 0) -> Scheduled:
    """The job's statements. Other variants are for a search to try: they give the same bits."""
    loops = Loops(context, Layouts(dict(job.layouts), set(job.open)), variant)
    body: Body = []
    if (tiling := job.tiling) is None:
        scratch = {block: loops.scratch(block.dtype, block.size) for block in job.local}
        for nest in job.nests:
            body += schedule_nest(nest.renamed(scratch), loops)
    else:
        whole, rest = divmod(tiling.period, tiling.height)
        body += _tiles(job, tiling, 0, whole, loops)
        if rest:
            body += _tiles(job, tiling._replace(height=rest), tiling.period - rest, 1, loops)
    return Scheduled(tuple(body), loops.layouts.chosen)


def schedule_nest(nest: Nest, loops: Loops) -> Body:
    if loops.context.opt == 0 or not loops.context.target.vector_bytes:
        return plain(nest, loops)
    nest = refine(loops.layouts.apply(nest), loops.ids)
    if nest.term is None:
        return elementwise(nest, loops)
    nest = coalesce(nest, loops.ids, keep_fold_order=not may_reorder(nest, loops))
    if product := Product.of(nest):
        return contraction(nest, product, choose_blocking(nest, product, loops), loops)
    return reduction(nest, loops)


def _in_place(job: Job) -> dict[UOp, UOp]:
    """Local blocks that can overwrite the one that they are made from, element by element."""
    last_reader = {view.src[0]: nest for nest in job.nests for view in nest.reads}
    found = {}
    for nest in job.nests:
        block, offset = nest.writes[0].src
        if nest.term is not None or len(nest.effects) > 1 or block not in job.local:
            continue
        for source in job.local:
            views = [view for view in nest.reads if view.src[0] is source]
            alike = (source.dtype, source.size) == (block.dtype, block.size)
            if alike and views == [source.at(offset)] and last_reader[source] is nest:
                found[block] = source
    return found


def _busiest(job: Job) -> int | None:
    """Which nest computes for long enough to hide the group's memory traffic, if any does."""
    if any(Product.of(nest) or any(u.op is Op.CMPLT for u in nest.nodes) for nest in job.nests):
        return None
    number, nest = max(enumerate(job.nests), key=lambda entry: entry[1].cycles)
    return number if nest.term is None and expression_cost(nest.effects) >= BUSY else None


def _with_hints(nest: Nest, job: Job, row: Linear, tiling: Tiling, loops: Loops) -> Nest:
    """The nest, also fetching what this tile has yet to write and what the next will read."""
    within = nest.axes[tiling.height > 1 :]
    width, size = volume(within), tiling.rows * volume(within)
    written = [view.src[0] for other in job.nests for view in other.writes]
    read = [view.src[0] for other in job.nests for view in other.reads]
    hints = []
    for block in dict.fromkeys(read + written):
        if block.size == size and block not in job.local and loops.is_worth_prefetching(block):
            offset = row * width + flatten(within)
            if block not in written:
                first = Linear(
                    {t: c for t, c in row.terms.items() if t not in nest.axes}, row.const
                )
                ahead = (first + tiling.height).node().apply(Op.MIN, tiling.rows - tiling.height)
                offset += (Linear.of(tidy_node(ahead)) - first) * width
            hints.append(UOp(Op.PREFETCH, (block.at(offset.node()),)))
    return replace(nest, effects=(*nest.effects, *hints))


def _tiles(job: Job, tiling: Tiling, first: int, count: int, loops: Loops) -> Body:
    """`count` tiles of each period, from row `first` on, with all the nests inside each."""
    rows, period, height = tiling
    which, tile = loops.axis(rows // period), loops.axis(count)
    scratch = {b: loops.scratch(b.dtype, b.size // rows * height) for b in job.local}
    for block, own in scratch.items():
        layout = loops.layouts.chosen.get(block)
        if layout and block.size // rows % (layout.stride * layout.size) == 0:
            loops.layouts.chosen[own] = layout
        else:
            loops.layouts.open.add(own)
    for block, earlier in _in_place(job).items():
        scratch[block] = scratch[earlier]
    threaded, loops.threaded = loops.threaded, False
    body: Body = []
    skipping_masks = MaskSkipper(loops, schedule_nest)
    busiest = _busiest(job)
    for number, nest in enumerate(job.nests):
        row, axes = loops.axis(height), row_axes(nest, rows)
        offset = Linear.of(which) * period + Linear.of(tile) * height + Linear.of(row) + first
        views = {}
        for view in (view for view in nest.reads + nest.writes if view.src[0] in scratch):
            inside = within_row(view, axes)
            assert inside is not None, "grouping checked that each nest keeps to its row"
            width = view.src[0].size // rows
            views[view] = scratch[view.src[0]].at((Linear.of(row) * width + inside).node())
        indices = unflatten(offset, [extent(axis) for axis in axes])
        nest = nest.rewritten(views).rewritten(dict(zip(axes, indices, strict=True)))
        if height < period:
            loops.layouts.partial.add(row)
        inner = (row, *nest.axes[len(axes) :])
        nest = replace(nest, axes=tuple(axis for axis in inner if axis is not ZERO))
        if number == busiest:
            nest = _with_hints(nest, job, offset, tiling, loops)
        body += skipping_masks(nest)
    loops.threaded = threaded
    cycles = sum(nest.cycles for nest in job.nests) / LANES * count * height / period
    return loops.spread([which, tile], body, cycles)

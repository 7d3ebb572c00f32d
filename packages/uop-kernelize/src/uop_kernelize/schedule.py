"""Turn each group into a kernel: pick a schedule for each nest, and tile a group of rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from uop_ir import Context, Kernel, Note, Op, UOp, substitute
from uop_ir.linear import Linear
from uop_ir.ops import ELEMENTWISE_OPS
from uop_kernelize.blocks import Blocks
from uop_kernelize.contraction import contraction
from uop_kernelize.cost import flops
from uop_kernelize.elementwise import elementwise
from uop_kernelize.layout import Layout, Layouts
from uop_kernelize.loops import Body, Loops
from uop_kernelize.masks import MaskSkipper
from uop_kernelize.nest import ZERO, Nest, coalesce, extent, refine, unflatten, volume
from uop_kernelize.plain import plain
from uop_kernelize.product import Product, blockings
from uop_kernelize.reduction import may_reorder, reduction
from uop_kernelize.rows import LANES, Group, Tiling, row_axes, within_row


class Job(NamedTuple):
    """All that a kernel's body depends on. Blocks are renumbered, so equal layers are one job."""

    nests: tuple[Nest, ...]
    tiling: Tiling | None
    local: tuple[UOp, ...]
    open: frozenset[UOp]
    layouts: tuple[tuple[UOp, Layout], ...]


def schedule(
    groups: list[Group], blocks: Blocks, stored: Mapping[UOp, str], context: Context
) -> list[Kernel]:
    """A kernel for each group. Its args number blocks."""
    users = Counter(block for group in groups for block in {*group.reads, *group.writes})
    layouts: dict[UOp, Layout] = {}
    done: dict[Job, tuple[tuple[UOp, ...], dict[UOp, Layout]]] = {}
    kernels = []
    for group in groups:
        touched = dict.fromkeys((*group.writes, *group.reads))
        private = [b for b in group.writes if b in blocks.free and users[b] == 1]
        local = (
            private
            if group.tiling
            else [block for block in private if block.size == 1 and _is_serial(group)]
        )
        shared = [block for block in touched if block not in local]
        names = {b: UOp.buffer(k, b.dtype, b.size) for k, b in enumerate(shared + local)}
        if isinstance(ready := group.steps[0].work, Kernel):
            name, body = ready.name, tuple(substitute(ready.body, names))
        else:
            job = Job(
                tuple(_renamed(nest, names) for nest in group.nests),
                group.tiling,
                tuple(names[block] for block in local),
                frozenset(names[block] for block in group.writes if block in blocks.free),
                tuple((names[block], layouts[block]) for block in shared if block in layouts),
            )
            if job not in done:
                done[job] = _schedule_job(job, context)
            name, (body, chosen) = _name(group), done[job]
            layouts |= {block: chosen[names[block]] for block in shared if names[block] in chosen}
        params, args = tuple(names[b] for b in shared), tuple(block.arg for block in shared)
        kernels.append(Kernel(name, params, body, args, _note(group, stored)))
    return kernels


def schedule_nest(nest: Nest, loops: Loops) -> Body:
    if loops.context.opt == 0 or not loops.context.target.vector_bytes:
        return plain(nest, loops)
    nest = refine(loops.layouts.apply(nest), loops.ids)
    if nest.term is None:
        return elementwise(nest, loops)
    nest = coalesce(nest, loops.ids, keep_fold_order=not may_reorder(nest, loops))
    if product := Product.of(nest):
        return contraction(nest, product, blockings(nest, product, loops)[0], loops)
    return reduction(nest, loops)


def _is_serial(group: Group) -> bool:
    return all(not nest.axes for nest in group.nests)


def _renamed(nest: Nest, names: Mapping[UOp, UOp]) -> Nest:
    roots = substitute(nest.roots, names)
    term = None if nest.term is None else roots.pop()
    return replace(nest, effects=tuple(roots), term=term)


def _schedule_job(job: Job, context: Context) -> tuple[tuple[UOp, ...], dict[UOp, Layout]]:
    loops = Loops(context, Layouts(dict(job.layouts), set(job.open)))
    body: Body = []
    if job.tiling is None:
        scratch = {block: loops.scratch(block.dtype, block.size) for block in job.local}
        for nest in job.nests:
            body += schedule_nest(_renamed(nest, scratch), loops)
    else:
        whole, rest = divmod(job.tiling.period, job.tiling.height)
        body += _tiles(job, job.tiling, 0, whole, loops)
        if rest:
            body += _tiles(
                job, job.tiling._replace(height=rest), job.tiling.period - rest, 1, loops
            )
    return tuple(body), loops.layouts.chosen


def _tiles(job: Job, tiling: Tiling, first: int, count: int, loops: Loops) -> Body:
    """`count` tiles of each period, from row `first` on, with all the nests inside each."""
    rows, period, height = tiling
    which, tile = loops.axis(rows // period), loops.axis(count)
    scratch = {b: loops.scratch(b.dtype, b.size // rows * height) for b in job.local}
    loops.layouts.open.update(scratch.values())
    threaded, loops.threaded = loops.threaded, False
    body: Body = []
    skipping_masks = MaskSkipper(loops, schedule_nest)
    for nest in job.nests:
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
        inner = (row, *nest.axes[len(axes) :])
        body += skipping_masks(replace(nest, axes=tuple(a for a in inner if a is not ZERO)))
    loops.threaded = threaded
    cycles = sum(nest.cycles for nest in job.nests) / LANES * count * height / period
    return loops.spread([which, tile], body, cycles)


def _name(group: Group) -> str:
    """`e` or `r`, for elementwise or reducing, and the shape of what it makes."""
    largest = max(reversed(group.steps), key=lambda step: step.nodes[-1].size).nodes[-1]
    shape = largest.shape if largest.op not in (Op.STORE, Op.CHECK) else largest.src[-1].shape
    folds = any(nest.term is not None for nest in group.nests)
    return "_".join(["r" if folds else "e", *map(str, shape)])


def _note(group: Group, stored: Mapping[UOp, str]) -> Note:
    nodes = tuple(dict.fromkeys(node for step in group.steps for node in step.nodes))
    shown = (u for u in nodes if u.op in ELEMENTWISE_OPS or u.op in _NOTABLE)
    ops = dict.fromkeys(f"reduce {u.arg.op}" if u.op is Op.REDUCE else str(u.op) for u in shown)
    count = sum(
        volume(nest.axes) * (flops(nest.effects) + volume(nest.fold_axes) * _term_flops(nest))
        for nest in group.nests
    )
    reasons = tuple((node, stored[node]) for node in nodes if node in stored)
    return Note(", ".join(ops) or "copy", count, nodes, reasons)


def _term_flops(nest: Nest) -> int:
    return 0 if nest.term is None else flops([nest.term]) + nest.term.dtype.is_float


_NOTABLE = {Op.REDUCE, Op.FOLD, Op.GATHER, Op.PAD, Op.CAT, Op.STACK, Op.UPDATE, Op.CHECK, Op.KERNEL}

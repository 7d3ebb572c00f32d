"""Put values that are made element by element from each other into one nest.

    for i: m[i] = 0.9 * m0[i] + g[i]           for i: t = 0.9 * m0[i] + g[i]
    for i: p[i] = p0[i] - lr * m[i]      ->           m[i] = t;  p[i] = p0[i] - lr * t

This is how an optimizer's update becomes one pass over each parameter.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from uop_ir import Linear, Op, UOp, toposort
from uop_kernelize.fusion.budget import Budget
from uop_kernelize.fusion.dag import merge_greedily
from uop_kernelize.nests.blocks import Blocks, Step, size_in_bytes
from uop_kernelize.nests.nest import Nest, extent, new_axis, volume
from uop_kernelize.nests.product import Product
from uop_kernelize.nests.reshaping import refine

# Beyond these, a loop runs out of registers and of streams that the prefetcher can follow. Fitted.
MAX_NODES, MAX_BLOCKS = 400, 12
# A contraction finishes a block at a time, in short rows, which is a slow way to go through memory.
# So it takes on no more large arrays than this. AdamW, with six, was timed as slower when fused.
MAX_PRODUCT_STREAMS = 5


def merge_siblings(steps: list[Step], blocks: Blocks, budget: Budget) -> list[Step]:
    """The steps, merged where they can be, and without the stores that nobody reads any more."""
    updated = set(blocks.updated.values())
    # Elementwise steps join each other first, so that a fold takes all of a pass or none of it.
    for with_folds in (False, True):
        steps = merge_greedily(steps, partial(_join, blocks, updated, budget, with_folds))
    return without_dead_stores(steps, blocks)


def without_dead_stores(steps: list[Step], blocks: Blocks) -> list[Step]:
    needed: set[UOp] = set()
    kept = []
    for step in reversed(steps):
        if dead := blocks.free.intersection(step.writes) - needed:
            assert isinstance(step.work, Nest)
            live = (u for u in step.work.effects if u.op is Op.CHECK or u.memory not in dead)
            step = replace(step, work=replace(step.work, effects=tuple(live)))
            if not step.work.effects:  # type: ignore[union-attr]
                continue
        needed.update(step.reads)
        kept.append(step)
    return kept[::-1]


def can_move(step: Step, blocks: Blocks) -> bool:
    """Whether a step is a nest that only fills blocks of its own."""
    return not step.alone and bool(step.writes) and blocks.single.issuperset(step.writes)


def dense_digits(index: UOp, axes: tuple[UOp, ...]) -> dict[UOp, int] | None:
    """Each axis's stride, if `index` takes every value from 0 up exactly once."""
    form, stride = Linear.of(index), 1
    for axis in sorted(axes, key=lambda a: form.terms.get(a, 0)):
        if form.terms.get(axis) != stride:
            return None
        stride *= extent(axis)
    return form.terms if form.const == 0 and len(form.terms) == len(axes) else None


def _join(
    blocks: Blocks, updated: set[UOp], budget: Budget, with_folds: bool, first: Step, second: Step
) -> Step | None:
    producer, consumer = first.work, second.work
    if not (isinstance(producer, Nest) and isinstance(consumer, Nest)):
        return None
    if not (can_move(first, blocks) and can_move(second, blocks)):
        return None
    if not blocks.staged.keys().isdisjoint(first.writes):  # its readers find it as it is stored
        return None
    if not updated.isdisjoint(first.reads) and first.nodes[-1].op in (Op.SHRINK, Op.INDEX):
        return None  # This part is saved early, so that its block can be updated in place.
    folds = bool(producer.term) + bool(consumer.term)
    if volume(producer.axes) != volume(consumer.axes) or folds > with_folds:
        return None
    touched = {*first.reads, *second.reads, *first.writes, *second.writes} - blocks.free
    if len(producer.nodes) + len(consumer.nodes) > MAX_NODES or (
        sum(block.size > 1 for block in touched) > MAX_BLOCKS
    ):
        return None
    finish = {view.memory for view in producer.finishing_views + consumer.finishing_views}
    streams = sum(size_in_bytes(block) > budget.near_bytes for block in finish)
    if streams > MAX_PRODUCT_STREAMS and (Product.of(producer) or Product.of(consumer)):
        return None
    views = [view for view in consumer.reads if view.memory in first.writes]
    if not views or dense_digits(views[0].src[1], consumer.axes) is None:
        return None
    if consumer.term and not set(views).isdisjoint(toposort([consumer.term])):
        return None

    moved = on_axes_of(consumer, producer, views[0])
    values = {store.src[0].load(): store.src[1] for store in moved.effects}
    if any(view.load() not in values for view in views):
        return None
    forwarded = consumer.rewritten(values)
    limits = tuple(limit for limit in forwarded.limits if limit in moved.limits)
    if any(nest.term and len(limits) < len(nest.limits) for nest in (moved, forwarded)):
        return None
    nest = replace(
        moved if producer.term else forwarded,
        axes=consumer.axes,
        effects=moved.effects + forwarded.effects,
        limits=limits,
    )
    nest = refine(nest, nest.ids())
    if any(dense_digits(view.src[1], nest.axes) is None for view in nest.writes):
        return None
    if len(nest.divisions) > len(producer.divisions) + len(consumer.divisions):
        return None
    return Step(nest, tuple(dict.fromkeys(first.nodes + second.nodes)))


def on_axes_of(consumer: Nest, producer: Nest, view: UOp) -> Nest:
    """The producer, at the point where it writes the element that the consumer reads as `view`."""
    written = next(w for w in producer.writes if w.memory is view.memory)
    strides, offset = Linear.of(written.src[1]).terms, Linear.of(view.src[1])
    ids = consumer.ids()
    fold_axes = {axis: new_axis(extent(axis), ids) for axis in producer.fold_axes}
    digits = {axis: (offset // strides[axis] % extent(axis)).node() for axis in producer.axes}
    return replace(producer.rewritten(digits | fold_axes), fold_axes=tuple(fold_axes.values()))

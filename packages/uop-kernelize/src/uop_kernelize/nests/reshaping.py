"""Change a nest's axes without changing what it computes, or the order of its fold."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from uop_ir import Linear, Op, UOp, dtypes, toposort
from uop_kernelize.nests.nest import (
    ZERO,
    Ids,
    Nest,
    divisor_of,
    extent,
    least,
    new_axis,
    steps_for,
    tidied,
    volume,
)
from uop_kernelize.nests.order import Span, Way


def refine(nest: Nest, ids: Ids) -> Nest:
    """Split axes until no index divides one: `i // 4` and `i % 4` become two axes."""
    while found := _divided_axis(nest):
        axis, factor = found
        high, low = new_axis(extent(axis) // factor, ids), new_axis(factor, ids)
        spans = [span for span in nest.spans if span.axis is not axis]
        if len(spans) < len(nest.spans):
            spans.append(Span(high, *(tidied(x // factor) for x in nest.span(axis)[1:])))
        nest = replace(nest, spans=tuple(spans))
        nest = nest.reindexed({axis: (high * factor + low, [high, low])})
    return nest


def _divided_axis(nest: Nest) -> tuple[UOp, int] | None:
    for node in nest.divisions:
        for axis, coefficient in Linear.of(node.src[0]).terms.items():
            factor, rest = divmod(divisor_of(node), abs(coefficient))
            if rest or not 1 < factor < extent(axis) or extent(axis) % factor:
                continue
            if axis in nest.axes or _keeps_order(nest, axis, factor):
                return axis, factor
    return None


def _keeps_order(nest: Nest, axis: UOp, line: int) -> bool:
    """Whether a fold has the same order when `axis` is taken as lines of `line` steps."""
    aligned = all(x.op is Op.CONST and x.arg % line == 0 for x in nest.span(axis)[1:])
    return axis in nest.fold_axes and aligned and _fills_lanes(nest, axis, line)


def _fills_lanes(nest: Nest, axis: UOp, line: int) -> bool:
    """Whether each line of `axis` would start at the first partial result, if there are some."""
    order = nest.order
    if order is None or order.way is not Way.LANES or axis is not nest.fold_axes[-1]:
        return True
    return line % (order.vectors * order.lanes) == 0


def coalesce(nest: Nest, ids: Ids) -> Nest:
    """Join axes that every index walks as one: `i * 4 + j`, with j in [0, 3], becomes one axis."""
    if len(nest.axes) < 2 and len(nest.fold_axes) < 2:
        return nest
    forms = [Linear.of(index).terms for index in _whole_indices(nest)]
    limits = axis_limits(nest)
    # Where an inner axis stops short, the joined one would have gaps.
    uneven = {*limits, *(span.axis for span in nest.spans)}
    pairs = itertools.chain(
        itertools.permutations(nest.axes, 2),
        (
            pair
            for pair in itertools.pairwise(nest.fold_axes)
            if _fills_lanes(nest, pair[1], extent(pair[1]))
        ),
    )
    outside: dict[UOp, UOp] = {}
    for outer, inner in pairs:
        free = inner not in outside and outer not in outside.values() and inner not in uneven
        joins = all(form.get(outer, 0) == form.get(inner, 0) * extent(inner) for form in forms)
        if (
            free
            and joins
            and outer not in _chain(inner, outside)
            and inner not in _chain(outer, outside)
        ):
            outside[inner] = outer
    changes: dict[UOp, tuple[UOp, Sequence[UOp]]] = {}
    spans = {span.axis: span for span in nest.spans}
    for innermost in (axis for axis in outside if axis not in outside.values()):
        chain = _chain(innermost, outside)
        joined, outermost, line = new_axis(volume(chain), ids), chain[-1], volume(chain[:-1])
        changes |= {axis: (ZERO, []) for axis in chain} | {innermost: (joined, [joined])}
        if outermost in limits:
            limits[joined] = tidied(limits.pop(outermost) * line)
        if outermost in spans:
            spans[joined] = Span(joined, *(tidied(x * line) for x in spans.pop(outermost)[1:]))
    if not changes:
        return nest
    return replace(nest, spans=tuple(spans.values()), limits=tuple(limits.items())).reindexed(
        changes
    )


def _chain(axis: UOp, outside: dict[UOp, UOp]) -> list[UOp]:
    chain = [axis]
    while chain[-1] in outside:
        chain.append(outside[chain[-1]])
    return chain


def _whole_indices(nest: Nest) -> list[UOp]:
    """The i64 nodes that are used by something other than a sum or a multiple."""

    def is_linear(u: UOp) -> bool:
        return u.op is Op.ADD or (u.op is Op.MUL and u.src[1].op is Op.CONST)

    used = (x for u in nest.nodes if not is_linear(u) for x in u.src)
    return [
        x
        for x in (*used, *nest.roots, *nest.steering)
        if x.dtype is dtypes.i64 and x.op is not Op.CONST
    ]


def partition(nest: Nest, ids: Ids, most: int) -> list[Nest]:
    """Cut the axes where a mask changes, into at most `most` nests that need fewer masks."""
    done: list[Nest] = []
    pending = [nest]
    while pending:
        nest = pending.pop()
        found = _mask_edge(nest) if len(done) + len(pending) + 2 <= most else None
        if found is None:
            done.append(nest)
            continue
        axis, edge = found
        for start, stop in ((edge, extent(axis)), (0, edge)):
            part = new_axis(stop - start, ids)
            pending.append(nest.reindexed({axis: (part + start, [part])}))
    return done


def _mask_edge(nest: Nest) -> tuple[UOp, int] | None:
    for node in reversed(nest.nodes):
        if node.op is Op.CMPLT and node.src[0].dtype is dtypes.i64:
            gap = Linear.of(node.src[0]) - Linear.of(node.src[1])
            for axis, sign in gap.terms.items():
                edge = -gap.const if sign == 1 else gap.const + 1
                if (
                    len(gap.terms) == abs(sign) == 1
                    and axis in nest.axes
                    and 0 < edge < extent(axis)
                ):
                    return axis, edge
    return None


def axis_limits(nest: Nest) -> dict[UOp, UOp]:
    """How many steps of each limited axis are needed. Under ZERO: is any point needed at all?"""
    found: dict[UOp, UOp] = {}
    own = {*nest.axes, *nest.fold_axes}
    for index, count in nest.limits:
        form = Linear.of(index)
        moving = {t: c for t, c in form.terms.items() if not own.isdisjoint(toposort([t]))}
        axis = max(moving, key=moving.__getitem__, default=ZERO)
        step = moving.get(axis, 1)
        if axis is ZERO or (axis in own and step > 0):
            lowest = form - Linear(moving) + Linear(moving).bounds[0]
            needed = steps_for((Linear.of(count) - lowest).node(), step)
            found[axis] = least(needed, found.get(axis, needed))
    return found

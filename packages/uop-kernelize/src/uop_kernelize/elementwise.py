"""The schedule for a nest with no fold: one axis in the vector lanes, the others around it.

    for i in 100:                 for v in 13:                  # the last vector overlaps
        y[i] = f(x[i])      ->        vector l in 8:
                                          y[min(v * 8, 92) + l] = f(x[min(v * 8, 92) + l])

An operand that is contiguous along another axis is read in square tiles, which can be transposed
in registers.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from uop_ir import AxisKind, Op, UOp
from uop_kernelize.cost import ceil_div, expression_cost
from uop_kernelize.layout import strides
from uop_kernelize.loops import Body, Loops, repeat, window_start
from uop_kernelize.nest import Nest, coalesce, extent, partition, refine, resolve, volume

# Cycles for a vector that is transposed in a tile, and the penalty for a layout that is not
# row-major, which some later reader may have to undo. A transposed matrix nearly always is undone.
TRANSPOSED, UNUSUAL_LAYOUT = 3.0, 1.0
# A nest is cut at its masks into as many parts as keep its code within this many nodes.
PARTITION_BUDGET = 1000


def elementwise(nest: Nest, loops: Loops) -> Body:
    if loops.layouts.open.intersection(nest.nodes):
        nest = coalesce(nest, loops.ids)
        nest = loops.layouts.settle(nest, best_lane(nest, loops)[1])
    parts = partition(nest, loops.ids, min(PARTITION_BUDGET // len(nest.nodes), 12))
    return [statement for part in parts for statement in _vectorize(part, loops)]


def best_lane(nest: Nest, loops: Loops) -> tuple[float, UOp | None]:
    """The cycles an element with the best axis in the lanes, and that axis; None if it is none."""
    work = expression_cost(nest.effects)
    reads = [strides(view) for view in nest.reads]
    options: list[tuple[float, UOp | None]] = []
    for lane in reversed(nest.axes):
        moves = access_cost(reads, lane, loops, nest.axes) + write_cost(nest, lane, loops)
        options.append(((work + moves) * vectors(lane, loops) / extent(lane), lane))
    return min([*options, (work, None)], key=lambda option: option[0])


def vectors(lane: UOp, loops: Loops) -> int:
    return ceil_div(extent(lane), loops.width(extent(lane)))


def access_cost(
    accesses: Iterable[Mapping[UOp, int]], lane: UOp, loops: Loops, others: Iterable[UOp] = ()
) -> float:
    """The extra cycles a vector for the accesses that are not contiguous along `lane`.

    One that is contiguous along one of the `others` can be transposed.
    """
    width = loops.width(extent(lane))
    wide = [axis for axis in others if extent(axis) >= width]
    awkward = (steps for steps in accesses if steps.get(lane, 0) not in (0, 1))
    return sum(TRANSPOSED if 1 in map(steps.get, wide) else 1.5 * width for steps in awkward)


def write_cost(nest: Nest, lane: UOp, loops: Loops) -> float:
    """The extra cycles a vector for a nest's writes, with the best layouts that they can take."""
    cost = 0.0
    for view in nest.writes:
        if layout := loops.layouts.layout_for(view, lane):
            penalty = UNUSUAL_LAYOUT if len(nest.axes) > 2 else 3 * TRANSPOSED
            cost += penalty * (layout.stride > 1 and view.src[0].op is Op.BUFFER)
        else:
            cost += 1.1 * access_cost([strides(view)], lane, loops)
    return cost


def in_memory_order(axes: Iterable[UOp], views: list[UOp]) -> list[UOp]:
    """Axes ordered so that the largest of the views is walked from start to end."""
    steps = strides(max(views, key=lambda view: view.src[0].size)) if views else {}
    return sorted(axes, key=lambda axis: -abs(steps.get(axis, 0)))


def _vectorize(nest: Nest, loops: Loops) -> Body:
    nest = coalesce(refine(nest, loops.ids), loops.ids)
    cost, lane = best_lane(nest, loops)
    outer = in_memory_order((axis for axis in nest.axes if axis is not lane), nest.writes)
    cycles = cost * volume(nest.axes)
    if lane is None:
        return loops.spread(outer, list(nest.effects), cycles)
    hints = [effect for effect in nest.effects if effect.op is Op.PREFETCH]
    nest = replace(nest, effects=tuple(effect for effect in nest.effects if effect not in hints))

    width = loops.width(extent(lane))
    in_place = not set(nest.writes).isdisjoint(nest.reads)
    if in_place and (rest := extent(lane) % width):  # an overlap would apply the update twice
        main, tail = loops.axis(extent(lane) - rest), loops.axis(rest)
        parts = ((main, main), (tail + (extent(lane) - rest), tail))
        return [s for i, a in parts for s in _vectorize(nest.reindexed({lane: (i, [a])}), loops)]

    which, lanes = loops.steps(lane, width), loops.axis(width, AxisKind.VECTOR)
    index = {lane: window_start(which, width, extent(lane)) + lanes}
    awkward = {
        view: strides(view) for view in nest.reads if strides(view).get(lane, 0) not in (0, 1)
    }
    across = (a for steps in awkward.values() for a in outer if steps.get(a) == 1)
    row = next((axis for axis in across if extent(axis) >= width), None)
    if row is None or width < 4 or in_place:
        body = resolve(hints, {lane: window_start(which, width, extent(lane))})
        body += repeat([lanes], resolve(nest.effects, index))
        return loops.spread([*outer, which], body, cycles)

    band = loops.steps(row, width)
    top = window_start(band, width, extent(row))
    views = [view for view, steps in awkward.items() if steps.get(row) == 1]
    body = _transposing(nest, views, index, row, top, lanes, loops)
    return loops.spread([*(axis for axis in outer if axis is not row), band, which], body, cycles)


def _transposing(
    nest: Nest,
    views: list[UOp],
    index: dict[UOp, UOp],
    row: UOp,
    top: UOp,
    lanes: UOp,
    loops: Loops,
) -> Body:
    """One square tile of a nest whose `views` are contiguous along `row`, not the lanes."""
    width = extent(lanes)
    unrolled, looped = loops.axis(width, AxisKind.UNROLL), loops.axis(width)
    if expression_cost(nest.effects) <= 4:
        return repeat([unrolled, lanes], resolve(nest.effects, index | {row: top + unrolled}))
    tiles = {view.load(): loops.scratch(view.dtype, width * width) for view in views}
    fills = [tile.at(unrolled * width + lanes).store(load) for load, tile in tiles.items()]
    staged = {load: tile.at(looped * width + lanes).load() for load, tile in tiles.items()}
    return [
        *repeat([unrolled, lanes], resolve(fills, index | {row: top + unrolled})),
        *repeat([looped, lanes], resolve(nest.effects, index | staged | {row: top + looped})),
    ]

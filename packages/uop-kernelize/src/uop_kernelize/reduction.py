"""The schedules for a fold that is not a contraction. The lanes hold either outputs or terms.

    across: each lane has its own output      along: the lanes share an output
        for k:                                    for k in steps of 32:
            vector l: sum[l] += x[k, l]               vector l: part[l] += x[k + l]
                                                  sum = part[0] + part[1] + ...

Going across keeps each output's order of operations, so it serves exact numerics too.
"""

from __future__ import annotations

from uop_ir import AxisKind, Op, UOp, substitute
from uop_kernelize.cost import L1_BYTES, MIN_PARALLEL_CYCLES, ceil_div, expression_cost
from uop_kernelize.elementwise import access_cost, in_memory_order, vectors, write_cost
from uop_kernelize.layout import strides
from uop_kernelize.loops import Body, Box, Loops, identity, repeat, window_start
from uop_kernelize.nest import ZERO, Nest, coalesce, extent, resolve, tidy_node, views_in, volume
from uop_kernelize.plain import plain

# Going across reads this many rows side by side: few enough for the prefetcher to follow.
ROWS_AT_ONCE = 8
UNROLLED_FOLD = 9  # the taps of a 3 x 3 window
CHAINS = 4  # independent accumulators, which hide the latency of an addition
HORIZONTAL = 12  # cycles to combine the lanes of a vector


def reduction(nest: Nest, loops: Loops) -> Body:
    assert nest.term is not None
    any_order = may_reorder(nest, loops)
    nest = coalesce(nest, loops.ids, keep_fold_order=not any_order)
    reads = [strides(view) for view in views_in(nest.term)]
    work, finish = expression_cost(nest.roots[-1:]), expression_cost(nest.effects)
    length = volume(nest.fold_axes)

    costs: dict[UOp, float] = {}
    for lane in reversed(nest.axes):
        each = length * (work + access_cost(reads, lane, loops)) + finish
        costs[lane] = (each + write_cost(nest, lane, loops)) * vectors(lane, loops) / extent(lane)
    for lane in reversed(nest.fold_axes) if any_order else ():
        whole, rest = divmod(extent(lane), loops.width(extent(lane)))
        each = whole * (work + access_cost(reads, lane, loops)) + rest * work
        costs[lane] = length // extent(lane) * each + HORIZONTAL + finish
    lane = min(costs, key=costs.__getitem__, default=ZERO)
    if lane is ZERO or costs[lane] > length * (work + 2) + finish:
        return plain(nest, loops)
    cycles = costs[lane] * volume(nest.axes)
    if lane in nest.axes:
        return _across(loops.layouts.settle(nest, lane), lane, loops, cycles)
    return _along(loops.layouts.settle(nest, None), lane, loops, cycles)


def may_reorder(nest: Nest, loops: Loops) -> bool:
    exactly = nest.fold_op is Op.MAX or not nest.total.dtype.is_float
    return exactly or loops.context.numerics == "fast"


def fold_steps(box: Box, loops: Loops) -> tuple[list[UOp], dict[UOp, UOp]]:
    """Loops over one box of a fold that skip its overlap, as a term must not count twice.

    Also returns the box's inner axes in terms of those loops.
    """
    if box.overlap is ZERO:
        return box.inner, {}
    first, *others = box.inner
    step = loops.axis(tidy_node(-box.overlap + extent(first)))
    if first in loops.limits:
        loops.limit(step, loops.limits[first] - box.overlap)
    return [step, *others], {first: box.overlap + step}


def _across(nest: Nest, lane: UOp, loops: Loops, cycles: float) -> Body:
    assert nest.term is not None
    op, dtype, width = nest.fold_op, nest.term.dtype, loops.width(extent(lane))
    outer = in_memory_order((axis for axis in nest.axes if axis is not lane), views_in(nest.term))
    lanes = loops.axis(width, AxisKind.VECTOR)
    total = loops.scratch(dtype, width).at(lanes)
    update = total.store(total.load().apply(op, nest.term))
    start = repeat([lanes], [total.store(identity(op, dtype))])

    if volume(nest.fold_axes) <= 2 * ROWS_AT_ONCE:
        short = volume(nest.fold_axes) <= UNROLLED_FOLD and expression_cost([update]) <= 16
        kind = AxisKind.UNROLL if short else AxisKind.LOOP
        taps = {axis: loops.axis(extent(axis), kind) for axis in nest.fold_axes}
        which = loops.axis(vectors(lane, loops))
        index = {lane: window_start(which, width, extent(lane)) + lanes}
        body = [
            *start,
            *repeat([*taps.values(), lanes], resolve([update], index | taps)),
            *repeat([lanes], resolve(nest.effects, index | {nest.total: total.load()})),
        ]
        return loops.spread([*outer, which], body, cycles)

    # A long fold goes through a strip of outputs once for every few rows, to read memory in order.
    strips = ceil_div(extent(lane) * dtype.itemsize, L1_BYTES // 2)
    if loops.threaded and cycles >= MIN_PARALLEL_CYCLES and volume(outer) < 4:
        strips = max(strips + strips % 2, 2)
    which = loops.axis(ceil_div(vectors(lane, loops), strips))
    strip = loops.axis(ceil_div(vectors(lane, loops), extent(which)))
    index = {lane: window_start(strip * extent(which) + which, width, extent(lane)) + lanes}
    sums = loops.scratch(dtype, extent(which) * width).at(which * width + lanes)
    box = loops.box(nest.fold_axes, ROWS_AT_ONCE * (1 if volume(nest.fold_axes) < 1024 else 2))
    steps, skipped = fold_steps(box, loops)
    update = resolve(resolve([update], index | box.index), skipped)[0]
    if may_reorder(nest, loops):
        finish = sums.store(sums.load().apply(op, total.load()))
    else:
        start, finish = repeat([lanes], [total.store(sums.load())]), sums.store(total.load())
    rows = [*start, *repeat([*steps, lanes], [update]), *repeat([lanes], [finish])]
    body = [
        *repeat([which, lanes], [sums.store(identity(op, dtype))]),
        *repeat([*box.outer, which], rows),
        *repeat([which, lanes], resolve(nest.effects, index | {nest.total: sums.load()})),
    ]
    return loops.spread([*outer, strip], body, cycles)


def _along(nest: Nest, lane: UOp, loops: Loops, cycles: float) -> Body:
    assert nest.term is not None
    op, term, width = nest.fold_op, nest.term, loops.width(extent(lane))
    whole, rest = divmod(extent(lane), width)
    chains = min(CHAINS if expression_cost([term]) < 8 else 1, whole)
    parts, odd = loops.scratch(term.dtype, chains * width), loops.scratch(term.dtype, 1).at(ZERO)
    lanes, chain = loops.axis(width, AxisKind.VECTOR), loops.axis(chains, AxisKind.UNROLL)

    def add(cell: UOp, axes: list[UOp], position: UOp) -> Body:
        return repeat(axes, resolve([cell.store(cell.load().apply(op, term))], {lane: position}))

    def combine(values: list[UOp]) -> UOp:
        while len(values) > 1:
            values = [*values[2:], values[0].apply(op, values[1])]
        return values[0]

    part, step = parts.at(chain * width + lanes), loops.axis(whole // chains)
    if lane in loops.limits:
        loops.limit(step, loops.limits[lane] // (chains * width) + 1)
    row = add(part, [step, chain, lanes], (step * chains + chain) * width + lanes)
    if left := whole % chains:
        step = loops.axis(left)
        row += add(parts.at(lanes), [step, lanes], (step + (whole - left)) * width + lanes)
    if rest:
        step = loops.axis(rest)
        row += add(odd, [step], step + whole * width)

    joined = combine([parts.at(lanes + k * width).load() for k in range(chains)])
    total = combine(
        [parts.at(ZERO.like(k)).load() for k in range(width)] + [odd.load()] * bool(rest)
    )
    others = in_memory_order(
        (axis for axis in nest.fold_axes if axis is not lane), views_in(nest.term)
    )
    body = [
        *repeat([chain, lanes], [part.store(identity(op, term.dtype))]),
        *[odd.store(identity(op, term.dtype))] * bool(rest),
        *repeat(others, row),
        *repeat([lanes], [parts.at(lanes).store(joined)] * (chains > 1)),
        *substitute(nest.effects, {nest.total: total}),
    ]
    return loops.spread(in_memory_order(nest.axes, views_in(nest.term)), body, cycles)

"""The schedules for a fold that is not a contraction. The lanes hold either outputs or terms.

    across: each lane has its own output      along: the lanes share an output
        for k:                                    for k in steps of 32:
            vector l: sum[l] += x[k, l]               vector l: part[l] += x[k + l]
                                                  sum = part[0] + part[1] + ...

Going across keeps each output's order of operations, so it serves exact numerics too.
"""

from __future__ import annotations

from uop_ir import AxisKind, Op, UOp, toposort
from uop_kernelize.cost import L1_BYTES, MIN_PARALLEL_CYCLES, ceil_div, expression_cost, op_cost
from uop_kernelize.elementwise import access_cost, in_memory_order, vectors, write_cost
from uop_kernelize.layout import strides
from uop_kernelize.loops import Body, Box, Loops, identity, repeat, window_start
from uop_kernelize.nest import ZERO, Nest, coalesce, extent, resolve, tidy_node, views_in, volume
from uop_kernelize.plain import plain

# Going across reads this many rows side by side: few enough for the prefetcher to follow.
ROWS_AT_ONCE = 8
UNROLLED_FOLD = 9  # the taps of a 3 x 3 window
CHAINS = 4  # independent accumulators, which hide the latency of an addition
CHEAP = 8  # cycles; a dearer term hides that latency by itself
HORIZONTAL = 12  # cycles to combine the lanes of a vector


def reduction(nest: Nest, loops: Loops) -> Body:
    assert nest.term is not None
    any_order = may_reorder(nest, loops)
    nest = coalesce(nest, loops.ids, keep_fold_order=not any_order)
    reads = [strides(view) for view in _terms(nest)]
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
        across = _across if length <= 2 * ROWS_AT_ONCE else _across_in_passes
        return across(loops.layouts.settle(nest, lane), lane, loops, cycles)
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


def _accumulate(cell: UOp, nest: Nest) -> UOp:
    assert nest.term is not None
    return cell.store(cell.load().apply(nest.fold_op, nest.term))


def _across(nest: Nest, lane: UOp, loops: Loops, cycles: float) -> Body:
    """A short fold, such as a pooling window: each vector of outputs is finished in a register."""
    dtype, width = nest.total.dtype, loops.width(extent(lane))
    lanes, which = loops.axis(width, AxisKind.VECTOR), loops.steps(lane, width)
    total = loops.scratch(dtype, width).at(lanes)
    update = _accumulate(total, nest)
    short = volume(nest.fold_axes) <= UNROLLED_FOLD and expression_cost([update]) <= 2 * CHEAP
    taps = {a: loops.axis(extent(a), AxisKind.UNROLL) if short else a for a in nest.fold_axes}
    index = {lane: window_start(which, width, extent(lane)) + lanes}
    body = [
        *repeat([lanes], [total.store(identity(nest.fold_op, dtype))]),
        *repeat([*taps.values(), lanes], resolve([update], index | taps)),
        *repeat([lanes], resolve(nest.effects, index | {nest.total: total.load()})),
    ]
    return loops.spread([*_outer(nest, lane), which], body, cycles)


def _across_in_passes(nest: Nest, lane: UOp, loops: Loops, cycles: float) -> Body:
    """A long fold passes over a strip of outputs once for every few rows, to read them in order."""
    op, dtype, width = nest.fold_op, nest.total.dtype, loops.width(extent(lane))
    outer, count = _outer(nest, lane), vectors(lane, loops)
    strips = ceil_div(extent(lane) * dtype.itemsize, L1_BYTES)
    if loops.threaded and cycles >= MIN_PARALLEL_CYCLES and volume(outer) < 4:
        strips += strips % 2
    chains = min(_chains(nest), ceil_div(count, strips))
    which = loops.axis(ceil_div(count, strips * chains))
    strip = loops.axis(ceil_div(count, extent(which) * chains))
    chain, lanes = loops.axis(chains, AxisKind.UNROLL), loops.axis(width, AxisKind.VECTOR)
    total = loops.scratch(dtype, chains * width).at(chain * width + lanes)
    sums, slot = (
        loops.scratch(dtype, extent(which) * chains * width),
        loops.axis(extent(which) * chains),
    )

    def at(vector: UOp) -> dict[UOp, UOp]:
        return {lane: window_start(strip * extent(slot) + vector, width, extent(lane)) + lanes}

    box = loops.box(nest.fold_axes, ROWS_AT_ONCE * (1 if count > CHAINS else 4))
    steps, skipped = fold_steps(box, loops)
    update = resolve(
        resolve([_accumulate(total, nest)], at(which * chains + chain) | box.origin), skipped
    )
    kept, result = sums.at((which * chains + chain) * width + lanes), sums.at(slot * width + lanes)
    first, last = identity(op, dtype), kept.load().apply(op, total.load())
    if not may_reorder(nest, loops):
        first, last = kept.load(), total.load()
    rows = [
        *repeat([chain, lanes], [total.store(first)]),
        *repeat([*steps, chain, lanes], update),
        *repeat([chain, lanes], [kept.store(last)]),
    ]
    body = [
        *repeat([slot, lanes], [result.store(identity(op, dtype))]),
        *repeat([*box.outer, which], rows),
        *repeat([slot, lanes], resolve(nest.effects, at(slot) | {nest.total: result.load()})),
    ]
    return loops.spread([*outer, strip], body, cycles)


def _along(nest: Nest, lane: UOp, loops: Loops, cycles: float) -> Body:
    """Outputs that share an operand, as in a matrix-vector product, are made a few at a time."""
    outer = _outer(nest, lane)
    moves = [move for move in map(strides, _terms(nest)) if lane in move]
    sharing = [a for a in outer if extent(a) >= 4 * CHAINS and any(a not in m for m in moves)]
    if not sharing or _chains(nest) == 1:
        statements, total = _along_row(nest, lane, ZERO, _chains(nest), loops)
        return loops.spread(outer, statements + resolve(nest.effects, {nest.total: total}), cycles)

    rows = sharing[-1]
    band, row = loops.steps(rows, CHAINS), loops.axis(CHAINS, AxisKind.UNROLL)
    top = window_start(band, CHAINS, extent(rows))
    statements, total = _along_row(nest.rewritten({rows: top + row}), lane, row, 2, loops)
    totals, each = loops.scratch(total.dtype, CHAINS), loops.axis(CHAINS)
    finish = resolve(nest.effects, {rows: top + each, nest.total: totals.at(each).load()})
    body = [*statements, *repeat([row], [totals.at(row).store(total)]), *repeat([each], finish)]
    return loops.spread([band if axis is rows else axis for axis in outer], body, cycles)


def _along_row(nest: Nest, lane: UOp, row: UOp, chains: int, loops: Loops) -> tuple[Body, UOp]:
    """Statements that fold the terms for each unrolled `row`, and the total that they leave."""
    op, dtype, width = nest.fold_op, nest.total.dtype, loops.width(extent(lane))
    whole, rest = divmod(extent(lane), width)
    chains = min(chains, whole)
    parts, odd = (
        loops.scratch(dtype, extent(row) * chains * width),
        loops.scratch(dtype, extent(row)),
    )
    lanes, chain = loops.axis(width, AxisKind.VECTOR), loops.axis(chains, AxisKind.UNROLL)

    def part(k: UOp | int, lane: UOp = lanes) -> UOp:
        return tidy_node(parts.at((row * chains + k) * width + lane))

    def add(cell: UOp, axes: list[UOp], position: UOp) -> Body:
        return repeat(axes, resolve([_accumulate(cell, nest)], {lane: position}))

    step = loops.axis(whole // chains)
    if lane in loops.limits:
        loops.limit(step, loops.limits[lane] // (chains * width) + 1)
    adds = add(part(chain), [step, row, chain, lanes], (step * chains + chain) * width + lanes)
    if left := whole % chains:
        step = loops.axis(left)
        adds += add(part(0), [step, row, lanes], (step + (whole - left)) * width + lanes)
    body = repeat([row, chain, lanes], [part(chain).store(identity(op, dtype))])
    if rest and op is Op.MAX:  # a term that is met twice does not change a maximum
        adds += add(part(0), [row, lanes], lanes + (extent(lane) - width))
    elif rest:
        step = loops.axis(rest)
        adds += add(odd.at(row), [step, row], step + whole * width)
        body += repeat([row], [odd.at(row).store(identity(op, dtype))])
    others = (axis for axis in nest.fold_axes if axis is not lane)
    body += repeat(in_memory_order(others, _terms(nest)), adds)

    # The chains are joined pairwise, and then each half of the lanes with the other half.
    values = [part(k).load() for k in range(chains)]
    while len(values) > 1:
        values = [*values[2:], values[0].apply(op, values[1])]
    total = values[0]
    while width > 1:
        cells = loops.scratch(dtype, extent(row) * width)
        body += repeat([row, lanes], [cells.at(row * width + lanes).store(total)])
        start, width = row * width, width // 2
        lanes = loops.axis(width, AxisKind.VECTOR)
        total = cells.at(start + lanes).load().apply(op, cells.at(start + lanes + width).load())
    return body, total.apply(op, odd.at(row).load()) if rest and op is not Op.MAX else total


def _terms(nest: Nest) -> list[UOp]:
    return views_in(*nest.roots[len(nest.effects) :])


def _outer(nest: Nest, lane: UOp) -> list[UOp]:
    return in_memory_order((axis for axis in nest.axes if axis is not lane), _terms(nest))


def _chains(nest: Nest) -> int:
    work = (op_cost(u) for u in toposort(nest.roots[-1:]) if u.dtype is nest.total.dtype)
    return CHAINS if sum(work) < CHEAP else 1

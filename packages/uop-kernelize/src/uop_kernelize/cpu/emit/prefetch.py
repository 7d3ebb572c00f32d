"""Hints by which a tile asks for the memory that comes next, so that it arrives meanwhile."""

from __future__ import annotations

from uop_ir import Linear, Op, Target, UOp
from uop_kernelize.cpu.emit.cut import Cut
from uop_kernelize.cpu.machine import is_worth_prefetching, may_be_cold
from uop_kernelize.cpu.schedules import Tiles
from uop_kernelize.cpu.writer import Body
from uop_kernelize.nests.access import strides
from uop_kernelize.nests.cost import ceil_div
from uop_kernelize.nests.nest import ZERO, extent, flatten, resolve, tidy_node, views_in, volume

Index = dict[UOp, UOp]


def fetch_results(cut: Cut, row_index: Index, target: Target) -> Body:
    """Before a tile is summed, fetch the memory that the last step will need for a row."""
    large = (v for v in cut.nest.finishing_views if is_worth_prefetching(v.memory, target))
    hints = [UOp(Op.PREFETCH, (view,)) for view in large if strides(view).get(cut.column) == 1]
    line = max(target.line_bytes // cut.nest.total.dtype.itemsize, 1)
    body: Body = []
    for start in range(0, cut.span, line):
        column = (cut.panel * cut.span + start).apply(Op.MIN, extent(cut.column) - 1)
        body += resolve(hints, row_index | {cut.column: tidy_node(column)})
    return body


def fetch_operands(cut: Cut, schedule: Tiles, term_index: Index, target: Target) -> Body:
    """The hints that go with each term of a tile."""
    if Op.PREFETCH not in target.ops:
        return []
    hints = []
    for view in views_in(*cut.panel_operands) if schedule.prefetch_panel else ():
        if not may_be_cold(view.memory, target):
            continue
        if strides(view).get(cut.column) == 1:
            hints += _next_slice(cut, view, target)
        else:  # the tiles share out the next panel's columns
            share = ceil_div(cut.span, extent(cut.tile))
            first = (cut.panel + 1) * cut.span + cut.tile * share
            hints += _streams(cut, view, cut.column, first, share)
    for view in views_in(*cut.row_operands) if schedule.prefetch_rows else ():
        if may_be_cold(view.memory, target) and len(cut.rows) == 1:
            hints += _streams(cut, view, cut.rows[0], (cut.tile + 1) * schedule.rows, schedule.rows)
    return resolve(hints, term_index)


def _next_slice(cut: Cut, view: UOp, target: Target) -> Body:
    """The panel's row for the same term of the next slice. Tiles take its cache lines in turn."""
    steps = {term: step for term in cut.slices.inner if (step := strides(view).get(term, 0)) > 0}
    ahead = max((step * extent(term) for term, step in steps.items()), default=0)
    line = max(target.line_bytes // view.dtype.itemsize, 1)
    column = cut.panel * cut.span + tidy_node(cut.tile % max(cut.span // line, 1) * line)
    (first,) = resolve([view], {cut.column: column} | dict.fromkeys(cut.slices.inner, ZERO))
    within = sum((term * step for term, step in steps.items()), ZERO)
    return _hint(view.memory, first.src[1] + ahead, tidy_node(within))


def _streams(cut: Cut, view: UOp, axis: UOp, first: UOp, count: int) -> Body:
    """For an operand whose terms lie side by side: `count` of its runs, from `first` along `axis`.

    A cache line holds many terms, so one hint for each term is enough to take the runs in turn.
    """
    terms, steps = cut.slices.inner, strides(view)
    apart = Linear.of(view.src[1]).terms.get(axis, 0)
    if 1 not in map(steps.get, terms) or apart < volume(terms):
        return []
    term, mask = flatten(terms).node(), (1 << (count - 1).bit_length()) - 1
    within = term + (term.apply(Op.AND, mask) * apart if mask else 0)
    (start,) = resolve([view], dict.fromkeys([*terms, axis], ZERO))
    return _hint(view.memory, start.src[1] + first * apart, within)


def _hint(block: UOp, start: UOp, within: UOp) -> Body:
    """Fetch `start + within`. It is `start` that is kept inside the block, as it changes less."""
    last = block.size - 1 - within.bounds[1]
    return [UOp(Op.PREFETCH, (block.at(start.apply(Op.MIN, last) + within),))] if last >= 0 else []

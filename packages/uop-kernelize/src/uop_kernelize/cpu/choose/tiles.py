"""Schedules for a contraction: list the ways to cut it up, and rank them by `tile_cost`.

The lane axis sets the results' layout and the depth sets each sum's order, so both can change bits
in fast numerics. They are chosen first, for a nominal machine. Only then do the real cores count.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from uop_kernelize.cpu.boxes import box_shape
from uop_kernelize.cpu.choose.tile_cost import (
    TURNED_DEPTH,
    UNROLLED_TERMS,
    Blocking,
    Estimate,
    Model,
)
from uop_kernelize.cpu.machine import (
    MAX_TASKS,
    NOMINAL_CORES,
    is_worth_prefetching,
    may_be_cold,
    tasks_for,
)
from uop_kernelize.cpu.schedules import Tiles
from uop_kernelize.cpu.work import Problem
from uop_kernelize.nests.access import strides
from uop_kernelize.nests.cost import ceil_div
from uop_kernelize.nests.nest import extent
from uop_kernelize.nests.product import Side

# The constants of this file are fitted. These are the sizes of block to consider.
HEIGHTS, WIDTHS, DEPTHS = (512, 256, 128, 64), (2048, 1024, 256, 128, 64, 32, 16), (1024, 128, 16)
# A sum of so few terms is never sliced.
SHALLOW = 64
# A wider tile would leave too few registers for its rows.
MOST_VECTORS = 4
# Rows that are a page apart share one set of the L1 cache, which may have only eight lines. And
# each row may need an address register, of which x86 has 16 however many vectors it has.
MOST_ROWS = 8
# A tile that divides its axis has evenly spaced rows, which need just one address. It may then be
# this tall, by the bytes in a vector. Fitted.
MOST_EVEN_ROWS = {64: 14}
# Deep slices of turned rows touch their block so seldom that it may be this many times L2's size.
SELDOM_TOUCHED = 8
# Packing a panel costs little once this many tiles use it.
MANY_TILES = 8
# The share of the L2 cache in which a task's panels wait for the next strip.
PANELS_SHARE = 2 / 3
# A panel that this many tiles use is prefetched. With more, fetching it takes little of the time.
# With one, there is no work to hide the fetch behind.
PREFETCHED_TILES = range(2, 7)
# The hardware's prefetcher gets going too late for a run of up to this many bytes. Such runs are
# fetched by hints, if so few rows or columns use each that the wait would show.
SHORT_RUN, FEW_USES = 2048, 64


Block = tuple[int, int, int]  # its height, width and depth


class Option(NamedTuple):
    model: Model
    blocking: Blocking
    estimate: Estimate


def tile_candidates(work: Problem) -> Iterator[Tiles]:
    lanes = [lane for side in reversed(work.product.sides) for lane in reversed(side.axes)]
    models = [Model(work, lane) for lane in lanes]
    nominal_cores = 0 if work.in_task else NOMINAL_CORES
    cores = work.context.target.cores if work.has_threads else 0

    best = _cheapest({model: _blocks(model) for model in models}, nominal_cores)
    model = best.model
    alike = [block for block in _blocks(model) if block[-1] == best.blocking.depth]
    if cores != nominal_cores:
        best = _cheapest({model: alike}, cores)
    yield from _variations(best, cores)

    rivals = [_cheapest({model: [block]}, cores) for block in alike]
    for rival in sorted(rivals, key=lambda option: option.estimate.time(cores)):
        yield from _variations(rival, cores)


def blockings(model: Model) -> list[Blocking]:
    """All that are considered for one lane axis."""
    return [Blocking(*block, *tile) for tile in _register_tiles(model) for block in _blocks(model)]


def schedule_for(model: Model, blocking: Blocking) -> Tiles:
    """What we would run, on the nominal machine, if the model put this blocking first."""
    return next(_variations(Option(model, blocking, model.estimate(blocking)), NOMINAL_CORES))


def _cheapest(blocks_of: dict[Model, list[Block]], cores: int) -> Option:
    """Try each model's tiles in each of its blocks, but for tiles that could not win in any."""
    tiles = [(model, tile) for model in blocks_of for tile in _register_tiles(model)]
    floors = sorted((model.least_time(*tile), k) for k, (model, tile) in enumerate(tiles))
    best, least = None, (math.inf, 0)  # of two that tie, the tile that is listed first wins
    for floor, k in floors:
        if floor > least[0]:
            break
        model, tile = tiles[k]
        for block in blocks_of[model]:
            estimate = model.estimate(blocking := Blocking(*block, *tile))
            if (rank := (estimate.time(cores), k)) < least:
                best, least = Option(model, blocking, estimate), rank
    assert best is not None, "the smallest block is always offered"
    return best


def _variations(option: Option, cores: int) -> Iterator[Tiles]:
    """The schedules for one blocking, from the one that is likely to be best."""
    tiles, model = _as_schedule(option, cores), option.model
    if panels := _by_panels(tiles, model):
        yield panels
    yield _with_prefetching(_in_strips(tiles, option, cores), model)
    yield _with_prefetching(tiles, model)
    yield replace(tiles, pack_rows=not tiles.pack_rows, turn_rows=False)


def _blocks(model: Model) -> list[Block]:
    """The blocks whose totals, with the rows that must wait beside them, fit in the L2 cache."""

    def fits(block: Block) -> bool:
        height, width, depth = block
        seldom = model.turns_rows(depth) and depth < model.terms
        totals = height * (width // SELDOM_TOUCHED if seldom else width)
        rows = height * depth if model.rows_are_strided else 0  # the others stream through
        return (totals + rows) * model.itemsize <= model.l2

    depths = _up_to(model.terms, (*DEPTHS, TURNED_DEPTH) if model.can_turn else DEPTHS)
    depths = [model.terms] if model.terms <= SHALLOW else depths
    heights, widths = _up_to(model.rows, HEIGHTS), _up_to(model.columns, WIDTHS)
    blocks = list(itertools.product(heights, widths, depths))
    return list(filter(fits, blocks)) or [min(blocks)]


def _up_to(whole: int, sizes: tuple[int, ...]) -> list[int]:
    return list(dict.fromkeys(min(size, whole) for size in sizes))


def _register_tiles(model: Model) -> Iterator[tuple[int, int]]:
    """Rows and vectors, such that the totals, a row of the panel and some spares are registers.

    One spare holds a row's scalar, and one its product. A longer term, such as a squared
    difference, needs a third, or the C compiler keeps a total in memory and halves the speed. So
    does a product of integers, which is made apart from its addition.
    """
    term, product = model.work.nest.roots[-1], model.work.product
    is_plain = all(any(x in side.operands for side in product.sides) for x in term.src)
    spares = 2 if is_plain and term.dtype.is_float else 3
    registers, operands = model.target.registers, len(model.panel_side.operands)
    tallest = MOST_EVEN_ROWS.get(model.target.vector_bytes, 0)
    # A loop over terms that is written out keeps its operands in registers, and leaves too few.
    if model.rows_clash or extent(model.fold_axes[-1]) <= UNROLLED_TERMS:
        tallest = 0
    for vectors in range(1, min(ceil_div(model.columns, model.lanes), MOST_VECTORS) + 1):
        room = (registers - spares) // vectors - operands
        most = max(min(room, MOST_ROWS, model.rows), 1)
        even = ceil_div(model.rows, ceil_div(model.rows, most))  # it leaves least to overlap
        yield from ((rows, vectors) for rows in dict.fromkeys((most, even, max(most - 1, 1))))
        taller = range(MOST_ROWS + 1, min(room, tallest) + 1)
        yield from ((rows, vectors) for rows in taller if model.row_sizes[-1] % rows == 0)


def _as_schedule(option: Option, cores: int) -> Tiles:
    model, blocking, estimate = option
    sizes = list(map(extent, model.fold_axes))
    cut, _ = box_shape(sizes, blocking.depth)
    loops_in_tile = len(sizes) - max(cut, 0)
    return Tiles(
        model.work.name(model.lane),
        model.lanes,
        **blocking._asdict(),
        pack_panel=estimate.pack_panel,
        pack_rows=estimate.pack_rows,
        turn_rows=estimate.turn_rows,
        unroll=loops_in_tile > 1 and sizes[-1] <= UNROLLED_TERMS,
        tasks=min(tasks_for(estimate.time(cores)), estimate.blocks) if cores else 1,
    )


def _by_panels(tiles: Tiles, model: Model) -> Tiles | None:
    """One panel for each task, if the rows and the results are small enough to stay in L2.

    Wider blocks only serve to fetch those less often. Small tasks keep their totals in L1, overlap
    less at the edge, and let a thread that is ahead take over more of the work.
    """
    span, fits = tiles.vectors * model.lanes, model.target.l2_bytes // model.itemsize
    small = model.rows * max(model.terms, model.columns) <= fits and model.batch == 1
    in_place = len(model.row_sizes) == 1 and not model.rows_are_computed
    many = min(model.rows // tiles.rows, model.columns // span) >= MANY_TILES
    one_long_slice = tiles.depth == model.terms > SHALLOW
    if not (tiles.tasks > 1 and one_long_slice and small and in_place and many):
        return None
    whole = replace(tiles, height=model.rows, width=span, tasks=ceil_div(model.columns, span))
    return replace(whole, pack_panel=True, pack_rows=False, turn_rows=False)


def _in_strips(tiles: Tiles, option: Option, cores: int) -> Tiles:
    """The same tiles, a row of them at a time, if all of a task's panels can wait in L2.

    The strip's rows and results then stay in L1. A task is made narrower for this if otherwise
    every panel would fetch the rows from beyond L2.
    """
    assert tiles.height and tiles.width
    model, blocking, _ = option
    tall = tiles.height >= (2 if tiles.pack_panel else MANY_TILES) * tiles.rows
    if not (model.can_finish_by_rows and tall and tiles.depth == model.terms) or model.work.limited:
        return tiles
    span, column_bytes = tiles.vectors * model.lanes, model.terms * model.itemsize
    widest = max(int(model.l2 * PANELS_SHARE) // column_bytes // span, 1) * span
    if tiles.width <= widest:
        return replace(tiles, pack_panel=True, strips=True)
    if tiles.height * column_bytes <= 2 * model.l2:
        return tiles
    narrower = (blocking._replace(width=width) for width in range(widest, widest // 2, -span))
    estimates = {each.width: model.estimate(each) for each in narrower}
    width = min(estimates, key=lambda width: estimates[width].time(cores))
    tasks = min(estimates[width].blocks, MAX_TASKS) if tiles.tasks > 1 else 1
    return replace(tiles, width=width, pack_panel=True, strips=True, tasks=tasks)


def _with_prefetching(tiles: Tiles, model: Model) -> Tiles:
    """A sum in one slice fetches its results' memory, and one in several fetches its next panel."""
    assert tiles.height and tiles.width and tiles.depth
    height, width, sliced = tiles.height, tiles.width, tiles.depth < model.terms
    if model.terms * model.itemsize <= SHORT_RUN and not sliced and len(model.fold_axes) == 1:
        rows = model.columns <= FEW_USES // 2 and _runs_are_cold(model.row_side, model)
        panel = model.rows <= FEW_USES and _runs_are_cold(model.panel_side, model)
        tiles = replace(tiles, prefetch_rows=rows, prefetch_panel=panel and not tiles.strips)
    if not tiles.pack_panel and model.panel_stride == tiles.vectors * model.lanes * model.itemsize:
        # The panels lie one after another, as those of a prepared weight do.
        cold = any(may_be_cold(view.memory, model.target) for view in model.panel_side.views)
        return replace(tiles, prefetch_panel=cold)
    views = model.panel_side.views if sliced else model.work.nest.finishing_views
    lane, layouts = model.lane, model.work.layouts
    contiguous = (v for v in views if strides(v).get(lane) == 1 or layouts.layout_for(v, lane))
    if not any(is_worth_prefetching(view.memory, model.target) for view in contiguous):
        return tiles
    if not sliced:
        return replace(tiles, prefetch_results=True)
    few = model.tiles_down(height, tiles.rows) in PREFETCHED_TILES
    # The hardware follows long rows by itself, and hints for rows that clash would only evict them.
    is_followed = model.panel_rows_clash and width * model.itemsize > SHORT_RUN
    return replace(tiles, prefetch_panel=few and not is_followed)


def _runs_are_cold(side: Side, model: Model) -> bool:
    """Whether a side is a large array that has each output's terms side by side."""
    runs = (view for view in side.views if strides(view).get(model.fold_axes[-1]) == 1)
    return model.terms > SHALLOW and any(may_be_cold(view.memory, model.target) for view in runs)

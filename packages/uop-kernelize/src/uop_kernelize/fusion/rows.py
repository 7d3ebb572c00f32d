"""Run a chain of nests a few rows at a time, so that what passes between them stays in cache.

    for i: m[i] = max(x[i, :])                   for each tile of rows, on any thread:
    for i, j: e[i, j] = exp(x[i, j] - m[i])  ->      the four nests, on those rows alone,
    for i: s[i] = sum(e[i, :])                       with m, e and s in a small scratch
    for i, j: y[i, j] = e[i, j] / s[i]

A group has R rows if each nest's leading axes make R, and row r of each reads only row r of the
others. Nothing here knows softmax, layer norm or attention: they are chains of this kind.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from uop_ir import Linear, Op, UOp, toposort
from uop_kernelize.fusion.budget import Budget
from uop_kernelize.fusion.dag import merge_greedily
from uop_kernelize.fusion.siblings import can_move
from uop_kernelize.nests.access import strides
from uop_kernelize.nests.blocks import Blocks, Step, size_in_bytes
from uop_kernelize.nests.cost import ceil_div
from uop_kernelize.nests.nest import Nest, extent, flatten, volume
from uop_kernelize.nests.product import Product

# These limits are fitted to the workloads of `benchmarks/compare.py`.
MAX_STEPS = 16  # longer chains seldom repeat, and each different kernel must be compiled
MIN_TILES = 4  # with fewer, threads do better on each nest alone
PRODUCT_ROWS = 64  # a contraction rereads one operand for each tile, so its tiles must be tall
COLUMN_ROWS = 32  # if the rows are an input's columns, a tile should take whole cache lines
LIVE_BLOCKS = 3  # a nest reads two of a tile's blocks and writes a third, so three must fit
MOST_SCRATCH = 8 << 20  # bytes; even outside the cache, a tile beats storing all attention scores


class Tiling(NamedTuple):
    """`rows` in all, taken `height` at a time. No tile crosses a multiple of `period`."""

    rows: int
    period: int
    height: int


@dataclass(frozen=True, eq=False)
class Group:
    """The steps of one kernel. Without a tiling, each runs whole before the next."""

    steps: tuple[Step, ...]
    row_counts: frozenset[int] = frozenset()
    tiling: Tiling | None = None

    @cached_property
    def writes(self) -> tuple[UOp, ...]:
        return tuple(dict.fromkeys(block for step in self.steps for block in step.writes))

    @cached_property
    def reads(self) -> tuple[UOp, ...]:
        return tuple(dict.fromkeys(block for step in self.steps for block in step.reads))

    @property
    def nests(self) -> list[Nest]:
        return [step.work for step in self.steps if isinstance(step.work, Nest)]


def group_by_rows(
    steps: list[Step], blocks: Blocks, budget: Budget, bulky: Set[UOp]
) -> list[Group]:
    """Keeping the `bulky` blocks inside tiles comes before any gain in speed."""
    groups = [Group((step,), _row_counts(step, blocks)) for step in steps]
    return merge_greedily(groups, partial(_join, budget, bulky))


def row_axes(nest: Nest, rows: int) -> tuple[UOp, ...]:
    """The leading axes that make `rows`."""
    return next(nest.axes[:k] for k in range(len(nest.axes) + 1) if volume(nest.axes[:k]) == rows)


@lru_cache(maxsize=4096)
def within_row(view: UOp, axes: tuple[UOp, ...]) -> Linear | None:
    """The offset of `view` inside its block's row, if that is the row that `axes` count."""
    width, rest = divmod(view.memory.size, volume(axes))
    offset = Linear.of(view.src[1]) - flatten(axes) * width
    low, high = offset.bounds
    return offset if not rest and low >= 0 and high < width else None


def _row_counts(step: Step, blocks: Blocks) -> frozenset[int]:
    nest = step.work
    if not (isinstance(nest, Nest) and can_move(step, blocks)):
        return frozenset()
    counts = itertools.accumulate(map(extent, nest.axes), operator.mul)
    return frozenset(n for n in counts if _follow_rows(nest, nest.writes, n))


def _follow_rows(nest: Nest, views: list[UOp], rows: int) -> bool:
    axes = row_axes(nest, rows)
    return all(within_row(view, axes) is not None for view in views)


def _join(budget: Budget, bulky: Set[UOp], first: Group, second: Group) -> Group | None:
    counts, steps = first.row_counts & second.row_counts, first.steps + second.steps
    shared = [block for block in first.writes if block in second.reads]
    if not (counts and shared) or len(steps) > MAX_STEPS:
        return None
    for nest in second.nests:
        views = [view for view in nest.reads if view.memory in shared]
        counts = frozenset(n for n in counts if _follow_rows(nest, views, n))
    if not _is_worth_joining(first, second, shared, bulky):
        return None
    tiling = next(_tilings(Group(steps), counts, budget), None)
    return Group(steps, counts, tiling) if tiling else None


def _is_worth_joining(first: Group, second: Group, shared: list[UOp], bulky: Set[UOp]) -> bool:
    # Two chains of bulky blocks stay apart, or one might take a step that the other needs.
    if not any(bulky.isdisjoint(group.reads + group.writes) for group in (first, second)):
        return not bulky.isdisjoint(shared)
    # A contraction that is tiled already loses nothing when steps of other kinds join it.
    with_products = [group for group in (first, second) if any(map(Product.of, group.nests))]
    if len(with_products) == 1 and with_products[0].tiling:
        return True
    return all(_is_worth_keeping(block, first.steps + second.steps) for block in shared)


def _is_worth_keeping(block: UOp, steps: tuple[Step, ...]) -> bool:
    """Contractions schedule better alone, unless they are batches or `block` dwarfs the rest."""
    users = (step.work for step in steps if block in step.reads + step.writes)
    products = {nest: p for nest in users if isinstance(nest, Nest) and (p := Product.of(nest))}
    batches = (volume(nest.axes) // volume(product.axes) for nest, product in products.items())
    others = (
        view for nest in products for view in nest.reads + nest.writes if view.memory is not block
    )
    return all(n >= MIN_TILES for n in batches) or all(
        2 * footprint(view) <= block.size for view in others
    )


def footprint(view: UOp) -> int:
    """About how many different elements an access touches."""
    return min(volume(u for u in toposort([view]) if u.op is Op.RANGE), view.memory.size)


def _tilings(group: Group, counts: frozenset[int], budget: Budget) -> Iterator[Tiling]:
    """The tilings that suit the group, the best first.

    Fine rows make small tiles. But images may be laid out channels-last, so they are kept whole.
    """
    products = any(map(Product.of, group.nests))
    images = not products and any(len(nest.axes) > 3 for nest in group.nests)
    cycles = sum(nest.cycles for nest in group.nests) // budget.speedup
    for rows in sorted(counts, reverse=not images):
        period = min(extent(row_axes(nest, rows)[-1]) for nest in group.nests)
        if any(extent(row_axes(nest, rows)[-1]) % period for nest in group.nests):
            continue
        largest = max(map(size_in_bytes, group.writes)) // rows
        wanted = max(budget.near_bytes // LIVE_BLOCKS // largest, 1)
        least = max(_least_height(nest, rows, group) for nest in group.nests)
        affordable = least if least * largest <= budget.far_bytes else least // 2
        height = _height(period, max(wanted, affordable), budget.speedup)
        tiles = rows // period * ceil_div(period, height)
        # A tile is too short for a contraction if coarser rows would give it more to work on.
        room = MOST_SCRATCH if products and least > 1 else budget.far_bytes
        if (products and 2 * height < least) or height * largest > room:
            continue
        if tiles >= MIN_TILES or cycles < MIN_TILES * budget.small_cycles:
            yield Tiling(rows, period, height)


def _least_height(nest: Nest, rows: int, group: Group) -> int:
    """How many rows a tile needs: to reuse a contraction's operand, or to use whole cache lines."""
    product, axes = Product.of(nest), row_axes(nest, rows)
    for side in product.sides if product else ():
        if axes[-1] in side.axes:
            return ceil_div(PRODUCT_ROWS, volume(axis for axis in side.axes if axis not in axes))
    moves = [strides(view) for view in nest.reads if view.memory not in group.writes]
    columns = any(move.get(axes[-1]) == 1 and not move.keys() <= set(axes) for move in moves)
    return COLUMN_ROWS if columns else 1


def _height(period: int, wanted: int, grain: int) -> int:
    """About `wanted`, and a divisor of the period if one is near, to leave no shorter tile."""
    wanted = min(wanted, period)
    near = (n for n in range(wanted, wanted // 2, -1) if period % n == 0)
    return next((n for n in near if n % grain == 0 or wanted < 2 * grain or n == period), wanted)

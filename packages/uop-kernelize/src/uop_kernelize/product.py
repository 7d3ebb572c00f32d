"""Recognise a contraction, and choose its blocking by a model of its cost.

A contraction is any sum of `a * b` in which each factor ignores some output axes: a matrix product,
transposed or batched, a convolution, either of its gradients. One factor, the panel, has an axis
in the vector lanes; the other is read a scalar at a time, and its own axes are the rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from uop_ir import Op, UOp, toposort
from uop_kernelize.cost import L2_BYTES, MIN_PARALLEL_CYCLES, ceil_div, expression_cost, round_up
from uop_kernelize.elementwise import access_cost, write_cost
from uop_kernelize.layout import strides
from uop_kernelize.loops import Loops, box_shape
from uop_kernelize.nest import Nest, extent, volume

# The terms that one pass over a tile sums. A panel of this depth stays in the L1 cache.
DEPTH = 256
# A core issues two multiply-adds and two loads a cycle, and a multiply-add takes four.
PORTS, LATENCY = 2, 4
TILE_OVERHEAD = 30
# The block sizes to consider.
HEIGHTS, WIDTHS = (512, 256, 128, 64, 32), (512, 256, 128, 64, 32, 16)


class Product(NamedTuple):
    """The two factors of a contraction, and for each the output axes that only it depends on."""

    factors: tuple[UOp, ...]
    sides: tuple[list[UOp], ...]

    @staticmethod
    def of(nest: Nest) -> Product | None:
        if nest.term is None or nest.fold_op is not Op.ADD or nest.term.op is not Op.MUL:
            return None
        a, b = (set(toposort([factor])) for factor in nest.term.src)
        sides = tuple([x for x in nest.axes if x in p and x not in q] for p, q in ((a, b), (b, a)))
        return Product(nest.term.src, sides) if all(sides) else None


class Blocking(NamedTuple):
    """A block of at most `height` x `width` outputs is a task; it is made of register tiles.

    A tile has `tile_rows` rows, and `tile_vectors` vectors of `lanes` along the axis `lane`.
    """

    cycles: float
    side: int  # which factor is the panel
    lane: UOp
    lanes: int
    tile_rows: int
    tile_vectors: int
    height: int
    width: int
    packs_panel: bool
    packs_rows: bool


def blockings(nest: Nest, product: Product, loops: Loops) -> list[Blocking]:
    """Ways to block a contraction, the cheapest first."""
    found = [
        blocking
        for side in (1, 0)
        for lane in reversed(product.sides[side])
        for blocking in _with_lane(nest, product, side, lane, loops)
    ]
    return sorted(found, key=lambda blocking: blocking.cycles)


def _with_lane(
    nest: Nest, product: Product, side: int, lane: UOp, loops: Loops
) -> Iterator[Blocking]:
    panel, scalar = product.factors[side], product.factors[1 - side]
    rows = [extent(axis) for axis in product.sides[1 - side]]
    columns, depth, itemsize = extent(lane), volume(nest.fold_axes), panel.dtype.itemsize
    lanes = loops.width(round_up(columns, 4), max(itemsize, 4))
    batch = volume(nest.axes) // (math.prod(rows) * columns)
    slices = ceil_div(depth, DEPTH)

    moves = [strides(u.src[0]) for u in toposort([panel]) if u.op is Op.LOAD]
    awkward = access_cost(moves, lane, loops, nest.fold_axes)
    packing = expression_cost([panel]) + 1 + awkward
    compact = all(_reach(steps, nest) * itemsize <= 256 for steps in moves)
    far = any(
        _reach(strides(u.src[0]), nest) * itemsize > 256
        for u in toposort([scalar])
        if u.op is Op.LOAD
    )
    finish = (expression_cost(nest.effects) + min(write_cost(nest, lane, loops), 4)) / lanes

    sizes = itertools.product(
        dict.fromkeys(min(n, math.prod(rows)) for n in HEIGHTS),
        dict.fromkeys(min(n, columns) for n in WIDTHS),
        _tiles(loops.context.target.registers, math.prod(rows), ceil_div(columns, lanes)),
    )
    for most_rows, most_columns, (tile_rows, tile_vectors) in sizes:
        span = tile_vectors * lanes
        row_blocks, height = _cut(rows, most_rows, tile_rows)
        column_blocks, width = _cut([columns], most_columns, span)
        if height * (width + min(depth, DEPTH)) * itemsize > L2_BYTES:
            continue
        tiles, panels = ceil_div(height, tile_rows), ceil_div(width, span)
        packs_panel = bool(
            awkward or width % span or (tiles > 2 and not (compact and panel.op is Op.LOAD))
        )
        packs_rows = panels > 2 and (far or scalar.op is not Op.LOAD)
        step = max(
            tile_rows * tile_vectors / PORTS, (tile_rows + tile_vectors) * 1.2 / PORTS, LATENCY
        )
        step += 0.04 * (tile_rows + tile_vectors) + 0.5 * (far and not packs_rows)
        task = tiles * panels * (depth * step + slices * TILE_OVERHEAD)
        task += panels * tile_vectors * depth * (packing if packs_panel else 1)
        task += height * depth * (2 if packs_rows else 1) / lanes + height * width * finish
        tasks = batch * row_blocks * column_blocks
        cycles = task * (
            _turns(tasks) if loops.threaded and task * tasks > MIN_PARALLEL_CYCLES else tasks
        )
        yield Blocking(
            cycles,
            side,
            lane,
            lanes,
            tile_rows,
            tile_vectors,
            most_rows,
            most_columns,
            packs_panel,
            packs_rows,
        )


def _reach(steps: dict[UOp, int], nest: Nest) -> int:
    """How far an access moves from one term to the next, at best."""
    return min(abs(steps.get(axis, 0)) for axis in nest.fold_axes)


def _tiles(registers: int, rows: int, vectors: int) -> Iterator[tuple[int, int]]:
    """Tiles whose sums, one row of the panel and one scalar all fit in registers."""
    for tile_vectors in range(1, min(vectors, 4) + 1):
        most = min((registers - 1) // tile_vectors - 1, registers // 2, rows)
        yield from ((n, tile_vectors) for n in range(most, max(most - 3, 0), -1))


def _cut(sizes: list[int], most: int, multiple: int) -> tuple[int, int]:
    """The number and the volume of the boxes that `Loops.box` makes."""
    cut, part = box_shape(sizes, most, multiple)
    if cut < 0:
        return 1, math.prod(sizes)
    return math.prod(sizes[:cut]) * ceil_div(sizes[cut], part), part * math.prod(sizes[cut + 1 :])


def _turns(tasks: int) -> float:
    """The tasks' worth of time that the cores spend, idle time included.

    A plan must not depend on the number of threads, so this blends a small and a larger machine.
    """
    return 0.9 * round_up(tasks, 2) + 0.1 * round_up(tasks, 8)

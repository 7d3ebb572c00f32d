"""Copying a contraction's operands to scratch, in the order in which its tiles read them.

Each function gives the statements that make the copy, and the operand as the tiles then read it.
"""

from __future__ import annotations

from collections.abc import Sequence

from uop_ir import UOp
from uop_kernelize.cpu.emit.cut import Cut
from uop_kernelize.cpu.writer import Body, Writer
from uop_kernelize.nests.access import in_memory_order, strides
from uop_kernelize.nests.cost import ceil_div
from uop_kernelize.nests.nest import ZERO, extent, flatten, resolve, views_in, volume


def pack_rows(operand: UOp, cut: Cut, turn: bool, writer: Writer) -> tuple[Body, UOp]:
    """Gather one slice of the rows: as they lie in memory, or with `turn` one row after another."""
    axes = [*cut.rows, *cut.slices.inner]
    axes = axes if turn else _as_read(axes, operand)
    # Lines that are an odd number of cache lines apart fall in every set of the cache.
    line = max(writer.context.target.line_bytes // operand.dtype.itemsize, 1)
    padded = (ceil_div(extent(axes[-1]), line) | 1) * line
    offset = flatten(axes, [*map(extent, axes[:-1]), padded])
    cell = writer.scratch(operand.dtype, offset.bounds[1] + 1).at(offset.node())
    return writer.copy(axes, cell.store(operand)), cell.load()


def pack_panel(operand: UOp, cut: Cut, keep_all: bool, writer: Writer) -> tuple[Body, UOp]:
    """Gather one slice of one panel. With `keep_all`, each panel has a place of its own.

    The terms keep the order that they have in memory, so the copy can take whole squares of them.
    In the operand that is returned, `cut.column` counts from the start of the panel.
    """
    terms, span = _as_read(cut.slices.inner, operand), cut.span
    kept = [cut.panel] if keep_all and cut.panel is not ZERO else []
    size = volume(terms) * span
    scratch = writer.scratch(operand.dtype, volume(kept) * size)
    start = (flatten([*kept, *terms]) * span).node()

    def copy_columns(first: UOp, count: int) -> Body:
        column = writer.axis(count)
        (value,) = resolve([operand], {cut.column: first + column})
        return writer.copy([*terms, column], scratch.at(start + column).store(value))

    whole, rest = divmod(extent(cut.column), span)
    body: Body = []
    if whole:
        body += writer.when(-cut.panel + whole, copy_columns(cut.panel * span, span))
    if rest:  # the last panel is filled up with zeros, whose results are never used
        each = writer.axis(size)
        last = writer.copy([each], scratch.at(each + (scratch.size - size)).store(0))
        last += copy_columns(ZERO + whole * span, rest)
        body += writer.when(cut.panel + (1 - whole), last)
    return body, scratch.at(start + cut.column).load()


def _as_read(axes: Sequence[UOp], operand: UOp) -> list[UOp]:
    """The axes in memory's order. One that moves no read, as between nibbles, keeps its place."""
    views = views_in(operand)
    moving = [axis for axis in axes if any(axis in strides(view) for view in views)]
    ordered = iter(in_memory_order(moving, views))
    return [next(ordered) if axis in moving else axis for axis in axes]

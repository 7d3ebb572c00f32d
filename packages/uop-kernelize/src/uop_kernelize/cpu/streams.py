"""Fetching ahead in a matrix whose rows are summed a band at a time.

band 0   row 0 -->     The rows of a band advance side by side, and each is too short for the
         row 1 -->     processor's own prefetcher, which then gives half the memory's speed.
band 1   ========>     But a band is one run of memory. So while it is summed, a later band
                       is fetched from its start to its end, at the same pace.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from uop_ir import Linear, Op, Target, UOp
from uop_kernelize.nests.cost import ceil_div
from uop_kernelize.nests.nest import Nest, extent, flatten, tidy_node, volume

# Memory answers in about the time that it takes to stream this many bytes.
BYTES_AHEAD = 2048
# With more steps than this to a cache line, the hints for it would cost more than they save.
MOST_STEPS_A_LINE = 4


class Stream(NamedTuple):
    """A large block that a fold reads in rows of `length` elements, each right after the last.

    `start` is the offset of the first row.
    """

    block: UOp
    start: Linear
    length: int

    def hints(self, top: UOp, rows: int, loops: Sequence[UOp], target: Target) -> list[UOp]:
        """The hints for one step of `loops`, which sum the band of `rows` rows from `top` on."""
        block, band = self.block, rows * self.length
        pace, line = band // volume(loops), max(target.line_bytes // block.dtype.itemsize, 1)
        if pace * MOST_STEPS_A_LINE < line:
            return []
        ahead = ceil_div(BYTES_AHEAD, band * block.dtype.itemsize) * band
        later = (self.start + Linear.of(top) * self.length + ahead).node()
        place = Linear.of(tidy_node(later.apply(Op.MIN, block.size - band))) + flatten(loops) * pace
        return [UOp(Op.PREFETCH, (block.at((place + k).node()),)) for k in range(0, pace, line)]


def streams(nest: Nest, row: UOp, target: Target) -> list[Stream]:
    """The streams whose rows the output axis `row` counts, if the target takes hints."""
    found = []
    for view in nest.term_reads if Op.PREFETCH in target.ops else ():
        block, form = view.memory, Linear.of(view.src[1])
        moves = {axis: form.terms.get(axis, 0) for axis in nest.fold_axes}
        length = 1 + sum(step * (extent(axis) - 1) for axis, step in moves.items())
        rest = {axis: c for axis, c in form.terms.items() if axis is not row and axis not in moves}
        is_plain = all(axis in nest.axes for axis in rest) and min(moves.values()) >= 0
        is_large = block.op is Op.BUFFER and block.size * block.dtype.itemsize > target.l1_bytes
        if is_plain and is_large and form.terms.get(row) == length > 1:
            found.append(Stream(block, Linear(rest, form.const, form.dtype), length))
    return found

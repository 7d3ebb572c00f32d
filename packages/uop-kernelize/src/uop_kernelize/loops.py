"""`Loops`: the pieces from which the schedules build a kernel's statements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from uop_ir import AxisKind, Context, DType, Linear, Op, UOp, substitute
from uop_kernelize.cost import L2_BYTES, MIN_PARALLEL_CYCLES, MIN_TASK_CYCLES, ceil_div, round_up
from uop_kernelize.layout import Layouts
from uop_kernelize.nest import ZERO, extent, resolve, tidy_node, unflatten, volume

Body = list[UOp]

# Enough tasks to keep many cores evenly busy; more would only add to the cost of sharing them out.
MAX_TASKS = 256
# Above the ids of any nest's own axes.
FIRST_ID = 1000
# A loop this short runs faster whole than cut short at a limit.
FEW_STEPS = 16


class Box(NamedTuple):
    """Some axes cut into equal boxes: `outer` counts the boxes, and `inner` walks one.

    `origin` gives each original axis in terms of those. If the sizes do not divide, the last box
    overlaps the one before it by `overlap` steps of `inner[0]`.
    """

    outer: list[UOp]
    inner: list[UOp]
    origin: dict[UOp, UOp]
    overlap: UOp = ZERO


class Loops:
    """Makes the ranges and scratch memory of one kernel. `threaded` is off inside a thread loop."""

    def __init__(self, context: Context, layouts: Layouts, variant: int = 0) -> None:
        self.context, self.layouts, self.variant = context, layouts, variant
        self.ids = itertools.count(FIRST_ID)
        self.threaded = context.target.threads and context.opt > 0
        self.limits: dict[UOp, UOp] = {}

    def width(self, count: int, itemsize: int = 4) -> int:
        """The most lanes that a register has and `count` elements fill: a power of two."""
        return max(
            min(self.context.target.vector_bytes // itemsize, 1 << count.bit_length() - 1), 1
        )

    def axis(self, count: int | UOp, kind: AxisKind = AxisKind.LOOP) -> UOp:
        """A new range, or the constant 0 for a count of one."""
        # A range that is later tidied inside an index must stay the same node.
        while isinstance(count, UOp) and (tidied := resolve([count], {})[0]) is not count:
            count = tidied
        if isinstance(count, UOp) and count.op is Op.CONST:
            count = int(count.arg)
        return ZERO if count == 1 else UOp.range(count, next(self.ids), kind)

    def scratch(self, dtype: DType, size: int) -> UOp:
        return UOp.alloc(next(self.ids), dtype, size)

    def limit(self, axis: UOp, count: UOp) -> None:
        """Note that only the first `count` steps of an axis are needed; more do no harm."""
        if axis is not ZERO:
            self.limits[axis] = count

    def steps(self, axis: UOp, size: int) -> UOp:
        """A range that goes through `axis` in steps of `size`, and inherits its limit."""
        step = self.axis(ceil_div(extent(axis), size))
        if axis in self.limits:
            self.limit(step, (self.limits[axis] + (size - 1)) // size)
        return step

    def shortened(self, body: Body) -> Body:
        """`body` with its loops cut at their limits, which are then forgotten."""
        while self.limits:
            axis, count = self.limits.popitem()
            body = substitute(body, {axis: axis.with_src((count.apply(Op.MIN, axis.src[0]),))})
        return body

    def is_worth_prefetching(self, block: UOp) -> bool:
        large = block.op is Op.BUFFER and block.size * block.dtype.itemsize > 2 * L2_BYTES
        return large and Op.PREFETCH in self.context.target.ops

    def when(self, flag: UOp, body: Body) -> Body:
        """`body`, run if the index `flag` is positive."""
        if flag.bounds[1] <= 0:
            return []
        return repeat([self.axis(tidy_node(flag.apply(Op.MIN, 1)))], body)

    def box(self, axes: Sequence[UOp], most: int, multiple: int = 1) -> Box:
        """Boxes of up to about `most` points: the last axes whole, and a part of another."""
        cut, part = box_shape([extent(axis) for axis in axes], most, multiple)
        if cut < 0:
            return Box([], list(axes), {})
        axis = axes[cut]
        which, inside = self.steps(axis, part), self.axis(part)
        start = window_start(which, part, extent(axis))
        if axis in self.limits and part > FEW_STEPS:
            self.limit(inside, self.limits[axis] - start)
        overlap = (Linear.of(which) * part - Linear.of(start)).node()
        return Box(
            [*axes[:cut], which], [inside, *axes[cut + 1 :]], {axis: start + inside}, overlap
        )

    def spread(self, axes: Sequence[UOp], body: Body, cycles: float) -> Body:
        """Loops over independent `axes`, shared among threads if `cycles` in all are enough."""
        axes = [axis for axis in axes if axis is not ZERO]
        tasks = min(int(cycles // MIN_TASK_CYCLES), MAX_TASKS)
        if not (self.threaded and axes) or cycles < MIN_PARALLEL_CYCLES:
            return repeat(axes, body)
        sizes = [extent(axis) for axis in axes]
        cut, part = box_shape(sizes, max(volume(axes) // tasks, 1))
        counts = [*sizes[:cut], ceil_div(sizes[cut], part)]
        task = self.axis(math.prod(counts), AxisKind.THREAD)
        *leading, which = unflatten(Linear.of(task), counts)
        left = (Linear.of(which) * -part + sizes[cut]).node()
        inside = self.axis(tidy_node(left.apply(Op.MIN, part)))
        position = (Linear.of(which) * part + Linear.of(inside)).node()
        index = dict(zip(axes, [*leading, position], strict=False))
        return repeat([task, inside], substitute(repeat(axes[cut + 1 :], body), index))


def repeat(axes: Sequence[UOp], body: Body) -> Body:
    """`body` inside a loop for each axis, the first outermost."""
    for axis in reversed(axes):
        body = [axis.end(*body)] if axis is not ZERO and body else body
    return body


def box_shape(sizes: Sequence[int], most: int, multiple: int = 1) -> tuple[int, int]:
    """Which axis `Loops.box` cuts (-1 for none), and the size of its parts."""
    inner = 1
    for k in reversed(range(len(sizes))):
        if inner * sizes[k] > most:
            parts = ceil_div(sizes[k], max(most // inner, 1))
            step = multiple if inner == 1 else 1
            return k, min(round_up(ceil_div(sizes[k], parts), step), sizes[k])
        inner *= sizes[k]
    return -1, 1


def window_start(which: UOp, size: int, total: int) -> UOp:
    """Where window `which` starts. The last is moved back to fit, so that none needs a mask."""
    return tidy_node((Linear.of(which) * size).node().apply(Op.MIN, total - size))


def identity(op: Op, dtype: DType) -> UOp:
    """The value that a fold starts from. It changes no operand, not even -0.0."""
    lowest = -math.inf if dtype.is_float else dtype.limits[0]
    return UOp.const({Op.ADD: -0.0, Op.MUL: 1, Op.MAX: lowest}[op], dtype)

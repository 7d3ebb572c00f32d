"""`Writer`: the pieces from which the emitters build a kernel's statements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from uop_ir import AxisKind, Context, DType, Linear, Op, UOp, substitute, toposort
from uop_kernelize.cpu.boxes import box_shape
from uop_kernelize.cpu.layout import Layouts
from uop_kernelize.cpu.work import Problem
from uop_kernelize.nests.cost import ceil_div
from uop_kernelize.nests.nest import (
    ZERO,
    Nest,
    digits,
    extent,
    least,
    product_of,
    resolve,
    tidied,
    tidy_node,
    unflatten,
    volume,
)

Body = list[UOp]

# Above the ids of any nest's own axes.
FIRST_ID = 1000
# A loop this short runs faster whole than cut short at a limit. Fitted.
FEW_STEPS = 16


class Box(NamedTuple):
    """Some axes cut into equal boxes: `outer` counts the boxes, and `inner` walks one.

    `origin` gives each original axis in terms of those. If the sizes do not divide, the last box
    overlaps the one before it.
    """

    outer: list[UOp]
    inner: list[UOp]
    origin: dict[UOp, UOp]


class Writer:
    """Makes the ranges and scratch memory of one kernel.

    A schedule brings small nests of its own, such as the copies that pack its operands. These
    chores are not the scheduler's to plan: `write_chore` gives them their statements.
    """

    def __init__(
        self, context: Context, layouts: Layouts, write_chore: Callable[[Nest, Writer], Body]
    ) -> None:
        self.context, self.layouts, self._write_chore = context, layouts, write_chore
        self.ids = itertools.count(FIRST_ID)
        self.in_task = False
        self.is_masked = False  # whether a triangular mask has set one of the limits
        self.limits: dict[UOp, UOp] = {}

    def problem(self, nest: Nest) -> Problem:
        """What there is to know about a nest that is to run at this point of the kernel."""
        return Problem(nest, self.context, self.layouts, self.in_task, self.is_masked)

    def chore(self, nest: Nest) -> Body:
        limits = [(axis, self.limits[axis]) for axis in nest.axes if axis in self.limits]
        with self.inside_task():
            return self._write_chore(nest.limited(limits), self)

    def copy(self, axes: Sequence[UOp], store: UOp) -> Body:
        return self.chore(Nest(tuple(axis for axis in axes if axis is not ZERO), (store,)))

    @property
    def widest_step(self) -> int:
        """The most elements that one step of a chore takes along an axis."""
        return max(self.context.target.vector_bytes // 4, 1)

    @contextmanager
    def inside_task(self) -> Iterator[None]:
        """What is written meanwhile runs on one thread, so it may have no thread loop."""
        before, self.in_task = self.in_task, True
        yield
        self.in_task = before

    # ---- Ranges and memory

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

    def when(self, flag: UOp, body: Body) -> Body:
        """`body`, run if the index `flag` is positive."""
        if flag.bounds[1] <= 0:
            return []
        return repeat([self.axis(tidy_node(flag.apply(Op.MIN, 1)))], body)

    # ---- Loops that stop early

    def limit(self, axis: UOp, count: UOp) -> None:
        """Note that only the first `count` steps of an axis are needed; more do no harm."""
        if axis is not ZERO and count.bounds[0] < extent(axis):
            self.limits[axis] = least(count, self.limits.get(axis, count))

    def needed(self, axis: UOp) -> UOp:
        """How many steps of an axis to take: at least one, so that it can divide."""
        whole = ZERO.like(extent(axis))
        return tidied(least(self.limits.get(axis, whole), whole).maximum(1))

    def shortened(self, body: Body) -> Body:
        """`body` with its own loops cut at their limits."""
        if not self.limits:
            return body
        ends = toposort(body, lambda u: u.src[:-1] if u.op is Op.END else ())
        looped = {u.src[-1] for u in ends if u.op is Op.END}
        new: dict[UOp, UOp] = {}
        for axis in filter(looped.__contains__, self.limits):  # a limit may use an earlier axis
            count = least(self.limits[axis], axis.src[0])
            new[axis] = axis.with_src(tuple(substitute([count], new)))
        return substitute(body, new) if new else body

    # ---- Cutting axes up

    def steps(self, axis: UOp, size: int) -> UOp:
        """A range that goes through `axis` in steps of `size`, and inherits its limit."""
        step = self.axis(ceil_div(extent(axis), size))
        if axis in self.limits:
            self.limit(step, (self.limits[axis] + (size - 1)) // size)
        return step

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
        return Box([*axes[:cut], which], [inside, *axes[cut + 1 :]], {axis: start + inside})

    def spread(self, axes: Sequence[UOp], body: Body, tasks: int) -> Body:
        """Loops over independent `axes`, cut into about `tasks` parts for threads to share.

        Every emitter ends here, so this is also where loops are cut short at their limits.
        """
        axes = [axis for axis in axes if axis is not ZERO]
        shared = list(itertools.takewhile(lambda axis: axis.arg.kind is AxisKind.LOOP, axes))
        if tasks == 1 or not shared or self.in_task or not self.context.target.threads:
            return self.shortened(repeat(axes, body))
        sizes = [extent(axis) for axis in shared]
        cut, part = box_shape(sizes, max(volume(shared) // tasks, 1))
        counts = [*sizes[:cut], ceil_div(sizes[cut], part)]
        task = self.axis(math.prod(counts), AxisKind.THREAD)
        if self.limits.keys().isdisjoint(shared[: cut + 1]):
            *leading, which = unflatten(Linear.of(task), counts)
            first = Linear.of(which) * part
            count = (first * -1 + sizes[cut]).node()
        else:
            leading, first, count = self._even_share(task, shared[: cut + 1], counts[-1])
        inside = self.axis(tidy_node(count.apply(Op.MIN, part)))
        index = dict(zip(axes, [*leading, (first + Linear.of(inside)).node()], strict=False))
        body = self.shortened(repeat(axes[cut + 1 :], body))
        return repeat([task, inside], substitute(body, index))

    def _even_share(self, task: UOp, axes: list[UOp], parts: int) -> tuple[list[UOp], Linear, UOp]:
        """A task's place on the leading axes, and its first step and count of steps on the last.

        The last axis's needed steps are cut into `parts`. The tasks that then have work are
        spread evenly among the idle ones, so that each thread gets some.
        """
        *outer, length = map(self.needed, axes)
        grid = [*outer, ZERO.like(parts)]
        mine, following = (tidied(t * product_of(grid) // extent(task)) for t in (task, task + 1))
        *leading, which = digits(mine, grid)
        first, stop = (tidied(k * length // parts) for k in (which, which + 1))
        return leading, Linear.of(first), tidied((stop - first) * tidied(following - mine))


def repeat(axes: Sequence[UOp], body: Body) -> Body:
    """`body` inside a loop for each axis, the first outermost."""
    for axis in reversed(axes):
        body = [axis.end(*body)] if axis is not ZERO and body else body
    return body


def window_start(which: UOp, size: int, total: int) -> UOp:
    """Where window `which` starts. The last is moved back to fit, so that none needs a mask."""
    return tidy_node((Linear.of(which) * size).node().apply(Op.MIN, total - size))


def identity(op: Op, dtype: DType) -> UOp:
    """The value that a fold starts from. It changes no operand, not even -0.0."""
    lowest = -math.inf if dtype.is_float else dtype.limits[0]
    return UOp.const({Op.ADD: -0.0, Op.MUL: 1, Op.MAX: lowest}[op], dtype)

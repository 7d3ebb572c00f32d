"""A loop over values as one KERNEL. Its body is planned once, like a program of its own.

    for step in range(count):
        the statements of the body's first kernel
        the statements of its second kernel ...

Each buffer of that plan becomes a row of some memory outside: of a sequence, of a history, or of
the two rows between which a carry alternates. A carry of which a step only patches a part, such as
a KV cache, has one row. So a step copies nothing. A THREAD loop of the body is now inside another
loop, and becomes a PARALLEL one if the target has those.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from uop_ir.dtype import DType, dtypes
from uop_ir.graph import Graph
from uop_ir.lower.invariants import hoist_fills
from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, AxisKind, Op
from uop_ir.plan import Kernel, Note, Plan
from uop_ir.repeats.loop import Loop, Question, rewrite_loops
from uop_ir.stages import Target
from uop_ir.walk import rebuilt, substitute, toposort, transform

_ZERO = UOp.const(0, dtypes.i64)


def lower_repeats(
    graph: Graph, target: Target, plan: Callable[[Graph], Plan], in_place: bool
) -> Graph:
    """`graph`, in whose loops nothing can fault, without them. `plan` is given each body.

    Only with `in_place` may a body write a buffer that it reads.
    """
    taken = [u.arg for u in toposort(graph.roots) if u.op is Op.ALLOC]
    numbers = itertools.count(max(taken, default=-1) + 1)

    def lower(loop: Loop, questions: list[Question]) -> list[UOp]:
        loop.prune([value for _, value in questions])
        return _Writer(loop, target, numbers, in_place).write(questions, plan)

    return graph.with_roots(rewrite_loops(graph.roots, lower))


class _Place(NamedTuple):
    """Elements of one of the kernel's buffers, from `start` on."""

    buffer: UOp
    start: UOp = _ZERO

    def at(self, offset: UOp) -> UOp:
        wide = offset if self.start is _ZERO else self.start + offset.cast(dtypes.i64)
        return self.buffer.at(wide)

    def row(self, number: UOp, size: int) -> _Place:
        return _Place(self.buffer, self.start + number * size)


class _Writer:
    """Writes the kernel for one loop."""

    def __init__(self, loop: Loop, target: Target, numbers: Iterator[int], in_place: bool) -> None:
        self.loop, self.target, self.numbers, self.in_place = loop, target, numbers, in_place
        self.params: dict[UOp, UOp] = {}  # for each operand
        self.scratch = itertools.count()
        self.count = UOp.const(loop.steps, dtypes.i64)
        if loop.count is not None:
            given = self.read(loop.count).at(_ZERO).load()
            self.count = given.maximum(0).apply(Op.MIN, loop.steps)
        self.step = UOp.range(self.count, 0)
        self.row = (self.count - 1 - self.step).maximum(0) if loop.reverse else self.step

    def write(self, questions: list[Question], plan: Callable[[Graph], Plan]) -> list[UOp]:
        loop = self.loop
        watched = dict.fromkeys(value for op, value in questions if op is Op.HISTORY)
        inputs = {v: self.read_row(xs, v.size) for v, xs in loop.sequences.items()}
        inputs |= {v: self.read(x) for v, x in loop.constants.items()}
        outputs: list[tuple[UOp, _Place]] = []
        answers: dict[Question, _Place] = {}
        before: list[UOp] = []
        over: dict[int, int] = {}  # an output that is written over an input
        for v, start in loop.starts.items():
            following = loop.nexts[v]
            keeps_all = v in watched or following in watched
            if self.in_place and not keeps_all and _patches(following, v):
                over[len(outputs)] = len(inputs)
                first = now = then = last = rows = self.new(v.dtype, v.size)
            else:
                rows = self.new(v.dtype, v.size * (loop.steps + 1 if keeps_all else 2))
                first, now, then, last = (rows.row(k, v.size) for k in self._turns(keeps_all))
            before += _copy(self.read(start), first, v.size)
            inputs[v], answers[Op.LAST, v] = now, last
            outputs.append((following, then))
            if keeps_all:
                earlier, later = (following, v) if loop.reverse else (v, following)
                answers[Op.HISTORY, earlier] = rows
                answers[Op.HISTORY, later] = rows.row(_ZERO.like(1), v.size)
        for value in watched:
            if (Op.HISTORY, value) not in answers:
                rows = answers[Op.HISTORY, value] = self.new(value.dtype, value.size * loop.steps)
                outputs.append((value, rows.row(self.row, value.size)))

        body = plan(Graph.of(list(inputs), _computed_once([x for x, _ in outputs]), over))
        fresh = [place for k, (_, place) in enumerate(outputs) if k not in over]
        step = self._statements(body, [*inputs.values(), *fresh])
        fills, step = hoist_fills(step, self.step, lambda *size: self.new(*size).buffer)
        ops = dict.fromkeys(op for k in body.kernels for op in k.note.ops.split(", ") if op)
        flops = loop.steps * sum(k.note.flops for k in body.kernels)
        statements = (*before, *fills, *([self.step.end(*step)] if step else []))
        note = Note(", ".join(["repeat", *ops]), flops)
        kernel = Kernel(f"repeat_{loop.steps}", tuple(self.params.values()), statements, note=note)
        effect = UOp(Op.KERNEL, tuple(self.params), kernel)
        return [self._answer(question, answers[question], effect) for question in questions]

    def read(self, value: UOp) -> _Place:
        """Where the kernel finds a value. One that lies in memory already is not copied."""
        x, start = value, 0
        while x.op is Op.RESHAPE or (x.op is Op.SHRINK and _is_a_run_of_rows(x)):
            start += x.src[1].arg * math.prod(x.shape[1:]) if x.op is Op.SHRINK else 0
            x = x.src[0]
        if x.op is Op.LOAD and x.src[0].op is not Op.SHRINK:
            return _Place(self._param(x.src[0]), _ZERO.like(start))
        while value.op is Op.RESHAPE:
            value = value.src[0]
        return _Place(self._param(value))

    def read_row(self, rows: UOp, size: int) -> _Place:
        if rows.op is Op.FLIP and rows.arg == (0,):
            return self.read(rows.src[0]).row(-self.row + (self.loop.steps - 1), size)
        return self.read(rows).row(self.row, size)

    def new(self, dtype: DType, size: int) -> _Place:
        return _Place(self._param(UOp.alloc(next(self.numbers), dtype, size)))

    def _param(self, operand: UOp) -> UOp:
        param = UOp.buffer(len(self.params), operand.dtype, operand.size)
        return self.params.setdefault(operand, param)

    def _turns(self, keeps_all: bool) -> tuple[UOp, UOp, UOp, UOp]:
        """Where a carry is before the loop, before this step, after it, and after the loop."""
        if not keeps_all:
            return _ZERO, self.step % 2, (self.step + 1) % 2, self.count % 2
        if self.loop.reverse:
            return self.count, self.row + 1, self.row, _ZERO
        return _ZERO, self.row, self.row + 1, self.count

    def _statements(self, body: Plan, places: list[_Place]) -> list[UOp]:
        """One step. `places` has one for each of the body's own buffers."""
        statements = []
        for storage in body.buffers[len(places) :]:
            places.append(self.new(storage.dtype, storage.size))
            statements += _copy(None, places[-1], storage.size) if storage.zeroed else []
        for kernel in body.kernels:
            statements += self._moved(kernel, [places[k] for k in kernel.args])
        return statements

    def _moved(self, kernel: Kernel, places: Sequence[_Place]) -> list[UOp]:
        """A kernel's statements, on these places, and with ranges and scratch of their own."""
        threads = AxisKind.PARALLEL if self.target.parallel_loops else AxisKind.LOOP

        def move(node: UOp) -> UOp | None:
            if node.op is Op.SHRINK and node.src[0].op is Op.BUFFER:
                place: _Place = places[node.src[0].arg]
                return place.at(node.src[1])
            if node.op is Op.ALLOC:
                return UOp.alloc(next(self.scratch), node.dtype, node.size)
            if node.op is Op.RANGE:
                kind = threads if node.arg.kind is AxisKind.THREAD else node.arg.kind
                return UOp.range(node.src[0], 1 + abs(node.arg.id) * 2 + (node.arg.id < 0), kind)
            return None

        return transform(kernel.body, move)

    def _answer(self, question: Question, place: _Place, effect: UOp) -> UOp:
        op, value = question
        shape = value.shape if op is Op.LAST else (self.loop.steps, *value.shape)
        whole: UOp = effect.src[place.buffer.arg].after(effect).load()
        low, high = place.start.bounds
        # The kernel read the count from its own buffer, which means nothing out here.
        count = (self.loop.count or self.count).maximum(0).apply(Op.MIN, self.loop.steps)
        start = low if low == high else substitute([place.start], {self.count: count})[0]
        return whole.shrink([start], (math.prod(shape),)).reshape(shape)


def _computed_once(outputs: list[UOp]) -> list[UOp]:
    """Where an output is arithmetic that others are made from, they read it from memory."""
    whole = [x.src[0] if x.op is Op.PREFIX else x for x in outputs]
    nodes = toposort(whole)
    shared = {x for u in nodes for x in u.src if x.op in ELEMENTWISE_OPS}.intersection(whole)
    new: dict[UOp, UOp] = {}
    for node in nodes:
        if node in shared:
            new[node] = rebuilt(node, new).apply(Op.STAGE)
    return [rebuilt(x, new) for x in outputs]


def _patches(following: UOp, carry: UOp) -> bool:
    """Whether a carry's next value is the carry with some parts changed."""
    ops = set()
    while following.op in (Op.UPDATE, Op.SCATTER_ADD, Op.RESHAPE):
        ops.add(following.op)
        following = following.src[0]
    return following is carry and bool(ops - {Op.RESHAPE})


def _is_a_run_of_rows(window: UOp) -> bool:
    whole, *offsets = window.src
    is_fixed = bool(offsets) and offsets[0].op is Op.CONST
    return is_fixed and window.shape[1:] == whole.shape[1:]


def _copy(source: _Place | None, target: _Place, size: int) -> list[UOp]:
    """Statements that copy elements, or else write zeros."""
    if not size:
        return []
    each = UOp.range(size, 1)
    return [each.end(target.at(each).store(0 if source is None else source.at(each).load()))]

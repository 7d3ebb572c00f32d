"""Running a graph, one node at a time.

Nodes run in `run_order`, so all versions of a buffer share one array and a store costs only what
it writes. That order can run a load ahead of the root that needs it, so a fault is not raised at
once. It becomes the node's value, spreads to the node's users, and is raised on reaching a root.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.errors import FaultError, InvalidGraphError
from uop_ir.graph import Graph, run_order, version_of
from uop_ir.interpreter.elementwise import Value, function_of
from uop_ir.interpreter.memory import check_buffers
from uop_ir.interpreter.shaped import SHAPED, fast_sum, reduce_prefix, window_at
from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, MATH_OPS, RESULT_OPS, Op
from uop_ir.repeats.loop import Loop
from uop_ir.stages import Context
from uop_ir.walk import operands, toposort

# A frame runs one graph or body. It yields (body, arguments) for a call, and is sent the value.
_Frame = Generator[tuple[UOp, list[Value]], Value, list[Value]]

# A call on this many elements or fewer is remembered, up to this many calls.
_SMALL_CALL, _CALLS_KEPT = 64, 2**16


class FailedAssertError(FaultError):
    """An ASSERT `node` whose operands, with the values `left` and `right`, differ.

    Its `code` is the node's position among the roots.
    """

    def __init__(self, node: UOp, left: NDArray[Any], right: NDArray[Any]) -> None:
        super().__init__("assert failed", kind="assert")
        self.node, self.left, self.right = node, left, right


def evaluate(values: Sequence[UOp], context: Context = Context()) -> list[NDArray[Any]]:  # noqa: B008
    """The value of each node, as a new array. The leaves are constants and ARRAYs."""
    return [np.array(x, order="C") for x in _Machine(Graph((), tuple(values)), [], context).run()]


def interpret(
    graph: Graph,
    buffers: Sequence[NDArray[Any]],
    context: Context = Context(),  # noqa: B008
) -> None:
    """Reach the roots in order, on the caller's 1-D arrays: one for each of `graph.buffers`.

    The first root that faults raises FaultError, and leaves the arrays as they were.
    """
    check_buffers(graph.buffers, buffers)
    machine = _Machine(graph, buffers, context)
    machine.run()
    for buffer, array in zip(graph.buffers, buffers, strict=True):
        if buffer in machine.written:
            array[:] = machine.arrays[buffer]


class _Machine:
    """One run of one graph."""

    def __init__(self, graph: Graph, buffers: Sequence[NDArray[Any]], context: Context) -> None:
        self.order = toposort(graph.roots)
        if any(node.op is Op.END for node in self.order):
            from uop_ir.loops import lower_loops

            graph = lower_loops(graph)
        if any(node.op is Op.AFTER for node in self.order):
            self.order = run_order(graph)
        self.graph, self.context = graph, context
        self.written = {node.src[0] for node in self.order if node.op is Op.AFTER}
        self.versions = {node.src for node in self.order if node.op is Op.AFTER}
        self.arrays = {
            buffer: array.copy() if buffer in self.written else array
            for buffer, array in zip(graph.buffers, buffers, strict=True)
        }
        self.failed: set[int] = set()
        self.body_order = functools.cache(lambda body: toposort([body]))
        self.definition = functools.cache(self._definition)

    def run(self) -> list[Value]:
        """The values of the roots. Of several failed checks, the lowest is reported."""
        try:
            with np.errstate(all="ignore"):
                values = self._run_frames(self._frame(self.order, self.graph.roots, None))
        except FaultError:
            if not self.failed:
                raise
        if self.failed:
            code, hazards = min(self.failed), self.graph.hazards
            kind, message = hazards[code] if code < len(hazards) else ("value", "a check failed")
            raise FaultError(message, code, kind)
        return values

    def _run_frames(self, first: _Frame) -> list[Value]:
        """Run calls on a stack of our own, so that they may nest to any depth."""
        stack: list[tuple[_Frame, object]] = [(first, None)]
        known: dict[object, Value] = {}
        reply = None
        while True:
            frame, key = stack[-1]
            try:
                body, arguments = frame.send(reply)
            except StopIteration as finished:
                stack.pop()
                if not stack:
                    return list(finished.value)
                [reply] = finished.value
                if len(known) == _CALLS_KEPT:
                    known.clear()
                if key is not None:
                    known[key] = reply
                continue
            key = _call_key(body, arguments)
            if (reply := known.get(key)) is None:
                stack.append((self._frame(self.body_order(body), [body], arguments), key))

    def _frame(
        self, order: Sequence[UOp], roots: Sequence[UOp], arguments: list[Value] | None
    ) -> _Frame:
        """Evaluate `order`, freeing each value after its last use."""
        uses = Counter([x for node in order for x in operands(node)] + list(roots))
        values: dict[UOp, Value] = {}
        asked: dict[UOp, list[UOp]] = defaultdict(list)
        for node in order:
            if node.op in RESULT_OPS:
                asked[node.src[0]].append(node)
        reached = 0
        for node in order:
            src = [values[x] for x in operands(node)]
            if faults := [x for x in src if isinstance(x, FaultError)]:
                value = faults[0]
            elif node.op is Op.CALL:
                value = yield node.src[0], src
            elif node.op is Op.REPEAT:
                value = self._repeat(node, src, asked[node])
            elif node.op in RESULT_OPS:
                value = src[0][node]
            elif node.op in MATH_OPS and self.context.numerics == "exact":
                params = (UOp.param(k, x.dtype, x.shape) for k, x in enumerate(node.src))
                value = yield self.definition(node.with_src(tuple(params))), src
            else:
                try:
                    value = _bind(node, arguments) if node.op is Op.PARAM else self._step(node, src)
                except FaultError as fault:
                    value = fault
            values[node] = value
            for x in operands(node):
                uses[x] -= 1
                if not uses[x]:
                    del values[x]
            while arguments is None and reached < len(roots) and roots[reached] in values:
                if isinstance(outcome := values[roots[reached]], FailedAssertError):
                    outcome.code = reached
                if isinstance(outcome, FaultError):
                    raise outcome
                reached += 1
        return [values[root] for root in roots]

    def _repeat(self, node: UOp, src: list[Value], results: list[UOp]) -> Value:
        """The value of each of a loop's `results`, or the first fault in a step that they need."""
        loop = Loop.of(node)
        given = dict(zip(loop.given, src[1:], strict=True))
        loop.prune([u.arg for u in results])
        stacks = {u: np.zeros(u.shape, u.dtype.numpy) for u in results if u.op is Op.HISTORY}
        roots = [*loop.nexts.values(), *(u.arg for u in stacks)]
        order = toposort(roots)
        for t in range(min(int(src[0]), loop.steps))[:: -1 if loop.reverse else 1]:
            arguments = [x[t] if v in loop.sequences else x for v, x in given.items()]
            values = self._run_frames(self._frame(order, roots, arguments))
            if faults := [x for x in values if isinstance(x, FaultError)]:
                return faults[0]
            given.update(zip(loop.nexts, values, strict=False))
            for stack, row in zip(stacks.values(), values[len(loop.nexts) :], strict=True):
                stack[t] = row
        return {u: stacks[u] if u in stacks else given[u.arg] for u in results}

    def _definition(self, node: UOp) -> UOp:
        from uop_ir.expander import expand_math

        return expand_math(node, self.context)

    def _step(self, node: UOp, src: list[Value]) -> Value:
        """A node's value. That of memory is an array to write through; that of an effect, None."""
        op = node.op
        if op in ELEMENTWISE_OPS:
            return function_of(node)(*src)
        if op is Op.SHRINK and node.is_memory:
            view = src[0].reshape(-1)
            return view[window_at(op, src[1:], [node.size], view.shape)].reshape(node.shape)
        if op is Op.REDUCE and self._order_is_free(node):
            return fast_sum(node, *src)[()]
        if op is Op.REDUCE_PREFIX and self._order_is_free(node):
            return reduce_prefix(node, *src, fold=fast_sum)[()]
        if op in SHAPED:
            return SHAPED[op](node, *src)[()]
        match op:
            case Op.BUFFER if node in self.arrays:
                return self.arrays[node]
            case Op.ALLOC:
                return np.zeros(node.shape, node.dtype.numpy)
            case Op.LOAD:
                return src[0].copy()[()]
            case Op.AFTER:
                return src[0]
            case Op.STORE:
                if (version_of(node.src[0]), node) in self.versions:
                    src[0][...] = src[1]
            case Op.KERNEL:
                self._kernel(node, src)
            case Op.CHECK:
                if not src[0].all():
                    self.failed.add(node.arg)
            case Op.ASSERT:
                left, right = src
                if not ((left == right) | ((left != left) & (right != right))).all():
                    raise FailedAssertError(node, np.array(left), np.array(right))
            case _:
                problem = "is outside its loop" if op is Op.RANGE else "has no array"
                raise InvalidGraphError(f"cannot evaluate {node}: it {problem}")
        return None

    def _order_is_free(self, reduce: UOp) -> bool:
        is_float_sum = reduce.arg.op is Op.ADD and reduce.dtype.is_float
        return self.context.numerics == "fast" and is_float_sum and reduce.src[0].size > 0

    def _kernel(self, node: UOp, src: list[Value]) -> None:
        """What a kernel writes is kept only where a version of memory follows from it."""
        from uop_ir.interpreter.plans import Cells, run_kernel

        blocks = []
        for k, (x, value) in enumerate(zip(node.src, src, strict=True)):
            is_lost = k in node.arg.written and (version_of(x), node) not in self.versions
            blocks.append(Cells.of((np.array(value) if is_lost else np.asarray(value)).reshape(-1)))
        self.failed |= run_kernel(node.arg, blocks, self.context)


def _bind(param: UOp, arguments: list[Value] | None) -> Value:
    if arguments is None or param.arg >= len(arguments):
        raise FaultError(f"param {param.arg} is not bound by any call")
    value = arguments[param.arg]
    if (value.dtype, value.shape) != (param.dtype.numpy, param.shape):
        wanted, found = f"{param.dtype} of shape {param.shape}", f"{value.dtype} {value.shape}"
        raise InvalidGraphError(f"call: expected {wanted} for param {param.arg}, found {found}")
    return value


def _call_key(body: UOp, arguments: list[Value]) -> object:
    """What tells a small call from every other; None for a large one."""
    if body.size + sum(x.size for x in arguments) > _SMALL_CALL:
        return None
    return body, *[(x.dtype, x.shape, x.tobytes()) for x in arguments]

"""Running a plan's kernels one scalar at a time, and catching what C would let pass.

A body is first turned into steps: closures that each fill one register or write one element. A
value that cannot fault and reads no memory is computed in the outermost loop that can hold it.
In a long innermost loop, what does not read the loop's own stores is computed ahead, for many
iterations at once.

An access out of range, or a read of an element never written, is a StageError.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.errors import FaultError, StageError
from uop_ir.interpreter.elementwise import Function, Value, function_of
from uop_ir.interpreter.memory import check_buffers
from uop_ir.interpreter.shaped import SHAPED
from uop_ir.node import UOp
from uop_ir.ops import DOT_OPS, ELEMENTWISE_OPS, MATH_OPS, AxisKind, Op
from uop_ir.plan import Kernel, Plan
from uop_ir.stages import Context
from uop_ir.walk import toposort

# A step that is a loop returns the steps of all its iterations.
Action = Callable[[], "Iterator[Action] | None"]

# How many iterations are computed ahead at once. With fewer, arrays cost more than they save.
_FEWEST_AHEAD, _MOST_AHEAD = 16, 4096


def interpret_plan(
    plan: Plan,
    buffers: Sequence[NDArray[Any]],
    context: Context = Context(),  # noqa: B008
) -> int:
    """Run a plan on the caller's 1-D arrays. Returns the lowest code of a failed check, or -1."""
    check_buffers([storage for storage in plan.buffers if storage.slot is not None], buffers)
    given = iter(buffers)
    blocks = [
        Cells.of(next(given))
        if storage.slot is not None
        else Cells(
            np.zeros(storage.size, storage.dtype.numpy), _flags(storage.size, storage.zeroed)
        )
        for storage in plan.buffers
    ]
    failed: set[int] = set()
    with np.errstate(all="ignore"):
        for kernel in plan.kernels:
            failed |= run_kernel(kernel, [blocks[k] for k in kernel.args], context)
    return min(failed, default=-1)


@dataclass
class Cells:
    """Memory, and for each element whether it holds anything; None if all do."""

    data: NDArray[Any]
    written: bytearray | None

    @staticmethod
    def of(data: NDArray[Any]) -> Cells:
        return Cells(data, None)

    def take(self, offsets: Value, size: int) -> Value:
        """The elements at `offsets`, if all are written and among the first `size`."""
        if offsets.min() < 0 or offsets.max() >= size:
            raise IndexError("out of range")
        if self.written is not None and not np.frombuffer(self.written, bool)[offsets].all():
            raise IndexError("never written")
        return self.data[offsets]


def _flags(size: int, zeroed: bool = False) -> bytearray | None:
    return None if zeroed else bytearray(size)


def run_kernel(kernel: Kernel, blocks: Sequence[Cells], context: Context) -> set[int]:
    """Run one kernel on the memory for its params. Returns the codes of the checks that failed."""
    for param, block in zip(kernel.params, blocks, strict=True):
        if block.data.dtype != param.dtype.numpy or block.data.size < param.size:
            raise StageError(f"kernel {kernel.name}: buffer {param.arg} does not fit its param")
    translation = _Translation(kernel, blocks, context)
    running: list[Iterator[Action]] = [iter(translation.steps())]
    while running:
        for step in running[-1]:
            if (loop := step()) is not None:
                running.append(loop)
                break
        else:
            running.pop()
    return translation.failed


@dataclass
class _Scope:
    """A loop being translated: its statements to come, and its steps so far, each with its node."""

    end: UOp | None
    statements: Iterator[UOp]
    steps: list[tuple[UOp, Action]] = field(default_factory=list)
    computed: list[UOp] = field(default_factory=list)


class _Translation:
    """A kernel's steps, and the registers and memory that they work on."""

    def __init__(self, kernel: Kernel, blocks: Sequence[Cells], context: Context) -> None:
        self.kernel, self.context = kernel, context
        self.blocks = dict(zip(kernel.params, blocks, strict=True))
        self.failed: set[int] = set()
        self.registers: dict[UOp, Value] = {}
        self.inputs: dict[UOp, Sequence[UOp]] = {}  # the registers that a value's step reads
        self.scopes = [_Scope(None, iter(kernel.body))]
        self.depth: dict[UOp, int] = {}  # of the values whose registers are good at this point

    def steps(self) -> list[Action]:
        while True:
            scope = self.scopes[-1]
            if (statement := next(scope.statements, None)) is not None:
                self._statement(statement)
            elif scope.end is None:
                return [step for _, step in scope.steps]
            else:
                self.scopes.pop()
                for node in scope.computed:
                    del self.depth[node]
                self.scopes[-1].steps.append(
                    (scope.end.src[-1], self._loop(scope.end, scope.steps))
                )

    def _error(self, problem: str) -> StageError:
        return StageError(f"kernel {self.kernel.name}: {problem}")

    def _statement(self, node: UOp) -> None:
        if node.op is Op.PREFETCH:
            return
        if node.op is Op.STORE:
            self._compute(*self._operands(node), node.src[1])
            self.scopes[-1].steps.append((node, self._store(node)))
        elif node.op is Op.CHECK:
            self._compute(node.src[0])
            self.scopes[-1].steps.append((node, self._check(node)))
        elif node.op is Op.END and (counter := node.src[-1]) not in self.depth:
            self._compute(counter.src[0])
            self.depth[counter] = len(self.scopes)
            self.scopes.append(_Scope(node, iter(node.src[:-1]), computed=[counter]))
        else:
            raise self._error(f"expected a store, a check or a loop of its own, found {node}")

    def _operands(self, node: UOp) -> Sequence[UOp]:
        if node in self.depth:
            return ()
        if node.op in (Op.LOAD, Op.STORE):
            if node.src[0].op is not Op.SHRINK or node.src[0].shape:
                raise self._error(f"expected a `{node.op}` of one element, found {node.src[0]}")
            return node.src[0].src[1:]
        if node.op in MATH_OPS and self.context.numerics == "exact":
            from uop_ir.expander import expand_math

            return (expand_math(node, self.context),)
        return node.src

    def _compute(self, *values: UOp) -> None:
        """Add the steps for a statement's values. Those that read memory serve it alone."""
        here = len(self.scopes) - 1
        for node in toposort(values, self._operands):
            if node in self.depth:
                continue
            if node.op is Op.CONST:
                self.registers[node], self.depth[node] = node.dtype.numpy.type(node.arg), 0
                continue
            src = self._operands(node)
            self.inputs[node], depth = src, here
            if node.op is not Op.LOAD and all(x in self.depth for x in src):
                if not _may_fault(node):
                    depth = max((self.depth[x] for x in src), default=0)
                self.depth[node] = depth
                self.scopes[depth].computed.append(node)
            self.scopes[depth].steps.append((node, self._value(node, src)))

    def _value(self, node: UOp, src: Sequence[UOp]) -> Action:
        if node.op is Op.LOAD:
            return self._load(node)
        if not (node.op in ELEMENTWISE_OPS or node.op in (Op.GUARD, *DOT_OPS)) or node.shape:
            problem = "is used outside its loop" if node.op is Op.RANGE else "cannot be in a kernel"
            raise self._error(f"{node} {problem}")
        registers, a, b = self.registers, src[0], src[-1]
        f = _function(node, self.context)

        def unary() -> None:
            registers[node] = f(registers[a])

        def binary() -> None:
            registers[node] = f(registers[a], registers[b])

        def ternary() -> None:
            registers[node] = f(registers[a], registers[src[1]], registers[b])

        return (unary, binary, ternary)[len(src) - 1]

    def _block(self, memory: UOp) -> Cells:
        if memory not in self.blocks:
            if memory.op is not Op.ALLOC:
                raise self._error(f"{memory} is neither a param nor an alloc")
            data = np.zeros(memory.size, memory.dtype.numpy)
            self.blocks[memory] = Cells(data, bytearray(memory.size))
        return self.blocks[memory]

    def _load(self, node: UOp) -> Action:
        memory, offset = node.src[0].src
        block, registers, size = self._block(memory), self.registers, memory.size
        data, written = block.data, block.written

        def load() -> None:
            at = int(registers[offset])
            if not 0 <= at < size:
                raise self._error(f"a read at {at} is outside {memory}")
            if written is not None and not written[at]:
                raise self._error(f"element {at} of {memory} is read but was never written")
            registers[node] = data[at]

        return load

    def _store(self, node: UOp) -> Action:
        (memory, offset), value = node.src[0].src, node.src[1]
        block, registers, size = self._block(memory), self.registers, memory.size
        data, written = block.data, block.written

        def store() -> None:
            at = int(registers[offset])
            if not 0 <= at < size:
                raise self._error(f"a write at {at} is outside {memory}")
            data[at] = registers[value]
            if written is not None:
                written[at] = True

        return store

    def _check(self, node: UOp) -> Action:
        def check() -> None:
            if not self.registers[node.src[0]]:
                self.failed.add(node.arg)

        return check

    def _fill(self, memory: UOp, value: UOp) -> Action:
        block = self._block(memory)

        def fill() -> None:
            block.data[:] = value.arg
            if block.written is not None:
                block.written[:] = b"\1" * memory.size

        return fill

    def _loop(self, end: UOp, steps: list[tuple[UOp, Action]]) -> Action:
        counter = end.src[-1]
        if _is_fill(end):
            return self._fill(end.src[0].memory, end.src[0].src[1])
        registers, dtype = self.registers, counter.dtype.numpy
        threaded = counter.arg.kind in (AxisKind.THREAD, AxisKind.PARALLEL)
        allocs = [u for u in toposort(end.src[:-1]) if u.op is Op.ALLOC] if threaded else []
        private = [flags for u in allocs if u in self.blocks and (flags := self.blocks[u].written)]
        ahead = {} if threaded else self._independent(steps)
        whole = [step for _, step in steps]
        rest = [step for node, step in steps if node not in ahead]
        read = {x for node, _ in steps if node not in ahead for x in self._reads(node)}

        def loop() -> Iterator[Action]:
            count = int(registers[counter.src[0]])
            for start in range(0, count, _MOST_AHEAD):
                counts = np.arange(start, min(start + _MOST_AHEAD, count), dtype=dtype)
                known = (
                    self._ahead(ahead, {counter: counts}) if len(counts) >= _FEWEST_AHEAD else None
                )
                columns = {counter: counts} | {x: known[x] for x in read if known and x in known}
                for row in zip(*columns.values(), strict=True):
                    for written in private:
                        written[:] = bytes(len(written))
                    registers.update(zip(columns, row, strict=True))
                    yield from rest if known else whole

        return loop

    def _reads(self, node: UOp) -> Sequence[UOp]:
        if node.op is Op.STORE:
            return node.src[0].src[1], node.src[1]
        return self.inputs.get(node, node.src)

    def _independent(self, steps: list[tuple[UOp, Action]]) -> dict[UOp, Sequence[UOp]]:
        """The values of an innermost loop that read nothing that it stores, with their inputs."""
        nodes = [node for node, _ in steps]
        if any(node.op is Op.RANGE for node in nodes):
            return {}
        targets = {u.memory for u in nodes if u.op is Op.STORE}
        stored = [self._block(memory).data for memory in targets]
        dependent = {u for u in nodes if u.op in (Op.STORE, Op.CHECK)}
        for u in nodes:
            reads_a_store = u.op is Op.LOAD and any(
                np.may_share_memory(self._block(u.memory).data, data) for data in stored
            )
            if reads_a_store or not dependent.isdisjoint(self._reads(u)):
                dependent.add(u)
        return {u: self.inputs[u] for u in nodes if u not in dependent}

    def _ahead(
        self, values: dict[UOp, Sequence[UOp]], known: dict[UOp, Value]
    ) -> dict[UOp, Value] | None:
        """Add `values` to `known`, as arrays with an element for each iteration.

        None if anything goes wrong: the scalar steps will then meet it, in their own order.
        """
        [shape] = [counts.shape for counts in known.values()]
        for node, inputs in values.items():
            src = [known[x] if x in known else self.registers[x] for x in inputs]
            try:
                if node.op is Op.LOAD:
                    memory = node.memory
                    value = self._block(memory).take(src[0], memory.size)
                else:
                    value = _function(node, self.context, on_arrays=True)(*src)
            except (FaultError, IndexError):
                return None
            known[node] = value if value.shape else np.full(shape, value)
        return known


def _is_fill(end: UOp) -> bool:
    """Whether a loop only sets each element of an alloc to one constant."""
    store, counter = end.src[0], end.src[-1]
    if len(end.src) > 2 or store.op is not Op.STORE or store.memory.op is not Op.ALLOC:
        return False
    whole = counter.src[0].bounds == (store.memory.size,) * 2 and store.src[0].src[1] is counter
    return whole and store.src[1].op is Op.CONST and counter.arg.kind is AxisKind.LOOP


def _function(node: UOp, context: Context, on_arrays: bool = False) -> Function:
    if node.op in MATH_OPS and context.numerics == "exact":
        return lambda definition: definition
    return partial(SHAPED[Op.GUARD], node) if node.op is Op.GUARD else function_of(node, on_arrays)


def _may_fault(node: UOp) -> bool:
    if node.op is Op.CAST:
        return node.dtype.is_int and node.src[0].dtype.is_float
    return node.op in (Op.DIV, Op.MOD, Op.SHL, Op.SHR, Op.GUARD)

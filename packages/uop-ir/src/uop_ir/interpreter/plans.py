"""Running a plan's kernels one scalar at a time, and catching what C would let pass.

A body is first turned into steps: closures that each fill one register or write one element. A
value that cannot fault and reads no memory is computed in the outermost loop that can hold it.
An access out of range, or a read of an element never written, is a StageError.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.errors import StageError
from uop_ir.interpreter.elementwise import Function, Value, function_of
from uop_ir.interpreter.memory import check_buffers
from uop_ir.interpreter.shaped import SHAPED
from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, MATH_OPS, AxisKind, Op
from uop_ir.plan import Kernel, Plan
from uop_ir.stages import Context
from uop_ir.walk import toposort

# A step that is a loop returns the steps of all its iterations.
Step = Callable[[], "Iterator[Step] | None"]


def interpret_plan(
    plan: Plan,
    buffers: Sequence[NDArray[Any]],
    context: Context = Context(),  # noqa: B008
) -> int:
    """Run a plan on the caller's 1-D arrays. Returns the lowest code of a failed check, or -1."""
    check_buffers([storage for storage in plan.buffers if storage.slot is not None], buffers)
    given = iter(buffers)
    blocks = [
        Block.of(next(given))
        if storage.slot is not None
        else Block(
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
class Block:
    """Memory, and for each element whether it holds anything; None if all do."""

    data: NDArray[Any]
    written: bytearray | None

    @staticmethod
    def of(data: NDArray[Any]) -> Block:
        return Block(data, None)


def _flags(size: int, zeroed: bool = False) -> bytearray | None:
    return None if zeroed else bytearray(size)


def run_kernel(kernel: Kernel, blocks: Sequence[Block], context: Context) -> set[int]:
    """Run one kernel on the memory for its params. Returns the codes of the checks that failed."""
    for param, block in zip(kernel.params, blocks, strict=True):
        if block.data.dtype != param.dtype.numpy or block.data.size < param.size:
            raise StageError(f"kernel {kernel.name}: buffer {param.arg} does not fit its param")
    translation = _Translation(kernel, blocks, context)
    running: list[Iterator[Step]] = [iter(translation.steps())]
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
    """A loop being translated: its statements to come, its steps so far, and what they compute."""

    loop: UOp | None
    statements: Iterator[UOp]
    steps: list[Step] = field(default_factory=list)
    computed: list[UOp] = field(default_factory=list)


class _Translation:
    """A kernel's steps, and the registers and memory that they work on."""

    def __init__(self, kernel: Kernel, blocks: Sequence[Block], context: Context) -> None:
        self.kernel, self.context = kernel, context
        self.blocks = dict(zip(kernel.params, blocks, strict=True))
        self.scratch: list[bytearray] = []
        self.failed: set[int] = set()
        self.registers: dict[UOp, Value] = {}
        self.scopes = [_Scope(None, iter(kernel.body))]
        self.depth: dict[UOp, int] = {}  # of the values whose registers are good at this point

    def steps(self) -> list[Step]:
        while True:
            scope = self.scopes[-1]
            if (statement := next(scope.statements, None)) is not None:
                self._statement(statement)
            elif scope.loop is None:
                return scope.steps
            else:
                self.scopes.pop()
                for node in scope.computed:
                    del self.depth[node]
                self.scopes[-1].steps.append(self._loop(scope.loop, scope.steps))

    def _error(self, problem: str) -> StageError:
        return StageError(f"kernel {self.kernel.name}: {problem}")

    def _statement(self, node: UOp) -> None:
        if node.op is Op.STORE:
            self._compute(*self._operands(node), node.src[1])
            self.scopes[-1].steps.append(self._store(node))
        elif node.op is Op.CHECK:
            self._compute(node.src[0])
            self.scopes[-1].steps.append(self._check(node))
        elif node.op is Op.END and (counter := node.src[-1]) not in self.depth:
            self._compute(counter.src[0])
            self.depth[counter] = len(self.scopes)
            self.scopes.append(_Scope(counter, iter(node.src[:-1]), computed=[counter]))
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
            depth = here
            if node.op is not Op.LOAD and all(x in self.depth for x in src):
                if not _may_fault(node):
                    depth = max((self.depth[x] for x in src), default=0)
                self.depth[node] = depth
                self.scopes[depth].computed.append(node)
            self.scopes[depth].steps.append(self._value(node, src))

    def _value(self, node: UOp, src: Sequence[UOp]) -> Step:
        if node.op is Op.LOAD:
            return self._load(node)
        if not (node.op in ELEMENTWISE_OPS or node.op is Op.GUARD) or node.shape:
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

    def _block(self, memory: UOp) -> Block:
        if memory not in self.blocks:
            if memory.op is not Op.ALLOC:
                raise self._error(f"{memory} is neither a param nor an alloc")
            self.scratch.append(written := bytearray(memory.size))
            self.blocks[memory] = Block(np.zeros(memory.size, memory.dtype.numpy), written)
        return self.blocks[memory]

    def _load(self, node: UOp) -> Step:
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

    def _store(self, node: UOp) -> Step:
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

    def _check(self, node: UOp) -> Step:
        def check() -> None:
            if not self.registers[node.src[0]]:
                self.failed.add(node.arg)

        return check

    def _loop(self, counter: UOp, body: list[Step]) -> Step:
        registers, number = self.registers, counter.dtype.numpy.type
        private = self.scratch if counter.arg.kind is AxisKind.THREAD else []

        def loop() -> Iterator[Step]:
            for i in range(registers[counter.src[0]]):
                for written in private:
                    written[:] = bytes(len(written))
                registers[counter] = number(i)
                yield from body

        return loop


def _function(node: UOp, context: Context) -> Function:
    if node.op in MATH_OPS and context.numerics == "exact":
        return lambda definition: definition
    return partial(SHAPED[Op.GUARD], node) if node.op is Op.GUARD else function_of(node)


def _may_fault(node: UOp) -> bool:
    if node.op is Op.CAST:
        return node.dtype.is_int and node.src[0].dtype.is_float
    return node.op in (Op.DIV, Op.MOD, Op.SHL, Op.SHR, Op.GUARD)

"""From a record to numbers: find or compile its plan, and run that into fresh blocks."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

import uop_ir
from uop_ir import FaultError, Graph, Op, UOp, transform
from uop_tensor.engine.anomaly import Detector
from uop_tensor.engine.cache import StructureCache
from uop_tensor.engine.faults import error_for
from uop_tensor.engine.memory import Block, allocator, scalar_block
from uop_tensor.engine.origins import following
from uop_tensor.engine.value import Value, Walk, params_for
from uop_tensor.errors import JitError

if TYPE_CHECKING:
    from uop_ir import Settings


class Executable:
    """A compiled plan. Its buffers are one for each operand, then one for each result."""

    def __init__(self, walk: Walk, operands: Sequence[Value]) -> None:
        self.compiled = uop_ir.compile(graph_of(walk, operands), default_numerics="fast")
        sizes = [(root.type[0], math.prod(root.type[1])) for root in walk.roots]
        self.allocators = [allocator(dtype, size) for dtype, size in sizes]
        self.detector = _detector(walk, operands) if uop_ir.settings().detect_anomaly else None

    def __call__(self, arrays: list[NDArray[Any]], debug: int, started: float) -> list[Block]:
        if self.detector:
            self.detector(arrays)
        blocks, buffers = [], arrays.copy()
        for allocate in self.allocators:
            blocks.append(block := allocate())
            buffers.append(block.array)
        scheduled = perf_counter() if debug else 0.0
        try:
            self.compiled.run(buffers)
        except FaultError as fault:
            raise error_for(fault, self.compiled.graph, arrays) from None
        if debug:  # the higher levels are the driver's to print
            schedule, run = (scheduled - started) * 1e3, (perf_counter() - scheduled) * 1e3
            times = f"schedule {schedule:.2f} ms, run {run:.2f} ms"
            print(f"realize: {self.compiled.kernel_count} kernels, {times}", file=sys.stderr)
        return blocks


steps: StructureCache[Executable] = StructureCache(256)


def graph_of(walk: Walk, operands: Sequence[Value]) -> Graph:
    with following() as origins:
        return replace(Graph.of(*_lowered(walk, operands)), origins=origins)


def _lowered(walk: Walk, operands: Sequence[Value]) -> tuple[list[UOp], list[UOp]]:
    params = params_for(operands)
    outputs = transform(walk.lower(params), lambda u: u.src[0] if u.op is Op.DETACH else None)
    return list(params.values()), outputs


def _detector(walk: Walk, operands: Sequence[Value]) -> Detector:
    with uop_ir.Origins().following() as origins:
        inputs, outputs = _lowered(walk, operands)
        return Detector(inputs, uop_ir.inline_calls(outputs), origins)


def find_step(walk: Walk, settings: Settings) -> tuple[Executable, list[Value]]:
    return steps.find(walk, settings, lambda operands: Executable(walk, operands))


def array_of(value: Value) -> NDArray[Any]:
    if value.block is not None:
        return value.block.array
    if value.number is not None:
        return scalar_block(value.number, value.type[0]).array
    raise JitError(
        "this tensor has no value, because it depends on the inputs of a function under `jit`. "
        "Return it from that function, and call item(), numpy() or bool() on the result"
    )


def compute(roots: Sequence[Value]) -> list[Block]:
    """The data of `roots`, from one plan. No value is changed."""
    if not roots:
        return []
    started, settings, walk = perf_counter(), uop_ir.settings(quick=True), Walk(roots)
    arrays = [x.block.array if x.block else array_of(x) for x in walk.inputs]
    step, operands = find_step(walk, settings)
    arrays += map(array_of, operands[len(arrays) :])
    return step(arrays, settings.debug, started)

"""A record's graph, compiled, and run into blocks that are fresh or lent."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

import uop_ir
from uop_ir import FaultError, Graph, Op, Origins, UOp, band_of, dtypes, transform
from uop_tensor.engine.anomaly import Detector
from uop_tensor.engine.faults import error_for
from uop_tensor.engine.loans import Loan, Overwrites
from uop_tensor.engine.memory import Block, allocator
from uop_tensor.engine.origins import following
from uop_tensor.engine.value import Value, Walk, params_for

FAULTS = (IndexError, ZeroDivisionError, ValueError)  # what a failed check raises


class Executable:
    """A compiled plan. Its buffers are one for each operand, then one for each fresh result.

    If it has `overwrites`, its last operand is the flag that says that it has succeeded.
    """

    def __init__(
        self,
        inputs: Sequence[UOp],
        outputs: Sequence[UOp],
        origins: Origins | None = None,
        overwrites: Overwrites = (),
    ) -> None:
        # A position can shorten loops only if the plan leaves it alone, and costs nothing to copy.
        overwrites = tuple([(k, x) for k, x in overwrites if not _may_be_position(outputs[k])])
        try:
            graph = _graph(inputs, outputs, origins, overwrites)
            self.compiled = uop_ir.compile(graph, default_numerics="fast")
        except NotImplementedError:
            if not overwrites:
                raise
            graph, overwrites = _graph(inputs, outputs, origins), ()
            self.compiled = uop_ir.compile(graph, default_numerics="fast")
        self.overwrites, over = overwrites, dict(overwrites)
        self.results = [(over.get(k), allocator(y.dtype, y.size)) for k, y in enumerate(outputs)]
        self.detector: Detector | None = None
        self.calls = 0

    @staticmethod
    def of(walk: Walk, operands: Sequence[Value], overwrites: Overwrites = ()) -> Executable:
        with following() as origins:
            nodes = lowered(walk, operands)
        executable = Executable(*nodes, origins, overwrites)
        if uop_ir.settings().detect_anomaly:
            executable.detector = _detector(walk, operands)
        return executable

    def __call__(
        self, arrays: list[NDArray[Any]], debug: int, started: float, loan: Loan | None = None
    ) -> list[Block]:
        self.calls += 1
        if self.detector:
            self.detector(arrays)
        blocks: list[Block] = []
        buffers = arrays.copy()
        lent = loan.lent if loan and debug < 2 else {}  # kernels that are timed run one by one
        if self.overwrites:
            buffers.append(loan.succeeded if loan else np.zeros(1, np.int32))
        for operand, allocate in self.results:
            if operand is None:
                buffers.append((block := allocate()).array)
            elif len(blocks) in lent:
                block = lent[len(blocks)]
            else:
                buffers[operand] = (block := allocate()).array
                block.array[:] = arrays[operand]
            blocks.append(block)
        if loan:
            loan.results = blocks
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


def _may_be_position(x: UOp) -> bool:
    return x.dtype.is_int and x.size in (1, *band_of(2))


def graph_of(walk: Walk, operands: Sequence[Value]) -> Graph:
    with following() as origins:
        nodes = lowered(walk, operands)
    return _graph(*nodes, origins)


def _graph(
    inputs: Sequence[UOp],
    outputs: Sequence[UOp],
    origins: Origins | None,
    overwrites: Overwrites = (),
) -> Graph:
    over = dict(overwrites)
    if over:
        over[len(outputs)] = len(inputs)
        inputs = [*inputs, UOp.param(len(inputs), dtypes.i32)]
        outputs = [*outputs, UOp.const(1, dtypes.i32)]
    with origins.following() if origins is not None else contextlib.nullcontext():
        return replace(Graph.of(inputs, outputs, over), origins=origins)


def lowered(walk: Walk, operands: Sequence[Value]) -> tuple[list[UOp], list[UOp]]:
    params = params_for(operands)
    outputs = transform(walk.lower(params), lambda u: u.src[0] if u.op is Op.DETACH else None)
    return list(params.values()), outputs


def _detector(walk: Walk, operands: Sequence[Value]) -> Detector:
    with uop_ir.Origins().following() as origins:
        inputs, outputs = lowered(walk, operands)
        return Detector(inputs, uop_ir.inline_calls(outputs), origins)

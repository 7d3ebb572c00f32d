"""`Sample`: a program, and the data to run it on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.errors import FaultError
from uop_ir.graph import Graph
from uop_ir.interpreter import interpret
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import toposort

Arrays = list[NDArray[Any]]


@dataclass(frozen=True)
class Sample:
    """A valid graph, and the first contents of each of its buffers."""

    graph: Graph
    data: tuple[NDArray[Any], ...]

    @staticmethod
    def of(versions: Sequence[UOp], data: Mapping[UOp, NDArray[Any]]) -> Sample:
        """The program that reaches `versions`. Its roots are each buffer's last version."""
        storage: dict[UOp, UOp] = {}
        last: dict[UOp, UOp] = {}
        for node in toposort(versions):
            if node.op in (Op.BUFFER, Op.AFTER):
                storage[node] = storage.get(node.src[0], node.src[0]) if node.src else node
                last[storage[node]] = node
        buffers = sorted((x for x in last if x.op is Op.BUFFER), key=lambda x: x.arg)
        roots = [last[x] for x in buffers if last[x] is not x]
        return Sample(Graph(tuple(buffers), tuple(roots)), tuple(data[x] for x in buffers))

    def outcome(self, run: Callable[[Arrays], object]) -> Arrays | FaultError:
        """What `run` leaves in a copy of the data, or the fault that it raises."""
        arrays = [x.copy() for x in self.data]
        try:
            run(arrays)
        except FaultError as fault:
            return fault
        return arrays

    def difference(self, run: Callable[[Arrays], object]) -> str | None:
        """How `run` differs from the exact interpreter, or None. Any NaN stands for any NaN."""
        want, got = self.outcome(lambda arrays: interpret(self.graph, arrays)), self.outcome(run)
        if isinstance(want, FaultError):
            return None if isinstance(got, FaultError) else f"expected the fault: {want}"
        if isinstance(got, FaultError):
            return f"expected no fault, found: {got}"
        for buffer, a, b in zip(self.graph.buffers, want, got, strict=True):
            bits = f"u{a.itemsize}"
            with np.errstate(invalid="ignore"):
                wrong = np.flatnonzero((a.view(bits) != b.view(bits)) & ((a == a) | (b == b)))
            if wrong.size:
                k, count = wrong[0], f"{wrong.size} of {a.size} differ"
                return f"slot {buffer.arg}, element {k}: expected {a[k]}, found {b[k]} ({count})"
        return None

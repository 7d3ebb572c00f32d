"""`Module`: a checked `.uir` file, and the graphs that can be made of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.graph import Graph
from uop_ir.loops import lower_loops
from uop_ir.loops.nest import Nest
from uop_ir.node import UOp
from uop_ir.ops import Hazard, Op
from uop_ir.text.source import ParseError
from uop_ir.text.syntax import Statement
from uop_ir.walk import toposort


@dataclass(frozen=True, eq=False)
class Module:
    """What a file defines. Names are without their `%`, and in the order of the file.

    `buffers` are in slot order, and `data` has the first contents of those that are not zeros.
    `outputs` are the last version of each buffer that it writes. `checks` are the roots that make
    its checks, which are an extension. `nodes` are all of them, used or not, operands first.
    `warnings` point at what is valid, but is not done as the file asks.
    """

    file: str
    names: Mapping[str, UOp] = field(repr=False)
    buffers: tuple[UOp, ...]
    data: Mapping[UOp, NDArray[Any]] = field(repr=False)
    outputs: tuple[UOp, ...]
    checks: tuple[UOp, ...]
    hazards: tuple[Hazard, ...]
    nodes: tuple[UOp, ...] = field(repr=False)
    _nest: Nest = field(repr=False)
    _origins: Mapping[UOp, Statement] = field(repr=False)
    _private: Collection[UOp] = field(default=(), repr=False)
    warnings: tuple[ParseError, ...] = ()

    def __getitem__(self, name: str) -> UOp:
        return self.names[name.removeprefix("%")]

    @property
    def asserts(self) -> dict[str, UOp]:
        return {name: node for name, node in self.names.items() if node.op is Op.ASSERT}

    def in_a_loop(self, node: UOp) -> bool:
        """Whether `node` has an open range, or is a load that runs once an iteration."""
        return node in self._nest.open or bool(self._nest.loops(node))

    def error_at(self, node: UOp, reason: str) -> ParseError:
        """An error that points at the first line that has `node`."""
        return self._origins[node].error(reason)

    def arrays(self) -> list[NDArray[Any]]:
        """Fresh first contents for each buffer: what to run a graph of this module on."""
        return [
            self.data[b].copy() if b in self.data else np.zeros(b.size, b.dtype.numpy)
            for b in self.buffers
        ]

    def graph(self, roots: Sequence[UOp] | None = None, results: Sequence[UOp] = ()) -> Graph:
        """The program that reaches `roots`, by default the checks and the outputs.

        Each value in `results` is stored into one more buffer, after the file's own. Loops have
        become kernels, since where a load runs depends on lines that `roots` may not reach.
        """
        roots = tuple(dict.fromkeys(self.checks + self.outputs)) if roots is None else roots
        first = self.buffers[-1].arg + 1 if self.buffers else 0
        extra = [UOp.buffer(first + k, x.dtype, x.size) for k, x in enumerate(results)]
        stored = [b.after(b.store(x.reshape(b.shape))) for b, x in zip(extra, results, strict=True)]
        buffers = (*self.buffers, *extra)
        graph = Graph(buffers, (*roots, *stored), self.hazards)
        self._refuse_private_loads(graph)
        return lower_loops(graph, others=self.nodes)

    def _refuse_private_loads(self, graph: Graph) -> None:
        """A load that the file lacks would make private scratch shared, and so change results."""
        added = set(toposort(graph.roots)).difference(self.nodes) if self._private else ()
        for load in (node for node in added if node.op is Op.LOAD):
            if (storage := self._nest.storage.get(load.memory)) and storage in self._private:
                reason = "this alloc is private to each iteration of a thread loop"
                raise self.error_at(storage, f"{reason}, so it has no contents outside that")

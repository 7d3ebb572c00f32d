"""`Graph`: a whole program, as the simplifier and the kernelizer meet it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from uop_ir.errors import InvalidGraphError
from uop_ir.node import UOp
from uop_ir.ops import Hazard, Op
from uop_ir.origins import Origins
from uop_ir.walk import substitute, toposort


@dataclass(frozen=True)
class Graph:
    """The caller's `buffers`, in slot order, and what is to be done to them.

    Each of `roots` is a version of memory that must be reached, or a CHECK that must be made.
    A check's code is an index into `hazards`; of several that fail, the lowest is reported.
    `origins`, if given, name the user's lines for `explain`. They change no result.

    The buffers whose slots are `spared` are each stored once, whole. A compiled run that fails
    leaves them as they were. `compile` raises NotImplementedError where it cannot promise that.
    """

    buffers: tuple[UOp, ...]
    roots: tuple[UOp, ...]
    hazards: tuple[Hazard, ...] = ()
    origins: Origins | None = field(default=None, compare=False, repr=False)
    spared: tuple[int, ...] = ()

    @staticmethod
    def of(
        inputs: Sequence[UOp], outputs: Sequence[UOp], over: Mapping[int, int] | None = None
    ) -> Graph:
        """The program that computes the values `outputs` from the nodes `inputs`.

        It has a buffer for each input, used or not, and then one for each output. But output k
        is written over input `over[k]`, if there is one, and that buffer is spared.
        """
        over = over or {}
        fresh = [y for k, y in enumerate(outputs) if k not in over]
        buffers = [UOp.buffer(k, x.dtype, x.size) for k, x in enumerate([*inputs, *fresh])]
        loads = {x: b.load().reshape(x.shape) for x, b in zip(inputs, buffers, strict=False)}
        unused, roots = iter(buffers[len(inputs) :]), []
        for k, y in enumerate(substitute(outputs, loads)):
            buffer = buffers[over[k]] if k in over else next(unused)
            roots.append(buffer.after(buffer.store(y.reshape(buffer.shape))))
        return Graph(tuple(buffers), tuple(roots), spared=tuple(over.values()))

    def with_roots(self, roots: Sequence[UOp]) -> Graph:
        return replace(self, roots=tuple(roots))


def version_of(view: UOp) -> UOp:
    """The buffer, alloc or after that `view` looks into."""
    while view.op is Op.SHRINK:
        view = view.src[0]
    return view


def run_order(graph: Graph) -> list[UOp]:
    """The nodes of a graph with no RANGE, in an order in which they can run on shared storage.

    Each comes after its operands, and whatever reads a version comes before the effect that
    writes over that version.
    """
    nodes = toposort(graph.roots)
    readers: dict[UOp, list[UOp]] = defaultdict(list)
    for node in nodes:
        if node.op in (Op.LOAD, Op.KERNEL):
            for x in node.src:
                if x.is_memory:
                    readers[version_of(x)].append(node)
    waits: dict[UOp, list[UOp]] = defaultdict(list)
    for version, effect in (node.src for node in nodes if node.op is Op.AFTER):
        waits[effect] += [reader for reader in readers[version] if reader is not effect]
    order = toposort(graph.roots, lambda u: (*u.src, *waits.get(u, ())))
    position = {node: k for k, node in enumerate(order)}
    if any(position[x] > position[u] for u in order for x in (*u.src, *waits.get(u, ()))):
        raise InvalidGraphError("no order runs each load before the store into its version")
    return order

"""What a kernel writes is kept only where a version of memory follows from it.

A loop that writes two storages may have an `after` for one alone, or the simplifier may drop the
last load of the other. The loop still runs, so it is given a copy of the other to write on.
"""

from __future__ import annotations

import itertools
from collections import Counter

from uop_ir.graph import Graph, version_of
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import toposort


def isolate_lost_writes(graph: Graph) -> Graph:
    """`graph`, such that nothing can see a kernel's write unless an AFTER names it."""
    nodes = toposort(graph.roots)
    if not any(node.op is Op.KERNEL for node in nodes):
        return graph
    kept = {node.src for node in nodes if node.op is Op.AFTER}
    users = Counter(itertools.chain(graph.roots, *(node.src for node in nodes)))
    numbers = itertools.count(1 + max((u.arg for u in nodes if u.op is Op.ALLOC), default=0))
    scratch: set[UOp] = set()  # the versions of allocs
    new: dict[UOp, UOp] = {}
    for node in nodes:
        if node.op is Op.ALLOC or (node.op is Op.AFTER and node.src[0] in scratch):
            scratch.add(node)
        operands = [new.get(x, x) for x in node.src]
        for k in sorted(node.arg.written) if node.op is Op.KERNEL else ():
            x = node.src[k]
            if (version_of(x), node) not in kept and (x not in scratch or users[x] > 1):
                copy = UOp.alloc(next(numbers), x.dtype, x.size)
                contents = operands[k].load() if x.is_memory else operands[k]
                operands[k] = copy.after(copy.store(contents.reshape(copy.shape)))
        new[node] = node.with_src(tuple(operands))
    return graph.with_roots([new[root] for root in graph.roots])

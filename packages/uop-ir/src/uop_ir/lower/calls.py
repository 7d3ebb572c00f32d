"""Inlining a program's calls, without losing a fault in an argument that no body uses."""

from __future__ import annotations

from uop_ir.graph import Graph
from uop_ir.inlining import Inliner
from uop_ir.node import UOp
from uop_ir.ops import Op

# Each level of calls can double a graph. At about 500 bytes a node, this many fill a gigabyte.
MAX_NODES = 2_000_000


def inline_keeping_arguments(graph: Graph) -> Graph:
    """Inline every call. An argument `a` is evaluated even if spare, so `assert a a` keeps it."""
    inliner, roots = Inliner(MAX_NODES, strict=True), list[UOp]()
    for root in graph.roots:
        flat = inliner.inline(root)
        kept = (x for x in dict.fromkeys(inliner.arguments) if x.op is not Op.CONST)
        roots += [*(UOp(Op.ASSERT, (x, x)) for x in kept), flat]
        inliner.arguments.clear()
    return graph.with_roots(roots)

"""Fit the kinds of hand-written loops to a target. No result changes.

A PARALLEL loop becomes a THREAD loop where that can stand for it, as more renderers know those.
Otherwise it stays if the target has `parallel_loops`, and becomes a plain loop if not.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from uop_ir.errors import InvalidGraphError
from uop_ir.graph import Graph
from uop_ir.loops.totals import vectorise_totals
from uop_ir.node import UOp
from uop_ir.ops import AxisKind, Op
from uop_ir.plan import Kernel
from uop_ir.stages import Context
from uop_ir.statements import inner_statements
from uop_ir.walk import toposort, transform

# Unrolled loops multiply when they nest. This many statements take a C compiler about a minute.
MAX_WRITTEN_OUT = 100_000


def fit_loops(graph: Graph, context: Context) -> Graph:
    def fit(node: UOp) -> UOp | None:
        if node.op is not Op.KERNEL:
            return None
        kernel = node.arg
        if kinds := _new_kinds(kernel, context):
            kernel = _with_kinds(kernel, kinds)
        if context.target.vector_bytes and not context.portable:
            kernel = vectorise_totals(kernel, context.target.vector_bytes)
        return None if kernel == node.arg else UOp(Op.KERNEL, node.src, kernel)

    return graph.with_roots(transform(graph.roots, fit))


def _new_kinds(kernel: Kernel, context: Context) -> dict[int, AxisKind]:
    """The loops that must change, by id, with the kind that each gets."""
    target, kinds = context.target, {}
    statements = toposort(kernel.body, inner_statements)
    nested = {inner for s in statements for inner in inner_statements(s)}
    written_out: Counter[UOp] = Counter()
    for statement in statements:
        size = max(sum(written_out[inner] for inner in inner_statements(statement)), 1)
        loop = statement.src[-1]
        kind = loop.arg.kind if statement.op is Op.END else None
        if kind is AxisKind.PARALLEL:
            if target.threads and statement not in nested and loop.src[0].op is Op.CONST:
                kinds[loop.arg.id] = AxisKind.THREAD
            elif not target.parallel_loops:
                kinds[loop.arg.id] = AxisKind.LOOP
        elif kind is AxisKind.UNROLL:
            if size * loop.src[0].arg <= MAX_WRITTEN_OUT:
                size *= loop.src[0].arg
            elif context.portable:  # there the language says that the loop is written out
                limit = f"at most {MAX_WRITTEN_OUT} statements"
                raise InvalidGraphError(f"expected upcast loops to write out {limit}, found more")
            else:
                kinds[loop.arg.id] = AxisKind.LOOP
        written_out[statement] = size
    return kinds


def _with_kinds(kernel: Kernel, kinds: dict[int, AxisKind]) -> Kernel:
    def change(node: UOp) -> UOp | None:
        if node.op is not Op.RANGE or node.arg.kind not in (AxisKind.PARALLEL, AxisKind.UNROLL):
            return None
        return UOp.range(node.src[0], node.arg.id, kinds.get(node.arg.id, node.arg.kind))

    return replace(kernel, body=tuple(transform(kernel.body, change)))

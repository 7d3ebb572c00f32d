"""The kernelizer's passes, in order."""

from __future__ import annotations

from uop_ir import ELEMENTWISE_OPS, Context, Graph, Op, Plan, run_order
from uop_kernelize.fuse import fuse
from uop_kernelize.group import group
from uop_kernelize.memory import plan_memory
from uop_kernelize.rangeify import rangeify
from uop_kernelize.reassociate import reassociate
from uop_kernelize.schedule import schedule


class Kernelizer:
    """Our kernelizer stage. The driver lowers the ops that are not in `ops` before it runs."""

    api_version = 1
    ops = ELEMENTWISE_OPS | {Op.IOTA, Op.FLIP, Op.CAT, Op.WINDOW, Op.FOLD, Op.GATHER, Op.UPDATE}

    def __call__(self, graph: Graph, context: Context, /) -> Plan:
        """Cut a shaped graph into kernels, and give each its loops and its memory."""
        graph = reassociate(graph, context)
        order = run_order(graph)
        stored = fuse(order, context)
        steps, blocks = rangeify(graph, order, stored)
        groups = group(steps, blocks, context)
        kernels = schedule(groups, blocks, stored, context)
        return plan_memory(kernels, blocks)


kernelize = Kernelizer()

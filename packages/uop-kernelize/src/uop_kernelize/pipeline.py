"""The kernelizer's passes, in order."""

from __future__ import annotations

from collections.abc import Callable

from uop_ir import ELEMENTWISE_OPS, Context, Graph, Kernel, Op, Plan, run_order
from uop_kernelize.cpu.kernels import make_kernels
from uop_kernelize.cpu.machine import budget_for
from uop_kernelize.fusion.correlate import correlate
from uop_kernelize.fusion.dots import use_dots
from uop_kernelize.fusion.fuse import fuse, kept_alone
from uop_kernelize.fusion.group import group
from uop_kernelize.fusion.images import lay_out_images, lay_out_narrow_images
from uop_kernelize.fusion.lengths import needed_lengths, take_lengths
from uop_kernelize.fusion.masked import stop_at_masks
from uop_kernelize.fusion.orders import choose_orders
from uop_kernelize.fusion.reassociate import reassociate
from uop_kernelize.memory import plan_memory
from uop_kernelize.nests.rangeify import rangeify


class Kernelizer:
    """Our kernelizer stage. The driver lowers the ops that are not in `ops` before it runs."""

    api_version = 1
    ops = ELEMENTWISE_OPS | {Op.IOTA, Op.FLIP, Op.CAT, Op.WINDOW, Op.FOLD, Op.GATHER, Op.UPDATE}
    ops |= {Op.PREFIX, Op.REDUCE_PREFIX}

    def __call__(
        self, graph: Graph, context: Context, show: Callable[[Kernel], object] = id, /
    ) -> Plan:
        """Cut a shaped graph into kernels, and give each its loops and its memory.

        `show` sees each kernel as soon as it has its loops, so that later stages can begin.
        """
        budget = budget_for(context)
        graph = take_lengths(graph)
        if budget.tiles:
            graph = correlate(graph, context)
            graph = lay_out_images(graph, context)
            graph = reassociate(graph, context)
            graph = use_dots(graph, context)
            graph = choose_orders(graph, context)
            graph = stop_at_masks(graph, context)
            graph = lay_out_narrow_images(graph, context)
        order = run_order(graph)
        needs = needed_lengths(order)
        stored = fuse(order, context, needs)
        steps, blocks = rangeify(graph, order, stored, kept_alone(stored), needs)
        groups = group(steps, blocks, context, budget)
        kernels = []
        for kernel in make_kernels(groups, blocks, stored, context):
            kernels.append(kernel)
            show(kernel)
        return plan_memory(kernels, blocks)


kernelize = Kernelizer()

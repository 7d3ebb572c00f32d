"""The renderer stage: what it offers the kernelizer, and the ways in which it writes a plan."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from uop_ir import Context, Exporter, Kernel, Op, Plan, Target
from uop_render_c import cpu
from uop_render_c.abi import EXTRA_OPS
from uop_render_c.runtime.cache import building_ahead
from uop_render_c.runtime.program import preparing_launcher


class _Renderer:
    """Writes a plan as C: for `load`, or with `context.portable` for any C11 compiler.

    The writers are imported when first needed, since a plan from the cache needs neither.
    """

    api_version = 1
    ops = EXTRA_OPS

    def target(self, context: Context) -> Target:
        if context.portable:
            return Target(ops=self.ops, parallel_loops=True)
        ops = self.ops | {Op.PREFETCH} | cpu.dot_products()
        machine: dict[str, Any] = {"cores": os.cpu_count() or 1, **cpu.caches()}
        return Target(*cpu.vector_unit(), threads=True, ops=ops, parallel_loops=True, **machine)

    @property
    def export(self) -> Exporter:
        from uop_render_c.export import export

        return export

    export_sized = export

    def __call__(self, plan: Plan, context: Context, /) -> str:
        from uop_render_c.codegen.draft import Draft
        from uop_render_c.codegen.source import portable_source

        return portable_source(plan, context) if context.portable else Draft(plan, context).source

    @contextlib.contextmanager
    def for_our_runtime(
        self,
        make_plan: Callable[[Callable[[Kernel], object]], Plan],
        context: Context,
        tell: Callable[[str], object],
    ) -> Iterator[str]:
        """Gives the same source. After the `with` block, `load` finds its library in the cache.

        `make_plan(show)` may show each kernel as it is made. The C compiler then works on the first
        while the last are still being scheduled, if it has a core of its own.
        """
        with preparing_launcher(), building_ahead(expect_little=True) as (add, submit):
            from uop_render_c.codegen.draft import Draft, PartWriter

            writer = PartWriter(context)
            plan = make_plan(lambda kernel: add(writer.early_parts(kernel)))
            draft = Draft(plan, context, tell, writer)
            submit(draft.parts(), lambda: draft.source)
            yield draft.source


render = _Renderer()

"""The renderer stage: what it offers the kernelizer, and the ways in which it writes a plan."""

from __future__ import annotations

import os
from collections.abc import Callable

from uop_ir import Context, Exporter, Op, Plan, Target
from uop_render_c import cpu
from uop_render_c.abi import EXTRA_OPS
from uop_render_c.runtime.cache import build_ahead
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
        ops = self.ops | {Op.PREFETCH}
        cores = os.cpu_count() or 1
        return Target(*cpu.vector_unit(), threads=True, ops=ops, cores=cores, parallel_loops=True)

    @property
    def export(self) -> Exporter:
        from uop_render_c.export import export

        return export

    def __call__(self, plan: Plan, context: Context, /) -> str:
        from uop_render_c.codegen.draft import Draft
        from uop_render_c.codegen.source import portable_source

        return portable_source(plan, context) if context.portable else Draft(plan, context).source()

    def for_our_runtime(self, plan: Plan, context: Context, tell: Callable[[str], object]) -> str:
        """The same source, compiled while it is written, so that `load` finds it in the cache."""
        from uop_render_c.codegen.draft import Draft

        draft = Draft(plan, context, tell)
        with preparing_launcher():
            build_ahead(draft.parts(), draft.source)
        return draft.source()


render = _Renderer()

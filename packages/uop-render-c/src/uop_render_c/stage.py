"""The renderer stage: what it offers the kernelizer, and the ways in which it writes a plan."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

from uop_ir import Context, Exporter, Op, Plan, Target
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
        cores = os.cpu_count() or 1
        return Target(*cpu.vector_unit(), threads=True, ops=ops, cores=cores, parallel_loops=True)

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
        self, make_plan: Callable[[], Plan], context: Context, tell: Callable[[str], object]
    ) -> Iterator[str]:
        """Gives the same source. After the `with` block, `load` finds its library in the cache.

        The C compiler gets ready while the plan is made, and works while the source is written.
        """
        with preparing_launcher(), building_ahead(expect_little=True) as submit:
            from uop_render_c.codegen.draft import Draft

            draft = Draft(make_plan(), context, tell)
            submit(draft.parts(), lambda: draft.source)
            yield draft.source


render = _Renderer()

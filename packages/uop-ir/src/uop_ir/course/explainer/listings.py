"""Each distinct kernel as text: its loops before and after scheduling, and its source."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from uop_ir.driver.compiled import Compiled
from uop_ir.driver.pipeline import render_plan
from uop_ir.plan import Kernel, Plan, Storage
from uop_ir.plan_text import format_kernel
from uop_ir.swap.registry import is_swapped

# Our renderer numbers the distinct kernels in order, and starts their functions' names with that.
_FUNCTION = re.compile(r"^(?:/\*.*\*/\n)?static \w+ k(\d+)_\w*\(.*\{\n(?:.*\n)*?\}$", re.MULTILINE)


def listings_of(distinct: Sequence[Kernel], compiled: Compiled) -> list[dict[str, str | None]]:
    """The settings in force must be those that `compiled` was made with."""
    functions: dict[int, list[str]] = defaultdict(list)
    if not is_swapped("renderer"):
        for match in _FUNCTION.finditer(compiled.source):
            functions[int(match[1])].append(match[0])
    return [
        {
            "before": _loops(kernel.note.unscheduled()) if kernel.note.unscheduled else None,
            "after": _loops(kernel),
            "source": "\n\n".join(functions[k]) or _rendered_alone(kernel, compiled),
        }
        for k, kernel in enumerate(distinct)
    ]


def _loops(kernel: Kernel) -> str:
    """With all its scratch declared on one line, so that the loops are in sight."""
    return re.sub(r"\n(?=a\d+: )", ", ", format_kernel(kernel))


def _rendered_alone(kernel: Kernel, compiled: Compiled) -> str:
    """Nothing is known of another renderer's layout, so it is given a plan of this one kernel."""
    buffers = tuple(Storage(p.dtype, p.size, k) for k, p in enumerate(kernel.params))
    alone = replace(kernel, args=tuple(range(len(buffers))))
    return render_plan(Plan(buffers, (alone,)), compiled.context)

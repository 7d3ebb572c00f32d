"""Compiled plans on disk, so that a second process neither kernelizes nor renders.

What is kept is JSON: the source, the hazards, and an outline of the plan that says what memory each
kernel touches. That is all that our runtime reads. The kernels' statements are left out, since they
are slow to load and seldom asked for; `Compiled.plan` makes them again for whoever asks.
"""

from __future__ import annotations

import contextlib
import json
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from uop_ir.driver.disk_cache import DiskCache, verdict_folder
from uop_ir.driver.plan_key import our_source_was_edited
from uop_ir.dtype import dtypes
from uop_ir.ops import Hazard
from uop_ir.plan import Kernel, Plan, Storage
from uop_ir.stages import Context


class Rendered(NamedTuple):
    """All that the stages before the runtime make of a graph."""

    plan: Plan
    source: str
    hazards: tuple[Hazard, ...]


@dataclass(frozen=True)
class _Outline(Kernel):
    """A kernel without its statements, which must therefore be told what it writes."""

    written: frozenset[int] = frozenset()


def keep(key: str, rendered: Rendered, context: Context) -> None:
    if our_source_was_edited():
        return
    plan = rendered.plan
    entry = {
        "buffers": [(b.dtype.name, b.size, b.slot, b.zeroed) for b in plan.buffers],
        "kernels": [(k.name, k.args, sorted(k.written)) for k in plan.kernels],
        "source": rendered.source,
        "hazards": rendered.hazards,
        "verdicts": _verdicts(context),
    }
    DiskCache.current().write(key, zlib.compress(json.dumps(entry, default=int).encode(), level=1))


def recall(key: str, context: Context) -> Rendered | None:
    """What was kept under `key`, with an outline in place of the plan."""
    # The key has our source as it first was, and an edited module may since have been reloaded.
    if (stored := DiskCache.current().read(key)) is None or our_source_was_edited():
        return None
    entry = json.loads(zlib.decompress(stored))
    if not entry["verdicts"].items() <= _verdicts(context).items():
        return None
    buffers = [Storage(getattr(dtypes, dtype), *rest) for dtype, *rest in entry["buffers"]]
    kernels = [
        _Outline(name, (), (), tuple(args), written=frozenset(written))
        for name, args, written in entry["kernels"]
    ]
    hazards = tuple(Hazard(*hazard) for hazard in entry["hazards"])
    return Rendered(Plan(tuple(buffers), tuple(kernels)), entry["source"], hazards)


def _verdicts(context: Context) -> dict[str, str]:
    """The verdicts of past searches. A plan that may rest on them holds only while they all do."""
    found = {}
    for path in verdict_folder().glob("*") if context.opt >= 2 else ():
        with contextlib.suppress(OSError):
            found[path.name] = path.read_bytes().hex()
    return found

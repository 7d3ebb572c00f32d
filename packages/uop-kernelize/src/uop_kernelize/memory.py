"""Give temporaries their storage. One that is no longer needed passes its storage on."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from uop_ir import DType, Kernel, Plan
from uop_kernelize.nests.blocks import Blocks

# Only this many of the latest idle temporaries are considered; older ones have left the cache.
RECENT = 64


def plan_memory(kernels: list[Kernel], blocks: Blocks) -> Plan:
    """The plan for kernels whose args number blocks."""
    buffers = [storage for storage in blocks.storage if storage.slot is not None]
    callers = len(buffers)
    place = {k: k for k in range(callers)}
    last_use = {block: k for k, kernel in enumerate(kernels) for block in kernel.args}
    idle: dict[DType, list[int]] = defaultdict(list)

    def claim(block: int) -> int:
        wanted = blocks.storage[block]
        recent = [] if wanted.zeroed else idle[wanted.dtype][: -RECENT - 1 : -1]
        near = [k for k in recent if wanted.size <= 2 * buffers[k].size <= 8 * wanted.size]
        if not near:
            buffers.append(wanted)
            return len(buffers) - 1
        best = min(near, key=lambda k: abs(buffers[k].size - wanted.size))
        idle[wanted.dtype].remove(best)
        buffers[best] = replace(buffers[best], size=max(buffers[best].size, wanted.size))
        return best

    placed = []
    for k, kernel in enumerate(kernels):
        place |= {block: claim(block) for block in kernel.args if block not in place}
        placed.append(replace(kernel, args=tuple(place[block] for block in kernel.args)))
        for block in kernel.args:
            if block >= callers and last_use[block] == k:
                idle[blocks.storage[block].dtype].append(place[block])
    return Plan(tuple(buffers), tuple(placed))

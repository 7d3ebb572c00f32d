"""The two roofs of a roofline, measured with kernels from our own stages at their best settings."""

from __future__ import annotations

import functools
import time
from typing import Any

import numpy as np

from uop_ir.driver.pipeline import compile
from uop_ir.driver.profiling import aligned_copy
from uop_ir.dtype import dtypes
from uop_ir.errors import UopError
from uop_ir.graph import Graph
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.swap.config import KINDS, options

SIDE = 768  # of the matrix product: large enough to hide its packing, and a multiple of any tile
STREAM = 1 << 24  # elements: 64 MiB read and 64 MiB written, which few caches hold
LEAST_RUNS, SECONDS = 4, 0.15


@functools.cache
def measure_roofs(threads: int) -> dict[str, float] | None:
    """Operations and bytes a second, or None where our stages cannot run."""
    a, b = (UOp.param(k, dtypes.f32, (SIDE, SIDE)) for k in range(2))
    left = a.permute((1, 0)).reshape((SIDE, SIDE, 1)).expand((SIDE,) * 3)
    right = b.reshape((SIDE, 1, SIDE)).expand((SIDE,) * 3)
    x = UOp.param(0, dtypes.f32, (STREAM,))
    ours: dict[str, Any] = dict.fromkeys(KINDS, "default")
    try:
        with options(**ours, numerics="fast", opt=1, threads=threads, debug=0):
            product = _best_seconds(Graph.of([a, b], [(left * right).reduce(Op.ADD)]))
            stream = _best_seconds(Graph.of([x], [x + 1]))
    except (UopError, MemoryError):
        return None
    return {"flops": 2 * SIDE**3 / product, "bytes": 2 * 4 * STREAM / stream}


def _best_seconds(graph: Graph) -> float:
    compiled = compile(graph)
    arrays = [aligned_copy(np.broadcast_to(np.float32(1), b.shape)) for b in graph.buffers]
    times: list[float] = []
    while len(times) < LEAST_RUNS or sum(times) < SECONDS:
        start = time.perf_counter()
        compiled.program.run(arrays)
        times.append(time.perf_counter() - start)
    return min(times)

"""What the schedules assume of a CPU, beyond what its `Target` says.

A constant in this folder that is called *fitted* was set by timing the workloads of
`benchmarks/compare.py` on two cores with AVX2. The others follow from the reason beside them.
"""

from __future__ import annotations

from uop_ir import Context, Op, Target, UOp
from uop_kernelize.fusion.budget import Budget

# Handing work to the pool takes about a microsecond, and moves its data between cores' caches. So
# less work than this, in cycles, stays on one thread, and no task is smaller than that. Fitted.
MIN_PARALLEL_CYCLES, MIN_TASK_CYCLES = 20_000, 4_000
# The pool has at most this many threads, and more tasks would only cost more to share out.
MAX_TASKS = 256
# About how many scalar cycles of work one vector cycle does: the f32 lanes of AVX2.
VECTOR_SPEEDUP = 8
# The share of a cache that a kernel plans to fill. The rest is for the stack and for streams.
USABLE_CACHE = 0.75
# Whatever can change a result, such as the order of a sum, is chosen as if for this many cores.
NOMINAL_CORES = 2


def l1_room(target: Target) -> int:
    return int(target.l1_bytes * USABLE_CACHE)


def l2_room(target: Target) -> int:
    return int(target.l2_bytes * USABLE_CACHE)


def is_tuned(context: Context) -> bool:
    """Whether nests get more than plain loops. Portable C has no vectors, so it stays short."""
    return context.opt > 0 and context.target.vector_bytes > 0


def budget_for(context: Context) -> Budget:
    near, far = l1_room(context.target), l2_room(context.target)
    return Budget(near, far, MIN_PARALLEL_CYCLES, VECTOR_SPEEDUP, is_tuned(context))


def lanes_for(count: int, target: Target, itemsize: int = 4) -> int:
    """The most lanes that a register has and `count` elements fill: a power of two."""
    return max(min(target.vector_bytes // itemsize, 1 << count.bit_length() - 1), 1)


def tasks_for(cycles: float) -> int:
    """How many tasks to cut this much work into."""
    return 1 if cycles < MIN_PARALLEL_CYCLES else min(int(cycles // MIN_TASK_CYCLES), MAX_TASKS)


def is_worth_prefetching(block: UOp, target: Target) -> bool:
    """Whether a block is too large to be in the L2 cache already, and the target takes hints."""
    large = block.op is Op.BUFFER and block.size * block.dtype.itemsize > 2 * l2_room(target)
    return large and Op.PREFETCH in target.ops


def may_be_cold(block: UOp, target: Target) -> bool:
    """Whether a block could be one of many weights, each of which pushes the others out of L2."""
    large = block.op is Op.BUFFER and block.size * block.dtype.itemsize > l2_room(target) // 4
    return large and Op.PREFETCH in target.ops

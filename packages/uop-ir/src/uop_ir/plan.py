"""`Plan`: a program as a list of kernels, and the memory that they work on.

A kernel's body is a list of statements over scalars, which run in order:

    STORE(SHRINK(memory, offset), value)    writes one element
    END(statement..., RANGE(count))         a loop; `count` may depend on the loops around it
    CHECK(condition)                        notes its fault code if false, and carries on
    PREFETCH(SHRINK(memory, offset))        a hint, met only by a target that lists it

There are no versions here: a LOAD(SHRINK(memory, offset)) reads what the memory holds when its
statement runs. Memory is a BUFFER, whose slot is its place in the kernel's `params`, or an ALLOC:
scratch that holds nothing until it is written, and is private to one iteration of a THREAD loop.
No op in a kernel faults, and no access is out of range. One RANGE may serve several loops, one
after another.

A loop's kind is a promise that a renderer may use or ignore:

    UNROLL   the count is a small constant
    VECTOR   the count is a constant power of two, and the statements are stores and checks
    THREAD   the count is a constant, and the loop is a statement of the body itself
    PARALLEL a hand-written thread loop: any count, and inside any loop but another of threads

In the last three, no iteration reads what another writes, and two that write one element write the
same value. A PARALLEL loop is met only by a target that has `parallel_loops`; for the others the
driver makes it a THREAD loop or a plain one. Its scratch is private too.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from uop_ir.dtype import DType
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import toposort

# "A small constant": unrolling more than this makes source that takes minutes to compile.
MAX_UNROLL = 1024


@dataclass(frozen=True)
class Storage:
    """A block of memory: the caller's buffer in `slot`, or a temporary if that is None.

    A temporary starts each run as zeros if `zeroed`, and otherwise holds nothing until written.
    """

    dtype: DType
    size: int
    slot: int | None = None
    zeroed: bool = False


@dataclass(frozen=True)
class Note:
    """What a kernel is for. It helps people and profilers, and changes no result.

    `ops` names its source ops, `nodes` are the graph's nodes that it computes, and `reasons` say
    why some of those are stored. `unscheduled`, if given, makes a kernel of plain loops for the
    same work, to be read beside this one. `schedules` has a line for each of its nests, with the
    schedule that it was given.
    """

    ops: str = ""
    flops: int = 0
    nodes: tuple[UOp, ...] = ()
    reasons: tuple[tuple[UOp, str], ...] = ()
    unscheduled: Callable[[], Kernel] | None = None
    schedules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Kernel:
    """Statements over `params`. In a plan, param k is bound to `plan.buffers[args[k]]`.

    The args differ from each other, and each is at least as large as its param. Kernels with
    equal `params` and `body` can share one function.
    """

    name: str
    params: tuple[UOp, ...]
    body: tuple[UOp, ...]
    args: tuple[int, ...] = ()
    note: Note = field(default=Note(), compare=False)

    @cached_property
    def written(self) -> frozenset[int]:
        """The positions of the params that the body stores into."""
        statements = toposort(self.body, lambda u: u.src[:-1] if u.op is Op.END else ())
        targets = (u.memory for u in statements if u.op is Op.STORE)
        return frozenset(memory.arg for memory in targets if memory.op is Op.BUFFER)


@dataclass(frozen=True)
class Plan:
    """Kernels to run in order. `buffers` has the graph's, in order, and then the temporaries."""

    buffers: tuple[Storage, ...]
    kernels: tuple[Kernel, ...]

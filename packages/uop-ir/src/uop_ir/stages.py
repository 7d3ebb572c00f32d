"""The seven stages: what each is given, and what it must return.

A stage is any callable with the signature below. It may carry these attributes:

    api_version   the version of these contracts that it was written for (default: 1)
    ops           the ops that it takes beyond the core; the driver lowers the others for it
    dtypes        those of i8, i16 and u16 that it takes; unless it takes all three, it meets none
    target        on a renderer, a function from a `Context` to the `Target` that it can take
    export        on a renderer that can write a program out for use without Python: see `ports.py`
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

from numpy.typing import NDArray

from uop_ir.graph import Graph
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.plan import Plan

API_VERSION = 1

Numerics = Literal["exact", "fast"]
WorkT = TypeVar("WorkT", contravariant=True)
ScheduleT = TypeVar("ScheduleT", covariant=True)


@dataclass(frozen=True)
class Target:
    """The machine, as a renderer offers it. The defaults are scalar loops on one thread.

    `vector_bytes` is the size of a vector register (0 for none) and `registers` their number.
    `ops` are those beyond the core that a kernel may hold. `cores` is how many the machine has,
    however many threads will run; it may shape the work, but never changes a result.

    The rest describe one core, and default to what is usual: the sizes of its data caches and of
    their lines, how many multiply-adds or loads it can start in a cycle (`ports`), and the cycles
    that a multiply-add takes (`latency`).
    """

    vector_bytes: int = 0
    registers: int = 16
    threads: bool = False
    ops: frozenset[Op] = frozenset()
    cores: int = 2
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    line_bytes: int = 64
    ports: int = 2
    latency: int = 4
    parallel_loops: bool = False  # whether it takes the PARALLEL loops of `plan.py`


@dataclass(frozen=True)
class Context:
    """The settings that every stage is given.

    With `portable`, the source is to be one file of standard C that needs no runtime.

    `fuse_reduce` says whether a reduction may share a kernel with what reads it: always, never, or
    as a function of the two nodes answers. None leaves that to the kernelizer.
    """

    numerics: Numerics = "exact"
    opt: int = 1
    target: Target = Target()
    threads: int = 1
    portable: bool = False
    fuse_reduce: bool | Callable[[UOp, UOp], bool] | None = None


class Autodiff(Protocol):
    def __call__(self, y: UOp, xs: Sequence[UOp], context: Context, /) -> Sequence[UOp]:
        """The gradient of the scalar `y` with respect to each of `xs`, in that one's shape."""


class Expander(Protocol):
    def __call__(self, name: str, operands: Sequence[UOp], context: Context, /) -> UOp | None:
        """The sugar or math op `name`, built of simpler ops; None leaves it to ours."""


class Simplifier(Protocol):
    def __call__(self, roots: Sequence[UOp], context: Context, /) -> Sequence[UOp]:
        """For each root, a node with the same bits on every input where the root does not fault."""


class Kernelizer(Protocol):
    def __call__(self, graph: Graph, context: Context, /) -> Plan:
        """A plan that leaves the buffers, and fails the checks, as the graph does."""


class Scheduler(Protocol[WorkT, ScheduleT]):
    def __call__(self, work: WorkT, context: Context, /) -> ScheduleT | None:
        """How the loops of one nest are to run; None leaves it to ours.

        The kernelizer calls this, and so defines both types: see `uop_kernelize.Work`.
        """


class Renderer(Protocol):
    def __call__(self, plan: Plan, context: Context, /) -> str:
        """Source code for the plan, in the form that the runtime takes."""


class Program(Protocol):
    def run(self, buffers: Sequence[NDArray[Any]], start: int = 0, stop: int | None = None) -> int:
        """Run `plan.kernels[start:stop]` on the caller's buffers: contiguous, in slot order.

        Returns the lowest code among the checks that failed, or -1. Temporaries keep their
        contents from one call to the next on the same thread, unless `start` is 0.
        """


class Runtime(Protocol):
    def __call__(self, plan: Plan, source: str, context: Context, /) -> Program:
        """The plan's source, made ready to run."""

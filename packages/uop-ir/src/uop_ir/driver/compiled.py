"""`Compiled`: a program that is ready to run, with everything that it was made from."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uop_ir.dtype import dtypes
from uop_ir.errors import FaultError
from uop_ir.graph import Graph
from uop_ir.ops import Hazard
from uop_ir.plan import Kernel, Plan
from uop_ir.stages import Context, Program
from uop_ir.swap.config import Settings
from uop_ir.swap.verify import broke
from uop_ir.work import count_flops

# Each is called before every run, on any thread, with the program and its buffers.
OBSERVERS: list[Callable[[Compiled, Sequence[NDArray[Any]]], None]] = []


def assert_hazard(position: int) -> Hazard:
    return Hazard("assert", f"assert failed: root {position} of the graph")


def _zeros_and_ones(array: NDArray[Any]) -> NDArray[Any]:
    """Kernels count on a bool being stored as 0 or 1, and other libraries store True as 255."""
    is_bool = isinstance(array, np.ndarray) and array.dtype == bool  # if not, the runtime says so
    if is_bool and array.view(np.uint8).max(initial=0) > 1:
        array = array if array.flags.writeable else array.copy()
        np.not_equal(array.view(np.uint8), 0, out=array)
    return array


class KernelTime(NamedTuple):
    """How long one kernel took. It prints as a line of a table."""

    kernel: Kernel
    seconds: float

    @property
    def gflops(self) -> float:
        """Billions of float ops a second: by the kernel's note, or else by its loops."""
        flops = self.kernel.note.flops or count_flops(self.kernel.body) or 0
        return flops / self.seconds / 1e9 if self.seconds else 0.0

    def __str__(self) -> str:
        figures = f"{self.seconds * 1e3:9.3f} ms {self.gflops:8.2f} GFLOP/s"
        return f"{self.kernel.name:<24} {figures}  {self.kernel.note.ops}".rstrip()


class PlanOnDemand(NamedTuple):
    """A plan from the disk cache: its outline, and how to make the whole of it again."""

    outline: Plan
    make: Callable[[], Plan]


class _PlanField:
    """The field `Compiled.plan`. It may be given a `PlanOnDemand`, and always reads as a `Plan`."""

    def __set__(self, compiled: Compiled, plan: Plan | PlanOnDemand) -> None:
        vars(compiled)["plan"] = plan

    def __get__(self, compiled: Compiled | None, owner: type) -> Plan:
        if compiled is None:
            raise AttributeError("only an instance has a plan")
        plan: Plan | PlanOnDemand = vars(compiled)["plan"]
        if isinstance(plan, PlanOnDemand):
            plan = vars(compiled)["plan"] = plan.make()
        return plan


@dataclass(frozen=True, eq=False, repr=False)
class Compiled:
    """What `compile` made of `graph`. A fault code is an index into `hazards`.

    `constants` hold the graph's ARRAY leaves, for which the plan has buffers after the graph's own.
    """

    graph: Graph
    plan: Plan  # read through `_PlanField`
    source: str
    program: Program
    context: Context
    hazards: tuple[Hazard, ...]
    constants: tuple[NDArray[Any], ...] = ()
    debug: int = 0
    _runtime: str = "the runtime"
    _settings: Settings | None = None

    def __repr__(self) -> str:
        return f"<Compiled {self.kernel_count} kernels, {self.context.numerics}>"

    @property
    def kernel_count(self) -> int:
        """`len(plan.kernels)`, without making a plan again that came from the disk cache."""
        plan = vars(self)["plan"]
        return len((plan.outline if isinstance(plan, PlanOnDemand) else plan).kernels)

    def run(self, buffers: Sequence[NDArray[Any]]) -> None:
        """Run on the caller's arrays, in place: one for each of the graph's buffers, contiguous.

        Raises `FaultError` if a check fails. For an assert, its `code` is the assert's position
        among the graph's roots, as it is from the interpreter. If this was compiled with UOP_DEBUG
        at 2 or more, each kernel's time is printed.
        """
        if OBSERVERS:
            for observe in tuple(OBSERVERS):
                observe(self, buffers)
        if self.debug >= 2:
            for number, timing in enumerate(self.profile(buffers)):
                print(f"{number:4} {timing}", file=sys.stderr)
            return
        arrays = buffers if len(buffers) == self._plain_count else self._all(buffers)
        if (code := self.program.run(arrays)) != -1:
            raise self._fault(code)

    def profile(self, buffers: Sequence[NDArray[Any]], repeats: int = 1) -> list[KernelTime]:
        """Like `run`, `repeats` times over, but a kernel at a time. Gives the best time of each."""
        if repeats < 1:
            raise ValueError(f"repeats is {repeats}; it must be 1 or more")
        arrays, best = self._all(buffers), [math.inf] * len(self.plan.kernels)
        for _ in range(repeats):
            codes = set()
            for k in range(len(best)):
                start = time.perf_counter()
                codes.add(self.program.run(arrays, k, k + 1))
                best[k] = min(best[k], time.perf_counter() - start)
            if failed := codes - {-1}:
                raise self._fault(min(failed))
        return [KernelTime(*pair) for pair in zip(self.plan.kernels, best, strict=True)]

    def _all(self, buffers: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        if len(buffers) != len(self.graph.buffers):
            raise ValueError(f"expected {len(self.graph.buffers)} buffers, found {len(buffers)}")
        if self._bool_slots:
            buffers = [
                _zeros_and_ones(x) if k in self._bool_slots else x for k, x in enumerate(buffers)
            ]
        return [*buffers, *self.constants] if self.constants else buffers

    @cached_property
    def _plain_count(self) -> int | None:
        """The number of buffers, if `_all` has nothing to do but count them."""
        return None if self._bool_slots or self.constants else len(self.graph.buffers)

    @cached_property
    def _bool_slots(self) -> set[int]:
        return {k for k, buffer in enumerate(self.graph.buffers) if buffer.dtype is dtypes.bool}

    def _fault(self, code: int) -> FaultError:
        if code not in range(len(self.hazards)):
            raise broke(self._runtime, "`run` returns -1 or the code of a failed check", repr(code))
        hazard = self.hazards[code]
        if hazard.kind == "assert":
            positions = range(len(self.graph.roots))
            code = next((k for k in positions if assert_hazard(k) == hazard), code)
        return FaultError(hazard.message, code, hazard.kind)


# Inside the class, `dataclass` would take this for the default of the field.
setattr(Compiled, "plan", _PlanField())  # noqa: B010

"""The records of one form, and which plan serves each.

The first gets a plan of its own. When another comes soon after, the sizes that differ are taken to
be changing, and a padded plan is made that serves many. Both kinds give the same bits, so the
choice only trades compiles for speed: a shape that keeps coming back gets its own plan after all.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from uop_tensor.engine.executable import FAULTS, Executable
from uop_tensor.engine.loans import Loan, Overwrites
from uop_tensor.engine.memory import Block
from uop_tensor.engine.sizes.form import Numbers
from uop_tensor.engine.sizes.pattern import Pattern
from uop_tensor.engine.sizes.plan import PaddedPlan, boxes
from uop_tensor.engine.sizes.rules import NoRuleError
from uop_tensor.engine.value import Value, Walk

# A shape counts as fixed after this many calls. The number doubles with every few shapes that get
# a plan of their own, so that their compiles grow only with the logarithm of the calls.
STEADY_CALLS, PLANS_PER_DOUBLING = 8, 4
# It must also have had one in this many of the calls since it first came.
STEADY_SHARE = 8
MOST_PLANS = 32  # padded ones, for one form
# Past this many bytes in one operand or result, memory matters more than a compile.
LARGEST_PADDED = 1 << 30


class Family:
    def __init__(self, numbers: Numbers, overwrites: Overwrites) -> None:
        self.pattern, self.overwrites = Pattern(numbers), overwrites
        self.plans: list[tuple[PaddedPlan, Executable]] = []  # the newest first
        self.steps: weakref.WeakValueDictionary[bytes, Step] = weakref.WeakValueDictionary()
        self.latest: Step | None = None
        self.padded_calls = self.own_plans = 0

    @property
    def steady_calls(self) -> int:
        return STEADY_CALLS << self.own_plans // PLANS_PER_DOUBLING

    def step_for(self, walk: Walk, operands: Sequence[Value], numbers: Numbers) -> Step:
        if (step := self.steps.get(key := numbers.tobytes())) is None:
            step = self.steps[key] = self.latest = self._new_step(walk, operands, numbers)
        return step

    def own_plan(self, walk: Walk, operands: Sequence[Value]) -> Executable:
        self.own_plans += 1
        return Executable.of(walk, operands, self.overwrites)

    def _new_step(self, walk: Walk, operands: Sequence[Value], numbers: Numbers) -> Step:
        serving = [(p, e, v) for p, e in self.plans if (v := p.values_in(numbers)) is not None]
        if serving:
            return PaddedStep(self, walk, operands, *min(serving, key=lambda x: x[0].bytes))
        if self.latest is None or self.latest.calls >= self.steady_calls:
            return self.own_plan(walk, operands)
        pattern = self.pattern = self.pattern.widened(numbers)
        earlier = self.plans[0][0].capacities if self.plans else {}
        try:
            plan = PaddedPlan(walk, operands, pattern, numbers, earlier)
        except NoRuleError:
            return Executable.of(walk, operands, self.overwrites)
        values = plan.values_in(numbers)
        if values is None or plan.bytes > LARGEST_PADDED:
            return Executable.of(walk, operands, self.overwrites)
        over = [(y, x) for y, x in self.overwrites if plan.outputs[y].shape == plan.inputs[x].shape]
        executable = Executable(plan.inputs, plan.outputs, overwrites=tuple(over))
        self.plans = [(plan, executable), *self.plans[: MOST_PLANS - 1]]
        return PaddedStep(self, walk, operands, plan, executable, values)


class PaddedStep:
    """Stands in for the `Executable` of one record, and runs a padded plan."""

    def __init__(
        self,
        family: Family,
        walk: Walk,
        operands: Sequence[Value],
        plan: PaddedPlan,
        executable: Executable,
        values: Numbers,
    ) -> None:
        self.family, self.executable, self.values = family, executable, values
        self.inputs, self.outputs = boxes(operands, plan.inputs), boxes(walk.roots, plan.outputs)
        self.make_own: Callable[[], Executable] = functools.partial(
            family.own_plan, *walk.without_data(operands)
        )
        self.own: Executable | None = None
        self.calls, self.first_call = 0, family.padded_calls

    def __call__(
        self, arrays: list[NDArray[Any]], debug: int, started: float, loan: Loan | None = None
    ) -> list[Block]:
        self.calls += 1
        if self.own is None and not self._is_steady():
            try:
                return self._run_padded(arrays, debug, started, loan)
            except FAULTS:
                pass  # The record's own plan will fail too, and its message has the true sizes.
        self.own = self.own or self.make_own()
        if loan:
            loan.trim = list
        return self.own(arrays, debug, started, loan)

    def _is_steady(self) -> bool:
        since = self.family.padded_calls - self.first_call
        return self.calls > self.family.steady_calls and self.calls * STEADY_SHARE > since

    def _run_padded(
        self, arrays: list[NDArray[Any]], debug: int, started: float, loan: Loan | None
    ) -> list[Block]:
        self.family.padded_calls += 1
        arrays = [*arrays, self.values]
        held = [box.padded(arrays[box.k]) for box in self.inputs]
        for box, block in zip(self.inputs, held, strict=True):
            arrays[box.k] = block.array
        if loan:
            loan.trim = self._trimmed
            for box in self.outputs:
                loan.lent.pop(box.k, None)  # its block has no room for the padding
        return self._trimmed(self.executable(arrays, debug, started, loan))

    def _trimmed(self, padded: list[Block]) -> list[Block]:
        blocks = padded.copy()
        for box in self.outputs:
            blocks[box.k] = box.trimmed(blocks[box.k])
        return blocks


Step = Executable | PaddedStep

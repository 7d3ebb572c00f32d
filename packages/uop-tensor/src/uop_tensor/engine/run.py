"""From a record to numbers: find or compile its plan, and run that."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

import uop_ir
from uop_tensor.engine.cache import Cache, StructureCache
from uop_tensor.engine.executable import Executable
from uop_tensor.engine.memory import Block, scalar_block
from uop_tensor.engine.sizes.family import Family, Step
from uop_tensor.engine.sizes.form import split_record
from uop_tensor.engine.value import Value, Walk
from uop_tensor.errors import JitError

if TYPE_CHECKING:
    from uop_ir import Settings

steps: StructureCache[Step] = StructureCache(256)
families: Cache[Family] = Cache(256)


def find_step(walk: Walk, settings: Settings) -> tuple[Step, list[Value]]:
    return steps.find(walk, settings, lambda operands: _new_step(walk, operands, settings))


def _new_step(walk: Walk, operands: Sequence[Value], settings: Settings) -> Step:
    # Whoever studies a plan, or schedules one, wants to see the true sizes in it.
    if uop_ir.wants_origins() or settings.scheduler != "default":
        return Executable.of(walk, operands)
    form, numbers = split_record(walk, operands)
    family = families.get((form, settings)) or families.put((form, settings), Family(numbers))
    return family.step_for(walk, operands, numbers)


def array_of(value: Value) -> NDArray[Any]:
    if value.block is not None:
        return value.block.array
    if value.number is not None:
        return scalar_block(value.number, value.type[0]).array
    raise JitError(
        "this tensor has no value, because it depends on the inputs of a function under `jit`. "
        "Return it from that function, and call item(), numpy() or bool() on the result"
    )


def compute(roots: Sequence[Value]) -> list[Block]:
    """The data of `roots`, from one plan. No value is changed."""
    if not roots:
        return []
    started, settings, walk = perf_counter(), uop_ir.settings(quick=True), Walk(roots)
    arrays = [x.block.array if x.block else array_of(x) for x in walk.inputs]
    step, operands = find_step(walk, settings)
    arrays += map(array_of, operands[len(arrays) :])
    return step(arrays, settings.debug, started)

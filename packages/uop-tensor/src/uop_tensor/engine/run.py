"""From a record to numbers: find or compile its plan, and run that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

import uop_ir
from uop_tensor.engine.cache import Cache, StructureCache
from uop_tensor.engine.executable import Executable
from uop_tensor.engine.handle import Pending, state
from uop_tensor.engine.holders import Updates, held, overwrites
from uop_tensor.engine.interrupts import finish
from uop_tensor.engine.loans import Loan, Overwrites, await_loans, open_loans
from uop_tensor.engine.memory import Block, scalar_block
from uop_tensor.engine.sizes.family import Family, Step
from uop_tensor.engine.sizes.form import split_record
from uop_tensor.engine.value import Value, Walk
from uop_tensor.errors import JitError

if TYPE_CHECKING:
    from uop_ir import Settings

steps: StructureCache[Step] = StructureCache(256)
families: Cache[Family] = Cache(256)


def find_step(walk: Walk, settings: Settings, over: Overwrites = ()) -> tuple[Step, list[Value]]:
    return steps.find(walk, (settings, over), lambda xs: _new_step(walk, xs, settings, over))


def _new_step(walk: Walk, operands: Sequence[Value], settings: Settings, over: Overwrites) -> Step:
    # Whoever studies a plan, or schedules one, wants to see the true sizes in it.
    if uop_ir.wants_origins() or settings.scheduler != "default":
        return Executable.of(walk, operands, over)
    form, numbers = split_record(walk, operands)
    key = (form, settings, over)
    family = families.get(key) or families.put(key, Family(numbers, over))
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


def compute(
    roots: Sequence[Value],
    updates: Updates = (),
    pending: Sequence[Pending] = (),
    then: Sequence[Callable[[], object]] = (),
) -> None:
    """Turn `roots` into data with one plan, and `then` make the changes that rest on it.

    Those changes must drop the values that `updates` and `pending` replace, since the plan may
    have written over them.
    """
    if not roots:
        finish(then)
        return
    started, settings, walk = perf_counter(), uop_ir.settings(quick=True), _settled_walk(roots)
    over = overwrites(walk, updates, pending)
    step, operands = find_step(walk, settings, over)

    def fill(blocks: list[Block]) -> None:
        for root, block in zip(roots, blocks, strict=True):
            root.fill(block)

    def run(loan: Loan | None) -> list[Block]:
        if loan:
            kept = held(walk, updates, pending, [operands, loan.offered])
            for (result, _), value in zip(over, loan.offered, strict=True):
                if value not in kept:
                    loan.take(value, result)
        arrays = [x.block.array if x.block else array_of(x) for x in operands]
        return step(arrays, settings.debug, started, loan)

    if over and not state.symbolic:
        Loan([operands[k] for _, k in over]).run(run, fill, then)
    else:
        fill(run(None))
        finish(then)


def _settled_walk(roots: Sequence[Value]) -> Walk:
    """A walk whose inputs all have data, which no other thread is writing over."""
    while True:
        closed, walk = Loan.closed, Walk(roots)
        if open_loans:
            await_loans(walk.inputs)
        # Another thread may have made one of its values by overwriting one of its inputs.
        if closed == Loan.closed or not any(x.block for x in walk.edges):
            for placeholder in [x for x in walk.inputs if x.block is None]:
                array_of(placeholder)  # which raises
            return walk

"""Reading, assigning and stepping, each all or nothing.

An assignment takes effect at once, but its value is computed with the thread's next plan. So state
that nobody reads, such as running statistics, shares the step's work and never piles up. If that
plan fails, the updates that belong to the step are taken back.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from numpy.typing import NDArray

from uop_tensor.engine import random
from uop_tensor.engine.handle import expect_tensor, rebind, state, value_of
from uop_tensor.engine.run import compute
from uop_tensor.engine.value import Value

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

R = TypeVar("R")

MOST_ASSIGNS = 4  # to one tensor in one step, before they are computed without being asked for
MOST_PENDING = 4096
_FAULTS = (IndexError, ZeroDivisionError, ValueError)


class Pending(NamedTuple):
    """`target` was `old`, and is now the lazy `new`.

    After a failure, a "state" update is always taken back, an "assign" only if it cannot be
    computed. One of kind "soon" changed no value, and is left to raise when it is read.
    """

    target: weakref.ref[Tensor]
    old: Value
    new: Value
    kind: Literal["assign", "state", "soon"]
    epoch: int


def realize(values: Sequence[Value], updates: Sequence[tuple[Tensor, Value]] = ()) -> None:
    """Compute `values`, the `updates` and all that is pending as one plan; then assign."""
    _run([*[new for _, new in updates], *values], state.pending, updates)
    if state.pending:
        state.pending, state.assigned = [], {}
    state.draws.clear()
    state.tick = state.tick[0] + 1, state.tick[1]


def catch_up(values: Sequence[Value], due: Callable[[Pending], bool]) -> None:
    """Compute what has waited too long. The step under way can still be taken back."""
    chosen = [p for p in state.pending if due(p)]
    _run(list(values), chosen, ())
    state.pending = [p for p in state.pending if not due(p)]
    for p in chosen:
        state.assigned.pop(id(p.target()), None)


def _run(
    wanted: list[Value], pending: list[Pending], updates: Sequence[tuple[Tensor, Value]]
) -> None:
    wanted += [p.new for p in pending if (t := p.target()) is not None and t._value is p.new]
    roots = list({x: None for x in wanted if x.block is None})
    if roots and (updates or any(p.kind == "assign" and p.epoch == state.epoch for p in pending)):
        # The loss comes almost free with the step. Left lazy, it would hold the old weights.
        loss, state.loss = state.loss(), lambda: None
        if loss is not None and loss.block is None and loss not in roots:
            roots.append(loss)
    try:
        blocks = compute(roots)
    except BaseException as error:
        _take_back(isinstance(error, _FAULTS))
        raise
    for root, block in zip(roots, blocks, strict=True):
        root.fill(block)
    for target, new in updates:
        rebind(target, new)
    # Last, since what history is worth keeping depends on which parameters have moved on.
    for root in roots:
        root.trim_history()


def _take_back(faulted: bool) -> None:
    pending, state.pending, state.assigned = state.pending, [], {}
    state.loss = lambda: None
    if faulted:
        state.last_fault, state.tick = state.tick[0], (state.tick[0] + 1, state.tick[1])
    random.take_back()
    assigns = [p for p in pending if p.kind == "assign"]
    undone = [p for p in pending if p.kind == "state"]
    for epoch in sorted({p.epoch for p in assigns}) if faulted else ():
        roots = [p.new for p in assigns if p.epoch == epoch and p.new.block is None]
        try:
            for root, block in zip(roots, compute(roots), strict=True):
                root.fill(block)
                root.trim_history()
        except _FAULTS:
            undone += [p for p in assigns if p.epoch >= epoch]
            break
    before: dict[Value, Value] = {}
    for p in undone:
        before[p.new] = before.get(p.old, p.old)
    for p in undone:
        if (target := p.target()) is not None and target._value is p.new:
            rebind(target, before[p.new])


def has_failed(value: Value) -> bool:
    """Whether `value` is left over from a step that failed, and can never be computed."""
    if value.block is not None or state.symbolic or value.tick[0] > state.last_fault:
        return False
    try:
        value.fill(compute([value])[0])
    except _FAULTS:
        return True
    value.trim_history()
    return False


def read(tensor: Tensor, use: Callable[[NDArray[Any]], R]) -> R:
    """`use(the tensor's data)`. Until that returns, no other thread can recycle the memory."""
    value = value_of(tensor)
    if value.block is None:
        if state.symbolic:  # only a constant has a value here; for any other this raises
            value.fill(compute([value])[0])
        else:
            realize([value])
    assert value.block is not None
    return use(value.block.array.reshape(value.type[1]))


def fitted(target: Tensor, new: Tensor) -> Value:
    """The value of `new`, in the type of `target`."""
    value = value_of(new)
    if value.type == target._value.type:
        return value
    if new.shape != target.shape:
        raise ValueError(f"assign: the tensor has shape {target.shape}, the value {new.shape}")
    return value_of(new.cast(target.dtype))


def assign(target: Tensor, new: Tensor, kind: Literal["assign", "state"] = "assign") -> None:
    value = fitted(target, new)
    if state.symbolic or value.block is not None:
        rebind(target, value)
        return
    epoch, count = state.assigned.get(id(target), (state.epoch, 0))
    if epoch != state.epoch or count >= MOST_ASSIGNS:
        catch_up((), lambda p: p.kind == kind and p.epoch <= epoch)
        count = 0
    elif len(state.pending) >= MOST_PENDING:
        realize(())
    old, now = target._value, rebind(target, value)
    state.assigned[id(target)] = (state.epoch, count + 1)
    _schedule(Pending(weakref.ref(target), old, now, kind, state.epoch))


def _schedule(update: Pending) -> None:
    update.new.depth, update.new.rounds = 1, 0  # it will be data soon, so no chain grows through it
    state.pending.append(update)


def realize_soon(tensor: Tensor) -> None:
    """Have the next plan compute `tensor` too, if it is still there by then."""
    value = tensor._value
    if value.block is None and not state.symbolic:
        if len(state.pending) >= MOST_PENDING:
            realize(())
        _schedule(Pending(weakref.ref(tensor), value, value, "soon", state.epoch))


def defer(target: Tensor, new: Tensor) -> None:
    """Update state that belongs to the current step, and is taken back if that fails."""
    assign(target, new, "state")


def commit(updates: Iterable[tuple[Tensor, Tensor]], extra: Iterable[Tensor] = ()) -> None:
    """Compute each (target, new) pair and the `extra` tensors as one plan; then assign."""
    values = [(target, fitted(target, new)) for target, new in updates]
    wanted = [value_of(expect_tensor(x, "each value to realize")) for x in extra]
    if not state.symbolic:
        realize(wanted, values)
        return
    for target, value in values:
        rebind(target, value)
    if state.trace is not None:
        state.trace.wanted += wanted

"""Reading, assigning and stepping, each all or nothing.

An assignment takes effect at once, but its value is computed with the thread's next plan. So state
that nobody reads, such as running statistics, shares the step's work and never piles up.

    model(x)            batch norm assigns its running mean       pending, and lazy
    loss.backward()     a new step begins
    opt.step()          one plan: the updates, all that is pending, and the loss

Tensors are pointed at a plan's results only once it has succeeded. If it fails, it has changed no
memory, and what was pending for the step is taken back.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

from numpy.typing import NDArray

from uop_tensor.engine import random
from uop_tensor.engine.carried import carried
from uop_tensor.engine.executable import FAULTS
from uop_tensor.engine.handle import (
    H,
    Handle,
    Pending,
    expect_tensor,
    point,
    rebind,
    state,
    value_of,
)
from uop_tensor.engine.interrupts import finish
from uop_tensor.engine.loans import await_loans, open_loans
from uop_tensor.engine.modes import no_grad
from uop_tensor.engine.run import compute
from uop_tensor.engine.value import Value, Walk, trim_histories

R = TypeVar("R")
Effect = Callable[[], None]

MOST_ASSIGNS = 4  # to one tensor in one step, before they are computed without being asked for
MOST_PENDING = 4096


def begin_step(loss: Value) -> None:
    """`backward` was called on `loss`."""
    state.step += 1
    state.loss = weakref.ref(loss)


def end_step() -> None:
    """A plan has succeeded, so nothing that came before it can be taken back."""
    state.draws.clear()
    state.last_run = state.clock = state.clock + 1


def realize(
    values: Sequence[Value],
    updates: Sequence[tuple[Handle, Value]] = (),
    effects: Sequence[Effect] = (),
) -> None:
    """Compute `values`, the `updates` and all that is pending as one plan; then assign."""

    def publish() -> None:
        for target, new in updates:
            rebind(target, new)
        state.pending, state.assigned = [], {}
        end_step()
        # Last, since what history is worth keeping depends on which parameters have moved on.
        trim_histories(roots)
        for value in handed_on:
            value.turns = 1

    try:
        roots = _roots([*[new for _, new in updates], *values], state.pending, bool(updates))
        roots += (handed_on := [] if updates else carried(roots))
        compute(roots, updates, state.pending, [publish, *effects])
    except BaseException as error:
        take_back(error)  # which finds nothing to do if `publish` has run
        raise


def catch_up(values: Sequence[Value], due: Callable[[Pending], bool] = lambda _: False) -> None:
    """Compute `values` and the pending updates that are `due`, without ending the step."""
    chosen = [p for p in state.pending if due(p)]

    def publish() -> None:
        trim_histories(roots)
        state.pending = [p for p in state.pending if not due(p)]
        for p in chosen:
            state.assigned.pop(id(p.target()), None)

    try:
        roots = _roots(list(values), chosen, stepping=False)
        compute(roots, (), chosen, [publish])
    except BaseException as error:
        take_back(error)
        raise


def _roots(wanted: list[Value], pending: list[Pending], stepping: bool) -> list[Value]:
    """What a plan must compute for `wanted` and `pending`."""
    if pending:
        wanted += [p.new for p in pending if (t := p.target()) is not None and t._value is p.new]
        # A step may also be written by hand, as `p.assign(p - lr * p.grad)`.
        stepping = stepping or any(p.kind == "assign" and p.step == state.step for p in pending)
    roots = list({x: None for x in wanted if x.block is None})
    if roots and stepping:
        # The loss comes almost free with the step. Left lazy, it would hold the old weights.
        loss, state.loss = state.loss(), lambda: None
        if loss is not None and loss.block is None and loss not in roots:
            roots.append(loss)
    if roots and state.to_store:
        roots += _on_the_way(roots)
    return roots


def store_when_computed(tensor: H) -> H:
    """Have the plan that first needs `tensor` keep it, if somebody still holds it by then.

    After `cache = cache.update_slice(...)`, the new cache can thus take the old one's memory.
    """
    if not state.symbolic:
        state.to_store.append(weakref.ref(tensor))
    return tensor


def _on_the_way(roots: list[Value]) -> list[Value]:
    lazy = [x for ref in state.to_store if (x := ref()) is not None and x._value.block is None]
    state.to_store.clear()
    state.to_store.extend(map(weakref.ref, lazy))
    between = Walk(roots).edges.keys() - set(roots) if lazy else ()
    return list({x._value: None for x in lazy if x._value in between})


def take_back(error: BaseException) -> None:
    """Undo the step under way, which `error` has ended."""
    pending = state.pending
    undone = [p for p in pending if p.kind == "state"]
    if isinstance(error, FAULTS):
        state.last_fault = state.last_run = state.clock = state.clock + 1
        undone += _failing([p for p in pending if p.kind == "assign"])
    # A tensor that was updated several times goes back to its value before the first.
    before: dict[Value, Value] = {}
    for p in undone:
        before[p.new] = before.get(p.old, p.old)

    def restore() -> None:
        for p in undone:
            if (target := p.target()) is not None and target._value is p.new:
                rebind(target, before[p.new])
        state.pending, state.assigned, state.loss = [], {}, lambda: None

    finish([restore, random.take_back])


def _failing(assigns: list[Pending]) -> list[Pending]:
    """Compute `assigns` a step at a time. Gives those of the first step that fails, and later."""
    for step in sorted({p.step for p in assigns}):
        roots = [p.new for p in assigns if p.step == step and p.new.block is None]
        try:
            compute(roots)
        except FAULTS:
            return [p for p in assigns if p.step >= step]
        trim_histories(roots)
    return []


def has_failed(value: Value) -> bool:
    """Whether `value` is left over from a step that failed, and can never be computed."""
    if value.block is not None or state.symbolic or value.made_at >= state.last_fault:
        return False
    try:
        compute([value])
    except FAULTS:
        return True
    value.trim_history()
    return False


def read(tensor: Handle, use: Callable[[NDArray[Any]], R]) -> R:
    """`use(the tensor's data)`. Until that returns, no other thread can recycle the memory."""
    value = value_of(tensor)
    if value.block is None:
        if state.symbolic:  # only a constant has a value here; for any other this raises
            compute([value])
        else:
            realize([value])
    if open_loans:
        await_loans([value])
    assert value.block is not None
    return use(value.block.array.reshape(value.type[1]))


def fitted(target: Handle, new: Any) -> Value:
    """The value of `new`, in the type of `target`."""
    value = value_of(new)
    if value.type == target._value.type:
        return value
    dtype, shape = target._value.type
    if new.shape != shape:
        raise ValueError(f"assign: the tensor has shape {shape}, the value {new.shape}")
    return value_of(new.cast(dtype))


def assign(target: Handle, new: Handle, kind: Literal["assign", "state"] = "assign") -> None:
    value = fitted(target, new)
    if state.symbolic or value.block is not None:
        rebind(target, value)
        return
    step, count = state.assigned.get(id(target), (state.step, 0))
    if step != state.step or count >= MOST_ASSIGNS:
        # The tensor's earlier assignments are still lazy, so a loop is piling them up.
        catch_up((), lambda p: p.kind == kind and p.step <= step)
        count = 0
    elif len(state.pending) >= MOST_PENDING:
        realize(())
    state.assigned[id(target)] = (state.step, count + 1)
    # The note comes first, so that an interrupt cannot leave an update that nobody can take back.
    now = value.alias()
    _schedule(Pending(weakref.ref(target), target._value, now, kind, state.step))
    point(target, now)


def _schedule(update: Pending) -> None:
    update.new.depth, update.new.turns = 1, 0  # it will be data soon, so no chain grows through it
    state.pending.append(update)


def realize_soon(tensor: Handle) -> None:
    """Have the next plan compute `tensor` too, if it is still there by then."""
    value = tensor._value
    if value.block is None and not state.symbolic:
        if len(state.pending) >= MOST_PENDING:
            realize(())
        _schedule(Pending(weakref.ref(tensor), value, value, "soon", state.step))


def defer(target: Handle, new: Handle) -> None:
    """Update state that belongs to the current step, and is taken back if that fails."""
    assign(target, new, "state")


def commit(
    updates: Iterable[tuple[Handle, Handle]],
    extra: Iterable[Handle] = (),
    effects: Sequence[Effect] = (),
) -> None:
    """Compute each (target, new) pair and the `extra` tensors as one plan; then assign."""
    values = [(target, fitted(target, new)) for target, new in updates]
    wanted = [value_of(expect_tensor(x, "each value to realize")) for x in extra]
    if not state.symbolic:
        realize(wanted, values, effects)
        return
    for target, value in values:
        rebind(target, value)
    if state.trace is not None:
        state.trace.wanted += wanted


def take_step(
    updates: Callable[[], Iterable[tuple[Handle, Handle]]], extra: Iterable[Handle] = ()
) -> None:
    """Commit `updates()`, with the effects that it gives to `after_step`: all of it, or none."""
    effects: list[Effect] = []
    outer = state.effects
    try:
        state.effects = effects
        with no_grad():
            pairs = list(updates())
        if not state.symbolic:  # left lazy, a gradient would hold all the old weights
            extra = [*extra, *[p._grad for p, _ in pairs if p._grad is not None]]
        commit(pairs, extra, effects)
    except KeyboardInterrupt as error:
        if not state.symbolic:
            take_back(error)
        raise
    finally:
        state.effects = outer


def after_step(effect: Effect) -> None:
    """Call `effect` once the step under way has succeeded; under `jit`, after each such call.

    If Ctrl-C interrupts it, it is called again. So a count must advance in its last statement.
    """
    if state.trace is not None:
        state.trace.effects.append(effect)
    elif state.effects is not None:
        state.effects.append(effect)
    else:
        finish([effect])

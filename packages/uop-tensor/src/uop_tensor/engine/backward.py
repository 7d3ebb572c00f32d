"""Gradients of a record.

The autodiff stage is given the loss as one graph over its parameters and other inputs. What it
returns becomes a recipe, so the next step with the same structure records it as one operation.
The gradients repeat parts of the forward pass, which hash-consing shares again in the plan.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import uop_ir
from uop_tensor.engine import custom
from uop_tensor.engine.cache import StructureCache
from uop_tensor.engine.handle import (
    Handle,
    expect_tensor,
    grad_of,
    set_grad,
    stand_in,
    state,
    value_of,
    wrap,
)
from uop_tensor.engine.origins import following
from uop_tensor.engine.realize import begin_step, catch_up, has_failed, realize_soon
from uop_tensor.engine.record import outputs_of, record
from uop_tensor.engine.sizes.gradients import gradient_recipe
from uop_tensor.engine.value import Recipe, Type, Value, Walk, params_for
from uop_tensor.errors import GradientError, warn

if TYPE_CHECKING:
    from uop_ir import Settings

_recipes: StructureCache[Recipe] = StructureCache(256)


class _Cut(NamedTuple):
    """Plain data that was `first` before anything was added to it, and is now `source`."""

    first: Value
    source: Value


_cuts: weakref.WeakKeyDictionary[Value, _Cut] = weakref.WeakKeyDictionary()  # by the new value


def _starts_history(value: Value) -> bool:
    return value.leaf is not None or not value.tracked or value.op is None


class Found(NamedTuple):
    """A tensor's lazy gradient. One that plays no part gets zeros, and is not `used`."""

    tensor: Any
    gradient: Any
    used: bool


def gradients(
    outputs: Sequence[Handle], seeds: Sequence[Handle | None], params: Iterable[Handle] | None
) -> list[Found]:
    """The gradient of each parameter, once. None stands for all that the outputs reach.

    Each output's own gradient is its seed, which a scalar may go without.
    """
    given = [_seed(y, seed) for y, seed in zip(outputs, seeds, strict=True)]
    targets = {} if params is None else _checked(params)
    walk = Walk([*map(value_of, outputs)], lambda x: _starts_history(x) or x in targets)
    reached = [x for x in walk.inputs if x.tracked and (x.leaf is None or x.leaf.is_current)]
    if state.trace is not None:
        state.trace.check_gradient_stops(reached, targets)
    if params is None:
        targets = {x: t for x in reached if x.leaf and (t := x.leaf.owner()) is not None}
    elif any(x.leaf is None for x in targets) and len(targets) > 1:
        # An intermediate result hides what lies behind it, so each gets a walk of its own.
        return [
            found for tensor in targets.values() for found in gradients(outputs, seeds, [tensor])
        ]
    _check_history(walk, reached, targets)
    if _cuts:
        _check_cuts(walk, reached)
    if not targets:
        return []
    place = {x: k for k, x in enumerate(walk.inputs)}
    wanted = tuple([place.get(x, x.type) for x in targets])
    settings = uop_ir.settings(quick=True)

    seeded = tuple(map(bool, given))

    def build(operands: list[Value]) -> Recipe:
        differentiate = functools.partial(_differentiate, wanted, seeded, settings)
        if settings.autodiff != "default" or uop_ir.wants_origins():
            return differentiate(walk, operands)
        types = [x.type for x in targets]
        return gradient_recipe(walk, operands, types, (wanted, seeded, settings), differentiate)

    recipe, operands = _recipes.find(walk, (wanted, seeded, settings), build)
    for changing in operands[len(walk.inputs) :]:
        changing.become_data()  # or the plan cache would need another step to see it change
    found = outputs_of(record(recipe, [*operands, *filter(None, given)]))
    return [Found(t, wrap(g), x in place) for (x, t), g in zip(targets.items(), found, strict=True)]


def _differentiate(
    wanted: Sequence[int | Type],
    seeded: Sequence[bool],
    settings: Settings,
    walk: Walk,
    operands: Sequence[Value],
) -> Recipe:
    """The gradients, over the operands and then the seeds of the roots that are `seeded`.

    Each of `wanted` is a position among the inputs, or the type of a tensor that plays no part.
    """
    seeds = [
        Value(y.type) if has_one else None for y, has_one in zip(walk.roots, seeded, strict=True)
    ]
    targets = [walk.inputs[k] if isinstance(k, int) else Value(k) for k in wanted]
    given = [*operands, *filter(None, seeds)]
    nodes = params_for([*dict.fromkeys(given + targets)])
    with following() as origins:
        pairs = zip(walk.lower(nodes), seeds, strict=True)
        y = custom.total([custom.dot(y, nodes[x]) if x else y.reshape(()) for y, x in pairs])
        found = custom.gradients(y, [nodes[x] for x in targets], settings.context("fast"))
    return Recipe([nodes[x] for x in given], found, origins)


def _seed(y: Any, seed: Any) -> Value | None:
    """The seed in the type of `y`, as a value of its own: it may be in the walk as well."""
    expect_tensor(y, "what is differentiated")
    if seed is None:
        if y.numel() != 1:
            raise GradientError(
                f"backward: the loss has shape {y.shape}; sum it to a scalar, or give its gradient"
            )
        return None
    if expect_tensor(seed, "a result's gradient").shape != y.shape:
        raise GradientError(f"backward: a gradient of shape {seed.shape} does not fit {y.shape}")
    return value_of(seed.cast(y.dtype))


def has_live_history(value: Value) -> bool:
    """Whether a gradient could flow from `value` to a parameter as it is now, or out of `jit`."""
    seen, todo = {value}, [value] if value.tracked else []
    while todo:
        value = todo.pop()
        if value.leaf.is_current if value.leaf else value.op is None:
            return True
        todo += (fresh := {x for x in value.src if x.tracked and not value.leaf} - seen)
        seen |= fresh
    return False


def _checked(params: Any) -> dict[Value, Handle]:
    targets = {}
    for k, tensor in enumerate([params] if hasattr(params, "_value") else params):
        value = value_of(expect_tensor(tensor, "backward: each parameter"))
        if not value.tracked:
            raise GradientError(f"backward: parameter {k}, {tensor!r}, has no requires_grad")
        targets[value] = stand_in(tensor)
    return targets


def _check_history(walk: Walk, reached: list[Value], targets: dict[Value, Handle]) -> None:
    """Refuse the cases in which a gradient of zero would hide a mistake."""
    stale = {id(x.leaf.owner()) for x in walk.inputs if x.leaf is not None and x.leaf.retired}
    if stale and any(id(t) in stale and x not in reached for x, t in targets.items()):
        raise GradientError(
            "backward: a parameter was assigned or stepped after the loss was built; "
            "build the loss again"
        )
    if stale:
        _check_weights_follow(walk, targets)
    if not reached and not any(x.leaf is not None and not x.leaf.retired for x in walk.inputs):
        raise GradientError(
            "backward: the loss does not depend on any tensor with requires_grad. Was it built "
            "under no_grad, detached, or built before the last update of its parameters?"
        )


def _check_weights_follow(walk: Walk, targets: dict[Value, Handle]) -> None:
    """Warn of a `w.T` or a `w * 0.1` that was made before `w` was updated, and used after that.

    A scaled copy may be meant as a snapshot, which it is taken for if `w` itself is trained.
    """
    trained = set(map(id, targets.values()))

    def is_stale_weight(value: Value, user: Value) -> bool:
        src = walk.edges.get(value)
        if not src or not isinstance(value.op, Recipe) or not (leaf := src[0].leaf):
            return False
        if not leaf.retired or value.made_at == user.made_at or (owner := leaf.owner()) is None:
            return False
        is_scaled = len(src) == 2 and not src[1].tracked and not src[1].type[1]
        return value.op.outputs[0].op is uop_ir.Op.PERMUTE or (
            is_scaled and id(owner) not in trained
        )

    for user, src in walk.edges.items():
        if any(is_stale_weight(x, user) for x in src) and (
            user.made_at >= state.last_run or has_live_history(user)
        ):
            warn(
                "backward: the loss uses a weight that was computed from a parameter before that "
                "was updated, and has not followed it. Compute it in each forward pass, or change "
                "the parameter with weight.assign(...). To keep an old value, detach() it"
            )
            return


def note_cut(now: Value, old: Value, source: Value) -> None:
    """Plain data was `old`, and is `now`: `source` without its history.

    Only a sum is noted. A note keeps `old` alive, and a KV cache must be free to reuse its memory.
    """
    earlier = _cuts.pop(old, None) if _cuts else None
    is_sum = isinstance(source.op, Recipe) and source.op.outputs[0].op is uop_ir.Op.ADD
    if is_sum and old in source.src:
        _cuts[now] = _Cut(earlier.first if earlier else old, source)


def _check_cuts(walk: Walk, reached: list[Value]) -> None:
    """After `h.assign(h + x * w)` on plain data, a loss that uses `h` leaves `w` untrained.

    State, such as a running average, is cut in the same way, and rightly. But its parameters get
    their gradient by another path, or the loss does not use it, or it did not begin as a result
    or as the zeros of a sum.
    """
    cuts = [cut for x in walk.inputs if (cut := _cuts.get(x))]
    _cuts.clear()
    trained = set(reached)
    for first, source in cuts:
        inputs = Walk([source], _starts_history).inputs
        is_lost = any(x.leaf and x.leaf.is_current for x in {*inputs} - trained)
        if is_lost and _is_result_or_zeros(first):
            warn(
                "backward: the loss uses plain data that took no history from assign, so the "
                "parameters behind it get no gradient. Write h = h + y or h[...] = y to keep the "
                "history, or assign under no_grad to drop it"
            )


def _is_result_or_zeros(x: Value) -> bool:
    return isinstance(x.op, Recipe) or (x.block is not None and not x.block.array.any())


def backward(
    loss: Handle, seed: Handle | None, params: Iterable[Handle] | None, create_graph: bool
) -> None:
    found = gradients([loss], [seed], params)
    if state.pending and not state.symbolic:
        # A long accumulation is thus one plan a batch, and not one plan for them all.
        catch_up((), lambda p: p.kind == "soon")
    if not state.symbolic:
        begin_step(loss._value)
    for param, grad, _ in found:
        # A failed step never reached its `zero_grad`, and must not fail all those after it.
        if (earlier := grad_of(param)) is not None and not has_failed(value_of(earlier)):
            grad = earlier + grad if create_graph else (earlier + grad).detach()
            realize_soon(grad)
        set_grad(param, grad)

"""Gradients of a record.

The autodiff stage is given the loss as one graph over its parameters and other inputs. What it
returns becomes a recipe, so the next step with the same structure records it as one operation.
The gradients repeat parts of the forward pass, which hash-consing shares again in the plan.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import uop_ir
from uop_tensor.engine.cache import StructureCache
from uop_tensor.engine.handle import (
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
from uop_tensor.engine.value import Recipe, Value, Walk, params_for
from uop_tensor.errors import GradientError

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

_recipes: StructureCache[Recipe] = StructureCache(256)


def _starts_history(value: Value) -> bool:
    return value.leaf is not None or not value.tracked or value.op is None


def gradients(loss: Tensor, params: Iterable[Tensor] | None) -> list[tuple[Tensor, Tensor]]:
    """Each parameter, once, with its lazy gradient. None stands for all that `loss` reaches."""
    root = value_of(loss)
    if loss.numel() != 1:
        raise GradientError(f"backward: the loss has shape {loss.shape}; sum it to a scalar first")
    targets = {} if params is None else _checked(params)
    walk = Walk([root], lambda x: _starts_history(x) or x in targets)
    reached = [x for x in walk.inputs if x.tracked and (x.leaf is None or x.leaf.is_current)]
    if state.trace is not None:
        state.trace.check_gradient_stops(reached, targets)
    if params is None:
        targets = {x: t for x in reached if x.leaf and (t := x.leaf.owner()) is not None}
    elif any(x.leaf is None for x in targets) and len(targets) > 1:
        # An intermediate result hides what lies behind it, so each gets a walk of its own.
        return [pair for tensor in targets.values() for pair in gradients(loss, [tensor])]
    _check_history(walk, reached, targets)
    if not targets:
        return []
    place = {x: k for k, x in enumerate(walk.inputs)}
    wanted = tuple([place.get(x, x.type) for x in targets])
    settings = uop_ir.settings(quick=True)

    def differentiate(operands: list[Value]) -> Recipe:
        nodes = params_for([*operands, *(x for x in targets if x not in place)])
        with following() as origins:
            y = walk.lower(nodes)[0].reshape(())
            found = uop_ir.gradients(y, [nodes[x] for x in targets], settings.context("fast"))
        return Recipe([nodes[x] for x in operands], found, origins)

    recipe, operands = _recipes.find(walk, (wanted, settings), differentiate)
    for changing in operands[len(walk.inputs) :]:
        changing.become_data()  # or the plan cache would need another step to see it change
    found = outputs_of(record(recipe, operands))
    return list(zip(targets.values(), map(wrap, found), strict=True))


def _checked(params: Iterable[Tensor]) -> dict[Value, Tensor]:
    targets = {}
    for k, tensor in enumerate([params] if hasattr(params, "_value") else params):
        value = value_of(expect_tensor(tensor, "backward: each parameter"))
        if not value.tracked:
            raise GradientError(f"backward: parameter {k}, {tensor}, does not have requires_grad")
        targets[value] = stand_in(tensor)  # type: ignore[arg-type]
    return targets


def _check_history(walk: Walk, reached: list[Value], targets: dict[Value, Tensor]) -> None:
    """Refuse the cases in which a gradient of zero would hide a mistake."""
    stale = {id(x.leaf.owner()) for x in walk.inputs if x.leaf is not None and x.leaf.retired}
    if stale and any(id(t) in stale and x not in reached for x, t in targets.items()):
        raise GradientError(
            "backward: a parameter was assigned or stepped after the loss was built; "
            "build the loss again"
        )
    if not reached and not any(x.leaf is not None and not x.leaf.retired for x in walk.inputs):
        raise GradientError(
            "backward: the loss does not depend on any tensor with requires_grad. Was it built "
            "under no_grad, detached, or built before the last update of its parameters?"
        )


def backward(loss: Tensor, params: Iterable[Tensor] | None, create_graph: bool) -> None:
    found = gradients(loss, params)
    if state.pending and not state.symbolic:
        # A long accumulation is thus one plan a batch, and not one plan for them all.
        catch_up((), lambda p: p.kind == "soon")
    if not state.symbolic:
        begin_step(loss._value)
    for param, grad in found:
        # A failed step never reached its `zero_grad`, and must not fail all those after it.
        if (earlier := grad_of(param)) is not None and not has_failed(value_of(earlier)):
            grad = earlier + grad if create_graph else (earlier + grad).detach()
            realize_soon(grad)
        set_grad(param, grad)

"""A value with a gradient of the user's own.

The user's `backward` runs once, on a placeholder, and becomes a graph. That graph travels with the
value as an argument that a CALL ignores, so the driver drops it when it inlines the call:

    call(param 0,  y,  rule, rule, ...)        is just y
    rule = call(body,  y, y, x, saved...)      the share of x, once the first two arguments
                                               are the gradient and the result

So no stage meets a new op. The autodiff stage, ours or a student's, sees each such call as a param,
and `gradients` carries the gradient across it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import uop_ir
from uop_ir import Context, Op, UOp, dtypes, substitute, toposort
from uop_tensor.engine.handle import state, value_of, wrap
from uop_tensor.engine.memory import scalar_block
from uop_tensor.engine.origins import gradient_of
from uop_tensor.engine.record import apply
from uop_tensor.engine.value import Value, Walk, params_for

if TYPE_CHECKING:
    from uop_tensor.engine.handle import H

# A value is deeper than its operands. So with placeholders this deep, the depth alone tells what
# was computed from them, and no walk need enter the forward pass.
_DEEP = 1 << 40


def with_backward(y: H, inputs: Sequence[H], backward: Callable[[H, H], Sequence[H]]) -> H:
    """`y`, for which `backward(gradient, result)` gives the gradient of each of `inputs`."""
    holes = [Value(y._value.type, tracked=True, depth=_DEEP) for _ in range(2)]
    outside = state.symbolic, state.no_grad
    try:
        state.symbolic, state.no_grad = True, []
        shares = [value_of(share) for share in backward(wrap(holes[0]), wrap(holes[1]))]
        walk = Walk(shares, lambda value: value.depth <= _DEEP)
        saved = [value for value in walk.inputs + walk.numbers if value not in holes]
        params = params_for([*holes, *saved])
        bodies = tuple(walk.lower(params, detach=True))
        # Data of its own keeps this apart from an equal call, which gets another gradient.
        mark = Value((dtypes.u8, ()), block=scalar_block(0, dtypes.u8))
        return apply(_call, [y, *inputs, *map(wrap, (*saved, mark))], bodies)
    finally:
        state.symbolic, state.no_grad = outside


def _call(y: UOp, *rest: Any) -> UOp:
    *operands, bodies = rest
    inputs, saved = operands[: len(bodies)], operands[len(bodies) :]
    rules = [UOp(Op.CALL, (body, y, y, *saved, x)) for body, x in zip(bodies, inputs, strict=True)]
    return UOp(Op.CALL, (UOp.param(0, y.dtype, y.shape), y, *rules))


def dot(a: UOp, b: UOp) -> UOp:
    """The sum of a * b: a scalar whose gradient with respect to `a` is `b`."""
    wide = dtypes.f32 if a.dtype.is_storage else a.dtype
    product = a.cast(wide) * b.cast(wide)
    return product.reduce(Op.ADD, len(a.shape)) if a.shape else product


def total(terms: Sequence[UOp]) -> UOp:
    """The sum of scalars of any float types, to be differentiated."""
    if len(terms) == 1:
        return terms[0]
    return functools.reduce(UOp.__add__, (term.cast(dtypes.f32) for term in terms))


def _leads_to(node: UOp) -> Sequence[UOp]:
    """The operands that a node hands a gradient to."""
    if node.op is Op.CALL:
        return [rule.src[-1] for rule in node.src[2:]]
    if node.op is Op.DETACH:
        return []
    return [x for x in node.src if x.dtype.is_float or x.op is Op.REPEAT]


def _operands(node: UOp) -> Sequence[UOp]:
    if node.op is Op.CALL:
        return [node.src[1], *(x for rule in node.src[2:] for x in rule.src[1:])]
    return node.src


def gradients(y: UOp, xs: Sequence[UOp], context: Context) -> list[UOp]:
    """As `uop_ir.gradients`, for a graph that may hold such calls.

    The stage differentiates y + sum(x * share) over the calls' inputs, with a param for each share.
    Then, from the last call to the first, each rule turns its call's gradient into that share.
    """
    nodes = toposort([y, *xs], _operands)
    in_loops = functools.partial(gradients, context=context)
    if not (calls := [u for u in nodes if u.op is Op.CALL]):
        return uop_ir.gradients(y, xs, context, in_loops)
    numbers = itertools.count(1 + max(u.arg for u in nodes if u.op is Op.PARAM))
    hidden = {u: UOp.param(next(numbers), u.dtype, u.shape) for u in calls}
    live = [u for u in toposort([y], _leads_to) if u.op is Op.CALL]
    rules = [(call, rule) for call in live for rule in call.src[2:]]
    shares = {pair: UOp.param(next(numbers), pair[1].dtype, pair[1].shape) for pair in rules}
    terms = [dot(rule.src[-1], share) for (_, rule), share in shares.items()]
    (shown,) = substitute([total([y, *terms])], hidden)
    found = uop_ir.gradients(shown, [*xs, *(hidden[call] for call in live)], context, in_loops)

    real = {param: call for call, param in hidden.items()}
    for call, arriving in reversed(list(zip(live, found[len(xs) :], strict=True))):
        (gradient,) = substitute([arriving], real)
        for rule in call.src[2:]:
            arguments = (gradient, call, *rule.src[3:])
            bound = {UOp.param(k, x.dtype, x.shape): x for k, x in enumerate(arguments)}
            real[shares[call, rule]] = gradient_of(call, rule.src[0], bound)
    return substitute(found[: len(xs)], real)

"""Reverse-mode differentiation, from graph to graph.

The walk goes backwards over y's graph. Each node sums the shares that its users gave it, and hands
a share to each operand by the rule for its op (`rules.py`). Float addition is not associative, so
the order of the walk is part of the result. A gradient is made of ordinary nodes, and can be
differentiated again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from uop_ir.autodiff.rules import RULES, rule_for
from uop_ir.dtype import DType, dtypes
from uop_ir.errors import InvalidGraphError
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.origins import Origins
from uop_ir.ranges import open_ranges
from uop_ir.stages import Context
from uop_ir.walk import operands, toposort

__all__ = ["autodiff", "check_gradient"]

_STOPS = frozenset((Op.DETACH, Op.FLOOR, Op.ROUND))


def autodiff(y: UOp, xs: Sequence[UOp], context: Context = Context(), /) -> list[UOp]:  # noqa: B008
    """The gradient of the float scalar `y` with respect to each of `xs`, in one walk.

    Each is the very node that a walk for that x alone would build.
    """
    _check_ends(y, xs)
    sums = {y: UOp.const(1.0, _wide(y.dtype))}
    origins = Origins.current()
    for node, receivers in _walk(y, xs):
        rule = rule_for(node, context)
        for k in receivers:
            x, share = node.src[k], rule(sums[node], node, k)
            sums[x] = sums[x] + share if x in sums else share
            if origins and (origin := origins.get(node)):
                origins.claim([sums[x]], origin._replace(phase="backward"))
    return [sums[x].cast(x.dtype) if x in sums else x.like(0.0) for x in xs]


def check_gradient(y: UOp, x: UOp) -> None:
    """Raise InvalidGraphError if the `.uir` language forbids `gradient y x`.

    `autodiff` takes more than the language does: products, and windows at computed offsets.
    """
    _check_ends(y, [x])
    if x.op is Op.CONST:
        raise InvalidGraphError("gradient: expected a value to vary, found a literal")
    if _has_open_range(y) or _has_open_range(x):
        raise InvalidGraphError("gradient: expected values outside every loop, found an open range")
    for node, _ in _walk(y, [x]):
        if node.op is Op.REDUCE and node.arg.op is Op.MUL:
            raise _no_rule("`reduce op=mul`")
        if node.op in (Op.SHRINK, Op.INDEX) and any(i.op is not Op.CONST for i in node.src[1:]):
            raise _no_rule(f"`{node.op}` at a computed offset")


def _walk(y: UOp, xs: Sequence[UOp]) -> Iterator[tuple[UOp, list[int]]]:
    """Each node that a share reaches, users first, and which operands it hands one to."""
    order, varying, between = toposort([y]), set(xs), []
    capturing = _capturing([node for node in order if node.op is Op.CALL], xs)
    for node in order:
        if node in capturing or not varying.isdisjoint(operands(node)):
            varying.add(node)
            between.append(node)
    reached = {y}
    for node in reversed(between):
        if node not in reached or node.op in _STOPS:
            continue
        if node.op not in RULES:
            raise _no_rule(f"`{node.op}`")
        receivers = [k for k, x in enumerate(node.src) if x.dtype.is_float and x in varying]
        reached.update(node.src[k] for k in receivers)
        yield node, receivers


def _capturing(calls: Sequence[UOp], xs: Sequence[UOp]) -> set[UOp]:
    """The calls whose bodies use one of `xs`. One made of params means another value in there."""
    if not calls:
        return set()
    users = {x for x in xs if all(u.op is not Op.PARAM for u in toposort([x]))}
    for node in toposort([call.src[0] for call in calls], lambda u: u.src):
        if not users.isdisjoint(node.src):
            users.add(node)
    return {call for call in calls if call.src[0] in users}


def _wide(dtype: DType) -> DType:
    """The dtype of a node's shares. Those of f16 and bf16 stay f32 until they are a result."""
    return dtypes.f32 if dtype.is_storage else dtype


def _check_ends(y: UOp, xs: Sequence[UOp]) -> None:
    if not y.dtype.is_float or y.shape or y.is_memory:
        raise InvalidGraphError(f"gradient: expected a float scalar value, found {_describe(y)}")
    for x in xs:
        if not x.dtype.is_float or x.is_memory:
            found = _describe(x)
            raise InvalidGraphError(f"gradient: expected a float value to vary, found {found}")


def _has_open_range(root: UOp) -> bool:
    return root in dict(open_ranges(toposort([root])))


def _describe(x: UOp) -> str:
    return f"{x.dtype} {'memory' if x.is_memory else 'value'} of shape {x.shape}"


def _no_rule(what: str) -> InvalidGraphError:
    return InvalidGraphError(f"gradient: expected a differentiable path, found {what} on it")

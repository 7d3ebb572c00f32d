"""Calling the autodiff and the simplifier, whoever wrote them.

A student's stage knows the ops of the `.uir` page and those that it lists in `ops`. Every other
node is hidden from it behind a PARAM, and that node's operands are handed over as further roots:

    tanh(x * 1) + 0        is given to a simplifier as        [p + 0,  x * 1]

The answers are then put back together. For autodiff, our own rules carry the gradient across each
hidden node. So a new op of ours never breaks a stage, and is never made slower for its sake.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from uop_ir.dtype import dtypes
from uop_ir.errors import InvalidGraphError
from uop_ir.node import UOp
from uop_ir.ops import CORE_GRAPH_OPS, Op
from uop_ir.stages import Context
from uop_ir.swap.config import settings
from uop_ir.swap.registry import declared_ops, is_swapped, load_stage, stage, stage_name
from uop_ir.swap.verify import broke, verify_leaves, verify_nodes
from uop_ir.walk import inline_calls, operands, toposort

_EFFECT_OPS = frozenset(
    (Op.BUFFER, Op.ALLOC, Op.LOAD, Op.STORE, Op.AFTER, Op.CHECK, Op.KERNEL, Op.RANGE, Op.END)
)
PAGE_VALUE_OPS = (CORE_GRAPH_OPS - _EFFECT_OPS) | {Op.PARAM, Op.EXP2, Op.LOG2, Op.SQRT, Op.SIN}


def describe(kind: str) -> str:
    return f"the {kind} {stage_name(kind)}"


def call_stage(kind: str, *arguments: Any) -> Any:
    """Call the stage in use. What a swapped one raises is marked with its name."""
    found = stage(kind)
    try:
        return found(*arguments)
    except Exception as error:
        if not is_swapped(kind):
            raise
        if isinstance(error, InvalidGraphError):
            raise InvalidGraphError(f"{error} (in {describe(kind)})") from error
        error.add_note(f"raised in {describe(kind)}")
        raise


def simplify(roots: Sequence[UOp], context: Context | None = None) -> list[UOp]:
    """`roots` through the simplifier in use: the same bits, wherever they do not fault."""
    context, who = context or settings().context(), describe("simplifier")
    if not is_swapped("simplifier"):
        return verify_nodes(call_stage("simplifier", roots, context), roots, who)
    takes = PAGE_VALUE_OPS | declared_ops(stage("simplifier"))
    roots = roots if Op.CALL in takes else inline_calls(roots)
    nodes = toposort(roots)
    # The order of versions is safe only with a stage that sees all of them, or none.
    blind = any(u.op in _EFFECT_OPS and u.op not in takes for u in nodes)
    view = _View(nodes, lambda u: u.op not in takes or (blind and not _is_value(u)))
    wanted = [*roots, *(x for u in view.hidden for x in operands(u))]
    wanted = [x for x in dict.fromkeys(wanted) if x not in view.hidden]
    shown = [view.shown[x] for x in wanted]
    results = verify_nodes(call_stage("simplifier", shown, context), shown, who)
    verify_leaves(results, shown, who)
    simpler = dict(zip(wanted, results, strict=True))
    real = _Restorer(set(view.hidden.values()), who)

    def restored(x: UOp) -> UOp:
        return real.known[view.hidden[x]] if x in view.hidden else real(simpler[x])

    for node, param in view.hidden.items():
        real.known[param] = node.with_src(tuple(map(restored, node.src)))
    return [restored(root) for root in roots]


def gradients(y: UOp, xs: Sequence[UOp], context: Context | None = None) -> list[UOp]:
    """The gradient of the scalar `y` with respect to each of `xs`, from the autodiff in use.

    Calls must have been inlined.
    """
    context, who = context or settings().context(), describe("autodiff")
    if not is_swapped("autodiff"):
        return verify_nodes(call_stage("autodiff", y, xs, context), xs, who)
    ops = declared_ops(stage("autodiff"))
    nodes = toposort([y, *xs])
    view = _View(nodes, lambda u: u.op not in ops and _is_beyond_the_page(u))
    live = _on_a_path(nodes, y, xs)
    crossings = [u for u in view.hidden if u in live]

    # The stage differentiates y + sum(operand * share) over the operands of hidden nodes, where
    # each share is a param for what the hidden node will hand that operand.
    entries = [x for u in crossings for x in u.src if x in live and x not in view.hidden]
    shares = {x: view.fresh(x) for x in dict.fromkeys(entries)}
    terms = [_dot(view.shown[x], share) for x, share in shares.items()]
    terms = terms if y in view.hidden else [view.shown[y], *terms]
    used = {x for u in live if u not in view.hidden for x in u.src}
    asked = [x for x in xs if x not in view.hidden] + [u for u in crossings if u in used]
    found: dict[UOp, UOp] = {}
    if terms and asked:
        total, shown = reduce(UOp.__add__, terms), [view.shown[x] for x in asked]
        results = verify_nodes(call_stage("autodiff", total, shown, context), shown, who)
        verify_leaves(results, [total, *shown], who)
        found = dict(zip(asked, results, strict=True))

    real = _Restorer(set(shares.values()), who)
    real.known |= {view.shown[u]: u for u in nodes}
    handed: dict[UOp, list[UOp]] = {u: [] for u in live}
    handed[y] = [y.like(1)] if y in view.hidden else []
    gradient: dict[UOp, UOp] = {}
    for node in reversed(nodes):
        if node in shares:
            real.known[shares[node]] = reduce(UOp.__add__, handed[node] or [node.like(0)])
        elif node in view.hidden and node in live:
            arrived = [real(found[node])] if node in found else []
            gradient[node] = reduce(UOp.__add__, (arrived + handed[node]) or [node.like(0)])
            for x, share in _our_shares(node, gradient[node], live, context):
                handed[x].append(share)
    return [gradient.get(x) or (real(found[x]) if x in found else x.like(0)) for x in xs]


def _is_beyond_the_page(node: UOp) -> bool:
    """Whether the language's table of gradients has no rule for this node."""
    if node.dtype is dtypes.void or node.is_memory:
        return node.op is Op.KERNEL
    if any(
        not u.size or (u.dtype.is_float and u.dtype is not dtypes.f32) for u in (node, *node.src)
    ):
        return True
    if node.op in (Op.SHRINK, Op.INDEX):
        return any(x.op is not Op.CONST for x in node.src[1:])
    if node.op is Op.REDUCE:
        return node.arg.op is Op.MUL
    return node.op not in PAGE_VALUE_OPS and node.op not in (Op.LOAD, Op.RANGE, Op.CALL)


def _on_a_path(nodes: Sequence[UOp], y: UOp, xs: Sequence[UOp]) -> set[UOp]:
    """The float values through which a gradient can flow from `y` to one of `xs`."""
    varying = set(xs)
    for node in nodes:
        if node.dtype.is_float and node.op is not Op.DETACH and not varying.isdisjoint(node.src):
            varying.add(node)
    reached = toposort([y], lambda u: [x for x in u.src if x in varying] * (u.op is not Op.DETACH))
    return set(reached)


def _dot(a: UOp, b: UOp) -> UOp:
    return (a * b).reduce(Op.ADD, len(a.shape)) if a.shape else a * b


def _our_shares(
    node: UOp, gradient: UOp, live: set[UOp], context: Context
) -> list[tuple[UOp, UOp]]:
    """What our autodiff hands to each live operand of one node, whose own gradient is given."""
    stand_ins = {
        x: UOp.param(k, x.dtype, x.shape)
        for k, x in enumerate(node.src)
        if x.op is not Op.CONST or x in live
    }
    if not (wanted := [x for x in stand_ins if x in live]):
        return []
    weight = UOp.param(len(node.src), node.dtype, node.shape)
    alone = node.with_src(tuple(stand_ins.get(x, x) for x in node.src))
    wide = dtypes.f32 if node.dtype.is_storage else node.dtype
    y = _dot(alone.cast(wide), weight.cast(wide))
    shares = load_stage("autodiff", "default")(y, [stand_ins[x] for x in wanted], context)
    real = _Restorer(set(), "our autodiff")
    real.known |= {weight: gradient} | {param: x for x, param in stand_ins.items()}
    return [(x, real(share)) for x, share in zip(wanted, shares, strict=True)]


class _View:
    """A graph as a stage is to see it. `hidden` gives the param for each node that it must not."""

    def __init__(self, nodes: Sequence[UOp], hides: Callable[[UOp], bool]) -> None:
        self._count = max((u.arg for u in nodes if u.op is Op.PARAM), default=-1)
        self.hidden: dict[UOp, UOp] = {}
        self.shown: dict[UOp, UOp] = {}
        for node in nodes:
            # Memory and effects have no param to stand for them, so what uses one is hidden too.
            uses_hidden_memory = any(x in self.hidden and not _is_value(x) for x in node.src)
            if hides(node) or uses_hidden_memory:
                self.shown[node] = self.hidden[node] = self.fresh(node)
            else:
                src = [self.shown[x] for x in operands(node)]
                body = node.src[:1] if node.op is Op.CALL else ()
                self.shown[node] = node.with_src((*body, *src))

    def fresh(self, like: UOp) -> UOp:
        self._count += 1
        dtype = dtypes.bool if like.dtype is dtypes.void else like.dtype
        return UOp.param(self._count, dtype, like.shape)


def _is_value(node: UOp) -> bool:
    return node.dtype is not dtypes.void and not node.is_memory


class _Restorer:
    """Puts real nodes back for the params in `known`, sharing its work between calls."""

    def __init__(self, params: set[UOp], who: str) -> None:
        self.known: dict[UOp, UOp] = {}
        self._params, self._who = params, who

    def __call__(self, root: UOp) -> UOp:
        known = self.known
        for node in toposort([root], lambda u: () if u in known else operands(u)):
            if node in known:
                continue
            if node in self._params:
                raise broke(self._who, "a result depends only on what its root does", node)
            body = node.src[:1] if node.op is Op.CALL else ()
            known[node] = node.with_src((*body, *[known[x] for x in operands(node)]))
        return known[root]

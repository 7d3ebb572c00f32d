"""Calling a stage, whoever wrote it, and the simplifier in particular.

A student's stage knows the ops of the `.uir` page and those that it lists in `ops`. Every other
node is hidden from it behind a PARAM, and that node's operands are handed over as further roots:

    tanh(x * 1) + 0        is given to a simplifier as        [p + 0,  x * 1]

The answers are then put back together. So a new op of ours never breaks a stage, and is never made
slower for its sake. `gradients.py` does the same for the autodiff.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from uop_ir.errors import InvalidGraphError
from uop_ir.inlining import inline_calls
from uop_ir.node import UOp
from uop_ir.ops import CORE_GRAPH_OPS, Op
from uop_ir.stages import Context
from uop_ir.swap.config import settings
from uop_ir.swap.registry import declared_ops, is_swapped, stage, stage_name
from uop_ir.swap.verify import verify_leaves, verify_nodes
from uop_ir.swap.view import Restorer, View, has_unknown_dtype, is_value
from uop_ir.walk import operands, toposort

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
    theirs = stage("simplifier")
    takes = PAGE_VALUE_OPS | declared_ops(theirs)
    roots = roots if Op.CALL in takes else inline_calls(roots)
    nodes = toposort(roots)
    unknown = {u for u in nodes if u.op not in takes or has_unknown_dtype(u, theirs)}
    # The order of versions is safe only with a stage that sees all of them, or none.
    blind = any(u.op in _EFFECT_OPS for u in unknown)
    view = View(nodes, lambda u: u in unknown or (blind and not is_value(u)))
    wanted = [*roots, *(x for u in view.hidden for x in operands(u))]
    wanted = [x for x in dict.fromkeys(wanted) if x not in view.hidden]
    shown = [view.shown[x] for x in wanted]
    results = verify_nodes(call_stage("simplifier", shown, context), shown, who)
    verify_leaves(results, shown, who)
    simpler = dict(zip(wanted, results, strict=True))
    real = Restorer(set(view.hidden.values()), who)

    def restored(x: UOp) -> UOp:
        return real.known[view.hidden[x]] if x in view.hidden else real(simpler[x])

    for node, param in view.hidden.items():
        real.known[param] = node.with_src(tuple(map(restored, node.src)))
    return [restored(root) for root in roots]

"""The simplifier: a smaller graph with the same bits, on every input where the first has no fault.

    (x + 3) * 1 + 4  ->  x + 7        x + -0.0  ->  x        x + 0.0 stays, for x may be -0.0

Floats are never reassociated. A fault may be simplified away, since the driver has made its check
a root by then, but none is ever added, and a constant expression that faults is left to fault.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from uop_ir.inlining import Inliner, OverBudgetError
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.rewrite import COMMUTATIVE_OPS, Rules, pattern, record_rewrites, report, rewrite
from uop_ir.simplifier import algebra, constants, indices, logic, shapes
from uop_ir.stages import Context
from uop_ir.walk import toposort

__all__ = ["simplifier"]

# Calls with bodies this small are inlined from the leaves up, so that each level is simplified
# before the next copies it. The rest are inlined at once, unless the graph would grow 20-fold.
SMALL_BODY = 32
INLINING_BUDGET = 20

# These never add to the number of operations on scalars.
LOCAL_RULES = Rules(constants.rule, algebra.rule, logic.rule, shapes.rule)

# These usually shrink a graph, but can grow it by copying what was shared. So each is only a trial.
INDEX_RULES = Rules(LOCAL_RULES, indices.rule)
CALL_RULES = Rules(INDEX_RULES)


@CALL_RULES(pattern(Op.CALL))
def inline_small_call(node: UOp) -> UOp | None:
    """A call is its body, with the arguments in place of the params."""
    body, *arguments = node.src
    nodes = [body]
    for u in nodes:
        nodes += [x for x in dict.fromkeys(u.src) if x not in nodes]
        if len(nodes) > SMALL_BODY:
            return None
    return Inliner().inline(body, tuple(arguments))


def simplifier(roots: Sequence[UOp], context: Context, /) -> list[UOp]:
    """For each root, a node with the same bits on every input where the root does not fault."""
    best = _apply(LOCAL_RULES, roots, context)
    nodes = toposort(best, lambda u: u.src)
    trials: list[Callable[[list[UOp]], list[UOp]]] = []
    if any(u.op is Op.CALL for u in nodes):
        budget = INLINING_BUDGET * len(nodes) + 1000
        trials = [
            lambda graph: _apply(CALL_RULES, graph, context),
            lambda graph: _apply(INDEX_RULES, _inline_within(graph, budget), context),
        ]
    elif any(indices.is_index_arithmetic(u) for u in nodes):
        trials = [lambda graph: _apply(INDEX_RULES, graph, context)]
    return _smallest(best, trials) if trials else best


def size(roots: Sequence[UOp]) -> int:
    """The number of nodes, call bodies included, other than constants and params."""
    return sum(u.op not in (Op.CONST, Op.PARAM) for u in toposort(roots, lambda u: u.src))


def _inline_within(roots: list[UOp], budget: int) -> list[UOp]:
    """`roots` with no calls, or as they are if that takes more than `budget` nodes."""
    try:
        return list(map(Inliner(budget).inline, roots))
    except OverBudgetError:
        return roots


def _smallest(roots: list[UOp], trials: Sequence[Callable[[list[UOp]], list[UOp]]]) -> list[UOp]:
    """The smallest graph met while applying each trial in turn, and the latest of equals."""
    best = current = roots
    with record_rewrites(private=True) as firings:
        kept = 0
        for trial in trials:
            current = trial(current)
            if current == best or size(current) <= size(best):
                best, kept = current, len(firings)
    report(firings[:kept])
    return best


def _apply(rules: Rules, roots: Sequence[UOp], context: Context) -> list[UOp]:
    finished: dict[tuple[Op, UOp, UOp], UOp] = {}

    def step(node: UOp) -> UOp | None:
        result = rules.apply(node, context)
        if result is not None or node.op not in COMMUTATIVE_OPS:
            return result
        # Hash-consing shares a + b with a + b. This shares it with b + a.
        a, b = node.src
        twin = finished.get((node.op, b, a))
        if twin is None:
            finished[node.op, a, b] = node
        return twin

    return rewrite(roots, step)

"""The rewrites that fired, by rule, each written as briefly as will show what changed.

join_reshapes:   reshape(reshape(a, [4, 1]), [4])  ->  a
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from uop_ir.course.explainer.graphs import constant_text, detail_of, type_of
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.rewrite import Firing
from uop_ir.walk import toposort

MOST_EXAMPLES = 12
DEPTH, MOST_OPERANDS = 4, 6


def rules_fired(firings: Sequence[Firing]) -> list[dict[str, Any]]:
    """Each rule, the busiest first, with the commonest of the changes that it made."""
    by_rule: dict[tuple[str, str], Counter[tuple[str, str, str]]] = defaultdict(Counter)
    for rule, reason, before, after in firings:
        by_rule[rule, reason][*_spell(before, after), type_of(before)] += 1
    return [
        {
            "rule": rule,
            "reason": reason,
            "count": changes.total(),
            "examples": [(*change, count) for change, count in changes.most_common(MOST_EXAMPLES)],
        }
        for (rule, reason), changes in sorted(by_rule.items(), key=lambda item: -item[1].total())
    ]


def _spell(before: UOp, after: UOp) -> tuple[str, str]:
    """Both as expressions, in which what they share, or what lies deep, is a letter."""
    left, right = _near(before), _near(after)
    opened = (left ^ right) | {before}
    letters = (c + str(n or "") for n in itertools.count() for c in "abcdefgh")
    texts: dict[UOp, str] = {}

    def shown(node: UOp) -> Sequence[UOp]:
        return node.src[:MOST_OPERANDS] if node in opened else ()

    for node in toposort([before, after], shown):
        if (constant := constant_text(node)) is not None:
            texts[node] = constant
        elif not shown(node):
            texts[node] = next(letters)
        else:
            parts = [texts[x] for x in shown(node)] + ["..."] * (len(node.src) > MOST_OPERANDS)
            reshapes = node.op in (Op.RESHAPE, Op.EXPAND, Op.SHRINK)
            detail = str(list(node.shape)) if reshapes else detail_of(node)
            texts[node] = f"{node.op}({', '.join(parts + [detail] * bool(detail))})"
    return texts[before], texts[after]


def _near(root: UOp) -> set[UOp]:
    found = {root}
    for _ in range(DEPTH - 1):
        found |= {x for node in found for x in node.src[:MOST_OPERANDS]}
    return found

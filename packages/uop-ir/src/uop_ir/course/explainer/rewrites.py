"""The rewrites that fired, by rule, each written so that it is true for any value of its letters.

    join_reshapes:   reshape(reshape(a, [4, 1]), [4])  ->  a        a: f32[4]

What may be a letter is found by asking the rule. An operand is replaced by a param, and if the
rule still does the same, it never looked inside that operand. Otherwise the operand is written out.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from uop_ir.course.explainer.graphs import constant_text, detail_of, type_of
from uop_ir.dtype import dtypes
from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, Op
from uop_ir.rewrite import Firing, Repeatable, splat
from uop_ir.walk import operands, substitute, toposort

MOST_EXAMPLES = 12
MOST_STUDIED = 300  # firings of one rule; each takes about a millisecond
MOST_NODES = 64  # of the neighbourhood in which letters are looked for
LONGEST = 240  # characters of one operand, beyond which it is "…"
_FIRST_LETTER = 1 << 20  # among the positions of params, beyond any that a program has


class Law(NamedTuple):
    """`before` equals `after`, whatever the `letters` are within their types and intervals.

    Any other node that is not `opened` stands for one that is too large to show.
    """

    before: UOp
    after: UOp
    letters: set[UOp]
    opened: set[UOp]


def rules_fired(firings: Sequence[Firing]) -> list[dict[str, Any]]:
    """Each rule, the busiest first, with the commonest of the changes that it made."""
    by_rule: dict[tuple[str, str], list[Firing]] = defaultdict(list)
    for firing in firings:
        by_rule[firing.rule, firing.reason].append(firing)
    return [
        {"rule": rule, "reason": reason, "count": len(fired), "examples": _examples(fired)}
        for (rule, reason), fired in sorted(by_rule.items(), key=lambda item: -len(item[1]))
    ]


def _examples(firings: Sequence[Firing]) -> list[tuple[str, str, str, int]]:
    counts: dict[tuple[str, str, str], int] = defaultdict(int)
    for firing in firings[:MOST_STUDIED]:
        counts[spell(law_of(firing))] += 1
    commonest = sorted(counts.items(), key=lambda item: -item[1])[:MOST_EXAMPLES]
    return [(*change, count) for change, count in commonest]


def law_of(firing: Firing) -> Law:
    """The most general form of a firing that its rule still makes."""
    near = _neighbourhood(firing.before)
    fixed = {x: x for node in near for x in operands(node) if x not in near}
    letters: dict[UOp, UOp] = {}

    def with_letters(chosen: dict[UOp, UOp]) -> list[UOp]:
        return substitute([firing.before, firing.after], fixed | chosen)

    def holds(chosen: dict[UOp, UOp]) -> bool:
        try:
            before, after = with_letters(chosen)
            return isinstance(firing, Repeatable) and firing.again(before) is after
        except Exception:  # a stage's rule may count on never meeting a param
            return False

    needed = set(operands(firing.before))
    users_first = toposort([firing.before], lambda u: operands(u) if u in near else ())[::-1]
    for k, node in enumerate(users_first):
        if node not in needed or constant_text(node) is not None:
            continue
        if stand_in := next((x for x in _stand_ins(node, k) if holds(letters | {node: x})), None):
            letters[node] = stand_in
        elif node in near:
            needed.update(operands(node))
    before, after = with_letters(letters)
    hidden = set(letters.values()) | set(fixed)
    nodes = toposort([before, after], lambda u: () if u in hidden else u.src)
    return Law(before, after, set(letters.values()), set(nodes) - hidden)


def _neighbourhood(root: UOp) -> set[UOp]:
    nodes = [root]
    for node in nodes:
        if len(nodes) < MOST_NODES:
            nodes += [x for x in dict.fromkeys(operands(node)) if x not in nodes]
    return set(nodes)


def _stand_ins(node: UOp, number: int) -> Iterator[UOp]:
    """Any value of the node's type; and then, for an integer, any within its interval."""
    if node.is_memory or node.dtype is dtypes.void:
        return
    param = UOp.param(_FIRST_LETTER + number, node.dtype, node.shape)
    yield param
    if node.dtype.is_int and node.bounds != param.bounds:
        yield param.maximum(node.bounds[0]).apply(Op.MIN, node.bounds[1])


def spell(law: Law) -> tuple[str, str, str]:
    """Both sides as expressions, and what the letters in them are."""
    alphabet = (c + str(n or "") for n in itertools.count() for c in "abcdefgh")
    texts: dict[UOp, str] = {}
    legend = []

    def text_in(user: UOp, node: UOp) -> str:
        """A constant's shape goes without saying only beside an elementwise op."""
        is_plain = user.op in ELEMENTWISE_OPS and splat(node) is not None
        return str(constant_text(node)) if is_plain else texts[node]

    def shown(node: UOp) -> Sequence[UOp]:
        is_open = node in law.opened or constant_text(node) is not None
        return node.src if is_open else ()

    for node in toposort([law.before, law.after], shown):
        if node.op is Op.CONST:
            texts[node] = str(constant_text(node))
        elif node in law.letters:
            texts[node] = next(alphabet)
            interval = " from {} to {}".format(*node.bounds) if node.src else ""
            legend.append(f"{texts[node]}: {type_of(node)}{interval}")
        elif node.op in (Op.BUFFER, Op.ALLOC, Op.PARAM):
            texts[node] = f"{node.op}{node.arg}"
        elif node in law.opened or shown(node):
            parts = [text_in(node, x) for x in node.src]
            parts = [part if len(part) <= LONGEST else "…" for part in parts]
            texts[node] = f"{node.op}({', '.join(parts + _details(node))})"
        else:
            texts[node] = "…"
    return texts[law.before], text_in(law.before, law.after), ", ".join(legend)


def _details(node: UOp) -> list[str]:
    """All that a node holds besides its operands, since any of it may be what a rule changed."""
    details = [detail] if (detail := detail_of(node)) else []
    if node.op is Op.REDUCE and node.arg.pop != 1:
        details.append(f"pop={node.arg.pop}")
    if node.op in (Op.WINDOW, Op.FOLD):
        details.append(str(tuple(node.arg)))
    if node.op in (Op.RESHAPE, Op.EXPAND, Op.SHRINK, Op.IOTA, Op.FOLD):
        details.append(str(list(node.shape)))
    return details

"""A sum over the steps of a loop, as one reduction after it.

    for t: total += h[t].T @ g[t]        becomes        total + sum over t and b of h * g

That is how a weight's gradient is made. Each small product would read and write all of `total`.
The large one keeps its sums in registers, and needs only the history of its operands.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence

from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.repeats.loop import Loop, Results
from uop_ir.repeats.views import views_among, wide_among
from uop_ir.rewrite import splat
from uop_ir.walk import operands, toposort

# A sum of these is one of these on the sums.
_LINEAR = frozenset((Op.ADD, Op.RESHAPE, Op.PERMUTE, Op.FLIP, Op.PAD))


def take_out_sums(loop: Loop, watched: Sequence[UOp]) -> dict[UOp, tuple[UOp, UOp]]:
    """Remove the carries that only add up such terms. Gives the start and the term of each.

    `watched` are the values whose history is wanted. The order of the additions changes.
    """
    roots = [*loop.nexts.values(), *watched]
    nodes = toposort(roots)
    uses = Counter([x for node in nodes for x in operands(node)] + roots)
    wide, views, varying = wide_among(nodes), views_among(nodes), loop.varying(nodes)

    def is_gathered(node: UOp) -> bool:
        """Whether the history that this term needs is no larger than what the step is made from."""
        if node.op in (Op.REDUCE, Op.REDUCE_PREFIX):
            fixed = varying.isdisjoint(node.src[1:])
            return node.arg.op is Op.ADD and fixed and node.src[0] in views
        if node.op is Op.SCATTER_ADD:
            return bool(splat(node.src[0]) == 0)
        return node in wide or node in loop.sequences

    def added_to(carry: UOp) -> UOp | None:
        """`a + b`, if the carry's next value is `carry + a + b` and nothing else reads it."""
        total, terms = loop.nexts[carry], []
        while total.op is Op.ADD and uses[total] == 1:
            total, term = total.src[::-1] if total.src[1] is carry else total.src
            terms.append(term)
        is_sum = terms and total is carry and uses[carry] == 1
        return functools.reduce(UOp.__add__, reversed(terms)) if is_sum else None

    taken = {}
    for carry in list(loop.nexts):
        if carry.dtype.is_float and loop.count is None and (term := added_to(carry)):
            parts = [u for u in _linear_part(term) if u.op not in _LINEAR]
            if all(map(is_gathered, parts)):
                taken[carry] = loop.starts.pop(carry), term
                del loop.nexts[carry]
    return taken


def sum_over_steps(term: UOp, results: Results) -> UOp:
    """The sum of a term that `take_out_sums` gave."""
    sums: dict[UOp, UOp] = {}
    for node in _linear_part(term):
        if node.op in _LINEAR:
            sums[node] = node.with_src(tuple(sums[x] for x in node.src))
        elif node.op in (Op.REDUCE, Op.REDUCE_PREFIX):
            lengths = [None, *map(results.outside, node.src[1:])]
            sums[node] = results.history(node.src[0]).reduce(Op.ADD, 1 + node.arg.pop, lengths)
        elif node.op is Op.SCATTER_ADD:
            sums[node] = node.with_src((node.src[0], *map(results.history, node.src[1:])))
        else:
            sums[node] = results.history(node).reduce(Op.ADD)
    return sums[term]


def _linear_part(term: UOp) -> list[UOp]:
    return toposort([term], lambda u: u.src if u.op in _LINEAR else ())

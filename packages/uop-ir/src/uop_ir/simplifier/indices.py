"""Whole sums of integer scalars, by way of their linear form.

    (x + 1) + (y + 2) - x  ->  y + 3        (i * 4 + j) // 4  ->  i,  when j is in [0, 3]

A rule here looks at a whole region of the graph, and replaces it only by a cheaper one.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce

from uop_ir.linear import Linear
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.rewrite import Rules, const, pattern, var

rule = Rules()

# A rule gives up on a region of more ops than this, so that a long chain takes linear time.
MAX_REGION = 32

_CHAINS = (Op.XOR, Op.MAX, Op.MUL)


def is_index_arithmetic(node: UOp) -> bool:
    """Whether a rule here might apply to this node."""
    wanted = node.op in (Op.ADD, Op.DIV, Op.MOD, Op.CMPLT, *_CHAINS) and not node.shape
    return wanted and not node.src[0].dtype.is_float


def _is_linear(node: UOp) -> bool:
    by_constant = node.op in (Op.MUL, Op.DIV, Op.MOD) and node.src[1].op is Op.CONST
    return by_constant or node.op is Op.ADD


def _region(node: UOp, inside: Callable[[UOp], bool] = _is_linear) -> list[UOp] | None:
    """The nodes of one kind that are reached from `node` through each other, if they are few."""
    found = [node] if inside(node) else []
    for u in found:
        found += [x for x in dict.fromkeys(u.src) if inside(x) and x not in found]
        if len(found) > MAX_REGION:
            return None
    return found


def _cost(region: Sequence[UOp]) -> tuple[int, int]:
    return len(region), sum(u.op in (Op.DIV, Op.MOD) for u in region)


def _form(node: UOp) -> Linear:
    """The linear form, with its numbers wrapped as the dtype would wrap them."""
    form, wrap = Linear.of(node), node.dtype.convert
    terms = {term: int(wrap(c)) for term, c in form.terms.items() if wrap(c)}
    return Linear(terms, int(wrap(form.const)), node.dtype)


def _factored(form: Linear) -> UOp:
    """x * 4 + y * 4 as (x + y) * 4."""
    groups: dict[int, list[UOp]] = {}
    for term, c in form.terms.items():
        groups.setdefault(c, []).append(term)
    common = math.gcd(*groups)
    if common > 1 and (common in groups or -common in groups) and len(groups) > 1:
        inner = Linear({t: c // common for t, c in form.terms.items()}, 0, form.dtype)
        groups = {common: [_factored(inner)]}
    sums = {reduce(UOp.__add__, terms): c for c, terms in groups.items()}
    return Linear(sums, form.const, form.dtype).node()


def _cheapest(node: UOp, region: Sequence[UOp], form: Linear) -> UOp | None:
    """The form as a graph, if that is cheaper than `node`, and its interval is no wider."""
    best, least = None, _cost(region)
    for new in (form.node(), _factored(form)):
        parts = _region(new)
        as_tight = node.bounds[0] <= new.bounds[0] and new.bounds[1] <= node.bounds[1]
        if parts is not None and as_tight and _cost(parts) < least:
            best, least = new, _cost(parts)
    return best


@rule(pattern((Op.ADD, Op.MUL)))
def collect_terms(node: UOp) -> UOp | None:
    """An integer sum may be taken in any order, so like terms and constants come together."""
    if node.shape or not node.dtype.is_int or len(region := _region(node) or ()) < 2:
        return None
    return _cheapest(node, region, _form(node))


@rule(pattern((Op.DIV, Op.MOD), var("x"), const("c")))
def divide_terms(node: UOp, x: UOp, c: int) -> UOp | None:
    """Multiples of the divisor leave a division, when nothing is negative and nothing wraps."""
    if node.shape or c <= 0 or len(region := _region(node) or ()) < 2:
        return None
    return _cheapest(node, region, _form(x) // c if node.op is Op.DIV else _form(x) % c)


@rule(var("x").lt(var("y")))
def compare_difference(node: UOp, x: UOp, y: UOp) -> UOp | None:
    """x < y is known if the sign of x - y is, once the terms that both have are cancelled."""
    if node.shape or not x.dtype.is_int or _region(x) is None or _region(y) is None:
        return None
    left, right, (least, most) = _form(x), _form(y), x.dtype.limits
    if not all(least <= end <= most for form in (left, right) for end in form.bounds):
        return None
    low, high = (left - right).bounds
    return node.like(high < 0) if high < 0 or low >= 0 else None


@rule(pattern(_CHAINS))
def collect_operands(node: UOp) -> UOp | None:
    """A chain of integer xors, maxima or products has its constants joined and repeats dropped."""
    if node.shape or node.dtype.is_float:
        return None
    region = _region(node, lambda u: u.op is node.op)
    if region is None or len(region) < 2:
        return None
    # How many times each operand occurs. Sharing can make that huge, so the count is bounded too.
    times, pending = Counter[UOp](), [node]
    for _ in range(4 * MAX_REGION):
        if not pending:
            break
        u = pending.pop()
        if u.op is node.op:
            pending += u.src[::-1]
        else:
            times[u] += 1
    kept = {x: {Op.XOR: n % 2, Op.MAX: 1, Op.MUL: n}[node.op] for x, n in times.items()}
    operands = [x for x, n in kept.items() for _ in range(n)]
    numbers = [x for x in operands if x.op is Op.CONST]
    others = [x for x in operands if x.op is not Op.CONST]
    if pending or len(others) + bool(numbers) - 1 >= len(region):
        return None

    def join(a: UOp, b: UOp) -> UOp:
        return a.apply(node.op, b)

    parts = [*others, reduce(join, numbers)] if numbers else others
    return reduce(join, parts) if parts else node.like(0)

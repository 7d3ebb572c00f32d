"""Finding the steps of a Python loop in a graph, and making them a loop again.

    h1 = f(h0, x[0]);  h2 = f(h1, x[1]);  ...        becomes        hs = history of a loop over x
    stack(h1, h2, ...)                                              hs

Each round rolls up the earliest run of steps, and later runs then find rows of its histories among
their operands. So a forward pass, its backward pass and the sum of a weight's gradient become loops
in turn, and code no longer grows with the steps. Steps that differ, often the first and the last,
stay as they are. Only the order of those sums changes, and only under `fast` numerics.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, MOVEMENT_OPS, Op
from uop_ir.repeats.columns import TINY, Body, Column, IrregularError
from uop_ir.repeats.sums import sum_over_steps, take_out_sums
from uop_ir.repeats.views import views_among, wide_among
from uop_ir.walk import substitute, toposort, transform

# Fewer steps than this gain little. Elementwise steps would fuse into one kernel, so it takes more
# of them, and a carry that stays in the cache or that is no larger than what a step reads anyway.
FEWEST_STEPS, FEWEST_ELEMENTWISE_STEPS, SMALL_CARRY = 8, 32, 1 << 14
# The search ends once it has looked at each node about this many times.
MOST_VISITS = 64
# A node is known by its operands to this depth. Up to this many equal blocks may form one step.
DEPTH, MOST_BLOCKS = 3, 4
# So many of a step's ops are tried as the one that ends it.
MOST_CHAINS = 4

_FUSING = ELEMENTWISE_OPS | MOVEMENT_OPS | {Op.GUARD, Op.DETACH, Op.GATHER}
_SUMS = (Op.REDUCE, Op.REDUCE_PREFIX)


def roll_loops(roots: Sequence[UOp], reorder: bool) -> list[UOp]:
    """`roots`, which read no memory that they write, with loops. Sums may change with `reorder`."""
    roots, nodes = list(roots), toposort(roots)
    if reorder and any(u.op in _SUMS and _sum_each_product(u) for u in nodes):
        nodes = toposort(roots := transform(roots, _sum_each_product))
    search = _Search(reorder, MOST_VISITS * len(nodes))
    while search.budget > 0 and (rolled := search.roll_earliest(roots, nodes)):
        nodes = toposort(roots := rolled)
    return roots


def _sum_each_product(node: UOp) -> UOp | None:
    """`sum(a * b + c * d + ...)` as `sum(a * b) + sum(c * d) + ...`, if there are many.

    All the steps share one `expand(w)`, so the gradient of w arrives in the first form.
    """
    if node.op not in _SUMS or node.arg.op is not Op.ADD:
        return None
    x, *lengths = node.src
    terms = [x.src[0] if x.op is Op.PERMUTE else x]
    while terms[-1].op is Op.ADD:
        terms[-1:] = reversed(terms[-1].src)
    if len(terms) < FEWEST_STEPS or not all(map(_is_product, terms)):
        return None
    terms = [term.permute(x.arg) if x.op is Op.PERMUTE else term for term in reversed(terms)]
    return functools.reduce(UOp.__add__, (node.with_src((term, *lengths)) for term in terms))


def _is_product(x: UOp) -> bool:
    return x.op is Op.MUL and x in wide_among(toposort([x], _short_of_expands))


def _short_of_expands(x: UOp) -> Sequence[UOp]:
    return x.src if x.op in (Op.MUL, Op.PERMUTE, Op.RESHAPE) else ()


class _Search:
    def __init__(self, reorder: bool, budget: int) -> None:
        self.reorder, self.budget = reorder, budget
        self.refused: set[Column] = set()

    def roll_earliest(self, roots: list[UOp], nodes: list[UOp]) -> list[UOp] | None:
        self.budget -= len(nodes)
        position, wide = {node: k for k, node in enumerate(nodes)}, wide_among(nodes)
        # A running sum of wide terms is carried like any other.
        totals = {u for u in wide if u.op is Op.ADD and u.src[0].op in (Op.ADD, Op.MUL)}
        views = views_among(nodes) - totals
        for column, joined in _candidates(nodes, views):
            if column not in self.refused:
                body, first = self._match(column, position, views)
                if body and (rolled := self._roll(roots, body, position, joined, first)):
                    return rolled
                self.refused.add(column)
        return None

    def _match(
        self, column: Column, position: dict[UOp, int], views: set[UOp]
    ) -> tuple[Body | None, int]:
        """The body of as many of these steps as are alike, and the first of them."""
        first = 0
        while len(column) >= FEWEST_STEPS and self.budget > 0:
            body = Body(column, position, views)
            try:
                body.match()
                return body, first
            except IrregularError as error:
                column, first = column[error.steps], first + (error.steps.start or 0)
            finally:
                self.budget -= len(body.computed) + len(body.results)
        return None, first

    def _roll(
        self, roots: list[UOp], body: Body, position: dict[UOp, int], joined: UOp | None, first: int
    ) -> list[UOp] | None:
        """`roots` with the loop, if that pays. Its steps may be parts of `joined`, from `first`."""
        if _copies_too_much(body):
            return None
        loop, computed = body.loop, body.computed
        earliest = min(map(position.__getitem__, computed), default=len(position))
        sources = toposort(
            loop.given.values(), lambda u: u.src if position.get(u, earliest) >= earliest else ()
        )
        if not computed.keys().isdisjoint(sources):
            return None
        parts = joined.src if joined else ()
        before, after = parts[:first], parts[first + loop.steps :]

        def outside(node: UOp) -> Sequence[UOp]:
            if node is joined:
                return before + after
            return () if node in computed and node.op is not Op.REPEAT else node.src

        used = [u for u in toposort(roots, outside) if u in computed and u.op is not Op.REPEAT]
        carries = {following: carry for carry, following in loop.nexts.items()}
        values = {u: body.values[computed[u][0]] for u in used}
        watched = {values[u] for u in used if computed[u][1] < loop.steps - 1}
        watched |= {x for x in values.values() if x not in carries}
        watched |= {body.values[body.results]} if joined else set()
        sums = take_out_sums(loop, list(watched)) if self.reorder else {}
        if not _pays(body, bool(sums)):
            return None

        results, new = loop.close(), {}
        at_once = ELEMENTWISE_OPS if _is_elementwise_map(body) else ()
        histories = {x: results.history(x, at_once) for x in watched}
        for node, value in values.items():
            if value in watched:
                new[node] = histories[value].index(computed[node][1])
            elif (carry := carries[value]) in sums:
                new[node] = sums[carry][0] + sum_over_steps(sums[carry][1], results)
            else:
                new[node] = results.last(carry)
        if joined:
            others = substitute(before + after, new)
            rows = histories[body.values[body.results]]
            new[joined] = _joined(joined, others[:first], rows, others[first:])
        return substitute(roots, new)


def _is_elementwise_map(body: Body) -> bool:
    """Whether the steps are independent, and can be done all at once with no loop."""
    return not body.loop.nexts and all(u.op in ELEMENTWISE_OPS for u in body.computed)


def _copies_too_much(body: Body) -> bool:
    # Stacking the weights of a deep model would copy more than the loop saves.
    shared = sum(v.size for v in body.loop.constants)
    if sum(x.size for x in body.copies if x.size > TINY) > shared:
        return True
    # Written out, such a chain changes the caller's value in place. A loop would work on a copy.
    return any(x.op in (Op.UPDATE, Op.SCATTER_ADD) for x in body.loop.nexts.values())


def _pays(body: Body, has_sums: bool) -> bool:
    loop, ops = body.loop, {u.op for u in body.computed}
    if has_sums:
        return True
    if _is_elementwise_map(body):
        return not body.copies
    if not ops <= _FUSING:
        return True
    carried = sum(v.size for v in loop.starts)
    is_cheap = carried <= max(SMALL_CARRY, sum(v.size for v in loop.sequences))
    # A stencil reads its carry at several offsets, so each step would be stored in any case.
    return (is_cheap or Op.SHRINK in ops) and loop.steps >= FEWEST_ELEMENTWISE_STEPS


def _joined(node: UOp, before: list[UOp], rows: UOp, after: list[UOp]) -> UOp:
    """The STACK or CAT `node`, with `rows` for a run of its parts."""
    axis = 0 if node.op is Op.STACK else node.arg
    if node.op is Op.STACK:
        before, after = ([UOp.stack(parts)] if parts else [] for parts in (before, after))
    else:
        steps, *shape = rows.shape
        shape[axis] *= steps
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(rows.shape))]
        rows = rows.permute(order).reshape(tuple(shape))
    return UOp(Op.CAT, (*before, rows, *after), axis) if before or after else rows


def _candidates(nodes: list[UOp], views: set[UOp]) -> Iterator[tuple[Column, UOp | None]]:
    """Columns that may be the results of steps, the earliest first. Some are a node's parts."""
    depth: dict[UOp, int] = {}
    for node in nodes:
        depth[node] = 1 + max(map(depth.__getitem__, node.src), default=0)
    found: list[tuple[Column, UOp | None]] = [(x, None) for x in _chains(nodes, depth, views)]
    joins = (u for u in nodes if u.op in (Op.STACK, Op.CAT))
    found += [(u.src, u) for u in joins if u.src[0].op is not Op.CONST]
    found = [(column, joined) for column, joined in found if len(column) >= FEWEST_STEPS]
    found.sort(key=lambda pair: depth[pair[1] or pair[0][-1]], reverse=True)
    while found:
        column, joined = found[-1]
        if joined:
            yield found.pop()
            continue
        # Each op of a step has a chain, and the deepest of them ends where the step ends.
        reach = depth[column[-1]] + 2 * (depth[column[-1]] - depth[column[0]]) // len(column)
        family = [chain for chain, joined in found if not joined and depth[chain[-1]] <= reach]
        found = [pair for pair in found if pair[1] or depth[pair[0][-1]] > reach]
        by_length = {len(chain): chain for chain in reversed(family)}
        deepest = sorted(by_length.values(), key=lambda chain: -depth[chain[-1]])[:MOST_CHAINS]
        for blocks in range(1, MOST_BLOCKS + 1):
            yield from ((chain[::-blocks][::-1], None) for chain in deepest)


def _chains(nodes: list[UOp], depth: dict[UOp, int], views: set[UOp]) -> list[Column]:
    """Runs of nodes that look alike, each of them on the longest path to the next."""
    plain = {u: hash((u.op, u.op is Op.CONST or u.arg, u.dtype, u.shape)) for u in nodes}
    looks = plain
    for _ in range(DEPTH - 1):
        looks = {u: hash((plain[u], *map(looks.__getitem__, u.src))) for u in nodes}
    above: dict[UOp | None, list[UOp]] = defaultdict(list)
    for node in nodes:
        above[max(node.src, key=depth.__getitem__, default=None)].append(node)

    # Walk that tree depth first. For each look, `path` has the nodes on the way here.
    path: dict[int, list[UOp]] = defaultdict(list)
    previous: dict[UOp, UOp] = {}
    ends: dict[UOp, UOp] = {}  # the deepest end of a chain, by its start
    pending = [(node, True) for node in above[None]]
    while pending:
        node, is_entered = pending.pop()
        if node.src and node not in views and node.op is not Op.REPEAT:
            alike = path[looks[node]]
            if not is_entered:
                alike.pop()
                continue
            if alike:
                previous[node] = alike[-1]
                if depth[node] > depth[ends.get(alike[0], alike[0])]:
                    ends[alike[0]] = node
            alike.append(node)
            pending.append((node, False))
        pending += [(user, True) for user in above.get(node, ())]

    chains = [[end] for end in ends.values()]
    for chain in chains:
        while chain[-1] in previous:
            chain.append(previous[chain[-1]])
    return [tuple(reversed(chain)) for chain in chains]

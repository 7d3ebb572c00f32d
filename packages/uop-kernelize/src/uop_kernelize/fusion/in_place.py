"""Let a block take over the memory of the one that it replaces, and drop the copy between them.

    for i: y[i] = x[i]                                  for i: t[i] = p[i] - lr * g[i]
    for j: y[n + j] = patch[j]                          for i: p[i] = t[i]

    for j: x[n + j] = patch[j]                          for i: p[i] = p[i] - lr * g[i]

Until here each value has a block of its own, so fusion need not think of what is overwritten. A
block can be the *heir* of an older one if all else that uses the older can run first, and if the
heir's first nest reads the older only at the element that it writes. If not, the copy stays.
"""

from __future__ import annotations

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from uop_ir import Kernel, Op, UOp, substitute
from uop_kernelize.fusion.dag import Vertex, dependencies
from uop_kernelize.fusion.rows import Group
from uop_kernelize.nests.blocks import Blocks, Step
from uop_kernelize.nests.nest import Nest, copied_by, views_in

Heirs = dict[UOp, UOp]  # each heir, and the older block


def write_in_place(groups: list[Group], blocks: Blocks) -> list[Group]:
    """The groups, in an order that lets heirs move in, and then the copies to the caller."""
    if not (blocks.updated or blocks.deliveries):
        return groups
    groups, heirs = _ordered(groups, _wanted(blocks))
    homes = _homes(heirs, blocks)
    for moved in (blocks.single, blocks.free):
        moved.difference_update(homes, homes.values())
    groups += [Group((copy,)) for copy in blocks.deliveries]
    groups = [_moved(group, homes) for group in groups]
    return [group for group in groups if group.steps]


def _wanted(blocks: Blocks) -> Heirs:
    """Chains of blocks, each made from the last. One that ends in a buffer also starts there."""
    delivered = {copy.reads[0]: copy.writes[0] for copy in blocks.deliveries}
    heir_of = {old: new for new, old in blocks.updated.items() if old not in delivered}
    wanted = {new: old for old, new in heir_of.items()}
    for block, buffer in delivered.items():
        if blocks.is_temporary(block):
            while block in wanted:
                block = wanted[block]
            wanted[block] = buffer
    return wanted


def _ordered(groups: list[Group], wanted: Heirs) -> tuple[list[Group], Heirs]:
    """Hold an heir's first group back for the older block's other users, while anything can run."""
    vertices = dependencies(groups)
    users: dict[UOp, set[Vertex[Group]]] = defaultdict(set)  # those that are still to run
    claims: dict[Vertex[Group], Heirs] = defaultdict(dict)
    for vertex in vertices:
        for new in vertex.item.writes:
            if new in wanted and new not in users:
                claim = claims[vertex] | {new: wanted[new]}
                if _can_move_in(vertex.item, claim):
                    claims[vertex] = claim
        for block in (*vertex.item.reads, *vertex.item.writes):
            users[block].add(vertex)
    claimant = {old: vertex for vertex, claim in claims.items() for old in claim.values()}

    def granted(vertex: Vertex[Group]) -> Heirs:
        claim = claims[vertex].items()
        return {new: old for new, old in claim if users[old] <= {vertex}}

    needs = {vertex: len(vertex.before) for vertex in vertices}
    ready = [vertex.position for vertex in vertices if not vertex.before]
    held: set[int] = set()
    order: list[Group] = []
    heirs: Heirs = {}
    while ready or held:
        vertex = vertices[heapq.heappop(ready) if ready else min(held)]
        if vertex.position not in held and granted(vertex) != claims[vertex]:
            held.add(vertex.position)
            continue
        held.discard(vertex.position)
        heirs |= granted(vertex)
        order.append(vertex.item)
        for block in (*vertex.item.reads, *vertex.item.writes):
            users[block].discard(vertex)
            if (other := claimant.get(block)) and other.position in held:
                held.remove(other.position)
                heapq.heappush(ready, other.position)
        for later in vertex.after:
            needs[later] -= 1
            if not needs[later]:
                heapq.heappush(ready, later.position)
    return order, heirs


def _can_move_in(group: Group, heirs: Heirs) -> bool:
    for new, old in heirs.items():
        step = next(step for step in group.steps if new in step.writes)
        nest = step.work
        if isinstance(nest, Kernel) or any(old in s.reads for s in group.steps if s is not step):
            return False
        written = next(view.src[1] for view in nest.writes if view.memory is new)
        reads = [view for view in nest.reads if view.memory is old]
        if any(view in nest.term_reads or view.src[1] is not written for view in reads):
            return False
        if _loads_first(nest.effects, heirs) is None:
            return False
    return True


def _loads_first(effects: tuple[UOp, ...], homes: Heirs) -> tuple[UOp, ...] | None:
    """The effects, ordered so that none reads what another has overwritten, if that can be done."""
    if len(effects) == 1:
        return effects
    reads = {u: {homes.get(block, block) for block in _blocks_read(u)} for u in effects}
    written = {u: homes.get(u.memory, u.memory) for u in effects if u.op is Op.STORE}
    earlier = {
        u: [x for x in effects if x is not u and written.get(u) in reads[x]] for u in effects
    }
    try:
        return tuple(graphlib.TopologicalSorter(earlier).static_order())
    except graphlib.CycleError:
        return None


@lru_cache(maxsize=1024)
def _blocks_read(effect: UOp) -> set[UOp]:
    return {view.memory for view in views_in(effect)}


def _homes(heirs: Heirs, blocks: Blocks) -> dict[UOp, UOp]:
    """Each chain lives in the caller's buffer if it has one, and else in its first block."""
    first: dict[UOp, UOp] = {}
    for new, old in heirs.items():  # in the order in which they run
        first[new] = first.setdefault(old, old)
    ends = {start: block for block, start in first.items() if not blocks.is_temporary(block)}
    return {block: ends.get(start, start) for block, start in first.items()}


def _moved(group: Group, homes: dict[UOp, UOp]) -> Group:
    if homes.keys().isdisjoint((*group.reads, *group.writes)):
        return group
    return replace(group, steps=tuple(_moved_steps(group.steps, homes)))


def _moved_steps(steps: Iterable[Step], homes: dict[UOp, UOp]) -> Iterable[Step]:
    for step in steps:
        own = {block: homes.get(block, block) for block in (*step.reads, *step.writes)}
        if isinstance(step.work, Nest):
            source = copied_by(step.work)
            if source is None or own[source] is not own[step.writes[0]]:
                effects = _loads_first(step.work.effects, own)
                assert effects is not None, "`_can_move_in` found an order"
                yield replace(step, work=replace(step.work, effects=effects).renamed(own))
        else:
            params, body = map(own.__getitem__, step.work.params), substitute(step.work.body, own)
            yield replace(step, work=Kernel(step.work.name, tuple(params), tuple(body)))

"""An upcast loop that updates a row of totals is written out as vectors. No result changes.

    for j in unroll(16):                  for h in unroll(2):
      old[0] = acc[j]                       for l in vector(8):
      acc[j] = old[0] + a * b[j]              old[l] = acc[h * 8 + l]
                                              acc[h * 8 + l] = old[l] + a * b[h * 8 + l]

A C compiler finds vectors by starting from stores to memory. Once a tile's totals are variables it
finds none, and the tile would be slower than the plain loops that it replaces.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from uop_ir.hazards import may_fault
from uop_ir.linear import Linear
from uop_ir.node import UOp
from uop_ir.ops import AxisKind, Op
from uop_ir.plan import Kernel
from uop_ir.statements import inner_statements, map_statements
from uop_ir.walk import substitute, toposort


def vectorise_totals(kernel: Kernel, vector_bytes: int) -> Kernel:
    ranges = [u for u in toposort(kernel.body) if u.op is Op.RANGE]
    if not any(loop.arg.kind is AxisKind.UNROLL for loop in ranges):
        return kernel
    numbers, copies = itertools.count(1 + max(r.arg.id for r in ranges)), _copies(kernel.body)

    def change(statement: UOp, inside: list[UOp]) -> list[UOp]:
        if statement.op is not Op.END:
            return [statement]
        *stores, loop = statement.src
        lanes = _lanes(loop, stores, copies[statement], vector_bytes)
        if lanes < 2:
            return [loop.end(*inside)]
        count = loop.src[0]
        whole = UOp.range(count.like(count.arg // lanes), next(numbers), AxisKind.UNROLL)
        lane = UOp.range(count.like(lanes), next(numbers), AxisKind.VECTOR)
        new = {loop: whole * lanes + lane}
        for view in (store.src[0] for store in stores if store.src[0].memory in copies[statement]):
            new[view] = UOp.alloc(view.memory.arg, view.dtype, lanes).at(lane)
        return [whole.end(lane.end(*substitute(stores, new)))]

    return replace(kernel, body=map_statements(kernel.body, change))


def _copies(body: Sequence[UOp]) -> defaultdict[UOp, set[UOp]]:
    """For each loop, the scratch of one element that only its own statements use."""
    loops = [u for u in toposort(body, inner_statements) if u.op is Op.END]
    users: dict[UOp, list[UOp | None]] = defaultdict(list)
    for loop in (None, *loops):
        statements = inner_statements(loop) if loop else body
        for node in toposort([s.src[-1] if s.op is Op.END else s for s in statements]):
            if node.op is Op.ALLOC and node.size == 1:
                users[node].append(loop)
    copies = defaultdict(set)
    for scratch, (first, *others) in users.items():
        if first and not others:
            copies[first].add(scratch)
    return copies


def _lanes(loop: UOp, stores: Sequence[UOp], copies: set[UOp], vector_bytes: int) -> int:
    """How many iterations can run at once. It is 1 unless each keeps to totals of its own."""
    if loop.arg.kind is not AxisKind.UNROLL or any(s.op is not Op.STORE for s in stores):
        return 1
    written = {store.src[0].memory: store.src[0] for store in stores}
    totals = [view for memory, view in written.items() if memory not in copies]
    if not totals or not all(_is_a_total(view, loop) for view in totals):
        return 1
    unset, is_updated = set(copies), False
    for store in stores:
        for node in toposort(store.src):
            if may_fault(node):
                return 1
            if node.op is Op.SHRINK and written.get(node.memory, node) is not node:
                return 1  # another iteration's element
            if node.op is Op.LOAD and node.src[0].memory in unset:
                return 1  # a value that is carried over from the iteration before
            is_updated = is_updated or (node.op is Op.LOAD and node.src[0] in totals)
        unset.discard(store.src[0].memory)
    count: int = loop.src[0].arg
    widest = vector_bytes // max(view.dtype.itemsize for view in totals)
    return min(count & -count, widest) if is_updated else 1


def _is_a_total(view: UOp, loop: UOp) -> bool:
    """Whether a view is of float scratch, and moves by one element in each iteration."""
    if view.memory.op is not Op.ALLOC or not view.dtype.is_float or view.dtype.itemsize < 4:
        return False
    terms = Linear.of(view.src[1]).terms
    rest = toposort([term for term in terms if term is not loop])
    return terms.get(loop) == 1 and not any(u is loop or u.op is Op.LOAD for u in rest)

"""Scratch that every step of a loop would fill alike is filled once, before the loop.

    for step:                                   for task: kept[task] = panel of w
        for task:               becomes         for step:
            a = panel of w                          for task:
            y = h @ a                                   y = h @ kept[task]

So a recurrent layer packs its weights once for the whole sequence.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from uop_ir.dtype import DType, dtypes
from uop_ir.graph import version_of
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import toposort, transform

# What is kept may be this many times as large as the buffers that it is made from.
MOST_GROWTH = 2


def hoist_fills(
    body: Sequence[UOp], step: UOp, new_buffer: Callable[[DType, int], UOp]
) -> tuple[list[UOp], list[UOp]]:
    """The statements to run before the loop over `step`, and what is left of its `body`."""
    stores = [u for u in toposort(body) if u.op is Op.STORE]
    written = {version_of(u.src[0]) for u in stores}
    before: list[UOp] = []

    def hoist(statement: UOp, later: list[UOp], around: list[UOp]) -> list[UOp] | None:
        """The `later` statements of its block, once this one has been moved out, if it can be."""
        nodes = set(toposort([statement]))
        sources = {version_of(u.src[0]) for u in nodes if u.op is Op.LOAD}
        if step in nodes or not sources or sources & written:
            return None
        if (scratch := _filled(statement, around)) is None:
            return None
        if any(version_of(u.src[0]) is scratch and u not in nodes for u in stores):
            return None
        # Each turn of the loops that it depends on gets a copy of its own.
        loops = [loop for loop in around if loop in nodes]
        size = scratch.size * math.prod(loop.bounds[1] + 1 for loop in loops)
        if size > MOST_GROWTH * sum(x.size for x in sources):
            return None
        turn = UOp.const(0, dtypes.i64)
        for loop in loops:
            turn = turn * (loop.bounds[1] + 1) + loop.cast(dtypes.i64)
        kept = new_buffer(scratch.dtype, size)

        def move(node: UOp) -> UOp | None:
            if node.op is Op.SHRINK and node.src[0] is scratch:
                return kept.at(turn * scratch.size + node.src[1].cast(dtypes.i64))
            return None

        fill, *later = transform([statement, *later], move)
        for loop in reversed(loops):
            fill = loop.end(fill)
        before.append(fill)
        return later

    def visit(block: list[UOp], around: list[UOp]) -> list[UOp]:
        left = []
        while block:
            statement, *block = block
            if statement.op is not Op.END:
                left.append(statement)
            elif (later := hoist(statement, block, around)) is not None:
                block = later
            else:
                *inner, loop = statement.src
                left += [loop.end(*inner)] if (inner := visit(inner, [*around, loop])) else []
        return left

    left = visit(list(body), [])
    # Scratch that is also read outside the block that fills it has to stay as it was.
    nodes = toposort(left)
    unfilled = {u for u in nodes if u.op is Op.ALLOC}
    unfilled -= {version_of(u.src[0]) for u in nodes if u.op is Op.STORE}
    return ([], list(body)) if unfilled else (before, left)


def _filled(statement: UOp, around: Sequence[UOp]) -> UOp | None:
    """The scratch that a nest of loops stores to, if it does so at the same places every time."""
    while statement.op is Op.END and len(statement.src) == 2:
        statement, loop = statement.src
        if loop.src[0].op is not Op.CONST:
            return None
    if statement.op is not Op.STORE or (scratch := version_of(statement.src[0])).op is not Op.ALLOC:
        return None
    return scratch if set(around).isdisjoint(toposort([statement.src[0]])) else None

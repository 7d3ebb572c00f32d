"""The user's lines behind a step's nodes, and each line's share of a kernel.

Fused ops run as one loop, so no clock can tell them apart. A kernel's time is shared among them by
how many elements each computes.
"""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from uop_ir.node import UOp
from uop_ir.ops import MOVEMENT_OPS, Op
from uop_ir.origins import Origin, Origins
from uop_ir.walk import toposort

CONTEXT = 8  # lines of source on either side of one that is named
WIDEST = 300  # characters; a line of a `.uir` file may hold megabytes of data
_NO_WORK = MOVEMENT_OPS | {Op.LOAD, Op.STORE, Op.AFTER, Op.BUFFER, Op.ALLOC, Op.CONST}


class Lines:
    """The distinct origins under `roots`. `numbers` says which of them each node has."""

    def __init__(self, roots: Sequence[UOp], known: Origins) -> None:
        nodes = toposort(roots)
        found = {node: origin for node in nodes if (origin := known.get(node))}
        found |= {x: found[u] for u in found for x in u.src if x.op is Op.IOTA}
        found |= _updates(nodes, found)
        self.origins = {origin: k for k, origin in enumerate(dict.fromkeys(found.values()))}
        self.numbers = {node: self.origins[origin] for node, origin in found.items()}

    def shares(self, nodes: Sequence[UOp]) -> list[tuple[int, float]]:
        """The origins of one kernel's nodes, each with its share of the work, the largest first."""
        named = [u for u in nodes if u in self.numbers]
        work: Counter[int] = Counter()
        for node in [u for u in named if u.op not in _NO_WORK] or named:
            work[self.numbers[node]] += max(1, *(x.size for x in _sized_by(node)))
        return [(number, amount / work.total()) for number, amount in work.most_common()]

    def tables(self) -> dict[str, Any]:
        """The origins, whose lines are (file, line) pairs of numbers, and the files' text."""
        named: dict[str, set[int]] = {}
        for file, line in (place for origin in self.origins for place in origin.lines):
            named.setdefault(file, set()).add(line)
        number = {file: k for k, file in enumerate(named)}
        return {
            "origins": [
                {"op": op, "phase": phase, "lines": [(number[file], n) for file, n in lines]}
                for op, lines, phase in self.origins
            ],
            "files": [_excerpt(file, lines) for file, lines in named.items()],
        }


def is_matmul(node: UOp) -> bool:
    """Whether this sums the products of two broadcast operands, however the user spelled that."""

    def unmoved(x: UOp) -> UOp:
        while x.op in (Op.PERMUTE, Op.RESHAPE):
            x = x.src[0]
        return x

    if node.op is not Op.REDUCE or node.arg.op is not Op.ADD:
        return False
    term = unmoved(node.src[0])
    factors = map(unmoved, term.src)
    return term.op is Op.MUL and all(x.op is Op.EXPAND and x.src[0].size > 1 for x in factors)


def _sized_by(node: UOp) -> Sequence[UOp]:
    return node.src if node.op in (Op.REDUCE, Op.FOLD, Op.CHECK, Op.KERNEL) else [node]


def _updates(nodes: Sequence[UOp], found: dict[UOp, Origin]) -> dict[UOp, Origin]:
    """What uses a gradient, and has none taken of it, is an update that was written by hand."""
    gradients = {u for u, origin in found.items() if origin.phase == "backward"}
    later, earlier = set(gradients), set(toposort(gradients))
    for node in nodes:
        if not later.isdisjoint(node.src):
            later.add(node)
    return {u: found[u]._replace(phase="update") for u in later - earlier if u in found}


def _excerpt(file: str, named: set[int]) -> dict[str, Any]:
    linecache.checkcache(file)
    text = [] if Path(file).is_fifo() else linecache.getlines(file)  # a pipe has been read
    near = {n + k for n in named for k in range(-CONTEXT, CONTEXT + 1) if 0 < n + k <= len(text)}
    lines = [(n, text[n - 1].rstrip()[:WIDEST] if n in near else "") for n in sorted(near | named)]
    return {"name": Path(file).name, "lines": lines}

"""How much a kernel does, worked out from its loops without running it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from uop_ir.dtype import dtypes
from uop_ir.folding import fold_op
from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, Op
from uop_ir.ranges import NO_RANGES, open_ranges
from uop_ir.walk import toposort


def value_at(
    root: UOp,
    counters: Mapping[UOp, int],
    otherwise: Callable[[UOp, list[Any]], Any] = lambda node, operands: None,
) -> Any:
    """A scalar of a kernel, given its loops' counters. None if it cannot be known.

    `otherwise` is asked for what does not fold: a math op, or a load, whose operand is its offset.
    """
    values: dict[UOp, Any] = {}
    for node in toposort([root], _scalar_operands):
        src = [values[x] for x in _scalar_operands(node)]
        if node.op is Op.CONST or node.op is Op.RANGE:
            values[node] = node.arg if node.op is Op.CONST else counters.get(node)
        elif None in src:
            values[node] = None
        else:
            folded = fold_op(node, src) if node.op in ELEMENTWISE_OPS else None
            values[node] = otherwise(node, src) if folded is None else folded
    return values[root]


def _scalar_operands(node: UOp) -> Sequence[UOp]:
    if node.op is Op.LOAD:
        return node.src[0].src[1:]
    return () if node.op is Op.RANGE else node.src


def flops_by_loop(body: Sequence[UOp]) -> dict[UOp | None, int]:
    """The float ops of one iteration of each loop, less its inner loops'. None is the outside.

    An op counts once however many statements use it, and only in the loops where it can change.
    """
    nodes = toposort(body)
    opened = dict(open_ranges(nodes))
    written = {node.memory for node in nodes if node.op is Op.STORE}
    changing: set[UOp] = set()
    for node in nodes:
        if (node.op is Op.LOAD and node.memory in written) or not changing.isdisjoint(node.src):
            changing.add(node)
    found: dict[UOp | None, set[object]] = defaultdict(set)
    pending: list[tuple[UOp, tuple[UOp, ...]]] = [(statement, ()) for statement in body]
    while pending:
        statement, ends = pending.pop()
        if statement.op is Op.END:
            pending += [(inner, (*ends, statement)) for inner in statement.src[:-1]]
            continue
        for node in filter(_is_flop, toposort([statement])):
            ranges = opened.get(node, NO_RANGES)
            around = [end for end in ends if node in changing or end.src[-1] in ranges]
            # A value that is made of what the kernel writes is new in each statement.
            found[around[-1] if around else None].add((node, node in changing and statement))
    return {end: len(ops) for end, ops in found.items()}


def _is_flop(node: UOp) -> bool:
    computes = node.op in ELEMENTWISE_OPS and node.op not in (Op.CAST, Op.BITCAST)
    return computes and node.dtype in (dtypes.f32, dtypes.f64)


def count_flops(body: Sequence[UOp]) -> int | None:
    """The float ops that a kernel's statements run, or None if that depends on the data."""
    per_iteration = flops_by_loop(body)
    counts = [node.src[0] for node in toposort(body) if node.op is Op.RANGE]
    steering = {node for node in toposort(counts) if node.op is Op.RANGE}  # they change a count
    total = per_iteration.get(None, 0)
    pending: list[tuple[UOp, dict[UOp, int], int]] = [(statement, {}, 1) for statement in body]
    while pending and per_iteration:
        end, counters, times = pending.pop()
        if end.op is not Op.END:
            continue
        *inside, loop = end.src
        if (count := value_at(loop.src[0], counters)) is None:
            return None
        total += times * max(count, 0) * per_iteration.get(end, 0)
        if loop in steering:
            pending += [(s, counters | {loop: k}, times) for k in range(count) for s in inside]
        elif count > 0:
            pending += [(s, counters, times * count) for s in inside]
    return total

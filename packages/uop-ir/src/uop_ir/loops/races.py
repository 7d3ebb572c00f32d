"""Thread loops: which scratch is private to an iteration, and the rule that rules out races.

An alloc is private if one thread loop holds all its accesses. Any other storage that a thread loop
stores into is cut into blocks of one size, the stride, and iteration t must stay within block t:

    t * 6 + c * 2 + 1, for c in 0..2      elements 6t + 1 to 6t + 5       valid
    t * 6 + c * 2 + 2                     elements 6t + 2 to 6t + 6       6t + 6 is in the next

The rule reads offsets as they are written, so that every compiler of the language agrees on it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from uop_ir.interval import Interval
from uop_ir.loops.nest import Nest, RuleError
from uop_ir.node import UOp
from uop_ir.ops import AxisKind, Op
from uop_ir.walk import toposort

IntervalOf = Callable[[UOp], Interval]


def check_thread_loops(nest: Nest, interval: IntervalOf = lambda u: u.bounds) -> dict[UOp, UOp]:
    """Raise `RuleError` for a thread loop that is nested or may race.

    Returns each private alloc, with the range of its loop.
    """
    threads = {loop for loop in nest.ends if loop.arg.kind is AxisKind.PARALLEL}
    if not threads:
        return {}
    for loop, end in nest.ends.items():
        if loop in threads and (outer := threads.intersection(nest.loops(end))):
            message = "expected no thread loop inside another, found {} inside {}"
            raise RuleError(end, message, loop, outer.pop())
    private, rules = {}, {loop: RaceRule(nest, loop, interval) for loop in threads}
    for storage, accesses in nest.accesses.items():
        by_loop: dict[UOp | None, list[UOp]] = defaultdict(list)  # None is outside them all
        for access in accesses:
            by_loop[next((r for r in nest.loops(access) if r in threads), None)].append(access)
        for place, inside in by_loop.items():
            if place is None:
                continue
            if storage.op is Op.ALLOC and len(by_loop) == 1:
                private[storage] = place
                continue
            try:
                rules[place].check(storage, inside)
            except RuleError as error:
                if storage.op is Op.ALLOC:
                    outside = next(some[0] for r, some in by_loop.items() if r is not place)
                    error.related.append((outside, "the alloc is shared because of this access"))
                raise
    return private


class _Sum(NamedTuple):
    """Some terms: up to two that have the thread's range open, and the interval of the others."""

    varying: tuple[UOp, ...]
    low: int
    high: int


class RaceRule:
    """The rule for one loop."""

    def __init__(self, nest: Nest, loop: UOp, interval: IntervalOf) -> None:
        self.nest, self.loop, self.interval = nest, loop, interval
        self._sums: dict[UOp, _Sum] = {}

    def check(self, storage: UOp, accesses: Sequence[UOp]) -> None:
        """`accesses` are all those to a shared storage inside the loop."""
        first = next((access for access in accesses if access.op is Op.STORE), None)
        if first is None:
            return
        strides: dict[UOp, int] = {}
        for access in accesses:
            found = self._stride(access.src[0])
            if isinstance(found, str):
                rival = access if access.op is Op.STORE else first
                raise self._race(storage, access, rival, found)
            strides[access] = found
        for access, stride in strides.items():
            if stride != strides[first]:
                problem = f"expected one stride, found {stride} here and {strides[first]} there"
                raise self._race(storage, access, first, problem)

    def _stride(self, view: UOp) -> int | str:
        """The stride of a view that stays in its iteration's block; otherwise, what is wrong."""
        varying, low, high = self._sum(view)
        if len(varying) != 1:
            found = "several" if varying else "none"
            return f"expected one term of the offset to depend on {{0}}, found {found}"
        factors = varying[0].src if varying[0].op is Op.MUL else (*varying, self.loop.like(1))
        literals = [x.arg for x in factors if x.op is Op.CONST and x.arg >= 1]
        if self.loop not in factors or not literals:
            return "expected a term that is {0}, or {0} times a positive literal, found another"
        stride, last = int(literals[0]), high + view.size - 1
        if low < 0 or last >= stride:
            return (
                f"expected each iteration to stay from 0 to {stride - 1} elements past "
                f"{{0}} * {stride}, found {low} to {last}"
            )
        return stride

    def _sum(self, view: UOp) -> _Sum:
        """The terms of a view's offsets. A node that is reached twice counts twice."""
        for node in toposort([view], lambda u: () if u in self._sums else _summands(u)):
            if node in self._sums:
                continue
            if parts := [self._sums[x] for x in _summands(node)]:
                varying = tuple(term for part in parts for term in part.varying)[:2]
                found = _Sum(varying, sum(p.low for p in parts), sum(p.high for p in parts))
            elif node.is_memory:
                found = _Sum((), 0, 0)
            elif self.loop in self.nest.open.get(node, ()):
                found = _Sum((node,), 0, 0)
            else:
                found = _Sum((), *self.interval(node))
            self._sums[node] = found
        return self._sums[view]

    def _race(self, storage: UOp, access: UOp, rival: UOp, problem: str) -> RuleError:
        whom = "itself" if rival is access else "the store {2}"
        message = f"may race with {whom} on {{1}}, in two iterations of {{0}}: {problem}"
        error = RuleError(access, message, self.loop, storage, rival)
        error.related.append((rival, "the other access, made by another iteration"))
        return error


def _summands(node: UOp) -> Sequence[UOp]:
    """What an offset is the sum of. For a view, that is the view under it and its own offset."""
    return node.src if node.op is Op.ADD or (node.op is Op.SHRINK and node.is_memory) else ()

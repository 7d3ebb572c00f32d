"""The fault pass: whatever can go wrong becomes a CHECK, and then nothing else can.

    div a b        becomes        check (b != 0);  div a (where (b != 0) b 1)

A check is a root of its own and covers the op's whole shape. So later stages may drop, move or
recompute any value, and a fault in an unchosen arm or a cropped element still counts. Codes are
handed out in the order of evaluation, so the lowest that fails is the first that would have.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from uop_ir.dtype import dtypes
from uop_ir.graph import Graph
from uop_ir.hazards import Offset, is_in_range, may_fault, offsets_of
from uop_ir.node import UOp
from uop_ir.ops import Hazard, Op
from uop_ir.origins import Origins
from uop_ir.plan import Kernel
from uop_ir.repeats.loop import Loop, Question, rewrite_loops
from uop_ir.statements import map_statements
from uop_ir.walk import toposort, transform

# `require(condition, hazard)` asks for a check that every element of the condition is true.
Require = Callable[[UOp, Hazard], None]


def make_faults_explicit(graph: Graph, checks: bool = True, keep: int | None = None) -> Graph:
    """`graph` with no op that can fault, and no ASSERT, GUARD, PARAM or DETACH.

    The first `keep` hazards (by default, all that it has) keep their codes. Without `checks`, the
    program is trusted not to fault: nothing is added, and asserts are dropped.
    """
    if not checks:
        roots = [root for root in graph.roots if root.op is not Op.ASSERT]
        return graph.with_roots(transform(roots, _trust))
    faults = _Faults(graph.hazards, len(graph.hazards) if keep is None else keep)
    found: list[UOp] = []
    roots = transform(graph.roots, lambda node: faults.secure(node, found))
    versions = [root for root in roots if root.op not in (Op.ASSERT, Op.CHECK)]
    return Graph(graph.buffers, tuple(dict.fromkeys(found + versions)), tuple(faults.hazards))


def secure_loops(
    roots: Sequence[UOp], expand: Callable[[list[UOp]], list[UOp]], checks: bool
) -> list[UOp]:
    """`roots` with loops in which nothing can fault. Each body first goes through `expand`.

    A check in a body becomes a carry that says whether it has held so far. After the loop, a GUARD
    reads that, so the loop itself stays a plain value.
    """

    def secure(loop: Loop, questions: list[Question]) -> list[UOp]:
        faults, found = _Faults((), 0), list[UOp]()

        def safe(node: UOp) -> UOp | None:
            if node.op is Op.PARAM:
                return None
            return faults.secure(node, found) if checks else _trust(node)

        def change(body: list[UOp]) -> list[UOp]:
            return transform(secure_loops(expand(body), expand, checks), safe)

        values = [value for _, value in questions]
        loop.prune(values)
        values = loop.rewrite(values, change)
        flags = [loop.carry(UOp.const(True, dtypes.bool)) for _ in found]
        for flag, check in zip(flags, found, strict=True):
            failures = (check.src[0] ^ True).cast(dtypes.i32).reshape((check.src[0].size,))
            loop.nexts[flag] = flag.apply(Op.AND, failures.reduce(Op.MAX).lt(1))
        results = loop.close()
        first, *others = (
            results.last(value) if op is Op.LAST else results.history(value)
            for (op, _), value in zip(questions, values, strict=True)
        )
        for flag, hazard in zip(flags, faults.hazards, strict=True):
            first = UOp(Op.GUARD, (first, results.last(flag)), hazard)
        return [first, *others]

    return rewrite_loops(roots, secure)


def _trust(node: UOp) -> UOp | None:
    if node.op is Op.KERNEL:
        body = transform(node.arg.body, _trust)
        return UOp(Op.KERNEL, node.src, replace(node.arg, body=tuple(body)))
    if node.op is Op.PARAM:
        return node.like(0)
    return node.src[0] if node.op in (Op.GUARD, Op.DETACH) else None


class _Faults:
    """The hazards met so far. Each one's place in the list is its code."""

    def __init__(self, given: Sequence[Hazard], keep: int) -> None:
        self.given, self.keep = given, keep
        self.hazards = list(given[:keep])

    def secure(self, node: UOp, checks: list[UOp]) -> UOp | None:
        """A safe node to stand for this one. What must be checked is added to `checks`."""

        def require(condition: UOp, hazard: Hazard) -> None:
            if condition.size and not condition.bounds[0]:
                checks.append(UOp(Op.CHECK, (condition,), len(self.hazards)))
                self.hazards.append(hazard)
                if origins := Origins.current():
                    origins.claim(checks[-1:], origins.get(node))

        if node.op is Op.KERNEL:
            return UOp(Op.KERNEL, node.src, self._secure_kernel(node.arg))
        if node.op is Op.AFTER and node.src[1].op is Op.KERNEL:
            if any(u.op is Op.CHECK for u in toposort(node.src[1].arg.body)):
                checks.append(node)  # so that the kernel runs even if its results are dropped
            return None
        if node.op is Op.CHECK:
            if self.keep <= node.arg < len(self.given):
                require(node.src[0], self.given[node.arg])
            else:
                checks.append(node)
            return None
        rule = _RULES.get(node.op)
        return rule(node, require) if rule else None

    def _secure_kernel(self, kernel: Kernel) -> Kernel:
        """Put each check just before the statement that needs it, where its loads read the same."""
        safe: dict[UOp, UOp] = {}
        needs: dict[UOp, list[UOp]] = {}
        for node in toposort(kernel.body):
            if node.op is not Op.END:
                rebuilt = node.with_src(tuple([safe[x] for x in node.src]))
                safe[node] = self.secure(rebuilt, needs.setdefault(node, [])) or rebuilt

        def with_checks(statement: UOp, inside: list[UOp]) -> list[UOp]:
            loop = statement.src[-1] if statement.op is Op.END else None
            # A range's count is checked before its loop, and not by the statements that use it.
            used = toposort(loop.src if loop else [statement], _short_of_ranges)
            checks = [check for node in used for check in needs[node]]
            if loop:
                return [*checks, safe[loop].end(*inside)] if inside else checks
            return checks if statement.op is Op.CHECK else [*checks, safe[statement]]

        return replace(kernel, body=map_statements(kernel.body, with_checks))


def _short_of_ranges(node: UOp) -> Sequence[UOp]:
    return () if node.op is Op.RANGE else node.src


def _within(x: UOp, last: int, require: Require, hazard: Hazard) -> UOp:
    """`x`, checked to lie from 0 to `last`, and clamped to that."""
    low, high = x.bounds
    if last < 0:
        require(UOp.const(False, dtypes.bool, x.shape), hazard)
        return x.like(0)
    clamped = x.maximum(0) if low < 0 else x
    clamped = clamped.apply(Op.MIN, last) if high > last else clamped
    require(clamped.apply(Op.CMPEQ, x), hazard)
    return clamped


def _clamp_offsets(node: UOp, require: Require) -> UOp:
    src = list(node.src)
    for offset in offsets_of(node):
        if not is_in_range(node, offset):
            hazard = _out_of_range(node, offset)
            src[offset.position] = _within(src[offset.position], offset.last, require, hazard)
    return node.with_src(tuple(src))


def _out_of_range(node: UOp, offset: Offset) -> Hazard:
    _, size, width = offset
    if node.op in (Op.SHL, Op.SHR):
        return Hazard("value", f"{node.op} of {node.dtype} by an amount outside 0..{offset.last}")
    if node.op in (Op.SHRINK, Op.UPDATE):
        return Hazard("index", f"a window of size {width} leaves an axis of size {size}")
    return Hazard("index", f"an index is out of range for an axis of size {size}")


def _look_up(node: UOp, require: Require) -> UOp:
    """An empty array has no element to clamp an index to, so zeros stand in."""
    safe = _clamp_offsets(node, require)
    return safe if node.src[0].size else node.like(0)


def _divide(node: UOp, require: Require) -> UOp | None:
    if not may_fault(node):
        return None
    a, b = node.src
    nonzero = b.cast(dtypes.bool)
    require(nonzero, Hazard("division", f"{node.op} by zero"))
    return node.with_src((a, nonzero.where(b, 1)))


def _cast(node: UOp, require: Require) -> UOp | None:
    if not may_fault(node):
        return None
    (x,) = node.src
    hazard = Hazard("value", f"cast of NaN, or of a value out of range, to {node.dtype}")
    x = x.cast(dtypes.f32) if x.dtype.is_storage else x
    low, high = node.dtype.limits
    # Truncation brings in everything above low - 1. Where that is no float, low is the first.
    above = x.like(low - 1).lt(x) if x.dtype.convert(low - 1) == low - 1 else x.lt(low) ^ True
    fits = above.apply(Op.AND, x.lt(high + 1))
    require(fits, hazard)
    return fits.where(x, 0).cast(node.dtype)


def _guard(node: UOp, require: Require) -> UOp:
    require(node.src[1], node.arg)
    return node.src[0]


def _assert(node: UOp, require: Require) -> None:
    a, b = (x.cast(dtypes.f32) if x.dtype.is_storage else x for x in node.src)
    if a is b:
        return
    equal = a.apply(Op.CMPEQ, b)
    if a.dtype.is_float:
        either_is_number = a.apply(Op.CMPEQ, a).apply(Op.OR, b.apply(Op.CMPEQ, b))
        equal = equal.apply(Op.OR, either_is_number ^ True)
    require(equal, node.arg if isinstance(node.arg, Hazard) else Hazard("assert", "assert failed"))


def _param(node: UOp, require: Require) -> UOp:
    hazard = Hazard("value", f"param {node.arg} is evaluated outside a call")
    require(UOp.const(False, dtypes.bool), hazard)
    return node.like(0)


_RULES: dict[Op, Callable[[UOp, Require], UOp | None]] = {
    **dict.fromkeys((Op.DIV, Op.MOD), _divide),
    **dict.fromkeys((Op.SHL, Op.SHR, Op.SHRINK, Op.UPDATE), _clamp_offsets),
    **dict.fromkeys((Op.INDEX, Op.GATHER, Op.SCATTER_ADD), _look_up),
    Op.CAST: _cast,
    Op.GUARD: _guard,
    Op.ASSERT: _assert,
    Op.PARAM: _param,
    Op.DETACH: lambda node, _: node.src[0],  # The gradients have been built by now.
}

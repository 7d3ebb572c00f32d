"""`kind=` on an ordinary loop: a request that is granted if it can change no result.

Unlike `axis=thread`, a kind has no private scratch, and never makes a program invalid. A loop whose
kind cannot be shown to be safe stays a plain one, and the file gets a warning that says why.
"""

from __future__ import annotations

from collections import defaultdict

from uop_ir.linear import Linear
from uop_ir.loops.nest import Nest, RuleError
from uop_ir.loops.races import RaceRule
from uop_ir.node import UOp
from uop_ir.ops import AxisKind, Op
from uop_ir.plan import MAX_UNROLL

# The widest vector register holds 64 bytes.
MAX_LANES = 64

Accesses = dict[UOp, list[UOp]]  # by storage


def refused_kinds(nest: Nest) -> dict[UOp, str]:
    """The ranges whose kind is not granted, each with the reason."""
    asking = [r for r in nest.ends if r.arg.kind not in (AxisKind.LOOP, AxisKind.PARALLEL)]
    if not asking:
        return {}
    inner: dict[UOp, list[UOp]] = defaultdict(list)
    for loop, end in nest.ends.items():
        for outer in nest.loops(end):
            inner[outer].append(loop)
    inside: dict[UOp, Accesses] = defaultdict(lambda: defaultdict(list))
    for storage, accesses in nest.accesses.items():
        for access in accesses:
            for loop in nest.loops(access):
                inside[loop][storage].append(access)
    reasons = {loop: _reason(nest, loop, inner[loop], inside[loop]) for loop in asking}
    return {loop: reason for loop, reason in reasons.items() if reason}


def _reason(nest: Nest, loop: UOp, inner: list[UOp], accesses: Accesses) -> str | None:
    count = loop.src[0]
    if count.op is not Op.CONST:
        return "its count is not a literal"
    if loop.arg.kind is AxisKind.UNROLL:
        return f"its count is over {MAX_UNROLL}" if count.arg > MAX_UNROLL else None
    if loop.arg.kind is AxisKind.VECTOR:
        if not 0 < count.arg <= MAX_LANES or count.arg & (count.arg - 1):
            return f"its count is not a power of two up to {MAX_LANES}"
        if inner or any(u.src[0].shape for some in accesses.values() for u in some):
            return "it holds more than stores of scalars"
        apart = all(_has_own_elements(nest, loop, some) for some in accesses.values())
        return None if apart else "its lanes may touch each other's elements"
    if nest.loops(nest.ends[loop]) or any(r.arg.kind is AxisKind.PARALLEL for r in inner):
        return "it is inside another loop, or around a thread loop; see `axis=thread`"
    rule = RaceRule(nest, loop, lambda u: u.bounds)
    try:
        for storage, some in accesses.items():
            rule.check(storage, some)
    except RuleError:
        return "its iterations may race; with `axis=thread` each has scratch of its own"
    return None


def _has_own_elements(nest: Nest, lane: UOp, accesses: list[UOp]) -> bool:
    """Whether each lane keeps to one element of a storage, if the loop stores into that."""
    if all(access.op is Op.LOAD for access in accesses):
        return True
    first, *others = (_offset(access.src[0]) for access in accesses)
    varying = [term for term in first.terms if lane in nest.open.get(term, ())]
    return varying == [lane] and all(other == first for other in others)


def _offset(view: UOp) -> Linear:
    total = Linear({})
    while view.op is Op.SHRINK:
        total, view = total + Linear.of(view.src[1]), view.src[0]
    return total

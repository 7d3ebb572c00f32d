"""Look for a race in a kernel's thread loop: two iterations that meet at one element.

They may not meet if one reads the element, nor if they write different values:

    out[t * 2 + j] = x[t * 4 + j]               refused: t = 0 and t = 1 both write out[2]
    out[min(t * 4, 6) + j] = x[min(t * 4, 6) + j]      allowed: both write x[6] to out[6]

This is a search for a witness, and no proof. It tries all of a small loop, and of a large one the
places where blocks begin and end. An offset that depends on data is trusted.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import mul
from typing import Any, NamedTuple

from uop_ir.linear import Linear
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.statements import inner_statements
from uop_ir.walk import toposort
from uop_ir.work import value_at

# A loop that runs this many statements or fewer is tried whole, which takes some milliseconds.
SMALL_LOOP = 1024
# No more than this many places are tried for one access in one iteration.
MOST_PLACES = 1024
# Two stores that agree at this many elements are taken to agree at the rest.
MOST_COMPARED = 4

_CLAMPS = (Op.MIN, Op.MAX, Op.WHERE)


class _Touch(NamedTuple):
    """One run of a load or a store."""

    access: UOp
    counters: dict[UOp, int]


def find_race(end: UOp) -> tuple[str, str] | None:
    """The rule that a thread loop breaks and a witness of it, if one is found."""
    loop = end.src[-1]
    if loop.src[0].op is not Op.CONST:
        return None
    size = _statements_run(end)
    accesses = list(_accesses(end))
    seen: dict[tuple[UOp, int], list[_Touch]] = {}
    compared: Counter[tuple[UOp, UOp]] = Counter()
    for t in _iterations(loop, [access for access, _ in accesses], size <= SMALL_LOOP):
        # Of an iteration's stores into one element, the last is the one that counts.
        touches = {
            (access.memory, offset, access.op): _Touch(access, counters)
            for access, loops in accesses
            for offset, counters in _places(access, loops, {loop: t}, size <= SMALL_LOOP)
        }
        for (memory, offset, _), touch in touches.items():
            for other in seen.setdefault((memory, offset), []):
                pair = other.access, touch.access
                if other.counters[loop] == t or compared[pair] == MOST_COMPARED:
                    continue
                compared[pair] += 1
                if rule := _broken_rule(end, other, touch):
                    verbs = ["reads" if access.op is Op.LOAD else "writes" for access in pair]
                    first = f"iteration {other.counters[loop]} {verbs[0]} element {offset}"
                    return rule, f"{first} of {memory}, and iteration {t} {verbs[1]} it"
            # Those already there agree with each other, so the latest of each op speaks for all.
            kept = [other for other in seen[memory, offset] if other.access.op != touch.access.op]
            seen[memory, offset] = [*kept, touch]
    return None


def _broken_rule(end: UOp, a: _Touch, b: _Touch) -> str | None:
    if a.access.op is not b.access.op:
        return "no iteration of a thread loop reads what another writes"
    if a.access.op is Op.LOAD:
        return None
    first, second = _stored_value(end, a), _stored_value(end, b)
    if first is None or second is None:
        # Too long to follow. A block that is moved back to fit overlaps on purpose; no other does.
        offsets = toposort([a.access.src[0], b.access.src[0]])
        agree = any(node.op in _CLAMPS for node in offsets)
    else:
        agree = repr(first) == repr(second)  # a NaN is a NaN, and 0.0 is not -0.0
    rule = "two iterations of a thread loop that write one element write the same value"
    return None if agree else rule


# ---- Where to look


def _statements_run(end: UOp) -> int:
    """At most how many statements a loop runs."""
    sizes: dict[UOp, int] = {}
    for statement in toposort([end], inner_statements):
        inside = sum(sizes[inner] for inner in inner_statements(statement))
        sizes[statement] = max(statement.src[-1].src[0].bounds[1] * inside, 1) if inside else 1
    return sizes[end]


def _accesses(end: UOp) -> Iterator[tuple[UOp, tuple[UOp, ...]]]:
    """The accesses to the buffers that a loop writes, in order, with the loops around each."""
    stores = [s for s in toposort([end], inner_statements) if s.op is Op.STORE]
    written = {store.memory for store in stores if store.memory.op is Op.BUFFER}
    pending: list[tuple[UOp, tuple[UOp, ...]]] = [(s, ()) for s in reversed(end.src[:-1])]
    while pending:
        statement, loops = pending.pop()
        if statement.op is Op.END:
            pending += [(s, (*loops, statement.src[-1])) for s in reversed(statement.src[:-1])]
            continue
        # What the arm of a `where` reads may be thrown away.
        for node in toposort([statement], lambda u: u.src[:1] if u.op is Op.WHERE else u.src):
            if node.op in (Op.LOAD, Op.STORE) and node.memory in written:
                yield node, loops


def _iterations(loop: UOp, accesses: Sequence[UOp], whole: bool) -> Sequence[int]:
    """The first and last two, and those at which a remainder starts again."""
    count = loop.src[0].arg
    if whole:
        return range(count)
    nodes = toposort(access.src[0] for access in accesses)
    periods = [node.src[1].bounds[0] for node in nodes if node.op is Op.MOD]
    return sorted(t for t in {0, 1, count - 2, count - 1, *periods} if 0 <= t < count)


def _places(
    access: UOp, loops: Sequence[UOp], counters: dict[UOp, int], whole: bool
) -> list[tuple[int, dict[UOp, int]]]:
    """Offsets that an access reaches in one iteration, each with the counters that lead there."""
    form = Linear.of(access.src[0].src[1])
    used = set(toposort([access.src[0]]))
    points = [counters]
    for loop in loops:
        # A counter runs into the next block where it makes up the stride of another term.
        stride = abs(form.terms.get(loop, 0))
        edges = [abs(other) // stride for other in form.terms.values() if abs(other) > stride > 0]
        count, wider = loop.src[0], []
        for point in points:
            n = count.arg if count.op is Op.CONST else value_at(count, point) or 0
            tried = range(n) if whole else {0, n - 1, *edges} if loop in used else {n - 1}
            wider += [point | {loop: k} for k in tried if 0 <= k < n]
        points = wider[:MOST_PLACES]
    outer = {term: value_at(term, counters) for term in form.terms}
    places = []
    for point in points:
        known = (point.get(term, outer[term]) for term in form.terms)
        values = [value_at(u, point) if v is None else v for u, v in zip(outer, known, strict=True)]
        if None not in values:
            places.append((form.const + sum(map(mul, values, form.terms.values())), point))
    return places


# ---- What is written there


def _stored_value(end: UOp, touch: _Touch) -> Any:
    """What a store writes if the buffers hold made-up data. None if that cannot be told quickly."""
    scratch: dict[tuple[UOp, int], Any] = {}

    def made_up(node: UOp, operands: list[Any]) -> Any:
        if node.op is Op.LOAD and node.memory.op is Op.ALLOC:
            return scratch.get((node.memory, operands[0]))
        source = node.memory.arg if node.op is Op.LOAD else node.op
        noise = zlib.crc32(repr((source, operands)).encode()) % 1009
        return node.dtype.convert(noise / 256 - 2 if node.dtype.is_float else noise % 251)

    loop, (_, value) = end.src[-1], touch.access.src
    direct = value_at(value, touch.counters, made_up)
    if direct is not None or _statements_run(end) > SMALL_LOOP * loop.src[0].arg:
        return direct
    pending = [(s, {loop: touch.counters[loop]}) for s in reversed(end.src[:-1])]
    while pending:  # the value comes through scratch, so run the iteration up to the store
        statement, counters = pending.pop()
        if statement is touch.access and counters == touch.counters:
            return value_at(value, counters, made_up)
        if statement.op is Op.END:
            *inside, inner = statement.src
            for k in reversed(range(value_at(inner.src[0], counters, made_up) or 0)):
                pending += [(s, counters | {inner: k}) for s in reversed(inside)]
        elif statement.op is Op.STORE and statement.memory.op is Op.ALLOC:
            offset = value_at(statement.src[0].src[1], counters, made_up)
            scratch[statement.memory, offset] = value_at(statement.src[1], counters, made_up)
    return None

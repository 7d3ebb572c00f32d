"""Stop a softmax where its mask does, so that attention over a cache costs by its filled part.

    s = where(j <= position, q . k[j], -inf)          max of s        over j <= position
    e = exp(s - max of s)                      ->     sum of e        over j <= position
    y = sum of e * v[j]                               sum of e * v    over j <= position

From some place along an axis on, a value is one constant: its *tail*. A fold whose terms have a
tail that changes nothing is given that length, and `lengths.py` then shortens all that feeds it.

Zero times anything is taken for zero. So an infinity or a NaN in a masked place may not reach the
result, and exact numerics skip nothing.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from uop_ir import ELEMENTWISE_OPS, MOVEMENT_OPS, Context, Graph, Linear, Op, UOp, dtypes, toposort
from uop_kernelize.nests.nest import ZERO, tidy_node
from uop_kernelize.nests.order import Folding, is_short

Line = tuple[UOp, int | None]  # a value along one of its axes, or None if it is repeated along that

GRAIN = 16  # A fold stops after whole vectors, since a leftover would go to other lanes.
FAR = 1 << 40  # beyond any axis, and safe to add to
_NEUTRAL = {Op.MAX: -math.inf, Op.ADD: 0}
_SAME = (Op.DETACH, Op.STAGE)
_REARRANGING = (Op.RESHAPE, Op.PERMUTE, Op.EXPAND)
_PLAIN = ELEMENTWISE_OPS | MOVEMENT_OPS | {Op.CONST, Op.BUFFER, Op.LOAD}
_LOGIC = {Op.AND: operator.and_, Op.OR: operator.or_, Op.XOR: operator.xor}
_FOLLOWED = {*_LOGIC, Op.WHERE, Op.ADD, Op.MUL, Op.FDIV, Op.EXP, Op.EXP2, Op.CAST}


class Tail(NamedTuple):
    """From `start` on, a line is `value`. A constant's tail starts at ZERO."""

    value: Any
    start: UOp


def stop_at_masks(graph: Graph, context: Context) -> Graph:
    nodes = toposort(graph.roots)
    if context.numerics != "fast" or not any(
        u.op is Op.CONST and u.arg == -math.inf for u in nodes
    ):
        return graph
    lines = {u: (u.src[0], 0) for u in nodes if _may_stop(u)}
    tails = _Tails({u.src[0] for u in nodes if u.op is Op.AFTER}).of(list(lines.values()))
    new: dict[UOp, UOp] = {}
    for node in nodes:
        new[node] = node.with_src(tuple([new[x] for x in node.src]))
        if node in lines and (tail := tails[lines[node]]) and tail.value == _NEUTRAL[node.arg.op]:
            new[node] = _stopped(new[node], tail.start)
    return graph.with_roots([new[root] for root in graph.roots])


def _may_stop(u: UOp) -> bool:
    is_fold = u.op is Op.REDUCE and u.dtype.is_float and u.arg.op in _NEUTRAL
    return is_fold and u.arg.pop == 1 and not is_short(u.src[0].shape[0])


def _stopped(fold: UOp, start: UOp) -> UOp:
    """The terms that are left keep their order, so it changes no bit whether a mask is found."""
    folding, shape = Folding(*fold.arg), fold.src[0].shape
    stop = (Linear.of(tidy_node(start.maximum(1))) + (GRAIN - 1)) // GRAIN * GRAIN
    if start is ZERO or stop.bounds[0] >= shape[0] or folding.order is None:
        return fold
    length, *others = folding.lengths or [None] * len(shape)
    length = length or ZERO.like(shape[0])
    order = folding.order._replace(unmasked=length)
    lengths = (tidy_node(stop.node().apply(Op.MIN, length)), *others)
    return fold.with_arg(folding._replace(lengths=lengths, order=order))


def _behind(node: UOp, axis: int | None) -> Line:
    """The line that this one merely rearranges."""
    while node.op in (*_SAME, *_REARRANGING, Op.GATHER):
        x = node.src[0]
        if axis is None or node.op in _SAME:
            pass
        elif node.op is Op.PERMUTE:
            axis = node.arg[axis]
        elif node.op is Op.EXPAND:
            axis = axis if x.shape and x.shape[axis] > 1 else None
        else:  # The axis must be whole in both, with as many elements in each of its steps.
            place, first = (node.shape[axis], math.prod(node.shape[axis:])), node.op is Op.GATHER
            same = [k for k, n in enumerate(x.shape) if (n, math.prod(x.shape[k:])) == place]
            if not same or (first and (axis < len(node.src[1].shape) or not same[0])):
                break
            axis = same[0]
        node = x
    return node, axis


def _operands(line: Line) -> list[Line]:
    node, axis = line
    if (behind := _behind(node, axis)) != line:
        return [behind]
    is_followed = axis is not None and node.op in _FOLLOWED and not node.dtype.is_int
    return [(x, axis) for x in node.src] if is_followed else []


def _later(a: Tail, b: Tail) -> UOp:
    return a.start if a.start is b.start or b.start is ZERO else tidy_node(a.start.maximum(b.start))


class _Tails:
    def __init__(self, written: set[UOp]) -> None:
        self.written = written
        self.found: dict[Line, Tail | None] = {}

    def of(self, lines: list[tuple[UOp, int]]) -> dict[Line, Tail | None]:
        in_order: Any = toposort
        for node, axis in in_order(lines, _operands):
            parts = [self.found[x] for x in _operands((node, axis))]
            self.found[node, axis] = self._tail(node, axis, parts)
        return self.found

    def _tail(self, node: UOp, axis: int | None, parts: list[Tail | None]) -> Tail | None:
        if node.op is Op.CONST:
            return Tail(node.arg, ZERO)
        if node.op in (Op.CMPLT, Op.CMPEQ) and axis is not None:
            return self._of_comparison(node, axis)
        if not any(parts):
            return None
        if node.op not in _FOLLOWED:
            return parts[0]
        if node.op in _LOGIC:
            return _of_logic(_LOGIC[node.op], *parts)
        if node.op is Op.WHERE:
            return _of_choice(*parts)
        found = (_of_arithmetic(node, axis, k, x) for k, x in enumerate(parts) if x)
        return next(filter(None, found), None)

    def _of_comparison(self, node: UOp, axis: int) -> Tail | None:
        for k, x in enumerate(node.src):
            if _counts(x, axis) and (most := self._most(node.src[1 - k])) is not None:
                is_less = node.op is Op.CMPLT
                start = most if is_less and k == 0 else (Linear.of(most) + 1).node()
                return Tail(is_less and k == 1, start)
        return None

    def _most(self, x: UOp) -> UOp | None:
        """An i64 that no element of `x` exceeds, and that any kernel can work out for itself."""
        while x.op in _REARRANGING or _widens(x):
            x = x.src[0]
        if x.op is Op.IOTA:
            return ZERO.like(x.size - 1)
        if x.op is Op.ADD and x.size > 1:  # Adding a natural number can only wrap downwards.
            is_natural = any(0 <= a.bounds[0] <= a.bounds[1] < FAR for a in x.src)
            a, b = map(self._most, x.src) if is_natural else (None, None)
            return a and b and (Linear.of(a) + Linear.of(b)).node()
        is_few = x.size == 1 or (x.op is Op.LOAD and is_short(x.size))
        if is_few and all(u.op in _PLAIN and u not in self.written for u in toposort([x])):
            each = (x.reshape((x.size,)).index(k).cast(dtypes.i64) for k in range(x.size))
            most = ZERO.like(x.arg) if x.op is Op.CONST else functools.reduce(UOp.maximum, each)
            return tidy_node(tidy_node(most.maximum(-FAR)).apply(Op.MIN, FAR))
        return None


def _widens(x: UOp) -> bool:
    is_cast = x.op is Op.CAST and x.src[0].dtype.is_int and x.dtype.is_int
    return is_cast and x.bounds == x.src[0].bounds


def _counts(x: UOp, axis: int) -> bool:
    """Whether each element of `x` is its own place along `axis`."""
    node, along = _behind(x, axis)
    while _widens(node):
        node, along = _behind(node.src[0], along)
    return node.op is Op.IOTA and along == 0


def _of_logic(op: Callable[[Any, Any], Any], a: Tail | None, b: Tail | None) -> Tail | None:
    deciding = [x for x in (a, b) if x and op(x.value, False) == op(x.value, True)]
    if deciding:
        return deciding[0]
    return Tail(op(a.value, b.value), _later(a, b)) if a and b else None


def _of_choice(condition: Tail | None, a: Tail | None, b: Tail | None) -> Tail | None:
    if a and b and a.value == b.value:
        return Tail(a.value, _later(a, b))
    chosen = (a if condition.value else b) if condition else None
    # A plain zero starts no tail: only a softmax's weights are known to be meant as a mask.
    if condition and chosen and chosen.value == -math.inf:
        return Tail(chosen.value, _later(condition, chosen))
    return None


def _of_arithmetic(node: UOp, axis: int | None, k: int, tail: Tail) -> Tail | None:
    """The tail of a float op, given that of its operand number `k`."""
    if tail.start is ZERO or not node.src[k].dtype.is_float or not node.dtype.is_float:
        return None
    if node.op is Op.CAST:
        return tail
    if node.op in (Op.EXP, Op.EXP2):
        return Tail(0.0, tail.start) if tail.value == -math.inf else None
    other, along = _behind(node.src[1 - k], axis)
    if node.op is Op.ADD:
        # A shift that is NaN spoils the rest of its line too, so skipping does not hide it.
        own = _behind(node.src[k], axis)[0]
        is_mask = own.op is Op.WHERE and all(
            _behind(x, None)[0].op is Op.CONST for x in own.src[1:]
        )
        return tail if tail.value == -math.inf and (along is None or is_mask) else None
    if node.op is Op.FDIV and (k or along is not None):
        return None
    is_scaled = other.op is Op.CONST and 0 < other.arg < math.inf
    return tail if tail.value == 0 or is_scaled else None

"""Skip the part of a tile of rows that a triangular mask decides.

    s[i, j] = where(j <= i, q[i] . k[j], -inf)

For the rows of one tile, the mask is false for every j from some `limit` on. There `s` is known
without its sum, and so is whatever is made from it element by element: each such block has a
tail that does not depend on j. A nest stops at the limit and copies its tail. A sum stops there too
if its terms have a factor whose tail turns out to be zero. That halves causal attention.

Only that last step can change a result, and only from NaN: when the other factor is not finite at
a masked position. It is left out in exact numerics.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from uop_ir import Linear, Op, UOp, dtypes, may_wrap, toposort, transform
from uop_kernelize.loops import Body, Loops, repeat
from uop_kernelize.nest import ZERO, Nest, extent, flatten, resolve, tidy, volume

# Tails are a multiple of this long, so that they are whole vectors. A shorter axis gains nothing.
GRAIN, SHORTEST = 16, 96


class Tail(NamedTuple):
    """Where `axis` is `limit` or more, the element at `view` is `value`."""

    view: UOp
    axes: tuple[UOp, ...]
    axis: UOp
    limit: UOp
    value: UOp


class MaskSkipper:
    """Schedules the nests of one tile in turn, and remembers the tails of their blocks."""

    def __init__(self, loops: Loops, schedule: Callable[[Nest, Loops], Body]) -> None:
        self.loops, self.schedule = loops, schedule
        self.tails: dict[UOp, Tail] = {}

    def __call__(self, nest: Nest) -> Body:
        for axis in nest.axes[1:] + nest.fold_axes if self.loops.context.numerics == "fast" else ():
            limit, known = self._beyond_limit(nest, axis)
            stop = self._stop_fold if axis in nest.fold_axes else self._stop_nest
            if known and (body := stop(nest, axis, limit, known)):
                return body
        for view in nest.writes:  # it may be overwriting a block that had a tail
            self.tails.pop(view.src[0], None)
        return self.schedule(nest, self.loops)

    def _beyond_limit(self, nest: Nest, axis: UOp) -> tuple[UOp, dict[UOp, UOp]]:
        """A limit on `axis`, and what some of the nest's masks and loads are from there on."""
        found: dict[UOp, dict[UOp, UOp]] = {}
        for node in nest.nodes if extent(axis) >= SHORTEST else ():
            fact = _mask_tail(node, axis, nest) or self._load_tail(node, axis, nest)
            if fact:
                found.setdefault(fact[0], {})[node] = fact[1]
        return next(iter(found.items()), (ZERO, {}))

    def _load_tail(self, node: UOp, axis: UOp, nest: Nest) -> tuple[UOp, UOp] | None:
        tail = self.tails.get(node.src[0].src[0]) if node.op is Op.LOAD else None
        if tail is None:
            return None
        read, written = Linear.of(node.src[0].src[1]), Linear.of(tail.view.src[1])
        ours = {(c, extent(a)): a for a, c in read.terms.items() if a in nest.axes + nest.fold_axes}
        renamed = {a: ours.get((written.terms[a], extent(a)), ZERO) for a in tail.axes}
        view, value = resolve([tail.view, tail.value], renamed)
        same = not (Linear.of(view.src[1]) - read).terms and read.const == written.const
        return (tail.limit, value) if same and renamed[tail.axis] is axis else None

    def _stop_nest(self, nest: Nest, axis: UOp, limit: UOp, known: dict[UOp, UOp]) -> Body:
        stores = transform(nest.effects, _decide, known)
        values = [store.src[1] for store in stores]
        if any(u is axis or u.op is Op.PARAM for u in toposort(values)):
            return []
        body = self._limited(nest, axis, limit)
        back, inside = self.loops.axis((-limit + extent(axis)) // GRAIN), self.loops.axis(GRAIN)
        copies = []
        for store in stores:
            compute, value = self._staged(store.src[1], nest)
            self.tails[store.src[0].src[0]] = Tail(store.src[0], nest.axes, axis, limit, value)
            body += compute
            copies.append(store.src[0].store(value))
        tail = Nest(nest.axes, tuple(copies))
        tail = tail.reindexed({axis: (back * -GRAIN + inside + (extent(axis) - GRAIN), [inside])})
        return body + repeat([back], self.schedule(tail, self.loops))

    def _stop_fold(self, nest: Nest, axis: UOp, limit: UOp, known: dict[UOp, UOp]) -> Body:
        assert nest.term is not None
        (term,) = transform([nest.term], _decide, known)
        if nest.fold_op is Op.MAX and term.op is Op.CONST and term.arg == -float("inf"):
            return self._limited(nest, axis, limit)
        factors = term.src if term.op is Op.MUL else (term,)
        fixed = [x for x in factors if set(nest.fold_axes).isdisjoint(toposort([x]))]
        if nest.fold_op is not Op.ADD or not fixed:
            return []
        flag = self.loops.scratch(dtypes.i32, 1).at(ZERO)
        nonzero = fixed[0].cast(dtypes.bool).cast(dtypes.i32)
        test = Nest(
            (), (flag.store(UOp.param(0, dtypes.i32)),), nonzero, _used(nest, nonzero), Op.MAX
        )
        limit += flag.load().cast(dtypes.i64) * extent(axis)
        return self.schedule(test, self.loops) + self._limited(nest, axis, limit)

    def _staged(self, value: UOp, nest: Nest) -> tuple[Body, UOp]:
        """Statements that compute a tail once for each row, and how to read it then."""
        if value.op is Op.CONST:
            return [], value
        axes = _used(nest, value)
        cell = self.loops.scratch(value.dtype, volume(axes)).at(flatten(axes).node())
        return self.schedule(Nest(axes, (cell.store(value),)), self.loops), cell.load()

    def _limited(self, nest: Nest, axis: UOp, limit: UOp) -> Body:
        self.loops.limit(axis, limit)
        return self.loops.shortened(self.schedule(nest, self.loops))


def _used(nest: Nest, value: UOp) -> tuple[UOp, ...]:
    nodes = toposort([value])
    return tuple(axis for axis in nest.axes if axis in nodes)


def _decide(node: UOp) -> UOp | None:
    return tidy(node) if node.op is Op.WHERE or node.dtype is dtypes.bool else None


def _mask_tail(node: UOp, axis: UOp, nest: Nest) -> tuple[UOp, UOp] | None:
    """For a comparison of indices: from where on `axis` alone decides it, and to what."""
    if node.op is not Op.CMPLT or not node.src[0].dtype.is_int:
        return None
    a, b = map(_as_index, node.src)
    if a is None or b is None or abs(sign := (a - b).terms.get(axis, 0)) != 1:
        return None
    # a < b is false from axis = rest on, or true from rest + 1 on; take the worst row.
    rest, own = Linear.of(axis) - (a - b) * sign + (sign < 0), nest.axes + nest.fold_axes
    inner = Linear({t: c for t, c in rest.terms.items() if t in own})
    worst = rest - inner + inner.bounds[1]
    if not set(own).isdisjoint(toposort(worst.terms)) or worst.bounds[0] >= extent(axis):
        return None
    length = (worst * -1 + extent(axis)).node().maximum(0).apply(Op.MIN, extent(axis))
    return length // GRAIN * -GRAIN + extent(axis), UOp.const(sign < 0, dtypes.bool)


def _as_index(node: UOp) -> Linear | None:
    """An integer as a linear form of i64 indices, if it was cast from some without wrapping."""
    form = Linear.of(node)
    index = Linear({}, form.const)
    for term, coefficient in form.terms.items():
        if term.op is Op.CAST and term.src[0].dtype is dtypes.i64 and not may_wrap(term):
            term = term.src[0]
        if term.dtype is not dtypes.i64:
            return None
        index += Linear.of(term) * coefficient
    low, high = node.dtype.limits
    return index if low <= index.bounds[0] and index.bounds[1] <= high else None

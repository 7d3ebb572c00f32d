"""Skip the part of a tile of rows that a triangular mask decides.

    s[i, j] = where(j <= i, q[i] . k[j], -inf)          j ->    limit
    e[i, j] = exp(s[i, j] - m[i])                     i  # # # . | . . . .
    y[i]    = sum over j of e[i, j] * v[j]               # # # # | . . . .

In the rows of one tile, the mask is false for every j from some `limit` on. That part of a row is
its tail. The rows may start from a position that is data, as those of a prompt do in a cache. Three
steps use this, and together they halve causal attention:

1. The tail of `s` is -inf, whatever the sum. So its nest stops at the limit, and fills in the rest.
2. A nest that reads a tail has one too: that of `e` is exp(-inf - m[i]), one value for each row.
3. A fold stops at the limit if its terms change nothing from there on. For a sum, that is tested
   as the kernel runs: the tail of `e` is zero, unless m[i] is NaN or -inf.

Only the last step can change a result, and only from NaN: when the other factor is not finite at a
masked position. So exact numerics skip nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from uop_ir import Linear, Op, UOp, dtypes, may_wrap, toposort, transform
from uop_kernelize.cpu.writer import Body, Writer, repeat
from uop_kernelize.nests.nest import ZERO, Nest, extent, flatten, resolve, tidy, volume

# A tail's length is a multiple of this, the lanes of the widest register, so it is whole vectors.
GRAIN = 16
# On a shorter axis than this, the loops that fill the tails cost what skipping saves. Fitted.
SHORTEST = 96


class Tail(NamedTuple):
    """A nest over `axes` wrote `view`. Where `axis` is `limit` or more, it wrote `value`."""

    view: UOp
    axes: tuple[UOp, ...]
    axis: UOp
    limit: UOp
    value: UOp


class Beyond(NamedTuple):
    """Where `axis` is `limit` or more, each of a nest's nodes in `known` has that simpler value."""

    axis: UOp
    limit: UOp
    known: dict[UOp, UOp]

    def simplified(self, roots: tuple[UOp, ...]) -> list[UOp]:
        def decide(node: UOp) -> UOp | None:
            return tidy(node) if node.op is Op.WHERE or node.dtype is dtypes.bool else None

        return transform(roots, decide, self.known)


class MaskSkipper:
    """Writes the nests of one tile in turn, and remembers the tails of their blocks."""

    def __init__(self, writer: Writer, write: Callable[[Nest, Writer], Body]) -> None:
        self.writer, self._write = writer, write
        self.tails: dict[UOp, Tail] = {}

    def write(self, nest: Nest) -> Body:
        if self.writer.context.numerics == "fast":
            for axis in nest.axes[1:] + nest.fold_axes:  # the first axis counts the tile's rows
                skip = self._stop_fold if axis in nest.fold_axes else self._fill_tails
                if (beyond := self._beyond(nest, axis)) and (body := skip(nest, beyond)):
                    return body
        for view in nest.writes:  # it may be overwriting a block that had a tail
            self.tails.pop(view.memory, None)
        return self._write(nest, self.writer)

    def _beyond(self, nest: Nest, axis: UOp) -> Beyond | None:
        """The first limit on `axis` that decides a mask or a load, with all that it decides."""
        beyond = None
        for node in nest.nodes if extent(axis) >= SHORTEST else ():
            if fact := _mask_tail(node, axis, nest) or self._load_tail(node, axis, nest):
                limit, value = fact
                beyond = beyond or Beyond(axis, limit, {})
                if limit is beyond.limit:
                    beyond.known[node] = value
        return beyond

    def _load_tail(self, node: UOp, axis: UOp, nest: Nest) -> tuple[UOp, UOp] | None:
        """For a load that walks a block as its writer did: the tail's limit, and its value."""
        if node.op is not Op.LOAD or (tail := self.tails.get(node.memory)) is None:
            return None
        # Match each of the writer's axes with one of ours that has its stride and its size.
        read, written = Linear.of(node.src[0].src[1]), Linear.of(tail.view.src[1])
        own = nest.axes + nest.fold_axes
        by_shape = {(stride, extent(a)): a for a, stride in read.terms.items() if a in own}
        ours = {a: by_shape.get((written.terms[a], extent(a)), ZERO) for a in tail.axes}
        view, value = resolve([tail.view, tail.value], ours)
        same_elements = Linear.of(view.src[1]) == read
        return (tail.limit, value) if same_elements and ours[tail.axis] is axis else None

    def _fill_tails(self, nest: Nest, beyond: Beyond) -> Body:
        """Stop at the limit and fill in the rest, if that needs neither the axis nor a total."""
        axis, writer = beyond.axis, self.writer
        stores = beyond.simplified(nest.effects)
        if any(u is axis or u.op is Op.PARAM for u in toposort(s.src[1] for s in stores)):
            return []
        body = self._up_to(beyond.limit, nest, axis)
        fills = []
        for view, value in (store.src for store in stores):
            computing, value = self._once_a_row(value, nest)
            self.tails[view.memory] = Tail(view, nest.axes, axis, beyond.limit, value)
            body += computing
            fills.append(view.store(value))
        # The tail is filled backwards from the row's end, a grain at a time.
        grain, inside = writer.axis((-beyond.limit + extent(axis)) // GRAIN), writer.axis(GRAIN)
        position = grain * -GRAIN + inside + (extent(axis) - GRAIN)
        fill = Nest(nest.axes, tuple(fills)).reindexed({axis: (position, [inside])})
        return body + repeat([grain], self._chore(fill))

    def _stop_fold(self, nest: Nest, beyond: Beyond) -> Body:
        """Stop a maximum whose further terms are -inf, or a sum whose further terms may be zero."""
        (term,) = beyond.simplified(nest.roots[-1:])
        if nest.fold_op is Op.MAX and term.op is Op.CONST and term.arg == -math.inf:
            return self._up_to(beyond.limit, nest, beyond.axis)
        factors = term.src if term.op is Op.MUL else (term,)
        per_row = [x for x in factors if set(nest.fold_axes).isdisjoint(toposort([x]))]
        if nest.fold_op is not Op.ADD or not per_row:
            return []
        # If that factor is not zero in every row, the flag moves the limit past the end.
        flag = self.writer.scratch(dtypes.i32, 1).at(ZERO)
        nonzero = per_row[0].cast(dtypes.bool).cast(dtypes.i32)
        store = flag.store(UOp.param(0, dtypes.i32))
        test = Nest((), (store,), nonzero, _axes_of(nonzero, nest), Op.MAX)
        limit = beyond.limit + flag.load().cast(dtypes.i64) * extent(beyond.axis)
        return self._chore(test) + self._up_to(limit, nest, beyond.axis)

    def _once_a_row(self, value: UOp, nest: Nest) -> tuple[Body, UOp]:
        """Statements that compute a tail's value into scratch, and how to read it then."""
        if value.op is Op.CONST:
            return [], value
        axes = _axes_of(value, nest)
        cell = self.writer.scratch(value.dtype, volume(axes)).at(flatten(axes).node())
        return self._chore(Nest(axes, (cell.store(value),))), cell.load()

    def _up_to(self, limit: UOp, nest: Nest, axis: UOp) -> Body:
        self.writer.is_masked = True
        body = self._write(nest.limited([*nest.limits, (axis, limit)]), self.writer)
        self.writer.is_masked = False
        return body

    def _chore(self, nest: Nest) -> Body:
        return self.writer.chore(self.writer.layouts.apply(nest))


def _axes_of(value: UOp, nest: Nest) -> tuple[UOp, ...]:
    nodes = toposort([value])
    return tuple(axis for axis in nest.axes if axis in nodes)


def _mask_tail(node: UOp, axis: UOp, nest: Nest) -> tuple[UOp, UOp] | None:
    """For a comparison of indices: from where on `axis` alone decides it, and to what."""
    if node.op is not Op.CMPLT or not node.src[0].dtype.is_int:
        return None
    a, b = map(_as_index, node.src)
    if a is None or b is None or abs(sign := (a - b).terms.get(axis, 0)) != 1:
        return None
    # The side without the axis may wrap downwards, since that only brings the edge nearer.
    high = node.src[0].dtype.limits[1]
    for side, other in ((a, b), (b, a)):
        may_wrap_down = axis not in side.terms and other.terms[axis] > 0 and high < 2**31
        if side.bounds[1] > high and not may_wrap_down:
            return None
    # `axis < x` is false from x on, and `x < axis` is true from x + 1 on.
    becomes_true = sign < 0
    edge = Linear.of(axis) - (a - b) * sign + becomes_true
    # The edge differs from row to row of the tile, and the limit is the furthest of them.
    own = nest.axes + nest.fold_axes
    moving = Linear({term: c for term, c in edge.terms.items() if term in own})
    furthest = edge - moving + moving.bounds[1]
    if not set(own).isdisjoint(toposort(furthest.terms)) or furthest.bounds[0] >= extent(axis):
        return None
    length = (furthest * -1 + extent(axis)).node().maximum(0).apply(Op.MIN, extent(axis))
    return length // GRAIN * -GRAIN + extent(axis), UOp.const(becomes_true, dtypes.bool)


def _as_index(node: UOp) -> Linear | None:
    """An integer as a linear form of i64 indices, if it has one that is never too low for it."""
    form = Linear.of(node)
    index = Linear({}, form.const)
    for term, coefficient in form.terms.items():
        if term.op is Op.CAST and term.src[0].dtype is dtypes.i64 and not may_wrap(term):
            term = term.src[0]
        if term.dtype is not dtypes.i64 and not _is_given(term):
            return None
        index += Linear.of(term.cast(dtypes.i64)) * coefficient
    return index if node.dtype.limits[0] <= index.bounds[0] else None


def _is_given(x: UOp) -> bool:
    """Whether `x` is made of constants and of inputs that have one element, as a position is."""
    blocks = [u.memory for u in toposort([x]) if u.op is Op.LOAD]
    return bool(blocks) and all(block.op is Op.BUFFER and block.size == 1 for block in blocks)

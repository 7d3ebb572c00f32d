"""The body that some written-out steps have in common.

A *column* has one node for each step. Starting from a column of results, each one that is met is

    (w, w, w)                     the same node            a constant
    (x[0], x[1], x[2])            rows of one value        a sequence
    (h0, h1, h2)                  (h1, h2, h3), shifted    a carry
    (a0 + b0, a1 + b1, a2 + b2)   the same op              that op, on the columns a and b
    (p, q, r)                     anything else            a sequence, once it is stacked
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable, Mapping, Set

from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.repeats.loop import Loop

Column = tuple[UOp, ...]

# Steps that each bring in more tensors than this are the layers of a deep model, and no loop.
MOST_STACKED = 4
# So few elements are a number, an index or a random key, and cost nothing to stack.
TINY = 16

_TAKE_ROWS = (Op.INDEX, Op.SHRINK)


class IrregularError(Exception):
    """The steps are not all alike. Those in `steps` may be, if there are any."""

    def __init__(self, steps: slice = slice(0)) -> None:
        self.steps = steps


class Body:
    """A `loop` whose step t computes `results[t]`. `values` has the body's node for each column.

    `position` is each node's place in the graph's order. The `views` are made again wherever they
    are used, and so are never carried. `computed` has the column and step of every other node that
    the loop stands for.
    """

    def __init__(self, results: Column, position: Mapping[UOp, int], views: Set[UOp]) -> None:
        self.loop, self.results, self.views = Loop(len(results)), results, views
        self.values: dict[Column, UOp] = {}
        self.computed: dict[UOp, tuple[Column, int]] = {}
        self.copies: list[UOp] = []  # the first node of each column that is stacked
        self._position = position
        self._operands: dict[Column, list[Column]] = {}
        self._followers: dict[Column, Column] = {}  # a column, by all but its last node
        self._nexts: dict[UOp, Column] = {}
        self._is_tangled = False

    def match(self) -> None:
        """Fill in the loop. Later columns come first, so that a carry's next value is known."""
        met, order = {self.results}, itertools.count()
        pending = [(0, next(order), self.results)]
        while pending:
            *_, column = heapq.heappop(pending)
            self._meet(column)
            for operand in self._operands.get(column, ()):
                if operand not in met:
                    met.add(operand)
                    heapq.heappush(pending, (-self._position[operand[-1]], next(order), operand))
        if self._is_tangled:
            raise IrregularError
        for column in sorted(self._operands, key=lambda column: self._position[column[-1]]):
            src = tuple(self.values[operand] for operand in self._operands[column])
            self.values[column] = column[0].with_src(src)
        self.loop.nexts = {v: self.values[column] for v, column in self._nexts.items()}

    def _meet(self, column: Column) -> None:
        first = column[0]
        links = list(map(_link, column, column[1:]))
        link = links[0] if len(set(links)) == 1 else None
        is_view = first in self.views and link in ("same", "alike")
        if link == "same" and not (is_view and first.op is not Op.RESHAPE) and first.src:
            self.values[column] = self.loop.constant(first)
            return
        if not is_view and link != "same" and column[1:] in self._followers:
            self.values[column] = variable = self.loop.carry(first)
            self._nexts[variable] = self._followers[column[1:]]
        elif link in ("same", "alike"):
            self._compute(column, is_view or link == "same")
        elif all(x.op is Op.CONST for x in column):
            self.values[column] = self._numbers(column)
        elif isinstance(link, tuple):
            self.values[column] = self.loop.sequence(_rows(column, link[1]))
        else:
            self.values[column] = self._stack(column, links)
        self._followers[column[:-1]] = column

    def _compute(self, column: Column, is_view: bool) -> None:
        if not is_view:
            if len(set(column)) < len(column) or not self.computed.keys().isdisjoint(column):
                # Some step needs a later one. Another column may yet tell which to leave out.
                self._is_tangled = True
                return
            self.computed |= {x: (column, t) for t, x in enumerate(column)}
        self._operands[column] = list(zip(*(x.src for x in column), strict=True))

    def _numbers(self, column: Column) -> UOp:
        """A constant that differs from step to step. An integer keeps its bounds."""
        first, numbers = column[0], [x.arg for x in column]
        if not first.dtype.is_int:
            return self.loop.sequence(_stored(column))
        rows = _stored(column)
        if len({b - a for a, b in itertools.pairwise(numbers)}) == 1 and first.dtype.itemsize > 2:
            counter = UOp(Op.IOTA, dtype=first.dtype, shape=rows.shape)
            rows = counter * (numbers[1] - numbers[0]) + numbers[0]
        return self.loop.sequence(rows).maximum(min(numbers)).apply(Op.MIN, max(numbers))

    def _stack(self, column: Column, links: list[Hashable]) -> UOp:
        """Leave out some steps at either end if that makes a column regular, or else copy it."""
        start, best = 0, slice(0, 0)
        for link, run in itertools.groupby(links):
            stop = start + len(list(run))
            if link is not None and stop + 1 - start > best.stop - best.start:
                best = slice(start, stop + 1)
            start = stop
        if 2 * (best.stop - best.start) > len(column):
            raise IrregularError(best)
        first = column[0]
        self.copies.append(first)
        differ = any((x.dtype, x.shape) != (first.dtype, first.shape) for x in column)
        tensors = sum(x.size > TINY for x in self.copies)
        if differ or first.op is Op.REPEAT or tensors > MOST_STACKED:
            raise IrregularError
        return self.loop.sequence(_stored(column))


def _stored(column: Column) -> UOp:
    """The stack, in memory. Fused into a reader, it would be a choice among all its parts."""
    return UOp.stack(column).apply(Op.STAGE)


def _link(a: UOp, b: UOp) -> Hashable:
    """How a node follows from that of the step before. For rows, it is their value and stride."""
    if a is b:
        return "same"
    op = a.op
    if op is not b.op or a.shape != b.shape or a.dtype is not b.dtype or a.arg != b.arg:
        return None
    if op is Op.LOAD or [x.shape for x in a.src] != [x.shape for x in b.src]:
        return None
    if op in _TAKE_ROWS and _is_row(a) and _is_row(b) and a.src[0] is b.src[0]:
        stride = b.src[1].arg - a.src[1].arg
        if abs(stride) == (1 if a.op is Op.INDEX else a.shape[0]):
            return a.src[0], stride
    return "alike"


def _is_row(x: UOp) -> bool:
    """Whether an INDEX or a SHRINK takes whole rows of its operand, at a fixed place inside it."""
    if len(x.src) < 2:
        return False
    whole, start, *others = x.src
    shape = (1, *x.shape) if x.op is Op.INDEX else x.shape
    is_fixed = all(i.op is Op.CONST for i in x.src[1:]) and not any(i.arg for i in others)
    return is_fixed and shape[1:] == whole.shape[1:] and 0 <= start.arg <= whole.shape[0] - shape[0]


def _rows(column: Column, stride: int) -> UOp:
    whole, lowest = column[0].src[0], min(column[0].src[1].arg, column[-1].src[1].arg)
    shape = (len(column) * abs(stride), *whole.shape[1:])
    rows = whole if shape == whole.shape else whole.shrink([lowest] + [0] * len(shape[1:]), shape)
    rows = rows.reshape((len(column), *column[0].shape))
    return rows if stride > 0 else UOp(Op.FLIP, (rows,), (0,))

"""ARGSORT as loops, and the start of an order without the rest of it.

Elements become integer keys with the same order. A short row is sorted by counting, for each key,
those that come before it. A long one gets a radix sort, whose work is linear. Both are stable, and
neither has a branch that depends on a key.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from uop_ir.dtype import DType, dtypes
from uop_ir.graph import Graph
from uop_ir.lower.kernel_writer import KernelWriter
from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, Op
from uop_ir.rewrite import splat
from uop_ir.walk import transform

# Up to this length, comparing all pairs in vectors beats a radix sort (benchmarks/growth.py).
LONGEST_RANKED = 128
# A pass sorts by this many bits. With more, its buckets would not all stay in the L1 cache.
DIGIT_BITS = 8
BUCKETS = 1 << DIGIT_BITS
# A longer row is sorted in the plan's memory, since a renderer may keep scratch on the stack.
LONGEST_IN_SCRATCH = 1 << 14
# Threads share one long row in this many parts.
PARTS = 8
# Keys are made again for a selection's few candidates, through this many operations at most.
MOST_REDONE = 8

_ZERO = UOp.const(0, dtypes.i64)


def _key(x: UOp) -> UOp:
    """An i32 or i64 in the order of `x`. The two zeros get one key, and NaN the greatest."""
    wide = x.dtype.itemsize == 8
    if not x.dtype.is_float:
        return x if wide else x.cast(dtypes.i32)
    x = x if wide else x.cast(dtypes.f32)
    bits = x.bitcast(dtypes.i64 if wide else dtypes.i32)  # a sign, and a magnitude
    return bits.lt(0).where(-(bits ^ bits.dtype.limits[0]), bits)


def argsort(k: KernelWriter, node: UOp) -> UOp:
    (x,), n = node.src, node.shape[-1]
    if n == 1:
        return node.like(0)
    if n == x.size and k.threads(n):
        return k.finish(*_RadixSort(k, x, _ZERO, PARTS).statements())

    def sort_row(at: list[UOp]) -> list[UOp]:
        if n <= LONGEST_RANKED:
            return _by_rank(k, x, at[0] * n)
        return _RadixSort(k, x, at[0] * n, 1).statements()

    return k.finish(*k.nest([x.size // n], sort_row, x.size * n.bit_length()))


def _by_rank(k: KernelWriter, x: UOp, start: UOp) -> list[UOp]:
    """Element i goes to the place that counts the lesser keys, and the equal ones before i."""
    n, source, key_type = x.shape[-1], k.read(x), _key(x).dtype
    lanes = max(k.target.vector_bytes // key_type.itemsize, 1)
    padded = -(-n // lanes) * lanes  # the ranks past n are counted, but not used
    keys, ranks = UOp.alloc(0, key_type, padded), UOp.alloc(1, key_type, padded)
    i, j = k.loop(n), k.loop(n)

    def count(i: UOp) -> UOp:
        mine, other = keys.at(i).load(), keys.at(j).load()
        earlier = j.cast(key_type).lt(i.cast(key_type))
        before = other.lt(mine).apply(Op.OR, other.apply(Op.CMPEQ, mine).apply(Op.AND, earlier))
        return ranks.at(i).store(ranks.at(i).load() + before.cast(key_type))

    def read(i: UOp) -> UOp:
        return keys.at(i).store(_key(source.at(start + i).load()))

    return [
        *k.row(padded, lambda i: ranks.at(i).store(0), key_type),
        *k.row(padded, lambda i: keys.at(i).store(0), key_type),
        *k.row(n, read, x.dtype),
        j.end(*k.row(padded, count, key_type)),
        i.end(k.out.at(start + ranks.at(i).load().cast(dtypes.i64)).store(i)),
    ]


class _RadixSort:
    """The row of `x` at `start`. Each pass deals it into buckets by one digit, from the lowest up.

    Keys are measured from the row's least, so a narrow range takes few passes. The keys and their
    positions each have two halves of memory, and a pass moves them from one half to the other.
    With several `parts`, threads share a pass, and each part has its own place in each bucket.
    """

    def __init__(self, k: KernelWriter, x: UOp, start: UOp, parts: int) -> None:
        self.k, self.x, self.start, self.parts = k, x, start, parts
        self.n, self.key_type = x.shape[-1], _key(x).dtype
        self.numbers = itertools.count()
        short = self.n <= LONGEST_IN_SCRATCH and parts == 1
        self.base, size = (_ZERO, 2 * self.n) if short else (start * 2, 2 * x.size)
        self.keys = self._memory(self.key_type, size, short)
        self.positions = self._memory(dtypes.i32 if self.n < 2**31 else dtypes.i64, size, short)
        self.cursors = self._memory(dtypes.i64, parts * BUCKETS, parts == 1)
        self.least, self.span = (self._cell(self.key_type, parts == 1) for _ in range(2))

    def _memory(self, dtype: DType, size: int, private: bool) -> UOp:
        """What is not `private` is seen by all threads."""
        if private:
            return UOp.alloc(next(self.numbers), dtype, size)
        return self.k.scratch(dtype, size)

    def _cell(self, dtype: DType = dtypes.i64, private: bool = True) -> UOp:
        return self._memory(dtype, 1, private).at(_ZERO)

    def statements(self) -> list[UOp]:
        shifts = range(0, 8 * self.key_type.itemsize, DIGIT_BITS)
        needed = [self.span.load().apply(Op.SHR, s).cast(dtypes.bool) for s in shifts]
        passes = sum((x.cast(dtypes.i64) for x in needed), _ZERO)
        if self.parts == 1:
            turn = self.k.loop(passes)
            dealing = [turn.end(*self._pass(turn, _ZERO.like(1)))]
        else:  # a thread loop cannot be inside another loop
            turns = [(_ZERO.like(turn), x.cast(dtypes.i64)) for turn, x in enumerate(needed)]
            dealing = [statement for turn in turns for statement in self._pass(*turn)]

        def copy_out(part: UOp, i: UOp) -> list[UOp]:
            found = self.positions.at(self._half(passes) + i).load()
            return [self.k.out.at(self.start + i).store(found.cast(dtypes.i64))]

        return [*self._read(), *dealing, *self._each_element(copy_out, _ZERO.like(1))]

    def _half(self, turn: UOp) -> UOp:
        return self.base + turn % 2 * self.n

    def _read(self) -> list[UOp]:
        i, low, high = self.k.loop(self.n), self._cell(self.key_type), self._cell(self.key_type)
        key = _key(self.k.read(self.x).at(self.start + i).load())
        return [
            low.store(self.key_type.limits[1]),
            high.store(self.key_type.limits[0]),
            i.end(
                low.store(low.load().apply(Op.MIN, key)),
                high.store(high.load().maximum(key)),
                self.keys.at(self.base + i).store(key),
                self.positions.at(self.base + i).store(i.cast(self.positions.dtype)),
            ),
            self.least.store(low.load()),
            self.span.store(high.load() - low.load()),  # it may wrap, and is read without a sign
        ]

    def _each_element(self, body: Callable[[UOp, UOp], list[UOp]], times: UOp) -> list[UOp]:
        """`body(part, i)` for each i of the row, if `times` is 1 and not 0."""
        length = -(-self.n // self.parts)

        def each_of_part(at: list[UOp]) -> list[UOp]:
            i = self.k.loop((at[0] * -length + self.n).apply(Op.MIN, length) * times)
            return [i.end(*body(at[0], at[0] * length + i))]

        return self.k.nest([self.parts], each_of_part, self.n)

    def _pass(self, turn: UOp, times: UOp) -> list[UOp]:
        k, place, total, here = self.k, self._cell(), self._cell(), self._half(turn)

        def cursor(part: UOp, i: UOp) -> UOp:
            key = self.keys.at(here + i).load() - self.least.load()
            digit = key.apply(Op.SHR, (turn * DIGIT_BITS).cast(key.dtype))
            bucket = digit.apply(Op.AND, BUCKETS - 1).cast(dtypes.i64)
            return self.cursors.at(part * BUCKETS + bucket)

        def count(part: UOp, i: UOp) -> list[UOp]:
            return [cursor(part, i).store(cursor(part, i).load() + 1)]

        def size_to_start(at: list[UOp]) -> list[UOp]:
            cell = self.cursors.at(at[1] * BUCKETS + at[0])
            grow = total.store(total.load() + cell.load())
            return [place.store(total.load()), grow, cell.store(place.load())]

        def deal(part: UOp, i: UOp) -> list[UOp]:
            moved = (self.positions, self.keys)
            moves = [m.at(place.load()).store(m.at(here + i).load()) for m in moved]
            advance = cursor(part, i).store(place.load() + 1)
            return [place.store(cursor(part, i).load()), advance, *moves]

        return [
            *k.row(self.cursors.size, lambda i: self.cursors.at(i).store(0)),
            *self._each_element(count, times),
            total.store(self._half(turn + 1)),
            *k.nest([BUCKETS, self.parts], size_to_start),
            *self._each_element(deal, times),
        ]


def shorten_sorts(graph: Graph) -> Graph:
    """`graph`, with a selection wherever only the start of an order is taken."""

    def select(node: UOp) -> UOp | None:
        if node.op is not Op.SHRINK or (order := node.src[0]).op is not Op.ARGSORT:
            return None
        if not node.size or node.shape[:-1] != order.shape[:-1] or node.src[-1].bounds != (0, 0):
            return None
        found = _first(_key(order.src[0]), node.shape[-1])
        return None if found is None else found.reshape(node.shape)

    return graph.with_roots(transform(graph.roots, select))


def _first(keys: UOp, count: int) -> UOp | None:
    """The first `count` positions of each row's order; or None, if the whole costs little more.

    Cut a row into blocks, and order those by their least keys. A key in a block that `count`
    others precede has that many keys before it. So only the first blocks hold candidates, along
    with the last few keys, which fill no block.
    """
    rows, n = math.prod(keys.shape[:-1]), keys.shape[-1]
    width = 1 << (n // count).bit_length() // 2  # about as many blocks as candidates
    if width < 4 or n <= LONGEST_RANKED:
        return None
    blocks, rest = divmod(n, width)
    cut = keys.reshape((rows, n)).shrink([0, 0], (rows, blocks * width))
    cut = cut.reshape((rows, blocks, width))
    least = (cut ^ -1).permute([2, 0, 1]).reduce(Op.MAX) ^ -1
    chosen = _start_of_order(least, count)
    chosen = _along_rows(chosen, UOp(Op.ARGSORT, (chosen,)))  # so that ties keep their order
    shape = (rows, count, width)
    candidates = chosen.reshape((rows, count, 1)).expand(shape) * width + _counting(shape)
    candidates = candidates.reshape((rows, count * width))
    if rest:
        candidates = UOp(Op.CAT, (candidates, _counting((rows, rest)) + blocks * width), 1)
    return _along_rows(candidates, _start_of_order(_along_rows(keys, candidates), count))


def _start_of_order(keys: UOp, count: int) -> UOp:
    return UOp(Op.ARGSORT, (keys,)).shrink([0, 0], (keys.shape[0], count))


def _counting(shape: tuple[int, ...]) -> UOp:
    """0, 1, 2 and so on, along the last axis."""
    steps = UOp(Op.IOTA, dtype=dtypes.i64, shape=shape[-1:])
    return steps.reshape((1,) * (len(shape) - 1) + shape[-1:]).expand(shape)


def _along_rows(x: UOp, positions: UOp) -> UOp:
    """x[r, positions[r, c]], for each r and c."""
    starts = _counting(positions.shape[::-1]).permute([1, 0]) * x.shape[-1]
    return _picked(x, starts + positions, MOST_REDONE)


def _picked(x: UOp, places: UOp, depth: int) -> UOp:
    """The elements at row-major `places`. Integers are computed for those alone, not stored."""
    if (value := splat(x)) is not None:
        return UOp.const(value, x.dtype, places.shape)
    if depth and x.op in ELEMENTWISE_OPS and not x.dtype.is_float:
        return x.with_src(tuple(_picked(operand, places, depth - 1) for operand in x.src))
    return UOp(Op.GATHER, (x.reshape((x.size,)), places))

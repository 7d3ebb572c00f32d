"""A value whose changing axes are padded, at their ends, to a capacity that does not change.

    true shape (n, 3), with n = 5        node of shape (8, 3), and n in the plan's last input

The padding holds anything, even NaN. Most ops never mix it with the rest, and run as they are.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from uop_ir import DType, Op, UOp, dtypes
from uop_tensor.engine.sizes.form import number_from
from uop_tensor.engine.sizes.pattern import Size, Symbol
from uop_tensor.engine.value import Shape

Sizes = tuple[Size, ...]


class Padded(NamedTuple):
    """`node` has the capacities for its shape, and `sizes` is the true one.

    If it is a constant, `literal` is the number, or the symbol that gives it.
    """

    node: UOp
    sizes: Sizes
    literal: Size | None = None


class Room:
    """The symbols of one plan: where it reads them, and the capacity of each that is a size.

    `values` are those of the call for which it is made, and `earlier` those of another.
    `choose(symbol)` is asked for a capacity that does not follow from the others, and `top(symbol)`
    is the most that it may have.
    """

    def __init__(
        self,
        table: UOp,
        values: Sequence[int],
        choose: Callable[[Symbol], int],
        top: Callable[[Symbol], int],
        earlier: Sequence[int] = (),
    ) -> None:
        self.table, self._values, self._choose, self._top = table, values, choose, top
        self._samples = values, earlier or values
        self.capacities: dict[Symbol, int] = {}
        self.loops: dict[UOp, Callable[[tuple[Op, UOp]], UOp]] = {}  # what gives each one's results
        self._equal: set[tuple[Sizes, Sizes]] = set()
        self._reaches: dict[tuple[Size, Size], int] = {}  # the last start, by a whole and a width

    def products(self, sizes: Sizes) -> tuple[int, ...]:
        """How many elements this shape has, in each of the two calls."""
        return tuple(_product(sizes, values) for values in self._samples)

    def assume_equal(self, a: Sizes, b: Sizes) -> None:
        """Make the plan for those calls alone in which two shapes have equally many elements."""
        if a != b and any(isinstance(size, Symbol) for size in a + b):
            self._equal.add((a, b))

    def assume_inside(self, start: int, width: Size, whole: Size) -> None:
        """Make the plan for those calls alone in which this window lies inside the whole."""
        self._reaches[whole, width] = max(start, self._reaches.get((whole, width), 0))

    def assumptions_hold(self, values: Sequence[int]) -> bool:
        return all(_product(a, values) == _product(b, values) for a, b in self._equal) and all(
            start + _product((width,), values) <= _product((whole,), values)
            for (whole, width), start in self._reaches.items()
        )

    def offer(self, size: Size, capacity: int) -> None:
        """Give `size` this capacity, if it has none yet and that one will do."""
        is_new = isinstance(size, Symbol) and size not in self.capacities
        if is_new and isinstance(size, Symbol) and capacity >= self._values[size.index]:
            self.capacities[size] = min(capacity, self._top(size))

    def capacity(self, size: Size, at_most: int | None = None) -> int:
        if isinstance(size, int):
            return size
        if size not in self.capacities:
            chosen = self._choose(size)
            self.offer(size, min(chosen, at_most or chosen))
            self.offer(size, chosen)
        return self.capacities[size]

    def shape(self, sizes: Sizes) -> Shape:
        return tuple(map(self.capacity, sizes))

    def constant(self, number: Size, dtype: DType) -> UOp:
        """One of the numbers, as a scalar."""
        if isinstance(number, int):
            return UOp.const(number_from(number, dtype), dtype)
        bits = self.table.index(number.index)
        return (bits.bitcast(dtypes.f64) if dtype.is_float else bits).cast(dtype)

    def length(self, size: Size) -> UOp:
        """The true size, as an i64 whose bounds show that it fits its capacity."""
        length = self.constant(size, dtypes.i64)
        return length if isinstance(size, int) else clamped(length, 1, self.capacity(size))

    def lengths(self, sizes: Sizes) -> list[UOp | None]:
        return [None if isinstance(size, int) else self.length(size) for size in sizes]

    def true_part(self, x: Padded) -> UOp:
        """`x`, for a reader that hides how little of it is needed: its padding need not be made."""
        return x.node.prefix(self.lengths(x.sizes))

    def masked(self, x: Padded, filler: float, axes: Sequence[int] | None = None) -> UOp:
        """`x`, with `filler` in the padding of these axes, or of all."""
        inside = self.inside(x, axes)
        if inside is None:
            return x.node
        return inside.where(self.true_part(x), filler)

    def inside(self, x: Padded, axes: Sequence[int] | None = None) -> UOp | None:
        """Whether each element is outside the padding of these axes. None if they have none."""
        shape, masks = x.node.shape, []
        for k in range(len(shape)) if axes is None else axes:
            if isinstance(x.sizes[k], Symbol):
                line = along(shape, k)
                masks.append(line.lt(self.length(x.sizes[k]).cast(line.dtype).expand(shape)))
        return functools.reduce(lambda a, b: a.apply(Op.AND, b), masks) if masks else None

    def fitted(self, node: UOp, sizes: Sizes) -> Padded:
        """`node`, whose true shape is `sizes`, with the capacities that those have elsewhere."""
        for size, capacity in zip(sizes, node.shape, strict=True):
            self.offer(size, capacity)
        return Padded(resized(node, self.shape(sizes)), sizes)


def _product(sizes: Sizes, values: Sequence[int]) -> int:
    return math.prod([size if isinstance(size, int) else values[size.index] for size in sizes])


def resized(x: UOp, shape: Shape) -> UOp:
    """`x`, with more or less padding at the end of each axis."""
    if x.shape == shape:
        return x
    if x.op is Op.SHRINK and all(start.bounds == (0, 0) for start in x.src[1:]):
        x = x.src[0]  # what was cut off will do for padding
    if any(more := [max(b - a, 0) for a, b in zip(x.shape, shape, strict=True)]):
        x = x.pad([(0, count) for count in more])
    return x if x.shape == shape else x.shrink([0] * len(shape), shape)


def clamped(x: UOp, low: int, high: int) -> UOp:
    x = x.maximum(low) if x.bounds[0] < low else x
    return x.apply(Op.MIN, high) if x.bounds[1] > high else x


def along(shape: Shape, axis: int, dtype: DType | None = None) -> UOp:
    """Each element's index along `axis`."""
    dtype = dtype or (dtypes.i32 if shape[axis] < 2**31 else dtypes.i64)
    line = UOp(Op.IOTA, dtype=dtype, shape=(shape[axis],))
    return line.reshape(tuple(n if k == axis else 1 for k, n in enumerate(shape))).expand(shape)

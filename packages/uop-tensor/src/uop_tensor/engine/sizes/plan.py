"""A padded graph with the sizes that it serves, and the copies into and out of its padding."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uop_ir import DType, UOp, band_of, dtypes
from uop_tensor.engine.memory import Block, allocate
from uop_tensor.engine.sizes.form import Numbers
from uop_tensor.engine.sizes.graph import padded_graph
from uop_tensor.engine.sizes.padded import Room
from uop_tensor.engine.sizes.pattern import Pattern, Symbol
from uop_tensor.engine.value import Shape, Value, Walk

# A plan serves sizes down to this fraction of a capacity, since its copies take the whole.
MOST_WASTE = 8
# Up to this capacity it serves any size, as the waste is small beside a compile.
SMALL = 128


class Box(NamedTuple):
    """Operand or result number `k`, which has a true `shape` inside its `capacity`."""

    k: int
    dtype: DType
    shape: Shape
    capacity: Shape

    def corner(self, block: Block) -> NDArray[Any]:
        return block.array.reshape(self.capacity)[tuple(map(slice, self.shape))]

    def padded(self, array: NDArray[Any]) -> Block:
        block = allocate(self.dtype, math.prod(self.capacity))
        block.array.fill(0)  # A bool must be 0 or 1, and a subnormal float would be slow.
        self.corner(block)[...] = array.reshape(self.shape)
        return block

    def trimmed(self, whole: Block) -> Block:
        block = allocate(self.dtype, math.prod(self.shape))
        block.array.reshape(self.shape)[...] = self.corner(whole)
        return block


class PaddedPlan:
    """The graph from `inputs` to `outputs`. Its last input holds the value of each symbol.

    A size gets the next power of two for its capacity, or else what `earlier` has for its position,
    so that several sizes which change apart do not need a plan for each combination.
    """

    def __init__(
        self,
        walk: Walk,
        operands: Sequence[Value],
        pattern: Pattern,
        numbers: Numbers,
        earlier: Mapping[int, int],
    ) -> None:
        self.pattern, sizes = pattern, pattern.spelled_out()
        values = [int(numbers[x.position]) for x in pattern.symbols]
        given = {x for x in sizes[: sum(len(x.type[1]) for x in operands)] if isinstance(x, Symbol)}
        least: dict[Symbol, int] = {}

        def choose(symbol: Symbol) -> int:
            n = values[symbol.index]
            # Of several sizes, one would soon pass its capacity unless all had some to spare.
            capacity = 1 << (n + (n // 2 if len(given) > 1 else 0) - 1).bit_length()
            if n <= (before := earlier.get(symbol.position, 0)) <= max(n * MOST_WASTE, SMALL):
                capacity = before
            least[symbol] = min(n, capacity // MOST_WASTE if capacity > SMALL else 0)
            return capacity

        def top(symbol: Symbol) -> int:
            return band_of(values[symbol.index])[-1]

        table = UOp.param(len(operands), dtypes.i64, (len(values),))
        room = self._room = Room(table, values, choose, top, pattern.first_values)
        inputs, outputs = padded_graph(walk, operands, sizes, room)
        self.inputs = [*(x.node for x in inputs), table]
        self.outputs = [room.true_part(y) for y in outputs]
        self.bytes = max(x.size * x.dtype.itemsize for x in (*self.inputs, *self.outputs))
        held = room.capacities
        self._sized = np.array([x.index for x in held], np.intp)
        self._most = np.array(list(held.values()), np.int64)
        self._least = np.array([max(band_of(values[x.index])[0], least.get(x, 0)) for x in held])
        self.capacities = {k: held[x] for k, x in enumerate(sizes) if x in held}

    def values_in(self, numbers: Numbers) -> Numbers | None:
        """The plan's last input, or None if it does not serve these numbers."""
        if (values := self.pattern.values_in(numbers)) is None:
            return None
        sizes = values[self._sized]
        fits = ((self._least <= sizes) & (sizes <= self._most)).all()
        return values if fits and self._room.assumptions_hold(values.tolist()) else None


def boxes(values: Sequence[Value], nodes: Sequence[UOp]) -> list[Box]:
    """Those of the values whose nodes have padding."""
    pairs = enumerate(zip(values, nodes, strict=False))
    return [Box(k, *x.type, node.shape) for k, (x, node) in pairs if x.type[1] != node.shape]

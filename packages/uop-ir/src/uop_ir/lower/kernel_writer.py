"""A few conveniences for writing a KERNEL node by hand: buffers, loops, and its result.

k = KernelWriter(node, context, numbers)
x, i = k.read(value), k.loop(8)
k.finish(i.end(k.out.at(i).store(x.at(i).load())))
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Sequence

from uop_ir.dtype import DType, dtypes
from uop_ir.linear import Linear
from uop_ir.node import UOp
from uop_ir.ops import AxisKind, Op
from uop_ir.plan import Kernel, Note
from uop_ir.simplifier import LOCAL_RULES
from uop_ir.stages import Context

# A copy of fewer elements than this ends in about the time that it takes to wake a worker.
MIN_THREADED_WORK = 1 << 16


def offset(indices: Sequence[UOp | int], shape: Sequence[int]) -> UOp:
    """The place of an element in a row-major array."""
    total = Linear({})
    for index, size in zip(indices, shape, strict=True):
        total = total * size + (index if isinstance(index, int) else Linear.of(index))
    return total.node()


class KernelWriter:
    """The kernel that computes `node` into `out`, a fresh alloc that starts as zeros.

    The `unchanging` buffers are read where they are. Any other operand is first stored.
    """

    def __init__(
        self, node: UOp, context: Context, numbers: Iterator[int], unchanging: Container[UOp] = ()
    ) -> None:
        self._unchanging = unchanging
        self.node, self.target, self._numbers = node, context.target, numbers
        self._params: dict[UOp, UOp] = {}
        self._loops = itertools.count()
        self.out = self.scratch(node.dtype, node.size)

    def read(self, operand: UOp) -> UOp:
        """The kernel's buffer for an operand."""
        while operand.op is Op.RESHAPE:
            operand = operand.src[0]
        if operand.op is Op.LOAD and operand.src[0] in self._unchanging:
            operand = operand.src[0]
        param = UOp.buffer(len(self._params), operand.dtype, operand.size)
        return self._params.setdefault(operand, param)

    def scratch(self, dtype: DType, size: int) -> UOp:
        return self.read(UOp.alloc(next(self._numbers), dtype, size))

    def loop(self, count: UOp | int, kind: AxisKind = AxisKind.LOOP) -> UOp:
        return UOp.range(count, next(self._loops), kind)

    def threads(self, work: int) -> bool:
        return self.target.threads and work >= MIN_THREADED_WORK

    def nest(
        self, shape: Sequence[int], body: Callable[[list[UOp]], Sequence[UOp]], work: int = 0
    ) -> list[UOp]:
        """`body` for each index of `shape`.

        Give the whole `work` if the iterations are independent and the nest is in no other loop;
        if that is large, the first loop is spread over threads.
        """
        loops: list[UOp] = []
        indices = [UOp.const(0, dtypes.i64)] * len(shape)
        for axis, size in enumerate(shape):
            if size > 1:
                threaded = not loops and self.threads(work)
                indices[axis] = self.loop(size, AxisKind.THREAD if threaded else AxisKind.LOOP)
                loops.append(indices[axis])
        statements = list(body(indices))
        for loop in reversed(loops):
            statements = [loop.end(*statements)]
        return statements

    def row(self, size: int, store: Callable[[UOp], UOp], dtype: DType | None = None) -> list[UOp]:
        """Independent stores to `size` neighbouring elements: by vectors, and then the rest."""
        dtype = dtype or self.node.dtype
        lanes = 0 if dtype.is_storage else self.target.vector_bytes // max(dtype.itemsize, 4)
        whole = size - size % lanes if lanes > 1 else 0

        def vector(at: list[UOp]) -> list[UOp]:
            lane = self.loop(lanes, AxisKind.VECTOR)
            return [lane.end(store(at[0] * lanes + lane))]

        vectors = self.nest([whole // lanes], vector) if whole else []
        rest = self.nest([size - whole], lambda at: [store(at[0] + whole)]) if size > whole else []
        return vectors + rest

    def finish(self, *body: UOp, shape: tuple[int, ...] | None = None) -> UOp:
        """The value that `body` leaves in `out`."""
        node, operands = self.node, tuple(self._params)
        name = "_".join([node.op, *map(str, node.shape)])
        body = tuple(LOCAL_RULES.rewrite(body))
        kernel = Kernel(name, tuple(self._params.values()), body, note=Note(str(node.op)))
        written = operands[0].after(UOp(Op.KERNEL, operands, kernel))
        return written.load().reshape(node.shape if shape is None else shape)

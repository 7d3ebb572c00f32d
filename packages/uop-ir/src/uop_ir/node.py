"""`UOp`, the one node type of graphs and kernels.

Nodes are immutable and hash-consed: building a node equal to a living one returns that one. So
`is` compares whole graphs, and common subexpressions are shared without a pass for it. A node is
type-checked when it is built, so an ill-typed graph cannot exist.
"""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

from numpy.typing import NDArray

from uop_ir.dtype import DType, Scalar, dtypes
from uop_ir.interval import interval_of
from uop_ir.ops import STATES_DTYPE, STATES_SHAPE, Array, Axis, AxisKind, Op, Reduce
from uop_ir.typecheck import Shape, infer

# No stage's code is loaded before this module, so a file that is older has not changed under us.
IMPORTED_AT = time.time()


class _Entry(weakref.ref["UOp"]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


_VERSIONS = frozenset((Op.BUFFER, Op.ALLOC, Op.AFTER))
_ACCESSES = frozenset((Op.LOAD, Op.STORE, Op.PREFETCH))
_CONST, _SHRINK = Op.CONST, Op.SHRINK  # Python 3.11 is slow to find an enum's member
_LIVING: dict[tuple[Any, ...], _Entry] = {}

# By thread: who is told of each node that is rebuilt, and of its successor. See origins.py.
FOLLOWERS: dict[int, Callable[[UOp, UOp], None]] = {}


def _forget(entry: Any, living: dict[tuple[Any, ...], _Entry] = _LIVING) -> None:
    key = entry.key
    if living.get(key) is entry:
        living.pop(key, None)


class UOp:
    """An operation `op` on the operands `src`. `ops.py` lists what `arg` is for each op.

    `bounds` is an interval that holds every element of an integer or bool node. `is_memory` is
    true of a version of a buffer or alloc, and of a view of one.
    """

    __slots__ = ("__weakref__", "arg", "bounds", "dtype", "is_memory", "op", "shape", "src")
    op: Op
    src: tuple[UOp, ...]
    arg: Any
    dtype: DType
    shape: Shape
    bounds: tuple[int, int]
    is_memory: bool

    def __new__(
        cls,
        op: Op,
        src: tuple[UOp, ...] = (),
        arg: Any = None,
        dtype: DType | None = None,
        shape: Shape | None = None,
    ) -> UOp:
        dtype = dtype if op in STATES_DTYPE else None
        shape = shape if op in STATES_SHAPE else None
        identity = arg
        if not src and op is _CONST and dtype is not None:
            arg = dtype.convert(arg)
            identity = arg.hex() if isinstance(arg, float) else arg  # 0.0 is not -0.0
        key = (op, src, identity, dtype, shape)
        if (entry := _LIVING.get(key)) is not None and (node := entry()) is not None:
            return node
        node = object.__new__(cls)
        node.op, node.src, node.arg = op, src, arg
        node.dtype, node.shape = infer(op, src, arg, dtype, shape)
        node.is_memory = src[0].is_memory if op is _SHRINK else op in _VERSIONS
        node.bounds = interval_of(node)
        entry = _Entry(node, _forget)
        entry.key = key
        # Another thread may have built the same node meanwhile; the first one wins.
        if (first := _LIVING.setdefault(key, entry)()) is not None:
            return first
        _LIVING[key] = entry
        return node

    def __repr__(self) -> str:
        arg = "" if self.arg is None else f" {self.arg!r}"
        return f"<UOp {self.op}{arg} {self.shape} {self.dtype}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return UOp, (self.op, self.src, self.arg, self.dtype, self.shape)

    def with_src(self, src: tuple[UOp, ...]) -> UOp:
        """The same operation on other operands."""
        if src == self.src:
            return self
        node = UOp(self.op, src, self.arg, self.dtype, self.shape)
        if FOLLOWERS and (follow := FOLLOWERS.get(get_ident())):
            follow(self, node)
        return node

    def with_arg(self, arg: Any) -> UOp:
        """The same operation with another argument."""
        node = UOp(self.op, self.src, arg, self.dtype, self.shape)
        if follow := FOLLOWERS.get(get_ident()):
            follow(self, node)
        return node

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    # ---- Leaves

    @staticmethod
    def const(value: Scalar, dtype: DType, shape: Shape = ()) -> UOp:
        node = UOp(Op.CONST, (), value, dtype)
        return node.expand(shape) if shape else node

    @staticmethod
    def param(position: int, dtype: DType, shape: Shape = ()) -> UOp:
        return UOp(Op.PARAM, (), position, dtype, shape)

    @staticmethod
    def buffer(slot: int, dtype: DType, size: int) -> UOp:
        return UOp(Op.BUFFER, (), slot, dtype, (size,))

    @staticmethod
    def alloc(number: int, dtype: DType, size: int) -> UOp:
        return UOp(Op.ALLOC, (), number, dtype, (size,))

    @staticmethod
    def array(data: NDArray[Any]) -> UOp:
        """A new leaf that holds `data`, not a copy of it; nobody may change it afterwards."""
        if data.dtype.kind == "b" and data.view("u1").max(initial=0) > 1:
            data = data.view("u1").astype(bool)  # kernels count on a bool being stored as 0 or 1
        return UOp(Op.ARRAY, (), Array(data), dtypes.from_numpy(data.dtype), data.shape)

    @staticmethod
    def range(count: UOp | int, number: int, kind: AxisKind = AxisKind.LOOP) -> UOp:
        """A loop variable of `count`'s type; a Python count makes it i64."""
        bound = count if isinstance(count, UOp) else UOp.const(count, dtypes.i64)
        return UOp(Op.RANGE, (bound,), Axis(number, kind))

    # ---- Elementwise ops. A Python number takes this node's dtype and shape.

    def like(self, other: UOp | Scalar) -> UOp:
        return other if isinstance(other, UOp) else UOp.const(other, self.dtype, self.shape)

    def apply(self, op: Op, *others: UOp | Scalar) -> UOp:
        return UOp(op, (self, *map(self.like, others)))

    def __add__(self, other: UOp | Scalar) -> UOp:
        return UOp(Op.ADD, (self, self.like(other)))

    def __mul__(self, other: UOp | Scalar) -> UOp:
        return UOp(Op.MUL, (self, self.like(other)))

    def __neg__(self) -> UOp:
        return self * -1

    def __sub__(self, other: UOp | Scalar) -> UOp:
        return self + -other

    def __floordiv__(self, other: UOp | int) -> UOp:
        """DIV, which rounds toward zero as C does, unlike Python's `//`."""
        return self.apply(Op.DIV, other)

    def __mod__(self, other: UOp | int) -> UOp:
        return self.apply(Op.MOD, other)

    def __xor__(self, other: UOp | int) -> UOp:
        return self.apply(Op.XOR, other)

    def lt(self, other: UOp | Scalar) -> UOp:
        return self.apply(Op.CMPLT, other)

    def maximum(self, other: UOp | Scalar) -> UOp:
        return self.apply(Op.MAX, other)

    def where(self, a: UOp, b: UOp | Scalar) -> UOp:
        return UOp(Op.WHERE, (self, a, a.like(b)))

    def cast(self, dtype: DType) -> UOp:
        return self if dtype is self.dtype else UOp(Op.CAST, (self,), dtype=dtype)

    def bitcast(self, dtype: DType) -> UOp:
        return UOp(Op.BITCAST, (self,), dtype=dtype)

    # ---- Shapes. One that would change nothing builds no node.

    def reshape(self, shape: Shape) -> UOp:
        return self if shape == self.shape else UOp(Op.RESHAPE, (self,), shape=shape)

    def expand(self, shape: Shape) -> UOp:
        return self if shape == self.shape else UOp(Op.EXPAND, (self,), shape=shape)

    def permute(self, order: Sequence[int]) -> UOp:
        unmoved = list(order) == list(range(len(self.shape)))
        return self if unmoved else UOp(Op.PERMUTE, (self,), tuple(order))

    def pad(self, pads: Sequence[tuple[int, int]]) -> UOp:
        return UOp(Op.PAD, (self,), tuple(pads))

    def shrink(self, offsets: Sequence[UOp | int], shape: Shape) -> UOp:
        return UOp(Op.SHRINK, (self, *map(_offset, offsets)), shape=shape)

    def reduce(self, op: Op, pop: int = 1, lengths: Sequence[UOp | None] = ()) -> UOp:
        """Fold the first `pop` axes. With `lengths`, fold only what `prefix` would keep."""
        known = self.prefix(lengths)
        if known is self:
            return UOp(Op.REDUCE, (self,), Reduce(op, pop))
        return UOp(Op.REDUCE_PREFIX, known.src, Reduce(op, pop))

    def prefix(self, lengths: Sequence[UOp | None]) -> UOp:
        """This value, of which only the first `lengths[k]` places along each axis k are needed.

        None stands for a whole axis. A length is clamped to lie between 1 and the axis's size.
        """
        if all(length is None for length in lengths):
            return self
        clamped = (
            UOp.const(size, dtypes.i64) if length is None else length.maximum(1).apply(Op.MIN, size)
            for length, size in zip(lengths, self.shape, strict=True)
        )
        return UOp(Op.PREFIX, (self, *clamped))

    def index(self, *indices: UOp | int) -> UOp:
        return UOp(Op.INDEX, (self, *map(_offset, indices)))

    @staticmethod
    def stack(values: Sequence[UOp]) -> UOp:
        return UOp(Op.STACK, tuple(values))

    # ---- Memory and loops

    def at(self, offset: UOp | int) -> UOp:
        """The view of one element of this memory."""
        return UOp(Op.SHRINK, (self, _offset(offset)), shape=())

    @property
    def memory(self) -> UOp:
        """The memory that this view is of, or that this load, store or prefetch reaches."""
        node = self.src[0] if self.op in _ACCESSES else self
        while node.op is _SHRINK:
            node = node.src[0]
        return node

    def load(self) -> UOp:
        return UOp(Op.LOAD, (self,))

    def store(self, value: UOp | Scalar) -> UOp:
        return UOp(Op.STORE, (self, self.like(value)))

    def check(self, code: int) -> UOp:
        """The statement that reports the fault `code` unless this condition is true."""
        return UOp(Op.CHECK, (self,), code)

    def after(self, effect: UOp) -> UOp:
        return UOp(Op.AFTER, (self, effect))

    def end(self, *effects: UOp) -> UOp:
        """The loop that runs `effects` for each value of this range."""
        return UOp(Op.END, (*effects, self))


def _offset(value: UOp | int) -> UOp:
    if isinstance(value, UOp):
        return value
    return UOp.const(value, dtypes.i32 if abs(value) < 2**31 else dtypes.i64)

"""The operations of the IR, their arguments, and the groups in which passes treat them.

Beside each op stand its operands and, after a semicolon, its `arg`. `dtype=` and `shape=` mark
the ops that state their own; the others take theirs from their operands.
"""

from __future__ import annotations

from enum import StrEnum, auto
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from uop_ir.dtype import dtypes


class Op(StrEnum):
    """What a node does."""

    __hash__ = str.__hash__  # Enum's own is written in Python, and every node lookup hashes an op

    # ---- Core: every stage takes these.
    CONST = auto()  # ; the value. dtype=
    ADD = auto()  # a b
    MUL = auto()  # a b
    MAX = auto()  # a b. NaN if either is; +0.0 beats -0.0
    RECIP = auto()  # a
    XOR = auto()  # a b
    CMPLT = auto()  # a b
    SHL = auto()  # a b. Faults unless 0 <= b < the width in bits
    DIV = auto()  # a b. Integers, toward zero. Faults if b is 0
    MOD = auto()  # a b. Integers, with the sign of a. Faults if b is 0
    WHERE = auto()  # condition a b
    CAST = auto()  # a. dtype=. From float to integer, faults unless the result fits
    BITCAST = auto()  # a. dtype=, of the same size. Every NaN reads as the one quiet NaN
    DETACH = auto()  # a. Stops gradients
    STAGE = auto()  # a. Compiled code stores a

    RESHAPE = auto()  # x. shape=
    PERMUTE = auto()  # x; the order of the axes
    PAD = auto()  # x; a (before, after) pair for each axis
    SHRINK = auto()  # x offset... shape=. A window of a value, or a view of memory
    EXPAND = auto()  # x. shape=
    STACK = auto()  # x...
    INDEX = auto()  # x index... Faults out of range
    REDUCE = auto()  # x; Reduce. Folds the leading axes

    BUFFER = auto()  # ; the slot. dtype= shape=(n,)
    ALLOC = auto()  # ; a number that tells it from other allocs. dtype= shape=(n,)
    LOAD = auto()  # memory
    STORE = auto()  # memory value
    AFTER = auto()  # memory effect
    RANGE = auto()  # count; Axis
    END = auto()  # effect... range
    CHECK = auto()  # condition; a fault code, reported unless every element is true
    KERNEL = auto()  # memory or value...; a Kernel, whose buffer k is operand k

    # ---- The driver removes these before the simplifier runs.
    PARAM = auto()  # ; the position among the arguments. dtype= shape=
    CALL = auto()  # body argument...
    ASSERT = auto()  # a b
    ARRAY = auto()  # ; Array. dtype= shape=
    GUARD = auto()  # x condition; Hazard. It is x, but faults unless every element is true

    # ---- Math: the expander defines each by other ops.
    EXP2 = auto()
    LOG2 = auto()
    SQRT = auto()
    SIN = auto()
    COS = auto()
    EXP = auto()
    LOG = auto()
    EXPM1 = auto()
    LOG1P = auto()
    TANH = auto()
    SIGMOID = auto()
    ERF = auto()
    POW = auto()  # a b, with the special cases of C's pow

    # ---- Elementwise extensions. Their results are the same in both numerics.
    FDIV = auto()  # a b. The correctly rounded quotient
    MIN = auto()  # a b. NaN if either is; -0.0 beats +0.0
    CMPEQ = auto()  # a b. False with a NaN
    AND = auto()  # a b
    OR = auto()  # a b
    SHR = auto()  # a b. Keeps the sign. Faults like SHL
    ABS = auto()  # a. Floats
    FLOOR = auto()  # a. Keeps -0.0
    ROUND = auto()  # a. Halves go to the even neighbour

    # ---- Structural extensions.
    IOTA = auto()  # dtype= shape=(n,). The integers from 0 to n - 1
    FLIP = auto()  # x; the axes to reverse, in increasing order
    CAT = auto()  # x...; the axis
    WINDOW = auto()  # x; Window. (..., n) becomes (..., positions, taps), for each windowed axis
    FOLD = auto()  # windows; Window. shape=. WINDOW's transpose: sums the taps, in row-major order
    GATHER = auto()  # x indices. x[indices], along axis 0. Faults out of range
    SCATTER_ADD = auto()  # x indices rows. x[indices] += rows, in order. Faults out of range
    UPDATE = auto()  # x patch offset... x with the patch written there. Faults unless it fits
    SCAN = auto()  # x; ADD, MUL or MAX. The running fold along axis 0
    ARGSORT = auto()  # x. The i64 order of the last axis: ascending, stable, NaN last

    # ---- Sizes known only at run time. There is an i64 length, of 1 or more, for each axis of x.
    PREFIX = auto()  # x length... It is x within the lengths, and unspecified past them
    REDUCE_PREFIX = auto()  # x length...; Reduce. Folds only the terms within the lengths

    # ---- Loops over values: see `repeats/`. The driver makes each a KERNEL.
    REPEAT = auto()  # count start... sequence... constant...; Repeat
    LAST = auto()  # repeat; a carry's param. That carry, after the last step
    HISTORY = auto()  # repeat; a value of the body. Its values in all the steps, stacked

    # ---- In kernels alone, for a target that lists it.
    PREFETCH = auto()  # view. A hint that it will soon be used; it changes nothing
    DOT_U8_I8 = auto()  # a b. Each i32 is four bytes, as u8 and as i8: the sum of their products
    DOT_SATURATING = auto()  # a b. The same, but the sum of each two products is clipped to an i16
    DOT_I8 = auto()  # a b. As DOT_U8_I8, with i8 on both sides
    DOT_I16 = auto()  # a b. The same, with two i16 in each i32


class AxisKind(StrEnum):
    """How a loop may be run. Running any of them as a plain loop gives the same result."""

    LOOP = auto()
    UNROLL = auto()
    VECTOR = auto()
    THREAD = auto()
    PARALLEL = auto()  # the language's `axis=thread`: see plan.py


class Axis(NamedTuple):
    """A range's argument. `id` tells it from other ranges of the same count."""

    id: int
    kind: AxisKind = AxisKind.LOOP


class Reduce(NamedTuple):
    """Fold the first `pop` axes with ADD, MUL or MAX."""

    op: Op
    pop: int = 1


class Window(NamedTuple):
    """For each of the last axes: tap k at position p is element `p * step + k * dilation`."""

    size: tuple[int, ...]
    step: tuple[int, ...]
    dilation: tuple[int, ...]


class Repeat(NamedTuple):
    """A loop over the first `count` of `steps` rows: upward, or with `reverse` downward.

    In the body, param k is operand k + 1. The first few are carries, and `nexts` has the value of
    each in the following step. Then come this many `sequences`, of which the body sees one row.
    """

    steps: int
    reverse: bool
    nexts: tuple[Any, ...]
    sequences: int


class Hazard(NamedTuple):
    """Something that can go wrong while a program runs, and the words for it."""

    kind: Literal["index", "division", "value", "assert"]
    message: str


class Array:
    """Host data inside a graph. It compares by identity, so equal contents stay two nodes."""

    __slots__ = ("__weakref__", "data")

    def __init__(self, data: NDArray[Any]) -> None:
        self.data = data


def _group(names: str) -> frozenset[Op]:
    return frozenset(Op[name] for name in names.split())


MATH_OPS = _group("EXP2 LOG2 SQRT SIN COS EXP LOG EXPM1 LOG1P TANH SIGMOID ERF POW")
CORE_ALU_OPS = _group("ADD MUL MAX RECIP XOR CMPLT SHL DIV MOD WHERE CAST BITCAST")
EXTRA_ALU_OPS = _group("FDIV MIN CMPEQ AND OR SHR ABS FLOOR ROUND")
ELEMENTWISE_OPS = CORE_ALU_OPS | EXTRA_ALU_OPS | MATH_OPS
MOVEMENT_OPS = _group("RESHAPE PERMUTE PAD SHRINK EXPAND INDEX FLIP WINDOW")
STRUCTURAL_OPS = _group("IOTA FLIP CAT WINDOW FOLD GATHER SCATTER_ADD UPDATE SCAN ARGSORT")
RESULT_OPS = _group("LAST HISTORY")
PREFIX_OPS = _group("PREFIX REDUCE_PREFIX")
# For each dot product, the types that the bits of its two operands are read as.
DOT_OPS = {
    Op.DOT_U8_I8: (dtypes.u8, dtypes.i8),
    Op.DOT_SATURATING: (dtypes.u8, dtypes.i8),
    Op.DOT_I8: (dtypes.i8, dtypes.i8),
    Op.DOT_I16: (dtypes.i16, dtypes.i16),
}

# What a kernelizer, and a renderer, meets unless it asks for more.
CORE_GRAPH_OPS = CORE_ALU_OPS | _group(
    "CONST DETACH STAGE RESHAPE PERMUTE PAD SHRINK EXPAND STACK INDEX REDUCE "
    "BUFFER ALLOC LOAD STORE AFTER CHECK KERNEL"
)
CORE_KERNEL_OPS = CORE_ALU_OPS | _group("CONST BUFFER ALLOC SHRINK LOAD STORE RANGE END CHECK")

STATES_DTYPE = _group("CONST CAST BITCAST BUFFER ALLOC PARAM ARRAY IOTA")
STATES_SHAPE = _group("RESHAPE SHRINK EXPAND BUFFER ALLOC PARAM ARRAY IOTA FOLD")

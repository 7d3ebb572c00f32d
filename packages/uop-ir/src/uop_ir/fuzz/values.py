"""Steps that add one random value to a program. Each returns it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from uop_ir.dtype import dtypes
from uop_ir.fuzz.builder import Feature, RandomValues
from uop_ir.node import UOp
from uop_ir.ops import MATH_OPS, Hazard, Op, Window

_FOLDS = (Op.ADD, Op.ADD, Op.ADD, Op.MAX, Op.MAX, Op.MUL)

# ---- Elementwise ops


def _with_operand(b: RandomValues, op: Op, x: UOp) -> UOp:
    other = b.operand(x.dtype, x.shape)
    return UOp(op, (x, other) if b.chance(0.7) else (other, x))


def arithmetic(b: RandomValues) -> UOp:
    op = b.offered((Op.ADD, Op.ADD, Op.MUL, Op.MUL, Op.MAX), (Op.MIN,))
    return _with_operand(b, op, b.pick(b.arithmetic))


def float_op(b: RandomValues) -> UOp:
    op, x = b.offered((Op.RECIP,), (Op.FDIV, Op.ABS, Op.FLOOR, Op.ROUND)), b.pick(b.floats)
    return _with_operand(b, op, x) if op is Op.FDIV else x.apply(op)


def integer_op(b: RandomValues) -> UOp:
    op = b.offered((Op.DIV, Op.MOD, Op.SHL, Op.XOR), (Op.SHR, Op.AND, Op.OR))
    if op in (Op.XOR, Op.AND, Op.OR):
        return _with_operand(b, op, b.pick([*b.ints, dtypes.bool]))
    x = b.pick(b.ints)
    if b.chance(0.5):
        return x.apply(op, b.between(1, 7))
    y = b.operand(x.dtype, x.shape)
    if b.risks_a_fault():
        return x.apply(op, y)
    if op in (Op.SHL, Op.SHR):
        return x.apply(op, y.maximum(0) % (x.dtype.itemsize * 8))
    return x.apply(op, y.cast(dtypes.bool).where(y, -1))


def choice(b: RandomValues) -> UOp:
    x = b.pick(b.dtypes)
    compared = x if x.dtype in b.arithmetic else b.operand(b.choose(b.arithmetic), x.shape)
    condition = _with_operand(b, b.offered((Op.CMPLT, Op.CMPLT), (Op.CMPEQ,)), compared)
    return condition if b.chance(0.1) else condition.where(x, b.operand(x.dtype, x.shape))


def conversion(b: RandomValues) -> UOp:
    x = b.pick(b.dtypes)
    if x.dtype in b.arithmetic and b.chance(0.2):
        return x.bitcast(b.choose([d for d in b.arithmetic if d.itemsize == x.dtype.itemsize]))
    return b.converted(x, b.choose(b.dtypes))


def marker(b: RandomValues) -> UOp:
    op, x = b.offered((Op.STAGE, Op.STAGE, Op.DETACH), (Op.GUARD,)), b.pick(b.dtypes)
    if op is Op.GUARD:
        holds = b.operand(dtypes.i32, x.shape).lt(9) if b.risks_a_fault() else b.below(3).lt(3)
        return UOp(op, (x, holds), Hazard("value", "a guard failed"))
    return x.apply(op)


def math_op(b: RandomValues) -> UOp:
    op = b.offered((Op.EXP2, Op.LOG2, Op.SQRT, Op.SIN), sorted(MATH_OPS))
    x = b.pick(b.floats)
    if op in (Op.LOG2, Op.LOG, Op.LOG1P, Op.SQRT, Op.POW) and b.chance(0.8):
        x = x.maximum(-x)
    return x.apply(op, b.operand(x.dtype, x.shape)) if op is Op.POW else x.apply(op)


# ---- Movement


def _shuffled(b: RandomValues, x: UOp) -> UOp:
    return x.permute(b.random.sample(range(len(x.shape)), len(x.shape)))


def permute(b: RandomValues) -> UOp:
    return _shuffled(b, b.pick(b.dtypes, 2))


def reshape(b: RandomValues) -> UOp:
    x = b.pick(b.dtypes)
    shape, left = [], x.size
    for _ in range(b.between(0, 3)):
        shape.append(b.choose([n for n in range(1, 130) if left % n == 0]))
        left //= shape[-1]
    return x.reshape((*shape, left))


def pad(b: RandomValues) -> UOp:
    x = b.pick(b.dtypes, 1)
    return x.pad([(b.choose((0, 0, 1, 3)), b.choose((0, 0, 1, 2))) for _ in x.shape])


def _part(b: RandomValues, x: UOp) -> tuple[int, ...]:
    return tuple(b.between(1, n) if n and b.chance(0.6) else n for n in x.shape)


def shrink(b: RandomValues) -> UOp:
    x = b.pick(b.dtypes, 1)
    shape = _part(b, x)
    return x.shrink([b.below(n - k + 1) for n, k in zip(x.shape, shape, strict=True)], shape)


def expand(b: RandomValues) -> UOp:
    x = b.pick(b.dtypes)
    axis = b.between(0, len(x.shape))
    before, after = x.shape[:axis], x.shape[axis:]
    size = min(b.size(), b.most // max(x.size, 1))
    return x.reshape((*before, 1, *after)).expand((*before, size, *after))


def stack(b: RandomValues) -> UOp:
    x = b.pick(b.dtypes)
    return UOp(Op.STACK, (x, *[b.operand(x.dtype, x.shape) for _ in range(b.between(0, 3))]))


def index(b: RandomValues) -> UOp:
    x = b.pick(b.dtypes, 1)
    sizes = x.shape[: b.between(1, len(x.shape))]
    return UOp(Op.INDEX, (x, *map(b.index, sizes))) if all(sizes) else x


# ---- Reductions, alone and in the patterns that a kernelizer looks for


def reduce(b: RandomValues) -> UOp:
    x = b.pick(b.arithmetic, 1)
    x = _shuffled(b, x) if Feature.SHAPES in b.features else x
    return x.reduce(b.choose(_FOLDS), b.between(1, len(x.shape)))


def normalise(b: RandomValues) -> UOp:
    """Combine a value with a reduction of itself, once or twice, as softmax does."""
    x = b.pick(b.arithmetic, 1)
    axes = range(len(x.shape))
    folded = [axes[-1]] if b.chance(0.6) else sorted(b.random.sample(axes, b.between(1, len(axes))))
    order = folded + [k for k in axes if k not in folded]
    ones = tuple(1 if k in folded else x.shape[k] for k in axes)
    for _ in range(b.between(1, 2)):
        total = x.permute(order).reduce(b.choose(_FOLDS[:-1]), len(folded))
        x = x.apply(b.choose((Op.ADD, Op.MUL)), (total * -1).reshape(ones).expand(x.shape))
    return x


def contraction(b: RandomValues) -> UOp:
    """A matrix product of some batch of x's axes with a new operand, in any layout."""
    x = _shuffled(b, b.pick(b.arithmetic, 2))
    pop = b.between(1, min(2, len(x.shape) - 1))
    n = min(b.size(), 32 * b.most // max(x.size, 1))
    shared = [size if k < pop or b.chance(0.2) else 1 for k, size in enumerate(x.shape)]
    if b.chance(0.5):
        y = b.operand(x.dtype, (*shared, n))
    else:
        y = b.operand(x.dtype, (n, *shared)).permute([*range(1, len(shared) + 1), 0])
    shape = (*x.shape, n)
    return (x.reshape((*x.shape, 1)).expand(shape) * y.expand(shape)).reduce(Op.ADD, pop)


# ---- Structural extensions


def iota(b: RandomValues) -> UOp:
    return UOp(Op.IOTA, dtype=b.choose((dtypes.i32, dtypes.i64)), shape=(b.size(),))


def within_lengths(b: RandomValues) -> UOp:
    """Fold or clear what lies past some run-time lengths, so that nothing unspecified is left."""
    x = b.pick(b.arithmetic, 1)
    if not x.size:
        return x
    lengths = [
        (b.fresh(dtypes.i64, ()) * 5 % n + n) % n + 1 if b.chance(0.6) else None for n in x.shape
    ]
    pop = b.between(0, len(x.shape))
    x = x.reduce(b.choose(_FOLDS), pop, lengths) if pop else x.prefix(lengths)
    for axis, length in enumerate(lengths[pop:]):
        if length is not None:
            x = _positions(x.shape, axis).lt(length.cast(dtypes.i32).expand(x.shape)).where(x, 0)
    return x


def _positions(shape: tuple[int, ...], axis: int) -> UOp:
    line = UOp(Op.IOTA, dtype=dtypes.i32, shape=(shape[axis],))
    return line.reshape(tuple(n if k == axis else 1 for k, n in enumerate(shape))).expand(shape)


def _masked(b: RandomValues, x: UOp, axes: Sequence[int], fill: float) -> UOp:
    rows, columns = (_positions(x.shape, axis) for axis in axes)
    hidden = (rows + b.choose((0, 0, 0, -2, 1, 20))).lt(columns)
    return hidden.where(x.like(fill), x) if b.chance(0.5) else (hidden ^ True).where(x, fill)


def triangle(b: RandomValues) -> UOp:
    """A constant on one side of a diagonal."""
    x = b.pick(b.arithmetic, 2)
    return _masked(b, x, b.random.sample(range(len(x.shape)), 2), b.choose((0, 0, -9)))


def attention(b: RandomValues) -> UOp:
    """Two products with a causal softmax between them."""
    q = b.pick(b.floats, 2)
    *batch, rows, depth = q.shape
    room = min(b.most // max(math.prod(batch) * max(rows, depth), 1), 32 * b.most // max(q.size, 1))
    columns = min(b.choose((rows, b.size())), room)
    scores = _product(q, b.operand(q.dtype, (*batch, depth, columns)))
    last = len(q.shape) - 1
    scores = _masked(b, scores, (last - 1, last), -math.inf)

    def along_rows(x: UOp, op: Op) -> UOp:
        folded = x.permute([last, *range(last)]).reduce(op)
        return folded.reshape((*batch, rows, 1)).expand(x.shape)

    weights = scores - along_rows(scores, Op.MAX)
    weights = weights.apply(Op.EXP) if Feature.MATH in b.features else (weights + 4.0).maximum(0.0)
    weights = weights.apply(Op.FDIV, along_rows(weights, Op.ADD))
    return _product(weights, b.operand(q.dtype, (*batch, columns, min(depth, 32))))


def _product(x: UOp, y: UOp) -> UOp:
    """The matrix product of the last two axes."""
    *batch, m, k = x.shape
    n, count = y.shape[-1], len(batch)
    shape = (*batch, m, k, n)
    terms = x.reshape((*batch, m, k, 1)).expand(shape) * y.reshape((*batch, 1, k, n)).expand(shape)
    return terms.permute([count + 1, *range(count + 1), count + 2]).reduce(Op.ADD)


def flip(b: RandomValues) -> UOp:
    x = b.pick(b.dtypes, 1)
    return UOp(Op.FLIP, (x,), tuple(k for k in range(len(x.shape)) if b.chance(0.7)))


def cat(b: RandomValues) -> UOp:
    x = b.pick(b.dtypes, 1)
    axis = b.between(0, len(x.shape) - 1)
    sizes = [b.between(0, x.shape[axis] + 1) for _ in range(b.between(1, 2))]
    parts = [x] + [b.operand(x.dtype, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in sizes]
    return UOp(Op.CAT, tuple(b.random.sample(parts, len(parts))), axis)


def window(b: RandomValues) -> UOp:
    """Windows as they are, folded back, pooled, or contracted with weights as in a convolution."""
    x = b.pick(b.arithmetic, 1)
    rank, count = len(x.shape), b.between(1, min(2, len(x.shape)))
    if b.chance(0.5) or not x.size:
        x = x.pad([(0, 0)] * (rank - count) + [(1, 1)] * count)
    dilation = tuple(b.choose((1, 1, 2)) for _ in range(count))
    room = [(n - 1) // d + 1 for n, d in zip(x.shape[-count:], dilation, strict=True)]
    size = tuple(b.between(1, min(3, n)) for n in room)
    arg = Window(size, tuple(b.choose((1, 1, 2, 3)) for _ in size), dilation)
    windows, use = UOp(Op.WINDOW, (x,), arg), b.choose(("as is", "fold", "pool", "convolve"))
    if use == "as is":
        return windows
    if use == "fold":
        return UOp(Op.FOLD, (_with_operand(b, Op.MUL, windows),), arg, shape=x.shape)
    channel = [rank - count - 1] if use == "convolve" and rank > count else []
    folded = channel + list(range(rank, rank + count))
    taps = windows.permute(folded + [k for k in range(rank) if k not in folded])
    if use == "pool":
        return taps.reduce(b.choose(_FOLDS), count)
    pop, filters = len(folded), min(b.size(), 32 * b.most // max(taps.size, 1))
    outer, inner = taps.shape[:pop], taps.shape[pop:]
    weights = b.operand(x.dtype, (*outer, filters)).reshape((*outer, filters, *[1] * len(inner)))
    shape = (*outer, filters, *inner)
    product = taps.reshape((*outer, 1, *inner)).expand(shape) * weights.expand(shape)
    return product.reduce(Op.ADD, pop)


def gather_or_scatter(b: RandomValues) -> UOp:
    x = b.pick(b.dtypes, 1)
    shape = b.shape()[:2]
    if not x.shape[0] or math.prod(shape + x.shape[1:]) > b.most:
        return x
    indices = b.index(x.shape[0], shape).cast(b.choose((dtypes.i32, dtypes.i64)))
    rows = UOp(Op.GATHER, (x, indices))
    if x.dtype in b.arithmetic and b.chance(0.5):
        return UOp(Op.SCATTER_ADD, (x, indices, b.operand(x.dtype, rows.shape)))
    return rows


def update(b: RandomValues) -> UOp:
    x = b.pick(b.dtypes, 1)
    shape = _part(b, x)
    offsets = [b.index(n - k + 1) for n, k in zip(x.shape, shape, strict=True)]
    return UOp(Op.UPDATE, (x, b.operand(x.dtype, shape), *offsets))


def scan_or_sort(b: RandomValues) -> UOp:
    x = b.pick(b.arithmetic, 1)
    if x.shape[-1] <= 300 and b.chance(0.3):
        return UOp(Op.ARGSORT, (x,))
    return UOp(Op.SCAN, (x,), b.choose(_FOLDS))

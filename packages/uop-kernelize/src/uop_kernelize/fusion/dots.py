"""Make a product of small integers a sum of dot products, on a target that lists such an op.

    sum over k < 2n of  a[i, k] * b[k, j]
    ->   sum over k < n of  dot_i16(word(a[i, k], a[i, n + k]), word(b[k, j], b[n + k, j]))

A word is an i32 that holds two or four terms' operands, so the result is a product of i32s again,
with a shorter sum, and is scheduled like any other. Integers may be summed in any order, so the
terms of a word need not be neighbours. Taking one from each part of the axis lets words be built
from whole vectors, however the operands lie in memory.

Intervals say which op an operand fits, so nothing saturates and no result changes. One that fits
but for an offset is moved:  sum(a * b) = sum((a + 128) * b) - 128 * sum(b).
"""

from __future__ import annotations

import math

from uop_ir import DOT_OPS, Context, DType, Graph, Op, UOp, dtypes, transform
from uop_kernelize.nests.order import Folding
from uop_kernelize.nests.values import factors_of

# Building a word takes a few operations, so each must then be used this many times.
LEAST_REUSE = 4


def use_dots(graph: Graph, context: Context) -> Graph:
    listed = [op for op in DOT_OPS if op in context.target.ops]

    def step(node: UOp) -> UOp | None:
        if node.op is not Op.REDUCE or node.dtype is not dtypes.i32 or node.arg.op is not Op.ADD:
            return None
        terms, factors = node.src[0], factors_of(node.src[0])
        if not all(1 < x.size <= terms.size // LEAST_REUSE for x in factors):
            return None
        if not factors or not Folding(*node.arg).is_static:
            return None
        ways = [
            (op, a, b) for op in listed for a, b in (factors, factors[::-1]) if _suits(op, a, b)
        ]
        return _as_dots(node, *min(ways, key=lambda way: _rank(*way))) if ways else None

    return graph.with_roots(transform(graph.roots, step)) if listed else graph


def _suits(op: Op, *factors: UOp) -> bool:
    """Whether each factor's interval fits its side of `op`, and no two products would saturate."""
    sides = list(zip(factors, DOT_OPS[op], strict=True))
    sizes = (max(abs(end + _offset(x, dtype)) for end in x.bounds) for x, dtype in sides)
    if op is Op.DOT_SATURATING and 2 * math.prod(sizes) > dtypes.i16.limits[1]:
        return False
    return all(x.bounds[1] - x.bounds[0] < 256**dtype.itemsize for x, dtype in sides)


def _rank(op: Op, *factors: UOp) -> tuple[int, int]:
    """More terms to a word are better, and then fewer offsets."""
    sides = list(zip(factors, DOT_OPS[op], strict=True))
    return sides[0][1].itemsize, sum(_offset(x, dtype) != 0 for x, dtype in sides)


def _offset(x: UOp, dtype: DType) -> int:
    """The number nearest to 0 that moves x's interval into the range of `dtype`."""
    return max(dtype.limits[0] - x.bounds[0], 0) + min(dtype.limits[1] - x.bounds[1], 0)


def _as_dots(reduction: UOp, op: Op, a: UOp, b: UOp) -> UOp | None:
    shape, pop = reduction.src[0].shape, reduction.arg.pop
    (a_type, b_type), parts = DOT_OPS[op], 4 // DOT_OPS[op][0].itemsize
    # The axis to cut up is one that both factors have, and that needs the least padding.
    shared = [k for k in range(pop) if a.shape[k] == b.shape[k] > 1]
    if not shared:
        return None
    axis = min(shared, key=lambda k: (-shape[k] % parts / shape[k], -shape[k]))

    def total_of(x: UOp) -> UOp:
        sums = x.expand((*shape[:pop], *x.shape[pop:])).reduce(Op.ADD, pop)
        return sums.expand(reduction.shape)

    excess = []
    if offset := _offset(a, a_type):
        a, excess = a + offset, [total_of(b) * offset]
    if offset := _offset(b, b_type):
        b, excess = b + offset, [*excess, total_of(a) * offset]
    shorter = (*shape[:axis], math.ceil(shape[axis] / parts), *shape[axis + 1 :])
    words = tuple(_words(x, axis, parts).expand(shorter) for x in (a, b))
    total = reduction.with_src((UOp(op, words),))
    return total - sum(excess[1:], excess[0]) if excess else total


def _words(x: UOp, axis: int, parts: int) -> UOp:
    """x's `axis` cut into equal parts, which are laid side by side in the bits of an i32."""
    if zeros := -x.shape[axis] % parts:
        x = x.pad([(0, zeros * (k == axis)) for k in range(len(x.shape))])
    bits, length = 32 // parts, x.shape[axis] // parts
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    words = None
    for n in range(parts):
        part = x.shrink([n * length * (k == axis) for k in range(len(shape))], shape)
        if part.bounds[0] < 0 and n < parts - 1:  # its sign would spread over the parts above it
            part = part.apply(Op.AND, 2**bits - 1)
        words = part if words is None else words.apply(Op.OR, part.apply(Op.SHL, n * bits))
    assert words is not None
    return words

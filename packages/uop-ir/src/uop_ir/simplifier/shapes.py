"""Movement: chains of one kind become one op, and constants pass through all of them.

    reshape (reshape x)  ->  reshape x        exp2 (expand x)  ->  expand (exp2 x)

That second rule is the only one to move arithmetic across movement. Where an op is computed is the
kernelizer's business, and it looks for a matmul as `reduce (permute (mul (expand a) (expand b)))`.
"""

from __future__ import annotations

import math

from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, MOVEMENT_OPS, Op
from uop_ir.rewrite import Pattern, Rules, const, pattern, splat, var

rule = Rules()
X = var("x")


def _twice(op: Op) -> Pattern:
    return pattern(op, pattern(op, X).named("inner"))


def _literal_offsets(node: UOp) -> list[int] | None:
    offsets = node.src[1:]
    return [o.arg for o in offsets] if all(o.op is Op.CONST for o in offsets) else None


@rule(pattern(MOVEMENT_OPS | {Op.GATHER, Op.DETACH}))
def move_constant(node: UOp) -> UOp | None:
    """A constant is the same wherever it is moved. Padding adds +0.0, so it must be that."""
    value = splat(node.src[0])
    if value is None or (node.op is Op.PAD and (value != 0 or math.copysign(1, value) < 0)):
        return None
    return node.like(value)


@rule(pattern((Op.STACK, Op.CAT)))
def join_equal_constants(node: UOp) -> UOp | None:
    """A stack of one constant is that constant, expanded. A lone vector is written out as it is."""
    first = node.src[0]
    same = first.shape and splat(first) is not None and all(x is first for x in node.src)
    return node.like(splat(first)) if same else None


@rule(pattern((Op.RESHAPE, Op.EXPAND, Op.PAD, Op.SHRINK, Op.INDEX, Op.CAT)))
def keep_shape(node: UOp) -> UOp | None:
    """One of these that leaves the shape as it is leaves everything."""
    x = node.src[0]
    return x if node.shape == x.shape and not node.is_memory else None


@rule(_twice(Op.RESHAPE))
def join_reshapes(node: UOp, x: UOp) -> UOp:
    """Only the last of two reshapes matters."""
    return x.reshape(node.shape)


@rule(_twice(Op.EXPAND))
def join_expands(node: UOp, x: UOp) -> UOp:
    """Two expands are one."""
    return x.expand(node.shape)


@rule(pattern(Op.PERMUTE, X))
def join_permutes(node: UOp, x: UOp) -> UOp:
    """Two permutes are one, and one that moves no axis is none."""
    if x.op is Op.PERMUTE:
        return x.src[0].permute([x.arg[k] for k in node.arg])
    return x.permute(node.arg)


@rule(_twice(Op.PAD))
def join_pads(node: UOp, inner: UOp, x: UOp) -> UOp:
    """Two pads add their amounts."""
    return x.pad([(a + c, b + d) for (a, b), (c, d) in zip(node.arg, inner.arg, strict=True)])


@rule(pattern(Op.FLIP, X))
def join_flips(node: UOp, x: UOp) -> UOp:
    """An axis that is flipped twice, or has one element, is not flipped."""
    axes = set(node.arg)
    if x.op is Op.FLIP:
        x, axes = x.src[0], axes ^ set(x.arg)
    flipped = tuple(k for k in sorted(axes) if x.shape[k] > 1)
    return UOp(Op.FLIP, (x,), flipped) if flipped else x


@rule(pattern(Op.SHRINK))
def look_through(node: UOp) -> UOp | None:
    """A window of a window is one window; so is one that misses all of a pad's zeros."""
    x, offsets = node.src[0], _literal_offsets(node)
    if offsets is None or node.is_memory:
        return None
    if x.op is Op.SHRINK and (inner := _literal_offsets(x)) is not None:
        moved = [a + b for a, b in zip(offsets, inner, strict=True)]
    elif x.op is Op.PAD:
        moved = [a - before for a, (before, _) in zip(offsets, x.arg, strict=True)]
    else:
        return None
    spans = zip(moved, node.shape, x.src[0].shape, strict=True)
    return x.src[0].shrink(moved, node.shape) if all(0 <= a <= n - k for a, k, n in spans) else None


@rule(pattern(Op.INDEX))
def index_of_stack(node: UOp) -> UOp | None:
    """A stack indexed by a constant is that operand; so it is if the index can reach no other."""
    x, first, *rest = node.src
    if x.op is not Op.STACK:
        return None
    reached = set(x.src[max(first.bounds[0], 0) : max(first.bounds[1] + 1, 0)])
    return UOp(Op.INDEX, (*reached, *rest)) if len(reached) == 1 else None


@rule(pattern(Op.INDEX))
def join_indices(node: UOp) -> UOp | None:
    """x[i][j] is x[i, j], and any element of an expanded scalar is that scalar."""
    x = node.src[0]
    if x.op is Op.EXPAND and not x.src[0].shape:
        return x.src[0].expand(node.shape)
    return UOp(Op.INDEX, (*x.src, *node.src[1:])) if x.op is Op.INDEX else None


@rule(pattern(Op.STACK))
def restack(node: UOp) -> UOp | None:
    """stack x[0] x[1] .. x[n - 1] is x."""
    for k, row in enumerate(node.src):
        if row.op is not Op.INDEX or _literal_offsets(row) != [k]:
            return None
    x = node.src[0].src[0]
    return x if x.shape == node.shape and all(row.src[0] is x for row in node.src) else None


@rule(pattern(Op.REDUCE, X))
def reduce_one_element(node: UOp, x: UOp) -> UOp | None:
    """A fold starts from its first element, so a fold of one is that element."""
    return x.reshape(node.shape) if math.prod(x.shape[: node.arg.pop]) == 1 else None


@rule(pattern(Op.REDUCE, const("c")))
def reduce_constant(node: UOp, c: int) -> UOp | None:
    """The greatest of equal values is that value, and n equal integers add up to n times one."""
    count = math.prod(node.src[0].shape[: node.arg.pop])
    if count and (node.arg.op is Op.MAX or (node.arg.op is Op.ADD and c == 0)):
        return node.like(c)
    return node.like(c * count) if node.arg.op is Op.ADD and node.dtype.is_int else None


@rule(_twice(Op.STAGE), _twice(Op.DETACH))
def mark_once(inner: UOp) -> UOp:
    """To stage or detach a value twice is to do so once."""
    return inner


@rule(pattern(ELEMENTWISE_OPS | {Op.DETACH}, pattern(Op.EXPAND)))
@rule(pattern(ELEMENTWISE_OPS, pattern(Op.EXPAND), pattern(Op.EXPAND)))
@rule(pattern(Op.WHERE, pattern(Op.EXPAND), pattern(Op.EXPAND), pattern(Op.EXPAND)))
def compute_before_expanding(node: UOp) -> UOp | None:
    """An op on operands that are all expanded the same way is computed once for each element."""
    shapes = {x.src[0].shape for x in node.src if splat(x) is None}
    if len(shapes) != 1 or not node.size:
        return None
    (shape,) = shapes
    small = tuple(x.src[0] if splat(x) is None else x.src[0].expand(shape) for x in node.src)
    return node.with_src(small).expand(node.shape)

"""The textbook schedule: one loop for each axis, and an accumulator for a fold."""

from __future__ import annotations

from uop_ir import AxisKind, Op, UOp, dtypes, substitute
from uop_kernelize.loops import Body, Loops, identity, repeat
from uop_kernelize.nest import ZERO, Nest, coalesce, extent, volume

# Portable C may have no loop for a short vector that is only copied.
SHORT_COPY = 32


def plain(nest: Nest, loops: Loops) -> Body:
    nest = loops.layouts.settle(nest, None)
    if loops.context.opt > 0:
        nest = coalesce(nest, loops.ids)
    body = list(nest.effects)
    if nest.term is not None:
        # A long float sum drifts; a wider accumulator keeps it as accurate as a pairwise one.
        drifts = nest.term.dtype is dtypes.f32 and nest.fold_op is Op.ADD
        dtype = dtypes.f64 if drifts and loops.context.numerics == "fast" else nest.term.dtype
        total = loops.scratch(dtype, 1).at(ZERO)
        update = total.store(total.load().apply(nest.fold_op, nest.term.cast(dtype)))
        body = [
            total.store(identity(nest.fold_op, dtype)),
            *repeat(nest.fold_axes, [update]),
            *substitute(body, {nest.total: total.load().cast(nest.term.dtype)}),
        ]
    elif loops.context.portable and volume(nest.axes) <= SHORT_COPY and all(map(_is_copy, body)):
        unrolled = {axis: loops.axis(extent(axis), AxisKind.UNROLL) for axis in nest.axes}
        return repeat(list(unrolled.values()), substitute(body, unrolled))
    return loops.spread(nest.axes, body, nest.cycles)


def _is_copy(effect: UOp) -> bool:
    return effect.op is Op.STORE and effect.src[1].op in (Op.LOAD, Op.CONST)

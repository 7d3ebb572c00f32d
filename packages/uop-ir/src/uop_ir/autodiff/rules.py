"""The gradient rule of each op.

A rule takes `g`, the gradient at the node `u`, and gives the share of u's operand number `k`.
Shares of f16 and bf16 nodes are f32, so a rule that only moves elements takes its dtype from `g`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from uop_ir.dtype import dtypes
from uop_ir.node import UOp
from uop_ir.ops import Hazard, Op
from uop_ir.stages import Context

Rule = Callable[[UOp, UOp, int], UOp]

LN2 = math.log(2)


def rule_for(node: UOp, context: Context) -> Rule:
    """The rule for a node. The language fixes the bits of some, but only for exact f32."""
    if context.numerics == "exact" and node.dtype is dtypes.f32 and node.op in EXACT_RULES:
        return EXACT_RULES[node.op]
    return RULES[node.op]


# ---- Elementwise ops


def _over(a: UOp, b: UOp) -> UOp:
    return a.apply(Op.FDIV, b)


def _zero_where(condition: UOp, x: UOp) -> UOp:
    return condition.where(x.like(0.0), x)


def _extremum(g: UOp, u: UOp, k: int) -> UOp:
    """The loser gets nothing, and a tie is split. With a NaN, both get all of g."""
    mine, other = u.src[k], u.src[1 - k]
    lost = mine.lt(other) if u.op is Op.MAX else other.lt(mine)
    return _zero_where(lost, mine.apply(Op.CMPEQ, other).where(g * 0.5, g))


def _exact_max(g: UOp, u: UOp, k: int) -> UOp:
    mine, other = u.src[k], u.src[1 - k]
    return other.lt(mine).where(g, _zero_where(mine.lt(other), g * 0.5))


def _quotient(g: UOp, u: UOp, k: int) -> UOp:
    """The divisor's share is -g·(a/b)/b: b·b would underflow long before that does."""
    b = u.src[1]
    return _over(g, b) if k == 0 else -(g * _over(u, b))


def _power(g: UOp, u: UOp, k: int) -> UOp:
    """a^0 does not vary with a, nor 0^b with b ≥ 0, though the formulas give 0·inf there.

    The operands are masked, and not only the result, so that the next derivative is finite too.
    """
    a, b = u.src
    if k == 0:
        flat = b.apply(Op.CMPEQ, 0.0)
        return _zero_where(flat, g * (b * a.apply(Op.POW, _zero_where(flat, b - 1.0))))
    flat = a.apply(Op.CMPEQ, 0.0).apply(Op.AND, b.lt(0.0) ^ True)
    return g * (u * flat.where(a.like(1.0), a).apply(Op.LOG))


def _abs(g: UOp, u: UOp, k: int) -> UOp:
    a = u.src[0]
    return a.lt(0.0).where(-g, a.like(0.0).lt(a).where(g, 0.0))


def _erf(g: UOp, u: UOp, k: int) -> UOp:
    a = u.src[0]
    return g * ((-(a * a)).apply(Op.EXP) * (2 / math.sqrt(math.pi)))


def _exact_cos(g: UOp, u: UOp, k: int) -> UOp:
    """The language's f32 sine is only good for small angles; the f64 one is good for all."""
    return g * -u.src[0].cast(dtypes.f64).apply(Op.SIN).cast(u.dtype)


def _cast(g: UOp, u: UOp, k: int) -> UOp:
    dtype = u.src[0].dtype
    return g.cast(dtypes.f32 if dtype.is_storage else dtype)


# ---- Moving elements. Each rule is its op's transpose.


def _place(patch: UOp, offsets: Sequence[UOp], shape: tuple[int, ...]) -> UOp:
    """Zeros of `shape`, with `patch` at `offsets`."""
    if all(offset.op is Op.CONST for offset in offsets):
        axes = zip(offsets, patch.shape, shape, strict=True)
        pads = [(offset.arg, whole - part - offset.arg) for offset, part, whole in axes]
        if all(min(pair) >= 0 for pair in pads):
            return patch.pad(pads)
    return UOp(Op.UPDATE, (UOp.const(0.0, patch.dtype, shape), patch, *offsets))


def _index(g: UOp, u: UOp, k: int) -> UOp:
    a, *indices = u.src
    offsets = indices + [UOp.const(0, dtypes.i32)] * len(g.shape)
    return _place(g.reshape((1,) * len(indices) + g.shape), offsets, a.shape)


def _permute(g: UOp, u: UOp, k: int) -> UOp:
    return g.permute([u.arg.index(axis) for axis in range(len(u.shape))])


def _expand(g: UOp, u: UOp, k: int) -> UOp:
    """One permute and one reduce: the form by which a kernelizer knows a contraction."""
    old, axes = u.src[0].shape, range(len(u.shape))
    grown = [axis for axis in axes if not old or old[axis] != u.shape[axis]]
    if not grown:
        return g
    kept = [axis for axis in axes if axis not in grown]
    return g.permute(grown + kept).reduce(Op.ADD, len(grown)).reshape(old)


def _cat(g: UOp, u: UOp, k: int) -> UOp:
    offsets = [0] * len(u.shape)
    offsets[u.arg] = sum(x.shape[u.arg] for x in u.src[:k])
    return g.shrink(offsets, u.src[k].shape)


def _gather(g: UOp, u: UOp, k: int) -> UOp:
    return UOp(Op.SCATTER_ADD, (UOp.const(0.0, g.dtype, u.src[0].shape), u.src[1], g))


def _update(g: UOp, u: UOp, k: int) -> UOp:
    _, patch, *offsets = u.src
    if k == 0:
        return UOp(Op.UPDATE, (g, UOp.const(0.0, g.dtype, patch.shape), *offsets))
    axes = zip(offsets, patch.shape, u.shape, strict=True)
    return g.shrink([_within(offset, whole - part) for offset, part, whole in axes], patch.shape)


def _within(offset: UOp, last: int) -> UOp:
    """`offset`, provably in [0, last] as a shrink needs. It faults where the update would."""
    if offset.bounds[0] >= 0 and offset.bounds[1] <= last:
        return offset
    clamped = offset.maximum(0).apply(Op.MIN, last)
    hazard = Hazard("index", f"update: an offset is outside 0..{last}")
    return UOp(Op.GUARD, (clamped, clamped.apply(Op.CMPEQ, offset)), hazard)


# ---- Reductions and scans


def _spread(x: UOp, u: UOp) -> UOp:
    """`x`, which has the shape of the reduce `u`, repeated along the axes that u folds."""
    return (x.reshape((1,) * u.arg.pop + x.shape) if x.shape else x).expand(u.src[0].shape)


def _reduce(g: UOp, u: UOp, k: int) -> UOp:
    a = u.src[0]
    if u.arg.op is Op.ADD or not a.size:
        return _spread(g, u)
    if u.arg.op is Op.MUL:
        return _spread(g, u) * _product_of_others(a, u.arg.pop)
    # Ties split the gradient. If the maximum is NaN, the NaNs are what tie for it.
    is_nan = a.apply(Op.CMPEQ, a) ^ True
    hit = a.apply(Op.CMPEQ, _spread(u, u)).apply(Op.OR, is_nan).where(a.like(1.0), 0.0)
    return _spread(_over(g, hit.reduce(Op.ADD, u.arg.pop)), u) * hit


def _exact_reduce(g: UOp, u: UOp, k: int) -> UOp:
    if u.arg.op is not Op.MAX:
        return _reduce(g, u, k)
    a = u.src[0]
    hit = _zero_where(a.lt(_spread(u, u)), a.like(1.0))
    return _spread(g * hit.reduce(Op.ADD, u.arg.pop).apply(Op.RECIP), u) * hit


def _flip(x: UOp) -> UOp:
    return UOp(Op.FLIP, (x,), (0,))


def _shift(x: UOp, by: int) -> UOp:
    """Row i of the result is row i - by of `x`, or zeros if there is none."""
    others = len(x.shape) - 1
    rows = x.shrink([max(-by, 0)] + [0] * others, (x.shape[0] - abs(by), *x.shape[1:]))
    return rows.pad([(max(by, 0), max(-by, 0))] + [(0, 0)] * others)


def _product_before(x: UOp) -> UOp:
    is_later = _shift(UOp.const(True, dtypes.bool, x.shape), 1)
    return is_later.where(_shift(UOp(Op.SCAN, (x,), Op.MUL), 1), 1.0)


def _product_of_others(a: UOp, pop: int) -> UOp:
    """What comes before each element times what comes after: no division, so zeros are fine."""
    rows = a.reshape((math.prod(a.shape[:pop]), *a.shape[pop:]))
    return (_product_before(rows) * _flip(_product_before(_flip(rows)))).reshape(a.shape)


def _carry_back(g: UOp, factor: UOp) -> UOp:
    """The s with s[i] = g[i] + factor[i + 1]·s[i + 1], reaching twice as far at each step."""
    factor, reach = _shift(factor, -1), 1
    while reach < g.shape[0]:
        g, factor = g + factor * _shift(g, -reach), factor * _shift(factor, -reach)
        reach *= 2
    return g


def _scan(g: UOp, u: UOp, k: int) -> UOp:
    a = u.src[0]
    if u.arg is Op.ADD or not a.size:
        return _flip(UOp(Op.SCAN, (_flip(g),), Op.ADD))
    if u.arg is Op.MUL:
        return _product_before(a) * _carry_back(g, a)
    behind = a.lt(u)  # so the running maximum came from an earlier row; the latest tie wins
    return _zero_where(behind, _carry_back(g, behind.where(a.like(1.0), 0.0)))


RULES: dict[Op, Rule] = {
    Op.ADD: lambda g, u, k: g,
    Op.MUL: lambda g, u, k: g * u.src[1 - k],
    Op.MAX: _extremum,
    Op.MIN: _extremum,
    Op.RECIP: lambda g, u, k: -(g * u * u),
    Op.FDIV: _quotient,
    Op.ABS: _abs,
    Op.WHERE: lambda g, u, k: u.src[0].where(g, 0.0) if k == 1 else _zero_where(u.src[0], g),
    Op.CAST: _cast,
    Op.BITCAST: lambda g, u, k: g,
    Op.GUARD: lambda g, u, k: g,
    Op.STAGE: lambda g, u, k: g.apply(Op.STAGE),
    Op.EXP2: lambda g, u, k: g * (u * LN2),
    Op.LOG2: lambda g, u, k: _over(g * (1 / LN2), u.src[0]),
    Op.SQRT: lambda g, u, k: _over(g, u * 2.0),
    Op.SIN: lambda g, u, k: g * u.src[0].apply(Op.COS),
    Op.COS: lambda g, u, k: g * -u.src[0].apply(Op.SIN),
    Op.EXP: lambda g, u, k: g * u,
    Op.LOG: lambda g, u, k: _over(g, u.src[0]),
    Op.EXPM1: lambda g, u, k: g * u.src[0].apply(Op.EXP),
    Op.LOG1P: lambda g, u, k: _over(g, u.src[0] + 1.0),
    Op.TANH: lambda g, u, k: g * (-(u * u) + 1.0),
    Op.SIGMOID: lambda g, u, k: g * (u * (-u + 1.0)),
    Op.ERF: _erf,
    Op.POW: _power,
    Op.RESHAPE: lambda g, u, k: g.reshape(u.src[0].shape),
    Op.PERMUTE: _permute,
    Op.PAD: lambda g, u, k: g.shrink([before for before, _ in u.arg], u.src[0].shape),
    Op.SHRINK: lambda g, u, k: _place(g, u.src[1:], u.src[0].shape),
    Op.EXPAND: _expand,
    Op.STACK: lambda g, u, k: UOp(Op.INDEX, (g, UOp.const(k, dtypes.i32))),
    Op.INDEX: _index,
    Op.FLIP: lambda g, u, k: UOp(Op.FLIP, (g,), u.arg),
    Op.CAT: _cat,
    Op.WINDOW: lambda g, u, k: UOp(Op.FOLD, (g,), u.arg, shape=u.src[0].shape),
    Op.FOLD: lambda g, u, k: UOp(Op.WINDOW, (g,), u.arg),
    Op.GATHER: _gather,
    Op.SCATTER_ADD: lambda g, u, k: g if k == 0 else UOp(Op.GATHER, (g, u.src[1])),
    Op.UPDATE: _update,
    Op.REDUCE: _reduce,
    Op.SCAN: _scan,
}

# Where the language spells a share otherwise. Its forms use only its own ops.
EXACT_RULES: dict[Op, Rule] = {
    Op.MAX: _exact_max,
    Op.RECIP: lambda g, u, k: g * -(u * u),
    Op.LOG2: lambda g, u, k: g * (u.src[0] * 0.6931472).apply(Op.RECIP),
    Op.SQRT: lambda g, u, k: g * (u * 2.0).apply(Op.RECIP),
    Op.SIN: lambda g, u, k: g * (u.src[0] + 1.5707964).apply(Op.SIN),
    Op.COS: _exact_cos,
    Op.REDUCE: _exact_reduce,
}

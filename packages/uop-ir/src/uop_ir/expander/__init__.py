"""The expander: sugar and math ops, defined by simpler ones.

    sub a b  ->  add a (mul b -1)           exp2 x  ->  a polynomial, scaled by a power of two

Each math op has one definition, which the interpreter and compiled code share in `exact` numerics.
In f32, the language fixes four of them; the others are the f64 definition, rounded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from uop_ir.dtype import NARROW_INTEGERS, dtypes
from uop_ir.errors import InvalidGraphError, StageError
from uop_ir.expander import angles, double, single
from uop_ir.expander.sugar import SUGAR, desugar
from uop_ir.node import UOp
from uop_ir.ops import MATH_OPS, Op
from uop_ir.stages import Context
from uop_ir.swap.registry import stage, stage_name
from uop_ir.typecheck import Type
from uop_ir.walk import transform

__all__ = ["expand", "expand_math", "expander"]

SUGAR_NAMES = frozenset(SUGAR)

_IN_F32: dict[Op, Callable[..., UOp]] = {
    Op.EXP2: single.exp2,
    Op.LOG2: single.log2,
    Op.SQRT: single.sqrt,
    Op.SIN: single.sin,
    Op.COS: angles.cos,
}
_IN_F64: dict[Op, Callable[..., UOp]] = {
    Op.EXP2: double.exp2,
    Op.LOG2: double.log2,
    Op.SQRT: double.sqrt,
    Op.SIN: angles.sin,
    Op.COS: angles.cos,
    Op.EXP: double.exp,
    Op.LOG: double.log,
    Op.EXPM1: double.expm1,
    Op.LOG1P: double.log1p,
    Op.TANH: double.tanh,
    Op.SIGMOID: double.sigmoid,
    Op.ERF: double.erf,
    Op.POW: double.power,
}


def math_name(op: Op) -> str:
    """The name by which an expander is asked for a math op. `exp` and `log` are sugar."""
    return f"math_{op}" if op in SUGAR else str(op)


_MATH_BY_NAME = {math_name(op): op for op in MATH_OPS}


def expander(name: str, operands: Sequence[UOp], context: Context = Context(), /) -> UOp:  # noqa: B008
    """The sugar or math op `name`. A math op's result has no math op of its own, and no fault."""
    if name in SUGAR:
        return desugar(name, operands)
    dtype, _ = _type_of(name, operands)
    op = _MATH_BY_NAME[name]
    if dtype is dtypes.f32 and op in _IN_F32:
        return _IN_F32[op](*operands)
    return _IN_F64[op](*[x.cast(dtypes.f64) for x in operands]).cast(dtype)


def _type_of(name: str, operands: Sequence[UOp]) -> Type:
    """The dtype and shape of the op `name`, if its operands are fit for it."""
    if name not in SUGAR and name not in _MATH_BY_NAME:
        raise InvalidGraphError(f"expected a sugar or math op, found `{name}`")
    node = desugar(name, operands) if name in SUGAR else UOp(_MATH_BY_NAME[name], tuple(operands))
    return node.dtype, node.shape


def _is_ours_in_use() -> bool:
    return stage("expander") is expander


def expand(name: str, operands: Sequence[UOp], context: Context = Context()) -> UOp:  # noqa: B008
    """The op `name` as the expander in use builds it, or as ours does if that one declines."""
    if _is_ours_in_use() or any(x.dtype in NARROW_INTEGERS for x in operands):
        return expander(name, operands, context)
    from uop_ir.swap.boundary import call_stage, describe  # `uop run` starts faster without these
    from uop_ir.swap.verify import broke

    dtype, shape = _type_of(name, operands)
    theirs: object = call_stage("expander", name, operands, context)
    if theirs is None:
        return expander(name, operands, context)
    if not isinstance(theirs, UOp) or (theirs.dtype, theirs.shape) != (dtype, shape):
        rule = f"for `{name}`, expected a node of {dtype} and shape {shape}"
        raise broke(describe("expander"), rule, f"found {theirs!r:.200}")
    return theirs


def expand_math(node: UOp, context: Context = Context()) -> UOp:  # noqa: B008
    """A math node's exact definition, over the same operands, which are left as they are.

    Another expander may define one math op by others; those are expanded in turn.
    """
    unchanged = {x: x for x in node.src}
    result = expand(math_name(node.op), node.src, context)
    if _is_ours_in_use():
        return result

    def step(u: UOp) -> UOp | None:
        return expand(math_name(u.op), u.src, context) if u.op in MATH_OPS else None

    for _ in MATH_OPS:
        if node.op is result.op and node.src == result.src:
            break
        before, [result] = result, transform([result], step, unchanged)
        if result is before:
            return result
    who = stage_name("expander")
    raise StageError(f"the expander {who}: its `{math_name(node.op)}` goes round in a circle")

"""The language's nine sugar ops, as core ops.

Which nodes they become is part of the language, since it decides the bits of their gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from uop_ir.dtype import DType, dtypes
from uop_ir.errors import InvalidGraphError
from uop_ir.node import UOp
from uop_ir.ops import Op


def floor(x: UOp) -> UOp:
    """From 2^23 up every f32 is whole. Those, and NaN, are kept away from the cast."""
    big = x.maximum(-x).lt(2.0**23) ^ True
    truncated = big.where(x.like(0.0), x).cast(dtypes.i32).cast(dtypes.f32)
    return big.where(x, x.lt(truncated).where(truncated - 1.0, truncated))


def cmpeq(a: UOp, b: UOp) -> UOp:
    if a.dtype is dtypes.bool:
        return a ^ b ^ True
    no = UOp.const(False, dtypes.bool, a.shape)
    return a.lt(b).where(no, b.lt(a).where(no, True))


def matmul(a: UOp, b: UOp) -> UOp:
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise _mismatch("matmul", "shapes (M, K) and (K, N)", f"{a.shape} and {b.shape}")
    (m, k), n = a.shape, b.shape[1]
    left = a.permute((1, 0)).reshape((k, m, 1)).expand((k, m, n))
    right = b.reshape((k, 1, n)).expand((k, m, n))
    return (left * right).reduce(Op.ADD)


_F32 = (dtypes.f32,)
_INTS = (dtypes.i32, dtypes.i64, dtypes.u8, dtypes.i8, dtypes.i16, dtypes.u16)
_NUMBERS = (*_INTS, dtypes.f32, dtypes.f64)

# For each name: how many operands, of which dtypes, and what it means.
SUGAR: dict[str, tuple[int, tuple[DType, ...], Callable[..., UOp]]] = {
    "neg": (1, _NUMBERS, lambda x: -x),
    "sub": (2, _NUMBERS, lambda a, b: a - b),
    "fdiv": (2, _F32, lambda a, b: a * b.apply(Op.RECIP)),
    "relu": (1, _NUMBERS, lambda x: x.maximum(0)),
    "exp": (1, _F32, lambda x: (x * 1.442695).apply(Op.EXP2)),
    "log": (1, _F32, lambda x: x.apply(Op.LOG2) * 0.6931472),
    "floor": (1, _F32, floor),
    "cmpeq": (2, (*_INTS, dtypes.bool), cmpeq),
    "matmul": (2, _NUMBERS, matmul),
}


def desugar(name: str, operands: Sequence[UOp]) -> UOp:
    """The meaning of a sugar op. An error names the sugar, not the core op that it becomes."""
    count, allowed, meaning = SUGAR[name]
    if len(operands) != count:
        raise _mismatch(name, f"{count} operand{'s' * (count > 1)}", len(operands))
    first, last = operands[0], operands[-1]
    for x in operands:
        if x.is_memory or x.dtype is dtypes.void:
            raise _mismatch(name, "a value", "memory" if x.is_memory else "an effect")
        if x.dtype not in allowed:
            raise _mismatch(name, " or ".join(map(str, allowed)), x.dtype)
    if first.dtype is not last.dtype:
        raise _mismatch(name, "operands of one dtype", f"{first.dtype} and {last.dtype}")
    if first.shape != last.shape and name != "matmul":
        raise _mismatch(name, "operands of one shape", f"{first.shape} and {last.shape}")
    return meaning(*operands)


def _mismatch(name: str, expected: str, found: object) -> InvalidGraphError:
    return InvalidGraphError(f"{name}: expected {expected}, found {found}")

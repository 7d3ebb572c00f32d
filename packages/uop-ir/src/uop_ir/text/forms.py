"""The ops as they are written: for each name, its operands, attributes and dtypes.

`STANDARD` is the language of the course. A file that starts with `extensions 1` may use
`EXTENDED`, which can spell every node of the IR.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from uop_ir.dtype import DType, dtypes
from uop_ir.node import UOp
from uop_ir.ops import AxisKind, Op

HEADER = "extensions 1"
STANDARD_DTYPES = (dtypes.bool, dtypes.i32, dtypes.f32)

# The words for a range's `axis=`, and for the extension `kind=`.
AXES = {"loop": AxisKind.LOOP, "upcast": AxisKind.UNROLL, "thread": AxisKind.PARALLEL}
KINDS = (AxisKind.LOOP, AxisKind.UNROLL, AxisKind.VECTOR, AxisKind.THREAD)
MAX_UPCAST = 32

_MANY = math.inf
_F32 = (dtypes.f32,)
_I32 = (dtypes.i32,)
_NUMBERS = (dtypes.i32, dtypes.f32)
_BITS = (dtypes.i32, dtypes.bool)


class Form(NamedTuple):
    """How one op is written. Sugar and `gradient` have no `op` of their own.

    `takes` are the dtypes of the operands, from position `takes_from` on; empty means any.
    """

    op: Op | None
    least: int
    most: float
    takes: tuple[DType, ...] = ()
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    takes_from: int = 0


def is_upcast_count(count: UOp) -> bool:
    return count.op is Op.CONST and count.dtype is dtypes.i32 and 1 <= count.arg <= MAX_UPCAST


def _forms(names: str, count: int, takes: tuple[DType, ...] = ()) -> dict[str, Form]:
    return {name: Form(Op(name), count, count, takes) for name in names.split()}


SUGAR = {
    **dict.fromkeys(("neg", "relu"), Form(None, 1, 1, _NUMBERS)),
    **dict.fromkeys(("sub", "matmul"), Form(None, 2, 2, _NUMBERS)),
    **dict.fromkeys(("exp", "log", "floor"), Form(None, 1, 1, _F32)),
    "fdiv": Form(None, 2, 2, _F32),
    "cmpeq": Form(None, 2, 2, _BITS),
}

STANDARD = {
    **SUGAR,
    **_forms("add mul max cmplt", 2, _NUMBERS),
    **_forms("recip exp2 log2 sqrt sin", 1, _F32),
    **_forms("shl div mod", 2, _I32),
    **_forms("xor", 2, _BITS),
    **_forms("where", 3),
    **_forms("detach stage load", 1),
    **_forms("assert store after", 2),
    "range": Form(Op.RANGE, 1, 1, _I32, optional=("axis",)),
    "const": Form(Op.CONST, 1, 1, optional=("dtype",)),
    "cast": Form(Op.CAST, 1, 1, required=("dtype",)),
    "bitcast": Form(Op.BITCAST, 1, 1, _NUMBERS, required=("dtype",)),
    "reshape": Form(Op.RESHAPE, 1, 1, required=("shape",)),
    "permute": Form(Op.PERMUTE, 1, 1, required=("order",)),
    "pad": Form(Op.PAD, 1, 1, required=("pads",)),
    "shrink": Form(Op.SHRINK, 1, _MANY, _I32, required=("shape",), takes_from=1),
    "expand": Form(Op.EXPAND, 1, 1, required=("shape",)),
    "stack": Form(Op.STACK, 1, _MANY),
    "index": Form(Op.INDEX, 2, _MANY, _I32, takes_from=1),
    "reduce": Form(Op.REDUCE, 1, 1, _NUMBERS, ("op",), ("pop",)),
    "param": Form(Op.PARAM, 1, 1, (), ("dtype",), ("shape",)),
    "call": Form(Op.CALL, 1, _MANY),
    "buffer": Form(Op.BUFFER, 1, 1, (), ("dtype", "slot"), ("data", "url", "sha256")),
    "alloc": Form(Op.ALLOC, 1, 1, required=("dtype",)),
    "end": Form(Op.END, 2, _MANY),
    "gradient": Form(None, 2, 2, _F32),
}

_WINDOW = ("size", "step", "dilation")
_HAZARD = ("kind", "message")

# The IR's own typing rules decide which dtypes these take. Five ops have the name of a piece of
# sugar, so they are written with the prefix `ir_`.
EXTENDED = {
    **{name: form._replace(takes=()) if form.op else form for name, form in STANDARD.items()},
    **_forms("cos expm1 log1p tanh sigmoid erf abs round argsort", 1),
    **_forms("pow min and or shr gather", 2),
    **_forms("scatter_add", 3),
    **{f"ir_{name}": form for name, form in _forms("exp log floor", 1).items()},
    **{f"ir_{name}": form for name, form in _forms("fdiv cmpeq", 2).items()},
    "index": Form(Op.INDEX, 1, _MANY),
    "alloc": Form(Op.ALLOC, 1, 1, (), ("dtype",), ("id",)),
    "range": Form(Op.RANGE, 1, 1, optional=("axis", "id", "kind")),
    "array": Form(Op.ARRAY, 0, 0, required=("dtype", "shape", "data")),
    "iota": Form(Op.IOTA, 0, 0, required=("dtype", "shape")),
    "flip": Form(Op.FLIP, 1, 1, required=("axes",)),
    "cat": Form(Op.CAT, 1, _MANY, required=("axis",)),
    "window": Form(Op.WINDOW, 1, 1, required=_WINDOW),
    "fold": Form(Op.FOLD, 1, 1, required=(*_WINDOW, "shape")),
    "update": Form(Op.UPDATE, 2, _MANY),
    "scan": Form(Op.SCAN, 1, 1, required=("op",)),
    "prefix": Form(Op.PREFIX, 1, _MANY),
    "reduce_prefix": Form(Op.REDUCE_PREFIX, 1, _MANY, (), ("op",), ("pop",)),
    "guard": Form(Op.GUARD, 2, 2, required=_HAZARD),
    "check": Form(Op.CHECK, 1, 1, (), ("code",), _HAZARD),
    "kernel": Form(Op.KERNEL, 0, _MANY, required=("name",)),
}

NAMES = {form.op: name for name, form in EXTENDED.items() if form.op}

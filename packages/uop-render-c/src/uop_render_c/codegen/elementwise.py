"""Elementwise ops as C, on scalars and on GCC's vector types.

An op is a vector when one of its operands is, and its other operands are then splatted. In vectors,
a bool is a mask of 0 or -1, as wide as whatever was compared, and an i64 whose bounds allow it is
held in 32 bits. f16 and bf16 are held as their bits. Helpers are called by names such as
`select_f32x8`; `library.py` finds their definitions afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from uop_ir import MATH_OPS, DType, Op, UOp, dtypes, fold_op, may_wrap
from uop_render_c.codegen.code import (
    ATOM,
    LOOSE,
    PRODUCT,
    SUM,
    UNARY,
    Code,
    Form,
    Value,
    holes,
    type_name,
)

_ADD = Form("{} + {}", SUM, SUM, PRODUCT)
_SUBTRACT = Form("{} - {}", SUM, SUM, PRODUCT)
_NEGATE = Form("-{}", UNARY, ATOM)
_OPERATORS = {
    Op.ADD: _ADD,
    Op.MUL: Form("{} * {}", PRODUCT, PRODUCT, UNARY),
    Op.FDIV: Form("{} / {}", PRODUCT, PRODUCT, UNARY),
    Op.DIV: Form("{} / {}", PRODUCT, PRODUCT, UNARY),
    Op.MOD: Form("{} % {}", PRODUCT, PRODUCT, UNARY),
    Op.CMPLT: Form("{} < {}", LOOSE, SUM, SUM),
    Op.CMPEQ: Form("{} == {}", LOOSE, ATOM, SUM),
    Op.XOR: Form("{} ^ {}", LOOSE, UNARY, UNARY),
    Op.AND: Form("{} & {}", LOOSE, UNARY, UNARY),
    Op.OR: Form("{} | {}", LOOSE, UNARY, UNARY),
    Op.SHL: Form("{} << {}", LOOSE, UNARY, UNARY),
    Op.SHR: Form("{} >> {}", LOOSE, UNARY, UNARY),
}
_DIFFERS = Form("{} != {}", LOOSE, ATOM, UNARY)
_COMPARISONS = {_OPERATORS[Op.CMPLT]: "less", _OPERATORS[Op.CMPEQ]: "equal", _DIFFERS: "differs"}
_LOGIC = {
    Op.AND: Form("{} && {}", LOOSE, UNARY, UNARY),
    Op.OR: Form("{} || {}", LOOSE, UNARY, UNARY),
    Op.XOR: _DIFFERS,
    Op.CMPEQ: _OPERATORS[Op.CMPEQ],
}
# The integers that C computes with as `int`.
_SMALL = ("u8", "i8", "u16", "i16")
# These give the same on i32 as on i64, if their operands and their result all fit.
_NARROWABLE = {*_OPERATORS, Op.MAX, Op.MIN, Op.WHERE, Op.CAST} - {Op.FDIV, Op.SHL, Op.SHR}


def element_of(dtype: DType) -> str:
    """The C type that holds a scalar of `dtype`."""
    return "u16" if dtype.is_storage else dtype.name


def _fits_i32(node: UOp) -> bool:
    return node.dtype is not dtypes.i64 or -(2**31) <= node.bounds[0] <= node.bounds[1] < 2**31


class Arithmetic:
    """Writes elementwise ops into `code`. With `exact`, each math op calls its own expansion."""

    def __init__(self, code: Code, exact: bool) -> None:
        self.code, self.exact = code, exact
        self._unsigned: dict[Value, Value] = {}  # what a wrapped scalar was converted from

    def constant(self, value: float, dtype: DType) -> Value:
        if dtype.is_storage:
            bits = int(np.array(value, dtype.numpy).view(np.uint16))
            return self.code.leaf(hex(bits), "u16")
        return self._literal(value, dtype.name)

    def apply(self, node: UOp, args: Sequence[Value]) -> Value:
        """`node`'s op, on these values of its operands."""
        op, dtype = node.op, node.src[-1].dtype
        if (folded := self._fold(node, args)) is not None:
            return folded
        lanes = max([arg.lanes for arg in args])
        narrow = lanes > 1 and op in _NARROWABLE and all(map(_fits_i32, (node, *node.src)))
        if op is Op.CAST:
            return self._cast(args[0], dtype, node.dtype, narrow)
        element = "i32" if narrow and dtype is dtypes.i64 else element_of(dtype)
        if dtype is dtypes.bool and lanes > 1:
            element = next(arg.element for arg in args if arg.lanes > 1)
        if op is Op.WHERE:
            return self._where(args[0], *(self.coerce(x, element, lanes) for x in args[1:]))
        if dtype is dtypes.bool:
            return self._logic(op, args[0], args[1], element, lanes)
        if op in (Op.MAX, Op.MIN):
            return self._extreme(op, args, element, lanes)
        args = [self.coerce(arg, element, lanes) for arg in args]
        if op is Op.BITCAST:
            return self._bitcast(args[0], node.dtype)
        if op in (Op.CMPLT, Op.CMPEQ):
            return self._compare(_OPERATORS[op], *args)
        return self._float(op, args) if dtype.is_float else self._integer(node, *args)

    def fma(self, a: Value, b: Value, c: Value, stem: str = "fma") -> Value:
        """`a * b + c`, or with `stem` one of the dot products of `a` and `b`, plus `c`."""
        lanes = max(a.lanes, b.lanes, c.lanes)
        return self.call(stem, *(self.coerce(x, c.element, lanes) for x in (a, b, c)))

    def call(self, stem: str, *args: Value, element: str = "", hoist: bool = False) -> Value:
        """A call of the helper for the last operand's type, which by default is the result's."""
        last = args[-1]
        form = Form(f"{stem}_{last.type}({holes(len(args))})")
        return self.code.value(form, args, element or last.element, last.lanes, hoist=hoist)

    # ---- Between scalars and vectors, and from one element type to another

    def coerce(self, x: Value, element: str, lanes: int) -> Value:
        """`x` as `lanes` of `element`. A scalar bool becomes a mask."""
        if x.lanes == lanes:
            return x if x.element == element else self.convert(x, element)
        if x.element == "bool":
            x = self.code.value(_NEGATE, (self.convert(x, "i32"),), "i32")
        form = Form(f"splat_{element}x{lanes}({{}})")
        if x.const is not None:
            return self.code.leaf(form.text.format(x.text), element, lanes, x.const)
        return self.code.value(form, (x,), element, lanes)

    def convert(self, x: Value, element: str) -> Value:
        """C's conversion, lane by lane."""
        if x.element == element:
            return x
        if x.lanes == 1:
            return self.code.value(Form(f"({element}){{}}", UNARY, UNARY), (x,), element)
        if x.element in _SMALL:
            return self.convert(self.call("widen", x, element="i32"), element)
        if element in _SMALL:
            bits = element[1:]
            low = self.call(f"low{bits}", self.convert(x, "i32"), element=f"u{bits}")
            as_signed = Form(f"({element}x{x.lanes}){{}}", UNARY, UNARY)
            return (
                low if element[0] == "u" else self.code.value(as_signed, (low,), element, x.lanes)
            )
        if (x.element, element) == ("i32", "f64"):
            return self.call("to_double", x, element=element)
        form = Form(f"__builtin_convertvector({{}}, {element}x{x.lanes})")
        return self.code.value(form, (x,), element, x.lanes)

    def lane(self, x: Value, k: int) -> Value:
        return (
            x if x.lanes == 1 else self.code.value(Form(f"{{}}[{k}]", ATOM, ATOM), (x,), x.element)
        )

    def vector(self, lanes: Sequence[Value], element: str) -> Value:
        form = Form(f"({element}x{len(lanes)}){{{{{holes(len(lanes))}}}}}", UNARY)
        return self.code.value(form, tuple(lanes), element, len(lanes))

    def mask_from_bytes(self, x: Value) -> Value:
        return self._is_nonzero(self.convert(x, "i32"))

    def number_from_mask(self, mask: Value, element: str) -> Value:
        mask = self.convert(mask, "i32")
        bit = self.code.value(Form("{} & 1", LOOSE, UNARY), (mask,), "i32", mask.lanes)
        return self.convert(bit, element)

    def _literal(self, value: float, element: str) -> Value:
        if element == "bool":
            return self.code.leaf("true" if value else "false", element, 1, int(value))
        if element[0] != "f":
            least = {-(2**31): "INT32_MIN", -(2**63): "INT64_MIN"}
            return self.code.leaf(least.get(int(value), str(value)), element, 1, value)
        if math.isfinite(value):
            text = f"{np.float32(value)!s}f" if element == "f32" else repr(float(value))
        else:
            text = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
            text = text if element == "f32" else f"(f64){text}"
        return self.code.leaf(text, element, 1, float(value))

    def _like(self, x: Value, value: float) -> Value:
        return self.coerce(self._literal(value, x.element), x.element, x.lanes)

    def _cast(self, x: Value, source: DType, target: DType, narrow: bool) -> Value:
        if source is target:
            return x
        if source.is_storage:
            x = self.call(f"unpack_{source}", x, element="f32")
        elif source is dtypes.bool and x.lanes > 1:
            x = self.number_from_mask(x, "i32")
        if target is dtypes.bool:
            return self._is_nonzero(x)
        if target.is_storage:
            return self.call(f"pack_{target}", self.convert(x, "f32"), element="u16")
        return self.convert(x, "i32" if narrow and target is dtypes.i64 else target.name)

    def _bitcast(self, x: Value, target: DType) -> Value:
        if x.element == target.name:
            return x
        if target.is_float:
            return self.call("as_float", x, element=target.name)
        if x.element in _SMALL:
            return self.convert(x, target.name)
        return self.call("canonical_bits", x, element=target.name)

    # ---- The ops

    def _fold(self, node: UOp, args: Sequence[Value]) -> Value | None:
        op, a, b = node.op, args[0], args[-1]
        if op is Op.WHERE:
            return None if a.const is None else args[1] if a.const else b
        if node.src[0].dtype.is_float or node.dtype.is_float:
            return None
        if node.bounds[0] == node.bounds[1]:
            return self.constant(node.bounds[0], node.dtype)
        if a.const is not None and b.const is not None:  # Unrolling makes many indices constant.
            # What faults has been checked for, or is trusted not to run, so any value will do.
            return self.constant(fold_op(node, [x.const for x in args]) or 0, node.dtype)
        if a is b and op in (Op.CMPLT, Op.CMPEQ, Op.XOR):
            return self.constant(int(op is Op.CMPEQ), node.dtype)
        if op in (Op.ADD, Op.MUL):
            identity = int(op is Op.MUL)
            return a if b.const == identity else b if a.const == identity else None
        return None

    def _compare(self, form: Form, a: Value, b: Value) -> Value:
        element = "bool" if a.lanes == 1 else "i" + a.element[1:]
        if element == "i64":  # it may be wider than a register, which the helpers deal with
            return self.call(_COMPARISONS[form], a, b, element=element)
        return self.code.value(form, (a, b), element, a.lanes)

    def _is_nonzero(self, x: Value) -> Value:
        return self._compare(_DIFFERS, x, self._like(x, 0))

    def _where(self, condition: Value, a: Value, b: Value) -> Value:
        if a.lanes > 1:
            return self.call("select", self.coerce(condition, "i" + a.element[1:], a.lanes), a, b)
        if a.type == "i64" and a.const is not None:  # or C would take the result for an int
            a = self.code.leaf(f"(i64){a.text}", "i64")
        form = Form("{} ? {} : {}", LOOSE, UNARY, SUM)
        return self.code.value(form, (condition, a, b), a.element, a.lanes)

    def _logic(self, op: Op, a: Value, b: Value, element: str, lanes: int) -> Value:
        if op is Op.XOR and b.const:
            return self.code.value(
                Form("~{}" if lanes > 1 else "!{}", UNARY, ATOM), (a,), element, lanes
            )
        args = (self.coerce(a, element, lanes), self.coerce(b, element, lanes))
        return self.code.value((_OPERATORS if lanes > 1 else _LOGIC)[op], args, element, lanes)

    def _extreme(self, op: Op, args: Sequence[Value], element: str, lanes: int) -> Value:
        """`greater(a, b)` is one instruction, and gives b for a tie or a NaN. That often does."""
        a, b = args[::-1] if args[1].const is not None else args
        c, a, b = a.const, self.coerce(a, element, lanes), self.coerce(b, element, lanes)
        stem = "greater" if op is Op.MAX else "lesser"
        if element[0] != "f":
            return self.call(stem, a, b, hoist=lanes == 1)
        if c is None or math.isnan(c):
            return self.call(op, a, b)
        if c == 0 and (math.copysign(1, c) > 0) == (op is Op.MAX):  # this zero must win a tie
            return self.call("relu", b) if op is Op.MAX else self.call(op, a, b)
        return self.call(stem, a, b)

    def _float(self, op: Op, args: Sequence[Value]) -> Value:
        a, b = args[0], args[-1]
        if op is Op.RECIP:
            op, args = Op.FDIV, (self._like(a, 1), a)
        if op is Op.MUL and b.const == -1:
            return self.code.value(_NEGATE, (a,), a.element, a.lanes)
        if op is Op.ADD and b.form is _NEGATE:
            return self.code.value(_SUBTRACT, (a, b.args[0]), a.element, a.lanes)
        if op in _OPERATORS:
            return self.code.value(_OPERATORS[op], tuple(args), a.element, a.lanes)
        if op in MATH_OPS and self.exact:
            return self.call(f"exact_{op}", *args)
        if op is Op.POW or (op in MATH_OPS and op is not Op.SQRT and a.element == "f64"):
            function = "sigmoid_f64" if op is Op.SIGMOID else op + "f" * (a.element == "f32")
            return self._per_lane(function, args, a.element)
        return self.call(op, a)

    def _per_lane(self, function: str, args: Sequence[Value], element: str) -> Value:
        form = Form(f"{function}({holes(len(args))})")
        lanes = [
            self.code.value(form, tuple(self.lane(x, k) for x in args), element)
            for k in range(args[0].lanes)
        ]
        return self.vector(lanes, element) if len(lanes) > 1 else lanes[0]

    def _integer(self, node: UOp, a: Value, b: Value) -> Value:
        op, element, lanes = node.op, a.element, a.lanes
        form, (low, high) = _OPERATORS[op], node.src[1].bounds
        if op in (Op.DIV, Op.MOD) and low <= 0 and high >= -1:  # C traps on 0, and may on -1
            return self._per_lane(f"{op}_{element}", (a, b), element)
        divides_index = op in (Op.DIV, Op.MOD) and a.type == "i64" and b.const is not None
        if divides_index and all(0 <= end < 2**31 for x in node.src for end in x.bounds):
            # GCC does not know the index's interval, and would allow for any signed 64 bits.
            form = Form(f"(i64)({form.text.format('(u32){}', '{}')})", UNARY, UNARY, UNARY)
        if op in (Op.SHL, Op.SHR):
            last = int(element[1:]) - 1
            if low < 0 or high > last:
                b = self.code.value(_OPERATORS[Op.AND], (b, self._like(b, last)), element, lanes)
            if a.type == "i64" and a.const is not None:
                a = self.code.leaf(f"(i64){a.text}", "i64")
        if element in _SMALL and lanes == 1:  # C widens the operands to int
            if op in (Op.MUL, Op.SHL) and element != "u8":  # which could overflow, or be negative
                a = self.convert(a, "u32")
            form = form._replace(text=f"({element})({form.text})", binds=UNARY)
        elif element[0] == "i" and (
            op is Op.SHL or (op in (Op.ADD, Op.MUL) and (lanes > 1 or may_wrap(node)))
        ):
            # Vectors always go unsigned: GCC 12 miscompiles `INT_MIN > -v` for a signed vector.
            if lanes == 1:
                return self._wrapping(form, a, b)
            unsigned = f"({type_name('u' + element[1:], lanes)}){{}}"
            text = f"({a.type})({form.text.format(unsigned, unsigned)})"
            form = Form(text, UNARY, UNARY, UNARY)
        return self.code.value(form, (a, b), element, lanes, hoist=lanes == 1)

    def _wrapping(self, form: Form, a: Value, b: Value) -> Value:
        """A scalar op in unsigned arithmetic. A chain of them converts only at its ends."""
        unsigned = "u" + a.element[1:]

        def operand(x: Value, loosest: int) -> tuple[str, Value, int]:
            if x in self._unsigned:
                return "{}", self._unsigned[x], loosest
            if unsigned == "u32" and x.const is not None and x.const >= 0:
                return "{}u", x, ATOM
            return f"({unsigned}){{}}", x, UNARY

        (left, x, first), (right, y, rest) = operand(a, form.first), operand(b, form.rest)
        form = Form(form.text.format(left, right), form.binds, first, rest)
        bits = self.code.value(form, (x, y), unsigned, hoist=True)
        back = Form(f"({a.element}){{}}", UNARY, UNARY)
        result = self.code.value(back, (bits,), a.element, hoist=True)
        self._unsigned[result] = bits
        return result

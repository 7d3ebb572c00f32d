"""From one statement to one node: its form, its operands, and its attributes."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args, get_type_hints

from numpy.typing import NDArray

from uop_ir.dtype import DType, dtypes
from uop_ir.errors import InvalidGraphError
from uop_ir.node import UOp
from uop_ir.ops import AxisKind, Hazard, Op, Reduce, Window
from uop_ir.text.data import fits, read_contents, read_literals
from uop_ir.text.forms import (
    AXES,
    EXTENDED,
    HEADER,
    KINDS,
    MAX_UPCAST,
    STANDARD,
    STANDARD_DTYPES,
    Form,
    is_upcast_count,
)
from uop_ir.text.limits import MAX_ELEMENTS, MAX_NODES, MAX_RANK
from uop_ir.text.source import did_you_mean, quote
from uop_ir.text.syntax import Statement, dtype_of_literal, either, read_literal

_STARTS_WITH_LITERAL = frozenset((Op.CONST, Op.PARAM, Op.BUFFER, Op.ALLOC))
_NEEDS_HEADER = f"; it is an extension, so the file must start with `{HEADER}`"


class Scope:
    """The names of one scope, and what its lines have declared so far."""

    def __init__(self, extended: bool, folder: Path) -> None:
        self.extended, self.folder = extended, folder
        self.names: dict[str, UOp] = {}
        self.buffers: dict[int, UOp] = {}
        self.data: dict[UOp, NDArray[Any]] = {}
        self.hazards: dict[int, Hazard] = {}
        self._forms = EXTENDED if extended else STANDARD
        self._dtypes = {d.name: d for d in (dtypes.all if extended else STANDARD_DTYPES)}
        self._least = 0 if extended else 1  # of a size
        self._most = MAX_ELEMENTS if extended else dtypes.i32.limits[1]  # of any integer
        self._ids: dict[str, set[int]] = {"alloc": set(), "range": set()}
        self._literals: dict[str, UOp] = {}

    def form(self, s: Statement) -> Form:
        """The statement's form, once it is known to have the right operands and attributes."""
        form = self._forms.get(s.op)
        if form is None:
            hint = _NEEDS_HEADER if s.op in EXTENDED else did_you_mean(s.op, self._forms)
            raise s.error(f"expected an op, found {quote(s.op)}{hint}")
        for key in s.attributes:
            if key not in (known := form.required + form.optional):
                expected = either([f"`{k}=`" for k in known]) if known else "no attributes"
                extension = key in EXTENDED[s.op].optional
                hint = _NEEDS_HEADER if extension else did_you_mean(key, known)
                found = quote(key + "=") + hint
                raise s.error(f"{s.op}: expected {expected}, found {found}", key)
        if not form.least <= len(s.operands) <= form.most:
            count = "at least " * (form.most > form.least) + str(form.least)
            reason = f"expected {count} operand{'s' * (form.least != 1)}, found {len(s.operands)}"
            raise s.error(f"{s.op}: {reason}", form.least if len(s.operands) > form.most else None)
        for key in form.required:
            if key not in s.attributes:
                raise s.error(f"{s.op}: expected the attribute `{key}=`, found none")
        return form

    def operands(self, s: Statement, form: Form) -> tuple[UOp, ...]:
        if form.op in _STARTS_WITH_LITERAL:
            return ()
        src = tuple([self._operand(s, k, token) for k, token in enumerate(s.operands)])
        for k, x in enumerate(src if form.takes else ()):
            if k >= form.takes_from and x.dtype not in form.takes:
                raise s.error(f"{s.op}: expected {either(form.takes)}, found {x.dtype}", k)
        return src

    def node(self, s: Statement, form: Form, src: tuple[UOp, ...]) -> UOp:
        if form.op is None:
            from uop_ir.expander import expand  # A file with no sugar is parsed without these.
            from uop_ir.swap.config import settings

            return expand(s.op, src, settings().context("exact"))
        dtype = self._dtype(s) if "dtype" in s.attributes else None
        shape = self._shape(s) if "shape" in s.attributes else None
        if form.op is Op.CONST:
            return self._const(s, dtype)
        if dtype and form.op in (Op.BUFFER, Op.ALLOC):
            return self._storage(s, dtype)
        if dtype and shape is not None and form.op is Op.ARRAY:
            return UOp.array(read_literals(s, dtype, math.prod(shape)).reshape(shape))
        if form.op is Op.RANGE:
            return self._range(s, *src)
        if form.op is Op.BITCAST and dtype is dtypes.bool:
            raise s.mismatch("a number's dtype", "dtype")
        if form.op is Op.PARAM:
            shape = shape or ()
            if len(shape) > 1 and not self.extended:
                raise s.mismatch("a shape with at most one axis", "shape")
        arg = _ARGUMENTS[form.op](self, s) if form.op in _ARGUMENTS else None
        return UOp(form.op, src, arg, dtype, shape)

    def _operand(self, s: Statement, k: int, token: str) -> UOp:
        if token[0] == "%":
            if (node := self.names.get(token[1:])) is None:
                recent = ["%" + name for name in list(self.names)[-1000:]]
                hint = "; operands are separated by spaces" * ("," in token)
                raise s.mismatch("a name defined above", k, hint or did_you_mean(token, recent))
            return node
        if token not in self._literals:
            value = read_literal(token)
            if value is None:
                hint = f"; did you mean `%{token}`?" * (token in self.names)
                hint = hint or did_you_mean(token, ("true", "false", "inf", "-inf", "nan"))
                raise s.mismatch("`%name` or a literal", k, hint)
            if not fits(value, dtype_of_literal(value)):
                raise s.mismatch("an integer that fits i32", k)
            self._literals[token] = UOp.const(value, dtype_of_literal(value))
        return self._literals[token]

    def _const(self, s: Statement, dtype: DType | None) -> UOp:
        value = read_literal(s.operands[0])
        if value is None:
            raise s.mismatch("a literal", 0)
        if dtype and fits(value, dtype):
            return UOp.const(value, dtype)
        literal = self._operand(s, 0, s.operands[0])
        if dtype and dtype.is_int and type(value) is int:
            raise s.mismatch(f"an integer that fits {dtype}", 0)
        if dtype and literal.dtype.is_float:
            raise s.mismatch(f"an integer or bool literal for dtype {dtype}", 0, "; use `cast`")
        return UOp.const(value, dtype or literal.dtype)

    def _storage(self, s: Statement, dtype: DType) -> UOp:
        size = s.integer(0, self._least, self._most)
        if s.op == "alloc":
            return UOp.alloc(self._new_id(s), dtype, size)
        slot = s.integer("slot", 0, self._most)
        if slot in self.buffers:
            raise s.mismatch("a slot that no other buffer has", "slot")
        buffer = self.buffers[slot] = UOp.buffer(slot, dtype, size)
        if (contents := read_contents(s, dtype, size, self.folder)) is not None:
            self.data[buffer] = contents
        return buffer

    def _new_id(self, s: Statement) -> int:
        """What makes an alloc or a range a node of its own: its number in the file, or `id=`."""
        taken = self._ids[s.op]
        number = len(taken)
        if "id" in s.attributes:
            number = s.integer("id", *dtypes.i64.limits)
        else:
            while number in taken:
                number += 1
        taken.add(number)
        return number

    def _dtype(self, s: Statement) -> DType:
        name = s.attributes["dtype"]
        if name not in self._dtypes and any(name == d.name for d in dtypes.all):
            raise s.mismatch(either(self._dtypes), "dtype", _NEEDS_HEADER)
        return self._dtypes[s.word("dtype", self._dtypes)]

    def _shape(self, s: Statement) -> tuple[int, ...]:
        shape = s.integers("shape", self._least, self._most)
        check_size(shape)
        return shape

    def _naturals(self, s: Statement, key: str) -> tuple[int, ...]:
        return s.integers(key, 0, self._most)

    def _pads(self, s: Statement) -> tuple[tuple[int, int], ...]:
        amounts = self._naturals(s, "pads")
        if len(amounts) % 2:
            raise s.mismatch("two amounts for each axis", "pads")
        return tuple(zip(amounts[::2], amounts[1::2], strict=True))

    def _range(self, s: Statement, count: UOp) -> UOp:
        kind = AxisKind.LOOP
        if "kind" in s.attributes:
            if "axis" in s.attributes:
                raise s.error("range: expected `axis=` or `kind=`, found both", "kind")
            kind = AxisKind(s.word("kind", KINDS))
        elif "axis" in s.attributes:
            kind = AXES[s.word("axis", AXES)]
            if kind is AxisKind.UNROLL and not is_upcast_count(count):
                raise s.mismatch(f"an upcast's count to be a literal from 1 to {MAX_UPCAST}", 0)
            if kind is AxisKind.PARALLEL and count.dtype is not dtypes.i32:
                raise s.mismatch("a thread loop's count to be i32", 0)
        return UOp.range(count, self._new_id(s), kind)

    def _window(self, s: Statement) -> Window:
        return Window(*(self._naturals(s, key) for key in Window._fields))

    def _code(self, s: Statement) -> int:
        code = s.integer("code", 0, MAX_NODES)
        if s.attributes.keys() != {"code"}:
            hazard = _hazard(s)
            if self.hazards.setdefault(code, hazard) != hazard:
                raise s.mismatch("one kind and message for each code", "code")
        return code


def check_size(shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_RANK:
        raise InvalidGraphError(f"expected at most {MAX_RANK} axes, found {len(shape)}")
    if (size := math.prod(n or 1 for n in shape)) > MAX_ELEMENTS:
        raise InvalidGraphError(f"expected at most {MAX_ELEMENTS} elements, found {size}")


def _fold_op(s: Statement) -> Op:
    return Op(s.word("op", ("add", "mul", "max")))


def _reduce(s: Statement) -> Reduce:
    return Reduce(_fold_op(s), s.integer("pop", 1, MAX_RANK) if "pop" in s.attributes else 1)


def _hazard(s: Statement) -> Hazard:
    if not s.attributes.keys() >= {"kind", "message"}:
        raise s.error(f"{s.op}: expected `kind=` and `message=` together, found one")
    kind: Any = s.word("kind", get_args(get_type_hints(Hazard)["kind"]))
    try:
        if s.attributes["message"][0] == '"':
            return Hazard(kind, json.loads(s.attributes["message"]))
    except ValueError:
        pass
    raise s.mismatch("a JSON string", "message")


# For each op that has an `arg`, how to read it.
_ARGUMENTS: dict[Op, Callable[[Scope, Statement], Any]] = {
    Op.PARAM: lambda b, s: s.integer(0, 0, dtypes.i32.limits[1]),
    Op.PERMUTE: lambda b, s: b._naturals(s, "order"),
    Op.PAD: Scope._pads,
    Op.REDUCE: lambda b, s: _reduce(s),
    Op.REDUCE_PREFIX: lambda b, s: _reduce(s),
    Op.FLIP: lambda b, s: b._naturals(s, "axes"),
    Op.CAT: lambda b, s: s.integer("axis", 0, MAX_RANK),
    Op.WINDOW: Scope._window,
    Op.FOLD: Scope._window,
    Op.SCAN: lambda b, s: _fold_op(s),
    Op.GUARD: lambda b, s: _hazard(s),
    Op.CHECK: Scope._code,
}

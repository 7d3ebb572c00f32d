"""`format_uir`: nodes as text that `parse` reads back into the very same nodes.

The text is standard if the nodes allow it, and otherwise starts with `extensions 1`.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.dtype import DType, Scalar, dtypes
from uop_ir.graph import Graph
from uop_ir.node import UOp
from uop_ir.ops import STATES_DTYPE, STATES_SHAPE, AxisKind, Hazard, Op
from uop_ir.repeats.loop import unrolled
from uop_ir.text.forms import HEADER, NAMES, STANDARD, STANDARD_DTYPES, is_upcast_count
from uop_ir.text.module import Module
from uop_ir.text.offsets import Offsets
from uop_ir.walk import toposort

_NAME = re.compile(r"[A-Za-z0-9_]+")


def format_uir(
    program: UOp | Mapping[str, UOp] | Graph | Module,
    data: Mapping[UOp, NDArray[Any]] | None = None,
) -> str:
    """The `.uir` text of a node (as `%out`), of named nodes, or of a whole graph or module.

    A graph's roots are `%out0`, `%out1` and so on. `data` gives buffers their first contents.
    The language has no loops over values, so the steps of each are written out.
    """
    buffers: Sequence[UOp] = ()
    hazards: Sequence[Hazard] = ()
    if isinstance(program, Graph | Module):
        buffers, hazards = program.buffers, program.hazards
    if isinstance(program, Module):
        named, data = program.names, {**program.data, **(data or {})}
    elif isinstance(program, Graph):
        named = {f"out{k}": root for k, root in enumerate(program.roots)}
    else:
        named = {"out": program} if isinstance(program, UOp) else program
    for name in named:
        if not _NAME.fullmatch(name):
            raise ValueError(f"expected a name of letters, digits and `_`, found {name!r}")
    named = dict(zip(named, unrolled(list(named.values())), strict=True))
    printer = _Printer(named, data or {}, hazards)
    printer.write([*buffers, *named.values()])
    return "".join(line + "\n" for line in [HEADER] * printer.extended + printer.lines)


def format_literal(value: Scalar, dtype: DType) -> str:
    """The shortest spelling that reads back to the same bits."""
    if not dtype.is_float:
        return str(value).lower()
    if dtype is dtypes.f32 and math.isfinite(value):
        short = repr(float(np.format_float_scientific(np.float32(value))))
        if dtype.convert(float(short)) == value:  # rounding twice, as reading does, might differ
            return short
    return repr(float(value))


class _Printer:
    def __init__(
        self, named: Mapping[str, UOp], data: Mapping[UOp, NDArray[Any]], hazards: Sequence[Hazard]
    ) -> None:
        self.lines: list[str] = []
        self.extended = False
        self.tokens: dict[UOp, str] = {}
        self._named, self._data, self._hazards = named, data, hazards
        self._counts = {Op.ALLOC: 0, Op.RANGE: 0}
        self._offsets = Offsets(extended=False)

    def write(self, roots: Sequence[UOp]) -> None:
        names: dict[UOp, list[str]] = {}
        for name, node in self._named.items():
            names.setdefault(node, []).append(name)
        nodes = toposort(roots, lambda u: u.src)
        # The parser numbers allocs and ranges as it meets them; in that order they need no `id=`.
        allocs = sorted((u for u in nodes if u.op is Op.ALLOC), key=lambda u: u.arg)
        ranges = sorted((u for u in nodes if u.op is Op.RANGE), key=lambda u: u.arg.id)
        buffers = sorted((u for u in nodes if u.op is Op.BUFFER), key=lambda u: u.arg)
        asserts = [u for u in roots if u.op is Op.ASSERT]
        for node in toposort([*buffers, *allocs, *ranges, *asserts, *roots], lambda u: u.src):
            if node.op is Op.CONST and node.dtype in STANDARD_DTYPES and node not in names:
                self.tokens[node] = format_literal(node.arg, node.dtype)
                continue
            first, *aliases = names.get(node) or [self._fresh_name()]
            self.tokens[node] = "%" + first
            statement = self._statement(node)
            self.lines.append(f"%{first} = {statement}")
            if node.op not in (Op.BUFFER, Op.ALLOC, Op.RANGE, Op.ARRAY):  # equal lines are one node
                self.lines += [f"%{alias} = {statement}" for alias in aliases]
            elif aliases:
                raise ValueError(f"a {node.op} can have one name, not {first} and {aliases[0]}")

    def _fresh_name(self) -> str:
        name = str(len(self.lines))
        while name in self._named:
            name += "_"
        return name

    def _statement(self, node: UOp) -> str:
        words = [NAMES[node.op], *(self.tokens[x] for x in node.src)]
        if node.op is Op.CONST:
            words.append(format_literal(node.arg, node.dtype))
        elif node.op in (Op.BUFFER, Op.ALLOC, Op.PARAM):
            words.append(str(node.arg if node.op is Op.PARAM else node.size))
        attributes = self._attributes(node)
        self.extended = self.extended or not self._is_standard(node, attributes)
        words += [f"{key}={_format_value(value)}" for key, value in attributes.items()]
        return " ".join(words) + (self._block(node) if node.op is Op.KERNEL else "")

    def _attributes(self, node: UOp) -> dict[str, Any]:
        op, arg = node.op, node.arg
        found: dict[str, Any] = {}
        if op in STATES_DTYPE and not (op is Op.CONST and node.dtype in STANDARD_DTYPES):
            found["dtype"] = node.dtype
        if (
            op in STATES_SHAPE
            and op not in (Op.BUFFER, Op.ALLOC)
            and (node.shape or op is not Op.PARAM)
        ):
            found["shape"] = node.shape
        if op in self._counts:
            number = arg if op is Op.ALLOC else arg.id
            if number != self._counts[op]:
                found["id"] = number
                self._counts[op] = -(2**64)  # from here on, every one states its number
            self._counts[op] += 1
        return found | self._arg_attributes(node)

    def _arg_attributes(self, node: UOp) -> dict[str, Any]:
        arg = node.arg
        match node.op:
            case Op.BUFFER if node in self._data:
                return {"slot": arg, "data": _literals(self._data[node], node.dtype)}
            case Op.ARRAY:
                return {"data": _literals(arg.data, node.dtype)}
            case Op.PAD:
                return {"pads": [amount for pair in arg for amount in pair]}
            case Op.REDUCE | Op.REDUCE_PREFIX:
                return {"op": arg.op} | ({"pop": arg.pop} if arg.pop != 1 else {})
            case Op.RANGE if arg.kind is AxisKind.PARALLEL:
                return {"axis": "thread"}
            case Op.RANGE if arg.kind is AxisKind.UNROLL and is_upcast_count(node.src[0]):
                return {"axis": "upcast"}
            case Op.RANGE if arg.kind is not AxisKind.LOOP:
                return {"kind": arg.kind}
            case Op.WINDOW | Op.FOLD:
                return dict(arg._asdict())
            case Op.GUARD:
                return _hazard(arg)
            case Op.CHECK:
                return {"code": arg} | (
                    _hazard(self._hazards[arg]) if arg < len(self._hazards) else {}
                )
            case Op.KERNEL:
                return {"name": arg.name}
        return {_PLAIN_ARGS[node.op]: arg} if node.op in _PLAIN_ARGS else {}

    def _is_standard(self, node: UOp, attributes: Mapping[str, Any]) -> bool:
        form = STANDARD.get(NAMES[node.op])
        if form is None or not attributes.keys() <= {*form.required, *form.optional}:
            return False
        if node.dtype not in (*STANDARD_DTYPES, dtypes.void):
            return False
        if not all(0 < size < 2**31 for size in node.shape):
            return False
        if node.op is Op.SHRINK:
            return self._offsets.first_unproven(node) is None
        if node.op is Op.INDEX:
            return len(node.src) > 1
        return node.op is not Op.PARAM or len(node.shape) < 2

    def _block(self, node: UOp) -> str:
        inner = _Printer({}, {}, self._hazards)
        inner.write([*node.arg.params, *node.arg.body])
        closing = " ".join(["}", *(inner.tokens[statement] for statement in node.arg.body)])
        return "\n".join([" {", *("  " + line for line in inner.lines), closing])


_PLAIN_ARGS = {
    Op.BUFFER: "slot",
    Op.PERMUTE: "order",
    Op.FLIP: "axes",
    Op.CAT: "axis",
    Op.SCAN: "op",
}


def _literals(array: NDArray[Any], dtype: DType) -> list[str]:
    values: Iterable[Scalar] = (array.astype(float) if dtype.is_float else array).ravel().tolist()
    return [format_literal(value, dtype) for value in values]


def _hazard(hazard: Hazard) -> dict[str, Any]:
    return {"kind": hazard.kind, "message": json.dumps(hazard.message).replace("#", r"\u0023")}


def _format_value(value: Any) -> str:
    return f"[{' '.join(map(str, value))}]" if isinstance(value, tuple | list) else str(value)

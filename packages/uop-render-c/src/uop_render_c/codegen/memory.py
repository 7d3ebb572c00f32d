"""Reads and writes of memory as C, and the choice of which allocs live in registers.

Every access is written as an array access first. Once the whole function is known, an alloc that
was only accessed at constant offsets is split into variables, and its accesses are reworded:

    at_f32x8(&a0[8]) = ...        a0_8 = ...
    ... = a0[11]                  ... = a0_8[3]
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from uop_ir import Op, UOp
from uop_render_c.codegen.code import ATOM, SUM, UNARY, Code, Form, Scope, Value, holes, type_name
from uop_render_c.codegen.elementwise import element_of

# The largest register file: 32 registers of 64 bytes. The compiler spills what does not fit.
MOST_REGISTER_BYTES = 2048


class Address(NamedTuple):
    """The offset `base + const`. Unrolled copies of an access differ in `const` alone."""

    base: Value | None
    const: int

    def moved(self, distance: int) -> Address:
        return Address(self.base, self.const + distance)


class _Access(NamedTuple):
    code: Value
    address: Address
    lanes: int
    is_store: bool


@dataclass(eq=False)
class Memory:
    """A buffer or an alloc, as one function sees it. `version` changes whenever it may have."""

    code: Code
    node: UOp
    name: str
    version: int = 0
    has_rows: bool = False
    accesses: list[_Access] = field(default_factory=list)
    clears: list[Value] = field(default_factory=list)

    def element(self, lanes: int) -> str:
        element = element_of(self.node.dtype)
        return "u8" if element == "bool" and lanes > 1 else element

    def place(self, address: Address, lanes: int = 1) -> tuple[str, tuple[Value, ...]]:
        """The C lvalue for `lanes` elements in a row, and the operands for its holes."""
        base, const = address
        if base is None:
            text = f"{self.name}[{const}]"
        else:
            step = f" {'-' if const < 0 else '+'} {abs(const)}" if const else ""
            text = f"{self.name}[{{}}{step}]"
        if lanes > 1:
            text = f"at_{self.element(lanes)}x{lanes}(&{text})"
        return text, () if base is None else (base,)

    def row(self, offset: Value) -> Value:
        """A pointer that is set as soon as its offset is known, and that the compiler must keep."""
        self.has_rows, element = True, self.element(1)
        form = Form(f"pin_{element}({self.name}, {{}})")
        return self.code.value(form, (offset,), f"const {element} *", hoist=True)

    def read(
        self, address: Address, lanes: int = 1, row: Value | None = None, scope: Scope | None = None
    ) -> Value:
        """The elements at `address`, counted from `row` if there is one."""
        text, args = self.place(address, lanes)
        if row is not None:
            text, args = text.replace(self.name, "{}"), (row, *args)
        form, element = Form(text, ATOM, SUM, SUM), self.element(lanes)
        value = self.code.value(form, args, element, lanes, scope=scope, version=self.version)
        self.accesses.append(_Access(value, address, lanes, False))
        return value

    def write(self, address: Address, value: Value) -> None:
        text, args = self.place(address, value.lanes)
        statement = self.code.statement(text + " = {};", *args, value)
        if args:
            statement.form = statement.form._replace(first=SUM)
        self.accesses.append(_Access(statement, address, value.lanes, True))
        self.version += 1

    def clear(self) -> None:
        size = self.node.size * self.node.dtype.itemsize
        self.clears.append(self.code.statement(f"memset({self.name}, 0, {size});"))
        self.version += 1

    def keep_in_registers(self) -> list[str] | None:
        """Reword the accesses to use variables, and return their declarations; or None."""
        slots = self._slots()
        if slots is None:
            return None
        names = {
            start: self.name if self.node.size == lanes else f"{self.name}_{start}"
            for start, lanes in sorted(set(slots.values()))
        }
        for code, (_, offset), lanes, is_store in self.accesses:
            start, width = slots[offset]
            picks = [f"{names[start]}[{offset - start + k}]" for k in range(lanes)]
            if lanes == width or lanes == 1:
                text = names[start] if lanes == width else picks[0]
                code.form = Form(text + " = {};" * is_store)
            else:
                code.form = Form(f"({code.type}){{{{{', '.join(picks)}}}}}", UNARY)
        zeros = [
            f"{name} = ({type_name(self.element(n), n)}){{{{0}}}};" if n > 1 else f"{name} = 0;"
            for name, n in ((name, slots[start][1]) for start, name in names.items())
        ]
        for statement in self.clears:
            statement.form = Form(" ".join(zeros))
        read = {slots[a.address.const][0] for a in self.accesses if not a.is_store}
        declared: dict[int, list[str]] = {}
        for start, name in names.items():
            lanes = slots[start][1]
            declared.setdefault(lanes, []).append(f"{name} = {'{0}' if lanes > 1 else 0}")
        return [
            f"{type_name(self.element(lanes), lanes)} {', '.join(some[k : k + 6])};"
            for lanes, some in declared.items()
            for k in range(0, len(some), 6)
        ] + [f"(void){name};" for start, name in names.items() if start not in read]

    def _slots(self) -> dict[int, tuple[int, int]] | None:
        """For each offset in use, the start and the width of the variable that can hold it."""
        node = self.node
        if node.op is not Op.ALLOC or node.size * node.dtype.itemsize > MOST_REGISTER_BYTES:
            return None
        slots: dict[int, tuple[int, int]] = {}
        for _, (base, offset), lanes, is_store in sorted(self.accesses, key=lambda a: -a.lanes):
            if base is not None:
                return None
            span = range(offset, offset + lanes)
            found = {slots.get(k) for k in span}
            if found == {None}:
                slots.update(dict.fromkeys(span, (offset, lanes)))
            elif len(found) > 1 or (is_store and 1 < lanes < slots[offset][1]):
                return None
        return slots


def shuffle(code: Code, a: Value, b: Value, picks: Iterable[int]) -> Value:
    """Lanes chosen from those of `a` followed by those of `b`."""
    form = Form(f"shuffle_{a.type}({holes(2)}, {', '.join(map(str, picks))})")
    return code.value(form, (a, b), a.element, a.lanes)


def transpose(code: Code, rows: Sequence[Value], itemsize: int) -> list[Value]:
    """The columns of a square of vectors, in n log n shuffles.

    Processors interleave cheaply within 16 bytes, and otherwise move whole groups of that size. So
    each small square of groups is transposed by interleaving, and then the squares change places.
    """
    n, rows = len(rows), list(rows)
    group = min(n, 16 // itemsize)
    half = group // 2
    low = [k // group * group + k % group // 2 + k % 2 * n for k in range(n)]
    for _ in range(group.bit_length() - 1):
        firsts = [k // group * group + k % group // 2 for k in range(n)]
        rows = [
            shuffle(code, rows[first], rows[first + half], (pick + k % 2 * half for pick in low))
            for k, first in enumerate(firsts)
        ]
    step = group
    while step < n:
        low = [k - step + n if k & step else k for k in range(n)]
        rows = [
            shuffle(code, rows[k & ~step], rows[k | step], (pick + (k & step) for pick in low))
            for k in range(n)
        ]
        step *= 2
    return rows

"""The body of a C function while it is being written: values, statements and scopes.

Asking twice for the same value gives the same object, so common subexpressions are shared. When
the body is printed, a value that is used once is written where it is used, one that is used more
gets a name, and one that is not used is left out:

    a = p0[i];  b = a * a;  c = b + 1.0f;  p1[i] = c         f32 t0 = p0[i];
                                                             p1[i] = t0 * t0 + 1.0f;
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

# How loosely an expression binds. All past a sum is one class, which always gets parentheses.
ATOM, UNARY, PRODUCT, SUM, LOOSE = range(5)

# A longer expression gets a name, which keeps lines readable and nesting shallow.
LONGEST_INLINE = 72

# Each variable that a loop steps takes a register, of which x86-64 has 15 for all its integers.
MOST_STEPPED = 5


class Form(NamedTuple):
    """C with a `{}` for each operand, and how loosely it, its first operand and the rest bind."""

    text: str
    binds: int = ATOM
    first: int = LOOSE
    rest: int = LOOSE


@dataclass(slots=True, eq=False)
class Scope:
    """The inside of a pair of braces."""

    depth: int
    items: list[Value] = field(default_factory=list)
    is_open: bool = True
    # If this is a loop's body: the variables that it steps, by their start and their step.
    stepped: dict[tuple[Value | None, int], Value] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Value:
    """An expression of `lanes` elements of the C type `element`, or a statement if that is ""."""

    form: Form
    args: tuple[Value, ...]
    element: str
    lanes: int
    scope: Scope
    const: int | float | None = None
    uses: int = 0
    text: str = ""
    binds: int = ATOM

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)


def type_name(element: str, lanes: int) -> str:
    """`f32` for a scalar, `f32x8` for a vector."""
    return element if lanes == 1 else f"{element}x{lanes}"


def holes(count: int) -> str:
    return ", ".join(["{}"] * count)


class Code:
    """A function body that grows at its end."""

    def __init__(self) -> None:
        self.top = self.scope = Scope(1)
        self._outer: list[tuple[Scope, Value]] = []
        self._known: dict[Hashable, Value] = {}
        self._stepped_names = itertools.count()

    @property
    def parent(self) -> Scope:
        """The scope around the current one."""
        return self._outer[-1][0] if self._outer else self.top

    def leaf(self, text: str, element: str, lanes: int = 1, const: float | None = None) -> Value:
        """A literal or a parameter, which is written out wherever it is used."""
        key = (text, element, lanes)
        if (found := self._known.get(key)) is None:
            binds = UNARY if text[0] in "-(" else ATOM
            found = Value(Form(text), (), element, lanes, self.top, const, 0, text, binds)
            self._known[key] = found
        return found

    def value(
        self,
        form: Form,
        args: tuple[Value, ...],
        element: str,
        lanes: int = 1,
        *,
        hoist: bool = False,
        scope: Scope | None = None,
        version: int = 0,
    ) -> Value:
        """An expression, computed in `scope` or else the current one.

        With `hoist`, it leaves every loop that its operands do not depend on.
        Two reads of memory are one value only if they have the same `version`.
        """
        key = (form, args, element, lanes, version)
        found = self._known.get(key)
        if found is None or not found.scope.is_open:
            scope = scope or self.scope
            if hoist:
                scope = self.top
                for arg in args:
                    scope = arg.scope if arg.scope.depth > scope.depth else scope
            found = self._known[key] = Value(form, args, element, lanes, scope)
            scope.items.append(found)
        return found

    def statement(self, text: str, *args: Value) -> Value:
        self.scope.items.append(Value(Form(text), args, "", 1, self.scope))
        return self.scope.items[-1]

    def open(self, header: str, *args: Value) -> None:
        """Start a scope. The header's operands are computed once, before it."""
        inner = Scope(self.scope.depth + 1)
        self._outer.append((self.scope, Value(Form(header + " {{"), args, "", 1, self.scope)))
        for arg in args:
            arg.uses += 2
        self.scope = inner

    def open_loop(self, element: str, first: str, count: Value) -> Value:
        """Start a `for` loop, and give its counter."""
        name = f"i{self.scope.depth - 1}"
        self.open(f"for ({element} {name} = {first}; {name} < {{}}; {name}++)", count)
        return Value(Form(name), (), element, 1, self.scope, text=name)

    def stepped(self, start: Value | None, step: int) -> Value | None:
        """`start + step * counter` in the current loop, as a variable that needs no multiplying.

        This is strength reduction:  for (i64 i1 = 0, j0 = t3; i1 < 8; i1++, j0 += 48)
        """
        scope, header = self.scope, self._outer[-1][1]
        if (start, step) not in scope.stepped and len(scope.stepped) < MOST_STEPPED:
            name = f"j{next(self._stepped_names)}"
            scope.stepped[start, step] = Value(Form(name), (), "i64", 1, scope, text=name)
            opening, test, steps = header.form.text.removesuffix(") {{").split(";")
            opening += f", {name} = {'{}' if start else 0}"
            header.form = Form(f"{opening};{test};{steps}, {name} += {step}) {{{{")
            *starts, count = header.args
            header.args = (*starts, start, count) if start else header.args
        return scope.stepped.get((start, step))

    def close(self) -> None:
        inner, (self.scope, header) = self.scope, self._outer.pop()
        inner.is_open = False
        self.scope.items += [header, *inner.items]
        self.statement("}}")

    def lines(self) -> Iterable[str]:
        """The finished body."""
        for item in reversed(self.top.items):
            if item.uses or not item.element:
                for arg in item.args:  # a use from inside a loop is many uses
                    arg.uses += 1 if arg.scope is item.scope else 2
        names = 0
        for item in self.top.items:
            if item.element and not item.uses:
                continue
            form, limit, operands = item.form, item.form.first, []
            for arg in item.args:
                operands.append(arg.text if arg.binds <= limit else f"({arg.text})")
                limit = form.rest
            text = form.text.format(*operands)
            if not item.element:
                if text:
                    yield "  " * item.scope.depth + text
            elif item.uses == 1 and len(text) <= LONGEST_INLINE:
                item.text, item.binds = text, form.binds
            else:
                item.text, names = f"t{names}", names + 1
                declared = f"{item.type} {item.text}".replace("* ", "*")
                yield f"{'  ' * item.scope.depth}{declared} = {text};"

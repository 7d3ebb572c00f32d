"""`parse`: read a file line by line, then check the rules that concern all of it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from uop_ir.errors import InvalidGraphError
from uop_ir.loops.nest import Nest, RuleError
from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, AxisKind, Hazard, Op
from uop_ir.plan import Kernel
from uop_ir.text.build import Builder, check_size
from uop_ir.text.calls import CallRules
from uop_ir.text.forms import HEADER
from uop_ir.text.gradient import gradient
from uop_ir.text.limits import MAX_NODES
from uop_ir.text.module import Module
from uop_ir.text.offsets import Offsets
from uop_ir.text.source import ParseError, quote, read_lines
from uop_ir.text.syntax import Statement, code_of
from uop_ir.text.versions import check_versions
from uop_ir.walk import toposort

_KERNEL_NAME = re.compile(r"[a-z]{1,16}(_[0-9]{1,19}){0,32}")
_KERNEL_OPS = ELEMENTWISE_OPS | {
    *(Op.CONST, Op.BUFFER, Op.ALLOC, Op.SHRINK, Op.LOAD, Op.STORE),
    *(Op.RANGE, Op.END, Op.CHECK, Op.GUARD),
}


def parse(text: str | bytes, *, path: str | os.PathLike[str] | None = None) -> Module:
    """Read and check a `.uir` program, or raise `ParseError`.

    `path` is where it came from: errors name it, and `url=` paths start at its folder. Without
    one they start at the current folder.
    """
    file = "<input>" if path is None else os.fspath(path)
    lines = (
        (code, line)
        for line, raw in enumerate(read_lines(text, file), 1)
        if (code := code_of(raw, file, line))
    )
    return _Parser(file, Path() if path is None else Path(path).parent, lines).run()


class _Parser:
    def __init__(self, file: str, folder: Path, lines: Iterator[tuple[str, int]]) -> None:
        self.file, self.lines = file, lines
        self.builder, self.offsets = Builder(False, folder), Offsets(False)
        self.calls = CallRules()
        self.defined_at: dict[str, int] = {}
        self.age: dict[UOp, int] = {}  # each node's position in the file
        self.origins: dict[UOp, Statement] = {}
        self.gradients: list[tuple[Statement, tuple[UOp, ...]]] = []

    def run(self) -> Module:
        for k, (code, line) in enumerate(self.lines):
            if "%" not in code and code.split()[0] == HEADER.split()[0]:
                self._read_header(code, line, first=k == 0)
                continue
            opens = self.builder.extended and code.endswith("{")
            s = Statement.read(code[:-1] if opens else code, self.file, line)
            if self.builder.extended and opens != (s.op == "kernel"):
                raise s.error("expected `{` at the end of each `kernel` line, and of no other")
            self._define(s)
        try:
            nest = Nest(list(self.age))
            last = check_versions(nest)
        except RuleError as error:
            raise self._locate(error) from None
        for statement, src in self.gradients:
            for k, x in enumerate(src):
                if x in nest.open:
                    raise statement.mismatch("a value with no open range", k)
        return self._module(nest, last)

    def _read_header(self, code: str, line: int, *, first: bool) -> None:
        if not first:
            reason = f"expected `{HEADER}` before every statement, found it later"
        elif code.split() != HEADER.split():
            reason = f"expected `{HEADER}`, the newest that this uop reads, found {quote(code)}"
        else:
            self.builder, self.offsets = Builder(True, self.builder.folder), Offsets(True)
            return
        raise ParseError(reason, self.file, line, 1, code)

    def _define(self, s: Statement) -> None:
        if s.name in self.defined_at:
            reason = (
                f"expected a new name, found `%{s.name}`, defined on line {self.defined_at[s.name]}"
            )
            raise s.error(reason, -1)
        form = self.builder.form(s)
        src = self.builder.operands(s, form)
        try:
            for x in src:
                if x not in self.age:
                    self._admit(x, s)
            if s.op == "gradient":
                node = gradient(src[0], src[1], self.age)
                self.gradients.append((s, src))
                self._admit(UOp(Op.DETACH, src[1:]), s)  # the line is a use of x in any case
                self._admit(UOp(Op.DETACH, src[:1]), s)
            elif s.op == "kernel":
                node = UOp(Op.KERNEL, src, self._read_kernel(s))
            else:
                node = self.builder.node(s, form, src)
            self._admit(node, s)
        except InvalidGraphError as error:
            raise (error if isinstance(error, ParseError) else s.error(str(error))) from None
        self.builder.names[s.name], self.defined_at[s.name] = node, s.line

    def _admit(self, root: UOp, s: Statement) -> None:
        """Check the nodes that a line adds: one, or many if it is sugar or a gradient."""
        age = self.age
        simple = all(x in age for x in root.src)
        for node in (root,) if simple else toposort([root], lambda u: () if u in age else u.src):
            if node in age:
                continue
            if len(age) == MAX_NODES:
                raise InvalidGraphError(f"expected at most {MAX_NODES} nodes, found more")
            age[node], self.origins[node] = len(age), s
            if node.shape:
                check_size(node.shape)
            if node.op is Op.SHRINK:
                self.offsets.check(node)
            self.calls.add(node)

    def _read_kernel(self, opening: Statement) -> Kernel:
        """The lines up to `} statement...`, in a scope where memory has no versions."""
        name = opening.attributes["name"]
        if not _KERNEL_NAME.fullmatch(name):
            raise opening.mismatch("a name such as `l_3_4`", "name")
        inner = Builder(True, self.builder.folder)
        inner.hazards = self.builder.hazards
        for code, line in self.lines:
            first, *names = code.split()
            if first == "}":
                body = [inner.names.get(x[1:]) if x[0] == "%" else None for x in names]
                statements = tuple(u for u in body if u and u.dtype.kind == "void")
                params = tuple(inner.buffers[slot] for slot in sorted(inner.buffers))
                if len(statements) < len(names):
                    reason = "expected the kernel's stores, ends and checks, found another name"
                    raise ParseError(reason, self.file, line, 1, code)
                _check_kernel(params, statements)
                return Kernel(name, params, statements)
            self._define_in_kernel(Statement.read(code, self.file, line), inner)
        raise opening.error("kernel: expected a line that starts with `}`, found none")

    def _define_in_kernel(self, s: Statement, inner: Builder) -> None:
        form = inner.form(s)
        if s.name in inner.names:
            raise s.error(f"expected a new name, found `%{s.name}` again", -1)
        if form.op not in _KERNEL_OPS or s.attributes.keys() & {"data", "url"}:
            raise s.error(f"expected an op that a kernel may hold, with no data, found `{s.op}`")
        try:
            node = inner.names[s.name] = inner.node(s, form, inner.operands(s, form))
            if node.op is Op.SHRINK:
                self.offsets.check(node)
        except InvalidGraphError as error:
            raise (error if isinstance(error, ParseError) else s.error(str(error))) from None
        if node.src and node.shape:
            raise s.error(f"{s.op}: expected a scalar in a kernel, found shape {node.shape}")

    def _locate(self, error: RuleError) -> ParseError:
        statement = self.origins[error.node]
        others = [f"`%{self.origins[node].name}`" for node in error.others]
        return statement.error(f"{statement.op}: {error.template.format(*others)}")

    def _module(self, nest: Nest, last: dict[UOp, UOp]) -> Module:
        b = self.builder
        buffers = tuple(b.buffers[slot] for slot in sorted(b.buffers))
        outputs = tuple(last[x] for x in buffers if last[x] is not x)
        checking = [u for u in nest.nodes if _makes_checks(u) and u not in nest.open]
        afters = {u.src[1]: u for u in nest.nodes if u.op is Op.AFTER}
        for node in checking:
            if node.op is not Op.CHECK and node not in afters:
                raise self._locate(RuleError(node, "expected an `after` to run it, found none"))
        checks = tuple(afters.get(u, u) for u in checking)
        codes = [u.arg for u in toposort(checking, _statements) if u.op is Op.CHECK]
        count = 1 + max((*codes, *b.hazards), default=-1)
        hazards = tuple(
            b.hazards.get(k, Hazard("value", f"check {k} failed")) for k in range(count)
        )
        nodes, origins = tuple(nest.nodes), self.origins
        return Module(
            self.file, b.names, buffers, b.data, outputs, checks, hazards, nodes, nest, origins
        )


def _statements(node: UOp) -> tuple[UOp, ...]:
    if node.op is Op.KERNEL:
        return tuple(node.arg.body)
    return node.src[:-1] if node.op is Op.END else ()


def _makes_checks(node: UOp) -> bool:
    if node.op is Op.END or node.op is Op.KERNEL:
        return any(u.op is Op.CHECK for u in toposort([node], _statements))
    return node.op is Op.CHECK


def _check_kernel(params: tuple[UOp, ...], body: tuple[UOp, ...]) -> None:
    if [param.arg for param in params] != list(range(len(params))):
        raise InvalidGraphError("kernel: expected buffers in slots 0, 1, 2 and so on, found a gap")
    unbound: dict[UOp, frozenset[UOp]] = {}
    for node in toposort(body):
        ranges = frozenset[UOp]().union(*(unbound[x] for x in node.src))
        if node.op is Op.RANGE:
            ranges |= {node}
            if node.arg.kind is not AxisKind.LOOP and node.src[0].op is not Op.CONST:
                raise InvalidGraphError(f"kernel: expected a constant count for {node.arg.kind}")
        unbound[node] = ranges - {node.src[-1]} if node.op is Op.END else ranges
    if any(unbound[statement] for statement in body):
        raise InvalidGraphError("kernel: expected an end for each range, found one still open")

"""`parse`: read a file line by line, then check the rules that concern all of it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from uop_ir.errors import InvalidGraphError
from uop_ir.loops.early import restate
from uop_ir.loops.kinds import refused_kinds
from uop_ir.loops.nest import Nest, RuleError
from uop_ir.loops.races import check_thread_loops
from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, AxisKind, Hazard, Op
from uop_ir.plan import Kernel
from uop_ir.ranges import open_ranges
from uop_ir.text.build import Scope, check_size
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
        self.scope, self.offsets = Scope(False, folder), Offsets(False)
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
            opens = self.scope.extended and code.endswith("{")
            s = Statement.read(code[:-1] if opens else code, self.file, line)
            if self.scope.extended and opens != (s.op == "kernel"):
                raise s.error("expected `{` at the end of each `kernel` line, and of no other")
            self._define(s)
        try:
            nest = Nest(list(self.age))
            last = _last_versions(nest)
            private = check_thread_loops(nest, self.offsets.interval)
        except RuleError as error:
            raise self._locate(error) from None
        for statement, src in self.gradients:
            for k, x in enumerate(src):
                if x in nest.open:
                    raise statement.mismatch("a value with no open range", k)
        return self._module(nest, last, private)

    def _read_header(self, code: str, line: int, *, first: bool) -> None:
        if not first:
            reason = f"expected `{HEADER}` before every statement, found it later"
        elif code.split() != HEADER.split():
            reason = f"expected `{HEADER}`, the newest that this uop reads, found {quote(code)}"
        else:
            self.scope, self.offsets = Scope(True, self.scope.folder), Offsets(True)
            return
        raise ParseError(reason, self.file, line, 1, code)

    def _define(self, s: Statement) -> None:
        if s.name in self.defined_at:
            reason = (
                f"expected a new name, found `%{s.name}`, defined on line {self.defined_at[s.name]}"
            )
            raise s.error(reason, -1)
        form = self.scope.form(s)
        src = self.scope.operands(s, form)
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
                node = self.scope.node(s, form, src)
            self._admit(node, s)
        except InvalidGraphError as error:
            raise (error if isinstance(error, ParseError) else s.error(str(error))) from None
        self.scope.names[s.name], self.defined_at[s.name] = node, s.line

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
        inner = Scope(True, self.scope.folder)
        inner.hazards = self.scope.hazards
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

    def _define_in_kernel(self, s: Statement, inner: Scope) -> None:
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
        located = statement.error(f"{statement.op}: {error.template.format(*others)}")
        located.related = tuple(self.origins[node].error(words) for node, words in error.related)
        return located

    def _module(self, nest: Nest, last: dict[UOp, UOp], private: dict[UOp, UOp]) -> Module:
        b = self.scope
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
        warnings = tuple(
            self.origins[loop].error(f"this loop runs as a plain one, since {reason}", "kind")
            for loop, reason in refused_kinds(nest).items()
        )
        contents = (self.file, b.names, buffers, b.data, outputs, checks, hazards)
        return Module(*contents, tuple(nest.nodes), nest, self.origins, private, warnings)


def _last_versions(nest: Nest) -> dict[UOp, UOp]:
    """Check the rules on versions. Returns each storage's last version outside all loops."""
    restated, new = restate(nest)
    try:
        last = check_versions(restated)
    except RuleError as error:
        raise error.in_terms_before(new) from None
    if not new:
        return last
    lines = {node: line for line, node in new.items()}
    for storage, version in last.items():
        if storage.op is Op.BUFFER and version not in lines:
            message = "expected an `after` of {} outside all loops, found none"
            raise RuleError(lines[version.src[1]], message, storage)
    return {storage: lines.get(version, version) for storage, version in last.items()}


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
    nodes = toposort(body)
    for loop in (node for node in nodes if node.op is Op.RANGE):
        varies = loop.src[0].op is not Op.CONST
        if varies and loop.arg.kind not in (AxisKind.LOOP, AxisKind.PARALLEL):
            raise InvalidGraphError(f"kernel: expected a constant count for {loop.arg.kind}")
    if not dict(open_ranges(nodes)).keys().isdisjoint(body):
        raise InvalidGraphError("kernel: expected an end for each range, found one still open")

"""Statements to the body of a C function.

An UNROLL loop is walked once for each value, with its range bound to a constant. A VECTOR loop is
walked once, with its range bound to the vector of lane numbers; what does not depend on the range
stays scalar. The other loops become `for`.

    unroll j 2, vector l 8:                 f32x8 t0 = splat_f32x8(p2[0]);
      p0[j*8 + l] = p1[j*8 + l] * p2[0]     at_f32x8(&p0[0]) = at_f32x8(&p1[0]) * t0;
                                            at_f32x8(&p0[8]) = at_f32x8(&p1[8]) * t0;
"""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable, Container, Hashable, Iterator, Sequence

from uop_ir import DOT_OPS, ELEMENTWISE_OPS, AxisKind, Op, StageError, UOp, dtypes
from uop_render_c.codegen.code import PRODUCT, SUM, UNARY, Code, Form, Scope, Value
from uop_render_c.codegen.elementwise import Arithmetic, element_of
from uop_render_c.codegen.facts import Facts, accumulations, cleared_by, is_innermost, is_unrolled
from uop_render_c.codegen.memory import Address, Memory, shuffle, transpose

Values = dict[UOp, Value]

# This many constants in a row are a table, which is far quicker to compile than a store for each.
SHORTEST_TABLE = 16


class Body:
    """Writes `statements` into `code`. Without `vectors`, a VECTOR loop is a plain loop."""

    def __init__(self, statements: Sequence[UOp], *, exact: bool, vectors: bool) -> None:
        self.code, self.facts, self.vectors = Code(), Facts(statements), vectors
        self.arithmetic = Arithmetic(self.code, exact)
        self.memories: dict[UOp, Memory] = {}
        self.bound: Values = {}  # the value of each open range
        self.has_checks = False
        self.outline: Callable[[UOp, Value], None] | None = None  # writes a PARALLEL loop
        self._lane: UOp | None = None  # the range of the vector loop, while inside one
        self._unrolled: dict[UOp, tuple[UOp, Scope]] = {}  # open ranges: their loop, and its scope
        self._columns: dict[Hashable, list[Value]] = {}
        self._constants: Values = {}
        self._innermost: Value | None = None  # the counter of the last loop with none inside it
        self._changing: Container[UOp] = ()  # the memory that cannot be read before that loop
        allocs = 0
        for node in self.facts.nodes:
            if node.op is Op.BUFFER:
                self.memories[node] = Memory(self.code, node, f"p{node.arg}")
            elif node.op is Op.ALLOC:
                self.memories[node], allocs = Memory(self.code, node, f"a{allocs}"), allocs + 1

    def run(self, statements: Sequence[UOp]) -> None:
        pending = [self._besides_tables(statements)]
        while pending:
            statement = next(pending[-1], None)
            if statement is None:
                pending.pop()
            elif statement.op is Op.END:
                pending.append(self._loop(statement))
            elif statement.op is Op.STORE:
                self._store(statement)
            elif statement.op is Op.PREFETCH:
                self._prefetch(statement.src[0])
            else:
                self._check(statement)

    def open_loop(self, loop: UOp, first: str, count: Value) -> None:
        axis = loop.src[-1]
        self.bound[axis] = self.code.open_loop(axis.dtype.name, first, count)
        if self.vectors and first == "0" and axis.dtype is dtypes.i64 and is_innermost(loop):
            self._innermost = self.bound[axis]
            may_be_empty = axis.src[0].bounds[0] < 1  # and then nothing may be read for it
            self._changing = self.memories if may_be_empty else self.facts.writes[loop]
        self._forget(loop)

    def close_loop(self, loop: UOp) -> None:
        self.code.close()
        self._forget(loop)

    def evaluate(self, root: UOp, values: Values, fused: dict[UOp, int] | None = None) -> Values:
        """Add to `values` all that `root` needs. The sums in `fused` take their product in."""
        for node in self.facts.order(root, self._lane):
            op = node.op
            if node in values:
                continue
            if op is Op.CONST:
                value = self._constants.get(node) or self._constant(node)
            elif op is Op.RANGE:
                value = self.bound[node]
            elif op is Op.LOAD:
                value = self._load(node.src[0], values)
            elif fused and node in fused:
                a, b = node.src[fused[node]].src
                value = self.arithmetic.fma(values[a], values[b], values[node.src[1 - fused[node]]])
            elif op in DOT_OPS:
                zero = self.arithmetic.constant(0, node.dtype)
                value = self.arithmetic.fma(values[node.src[0]], values[node.src[1]], zero, op)
            elif op is Op.ADD and (dot := node.src[1]).op in DOT_OPS:
                a, b = dot.src
                value = self.arithmetic.fma(values[a], values[b], values[node.src[0]], dot.op)
            elif op in ELEMENTWISE_OPS:
                value = self.arithmetic.apply(node, [values[x] for x in node.src])
            else:
                raise StageError(f"the C renderer cannot write `{op}` inside a kernel")
            values[node] = value
        return values

    def _constant(self, node: UOp) -> Value:
        self._constants[node] = self.arithmetic.constant(node.arg, node.dtype)
        return self._constants[node]

    # ---- Statements

    def _besides_tables(self, statements: Sequence[UOp]) -> Iterator[UOp]:
        """Yield the statements, but write a long run of stored constants as one `memcpy`."""
        for start, numbered in itertools.groupby(enumerate(statements), _start_of_table):
            run = [statement for _, statement in numbered]
            if start is None or len(run) < SHORTEST_TABLE:
                yield from run
                continue
            node, offset = run[0].src[0].src
            memory, size = self.memories[node], len(run) * node.dtype.itemsize
            items = ", ".join(self._constant(store.src[1]).text for store in run)
            rows = textwrap.indent(textwrap.fill(items, 92, break_on_hyphens=False), "      ")
            table = f"((const {memory.element(1)}[]){{{{\n{rows}}}}})"
            self.code.statement(f"memcpy(&{memory.name}[{offset.arg}], {table}, {size});")
            memory.version += 1

    def _forget(self, loop: UOp) -> None:
        """What a loop writes is unknown at the start of an iteration, and after the last."""
        for node in self.facts.writes[loop]:
            self.memories[node].version += 1

    def _loop(self, loop: UOp) -> Iterator[UOp]:
        """Yield a loop's statements as often as they are to be written, with its range bound."""
        *statements, axis = loop.src
        count = self.evaluate(axis.src[0], {})[axis.src[0]]
        n, kind = None if count.const is None else int(count.const), axis.arg.kind
        if kind is AxisKind.PARALLEL and self.outline:
            self.outline(loop, count)
            self._forget(loop)
        elif (alloc := cleared_by(loop)) is not None:
            self.memories[alloc].clear()
        elif n is not None and (n <= 1 or is_unrolled(loop)):
            if self._copy(loop, n):
                return
            self._unrolled[axis] = loop, self.code.scope
            for k in range(n):
                self.bound[axis] = self.arithmetic.constant(k, axis.dtype)
                yield from statements
            del self._unrolled[axis]
        elif n is not None and kind is AxisKind.VECTOR and self.vectors:
            self._lane, self.bound[axis] = axis, self.code.leaf(f"lanes_i32x{n}", "i32", n)
            yield from statements
            self._lane = None
        elif axis.src[0].bounds[1] <= 1:
            self.code.open("if ({} > 0)", count)
            self.bound[axis] = self.arithmetic.constant(0, axis.dtype)
            yield from statements
            self.close_loop(loop)
        else:
            self.open_loop(loop, "0", count)
            yield from statements
            self.close_loop(loop)

    def _copy(self, loop: UOp, count: int) -> bool:
        """Write a loop as `memcpy`, if it only copies a run of one buffer into another."""
        store, axis = loop.src[0], loop.src[-1]
        if count < 2 or len(loop.src) > 2 or store.op is not Op.STORE:
            return False
        if store.src[1].op is not Op.LOAD:
            return False
        views = store.src[0], store.src[1].src[0]
        if views[0].memory is views[1].memory or not all(
            view.memory.op is Op.BUFFER and self.facts.stride(view, axis) == 1 for view in views
        ):
            return False
        self.bound[axis] = self.arithmetic.constant(0, axis.dtype)
        (target, a), (source, b) = (
            self.memories[view.memory].place(self._address(view, self.evaluate(view, {})))
            for view in views
        )
        size = count * views[0].dtype.itemsize
        copy = self.code.statement(f"memcpy(&{target}, &{source}, {size});", *a, *b)
        copy.form = copy.form._replace(first=SUM, rest=SUM)
        self._forget(loop)
        return True

    def _check(self, check: UOp) -> None:
        holds = self.evaluate(check.src[0], {})[check.src[0]]
        if holds.const:
            return
        if holds.lanes > 1:
            holds = self.arithmetic.call("all", holds, element="bool")
            holds.lanes = 1
        self.has_checks = True
        note = self.code.statement(f"if (!{{}}) fault = uop_lowest(fault, {check.arg:d});", holds)
        note.form = note.form._replace(first=UNARY)

    def _prefetch(self, view: UOp) -> None:
        place, args = self.memories[view.memory].place(self._address(view, self.evaluate(view, {})))
        hint = self.code.statement(f"__builtin_prefetch(&{place}, 0, 2);", *args)
        hint.form = hint.form._replace(first=SUM)

    def _store(self, store: UOp) -> None:
        view, node = store.src
        arithmetic, memory = self.arithmetic, self.memories[view.memory]
        values = self.evaluate(node, {}, None if arithmetic.exact else accumulations(store))
        value = values[node]
        self.evaluate(view, values)
        stride = self.facts.stride(view, self._lane) if self._lane else 0
        if value.lanes > 1 and node.dtype is dtypes.bool:
            value = arithmetic.number_from_mask(value, "u8")
        if self._lane is None or stride == 0:
            memory.write(self._address(view, values), arithmetic.lane(value, 0))
            return
        lanes = self.bound[self._lane].lanes
        if stride == 1:
            if value.element == "bool":
                value = arithmetic.convert(value, "u8")
            value = arithmetic.coerce(value, memory.element(lanes), lanes)
            memory.write(self._address(view, values), value)
        else:
            for k, address in enumerate(self._lane_addresses(view, values)):
                memory.write(address, arithmetic.lane(value, k))

    # ---- Addresses

    def _terms(self, view: UOp, values: Values) -> tuple[dict[UOp, int], int]:
        """A view's offset, with constants added up; in a vector loop, that of its lane 0."""
        form = self.facts.offset(view)
        const, terms = form.const, {}
        for term, c in form.terms.items():
            if term is not self._lane:
                if (known := values[term].const) is None:
                    terms[term] = c
                else:
                    const += c * int(known)
        return terms, const

    def _sum(self, terms: dict[UOp, int], values: Values) -> Value | None:
        order = sorted(terms, key=lambda t: values[t].scope.depth)  # so partial sums leave loops
        inside = [term for term in order if values[term].scope is self.code.scope]
        if [values[term] for term in inside] == [self._innermost] and list(terms.values()) != [1]:
            start = self._sum({term: terms[term] for term in order[:-1]}, values)
            if stepped := self.code.stepped(start, terms[order[-1]]):
                return stepped
        args = tuple([values[term] for term in order])
        if not order or (len(order) == 1 and terms[order[0]] == 1):
            return args[0] if args else None
        text = " + ".join("{}" if terms[term] == 1 else f"{{}} * {terms[term]}" for term in order)
        form = Form(text, SUM if len(order) > 1 else PRODUCT, PRODUCT, PRODUCT)
        return self.code.value(form, args, order[0].dtype.name, hoist=True)

    def _address(self, view: UOp, values: Values) -> Address:
        terms, const = self._terms(view, values)
        return Address(self._sum(terms, values), const)

    def _lane_addresses(self, view: UOp, values: Values) -> list[Address]:
        """Where each lane of a view is, worked out in scalars."""
        axis = self._lane
        assert axis is not None
        vector, stride = self.bound[axis], self.facts.stride(view, axis)
        if stride is not None:
            first = self._address(view, values)
            return [first.moved(k * stride) for k in range(vector.lanes)]
        shared = {u: value for u, value in values.items() if axis not in self.facts.ranges[u]}
        addresses, self._lane = [], None
        for k in range(vector.lanes):
            self.bound[axis] = self.arithmetic.constant(k, axis.dtype)
            addresses.append(self._address(view, self.evaluate(view, dict(shared))))
        self._lane, self.bound[axis] = axis, vector
        return addresses

    # ---- Loads

    def _load(self, view: UOp, values: Values) -> Value:
        memory = self.memories[view.memory]
        if self._lane is None:
            return memory.read(self._address(view, values))
        if (stride := self.facts.stride(view, self._lane)) == 0:
            return self._along_row(view, values) or self._for_all_lanes(view, values)
        lanes = self.bound[self._lane].lanes
        if stride == 1:
            value = memory.read(self._address(view, values), lanes)
        else:
            value = self._column(view, values, lanes) or self._scattered(view, values, stride)
        return self.arithmetic.mask_from_bytes(value) if view.dtype is dtypes.bool else value

    def _for_all_lanes(self, view: UOp, values: Values) -> Value:
        """A scalar. It is read before the innermost loop, if all of that loop's steps read it."""
        address, scope = self._address(view, values), self.code.scope
        is_innermost = self._innermost is not None and self._innermost.scope is scope
        moves = address.base is not None and address.base.scope is scope
        if is_innermost and not moves and view.memory not in self._changing:
            scope = self.code.parent
        return self.memories[view.memory].read(address, scope=scope)

    def _along_row(self, view: UOp, values: Values) -> Value | None:
        """A scalar from one of a tile's unevenly spaced rows, read through a pointer to that row.

        Left alone, compilers derive such rows from one another, and then reload the distances from
        the stack on every step, which costs a matmul a tenth of its speed.
        """
        memory, (terms, const) = self.memories[view.memory], self._terms(view, values)
        depths = {term: values[term].scope.depth for term in terms}
        of_row = (depths[term] for term in terms if self.facts.ranges[term] & self._unrolled.keys())
        # The pointer takes all that is known once the row is. With no such row, there is no depth.
        depth = max((n for n in of_row if n < self.code.scope.depth), default=0)
        outer = {term: c for term, c in terms.items() if depths[term] <= depth}
        inner = {term: c for term, c in terms.items() if term not in outer}
        moves = self.code.scope.depth in depths.values()
        start = self._sum(outer, values) if moves and depth else None
        if start is None or view.dtype is dtypes.bool:
            return None
        return memory.read(Address(self._sum(inner, values), const), row=memory.row(start))

    def _scattered(self, view: UOp, values: Values, stride: int | None) -> Value:
        """A vector whose lanes are not in a row."""
        memory, addresses = self.memories[view.memory], self._lane_addresses(view, values)
        n = len(addresses)
        if stride == -1:
            row = memory.read(addresses[-1], n)
            return shuffle(self.code, row, row, range(n - 1, -1, -1))
        if stride == 2 and memory.node not in self.facts.written:
            # The second row ends at the last lane, so nothing past it is read.
            a, b = memory.read(addresses[0], n), memory.read(addresses[0].moved(n - 1), n)
            return shuffle(self.code, a, b, (2 * k + (2 * k >= n) for k in range(n)))
        return self.arithmetic.vector([memory.read(a) for a in addresses], memory.element(n))

    def _column(self, view: UOp, values: Values, lanes: int) -> Value | None:
        """A vector that is one column of a square, if an unrolled loop reads the other columns."""
        memory = self.memories[view.memory]
        for axis, (loop, scope) in self._unrolled.items():
            count, position = axis.src[0].bounds[0], int(self.bound[axis].const or 0)
            if (
                scope is self.code.scope
                and position < count - count % lanes
                and self.facts.stride(view, axis) == 1
                and memory.node not in self.facts.writes[loop]
                and not any(axis in self.facts.ranges[r.src[0]] for r in self._unrolled)
            ):
                column = position % lanes
                rows = tuple(a.moved(-column) for a in self._lane_addresses(view, values))
                key = (memory, memory.version, scope, rows)
                if key not in self._columns:
                    loaded = [memory.read(row, lanes) for row in rows]
                    self._columns[key] = transpose(self.code, loaded, view.dtype.itemsize)
                return self._columns[key][column]
        return None


def _start_of_table(numbered: tuple[int, UOp]) -> tuple[UOp, int] | None:
    """What consecutive statements share, if they store constants side by side in one buffer."""
    k, statement = numbered
    if statement.op is not Op.STORE or statement.src[1].op is not Op.CONST:
        return None
    memory, offset = statement.src[0].src
    return (memory, offset.arg - k) if memory.op is Op.BUFFER and offset.op is Op.CONST else None


def expression_lines(root: UOp, params: Sequence[UOp], lanes: int) -> list[str]:
    """The body of a function that returns `root`, whose params are called x0, x1 and so on."""
    body = Body([root], exact=True, vectors=True)
    given = {p: body.code.leaf(f"x{p.arg}", element_of(p.dtype), lanes) for p in params}
    result = body.evaluate(root, given)[root]
    body.code.statement("return {};", body.arithmetic.coerce(result, element_of(root.dtype), lanes))
    return list(body.code.lines())

"""Kernels to C functions, and a plan to the list of calls that runs them.

A kernel is one function, unless threads are in use. Then each THREAD loop is a function of its own,
which runs the iterations from `begin` to `end`, and so is each run of other statements.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from uop_ir import AxisKind, Context, Kernel, Op, Plan, UOp, dtypes, toposort
from uop_render_c.abi import offsets_of
from uop_render_c.codegen.body import Body
from uop_render_c.codegen.memory import Memory
from uop_render_c.codegen.parallel import Iteration, Outliner


@dataclass(frozen=True, eq=False)
class Function:
    """A C function. It takes the kernel's params at the positions in `buffers`, then `scratch`.

    One with a `count` is a THREAD loop, and takes `begin` and `end` last. One that `has_checks`
    returns the lowest code that failed, or -1. One that `spreads` a PARALLEL loop over the pool
    takes the host last, and leaves the first of its `scratch` to the iterations.
    """

    name: str
    text: str
    buffers: tuple[int, ...]
    scratch: tuple[UOp, ...]
    count: int | None
    has_checks: bool
    spreads: bool = False

    @property
    def scratch_offsets(self) -> list[int]:
        """Where each of `scratch` starts, in bytes, and last the room that they all take."""
        return offsets_of([alloc.size * alloc.dtype.itemsize for alloc in self.scratch])


class Call(NamedTuple):
    """A function, the kernel that it is part of, and its buffers' places in `plan.buffers`."""

    function: Function
    kernel: int
    args: tuple[int, ...]


def calls_of(plan: Plan, context: Context) -> list[Call]:
    return list(Functions(context).calls(plan))


class Functions:
    """The functions of one plan. Equal kernels share theirs."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._written: dict[tuple[tuple[UOp, ...], tuple[UOp, ...]], list[Function]] = {}

    def calls(self, plan: Plan) -> Iterator[Call]:
        """The calls that run the plan, in order."""
        for number, kernel in enumerate(plan.kernels):
            for function in self.of(kernel):
                yield Call(function, number, tuple(kernel.args[k] for k in function.buffers))

    def of(self, kernel: Kernel) -> list[Function]:
        written, context, key = self._written, self._context, (kernel.params, kernel.body)
        if key not in written:
            # Names and notes may come from a user's file, so only harmless characters pass.
            name = f"k{len(written)}_{re.sub(r'[^A-Za-z0-9_]', '_', kernel.name[:48])}"
            parts = _parts(kernel.body) if context.target.threads else [kernel.body]
            written[key] = [
                _function(f"{name}_part{k}" if len(parts) > 1 else name, kernel, part, context)
                for k, part in enumerate(parts)
            ]
        return written[key]


def _is_threaded(statement: UOp) -> bool:
    return statement.op is Op.END and statement.src[-1].arg.kind is AxisKind.THREAD


def _parts(body: tuple[UOp, ...]) -> list[tuple[UOp, ...]]:
    """A body cut around its THREAD loops; or whole, if an alloc has to outlive such a cut."""
    parts: list[list[UOp]] = []
    for statement in body:
        if not parts or _is_threaded(statement) or _is_threaded(parts[-1][0]):
            parts.append([])
        parts[-1].append(statement)
    serial = [part for part in parts if not _is_threaded(part[0])]
    if len(serial) > 1:
        allocs = [u for part in serial for u in toposort(part) if u.op is Op.ALLOC]
        if len(set(allocs)) < len(allocs):
            return [body]
    return [tuple(part) for part in parts]


def _function(
    name: str,
    kernel: Kernel,
    statements: Sequence[UOp],
    context: Context,
    counters: Sequence[UOp] = (),
) -> Function:
    """With `counters`, it is one iteration of a PARALLEL loop, and takes their values last."""

    def iteration(name: str, statements: Sequence[UOp], counters: Sequence[UOp]) -> Iteration:
        f = _function(name, kernel, statements, context, counters)
        return Iteration(f.text, [kernel.params[k] for k in f.buffers], f.scratch, f.has_checks)

    vectors = context.target.vector_bytes > 0
    body = Body(statements, exact=context.numerics == "exact", vectors=vectors)
    body.bound |= {r: body.code.leaf(f"c{k}", r.dtype.name) for k, r in enumerate(counters)}
    outliner = Outliner(name, body, iteration, context.portable)
    body.outline = outliner.call if context.target.parallel_loops else None
    count = None
    if context.target.threads and len(statements) == 1 and _is_threaded(loop := statements[0]):
        count = loop.src[-1].src[0].arg
        body.open_loop(loop, "begin", body.code.leaf("end", "i64"))
        scope = body.code.scope
        body.run(loop.src[:-1])
        body.close_loop(loop)
    else:
        scope = body.code.scope
        body.run(statements)

    variables: list[str] = []
    arrays = []
    for memory in body.memories.values():
        if (declarations := memory.keep_in_registers()) is None:
            arrays.append(memory)
        else:
            variables += declarations
    lines = list(body.code.lines())
    words = set(re.findall(r"\b[ap]\d+\b", "\n".join(lines)))
    at = 0 if count is None else next(k + 1 for k, line in enumerate(lines) if "= begin;" in line)
    lines[at:at] = ["  " * scope.depth + line for line in variables]
    if body.has_checks:
        lines = ["  int fault = -1;", *lines, "  return fault;"]

    arrays = [memory for memory in arrays if memory.name in words]
    buffers = sorted((m for m in arrays if m.node.op is Op.BUFFER), key=lambda m: m.node.arg)
    scratch = [m for m in arrays if m.node.op is Op.ALLOC]
    params = [_parameter(m, m.node in body.facts.written) for m in buffers + scratch]
    params += ["i64 begin", "i64 end"] * (count is not None)
    params += [f"{r.dtype} c{k}" for k, r in enumerate(counters)]
    allocs = tuple(m.node for m in scratch)
    if spreads := bool(outliner.texts) and not context.portable:
        params.insert(len(buffers), "char *spare")
        params.append("const struct uop_host *host")
        allocs = (UOp.alloc(-1, dtypes.u8, outliner.scratch_bytes), *allocs)
    note = re.sub(r"[^A-Za-z0-9_ ,.:()+=-]", " ", kernel.note.ops[:90]).strip()
    head = f"static {'int' if body.has_checks else 'void'} {name}({', '.join(params) or 'void'}) {{"
    text = "\n".join([*outliner.texts, *([f"/* {note} */"] if note else []), head, *lines, "}"])
    positions = tuple(m.node.arg for m in buffers)
    return Function(name, text, positions, allocs, count, body.has_checks, spreads)


def _parameter(memory: Memory, is_written: bool) -> str:
    """`restrict`, unless what is written through it is read through pointers of hidden origin."""
    if not is_written:
        return f"const {memory.element(1)} *restrict {memory.name}"
    return f"{memory.element(1)} *{'' if memory.has_rows else 'restrict '}{memory.name}"

"""A plan as text, for people to read.

    kernel 0: r_2_3(b0=t1, b1=slot0)  # reduce
      # i0=2, sum over k0=3: Loops(order=('i0', 'k0'), unroll=('k0',))
      for i0 in range(2):
        a0[0] = 0.0
        for i1 in unroll(3):
          a0[0] = a0[0] + b1[i0 * 3 + i1]
        b0[i0] = a0[0]

A value that a statement uses twice, or that would make a long line, gets a name on a line before.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from uop_ir.dtype import dtypes
from uop_ir.node import UOp
from uop_ir.ops import AxisKind, Op
from uop_ir.plan import Kernel, Plan
from uop_ir.walk import toposort

_LONGEST_EXPRESSION = 60
_ATOM = 9
# Each infix op's sign, and how tightly it binds.
_INFIX = {
    **{Op.MUL: ("*", 7), Op.FDIV: ("/", 7), Op.DIV: ("/", 7), Op.MOD: ("%", 7), Op.ADD: ("+", 6)},
    **{Op.SHL: ("<<", 5), Op.SHR: (">>", 5), Op.AND: ("&", 4), Op.XOR: ("^", 3), Op.OR: ("|", 2)},
    **{Op.CMPLT: ("<", 1), Op.CMPEQ: ("==", 1)},
}


def format_plan(plan: Plan) -> str:
    """The plan's memory, and then each kernel's loops."""
    names = [f"t{k}" if s.slot is None else f"slot{s.slot}" for k, s in enumerate(plan.buffers)]
    lines = [
        f"{name}: {s.dtype}[{s.size}]{' zeroed' * s.zeroed}"
        for name, s in zip(names, plan.buffers, strict=True)
    ]
    first: dict[tuple[tuple[UOp, ...], ...], int] = {}
    for number, kernel in enumerate(plan.kernels):
        args = ", ".join(f"b{k}={names[arg]}" for k, arg in enumerate(kernel.args))
        note = f"  # {kernel.note.ops}" if kernel.note.ops else ""
        lines += ["", f"kernel {number}: {kernel.name}({args}){note}"]
        twin = first.setdefault((kernel.params, kernel.body), number)
        body = format_kernel(kernel).splitlines() if twin == number else [f"as kernel {twin}"]
        schedules = [f"# {line}" for line in kernel.note.schedules if twin == number]
        lines += [f"  {line}" for line in schedules + body]
    return "\n".join(lines) + "\n"


def format_kernel(kernel: Kernel) -> str:
    """One kernel's statements. `b0` is its first param, `a0` scratch and `i0` a loop's counter."""
    nodes = toposort(kernel.body)
    names = {u: f"b{u.arg}" for u in nodes if u.op is Op.BUFFER}
    lines = []
    for k, alloc in enumerate(u for u in nodes if u.op is Op.ALLOC):
        names[alloc] = f"a{k}"
        lines.append(f"a{k}: {alloc.dtype}[{alloc.size}]")
    counters, values = itertools.count(), itertools.count()
    pending = [(statement, 0) for statement in reversed(kernel.body)]
    while pending:
        statement, depth = pending.pop()
        if statement.op is Op.END:
            loop = statement.src[-1]
            before, (count,) = _expressions(loop.src, names, values)
            if loop not in names:
                names[loop] = f"i{next(counters)}"
            kind = "range" if loop.arg.kind is AxisKind.LOOP else loop.arg.kind
            line = f"for {names[loop]} in {kind}({count}):"
            pending += [(inner, depth + 1) for inner in reversed(statement.src[:-1])]
        elif statement.op is Op.PREFETCH:
            before, (place,) = _expressions(statement.src, names, values)
            line = f"prefetch {place}"
        else:
            before, parts = _expressions(statement.src, names, values)
            is_check = statement.op is Op.CHECK
            line = f"check {parts[0]} else fault {statement.arg}" if is_check else " = ".join(parts)
        lines += ["  " * depth + text for text in (*before, line)]
    return "".join(f"{line}\n" for line in lines)


def _expressions(
    roots: Sequence[UOp], names: dict[UOp, str], values: Iterator[int]
) -> tuple[list[str], list[str]]:
    """The lines that name some parts of `roots`, and the text of each root."""
    nodes = [u for u in toposort(roots, lambda u: () if u in names else u.src)]
    uses = Counter(x for u in nodes if u not in names for x in u.src)
    texts: dict[UOp, tuple[str, int]] = {}
    lines = []
    for node in nodes:
        if node in names:
            texts[node] = names[node], _ATOM
            continue
        text, binding = _expression(node, [texts[x] for x in node.src])
        long = len(text) > _LONGEST_EXPRESSION and node not in roots
        if node.op not in (Op.CONST, Op.SHRINK) and (uses[node] > 1 or long):
            name = f"v{next(values)}"
            lines.append(f"{name} = {text}")
            text, binding = name, _ATOM
        texts[node] = text, binding
    return lines, [texts[root][0] for root in roots]


def _expression(node: UOp, parts: list[tuple[str, int]]) -> tuple[str, int]:
    if node.op in _INFIX:
        sign, binding = _INFIX[node.op]
        (a, left), (b, right) = parts
        a, b = a if left >= binding else f"({a})", b if right > binding else f"({b})"
        return f"{a} {sign} {b}", binding
    texts = [text for text, _ in parts]
    if node.op is Op.CONST:
        return str(np.float32(node.arg) if node.dtype is dtypes.f32 else node.arg), _ATOM
    if node.op is Op.SHRINK:
        return f"{texts[0]}[{', '.join(texts[1:])}]", _ATOM
    if node.op is Op.LOAD:
        return texts[0], _ATOM
    name = {Op.CAST: f"{node.dtype}", Op.BITCAST: f"bitcast_{node.dtype}"}.get(node.op, node.op)
    return f"{name}({', '.join(texts)})", _ATOM

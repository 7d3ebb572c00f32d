"""Walks over a graph. None recurses, so a graph may be as deep as memory allows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from uop_ir.node import UOp
from uop_ir.ops import Op

Edges = Callable[[UOp], Sequence[UOp]]


def operands(node: UOp) -> Sequence[UOp]:
    """A node's operands, less the body of a call, whose params belong to another scope."""
    return node.src[1:] if node.op is Op.CALL else node.src


def toposort(roots: Iterable[UOp], edges: Edges = operands) -> list[UOp]:
    """Every node under `roots`, once, after its operands: depth first, left to right."""
    order: list[UOp] = []
    seen: set[UOp] = set()
    path: list[UOp] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                if below := edges(node):
                    path.append(node)
                    pending.append(iter(below))
                    break
                order.append(node)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def transform(
    roots: Sequence[UOp],
    change: Callable[[UOp], UOp | None],
    replace: Mapping[UOp, UOp] | None = None,
) -> list[UOp]:
    """Rebuild a graph bottom up, outside call bodies.

    `change` sees each node with its new operands, and may return another to stand for it. A node
    in `replace` becomes what it maps to, and is not entered.
    """
    new = dict(replace or {})
    for node in toposort(roots, (lambda u: () if u in new else operands(u)) if new else operands):
        if node not in new:
            body = node.src[: node.op is Op.CALL]
            src = body + tuple([new[x] for x in node.src[len(body) :]])
            rebuilt = node.with_src(src)
            new[node] = change(rebuilt) or rebuilt
    return [new[root] for root in roots]


def substitute(roots: Sequence[UOp], replace: Mapping[UOp, UOp]) -> list[UOp]:
    """`roots` with some nodes replaced, all at once."""
    return transform(roots, lambda _: None, replace)


def inline_calls(roots: Sequence[UOp]) -> list[UOp]:
    """`roots` with each call replaced by its body, and the body's params by the arguments."""
    flat: dict[UOp, UOp] = {}
    for node in toposort(roots, lambda u: u.src):
        src = tuple([flat[x] for x in node.src])
        flat[node] = _bind(src[0], src[1:]) if node.op is Op.CALL else node.with_src(src)
    return [flat[root] for root in roots]


def _bind(body: UOp, arguments: Sequence[UOp]) -> UOp:
    return substitute([body], {UOp.param(k, x.dtype, x.shape): x for k, x in enumerate(arguments)})[
        0
    ]

"""Walks over a graph. None recurses, so a graph may be as deep as memory allows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from uop_ir.node import UOp
from uop_ir.ops import Op

Edges = Callable[[UOp], Sequence[UOp]]

_CALL = Op.CALL  # Python 3.11 is slow to find an enum's member, and these loops are the hottest


def operands(node: UOp) -> Sequence[UOp]:
    """A node's operands, less the body of a call, whose params belong to another scope."""
    return node.src[1:] if node.op is _CALL else node.src


def toposort(roots: Iterable[UOp], edges: Edges = operands) -> list[UOp]:
    """Every node under `roots`, once, after its operands: depth first, left to right."""
    return _unseen(roots, edges, set())


def _unseen(roots: Iterable[UOp], edges: Edges, seen: set[UOp]) -> list[UOp]:
    """The same walk, which does not enter the nodes in `seen`, and adds to them."""
    order: list[UOp] = []
    path: list[tuple[UOp, Iterator[UOp]]] = []  # each node that is open, and its later siblings
    pending, is_usual = iter(roots), edges is operands
    while True:
        for node in pending:
            if node not in seen:
                seen.add(node)
                # Calling `operands` for every node would take a quarter of the walk.
                if below := node.src if is_usual and node.op is not _CALL else edges(node):
                    path.append((node, pending))
                    pending = iter(below)
                    break
                order.append(node)
        else:
            if not path:
                return order
            node, pending = path.pop()
            order.append(node)


def transform(
    roots: Sequence[UOp],
    change: Callable[[UOp], UOp | None],
    replace: Mapping[UOp, UOp] | None = None,
) -> list[UOp]:
    """Rebuild a graph bottom up, outside call bodies.

    `change` sees each node with its new operands, and may return another to stand for it. A node
    in `replace` becomes what it maps to, and is not entered.
    """
    return _rebuild(roots, change, dict(replace or {}))


def _rebuild(
    roots: Sequence[UOp], change: Callable[[UOp], UOp | None] | None, new: dict[UOp, UOp]
) -> list[UOp]:
    find = new.__getitem__
    for node in _unseen(roots, operands, set(new)):
        src = node.src
        src = (src[0], *map(find, src[1:])) if node.op is _CALL else tuple(map(find, src))
        rebuilt = node if src == node.src else node.with_src(src)
        new[node] = (change and change(rebuilt)) or rebuilt
    return [*map(find, roots)]


def substitute(roots: Sequence[UOp], replace: Mapping[UOp, UOp]) -> list[UOp]:
    """`roots` with some nodes replaced, all at once."""
    return _rebuild(roots, None, dict(replace))


def rebuilt(root: UOp, known: dict[UOp, UOp]) -> UOp:
    """`substitute` for one root. What it builds is added to `known`, so later calls share it."""
    for node in toposort([root], lambda u: () if u in known else operands(u)):
        if node not in known:
            body = node.src[:1] if node.op is _CALL else ()
            known[node] = node.with_src((*body, *[known[x] for x in operands(node)]))
    return known[root]

"""Rebuilding the statements of a kernel, whose loops nest to any depth."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import toposort


def inner_statements(statement: UOp) -> Sequence[UOp]:
    return statement.src[:-1] if statement.op is Op.END else ()


def map_statements(
    body: Sequence[UOp], change: Callable[[UOp, list[UOp]], list[UOp]]
) -> tuple[UOp, ...]:
    """`body` with each statement replaced by any number of others.

    `change` is given a statement and, if that is a loop, what the statements inside it became.
    """
    new: dict[UOp, list[UOp]] = {}
    for statement in toposort(body, inner_statements):
        inside = [s for old in inner_statements(statement) for s in new[old]]
        new[statement] = change(statement, inside)
    return tuple(s for old in body for s in new[old])

"""The graph as the page draws it: for each kernel, the ops that it computes and what they read.

A value that several kernels compute is drawn in each. Constants become part of their user's label,
and a buffer, its versions and its loads become one box.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uop_ir.dtype import dtypes
from uop_ir.node import UOp
from uop_ir.ops import MOVEMENT_OPS, Op
from uop_ir.plan import Note
from uop_ir.walk import toposort

Box = dict[str, Any]


def boxes_of(
    notes: Sequence[Note], names: Mapping[UOp, str], origins: Mapping[UOp, int]
) -> list[list[Box]]:
    """Each note's boxes, operands first. An entry of `src` is a (kernel, box) pair."""
    made: dict[UOp, tuple[int, int]] = {}
    return [_boxes(number, note, made, names, origins) for number, note in enumerate(notes)]


def _boxes(
    number: int,
    note: Note,
    made: dict[UOp, tuple[int, int]],
    names: Mapping[UOp, str],
    origins: Mapping[UOp, int],
) -> list[Box]:
    """One kernel's boxes. What it leaves in memory for later kernels is added to `made`."""
    reasons = dict(note.reasons)
    where: dict[UOp, tuple[int, int]] = {}
    boxes: list[Box] = []

    def inputs(node: UOp) -> Sequence[UOp]:
        """The operands that are drawn. A store's target is not: it is named in the label."""
        if node in made and node not in reasons:
            return ()
        src = node.src[1:] if node.op in (Op.STORE, Op.AFTER) else node.src
        return [x for x in src if constant_text(x) is None]

    roots = [u for u in note.nodes if u in reasons or constant_text(u) is None]
    for node in toposort(roots, inputs):
        src = [where[x] for x in inputs(node)]
        if node in made and node not in reasons:
            where[node] = made[node]
        elif node.op in (Op.LOAD, Op.AFTER) and src and node not in reasons:
            where[node] = src[0]
        else:
            where[node] = number, len(boxes)
            box: Box = {"label": _label(node, names), "type": type_of(node), "kind": _kind(node)}
            extras = {"why": reasons.get(node), "name": None if node.is_memory else names.get(node)}
            box |= {"src": src, "origin": origins.get(node)}
            boxes.append(box | {k: v for k, v in extras.items() if v})
    made |= {u: at for u, at in where.items() if u in reasons or u.dtype is dtypes.void}
    return boxes


def _kind(node: UOp) -> str:
    if node.op in (Op.BUFFER, Op.ALLOC, Op.STORE):
        return "memory"
    return "movement" if node.op in MOVEMENT_OPS or node.op is Op.DETACH else "compute"


def _label(node: UOp, names: Mapping[UOp, str]) -> str:
    if node.op in (Op.BUFFER, Op.ALLOC):
        return names.get(node, f"{node.op} {node.arg}")
    if node.op is Op.STORE:
        memory = node.src[0]
        while memory.src:
            memory = memory.src[0]
        return f"store to {_label(memory, names)}"
    if (constant := constant_text(node)) is not None:
        return constant
    operands = [constant_text(x) or "·" for x in node.src]
    if len(operands) <= 3 and set(operands) - {"·"}:
        return f"{node.op}({', '.join(operands)})"
    return f"{node.op} {detail_of(node)}".strip()


def type_of(node: UOp) -> str:
    """Such as `f32[4, 8]`. A store or a check has the type of the value that it is given."""
    node = node.src[-1] if node.op in (Op.STORE, Op.CHECK) else node
    return "" if node.dtype is dtypes.void else f"{node.dtype}{list(node.shape) or ''}"


def detail_of(node: UOp) -> str:
    """A node's argument, where that is short and tells something."""
    if node.op is Op.REDUCE:
        return str(node.arg.op)
    if node.op in (Op.CAST, Op.BITCAST):
        return str(node.dtype)
    if node.op is Op.KERNEL:
        return str(node.arg.name)
    return str(node.arg) if node.op in (Op.PERMUTE, Op.PAD, Op.FLIP, Op.CAT, Op.SCAN) else ""


def constant_text(node: UOp) -> str | None:
    """A constant's value, whatever shape it was given. For any other node, None."""
    while node.op in (Op.EXPAND, Op.RESHAPE):
        node = node.src[0]
    if node.op is not Op.CONST:
        return None
    return str(np.float32(node.arg) if node.dtype is dtypes.f32 else node.arg)

"""What a kernel is called, and the note that tells people and profilers what it is for."""

from __future__ import annotations

from collections.abc import Mapping

from uop_ir import ELEMENTWISE_OPS, Note, Op, UOp
from uop_kernelize.fusion.rows import Group
from uop_kernelize.nests.cost import flops
from uop_kernelize.nests.nest import Nest, volume

_NOTABLE = {Op.REDUCE, Op.FOLD, Op.GATHER, Op.PAD, Op.CAT, Op.STACK, Op.UPDATE, Op.CHECK, Op.KERNEL}


def name_of(group: Group) -> str:
    """`e` or `r`, for elementwise or reducing, and the shape of what it makes."""
    largest = max(reversed(group.steps), key=lambda step: step.nodes[-1].size).nodes[-1]
    shape = largest.shape if largest.op not in (Op.STORE, Op.CHECK) else largest.src[-1].shape
    folds = any(nest.term is not None for nest in group.nests)
    return "_".join(["r" if folds else "e", *map(str, shape)])


def note_on(group: Group, stored: Mapping[UOp, str]) -> Note:
    nodes = tuple(dict.fromkeys(node for step in group.steps for node in step.nodes))
    shown = (u for u in nodes if u.op in ELEMENTWISE_OPS or u.op in _NOTABLE)
    ops = dict.fromkeys(f"reduce {u.arg.op}" if u.op is Op.REDUCE else str(u.op) for u in shown)
    count = sum(
        volume(nest.axes) * (flops(nest.effects) + volume(nest.fold_axes) * _term_flops(nest))
        for nest in group.nests
    )
    reasons = tuple((node, stored[node]) for node in nodes if node in stored)
    return Note(", ".join(ops) or "copy", count, nodes, reasons)


def _term_flops(nest: Nest) -> int:
    return 0 if nest.term is None else flops([nest.term]) + nest.term.dtype.is_float

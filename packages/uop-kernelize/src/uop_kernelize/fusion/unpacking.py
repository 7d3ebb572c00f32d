"""Find the operands of products and lookups that are unpacked from narrow data.

    x @ (f32(codes) * scales)        codes: i8[4096, 2048]    scales: one for each 32 of those

Stored, such an operand would take four or eight times the memory that it comes from, and all the
time that its narrow form was to save. So it is never stored. A product with few rows unpacks each
element as it uses it, and one with many does so as it copies a panel to scratch.
"""

from __future__ import annotations

from uop_ir import DOT_OPS, ELEMENTWISE_OPS, Op, UOp, dtypes
from uop_kernelize.nests.cost import op_cost

# Unpacking may take this many cycles: two shifts, a choice, a zero point and a scale, with casts.
MOST_CYCLES = 16
# A wide value counts as a scale or a zero point if it has at most one element for this many.
LEAST_SHARED = 4

_VIEWS = (Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.SHRINK, Op.DETACH)


def unpacked(order: list[UOp]) -> set[UOp]:
    """The nodes that make up such operands."""
    if not any(map(_is_narrow, order)):
        return set()
    operands = {x for node in order for x in _operands(node)}
    return {node for x in operands for node in _unpacking(x)}


def _operands(node: UOp) -> list[UOp]:
    """The table of a lookup, or the factors of a product's terms before they are broadcast."""
    if node.op is Op.GATHER:
        return [node.src[0]]
    if node.op is not Op.REDUCE:
        return []
    term = _unviewed(node.src[0])
    return [_unviewed(x) for x in term.src] if term.op in (Op.MUL, *DOT_OPS) else []


def _unviewed(x: UOp) -> UOp:
    while x.op in _VIEWS and not x.src[0].is_memory:
        x = x.src[0]
    return x


def _is_narrow(x: UOp) -> bool:
    return x.dtype.itemsize in (1, 2) and x.dtype is not dtypes.bool


def _unpacking(operand: UOp) -> list[UOp]:
    """The nodes between an operand and the narrow data that it is made of; none if it is not so."""

    def is_source(x: UOp) -> bool:
        return _is_narrow(x) or x.size * LEAST_SHARED <= operand.size

    def is_step(x: UOp) -> bool:
        return not is_source(x) and (x.op in ELEMENTWISE_OPS or x.op in _VIEWS)

    steps, cycles, has_narrow_data = [], 0, False
    pending, seen = [operand], {operand}
    while pending and cycles <= MOST_CYCLES:
        node = pending.pop()
        if is_step(node):
            steps.append(node)
            cycles += op_cost(node)
            pending += [x for x in node.src if x not in seen]
            seen.update(node.src)
        elif not is_source(node):
            return []
        has_narrow_data |= _is_narrow(node) and node.size * LEAST_SHARED > operand.size
    return steps if has_narrow_data and cycles <= MOST_CYCLES else []

"""Small passes over a graph's nodes, which run once, as it is read."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from uop_onnx.graph import Node
from uop_onnx.table import TABLE

_MEASURES = ("Shape", "Size")  # known, whatever their operand is


def prune(nodes: list[Node], outputs: Iterable[str]) -> tuple[list[Node], set[str]]:
    """The nodes that the outputs need, each with its `last_uses`; and all the names in use."""
    used, kept = {"", *outputs}, []
    for node in reversed(nodes):
        if any(name and name in used for name in node.outputs):
            node.last_uses = [x for x in dict.fromkeys(node.uses + node.outputs) if x not in used]
            used.update(node.last_uses)
            kept.append(node)
    return kept[::-1], used


def shaping(nodes: list[Node], inputs: Collection[str]) -> set[str]:
    """The values that shapes depend on, such as a Resize's scales, and that no input decides."""
    varying, needed = set(inputs), set[str]()
    for node in nodes:
        if node.op.name not in _MEASURES and not varying.isdisjoint(node.uses):
            varying.update(filter(None, node.outputs))
    for node in reversed(nodes):
        needed.update(node.inputs[k] for k in node.op.known_inputs(len(node.inputs)))
        needed.update(name for graph in node.graphs for name in graph.needs)
        is_needed = any(x in needed and x not in varying for x in filter(None, node.outputs))
        if is_needed and node.op.name not in _MEASURES:
            needed.update(node.uses)
    return needed - varying


def multiply_integers(nodes: list[Node]) -> list[Node]:
    """Give a product of two dequantised operands the integers themselves.

    MatMul(DequantizeLinear(a, ...), DequantizeLinear(b, ...))  ->  Quantised MatMul(a, ..., b, ...)
    """
    sources = {node.outputs[0]: node for node in nodes if node.op.name == "DequantizeLinear"}

    def fused(node: Node) -> Node:
        operators = TABLE.get(f"Quantised {node.op.name}")
        if not operators or not all(name in sources for name in node.inputs[:2]):
            return node
        pair = [sources[name] for name in node.inputs[:2]]
        inputs = [name for source in pair for name in [*source.inputs, ""][:3]] + node.inputs[2:]
        attributes = {"layouts": [source.attributes for source in pair], **node.attributes}
        return replace(node, op=operators[0], inputs=inputs, attributes=attributes, alike=())

    return [*map(fused, nodes)] if sources else nodes

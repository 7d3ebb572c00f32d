"""The ops outside the standard that ONNX Runtime's quantiser writes, as nodes of the standard.

QLinearAdd(a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero)
->  QuantizeLinear(Add(DequantizeLinear(a, ...), DequantizeLinear(b, ...)), y_scale, y_zero)
"""

from typing import Any

from onnx import NodeProto, helper

from uop_onnx.errors import ModelError

DOMAIN = "com.microsoft"
_PLAIN = "Add AveragePool Concat GlobalAveragePool LeakyRelu Mul Sigmoid Softmax Where"
OPS = {f"QLinear{name}": name for name in _PLAIN.split()} | {"QGemm": "Gemm"}
_OPERANDS = {"Add": 2, "Mul": 2, "Where": 2, "Gemm": 2}
_OPSET = 19  # in which all of these have the attributes that they need


def standard_nodes(node: NodeProto, opset: int) -> list[tuple[NodeProto, int]]:
    """Nodes that do what `node` does, each with its opset. Any other node is left as it is."""
    if node.domain != DOMAIN or node.op_type not in OPS:
        return [(node, opset)]
    name, inputs, steps = OPS[node.op_type], list(node.input), list[NodeProto]()
    given = {x.name: x for x in node.attribute}

    def add(kind: str, *operands: str, **attributes: Any) -> str:
        result = f"{node.output[0]}/{node.op_type}/{len(steps)}"
        steps.append(helper.make_node(kind, operands, [result], node.name, **attributes))
        return result

    # Each operand is followed by its scale and its zero point. The result's come first or last.
    first = {"Where": 1, "Concat": 2}.get(name, 0)
    count = len(inputs[2:]) // 3 if name == "Concat" else _OPERANDS.get(name, 1)
    end = first + 3 * count
    most = end + {"Concat": 0, "Gemm": 3}.get(name, 2)
    if len(node.output) != 1 or not end <= len(inputs) <= most:
        counts = f"{len(inputs)} inputs and {len(node.output)} outputs"
        raise ModelError(f"node {node.name!r} ({node.op_type}) cannot have {counts}")
    inputs += [""] * (most - len(inputs))
    axis = 0 if "transB" in given and given["transB"].i else 1  # of a scale for each column
    triples = [inputs[k : k + 3] for k in range(first, end, 3)]
    operands = [add("DequantizeLinear", *triple, axis=axis) for triple in triples]
    if name == "Gemm" and inputs[end]:  # the bias is added to the product of the integers
        alpha = add("Constant", value_float=given["alpha"].f if "alpha" in given else 1.0)
        scale = add("Mul", add("Mul", inputs[1], inputs[4]), alpha)
        operands.append(add("DequantizeLinear", inputs[end], scale, axis=-1))
    real = add(name, *([inputs[0], *operands] if name == "Where" else operands))
    own = given.pop("opset").i if name == "Softmax" and "opset" in given else _OPSET
    steps[-1].attribute.extend(x for x in given.values() if x.name != "channels_last" or x.i)
    scale, zero = inputs[:2] if name == "Concat" else inputs[-2:]
    if scale or name != "Gemm":
        zero = zero or add("CastLike", add("Constant", value_int=0), inputs[first])
        add("QuantizeLinear", real, scale, zero)
    steps[-1].output[0] = node.output[0]
    return [(step, own if step.op_type == name else _OPSET) for step in steps]

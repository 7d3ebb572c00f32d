"""Functions: ops that are defined by a graph of other ops, in the standard or in the model."""

from collections.abc import Iterable, Mapping, Sequence

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, helper
from onnx.defs import OpSchema

from uop_onnx.errors import ModelError


def has_body(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def body_of(call: NodeProto, opset: int, types: Sequence[TypeProto]) -> FunctionProto:
    """The standard's definition of a node, whose inputs have these types."""
    schema = onnx.defs.get_schema(call.op_type, opset)
    fixed: list[int] = schema.function_opset_versions  # type: ignore[attr-defined]
    versions = fixed or schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max((v for v in versions if v <= opset), default=min(versions))
    if fixed:
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, call.SerializeToString(), [x.SerializeToString() for x in types]
        )
    if not text:
        raise ModelError("the standard does not define it for these inputs and attributes")
    function = FunctionProto.FromString(text)
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            function.attribute_proto.append(attribute.default_value)
            function.attribute_proto[-1].name = name
    return function


def as_graph(function: FunctionProto, call: NodeProto) -> GraphProto:
    """A function's body, with the attributes of one call put in, and that call's outputs."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ModelError(f"{call.op_type} is given more inputs or outputs than it has")
    given = {x.name: x for x in (*function.attribute_proto, *call.attribute)}
    wanted = [
        name if used else "" for name, used in zip(function.output, call.output, strict=False)
    ]
    inputs, outputs = (
        [*map(helper.make_empty_tensor_value_info, names)] for names in (function.input, wanted)
    )
    graph = helper.make_graph(function.node, function.name, inputs, outputs)
    _bind(graph.node, given)
    return graph


def _bind(nodes: Iterable[NodeProto], given: Mapping[str, AttributeProto]) -> None:
    for node in nodes:
        for k, attribute in reversed(list(enumerate(node.attribute))):
            name, source = attribute.name, attribute.ref_attr_name
            if source in given:
                attribute.CopyFrom(given[source])
                attribute.name = name
            elif source:
                del node.attribute[k]
            elif attribute.HasField("g"):
                _bind(attribute.g.node, given)

"""From the file's messages to a `Graph`: each node is checked, and found in the table of ops.

A malformed node stops the reading. What we merely lack is collected, so that one error can list it
all.
"""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper
from onnx.defs import OpSchema

import uop_onnx.ops  # noqa: F401  (it fills the table)
from uop_ir import DType
from uop_onnx import functions, passes, qlinear
from uop_onnx.errors import ModelError, UnsupportedError
from uop_onnx.files import read_array
from uop_onnx.graph import Graph, Node, Port, Scope
from uop_onnx.table import Operator, find, op
from uop_onnx.values import CODES, DTYPES, MOST_FOLDED, Array, dtype_of
from uop_tensor import Tensor

NEWEST_OPSET = 29  # a later one may give an op another meaning
MOST_NODES = 500_000  # with those of subgraphs, and of each call of a function
DEEPEST = 48  # graphs and functions within one another

# The standard's bodies of these compute in UINT64.
NOT_EXPANDED = ("Pack", "Unpack")
_TYPE_ATTRIBUTES = {"to", "dtype", "stash_type", "output_dtype", "output_datatype"}
_TYPE_ATTRIBUTES |= {"precision", "softmax_precision"}
_MOST_NAMED = 3  # nodes, for each thing that we lack

Types = tuple[tuple[DType, tuple[int, ...]] | None, ...]


def read(model: onnx.ModelProto, path: Path | None) -> tuple[Graph, dict[str, Tensor]]:
    """A model's graph and its weights."""
    if not model.HasField("graph") or not model.opset_import:
        raise ModelError("it is not an ONNX model, or it is cut short: it has no graph or no opset")
    reader = Reader(path, model.functions, weights={})
    graph = reader.graph(model.graph, _opset_of(model.opset_import))
    for port in (*model.graph.input, *model.graph.output):
        if (kind := port.type.WhichOneof("value")) not in ("tensor_type", None):
            reader.lack(f"an input or output of {kind}", repr(port.name))
    reader.finish()
    if not graph.outputs or not all(port.name for port in graph.outputs):
        raise ModelError("its graph has no outputs, or one has no name")
    if untyped := [port.name for port in graph.inputs if port.dtype is None]:
        raise ModelError(f"its input {untyped[0]!r} has no type")
    return graph, reader.weights or {}


def _opset_of(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    return max((x.version for x in imports if x.domain in ("", "ai.onnx")), default=0)


class Place(NamedTuple):
    """Where a graph is: the names around it, and how many graphs and functions it is inside."""

    names: ChainMap[str, None]
    depth: int


class Reader:
    """With no dict for the `weights`, every stored array is a constant."""

    def __init__(
        self,
        path: Path | None = None,
        functions: Iterable[onnx.FunctionProto] = (),
        weights: dict[str, Tensor] | None = None,
    ) -> None:
        self.path, self.weights = path, weights
        self.functions = {(f.domain, f.name, f.overload): f for f in functions}
        self.lacks: dict[str, list[str]] = defaultdict(list)
        self.count = itertools.count(1)

    def lack(self, what: str, where: str) -> None:
        self.lacks[what].append(where)

    def finish(self) -> None:
        lines = []
        for what, places in self.lacks.items():
            places = list(dict.fromkeys(places))
            more = f" and {len(places) - _MOST_NAMED} more" * (len(places) > _MOST_NAMED)
            lines.append(f"\n  {what}, in {', '.join(places[:_MOST_NAMED])}{more}")
        if lines:
            raise UnsupportedError(f"the model needs what uop lacks:{''.join(lines)}")

    def graph(self, proto: GraphProto, opset: int, outside: Place | None = None) -> Graph:
        names, depth = outside or (ChainMap[str, None]({"": None}), 0)
        if depth > DEEPEST:
            raise ModelError(f"its graphs and functions are nested past the limit of {DEEPEST}")
        place = Place(names.new_child(), depth + 1)
        stored = {x.name: x for x in proto.initializer}
        for sparse in proto.sparse_initializer:
            self.lack("a sparse tensor", repr(sparse.values.name))
            place.names[sparse.values.name] = None
        inputs = [self.port(x) for x in proto.input if x.name not in stored]
        defined = [x.name for x in inputs] + [x.name for x in proto.initializer]
        _define(place, defined, "the graph's inputs")

        nodes, literals = [], {}
        for k, written in enumerate(proto.node):
            for given, version in qlinear.standard_nodes(written, opset):
                if (node := self.node(given, k, version, place)) and node.op.name == "Constant":
                    literals[given.output[0]] = np.zeros(()) if self.lacks else _constant(node)
                elif node:
                    nodes.append(node)
        outputs = [self.port(x) for x in proto.output]
        _check_defined(place, [x.name for x in outputs], "the graph's result")

        nodes, used = passes.prune(passes.multiply_integers(nodes), [x.name for x in outputs])
        optional = [self.port(x) for x in proto.input if x.name in stored]
        graph = Graph(inputs, outputs, nodes, optional)
        graph.captures = sorted(used - place.names.maps[0].keys() - {""})
        needed = passes.shaping(nodes, [x.name for x in inputs])
        graph.needs = needed.intersection(graph.captures)
        frozen = {name for n in nodes for k in n.op.frozen for name in n.inputs[k : k + 1]}
        for name, x in stored.items():  # one at a time, so that no second copy of them all is made
            array = self.array(x, repr(name))
            self.keep(graph, name, array, name not in needed, name not in frozen)
        for name in filter(used.__contains__, literals):
            self.keep(graph, name, literals[name], False, False)
        return graph

    def keep(self, graph: Graph, name: str, array: Array, is_data: bool, trained: bool) -> None:
        """Floats with axes are weights, as is whatever is too large to fold."""
        dtype = dtype_of(array)
        is_weight = array.size > MOST_FOLDED or (is_data and dtype.is_float and array.ndim > 0)
        if self.weights is None or not is_weight:
            graph.constants[name] = array
            return
        key = f"{name}.{len(self.weights)}" if name in self.weights else name  # in two subgraphs
        self.weights[key] = Tensor(array, dtype, requires_grad=trained and dtype.is_float)
        graph.weights[name] = key

    def port(self, proto: onnx.ValueInfoProto) -> Port:
        declared = proto.type.tensor_type
        sizes = [
            d.dim_value if d.HasField("dim_value") else d.dim_param for d in declared.shape.dim
        ]
        shape = tuple(
            None if n in ("", "?") or (isinstance(n, int) and n < 0) else n for n in sizes
        )
        dtype = self.dtype(declared.elem_type, repr(proto.name))
        return Port(proto.name, dtype, shape if declared.HasField("shape") else None)

    def dtype(self, code: int, where: str) -> DType | None:
        if code and code not in DTYPES:
            is_named = code in TensorProto.DataType.values()
            self.lack(f"the type {TensorProto.DataType.Name(code) if is_named else code}", where)
        return DTYPES.get(code)

    def array(self, stored: TensorProto, where: str) -> Array:
        if not stored.data_type:
            raise ModelError(f"the tensor in {where} has no type")
        has_type = self.dtype(stored.data_type, where)
        return read_array(stored, self.path) if has_type else np.zeros(())  # it will be refused

    def node(self, proto: NodeProto, position: int, opset: int, place: Place) -> Node | None:
        if next(self.count) > MOST_NODES:
            raise ModelError(f"it is over the limit of {MOST_NODES:,} nodes")
        where = f"node {proto.name!r}" if proto.name else f"node {position}"
        name, label = proto.op_type, f"{where} ({proto.op_type})"
        inputs, outputs = _trimmed(proto.input), _trimmed(proto.output)
        _check_defined(place, inputs, label)
        node = None
        if function := self.functions.get((proto.domain, name, proto.overload)):
            inside = Place(ChainMap({"": None}), place.depth)
            version = _opset_of(function.opset_import) or opset
            declared = {*function.attribute, *(x.name for x in function.attribute_proto)}
            for key in (x.name for x in proto.attribute if x.name not in declared):
                self.lack(f"the attribute {key} of {name}", where)
            body = self.graph(functions.as_graph(function, proto), version, inside)
            node = Node(label, _operator("a function"), inputs, outputs, {"body": body})
        elif proto.domain not in ("", "ai.onnx"):
            self.lack(f"the op {proto.domain}.{name}", where)
        elif opset > NEWEST_OPSET:
            self.lack(f"opset {opset} (the newest is {NEWEST_OPSET})", where)
        elif (schema := _schema(name, opset)) is None:
            self.lack(f"the op {name}, which opset {opset} does not have", where)
        else:
            _check_form(proto, schema, label)
            node = self.standard(proto, schema, opset, place, where)
        if node is None:  # what its graphs lack is listed too
            for attribute in (x for x in proto.attribute if x.HasField("g")):
                self.graph(attribute.g, opset, place)
        _define(place, outputs, label)
        return node

    def standard(
        self, proto: NodeProto, schema: Schema, opset: int, place: Place, where: str
    ) -> Node | None:
        name, inputs, outputs = proto.op_type, _trimmed(proto.input), _trimmed(proto.output)
        operator = find(name, opset)
        if operator is None and not schema.has_body:
            self.lack(f"the op {name}" + f" of opset {opset}" * bool(find(name, 10**6)), where)
            return None
        given = {x.name: self.attribute(x, opset, place, where) for x in proto.attribute}
        for key in given.keys() - schema.attributes.keys():
            self.lack(f"the attribute {key} of {name}", where)
            del given[key]
        attributes: dict[str, Any]
        if operator is None:
            call = helper.make_node(name, _numbered(inputs, "x"), _numbered(outputs, "y"))
            call.attribute.extend(proto.attribute)
            expand = functools.partial(_expansion, call.SerializeToString(), opset)
            operator, attributes = _operator("a function of the standard"), {"expand": expand}
        else:
            attributes = self.accepted(operator, schema.defaults, given, where)
            if "outputs" in operator.parameters:
                attributes["outputs"] = len(outputs)
        if len(operator.converters(len(inputs))) < len(inputs):
            self.lack(f"{name} with {len(inputs)} inputs", where)
            return None
        if len(outputs) > (operator.most_outputs or len(outputs)):
            self.lack(f"{name} of opset {opset} with {len(outputs)} outputs", where)
        alike = _alike(name, opset, len(inputs))
        return Node(f"{where} ({name})", operator, inputs, outputs, attributes, alike)

    def accepted(
        self, operator: Operator, defaults: Mapping[str, Any], given: dict[str, Any], where: str
    ) -> dict[str, Any]:
        attributes = {}
        for key, value in {**defaults, **given}.items():
            if key in operator.parameters:
                choices = operator.choices(key)
                for item in value if isinstance(value, list) else [value]:
                    if choices and item not in choices:
                        self.lack(f"{operator.name} with {key}={item!r}", where)
                attributes[key] = value
            elif key not in defaults or value != defaults[key]:
                self.lack(f"the attribute {key} of {operator.name}", where)
        if combination := operator.lacks(attributes):
            self.lack(f"{operator.name} {combination}", where)
        return attributes

    def attribute(self, proto: AttributeProto, opset: int, place: Place, where: str) -> Any:
        if proto.ref_attr_name:
            raise ModelError(f"{where}: its attribute {proto.name} refers to a function's")
        if proto.type == proto.GRAPH:
            return self.graph(proto.g, opset, place)
        if proto.type == proto.TENSOR:
            return self.array(proto.t, where)
        if proto.type == proto.INT and proto.name in _TYPE_ATTRIBUTES:
            return self.dtype(proto.i, where)
        return _plain(proto)


def _plain(proto: AttributeProto) -> Any:
    """A number, a string, or a list of either."""
    value = helper.get_attribute_value(proto)
    if proto.type == proto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if proto.type == proto.STRING else value


def _trimmed(names: Iterable[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _numbered(names: list[str], letter: str) -> list[str]:
    return [name and f"{letter}{k}" for k, name in enumerate(names)]


def _define(place: Place, names: Iterable[str], where: str) -> None:
    for name in filter(None, names):
        if name in place.names.maps[0] or not isinstance(name, str):
            raise ModelError(f"{where}: {name!r} is defined twice, or is not text")
        place.names[name] = None


def _check_defined(place: Place, names: Iterable[str], where: str) -> None:
    for name in names:
        if name not in place.names:
            raise ModelError(f"{where} uses {name!r}, which nothing before it defines")


def _constant(node: Node) -> Array:
    if len(node.attributes) != 1:
        raise ModelError(f"{node.label} must have one value")
    array: Array = node.op.function(**node.attributes)
    return array


class Schema(NamedTuple):
    """What the standard says of an op, in Python's own types, which are quicker to ask."""

    inputs: range  # how many it may have
    outputs: range
    needed: list[int]  # the inputs that cannot be left out
    attributes: dict[str, int]  # the type of each
    required: list[str]
    defaults: dict[str, Any]
    has_body: bool


@functools.lru_cache(maxsize=4096)
def _schema(name: str, opset: int) -> Schema | None:
    if not isinstance(name, str) or opset < 1 or not onnx.defs.has(name, opset):
        return None
    schema = onnx.defs.get_schema(name, opset)
    attributes, single = schema.attributes, OpSchema.FormalParameterOption.Single
    defaults = {k: _plain(x.default_value) for k, x in attributes.items() if x.default_value.type}
    return Schema(
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        [k for k, x in enumerate(schema.inputs) if x.option == single],
        {key: int(x.type) for key, x in attributes.items()},  # type: ignore[call-overload]
        [key for key, x in attributes.items() if x.required],
        {key: DTYPES.get(x) if key in _TYPE_ATTRIBUTES else x for key, x in defaults.items()},
        functions.has_body(schema) and name not in NOT_EXPANDED,
    )


@functools.lru_cache(maxsize=4096)
def _alike(name: str, opset: int, count: int) -> list[tuple[int, int]]:
    """The pairs of inputs that share a type variable."""
    formal = list(onnx.defs.get_schema(name, opset).inputs)
    formal, first = (formal + formal[-1:] * count)[:count], dict[str, int]()
    pairs = [(first.setdefault(x.type_str, k), k) for k, x in enumerate(formal) if x.is_homogeneous]
    return [(j, k) for j, k in pairs if j != k]


def _check_form(proto: NodeProto, schema: Schema, label: str) -> None:
    inputs, outputs = len(proto.input), len(proto.output)
    if inputs not in schema.inputs or outputs not in schema.outputs:
        raise ModelError(f"{label} cannot have {inputs} inputs and {outputs} outputs")
    for k in schema.needed:
        if not "".join(proto.input[k : k + 1]):
            raise ModelError(f"{label} lacks its input {k}")
    given = {x.name: x.type for x in proto.attribute}
    for key in schema.required:
        if key not in given:
            raise ModelError(f"{label} lacks its attribute {key}")
    for key, kind in given.items():
        if kind != schema.attributes.get(key, kind) or not kind:
            raise ModelError(f"{label}: its attribute {key} has the wrong type")


def _operator(name: str) -> Operator:
    operator = find(name, 1)
    assert operator is not None
    return operator


@op("a function")
def _call(*inputs: Any, body: Graph, scope: Scope) -> tuple[Any, ...]:
    left_out = [None] * (len(body.inputs) - len(inputs))
    return tuple(scope.run(body, [*inputs, *left_out]))


@op("a function of the standard")
def _call_standard(*inputs: Any, expand: Callable[[Types], Graph], scope: Scope) -> tuple[Any, ...]:
    """Its body may depend on its inputs' types, so it is read only when they are known."""
    types = [(dtype_of(x), x.shape) if isinstance(x, Tensor | np.ndarray) else None for x in inputs]
    return _call(*inputs, body=expand(tuple(types)), scope=scope)


@functools.lru_cache(maxsize=512)
def _expansion(text: bytes, opset: int, types: Types) -> Graph:
    call, reader = NodeProto.FromString(text), Reader()
    protos = [
        helper.make_tensor_type_proto(CODES[x[0]], x[1]) if x else onnx.TypeProto() for x in types
    ]
    function = functions.body_of(call, opset, protos)
    graph = reader.graph(functions.as_graph(function, call), _opset_of(function.opset_import))
    reader.finish()
    return graph

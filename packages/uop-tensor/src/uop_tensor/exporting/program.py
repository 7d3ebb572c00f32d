"""From a function and example inputs to a graph, and a port for each of its buffers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from uop_ir import Graph, Port
from uop_tensor.engine.executable import graph_of
from uop_tensor.engine.handle import state, value_of
from uop_tensor.engine.jit.captures import Reach
from uop_tensor.engine.jit.guards import MISSING
from uop_tensor.engine.jit.trees import map_leaves
from uop_tensor.engine.jit.watch import Watcher
from uop_tensor.engine.run import array_of
from uop_tensor.engine.value import Value, Walk
from uop_tensor.errors import ExportError
from uop_tensor.exporting.host import StandaloneTrace
from uop_tensor.exporting.names import leaves, parameter_names, paths
from uop_tensor.internal import adopt, peek
from uop_tensor.tensor import Tensor

Program = tuple[Graph, list[Port]]


class Record(NamedTuple):
    """A trace, with a port for each of its `operands` and then for each of its roots.

    An operand that is a weight has an owner, the same in every trace, unless it is a constant.
    """

    walk: Walk
    operands: list[Value]
    ports: list[Port]
    owners: list[Hashable]


def program_of(function: Callable[..., Any], examples: Sequence[Any]) -> Program:
    if state.symbolic:
        raise ExportError("export: call it outside the jitted function")
    first, second = (Watcher((type(x).__name__, x) for x in examples) for _ in range(2))
    program = _program(function, examples, first)
    # Python state that changes on the first call alone, as a cache does, may make no difference.
    if changed := first.changes():
        again = _program(function, examples, second)
        if second.changes() or not _are_alike(program, again):
            _put_back(second, first)
            raise ExportError(
                f"export: the function reads and changes {', '.join(dict.fromkeys(changed))}, "
                "which is Python state that C cannot follow. Keep it in a Tensor, and assign() it"
            )
    return program


def expecting(ports: list[Port], result: Any) -> list[Port]:
    """The ports, with the arrays or tensors of `result` as the outputs' data."""
    arrays = [np.asarray(x) for _, x in leaves(result, "") if x is not None]
    outputs = [port for port in ports if port.role == "output"]
    wanted, given = (
        [(p.dtype.numpy, p.shape) for p in outputs],
        [(x.dtype, x.shape) for x in arrays],
    )
    if given != wanted:
        raise ExportError(f"export: the function gives {wanted}, but `expected` has {given}")
    data = dict(zip(outputs, arrays, strict=True))
    return [replace(port, data=data[port]) if port in data else port for port in ports]


def _are_alike(one: Program, other: Program) -> bool:
    def data(ports: list[Port]) -> list[bytes]:
        return [port.data.tobytes() for port in ports if port.data is not None]

    return one[0].roots == other[0].roots and data(one[1]) == data(other[1])


def _put_back(*watchers: Watcher) -> None:
    """Undo what the traces stored, so that a count of steps does not include them."""
    for watcher in watchers:
        for place in watcher.reads.places.values():
            if place.first is not MISSING and place.now() is not place.first:
                place.put(place.first)


def _program(function: Callable[..., Any], examples: Sequence[Any], watcher: Watcher) -> Program:
    record = record_of(function, examples, watcher)
    return graph_of(record.walk, record.operands), record.ports


def arguments_of(
    function: Callable[..., Any], examples: Sequence[Any]
) -> tuple[list[Any], list[tuple[str, Tensor]]]:
    """Copies of the examples, and the tensors in those, with their names."""
    args = [map_leaves(x, _fresh) for x in examples]
    named = zip(parameter_names(function, len(args)), args, strict=True)
    found = (entry for name, arg in named for entry in leaves(arg, name))
    return args, [(name, x) for name, x in found if isinstance(x, Tensor)]


def record_of(
    function: Callable[..., Any], examples: Sequence[Any], watcher: Watcher | None = None
) -> Record:
    args, inputs = arguments_of(function, examples)
    roots, run = [function, *args], partial(watcher.run, function) if watcher else function
    trace, results = _trace(run, args, [x for _, x in inputs])
    reach = Reach(roots)
    _check_repeatable(trace, reach)

    names = paths(reach, roots)
    for variable, tensor in trace.lifted.values():
        names[id(tensor)] = f"{names.get(id(variable.owner), '')}.{variable.attribute}"
    updated = [x for x in trace.outsiders if x.assigned]
    values = [*(value for _, value in results), *(x.stand_in._value for x in updated)]
    checked = [x for x in dict.fromkeys(trace.wanted) if x not in values]
    if not results and not updated:
        raise ExportError("export: the function returns no tensor, and changes none")
    walk = Walk([*values, *checked])

    lifted = {id(tensor): key for key, (_, tensor) in trace.lifted.items()}
    given: dict[Value, Port] = {}
    owners: dict[Value, Hashable] = {}
    for x in trace.outsiders:
        if x.position < len(inputs):
            name = inputs[x.position][0]
            given[x.placeholder] = Port("input", name, *x.placeholder.type, peek(x.tensor))
        elif x.assigned or x.placeholder in walk.inputs:
            name = names.get(id(x.tensor)) or "weight"
            owners[x.placeholder] = lifted.get(id(x.tensor), id(x.tensor))
            given[x.placeholder] = Port("weight", name, *x.placeholder.type, peek(x.tensor))
    for value in walk.inputs:
        if value not in given:
            given[value] = Port("weight", "constant", *value.type, array_of(value))
    ports = [
        *given.values(),
        *(Port("output", name, *value.type) for name, value in results),
        *(Port("hidden", "", *x.placeholder.type, replaces=given[x.placeholder]) for x in updated),
        *(Port("hidden", "", *value.type) for value in checked),
    ]
    return Record(walk, list(given), ports, [*map(owners.get, given)])


def _fresh(x: Any) -> Any:
    """An example is only an example, even if it is given twice or is also a captured tensor."""
    if isinstance(x, Tensor):
        return adopt(np.array(peek(x)), x.requires_grad)
    return Tensor(x) if isinstance(x, np.ndarray | np.generic) else x


def _trace(
    function: Callable[..., Any], args: list[Any], inputs: list[Tensor]
) -> tuple[StandaloneTrace, list[tuple[str, Value]]]:
    trace, training = StandaloneTrace(), state.training
    state.trace, state.symbolic = trace, True
    try:
        stand_ins = {id(x): trace.admit(x).stand_in for x in inputs}
        result = function(*map_leaves(args, lambda x: stand_ins.get(id(x), x)))
        trace.finish()
        found = [(name, x) for name, x in leaves(result, "") if x is not None]
        for _, x in found:
            if not isinstance(x, Tensor):
                raise ExportError(
                    f"export: the function returns a {type(x).__name__}. Return tensors, alone or "
                    "in tuples, lists, dicts or dataclasses"
                )
        return trace, [(name, value_of(x)) for name, x in found]
    finally:
        state.trace, state.symbolic, state.training = None, False, training


def _check_repeatable(trace: StandaloneTrace, reach: Reach) -> None:
    """Refuse a function that needs MPI, or whose calls would differ in more than data."""
    if trace.exchanges:
        raise ExportError(
            "export: the function averages over the ranks of a World, and exported C has no MPI. "
            "Export the step without that call"
        )
    if any(x in reach for x in trace.own.values()):
        raise ExportError(
            "export: the function stores a new tensor outside itself, which C cannot repeat. "
            "Return the tensor, or assign() it to one that exists. If it is state that the first "
            "call makes, such as an optimizer's, call the function once before exporting it"
        )
    for x in trace.outsiders:
        if x.grad_read and (x.tensor._grad is not None or x.stand_in._grad is not None):
            raise ExportError(
                "export: the function uses gradients left from before the call. "
                "Start the step with opt.zero_grad()"
            )

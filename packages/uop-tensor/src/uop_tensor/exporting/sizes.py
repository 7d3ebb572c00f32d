"""Exporting a function for every size up to a bound.

The function is traced at each size, since nothing else shows what its Python does with that size.
Traces of one form share a padded graph, as in `engine/sizes`. What differs between them, be it a
number or a constant tensor, becomes a table among the weights, with a row for each trace.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uop_ir import Graph, Op, Port, Sizing, UOp, Variant, dtypes, substitute
from uop_tensor.engine.executable import lowered
from uop_tensor.engine.jit.trees import map_leaves
from uop_tensor.engine.sizes.form import Numbers, split_record
from uop_tensor.engine.sizes.graph import padded_graph
from uop_tensor.engine.sizes.padded import Room
from uop_tensor.engine.sizes.pattern import Pattern
from uop_tensor.engine.sizes.rules import NoRuleError
from uop_tensor.engine.value import Shape
from uop_tensor.errors import ExportError
from uop_tensor.exporting.declared import Size, axes_of
from uop_tensor.exporting.program import Record, arguments_of, record_of
from uop_tensor.internal import adopt

# Tracing more combinations of sizes would take a quarter of an hour for a small transformer.
MOST_CASES = 1 << 15
# Each variant has kernels of its own, so more would make C that is too long to compile.
MOST_VARIANTS = 32
LARGEST_TABLE = 256 << 20  # bytes, of a constant that differs from size to size


class _Case(NamedTuple):
    """What is kept of the trace at one combination of sizes. `constants` are by port."""

    number: int
    sizes: tuple[int, ...]
    numbers: Numbers
    constants: dict[int, NDArray[Any]]
    shapes: list[Shape]


def sized(
    function: Callable[..., Any],
    examples: Sequence[Any],
    example_ports: Sequence[Port],
    sizes: Mapping[str, Size],
) -> tuple[list[Port], Sizing]:
    """The ports that the caller sees, each at its largest, and the programs behind them."""
    args, inputs = arguments_of(function, examples)
    axes, example = axes_of(sizes, [(name, x.shape) for name, x in inputs])
    ranges = {name: size.values for name, size in sizes.items()}
    if (count := math.prod(map(len, ranges.values()))) > MOST_CASES:
        raise ExportError(
            f"export: the sizes have {count} combinations, and each is traced; the limit is "
            f"{MOST_CASES}. Lower a bound, or give a range with a step"
        )

    def trace(values: tuple[int, ...]) -> Record:
        blanks = {}
        for k, (_, x) in enumerate(inputs):
            shape = [values[axes[k, j]] if (k, j) in axes else n for j, n in enumerate(x.shape)]
            blanks[id(x)] = adopt(np.zeros(shape, x.dtype.numpy), x.requires_grad)
        try:
            return record_of(function, map_leaves(args, lambda x: blanks.get(id(x), x)))
        except (ValueError, IndexError) as error:
            raise ExportError(
                f"export: with {dict(zip(sizes, values, strict=True))} the function fails: "
                f"{error}. Declare only the sizes that it takes, as in Size(range(8, 65, 8), ...)"
            ) from error

    arguments = [port for port in example_ports if port.role in ("input", "output")]
    forms = _by_form(trace, list(itertools.product(*ranges.values())), arguments)
    cases = sorted(itertools.chain(*forms), key=lambda case: case.number)
    by_port = zip(arguments, zip(*(case.shapes for case in cases), strict=True), strict=True)
    shapes = {replace(port, shape=_largest(found)): found for port, found in by_port}
    writer = _VariantWriter(list(shapes), trace)
    for left in forms:
        while left:
            left = writer.add_variant(left)
    changing = {port: found for port, found in shapes.items() if len(set(found)) > 1}
    places = [writer.places[case.number] for case in cases]
    ports = [*shapes, *writer.weights.values()]
    return ports, Sizing(ranges, example, writer.variants, places, changing)


def _by_form(
    trace: Callable[[tuple[int, ...]], Record],
    combinations: list[tuple[int, ...]],
    arguments: Sequence[Port],
) -> list[list[_Case]]:
    """A case for each combination, with those of one form together, from the largest down."""
    forms: dict[Hashable, list[_Case]] = defaultdict(list)
    for number, sizes in reversed(list(enumerate(combinations))):
        record = trace(sizes)
        own = [port for port in record.ports if port.role in ("input", "output")]
        if [*map(_kind, own)] != [*map(_kind, arguments)]:
            raise ExportError(f"export: at the sizes {sizes} the function gives other results")
        form, numbers = split_record(record.walk, record.operands)
        replaced = tuple(
            port.replaces and record.ports.index(port.replaces) for port in record.ports
        )
        alike = forms[form, tuple(record.owners), replaced]
        constants = {}
        for k, (port, owner) in enumerate(zip(record.ports, record.owners, strict=False)):
            if port.role == "weight" and owner is None:
                constants[k] = data = np.asarray(port.data).reshape(port.shape)
                if alike and _is_corner(data, first := alike[0].constants[k]):
                    constants[k] = first[_corner(data)]  # a view, which takes no memory
        alike.append(_Case(number, sizes, numbers, constants, [port.shape for port in own]))
    return list(forms.values())


class _VariantWriter:
    """Collects the variants, the weights that they share, and the place of each case."""

    def __init__(self, arguments: list[Port], trace: Callable[[tuple[int, ...]], Record]) -> None:
        self.arguments, self.trace = arguments, trace
        self.variants: list[Variant] = []
        self.weights: dict[Hashable, Port] = {}
        self.places: dict[int, tuple[int, int]] = {}

    def add_variant(self, cases: list[_Case]) -> list[_Case]:
        """Serve the first of `cases`, and all that can share its graph. Gives the others."""
        record = self.trace(cases[0].sizes)
        inputs, outputs, table, served, why = _shared_graph(record, cases)
        if len(self.variants) == MOST_VARIANTS:
            raise ExportError(
                f"export: the sizes need more than {MOST_VARIANTS} different programs, since {why}."
                " Write a loop over a declared size with `scan`, or declare fewer sizes"
            )
        row = UOp.param(len(inputs), dtypes.i64)
        within = row.maximum(0).apply(Op.MIN, len(served) - 1)
        constants = {k: _constant(k, served, inputs[k].shape) for k in cases[0].constants}
        constants |= {} if table is None else {len(inputs) - 1: table}
        tables = {}
        for k, data in constants.items():
            if data.shape != (x := inputs[k]).shape:
                inputs[k] = UOp.param(k, x.dtype, data.shape)
                tables[x] = inputs[k].index(within)
        outputs = substitute(outputs, tables)
        shapes = [x.shape for x in (*inputs, row, *outputs)]
        graph = Graph.of([*inputs, row], outputs)
        self.places |= {case.number: (len(self.variants), k) for k, case in enumerate(served)}
        self.variants.append(Variant(graph, self._ports(record, constants, len(inputs)), shapes))
        return [case for case in cases if case.number not in self.places]

    def _ports(self, record: Record, constants: dict[int, NDArray[Any]], count: int) -> list[Port]:
        """The caller's ports in the place of the trace's own, and the row after `count` of them."""
        arguments, ours = iter(self.arguments), dict[Port, Port]()
        for port, owner in itertools.zip_longest(record.ports, record.owners):
            if port.role in ("input", "output"):
                ours[port] = next(arguments)
            elif owner is not None:
                ours[port] = self.weights.setdefault(owner, port)
            elif port.role == "hidden":
                replaces = port.replaces and ours[port.replaces]
                ours[port] = Port("hidden", "", port.dtype, port.shape, replaces=replaces)
        given = [
            self._stored(constants[k]) if k in constants else ours[record.ports[k]]
            for k in range(count)
        ]
        made = [ours[port] for port in record.ports[len(record.operands) :]]
        return [*given, Port("row", "", dtypes.i64, ()), *made]

    def _stored(self, data: NDArray[Any]) -> Port:
        port = Port("weight", "constant", dtypes.from_numpy(data.dtype), data.shape, data)
        return self.weights.setdefault((port.dtype, data.shape, data.tobytes()), port)


class _Shared(NamedTuple):
    """A graph, the cases that it serves, and `why` it serves no more. A padded graph's last input
    is a row of `table`."""

    inputs: list[UOp]
    outputs: list[UOp]
    table: NDArray[Any] | None
    served: list[_Case]
    why: str = "the function does other operations at other sizes"


def _shared_graph(record: Record, cases: list[_Case]) -> _Shared:
    same = [case for case in cases if np.array_equal(case.numbers, cases[0].numbers)]
    alone = _Shared(*lowered(record.walk, record.operands), None, same)
    if len(same) == len(cases):
        return alone
    # A case far from the first shows best which axes of a reshape belong together.
    other = cases[len(cases) * 3 // 5]
    pattern = functools.reduce(Pattern.widened, (c.numbers for c in cases), Pattern(other.numbers))
    table = np.array([pattern.values_in(case.numbers) for case in cases])
    most = table.max(0).tolist()
    row = UOp.param(len(record.operands), dtypes.i64, table.shape[1:])
    capacity: Callable[[Any], int] = lambda symbol: most[symbol.index]  # noqa: E731
    room = Room(row, table[0].tolist(), capacity, capacity, pattern.first_values)
    try:
        inputs, outputs = padded_graph(record.walk, record.operands, pattern.spelled_out(), room)
    except NoRuleError as error:
        return alone._replace(why=str(error))
    fits = [
        all(values[symbol.index] <= n for symbol, n in room.capacities.items())
        and room.assumptions_hold(values)
        for values in table.tolist()
    ]
    if not fits[0]:
        return alone
    results = [room.true_part(y) for y in outputs]
    served = list(itertools.compress(cases, fits))
    return _Shared([*(x.node for x in inputs), row], results, table[fits], served)


def _constant(k: int, cases: list[_Case], capacity: Shape) -> NDArray[Any]:
    """Constant `k`, padded: one array that suits all the cases, or else a row for each."""
    arrays = [case.constants[k] for case in cases]
    is_one = all(_is_corner(x, arrays[0]) for x in arrays)
    arrays = arrays[:1] if is_one else arrays
    if not is_one and len(arrays) * math.prod(capacity) * arrays[0].itemsize > LARGEST_TABLE:
        raise ExportError(
            f"export: the function makes a {capacity} tensor from Python data that differ at each "
            "size, too many to store. Compute it with Tensor operations, such as Tensor.arange"
        )
    rows = np.zeros((len(arrays), *capacity), arrays[0].dtype)
    for j, x in enumerate(arrays):
        rows[j, ...][_corner(x)] = x
    return rows[0, ...] if is_one else rows


def _corner(x: NDArray[Any]) -> tuple[Any, ...]:
    return (*map(slice, x.shape), ...)


def _is_corner(x: NDArray[Any], whole: NDArray[Any]) -> bool:
    part = whole[_corner(x)]
    return bool(part.shape == x.shape and part.tobytes() == x.tobytes())


def _largest(shapes: Sequence[Shape]) -> Shape:
    return tuple(max(sizes) for sizes in zip(*shapes, strict=True))


def _kind(port: Port) -> tuple[object, ...]:
    return port.role, port.name, port.dtype, len(port.shape)

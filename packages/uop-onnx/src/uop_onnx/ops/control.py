"""Branches and loops, and the sequences that a loop may gather its results in."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from uop_ir import DType, dtypes
from uop_onnx.graph import Graph, Port, Scope
from uop_onnx.ops.shapes import pieces
from uop_onnx.table import op
from uop_onnx.values import Array, Ints, Value, along, axis_of, number, tensor
from uop_tensor import JitError, Tensor, scan

# A loop of no more turns than this is written out, so that its turns may be fused or folded.
_MOST_UNROLLED = 4


@op("If", reads=True)
def branch(
    condition: Value, *, then_branch: Graph, else_branch: Graph, scope: Scope
) -> tuple[Any, ...]:
    try:
        holds = number(condition)
    except JitError:
        if not scope.eager:
            raise
        # The caller's own `jit` is tracing, and cannot wait for the condition. Both are computed.
        pairs = list(zip(scope.run(then_branch), scope.run(else_branch), strict=True))
        if any(isinstance(a, list) or a.shape != b.shape for a, b in pairs):
            raise
        return tuple(tensor(condition).reshape(()).where(tensor(a), tensor(b)) for a, b in pairs)
    return tuple(scope.run(then_branch if holds else else_branch))


Turn = Callable[[Scope, Sequence[Any], Sequence[Any]], tuple[list[Any], list[Any]]]


def _scanned(turn: Turn, scope: Scope, state: Sequence[Any], xs: list[Tensor]) -> Any:
    """The last state and the stacked results, with the body compiled once; or None if that cannot
    be, because a shape or a branch depends on the turn."""

    def body(carry: Sequence[Tensor], items: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        new, results = turn(replace(scope, eager=False), carry, items)
        return [*map(tensor, new)], [*map(tensor, results)]

    if len(xs[0]) > _MOST_UNROLLED:
        with contextlib.suppress(JitError, ValueError, TypeError):
            return scan(body, [*map(tensor, state)], xs)
    return None


def _stacked(rows: list[list[Any]], ports: Sequence[Port]) -> list[Tensor]:
    """Each turn's results, as a tensor for each port. After no turns, the port gives the shape."""
    if rows:
        return [Tensor.stack([*map(tensor, column)]) for column in zip(*rows, strict=True)]
    shapes = [[n if isinstance(n, int) else 0 for n in port.shape or ()] for port in ports]
    pairs = zip(shapes, ports, strict=True)
    return [Tensor.zeros(0, *shape, dtype=port.dtype or dtypes.f32) for shape, port in pairs]


@op("Loop", reads=True)
def loop(
    most: int | None = None, condition: Value | None = None, *state: Any, body: Graph, scope: Scope
) -> tuple[Any, ...]:
    """With no `condition`, the one that the body gives is not looked at."""
    kept, yes = 1 + len(state), np.array(True)

    def turn(
        scope: Scope, state: Sequence[Any], count: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        results = scope.run(body, [*count, yes, *state])
        if condition is not None and not number(results[0]):
            raise ValueError("the loop ends early")
        return results[1:kept], results[kept:]

    goes_on = condition is None or number(condition)
    is_counted = goes_on and most is not None and 0 < most < 2**31
    if is_counted and (done := _scanned(turn, scope, state, [Tensor.arange(most or 0).long()])):
        return *done[0], *done[1]
    rows: list[list[Any]] = []
    while goes_on and (most is None or len(rows) < most):
        results = scope.run(body, [np.array(len(rows), np.int64), yes, *state])
        if scope.eager:
            Tensor.realize_all(*(x for x in results if isinstance(x, Tensor)))
        goes_on, state = condition is None or number(results[0]), tuple(results[1:kept])
        rows.append(results[kept:])
    return *state, *_stacked(rows, body.outputs[kept:])


@op("Scan", since=9)
def scan_axes(
    *inputs: Value,
    body: Graph,
    scope: Scope,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> tuple[Any, ...]:
    def turn(
        scope: Scope, state: Sequence[Any], items: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        results = scope.run(body, [*state, *items])
        return results[:kept], results[kept:]

    def each(xs: Sequence[Any], axes: Ints | None, reverse: Ints | None) -> Any:
        return zip(map(tensor, xs), axes or [0] * len(xs), reverse or [0] * len(xs), strict=True)

    kept = len(inputs) - num_scan_inputs
    state: Sequence[Any] = inputs[:kept]
    given = each(inputs[kept:], scan_input_axes, scan_input_directions)
    xs = [(x.flip(axis) if reverse else x).movedim(axis, 0) for x, axis, reverse in given]
    if len({len(x) for x in xs}) != 1:
        raise ValueError(f"its sequences have the lengths {[len(x) for x in xs]}")
    if done := _scanned(turn, scope, state, xs):
        state, ys = done
    else:
        rows = []
        for k in range(len(xs[0])):
            state, row = turn(scope, state, [x[k] for x in xs])
            rows.append(row)
        ys = _stacked(rows, body.outputs[kept:])
    made = each(ys, scan_output_axes, scan_output_directions)
    return *state, *((y.flip(0) if reverse else y).movedim(0, axis) for y, axis, reverse in made)


# ---- A sequence is a list while tracing. It may be inside a model, but not an input or an output.


@op("SequenceEmpty")
def sequence_empty(*, dtype: DType | None = None) -> list[Value]:
    return []


@op("SequenceConstruct")
def sequence_construct(*xs: Value) -> list[Value]:
    return list(xs)


@op("SequenceLength")
def sequence_length(xs: list[Value]) -> Array:
    return np.array(len(xs), np.int64)


@op("SequenceAt")
def sequence_at(xs: list[Value], position: int) -> Value:
    return xs[position]


@op("SequenceInsert")
def sequence_insert(xs: list[Value], x: Value, position: int | None = None) -> list[Value]:
    k = len(xs) if position in (None, len(xs)) else axis_of(position or 0, len(xs))
    return [*xs[:k], x, *xs[k:]]


@op("SequenceErase")
def sequence_erase(xs: list[Value], position: int = -1) -> list[Value]:
    k = axis_of(position, len(xs))
    return xs[:k] + xs[k + 1 :]


@op("SplitToSequence")
def split_to_sequence(
    x: Value, split: Array | None = None, *, axis: int, keepdims: int
) -> list[Value]:
    n = x.shape[axis]
    if split is None and not keepdims:
        return [along(x, axis, k) for k in range(n)]
    if split is not None and split.ndim:
        return pieces(x, split.tolist(), axis)
    starts = [*range(0, n, 1 if split is None else int(split)), n]
    return pieces(x, [stop - start for start, stop in itertools.pairwise(starts)], axis)


@op("ConcatFromSequence")
def concat_from_sequence(xs: list[Value], *, axis: int, new_axis: int) -> Tensor:
    return (Tensor.stack if new_axis else Tensor.cat)([*map(tensor, xs)], axis)


# ---- Likewise an optional is its value, or None.


@op("Optional")
def optional(x: Any = None, *, type: object = None) -> Any:
    return x


@op("OptionalHasElement")
def optional_has_element(x: Any = None) -> Array:
    return np.array(x is not None)


@op("OptionalGetElement")
def optional_get_element(x: Any) -> Any:
    if x is None:
        raise ValueError("the optional is empty")
    return x

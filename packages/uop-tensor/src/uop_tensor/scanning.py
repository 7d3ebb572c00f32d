"""`scan`: a loop whose body is traced and compiled once.

The body runs on placeholders, under a trace like that of `jit`. So each tensor that it takes from
outside is found, and becomes an operand of the loop, through which a gradient can flow.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from uop_ir import Loop, UOp
from uop_tensor.engine.cache import StructureCache
from uop_tensor.engine.carried import note_carries
from uop_tensor.engine.handle import H, Handle, stand_in, state, unwatched, value_of, wrap
from uop_tensor.engine.jit.trace import Trace
from uop_tensor.engine.jit.trees import branches, map_leaves
from uop_tensor.engine.random import next_key
from uop_tensor.engine.record import outputs_of, record
from uop_tensor.engine.value import Recipe, Value, Walk
from uop_tensor.errors import JitError
from uop_tensor.ops.create import host_data
from uop_tensor.ops.sampling import new_keys
from uop_tensor.tensor import Tensor

Carry = TypeVar("Carry")

_recipes: StructureCache[Recipe] = StructureCache(256)


def scan(
    body: Callable[[Carry, Any], tuple[Carry, Any]],
    carry: Carry,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """Run `carry, y = body(carry, x)` for each row `x` of `xs`. Gives the last carry and the ys.

    `carry`, `xs` and `y` are tensors in any nesting of tuples, lists, dicts and dataclasses, or
    None. The ys are stacked along a new first axis. With `reverse` the rows are visited from the
    last to the first, and `ys[t]` still belongs to `xs[t]`. Without `xs`, give the `length`.

    The body runs once, on placeholders, so it can neither read a tensor's numbers nor assign to a
    tensor from outside. Gradients reach the carry, the xs and the tensors that it closes over.
    """
    carry, xs = _of_tensors(carry, "the carry"), _of_tensors(xs, "xs")
    starts, sequences = ([*map(value_of, _leaves(tree))] for tree in (carry, xs))
    steps = _length(sequences, length)
    carries = [_placeholder(*x.type) for x in starts]
    rows = [_placeholder(x.type[0], x.type[1][1:]) for x in sequences]

    trace, outside = _BodyTrace(), (state.trace, state.symbolic)
    try:
        state.trace, state.symbolic = trace, True
        result = body(_filled(carry, iter(carries)), _filled(xs, iter(rows)))
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"scan: the body must return a pair (carry, y), not {result!r:.80}")
        nexts = [*map(value_of, _matched(carry, _of_tensors(result[0], "the carry"), "carry"))]
        y = _of_tensors(result[1], "y")
        walk = Walk([*nexts, *map(value_of, _leaves(y))])
    except JitError as error:
        error.add_note("The body of a scan is traced once, as a function under `jit` is.")
        raise
    finally:
        state.trace, state.symbolic = outside
    trace.check_changed_nothing()

    constants = {x.placeholder: value_of(x.tensor) for x in trace.outsiders}
    for hole, read in trace.host:
        if read is next_key:  # each step draws other numbers
            rows.append(hole)
            sequences.append(value_of(new_keys(steps)))
        else:
            constants[hole] = value_of(host_data(read, hole.type[0]))
    recipe, others = unwatched(_recipe, walk, carries, rows, steps, bool(reverse))
    if not recipe.outputs:
        return carry, y
    operands = [*starts, *sequences, *(constants.get(x, x) for x in others)]
    outputs = outputs_of(loop := record(recipe, operands))
    note_carries(loop, outputs[: len(starts)])
    results = iter(outputs)
    return _filled(carry, results), _filled(y, results)


def _recipe(
    walk: Walk, carries: list[Value], rows: list[Value], steps: int, reverse: bool
) -> tuple[Recipe, list[Value]]:
    """The loop, over its starts, its sequences and the other values, which are given too."""
    own = dict.fromkeys([*carries, *rows])

    def build(operands: list[Value]) -> Recipe:
        loop, numbers = Loop(steps, reverse), itertools.count()
        nodes = {x: loop.carry(UOp.param(next(numbers), *x.type)) for x in carries}
        for x in rows:
            nodes[x] = loop.sequence(UOp.param(next(numbers), x.type[0], (steps, *x.type[1])))
        for x in operands:
            nodes[x] = nodes.get(x) or loop.constant(UOp.param(next(numbers), *x.type))
        params, values = list(loop.given.values()), walk.lower(nodes, detach=True)
        loop.nexts = dict(zip(loop.starts, values, strict=False))
        ys = loop.hoist(values[len(carries) :])
        loop.prune([*loop.starts, *ys])
        results = loop.close()
        return Recipe(params, [*map(results.last, loop.starts), *map(results.history, ys)])

    place = {x: k for k, x in enumerate(walk.inputs)}
    roles = tuple((x.type, place.get(x)) for x in own)
    stops = tuple([(x.tracked, x.leaf is None) for x in (*walk.inputs, *walk.edges)])
    recipe, operands = _recipes.find(walk, (roles, stops, len(carries), steps, reverse), build)
    return recipe, [x for x in operands if x not in own]


class _BodyTrace(Trace):
    """The trace of one step. Around it there may be that of `jit`, or of another scan."""

    def __init__(self) -> None:
        super().__init__()
        self.outer = state.trace
        if self.outer is not None:
            self.assume = self.outer.assume

    def stand_in(self, tensor: H) -> H:
        if id(tensor) not in self.own and self.outer is not None:
            try:
                state.trace = self.outer
                tensor = stand_in(tensor)
            finally:
                state.trace = self
        return super().stand_in(tensor)

    def check_changed_nothing(self) -> None:
        if any(x.assigned or x.grad_written for x in self.outsiders) or self.effects:
            raise JitError(
                "scan: the body assigns to a tensor from outside, or to its gradient, which would "
                "happen once and not in every step. Put what changes in the carry"
            )
        if self.exchanges:
            raise JitError("scan: the body cannot exchange tensors with other processes")


def _placeholder(dtype: Any, shape: tuple[int, ...]) -> Value:
    return Value((dtype, shape), tracked=dtype.is_float)


def _of_tensors(tree: Any, what: str) -> Any:
    """`tree`, with its numbers and arrays as tensors."""

    def convert(leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, Handle):
            return leaf
        if not isinstance(leaf, int | float | np.ndarray | np.generic):
            raise TypeError(f"scan: {what} holds a {type(leaf).__name__}, which is no tensor")
        return Tensor(leaf)

    return map_leaves(tree, convert)


def _leaves(tree: Any) -> list[Tensor]:
    found: list[Any] = []
    map_leaves(tree, found.append)
    return [leaf for leaf in found if leaf is not None]


def _filled(tree: Any, values: Iterator[Value]) -> Any:
    return map_leaves(tree, lambda leaf: None if leaf is None else wrap(next(values)))


def _length(sequences: list[Value], length: int | None) -> int:
    if any(not x.type[1] for x in sequences):
        raise ValueError("scan: xs holds a scalar, which has no rows")
    lengths = {x.type[1][0] for x in sequences}
    lengths |= set() if length is None else {operator.index(length)}
    if not lengths:
        raise ValueError("scan: there are no xs, so give the number of steps as `length`")
    if len(lengths) > 1 or min(lengths) < 0:
        raise ValueError(f"scan: expected one length of 0 or more, found {sorted(lengths)}")
    return lengths.pop()


def _matched(old: Any, new: Any, path: str) -> list[Tensor]:
    """The tensors of the `new` carry, in the order of the `old` one, which it must be like."""
    before, after = branches(old), branches(new)
    if before is not None and after is not None and before.keys() == after.keys():
        return [x for k in before for x in _matched(before[k], after[k], f"{path}[{k!r}]")]
    if before is not None or after is not None or _described(old) != _described(new):
        raise TypeError(
            f"scan: {path} starts as {_described(old)}, but the body returns {_described(new)}"
        )
    return [] if new is None else [new]


def _described(tree: Any) -> str:
    if (items := branches(tree)) is not None:
        return f"a {type(tree).__name__} of {list(items)}"
    return "None" if tree is None else f"{tree.dtype} of shape {tree.shape}"

"""A graph, split into its form and its numbers.

    x.sum(0) / 7, for x of shape (7, 3)      form: param, reduce, const, expand, fdiv
                                             numbers: 7 3,  3,  7.0,  3,  3

The numbers are each node's shape, each constant, and the amounts of each pad. Nothing is lost, so
two graphs with equal forms and equal numbers are equal. Whether a size is 0, 1 or more is part of
the form, since broadcasting and many shortcuts depend on that.

A loop's body is among the steps too, before the loop itself, whose shape is its number of rows.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uop_ir import DType, Loop, Op, Scalar, UOp, inline_calls, may_fault, toposort
from uop_tensor.engine.cache import Cache
from uop_tensor.engine.value import Recipe, Shape, Value, Walk, constant

Numbers = NDArray[np.int64]

LARGEST_REPEATED = 16  # steps

_CONST, _PARAM, _PAD, _GUARD, _CALL = Op.CONST, Op.PARAM, Op.PAD, Op.GUARD, Op.CALL
_REPEAT, _RESULTS = Op.REPEAT, {Op.LAST, Op.HISTORY}
_RISKY = {Op.DIV, Op.MOD, Op.SHL, Op.SHR, Op.CAST}  # asking every node would double the time
_RISKY |= {Op.SHRINK, Op.UPDATE, Op.INDEX, Op.GATHER, Op.SCATTER_ADD}
_FLOAT, _BITS = struct.Struct("d"), struct.Struct("q")


class Step(NamedTuple):
    """A node without its numbers. `src` are earlier steps, and `sizes` are 0, 1 or 2 for more."""

    op: Op
    src: tuple[int, ...]
    arg: Any
    dtype: DType
    sizes: tuple[int, ...]
    may_fault: bool


class Variable(NamedTuple):
    """The `arg` of a param that belongs to a loop's body: which of the loop's operands it is."""

    position: int


class Form:
    """A recipe's steps, of which the first few are its params. Equal forms are one object."""

    __slots__ = ("outputs", "params", "steps")

    def __init__(self, steps: Sequence[Step], params: int, outputs: Sequence[int]) -> None:
        self.steps, self.params, self.outputs = list(map(Step._make, steps)), params, outputs


class Split(NamedTuple):
    """A form with its numbers."""

    form: Form
    numbers: Numbers


_forms: Cache[Form] = Cache(4096)


def bits_of(number: Scalar, dtype: DType) -> int:
    """A constant as one of the numbers."""
    return _BITS.unpack(_FLOAT.pack(number))[0] if dtype.is_float else int(number)


def number_from(bits: int, dtype: DType) -> Scalar:
    return _FLOAT.unpack(_BITS.pack(bits))[0] if dtype.is_float else bits


def split(recipe: Recipe) -> Split:
    """The recipe's form and numbers. They are found once."""
    if recipe.split is None:
        recipe.split = _split(recipe.params, recipe.outputs)
    found: Split = recipe.split
    return found


def _split(params: Sequence[UOp], outputs: Sequence[UOp]) -> Split:
    scope = _Scope([], [])
    results = scope.steps_for([*params, *outputs])[len(params) :]
    key = tuple(scope.steps), len(params), results
    form = _forms.get(key) or _forms.put(key, Form(*key))
    return Split(form, np.array(scope.numbers, np.int64))


class _Scope:
    """Adds the nodes of a recipe, or of a loop's body in it, to the `steps` and `numbers`."""

    def __init__(self, steps: list[Any], numbers: list[int]) -> None:
        self.steps, self.numbers = steps, numbers
        self.places: dict[UOp, int] = {}
        self.bodies: dict[UOp, _Scope] = {}

    def steps_for(self, roots: Sequence[UOp]) -> tuple[int, ...]:
        nodes, places = toposort(roots), self.places
        if _CALL in {node.op for node in nodes}:
            return self.steps_for(inline_calls(roots))
        # Two constants are one node when their sizes happen to be equal, which must not change the
        # form. So a small graph of constants is written out again at each of its uses.
        repeated: dict[UOp, int] = {}  # the number of steps in each
        for node in nodes:
            count = 1 + sum([repeated.get(x, LARGEST_REPEATED) for x in node.src])
            if count <= LARGEST_REPEATED and node.op is not _PARAM and node.op is not _REPEAT:
                repeated[node] = count
            elif node not in places:
                places[node] = self._write(node)
        return tuple([places[x] if x in places else self._write(x) for x in roots])

    def _write(self, node: UOp) -> int:
        op, arg, shape, places = node.op, node.arg, node.shape, self.places
        src = tuple([places[x] if x in places else self._write(x) for x in node.src])
        own: Sequence[int] = ()
        if op is _CONST:
            own, arg = [bits_of(arg, node.dtype)], None
        elif op is _PAD:
            own, arg = [amount for pair in arg for amount in pair], None
        elif op is _GUARD:
            arg = arg.kind  # its message may name a size
        elif op is _REPEAT:
            src += self._body_of(node)
            shape, arg = (arg.steps,), (arg.reverse, len(arg.nexts), arg.sequences)
        elif op in _RESULTS:
            src, arg = src + self.bodies[node.src[0]].steps_for([arg]), None
        step = self._add(op, src, arg, node.dtype, shape, op in _RISKY and may_fault(node))
        self.numbers.extend(own)
        return step

    def _body_of(self, repeat: UOp) -> tuple[int, ...]:
        """The steps for a loop's variables, and then for the next values of its carries."""
        loop, body = Loop.of(repeat), _Scope(self.steps, self.numbers)
        for k, x in enumerate(loop.given):
            body.places[x] = self._add(_PARAM, (), Variable(k), x.dtype, x.shape, False)
        self.bodies[repeat] = body
        return body.steps_for([*loop.given, *loop.nexts.values()])

    def _add(
        self, op: Op, src: tuple[int, ...], arg: Any, dtype: DType, shape: Shape, risky: bool
    ) -> int:
        self.numbers.extend(shape)
        self.steps.append((op, src, arg, dtype, tuple([n if n < 2 else 2 for n in shape]), risky))
        return len(self.steps) - 1


def split_record(walk: Walk, operands: Sequence[Value]) -> tuple[Hashable, Numbers]:
    """A whole record's form and numbers. Those of its `operands` come first.

    `graph.padded_graph` reads the numbers in this same order.
    """
    given = {x: k for k, x in enumerate(operands)}
    constants = [x for x in walk.numbers if x not in given]
    first = [n for x in operands for n in x.type[1]]
    first += [bits_of(constant(x).arg, x.type[0]) for x in constants]
    kinds: list[Any] = [tuple([given.get(x) for x in walk.numbers])]
    parts = [np.array(first, np.int64)]
    for kind in walk.key[0]:
        if isinstance(kind, Recipe):
            kind, numbers = kind.split or split(kind)
            parts.append(numbers)
        elif type(kind) is tuple:
            kind = kind[0], tuple([n if n < 2 else 2 for n in kind[1]])
        kinds.append(kind)
    return (tuple(kinds), walk.key[1]), np.concatenate(parts)

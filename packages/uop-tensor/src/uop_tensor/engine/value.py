"""The record of a lazy computation, and its translation into a `UOp` graph.

A tensor operation stands for many nodes, and a training loop asks for the same ones every step.
So each operation is built once, as a `Recipe` over placeholders, and using it only records a
`Value`: a recipe and its operands. The nodes are put together when no compiled plan fits.

    (x @ w).relu()    records    Value(relu, Value(matmul, x, w))
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from uop_ir import DType, Op, Origin, Origins, Scalar, UOp, substitute, toposort
from uop_tensor.engine.memory import Block, scalar_block

Shape = tuple[int, ...]
Type = tuple[DType, Shape]

_UNNOTED = Origin("an op whose line was not noted")


class Recipe:
    """The graphs `outputs`, over `params`. Recipes are cached, so they compare by identity.

    `origin` is the line that uses it, if that was noted. One that stands for many operations, as
    a gradient does, has the origins of its nodes in `inner`.
    """

    __slots__ = ("differentiable", "inner", "origin", "outputs", "params", "split", "types")

    def __init__(
        self, params: Sequence[UOp], outputs: Sequence[UOp], inner: Origins | None = None
    ) -> None:
        self.origin, self.inner = _UNNOTED, inner
        self.split: Any = None  # its form and its numbers, once `sizes` has asked for them
        self.params, self.outputs = tuple(params), tuple(outputs)
        self.types = [(y.dtype, y.shape) for y in outputs]
        self.differentiable = [y.dtype.is_float and y.op is not Op.DETACH for y in outputs]

    def bind(self, operands: Sequence[UOp]) -> list[UOp]:
        given = dict(zip(self.params, operands, strict=True))
        if (origins := Origins.current()) is None:
            return substitute(self.outputs, given)
        nodes = toposort(self.outputs)
        with Origins().following():  # here, a param does not mean what it does outside
            bound = dict(zip(nodes, substitute(nodes, given), strict=True))
        inner = self.inner or Origins()
        for node in nodes:
            if node.src:
                origins.setdefault(bound[node], inner.get(node) or self.origin)
        return [bound[y] for y in self.outputs]


class Leaf:
    """The mark on a parameter's present value. `assign` retires it and makes a new one."""

    __slots__ = ("owner", "readers", "retired")

    def __init__(self, owner: Any) -> None:
        self.owner: Callable[[], Any] = weakref.ref(owner)  # the tensor
        self.retired = False
        self.readers: set[weakref.ref[Value]] | None = None  # realized values with it in their past

    @property
    def is_current(self) -> bool:
        return not self.retired and self.owner() is not None

    def release_readers(self) -> None:
        """Once this is retired, drop each history that no gradient can be asked of any more."""
        for reader in list(self.readers or ()):
            if (value := reader()) and not any(leaf.is_current for leaf in value.reaches):
                value.forget_history()
        self.readers = None


class Value:
    """One of five things:

        a recipe applied     `op` is the recipe and `src` its operands
        one of its outputs   `op` is the position and `src` holds the application
        data                 `block` holds it. Either of the above becomes data when it is realized
        a Python number      `number`
        a placeholder        none of these, while a function is traced

    A `tracked` value is a parameter's, with a `leaf`, or was computed from one outside `no_grad`.
    It keeps its `src` when realized, for as long as one of the leaves that it `reaches` is current.

    `depth` is the length of the longest lazy chain that ends here, and `turns` is the number of
    turns of the user's loop in which such a chain grew. `made_at` is the thread's clock when this
    value was recorded. `record` explains what the three are for. Data has no turns, or one if it
    was stored as a loop's state: see `carried`.
    """

    __slots__ = (
        *("__weakref__", "block", "depth", "leaf", "number"),
        *("made_at", "op", "reaches", "src", "tracked", "turns", "type"),
    )

    def __init__(
        self,
        type: Type,
        op: Recipe | int | None = None,
        src: tuple[Value, ...] = (),
        tracked: bool = False,
        depth: int = 0,
        block: Block | None = None,
    ) -> None:
        self.type, self.op, self.src = type, op, src
        self.tracked, self.depth, self.block = tracked, depth, block
        self.turns = self.made_at = 0
        self.number: Scalar | None = None
        self.leaf: Leaf | None = None
        self.reaches: Sequence[Leaf] = ()

    def alias(self) -> Value:
        """An equal value, through which no gradient flows."""
        if self.block is not None:
            return Value(self.type, block=self.block)
        return self.part(0, self.type, False)

    def part(self, k: int, type: Type, tracked: bool) -> Value:
        """This value's output number `k`."""
        part = Value(type, k, (self,), tracked, self.depth + 1)
        part.turns, part.made_at = self.turns, self.made_at
        return part

    def become_data(self) -> None:
        """Stop being a Python number."""
        if (number := self.number) is not None:
            self.block, self.number = scalar_block(number, self.type[0]), None

    def fill(self, block: Block) -> None:
        """Become data. Everything already recorded on top of this value now starts from it."""
        if self.block is None:  # else another thread was first, and may be reading its block
            self.block = block
        self.depth = self.turns = 0

    def trim_history(self, known: dict[tuple[Value, ...], list[Leaf]] | None = None) -> None:
        """Once filled, keep `src` only if a gradient could still be asked of it.

        `known` has the current leaves behind some operands, and gains those behind these.
        """
        if self.leaf is not None or not self.tracked:
            self.src = ()
            return
        known = {} if known is None else known
        if self.src not in known:
            known[self.src] = self._current_leaves()
        self.reaches = known[self.src]
        for leaf in self.reaches:
            readers = leaf.readers = leaf.readers or set()
            readers.add(weakref.ref(self, readers.discard))
        # A scaled parameter, whose original nobody holds, may yet take its place: see `nn.weights`.
        if not self.reaches and not any(x.leaf and not x.leaf.retired for x in self.src):
            self.forget_history()

    def forget_history(self) -> None:
        self.tracked, self.src, self.reaches = False, (), ()

    def _current_leaves(self) -> list[Leaf]:
        leaves: set[Leaf] = set()
        seen, todo = {self}, [self]
        for value in todo:
            if value.leaf is not None:
                leaves.add(value.leaf)
            elif value.reaches:
                leaves.update(value.reaches)
            else:
                for x in value.src:
                    if x.tracked and x not in seen:
                        seen.add(x)
                        todo.append(x)
        return [leaf for leaf in leaves if leaf.is_current]


def trim_histories(values: Sequence[Value]) -> None:
    """The outputs of one recipe, such as all of a step's gradients, share one search for leaves."""
    known: dict[tuple[Value, ...], list[Leaf]] = {}
    for value in values:
        value.trim_history(known)


def number_value(number: Scalar, dtype: DType) -> Value:
    value = Value((dtype, ()))
    value.number = number
    return value


def is_known(value: Value) -> bool:
    """Where a computation starts: at data, a number or a placeholder."""
    return value.block is not None or value.op is None


class Walk:
    """The record between `roots` and the values at which `stops` is true.

    Two walks with equal `key` differ only in the data of their `inputs` and in their `numbers`.
    """

    __slots__ = ("edges", "inputs", "key", "numbers", "roots")

    def __init__(
        self, roots: Sequence[Value], stops: Callable[[Value], bool] | None = None
    ) -> None:
        """By default it stops where `is_known`."""
        edges: dict[Value, tuple[Value, ...]] = {}
        inputs: list[Value] = []
        numbers: list[Value] = []
        # The key says what each value is, in the order of meeting, and which one each mention is.
        place: dict[Value, int] = {}
        kinds: list[Any] = []
        mentions = list(roots)
        for value in mentions:
            if value in place:
                continue
            place[value] = len(kinds)
            src = value.src  # read first: another thread may be realizing this value
            if value.number is not None:
                numbers.append(value)
                kinds.append(value.type[0])
            elif stops(value) if stops else value.block is not None or value.op is None:
                inputs.append(value)
                kinds.append(value.type)
            else:
                edges[value] = src
                kinds.append(value.op)
                mentions += src
        self.roots, self.key = roots, (tuple(kinds), tuple(map(place.__getitem__, mentions)))
        self.edges, self.inputs, self.numbers = edges, inputs, numbers

    def in_order(self) -> list[Value]:
        """Each value, after its operands."""
        sort: Any = toposort
        values: list[Value] = sort(self.roots, lambda x: self.edges.get(x, ()))
        return values

    def without_data(self, operands: Sequence[Value]) -> tuple[Walk, list[Value]]:
        """An equal walk that keeps no tensor's memory alive, and its likes of `operands`."""
        twins = {x: Value(x.type) for x in (*self.inputs, *self.numbers)}
        for x in self.numbers:
            twins[x].number = x.number
        twins |= {x: Value(x.type, x.op) for x in self.edges}
        for x, src in self.edges.items():
            twins[x].src = tuple([twins[operand] for operand in src])
        return Walk([twins[x] for x in self.roots]), [twins[x] for x in operands]

    def lower(self, given: Mapping[Value, UOp], *, detach: bool = False) -> list[UOp]:
        """The roots as graphs, over the nodes `given` for the inputs and perhaps some numbers.

        With `detach`, the graph marks each place where the record stops a gradient.
        """
        nodes = {x: [constant(x)] for x in self.numbers} | {x: [u] for x, u in given.items()}
        for value in self.in_order():
            if value in nodes:
                continue
            src = self.edges[value]
            if isinstance(value.op, Recipe):
                found = value.op.bind([nodes[x][0] for x in src])
            else:
                found = [nodes[src[0]][value.op or 0]]
            if detach and (value.leaf or not value.tracked) and any(x.tracked for x in src):
                found = [detached(y) for y in found]
            nodes[value] = found
        return [nodes[root][0] for root in self.roots]


def constant(value: Value) -> UOp:
    assert value.number is not None
    return UOp.const(value.number, value.type[0])


def detached(x: UOp) -> UOp:
    return UOp(Op.DETACH, (x,)) if x.dtype.is_float and x.op is not Op.DETACH else x


def params_for(values: Sequence[Value]) -> dict[Value, UOp]:
    return {x: UOp.param(k, *x.type) for k, x in enumerate(values)}

"""A finished trace as a compiled step: what to feed it, and where its results go."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from uop_ir import DType
from uop_tensor.engine import random
from uop_tensor.engine.handle import Handle, point, state, wrap
from uop_tensor.engine.jit.captures import Routes
from uop_tensor.engine.jit.exchange import Segments
from uop_tensor.engine.jit.trace import Outsider, Trace
from uop_tensor.engine.memory import Block
from uop_tensor.engine.realize import end_step, realize
from uop_tensor.engine.run import Step, array_of, find_step
from uop_tensor.engine.value import Recipe, Value, Walk, params_for
from uop_tensor.errors import JitError

if TYPE_CHECKING:
    from uop_ir import Settings
    from uop_tensor.tensor import Tensor


class Slot(NamedTuple):
    """Stands in a result for the k-th of its tensors."""

    k: int


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples, lists, dicts and dataclasses, with each leaf changed."""
    kind: Any = type(tree)
    if kind is Slot or isinstance(tree, Handle):
        return change(tree)
    if isinstance(tree, tuple | list):
        items = [map_leaves(x, change) for x in tree]
        return kind(*items) if hasattr(tree, "_fields") else kind(items)
    if isinstance(tree, dict):
        copy = tree.copy()
        copy.update({key: map_leaves(x, change) for key, x in tree.items()})
        return copy
    if hasattr(kind, "__dataclass_fields__"):
        copy = object.__new__(kind)
        for name in (field.name for field in dataclasses.fields(kind)):
            object.__setattr__(copy, name, map_leaves(getattr(tree, name), change))
        return copy
    return change(tree)


def status(value: Value) -> int:
    """0 for a plain value, 1 for one with a history, 2 for a parameter's."""
    return 2 if value.leaf is not None else value.tracked


class Replay:
    """Outsiders are numbered as in the trace: the arguments, then the others as they were met.

    The plan's inputs are some of those, host data, and constants. Its outputs are the results, the
    new values of what was assigned, and the gradients that may still be needed.
    """

    def __init__(
        self, trace: Trace, arguments: int, result: Any, escaped: list[Tensor], settings: Settings
    ) -> None:
        returned: dict[int, Tensor] = {}

        def slot(leaf: Any) -> Any:
            if not isinstance(leaf, Handle):
                return leaf
            returned.setdefault(id(leaf), trace.stand_in(leaf))  # type: ignore[arg-type]
            return Slot(list(returned).index(id(leaf)))

        self.shape_of_result = map_leaves(result, slot)
        outsiders = trace.outsiders
        self._note_outsiders(trace, arguments)
        roots: dict[Value, int] = {}

        def output(value: Value) -> int:
            return roots.setdefault(value, len(roots))

        self.assigned = [
            (x.position, output(x.stand_in._value), x.stand_in._value.leaf is not None)
            for x in outsiders
            if x.assigned
        ]
        self.grads = [
            (x.position, None if (grad := _grad_to_keep(x)) is None else output(grad._value))
            for x in outsiders
            if x.grad_written
        ]
        self.results = [output(x._value) for x in returned.values()]
        self.escaped = [(x, output(x._value)) for x in escaped]
        for value in trace.wanted:
            if value.block is None and value.op is not None:
                output(value)
        self.types = [x.type for x in roots]
        self.walk = walk = Walk([*roots, *(x for made in trace.exchanges for x in made.sent)])
        self.step: Step | Segments | None
        if trace.exchanges:
            self.step = Segments(walk, list(roots), trace.exchanges, settings)
            self.operands = self.step.operands
        else:
            self.step, self.operands = find_step(walk, settings) if roots else (None, [])
        # Each operand's place in the list of the outsiders' values, host data and constants.
        given = [*(x.placeholder for x in outsiders), *(value for value, _ in trace.host)]
        place = {value: k for k, value in enumerate(given)}
        fixed = [x for x in self.operands if x not in place]
        self.constants = [Value(x.type, block=x.block or Block(array_of(x))) for x in fixed]
        place |= {value: len(given) + k for k, value in enumerate(fixed)}
        self.feed = [place[x] for x in self.operands]
        self.host: list[tuple[Callable[[], Any], DType]] = [(f, x.type[0]) for x, f in trace.host]
        self.effects = trace.effects
        self.routes = Routes([], [])
        self._note_history([x._value for x in returned.values()], outsiders, place)

    def _note_outsiders(self, trace: Trace, arguments: int) -> None:
        outsiders = trace.outsiders
        self.others = [
            x.grad_of.position if x.grad_of else weakref.ref(x.tensor)
            for x in outsiders[arguments:]
        ]
        found = [x for x in outsiders[arguments:] if not x.grad_of]
        self.statuses = [(x.position, status(x.tensor._value)) for x in found]
        self.captured_ids = frozenset(id(x.tensor) for x in found)
        self.also_captured = [
            (k, weakref.ref(outsiders[k].tensor)) for k in trace.captured if k < arguments
        ]
        self.had_grad = [(x.position, x.tensor._grad is not None) for x in outsiders if x.grad_read]

    def _note_history(
        self, returned: list[Value], outsiders: list[Outsider], place: dict[Value, int]
    ) -> None:
        """A result that rests on parameters which the step leaves alone stays differentiable."""
        self.history: dict[int, tuple[Recipe, list[int]]] = {}
        moved = {x.placeholder for x in outsiders if x.assigned}
        for k, value in enumerate(returned):
            if value.tracked:
                walk = Walk([value])
                if any(x.tracked and x not in moved for x in walk.inputs):
                    if any(x not in place for x in walk.inputs):
                        raise JitError("jit: detach() a result that rests on other ranks' data")
                    params = params_for(walk.inputs)
                    recipe = Recipe(list(params.values()), walk.lower(params, detach=True))
                    self.history[k] = recipe, [place[x] for x in walk.inputs]

    def outsiders_for(self, arguments: list[Tensor]) -> list[Tensor] | None:
        """The tensors that this call would touch, or None if the trace does not hold for it."""
        if not self.routes.hold() or not self.captured_ids.isdisjoint(map(id, arguments)):
            return None
        tensors = arguments.copy()
        for source in self.others:
            tensor = tensors[source]._grad if isinstance(source, int) else source()
            if tensor is None:
                return None
            tensors.append(tensor)
        for k, then in self.statuses:
            if status(tensors[k]._value) != then:
                return None
        for k, had in self.had_grad:
            if (tensors[k]._grad is not None) != had:
                return None
        for k, same in self.also_captured:
            if tensors[k] is not same():
                return None
        return tensors

    def __call__(self, tensors: list[Tensor], debug: int, started: float) -> Any:
        values = [x._value for x in tensors]
        if (lazy := [x for x in values if x.block is None]) or state.pending:
            realize(lazy)
        try:
            for read, dtype in self.host:
                array = np.array(read(), dtype.numpy)
                values.append(Value((dtype, array.shape), block=Block(array.reshape(-1))))
            values += self.constants
            arrays = [values[k].block.array for k in self.feed]  # type: ignore[union-attr]
            blocks = self.step(arrays, debug, started) if self.step else []
        except BaseException:
            random.take_back()
            raise
        end_step()
        self._write(tensors, blocks)
        results = [wrap(Value(self.types[k], block=blocks[k])) for k in self.results]
        for k, (recipe, places) in self.history.items():
            value = results[k]._value
            value.op, value.src, value.tracked = recipe, tuple([values[j] for j in places]), True
            value.trim_history()
        for effect in self.effects:
            effect()
        if type(self.shape_of_result) is Slot:
            return results[0]
        return map_leaves(self.shape_of_result, lambda x: results[x.k] if type(x) is Slot else x)

    def _write(self, tensors: Sequence[Tensor], blocks: list[Block]) -> None:
        types = self.types
        for k, output, is_parameter in self.assigned:
            point(tensors[k], Value(types[output], block=blocks[output]), is_parameter)
        for k, grad in self.grads:
            tensors[k]._grad = (
                None if grad is None else wrap(Value(types[grad], block=blocks[grad]))
            )
        for tensor, output in self.escaped:
            point(
                tensor, Value(types[output], block=blocks[output]), tensor._value.leaf is not None
            )
            tensor._grad = None

    def agrees_with(self, other: Replay) -> bool:
        """Whether another trace of the same call does the same thing."""

        def summary(replay: Replay) -> list[Any]:
            graphs = replay.walk.lower(params_for(replay.walk.inputs))
            data = [array_of(x).tobytes() for x in replay.constants if replay.step]
            inputs = replay.feed[: len(replay.walk.inputs)]
            constant = len(replay.constants) - (len(replay.feed) - len(inputs))
            others = [x if isinstance(x, int) else id(x()) for x in replay.others]
            writes = replay.assigned, replay.grads, replay.results
            return [graphs, inputs, data[:constant], others, writes, replay.shape_of_result]

        mine, theirs = summary(self), summary(other)
        return mine[:-1] == theirs[:-1] and repr(mine[-1]) == repr(theirs[-1])


def _grad_to_keep(outsider: Outsider) -> Tensor | None:
    """A gradient that the step made afresh and then used up is not worth storing."""
    return None if outsider.assigned and not outsider.grad_read else outsider.stand_in._grad

"""A finished trace as a compiled step: what to feed it, and where its results go.

Tensors from outside are numbered as in the trace: the arguments, then the others as they were met.
The plan's outputs are numbered too. A replay is little more than tables between the two:

    the plan reads     some of: the outsiders' data, what the host reads on each call, constants,
                       and what was prepared from the weights
    the plan gives     the results, the new values of what was assigned, and the gradients left
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from sys import getrefcount
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from uop_tensor.engine import random
from uop_tensor.engine.handle import Handle, point, state, wrap
from uop_tensor.engine.jit.arguments import status
from uop_tensor.engine.jit.exchange import Segments
from uop_tensor.engine.jit.guards import Guards
from uop_tensor.engine.jit.prepared import Prepared, prepare
from uop_tensor.engine.jit.trace import Outsider, Trace
from uop_tensor.engine.jit.trees import map_leaves
from uop_tensor.engine.loans import Loan, Overwrites, await_loans, open_loans
from uop_tensor.engine.memory import Block
from uop_tensor.engine.origins import following
from uop_tensor.engine.realize import end_step, realize
from uop_tensor.engine.run import array_of, find_step
from uop_tensor.engine.sizes.family import Step
from uop_tensor.engine.value import Recipe, Value, Walk, params_for
from uop_tensor.errors import JitError

if TYPE_CHECKING:
    from uop_ir import Settings

Store = Callable[[], Callable[[], None]]  # prepares a change of Python state, and gives it


class Slot:
    """Stands in the function's result for the k-th of its tensors."""

    def __init__(self, k: int) -> None:
        self.k = k

    def __repr__(self) -> str:
        return f"Slot({self.k})"


@dataclass
class Outputs:
    """The values that the plan must compute, numbered, and what becomes of each."""

    values: dict[Value, int]
    results: list[int]
    assigned: list[tuple[int, int, bool]]  # an outsider, its new value, whether that is a parameter
    grads: list[tuple[int, int | None]]  # an outsider, and its new gradient


def _outputs_of(trace: Trace, returned: list[Value], escaped: list[Handle]) -> Outputs:
    outputs = Outputs({}, [], [], [])

    def number(value: Value) -> int:
        return outputs.values.setdefault(value, len(outputs.values))

    for x in trace.outsiders:
        if x.assigned:
            new = x.stand_in._value
            outputs.assigned.append((x.position, number(new), new.leaf is not None))
    for x in trace.outsiders:
        if x.grad_changed:
            grad = _grad_to_keep(x)
            outputs.grads.append((x.position, None if grad is None else number(grad._value)))
    outputs.results = [*map(number, returned)]
    for tensor in escaped:
        number(tensor._value)
    for value in trace.wanted:  # nobody takes these, but their checks must be made
        if value.block is None and value.op is not None:
            number(value)
    return outputs


def _grad_to_keep(outsider: Outsider) -> Handle | None:
    """A gradient that the step made afresh and then used up is not worth storing."""
    return None if outsider.assigned and not outsider.grad_read else outsider.stand_in._grad


class History(NamedTuple):
    """How result number `k` was computed from the inputs at `places`, for a later `backward`."""

    k: int
    recipe: Recipe
    places: list[int]


class Replay:
    def __init__(
        self, trace: Trace, arguments: int, result: Any, escaped: list[Handle], settings: Settings
    ) -> None:
        self.guards = Guards()
        self.stores: Sequence[Store] = ()
        self.effects = trace.effects
        self.arguments: list[object] = []  # what the key's ids stand for
        self._note_outsiders(trace, arguments)
        returned = self._note_result(trace, result)
        self.outputs = _outputs_of(trace, returned, escaped)
        self.types = [x.type for x in self.outputs.values]
        self.escaped = [(x, self.outputs.values[x._value]) for x in escaped]
        self.writes = bool(self.outputs.assigned or self.outputs.grads or escaped)
        self.lendable: list[tuple[int, int]] = []  # an outsider, and the output to replace it
        places = self._note_inputs(trace, self._compile(trace, arguments, settings))
        self._note_histories(trace, returned, places)
        remembered = {place for history in self.histories for place in history.places}
        self.lendable = [(k, result) for k, result in self.lendable if k not in remembered]

    def _note_outsiders(self, trace: Trace, arguments: int) -> None:
        """Where a call finds the outsiders that are not arguments, and what must hold of them."""
        outsiders, others = trace.outsiders, trace.outsiders[arguments:]
        # A gradient is found through its owner's number, and a captured tensor is itself.
        self.others = [x.grad_of.position if x.grad_of else weakref.ref(x.tensor) for x in others]
        captured = [x for x in others if not x.grad_of]
        self.statuses = [(x.position, status(x.tensor._value)) for x in captured]
        self.captured_ids = frozenset(id(x.tensor) for x in captured)
        self.also_captured = [
            (k, weakref.ref(outsiders[k].tensor)) for k in trace.captured if k < arguments
        ]
        self.had_grad = [(x.position, x.tensor._grad is not None) for x in outsiders if x.grad_read]
        self.uses_only_arguments = not (trace.captured or self.had_grad)

    def _note_result(self, trace: Trace, result: Any) -> list[Value]:
        """Keep the result with a `Slot` for each tensor. Gives the values of the slots."""
        slots: dict[int, Slot] = {}
        returned: list[Value] = []

        def slot(leaf: Any) -> Any:
            if isinstance(leaf, Handle) and id(leaf) not in slots:
                slots[id(leaf)] = Slot(len(returned))
                returned.append(trace.stand_in(leaf)._value)
            return slots.get(id(leaf), leaf)

        self.result = map_leaves(result, slot)
        self.is_flat = type(result) is tuple and list(self.result) == list(slots.values())
        return returned

    def _compile(self, trace: Trace, arguments: int, settings: Settings) -> list[Value]:
        """Find or compile the plan. Gives its operands."""
        roots = list(self.outputs.values)
        self.walk = Walk([*roots, *(x for made in trace.exchanges for x in made.sent)])
        self.step: Step | Segments | None = None
        self.prepared: Prepared | None = None
        operands: list[Value] = []
        if trace.exchanges:
            self.step = Segments(self.walk, roots, trace.exchanges, settings)
            operands = self.step.operands
        elif roots:
            kept = (x for x in trace.outsiders[arguments:] if not (x.assigned or x.grad_changed))
            weights = {x.placeholder: x.position for x in kept if not x.grad_of}
            walk, self.prepared = prepare(self.walk, weights, settings)
            self.step, operands = find_step(walk, settings, self._overwrites(trace, walk))
        return operands

    def _overwrites(self, trace: Trace, walk: Walk) -> Overwrites:
        """A tensor's new data goes over its old, if the step changes nothing else about it."""
        places, over = {x: k for k, x in enumerate(walk.inputs)}, dict[int, int]()
        for k, result, is_parameter in self.outputs.assigned:
            old = trace.outsiders[k].placeholder
            is_alike = old.type == self.types[result] and status(old) == 2 * is_parameter
            if is_alike and old in places and result not in over:
                over[result] = places[old]
                self.lendable.append((k, result))
        return tuple(over.items())

    def _note_inputs(self, trace: Trace, operands: list[Value]) -> dict[Value, int]:
        """Each call lays out the outsiders' data, the host's, the constants and the prepared.

        `feed` has each operand's place in that list. Gives the place of every input.
        """
        varying = [*(x.placeholder for x in trace.outsiders), *(x for x, _ in trace.host)]
        prepared = self.prepared.placeholders if self.prepared else []
        known = {*varying, *prepared}
        constants = [x for x in operands if x not in known]
        places = {value: k for k, value in enumerate([*varying, *constants])}
        fed = places | {value: k for k, value in enumerate(prepared, len(places))}
        self.feed = [fed[x] for x in operands]
        self.feed_all = self.feed == list(fed.values())
        self.host = [(read, x.type[0].numpy) for x, read in trace.host]
        self.constants = [x.block or Block(array_of(x)) for x in constants]
        self.constant_arrays = [block.array for block in self.constants]
        self.input_types = [x.type for x in places]
        return places

    def _note_histories(
        self, trace: Trace, returned: list[Value], places: dict[Value, int]
    ) -> None:
        """A result that rests on parameters which the step leaves alone stays differentiable."""
        self.histories: list[History] = []
        moved = {x.placeholder for x in trace.outsiders if x.assigned}
        for k, value in enumerate(returned):
            walk = Walk([value] if value.tracked else [])
            if any(x.tracked and x not in moved for x in walk.inputs):
                if any(x not in places for x in walk.inputs):
                    raise JitError("jit: detach() a result that rests on other ranks' data")
                params = params_for(walk.inputs)
                with following() as origins:
                    recipe = Recipe(list(params.values()), walk.lower(params, detach=True), origins)
                self.histories.append(History(k, recipe, [places[x] for x in walk.inputs]))

    def outsiders_for(self, arguments: list[Handle]) -> list[Handle] | None:
        """The tensors that this call would touch, or None if the trace does not hold for it."""
        if not self.guards.hold():
            return None
        if self.uses_only_arguments:
            return arguments
        if not self.captured_ids.isdisjoint(map(id, arguments)):
            return None
        tensors = arguments.copy()
        for source in self.others:
            tensor = tensors[source]._grad if type(source) is int else source()  # type: ignore[operator]
            if tensor is None:
                return None
            tensors.append(tensor)
        for k, then in self.statuses:
            value = tensors[k]._value
            if (2 if value.leaf else value.tracked) != then:  # `status`, without the call
                return None
        for k, had in self.had_grad:
            if (tensors[k]._grad is not None) != had:
                return None
        for k, same in self.also_captured:
            if tensors[k] is not same():
                return None
        return tensors

    def run(
        self, tensors: list[Handle], debug: int, started: float, stores: Sequence[Store]
    ) -> Any:
        """Run the plan on `tensors`, and then make all of the step's changes, or none."""
        values, is_lazy = [], bool(state.pending)
        for tensor in tensors:  # A variable that kept a value would count as its holder in a loan.
            values.append(tensor._value)
            if values[-1].block is None:
                is_lazy = True
        if is_lazy:
            realize([x for x in values if x.block is None])
        if open_loans:
            await_loans(values)
        arrays: list[Any] = []
        try:
            if self.writes or self.effects or stores:
                loan = Loan([values[k] for k, _ in self.lendable])
                attempt = partial(self._attempt, values, arrays, debug, started)
                effects = [*self.effects, *[store() for store in stores]]
                blocks = loan.run(attempt, partial(self._write, tensors), effects)
            else:
                blocks = self._attempt(values, arrays, debug, started, None)
                end_step()
        except BaseException:
            random.take_back()  # which finds nothing to do if the step has ended
            raise
        types, results = self.types, []
        for k in self.outputs.results:
            results.append(wrap(Value(types[k], None, (), False, 0, blocks[k])))
        if self.histories:
            self._give_histories(results, values, arrays)
        if type(self.result) is Slot:
            return results[0]
        if self.is_flat:
            return tuple(results)
        return map_leaves(self.result, lambda x: results[x.k] if type(x) is Slot else x)

    def _attempt(
        self, values: list[Value], arrays: list[Any], debug: int, started: float, loan: Loan | None
    ) -> list[Block]:
        """Lay the inputs out in `arrays`, and run the plan."""
        if loan:
            # A value that only its tensor holds is also in `values`, the offer and the call.
            for k, result in self.lendable:
                if getrefcount(values[k]) == 4:
                    loan.take(values[k], result)
        for value in values:
            arrays.append(value.block.array)  # type: ignore[union-attr]
        for read, dtype in self.host:
            arrays.append(np.array(read(), dtype).ravel())
        arrays += self.constant_arrays
        if self.prepared:
            arrays += self.prepared.arrays(values, debug, started)
        operands = arrays if self.feed_all else [*map(arrays.__getitem__, self.feed)]
        return self.step(operands, debug, started, loan) if self.step else []

    def _write(self, tensors: list[Handle], blocks: list[Block]) -> None:
        types = self.types
        for k, output, is_parameter in self.outputs.assigned:
            # A value whose block was lent had no other holder, so it can stand for the new data.
            if tensors[k]._value.block is not (block := blocks[output]):
                point(tensors[k], Value(types[output], None, (), False, 0, block), is_parameter)
        for k, grad in self.outputs.grads:
            tensors[k]._grad = (
                None if grad is None else wrap(Value(types[grad], block=blocks[grad]))
            )
        for tensor, output in self.escaped:
            point(tensor, Value(types[output], block=blocks[output]))
            tensor._grad = None
        end_step()

    def _give_histories(
        self, results: list[Handle], values: list[Value], arrays: list[Any]
    ) -> None:
        blocks = [*map(Block, arrays[len(values) : len(values) + len(self.host)]), *self.constants]
        types = self.input_types[len(values) :]
        inputs = values + [Value(t, block=block) for t, block in zip(types, blocks, strict=True)]
        for k, recipe, places in self.histories:
            value = results[k]._value
            value.op, value.src, value.tracked = recipe, tuple([inputs[j] for j in places]), True
            value.trim_history()

    def agrees_with(self, other: Replay) -> bool:
        """Whether another trace of the same call does the same thing."""
        return self._summary() == other._summary()

    def _summary(self) -> list[Any]:
        graphs = self.walk.lower(params_for(self.walk.inputs))
        data = [x.block.array.tobytes() for x in self.walk.inputs if x.block is not None]
        inputs = self.feed[: len(self.walk.inputs)]
        others = [x if isinstance(x, int) else id(x()) for x in self.others]
        writes = self.outputs.assigned, self.outputs.grads, self.outputs.results
        return [graphs, inputs, data, others, writes, repr(self.result)]

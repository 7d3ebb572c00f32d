"""A step that leaves its compiled code midway, as an all-reduce does.

Under `jit` the step is cut there into segments, each a plan of its own. A result is computed by the
first segment that can, so that the forward pass is never run again for the sake of a later one.

    loss, gradients -> exchange -> new parameters
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from uop_tensor.engine.handle import H, state, value_of, wrap
from uop_tensor.engine.loans import Loan, await_loans
from uop_tensor.engine.memory import Block, allocate
from uop_tensor.engine.realize import realize
from uop_tensor.engine.run import array_of, find_step
from uop_tensor.engine.value import Value, Walk, is_known

if TYPE_CHECKING:
    from uop_ir import Settings

Arrays = Sequence[NDArray[Any]]


class Exchange(NamedTuple):
    """`swap` reads the flat arrays of `sent`, and fills those of `received`."""

    swap: Callable[[Arrays, Arrays], None]
    sent: list[Value]
    received: list[Value]

    def __call__(self, arrays: Arrays) -> list[Block]:
        blocks = [allocate(x.type[0], math.prod(x.type[1])) for x in self.received]
        self.swap(arrays, [block.array for block in blocks])
        return blocks


def exchange(swap: Callable[[Arrays, Arrays], None], tensors: Sequence[H]) -> list[H]:
    """What `swap` gives for `tensors`, in their types: now, or under `jit` in every call."""
    sent = [value_of(x) for x in tensors]
    made = Exchange(swap, sent, [Value(x.type) for x in sent])
    if state.trace is not None:
        state.trace.exchanges.append(made)
    else:
        loss = state.loss()  # it comes free with its gradients, and would cost a pass later
        realize(sent if loss is None else [*sent, loss])
        await_loans(sent)
        for value, block in zip(made.received, made([*map(array_of, sent)]), strict=True):
            value.block = block
    return [wrap(x) for x in made.received]


class Segments:
    """Stands in for the `Executable` of `roots`. `walk` covers those and all that is sent."""

    def __init__(
        self, walk: Walk, roots: list[Value], exchanges: list[Exchange], settings: Settings
    ) -> None:
        self.roots = roots
        earliest = {x: k + 1 for k, made in enumerate(exchanges) for x in made.received}
        self.operands = [x for x in walk.inputs if x not in earliest]
        for value in walk.in_order():
            if value in walk.edges:
                earliest[value] = max((earliest.get(x, 0) for x in walk.edges[value]), default=0)
        done: set[Value] = set()
        self.segments = []
        for k, made in enumerate([*exchanges, None]):
            due = [x for x in roots if earliest.get(x, 0) == k] + (made.sent if made else [])
            due = [x for x in dict.fromkeys(due) if x not in done]
            found = None
            if due:
                found = find_step(Walk(due, lambda x: is_known(x) or x in done), settings)
            self.segments.append((found, due, made))
            done.update(due)

    def __call__(
        self, arrays: list[NDArray[Any]], debug: int, started: float, loan: Loan | None = None
    ) -> list[Block]:
        blocks = {x: Block(array) for x, array in zip(self.operands, arrays, strict=True)}
        for found, due, made in self.segments:
            if found:
                step, operands = found
                given = [blocks[x].array if x in blocks else array_of(x) for x in operands]
                blocks.update(zip(due, step(given, debug, started), strict=True))
            if made:
                received = made([blocks[x].array for x in made.sent])
                blocks.update(zip(made.received, received, strict=True))
                started = perf_counter()
        return [blocks[x] for x in self.roots]

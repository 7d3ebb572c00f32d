"""One run of a `jit` function on placeholders, and what it touched.

Each tensor from outside gets a stand-in, which takes all reads and writes. So tracing changes
nothing, and afterwards the stand-ins say what the step reads, assigns and leaves in `.grad`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from operator import call
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from uop_ir import DType, dtypes
from uop_tensor.engine.handle import H, Handle, unwatched, wrap
from uop_tensor.engine.jit.exchange import Exchange
from uop_tensor.engine.jit.precision import Precision
from uop_tensor.engine.memory import Block
from uop_tensor.engine.random import next_key
from uop_tensor.engine.realize import catch_up
from uop_tensor.engine.run import array_of, compute
from uop_tensor.engine.value import Leaf, Value, Walk
from uop_tensor.errors import JitError


class Outsider:
    """A tensor from outside: an argument, one that is captured, or the gradient of either."""

    def __init__(self, tensor: Handle, position: int) -> None:
        self.tensor: Any = tensor
        self.position = position
        real = tensor._value
        self.placeholder = Value(real.type, tracked=real.tracked)
        self.stand_in: Any = wrap(self.placeholder)
        if real.leaf is not None:
            self.placeholder.leaf = Leaf(self.stand_in)
        self.grad_of: Outsider | None = None
        self.grad_read = self.grad_written = False
        self.grad_given: Value | None = None  # the placeholder for the gradient that it came with

    @property
    def assigned(self) -> bool:
        return self.stand_in._value is not self.placeholder

    @property
    def grad_changed(self) -> bool:
        """Whether the gradient was replaced, or assigned as in `p.grad.assign(...)`."""
        grad = self.stand_in._grad
        return self.grad_written or (grad is not None and grad._value is not self.grad_given)


class Trace:
    """One that `may_peek` is for a call with real data, which may then decide a shape."""

    def __init__(self, may_peek: bool = False) -> None:
        self.may_peek, self.has_peeked = may_peek, False
        self.own: dict[int, Handle] = {}  # by id, each tensor made during the trace
        self.outsiders: list[Outsider] = []
        self.known: dict[int, Outsider] = {}  # by the id of the tensor, and of its stand-in
        self.captured: set[int] = set()  # the positions of those that the function found itself
        self.host: list[tuple[Value, Callable[[], Any]]] = []
        self.effects: list[Callable[[], None]] = []
        self.exchanges: list[Exchange] = []
        self.locals: dict[Any, Any] = {}  # for layers and optimizers to keep notes in
        self.wanted: list[Value] = []  # asked to be realized, so their checks must be made
        self.precision = Precision()
        self.assume: Callable[[Callable[[], Any]], Any] = call  # `jit` makes this guard the answer

    def tensors(self) -> list[Handle]:
        """The outsiders themselves."""
        return [x.grad_of.tensor._grad if x.grad_of else x.tensor for x in self.outsiders]

    def admit(self, tensor: Handle) -> Outsider:
        if (outsider := self.known.get(id(tensor))) is None:
            outsider = Outsider(tensor, len(self.outsiders))
            self.outsiders.append(outsider)
            self.known[id(tensor)] = self.known[id(outsider.stand_in)] = outsider
        return outsider

    def stand_in(self, tensor: H) -> H:
        if id(tensor) in self.own:
            return tensor
        outsider = self.admit(tensor)
        self.captured.add(outsider.position)
        return cast(H, outsider.stand_in)

    def grad_of(self, tensor: Handle) -> Any:
        holder = self.stand_in(tensor)
        outsider = self.known.get(id(holder))
        if outsider is not None and not (outsider.grad_read or outsider.grad_written):
            outsider.grad_read = True
            if (grad := outsider.tensor._grad) is not None:
                inner = Outsider(wrap(grad._value.alias()), len(self.outsiders))
                inner.grad_of, holder._grad = outsider, wrap(inner.placeholder)
                outsider.grad_given = inner.placeholder
                self.outsiders.append(inner)
        return holder._grad

    def set_grad(self, tensor: Handle, grad: Handle | None) -> None:
        holder = self.stand_in(tensor)
        holder._grad = None if grad is None else self.stand_in(grad)
        if (outsider := self.known.get(id(holder))) is not None:
            outsider.grad_written = True

    def host_input(self, read: Callable[[], Any], dtype: DType) -> Value:
        shape = (2,) if read is next_key and dtype is dtypes.i32 else np.shape(unwatched(read))
        self.host.append((Value((dtype, shape)), read))
        return self.host[-1][0]

    def peek(self, value: Value) -> NDArray[Any] | None:
        """The data of `value` in this call, for which alone the trace then holds; or else None."""
        walk = Walk([value])
        real = {x.placeholder: x.tensor._value for x in self.outsiders}
        for k, (x, read) in enumerate(self.host if self.may_peek else ()):
            if x in walk.inputs:  # the step itself must get the same answer, such as a random key
                answer = np.array(unwatched(read), x.type[0].numpy)
                self.host[k], real[x] = (x, answer.copy), Value(x.type, block=Block(answer.ravel()))
        known = [real.get(x, x) for x in walk.inputs]
        if not self.may_peek or any(x.block is None and x not in real for x in walk.inputs):
            return None
        self.has_peeked = True
        twin, inputs = walk.without_data(walk.inputs)
        unwatched(catch_up, known)
        for x, source in zip(inputs, known, strict=True):
            x.block = source.block
        unwatched(compute, twin.roots)
        return array_of(twin.roots[0]).reshape(value.type[1]).copy()

    def check_gradient_stops(self, reached: Iterable[Value], targets: Container[Value]) -> None:
        if any(x.leaf is None and x not in targets for x in reached):
            raise JitError(
                "backward under `jit` reached a tensor that was computed from parameters outside "
                "the function. Compute it inside, or detach() it"
            )

"""The Python half of a step, as graph.

Around each call of a jitted step, Python reads learning rates, counts steps and draws keys for
dropout. An exported step has no Python, so each `Variable` is lifted into a tensor that is saved
with the weights, and Python's work on it is recorded with the rest:

    under jit, Python would                  the exported step
    call a Formula before the step           applies the formula to the lifted tensors
    call an Increment after the step         assigns to the lifted tensor
    draw a key                               hashes the lifted seed and counter, and counts the draw

Any other work for Python is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from uop_ir import DType, Op, UOp, dtypes
from uop_tensor.engine import random
from uop_tensor.engine.handle import value_of
from uop_tensor.engine.jit.trace import Trace
from uop_tensor.engine.modes import no_grad
from uop_tensor.engine.record import apply
from uop_tensor.engine.value import Value
from uop_tensor.errors import ExportError
from uop_tensor.internal import adopt
from uop_tensor.nn.variables import Formula, Increment, Variable
from uop_tensor.tensor import Tensor


def _seed_and_counter() -> list[Any]:
    seed, counter = random.kernel_state()
    return [dtypes.i64.convert(seed), counter]


_GENERATOR = Variable(None, "random", dtypes.i64, _seed_and_counter)


class StandaloneTrace(Trace):
    """A trace that leaves nothing for the host to do."""

    def __init__(self) -> None:
        super().__init__()
        # By its owner's id and its attribute: each variable met so far, and the tensor for it.
        self.lifted: dict[tuple[int, str], tuple[Variable, Tensor]] = {}
        self._draws = 0

    def host_input(self, read: Callable[[], Any], dtype: DType) -> Value:
        """The graph of what Python would compute before each call."""
        with no_grad():
            if read is random.next_key:
                data = self._draw_key()
            elif isinstance(read, Formula):
                data = self._evaluate(read)
            else:
                raise ExportError(f"export: the function asks Python for data on each call: {read}")
            return value_of(data.cast(dtype))

    def finish(self) -> None:
        """Record what Python would do after each call."""
        if self._draws:
            self._add(_GENERATOR, [0, self._draws])
        for effect in self.effects:
            if not isinstance(effect, Increment):
                raise ExportError(
                    "export: the function runs Python after each step. Leave a schedule out of "
                    "the function, and set the learning rate in the weights from C"
                )
            self._add(effect.counts, effect.amounts)

    def _tensor_for(self, variable: Variable) -> Tensor:
        key = id(variable.owner), variable.attribute
        if key not in self.lifted:
            tensor = adopt(np.array(variable.read(), variable.dtype.numpy))
            del self.own[id(tensor)]  # a tensor that the trace did not make becomes a weight
            self.lifted[key] = variable, tensor
        return self.lifted[key][1]

    def _add(self, counts: Variable, amounts: Sequence[int]) -> None:
        tensor = self._tensor_for(counts)
        tensor.assign(tensor + adopt(np.array(amounts, np.int64)))

    def _draw_key(self) -> Tensor:
        key = apply(_key, (self._tensor_for(_GENERATOR),), self._draws)
        self._draws += 1
        return key

    def _evaluate(self, formula: Formula) -> Tensor:
        """The formula on tensors, in f64 as Python's floats are."""
        result = formula.function(*[self._tensor_for(x).double() for x in formula.variables])
        data = _side_by_side(result) if isinstance(result, tuple) else _as_tensor(result)
        if formula.row is None:
            return data
        # Formulas that differ only in their row give equal graphs up to here. So all parameters
        # share one table of coefficients, which is one small kernel.
        return data.contiguous()[formula.row]


def _as_tensor(x: Tensor | float) -> Tensor:
    return x if isinstance(x, Tensor) else Tensor.full((), x, dtypes.f64)


def _side_by_side(results: Sequence[Tensor | float]) -> Tensor:
    """Scalars as a vector, or scalars and vectors as the columns of a table."""
    columns = [_as_tensor(x) for x in results]
    shape = np.broadcast_shapes(*(x.shape for x in columns))
    return Tensor.stack([x.broadcast_to(shape) for x in columns], len(shape))


def _key(generator: UOp, draw: int) -> UOp:
    """`random.next_key` for a seed and a counter, after `draw` other draws."""
    seed, counter = (generator.shrink([k], (1,)).reshape(()) for k in (0, 1))
    key = _mix(_mix(seed) + counter + draw)
    words = (key.apply(Op.SHR, 32), key)
    return UOp(Op.STACK, tuple(word.cast(dtypes.i32) ^ -(2**31) for word in words))


def _mix(x: UOp) -> UOp:
    """`random._mix`, on signed words that wrap."""

    def folded(x: UOp, by: int) -> UOp:
        return x ^ x.apply(Op.SHR, by).apply(Op.AND, (1 << 64 - by) - 1)

    x = folded(x + 0x9E3779B97F4A7C15, 30) * 0xBF58476D1CE4E5B9
    return folded(folded(x, 27) * 0x94D049BB133111EB, 31)

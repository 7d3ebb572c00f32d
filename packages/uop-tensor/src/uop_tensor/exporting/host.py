"""The Python half of a step, as graph.

Around each call of a jitted step, Python reads learning rates, counts Adam's steps and draws keys
for dropout. An exported step has no Python, so each such number is lifted into a tensor that is
saved with the weights, and what Python would compute from it is recorded with the rest. Anything
else that Python would have to do is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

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
from uop_tensor.nn import rules
from uop_tensor.nn.optimizer import Hyperparameters
from uop_tensor.tensor import Tensor


class Lifted(NamedTuple):
    """A tensor that stands for `owner.attribute`."""

    tensor: Tensor
    owner: object
    attribute: str


class StandaloneTrace(Trace):
    """A trace that leaves nothing for the host to do."""

    def __init__(self) -> None:
        super().__init__()
        self.lifted: dict[tuple[int, str], Lifted] = {}
        self._adam_tables: dict[Hashable, Tensor] = {}
        self._draws = 0

    def host_input(self, read: Callable[[], Any], dtype: DType) -> Value:
        method, owner, args = _taken_apart(read)
        with no_grad():
            if read is random.next_key:
                self._draws += 1
                data = apply(_key, (self._generator(),), self._draws - 1)
            elif method is rules.AdamW._coefficients:
                data = self._adam(owner, *args)
            elif method is rules._sgd_coefficients:
                data = _stacked(self._rate(args[0]), *read()[1:])
            elif isinstance(owner, Hyperparameters):
                data = self._rate(owner) if args == ("lr",) else _stacked(read())[0]
            else:
                raise ExportError(f"export: the function asks Python for data on each call: {read}")
            return value_of(data.cast(dtype))

    def finish(self) -> None:
        """Record what would follow a call: counts move on."""
        if self._draws:
            self._generator().assign(self._generator() + adopt(np.array([0, self._draws])))
        for effect in self.effects:
            method, owner, args = _taken_apart(effect)
            if method is not rules.AdamW._count:
                raise ExportError(
                    f"export: {type(owner).__name__} runs Python after each step. Leave a schedule "
                    "out of the function, and set the learning rate in the weights from C"
                )
            taken = np.isin(np.arange(len(owner.steps)), args[0]).astype(np.int64)
            self._steps(owner).assign(self._steps(owner) + adopt(taken))

    def _lift(self, owner: object, attribute: str, data: Any, dtype: DType) -> Tensor:
        if (id(owner), attribute) not in self.lifted:
            tensor = adopt(np.array(data, dtype.numpy))
            del self.own[id(tensor)]  # so it counts as captured
            self.lifted[id(owner), attribute] = Lifted(tensor, owner, attribute)
        return self.lifted[id(owner), attribute].tensor

    def _generator(self) -> Tensor:
        seed, counter = random.kernel_state()
        return self._lift(None, "random", [dtypes.i64.convert(seed), counter], dtypes.i64)

    def _steps(self, opt: rules.AdamW) -> Tensor:
        return self._lift(opt, "steps", opt.steps, dtypes.i64)

    def _rate(self, group: Hyperparameters) -> Tensor:
        table = group if "lr" in group or group.defaults is None else group.defaults
        return self._lift(table, "lr", table.stored("lr"), dtypes.f64)

    def _adam(self, opt: rules.AdamW, group: Hyperparameters, i: int, ahead: int) -> Tensor:
        """Row `i` of a table with every parameter's coefficients, which is one small kernel."""
        key = (id(opt), id(group), ahead)
        if key not in self._adam_tables:
            lr, b1, b2, wd = self._rate(group), group["b1"], group["b2"], group["wd"]
            t = (self._steps(opt) + (ahead + 1)).cast(dtypes.f64)
            decay = 1 - lr * wd if opt._decoupled else wd
            rate, boost = lr / (1 - b1**t), 1 / (1 - b2**t).sqrt()
            columns = b1, 1 - b1, b2, 1 - b2, decay, rate, boost, group["eps"]
            self._adam_tables[key] = _stacked(*columns, shape=t.shape).contiguous()
        return self._adam_tables[key][i]


def _taken_apart(call: Any) -> tuple[Any, Any, tuple[Any, ...]]:
    """A method, or a partial application of one: its function, its object and its arguments."""
    method = getattr(call, "func", call)
    function = getattr(method, "__func__", method)
    return function, getattr(method, "__self__", None), getattr(call, "args", ())


def _stacked(*columns: Tensor | float, shape: tuple[int, ...] = ()) -> Tensor:
    tensors = [x if isinstance(x, Tensor) else Tensor.full((), x, dtypes.f64) for x in columns]
    return Tensor.stack([x.broadcast_to(shape) for x in tensors], len(shape))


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

"""The update rules: SGD and Adam.

A rule has two halves. On the host, hyper-parameters and the step count become a few coefficients,
bias corrections included. In the graph, a `traced` function takes those as a vector. It is traced
once for each shape, and is elementwise, so it is one pass over a parameter and its moments.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from uop_ir import DType, dtypes
from uop_tensor.errors import JitError
from uop_tensor.internal import adopt, after_step, host_data, trace_locals, traced, tracing
from uop_tensor.nn.optimizer import Hyperparameter, Hyperparameters, Optimizer, Params
from uop_tensor.tensor import Tensor


def _working_type(p: Tensor) -> DType:
    return dtypes.f64 if p.dtype is dtypes.f64 else dtypes.f32


def _zeros_like(params: list[Tensor]) -> list[Tensor]:
    return [adopt(np.zeros(p.shape, _working_type(p).numpy)) for p in params]


def _with_gradients(opt: Optimizer) -> Iterator[tuple[int, Tensor, Tensor, Hyperparameters]]:
    """Each parameter that has a gradient: its place in `params`, itself, that, and its group."""
    pairs = [(p, group) for group in opt.param_groups for p in group["params"]]
    if len(pairs) != len(opt.params):
        raise RuntimeError("an optimizer's parameters are fixed; make a new one to add or drop any")
    for i, (p, group) in enumerate(pairs):
        if (grad := p.grad) is not None:
            yield i, p, grad, group.in_force()


def _either(name: str, value: float, alias: str, aliased: float | None) -> float:
    if aliased is not None and value:
        raise TypeError(f"{name} and {alias} are the same thing; give one")
    return value if aliased is None else aliased


class SGD(Optimizer):
    """`g = grad + wd * p`, `v = momentum * v + g`, `p -= lr * v`.

    With `nesterov`, the last is `p -= lr * (g + momentum * v)`. `weight_decay` is `wd`.
    """

    momentum, wd = Hyperparameter(), Hyperparameter()

    def __init__(
        self,
        params: Params,
        lr: float = 0.01,
        momentum: float = 0.0,
        *,
        wd: float = 0.0,
        weight_decay: float | None = None,
        nesterov: bool = False,
    ) -> None:
        wd = _either("wd", wd, "weight_decay", weight_decay)
        super().__init__(params, lr, momentum=momentum, wd=wd, nesterov=nesterov)
        if any(group["nesterov"] and not group["momentum"] for group in self.param_groups):
            raise ValueError("nesterov needs a momentum above 0")
        self.v = _zeros_like(self.params)

    def updates(self) -> Iterator[tuple[Tensor, Tensor]]:
        for i, p, grad, group in _with_gradients(self):
            moving = group["momentum"] > 0
            data = host_data(partial(_sgd_coefficients, group, moving), _working_type(p))
            if moving:
                new_p, new_v = _momentum(p, grad, self.v[i], data)
                yield from ((p, new_p), (self.v[i], new_v))
            else:
                yield p, _descend(p, grad, data)


def _sgd_coefficients(group: Hyperparameters, moving: bool) -> tuple[float, ...]:
    lr, wd, momentum, nesterov = map(group.stored, ("lr", "wd", "momentum", "nesterov"))
    if momentum and not moving:
        raise RuntimeError("this step was jitted with no momentum; jit it again to turn that on")
    return lr, wd, momentum, float(nesterov)


def _decayed(grad: Tensor, p: Tensor, wd: Tensor) -> Tensor:
    grad = grad.cast(wd.dtype)
    return wd.eq(0).where(grad, grad + wd * p.cast(wd.dtype))  # 0 * inf would be NaN


@traced
def _descend(p: Tensor, grad: Tensor, data: Tensor) -> Tensor:
    lr, wd, _, _ = data
    return p.cast(data.dtype) - lr * _decayed(grad, p, wd)


@traced
def _momentum(p: Tensor, grad: Tensor, v: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
    lr, wd, momentum, nesterov = data
    grad = _decayed(grad, p, wd)
    v = momentum * v + grad
    return p.cast(data.dtype) - lr * nesterov.eq(0).where(v, grad + momentum * v), v


class AdamW(Optimizer):
    """`m` and `v` are running means of the gradient and of its square, at rates `b1` and `b2`.

        p -= lr * (wd * p + m / (1 - b1**t) / (√(v / (1 - b2**t)) + eps))

    `betas` is `(b1, b2)` and `weight_decay` is `wd`. `steps` has each parameter's own `t`, which
    does not advance while it has no gradient.
    """

    b1, b2, eps, wd = Hyperparameter(), Hyperparameter(), Hyperparameter(), Hyperparameter()
    _decoupled = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        wd: float = 0.0,
        *,
        betas: tuple[float, float] | None = None,
        weight_decay: float | None = None,
    ) -> None:
        b1, b2 = (b1, b2) if betas is None else betas
        wd = _either("wd", wd, "weight_decay", weight_decay)
        super().__init__(params, lr, b1=b1, b2=b2, eps=eps, wd=wd)
        self.m, self.v = _zeros_like(self.params), _zeros_like(self.params)
        self.steps = [0] * len(self.params)

    @property
    def t(self) -> Any:
        """The number of steps taken. Under `jit` it is a tensor, which is filled on each call."""
        if not tracing():
            return max(self.steps)
        return host_data(partial(self._most_steps, self._traced_steps().copy()), dtypes.i32)

    @t.setter
    def t(self, count: int) -> None:
        if tracing():
            raise JitError("set t outside the jitted step, which counts for itself")
        self.steps = [count] * len(self.params)

    def _most_steps(self, ahead: Counter[int]) -> int:
        return max(count + ahead[i] for i, count in enumerate(self.steps))

    def step(self, *extra: Tensor) -> None:
        stepped = [i for i, p in enumerate(self.params) if p.grad is not None]
        super().step(*extra)
        after_step(partial(self._count, stepped))
        if tracing():
            self._traced_steps().update(stepped)

    def updates(self) -> Iterator[tuple[Tensor, Tensor]]:
        ahead = self._traced_steps() if tracing() else None
        made: dict[Any, Tensor] = {}
        for i, p, grad, group in _with_gradients(self):
            dtype = _working_type(p)
            # Counts that are equal now may part before a jitted step runs again.
            key = (id(group), self.steps[i], dtype) if ahead is None else i
            if key not in made:
                read = partial(self._coefficients, group, i, ahead[i] if ahead else 0)
                made[key] = host_data(read, dtype)
            m, v = self.m[i], self.v[i]
            yield from zip((p, m, v), _adam(p, grad, m, v, made[key], self._decoupled), strict=True)

    def _traced_steps(self) -> Counter[int]:
        """The steps in the function now being traced. They are counted only once it has run."""
        counts: Counter[int] = trace_locals().setdefault((self, "steps"), Counter())
        return counts

    def _count(self, stepped: list[int]) -> None:
        for i in stepped:
            self.steps[i] += 1

    def _coefficients(self, group: Hyperparameters, i: int, ahead: int) -> tuple[float, ...]:
        lr, b1, b2, eps, wd = map(group.stored, ("lr", "b1", "b2", "eps", "wd"))
        t, decay = self.steps[i] + ahead + 1, 1 - lr * wd if self._decoupled else wd
        rate, boost = lr / (1 - b1**t), 1 / math.sqrt(1 - b2**t)
        return b1, 1 - b1, b2, 1 - b2, decay, rate, boost, eps


class Adam(AdamW):
    """As `AdamW`, but `wd * p` is added to the gradient, before the running means are taken."""

    _decoupled = False


@traced
def _adam(
    p: Tensor, grad: Tensor, m: Tensor, v: Tensor, data: Tensor, decoupled: bool
) -> tuple[Tensor, Tensor, Tensor]:
    b1, rest1, b2, rest2, decay, rate, boost, eps = data
    p, grad = p.cast(data.dtype), grad.cast(data.dtype)
    p, grad = (p * decay, grad) if decoupled else (p, _decayed(grad, p, decay))
    m = b1 * m + rest1 * grad
    v = b2 * v + rest2 * grad * grad
    return p - rate * m / (v.sqrt() * boost + eps), m, v

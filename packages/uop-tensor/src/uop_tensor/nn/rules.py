"""The update rules: SGD, RMSprop and Adam.

A rule has two halves. A `Formula` turns hyper-parameters and the step count into a few
coefficients, bias corrections included; Python computes it, or in an exported step, C. A `traced`
function then takes those as a vector. It is traced once for each shape, and is elementwise, so it
is one pass over a parameter and its moments.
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
from uop_tensor.internal import (
    adopt,
    after_step,
    assume,
    can_trace_again,
    host_data,
    trace_locals,
    traced,
    tracing,
)
from uop_tensor.nn.optimizer import Hyperparameter, Hyperparameters, Optimizer, Params
from uop_tensor.nn.variables import Formula, Increment, Variable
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

    momentum, wd, weight_decay = Hyperparameter(), Hyperparameter(), Hyperparameter()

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
            moving = _is_moving(group)
            formula = Formula(partial(_sgd_coefficients, group), (group.rate(),))
            data = host_data(formula, _working_type(p))
            if moving:
                new_p, new_v = _momentum(p, grad, self.v[i], data)
                yield from ((p, new_p), (self.v[i], new_v))
            else:
                yield p, _descend(p, grad, data)


def _sgd_coefficients(group: Hyperparameters, lr: Any) -> tuple[Any, ...]:
    wd, momentum, nesterov = map(group.stored, ("wd", "momentum", "nesterov"))
    return lr, wd, momentum, float(nesterov)


def _is_moving(group: Hyperparameters) -> bool:
    """Whether there is a momentum. A jitted step is traced again if that changes."""
    return bool(assume(lambda: group.stored("momentum") > 0))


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


class RMSprop(Optimizer):
    """`v` is a running mean of the gradient's square, at the rate `alpha`.

        g = grad + wd * p,   p -= lr * g / (√v + eps)

    With `centered`, the square of the gradient's running mean `m` is taken from `v` under the
    root. With `momentum`, the steps are summed in `velocity`, as in `SGD`.
    """

    alpha, eps, momentum = Hyperparameter(), Hyperparameter(), Hyperparameter()
    wd, weight_decay = Hyperparameter(), Hyperparameter()

    def __init__(
        self,
        params: Params,
        lr: float = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float | None = None,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        wd: float = 0.0,
    ) -> None:
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be from 0 to 1; got {alpha}")
        wd = _either("wd", wd, "weight_decay", weight_decay)
        super().__init__(
            params, lr, alpha=float(alpha), eps=eps, wd=wd, momentum=momentum, centered=centered
        )
        self.m, self.v, self.velocity = (_zeros_like(self.params) for _ in range(3))

    def updates(self) -> Iterator[tuple[Tensor, Tensor]]:
        for i, p, grad, group in _with_gradients(self):
            centered, moving = bool(group["centered"]), _is_moving(group)
            formula = Formula(partial(_rmsprop_coefficients, group), (group.rate(),))
            data = host_data(formula, _working_type(p))
            m, v, velocity = self.m[i], self.v[i], self.velocity[i]
            new_p, new_m, new_v, step = _rmsprop(p, grad, m, v, velocity, data, centered, moving)
            yield from ((p, new_p), (v, new_v))
            if centered:
                yield m, new_m
            if moving:
                yield velocity, step


def _rmsprop_coefficients(group: Hyperparameters, lr: Any) -> tuple[Any, ...]:
    alpha, eps, wd, momentum = map(group.stored, ("alpha", "eps", "wd", "momentum"))
    return lr, alpha, 1 - alpha, eps, wd, momentum


@traced
def _rmsprop(
    p: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    velocity: Tensor,
    data: Tensor,
    centered: bool,
    moving: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    lr, alpha, rest, eps, wd, momentum = data
    grad = _decayed(grad, p, wd)
    m = alpha * m + rest * grad
    v = alpha * v + rest * grad * grad
    # Rounding can take the variance of a steady gradient below zero.
    spread = (v - m * m).maximum(0.0) if centered else v
    step = grad / (spread.sqrt() + eps)
    step = momentum * velocity + step if moving else step
    return p.cast(data.dtype) - lr * step, m, v, step


class AdamW(Optimizer):
    """`m` and `v` are running means of the gradient and of its square, at rates `b1` and `b2`.

        p -= lr * (wd * p + m / (1 - b1**t) / (√(v / (1 - b2**t)) + eps))

    `betas` is `(b1, b2)` and `weight_decay` is `wd`. `steps` has each parameter's own `t`, which
    does not advance while it has no gradient.
    """

    b1, b2, eps, wd = Hyperparameter(), Hyperparameter(), Hyperparameter(), Hyperparameter()
    betas, weight_decay = Hyperparameter(), Hyperparameter()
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
        traced_steps = self._traced_steps()
        ahead = np.array([traced_steps[i] for i in range(len(self.params))])
        most = Formula(lambda steps: (ahead + steps).max(), (self._counts(),))
        return host_data(most, dtypes.i32)

    @t.setter
    def t(self, count: int) -> None:
        if tracing():
            raise JitError("set t outside the jitted step, which counts for itself")
        self.steps = [count] * len(self.params)

    def _whole_step(self) -> list[tuple[Tensor, Tensor]]:
        taken = [int(p.grad is not None) for p in self.params]
        updates = list(self.updates())
        after_step(Increment(self._counts(), taken))
        if tracing():
            self._traced_steps().update(dict(enumerate(taken)))
        return updates

    def updates(self) -> Iterator[tuple[Tensor, Tensor]]:
        ahead = self._traced_steps() if tracing() else None
        made: dict[Any, Tensor] = {}
        # Equal counts share their coefficients. If they part, a jitted step is traced again; an
        # exported one cannot be, so there each count stands alone.
        alike = assume(self._alike) if can_trace_again() else range(len(self.params))
        for i, p, grad, group in _with_gradients(self):
            dtype = _working_type(p)
            key = id(group), alike[i], ahead[i] if ahead else 0, dtype
            if key not in made:
                rule = partial(_adam_coefficients, group, self._decoupled, ahead[i] if ahead else 0)
                made[key] = host_data(Formula(rule, (group.rate(), self._counts()), row=i), dtype)
            m, v = self.m[i], self.v[i]
            yield from zip((p, m, v), _adam(p, grad, m, v, made[key], self._decoupled), strict=True)

    def _alike(self) -> tuple[int, ...]:
        """For each parameter, the first one that has taken as many steps."""
        return tuple(map(self.steps.index, self.steps))

    def _traced_steps(self) -> Counter[int]:
        """The steps in the function now being traced. They are counted only once it has run."""
        counts: Counter[int] = trace_locals().setdefault((self, "steps"), Counter())
        return counts

    def _counts(self) -> Variable:
        return Variable(self, "steps", dtypes.i64, partial(getattr, self, "steps"))


class Adam(AdamW):
    """As `AdamW`, but `wd * p` is added to the gradient, before the running means are taken."""

    _decoupled = False


def _adam_coefficients(
    group: Hyperparameters, decoupled: bool, ahead: int, lr: Any, steps: Any
) -> tuple[Any, ...]:
    """For the next step, after `steps` earlier ones and `ahead` more in the same jitted call."""
    b1, b2, eps, wd = map(group.stored, ("b1", "b2", "eps", "wd"))
    t = steps + (ahead + 1)
    decay = 1 - lr * wd if decoupled else wd
    rate, boost = lr / (1 - b1**t), 1 / _root(1 - b2**t)
    return b1, 1 - b1, b2, 1 - b2, decay, rate, boost, eps


def _root(x: Tensor | float) -> Tensor | float:
    return x.sqrt() if isinstance(x, Tensor) else math.sqrt(x)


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

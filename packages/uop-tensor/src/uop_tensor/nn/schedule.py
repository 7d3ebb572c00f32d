"""Learning-rate schedules. Call `step()` after each step of the optimizer, inside `jit` or outside.

A rate is a function of the step count alone, so resuming needs only that count.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from uop_tensor.internal import after_step, trace_locals
from uop_tensor.nn.optimizer import Optimizer
from uop_tensor.nn.state import host_attribute
from uop_tensor.nn.walk import Stateful


class _Schedule(Stateful):
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        # A group with no rate of its own follows the default.
        self._tables = [optimizer.defaults, *(g for g in optimizer.param_groups if "lr" in g)]
        self.base_lrs: list[float] = [table["lr"] for table in self._tables]
        self.last_epoch = 0

    @property
    def last_epoch(self) -> int:
        """The number of steps taken. Setting it sets the optimizer's rates."""
        return self._count

    @last_epoch.setter
    def last_epoch(self, count: int) -> None:
        for table, base in zip(self._tables, self.base_lrs, strict=True):
            table["lr"] = self._rate(base, count)
        self._count = count

    def step(self) -> None:
        trace_locals()[self.optimizer, "scheduled"] = True
        after_step(self._advance)

    def get_last_lr(self) -> list[float]:
        """The rate that each parameter group has now."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def _advance(self) -> None:
        self.last_epoch += 1

    def _rate(self, base: float, count: int) -> float:
        raise NotImplementedError

    def _state(self) -> Iterator[tuple[object, object]]:
        return ((name, host_attribute(self, name)) for name in ("base_lrs", "last_epoch"))


class LambdaLR(_Schedule):
    """The starting rate times `lr_lambda(steps taken)`."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def _rate(self, base: float, count: int) -> float:
        return base * self.lr_lambda(count)


class LinearLR(_Schedule):
    """A warm-up: a factor that goes from `start_factor` to `end_factor` in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        if total_iters < 1 or min(start_factor, end_factor) < 0:
            raise ValueError("LinearLR needs total_iters >= 1, and factors that are not negative")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer)

    def _rate(self, base: float, count: int) -> float:
        done = min(count / self.total_iters, 1)
        return base * (self.start_factor * (1 - done) + self.end_factor * done)


class CosineAnnealingLR(_Schedule):
    """Half a cosine, from the starting rate down to `eta_min` at step `T_max`.

    With `warmup`, the rate first climbs in that many equal steps, which count toward `T_max`.
    Past `T_max` the cosine goes on and rises again, as PyTorch's does.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,  # noqa: N803  (PyTorch's name)
        eta_min: float = 0.0,
        *,
        warmup: int = 0,
    ) -> None:
        if not 0 <= warmup < T_max or eta_min < 0:
            raise ValueError(
                f"need 0 <= warmup < T_max and eta_min >= 0; got {warmup}, {T_max} and {eta_min}"
            )
        self.T_max, self.eta_min, self.warmup = T_max, eta_min, warmup
        super().__init__(optimizer)

    def _rate(self, base: float, count: int) -> float:
        if count < self.warmup:
            return base * (count + 1) / self.warmup
        angle = math.pi * (count - self.warmup) / (self.T_max - self.warmup)
        return self.eta_min + (base - self.eta_min) * (1 + math.cos(angle)) / 2

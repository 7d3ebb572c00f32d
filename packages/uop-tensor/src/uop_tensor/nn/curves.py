"""The learning-rate schedules, each a curve from a base rate and a step count to a rate.

They have PyTorch's arguments. `last_epoch=n` takes up a run that had made `n + 1` steps.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

from uop_tensor.nn.optimizer import Optimizer
from uop_tensor.nn.schedule import Schedule


def _line(start: float, end: float, done: float) -> float:
    return start * (1 - done) + end * done


def _cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


class LambdaLR(Schedule):
    """The starting rate times `lr_lambda(steps taken)`, whatever else has set the rate since."""

    _chains = False

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Callable[[int], float], last_epoch: int = -1
    ) -> None:
        if not callable(lr_lambda):
            raise TypeError("LambdaLR takes one function, which serves every group")
        self.lr_lambda = lr_lambda
        super().__init__(optimizer, last_epoch)

    def _rate(self, base: float, count: int) -> float:
        return base * self.lr_lambda(count)


class LinearLR(Schedule):
    """A warm-up: a factor that goes from `start_factor` to `end_factor` in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if total_iters < 1 or min(start_factor, end_factor) < 0:
            raise ValueError("LinearLR needs total_iters >= 1, and factors that are not negative")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _rate(self, base: float, count: int) -> float:
        return base * _line(self.start_factor, self.end_factor, min(count / self.total_iters, 1))


class StepLR(Schedule):
    """The rate is multiplied by `gamma` once in every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        if step_size < 1 or gamma < 0:
            raise ValueError(f"need step_size >= 1 and gamma >= 0; got {step_size} and {gamma}")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _rate(self, base: float, count: int) -> float:
        return base * self.gamma ** (count // self.step_size)


class CosineAnnealingLR(Schedule):
    """Half a cosine, from the starting rate down to `eta_min` at step `T_max`.

    With `warmup`, the rate first climbs in that many equal steps, which count toward `T_max`.
    Past `T_max` the cosine goes on and rises again, as PyTorch's does.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,  # noqa: N803  (PyTorch's name)
        eta_min: float = 0.0,
        last_epoch: int = -1,
        *,
        warmup: int = 0,
    ) -> None:
        if not 0 <= warmup < T_max or eta_min < 0:
            raise ValueError(
                f"need 0 <= warmup < T_max and eta_min >= 0; got {warmup}, {T_max} and {eta_min}"
            )
        self.T_max, self.eta_min, self.warmup = T_max, eta_min, warmup
        super().__init__(optimizer, last_epoch)

    def _rate(self, base: float, count: int) -> float:
        if count < self.warmup:
            return base * (count + 1) / self.warmup
        angle = math.pi * (count - self.warmup) / (self.T_max - self.warmup)
        return self.eta_min + (base - self.eta_min) * (1 + math.cos(angle)) / 2


class OneCycleLR(Schedule):
    """Up from `max_lr / div_factor` to `max_lr`, then down to the start over `final_div_factor`.

    The climb takes the share `pct_start` of `total_steps`, or of `epochs * steps_per_epoch`. With
    `three_phase`, a descent as long as the climb comes before the last one. With `cycle_momentum`,
    the momentum, or Adam's `b1`, falls from `max_momentum` to `base_momentum` as the rate climbs,
    and rises again. `max_lr` may be a list, with a rate for each group.
    """

    _chains = False

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        total = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        if total < 1:
            raise ValueError("OneCycleLR needs total_steps, or epochs and steps_per_epoch")
        if not 0 <= pct_start <= 1 or anneal_strategy not in ("cos", "linear"):
            raise ValueError("pct_start is from 0 to 1, and anneal_strategy 'cos' or 'linear'")
        names = [name for name in ("b1", "momentum") if name in optimizer.defaults]
        if cycle_momentum and not names:
            raise ValueError("the optimizer has no momentum: set cycle_momentum=False")
        groups = optimizer.param_groups
        peaks = list(max_lr) if isinstance(max_lr, Sequence) else [max_lr] * len(groups)
        if len(peaks) != len(groups):
            raise ValueError(f"max_lr has {len(peaks)} rates, for {len(groups)} groups")

        self.total_steps = total
        self._anneal = _cosine if anneal_strategy == "cos" else _line
        self._momentum_name = names[0] if cycle_momentum else None
        # The curve's corners: the step, the rate over the starting rate, and the momentum.
        top = pct_start * total - 1
        self._corners = [(0.0, 1.0, max_momentum), (top, div_factor, base_momentum)]
        if three_phase:
            self._corners.append((2 * top, 1.0, max_momentum))
        self._corners.append((total - 1, 1 / final_div_factor, max_momentum))
        optimizer.lr = peaks[0] / div_factor
        for group, peak in zip(groups, peaks, strict=True):
            group["lr"] = peak / div_factor
        super().__init__(optimizer, last_epoch)

    def _factor_and_momentum(self, count: int) -> tuple[float, float]:
        if count > self.total_steps:
            raise ValueError(f"OneCycleLR has {self.total_steps} steps; this is step {count}")
        count = min(count, self.total_steps - 1)  # a line would go on to a rate below zero
        start, end = next(phase for phase in pairwise(self._corners) if count <= phase[1][0])
        done = (count - start[0]) / (end[0] - start[0]) if end[0] > start[0] else 1.0
        return self._anneal(start[1], end[1], done), self._anneal(start[2], end[2], done)

    def _rate(self, base: float, count: int) -> float:
        return base * self._factor_and_momentum(count)[0]

    def _set_other_settings(self, count: int) -> None:
        if self._momentum_name is not None:
            for table in self._tables:
                table[self._momentum_name] = self._factor_and_momentum(count)[1]


class SequentialLR(Schedule):
    """Schedules in turn. At each milestone the next one begins, from the starting rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[Schedule],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        if any(schedule.optimizer is not optimizer for schedule in schedulers):
            raise ValueError("SequentialLR: each schedule must be of the same optimizer")
        if len(milestones) != len(schedulers) - 1 or any(
            early > late for early, late in pairwise([0, *milestones])
        ):
            raise ValueError(
                f"SequentialLR: {len(schedulers)} schedules need {len(schedulers) - 1} "
                f"milestones, in rising order; got {list(milestones)}"
            )
        if len(schedulers) > 1 and any(isinstance(s, OneCycleLR) for s in schedulers):
            raise ValueError("SequentialLR: a OneCycleLR sets its own rates, so it must be alone")
        self.schedulers, self.milestones = list(schedulers), list(milestones)
        for schedule in schedulers:
            schedule._step_aside()
        super().__init__(optimizer, last_epoch)

    def _start(self, afresh: bool) -> None:
        super()._start(afresh=True)  # the present rate bears the first factor of every part

    def _part(self, count: int) -> tuple[Schedule, int]:
        """The schedule whose turn it is, and the steps that it has taken."""
        k = bisect_right(self.milestones, count)
        return self.schedulers[k], count - [0, *self.milestones][k]

    def _rate(self, base: float, count: int) -> float:
        part, steps = self._part(count)
        return part._rate(base, steps)

    def _set_other_settings(self, count: int) -> None:
        part, steps = self._part(count)
        part._set_other_settings(steps)

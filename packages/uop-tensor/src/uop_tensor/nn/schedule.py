"""What all learning-rate schedules share. `curves` has the schedules themselves.

A schedule's rate is a function of a base rate and the step count, so resuming needs only those.
But the schedule is not alone: another one, or the user, may change the rate between its steps. As
in PyTorch, it then goes on from the rate that it finds, by moving its base to fit:

    LinearLR(opt, 0.01) makes 0.1 into 0.001, and a cosine that is made next has the base 0.001.
    The warm-up brings the rate to 0.1. At its first step, the cosine moves its base to 0.1.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from uop_tensor.errors import warn
from uop_tensor.internal import after_step, trace_locals
from uop_tensor.nn.optimizer import Hyperparameters, Optimizer
from uop_tensor.nn.state import host_attribute
from uop_tensor.nn.walk import HostValue, Stateful

_in_use: WeakValueDictionary[int, Schedule] = WeakValueDictionary()  # by id, oldest first


class Schedule(Stateful):
    """Call `step()` after each step of the optimizer, inside `jit` or outside."""

    # Whether it goes on from a rate that another has set. If not, it overwrites that rate.
    _chains = True

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"a schedule takes an nn.Optimizer, not a {type(optimizer).__name__}")
        self.optimizer = optimizer
        self._tables = _tables_with_a_rate(optimizer)
        self._start(afresh=last_epoch >= 0)
        if last_epoch >= 0:
            self.last_epoch = last_epoch + 1
        _in_use[id(self)] = self

    @property
    def last_epoch(self) -> int:
        """The number of steps taken. Setting it sets the optimizer's rates."""
        return self._count

    @last_epoch.setter
    def last_epoch(self, count: int) -> None:
        if self.optimizer.defaults.initial_lr is not None:  # a rate set by hand is overwritten
            self._move_bases()
        self._go_to(count)

    def step(self) -> None:
        trace_locals()[self.optimizer, "scheduled"] = True
        after_step(self._advance)

    def get_last_lr(self) -> list[float]:
        """The rate that each parameter group has now."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def _rate(self, base: float, count: int) -> float:
        """The rate after `count` steps: some number times `base`, plus another."""
        raise NotImplementedError

    def _set_other_settings(self, count: int) -> None:
        """For a schedule that changes more than the rate."""

    def _start(self, afresh: bool) -> None:
        """Stand at step 0: from the present rates, or `afresh` from those before any schedule."""
        loaded = [table.loaded for table in self._tables]
        self.base_lrs = [
            _unscaled(table) if afresh or table.loaded or not self._chains else table["lr"]
            for table in self._tables
        ]
        spent = [_unscaled(t) for t, base in self._bases() if base < 1e-9 * _unscaled(t)]
        if spent and self.optimizer._schedule_has_moved:
            warn(
                f"{type(self).__name__} starts from a rate of 0, where an earlier schedule left "
                f"it. Set opt.lr first (it was {spent[0]}), or join the two with nn.SequentialLR"
            )
        self._go_to(0)
        for table, was_loaded in zip(self._tables, loaded, strict=True):
            table.loaded = was_loaded  # until the schedule learns how far the run had come

    _due: int | None = None  # the count that `_advance` is on its way to

    def _advance(self) -> None:
        """After Ctrl-C this is called again, and must then finish the same step."""
        if self._due is None:
            self._move_bases()
            self._due = self._count + 1
        self._go_to(self._due)
        self._due = None

    def _go_to(self, count: int) -> None:
        rates = [self._rate(base, count) for base in self.base_lrs]
        for (table, base), rate in zip(self._bases(), rates, strict=True):
            initial = base if table.initial_lr is None else table.initial_lr
            if table.loaded and math.isclose(table["lr"], rate, rel_tol=1e-12):
                rate = table["lr"]  # a base that was moved gives the saved rate only to rounding
            table["lr"] = rate
            table.initial_lr = initial
        self._set_other_settings(count)
        self._count = count
        self._written: list[float] | None = [table["lr"] for table in self._tables]
        self.optimizer._schedule_has_moved = count > 0 or bool(self.optimizer._schedule_has_moved)

    def _move_bases(self) -> None:
        """Where a rate is not the one that this schedule wrote, find the base that gives it."""
        if self._written is None:
            return
        tables = _tables_with_a_rate(self.optimizer)
        if len(tables) != len(self._tables):  # a group has left the default for a rate of its own
            place = {id(table): k for k, table in enumerate(self._tables)}
            followed = [place.get(id(table), 0) for table in tables]
            self.base_lrs = [self.base_lrs[k] for k in followed]
            self._tables, self._written = tables, [self._written[k] for k in followed]
        for k, table in enumerate(self._tables):
            if self._chains and table["lr"] != self._written[k] and not table.loaded:
                floor = self._rate(0.0, self._count)
                if slope := self._rate(1.0, self._count) - floor:
                    self.base_lrs[k] = (table["lr"] - floor) / slope

    def _bases(self) -> Iterator[tuple[Hyperparameters, float]]:
        return zip(self._tables, self.base_lrs, strict=True)

    def _step_aside(self) -> None:
        """From now on, another schedule speaks for this one."""
        _in_use.pop(id(self), None)
        self._written = None

    def __del__(self) -> None:
        """A schedule that is replaced before its first step takes its factor with it.

        That happens when a notebook's cell `schedule = LinearLR(opt)` is run twice.
        """
        if getattr(self, "_written", None) is None or self.optimizer._schedule_has_moved:
            return
        others = [s for s in _in_use.values() if s.optimizer is self.optimizer and s is not self]
        if self.optimizer.defaults.initial_lr is not None:
            for k, schedule in enumerate(others):
                schedule._start(afresh=k == 0)

    def _state(self) -> Iterator[tuple[object, object]]:
        yield "base_lrs", HostValue(self._read_bases, self._write_bases, sized=False)
        yield "last_epoch", host_attribute(self, "last_epoch")

    def _read_bases(self) -> NDArray[Any]:
        self._move_bases()
        return np.array(self.base_lrs)

    def _write_bases(self, bases: NDArray[Any]) -> None:
        if bases.shape != (len(self._tables),):
            tables = _tables_with_a_rate(self.optimizer)
            if bases.shape != (len(tables),):
                raise ValueError("the groups that have their own rate differ; load the optimizer")
            self._tables = tables
        self.base_lrs, self._written = bases.tolist(), None


def _tables_with_a_rate(optimizer: Optimizer) -> list[Hyperparameters]:
    """A group with no rate of its own follows the default."""
    return [optimizer.defaults, *(group for group in optimizer.param_groups if "lr" in group)]


def _unscaled(table: Hyperparameters) -> float:
    return table["lr"] if table.initial_lr is None else table.initial_lr

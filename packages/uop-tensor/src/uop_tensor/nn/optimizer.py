"""What all optimizers share: parameters in groups, hyper-parameters, and a step as one plan.

Hyper-parameters live on the host and enter each step as data, so that changing one compiles
nothing and reaches a jitted step too.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir import dtypes
from uop_tensor.engine.modes import no_grad
from uop_tensor.errors import JitError, warn
from uop_tensor.internal import after_step, assume, host_data, take_step, trace_locals, tracing
from uop_tensor.nn.state import RANDOM_STATE, host_attribute
from uop_tensor.nn.variables import Formula, Variable
from uop_tensor.nn.walk import HostValue, Stateful
from uop_tensor.nn.weights import SUCCESSOR
from uop_tensor.tensor import Tensor

Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]
_BELOW_ONE = ("b1", "b2")


class Hyperparameters(dict[str, Any]):
    """Checked values by name. One that is not set here is looked up in `defaults`."""

    defaults: Hyperparameters | None = None
    initial_lr: float | None = None  # while a schedule has scaled "lr", the rate before that
    loaded = False  # whether "lr" is as a checkpoint left it

    def stored(self, name: str) -> Any:
        """The plain value, even under `jit`."""
        if name == "betas":
            return self.stored("b1"), self.stored("b2")
        name = "wd" if name == "weight_decay" else name
        if name in self or self.defaults is None:
            return super().__getitem__(name)
        return self.defaults.stored(name)

    def __getitem__(self, name: str) -> Any:
        if not tracing() or name == "params":
            return self.stored(name)
        return self.as_data(name) if name == "lr" else assume(partial(self.stored, name))

    def as_data(self, name: str) -> Tensor:
        """A tensor that a jitted step fills on each call, so that no rule is ever stale."""
        table = self.in_force()
        if name == "lr":
            return host_data(Formula(lambda lr: lr, (table.rate(),)))
        return host_data(Formula(partial(table.stored, name)))

    def rate(self) -> Variable:
        """The learning rate, which groups that have none of their own share with the defaults."""
        owner = self if "lr" in self or self.defaults is None else self.defaults
        return Variable(owner, "lr", dtypes.f64, partial(self.stored, "lr"))

    def in_force(self) -> Hyperparameters:
        """This table, under any rate that the function being traced has set."""
        notes = trace_locals()
        rate = notes.get((id(self), "lr"))
        if rate is None and "lr" not in self:
            rate = notes.get((id(self.defaults), "lr"))
        if rate is None:
            return self
        table = Hyperparameters(lr=rate)
        table.defaults = self
        return table

    def __setitem__(self, name: str, value: Any) -> None:
        if tracing():
            self._set_in_trace(name, value)
        elif name == "betas":
            self["b1"], self["b2"] = value
        elif name == "weight_decay":
            self["wd"] = value
        elif name in ("lr", "wd", "eps", "momentum", *_BELOW_ONE):
            super().__setitem__(name, _in_range(name, value))
            if name == "lr":
                self.initial_lr, self.loaded = None, False
        else:
            super().__setitem__(name, value)

    def _set_in_trace(self, name: str, value: Any) -> None:
        """A rate that comes from a number among the arguments is traced again when that changes.
        One from anywhere else would be frozen, and its schedule would silently stand still."""
        if name != "lr" or isinstance(value, Tensor) or not trace_locals().get("takes numbers"):
            raise JitError(f"set {name} outside the jitted step, which reads it on every call")
        trace_locals()[id(self), name] = rate = _in_range(name, value)
        after_step(partial(self.__setitem__, name, rate))

    def update(self, *values: Any, **named: Any) -> None:
        for name, value in dict(*values, **named).items():
            self[name] = value

    def get(self, name: str, default: Any = None, /) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


def _in_range(name: str, value: Any) -> float:
    if isinstance(value, tuple | list):
        advice = ". PyTorch's pair goes by keyword here, as betas=, and so must eps= after it"
        raise TypeError(f"{name} is one number; got {value}{advice * (name == 'b1')}")
    if not 0 <= float(value) < (1 if name in _BELOW_ONE else math.inf):
        bound = "below 1" if name in _BELOW_ONE else "finite"
        raise ValueError(f"{name} must be at least 0, and {bound}; got {value}")
    return float(value)


class Hyperparameter:
    """An attribute of an optimizer that is the default for its groups, such as `opt.lr`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: Optimizer | None, owner: type) -> Any:
        if optimizer is None:
            return self
        table = optimizer.defaults
        return table.as_data(self.name) if tracing() else table.stored(self.name)

    def __set__(self, optimizer: Optimizer, value: Any) -> None:
        vars(optimizer).setdefault("defaults", Hyperparameters())[self.name] = value


class Optimizer(Stateful):
    """The base of optimizers. A subclass defines `updates`, or replaces `step` altogether.

    `params` is tensors, or groups of them: dicts with "params" and any hyper-parameters that are
    to differ from the optimizer's. A subclass's public tensors and numbers are in its state dict.
    """

    lr = Hyperparameter()
    # Whether a schedule has taken a step (None if there is none), and whether one had when the
    # checkpoint that was loaded was saved. If only the second holds, the schedule was forgotten.
    _schedule_has_moved: bool | None = None
    _resumed_midway = False

    def __init__(self, params: Params, lr: float = 0.01, **defaults: Any) -> None:
        self.defaults = Hyperparameters()
        for name, value in {"lr": lr, **defaults}.items():
            self.defaults[name] = value
        given: list[Any] = _listed(params)
        if given and isinstance(given[0], Mapping):
            self.param_groups = [self._new_group(group) for group in given]
        else:  # one table, so that `opt.lr` and `opt.param_groups[0]["lr"]` never disagree
            self.defaults["params"] = _leaves(given)
            self.param_groups = [self.defaults]
        self.params: list[Tensor] = [p for group in self.param_groups for p in group["params"]]
        if not self.params:
            raise ValueError("no parameters to optimize; does the model hold its layers?")
        if len({id(p) for p in self.params}) < len(self.params):
            raise ValueError("a parameter is in more than one group")

    def zero_grad(self, *, set_to_none: bool = True) -> None:
        for p in self.params:
            p.grad = None if set_to_none or p.grad is None else p.zeros_like()

    def updates(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Pairs of a tensor (a parameter, or state of the optimizer's own) and its next value."""
        return ()

    def step(self, *extra: Tensor) -> None:
        """Update the parameters that have a gradient, and realize `extra`, all in one plan.

        If that fails, nothing has changed.
        """
        if tracing() and (self, "scheduled") in trace_locals():
            raise RuntimeError("inside a jitted function, step the schedule after the optimizer")
        if self._resumed_midway and self._schedule_has_moved is False and self.defaults.loaded:
            warn(
                "the optimizer was loaded in the middle of a schedule, but its schedule starts "
                "from step 0. Save and load the schedule too, or set its last_epoch. To start "
                "anew, set opt.lr before making the schedule"
            )
        _check_none_is_replaced(self.params)
        take_step(self._whole_step, extra)

    def _whole_step(self) -> Iterable[tuple[Tensor, Tensor]]:
        """`updates`, with any `after_step` that is to happen together with them or not at all."""
        return self.updates()

    def _new_group(self, given: Mapping[str, Any]) -> Hyperparameters:
        if not isinstance(given, Mapping) or "params" not in given:
            raise TypeError('each parameter group must be a dict with "params"')
        group = Hyperparameters()
        group.defaults = self.defaults
        for name, value in given.items():
            group[name] = _leaves(value) if name == "params" else value
        if unknown := group.keys() - self.defaults.keys() - {"params", "name"}:
            raise ValueError(
                f"{type(self).__name__} has no {', '.join(sorted(unknown))}; "
                f"a group may set {', '.join(self.defaults)}"
            )
        return group

    def _state(self) -> Iterator[tuple[object, object]]:
        for name, value in vars(self).items():
            if name not in ("params", "param_groups", "defaults") and not name.startswith("_"):
                yield name, host_attribute(self, name) or value
        for name in self.defaults:
            if isinstance(self.defaults.stored(name), float):
                yield name, _host_setting([self.defaults, *self.param_groups], name)
        yield "initial_lr", _initial_rates([self.defaults, *self.param_groups])
        yield "scheduled", self._midway_flag()
        yield "random_state", RANDOM_STATE

    def _midway_flag(self) -> HostValue:
        return HostValue(
            lambda: np.array(self._schedule_has_moved or self._resumed_midway),
            lambda flag: setattr(self, "_resumed_midway", bool(flag)),
            optional=True,
        )


def _check_none_is_replaced(params: list[Tensor]) -> None:
    for old in params:
        new = getattr(old, SUCCESSOR)() if hasattr(old, SUCCESSOR) else None
        if new is None or any(new is p for p in params):
            continue
        if new.is_leaf and new.requires_grad:
            warn(
                f"a layer's weight of shape {old.shape} was replaced after the optimizer was made, "
                "which still trains the old one. Use weight.assign(...), or make a new optimizer"
            )


def _listed(params: Iterable[Any]) -> list[Any]:
    if isinstance(params, Tensor | Mapping) or not isinstance(params, Iterable):
        found = type(params).__name__
        raise TypeError(f"expected a list such as nn.parameters(model); got a {found}")
    return list(params)


def _leaves(params: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [params] if isinstance(params, Tensor) else _listed(params)
    for p in tensors:
        if not isinstance(p, Tensor):
            found = type(p).__name__
            raise TypeError(f"expected tensors, as nn.parameters(model) gives; got a {found}")
        if not p.is_leaf:
            raise ValueError(f"{p!r} is computed from parameters, and cannot be one itself")
    return list({id(p): p for p in tensors}.values())


def _host_setting(tables: list[Hyperparameters], name: str) -> HostValue:
    """One hyper-parameter as a vector: the default, then each group's own value or else NaN."""

    def write(values: NDArray[Any]) -> None:
        for table, value in zip(tables, values.tolist(), strict=True):
            if math.isnan(value) and table is not tables[0]:
                table.pop(name, None)
            elif name == "lr":  # unlike a rate set by hand, this leaves `initial_lr` alone
                dict.__setitem__(table, name, _in_range(name, value))
                table.loaded = True
            else:
                table[name] = value

    return HostValue(lambda: np.array([dict.get(t, name, math.nan) for t in tables]), write)


def _initial_rates(tables: list[Hyperparameters]) -> HostValue:
    """Each table's `initial_lr`, or NaN where it has none."""

    def read() -> NDArray[Any]:
        return np.array([math.nan if t.initial_lr is None else t.initial_lr for t in tables])

    def write(rates: NDArray[Any]) -> None:
        for table, rate in zip(tables, rates.tolist(), strict=True):
            table.initial_lr = None if math.isnan(rate) else _in_range("lr", rate)

    return HostValue(read, write, optional=True)


def clip_grad_norm(
    params: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Scale the gradients down so that their joint norm is at most `max_norm`.

    Returns the norm before scaling. It is lazy, so all of this joins the step's plan.
    """
    if not norm_type > 0 or (not isinstance(max_norm, Tensor) and not max_norm >= 0):
        raise ValueError(f"need max_norm >= 0 and norm_type > 0; got {max_norm} and {norm_type}")
    pairs = [(p, p.grad) for p in _leaves(params) if p.grad is not None and p.numel()]
    if not pairs:
        return Tensor(0.0)
    with no_grad():
        norm = _norm([g.float() if g.dtype.is_storage else g for _, g in pairs], norm_type)
        scale = (max_norm / (norm + 1e-6)).minimum(1.0)
        for p, grad in pairs:
            p.grad = (grad * scale).cast(grad.dtype)
    return norm


def _norm(tensors: list[Tensor], order: float) -> Tensor:
    if order == math.inf:
        return Tensor.stack([t.abs().max() for t in tensors]).max()
    first, *rest = [(t.square() if order == 2 else t.abs() ** order).sum() for t in tensors]
    total = sum(rest, first)
    return total.sqrt() if order == 2 else total ** (1 / order)

"""What is set on the class `Tensor` itself, as in `Tensor.training = True`."""

from __future__ import annotations

from typing import Any

import numpy as np

from uop_ir import configure
from uop_tensor.engine import random
from uop_tensor.engine.handle import state


class ClassSettings(type):
    """The metaclass of `Tensor`: a property of a class lives in the class's own class."""

    _opt: Any = None
    _fuse_reduce: Any = None

    @property
    def opt(cls) -> Any:
        """The scheduler, as `options(scheduler=)` takes it, or None for the usual one."""
        return ClassSettings._opt

    @opt.setter
    def opt(cls, scheduler: Any) -> None:
        configure(scheduler=scheduler)
        ClassSettings._opt = scheduler

    @property
    def fuse_reduce(cls) -> Any:
        """Whether a reduction may be fused into its reader: a bool, a function of both, or None."""
        return ClassSettings._fuse_reduce

    @fuse_reduce.setter
    def fuse_reduce(cls, allowed: Any) -> None:
        configure(fuse_reduce=allowed)
        ClassSettings._fuse_reduce = allowed

    @property
    def training(cls) -> bool:
        """Whether dropout and batch norm train, on this thread."""
        return state.training

    @training.setter
    def training(cls, training: bool) -> None:
        state.training = bool(training)

    @property
    def rng(cls) -> np.random.Generator:
        """The generator behind `randn`, `uniform` and their like."""
        return random.host()

    @rng.setter
    def rng(cls, generator: np.random.Generator) -> None:
        random.set_host(generator)

"""Training or evaluation. The mode belongs to the thread (`Tensor.training`), not to a model."""

from __future__ import annotations

from contextlib import AbstractContextManager

from uop_tensor.engine.modes import TrainingBlock
from uop_tensor.tensor import Tensor


def train(mode: bool = True) -> AbstractContextManager[object]:
    """From now on, dropout drops and batch norm learns. In a `with`, until the block ends."""
    if not isinstance(mode, bool):
        raise TypeError("the mode belongs to the thread, not to a model: call nn.train() bare")
    restore = TrainingBlock()
    Tensor.training = mode
    return restore


def eval() -> AbstractContextManager[object]:
    """The same as `train(False)`. Gradients are still recorded: `no_grad` turns those off."""
    return train(False)

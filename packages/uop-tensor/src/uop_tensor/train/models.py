"""The classifiers of `uop train`: from f32 images `(n, channels, h, w)` to `(n, classes)`."""

from __future__ import annotations

import math
from collections.abc import Callable

from uop_ir import UopError
from uop_tensor.nn import Conv2d, Linear
from uop_tensor.tensor import Tensor

Shape = tuple[int, ...]
Model = Callable[[Tensor], Tensor]


class Softmax:
    """Softmax regression: one linear layer."""

    def __init__(self, image: Shape, classes: int) -> None:
        self.output = Linear(math.prod(image), classes)

    def __call__(self, x: Tensor) -> Tensor:
        return self.output(x.flatten(1))


class MLP:
    """One hidden layer of 128: on MNIST, 784-128-10."""

    def __init__(self, image: Shape, classes: int) -> None:
        self.hidden, self.output = Linear(math.prod(image), 128), Linear(128, classes)

    def __call__(self, x: Tensor) -> Tensor:
        return self.output(self.hidden(x.flatten(1)).relu())


class CNN:
    """Two 5 by 5 convolutions, of 16 and 32 channels, each with ReLU and pooling; then a linear."""

    def __init__(self, image: Shape, classes: int) -> None:
        channels, height, width = image
        if min(height, width) < 4:
            raise UopError(f"the cnn needs images of 4 by 4 or more; these are {height} by {width}")
        self.conv1 = Conv2d(channels, 16, 5, padding=2)
        self.conv2 = Conv2d(16, 32, 5, padding=2)
        self.output = Linear(32 * (height // 4) * (width // 4), classes)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.conv1(x).relu().max_pool2d(2)
        x = self.conv2(x).relu().max_pool2d(2)
        return self.output(x.flatten(1))


MODELS: dict[str, Callable[[Shape, int], Model]] = {"mlp": MLP, "cnn": CNN, "softmax": Softmax}
DEFAULT_RATES = {"mlp": 1e-3, "cnn": 3e-3, "softmax": 1e-2}

"""The basic layers. Each is a plain class with its tensors as attributes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from uop_tensor.internal import adopt
from uop_tensor.nn.quantized import Transposed
from uop_tensor.nn.weights import Weight
from uop_tensor.tensor import Tensor


def filled(shape: int | Sequence[int], value: float, *, requires_grad: bool = True) -> Tensor:
    """An f32 tensor with memory of its own, so that the first step's plan serves every step."""
    return adopt(np.full(shape, value, np.float32), requires_grad)


def check_sizes(layer: object, **sizes: int) -> None:
    for name, size in sizes.items():
        if not hasattr(size, "__index__") or operator.index(size) < 1:
            raise ValueError(f"{type(layer).__name__}: {name} must be 1 or more; got {size!r}")


def check_probability(layer: object, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{type(layer).__name__}: a probability is from 0 to 1; got {p}")


class Linear:
    """`x @ weight + bias`, from `(..., n_in)` to `(..., n_out)`.

    `weight` is `(n_in, n_out)`, the transpose of PyTorch's, uniform in ±1/√n_in. `bias` is zero.
    """

    weight, bias = Weight[Tensor](), Weight[Tensor | None]()

    def __init__(self, n_in: int, n_out: int, bias: bool = True) -> None:
        check_sizes(self, n_in=n_in, n_out=n_out)
        bound = n_in**-0.5
        self.weight = Tensor.uniform(n_in, n_out, low=-bound, high=bound, requires_grad=True)
        self.bias = filled(n_out, 0) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(held := self.__dict__.get("weight"), Transposed):
            return held.T.linear(x, self.bias)
        return x.linear(self.weight, self.bias)


class Embedding:
    """Row `i` of `weight` for each integer `i`. `weight` is `(vocab, dim)`, normal times 0.02."""

    weight = Weight[Tensor]()

    def __init__(self, vocab: int, dim: int) -> None:
        check_sizes(self, vocab=vocab, dim=dim)
        draws = Tensor.rng.standard_normal((vocab, dim)).astype(np.float32)
        self.weight = adopt(draws * np.float32(0.02), requires_grad=True)

    def __call__(self, ids: Tensor) -> Tensor:
        return self.weight.embedding(ids)


class Dropout:
    """In training, zero each element with probability `p`, and scale the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5) -> None:
        check_probability(self, p)
        self.p = p

    def __call__(self, x: Tensor) -> Tensor:
        return x.dropout(self.p)


class Sequential(list[Callable[[Tensor], Tensor]]):
    """Layers or functions in turn: `Sequential(Linear(4, 8), Tensor.relu, Linear(8, 2))`."""

    def __init__(self, *layers: Callable[[Tensor], Tensor]) -> None:
        if strangers := [type(layer).__name__ for layer in layers if not callable(layer)]:
            raise TypeError(f"Sequential takes layers, as in Sequential(*layers); got {strangers}")
        super().__init__(layers)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Sequential(*found) if isinstance(index, slice) else found

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self:
            x = layer(x)
        return x

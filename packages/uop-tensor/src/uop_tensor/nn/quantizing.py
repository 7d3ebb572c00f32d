"""`quantize`: put `Quantized` matrices in the place of a model's weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from uop_tensor.engine.memory import release_idle
from uop_tensor.nn.layers import Embedding, Linear
from uop_tensor.nn.quantized import Quantized, Transposed, check_format, check_matrix
from uop_tensor.nn.walk import holders
from uop_tensor.nn.weights import Tied
from uop_tensor.tensor import Tensor

Model = TypeVar("Model")


class _Use(NamedTuple):
    """A layer that holds a weight, as its own or through a `Tied`."""

    name: str
    layer: Linear | Embedding

    @property
    def held(self) -> Tensor | Tied | Quantized | Transposed:
        held: Tensor | Tied | Quantized | Transposed = vars(self.layer)["weight"]
        return held

    @property
    def source(self) -> Tensor | Quantized | Transposed:
        held = self.held
        return held.source if isinstance(held, Tied) else held


def quantize(model: Model, bits: int = 8, block: int = 32) -> Model:
    """Keep the weight of each `Linear` and `Embedding` in 8 or 4 bits. It gives `model` back.

    Each `block` weights along a layer's inputs, or along an embedding, share a scale. Tied weights
    stay tied. Quantised weights are frozen, and those that are quantised already are left so.
    """
    check_format(bits, block)
    layers = {
        id(layer): _Use(f"{name}.weight".lstrip("."), layer)
        for name, layer in holders(model)
        if isinstance(layer, Linear | Embedding)
    }
    if not layers:
        raise ValueError(f"quantize: this {type(model).__name__} holds no Linear or Embedding")
    sharing: dict[int, list[_Use]] = defaultdict(list)
    for use in layers.values():
        if isinstance(use.source, Tensor):
            check_matrix(use.source, use.name)  # first, so that an error changes nothing
            sharing[id(use.source)].append(use)
    for uses in sharing.values():  # one at a time, so that each frees its floats for the next
        _replace(uses, bits, block)
    release_idle()
    return model


def _replace(uses: list[_Use], bits: int, block: int) -> None:
    """Quantise the one tensor that all these layers hold. The first to own it sets the layout."""
    owner = min(uses, key=lambda use: isinstance(use.held, Tied))
    source = owner.source
    assert isinstance(source, Tensor)
    # A Linear's inputs run down its weight's columns, and a Tied weight is mostly a transpose.
    turned = isinstance(owner.layer, Linear) != isinstance(owner.held, Tied)
    matrix = Quantized(source.T if turned else source, bits, block)
    for use in uses:
        held = use.held
        if isinstance(held, Tied):
            vars(use.layer)["weight"] = Tied(
                matrix, _OfTranspose(held.view) if turned else held.view
            )
        else:
            vars(use.layer)["weight"] = Transposed(matrix) if turned else matrix


@dataclass(frozen=True)
class _OfTranspose:
    """A view of a weight, taken of its transpose. Unlike a lambda, it can be pickled."""

    view: Callable[[Tensor], Tensor]

    def __call__(self, matrix: Tensor, /) -> Tensor:
        return self.view(matrix.T)

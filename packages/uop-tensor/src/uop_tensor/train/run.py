"""A training run: a model, AdamW and a stream of batches, which can be saved and taken up again.

Images stay bytes until they are inside a step, so the data set takes a quarter of the memory.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_data import Images
from uop_ir import dtypes
from uop_tensor import Tensor, jit, nn, no_grad
from uop_tensor.internal import adopt
from uop_tensor.nn.state import json_to_bytes
from uop_tensor.train.models import MODELS

# Images in one batch of evaluation: enough to keep the cores busy, and little memory.
EVALUATION_BATCH = 250


@dataclass(frozen=True)
class Recipe:
    """What decides a run's every bit. `last_step` is where it is to stop."""

    model: str
    data: str
    image: tuple[int, ...]
    classes: int
    batch_size: int
    lr: float
    seed: int
    last_step: int


@dataclass(frozen=True)
class Checkpoint:
    """A file of `uop train --save`: `model.*`, `opt.*`, `losses`, and the rest as JSON in `run`."""

    recipe: Recipe
    batches: np.random.Generator
    losses: list[float]
    state: dict[str, Tensor]

    @staticmethod
    def load(path: Path) -> Checkpoint:
        state = nn.load(path)
        try:
            run = json.loads(state.pop("run").numpy().tobytes())
            recipe = Recipe(**run["recipe"] | {"image": tuple(run["recipe"]["image"])})
            batches = np.random.default_rng(0)
            batches.bit_generator.state = run["batches"]
            losses = [float(loss) for loss in state.pop("losses").numpy()]
            if recipe.model not in MODELS:
                raise ValueError(recipe.model)
        except (KeyError, TypeError, ValueError):
            raise nn.CheckpointError(f"{path} was not written by `uop train --save`") from None
        return Checkpoint(recipe, batches, losses, state)


class Run:
    """The state of training. `losses` has one for each step so far, earlier processes' too."""

    def __init__(self, recipe: Recipe, start: Checkpoint | None = None) -> None:
        Tensor.manual_seed(recipe.seed)
        self.recipe = recipe
        self.model = model = MODELS[recipe.model](recipe.image, recipe.classes)
        self.opt = opt = nn.AdamW(nn.parameters(model))
        self.batches = start.batches if start else np.random.default_rng(recipe.seed)
        self.losses = start.losses if start else []
        if start:
            nn.load_state_dict({"model": model, "opt": opt}, start.state)
        opt.lr = recipe.lr
        self._update = jit(self.update)

    def update(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """One step on a batch. Gives its loss."""
        loss = self._backward(pixels, labels)
        self.opt.step(loss)
        return loss

    def _backward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        loss = self.model(_floats(pixels)).cross_entropy(labels)
        self.opt.zero_grad()
        loss.backward(self.opt.params)
        return loss

    def may_stop(self, asked: bool) -> bool:
        """Whether to stop now, given whether the user has asked to."""
        return asked

    def step(self, images: Images) -> None:
        rows = self.batches.integers(0, len(images), self.recipe.batch_size)
        loss = self._update(adopt(images.pixels[rows]), adopt(images.labels[rows]))
        self.losses.append(loss.item())

    def logits(self, images: Images) -> NDArray[np.float32]:
        """The model's output for every image. The last batch wraps round, so one plan serves."""
        size, found = min(len(images), EVALUATION_BATCH), []
        with no_grad():
            for start in range(0, len(images), size):
                pixels = images.pixels.take(range(start, start + size), axis=0, mode="wrap")
                found.append(self.model(_floats(adopt(pixels))).numpy())
        return np.concatenate(found)[: len(images)]

    def snapshot(self) -> dict[str, NDArray[Any]]:
        """What `Checkpoint.load` reads, once `nn.save` has written it."""
        state = nn.state_dict({"model": self.model, "opt": self.opt})
        run = {"recipe": asdict(self.recipe), "batches": self.batches.bit_generator.state}
        arrays = {name: tensor.numpy() for name, tensor in state.items()}
        arrays["run"], arrays["losses"] = json_to_bytes(run), np.array(self.losses, np.float32)
        return arrays


def _floats(pixels: Tensor) -> Tensor:
    return (pixels.float() / 255).contiguous() if pixels.dtype is dtypes.u8 else pixels

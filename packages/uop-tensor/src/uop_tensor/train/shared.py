"""A training run that the ranks of an MPI job share."""

from __future__ import annotations

import json
from dataclasses import asdict

import numpy as np

from uop_data import Images
from uop_tensor import Tensor, jit
from uop_tensor.distributed import World
from uop_tensor.internal import adopt
from uop_tensor.nn.state import json_to_bytes
from uop_tensor.train.run import Checkpoint, Recipe, Run


class SharedRun(Run):
    """Every rank draws the batches that one process would, and works on its own rows of each."""

    def __init__(self, recipe: Recipe, start: Checkpoint | None, world: World) -> None:
        super().__init__(recipe, start)
        self.world, self._stop_asked, self._stop_agreed = world, False, False
        settings = asdict(recipe) | {"data": None, "step": len(self.losses)}  # paths may differ
        settings["batches"] = json.dumps(self.batches.bit_generator.state)
        world.check_same({name: adopt(json_to_bytes(x)) for name, x in settings.items()})
        world.broadcast({"model": self.model, "opt": self.opt})
        self._shared_update = jit(self._update_together)

    def step(self, images: Images) -> None:
        rows = self.world.shard(self.batches.integers(0, len(images), self.recipe.batch_size))
        batch = images.pixels[rows], images.labels[rows], np.array(self._stop_asked, np.float32)
        loss, stop = self._shared_update(*map(adopt, batch)).numpy().tolist()
        self.losses.append(loss)
        self._stop_agreed = stop > 0

    def may_stop(self, asked: bool) -> bool:
        """Ctrl-C reaches the ranks at different steps, so the wish travels with the gradients."""
        self._stop_asked = asked
        return self._stop_agreed

    def _update_together(self, pixels: Tensor, labels: Tensor, stop: Tensor) -> Tensor:
        own = Tensor.stack([self._backward(pixels, labels), stop])
        shared = self.world.average_gradients(self.opt.params, own, count=len(labels))
        self.opt.step(shared)
        return shared

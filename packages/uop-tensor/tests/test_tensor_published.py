"""The published MNIST run."""

import os

import numpy as np
import pytest

from uop_data import mnist
from uop_tensor import Tensor
from uop_tensor.nn import AdamW, Linear, parameters


@pytest.mark.skipif("UOP_DATA_MIRROR" not in os.environ, reason="needs a local copy of MNIST")
def test_mnist_mlp_reproduces_the_published_run():
    images, labels, test_images, test_labels = mnist()
    Tensor.manual_seed(0)
    hidden, output = Linear(784, 128), Linear(128, 10)
    opt = AdamW(parameters([hidden, output]), lr=1e-3)
    batches, losses = np.random.default_rng(0), []
    for _ in range(600):
        rows = batches.integers(0, len(images), 128)
        loss = output(hidden(Tensor(images[rows])).relu()).cross_entropy(Tensor(labels[rows]))
        opt.zero_grad()
        loss.backward(opt.params)
        opt.step(loss)
        losses.append(loss.item())
    assert losses[0] == pytest.approx(2.3134, abs=1e-4)
    assert [*losses[100::100], losses[-1]] == pytest.approx(
        [0.3881, 0.3272, 0.2496, 0.2643, 0.2517, 0.2162], abs=5e-3
    )
    guesses = output(hidden(Tensor(test_images)).relu()).argmax(-1).numpy()
    assert (guesses == test_labels).mean() == pytest.approx(0.9406, abs=0.0015)

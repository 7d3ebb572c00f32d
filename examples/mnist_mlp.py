"""A 784-128-10 MLP on MNIST, in the plain loop: no jit. It reaches 94% in 600 steps."""

import numpy as np

from uop_data import mnist
from uop_tensor import Tensor
from uop_tensor.nn import AdamW, Linear, parameters


class MLP:
    def __init__(self):
        self.hidden, self.output = Linear(784, 128), Linear(128, 10)

    def __call__(self, x):
        return self.output(self.hidden(x).relu())


images, labels, test_images, test_labels = mnist()
Tensor.manual_seed(0)
model = MLP()
opt = AdamW(parameters(model), lr=1e-3)
batches = np.random.default_rng(0)

for step in range(600):
    rows = batches.integers(0, len(images), 128)
    loss = model(Tensor(images[rows])).cross_entropy(Tensor(labels[rows]))
    opt.zero_grad()
    loss.backward(opt.params)  # nothing has run yet: this only extends the graph
    opt.step(loss)  # forward, backward and update, as one compiled plan
    if step % 100 == 0 or step == 599:
        print(f"step {step:3}: loss {loss.item():.4f}")

guesses = model(Tensor(test_images)).argmax(-1).numpy()
print(f"test accuracy {(guesses == test_labels).mean():.2%}")

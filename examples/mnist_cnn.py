"""A CNN on MNIST, with batch norm, dropout, a cosine schedule and a jitted step."""

import argparse

import numpy as np

from uop_data import load_images
from uop_tensor import Tensor, jit, nn, no_grad


class CNN:
    def __init__(self):
        self.conv1, self.norm1 = nn.Conv2d(1, 16, 5, padding=2, bias=False), nn.BatchNorm2d(16)
        self.conv2, self.norm2 = nn.Conv2d(16, 32, 5, padding=2, bias=False), nn.BatchNorm2d(32)
        self.dropout, self.output = nn.Dropout(0.1), nn.Linear(32 * 7 * 7, 10)

    def __call__(self, x):
        x = self.norm1(self.conv1(x).max_pool2d(2)).relu()
        x = self.norm2(self.conv2(x).max_pool2d(2)).relu()
        return self.output(self.dropout(x.flatten(1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist", help="mnist, sample, or other 28 by 28 images")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    train, test = load_images(args.data)
    model = CNN()
    opt = nn.AdamW(nn.parameters(model), lr=3e-3, wd=0.01)
    schedule = nn.CosineAnnealingLR(opt, args.steps, warmup=args.steps // 20)

    @jit
    def train_step(images, labels):
        loss = model(images).cross_entropy(labels)
        opt.zero_grad()
        loss.backward()
        opt.step(loss)
        return loss

    batches = np.random.default_rng(0)
    with nn.train():
        for step in range(args.steps):
            rows = batches.integers(0, len(train), 64)
            loss = train_step(Tensor(train.floats(rows)), Tensor(train.labels[rows]))
            schedule.step()
            if step % 100 == 0:
                print(f"step {step:4}: loss {loss.item():.4f}", flush=True)

    with no_grad():
        parts = (Tensor(test.floats(slice(i, i + 250))) for i in range(0, len(test), 250))
        guesses = np.concatenate([model(part).argmax().numpy() for part in parts])
    print(f"test accuracy {(guesses == test.labels).mean():.2%}")


if __name__ == "__main__":
    main()

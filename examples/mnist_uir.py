"""Write the course's lab program: softmax regression on MNIST, as one .uir file and its data.

    python examples/mnist_uir.py lab
    uop run --print %right lab/mnist.uir
    uop render lab/mnist.uir > lab/kernel.c

The weights are 784 x 10, start as zeros and have no bias. Each step takes the next 100 digits of
the bundled sample and updates the weights in place. At the end, the number of right answers among
the 1000 test digits is stored in slot 5.
"""

import argparse
import hashlib
from pathlib import Path

import numpy as np

from uop_data import load_images

PIXELS, CLASSES, BATCH, LEARNING_RATE = 784, 10, 100, 1.0
LAB_STEPS, LAB_RIGHT = 50, 864


class Program:
    """Lines of .uir. Calling it adds one, and returns its name."""

    def __init__(self, folder):
        self.folder, self.lines, self.slots = folder, [], 0

    def __call__(self, op, /, *operands, name=None, **attributes):
        name = f"%{name or len(self.lines)}"
        words = [f"{key}={value}".replace(",", "") for key, value in attributes.items()]
        self.lines.append(" ".join([name, "=", op, *map(str, operands), *words]))
        return name

    def buffer(self, name, size, dtype, **contents):
        self.slots += 1
        return self("buffer", size, name=name, dtype=dtype, slot=self.slots - 1, **contents)

    def file(self, name, array, dtype):
        raw = array.astype({"f32": "<f4", "i32": "<i4"}[dtype]).tobytes()
        url = f"data/{name}.{dtype}"
        (self.folder / url).write_bytes(raw)
        return self.buffer(name, array.size, dtype, url=url, sha256=hashlib.sha256(raw).hexdigest())


def across_classes(p, values, rows):
    """One value for each row, repeated along it."""
    return p("expand", p("reshape", values, shape=[rows, 1]), shape=[rows, CLASSES])


def reduce_classes(p, matrix, op):
    return p("reduce", p("permute", matrix, order=[1, 0]), op=op)


def class_numbers(p, rows):
    row = p("reshape", p("stack", *range(CLASSES)), shape=[1, CLASSES])
    return p("expand", row, shape=[rows, CLASSES])


def logits_of(p, images, weights, rows):
    x = p("reshape", p("load", images), shape=[rows, PIXELS])
    return p("matmul", x, p("reshape", weights, shape=[PIXELS, CLASSES]))


def cross_entropy(p, logits, labels):
    largest = p("detach", reduce_classes(p, logits, "max"))
    shifted = p("sub", logits, across_classes(p, largest, BATCH))
    total = reduce_classes(p, p("exp", shifted), "add")
    log_softmax = p("sub", shifted, across_classes(p, p("log", total), BATCH))
    is_label = p("cmpeq", across_classes(p, labels, BATCH), class_numbers(p, BATCH))
    picked = p("mul", log_softmax, p("cast", is_label, dtype="f32"))
    return p("mul", p("reduce", picked, op="add", pop=2), -1 / BATCH)


def train_step(p, memory, images, labels, start):
    """The version of the weights after one batch."""
    weights = p("load", memory)
    batch = p("shrink", images, start * PIXELS, shape=[BATCH * PIXELS])
    answers = p("load", p("shrink", labels, start, shape=[BATCH]))
    loss = cross_entropy(p, logits_of(p, batch, weights, BATCH), answers)
    rate = p("expand", LEARNING_RATE, shape=[PIXELS * CLASSES])
    updated = p("sub", weights, p("mul", p("gradient", loss, weights), rate))
    return p("after", memory, p("store", memory, updated))


def count_right(p, memory, images, labels, rows):
    """How many rows have their first largest logit at their label."""
    logits = logits_of(p, images, p("load", memory), rows)
    beaten = p("cmplt", logits, across_classes(p, reduce_classes(p, logits, "max"), rows))
    none = p("expand", -CLASSES, shape=[rows, CLASSES])
    candidates = p("where", beaten, none, p("neg", class_numbers(p, rows)))
    guess = p("neg", reduce_classes(p, candidates, "max"))
    return p("reduce", p("cast", p("cmpeq", guess, p("load", labels)), dtype="i32"), op="add")


def write_lab(folder, steps=LAB_STEPS):
    """Write `folder`/mnist.uir and `folder`/data. Past 50 steps, the batches come round again."""
    (folder / "data").mkdir(parents=True, exist_ok=True)
    train, test = load_images("sample")
    p = Program(folder)
    images = p.file("train_images", train.floats(), "f32")
    labels = p.file("train_labels", np.asarray(train.labels), "i32")
    test_images = p.file("test_images", test.floats(), "f32")
    test_labels = p.file("test_labels", np.asarray(test.labels), "i32")
    weights = p.buffer("weights", PIXELS * CLASSES, "f32")
    score = p.buffer("score", 1, "i32")
    for step in range(steps):
        p.lines.append(f"\n# step {step}")
        weights = train_step(p, weights, images, labels, step * BATCH % len(train))
    p.lines.append("\n# test")
    count = count_right(p, weights, test_images, test_labels, len(test))
    stored = p("after", score, p("store", p("shrink", score, 0, shape=[]), count))
    right = p("load", p("shrink", stored, 0, shape=[]), name="right")
    if steps == LAB_STEPS:
        p("assert", right, LAB_RIGHT, name="as_published")
    headers = [f"# render check: slot 5 >= {LAB_RIGHT}", "# time: 10", "# max_bytes: 100000"]
    title = f"# Softmax regression on MNIST, {steps} steps. Written by examples/mnist_uir.py."
    path = folder / "mnist.uir"
    path.write_text("\n".join([*headers * (steps == LAB_STEPS), title, *p.lines, ""]))
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, nargs="?", default=Path("lab"), help="(default: lab)")
    parser.add_argument("--steps", type=int, default=LAB_STEPS, help="(default: 50)")
    args = parser.parse_args()
    print(write_lab(args.folder, args.steps))

"""Write a model from `uop train --save` as C that needs no Python.

examples:
  uop export cnn.safetensors -o cnn && cd cnn && cc -O2 *.c -lm && ./a.out
  uop export cnn.safetensors -o step --train --numerics exact --target neon
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from uop_data import load_images
from uop_ir import UopError
from uop_tensor import Tensor, export
from uop_tensor.train.run import Checkpoint, Recipe, Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, help="a file from `uop train --save`")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write into")
    add("--name", help="of the files, and the start of each C name (default: mlp, cnn or softmax)")
    add("--train", action="store_true", help="export the training step, with AdamW's state")
    add("--batch-size", type=int, metavar="N", help="default: 1, or with --train the checkpoint's")
    add("--numerics", choices=("fast", "exact"), help="exact has the same bits on any machine")
    add("--target", default="c11", help="c11 (the default), sse2, neon, avx2, avx512 or native")
    add("--threads", type=int, default=1, metavar="N", help="more than 1 needs POSIX threads")
    add("--embed", action="store_true", help="compile the weights in")


def run(args: argparse.Namespace) -> int:
    start = Checkpoint.load(args.checkpoint)
    recipe, size = start.recipe, args.batch_size
    if size is None:
        size = recipe.batch_size if args.train else 1
    if not 1 <= size < 2**31:
        raise UopError(f"--batch-size is {size}; it must be 1 or more, and below 2**31")
    training = Run(recipe, start)
    model, opt = training.model, training.opt

    def classify(images: Tensor) -> dict[str, Tensor]:
        logits = model(images)
        return {"logits": logits, "classes": logits.argmax()}

    def step(images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        loss = model(images).cross_entropy(labels)
        opt.zero_grad()
        loss.backward(opt.params)
        opt.step(loss)
        return {"loss": loss}

    images, labels = _examples(recipe, size)
    files = export(
        step if args.train else classify,
        *((images, labels) if args.train else (images,)),
        path=args.output,
        name=recipe.model if args.name is None else args.name,
        numerics=args.numerics,
        target=args.target,
        threads=args.threads,
        embed=args.embed,
    )
    print(f"wrote {', '.join(file.name for file in files)} in {args.output}")
    march = " -march=native" * (args.target in ("avx2", "avx512", "native"))
    print(f"build there with: cc -O2{march} *.c -lm{' -pthread' * (args.threads > 1)}")
    return 0


def _examples(recipe: Recipe, size: int) -> tuple[Tensor, Tensor]:
    """The demo's inputs: test digits for a model of digits, and otherwise blank images."""
    if recipe.data not in ("sample", "mnist"):
        return Tensor.zeros(size, *recipe.image), Tensor(np.zeros(size, np.int32))
    test = load_images("sample")[1]
    rows = np.arange(size) % len(test)
    return Tensor(test.pixels[rows] / np.float32(255)), Tensor(test.labels[rows])

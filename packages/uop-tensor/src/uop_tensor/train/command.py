"""Train an image classifier through the compiler, and report its test accuracy.

examples:
  uop train
  uop train --data mnist --model cnn --save cnn.safetensors --plot cnn.png
  uop train --resume cnn.safetensors --steps 300
  mpiexec -n 2 uop train --distributed
"""

from __future__ import annotations

import argparse
import io
import json
import math
import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

from uop_data import Images, load_images
from uop_ir import UopError
from uop_tensor import nn
from uop_tensor.distributed import World
from uop_tensor.train.models import DEFAULT_RATES, MODELS
from uop_tensor.train.plot import check_can_plot, plot
from uop_tensor.train.run import Checkpoint, Recipe, Run
from uop_tensor.train.shared import SharedRun

DEFAULT_STEPS, DEFAULT_BATCH = 600, 128
INTERRUPTED = 130  # the shell's status for Ctrl-C


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, rates = parser.add_argument, ", ".join(f"{k} {v}" for k, v in DEFAULT_RATES.items())
    add(
        "--data",
        metavar="SOURCE",
        help="sample (the default: bundled digits), mnist, a folder of IDX files, or an .npz file",
    )
    add("--model", choices=MODELS, help="default: mlp")
    add(
        "--steps",
        type=_at_least(0, int),
        metavar="N",
        help=f"steps to take now (default: {DEFAULT_STEPS}, or what an interrupted run has left)",
    )
    add(
        "--batch-size", type=_at_least(1, int, 2**31), metavar="N", help=f"default: {DEFAULT_BATCH}"
    )
    add("--lr", type=_at_least(0, float), help=f"AdamW's learning rate (default: {rates})")
    add("--seed", type=_at_least(0, int), help="for the weights and the batches (default: 0)")
    add("--save", type=Path, metavar="FILE", help="write a checkpoint at the end, or on Ctrl-C")
    add("--resume", type=Path, metavar="FILE", help="go on from a checkpoint, with its settings")
    add("--plot", type=Path, metavar="FILE.png", help="draw the loss and the worst mistakes")
    add("--json", action="store_true", help="print the results as one JSON object")
    add("--distributed", action="store_true", help="share each batch among the ranks of mpiexec")


def run(args: argparse.Namespace) -> int:
    if not args.distributed:
        return _run(args, None)
    with World() as world:
        if world.rank == 0:
            return _run(args, world)
        args.save = args.plot = None  # rank 0 alone prints and saves
        with redirect_stderr(io.StringIO()):
            return _run(args, world)


def _run(args: argparse.Namespace, world: World | None) -> int:
    _check_outputs(args)
    start = Checkpoint.load(args.resume) if args.resume else None
    source = args.data if args.data is not None else start.recipe.data if start else "sample"
    train, test = load_images(source)
    recipe = _recipe(args, source, train, test, start)
    training = SharedRun(recipe, start, world) if world else Run(recipe, start)
    _say(_introduction(recipe, train, test))
    if world:
        _say(f"{world.size} rank{'s share' if world.size > 1 else ' takes'} each batch")
    seconds = _train(training, train, args.save)
    if len(training.losses) < recipe.last_step:
        _say(_interruption(len(training.losses), args.save))
        return INTERRUPTED
    if world:
        world.check_same(training.model)
        if world.rank:
            return 0
    logits = training.logits(test)
    accuracy = float((logits.argmax(1) == test.labels).mean())
    results = _results(training, accuracy, seconds)
    print(json.dumps(results) if args.json else _summary(results, len(test)))
    if None in results["losses"]:
        _say("warning: the loss is not finite; try a lower --lr")
    if args.plot:
        title = f"{recipe.model}: test accuracy {accuracy:.2%}"
        plot(args.plot, title, training.losses, test, logits)
    return 0


def _at_least(
    least: int, kind: Callable[[str], float], most: int = 2**64
) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if least <= value <= most:
            return value
        what = "a whole number" if kind is int else "a number"
        bound = f"at most {most:,}" if value > most else f"{least} or more"
        raise argparse.ArgumentTypeError(f"expected {what}, {bound}; got {text!r}")

    return parse


def _check_outputs(args: argparse.Namespace) -> None:
    """Refuse a file that cannot be written before there is a run to lose."""
    for flag, path in (("--save", args.save), ("--plot", args.plot)):
        if path is None:
            continue
        if path.is_dir():
            raise UopError(f"{flag} {path}: that is a folder; name a file")
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise UopError(f"{flag} {path}: {path.parent} is not a folder that can be written to")
        others = [args.data, *((args.save, args.resume) if flag == "--plot" else ())]
        if any(other and Path(other).resolve() == path.resolve() for other in others):
            raise UopError(f"{flag} {path}: that would overwrite another file of this run")
    if args.plot:
        check_can_plot(args.plot)


def _recipe(
    args: argparse.Namespace, source: str, train: Images, test: Images, start: Checkpoint | None
) -> Recipe:
    """The flags that were given, over the checkpoint's settings or else the defaults."""
    data = source if source in ("sample", "mnist") else os.path.abspath(os.path.expanduser(source))
    image, classes = train.pixels.shape[1:], int(max(train.labels.max(), test.labels.max())) + 1
    model, done = args.model or "mlp", len(start.losses) if start else 0
    base = Recipe(model, data, image, classes, DEFAULT_BATCH, DEFAULT_RATES[model], 0, 0)
    if start:
        base = start.recipe
        for flag in ("model", "seed"):
            if getattr(args, flag) not in (None, getattr(base, flag)):
                raise UopError(
                    f"{args.resume} has --{flag} {getattr(base, flag)}; it cannot change"
                )
        if image != base.image or classes > base.classes:
            raise UopError(
                f"{args.resume} is for images of {base.image} in {base.classes} classes; "
                f"{source} has {image} in {classes}"
            )
    steps = (base.last_step - done or DEFAULT_STEPS) if args.steps is None else args.steps
    given = {k: v for k in ("batch_size", "lr", "seed") if (v := getattr(args, k)) is not None}
    return replace(base, data=data, last_step=done + steps, **given)


def _train(training: Run, images: Images, save: Path | None) -> list[float]:
    """Step until the recipe's end or Ctrl-C, then save. Gives the seconds that each step took."""
    from tqdm import tqdm

    seconds: list[float] = []
    done, last = len(training.losses), training.recipe.last_step

    def timed_step() -> None:
        began = time.perf_counter()
        training.step(images)
        seconds.append(time.perf_counter() - began)

    # The first step compiles. Ctrl-C cannot wait for that, so it falls back on the state before.
    before = training.snapshot() if save else {}
    try:
        if done < last:
            timed_step()
    except KeyboardInterrupt:
        if save:
            with _deferring_interrupt():
                nn.save(before, save)
        _say(_interruption(done, save))
        raise
    del before
    with _deferring_interrupt() as interrupted:
        done = len(training.losses)
        with tqdm(initial=done, total=last, unit="step", leave=False, disable=None) as bar:
            while len(training.losses) < last and not training.may_stop(interrupted.is_set()):
                timed_step()
                bar.set_postfix_str(f"loss {training.losses[-1]:.4f}", refresh=False)
                bar.update()
        if save:
            nn.save(training.snapshot(), save)
    return seconds


@contextmanager
def _deferring_interrupt() -> Iterator[threading.Event]:
    """Inside, Ctrl-C only sets the event, so that no step and no save is left half done."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield event
        return
    previous = signal.signal(signal.SIGINT, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, previous)


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _interruption(step: int, save: Path | None) -> str:
    return f"interrupted at step {step}" + (f"; go on with --resume {save}" if save else "")


def _introduction(recipe: Recipe, train: Images, test: Images) -> str:
    sizes = f"{len(train):,} training and {len(test):,} test images"
    if recipe.data == "sample":
        return f"{recipe.model} on the bundled MNIST sample: {sizes} (--data mnist takes them all)"
    return f"{recipe.model} on {recipe.data}: {sizes}"


def _results(training: Run, accuracy: float, seconds: list[float]) -> dict[str, Any]:
    """The compile time is what the first step took beyond a usual one."""
    usual = statistics.median(seconds[1:] or seconds or [0.0])
    losses = training.losses[len(training.losses) - len(seconds) :]
    return {
        "model": training.recipe.model,
        "data": training.recipe.data,
        "total_steps": len(training.losses),
        "accuracy": accuracy,
        "ms_per_step": usual * 1e3,
        "compile_seconds": max(seconds[0] - usual, 0.0) if len(seconds) > 1 else None,
        "losses": [loss if math.isfinite(loss) else None for loss in losses],  # JSON has no NaN
    }


def _summary(results: dict[str, Any], tested: int) -> str:
    accuracy, losses = (
        results["accuracy"],
        [math.nan if x is None else x for x in results["losses"]],
    )
    lines = [f"test accuracy {accuracy:.2%} ({round(accuracy * tested)} of {tested})"]
    if losses:
        lines.insert(0, f"loss {losses[0]:.4f} -> {losses[-1]:.4f} in {len(losses)} steps")
    if results["compile_seconds"] is not None:
        compiling = f"compile time {results['compile_seconds']:.2f} s"
        lines.append(f"{results['ms_per_step']:.2f} ms/step, {compiling}")
    return "\n".join(lines)

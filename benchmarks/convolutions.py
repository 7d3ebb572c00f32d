"""Time convolutions of many kinds beside PyTorch: the result alone, and with both gradients.

Each ratio is PyTorch's median time divided by ours. The two take turns in one process, and their
results must agree. With `--threads 1` the clock is the processor's, which suits a busy machine.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

import uop_ir
from uop_tensor import Tensor, jit

TURNS, CALLS, PAUSE = 3, 3, 0.02  # the pause lets the other peer's threads go to sleep


class Shape(NamedTuple):
    image: tuple[int, ...]
    weight: tuple[int, ...]
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    padded: bool = True
    transposed: bool = False


SHAPES = {
    "single": Shape((1, 64, 56, 56), (64, 64, 3, 3)),
    "deep": Shape((8, 256, 7, 7), (320, 256, 3, 3)),
    "primes": Shape((13, 17, 31, 29), (37, 17, 3, 3)),
    "unpadded": Shape((8, 20, 32, 32), (50, 20, 5, 5), padded=False),
    "rgb": Shape((4, 3, 129, 127), (16, 3, 3, 3)),
    "stem": Shape((2, 3, 160, 160), (64, 3, 7, 7), stride=2),
    "patches": Shape((4, 3, 224, 224), (192, 3, 16, 16), stride=16, padded=False),
    "to_rgb": Shape((2, 48, 96, 96), (3, 48, 3, 3)),
    "strided": Shape((8, 64, 28, 28), (128, 64, 3, 3), stride=2),
    "shortcut": Shape((8, 64, 28, 28), (128, 64, 1, 1), stride=2),
    "pointwise": Shape((8, 200, 13, 13), (72, 200, 1, 1)),
    "dilated": Shape((2, 40, 33, 33), (40, 40, 3, 3), dilation=4),
    "grouped": Shape((4, 128, 28, 28), (128, 4, 3, 3), groups=32),
    "halves": Shape((4, 96, 27, 27), (128, 48, 3, 3), groups=2),
    "depthwise": Shape((8, 96, 57, 57), (96, 1, 3, 3), groups=96),
    "depthwise_strided": Shape((8, 96, 56, 56), (96, 1, 3, 3), stride=2, groups=96),
    "depthwise_small": Shape((16, 576, 14, 14), (576, 1, 3, 3), groups=576),
    "depthwise_5": Shape((8, 240, 27, 27), (240, 1, 5, 5), stride=2, groups=240),
    "depthwise_7": Shape((4, 96, 56, 56), (96, 1, 7, 7), groups=96),
    "sound": Shape((4, 80, 1001), (128, 80, 5)),
    "sound_depthwise": Shape((4, 256, 500), (256, 1, 31), groups=256),
    "volume": Shape((1, 16, 18, 20, 22), (24, 16, 3, 3, 3)),
    "upsampling": Shape((8, 128, 16, 16), (128, 64, 4, 4), stride=2, transposed=True),
    "upsampling_3": Shape((8, 32, 23, 23), (32, 16, 3, 3), stride=2, transposed=True),
}


def convolve(library: Any, shape: Shape, x: Any, w: Any) -> Any:
    name = f"conv{'_transpose' * shape.transposed}{len(shape.image) - 2}d"
    padding = (shape.weight[-1] - 1) // 2 * shape.dilation * shape.padded
    settings = {"stride": shape.stride, "dilation": shape.dilation, "groups": shape.groups}
    return getattr(library, name)(x, w, padding=padding, **settings)


def calls_for(shape: Shape, gradients: bool) -> list[Callable[[], list[np.ndarray]]]:
    """Our call and PyTorch's. Each gives the result, and the gradients if they are wanted."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(size, np.float32) for size in (shape.image, shape.weight)]
    theirs = [torch.tensor(array, requires_grad=gradients) for array in arrays]
    g = torch.randn(convolve(torch, shape, *theirs).shape)
    ours = [*(Tensor(array, requires_grad=gradients) for array in arrays), Tensor(g.numpy())]

    @jit
    def step(x: Tensor, w: Tensor, g: Tensor) -> list[Tensor]:
        y = convolve(Tensor, shape, x, w)
        if not gradients:
            return [y]
        x.grad = w.grad = None
        (y * g).sum().backward()
        return [y.detach(), x.grad, w.grad]

    def peer() -> list[np.ndarray]:
        y = convolve(torch, shape, *theirs)
        return [y.detach(), *(torch.autograd.grad(y, theirs, g) if gradients else ())]

    return [lambda: step(*ours), peer]


def medians(calls: list[Callable[[], Any]], clock: Callable[[], float]) -> list[float]:
    for ours, theirs in zip(*(call() for call in calls), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-4 * float(theirs.abs().max()))
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(TURNS):
        for call, found in zip(calls, times, strict=True):
            time.sleep(PAUSE)
            call()
            for _ in range(CALLS):
                start = clock()
                call()
                found.append(1e3 * (clock() - start))
    return [statistics.median(found) for found in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=" ".join(SHAPES))
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    if unknown := set(args.shapes) - set(SHAPES):
        parser.error(f"no such shape: {', '.join(sorted(unknown))}")
    torch.set_num_threads(args.threads)
    clock = time.thread_time if args.threads == 1 else time.perf_counter
    print("| shape | ratio | uop, ms | with gradients | uop, ms |\n" + "| --- " * 5 + "|")
    for name in args.shapes or SHAPES:
        # A scheduler of our own, though it leaves every choice, gets each shape a plan to itself.
        with uop_ir.options(threads=args.threads, scheduler=lambda work, context: None):
            pairs = [medians(calls_for(SHAPES[name], flag), clock) for flag in (False, True)]
        cells = [f"**{theirs / ours:.2f}** | {ours:.3g}" for ours, theirs in pairs]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

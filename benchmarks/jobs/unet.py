"""Training a small U-Net on 4 images of 64 x 64.

It has 16, 32 and 64 channels, group norm, a transposed convolution and a bilinear upsampling.
"""

import math
from collections.abc import Callable

from common import Step, T, np, options, run, trained

Fn = Callable[..., T]
RATE, MOMENTUM, GROUPS = 0.05, 0.9, 4
BLOCKS = {"d1": (3, 16), "d2": (16, 32), "mid": (32, 64), "u2": (64, 32), "u1": (48, 16)}


def initial_weights() -> dict[str, np.ndarray]:
    rng, weights = np.random.default_rng(0), {}

    def uniform(*shape: int) -> np.ndarray:
        return rng.uniform(-1, 1, shape) / math.prod(shape[1:]) ** 0.5

    for name, (before, after) in BLOCKS.items():
        for k, channels in enumerate((before, after)):
            weights[f"{name}.{k}"] = uniform(after, channels, 3, 3)
            weights[f"{name}.{k}.gain"] = np.ones(after)
            weights[f"{name}.{k}.bias"] = np.zeros(after)
    weights |= {"up": uniform(64, 32, 2, 2), "head": uniform(4, 16, 1, 1)}
    return {name: values.astype(np.float32) for name, values in weights.items()}


def unet(o: T, norm: Fn, double: Fn, cat: Fn, w: dict[str, T], x: T) -> T:
    """`o` holds the operations that both peers spell alike."""

    def block(name: str, x: T) -> T:
        for layer in (f"{name}.0", f"{name}.1"):
            x = o.conv2d(x, w[layer], padding=1)
            x = o.silu(norm(x, GROUPS, w[f"{layer}.gain"], w[f"{layer}.bias"]))
        return x

    a = block("d1", x)
    b = block("d2", o.max_pool2d(a, 2))
    c = block("mid", o.max_pool2d(b, 2))
    d = block("u2", cat([o.conv_transpose2d(c, w["up"], stride=2), b], 1))
    return o.conv2d(block("u1", cat([double(d), a], 1)), w["head"])


def uop_step(images: np.ndarray, labels: np.ndarray) -> Step:
    from uop_tensor import Tensor, jit, nn

    def norm(x: T, groups: int, gain: T, bias: T) -> T:
        x = x.reshape(x.shape[0], groups, -1).layer_norm().reshape(x.shape)
        return x * gain[:, None, None] + bias[:, None, None]

    def double(x: T) -> T:
        for axis in (2, 3):
            n = x.shape[axis]
            at = np.clip((np.arange(2 * n) + 0.5) / 2 - 0.5, 0, n - 1)
            low = at.astype(int)
            share = Tensor((at - low).reshape(-1, *[1] * (3 - axis)))
            a, b = (x.index_select(axis, Tensor(k)) for k in (low, np.minimum(low + 1, n - 1)))
            x = a * (1 - share) + b * share
        return x

    w = {name: Tensor(values, requires_grad=True) for name, values in initial_weights().items()}
    opt = nn.SGD(nn.parameters(w), lr=RATE, momentum=MOMENTUM)

    @jit
    def step(x: T, y: T) -> T:
        loss = unet(Tensor, norm, double, Tensor.cat, w, x).movedim(1, -1).cross_entropy(y)
        return trained(opt, loss)

    return lambda: step(Tensor(images), Tensor(labels)).item()


def torch_step(images: np.ndarray, labels: np.ndarray) -> Step:
    import torch

    f = torch.nn.functional
    w = {name: torch.tensor(x, requires_grad=True) for name, x in initial_weights().items()}
    opt = torch.optim.SGD(w.values(), lr=RATE, momentum=MOMENTUM)

    def double(x: T) -> T:
        return f.interpolate(x, scale_factor=2, mode="bilinear")

    def step() -> float:
        logits = unet(f, f.group_norm, double, torch.cat, w, torch.from_numpy(images))
        loss = f.cross_entropy(logits, torch.from_numpy(labels))
        return trained(opt, loss).item()

    return step


if __name__ == "__main__":
    args = options(__doc__, calls=10)
    make_step = uop_step if args.peer == "uop" else torch_step
    rng = np.random.default_rng(1)
    images = rng.standard_normal((4, 3, 64, 64)).astype(np.float32)
    run(make_step(images, rng.integers(0, 4, (4, 64, 64))), args.calls)

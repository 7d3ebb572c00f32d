"""Training two blocks of MobileNetV2, with batch norm, on 16 images of 24 x 56 x 56.

Each block widens to 144 channels, convolves each channel alone, and narrows again. The second has a
stride of 2.
"""

from common import Step, T, np, options, run, trained, uniform_weights

NARROW, WIDE, LAST, CLASSES = 24, 144, 32, 10
SHAPES = {}
for k, out in enumerate((NARROW, LAST)):
    SHAPES |= {f"widen{k}": (WIDE, NARROW, 1, 1), f"each{k}": (WIDE, 1, 3, 3)}
    SHAPES[f"narrow{k}"] = (out, WIDE, 1, 1)


def logits_of(o: T, w: dict[str, T], norms: dict[str, T], x: T) -> T:
    """`o` holds the operations that both peers spell alike."""

    def layer(name: str, x: T, **settings: int) -> T:
        return norms[name](o.conv2d(x, w[name], **settings))

    for k in range(2):
        h = o.relu6(layer(f"widen{k}", x))
        h = o.relu6(layer(f"each{k}", h, padding=1, stride=k + 1, groups=WIDE))
        h = layer(f"narrow{k}", h)
        x = h if k else x + h
    return x.mean((2, 3)) @ w["head"].T


def make_step(peer: str, images: np.ndarray, labels: np.ndarray) -> Step:
    if peer == "uop":
        from uop_tensor import Tensor, jit, nn

        o, tensor, descent, compiled = Tensor, Tensor, nn.SGD, jit
        nn.train()
    else:
        import torch
        from torch import nn

        o, tensor, descent, compiled = nn.functional, torch.as_tensor, torch.optim.SGD, None
    weights = uniform_weights(SHAPES | {"head": (CLASSES, LAST)})
    w = {name: tensor(x).requires_grad_() for name, x in weights.items()}
    norms = {name: nn.BatchNorm2d(shape[0]) for name, shape in SHAPES.items()}
    gains = [p for norm in norms.values() for p in (norm.weight, norm.bias)]
    opt = descent([*w.values(), *gains], lr=0.05, momentum=0.9)

    def train(x: T, y: T) -> T:
        return trained(opt, o.cross_entropy(logits_of(o, w, norms, x), y))

    step = compiled(train) if compiled else train
    return lambda: step(tensor(images), tensor(labels)).item()


if __name__ == "__main__":
    args = options(__doc__, calls=8)
    rng = np.random.default_rng(1)
    batch = rng.standard_normal((16, NARROW, 56, 56)).astype(np.float32)
    run(make_step(args.peer, batch, rng.integers(0, CLASSES, 16)), args.calls)

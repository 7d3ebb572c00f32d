"""Training a mixture of four experts, routed by `nonzero`, so that every step has other sizes."""

from collections.abc import Callable

from common import Step, T, np, options, run, trained, uniform_weights

ROWS, WIDTH, INNER, EXPERTS, CLASSES, RATE = 512, 128, 512, 4, 10, 0.05
SHAPES = {"gate": (EXPERTS, WIDTH), "head": (CLASSES, WIDTH)}
for e in range(EXPERTS):
    SHAPES |= {f"up{e}": (INNER, WIDTH), f"down{e}": (WIDTH, INNER)}


def loss_of(w: dict[str, T], x: T, y: T, cross_entropy: Callable[..., T]) -> T:
    shares, loss = (x @ w["gate"].T).softmax(-1), 0
    for e in range(EXPERTS):
        rows = (shares.argmax(-1) == e).nonzero()[:, 0]
        out = (x[rows] @ w[f"up{e}"].T).relu() @ w[f"down{e}"].T * shares[rows][:, e : e + 1]
        loss = loss + cross_entropy(out @ w["head"].T, y[rows], reduction="sum") / ROWS
    return loss


def make_step(peer: str) -> Step:
    if peer == "uop":
        from uop_tensor import Tensor, nn

        tensor, descent, cross_entropy = Tensor, nn.SGD, Tensor.cross_entropy
    else:
        import torch

        tensor, descent = torch.tensor, torch.optim.SGD
        cross_entropy = torch.nn.functional.cross_entropy
    w = {name: tensor(x, requires_grad=True) for name, x in uniform_weights(SHAPES).items()}
    opt, rng = descent(list(w.values()), lr=RATE), np.random.default_rng(1)

    def step() -> float:
        x, y = rng.standard_normal((ROWS, WIDTH), np.float32), rng.integers(0, CLASSES, ROWS)
        return trained(opt, loss_of(w, tensor(x), tensor(y), cross_entropy)).item()

    return step


if __name__ == "__main__":
    args = options(__doc__, calls=40)
    run(make_step(args.peer), args.calls)

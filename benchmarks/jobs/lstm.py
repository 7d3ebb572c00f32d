"""Training a one-layer LSTM with Adam: a batch of 32, 100 steps, 32 inputs and 128 hidden units.

PyTorch always uses its `nn.LSTM`. We use ours with `--model layer`, and a Python loop over the
steps with `--model loop`. `--mode plain` leaves out `jit`.
"""

import functools

from common import Arrays, Step, T, np, options, run, trained, uniform_weights

BATCH, INPUTS, HIDDEN, CLASSES, RATE = 32, 32, 128, 10, 1e-3
SHAPES = {
    "weight_ih_l0": (4 * HIDDEN, INPUTS),
    "weight_hh_l0": (4 * HIDDEN, HIDDEN),
    "bias_ih_l0": (4 * HIDDEN,),
    "bias_hh_l0": (4 * HIDDEN,),
    "head": (CLASSES, HIDDEN),
}


def uop_step(weights: Arrays, xs: np.ndarray, labels: np.ndarray, model: str, mode: str) -> Step:
    from uop_tensor import Tensor, jit, nn

    head, lstm = Tensor(weights.pop("head"), requires_grad=True), nn.LSTM(INPUTS, HIDDEN)
    nn.load_state_dict(lstm, weights)
    opt = nn.Adam([head, *nn.parameters(lstm)], lr=RATE)

    def written_out(x: T) -> T:
        h = c = Tensor.zeros(BATCH, HIDDEN)
        outputs = []
        for row in x @ lstm.weight_ih_l0.T + lstm.bias_ih_l0 + lstm.bias_hh_l0:
            i, f, g, o = (row + h @ lstm.weight_hh_l0.T).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            outputs.append(h := o.sigmoid() * c.tanh())
        return Tensor.stack(outputs)

    def train(x: T, y: T) -> T:
        outputs = {"loop": written_out, "layer": lambda x: lstm(x)[0]}[model](x)
        return trained(opt, (outputs.mean(0) @ head.T).cross_entropy(y))

    step = {"jit": jit(train), "plain": train}[mode]
    return lambda: step(Tensor(xs), Tensor(labels)).item()


def torch_step(weights: Arrays, xs: np.ndarray, labels: np.ndarray) -> Step:
    import torch

    head = torch.tensor(weights.pop("head"), requires_grad=True)
    lstm = torch.nn.LSTM(INPUTS, HIDDEN)
    lstm.load_state_dict({name: torch.from_numpy(x) for name, x in weights.items()})
    opt = torch.optim.Adam([head, *lstm.parameters()], lr=RATE)

    def step() -> float:
        logits = lstm(torch.from_numpy(xs))[0].mean(0) @ head.T
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))
        return trained(opt, loss).item()

    return step


if __name__ == "__main__":
    args = options(__doc__, calls=10, steps=100, model="layer", mode="jit")
    ours = functools.partial(uop_step, model=args.model, mode=args.mode)
    rng = np.random.default_rng(1)
    data = rng.standard_normal((args.steps, BATCH, INPUTS), np.float32)
    make = ours if args.peer == "uop" else torch_step
    run(make(uniform_weights(SHAPES, HIDDEN), data, rng.integers(0, CLASSES, BATCH)), args.calls)

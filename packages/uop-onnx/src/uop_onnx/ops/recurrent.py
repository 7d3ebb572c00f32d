"""RNN, GRU and LSTM. Each gives a cell, and `_unroll` runs that along time, in each direction."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from uop_onnx.ops import elementwise
from uop_onnx.table import op
from uop_onnx.values import widened
from uop_tensor import Tensor, scan

Direction = Literal["forward", "reverse", "bidirectional"]
Name = Literal[
    "Relu", "Tanh", "Sigmoid", "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh",
    "HardSigmoid", "Elu", "Softsign", "Softplus",
]  # fmt: skip
Activation = Callable[[Tensor], Tensor]
# From a direction's number, the input's share of the gates, and the state, to the next state.
Cell = Callable[..., list[Tensor]]

# Each function of x, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "Relu": (Tensor.relu, ()),
    "Tanh": (Tensor.tanh, ()),
    "Sigmoid": (Tensor.sigmoid, ()),
    "Affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "LeakyRelu": (Tensor.leaky_relu, (0.01,)),
    "ThresholdedRelu": (lambda x, alpha: x.gt(alpha).where(x, 0), (1,)),
    "ScaledTanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, (1, 1)),
    "HardSigmoid": (lambda x, alpha, beta: (x * alpha + beta).clip(0, 1), (0.2, 0.5)),
    "Elu": (Tensor.elu, (1,)),
    "Softsign": (lambda x: x / (1 + x.abs()), ()),
    "Softplus": (elementwise.softplus, ()),
}


def _activations(
    names: Sequence[str], alphas: list[float] | None, betas: list[float] | None, clip: float | None
) -> list[Activation]:
    """Each takes the next alpha and the next beta, if it needs them."""

    def applied(function: Callable[..., Tensor], numbers: list[float], x: Tensor) -> Tensor:
        return function(x if clip is None else x.clip(-clip, clip), *numbers)

    supplies, found = (iter(alphas or ()), iter(betas or ())), list[Activation]()
    for function, defaults in map(_ACTIVATIONS.__getitem__, names):
        numbers = [next(supply, x) for supply, x in zip(supplies, defaults, strict=False)]
        found.append(functools.partial(applied, function, numbers))
    return found


def _unroll(
    cell: Cell,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    direction: str,
    layout: int,
    hidden_size: int | None,
) -> tuple[Tensor, ...]:
    """Every step's output, and then each part of the last state."""
    reversals = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if len(w) != len(reversals) or hidden_size not in (None, r.shape[2]):
        raise ValueError(f"weights {w.shape} and {r.shape} do not fit its direction and size")
    steps = widened(x.transpose(0, 1) if layout else x)
    blank = Tensor.zeros(len(w), steps.shape[1], r.shape[2], dtype=steps.dtype)
    starts = [blank if s is None else widened(s.transpose(0, 1) if layout else s) for s in initial]
    # A sequence that has ended, or in reverse has not begun, keeps its state and gives zeros.
    masks = [] if lengths is None else [Tensor.arange(len(steps))[:, None].lt(lengths)[..., None]]

    def step(d: int, state: Sequence[Tensor], items: Sequence[Tensor]) -> Any:
        new = cell(d, items[0], *state)
        if not masks:
            return new, new[:1]
        is_on = items[1]
        return [is_on.where(a, b) for a, b in zip(new, state, strict=True)], [
            is_on.where(new[0], 0)
        ]

    runs = []
    for d, reverse in enumerate(reversals):
        gates = steps @ w[d].T if bias is None else steps @ w[d].T + bias[d]  # all times at once
        state = [start[d] for start in starts]
        last, ys = scan(functools.partial(step, d), state, [gates, *masks], reverse=reverse)
        runs.append([*ys, *last])
    y, *lasts = (Tensor.stack(parts).cast(x.dtype) for parts in zip(*runs, strict=True))
    if layout:
        return y.permute(2, 1, 0, 3), *(last.transpose(0, 1) for last in lasts)
    return y.transpose(0, 1), *lasts


def _summed(b: Tensor | None) -> Tensor | None:
    """There is a bias for the input and another for the state."""
    return None if b is None else widened(b).unflatten(1, (2, -1)).sum(1)


@op("RNN", since=7)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    direction: Direction,
    activations: list[Name],
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    functions = _activations(activations, activation_alpha, activation_beta, clip)

    def cell(d: int, gates: Tensor, h: Tensor) -> list[Tensor]:
        return [functions[d](gates + h @ r[d].T)]

    return _unroll(cell, x, w, r, _summed(b), lengths, [h], direction, layout, hidden_size)


@op("GRU", since=7)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    direction: Direction,
    linear_before_reset: int,
    activations: list[Name] | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    """The gates are in the order update, reset, candidate."""
    names = activations or ["Sigmoid", "Tanh"] * 2
    functions, n = _activations(names, activation_alpha, activation_beta, clip), r.shape[2]

    def cell(d: int, gates: Tensor, h: Tensor) -> list[Tensor]:
        def from_state(state: Tensor, first: int, stop: int) -> Tensor:
            y = state @ r[d, first * n : stop * n].T
            return y if b is None else y + b[d, (3 + first) * n : (3 + stop) * n]

        f, g = functions[2 * d : 2 * d + 2]
        own = from_state(h, 0, 3 if linear_before_reset else 2)
        update, reset = f(gates[:, : 2 * n] + own[:, : 2 * n]).chunk(2, 1)
        kept = reset * own[:, 2 * n :] if linear_before_reset else from_state(reset * h, 2, 3)
        return [(1 - update) * g(gates[:, 2 * n :] + kept) + update * h]

    bias = None if b is None else b[:, : 3 * n]
    return _unroll(cell, x, w, r, bias, lengths, [h], direction, layout, hidden_size)


@op("LSTM", since=7)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: Direction,
    input_forget: int,
    activations: list[Name] | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    """The gates are in the order input, output, forget, candidate."""
    names = activations or ["Sigmoid", "Tanh", "Tanh"] * 2
    functions = _activations(names, activation_alpha, activation_beta, clip)
    unclipped = _activations(names, activation_alpha, activation_beta, None)

    def cell(d: int, gates: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        def gate(k: int, c: Tensor) -> Tensor:
            peeped = parts[k] if peepholes is None else parts[k] + peepholes[d].chunk(3)[k] * c
            return functions[3 * d](peeped)

        parts = (gates + h @ r[d].T).chunk(4, 1)
        forget = 1 - gate(0, c) if input_forget else gate(2, c)
        c = forget * c + gate(0, c) * functions[3 * d + 1](parts[3])
        return [gate(1, c) * unclipped[3 * d + 2](c), c]

    return _unroll(cell, x, w, r, _summed(b), lengths, [h, c], direction, layout, hidden_size)

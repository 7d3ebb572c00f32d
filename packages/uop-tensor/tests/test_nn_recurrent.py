"""`RNN`, `LSTM`, `GRU` and their cells: against their equations, and against PyTorch."""

import numpy as np
import pytest

from uop_tensor import Tensor, jit, nn
from uop_tensor.engine.realize import commit


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def flat(tree):
    return [x for part in tree for x in flat(part)] if isinstance(tree, tuple) else [tree]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def by_hand(kind, weights, xs):
    """The h of every step, for one sequence."""
    w_ih, w_hh, b_ih, b_hh = (w.numpy().astype(float) for w in weights)
    h = c = np.zeros(w_hh.shape[1])
    for x in xs:
        a, b = w_ih @ x + b_ih, w_hh @ h + b_hh
        if kind == "RNN":
            h = np.tanh(a + b)
        elif kind == "LSTM":
            i, f, g, o = np.split(a + b, 4)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
        else:
            r, z, _ = np.split(sigmoid(a + b), 3)
            h = (1 - z) * np.tanh(np.split(a, 3)[2] + r * np.split(b, 3)[2]) + z * h
        yield h


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
def test_both_directions_of_sequences_with_lengths(kind):
    layer = getattr(nn, kind)(3, 4, batch_first=True, bidirectional=True)
    weights, x, lengths = nn.parameters(layer), normal(2, 5, 3), [5, 2]
    x[1, 2:] = np.nan
    output, state = layer(Tensor(x), lengths=lengths)
    output, last = output.numpy(), flat(state)[0].numpy()
    for k, n in enumerate(lengths):
        ahead = list(by_hand(kind, weights[:4], x[k, :n]))
        behind = list(by_hand(kind, weights[4:], x[k, :n][::-1]))
        np.testing.assert_allclose(output[k, :n], np.hstack([ahead, behind[::-1]]), atol=1e-5)
        np.testing.assert_allclose(last[:, k], [ahead[-1], behind[-1]], atol=1e-5)
        assert not output[k, n:].any()


def test_dropout_is_between_layers_and_only_in_training():
    one, two = (nn.RNN(2, 8, layers, dropout=0.5) for layers in (1, 2))
    x = Tensor(normal(3, 2))
    for layer, training, varies in [(one, True, False), (two, False, False), (two, True, True)]:
        with nn.train() if training else nn.eval():
            assert (layer(x)[0].tolist() != layer(x)[0].tolist()) == varies


def test_jit_sees_a_weight_that_is_replaced():
    layer, x = nn.RNN(2, 8, bias=False), Tensor(normal(3, 2))
    run = jit(lambda x: layer(x)[0])
    assert run(x).numpy().any()
    layer.weight_ih_l0 = Tensor(np.zeros((8, 2), np.float32), requires_grad=True)
    assert not run(x).numpy().any()


def test_mistakes_are_named():
    lstm, x, h = nn.LSTM(3, 4), Tensor.ones(5, 2, 3), Tensor.zeros(1, 2, 4)
    for words, call in [
        ("the last of size 3", lambda: lstm(x[..., :2])),
        (r"state of \(1, 2, 4\) and \(1, 2, 4\)", lambda: lstm(x, h)),
        (r"state of \(2, 4\); got \(1, 2, 4\)", lambda: nn.GRUCell(3, 4)(x[0], h)),
        ("integer lengths of shape", lambda: lstm(x, lengths=[1, 2, 3])),
        ("more than the number of steps", lambda: lstm(x, lengths=[1, 6])[0].numpy()),
        ("proj_size", lambda: nn.LSTM(3, 4, proj_size=4)),
        ("tanh or relu", lambda: nn.RNN(3, 4, nonlinearity="gelu")),
        ("num_layers", lambda: nn.GRU(3, 4, 0)),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.torch
@pytest.mark.parametrize(
    "kind, options, shape, given_state",
    [
        ("RNN", {}, (5, 2, 3), False),
        ("RNN", {"num_layers": 2, "nonlinearity": "relu", "bias": False}, (5, 3), True),
        ("LSTM", {"batch_first": True}, (2, 5, 3), True),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}, (5, 2, 3), True),
        ("LSTM", {"batch_first": True, "bias": False}, (1, 3), False),
        ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}, (2, 5, 3), True),
        ("GRU", {"bias": False}, (5, 3), False),
        ("RNNCell", {"nonlinearity": "relu"}, (2, 3), True),
        ("LSTMCell", {}, (3,), True),
        ("GRUCell", {}, (2, 3), False),
    ],
)
def test_against_pytorch(kind, options, shape, given_state):
    torch = pytest.importorskip("torch")
    theirs, ours = (getattr(module, kind)(3, 4, **options) for module in (torch.nn, nn))
    nn.load_torch_state_dict(ours, theirs.state_dict())
    assert list(nn.state_dict(ours)) == list(theirs.state_dict())
    result = theirs(torch.tensor(x := normal(*shape)))
    state = flat(result if kind.endswith("Cell") else result[1]) if given_state else []
    arrays = [x, *(normal(*h.shape, seed=k) for k, h in enumerate(state, 1))]

    def run(layer, make, params):
        x, *hx = inputs = [make(array, requires_grad=True) for array in arrays]
        results = flat(layer(x, tuple(hx) if len(hx) == 2 else next(iter(hx), None)))
        sum((y * make(normal(*y.shape))).sum() for y in results).backward()
        return [*results, *(p.grad for p in [*inputs, *params])]

    found = run(ours, Tensor, nn.parameters(ours))
    commit([], found)  # as one plan
    for a, b in zip(found, run(theirs, torch.tensor, theirs.parameters()), strict=True):
        np.testing.assert_allclose(a.numpy(), b.detach().numpy(), atol=1e-5, rtol=1e-5, strict=True)


@pytest.mark.torch
def test_lengths_act_as_a_packed_sequence():
    torch = pytest.importorskip("torch")
    theirs, ours = (module.LSTM(3, 4, 2, bidirectional=True) for module in (torch.nn, nn))
    nn.load_torch_state_dict(ours, theirs.state_dict())
    x, lengths, rnn = normal(5, 3, 3), [2, 5, 1], torch.nn.utils.rnn
    packed, state = theirs(rnn.pack_padded_sequence(torch.tensor(x), lengths, enforce_sorted=False))
    expected = flat((rnn.pad_packed_sequence(packed)[0], state))
    x[3:, 0] = np.nan
    found = flat(ours(Tensor(x), lengths=Tensor(lengths)))
    for results in (found, expected):
        sum(y.square().sum() for y in results).backward()
    found += [p.grad for p in nn.parameters(ours)]
    commit([], found)  # as one plan
    for a, b in zip(found, [*expected, *(p.grad for p in theirs.parameters())], strict=True):
        np.testing.assert_allclose(a.numpy(), b.detach().numpy(), atol=1e-5, rtol=1e-5)

"""What layers hold, what they refuse, and what the training mode does to them."""

import copy
import logging
import pickle
import threading
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

from uop_tensor import Tensor, jit, nn

X = np.random.default_rng(0).standard_normal((4, 3, 2, 5)).astype(np.float32)


def test_initial_weights_follow_the_seed():
    Tensor.manual_seed(7)
    linear, conv, embedding = nn.Linear(4, 3), nn.Conv2d(2, 5, 3), nn.Embedding(6, 2)
    rng = np.random.default_rng(7)
    for layer, want in [
        (linear, rng.uniform(-0.5, 0.5, (4, 3))),
        (conv, rng.uniform(-(18**-0.5), 18**-0.5, (5, 2, 3, 3))),
        (embedding, rng.standard_normal((6, 2)) * 0.02),
    ]:
        np.testing.assert_allclose(layer.weight.numpy(), want, rtol=1e-6)
    assert not linear.bias.numpy().any() and not conv.bias.numpy().any()


def test_parameters_are_found_wherever_a_model_keeps_them():
    @dataclass(slots=True)
    class Slotted:
        layer: object

    class Model:
        def __init__(self):
            self.pair = namedtuple("Pair", "left right")(nn.Linear(1, 2, bias=False), None)
            self.table = {"norm": nn.BatchNorm2d(3), 7: Slotted(nn.Embedding(4, 1))}
            self.chain = nn.Sequential(Tensor.relu, nn.RMSNorm(5))
            self.me, self.module, self.log = self, np, logging.getLogger()
            self.step = jit(self.chain)

    model = Model()
    assert [p.shape for p in nn.parameters(model)] == [(1, 2), (3,), (3,), (4, 1), (5,)]
    buffers = ["running_mean", "running_var", "num_batches_tracked"]
    assert list(nn.state_dict(model)) == [
        "pair.left.weight",
        *(f"table.norm.{name}" for name in ["weight", "bias", *buffers]),
        "table.7.layer.weight",
        "chain.1.weight",
    ]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_model_and_its_optimizer_are_cloned_together(clone):
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    opt = nn.AdamW([{"params": nn.parameters(model)}], lr=0.5)
    twin, twin_opt = clone((model, opt))
    twin_opt.lr = 0.25
    assert twin_opt.params[0] is twin[0].weight is not model[0].weight
    assert (opt.param_groups[0]["lr"], twin_opt.param_groups[0]["lr"]) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Linear(0, 3), "n_in must be 1 or more"),
        (lambda: nn.Embedding(3, 2.5), "dim must be"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "2 groups must divide"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), "k is one size or 2"),
        (lambda: nn.Conv2d(3, 4, 3, 1, 0), "padding before stride"),
        (lambda: nn.GroupNorm(4, 6), "4 groups must divide"),
        (lambda: nn.GroupNorm(1, 2)(Tensor(X)), "2 channels in the second"),
        (lambda: nn.InstanceNorm1d(3)(Tensor(X)), "expected 3 axes"),
        (lambda: nn.InstanceNorm(3)(Tensor.ones(2, 3, 1)), "several values"),
        (lambda: nn.Dropout(1.5), "from 0 to 1"),
        (lambda: nn.LayerNorm(5)(Tensor.ones(2, 1)), r"does not end in \(5,\)"),
        (lambda: nn.BatchNorm2d(1)(Tensor(X)), "1 channels in the second"),
        (lambda: nn.MultiheadAttention(6, 4), "4 heads do not divide 6"),
        (lambda: nn.MultiheadAttention(6, 2)(Tensor.ones(3, 2, 6), Tensor.ones(3, 1, 6)), "batch"),
        (lambda: nn.MultiheadAttention(6, 2)(Tensor.ones(3, 6), attn_mask=Tensor.ones(3)), "mask"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.parametrize("args", [(3, 2, 1), (4, 2, 1), (7, 2, 3), (5, 1, 2), (16, 16), (1, 2)])
def test_a_convolution_in_pytorchs_order_is_noticed(args):
    with pytest.warns(UserWarning, match="pass both by keyword") as caught:
        nn.Conv2d(3, 8, *args)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_a_convolution_in_our_order_is_quiet():
    for args in [
        (3, 1),
        (3, 1, 1),
        (3, 1, 2),
        (5, 2),
        (5, 2, 1),
        (7, 3, 2),
        (3, 0, 2),
        (3, "same"),
    ]:
        nn.Conv2d(3, 8, *args)(Tensor.ones(1, 3, 9, 9))
    nn.Conv1d(3, 8, 3, padding=2, stride=1)(Tensor.ones(1, 3, 9))


def test_names_and_a_summary_count_frozen_and_tied_weights_once():
    model = {"embed": nn.Embedding(500, 4), "norm": nn.BatchNorm1d(4), "head": nn.Linear(4, 500)}
    model["head"].weight = nn.Tied(model["embed"].weight)
    model["norm"].bias.requires_grad = False
    trained = ["embed.weight", "norm.weight", "head.bias"]
    assert [name for name, _ in nn.named_parameters(model)] == trained
    assert dict(nn.named_parameters(model, include_frozen=True)).keys() == {*trained, "norm.bias"}
    summary = nn.summary(model)
    assert (summary.total, summary.trainable, summary.frozen) == (2508, 2504, 4)
    assert str(summary).splitlines() == [
        "parameter     in           shape     dtype  count",
        "embed.weight  Embedding    (500, 4)  f32    2,000",
        "norm.weight   BatchNorm1d  (4,)      f32        4",
        "norm.bias     BatchNorm1d  (4,)      f32        4  frozen",
        "head.bias     Linear       (500,)    f32      500",
        "2,508 parameters in 0.01 MB: 2,504 trainable, 4 frozen",
    ]


def test_the_mode_is_restored_and_belongs_to_the_thread():
    seen = []
    with nn.train():
        with nn.eval():
            seen.append(Tensor.training)
        seen.append(Tensor.training)
        thread = threading.Thread(target=lambda: seen.append(Tensor.training))
        thread.start()
        thread.join()
    assert [*seen, Tensor.training] == [False, True, False, False]
    with pytest.raises(TypeError, match="not to a model"):
        nn.train(nn.Linear(1, 1))


def test_dropout_drops_only_in_training():
    drop, x = nn.Dropout(0.75), Tensor(np.ones(4000, np.float32))
    assert drop(x).numpy().min() == 1
    with nn.train():
        y = drop(x).numpy()
    assert set(y) == {0, 4} and 0.7 < (y == 0).mean() < 0.8


@pytest.mark.parametrize("wrap", [jit, lambda f: f], ids=["jit", "plain"])
def test_batch_norm_learns_in_training_and_only_from_steps_that_succeed(wrap):
    norm = nn.BatchNorm2d(3, momentum=0.5)
    loss = wrap(lambda x, labels: norm(x).flatten(1).cross_entropy(labels))
    with nn.train():
        loss(Tensor(X), Tensor([0, 1, 2, 3])).item()
        with pytest.raises(IndexError):
            loss(Tensor(X + 5), Tensor([0, 1, 2, 99])).item()
        with pytest.raises(ValueError, match="several values"):
            norm(Tensor.ones(1, 3, 1, 1))
    mean, var = X.mean((0, 2, 3)) / 2, (1 + X.var((0, 2, 3), ddof=1)) / 2
    want = (X - mean[:, None, None]) / np.sqrt(var[:, None, None] + 1e-5)
    np.testing.assert_allclose(norm(Tensor(X)).numpy(), want, rtol=1e-5, atol=1e-6)
    assert norm.num_batches_tracked.item() == 1

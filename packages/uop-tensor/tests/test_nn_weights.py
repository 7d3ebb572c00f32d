"""Weights that were computed from a parameter: they follow it, take its place, or say so."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from uop_tensor import Tensor, jit, nn, no_grad

pytestmark = pytest.mark.filterwarnings("error")
IDS = [0, 1, 2]


class Autoencoder:
    def __init__(self, tie):
        self.embed, self.head = nn.Embedding(3, 2), nn.Linear(2, 3, bias=False)
        self.head.weight = tie(self.embed.weight)

    def __call__(self, ids):
        return self.head(self.embed(ids))


def train(params, loss, steps=2, wrap=lambda f: f):
    opt = params if isinstance(params, nn.Optimizer) else nn.SGD(params, lr=0.25)

    @wrap
    def step():
        opt.zero_grad()
        loss().backward()
        opt.step()

    for _ in range(steps):
        step()


def fit(model, **options):
    train(nn.parameters(model), lambda: model(Tensor(IDS)).cross_entropy(Tensor(IDS)), **options)


def stale():
    return pytest.warns(UserWarning, match="has not followed it.*nn.Tied")


@pytest.mark.parametrize("wrap", [jit, lambda f: f], ids=["jit", "plain"])
def test_a_tied_head_follows_training_and_adds_to_the_gradient(wrap):
    model = Autoencoder(nn.Tied)
    table = Tensor(model.embed.weight, requires_grad=True)
    fit(model, wrap=wrap)
    train([table], lambda: (table @ table.T).cross_entropy(Tensor(IDS)))
    np.testing.assert_allclose(model.head.weight.numpy(), table.numpy().T, rtol=1e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_tie_survives_copying_and_loading(clone):
    model = Autoencoder(nn.Tied)
    twin = clone(model)
    nn.load_state_dict(twin, {"embed.weight": np.ones((3, 2))})
    assert twin.head.weight.tolist() == [[1] * 3] * 2 != model.head.weight.tolist()


@pytest.mark.parametrize(
    "tie", [Tensor.t, lambda w: w.reshape(2, 3), lambda w: w.T * 2, lambda w: w.T.realize()]
)
def test_a_head_tied_by_transposing_says_that_it_is_stale(tie):
    model = Autoencoder(tie)
    fit(model, steps=1)
    with stale() as caught:
        model(Tensor(IDS))
    assert caught[0].filename == __file__


def test_a_stale_head_is_noticed_after_a_load_under_jit_and_in_a_copy():
    model = Autoencoder(Tensor.t)
    twin, predict = copy.deepcopy(model), jit(model)
    predict(Tensor(IDS))
    for target, run in ((model, predict), (twin, twin)):
        nn.load_state_dict(target, {"embed.weight": np.ones((3, 2))})
        with stale():
            run(Tensor(IDS))


def test_a_slice_that_a_plain_class_keeps_is_noticed():
    model = SimpleNamespace(qkv=Tensor.ones(3, 2, requires_grad=True))
    model.q = model.qkv[0]
    with stale():
        train(nn.parameters(model), lambda: model.q.sum() + model.qkv.sum())


def two_layers():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    nn.load_state_dict(model, {"0.weight": [[2.0]], "1.weight": [[1.0]]})
    return model, lambda: model(Tensor([[1.0]])).sum()


HALVINGS = [lambda w: w * 0.5, lambda w: w * Tensor([[0.5]]), no_grad(lambda w: w / 2)]


@pytest.mark.parametrize("halved", HALVINGS, ids=["number", "mask", "no_grad"])
def test_a_rescaled_weight_is_still_trained(halved):
    model, loss = two_layers()
    model[0].weight = halved(model[0].weight)
    assert model[0].weight.item() == 1
    train(nn.parameters(model), loss)
    assert model[0].weight.item() == 0.5625


@pytest.mark.parametrize("halved", [*HALVINGS, lambda w: Tensor([[1.0]], requires_grad=True)])
def test_a_weight_that_is_replaced_under_an_optimizer_is_noticed(halved):
    model, loss = two_layers()
    opt = nn.SGD(nn.parameters(model))
    train(opt, loss, steps=1)
    model[0].weight = halved(model[0].weight)
    with pytest.warns(UserWarning, match=r"weight.assign\("):
        train(opt, loss)


def test_a_scaled_draw_becomes_the_parameter_unless_the_draw_is_kept():
    model = SimpleNamespace(w=Tensor.ones(2, requires_grad=True) * 0.5)
    loss = model.w.square().sum()
    loss.backward(nn.parameters(model))
    assert model.w.grad.tolist() == [1, 1] and list(nn.state_dict(model)) == ["w"]
    printed = {"w": (Tensor.ones(2, requires_grad=True) * 0.5).realize()}
    assert len(nn.parameters(printed)) == 1
    draw = Tensor.ones(2, requires_grad=True)
    with pytest.warns(UserWarning, match="w is not a parameter"):
        nn.parameters({"w": draw * 0.5})


def test_freezing_tying_and_swapping_under_an_optimizer_stay_quiet():
    model, loss = two_layers()
    opt = nn.SGD(nn.parameters(model), lr=0.25)
    kept, other = model[1].weight, Tensor([[5.0]], requires_grad=True)
    model[1].weight = other
    model[1].weight = kept
    model[0].weight = model[0].weight.detach()
    train(opt, loss, steps=1)
    assert [layer.weight.item() for layer in model] == [2, 0.5]
    model[0].weight = model[1].weight
    train(opt, loss, steps=1)
    assert model[0].weight.item() == 0.25


def test_weights_computed_in_each_pass_and_kept_activations_stay_quiet():
    class Recurrent:
        def __init__(self):
            self.layer, self.v = nn.Linear(2, 2), Tensor.ones(2, 2, requires_grad=True)
            self.h = Tensor.ones(1, 2)

        def loss(self):
            self.layer.weight = (self.v / self.v.norm()).reshape(self.layer.weight.shape)
            self.h = self.layer(self.h).tanh()
            return self.h.sum() + sum(p.square().sum() for p in nn.parameters(self))

    model = Recurrent()
    train([model.v, model.layer.bias], model.loss, steps=3)
    assert list(nn.state_dict(model)) == ["layer.bias", "v"]

"""The host's generator, and the one inside kernels."""

import numpy as np
import pytest
from pytest import raises
from tensor_checks import inf, nan, ones, param, same

from uop_tensor import Tensor
from uop_tensor.internal import random_state, set_random_state


def test_host_draws_follow_numpy():
    Tensor.manual_seed(3)
    rng = np.random.default_rng(3)
    same(Tensor.randn(2, 3), rng.standard_normal((2, 3)).astype(np.float32))
    same(Tensor.uniform(4, low=2, high=3), rng.uniform(2, 3, 4).astype(np.float32))
    same(w := Tensor.kaiming(2, 4, 4), rng.uniform(-0.25, 0.25, (2, 4, 4)).astype(np.float32))
    same(Tensor.kaiming(16), rng.uniform(-0.25, 0.25, 16).astype(np.float32))
    same(Tensor.rand(3), rng.random(3, np.float32))
    same(Tensor.randint(2, 9, (5,)), rng.integers(2, 9, 5))
    assert Tensor.rng.random() == rng.random()
    assert w.requires_grad and not Tensor.randn(1).requires_grad


def mask(p=0.25):
    return ones(300, 300).dropout(p, training=True).numpy()


def test_dropout_keeps_the_mean_and_its_masks_are_independent():
    Tensor.manual_seed(0)
    a, b = mask(), mask()
    assert set(np.unique(a)) == {0, np.float32(4 / 3)} and a.mean() == pytest.approx(1, abs=0.01)
    for other in (b, np.roll(a, 1, 0), np.roll(a, 1, 1), np.roll(b, 1, 1)):
        assert abs(np.corrcoef(a.ravel(), other.ravel())[0, 1]) < 0.015
    assert not mask(1).any() and mask(0).all()


def test_dropout_follows_the_training_flag():
    x = ones(50)
    same(x.dropout(0.5), np.ones(50))
    Tensor.training = True
    try:
        assert 0 in x.dropout(0.5).tolist()
    finally:
        Tensor.training = False
    with raises(ValueError):
        x.dropout(1.5)


def test_the_gradient_has_the_same_mask():
    w = param(np.ones(100))
    y = w.dropout(0.5, training=True)
    seen = y.numpy()
    same(y.sum().backward() and w.grad, seen)


def test_seed_and_saved_state_repeat_the_draws():
    Tensor.manual_seed(1)
    first, saved = mask(), random_state()
    second, host = mask(), Tensor.randn(3).tolist()
    with raises(ValueError):
        set_random_state({"seed": 0})
    set_random_state(saved)
    assert (mask() == second).all() and Tensor.randn(3).tolist() == host
    Tensor.manual_seed(1)
    assert (mask() == first).all()
    Tensor.manual_seed(2)
    assert (mask() != first).any()


def test_draws_in_the_kernel_have_their_distributions():
    Tensor.manual_seed(0)
    u, z = ones(10**5).rand_like().numpy(), ones(10**5).randn_like().numpy()
    assert u.min() >= 0 and u.max() < 1
    assert [u.mean(), u.var() * 12, z.mean(), z.var(), (z**4).mean() / 3] == pytest.approx(
        [0.5, 1, 0, 1, 1], abs=0.03
    )


def test_multinomial():
    Tensor.manual_seed(0)
    weights = Tensor([1.0, 0.0, 3.0, 6.0])
    counts = np.bincount(weights.multinomial(20000, replacement=True).numpy())
    assert counts[1] == 0 and counts / 20000 == pytest.approx([0.1, 0, 0.3, 0.6], abs=0.015)
    rows = weights.expand(4000, 4).multinomial(3).numpy()
    assert (np.sort(rows) == [0, 2, 3]).all() and (rows[:, 0] == 3).mean() == pytest.approx(
        0.6, abs=0.03
    )


@pytest.mark.parametrize("weights", [[1.0, -1.0], [nan, 1.0], [inf, 1.0], [0.0, 0.0]])
def test_multinomial_refuses_bad_weights(weights):
    with raises(ValueError, match="multinomial"):
        Tensor(weights).multinomial(1).item()

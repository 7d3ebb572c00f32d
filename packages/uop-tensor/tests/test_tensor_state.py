"""Optimizers, assignment and the caches: a tensor is a value."""

import copy
import pickle

import numpy as np
import pytest
from pytest import raises
from tensor_checks import (
    close,
    grid,
    ones,
    param,
    same,
    together,
)

from uop_tensor import Tensor
from uop_tensor.internal import defer, random_state
from uop_tensor.nn import SGD, AdamW, Linear, parameters


def test_a_read_that_simplifies_away_leaves_its_input_alone():
    t = Tensor([4, 5])
    assert ((t * 0).numpy().tolist(), t.numpy().tolist()) == ([0, 0], [4, 5])


def test_momentum():
    w = Tensor([10.0], requires_grad=True)
    opt = SGD([w], lr=0.1, momentum=0.9)
    for _ in range(2):
        opt.zero_grad()
        (w * w).sum().backward(opt.params)
        opt.step()
    assert w.item() == pytest.approx(4.6)


def test_adamw_defaults():
    w = Tensor([1.0, 1.0], requires_grad=True)
    opt = AdamW([w])
    for gradient in ([1.0, 1e-8], [-3.0, 1e-8]):
        opt.zero_grad()
        (w * Tensor(gradient)).sum().backward([w])
        opt.step()
    assert w.numpy().tolist() == pytest.approx([0.9994942, 0.999], abs=3e-7)


def test_step_skips_parameters_without_gradient():
    a, b = param([1.0]), param([1.0])
    opt = SGD([a, b], lr=0.5)
    a.sum().backward([a])
    opt.step()
    assert (a.item(), b.item()) == (0.5, 1.0)


def test_optimizer_takes_a_generator():
    w = param([1.0])
    opt = AdamW((p for p in [w]), lr=0.1)
    w.sum().backward([w])
    opt.step()
    close(w, [0.9])


def test_optimizer_without_parameters():
    with raises(ValueError):
        SGD([])


def test_negative_learning_rate():
    with raises(ValueError):
        SGD([param([1.0])], lr=-0.1)


def test_learning_rate_schedule_reaches_a_cached_step():
    w = param([1.0])
    opt = AdamW([w], wd=0.1)
    for lr in (0.1, 0.2, 0.0, 0.05):
        opt.lr = lr
        opt.zero_grad()
        w.square().sum().backward([w])
        opt.step()
    close(w, [0.621463], rtol=1e-4)


def test_loss_and_gradient_read_after_the_step():
    w = param([1.0, 2.0])
    loss = w.square().sum()
    loss.backward([w])
    SGD([w], lr=0.25).step()
    assert loss.item() == 5.0
    same(w.grad, [2.0, 4.0])


def test_assign_own_transpose():
    x = Tensor([[1.0, 2.0], [3.0, 4.0]])
    same(x.assign(x.T), [[1.0, 3.0], [2.0, 4.0]])


def test_plan_cache_tells_aliased_inputs_apart():
    a, b = Tensor([2.0]), Tensor([3.0])
    assert [(a * a).item(), (a * b).item(), (b * b).item()] == [4.0, 6.0, 9.0]


def test_plan_cache_tells_minus_one_from_minus_two():
    x = Tensor([5])
    assert [(x * -1).item(), (x * -2).item()] == [-5, -10]


def test_strided_and_big_endian_input():
    same(Tensor(np.arange(4, dtype=">f4").reshape(2, 2).T[::-1]), [[1.0, 3.0], [0.0, 2.0]])


def test_long_lazy_chain():
    x = Tensor([0.0])
    for _ in range(1500):
        x = x + 1
    same(x, [1500.0])


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["deepcopy", "pickle"]
)
def test_cloned_parameter_is_independent(clone):
    a = param([1.0])
    b = clone(a)
    (a * 2 + b * 3).sum().backward([a, b])
    assert (a.grad.item(), b.grad.item(), b.item()) == (2.0, 3.0, 1.0)


def test_parameters_skips_stored_activations_and_repeats():
    m = Linear(2, 2)
    m.last, m.tied = m(ones(1, 2)), m.weight
    assert [p.shape for p in parameters(m)] == [(2, 2), (2,)]


def test_a_lazy_tensor_keeps_the_value_that_it_was_built_from():
    x = Tensor(np.ones(5000, np.float32))
    held = x * 2
    for _ in range(3):
        x.assign(x + 1).realize()
    together({held: np.full(5000, 2), x: np.full(5000, 4)})


def test_swap():
    a, b = Tensor([1.0]) + 0, Tensor([2.0]) + 0
    old = a.detach()
    a.assign(b)
    b.assign(old)
    together({a: [2], b: [1]})


def test_a_failed_step_takes_back_state_and_draws():
    w, count, running = param([[1.0, 2.0]]), Tensor(0), Tensor(0.0)
    w.assign(w * 2)  # not yet computed, and no part of the step
    before = random_state()
    loss = w.dropout(0.5, training=True).cross_entropy(Tensor([2]))
    defer(running, running + 1)
    loss.backward()
    count.assign(count + 1)
    w.assign(w - w.grad)
    with raises(IndexError):
        loss.item()
    assert random_state() == before and w.requires_grad
    together({w: [[2, 4]], count: 0, running: 0})


def test_a_failed_read_loses_no_assignment():
    x = Tensor([1.0])
    x.assign(x + 1)
    with raises(IndexError):
        grid()[Tensor([5])].numpy()
    same(x, [2])

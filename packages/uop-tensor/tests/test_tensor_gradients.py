"""Gradients, and the history that they need."""

import numpy as np
import pytest
from pytest import raises
from tensor_checks import close, grad, ones, param, same, together

from uop_tensor import GradientError, Tensor, no_grad


def test_backward_twice_accumulates_and_detach_stops():
    w = Tensor([3.0, -1.0], requires_grad=True)
    for _ in range(2):
        (w.detach() * w).sum().backward([w])
    assert w.grad.numpy().tolist() == [6.0, -2.0]


def test_gelu_gradient_at_minus_eleven():
    close(grad(Tensor.gelu, [-11.0, 11.0]), [0.0, 1.0], atol=1e-6)


def test_silu_gradient_saturated():
    close(grad(Tensor.silu, [-100.0, 100.0]), [0.0, 1.0], atol=1e-30)


def test_reading_an_activation_keeps_the_gradient():
    w = param([1.0, 2.0])
    h = w * 3
    h.numpy()
    h.square().sum().backward([w])
    same(w.grad, [18.0, 36.0])


def test_scaling_a_loss_after_reading_it():
    w = param([1.0, 2.0])
    loss = w.square().sum()
    loss.item()
    (loss / 2).backward([w])
    same(w.grad, [1.0, 2.0])


def test_reading_a_lazy_parameter_before_backward():
    w = Tensor([1.0, 2.0]) * 2
    w.requires_grad = True
    loss = w.square().sum()
    w.numpy()
    loss.backward([w])
    same(w.grad, [4.0, 8.0])


def test_equal_parameters_are_distinct():
    a, b = Tensor.zeros(2), Tensor.zeros(2)
    a.requires_grad = b.requires_grad = True
    (a * 2 + b * 3).sum().backward([a, b])
    same(a.grad, [2.0, 2.0])
    same(b.grad, [3.0, 3.0])


def test_parameter_is_distinct_from_an_equal_constant():
    w = Tensor.ones(2)
    w.requires_grad = True
    (w * Tensor.ones(2)).sum().backward([w])
    same(w.grad, [1.0, 1.0])


def test_assign_copies_the_value_not_the_identity():
    a, b = param([1.0]), param([7.0])
    b.assign(a)
    (a * 2 + b * 3).sum().backward([a, b])
    same(a.grad, [2.0])
    same(b.grad, [3.0])


def test_tied_weight_listed_twice():
    w = param([1.0, 2.0])
    w.square().sum().backward([w, w])
    same(w.grad, [2.0, 4.0])


def test_backward_takes_a_generator():
    w = param([1.0])
    (w * 2).sum().backward(p for p in [w])
    same(w.grad, [2.0])


def test_integer_parameter_is_refused():
    with raises((TypeError, ValueError)):
        Tensor([1, 2], requires_grad=True)


def test_power_gradient_at_zero():
    close(grad(lambda w: w**2, [0.0, -3.0]), [0.0, -6.0])


def test_division_gradient_with_small_divisor():
    close(grad(lambda w: Tensor([1e-20]) / w, [1e-20]), [-1e20])


def test_realized_detach_still_stops_the_gradient():
    same(grad(lambda w: w.detach().realize() * w, [1.0, 2.0]), [1.0, 2.0])


def test_backward_finds_the_parameters():
    a, b, unused = param([1.0]), param([2.0]), param([3.0])
    (a * b).sum().backward()
    together({a.grad: [2], b.grad: [1]})
    assert unused.grad is None
    a.sum().backward([unused])
    same(unused.grad, [0])


def test_gradient_of_an_intermediate_result():
    w = param([1.0])
    h = w * 3
    h.square().sum().backward([h, w])
    together({h.grad: [6], w.grad: [18]})


def test_third_derivative_after_reading_each():
    w, found = param(2.0), []
    y = w**4
    for _ in range(3):
        y.backward([w])
        y, w.grad = w.grad, None
        found.append(y.item())
    assert found == [32, 48, 48]


def test_no_grad_records_nothing():
    w = param([2.0])
    with no_grad():
        constant = w * w
    assert not constant.requires_grad and not no_grad()(lambda: w + 1)().requires_grad
    (constant * w).sum().backward()
    same(w.grad, [4])
    with raises(GradientError, match="no_grad"):
        constant.sum().backward([w])


def test_reading_under_no_grad_keeps_earlier_history():
    w = param([2.0])
    loss = (w * w).sum()
    with no_grad():
        loss.item()
    same(loss.backward() and w.grad, [4])


def test_backward_refuses_a_tensor_without_requires_grad():
    w, x = param([1.0]), Tensor([1.0])
    with raises(GradientError, match="parameter 1"):
        (w * x).sum().backward([w, x])
    assert w.grad is None


@pytest.mark.parametrize("read", [False, True])
def test_backward_after_an_update_raises_rather_than_giving_zeros(read):
    w = param([1.0])
    loss = w.square().sum()
    if read:
        loss.item()
    w.assign([2.0])
    with raises(GradientError):
        loss.backward([w])


def test_a_frozen_parameter_is_left_out():
    a, b = param([1.0]), param([2.0])
    b.requires_grad = False
    (a * b).sum().backward()
    assert b.grad is None and a.grad.tolist() == [2]


def test_gradient_through_a_slice_that_moves():
    w = param([1.0, 2.0, 3.0, 4.0])
    for k in range(4):
        w.grad = None
        (w[k] * float(k)).backward()
        same(w.grad, np.eye(4)[k] * k)


def test_ties_share_the_gradient():
    same(grad(lambda w: w.max_pool2d(), [[1.0, 1.0], [1.0, 1.0]]), np.full((2, 2), 0.25))


def test_grad_must_fit():
    with raises(ValueError):
        param([1.0]).grad = ones(2)

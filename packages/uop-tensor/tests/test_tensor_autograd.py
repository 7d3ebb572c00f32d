"""`grad`, `backward(gradient=)`, and functions with a gradient of the user's own."""

import numpy as np
import pytest
from pytest import raises
from tensor_checks import close, compiles, grid, param, same, together

from uop_tensor import Function, GradientError, Tensor, grad, jit

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])


@both_ways
def test_grad_gives_gradients_and_changes_none(wrap):
    w, unused = param([1.0, 2.0]), param(1.0)

    def slopes():
        h = w * w
        return grad([(h * w).sum(), h], [w, h, unused], [None, w], allow_unused=True)

    of_w, of_h, nothing = wrap(slopes)()
    together({of_w: [5, 20], of_h: [2, 4]})
    assert nothing is None and w.grad is None and not of_w.requires_grad
    with raises(GradientError, match="allow_unused"):
        grad(w.sum(), [w, unused])


def test_grad_with_create_graph_is_differentiable_in_the_input_and_in_the_seed():
    w, seed = param([1.0, 2.0]), param([3.0, 5.0])
    (slope,) = grad(w**3, w, seed, create_graph=True)
    together(dict(zip(grad(slope.sum(), [w, seed]), [[18, 60], [3, 12]], strict=True)))


@both_ways
def test_grad_of_a_function(wrap):
    def f(x, y):
        return x**3 * y

    x, y = Tensor(2.0), Tensor(5.0)
    found = wrap(lambda x: [grad(f)(x, y), grad(grad(f))(x, y), *grad(f, argnums=(0, 1))(x, x)])(x)
    together(dict(zip(found, [60, 60, 24, 8], strict=True)))
    assert not any(slope.requires_grad for slope in found)


def test_backward_takes_the_gradient_of_a_result():
    w = param([1.0, 2.0])
    (w * w).backward(gradient=Tensor([1.0, 10.0]))
    (w * 3).backward(Tensor([1, 1]))
    w.sum().backward(Tensor(100.0))
    same(w.grad, [105, 143])
    with raises(GradientError, match="does not fit"):
        (w * w).backward(gradient=grid())


class Clipped(Function):
    """The identity, with a gradient that is not linear in the one that arrives."""

    @staticmethod
    def forward(ctx, x, limit):
        ctx.limit = limit
        return x

    @staticmethod
    def backward(ctx, g):
        return (g.abs() > ctx.limit).where(g.sign() * ctx.limit, g), None


class Exp(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


@both_ways
def test_a_gradient_of_ones_own(wrap):
    w = param([1.0, 2.0])

    @wrap
    def step(scale):
        w.grad = None
        once, twice = Clipped.apply(w, 3), Clipped.apply(Clipped.apply(w, 3) * 2, 1)
        (once * scale + twice * scale + Clipped.apply(w, 3).detach()).sum().backward()
        return once

    for scale, want in (([0.5, 9.0], [1.5, 5]), ([-2.0, 0.0], [-4, 0])):
        same(step(Tensor(scale)), [1, 2])
        same(w.grad, want)


def test_it_holds_for_a_result_that_left_jit():
    w = param([1.0, 2.0])
    (jit(lambda x: Clipped.apply(x * 2, 3))(w) * 10).sum().backward()
    same(w.grad, [6, 6])


def test_a_second_derivative_passes_through_a_saved_result():
    close(grad(grad(lambda x: Exp.apply(x * 2)))(Tensor(0.5)), 4 * np.e)


def test_several_results_and_a_broadcast_argument():
    class Both(Function):
        @staticmethod
        def forward(ctx, x, b):
            assert ctx.needs_input_grad == (True, True)
            return x + b, x.argmax(), x.sum().double()

        @staticmethod
        def backward(ctx, g, _, of_sum):
            return g * of_sum, g

    x, b = param(np.ones((2, 3))), param([1.0, 2.0, 3.0])
    y, place, total = Both.apply(x, b)
    ((y * grid()).sum() + total * 2).backward()
    together({x.grad: grid().numpy() * 2, b.grad: [3, 5, 7], place: [0, 0], total: 6})


def test_a_loop_compiles_a_function_once():
    w = param([0.5])
    with compiles() as built:
        for _ in range(5):
            grad(Exp.apply(w).sum(), w)[0].realize()
    assert len(built) == 1


@pytest.mark.parametrize(
    ("backward", "message"),
    [(lambda g: (g, g), "must give 1"), (lambda g: g.sum(), "shape"), (Tensor.tolist, "traced")],
)
def test_a_mistake_in_backward_is_named(backward, message):
    class Wrong(Exp):
        pass

    Wrong.backward = staticmethod(lambda ctx, g: backward(g))
    with raises(GradientError, match=f"Wrong.backward.*{message}"):
        Wrong.apply(param([1.0, 2.0]))


def test_grad_of_a_function_takes_a_dict_and_passes_on_a_second_result():
    def loss(weights, x):
        y = weights["w"] * x + weights["b"][0]
        return (y * y).sum(), {"y": y}

    weights = {"w": Tensor([2.0]), "b": [Tensor([1.0])]}
    slopes, aux = grad(loss, has_aux=True)(weights, Tensor([3.0]))
    assert (slopes["w"].item(), slopes["b"][0].item(), aux["y"].item()) == (42, 14, 7)
    assert not aux["y"].requires_grad

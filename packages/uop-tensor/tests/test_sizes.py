"""Programs whose sizes change: their values, and how often they compile."""

from unittest import mock

import numpy as np
import pytest
import tensor_checks
from tensor_checks import close, compiles, same

import uop_ir
from uop_tensor import Tensor, jit, nn
from uop_tensor.engine.sizes.family import STEADY_CALLS

forget = tensor_checks.forget  # a fixture that every test here uses


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def softmax(x):
    powers = np.exp(x - x.max(0))
    return powers / powers.sum(0)


@pytest.mark.parametrize("wrapper", [jit, lambda f: f])
def test_compiles_grow_with_the_logarithm_of_the_sizes(wrapper):
    f = wrapper(lambda x: x.softmax(0) * x.shape[0] + x.mean(0))
    with compiles() as built:
        for n in [*range(1, 70), 127, 128, 129, 255, 256, 257]:
            x = normal(n, 3)
            y = f(Tensor(x))
            assert type(y.shape[0]) is int
            close(y, softmax(x) * n + x.mean(0), rtol=1e-4, atol=1e-6)
    assert len(built) <= 10


def test_sizes_that_change_apart_do_not_compile_for_each_combination():
    rng = np.random.default_rng(0)
    with compiles() as built:
        for m, k, n in rng.integers(17, 100, (40, 3)).tolist():
            a, b = normal(m, k), normal(k, n)
            close(Tensor(a) @ Tensor(b), a @ b, atol=1e-4)
    assert len(built) <= 5


def test_training_on_new_sizes_neither_compiles_nor_differentiates_again():
    w = Tensor(normal(4, 3), requires_grad=True)
    gradients = mock.patch.object(uop_ir, "gradients", wraps=uop_ir.gradients)
    with compiles() as built, gradients as differentiated:
        for n in (19, 31, *range(17, 31)):
            x, w.grad = normal(n, 4), None
            (Tensor(x) @ w).square().mean().backward()
            close(w.grad, 2 * x.T @ (x @ w.numpy()) / (3 * n), rtol=1e-4, atol=1e-6)
    assert len(built) == 2
    assert differentiated.call_count == 2


def test_the_gradient_of_a_slice_is_not_taken_for_a_copy_of_earlier_ones():
    """At first the slice leaves out as many elements each time, and then it does not."""
    for n, kept in [(20, 15), (24, 19), (26, 21), (30, 17), (22, 21)]:
        x = Tensor(normal(n), requires_grad=True)
        x[:kept].sum().backward()
        same(x.grad, np.arange(n) < kept)


def test_a_second_derivative_at_a_size_whose_first_was_never_built():
    for n in (20, 24, 26, 30):
        x = Tensor(normal(n), requires_grad=True)
        (x * x * x).sum().backward(create_graph=True)
        first, x.grad = x.grad, None
        first.sum().backward()
        close(x.grad, 6 * x.numpy())


def test_a_shape_that_keeps_coming_gets_a_plan_of_its_own():
    with compiles() as built:
        for n in [20] + [21] * 3 * STEADY_CALLS:
            close(Tensor(normal(n)).sum(), normal(n).sum(), atol=1e-5)
    assert [plan.graph.buffers[0].size for plan in built] == [20, 32, 21]


def test_a_new_shape_after_a_steady_one_gets_a_plan_of_its_own_at_once():
    with compiles() as built:
        for n in [32] * STEADY_CALLS + [20]:
            Tensor(normal(n)).sum().item()
    assert [plan.graph.buffers[0].size for plan in built] == [32, 20]


def test_many_shapes_that_each_last_a_while_do_not_each_compile():
    with compiles() as built:
        for n in np.repeat(range(33, 65), STEADY_CALLS + 2):
            Tensor(normal(n)).sum().item()
    assert len(built) <= 6


def test_a_bad_index_is_reported_with_the_true_size():
    for n in (20, 21):
        same(Tensor(normal(n))[Tensor([n - 1])], normal(n)[-1:])
    with pytest.raises(IndexError, match="axis of size 22: it is 25"):
        Tensor(normal(22))[Tensor([25])].numpy()


def test_empty_and_single_sizes_among_the_others():
    for n in (5, 0, 7, 1, 0, 2, 1, 6):
        x = normal(n, 3)
        close(Tensor(x).sum(0), x.sum(0), atol=1e-6)


def experts_step(w, optimizer, x):
    loss = 0
    for e in range(2):
        rows = (x[:, 0] > 0).eq(bool(e)).nonzero()[:, 0]
        loss = loss + (x[rows] @ w[e]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step(loss)
    return loss


@pytest.mark.parametrize("wrapper", [jit, lambda f: f])
def test_sizes_that_data_decides(wrapper):
    wanted = [normal(4, 3), -normal(4, 3) / 2]
    w = [Tensor(start, requires_grad=True) for start in wanted]
    optimizer = nn.SGD(w, lr=0.1)
    step = wrapper(lambda x: experts_step(w, optimizer, x))
    rng = np.random.default_rng(0)
    with compiles() as built:
        for _ in range(20):
            x = rng.standard_normal((80, 4), np.float32)
            step(Tensor(x))
            for e in range(2):
                rows = x[(x[:, 0] > 0) == e]
                wanted[e] = wanted[e] - 0.1 * 2 * rows.T @ (rows @ wanted[e]) / (3 * len(rows))
    for got, want in zip(w, wanted, strict=True):
        close(got, want, rtol=1e-4, atol=1e-6)
    assert len(built) <= 8


def test_a_mask_under_jit_sees_the_random_numbers_that_the_step_uses():
    calls = []

    @jit
    def survivors(x):
        calls.append(1)
        dropped = x.dropout(0.5, True)
        return dropped[dropped.ne(0)], dropped

    for _ in range(3):
        kept, dropped = survivors(np.ones(40, np.float32))
        same(kept, np.full(np.count_nonzero(dropped.numpy()), 2.0))
    assert len(calls) == 3


def attention(x, w):
    y = (x @ w).layer_norm()
    return y.scaled_dot_product_attention(y, x, is_causal=True)


def recurrent(x):
    Tensor.manual_seed(0)
    return nn.LSTM(x.shape[-1], 20)(x)[0]


def routed(x, up, down):
    rows = Tensor(np.arange(100) * 7 % 100 < x.shape[0]).nonzero()[:, 0] % 2
    return ((x * up[rows]) @ down).relu().log_softmax(-1)


def convolutions(x, dense, strided, depthwise):
    y = x.conv2d(dense).relu().conv2d(strided, padding=1, stride=2)
    return y.conv2d(depthwise, padding=1, groups=8).mean((2, 3))


# Each model, and the shapes of its operands at a size.
MODELS = {
    "softmax": (lambda x: x.softmax(0) * x.log_softmax(1), lambda n: [(n, n + 3)]),
    "variance": (lambda x: x.layer_norm() * x.var(0) + x.std(), lambda n: [(n, 24)]),
    "product": (lambda a, b: a @ b, lambda n: [(n + 1, 40 * n), (40 * n, n)]),
    "attention": (attention, lambda n: [(2, n, 24), (24, 24)]),
    "reshape with gaps": (lambda x: x.mT.flatten(1).softmax(1), lambda n: [(3, n, 24)]),
    "slice of a product": (lambda x, w: (x * w)[:, 1:].sum(2), lambda n: [(4, n, 3, 8), (3, 8)]),
    "LSTM": (recurrent, lambda n: [(n, 3, 12)]),
    "experts": (routed, lambda n: [(n, 24), (2, 24), (24, 10)]),
    "convolutions": (
        convolutions,
        lambda n: [(2, 8, 6, 2 * n), (16, 8, 3, 3), (8, 16, 3, 3), (8, 1, 3, 3)],
    ),
    "transposed convolution": (
        lambda x, w: x.conv_transpose1d(w, stride=2, padding=1),
        lambda n: [(2, 16, n), (16, 8, 4)],
    ),
    "kernel that changes": (lambda x, w: x.conv1d(w), lambda n: [(2, n, 20), (8, n, 3)]),
}


def bits_of_step(name, n):
    model, shapes = MODELS[name]
    operands = [Tensor(normal(*shape), requires_grad=True) for shape in shapes(n)]
    y = model(*operands)
    y.square().mean().backward()
    Tensor.realize_all(*(results := [y, *(x.grad for x in operands)]))
    return [t.numpy().tobytes() for t in results]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "numerics"), [("attention", "exact"), *((name, "fast") for name in MODELS)]
)
def test_bits_do_not_depend_on_the_shapes_seen_before(name, numerics, forget):
    with uop_ir.options(numerics=numerics):
        alone = bits_of_step(name, 27)
        forget()
        bits_of_step(name, 29)
        bits_of_step(name, 40)
        with compiles() as built:
            assert bits_of_step(name, 27) == alone
    assert bool(built) == (name == "kernel that changes")


def test_a_tensor_with_as_many_channels_as_taps_is_not_taken_for_a_kernel():
    with compiles() as built:
        for n in (20, 23, 26, 22):
            x = normal(n, 1, 3)
            rows = Tensor(x).unsqueeze(0).permute(0, 3, 2, 1).reshape(1, 3, n)
            right = (x[:-2] + x[1:-1] + x[2:]).transpose(1, 2, 0) / 3
            np.testing.assert_allclose(rows.avg_pool1d(3, 1).numpy(), right, atol=1e-6)
    assert len(built) == 2

"""Under `jit`, work on weights alone is done once, and again when they change."""

import numpy as np
import pytest

from uop_ir import Target
from uop_ir.driver.compiled import OBSERVERS
from uop_tensor import Tensor, jit, nn
from uop_tensor.engine.jit import panels, prepared

rng = np.random.default_rng(0)


def randn(*shape):
    return rng.standard_normal(shape, np.float32)


@pytest.fixture
def runs():
    """For each plan that runs, the sizes of its buffers."""
    seen = []
    OBSERVERS.append(lambda _, buffers: seen.append([x.size for x in buffers]))
    yield seen
    OBSERVERS.pop()


def count(runs, call):
    runs.clear()
    return call().numpy(), len(runs)


def test_a_batch_norms_scale_is_made_once_and_follows_its_statistics(runs):
    norm, x = nn.BatchNorm2d(3), randn(2, 3, 4, 4)
    f = jit(lambda x: norm(x).detach())
    for var in (1.0, 4.0, 9.0):
        norm.running_var.assign(Tensor(np.full(3, var, np.float32)))
        with nn.eval():
            (first, plans), (second, fewer) = (count(runs, lambda: f(Tensor(x))) for _ in range(2))
        assert (plans, fewer) == (2, 1) and first.tobytes() == second.tobytes()
        np.testing.assert_allclose(first, x / np.sqrt(var + 1e-5), rtol=1e-6)


def test_a_weight_that_another_step_updates_is_prepared_anew():
    w = Tensor(np.ones(8192, np.float32))
    read, update = jit(lambda x: x * (w * w)), jit(lambda: w.assign(w + 1))
    for k in range(1, 9, 2):
        assert read(Tensor(np.ones(8192, np.float32))).numpy().tolist() == [k * k] * 8192
        update(), update()


@pytest.mark.parametrize(("columns", "transposed"), [(288, False), (288, True), (291, False)])
def test_few_rows_share_one_packed_matrix(runs, columns, transposed):
    matrix = randn(256, columns)
    w = Tensor(matrix.T.copy() if transposed else matrix)

    def product(x):
        return x @ (w.T if transposed else w)

    f = jit(product)
    for rows, plans in [(3, 2), (3, 1), (5, 1), (1, 1)]:
        x = randn(rows, 256)
        y, found = count(runs, lambda x=x: f(Tensor(x)))
        assert found == plans
        np.testing.assert_allclose(y, x @ matrix, atol=1e-4)
        assert y.tobytes() == product(Tensor(x)).numpy().tobytes()


@pytest.mark.parametrize(
    ("vector_bytes", "columns", "width"),
    [(0, 288, 16), (32, 288, 16), (64, 288, 32), (64, 272, 16), (64, 291, 1)],
)
def test_a_panel_is_two_vectors_wide_where_that_divides(monkeypatch, vector_bytes, columns, width):
    monkeypatch.setattr(panels, "current_target", lambda: Target(vector_bytes))
    shapes, cut = [], panels.in_panels
    monkeypatch.setattr(
        prepared, "in_panels", lambda *a: shapes.append((y := cut(*a)).type[1]) or y
    )
    w, x = Tensor(randn(256, columns)), Tensor(randn(3, 256))
    assert jit(lambda x: x @ w)(x).numpy().tobytes() == (x @ w).numpy().tobytes()
    assert shapes == [(columns // width, 256, width)]


@pytest.mark.parametrize(
    ("image", "kernel", "groups", "plans"),
    [
        ((1, 128, 5, 6), (32, 128, 3, 2), 1, 2),
        ((2, 24, 5, 6), (32, 24, 1, 1), 1, 2),
        ((2, 24, 5, 6), (32, 12, 1, 1), 2, 1),
        ((64, 21), (16, 64, 5), 1, 2),
        ((1, 64, 5, 6), (24, 64, 3, 3), 1, 1),
        ((1, 128, 5, 6), (32, 64, 3, 3), 2, 1),
    ],
)
def test_a_convolution_has_the_same_bits_with_its_kernel_packed(runs, image, kernel, groups, plans):
    x, w = Tensor(randn(*image)), Tensor(randn(*kernel))

    def convolve(x):
        return (x.conv2d if len(kernel) == 4 else x.conv1d)(w, padding=1, groups=groups)

    y, found = count(runs, lambda: jit(convolve)(x))
    assert found == plans and y.tobytes() == convolve(x).numpy().tobytes()


def test_a_matrix_that_is_summed_both_ways_stays_as_it_is(runs):
    matrix, x = randn(256, 256), randn(3, 256)
    w = Tensor(matrix)
    y, plans = count(runs, lambda: jit(lambda x: x @ w + x @ w.T)(Tensor(x)))
    assert plans == 1
    np.testing.assert_allclose(y, x @ matrix + x @ matrix.T, atol=1e-4)


def test_a_result_keeps_its_gradient():
    w, x = Tensor([1.0, 2.0], requires_grad=True), Tensor([3.0, 4.0])
    jit(lambda x: (x * (w * w)).sum())(x).backward()
    assert w.grad.numpy().tolist() == [6.0, 16.0]


def test_nothing_is_prepared_that_is_in_order_or_would_take_much_memory(runs, monkeypatch):
    w, narrow, x = Tensor(randn(257, 257)), Tensor(np.ones(257, np.uint8)), Tensor(randn(3, 257))
    assert count(runs, lambda: jit(lambda x: x @ w.T + narrow.float() * 2)(x))[1] == 1
    monkeypatch.setattr(prepared, "MOST_BYTES", 1000)
    assert count(runs, lambda: jit(lambda x: x @ w + x @ (w * 2))(x))[1] == 1


def test_the_sums_of_a_narrow_matrix_are_made_once(runs):
    matrix = rng.integers(0, 256, (64, 48), np.uint8)
    w, x = Tensor(matrix), Tensor(np.arange(48))
    f = jit(lambda x: x * w.sum(0))
    for plans in (2, 1):
        y, found = count(runs, lambda: f(x))
        assert found == plans and y.tolist() == (np.arange(48) * matrix.sum(0, int)).tolist()
    assert matrix.size not in runs[0]

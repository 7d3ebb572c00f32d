"""At ten times the usual size, work, memory and code grow no faster than the job."""

import contextlib

import numpy as np
import pytest
from plan_counts import data, operations, temporary_bytes

import uop_ir
from uop_kernelize.fusion import recompute
from uop_tensor import Tensor, nn, no_grad, plan, scan


def attend(q, k, v, **options):
    return q.scaled_dot_product_attention(k, v, **options)


def two_layers(q, k, v):
    """Heads that are cut from one product, and put together again, as in a transformer."""
    x = Tensor.cat([q, k, v], -1)[0, 0]
    for _ in range(2):
        heads = (t.reshape(-1, 2, t.shape[-1] // 2).transpose(0, 1) for t in x.chunk(3, -1))
        x = attend(*heads, is_causal=True).transpose(0, 1).flatten(1) @ data(
            q.shape[-1], x.shape[-1]
        )
    return x


ATTENTIONS = {
    "causal": lambda q, k, v: attend(q, k, v, is_causal=True),
    "masked": lambda q, k, v: attend(q, k, v, mask=data(q.shape[2], k.shape[2]) > 0),
    "dropout": lambda q, k, v: attend(q, k, v, dropout_p=0.25),
    "grouped": lambda q, k, v: attend(q, k[:, :1], v[:, :1], enable_gqa=True),
    "written out": lambda q, k, v: (q @ k.transpose(2, 3) / 8).softmax() @ v,
    "two layers": two_layers,
}


def attention_gradients(name, n, features):
    Tensor.manual_seed(0)
    values = np.random.default_rng(0).standard_normal((3, 1, 2, n, features), dtype=np.float32)
    qkv = [Tensor(x, requires_grad=True) for x in values]
    ATTENTIONS[name](*qkv).square().sum().backward()
    return [x.grad for x in qkv]


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_gradient_memory_grows_with_the_sequence_not_its_square(name):
    small, large = (temporary_bytes(plan(*attention_gradients(name, n, 64))) for n in (1024, 4096))
    assert large <= 6 * small and large < 4096 * 4096 * 4


def test_short_attention_computes_nothing_twice(monkeypatch):
    usual = plan(*attention_gradients("causal", 1024, 64))
    monkeypatch.setattr(recompute, "BULK", 1 << 40)
    assert usual == plan(*attention_gradients("causal", 1024, 64))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal", "dropout", "grouped"])
def test_scores_that_are_computed_again_give_the_same_bits(name):
    n, found = 1531, []
    for opt in (0, 1):
        with uop_ir.options(opt=opt, numerics="exact"):
            gradients = attention_gradients(name, n, 4)
            assert (temporary_bytes(plan(*gradients)) < n * n) == (opt == 1)
            Tensor.realize_all(*gradients)
            found.append([x.numpy().tobytes() for x in gradients])
    assert found[0] == found[1]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, no_grad])
def test_a_running_total_is_computed_in_plans_of_bounded_size(mode):
    layer = nn.Linear(32, 10)

    def kernels(batches):
        total = 0
        with mode():
            for _ in range(batches):
                total += layer(data(64, 32)).cross_entropy(Tensor(np.zeros(64, np.int32)))
        return len(plan(total).kernels)

    assert kernels(200) <= 2 * kernels(20) + 40


def test_a_running_total_keeps_its_value_and_its_gradient():
    w, total = Tensor([2.0], requires_grad=True), 0
    for k in range(20):
        total = (w * Tensor([float(k)])).square().sum() + total
    assert len(plan(total).buffers) < 20
    total.backward()
    squares = sum(k * k for k in range(20))
    assert (total.item(), w.grad.item()) == (4 * squares, 4 * squares)


def test_results_that_were_kept_in_a_list_are_computed_a_few_at_a_time():
    layer = nn.Linear(32, 10)
    batches = np.random.default_rng(0).standard_normal((100, 4, 32), dtype=np.float32)
    with no_grad():
        joined = Tensor.cat([layer(Tensor(x)).relu() for x in batches])
        assert operations(plan(joined)) < 10 * operations(plan(layer(data(4, 32)).relu()))
        whole = layer(Tensor(batches.reshape(400, 32))).relu()
    np.testing.assert_allclose(joined.numpy(), whole.numpy(), atol=1e-5)


@pytest.mark.parametrize("recurrent", [False, True])
def test_terms_that_share_their_work_stay_in_one_plan(recurrent, capsys):
    cell, total = nn.Linear(4, 4), 0
    h = cell(cell(data(2, 4)).tanh()).tanh()
    with uop_ir.options(debug=1):
        for _ in range(30):
            h = cell(h).tanh() if recurrent else h
            total += (h - data(2, 4)).square().mean()
    assert "realize" not in capsys.readouterr().err


def test_sampling_with_replacement_does_not_visit_every_weight_for_every_draw():
    def work(n):
        return operations(plan(Tensor.ones(n).multinomial(n, replacement=True)))

    assert work(10_000) <= 20 * work(1_000)


@pytest.mark.parametrize("largest", [False, True])
def test_a_small_topk_does_not_sort_everything(largest):
    x = data(1_000_000)
    found = plan(x.topk(5, largest=largest).values)
    assert temporary_bytes(found) <= x.numel() // 4
    assert 4 * operations(found) < operations(plan(x.sort().values))


def places(n, *shape):
    return Tensor(np.arange(np.prod(shape)).reshape(shape) % n)


LINEAR = {
    "rows by index": lambda x, n: x[places(n, n)],
    "gather": lambda x, n: x.gather(0, places(n, n, 4)),
    "scatter": lambda x, n: x.scatter(0, places(n, n, 4), x * 2),
    "cumsum": lambda x, n: x.cumsum(0),
    "sort": lambda x, n: x.sort(0).values,
    "searchsorted": lambda x, n: x[:, 0] * x[:, 0].searchsorted(x[:, 1]),
    "resize": lambda x, n: x.T[None].interpolate(size=(n * 3 // 2 + 1,), mode="linear"),
    "adaptive pool": lambda x, n: x.T[None].adaptive_avg_pool1d(n // 3 + 1),
    "wide pool": lambda x, n: x.T[None].max_pool1d(n // 10),
    "scan": lambda x, n: scan(lambda h, i: ((h + x[i]).tanh(), h), x[0], places(n, n))[1],
}


@pytest.mark.parametrize("name", LINEAR)
def test_an_op_and_its_gradient_take_linear_work_and_memory(name):
    def cost(n):
        x = data(n, 4, requires_grad=True)
        LINEAR[name](x, n).square().sum().backward()
        found = plan(x.grad)
        return np.array([operations(found), temporary_bytes(found) + 4 * x.numel()])

    assert (cost(10_000) <= 15 * cost(1_000)).all()


def awkward(dtype, *shape):
    """Many ties, and the extremes of the type."""
    rng = np.random.default_rng(0)
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        special, usual = [limits.min, limits.max, 0], rng.integers(limits.min, limits.max, shape)
    else:
        special, usual = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], rng.standard_normal(shape)
    x = np.where(rng.random(shape) < 0.01, rng.choice(np.array(special, dtype), shape), usual)
    x[1] = rng.integers(0, 300, shape[1:])  # a row that needs few passes
    x[2] = 7  # and one that needs none
    return x.astype(dtype)


def test_threads_share_the_sort_of_one_long_row():
    for row in awkward(np.int32, 3, 70_001):
        np.testing.assert_array_equal(Tensor(row).argsort().numpy(), np.argsort(row, kind="stable"))


@pytest.mark.parametrize(
    "dtype, n",
    [(np.float32, 128), (np.float32, 20011), (np.float64, 1031), (np.int64, 129), (np.uint8, 999)],
)
def test_sort_and_topk_are_stable_at_every_length(dtype, n):
    x = awkward(dtype, 5, n)
    up = np.argsort(x, kind="stable")
    down = (n - 1 - np.argsort(x[:, ::-1], kind="stable"))[:, ::-1]
    t = Tensor(x)
    found = [
        t.argsort(),
        t.argsort(descending=True),
        t.topk(7, largest=False)[1],
        t.T.topk(3, 0)[1],
    ]
    Tensor.realize_all(*found)
    for ours, right in zip(found, [up, down, up[:, :7], down[:, :3].T], strict=True):
        np.testing.assert_array_equal(ours.numpy(), right)

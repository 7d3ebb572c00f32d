"""What gets compiled and what gets kept: the usual traps of a lazy library."""

import gc
import re
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pytest import raises
from tensor_checks import compiles, grad, grid, ones, param, same

import uop_ir
from uop_ir import UOp
from uop_tensor import Tensor, dtypes, jit, no_grad, plan, scan
from uop_tensor.internal import defer
from uop_tensor.nn import SGD, AdamW, Linear, parameters


def test_an_elementwise_chain_is_one_kernel():
    x = ones(2, 3)
    y = ((x * 2 + 1).relu().exp() - x).tanh()
    with compiles() as built:
        assert [k.name for k in plan(y).kernels] in (["e_2_3"], ["e_6"])
    assert not built and not plan(x).kernels


def test_softmax_is_three_kernels_at_opt_0():
    with uop_ir.options(opt=0):
        assert len(plan(grid().softmax()).kernels) == 3


def test_tensors_build_the_hash_consed_graph():
    x = grid()
    y = (x * 2).sum(1)
    assert y.uop is (x * 2).sum(1).uop and Tensor(y.uop).uop is y.uop
    assert uop_ir.evaluate([y.uop])[0].tolist() == Tensor(y.uop).tolist() == [6, 24]
    same(Tensor(UOp.const(2, dtypes.i32, (2,))), [2, 2])


def test_a_graph_outlives_its_tensor():
    node = (Tensor(np.ones(5000, np.float32)) + 1).realize().uop
    Tensor(np.zeros(5000, np.float32))
    assert (uop_ir.evaluate([node])[0] == 2).all()


def test_options_bind_at_realize():
    y, z = grid() * 7, grid() * 7
    y.realize()
    with compiles() as built, uop_ir.options(numerics="exact"):
        z.realize()
    assert [c.context.numerics for c in built] == ["exact"]


def test_autodiff_binds_at_backward():
    w = param([1.0])
    for value in (3.0, 4.0):
        w.grad = None
        with uop_ir.options(autodiff=lambda y, xs, context, v=value: [x.like(v) for x in xs]):
            w.sum().backward()
        same(w.grad, [value])


@pytest.mark.parametrize("level", [1, 2])
def test_debug_levels(level, monkeypatch, capsys):
    monkeypatch.setenv("UOP_DEBUG", str(level))
    same(grid().sum(1), [3, 12])
    out, err = capsys.readouterr()
    assert re.search(r"^realize: 1 kernels, schedule [\d.]+ ms, run [\d.]+ ms$", err, re.M)
    assert not out and ("GFLOP/s" in err) == (level == 2)


CHANGING = {
    "float": (lambda x, n: x * (n / 4), lambda a, n: a * (n / 4)),
    "int": (lambda x, n: x.int() + n, lambda a, n: a + n),
    "slice": (lambda x, n: x[n : n + 2], lambda a, n: a[n : n + 2]),
    "index": (lambda x, n: x[n], lambda a, n: a[n]),
    "clip": (lambda x, n: x.clip(n, n + 3), lambda a, n: a.clip(n, n + 3)),
    "arange": (lambda x, n: Tensor.arange(n, n + 3), lambda a, n: np.arange(n, n + 3)),
    "gradient": (lambda x, n: grad(lambda w: w * w * n, x), lambda a, n: 2 * a * n),
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_number_that_changes_becomes_data(name):
    (ours, theirs), a = CHANGING[name], np.arange(11, dtype=np.float32)
    for n in range(8):
        with compiles() as built:
            same(ours(Tensor(a), n), theirs(a, n))
        assert n < 2 or not built


def training(jitted):
    Tensor.manual_seed(0)
    layer, x, y = Linear(64, 80), Tensor.randn(4, 64), Tensor([0, 1, 2, 3])
    opt = AdamW(parameters(layer))

    def step():
        loss = layer(x).dropout(0.1, training=True).cross_entropy(y)
        opt.zero_grad()
        loss.backward()
        opt.step(loss)
        return loss

    return opt, jit(step) if jitted else step


def growth(step, steps):
    """The objects and the bytes that are left behind by `steps` more steps."""
    for _ in range(20):
        step()
    gc.collect()
    objects = len(gc.get_objects())
    for _ in range(steps - 200):
        step()
    tracemalloc.start()
    for _ in range(200):
        step()
    gc.collect()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return len(gc.get_objects()) - objects, size


@pytest.mark.parametrize("steps", [500, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("jitted", [False, True])
def test_memory_is_flat(jitted, steps):
    objects, size = growth(training(jitted)[1], steps)
    assert objects < 100 and size < 100_000  # the weights alone are 20,000 bytes a step


@pytest.mark.parametrize("jitted", [False, True])
def test_a_schedule_compiles_nothing_after_step_two(jitted):
    opt, step = training(jitted)
    for n in range(6):
        opt.lr = 0.01 / (n + 1)
        with compiles() as built:
            step().item()
        assert n < 2 or not built


def test_a_loss_that_is_kept_does_not_keep_old_weights():
    w, kept = param(np.ones(5000, np.float32)), []
    opt = SGD([w])

    def step():
        kept.append(w.square().sum())
        kept[-1].item()
        opt.zero_grad()
        kept[-1].backward()
        opt.step()

    assert growth(step, 200)[1] < 200 * 2000  # a tenth of what the weights would take


UNREAD = {
    "assign": lambda s: s["x"].assign(s["x"] + 1),
    "defer": lambda s: defer(s["x"], s["x"] + 1),
    "gradient": lambda s: s["w"].sum().backward(),
    "descent": lambda s: (
        setattr(s["w"], "grad", None),
        s["w"].sum().backward(),
        s["w"].assign(s["w"] - s["w"].grad),
    ),
}


@pytest.mark.parametrize("name", UNREAD)
def test_state_that_nobody_reads_does_not_pile_up(name):
    state = {"x": Tensor([0.0]), "w": param([0.0])}
    assert growth(lambda: UNREAD[name](state), 400)[0] < 100
    final = {"gradient": state["w"].grad, "descent": -state["w"]}.get(name, state["x"])
    same(final, [420])


def test_a_running_total_is_computed_from_time_to_time():
    total = Tensor([0.0])
    for _ in range(5000):
        total = total + 1
    assert len(uop_ir.toposort([total.uop])) < 2000
    same(total, [5000])


@pytest.mark.parametrize("stepping", [False, True])
def test_a_metric_that_is_added_up_lazily_keeps_a_small_graph(stepping):
    w, total = param(np.ones(5000, np.float32)), 0
    opt, fixed = SGD([w], lr=0.0), ones(5000)
    for n in range(60):
        with compiles() as built:
            scores = w * (fixed if stepping else Tensor(np.ones(5000, np.float32)))
            total = total + (scores > 0).sum()
            if stepping:
                opt.zero_grad()
                scores.sum().backward()
                opt.step()
        assert n < 30 or not built
    assert len(plan(total).buffers) < 40 and total.item() == 60 * 5000


@pytest.mark.parametrize("detach", [False, True])
def test_descent_that_makes_a_new_tensor_each_step_stops_compiling(detach):
    w = param([1.0])
    for n in range(40):
        with compiles() as built:
            loss = w.square().sum().backward([w])
            assert loss.item() == pytest.approx(0.75 ** (2 * n), rel=1e-5)
            w = w - w.grad / 8
            w = w.detach().requires_grad_() if detach else w
        assert n < (3 if detach else 20) or not built


def test_descent_by_assign_stops_compiling():
    w = param([1.0])
    for n in range(400):
        with compiles() as built:
            w.grad = None
            loss = w.square().sum().backward()
            assert loss.item() == pytest.approx((63 / 64) ** (2 * n), rel=1e-4)
            w.assign(w - w.grad / 128)
        assert n < 3 or not built


def test_the_loss_is_computed_with_the_step_even_if_not_passed_to_it():
    w = param([3.0])
    loss = w.square().sum().backward()
    SGD([w]).step()
    assert not plan(loss).kernels and loss.item() == 9


def test_reading_while_another_thread_assigns_sees_whole_values():
    x, done = Tensor.zeros(1 << 20), threading.Event()

    def count():
        while not done.is_set():
            x.assign(x + 1).realize()

    x.assign(x + 1).realize()
    with ThreadPoolExecutor(1) as pool:
        counting = pool.submit(count)
        try:
            assert all(np.ptp(x.numpy()) == 0 for _ in range(100))
        finally:
            done.set()
        counting.result()


def test_an_allocation_that_cannot_be_met():
    x = Tensor([1.0])
    for size in (2**50, 2**61):
        with raises(MemoryError):
            (x.expand(size) + 1).realize()


@pytest.mark.parametrize("jitted", [False, True])
def test_two_threads_train_at_once(jitted):
    def train(seed, barrier=None):
        rng = np.random.default_rng(seed)
        w, x = param(rng.standard_normal((64, 80))), Tensor(rng.standard_normal((4, 64)))
        opt, Tensor.training = AdamW([w]), seed == 0

        def step():
            loss = (x @ w).cross_entropy(Tensor([0, 1, 2, 3]))
            opt.zero_grad()
            loss.backward()
            opt.step(loss)
            return loss

        step = jit(step) if jitted else step
        if barrier:
            barrier.wait(30)
        return [step().item() for _ in range(200)], w.tolist(), Tensor.training

    with ThreadPoolExecutor(2) as pool, no_grad():
        at_once = list(pool.map(train, [0, 1], [threading.Barrier(2)] * 2))
        assert at_once == [pool.submit(train, seed).result() for seed in (0, 1)]
    assert [r[2] for r in at_once] == [True, False] and not Tensor.training
    assert all(losses[-1] < losses[0] for losses, *_ in at_once)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_state_that_nobody_reads_is_not_computed_again_in_each_turn(requires_grad):
    w, h, want = Tensor([0.5, -0.25], requires_grad=requires_grad), ones(2), np.ones(2)
    with compiles() as built:
        for turn in range(12):
            h, want = (h * w + Tensor([turn, 1.0])).sin(), np.sin(want * w.numpy() + [turn, 1])
            assert h.sum().item() == pytest.approx(want.sum(), abs=1e-4)
    assert len(built) <= 3


def test_a_cache_that_grows_by_cat_shares_a_padded_plan():
    cache = Tensor(np.ones((17, 2), np.float32))
    with compiles() as built:
        for turn in range(14):
            cache = Tensor.cat([cache, Tensor([[turn, 1.0]]) * 2])
            assert cache.sum().item() == 34 + (turn + 1) * (turn + 2)
    assert len(built) <= 4


def test_a_stream_runs_the_scan_of_each_chunk_once():
    h, want = Tensor([0.0]), 0
    for turn in range(6):
        h, sums = scan(lambda c, x: (c + x, c + x), h, Tensor([[turn], [1.0]]))
        want += turn + 1
        assert sums.max().item() == want
        assert turn < 1 or not plan(h).kernels
    assert h.item() == want

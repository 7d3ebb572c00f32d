"""Optimizers and schedules: the ways in which a cached or jitted step could go stale."""

import gc
import math
import tracemalloc

import numpy as np
import pytest

import uop_ir
from uop_tensor import Tensor, jit, nn

both_loops = pytest.mark.parametrize("wrap", [jit, lambda f: f], ids=["jit", "plain"])


def param(*values):
    return Tensor(list(values), requires_grad=True)


def descend(opt, *params):
    """One step on the sum of squares."""
    opt.zero_grad()
    sum(p.square().sum() for p in params).backward(params)
    opt.step()


def adam(p, steps, lr):
    m = v = 0
    for t in range(1, steps + 1):
        m, v = 0.9 * m + 0.1 * 2 * p, 0.999 * v + 0.001 * (2 * p) ** 2
        p -= lr * m / (1 - 0.9**t) / (math.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return pytest.approx(p, rel=1e-5)


@both_loops
def test_each_parameter_has_its_own_step_count(wrap):
    a, b = param(1.0), param(2.0)
    opt = nn.AdamW([a, b], lr=0.1)
    both, one = wrap(lambda: descend(opt, a, b)), wrap(lambda: descend(opt, a))
    for step in (both, one, one, both, both):
        step()
    assert (a.item(), b.item(), opt.t) == (adam(1.0, 5, 0.1), adam(2.0, 3, 0.1), 5)


def test_two_steps_in_one_jitted_function():
    w = param(1.0)
    opt = nn.AdamW([w], lr=0.1)
    twice = jit(lambda: (descend(opt, w), descend(opt, w)))
    for _ in range(3):
        twice()
    assert (w.item(), opt.t) == (adam(1.0, 6, 0.1), 6)


@both_loops
def test_groups_follow_the_default_unless_they_have_their_own(wrap):
    a, b = param(1.0), param(1.0)
    opt = nn.SGD([{"params": a, "weight_decay": 2}, {"params": [b], "lr": 0.25}], lr=0.125)
    step = wrap(lambda: descend(opt, a, b))
    step()
    opt.lr, opt.param_groups[1]["wd"] = 0.0625, 1
    step()
    assert (a.item(), b.item()) == (0.5 * 0.75, 0.5 * 0.25)


def test_the_only_group_is_the_default():
    opt = nn.SGD([param(1.0)])
    opt.param_groups[0]["lr"] = 0.5
    assert opt.lr == 0.5
    opt.lr = 0.25
    assert opt.param_groups[0]["lr"] == 0.25


def test_pytorchs_names_for_settings_reach_the_rule():
    opt = nn.AdamW([param(1.0)])
    opt.weight_decay, opt.betas = 0.5, (0.25, 0.75)
    assert (opt.wd, opt.b1, opt.b2) == (0.5, 0.25, 0.75)
    opt.param_groups[0].update(weight_decay=0.125)
    assert opt.wd == 0.125


@both_loops
def test_a_failed_step_is_not_counted(wrap):
    w = Tensor([[1.0, 2.0]], requires_grad=True)
    opt = nn.AdamW([w])
    schedule = nn.LinearLR(opt)

    @wrap
    def step(label):
        opt.zero_grad()
        w.cross_entropy(label).backward()
        opt.step()
        schedule.step()

    step(Tensor([0]))
    before = nn.state_dict([w, opt, schedule])
    with pytest.raises(IndexError):
        step(Tensor([2]))
    for name, value in nn.state_dict([w, opt, schedule]).items():
        np.testing.assert_array_equal(value.numpy(), before[name].numpy(), name)
    assert (opt.t, schedule.last_epoch) == (1, 1)


class SignByUpdates(nn.Optimizer):
    def updates(self):
        return [(p, p - self.lr * p.grad / p.grad.abs()) for p in self.params]


class SignByStep(nn.Optimizer):
    def step(self, *extra):
        for p in self.params:
            p.assign(p - self.lr * p.grad / p.grad.abs())
        Tensor.realize_all(*self.params, *extra)


@both_loops
@pytest.mark.parametrize("kind", [SignByUpdates, SignByStep])
def test_a_subclass_follows_a_schedule(kind, wrap):
    w = param(8.0)
    opt = kind([w], 1.0)
    step = wrap(lambda: descend(opt, w))
    for opt.lr in (1.0, 2.0, 0.5):
        step()
    assert w.item() == 4.5


def test_what_jit_cannot_replay_is_refused():
    w = param(1.0)
    opt = nn.SGD([w])
    schedule = nn.LinearLR(opt)
    with pytest.raises(RuntimeError, match="set lr outside"):
        jit(lambda: setattr(opt, "lr", 0.5))()
    with pytest.raises(RuntimeError, match="after the optimizer"):
        jit(lambda: (schedule.step(), descend(opt, w)))()


class Decaying(nn.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, lr, momentum=0.0)

    def updates(self):
        return [(p, p * (1 - g["momentum"])) for g in self.param_groups for p in g["params"]]


@pytest.mark.parametrize("kind", [nn.SGD, nn.RMSprop, Decaying])
def test_a_jitted_step_sees_a_momentum_that_is_turned_on(kind):
    def final(wrap):
        w = param(1.0)
        opt = kind([w], 0.01)
        step = wrap(lambda: descend(opt, w))
        for opt.param_groups[0]["momentum"] in (0.0, 0.5, 0.25, 0.0):
            step()
        return w.item()

    assert final(jit) == pytest.approx(final(lambda f: f), rel=1e-6)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda w: nn.SGD(w), TypeError, "nn.parameters"),
        (lambda w: nn.SGD([nn.Linear(1, 1)]), TypeError, "got a Linear"),
        (lambda w: nn.SGD([w * 2]), ValueError, "computed from parameters"),
        (lambda w: nn.SGD([w], nesterov=True), ValueError, "needs a momentum"),
        (lambda w: nn.SGD([{"params": w}, {"params": w}]), ValueError, "more than one group"),
        (lambda w: nn.SGD([{"params": w, "rate": 1}]), ValueError, "SGD has no rate"),
        (lambda w: nn.Adam([w], 0.1, (0.9, 0.99), 1e-8), TypeError, "as betas="),
        (lambda w: nn.StepLR([w], 3), TypeError, "takes an nn.Optimizer"),
        (lambda w: nn.OneCycleLR(nn.SGD([w]), 0.1), ValueError, "needs total_steps"),
        (lambda w: nn.SequentialLR(nn.SGD([w]), [], [3]), ValueError, "milestones"),
        (lambda w: nn.AdamW([w], b2=1), ValueError, "below 1"),
        (lambda w: setattr(nn.AdamW([w]), "lr", math.nan), ValueError, "lr must be"),
        (lambda w: nn.CosineAnnealingLR(nn.SGD([w]), 5, warmup=5), ValueError, "warmup < T_max"),
        (lambda w: nn.clip_grad_norm([w], -1), ValueError, "max_norm"),
    ],
)
def test_a_mistake_is_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(param(1.0))


def test_warm_up_then_cosine():
    opt = nn.SGD([param(1.0)], lr=1.0)
    schedule, rates = nn.CosineAnnealingLR(opt, 7, eta_min=0.2, warmup=4), []
    for _ in range(8):
        rates.append(opt.lr)
        schedule.step()
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.8, 0.4, 0.2])


def test_clipping_scales_down_and_never_up():
    a, b = param(0.0), param(0.0)
    for limit, want in ((10.0, [3, 4]), (1.0, [0.6, 0.8])):
        a.grad, b.grad = Tensor([3.0]), Tensor([4.0])
        norm = nn.clip_grad_norm([a, b, param(1.0)], limit)
        Tensor.realize_all(norm, a.grad, b.grad)
        assert [norm.item(), a.grad.item(), b.grad.item()] == pytest.approx([5, *want])


def full_step(wrap):
    """A step with every kind of state: statistics, dropout, moments and a schedule."""
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.25))
    opt = nn.AdamW(nn.parameters(model), wd=0.1)
    schedule = nn.CosineAnnealingLR(opt, 20_000, warmup=5)

    @wrap
    def update(x):
        with nn.train():
            loss = model(x).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step(loss)
        return loss

    return lambda: (update(Tensor.randn(5, 3)).item(), schedule.step())


@both_loops
def test_a_schedule_compiles_nothing_after_the_second_step(wrap):
    graphs, kernelize = [], uop_ir.stage("kernelizer")

    def counting(graph, context):
        graphs.append(graph)
        return kernelize(graph, context)

    vars(counting).update(vars(kernelize))
    step = full_step(wrap)
    with uop_ir.options(kernelizer=counting):
        step(), step()
        early = len(graphs)
        for _ in range(20):
            step()
    assert 0 < early == len(graphs)


@pytest.mark.slow
@both_loops
def test_memory_is_flat_over_ten_thousand_steps(wrap):
    step, objects = full_step(wrap), []
    for count in (100, 9_000):
        for _ in range(count):
            step()
        gc.collect()
        objects.append(len(gc.get_objects()))
    tracemalloc.start()  # for arrays, which the collector does not count
    try:
        for _ in range(900):
            step()
        gc.collect()
        grown = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert objects[1] - objects[0] < 100 and grown < 20_000

"""Schedules beside each other, beside rates set by hand, and across a checkpoint."""

import math

import pytest

from uop_tensor import Tensor, jit, nn

pytestmark = pytest.mark.filterwarnings("error")


def sgd(lr=0.1):
    return nn.SGD([Tensor([1.0], requires_grad=True)], lr)


def cosine(count, period=10):
    return (1 + math.cos(math.pi * count / period)) / 2


def rates(opt, schedules, steps):
    found = []
    for _ in range(steps):
        opt.step()
        for schedule in schedules:
            schedule.step()
        found.append((opt.lr, opt.momentum))
    return found


@pytest.mark.parametrize("start", [0.01, 0.0])
def test_a_cosine_after_a_warm_up_starts_from_the_full_rate(start):
    opt = sgd()
    warm, decay = nn.LinearLR(opt, start, 1.0, 3), nn.CosineAnnealingLR(opt, 10)
    assert opt.lr == pytest.approx(0.1 * start)
    for schedule in (warm, warm, warm, decay):
        schedule.step()
    assert opt.lr == pytest.approx(0.1 * cosine(1))


def test_two_schedules_that_both_step_multiply():
    opt = sgd()
    both = nn.LinearLR(opt, 0.25, 1.0, 3), nn.CosineAnnealingLR(opt, 10)
    want = [0.1 * min(1, 0.25 * (k + 1)) * cosine(k) for k in range(1, 7)]
    assert [lr for lr, _ in rates(opt, both, 6)] == pytest.approx(want)


def test_a_lambda_takes_the_unscaled_rate_or_else_one_set_by_hand():
    opt = sgd()
    warm = nn.LinearLR(opt, 0.01)
    assert nn.LambdaLR(opt, lambda _: 0.5).get_last_lr() == [0.05]
    warm.step()
    opt.lr = 0.5
    assert nn.LambdaLR(opt, lambda _: 0.5).get_last_lr() == [0.25]


def test_a_schedule_that_is_made_again_does_not_scale_twice():
    opt = sgd()
    for _ in range(3):
        schedule = nn.CosineAnnealingLR(opt, 10, warmup=4)
    assert opt.lr == 0.025
    assert rates(opt, [schedule], 3)[-1][0] == pytest.approx(0.1)


def test_a_schedule_that_would_start_from_zero_says_so():
    opt = sgd()
    rates(opt, [nn.CosineAnnealingLR(opt, 3)], 3)
    with pytest.warns(UserWarning, match=r"Set opt.lr first \(it was 0.1\)"):
        nn.CosineAnnealingLR(opt, 3)
    opt.lr = 0.5
    assert rates(opt, [nn.CosineAnnealingLR(opt, 2)], 1)[0][0] == pytest.approx(0.25)


def test_a_group_that_is_given_its_own_rate_stays_on_the_schedule():
    def run():
        opt = nn.SGD([{"params": Tensor([1.0], requires_grad=True)} for _ in "ab"], 1.0)
        return opt, nn.StepLR(opt, 1, 0.5)

    opt, schedule = first = run()
    schedule.step()
    opt.param_groups[1]["lr"] = 4.0
    nn.load_state_dict(second := run(), nn.state_dict(first))
    for _, each in (first, second):
        each.step()
        assert each.get_last_lr() == [0.25, 2.0]


KINDS = {
    "cosine": lambda opt: [nn.CosineAnnealingLR(opt, 12, 0.01, warmup=2)],
    "step": lambda opt: [nn.StepLR(opt, 7, 0.3)],
    "cycle": lambda opt: [nn.OneCycleLR(opt, 0.5, 12)],
    "turns": lambda opt: [nn.SequentialLR(opt, [nn.LinearLR(opt), nn.StepLR(opt, 2)], [4])],
    "chain": lambda opt: [nn.LinearLR(opt, 0.1, 1, 7), nn.CosineAnnealingLR(opt, 12, 0.001)],
}


def interrupted(kind):
    """The states of an optimizer and its schedules after 5 steps, and the rates that follow."""
    schedules = KINDS[kind](opt := sgd())
    rates(opt, schedules, 5)
    return nn.state_dict(opt), nn.state_dict(schedules), rates(opt, schedules, 6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", ["make opt schedule", "make schedule opt", "opt make schedule"])
def test_resuming_is_exact_in_any_order(kind, order):
    opt_state, schedule_state, want = interrupted(kind)
    opt, schedules = sgd(), []
    for action in order.split():
        if action == "make":
            schedules += KINDS[kind](opt)
        else:
            part = (opt, opt_state) if action == "opt" else (schedules, schedule_state)
            nn.load_state_dict(*part)
    got = rates(opt, schedules, 6)
    assert got == ([pytest.approx(x, rel=1e-14) for x in want] if kind == "chain" else want)


@pytest.mark.parametrize("made_first", [True, False])
@pytest.mark.parametrize("how", ["set", "replay"])
@pytest.mark.parametrize("kind", ["cosine", "step", "turns"])
def test_resuming_from_the_optimizer_and_a_count(kind, how, made_first):
    opt_state, _, want = interrupted(kind)
    opt = sgd()
    early = KINDS[kind](opt) if made_first else None
    nn.load_state_dict(opt, opt_state)
    (schedule,) = early or KINDS[kind](opt)
    if how == "set":
        schedule.last_epoch = 5
    for _ in range(5 if how == "replay" else 0):
        schedule.step()
    assert rates(opt, [schedule], 6) == want


def test_resuming_by_the_last_epoch_argument():
    opt_state, _, want = interrupted("step")
    nn.load_state_dict(opt := sgd(), opt_state)
    assert rates(opt, [nn.StepLR(opt, 7, 0.3, last_epoch=4)], 6) == want


@pytest.mark.parametrize("kind", ["cosine", "step"])
def test_a_schedule_that_was_not_resumed_with_its_optimizer_is_noticed(kind):
    schedules = KINDS[kind](opt := sgd())
    nn.load_state_dict(opt, interrupted(kind)[0])
    with pytest.warns(UserWarning, match="load the schedule too"):
        rates(opt, schedules, 1)
    nn.load_state_dict(opt := sgd(), interrupted(kind)[0])
    opt.lr = 0.5
    rates(opt, KINDS[kind](opt), 1)


def test_a_jitted_step_follows_one_cycle_of_rate_and_momentum():
    def final(wrap):
        w = Tensor([1.0], requires_grad=True)
        opt = nn.AdamW([w])
        schedule = nn.OneCycleLR(opt, 0.1, 10)
        step = wrap(lambda: (opt.zero_grad(), (w * w).sum().backward(), opt.step()))
        for _ in range(10):
            step(), schedule.step()
        return w.item()

    assert final(jit) == pytest.approx(final(lambda f: f), rel=1e-6)

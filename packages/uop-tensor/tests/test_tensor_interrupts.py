"""Ctrl-C at every moment of a step."""

import contextlib
import itertools
import signal
import sys
import threading

import pytest

from uop_tensor import Tensor, jit, nn, no_grad
from uop_tensor.internal import random_state


def interrupted(run, k):
    """Run, with Ctrl-C at the k-th function entry, which is where Python looks for signals.

    Gives None if there are fewer entries, and otherwise whether the caller saw the interrupt.
    """
    entries, sent, hook, outer = itertools.count(), [], sys.unraisablehook, sys.gettrace()

    def trace(frame, event, argument):
        if next(entries) == k:
            sent.append(frame.f_code.co_name)
            raise KeyboardInterrupt

    sys.unraisablehook = lambda lost: None
    try:
        sys.settrace(trace)
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(outer)
        sys.unraisablehook = hook
    return False if sent else None


def at_every_moment(attempt):
    """What `attempt(k)` gives for each k, until that is None. Each has its own thread's modes."""
    found = []
    while not found or found[-1] is not None:
        count = len(found)
        thread = threading.Thread(target=lambda: found.append(attempt(len(found))))
        thread.start()
        thread.join()
        assert len(found) > count
    return found[:-1]


@pytest.mark.parametrize("jitted", [False, True])
def test_a_step_is_applied_whole_or_not_at_all(jitted):
    a, b = (Tensor.ones(8192, requires_grad=True) for _ in range(2))  # large enough to be pooled
    running, opt = Tensor([0.0]), nn.AdamW([a, b], lr=0.5)
    schedule = nn.LambdaLR(opt, lambda count: 1 / (1 + count))

    def forward():
        opt.zero_grad()
        (a * b).dropout(0.1, training=True).sum().backward()

    @jit
    def whole():
        forward()
        running.assign(running + 1)
        opt.step()
        schedule.step()

    def snapshot():
        parts = [x.numpy().tobytes() for x in (a, b, opt.m[0], opt.v[1])]
        parts += [opt.t, random_state()["counter"]]
        return parts + [running.item(), schedule.last_epoch, opt.lr] * jitted

    def attempt(k):
        for x in (a, b):
            x.assign(Tensor.ones(8192))
        before, steps = snapshot(), opt.t
        if not jitted:
            forward()
        if (seen := interrupted(whole if jitted else opt.step, k)) is None:
            return None
        changed = {x != y for x, y in zip(before, snapshot(), strict=True)}
        return seen, len(changed), opt.t - steps <= 1, (a * 2).requires_grad

    for _ in range(3):
        whole() if jitted else (forward(), opt.step())
    outcomes = at_every_moment(attempt)
    # Without jit, the draw is made before `opt.step` begins, and its first lines cannot undo that.
    assert len(outcomes) > 30 and set(outcomes[0 if jitted else 8 :]) == {(True, 1, True, True)}


def test_modes_are_restored():
    w = Tensor([1.0], requires_grad=True)

    @no_grad
    def decorated():
        return w * 2

    def run():
        with nn.train(), no_grad():
            decorated()

    def attempt(k):
        seen = interrupted(run, k)
        return seen and (Tensor.training, (w * 2).requires_grad)

    run()
    assert set(at_every_moment(attempt)) == {(False, True)}


def test_modes_let_errors_through_and_work_in_an_exit_stack():
    w = Tensor([1.0], requires_grad=True)
    with pytest.raises(KeyError), nn.train(), no_grad():
        raise KeyError
    with contextlib.ExitStack() as stack:
        stack.enter_context(no_grad()), stack.enter_context(nn.train())
        assert Tensor.training and not (w * 2).requires_grad
    assert not Tensor.training and (w * 2).requires_grad


def test_an_interrupt_while_tracing_leaves_no_trace_open():
    w, outer = Tensor([1.0], requires_grad=True), sys.gettrace()

    @jit
    def step(x):
        w.assign(w + x)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        step(Tensor([1.0]))
    assert (w + 1).item() == 2 and sys.gettrace() is outer


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer's signal")
def test_real_signals_never_split_a_step_from_its_counts():
    """A signal can also arrive just after a call to C, where no function is entered."""
    w = Tensor([0.0], requires_grad=True)
    opt = nn.AdamW([w], lr=1.0, b1=0, b2=0, eps=0)  # so each step subtracts 1
    schedule = nn.LambdaLR(opt, lambda count: 1.0)
    step = jit(lambda: (opt.zero_grad(), w.sum().backward(), opt.step(), schedule.step()))
    step(), step()
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    timer = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        for k in range(3000):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-6 + k * 1e-7)
                while True:
                    step()
    finally:
        signal.signal(signal.SIGALRM, usual)
        signal.setitimer(signal.ITIMER_REAL, *timer)
    assert -w.item() == opt.t == schedule.last_epoch > 1

"""The ways in which a compiled step could go stale."""

import dataclasses
import math
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import raises
from tensor_checks import ones, param, same

import uop_ir
from uop_tensor import JitError, Tensor, dtypes, jit, no_grad
from uop_tensor.internal import random_state
from uop_tensor.nn import SGD, AdamW


def test_jit_follows_a_schedule_and_returns_fresh_results():
    w = Tensor([8.0], requires_grad=True)
    opt = SGD([w])

    @jit
    def step(target):
        loss = (w - target).square().sum()
        opt.zero_grad()
        loss.backward([w])
        opt.step(loss)
        return loss

    losses = []
    for opt.lr, target in [(0.25, 0.0), (0.5, 2.0), (0.125, 10.0), (0.0, 1.0)]:
        losses.append(step(Tensor([target])))
    assert ([loss.item() for loss in losses], w.item()) == ([64.0, 4.0, 64.0, 9.0], 4.0)


def counted(f):
    """`jit(f)`, and a list that grows with each trace."""
    traces = []
    return jit(lambda *args, **named: (traces.append(1), f(*args, **named))[1]), traces


class Model:
    def __init__(self, w):
        self.w = param([w])
        self.opt = SGD([self.w], lr=0.25)

    @jit
    def scale(self, x):
        return x * self.w

    @jit
    def step(self):
        loss = self.w.square().sum()
        self.opt.zero_grad()
        loss.backward()
        self.opt.step(loss)
        return loss


def test_outputs_are_kept_and_can_be_fed_back():
    f, traces = counted(lambda x: x + 1)
    kept = [ones(5000)]
    for _ in range(4):
        kept.append(f(kept[-1]))
    assert [set(x.tolist()) for x in kept] == [{1}, {2}, {3}, {4}, {5}] and len(traces) == 1


def test_the_same_tensor_twice():
    f, a, b = jit(lambda x, y: x * 10 + y), Tensor([1.0]), Tensor([2.0])
    assert [f(*pair).item() for pair in [(a, a), (a, b), (b, b), (b, a)]] == [11, 12, 22, 21]


def test_scalars_shapes_and_dtypes_are_in_the_key():
    f, x = jit(lambda x, k=1: x * k), Tensor([2])
    assert [f(x, k).dtype for k in (1, 1.0, True)] == [dtypes.i32, dtypes.f32, dtypes.i32]
    assert [f(x, k=k).item() for k in (-1, -2, -1)] == [-2, -4, -2]
    assert [math.copysign(1, f(x, k).item()) for k in (0.0, -0.0)] == [1, -1]
    assert [f(Tensor(v)).tolist() for v in ([1, 2], [1.5, 2.0], [3])] == [[1, 2], [1.5, 2], [3]]


def test_numpy_arguments_are_data_and_unhashable_ones_raise():
    f, traces = counted(lambda pair: Tensor(pair[0]) + pair[1])
    assert [f((np.full(1, v), np.float32(v))).item() for v in (1.0, 2.0)] == [2, 4]
    assert len(traces) == 1
    with raises(TypeError, match="tuple"):
        f({1, 2})


def test_modes_and_options_are_in_the_key():
    f, traces = counted(lambda x: x + Tensor.training)
    w = param([1.0])
    assert f(w).requires_grad and not f(w.detach()).requires_grad
    with no_grad():
        assert not f(w).requires_grad
    with uop_ir.options(opt=0):
        f(w)
    Tensor.training = True
    try:
        assert f(w).item() == 2
    finally:
        Tensor.training = False
    assert f(w).item() == 1 and len(traces) == 5


def test_two_instances():
    a, b = Model(2.0), Model(8.0)
    assert [m.step().item() for m in (a, b, a, b)] == [4, 64, 1, 16]


def test_an_instance_is_not_kept_alive_or_confused_with_a_later_one():
    for value in (1.0, 2.0, 3.0):
        model = Model(value)
        assert model.scale(ones(1)).item() == value
        gone = weakref.ref(model.w)
        del model
        assert gone() is None


def test_parameters_reloaded_between_calls():
    model = Model(2.0)
    model.step()
    model.w.assign(Tensor([3.0]) * 2)
    assert (model.step().item(), model.w.item()) == (36, 3)


GLOBAL = SimpleNamespace(w=None)


def from_a_global():
    return GLOBAL.w


def test_replacing_a_captured_tensor_retraces():
    model, layers, w = Model(1.0), [{"w": ones(1)}], ones(1)
    GLOBAL.w = ones(1)
    f = jit(lambda: model.w * sum(layer["w"] for layer in layers) * w * from_a_global())
    old, seen = [model.w, layers[0], w, GLOBAL.w], [f().item()]
    model.w = param([2.0])
    seen.append(f().item())
    layers[0] = {"w": Tensor([3.0])}
    seen.append(f().item())
    layers.append({"w": ones(1)})
    seen.append(f().item())
    w = Tensor([5.0])
    seen.append(f().item())
    GLOBAL.w = Tensor([7.0])
    assert [*seen, f().item()] == [1, 2, 6, 8, 40, 280] and all(x is not None for x in old)


def test_an_argument_that_is_also_captured():
    total = Tensor([1.0])

    @jit
    def f(x):
        total.assign(total * 2)
        return x + 0

    assert [f(x).item() for x in (total, Tensor([9.0]), total, Tensor([7.0]))] == [2, 9, 8, 7]


def test_assigning_an_argument():
    f, a, b = jit(lambda x: x.assign(x + 1)), Tensor([1.0]), Tensor([5.0])
    results = [f(x) for x in (a, b, a)]
    assert [x.item() for x in (*results, a, b)] == [2, 6, 3, 3, 6]


def test_a_gradient_is_current_or_none():
    model = Model(2.0)
    model.w.grad = Tensor([99.0])
    model.step()
    assert model.w.grad is None
    accumulate = jit(lambda x: (model.w * x).sum().backward())
    seen = []
    for x in (1.0, 2.0, 3.0):
        accumulate(Tensor([x]))
        seen.append(model.w.grad)
    model.opt.zero_grad()
    accumulate(Tensor([4.0]))
    assert [g.item() for g in (*seen, model.w.grad)] == [1, 3, 6, 4]


def test_an_optimizer_step_alone():
    model = Model(8.0)
    step = jit(model.opt.step)
    for gradient in (4.0, None, 8.0):
        model.w.grad = gradient and Tensor([gradient])
        step()
    assert model.w.item() == 5


def test_a_result_can_be_differentiated_outside():
    model = Model(2.0)
    for x in (3.0, 4.0):
        model.w.grad = None
        model.scale(Tensor([x])).sum().backward()
        assert model.w.grad.item() == x


def test_history_from_outside_cannot_be_differentiated_inside():
    with raises(JitError, match="outside"):
        jit(lambda h: h.sum().backward())(param([1.0]) * 2)


def test_freezing_a_parameter_retraces():
    a, b = param([1.0]), param([1.0])
    f = jit(lambda: (a * b).sum().backward())
    f()
    a.grad = b.grad = None
    b.requires_grad = False
    f()
    assert a.grad is not None and b.grad is None


def test_dropout_draws_as_it_does_without_jit():
    def f(x):
        return x.dropout(0.5, training=True) + x.dropout(0.5, training=True) * 2

    def run(f):
        Tensor.manual_seed(0)
        return [f(ones(40)).tolist() for _ in range(3)]

    masks = run(jit(f))
    assert masks == run(f) and masks[0] != masks[1]


def test_a_failed_call_changes_nothing():
    w = param([[1.0, 2.0]])
    opt = AdamW([w])

    @jit
    def step(y):
        opt.zero_grad()
        opt.step(w.dropout(0.1, training=True).cross_entropy(y).backward())

    for _ in range(2):  # when it is traced, and when it is not
        before = w.tolist(), opt.m[0].tolist(), opt.t, random_state()
        with raises(IndexError):
            step(Tensor([2]))
        assert (w.tolist(), opt.m[0].tolist(), opt.t, random_state()) == before
        step(Tensor([0]))
    assert opt.t == 2


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.sum().item(),
        lambda x: x.numpy(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x + Tensor.randn(1),
        lambda x: SimpleNamespace(y=x + 1),
    ],
)
def test_what_cannot_be_captured_raises(f):
    x = Tensor([1.0])
    with raises(JitError, match="jit"):
        jit(f)(x)
    same(x + 1, [2])


def test_results_keep_their_structure():
    @dataclasses.dataclass
    class Pair:
        first: Tensor
        name: str

    f = jit(lambda x: {"top": x.topk(1), "rest": [Pair(x, "x"), None, 3]})
    f(Tensor([5.0, 6.0]))
    got = f(Tensor([2.0, 1.0]))
    assert got["top"].indices.tolist() == [0] and got["rest"][1:] == [None, 3]
    assert (got["rest"][0].first.tolist(), got["rest"][0].name) == ([2, 1], "x")


def test_state_that_is_rebound_inside_stays_right():
    box = SimpleNamespace(total=Tensor([0.0]))

    @jit
    def add(x):
        box.total = box.total + x

    with pytest.warns(RuntimeWarning, match="assign"):
        for x in (1.0, 2.0, 3.0, 4.0):
            add(Tensor([x]))
    assert box.total.item() == 10


def test_state_that_is_made_on_the_first_call():
    box = {}
    f, traces = counted(lambda x: box.setdefault("n", Tensor.zeros(1)).assign(box["n"] + x))
    assert [f(ones(1)).item() for _ in range(4)] == [1, 2, 3, 4] and len(traces) == 2


def test_one_jit_inside_another():
    inner = jit(lambda x: x * 2)
    outer = jit(lambda x: inner(x) + inner(x + 1))
    assert [outer(Tensor([v])).item() for v in (1.0, 2.0)] == [6, 10]


def test_the_check_finds_what_no_guard_can_see(monkeypatch, tmp_path):
    (path := tmp_path / "scale").write_text("2")
    f = jit(lambda x: x * float(path.read_text()))
    monkeypatch.setenv("UOP_JIT_CHECK", "1")
    model = Model(2.0)
    assert [f(ones(1)).item(), f(ones(1)).item()] == [2, 2]
    assert [model.step().item(), model.step().item()] == [4, 1]
    path.write_text("3")
    with raises(JitError, match="UOP_JIT_CHECK"):
        f(ones(1))

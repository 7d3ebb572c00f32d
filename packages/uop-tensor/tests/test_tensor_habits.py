"""Habits that people bring from PyTorch. Each works, and none is silently ignored."""

import pickle

import pytest
from pytest import raises
from tensor_checks import close, grid, inf, nan, ones, param, same, together

from uop_tensor import JitError, Tensor, dtypes, jit, nn, no_grad

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])


def descend(opt, w):
    opt.zero_grad()
    w.sum().backward()
    opt.step()


def test_data_and_augmented_operators_reach_the_parameter():
    w = param([3.0])
    w.data -= 1
    with no_grad():
        for p in [w]:
            p **= 4
            p //= 3
            p %= 3
    same(w, [2.0])
    assert w.requires_grad and not w.data.requires_grad


def test_dropout_that_is_off_still_gives_a_value_of_its_own():
    x = Tensor([1.0])
    y = x.dropout(0.5)
    x.assign([2.0])
    same(y, [1.0])


def test_no_grad_decorates_without_brackets_and_follows_a_generator():
    w = param(1.0)

    @no_grad()
    def sample():
        sent = yield (w * 2).requires_grad
        yield sent, (w * 2).requires_grad

    running = sample()
    assert next(running) is False and (w * 2).requires_grad
    assert running.send("hello") == ("hello", False)
    running.close()
    assert not no_grad(lambda: w * 2)().requires_grad and (w * 2).requires_grad


@both_ways
@pytest.mark.parametrize("read_first", [False, True])
def test_a_failed_step_that_never_reached_zero_grad_does_not_fail_the_next(wrap, read_first):
    w = param([[0.0, 0.0]])
    opt = nn.SGD([w], lr=1)

    @wrap
    def step(label):
        loss = w.cross_entropy(label).backward()
        if read_first:
            loss.realize()
        opt.step()
        opt.zero_grad()

    with raises(IndexError):
        step(Tensor([2]))
    step(Tensor([0]))
    close(w, [[0.5, -0.5]])


def test_a_sound_gradient_outlives_another_fault():
    w = param([1.0])
    (w * 2).sum().backward()
    with raises(IndexError):
        w[Tensor([1])].item()
    (w * 3).sum().backward(retain_graph=True)
    same(w.grad, [5.0])


@both_ways
def test_a_rule_that_reads_its_groups_follows_a_schedule(wrap):
    class Plain(nn.Optimizer):
        def updates(self):
            return [(p, p - g["lr"] * p.grad) for g in self.param_groups for p in g["params"]]

    w = param([0.0])
    opt = Plain([{"params": [w]}])
    step = wrap(lambda: descend(opt, w))
    for opt.lr in (1, 2, 4):
        step()
    same(w, [-7.0])


@both_ways
@pytest.mark.parametrize("kind", [nn.SGD, nn.AdamW])
def test_a_rate_that_is_an_argument_can_be_set_inside(wrap, kind):
    w, own = param([0.0]), param([0.0])
    opt = kind([{"params": [w]}, {"params": [own], "lr": 1}])

    @wrap
    def step(lr):
        opt.lr = lr
        descend(opt, w + own)

    for lr in (1.0, 2.0, 1.0, 4.0, 2.0):
        step(lr)
        assert opt.lr == lr
    close(w, [-10.0])
    close(own, [-5.0])


def test_the_step_count_is_data_under_jit():
    w = param([0.0])
    opt = nn.AdamW([w])
    step = jit(lambda: (opt.t, descend(opt, w), opt.t)[::2])
    assert [[t.item() for t in step()] for _ in range(3)] == [[0, 1], [1, 2], [2, 3]]
    with raises(JitError, match="set t outside"):
        jit(lambda: setattr(opt, "t", 0))()


def test_a_jitted_function_that_swaps_two_tensors_swaps_them_every_time():
    pair = [Tensor(1.0), Tensor(2.0)]

    @jit
    def flip():
        pair.reverse()
        return pair[0]

    with pytest.warns(RuntimeWarning, match="traced again"):
        assert [flip().item() for _ in range(4)] == [2, 1, 2, 1]


def test_parameters_are_found_behind_jit_and_in_a_view_of_a_dict():
    layer = nn.Linear(2, 3)
    assert list(nn.state_dict({"fast": jit(layer)})) == ["fast.weight", "fast.bias"]
    assert len(nn.parameters({"a": layer}.values())) == 2
    assert nn.parameters([jit(layer.__call__)]) == []


def test_sequential_pickles_and_slices():
    model = pickle.loads(pickle.dumps(nn.Sequential(Tensor.neg, Tensor.relu, nn.Linear(3, 1))))
    same(model[:2](grid() - 1), [[1, 0, 0], [0, 0, 0]])
    assert pickle.loads(pickle.dumps(Tensor.add)) is Tensor.add
    with raises(TypeError, match="layers"):
        nn.Sequential([Tensor.relu])


def test_keywords():
    x = Tensor([[1.0, nan, nan], [2.0, 2.0, -inf]])
    together(
        {
            grid().argmax(dim=None): 5,
            grid().argmin(dim=0): [0, 0, 0],
            x.topk(1).indices: [[1], [0]],
            Tensor([-inf]).softplus().reciprocal(): [inf],
        }
    )
    assert grid().half().softmax(dim=1, dtype=dtypes.f32).dtype is dtypes.f32
    assert nn.Conv2d(1, 2, kernel_size=3)(ones(1, 1, 5, 5)).dim() == 4
    w = param([1.0]).backward()
    nn.SGD([w]).zero_grad(set_to_none=False)
    same(w.grad, [0.0])
    with raises(TypeError, match="must be a Tensor"):
        nn.SGD([w]).step(lambda: 0)

"""`detect_anomaly` names the op and the line where a NaN or an infinity first appears."""

import math

import numpy as np
import pytest

import uop_ir
from uop_tensor import AnomalyError, Function, Tensor, jit
from uop_tensor.engine import origins
from uop_tensor.nn import SGD, Linear, parameters


@pytest.fixture(autouse=True)
def detecting(monkeypatch):
    monkeypatch.setenv("UOP_DETECT_ANOMALY", "1")


def complaint(action):
    """The message's sentences, and the innermost line of source that the first one quotes."""
    with pytest.raises(AnomalyError) as caught:
        action()
    first, *rest = str(caught.value).split("\nThen ")
    return [part.partition(" (")[0] for part in (first, *rest)], first.splitlines()[-1].strip()


def test_a_nan_is_traced_to_the_op_that_made_it():
    x = Tensor([1.0, 2.0]) - 1.5
    y = x.log()
    z = (y * 2).tanh().sum()
    assert complaint(z.item) == (["log made a NaN"], "y = x.log()")


def test_equal_programs_on_two_lines_each_name_their_own():
    first = Tensor([-1.0]).sqrt()
    second = Tensor([-1.0]).sqrt()
    assert complaint(first.item)[1].startswith("first =")
    assert complaint(second.item)[1].startswith("second =")


def test_an_overflow_behind_a_mask_is_blamed_and_not_the_mask():
    scores = Tensor([[100.0, 1.0]]).masked_fill(Tensor([[False, True]]), -math.inf)
    powers = scores.exp()
    weights = powers / powers.sum(-1, keepdim=True)
    assert complaint(powers.numpy) == (["exp made an infinity"], "powers = scores.exp()")
    assert complaint(weights.numpy)[0] == ["exp made an infinity", "div turned it into a NaN"]


@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])
def test_a_gradient_names_its_forward_line_and_the_step_changes_nothing(wrap):
    w = Tensor([3.0, 4.0], requires_grad=True)
    opt = SGD([w], lr=1.0)

    @wrap
    def step(target):
        squares = (w - target).square().sum()
        distance = squares.sqrt()
        opt.zero_grad()
        (distance + w.sum() * 0).backward()
        opt.step(distance)

    step(Tensor([3.0, 0.0]))
    said, line = complaint(lambda: step(Tensor([3.0, 3.0])))
    assert said[0] == "the gradient of sqrt made an infinity"
    assert line == "distance = squares.sqrt()" and w.tolist() == [3, 3]
    step(Tensor([3.0, 0.0]))
    assert w.tolist() == [3, 2]


def test_a_gradient_through_a_jitted_result_names_the_line_inside():
    w = Tensor([0.0, 1.0], requires_grad=True)

    @jit
    def forward():
        roots = w.sqrt()
        return roots.sum()

    forward().backward()
    assert complaint(w.grad.numpy) == (
        ["the gradient of sqrt made an infinity"],
        "roots = w.sqrt()",
    )


def test_an_update_and_a_layer_are_named():
    layer = Linear(2, 1)
    opt = SGD(parameters(layer), lr=1e30)
    layer(Tensor([[1e30, 1.0]])).sum().backward()
    with pytest.raises(AnomalyError, match=r"SGD made an infinity \(update"):
        opt.step()
    said, _ = complaint(layer(Tensor([[math.nan, 1.0]])).numpy)
    assert said == ["Linear was given data that already holds a NaN"]


def test_a_nan_does_not_hide_behind_an_argmax():
    assert complaint(Tensor([-1.0, 2.0]).log().argmax().item)[0] == ["log made a NaN"]
    assert complaint(Tensor([math.nan, 2.0]).argmax().item)[0][0].startswith("argmax was given")


def test_a_row_that_is_all_masked_is_a_mistake():
    row = Tensor([1.0, 2.0]) + Tensor([-math.inf, -math.inf])
    assert complaint(row.softmax().numpy)[0] == ["softmax made a NaN from an infinity"]


KEEP = np.tril(np.ones((3, 3), bool))
DELIBERATE = {
    "a constant": lambda x: x.masked_fill(Tensor(~KEEP), -math.inf).softmax(),
    "a result": lambda x: x.masked_fill(Tensor(~KEEP), -math.inf).log_softmax(),
    "data": lambda x: (x + Tensor(np.where(KEEP, 0, -np.inf))).realize().softmax(),
    "the log of a mask": lambda x: (x + Tensor(KEEP).float().log()).softmax(),
    "causal": lambda x: x.scaled_dot_product_attention(x, x, is_causal=True),
    "an arm that is not chosen": lambda x: x * (x > 0).where(x.detach().log(), 0.0),
    "mended": lambda x: x * x.detach().log().nan_to_num(0.0, 0.0, 0.0),
}


@pytest.mark.parametrize("case", DELIBERATE)
def test_what_is_meant_is_left_alone_and_keeps_its_bits(case):
    def run():
        x = Tensor(np.arange(-4.0, 5).reshape(3, 3), requires_grad=True)
        y = DELIBERATE[case](x)
        y[:, 0].sum().backward()
        Tensor.realize_all(y, x.grad)
        return y.numpy().tobytes(), x.grad.numpy().tobytes()

    with uop_ir.options(detect_anomaly=False):
        plain = run()
    assert run() == plain


def test_a_function_that_was_compiled_before_the_block_is_checked(monkeypatch):
    monkeypatch.delenv("UOP_DETECT_ANOMALY")
    root = jit(lambda x: x.sqrt())
    assert math.isnan(root(Tensor([-1.0])).item())
    with uop_ir.options(detect_anomaly=True):
        assert complaint(lambda: root(Tensor([-1.0])))[0] == ["sqrt made a NaN"]


def test_when_it_is_off_no_line_is_noted_and_nothing_more_is_compiled(monkeypatch):
    monkeypatch.setenv("UOP_DETECT_ANOMALY", "0")
    monkeypatch.setattr(origins, "_origin", lambda frame: pytest.fail("the stack was read"))
    compiled, compile = [], uop_ir.compile
    monkeypatch.setattr(uop_ir, "compile", lambda g, **k: compiled.append(g) or compile(g, **k))
    x = Tensor(np.full((7, 3), -1.0), requires_grad=True)
    x.sqrt().sum().backward()
    assert np.isnan(x.grad.numpy()).all() and [graph.origins for graph in compiled] == [None]


def test_other_faults_are_raised_as_usual():
    with pytest.raises(IndexError):
        Tensor([1.0, 2.0])[Tensor([1]) + 1].realize()


def test_a_users_own_gradient_is_checked():
    class Root(Function):
        @staticmethod
        def forward(ctx, x):
            return x.abs()

        @staticmethod
        def backward(ctx, g):
            return (g - 5).sqrt()

    w = Tensor([-1.0, 4.0], requires_grad=True)
    y = Root.apply(w)
    assert complaint((y - 2).log().numpy)[0] == ["log made a NaN"]
    (y * 2).sum().backward()
    assert complaint(w.grad.numpy) == (["the gradient of Root made a NaN"], "y = Root.apply(w)")

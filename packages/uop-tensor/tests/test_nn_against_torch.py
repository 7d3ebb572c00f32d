"""Every layer, optimizer and schedule against PyTorch's: values, gradients and state."""

import math

import numpy as np
import pytest

import uop_tensor
from uop_tensor import Tensor, jit, nn

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
tnn, optim, lr = torch.nn, torch.optim, torch.optim.lr_scheduler


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def close(ours, theirs, name=""):
    want = theirs.detach().numpy()
    assert ours.shape == want.shape, name
    np.testing.assert_allclose(ours.numpy(), want, rtol=1e-4, atol=1e-5, err_msg=name)


def alike(name, *args, **options):
    return lambda: (getattr(nn, name)(*args, **options), getattr(tnn, name)(*args, **options))


CONV = {"padding": (2, 1), "stride": 2, "dilation": (1, 2), "groups": 2}
QKV = [normal(5, 3, 6), normal(7, 3, 6), normal(7, 3, 6) ** 2]
FUTURE = np.triu(np.ones((5, 5), bool), 1)
PADDING = np.arange(7) >= np.array([[7], [3], [5]])
LAYERS = {
    "Linear": (alike("Linear", 7, 5), [normal(2, 3, 7)], {}),
    "Conv1d": (alike("Conv1d", 3, 5, 4, padding=1, bias=False), [normal(2, 3, 11)], {}),
    "Conv2d": (alike("Conv2d", 4, 6, (3, 2), **CONV), [normal(2, 4, 7, 9)], {}),
    "Conv3d": (alike("Conv3d", 2, 4, 2, stride=(1, 2, 1), groups=2), [normal(2, 2, 3, 5, 4)], {}),
    "ConvTranspose1d": (alike("ConvTranspose1d", 3, 2, 4, 2, 1), [normal(2, 3, 5)], {}),
    "ConvTranspose2d": (
        alike("ConvTranspose2d", 4, 6, (3, 2), 2, 1, 1, 2, True, (1, 2)),
        [normal(2, 4, 3, 5)],
        {},
    ),
    "ConvTranspose3d": (
        alike("ConvTranspose3d", 2, 3, 2, 2, bias=False),
        [normal(1, 2, 2, 3, 2)],
        {},
    ),
    "GroupNorm": (alike("GroupNorm", 2, 6), [normal(3, 6, 2, 5) + 1], {}),
    "InstanceNorm": (lambda: (nn.InstanceNorm(3), tnn.InstanceNorm2d(3)), [normal(2, 3, 4, 5)], {}),
    "InstanceNorm1d": (alike("InstanceNorm1d", 3, affine=True), [normal(3, 7)], {}),
    "InstanceNorm2d": (alike("InstanceNorm2d", 3, 0.01, 0.3, True, True), [normal(2, 3, 4, 5)], {}),
    "InstanceNorm3d": (alike("InstanceNorm3d", 2), [normal(2, 2, 2, 3, 2)], {}),
    "BatchNorm3d": (alike("BatchNorm3d", 2), [normal(2, 2, 2, 3, 2)], {}),
    "Embedding": (alike("Embedding", 7, 3), [np.array([[1, 6, 1], [0, 1, 2]])], {}),
    "Dropout": (alike("Dropout", 0.0), [normal(3, 5)], {}),
    "LayerNorm": (alike("LayerNorm", 7), [normal(2, 3, 7)], {}),
    "LayerNorm-axes": (alike("LayerNorm", (3, 7), 0.1, bias=False), [normal(2, 3, 7)], {}),
    "RMSNorm": (alike("RMSNorm", 7), [normal(3, 7) * np.float32([[1], [1e-3], [9]])], {}),
    "BatchNorm1d": (alike("BatchNorm1d", 3, momentum=None, affine=False), [normal(7, 3)], {}),
    "BatchNorm2d": (alike("BatchNorm2d", 3), [normal(2, 3, 5, 7) + 2], {}),
    "Sequential": (
        lambda: tuple(m.Sequential(m.Linear(3, 5), m.LayerNorm(5)) for m in (nn, tnn)),
        [normal(2, 3)],
        {},
    ),
    "MultiheadAttention-masks": (
        alike("MultiheadAttention", 6, 2),
        QKV,
        {"attn_mask": normal(6, 5, 7) > 1.2, "key_padding_mask": PADDING},
    ),
    "MultiheadAttention-causal": (
        alike("MultiheadAttention", 6, 3, batch_first=True),
        [normal(2, 5, 6)] * 3,
        {"attn_mask": FUTURE, "is_causal": True, "average_attn_weights": False},
    ),
    "MultiheadAttention-unbatched": (
        alike("MultiheadAttention", 6, 2, bias=False),
        [x[:, 0] for x in QKV],
        {"attn_mask": normal(5, 7)},
    ),
}


def our_layout(layer, name, tensor):
    owner = layer.get_submodule(name.rpartition(".")[0])
    return tensor.T if isinstance(owner, tnn.Linear) and tensor.ndim == 2 else tensor


def find(layer, name):
    for part in name.split("."):
        layer = layer[int(part)] if part.isdigit() else getattr(layer, part)
    return layer


def forward_and_backward(layer, arrays, options, make):
    xs = [make(a, requires_grad=a.dtype.kind == "f") for a in arrays]
    ys = layer(*xs, **{k: make(v) if isinstance(v, np.ndarray) else v for k, v in options.items()})
    ys = ys if isinstance(ys, tuple) else (ys,)
    sum((y * make(normal(*y.shape))).sum() for y in ys).backward()
    return [*ys, *(x.grad for x in xs if x.requires_grad)]


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    build, arrays, options = LAYERS[name]
    ours, theirs = build()
    for p in theirs.parameters():
        p.data = torch.tensor(normal(*p.shape) / 2)
    nn.load_torch_state_dict(ours, theirs.state_dict())
    for training in (True, True, False) if list(theirs.buffers()) else (True,):
        with nn.train(training):
            got = forward_and_backward(ours, arrays, options, Tensor)
        want = forward_and_backward(theirs.train(training), arrays, options, torch.tensor)
        for key, p in theirs.named_parameters():
            got.append(find(ours, key).grad)
            want.append(our_layout(theirs, key, p.grad))
        Tensor.realize_all(*got)
        for pair in zip(got, want, strict=True):
            close(*pair)
        for key, buffer in theirs.named_buffers():
            close(find(ours, key), buffer, key)


OPTIMIZERS = {
    "SGD": {"lr": 0.05},
    "SGD-decay": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1},
    "SGD-nesterov": {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.1, "nesterov": True},
    "AdamW": {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1},
    "Adam": {"lr": 0.05, "weight_decay": 0.1},
    "RMSprop": {"lr": 0.05},
    "RMSprop-all": {"alpha": 0.9, "weight_decay": 0.1, "momentum": 0.5, "centered": True},
}


@pytest.mark.parametrize("wrap", [jit, lambda f: f], ids=["jit", "plain"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name, wrap):
    """With groups, a schedule, clipping, and a parameter that has a gradient every other step."""

    def trainer(make, optimizers, schedules, clip):
        a, b = (make(x, requires_grad=True) for x in (normal(3, 5), normal(7)))
        groups = [{"params": [a]}, {"params": [b], "lr": 0.1, "weight_decay": 0.0}]
        opt = getattr(optimizers, name.partition("-")[0])(groups, **OPTIMIZERS[name])
        schedule = schedules.CosineAnnealingLR(opt, 12, 0.01)

        def step(x, both):
            opt.zero_grad()
            ((a * x).square().sum() + (b.sin().sum() if both else 0)).backward()
            norm = clip([a, b], 9.0)
            opt.step()
            schedule.step()
            return norm

        return a, b, step

    *ours, our_step = trainer(Tensor, nn, nn, nn.clip_grad_norm)
    *theirs, their_step = trainer(torch.tensor, optim, lr, tnn.utils.clip_grad_norm_)
    our_step = wrap(our_step)
    for i, x in enumerate(normal(10, 5)):
        close(our_step(Tensor(x), i % 2 == 0), their_step(torch.tensor(x), i % 2 == 0))
    for pair in zip(ours, theirs, strict=True):
        close(*pair)


SCHEDULES = {
    "CosineAnnealingLR": lambda m, opt: [m.CosineAnnealingLR(opt, 7, 0.01)],
    "LinearLR": lambda m, opt: [m.LinearLR(opt, 0.1, 0.9, 4)],
    "LambdaLR": lambda m, opt: [m.LambdaLR(opt, lambda step: 0.9**step)],
    "StepLR": lambda m, opt: [m.StepLR(opt, 3, 0.5)],
    "StepLR-chained": lambda m, opt: [
        m.LinearLR(opt),
        m.StepLR(opt, 3),
        m.CosineAnnealingLR(opt, 20, 1e-5),
    ],
    "OneCycleLR": lambda m, opt: [m.OneCycleLR(opt, 2.0, 12)],
    "OneCycleLR-groups": lambda m, opt: [
        m.OneCycleLR(opt, [1, 3], None, 3, 5, 0.2, "linear", three_phase=True)
    ],
    "SequentialLR": lambda m, opt: [
        m.SequentialLR(
            opt, [m.LinearLR(opt, 0.1), m.CosineAnnealingLR(opt, 6), m.StepLR(opt, 2)], [3, 8]
        )
    ],
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule(name):
    """With two groups, one of whose rates is halved by hand on the way."""

    def history(make, optimizers, module):
        a, b = (make([0.0], requires_grad=True) for _ in "ab")
        opt = optimizers.SGD([{"params": [a]}, {"params": [b], "lr": 0.2}], lr=0.5)
        schedules, found = SCHEDULES[name](module, opt), []
        for step in range(12):
            found += [group[key] for group in opt.param_groups for key in ("lr", "momentum")]
            if step == 9:
                opt.param_groups[0]["lr"] /= 2
            for each in (opt, *schedules):
                each.step()
        return found

    assert history(Tensor, nn, nn) == pytest.approx(history(torch.tensor, optim, lr))


@pytest.mark.parametrize("order", [1, 3, math.inf])
def test_clipping_by_other_norms(order):
    ours, theirs = Tensor(normal(7), requires_grad=True), torch.zeros(7, requires_grad=True)
    ours.grad, theirs.grad = Tensor(normal(7)), torch.tensor(normal(7))
    close(nn.clip_grad_norm(ours, 0.5, order), tnn.utils.clip_grad_norm_(theirs, 0.5, order))
    close(ours.grad, theirs.grad)


def test_every_class_of_nn_is_in_a_table():
    tested = {name.partition("-")[0] for name in [*LAYERS, *OPTIMIZERS, *SCHEDULES]}
    classes = {name for name in nn.__all__ if isinstance(getattr(uop_tensor.nn, name), type)}
    tested |= {"RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell"}  # in test_nn_recurrent.py
    assert classes - tested == {"Optimizer", "CheckpointError", "Tied", "Quantized"}

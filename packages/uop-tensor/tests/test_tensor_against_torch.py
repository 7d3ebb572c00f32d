"""The op table, promotion and the special values, against PyTorch."""

import itertools
import operator

import numpy as np
import pytest
from tensor_op_table import CASES, UNARY, is_real, run_together, value_and_gradients, weights_for

from uop_tensor import Tensor, dtypes

pytestmark = pytest.mark.torch
results = {}


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def theirs(torch, dtype):
    return getattr(torch, dtype.numpy.name)


def call(torch, case, inputs):
    return case.torch(torch, *inputs) if case.torch else case.ours(*inputs)


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(torch, name):
    if name not in results:
        results.update(run_together(name, value_and_gradients))
    got, *grads = results[name]
    inputs = [torch.tensor(x, requires_grad=is_real(x)) for x in CASES[name].arrays(name)]
    want = call(torch, CASES[name], inputs)
    assert got.shape == want.shape
    assert got.dtype == want.detach().numpy().dtype or name.split()[0] in I32_BY_DESIGN
    np.testing.assert_allclose(got, want.detach().numpy(), rtol=1e-5, atol=1e-5)
    assert bool(grads) == want.requires_grad
    if grads and name != "real division":  # PyTorch has no gradient for //
        (want * torch.tensor(weights_for(got.shape))).sum().backward()
        for grad, x in zip(grads, [x for x in inputs if x.requires_grad], strict=True):
            expected = np.zeros(x.shape) if x.grad is None else x.grad.numpy()
            storage = name == "half"  # PyTorch rounds the gradient to bf16 on its way; we do not
            np.testing.assert_allclose(grad, expected, rtol=2**-8 if storage else 1e-4, atol=2e-5)


I32_BY_DESIGN = ("argmax", "argmin", "arange")
SPECIAL = np.array([0, -0.0, 1e-40, 1e-8, 0.5, -1, 1, 2.5, -3, 30, -30, 200, -200, 1e30, -1e30])
SPECIAL = np.array([*SPECIAL, np.inf, -np.inf, np.nan], np.float32)
OPERATORS = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod),
    *(operator.pow, operator.eq, operator.lt, operator.ge, operator.and_, operator.xor),
]


def agree(got, want, rtol=1e-5, atol=0.0, label=""):
    got, want = got.double().numpy(), want.detach().double().numpy()
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, err_msg=label)


def test_functions_at_special_values(torch):
    names = [name for name in UNARY if name != "bitwise_not"]
    ours = [UNARY[name].ours(Tensor(SPECIAL)).double() for name in names]
    Tensor.realize_all(*ours)
    for name, got in zip(names, ours, strict=True):
        want = call(torch, UNARY[name], [torch.tensor(SPECIAL).double()]).float()
        agree(got, want, atol=1e-37, label=name)


def test_operators_at_special_values(torch):
    a, b = (x.copy() for x in np.meshgrid(SPECIAL, SPECIAL))
    chosen = [*OPERATORS[:-2], lambda x, y: x.maximum(y), lambda x, y: x.minimum(y)]
    chosen += [lambda x, y: x.atan2(y)]
    ours = [f(Tensor(a), Tensor(b)).double() for f in chosen]
    Tensor.realize_all(*ours)
    for f, got in zip(chosen, ours, strict=True):
        wide = f in (operator.floordiv, operator.mod)  # NumPy's f64 is exact for these
        with np.errstate(all="ignore"):
            exact = f(a.astype(np.float64), b.astype(np.float64)) if wide else None
        want = torch.tensor(exact).float() if wide else f(torch.tensor(a), torch.tensor(b))
        agree(got, want, atol=1e-44, label=f.__name__)


@pytest.mark.parametrize("f", OPERATORS)
def test_promotion(torch, f):
    def operands(kinds):
        for dtype in dtypes.all:
            for shape in kinds:
                yield Tensor.ones(shape, dtype=dtype), torch.ones(shape, dtype=theirs(torch, dtype))

    scalars = [(n, n) for n in (True, 2, 2.5)]
    for (a, x), (b, y) in itertools.product(
        operands([(2,), ()]), [*operands([(2,), ()]), *scalars]
    ):
        try:
            want = f(x, y).dtype
        except (RuntimeError, TypeError):
            continue
        if a.dtype is dtypes.bool and type(b) is int and want == torch.int64:
            want = torch.int32  # Python's ints are i32 here
        assert theirs(torch, f(a, b).dtype) == want, (a, b)


def test_values_in_every_dtype(torch):
    a, b = np.array([7, 100, 0, 3, 1, 125]), np.array([2, 9, 5, 3, 1, 2])
    pairs = []
    for dtype, f in itertools.product(dtypes.all[1:], OPERATORS):
        if dtype is dtypes.u16:  # PyTorch has next to no arithmetic on it
            continue
        if not (dtype.is_float and f in OPERATORS[-2:]):
            x, y = (torch.tensor(v).to(theirs(torch, dtype)) for v in (a, b))
            pairs.append((f(Tensor(a, dtype), Tensor(b, dtype)).double(), f(x, y), dtype, f))
    Tensor.realize_all(*(got for got, *_ in pairs))
    for got, want, dtype, f in pairs:
        agree(got, want, rtol=1e-6 if dtype.is_float else 0, label=f"{f.__name__} {dtype}")


def test_gradients_at_kinks(torch):
    relu6 = torch.nn.functional.relu6
    functions = [
        *(lambda x: x.relu(), lambda x: x.abs(), lambda x: x.clip(0, 1), lambda x: x**2),
        *(lambda x: x.maximum(x * 0), lambda x: x.amax(0), lambda x: (x * 0).norm()),
        *(
            lambda x: (x * 6).relu6() if isinstance(x, Tensor) else relu6(x * 6),
            lambda x: (x * 0).atan2(x * 0 - 1),
            lambda x: x.lerp(-x, 1),
        ),
        *(lambda x: (x * 0).std(correction=0), lambda x: x.prod(), lambda x: x.cumprod(0)),
    ]
    data = [0.0, 1.0, 1.0, -2.0]
    ours = [Tensor(data, requires_grad=True) for _ in functions]
    for f, x in zip(functions, ours, strict=True):
        f(x).sum().backward()
    Tensor.realize_all(*(x.grad for x in ours))
    for k, (f, x) in enumerate(zip(functions, ours, strict=True)):
        y = torch.tensor(data, requires_grad=True)
        f(y).sum().backward()
        np.testing.assert_array_equal(x.grad.numpy(), y.grad.numpy(), err_msg=str(k))


RESIZES = [
    ((5,), {"scale_factor": 2.3}),
    ((14, 6), {"size": (46, 4)}),
    ((3, 4, 5), {"size": (7, 8, 2), "mode": "nearest-exact"}),
    ((7, 5), {"size": (3, 8), "mode": "area"}),
    ((7,), {"scale_factor": 0.6, "mode": "linear"}),
    ((7,), {"scale_factor": 1.7, "mode": "linear", "recompute_scale_factor": True}),
    ((5, 4), {"size": (1, 9), "mode": "bilinear", "align_corners": True}),
    ((2, 1, 3), {"scale_factor": 2, "mode": "trilinear"}),
    ((5, 7), {"scale_factor": (1.1, 0.5), "mode": "bicubic"}),
    ((5, 7), {"size": (9, 3), "mode": "bicubic", "align_corners": True}),
    ((11, 4), {"size": (3, 7), "mode": "bilinear", "antialias": True}),
    ((11, 4), {"scale_factor": (0.4, 1.6), "mode": "bicubic", "antialias": True}),
]


def test_every_mode_of_interpolate(torch):
    pairs = []
    for shape, options in RESIZES:
        data = np.random.default_rng(0).standard_normal((1, 2, *shape), np.float32)
        x, their_x = Tensor(data, requires_grad=True), torch.tensor(data, requires_grad=True)
        y, their_y = x.interpolate(**options), torch.nn.functional.interpolate(their_x, **options)
        (y * weights_for(y.shape)).sum().backward()
        their_y.backward(torch.tensor(weights_for(y.shape)))
        pairs += [(y.double(), their_y, options), (x.grad.double(), their_x.grad, options)]
    Tensor.realize_all(*(got for got, *_ in pairs))
    for got, want, options in pairs:
        agree(got, want, atol=1e-5, label=str(options))


def test_dlpack_both_ways(torch):
    x = Tensor([[1.0, 2.0], [3.0, 4.0]])
    there = torch.from_dlpack(x)
    there += 1
    assert x.tolist() == [[1, 2], [3, 4]]
    assert Tensor.from_dlpack(there.T.double()).tolist() == [[2, 4], [3, 5]]

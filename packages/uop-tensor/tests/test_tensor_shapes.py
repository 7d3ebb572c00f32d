"""Indices, axes and shapes."""

import numpy as np
import pytest
from pytest import raises
from tensor_checks import BAD_AXIS, close, grid, nan, ones, param, same, together

import uop_ir
from uop_tensor import Tensor
from uop_tensor.nn import Conv2d, Embedding, LayerNorm, Linear, parameters

A = np.random.default_rng(1).standard_normal((2, 3, 4)).astype(np.float32)
SHIFTED = np.exp(A - A.max(-1, keepdims=True))
CASES = {
    "broadcast": (lambda t: t[:, :1] * t[0, :, :1] + 2, A[:, :1] * A[0, :, :1] + 2),
    "sum_axes": (lambda t: t.sum((0, 2)), A.sum((0, 2))),
    "min_keepdim": (lambda t: t.min(1, keepdim=True), A.min(1, keepdims=True)),
    "var_is_biased": (lambda t: t.var(-1), A.var(-1)),
    "std_is_biased": (lambda t: t.std(-1), A.std(-1)),
    "T_swaps_last_two": (lambda t: t @ t.T, A @ A.swapaxes(1, 2)),
    "vector_matmul": (lambda t: t[0, 0] @ t[1].T, A[0, 0] @ A[1].T),
    "softmax_is_stable": (lambda t: (t + 100).softmax(), SHIFTED / SHIFTED.sum(-1, keepdims=True)),
    "logsumexp_keeps_axis": (lambda t: t.logsumexp(), np.log(np.exp(A).sum(-1, keepdims=True))),
    "argmax_last_axis": (lambda t: t.argmax(), A.argmax(-1)),
    "pad_flip": (
        lambda t: t.pad(((0, 0), (1, 0), (0, 2))).flip(1),
        np.pad(A, ((0, 0), (1, 0), (0, 2)))[:, ::-1],
    ),
    "shrink": (lambda t: t.shrink((None, (1, 3), (0, 2))), A[:, 1:3, :2]),
    "cat": (lambda t: Tensor.cat([t, t[:, :1]], dim=1), np.concatenate([A, A[:, :1]], 1)),
    "stack_with": (lambda t: t.stack_with(-t), np.stack([A, -A])),
    "flatten": (
        lambda t: t.permute(2, 0, 1).contiguous().flatten(1),
        A.transpose(2, 0, 1).reshape(4, 6),
    ),
    "where": (lambda t: (t > 0).where(t.exp2(), t.cos()), np.where(A > 0, np.exp2(A), np.cos(A))),
    "gelu_tanh_form": (
        lambda t: t.gelu(),
        A / 2 * (1 + np.tanh(0.7978845608 * (A + 0.044715 * A**3))),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_op(name):
    op, want = CASES[name]
    got = op(Tensor(A)).numpy()
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def test_argmax_takes_the_first_of_a_tie():
    assert Tensor([[4.0, 7.0, 7.0], [1.0, 0.0, 1.0]]).argmax(-1).numpy().tolist() == [1, 0]


def test_layer_shapes():
    layers = {
        "a": Linear(3, 5),
        "b": [Conv2d(2, 4, 3, padding=1, stride=2), LayerNorm(6)],
        "c": Embedding(7, 8),
    }
    assert [p.shape for p in parameters(layers)] == [
        (3, 5),
        (5,),
        (4, 2, 3, 3),
        (4,),
        (6,),
        (6,),
        (7, 8),
    ]
    assert layers["b"][0](Tensor.randn(1, 2, 8, 8)).max_pool2d(2).shape == (1, 4, 2, 2)


def test_index_past_the_end():
    with raises(IndexError):
        Tensor([1, 2, 3])[3].numpy()


def test_ellipsis_and_none_index():
    same(grid()[..., None, 1], [[1.0], [4.0]])


@pytest.mark.parametrize(
    "f",
    [
        lambda t: t.sum(2),
        lambda t: t.max(-3),
        lambda t: t.softmax(2),
        lambda t: t.argmax(2),
        lambda t: t.flip(2),
        lambda t: t.unsqueeze(3),
        lambda t: t.permute(1, 2),
        lambda t: Tensor.cat([t, t], 2),
        lambda t: t.flatten(2),
    ],
    ids=["sum", "max", "softmax", "argmax", "flip", "unsqueeze", "permute", "cat", "flatten"],
)
def test_axis_out_of_range(f):
    with raises(BAD_AXIS):
        f(grid()).numpy()


def test_linear_wrong_width():
    with raises(ValueError):
        Linear(3, 4)(ones(2, 1)).numpy()


def test_cat_mismatched_shapes():
    with raises(ValueError):
        Tensor.cat([ones(2, 3), ones(2, 1)], 0).numpy()


def test_transpose_of_vector():
    same(Tensor([1, 2]).T, [1, 2])


def test_assign_wrong_shape():
    with raises(ValueError):
        ones(2).assign(ones(3)).numpy()


def test_backward_of_non_scalar():
    w = param([1.0, 2.0])
    with raises(ValueError):
        (w * 2).backward([w])


def test_empty_plus_scalar():
    assert (ones(0, 3) + 1).numpy().shape == (0, 3)


def test_empty_max():
    with raises(ValueError):
        ones(0).max().numpy()


def test_cat_onto_empty_kv_cache():
    same(Tensor.cat([ones(1, 0), Tensor([[2.0]])], 1), [[2.0]])


def test_repeated_axis():
    with raises(ValueError):
        grid().sum((0, 0)).numpy()


def test_conv_wrong_channels():
    with raises(ValueError):
        Conv2d(3, 2, 3)(ones(1, 1, 5, 5)).numpy()


def test_padding_is_zero_before_the_op():
    close(Tensor([1.0]).pad(((1, 0),)).exp(), [1.0, 2.7182817])


MISFITS = {
    "broadcast": lambda t: t + ones(2),
    "matmul": lambda t: t @ t,
    "matmul scalar": lambda t: t @ ones(),
    "batches": lambda t: ones(2, 3, 3) @ ones(4, 3, 3),
    "bias": lambda t: t.linear(t.T, ones(3)),
    "reshape": lambda t: t.reshape(4, -1),
    "two unknowns": lambda t: t.reshape(-1, -1),
    "negative": lambda t: t.reshape(-2, -3),
    "expand": lambda t: t.expand(4, 3),
    "expand fewer": lambda t: t.expand(3),
    "permute": lambda t: t.permute(0, 0),
    "shrink": lambda t: t.shrink((None, (1, 4))),
    "shrink rank": lambda t: t.shrink((None,)),
    "pad": lambda t: t.pad((1, 1)),
    "stack": lambda t: Tensor.stack([t, t.T]),
    "cat nothing": lambda t: Tensor.cat([]),
    "split": lambda t: t.split([1, 1], 1),
    "repeat": lambda t: t.repeat(2),
    "tril": lambda t: t[0].tril(),
    "topk": lambda t: t.topk(4),
    "gather": lambda t: t.gather(1, Tensor([0])),
    "step": lambda t: t[::0],
    "item": lambda t: t.item(),
    "einsum sizes": lambda t: Tensor.einsum("ij,ij", t, t.T),
    "einsum result": lambda t: Tensor.einsum("ij->k", t),
    "einsum rank": lambda t: Tensor.einsum("i", t),
    "window": lambda t: t.max_pool2d(3),
    "pool padding": lambda t: t.avg_pool2d(2, padding=2),
    "stride": lambda t: t.conv1d(ones(1, 2, 1), stride=0),
    "groups": lambda t: t.conv1d(ones(3, 1, 1), groups=2),
    "mse": lambda t: t.mse_loss(t[0]),
    "norm": lambda t: t.layer_norm(ones(2)),
    "reduction": lambda t: t.mse_loss(t, reduction="avg"),
    "patch": lambda t: t.update_slice(ones(1, 2), 0),
    "zeros": lambda t: Tensor.zeros(-1),
    "mask": lambda t: t.scaled_dot_product_attention(t, t, ones(3, 3)),
    "arange": lambda t: Tensor.arange(0, 5, -1),
    "empty argmax": lambda t: t[:, :0].argmax(),
}


@pytest.mark.parametrize("name", MISFITS)
def test_a_shape_error_comes_at_the_line_that_builds_it(name):
    with raises(ValueError) as caught:
        MISFITS[name](grid())
    assert not isinstance(caught.value, uop_ir.InvalidGraphError), "the message should be ours"


@pytest.mark.parametrize(
    "index",
    [-3, (0, 0, 0), (..., ...), 0.5, Tensor([0.0]), Tensor([True] * 3), ([0, 1], [0, 1, 2]), "a"],
    ids=str,
)
def test_bad_index(index):
    with raises(IndexError):
        grid()[index]


def test_random_slices_match_numpy():
    rng, a = np.random.default_rng(0), np.arange(60).reshape(3, 4, 5)
    ends, steps = [None, *range(-7, 8)], [None, 1, 2, 3, -1, -2, -5]
    indices = [
        tuple(slice(rng.choice(ends), rng.choice(ends), rng.choice(steps)) for _ in a.shape)
        for _ in range(60)
    ]
    x = Tensor(a)
    together({x[index]: a[index] for index in indices})


def test_empty_tensors():
    x = ones(0, 3)
    together(
        {
            x.sum(0): [0, 0, 0],
            x.prod(): 1,
            x.mean(): nan,
            x.any(): False,
            x.all(): True,
            x.max(1): np.zeros(0),
            x.softmax(0): np.zeros((0, 3)),
            grid()[[]]: np.zeros((0, 3)),
            x.T @ x: np.zeros((3, 3)),
            Tensor.cat([Tensor([]), ones(1, 2)]): [[1, 1]],
            x.sort(0).values: np.zeros((0, 3)),
            x.cumsum(0): np.zeros((0, 3)),
        }
    )


def test_scalars_answer_to_axis_zero():
    x = Tensor(3.0)
    together(
        {
            x.sum(0): 3,
            x.softmax(): 1,
            x.argmax(): 0,
            x.cumsum(0): 3,
            x.flatten(): [3],
            x[None]: [3],
            x.sort().values: 3,
            x.var(): 0,
            x.T: 3,
            x.squeeze(): 3,
        }
    )

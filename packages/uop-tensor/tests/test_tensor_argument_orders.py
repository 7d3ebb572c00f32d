"""Arguments in PyTorch's order are right, or else told of. Right programs stay quiet."""

import pytest
from pytest import raises, warns
from tensor_checks import grid, ones, same, together

from uop_tensor import Tensor

pytestmark = pytest.mark.filterwarnings("error")


def conv(k, *args, **named):
    return ones(1, 1, 9, 9).conv2d(ones(1, 1, k, k), None, *args, **named)


@pytest.mark.parametrize("args", [(3, 2, 1), (4, 2, 1), (1, 1), (2, 2), (7, 2, 3, 1, 1)])
def test_a_padding_that_looks_like_a_stride(args):
    with warns(UserWarning, match="by keyword") as caught:
        conv(*args)
    assert caught[0].filename == __file__


def test_convolutions_that_make_sense_are_quiet():
    quiet = [conv(3, 1), conv(3, 2), conv(3, 1, 2), conv(3, 0, 2), conv(3, 2, 1, dilation=2)]
    quiet += [conv(3, padding=2, stride=1), conv(3, "same", 1), conv(3, 1, 1, 2, 1)]
    assert [y.shape[-1] for y in quiet] == [9, 11, 5, 4, 9, 11, 9, 7]
    with raises(ValueError, match="by keyword"):
        conv(3, 1, 0)


def test_pools_take_their_documented_arguments_by_position():
    x = Tensor.arange(9).float().reshape(1, 1, 3, 3)
    peaks, means = x.max_pool2d(2, 2, 0, 1, True), x.avg_pool2d(2, 2, 0, True)
    together({peaks: [[[[4, 5], [7, 8]]]], means: [[[[2, 3.5], [6.5, 8]]]]})


def test_an_adaptive_pool_keeps_the_size_that_is_none():
    same(grid().adaptive_avg_pool2d((None, 1)), [[1], [4]])


def test_max_along_an_axis_is_no_pair():
    with warns(UserWarning, match="argmax"):
        _values, _indices = grid().max(1)
    with warns(UserWarning, match="argmin"):
        grid().min(dim=1, keepdim=True)[0]
    with raises(ValueError, match="argmax"):
        _, _predicted = grid().max(0)
    with raises(AttributeError, match="amax"):
        _ = grid().max(1).values
    with warns(UserWarning, match="amax"):
        ones(2) + 0.9 * grid().max(1)[0]
    top, bottom = grid().max(1)
    together({top: 2, bottom: 5, grid().amax(dim=1)[0]: 2, grid()[:1].max(1)[0]: 2})
    assert grid().max(0)[1].item() == float(grid().max(0)[1]) == 4


def test_a_dropout_rate_after_the_mask_does_not_make_attention_causal():
    q, v = Tensor.zeros(1, 2, 1), Tensor([[[2.0], [4.0]]])
    with raises(TypeError, match="dropout_p"):
        q.scaled_dot_product_attention(q, v, None, 1e-9)
    same(q.scaled_dot_product_attention(q, v, None, 0.0), [[[3], [3]]])


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda x: x.std(False), "unbiased"),
        (lambda x: x.unsqueeze(0).mean(1, 2), "tuple"),
        (lambda x: x.layer_norm((3,), x[0], x[0]), "no shape"),
        (lambda x: x.where(x > 0, x), r"condition.where\(a, b\)"),
    ],
)
def test_other_orders_are_refused_with_advice(call, advice):
    with raises(TypeError, match=advice):
        call(grid())

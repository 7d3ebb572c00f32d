"""The ops outside the standard that ONNX Runtime's quantiser writes."""

import numpy as np
import pytest
from onnx_models import load

import uop_onnx

A, B = np.array([[0, 10, 255], [7, 128, 30]], np.uint8), np.array([[9, 5, 1]] * 2, np.uint8)
X, Y = (A - 4.0) * 0.5, B * 2.0  # the real numbers that they stand for


def model(node):
    numbers = {"half": np.float32(0.5), "two": np.float32(2), "four": np.uint8(4)}
    numbers |= {"mask": A > 9, "bias": np.array([3, -8], np.int32)}
    return load(f"(uint8[2, 3] a, uint8[2, 3] b) => (y) {{ y = com.microsoft.{node} }}", **numbers)


def steps(real, zero):
    return np.clip(np.rint(real / 2) + zero, 0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ('QLinearMul(a, half, four, b, two, "", two)', steps(X * Y, 0)),
        ('QLinearConcat<axis = 1>(two, four, a, half, four, b, two, "")', steps(np.c_[X, Y], 4)),
        (
            'QLinearWhere(mask, a, half, four, b, two, "", two, four)',
            steps(np.where(A > 9, X, Y), 4),
        ),
        (
            'QGemm<transB = 1, alpha = 3.0>(a, half, four, b, two, "", bias)',
            np.float32(3 * (X @ Y.T + [3, -8])),
        ),
    ],
)
def test_it_is_the_plain_op_on_the_real_numbers(node, expected):
    np.testing.assert_array_equal(model(node)(A, B).numpy(), expected, strict=True)


def test_another_layout_or_count_of_inputs_is_refused():
    with pytest.raises(NotImplementedError, match="channels_last"):
        model("QLinearGlobalAveragePool<channels_last = 1>(a, half, four, two, four)")
    with pytest.raises(uop_onnx.ModelError, match="cannot have 3 inputs"):
        model("QLinearAdd(a, half, four)")

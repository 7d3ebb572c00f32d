"""Models from ONNX Runtime's quantiser, in each of its forms, give ONNX Runtime's results."""

import numpy as np
import pytest

import uop_onnx

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")
pytestmark = pytest.mark.torch

# Its pools are of nine values, since a mean of four is often a tie, which may round either way.
NETWORK = """<ir_version: 9, opset_import: ["": 17]>
    net (float[batch, 4, 8, 8] x) => (float[batch, 5] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
        b = LeakyRelu<alpha = 0.25>(a)
        c = Conv<pads = [1, 1, 1, 1], group = 4>(b, w2)
        gate = Sigmoid(c)
        d = Mul(c, gate)
        e = Add(d, x)
        f = Concat<axis = 1>(e, b)
        g = AveragePool<kernel_shape = [3, 3], strides = [2, 2]>(f)
        h = GlobalAveragePool(g)
        flat = Flatten(h)
        i = Gemm<transB = 1>(flat, w3, b3)
        j = MatMul(i, w4)
        y = Softmax(j)
    }"""
SHAPES = {"w1": (4, 4, 3, 3), "b1": 4, "w2": (4, 1, 3, 3), "w3": (6, 8), "b3": 6, "w4": (6, 5)}


class Examples(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.left = [{"x": x}]

    def get_next(self):
        return self.left.pop() if self.left else None


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_quantised_model_agrees_with_onnx_runtime(form, per_channel, tmp_path):
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(NETWORK)
    for name, shape in SHAPES.items():
        weight = 0.4 * rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    x = rng.standard_normal((16, 4, 8, 8), np.float32) + rng.standard_normal((16, 4, 1, 1), "f")
    onnx.save(model, source := tmp_path / "float.onnx")
    # With whole bytes for weights, ONNX Runtime's own sums saturate on some processors.
    path, settings = tmp_path / "small.onnx", {"per_channel": per_channel, "reduce_range": True}
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, **settings)
    else:
        settings["activation_type"] = quantization.QuantType.QUInt8
        chosen = quantization.QuantFormat[form]
        quantization.quantize_static(source, path, Examples(x), chosen, **settings)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    errors = np.abs(uop_onnx.load(path)(x).numpy() - expected)
    # A value that is nearly a tie may still move a few results by a step of 1/255.
    assert errors.max() < 1.1 / 255 and np.median(errors) < 1e-6 < expected.std(0).min()

"""Small models for the tests, written in ONNX's own text."""

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import uop_ir
import uop_onnx
from uop_tensor import Tensor


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def proto(text, opset=21, **weights):
    head = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{head} g {text}")
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def load(text, opset=21, **weights):
    return uop_onnx.load(proto(text, opset, **weights))


def arrays(result):
    return [x.numpy() for x in ([result] if isinstance(result, Tensor) else result)]


def check(model, *inputs):
    """Our results are those of the standard's own evaluator."""
    feeds = {port.name: x for port, x in zip(model.graph.input, inputs, strict=False)}
    ours, expected = uop_onnx.load(model), ReferenceEvaluator(model).run(None, feeds)
    for got, want in zip(arrays(ours(*inputs)), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)
    return ours


def network():
    """Two layers, after the shape arithmetic that an exporter writes for `x.flatten(1)`."""
    text = """(float[batch, 2, 2] x) => (float[batch, ?] logits, float[batch, 5] hidden)
        <int64[1] zero = {0}, int64[1] rest = {-1}> {
            shape = Shape(x)
            rows = Gather(shape, zero)
            sizes = Concat<axis = 0>(rows, rest)
            flat = Reshape(x, sizes)
            sums = Gemm(flat, w1, b1)
            hidden = Tanh(sums)
            logits = MatMul(hidden, w2)
        }"""
    return proto(text, w1=normal(4, 5), b1=normal(5), w2=normal(5, 3, seed=1))


def compiled_graphs(monkeypatch):
    """A list that gains each graph that is compiled from now on."""
    found, compile_ = [], uop_ir.compile
    monkeypatch.setattr(uop_ir, "compile", lambda g, **k: found.append(g) or compile_(g, **k))
    return found

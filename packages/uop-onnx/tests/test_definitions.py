"""What the standard's cases leave out: folding, quantised products, and the far ends of ops."""

import numpy as np
import pytest
from onnx_models import check, compiled_graphs, load, normal, proto

import uop_ir
import uop_onnx
from uop_tensor import Tensor

rng = np.random.default_rng(0)


@pytest.mark.parametrize("node", ["Div(a, b)", "Mod(a, b)", "Mod<fmod = 1>(a, b)", "Mul(a, b)"])
def test_folding_gives_what_compiled_code_does(node):
    a, b = np.int64([7, -7, 7, -7, 2**62 + 1, -(2**63)]), np.int64([2, 2, -2, -2, 3, 5])
    folded = load(f"() => (int64[6] y) {{ y = {node} }}", a=a, b=b)()
    compiled = load(f"(int64[6] a, int64[6] b) => (int64[6] y) {{ y = {node} }}")(a, b)
    assert folded.tolist() == compiled.tolist()
    if node == "Div(a, b)":
        assert folded.tolist() == [3, -3, -3, 3, (2**62 + 1) // 3, -(2**63 // 5)]


@pytest.mark.parametrize("name", ["Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Asin", "Acos"])
def test_inverse_and_hyperbolic_functions_at_their_far_ends(name):
    x = np.float32([0, 1e-20, 1e-3, 0.5, 0.99999, 1, 1.00001, 15, 17, 89, 1e30, np.inf])
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        want = getattr(np, name.lower())(x.astype(float)).astype(np.float32)
    got = load(f"(float[24] x) => (float[24] y) {{ y = {name}(x) }}")(x).numpy()
    np.testing.assert_allclose(got, want, rtol=2e-6)


def test_a_chain_of_half_arithmetic_does_not_overflow_midway():
    text = "(float16[2] x) => (float16[1] y) { a = Mul(x, x) b = ReduceSum(a) y = Sqrt(b) }"
    assert load(text)(np.float16([300, 400])).tolist() == [500]


def test_an_old_softmax_takes_all_the_later_axes():
    model = load("(float[1, 2, 2] x) => (float[1, 2, 2] y) { y = Softmax(x) }", 11)
    assert model(np.zeros((1, 2, 2), np.float32)).flatten().tolist() == [0.25] * 4


def test_a_partial_window_counts_its_pads_but_not_its_overhang():
    """As in PyTorch and ONNX Runtime."""
    text = """(float[1, 1, 4] x) => (y) { y = AveragePool<kernel_shape = [3], strides = [2],
        pads = [1, 1], ceil_mode = 1, count_include_pad = 1>(x) }"""
    assert load(text)([[[6.0] * 4]]).tolist() == [[[4, 6, 3]]]


@pytest.mark.parametrize("n", [131, 400])
def test_a_long_fourier_transform(n):
    x = normal(1, n, 2)
    y = load("(float[1, n, 2] x) => (float[1, n, 2] y) { y = DFT(x) }")(x).numpy()
    np.testing.assert_allclose(y @ [1, 1j], np.fft.fft(x @ [1, 1j]), atol=1e-4)


def test_random_ops_follow_the_seed_and_draw_afresh():
    model = load("() => (y) { y = RandomNormal<shape = [2000], mean = 3.0, scale = 2.0>() }")
    Tensor.manual_seed(1)
    first, second = model().numpy(), model().numpy()
    Tensor.manual_seed(1)
    assert model().tolist() == first.tolist() != second.tolist()
    assert abs(first.mean() - 3) < 0.2 and abs(first.std() - 2) < 0.2


@pytest.mark.parametrize(
    ("node", "x_shape", "w_shape", "axis", "kind"),
    [
        ("MatMul(a, b)", (2, 3, 8), (8, 4), 1, "int"),
        ("MatMul(a, b)", (3, 8), (8, 4), 0, "float"),  # the scale varies along the sum
        ("Gemm<transB = 1, alpha = 0.5>(a, b, bias)", (3, 8), (4, 8), 0, "int"),
        ("Conv<pads = [1, 0, 1, 2], group = 2>(a, b, bias)", (1, 4, 5, 5), (4, 2, 3, 3), 0, "int"),
    ],
)
def test_a_product_of_dequantised_operands(node, x_shape, w_shape, axis, kind, monkeypatch):
    text = f"""(float[] x) => (y) <float s = {{0.02}}, uint8 z = {{120}}> {{
        q = QuantizeLinear(x, s, z)
        a = DequantizeLinear(q, s, z)
        b = DequantizeLinear<axis = {axis}>(w, scales, zeros)
        y = {node}
    }}"""
    count, x, graphs = w_shape[axis], normal(*x_shape), compiled_graphs(monkeypatch)
    w, zeros = rng.integers(-128, 128, w_shape, np.int8), rng.integers(-9, 9, count, np.int8)
    check(proto(text, w=w, zeros=zeros, scales=abs(normal(count)) / 100, bias=normal(4)), x)
    nodes = [u for graph in graphs for u in uop_ir.toposort(graph.roots)]
    assert {u.dtype.kind for u in nodes if u.op is uop_ir.Op.REDUCE} == {kind}


@pytest.mark.parametrize(
    "shapes", [((5,), (5, 3)), ((2, 4, 5), (5,)), ((2, 4, 5), (2, 5, 3)), ((5,), (5,))]
)
def test_integer_products_with_both_zero_points(shapes):
    a, b = rng.integers(0, 256, shapes[0], np.uint8), rng.integers(-128, 128, shapes[1], np.int8)
    text = "(uint8[] a, int8[] b) => (y) { y = MatMulInteger(a, b, p, q) }"
    model = uop_onnx.load(proto(text, p=np.uint8(200), q=np.int8(-7)))
    want = (a.astype(np.int32) - 200) @ (b.astype(np.int32) + 7)
    np.testing.assert_array_equal(model(a, b).numpy(), want, strict=True)


@pytest.mark.parametrize(
    ("opset", "node", "scale", "places"),
    [
        (19, 'Resize(x, "", s)', 0.9, [0, 1, 2, 3, 4, 6, 7, 8, 9]),
        (9, "Upsample(x, s)", 1.2, [0, 0, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9]),
        (10, "Resize(x, s)", 0.6, [0, 2, 4, 5, 7, 9]),
    ],
)
def test_the_nearest_element_is_that_of_onnx_runtime(opset, node, scale, places):
    model = load(f"(float[10] x) => (float[?] y) {{ y = {node} }}", opset, s=np.float32([scale]))
    assert model(np.arange(10, dtype=np.float32)).tolist() == places


def test_a_tie_that_the_scale_misses_is_still_a_tie():
    text = '(float[50] x) => (float[65] y) { y = Resize(x, "", s) }'
    y = load(text, s=np.float32([1.3]))(np.arange(50, dtype=np.float32))
    assert y.tolist()[19] == 14  # 19.5 / 1.3 - 0.5 is 14.5


def test_resize_of_opset_10_rounds_each_axis_in_its_own_way():
    model = load(
        "(float[4, 2] x) => (float[2, 3] y) { y = Resize(x, s) }", 10, s=np.float32([0.6, 1.5])
    )
    assert model(np.arange(8, dtype=np.float32).reshape(4, 2)).tolist() == [[0, 0, 1], [4, 4, 5]]


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_pads_that_contradict_auto_pad_are_not_ignored(name):
    node = f'y = {name}<auto_pad = "VALID", pads = [1, 1]>(x, w)'
    model = load(f"(float[1, 1, 4] x) => (float[1, 1, ?] y) {{ {node} }}", w=normal(1, 1, 3))
    with pytest.raises(uop_onnx.ModelError, match="auto_pad=VALID gives other amounts"):
        model(normal(1, 1, 4))

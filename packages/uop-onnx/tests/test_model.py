"""A loaded model: calling it, and using it wherever a model of tensors is used."""

import copy
import pickle

import numpy as np
import onnx
import pytest
from onnx_models import arrays, check, load, network, normal, proto

import uop_ir
import uop_onnx
from uop_onnx import InputError, backend
from uop_tensor import Tensor, dtypes, jit, nn, no_grad


def kernels_of(function, *args):
    with uop_ir.profiling() as timings:
        arrays(function(*args))
    return len(timings)


def test_it_is_called_on_arrays_tensors_or_lists_by_position_or_name(tmp_path):
    x = normal(3, 2, 2)
    expected = check(network(), x)(x).logits.numpy()
    onnx.save(network(), tmp_path / "net.onnx")
    model = uop_onnx.load(tmp_path / "net.onnx")
    for result in (
        model(Tensor(x)),
        model(x=x),
        model({"x": x}),
        model(x.tolist()),
        model(x.astype(">f4")),
    ):
        assert result[0] is result.logits is result["logits"]
        np.testing.assert_array_equal(result.logits.numpy(), expected)
    assert repr(model).startswith("<Model x: f32 (batch, 2, 2) -> logits: f32 (batch, ?); hidden")


def test_shape_arithmetic_is_folded_and_a_named_size_may_change(monkeypatch):
    model = check(network(), normal(5, 2, 2))
    w1, b1, w2 = model.weights.values()

    def by_hand(x):
        hidden = (x.flatten(1) @ w1 + b1).tanh()
        return hidden @ w2, hidden

    x = Tensor(normal(5, 2, 2))
    assert kernels_of(model, x) == kernels_of(jit(by_hand), x) > 0
    model(normal(6, 2, 2))
    want = arrays(by_hand(Tensor(normal(7, 2, 2))))
    monkeypatch.setattr(uop_ir, "compile", lambda *_, **__: pytest.fail("compiled again"))
    np.testing.assert_allclose(model(normal(7, 2, 2)).logits.numpy(), want[0], atol=1e-6)


def test_gradients_reach_the_weights_and_the_inputs():
    model, x = uop_onnx.load(network()), Tensor(normal(3, 2, 2), requires_grad=True)
    model(x).logits.square().sum().backward()
    leaves = [x, *nn.parameters(model)]
    x2, w1, b1, w2 = twins = [Tensor(t.numpy(), requires_grad=True) for t in leaves]
    ((x2.flatten(1) @ w1 + b1).tanh() @ w2).square().sum().backward()
    for ours, theirs in zip(leaves, twins, strict=True):
        np.testing.assert_allclose(ours.grad.numpy(), theirs.grad.numpy(), rtol=1e-4, atol=1e-5)
    with no_grad():
        assert not model(x).logits.requires_grad


def test_it_trains_under_jit_and_its_checkpoint_loads(tmp_path):
    model, x, labels = uop_onnx.load(network()), Tensor(normal(3, 2, 2)), Tensor([0, 1, 2])
    opt, before = nn.AdamW(nn.parameters(model), lr=0.1), model(x).logits.numpy()

    @jit
    def step():
        loss = model(x).logits.cross_entropy(labels)
        opt.zero_grad()
        loss.backward()
        opt.step(loss)
        return loss

    losses = [step().item() for _ in range(20)]
    assert losses[-1] < losses[0] / 10
    nn.save(nn.state_dict(model), tmp_path / "tuned.safetensors")
    assert {*nn.load(tmp_path / "tuned.safetensors")} == {"weights.w1", "weights.b1", "weights.w2"}
    fresh = uop_onnx.load(network())
    np.testing.assert_array_equal(fresh(x).logits.numpy(), before)
    nn.load_state_dict(fresh, nn.load(tmp_path / "tuned.safetensors"))
    np.testing.assert_array_equal(fresh(x).logits.numpy(), model(x).logits.numpy())


@pytest.mark.parametrize("wrap", [lambda model: model, jit])
def test_a_weight_may_be_replaced(wrap):
    model = wrap(load("(float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.float32([1, 2])))
    assert model(Tensor([1.0, 1])).tolist() == [1, 2]
    model.weights["w"] = Tensor([3.0, 4])
    assert model(Tensor([1.0, 1])).tolist() == [3, 4]
    model.weights = {"w": Tensor([5.0, 6])}
    assert model(Tensor([1.0, 1])).tolist() == [5, 6]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_weights_of_its_own(duplicate):
    model = load(
        "(float[2] x) => (float[2] y) { z = Softsign(w) y = Add(x, z) }", w=np.float32([1, 3])
    )
    twin = duplicate(model)
    model.weights["w"].assign(Tensor.zeros(2))
    assert (model([0.0, 0]).tolist(), twin([0.0, 0]).tolist()) == ([0, 0], [0.5, 0.75])


def test_only_what_could_be_learned_is_a_parameter():
    text = """(float[1, 2, 2] x) => (float[1, 2, 4] y) <float two = {2}> {
        a = BatchNormalization(x, scale, bias, mean, var)
        b = Pow(a, two)
        doubled = Mul(halves, two)
        y = Resize(b, "", doubled)
    }"""
    stored = dict.fromkeys(("scale", "bias", "mean", "var"), np.float32([1, 2]))
    model = check(proto(text, **stored, halves=np.float32([0.5, 0.5, 1])), normal(1, 2, 2))
    assert [*model.weights] == ["scale", "bias", "mean", "var"]
    assert [name for name, _ in nn.named_parameters(model)] == ["weights.scale", "weights.bias"]
    assert jit(model)(normal(1, 2, 2)).shape == (1, 2, 4)


def test_an_input_with_a_stored_value_is_optional():
    text = "(float[2] x, float[2] w, float k) => (float[2] y) { y = Sum(x, w, k) }"
    model = load(text, w=np.float32([1, 2]), k=np.float32(10))
    assert [port.name for port in model.inputs] == ["x"]
    assert model([0.0, 0]).tolist() == [11, 12]
    assert model([0.0, 0], w=[3.0, 4], k=20.0).tolist() == [23, 24]


def test_an_output_is_never_the_weight_itself():
    model = load("() => (float[2] y) { y = Identity(w) }", w=np.float32([1, 2]))
    result = model()
    result.assign(Tensor.zeros(2))
    assert result.tolist() == [0, 0] and model().tolist() == [1, 2]


PAIR = "(int64[n, 2] ids, float[n] w) => (float[n, 2] y) { y = Gather(w, ids) }"
IDS, W = np.zeros((3, 2), np.int64), np.zeros(3, np.float32)


@pytest.mark.parametrize(
    ("args", "named", "words"),
    [
        ((IDS,), {}, "not given 'w'; it takes ids, w"),
        ((IDS, W, W), {}, "given 3 inputs; it takes ids, w"),
        ((IDS,), {"weight": W}, "no input 'weight'; it takes ids, w"),
        ((IDS, W), {"ids": IDS}, "'ids' is given twice"),
        ((IDS.astype(np.int32), W), {}, "'ids' must be int64: it is int32"),
        ((IDS, W.astype(float)), {}, "'w' must be float32: it is float64"),
        ((Tensor(IDS, dtypes.i32), W), {}, "'ids' must be i64, not i32"),
        (([[0.5, 1]] * 3, W), {}, "'ids' must be int64: it holds floats"),
        ((IDS, "text"), {}, "'w' must be float32"),
        ((IDS, None), {}, "'w' must be float32"),
        ((IDS[:, :1], W), {}, r"shape \(3, 1\), but the model takes ids: i64 \(n, 2\)"),
        ((IDS[0], W), {}, r"shape \(2,\)"),
        ((IDS, W[:1]), {}, "n is 3 in 'ids', but 1 in 'w'"),
    ],
)
def test_a_wrong_input_is_named(args, named, words):
    with pytest.raises(InputError, match=words):
        load(PAIR)(*args, **named)


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(IndexError, match="3"):
        load(PAIR)(IDS + 3, W).numpy()


def test_the_standard_interface():
    x = normal(2, 2, 2)
    prepared = backend.prepare(network())
    logits, hidden = prepared.run([x])
    assert type(logits) is np.ndarray and hidden.shape == (2, 5)
    np.testing.assert_array_equal(prepared.run({"x": x})["logits"], logits)
    np.testing.assert_array_equal(backend.run_model(network(), x)[0], logits)
    (y,) = backend.run_node(onnx.helper.make_node("Neg", ["a"], ["b"]), [x])
    np.testing.assert_array_equal(y, -x)
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    assert not backend.is_compatible(proto("(uint64 x) => (uint64 y) { y = Identity(x) }"))
    with pytest.raises(NotImplementedError, match="CUDA"):
        backend.prepare(network(), "CUDA")


@pytest.mark.parametrize("wrap", [lambda model: model, jit], ids=["plain", "jit"])
def test_weights_of_half_the_range_may_be_given_the_whole(wrap):
    text = "(uint8[n, 64] x) => (int32[n, 32] y) { y = MatMulInteger(x, w) }"
    x, w = np.full((64, 64), 255, np.uint8), np.tile(np.int8([64, -64]), (64, 16))
    model = load(text, w=w)
    run = wrap(model)
    listed = uop_ir.Op.DOT_SATURATING in uop_ir.make_plan(uop_ir.Graph.of([], []))[1].target.ops
    for weights in (w, np.where(w > 0, 127, -128).astype(np.int8), w // 2):
        model.weights["w"].assign(Tensor(weights, dtypes.i8))
        with uop_ir.profiling() as timings:
            assert np.array_equal(run(x).numpy(), x.astype(int) @ weights)
        ops = {u.op for timing in timings for u in uop_ir.toposort(timing.kernel.body)}
        is_half = run is model and weights.max() <= 64
        assert (uop_ir.Op.DOT_SATURATING in ops) == (listed and is_half)
    checks = listed and run is model  # With few rows there is that kernel more, and no clip.
    assert kernels_of(run, x[:8]) == kernels_of(jit(model), x[:8]) + checks
    model.weights["w"] = w
    assert np.array_equal(run(x).numpy(), x.astype(int) @ w)

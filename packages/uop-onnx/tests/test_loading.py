"""What is refused at load: what we lack, and files that are cut, malformed or too large."""

import contextlib
import os
import random

import numpy as np
import onnx
import pytest
from onnx_models import load, network, normal

import uop_onnx
from uop_onnx import ModelError, UnsupportedError, reader


def test_all_that_is_lacking_is_listed_with_its_nodes():
    text = """(float[2] x, bool c, seq(float[2]) xs) => (float[2] y) {
        [first] a = com.example.Fused(x)
        [second] b = com.example.Fused(a)
        [cast] d = Cast<to = 13>(b)
        [padding] e = Pad<mode = "mirror">(x, pads)
        [odd] f = Relu<slope = 2.0>(x)
        [deep] s = Conv<kernel_shape = [1, 1, 1, 1]>(x, x)
        [pool] u = AveragePool<kernel_shape = [2], dilations = [2], ceil_mode = 1,
                               count_include_pad = 1>(x)
        [seeded] r = RandomNormalLike<seed = 1.0>(x)
        y = If(c) <then_branch = t () => (float[2] p) { [inner] p = StringNormalizer(x) },
                   else_branch = e () => (float[2] q) { q = NoSuchOp(x) }>
    }"""
    with pytest.raises(NotImplementedError) as caught:
        load(text, pads=np.int64([0, 0]), big=np.uint32([1]))
    assert sorted(str(caught.value).splitlines()[1:]) == [
        "  AveragePool with dilations, ceil_mode and count_include_pad, on which runtimes disagree"
        ", in node 'pool'",
        "  Conv along more than 3 axes, in node 'deep'",
        "  Pad with mode='mirror', in node 'padding'",
        "  an input or output of sequence_type, in 'xs'",
        "  the attribute seed of RandomNormalLike, in node 'seeded'",
        "  the attribute slope of Relu, in node 'odd'",
        "  the op NoSuchOp, which opset 21 does not have, in node 0",
        "  the op StringNormalizer, in node 'inner'",
        "  the op com.example.Fused, in node 'first', node 'second'",
        "  the type UINT32, in 'big'",
        "  the type UINT64, in node 'cast'",
    ]


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(UnsupportedError, match="opset 99"):
        load("(float x) => (float y) { y = Relu(x) }", 99)


def test_an_old_opset_broadcasts_from_an_axis():
    add = "y = Add<broadcast = 1, axis = 0>(x, b)"
    model = load(f"(float[2, 3] x, float[2] b) => (float[2, 3] y) {{ {add} }}", 6)
    assert model(np.zeros((2, 3), np.float32), [1.0, 2]).tolist() == [[1] * 3, [2] * 3]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = Relu(z)", r"node 0 \(Relu\) uses 'z', which nothing before it defines"),
        ("z = Relu(x)", "result uses 'y'"),
        ("y = Relu(x) y = Relu(x)", "'y' is defined twice"),
        ("y = Add(x)", "cannot have 1 inputs and 1 outputs"),
        ('y = Add("", x)', "lacks its input 0"),
        ("y = Cast(x)", "lacks its attribute to"),
        ("y = Cast<to = 1.0>(x)", "attribute to has the wrong type"),
        ("y = Constant()", "must have one value"),
    ],
)
def test_a_malformed_graph(body, words):
    with pytest.raises(ModelError, match=words):
        load(f"(float[2] x) => (float[2] y) {{ {body} }}")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("[wide] y = Reshape(x, k)", r"node 'wide' \(Reshape\): .* do not make \(3,\)"),
        ("y = Add(x, k)", "must have one type, not f32 and i64"),
        ("y = Identity(k)", "'y' is not the f32 that it declares"),
    ],
)
def test_a_node_that_its_operands_do_not_fit_is_named(body, words):
    with pytest.raises(ModelError, match=words):
        load(f"(float[2] x) => (float[2] y) {{ {body} }}", k=np.int64([3]))([1.0, 2])


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    model, path = network(), tmp_path / "cut.onnx"
    del model.opset_import[1:]
    data = model.SerializeToString()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(ModelError, match=r"^\S+cut\.onnx: .*cut short"):
            uop_onnx.load(path)


def test_a_file_with_changed_bytes_loads_or_is_refused(tmp_path):
    data, rng, loaded = network().SerializeToString(), random.Random(0), 0
    for _ in range(1500):
        changed = bytearray(data)
        changed[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        (tmp_path / "m.onnx").write_bytes(changed)
        with contextlib.suppress(ModelError, UnsupportedError):
            loaded += bool(uop_onnx.load(tmp_path / "m.onnx"))
    assert 0 < loaded < 1500


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no graph"),
        (b"<!DOCTYPE html>", "not an ONNX model"),
        (b"version https://git-lfs.example", "Git LFS"),
    ],
)
def test_another_kind_of_file(content, words, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=words):
        uop_onnx.load(tmp_path / "m.onnx")


@pytest.mark.parametrize("dims", [[2**40, 5], [-4, -5], [1] * 31 + [4, 5]])
def test_a_tensor_whose_shape_is_not_its_data(dims):
    model = network()
    next(x for x in model.graph.initializer if x.name == "w1").dims[:] = dims
    with pytest.raises(ModelError, match="'w1' is malformed"):
        uop_onnx.load(model)


def test_limits(tmp_path, monkeypatch):
    (tmp_path / "huge.onnx").touch()
    os.truncate(tmp_path / "huge.onnx", 2**31)
    with pytest.raises(ModelError, match="limit of 2 GiB"):
        uop_onnx.load(tmp_path / "huge.onnx")
    head = '<domain: "local", opset_import: ["": 21]>'
    main = "(float x) => (float y) { y = local.f0(x) }"
    with pytest.raises(ModelError, match="nested past the limit of 48"):
        load(f"{main} {head} f0 (a) => (b) {{ b = local.f0(a) }}")
    twice = "{0} f{1} (a) => (c) {{ b = local.f{2}(a) c = local.f{2}(b) }}"
    doubling = " ".join(twice.format(head, k, k + 1) for k in range(40))
    monkeypatch.setattr(reader, "MOST_NODES", 1000)
    with pytest.raises(ModelError, match="limit of 1,000 nodes"):
        load(f"{main} {doubling} {head} f40 (a) => (b) {{ b = Neg(a) }}")


def save_apart(folder, **fields):
    """The network, with its weights in `weights.bin`, and perhaps other words about where."""
    folder.mkdir(exist_ok=True)
    path = folder / "m.onnx"
    onnx.save(network(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for x in model.graph.initializer for entry in x.external_data):
        entry.value = fields.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_loads_from_the_models_folder(tmp_path):
    x = normal(2, 2, 2)
    expected = uop_onnx.load(network())(x).logits.tolist()
    path = save_apart(tmp_path / "blobs")
    assert uop_onnx.load(path)(x).logits.tolist() == expected
    (tmp_path / "snapshot").mkdir()  # as in a hub's cache
    for name in ("m.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    assert uop_onnx.load(tmp_path / "snapshot/m.onnx")(x).logits.tolist() == expected
    with pytest.raises(ModelError, match="load the model by its path"):
        uop_onnx.load(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"location": "../other/weights.bin"}, "outside the model's folder"),
        ({"location": "{tmp}/other/weights.bin"}, "outside the model's folder"),
        ({"location": "link/weights.bin"}, "outside the model's folder"),
        ({"location": "missing.bin"}, "no such file"),
        ({"location": "."}, "no such file"),
        ({"offset": "100000"}, "cut short"),
        ({"offset": "-4"}, "cut short"),
        ({"length": "8"}, "takes 80 bytes"),
        ({"length": "many"}, "malformed"),
    ],
)
def test_external_data_elsewhere_or_cut_is_refused(fields, words, tmp_path):
    save_apart(tmp_path / "other")
    path = save_apart(tmp_path / "own", **{k: v.format(tmp=tmp_path) for k, v in fields.items()})
    (tmp_path / "own/link").symlink_to(tmp_path / "other")
    with pytest.raises(ModelError, match=words):
        uop_onnx.load(path)


def test_a_function_of_the_model_takes_attributes():
    text = """(float[2] x) => (float[2] y) { a = local.leak<slope = 0.5>(x) y = local.leak(a) }
        <domain: "local", opset_import: ["": 21]>
        leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    assert load(text)([-8.0, 8]).tolist() == [-1, 8]


def test_an_attribute_that_a_function_does_not_declare_is_refused():
    text = """(float[2] x) => (y) { y = local.same<gain = 2.0>(x) }
        <domain: "local", opset_import: ["": 21]> same (a) => (b) { b = Identity(a) }"""
    with pytest.raises(NotImplementedError, match="the attribute gain of same"):
        load(text)


@pytest.mark.parametrize("opset", [1, 6])
def test_before_opset_7_a_vector_lies_along_the_channels(opset):
    x, s = normal(3, 3, 3, 3), np.float32([2, 3, 5])
    old = "<consumed_inputs = [0]>" * (opset == 1)
    body = f"r = Neg{old}(x) p = PRelu(r, s) y = Mul<broadcast = 1, axis = 1>(p, s)"
    model = load(f"(float[3, 3, 3, 3] x) => (float[3, 3, 3, 3] y) {{ {body} }}", opset, s=s)
    s = s[:, None, None]
    np.testing.assert_allclose(model(x).numpy(), np.where(x < 0, -x, -x * s) * s, rtol=1e-6)

"""State dicts and their files: resuming to the bit, bad files, and saves that are cut short."""

import json
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from uop_tensor import Tensor, dtypes, jit, nn

FIXTURE = Path(__file__).parent / "fixtures" / "format-1.safetensors"


def new_run(seed):
    Tensor.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 2))
    first, *rest = nn.parameters(model)
    opt = nn.AdamW([{"params": [first], "lr": 0.02}, {"params": rest}], lr=0.01, wd=0.1)
    return {"model": model, "opt": opt, "schedule": nn.CosineAnnealingLR(opt, 600, warmup=10)}


def train(run, steps, wrap=jit):
    model, opt, schedule = run.values()

    @wrap
    def step(x):
        loss = model(x).cross_entropy((x[:, 0] > 0).cast(dtypes.i32))
        opt.zero_grad()
        loss.backward()
        opt.step(loss)
        schedule.step()

    with nn.train():
        for _ in range(steps):
            step(Tensor.randn(8, 3))


def bits(state):
    return {name: (t.dtype, t.shape, t.numpy().tobytes()) for name, t in state.items()}


def in_new_process(code, *args):
    setup = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
    setup += f"from {Path(__file__).stem} import *\n"
    return subprocess.run(
        [sys.executable, "-c", setup + code, *args], capture_output=True, text=True
    )


@pytest.mark.parametrize("wrap", ["jit", pytest.param("lambda f: f", marks=pytest.mark.slow)])
def test_resuming_in_a_new_process_gives_the_same_bits(wrap, tmp_path):
    path, run = tmp_path / "run.safetensors", new_run(0)
    train(run, 300, eval(wrap))
    nn.save(nn.state_dict(run), path)
    code = "run = new_run(1); nn.load_state_dict(run, nn.load(sys.argv[1]))\n"
    code += f"train(run, 300, {wrap}); nn.save(nn.state_dict(run), sys.argv[1])"
    assert in_new_process(code, path).stderr == ""
    whole = new_run(0)
    train(whole, 600, eval(wrap))
    assert bits(nn.load(path)) == bits(nn.state_dict(whole))


@pytest.mark.slow
def test_rmsprop_and_the_image_layers_resume_to_the_same_bits(tmp_path):
    def started(seed):
        Tensor.manual_seed(seed)
        model = nn.Sequential(
            lambda x: x.reshape(8, 3, 1, 1),
            nn.ConvTranspose2d(3, 2, 2),
            nn.GroupNorm(1, 2),
            nn.InstanceNorm2d(2, affine=True, track_running_stats=True),
            lambda x: x.flatten(1),
        )
        opt = nn.RMSprop(nn.parameters(model), centered=True)
        return {"model": model, "opt": opt, "schedule": nn.OneCycleLR(opt, 0.01, 10)}

    train(whole := started(0), 4)
    nn.save(nn.state_dict(whole), tmp_path / "run")
    train(whole, 4)
    want = bits(nn.state_dict(whole))
    nn.load_state_dict(resumed := started(1), nn.load(tmp_path / "run"))
    train(resumed, 4)
    assert bits(nn.state_dict(resumed)) == want


def test_a_checkpoint_of_format_1_still_resumes():
    """The file is `new_run(0)` after 20 steps. It is never to be regenerated."""
    resumed, whole = new_run(1), new_run(0)
    train(whole, 25)
    want = nn.state_dict(whole)
    nn.load_state_dict(resumed, nn.load(FIXTURE))
    assert (resumed["opt"].t, resumed["schedule"].last_epoch) == (20, 20)
    train(resumed, 5)
    got = nn.state_dict(resumed)
    # A bias before a batch norm has only rounding for a gradient, which differs between machines.
    for name in ("model.0.weight", "model.3.weight", "model.1.running_var", "opt.v.0", "opt.lr"):
        np.testing.assert_allclose(got[name].numpy(), want[name].numpy(), rtol=1e-3, err_msg=name)


def test_a_state_dict_is_a_snapshot_and_reloading_reaches_a_jitted_function():
    layer = nn.Linear(2, 1)
    best, predict, x = nn.state_dict(layer), jit(layer), Tensor([[1.0, 1.0]])
    before = predict(x).item()
    nn.load_state_dict(layer, {"weight": np.array([[1.0], [2.0]]), "bias": Tensor([4.0])})
    assert (predict(x).item(), layer.weight.dtype) == (7, dtypes.f32)
    nn.load_state_dict(layer, best)
    assert predict(x).item() == before and layer.weight.requires_grad


def test_a_failed_load_names_everything_and_changes_nothing():
    other = new_run(1)
    other["schedule"].step()
    good = nn.state_dict(other)
    run = new_run(0)
    before = bits(nn.state_dict(run))
    bad = good | {
        "model.9.bias": Tensor([0.0]),
        "model.0.weight": np.zeros((5, 3)),
        "model.1.num_batches_tracked": np.array(0.5),
    }
    del bad["model.3.bias"], bad["opt.m.1"]
    with pytest.raises(nn.CheckpointError) as caught:
        nn.load_state_dict(run, bad)
    assert str(caught.value).splitlines()[1:] == [
        "  misshapen: model.0.weight is (5, 3), expected (3, 5); transposed?",
        "  mistyped: model.1.num_batches_tracked is float64, and does not fit in int64",
        "  missing: model.3.bias",
        "  missing: opt.m.1",
        "  extra: model.9.bias",
    ]
    for name, value in [
        ("opt.random_state", np.zeros(3, np.uint8)),
        ("opt.b1", np.array([0.5, 0.5, 2.0])),
        ("opt.steps", np.full(6, 0.5)),
    ]:
        with pytest.raises(nn.CheckpointError, match=name):
            nn.load_state_dict(run, good | {name: value})
    assert bits(nn.state_dict(run)) == before


def test_tied_weights_need_one_name_and_must_agree():
    w = Tensor([1.0], requires_grad=True)
    tied = {"embedding": w, "head": w}
    assert list(nn.state_dict(tied)) == ["embedding", "head"]
    nn.load_state_dict(tied, {"head": np.array([2.0])})
    with pytest.raises(nn.CheckpointError, match="tied"):
        nn.load_state_dict(tied, {"embedding": np.array([3.0]), "head": np.array([4.0])})
    nn.load_state_dict(tied, {"unrelated": 1}, strict=False)
    assert w.item() == 2


def test_every_dtype_and_layout_round_trips(tmp_path):
    values = np.arange(6).reshape(2, 3)
    arrays = {str(d): values.astype(d.numpy) for d in dtypes.all}
    arrays |= {"transposed": values.T, "scalar": np.array(1.5), "empty": np.zeros((0, 2))}
    nn.save(arrays, tmp_path / "é.safetensors")
    loaded = nn.load(tmp_path / "é.safetensors")
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name].numpy(), array, strict=True)


@pytest.mark.parametrize("kind", [*"?bBhHiIqQefdgFMUO", ">f4", ">u8"])
def test_what_save_accepts_can_be_loaded(kind, tmp_path):
    array = np.array([1, 0]).astype("M8[s]" if kind == "M" else kind)
    if array.dtype.kind in "cMUO" or array.dtype.itemsize > 8:
        with pytest.raises(TypeError, match="no type for"):
            nn.save({"x": array}, tmp_path / "a.json")
    else:
        nn.save({"x": array}, tmp_path / "a.json")
        assert nn.load(tmp_path / "a.json")["x"].tolist() == [1, 0]


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    for value in (np.uint64(2**63), 2**64):
        with pytest.raises(TypeError, match="cannot save 'seed'"):
            nn.save({"seed": value}, tmp_path / "a")
    with pytest.raises(FileNotFoundError, match="cannot save"):
        nn.save({}, tmp_path / "no" / "a")
    assert not list(tmp_path.iterdir())


def test_equal_states_are_equal_files(tmp_path):
    for k in range(20):
        nn.save({"a": 1, "b": 2.0}, tmp_path / str(k))
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_a_lenient_load_says_what_it_left_out():
    layer = nn.Linear(1, 1)
    outcome = nn.load_state_dict(layer, {"model.weight": [[9.0]], "bias": [2]}, strict=False)
    assert (outcome.missing_keys, outcome.unexpected_keys) == (["weight"], ["model.weight"])
    assert nn.load_state_dict(layer, nn.state_dict(layer)) == ([], [])


def test_a_sharded_checkpoint_loads_from_its_index(tmp_path):
    def loaded(text):
        (tmp_path / "model.safetensors.index.json").write_bytes(text.encode())
        return {k: t.item() for k, t in nn.load(tmp_path / "model.safetensors.index.json").items()}

    nn.save({"a": 0, "b": 7}, tmp_path / "one")
    nn.save({"b": 1}, tmp_path / "two")
    for start in ("", "\ufeff\r\n"):
        assert loaded(start + '{"weight_map": {"b": "two", "a": "one"}}') == {"a": 0, "b": 1}
    for homes, message in [
        ({"a": "two"}, "puts a in two"),
        ({"a": "three"}, "not beside it: three"),
        ({"a": "../one"}, "in the same folder"),
        (None, "not an index"),
    ]:
        with pytest.raises(nn.CheckpointError, match=message):
            loaded(json.dumps({"weight_map": homes}))


def with_header(**tensors):
    header = json.dumps(tensors).encode()
    return struct.pack("<Q", len(header)) + header + bytes(8)


ONE = {"w": np.zeros(100, np.float32)}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a safetensors file"),
        (b"\x80\x04pickle, as torch.save writes", "not a safetensors file"),
        (safetensors.numpy.save(ONE)[:-1], "cut short"),
        (struct.pack("<Q", 2**60) + b"{}", "cut short"),
        (
            with_header(w={"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}),
            "cut short",
        ),
        (with_header(w={"dtype": "F8_E5M2", "shape": [8], "data_offsets": [0, 8]}), "type F8_E5M2"),
        (safetensors.numpy.save({"w": np.uint64([2**63])}), "does not fit in i64"),
        (safetensors.numpy.save(ONE, {"uop_format_version": "2"}), "format 2.*upgrade"),
    ],
    ids=["empty", "pickle", "cut", "huge_header", "huge_tensor", "dtype", "u64", "newer"],
)
def test_a_bad_file_is_refused(data, message, tmp_path):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(nn.CheckpointError, match=message):
        nn.load(tmp_path / "bad")


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "no_room"])
def test_a_save_that_is_cut_short_leaves_the_old_file_whole(killed, tmp_path):
    """At a limit on file size, the kernel kills the writer in mid-write, or fails the write."""
    path = tmp_path / "model.safetensors"
    nn.save(ONE, path)
    old = path.read_bytes()
    code = (
        f"import resource; signal.signal(signal.SIGXFSZ, signal.SIG_{'DFL' if killed else 'IGN'})\n"
    )
    code += "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    code += "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
    for target in (tmp_path / "other", path)[not killed :]:
        result = in_new_process(code + "nn.save({'w': np.ones(10**6)}, sys.argv[1])", target)
    assert path.read_bytes() == old
    if killed:
        assert result.returncode == -signal.SIGXFSZ
        assert len(list(tmp_path.glob(".*/*"))) == 1  # the second save cleared the first's draft
        nn.save(ONE, path)
    else:
        assert f"cannot save {path}" in result.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch()
    real.chmod(0o640)
    link.symlink_to(real)
    nn.save(ONE, link)
    assert link.is_symlink() and list(nn.load(real)) == ["w"]
    assert os.stat(real).st_mode & 0o777 == 0o640

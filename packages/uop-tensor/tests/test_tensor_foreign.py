"""Other libraries' data: bools stored as 255, bf16, NumPy's indexing and PyTorch's weights."""

import numpy as np
import pytest

import uop_ir
from uop_ir import Graph, UOp
from uop_tensor import Tensor, dtypes, jit, nn

pytestmark = pytest.mark.filterwarnings("error")
MASK = np.full((3, 33), 255, np.uint8).view(bool)  # as Pillow gives for a picture in mode "1"


def loaded(mask):
    nn.load_state_dict({"x": (x := Tensor.zeros(3, 33, dtype=dtypes.bool))}, {"x": mask})
    return x


ROUTES = {
    "array": Tensor,
    "strided": lambda mask: Tensor(mask.T, dtypes.bool).T,
    "rows": lambda mask: Tensor(list(mask)),
    "dlpack": Tensor.from_dlpack,
    "node": lambda mask: Tensor(UOp.array(mask)),
    "operand": lambda mask: Tensor(True) & mask,
    "assign": lambda mask: Tensor.zeros(3, 33, dtype=dtypes.bool).assign(mask),
    "jit": jit(lambda mask: mask),
    "state_dict": loaded,
}


@pytest.mark.parametrize("opt", [0, 1])
@pytest.mark.parametrize("route", ROUTES)
def test_a_bool_stored_as_255_counts_as_one(route, opt):
    with uop_ir.options(opt=opt):
        x = ROUTES[route](MASK)
        assert x.sum().item() == 99 and x.numpy().tobytes() == bytes([1] * 99)


@pytest.mark.parametrize("mask", [MASK.copy(), np.frombuffer(MASK.tobytes(), bool)])
def test_a_compiled_graph_counts_255_as_one_too(mask):
    given, total = UOp.param(0, dtypes.bool, (99,)), np.zeros((), np.int64)
    uop_ir.compile(Graph.of([given], [Tensor(given).sum().uop])).run([mask, total])
    assert total == 99


def test_a_bool_stored_as_255_is_saved_as_one(tmp_path):
    nn.save({"x": MASK}, tmp_path / "a")
    assert (tmp_path / "a").read_bytes().endswith(bytes([1] * 99))


def test_a_bool_tensor_masks_an_array():
    table = np.array([[1, 2], [3, 4]])
    for mask in ([True, False], [[True, False], [False, True]]):
        assert table[Tensor(mask)].tolist() == table[np.array(mask)].tolist()
    assert table[:1][Tensor([True])].tolist() == [[1, 2]]
    assert table[:, :1][:, Tensor([False])].shape == (2, 0)
    with pytest.warns(UserWarning, match="taken for 0 or 1"):
        assert ["no", "yes"][Tensor(True)] == "yes"


def test_bf16_goes_round_through_dlpack():
    x = Tensor.from_dlpack(Tensor([[1.5, -3e30]], dtypes.bf16))
    assert x.dtype is dtypes.bf16 and x.tolist() == Tensor([[1.5, -3e30]], dtypes.bf16).tolist()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.torch
def test_bf16_goes_to_pytorch_and_comes_from_it(torch):
    theirs = torch.tensor([[1.5, -2.0], [3.0, 2.0**100]], dtype=torch.bfloat16).T
    ours = Tensor.from_dlpack(theirs)
    assert (ours.dtype, ours.tolist()) == (dtypes.bf16, theirs.tolist())
    for back in (torch.from_dlpack(ours), torch.from_dlpack(ours.__dlpack__())):
        assert back.dtype is torch.bfloat16 and back.equal(theirs)
    assert Tensor(torch.nn.Parameter(theirs)).tolist() == theirs.tolist()


@pytest.mark.torch
def test_the_hub_client_reads_a_checkpoint_and_we_read_its_shards(torch, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    nn.save({"w": Tensor([1.0], dtypes.bf16)}, tmp_path / "ours.safetensors")
    assert hub.load_state_dict_from_file(tmp_path / "ours.safetensors")["w"].tolist() == [1]
    hub.save_torch_state_dict({k: torch.ones(300) for k in "ab"}, tmp_path, max_shard_size=1300)
    assert sorted(nn.load(tmp_path / "model.safetensors.index.json")) == ["a", "b"]


@pytest.mark.torch
@pytest.mark.parametrize("form", ["tensors", "wrapped", "arrays", "file"])
def test_pytorchs_square_weights_are_transposed_or_else_noticed(torch, form, tmp_path):
    from safetensors.torch import save_file

    theirs = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(), torch.nn.Linear(3, 3))
    ours = nn.Sequential(nn.Linear(3, 3), Tensor.relu, nn.Linear(3, 3))
    d = theirs.bfloat16().state_dict() if form == "tensors" else theirs.state_dict()
    save_file(d, tmp_path / "a", {"format": "pt"})
    if form == "wrapped":
        d = {f"_orig_mod.module.{name}": x for name, x in theirs.named_parameters()}
    elif form != "tensors":
        d = nn.load(tmp_path / "a") if form == "file" else {k: x.numpy() for k, x in d.items()}
    if form in ("tensors", "file"):
        with pytest.warns(UserWarning, match="0.weight, 2.weight: .*load_torch_state_dict"):
            nn.load_state_dict(ours, d)
        nn.load_state_dict(ours, {k: x.t() for k, x in d.items()})
    assert nn.load_torch_state_dict(ours, d) == ([], [])
    want = theirs.float()(torch.eye(3)).detach().numpy()
    np.testing.assert_allclose(ours(Tensor.eye(3)).numpy(), want, atol=1e-6)


@pytest.mark.torch
def test_pytorchs_tied_head_loads_into_ours(torch):
    theirs = torch.nn.Sequential(torch.nn.Embedding(5, 2), torch.nn.Linear(2, 5))
    ours = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5))
    with pytest.raises(nn.CheckpointError, match=r"use nn\.load_torch_state_dict"):
        nn.load_state_dict(ours, theirs.state_dict())
    theirs[1].weight, ours[1].weight = theirs[0].weight, nn.Tied(ours[0].weight)
    nn.load_torch_state_dict(ours, theirs.state_dict())
    want = theirs(torch.tensor([4, 0])).detach().numpy()
    np.testing.assert_allclose(ours(Tensor([4, 0])).numpy(), want, atol=1e-5)

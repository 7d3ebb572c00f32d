"""`nn.quantize`, `nn.Quantized`, and loading a checkpoint without holding it twice."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

from uop_tensor import Tensor, dtypes, jit, nn, plan
from uop_tensor.nn.walk import holders

BITS = [8, 4]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def decoded(q):
    """The matrix, by the format that the docs state."""
    codes = q.codes.numpy().astype(np.int32)
    if q.bits == 4:
        codes = np.concatenate([(codes[:, :, 0] & 15) - 8, codes[:, :, 0] >> 4], -1)
    values = codes.astype(np.float32) * q.scales.float().numpy()[..., None]
    return values.reshape(q.shape[0], -1)[:, : q.shape[1]]


class Model:
    def __init__(self, seed=0):
        Tensor.manual_seed(seed)
        self.embed, self.norm = nn.Embedding(50, 64), nn.LayerNorm(64)
        self.body = nn.Sequential(nn.Linear(64, 37), Tensor.tanh, nn.Linear(37, 64))
        self.head = nn.Linear(64, 50, bias=False)
        self.head.weight = nn.Tied(self.embed.weight)

    def __call__(self, ids):
        x = self.embed(ids)
        return self.head(self.norm(x + self.body(x) * 0.1))


IDS = np.array([[3, 49, 0], [7, 7, 21]])


@pytest.mark.parametrize("bits, error", [(8, 0.007), (4, 0.09)])
def test_each_block_is_as_accurate_as_its_own_size_allows(bits, error):
    sizes = np.float32([1, 1e-30, 1e30, 0, 1e-3])[:, None]
    matrix = normal(5, 300) * sizes
    matrix[4, :32] *= 1e4
    q = nn.Quantized(Tensor(matrix), bits)
    assert q.codes.dtype is dtypes.i8 and q.codes.numel() == 5 * 320 * bits // 8
    assert q.scales.dtype is dtypes.bf16 and q.scales.shape == (5, 10)
    back = q.float().numpy()
    assert np.array_equal(back, decoded(q)) and not back[3].any()
    for row in (0, 1, 2, 4):
        wanted, found = (x[row, 32:].astype(np.float64) for x in (matrix, back))
        assert np.linalg.norm(found - wanted) < error * np.linalg.norm(wanted)


@pytest.mark.parametrize("bits, block, rows", [(8, 32, 1), (4, 32, 1), (4, 32, 40), (4, 6, 3)])
def test_a_layer_multiplies_by_what_it_holds(bits, block, rows):
    layer, x = nn.quantize(nn.Linear(100, 45), bits, block), normal(rows, 100)
    layer.bias.assign(Tensor(normal(45)))
    weight = decoded(vars(layer)["weight"].T).T
    assert np.array_equal(layer.weight.numpy(), weight)
    np.testing.assert_allclose(layer(Tensor(x)).numpy(), x @ weight + normal(45), atol=1e-5)
    with pytest.raises(ValueError, match="inner sizes 128 and 100 differ"):
        layer(Tensor.zeros(rows, 128))


@pytest.mark.parametrize("bits, error", [(8, 0.02), (4, 0.25)])
def test_a_tied_model_stays_close_and_saves_and_loads(bits, error, tmp_path):
    model = Model()
    step = jit(model)
    before = step(Tensor(IDS)).numpy()
    assert nn.quantize(model, bits) is model
    after = step(Tensor(IDS)).numpy()
    assert 0 < np.linalg.norm(after - before) < error * np.linalg.norm(before)
    assert np.array_equal(model.head.weight.numpy(), model.embed.weight.numpy().T)
    names = [name for name, _ in nn.named_parameters(model)]
    assert names == ["norm.weight", "norm.bias", "body.0.bias", "body.2.bias"]
    assert "norm.weight" in str(nn.summary(model))

    nn.save(nn.state_dict(model), tmp_path / "q.safetensors")
    saved, other = nn.load(tmp_path / "q.safetensors"), nn.quantize(Model(seed=1), bits)
    nn.load_state_dict(other, {k: v for k, v in saved.items() if not k.startswith("head")})
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(twin(Tensor(IDS)).numpy(), after)
    for unlike in (Model(), nn.quantize(Model(), 12 - bits), nn.quantize(Model(), bits, 16)):
        with pytest.raises(nn.CheckpointError, match=r"embed\.weight"):
            nn.load_state_dict(unlike, saved)


def test_every_way_of_sharing_keeps_one_matrix():
    first, second, table = nn.Linear(32, 32), nn.Linear(32, 32), nn.Embedding(32, 32)
    turned = nn.Embedding(32, 32)
    second.weight = table.weight = first.weight
    turned.weight = nn.Tied(first.weight)
    layers = nn.quantize([turned, first, second, table, first])
    layers = pickle.loads(pickle.dumps(layers))
    weights = [layer.weight.numpy() for layer in layers]
    assert all(np.array_equal(w, weights[0].T) for w in weights[1:])
    assert len({x for _, x in holders(layers) if isinstance(x, nn.Quantized)}) == 1


def test_a_part_keeps_its_bits_when_the_whole_is_quantised():
    model = Model()
    nn.quantize(model.body, 4)
    nn.quantize(model, 8)
    assert (vars(model.body[0])["weight"].T.bits, vars(model.embed)["weight"].bits) == (4, 8)


@pytest.mark.parametrize("bits", BITS)
def test_adapters_train_through_frozen_layers(bits):
    Tensor.manual_seed(0)
    frozen = nn.quantize(nn.Linear(64, 64, bias=False), bits)
    down, up = nn.Linear(64, 4, bias=False), nn.Linear(4, 64, bias=False)
    weight, x = frozen.weight.numpy(), Tensor(normal(32, 64), requires_grad=True)
    frozen(x).square().sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), 2 * x.numpy() @ weight @ weight.T, atol=1e-4)

    x = x.detach()
    y = frozen(x + x[:, :1]).realize()
    optimizer = nn.Adam(nn.parameters([frozen, down, up]), lr=0.03)

    @jit
    def step():
        optimizer.zero_grad()
        loss = (frozen(x + up(down(x))) - y).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    losses = [step().item() for _ in range(100)]
    assert losses[-1] < losses[0] / 20 and np.array_equal(frozen.weight.numpy(), weight)


@pytest.mark.parametrize("bits, width, rows", [(8, 512, 1), (4, 512, 1), (4, 500, 9), (8, 512, 40)])
def test_no_step_stores_a_whole_matrix_of_floats(bits, width, rows):
    embed, body, head = nn.Embedding(600, width), nn.Linear(width, width), nn.Linear(width, 600)
    head.weight = nn.Tied(embed.weight)
    nn.quantize([embed, body, head], bits)
    shift, ids = Tensor.zeros(width, requires_grad=True), Tensor.arange(rows).realize()
    loss = head(body(body(embed(ids) + shift).tanh())).cross_entropy(ids)
    loss.backward()
    floats = [x.size for x in plan(loss, shift.grad).buffers if x.dtype is dtypes.f32]
    assert max(floats) < width * width / 4


def test_bad_requests_are_refused_and_change_nothing():
    model = Model()
    for arguments in [(3,), ([8],), (8.0,), (8, 7), (4, 0), (4, None)]:
        with pytest.raises(ValueError, match="8 or 4" if len(arguments) == 1 else "even"):
            nn.quantize(model, *arguments)
    with pytest.raises(ValueError, match="no Linear or Embedding"):
        nn.quantize(model.norm)
    with pytest.raises(ValueError, match="rows and columns"):
        nn.Quantized(Tensor.ones(4))
    with pytest.raises(RuntimeError, match="outside the jitted"):
        jit(lambda: nn.quantize(model))()
    for bad in (np.nan, -np.inf):
        model.body[2].weight.assign(Tensor(np.where(np.eye(37, 64), bad, 1)))
        with pytest.raises(ValueError, match=r"body\.2\.weight has a value that is NaN"):
            nn.quantize(model)
    assert model.embed.weight.requires_grad
    with pytest.raises(TypeError, match="would change nothing"):
        nn.quantize(model.embed).weight.assign(Tensor.zeros(50, 64))


def peak_of(work):
    """The most bytes that a second run of `work` holds. The first compiles."""
    kept = work()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        del kept


def test_loading_holds_a_checkpoint_once_or_not_at_all(tmp_path):
    path, matrix = tmp_path / "m.safetensors", normal(500, 992)
    nn.save({f"w{k}": matrix for k in range(24)}, path)
    whole = path.stat().st_size
    assert peak_of(lambda: nn.load(path)) < 1.03 * whole
    assert peak_of(lambda: nn.load(path, lambda _, w: nn.Quantized(w))) < 0.58 * whole
    assert nn.load(path, lambda name, w: (name, w.shape))["w5"] == ("w5", matrix.shape)


def test_a_square_matrix_is_never_taken_for_its_transpose():
    layer, x = nn.Linear(64, 64), Tensor.randn(3, 64)
    expected = layer(x).numpy()
    layer.weight = nn.Quantized(layer.weight)
    np.testing.assert_allclose(layer(x).numpy(), expected, atol=0.03)
    with pytest.raises(nn.CheckpointError, match=r"missing: weight\.T\.codes"):
        nn.load_state_dict(nn.quantize(nn.Linear(64, 64)), nn.state_dict(layer))


def test_another_width_in_as_many_blocks_does_not_load():
    with pytest.raises(nn.CheckpointError, match=r"weight\.T\.columns"):
        nn.load_state_dict(
            nn.quantize(nn.Linear(40, 8)), nn.state_dict(nn.quantize(nn.Linear(60, 8)))
        )


def test_a_summary_counts_the_weights_and_the_bytes_that_they_take():
    found = nn.summary(nn.quantize(nn.Linear(1024, 512), bits=4))
    assert (found.trainable, found.frozen) == (512, 1024 * 512)
    assert found.table.splitlines()[1].split()[:6] == [
        "weight",
        "Linear",
        "(1024,",
        "512)",
        "4",
        "bits",
    ]
    assert "in 0.30 MB" in found.table

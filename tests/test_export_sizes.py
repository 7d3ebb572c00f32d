"""An exported function that takes sizes does, at each of them, what the Python did."""

import itertools
import subprocess

import numpy as np
import pytest
from exported import build, call, weights_of

import uop_ir
from uop_tensor import ExportError, Size, Tensor, export, nn, scan


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def interpreted(*tensors):
    arrays = uop_ir.evaluate([t.uop for t in tensors], uop_ir.Context("exact"))
    return b"".join(x.tobytes() for x in arrays)


def check(folder, f, inputs_at, sizes, *flags, **options):
    """Export `f`, and compare the bits at every size. Gives the number of programs written."""
    every = list(itertools.product(*(size.values for size in sizes.values())))
    with uop_ir.options(numerics="exact"):
        export(f, *inputs_at(*every[-2]), path=folder, sizes=sizes, **options)
        expected = b"".join(interpreted(*f(*map(Tensor, inputs_at(*at)))) for at in every)
    command = build(folder, "cc", *flags)
    calls = [(np.array(at, np.int64), *inputs_at(*at)) for at in every]
    assert call(folder, command, calls) == expected
    subprocess.run(command, cwd=folder, check=True, capture_output=True)  # on the example
    return (folder / "model.c").read_text().count("if (place[0] ==")


@pytest.mark.slow
def test_attention_over_any_batch_and_length(tmp_path):
    table, mix = nn.Embedding(9, 4), nn.Linear(4, 4)

    def f(ids, bias):
        x = table(ids) + bias[:, None]
        y = mix(x).scaled_dot_product_attention(x, x, is_causal=True)
        return y, y.mean(1), y.flatten(0, 1).amax(0)

    def inputs_at(batch, length):
        return np.arange(batch * length).reshape(batch, length) % 9, normal(length)

    sizes = {"batch": Size(3, ("ids", 0)), "length": Size(19, ("ids", 1), (1, -1))}
    assert check(tmp_path, f, inputs_at, sizes, "-std=c11", "-pedantic") <= 4
    assert "int64_t size_length" in (tmp_path / "model.h").read_text()
    for bad in ([0, 5], [2, 20], [-1, 5], [2, 2**62]):
        (tmp_path / "in").write_bytes(np.array(bad, np.int64).tobytes())
        done = subprocess.run(["./demo", "-i", "in"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 1 and "a size is out of its range" in done.stderr


def test_whatever_python_does_with_a_size(tmp_path):
    def f(x):
        n = x.shape[1]
        steps = Tensor(np.arange(n, dtype=np.float32)) + Tensor(np.linspace(0, 1, n, dtype="f4"))
        y = (x * steps)[:, n // 3 :] * (3.0 if n == 6 else 0.5)
        return y, x.pad([(0, 0), (0, -n % 4)]).flip(1), x.argsort() if n > 10 else x.long()

    sizes = {"n": Size(range(0, 27, 2), ("x", 1))}
    assert check(tmp_path, f, lambda n: [normal(2, n)], sizes) <= 6


@pytest.mark.slow
def test_strides_scans_and_threads(tmp_path):
    conv = nn.Conv1d(2, 3, 3, stride=2)

    def f(x):
        rows = conv(x)[0].T
        return scan(lambda h, row: ((h * 0.5 + row).tanh(), h), rows[0], rows)

    sizes = {"samples": Size(range(3, 41), ("x", 2))}
    check(tmp_path, f, lambda n: [normal(1, 2, n)], sizes, "-pthread", target="sse2", threads=2)


@pytest.mark.slow
def test_training_on_batches_of_any_size_and_a_failed_call(tmp_path):
    model = nn.Linear(3, 4)
    opt = nn.AdamW(nn.parameters(model), lr=0.1)

    def step(x, y):
        loss = model(x).dropout(0.25, True).cross_entropy(y)
        opt.zero_grad()
        loss.backward(opt.params)
        opt.step(loss)
        return loss

    batches = [(normal(n, 3), np.arange(n, dtype=np.int32) % 4) for n in (5, 1, 8, 2)]
    sizes = {"batch": Size(8, ("x", 0), ("y", 0))}
    with uop_ir.options(numerics="exact"):
        export(step, *batches[0], path=tmp_path, sizes=sizes)
        losses = b"".join(step(*map(Tensor, batch)).numpy().tobytes() for batch in batches)
    command, calls = build(tmp_path), [(np.int64(len(x)), x, y) for x, y in batches]
    assert call(tmp_path, command, calls, "-s", "trained") == losses
    trained = weights_of(tmp_path, "model", "trained")["model_weight"]
    assert trained.tobytes() == model.weight.numpy().tobytes()
    with pytest.raises(subprocess.CalledProcessError):
        call(tmp_path, command, [(np.int64(2), normal(2, 3), np.array([0, 4], np.int32))])


@pytest.mark.parametrize(
    "f, size, message",
    [
        (lambda x: x + 1, Size(8, ("y", 0)), "names the input 'y'; there are \\['x'\\]"),
        (lambda x: x + 1, Size(8, ("x", 2)), "names axis 2"),
        (lambda x: x + 1, Size(3, ("x", 0)), "in the examples n is \\[4\\]"),
        (lambda x: x + 1, Size(8, ("x", 0), ("x", 1)), "in the examples n is \\[2, 4\\]"),
        (lambda x: x + 1, Size(10**6, ("x", 0)), "1000000 combinations"),
        (lambda x: x[2], Size(8, ("x", 0)), "with {'n': 2} the function fails"),
        (lambda x: x.unbind(0), Size(8, ("x", 0)), "gives other results"),
        (lambda x: sum(x.unbind(0)), Size(40, ("x", 0)), "with `scan`"),
    ],
)
def test_what_cannot_be_declared(tmp_path, f, size, message):
    with pytest.raises(ExportError, match=message):
        export(f, normal(4, 2), path=tmp_path, sizes={"n": size})
    assert not list(tmp_path.iterdir())

"""`uop_tensor.export`: the C does what the Python did."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from exported import build, call, weights_of

import uop_ir
from uop_ir import UopError
from uop_tensor import ExportError, Tensor, dtypes, export, jit, nn

ROOT = Path(__file__).resolve().parent.parent


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def raw(*tensors):
    return b"".join(t.numpy().tobytes() for t in tensors)


def test_arguments_and_results_of_every_kind(tmp_path):
    table, empty = Tensor(normal(5, 3)), Tensor.zeros(0).realize()
    default = {"int": Tensor(normal(3), dtypes.f16), "Int": Tensor([True, False, True])}

    def f(x, scale, pair, unused, none):
        y = (x * scale + table[pair[0]] + Tensor([1.0, 2, 3])).tanh() + empty.sum()
        rest = [x, y.cast(dtypes.bf16), y > 0, pair[1] + 1, none, default["int"], default["Int"]]
        return {"y": y, "again": y, "rest": rest, "wide": y.cast(dtypes.f64), "no": None}

    arrays = normal(2, 3), np.array([4, 0], np.int32), np.array([255], np.uint8), normal(2)
    x, rows, byte, unused = map(Tensor, arrays)
    args = (x, 0.5, (rows, byte), unused, Tensor.zeros(0, 2))
    export(f, *args, path=tmp_path, name="mix", numerics="exact")
    with uop_ir.options(numerics="exact"):
        found = f(*args)
        expected = raw(found["y"], found["again"], *found["rest"], found["wide"])
    command = build(tmp_path, "cc", "-std=c11", "-pedantic")
    assert call(tmp_path, command, [arrays]) == expected
    header = (tmp_path / "mix.h").read_text()
    assert "MIX_IN_X_SIZE 6 /* f32 (2, 3) */" in header and "MIX_ARENA_BYTES" in header
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    halves = " ".join(f"{x:g}" for x in default["int"].numpy().tolist())
    assert f"out_rest_5 f16 (3): {halves}\n" in printed


class Net:
    def __init__(self):
        self.first, self.norm, self.last = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Linear(16, 3)

    def __call__(self, x):
        return self.last(self.norm(self.first(x)).gelu().dropout(0.25))


class Sign(nn.Optimizer):
    def updates(self):
        return [(p, p - self.lr * p.grad.sign()) for p in self.params]


class WarmAdam(nn.AdamW):
    """It reads the count of steps, and a setting."""

    def updates(self):
        (old, new), *rest = super().updates()
        return [(old, old + (new - old) * (self.t + 1) / (self.t + 2) * self.b1), *rest]


class Plain:
    """No subclass of ours: its state is tensors, which it assigns."""

    def __init__(self, params):
        self.params, self.lr, self.t = params, 0.05, Tensor(0.0)
        self.sums = [p.zeros_like() for p in params]

    def zero_grad(self):
        for p in self.params:
            p.grad = None

    def step(self, loss):
        self.t.assign(self.t + 1)
        for p, total in zip(self.params, self.sums, strict=True):
            total.assign(total + p.grad.square())
            p.assign(p - self.lr * p.grad / (total / self.t + 1e-3).sqrt())


OPTIMIZERS = {
    "adamw": lambda ps: nn.AdamW([{"params": ps[:2], "lr": 0.03}, {"params": ps[2:]}], wd=0.1),
    "adam": lambda ps: nn.Adam(ps, 0.01, wd=0.1),
    "sgd": lambda ps: nn.SGD(ps, 0.1, 0.9, wd=0.01, nesterov=True),
    "rmsprop": lambda ps: nn.RMSprop(ps, momentum=0.5, centered=True),
    "own": lambda ps: Sign(ps, 0.01),
    "subclass": WarmAdam,
    "plain": Plain,
}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in list(OPTIMIZERS)[1:]]


@pytest.mark.parametrize("optimizer", ["adamw", *SLOW])
def test_a_training_step_goes_on_where_python_was(tmp_path, optimizer):
    Tensor.manual_seed(2**63 + 5)
    net = Net()
    opt = OPTIMIZERS[optimizer](nn.parameters(net))

    @jit
    def step(x, y):
        loss = net(x).cross_entropy(y)
        opt.zero_grad()
        loss.backward(opt.params)
        opt.step(loss)
        return loss

    batches = [(normal(8, 6, seed=k), np.arange(k, k + 8, dtype=np.int32) % 3) for k in range(20)]
    with nn.train(), uop_ir.options(numerics="exact"):
        step(*batches[0])
        export(step, *batches[0], path=tmp_path)
        losses = [step(*batch) for batch in batches]
    assert call(tmp_path, build(tmp_path), batches, "-s", "after") == raw(*losses)
    after = weights_of(tmp_path, "model", "after")
    for name, tensor in nn.state_dict(net).items():
        assert after[f"net_{name.replace('.', '_')}"].tobytes() == raw(tensor), name


CALLER = """
#include <assert.h>
#include <string.h>
#include "count.h"
#include "scale.h"

static char memory[COUNT_ARENA_BYTES + SCALE_ARENA_BYTES + 1];

int main(void) {
  count_weights counts = *count_embedded(), blank = {0};
  int32_t good = 1, bad = 3;
  float calls = 0, total, x[3] = {1, 2, 3}, y[3];
  memset(memory, 0xff, sizeof memory);
  assert(count_run(&counts, &good, &calls, &total, memory + 1) == 0);
  assert(counts.seen[1] == 1 && calls == 1 && total == 1);
  int code = count_run(&counts, &bad, &calls, &total, memory);
  assert(code > 0 && strstr(count_error(code), "index"));
  assert(counts.seen[0] + counts.seen[1] + counts.seen[2] == 1 && calls == 1);
  assert(count_run(&blank, &good, &calls, &total, memory) == -1);
  assert(scale_run(scale_embedded(), x, y, memory) == 0 && y[2] == 6);
  return 0;
}
"""


def test_two_models_link_and_a_failed_call_changes_nothing(tmp_path):
    seen = Tensor.zeros(3)

    def count(i, calls):
        seen.assign(seen + Tensor.eye(3)[i])
        calls.assign(calls + 1)
        return seen.sum()

    (tmp_path / "main.c").write_text(CALLER)
    export(count, Tensor(0), Tensor(0.0), path=tmp_path, name="count", embed=True)
    export(lambda x: x * 2, normal(3), path=tmp_path, name="scale", embed=True)
    assert (tmp_path / "main.c").read_text() == CALLER and seen.sum().item() == 0
    subprocess.run(build(tmp_path), cwd=tmp_path, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "threads"), [("c11", 1), ("native", 3)])
def test_it_stays_in_its_arena_with_no_heap_and_no_threads_unasked(tmp_path, target, threads):
    layer, x = nn.Linear(200, 150), normal(130, 200)

    def f(x):
        return layer(x).softmax()

    for name in ("other", "model"):
        export(f, x, path=tmp_path, name=name, target=target, threads=threads)
    command = build(tmp_path, "gcc", "-std=c11", "-fsanitize=address,undefined")
    found = np.frombuffer(call(tmp_path, command, [[x]]), np.float32)
    np.testing.assert_allclose(found, f(Tensor(x)).numpy().ravel(), rtol=1e-5)
    subprocess.run(["gcc", "-O2", "-c", "model.c"], cwd=tmp_path, check=True)
    symbols = [line.split()[-2:] for line in subprocess.getoutput(f"nm {tmp_path}/*.o").split("\n")]
    assert {name for kind, name in symbols if kind in "TDBRC"} == {"model_run", "model_error"}
    needed = " ".join(name for kind, name in symbols if kind == "U")
    assert "alloc" not in needed and ("pthread_create" in needed) == (threads > 1)


def test_the_bits_do_not_depend_on_the_threads_that_it_was_exported_for(tmp_path):
    a, b, results = normal(64, 1500), normal(1500, 96), set()
    for threads in (1, 2, 7):
        folder = tmp_path / str(threads)
        export(lambda a, b: a @ b, a, b, path=folder, target="native", threads=threads)
        results.add(call(folder, build(folder, "cc", "-march=native"), [[a, b]]))
    assert results == {raw(Tensor(a) @ Tensor(b))}


def test_the_demo_refuses_files_that_do_not_fit(tmp_path):
    export(nn.Linear(2, 3, bias=False), normal(1, 2), path=tmp_path, name="other")
    export(nn.Linear(3, 2, bias=False), normal(1, 3), path=tmp_path)
    command = build(tmp_path)
    for flags, message in {
        "-w other.weights": "another model's",
        "-w model.inputs": "not the size",
        "-i other.inputs": "ends within",
        "-i missing": "missing",
        "-x": "usage",
        "-o model.inputs": "would overwrite",
        "-o model.weights": "would overwrite",
        "-s model.inputs": "would overwrite",
        "-o both -s both": "would overwrite",
    }.items():
        job = subprocess.run([*command, *flags.split()], cwd=tmp_path, capture_output=True)
        assert job.returncode == 1 and message in job.stderr.decode()
    subprocess.run([*command, "-s", "model.weights"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", ["in", "out"])
def test_no_argument_takes_a_name_of_the_models_own(tmp_path, name):
    def f(weights, run):
        return {"error": weights - run, "run": run + 1}

    x, y = normal(2), normal(2, seed=1)
    export(f, x, y, path=tmp_path, name=name)
    assert call(tmp_path, build(tmp_path), [(x, y)]) == (x - y).tobytes() + (y + 1).tobytes()


def test_what_c_could_not_repeat_is_refused(tmp_path):
    layer, x, kept = nn.Linear(2, 2), normal(1, 2), []
    opt = nn.SGD(nn.parameters(layer))
    schedule = nn.LinearLR(opt)
    for f, message in [
        (lambda x: (x, schedule.step()), "Leave a schedule out"),
        (lambda x: (kept.append(x + 1), x), "stores a new tensor"),
        (lambda x: layer(x).sum().backward(opt.params), "zero_grad"),
        (lambda x: (x, 3), "returns a int"),
        (lambda x: None, "returns no tensor"),
    ]:
        with pytest.raises(ExportError, match=message):
            export(f, x, path=tmp_path)
    for flags in ({"name": "a b"}, {"name": "main"}, {"target": "z80"}, {"threads": 0}):
        with pytest.raises(UopError, match=next(iter(flags))):
            export(layer, x, path=tmp_path, **flags)
    with uop_ir.options(renderer=lambda plan, context: ""), pytest.raises(ExportError):
        export(layer, x, path=tmp_path)
    (tmp_path / "model.c").write_text("mine")
    with pytest.raises(UopError, match="not written by uop"):
        export(layer, x, path=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


class CountsInAnAttribute(nn.Optimizer):
    def __init__(self, params):
        super().__init__(params)
        self.t = 0

    def updates(self):
        self.t += 1
        return [(p, p - p.grad / self.t) for p in self.params]


class WaitsInAList:
    """Its first two steps are alike, and the hundredth is not."""

    def __init__(self, params):
        self.params, self.t, self.seen = params, 0, []

    def step(self):
        self.seen.append(None)
        for p in self.params:
            p.assign(p - p.grad * (1 if len(self.seen) < 100 else 0.1))


class SkipsItsFirstStep(nn.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.t = 0

    def updates(self):
        first, self.t = self.t == 0, 1
        return [(p, p * 2) for p in self.params] if first else super().updates()


@pytest.mark.parametrize("kind", [CountsInAnAttribute, WaitsInAList, SkipsItsFirstStep])
def test_an_optimizer_with_python_state_is_refused(tmp_path, kind):
    w = Tensor([1.0], requires_grad=True)
    opt = kind([w])

    def step(x):
        w.grad = None
        (w * x).sum().backward()
        opt.step()

    with pytest.raises(ExportError, match=r"changes .*(\.t|seen).*Keep it in a Tensor"):
        export(step, normal(1), path=tmp_path)
    assert opt.t == 0 and not list(tmp_path.iterdir())


def test_new_layers_export_beside_python_state_that_makes_no_difference(tmp_path):
    class Decoder:
        def __init__(self):
            self.up, self.norm = nn.ConvTranspose2d(2, 4, 2, 2), nn.GroupNorm(2, 4)
            self.each, self.mix, self.back = nn.InstanceNorm2d(4), nn.Linear(4, 3), nn.Linear(3, 4)
            self.back.weight = nn.Tied(self.mix.weight)
            self.calls, self.scale = 0, None

        def __call__(self, x):
            self.calls += 1
            self.scale = self.scale or x.shape[1] ** -0.5
            return self.back(self.mix(self.each(self.norm(self.up(x)).relu()))) * self.scale

    model, x = Decoder(), normal(1, 2, 2, 2)
    with uop_ir.options(numerics="exact"):
        export(model, x, path=tmp_path)
        assert call(tmp_path, build(tmp_path), [[x]]) == raw(model(Tensor(x))) == raw(jit(model)(x))


def test_the_manuals_example_builds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/export.md").read_text("utf-8")
    exec(page.split("```python\n")[1].split("```")[0], {"__name__": "example"})
    (tmp_path / "out/main.c").write_text(page.split("```c\n")[1].split("```")[0])
    printed = subprocess.check_output(build(tmp_path / "out"), cwd=tmp_path / "out", text=True)
    first, *_, last = (float(line.split()[-1]) for line in printed.splitlines())
    assert last < first / 10


def test_the_demo_checks_itself_against_the_expected_results(tmp_path):
    def f(x):
        return x.exp(), x.argmax(), (x / 0).cast(dtypes.bf16)

    def run(*flags):
        return subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)

    x = Tensor([0.0, 1, 2])
    export(f, x, path=tmp_path, expected=f(x))
    command = build(tmp_path, "cc", "-std=c11", "-pedantic")
    assert run().stdout.endswith("ok: the results match model.outputs\n")
    powers, place, halves = f(x)
    for results, words in (
        ((powers * Tensor([1, 1.01, 1]), place, halves), "out_0[1] is 2.71828, but other has 2.74"),
        ((powers, place - 1, halves), "out_1[0] is 2"),
        ((powers, place, halves.flip(0)), "out_2[0] is"),
        ((powers,), "cannot read"),
    ):
        (tmp_path / "other").write_bytes(raw(*results))
        assert (failed := run("-c", "other")).returncode == 1 and words in failed.stderr
    with pytest.raises(ExportError, match="expected"):
        export(f, x, path=tmp_path, expected=powers)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_model_is_exported_with_its_narrow_weights(bits, tmp_path):
    embed, head = nn.Embedding(300, 64), nn.Linear(64, 300)
    head.weight = nn.Tied(embed.weight)
    model = nn.quantize(nn.Sequential(embed, nn.Linear(64, 64), Tensor.relu, head), bits)

    def f(ids):
        return model(ids), ids.cast(dtypes.i8), ids.cast(dtypes.i16) * -1

    ids = np.array([299, 0, 128], np.int32)
    export(f, Tensor(ids), path=tmp_path, name="small", numerics="exact")
    with uop_ir.options(numerics="exact"):
        expected = raw(*f(Tensor(ids)))
    command = build(tmp_path, "cc", "-std=c11", "-pedantic")
    assert call(tmp_path, command, [[ids]]) == expected
    assert ": 43 0 -128\n" in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert (tmp_path / "small.weights").stat().st_size < 364 * 64 * (bits + 0.5) / 8 + 2500

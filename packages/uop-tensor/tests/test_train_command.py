"""`uop train`, as a user meets it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from uop_ir.cli import main
from uop_tensor import nn
from uop_tensor.train.run import Run

MNIST = Path(__file__).resolve().parents[4] / "shared" / "data" / "mnist"


@pytest.fixture
def train(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(flags, status=0):
        try:
            found = main(["train", *flags.split()])
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status, err
        return json.loads(out) if "--json" in flags and not status else out + err

    return run


def save_bars(name, side=8):
    """Colour pictures whose class is the channel that is brightest."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=300)
    x = rng.integers(128, size=(300, side, side, 3)) + 100 * np.eye(3, dtype=int)[y][:, None, None]
    np.savez(name, x_train=x.astype(np.uint8), y_train=y, x_test=x[:260], y_test=y[:260, None])


def test_with_no_flags_it_learns_the_sample(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "uop_data.download", None)  # any download would fail
    assert "bundled" in train("--steps 2")
    results = train("--json")
    assert results["accuracy"] == pytest.approx(0.910, abs=0.004)
    assert len(results["losses"]) == 600 and results["ms_per_step"] > 0


@pytest.mark.skipif(not MNIST.is_dir(), reason="needs ../shared/data/mnist")
def test_it_reproduces_the_published_run(train, monkeypatch):
    monkeypatch.setenv("UOP_DATA_MIRROR", str(MNIST))
    results = train("--data mnist --json")
    assert results["losses"][0] == pytest.approx(2.3134, abs=1e-4)
    assert results["losses"][599] == pytest.approx(0.2162, abs=5e-3)
    assert results["accuracy"] == pytest.approx(0.9406, abs=0.0015)


@pytest.mark.parametrize("model", ["softmax", "cnn"])
def test_other_models_on_other_images(model, train):
    save_bars("bars.npz")
    flags = f"--model {model} --data bars.npz --steps 60 --batch-size 17 --json"
    assert train(flags)["accuracy"] == 1


def test_resuming_gives_the_same_file(train):
    whole = train("--steps 40 --seed 3 --lr 0.002 --save whole --json")
    train("--steps 25 --seed 3 --lr 0.002 --save parts")
    rest = train("--resume parts --steps 15 --save parts --json")
    assert (rest["losses"], rest["accuracy"]) == (whole["losses"][25:], whole["accuracy"])
    assert Path("parts").read_bytes() == Path("whole").read_bytes()
    assert train("--resume whole --steps 0 --json")["accuracy"] == whole["accuracy"]


@pytest.mark.parametrize(("step", "kept"), [(1, 0), (7, 7)], ids=["compiling", "training"])
def test_ctrl_c_leaves_a_checkpoint_that_resumes(step, kept, train, monkeypatch):
    train("--steps 20 --save whole")
    real = Run.step

    def interrupted(run, images):
        real(run, images)
        if len(run.losses) == step:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "step", interrupted)
        said = train("--steps 20 --save parts", status=130)
    assert f"interrupted at step {kept}; go on with --resume parts" in said
    assert len(train("--resume parts --save parts --json")["losses"]) == 20 - kept
    assert Path("parts").read_bytes() == Path("whole").read_bytes()


@pytest.mark.slow
def test_ctrl_c_from_a_terminal(tmp_path):
    command = [sys.executable, "-m", "uop_ir", "train", "--steps", "99999999", "--save", "file"]
    options = {"cwd": tmp_path, "env": os.environ | {"UOP_DEBUG": "1"}, "text": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as process:
        for _ in range(10):  # a line for each step
            process.stderr.readline()
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 130 and "Traceback" not in rest and "--resume file" in rest
    assert len(nn.load(tmp_path / "file")["losses"]) >= 9


def test_ctrl_c_does_not_wait_for_the_c_compiler(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text(  # the pool is compiled on another thread, which nothing waits for
        '#!/bin/sh\nsleep 1\ngrep -q uop_launch 0.c || touch "$0.started"\nexec sleep 600\n'
    )
    compiler.chmod(0o755)
    command = [sys.executable, "-m", "uop_ir", "train", "--save", tmp_path / "file"]
    options = {"env": os.environ | {"CC": str(compiler)}, "text": True, "start_new_session": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as process:
        try:
            while not (tmp_path / "cc.started").exists() and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=30)[1]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 130 and "Traceback" not in said and "--resume" in said
    assert len(nn.load(tmp_path / "file")["losses"]) == 0


# What the `uop` script does, with Ctrl-C pressed as one module is about to be imported.
INTERRUPTED_IMPORT = """
import signal, sys
class Press:
    def find_spec(name, *_):
        if name == sys.argv[1]:
            signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Press)
from uop_ir.cli import main
sys.exit(main(["train", "--steps", "0"]))
"""


@pytest.mark.parametrize("module", ["numpy", "datetime", "uop_ir.node", "uop_data", "tqdm"])
def test_ctrl_c_during_the_first_imports_is_quiet(module):
    command = [sys.executable, "-c", INTERRUPTED_IMPORT, module]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (130, "") and "Traceback" not in done.stderr


INTERRUPTED_FINALIZER = """
import signal, sys
from uop_ir.cli import main
from uop_tensor.train.run import Run
class Litter:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
def step(run, images, real=Run.step):
    if not run.losses:
        Litter()
    real(run, images)
Run.step = step
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main(["train"]))
"""


def test_ctrl_c_in_a_finalizer_is_not_lost():
    command = [sys.executable, "-c", INTERRUPTED_FINALIZER]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (130, "") and "Traceback" not in done.stderr


def test_a_loss_that_diverges_is_still_json(train):
    assert train("--lr 9e18 --steps 5 --json")["losses"][-1] is None


def test_plot(train):
    image = pytest.importorskip("matplotlib.image")
    train("--steps 60 --plot run.png")
    pixels = image.imread("run.png")[..., :3]
    curve, digits = np.split(pixels, 2, axis=1)
    assert (curve[..., 2] - curve[..., 0] > 0.3).sum() > 500 and (digits < 0.2).mean() > 0.01


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps -1", "0 or more"),
        ("--batch-size 0", "1 or more"),
        ("--batch-size 9000000000000000000", "at most"),
        ("--lr nan", "expected a number"),
        ("--model vgg", "softmax"),
        ("--data mnsit", "expected sample, mnist"),
        ("--data .", "no file named like train-images"),
        ("--data junk", "not an npz file"),
        ("--data tiny.npz --model cnn", "4 by 4 or more"),
        ("--data tiny.npz --save tiny.npz", "would overwrite"),
        ("--save nowhere/file", "nowhere is not a folder"),
        ("--save .", "name a file"),
        ("--plot run.txt", "must end in .png"),
        ("--plot run.png", "needs matplotlib"),
        ("--resume gone", "gone"),
        ("--resume junk", "not a safetensors file"),
        ("--resume foreign", "not written by `uop train --save`"),
        ("--resume mlp --model cnn", "has --model mlp"),
        ("--resume mlp --data tiny.npz", "is for images of (1, 28, 28)"),
    ],
)
def test_a_mistake_is_named_before_any_training(flags, message, train, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delattr(Run, "step")
    Path("junk").write_text("hello")
    save_bars("tiny.npz", side=2)
    nn.save({"w": np.zeros(1)}, "foreign")
    if "--resume mlp" in flags:
        train("--steps 0 --save mlp")
    assert message in train(flags, status=2)

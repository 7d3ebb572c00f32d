"""`uop export` on the CNN: all of MNIST's test set, both compilers, and aarch64 under qemu."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from exported import ARM, build, call, weights_of

import uop_ir
from uop_data import load_images
from uop_ir.cli import main
from uop_tensor import Tensor, nn
from uop_tensor.train.run import Checkpoint, Run

MNIST = Path(__file__).resolve().parents[2] / "shared" / "data" / "mnist"
RESULT = np.dtype([("logits", "f4", 10), ("label", "i4")])

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "cnn.safetensors"
    assert main(f"train --model cnn --steps 100 --batch-size 32 --save {path}".split()) == 0
    return path


def restored(checkpoint):
    start = Checkpoint.load(checkpoint)
    return Run(start.recipe, start)


def export(checkpoint, folder, flags=""):
    assert main(["export", str(checkpoint), "-o", str(folder), *flags.split()]) == 0


def floats(pixels):
    return pixels / np.float32(255)


def test_the_same_ten_thousand_predictions(checkpoint, tmp_path):
    if not MNIST.is_dir():
        pytest.skip("needs ../shared/data/mnist")
    test = load_images(str(MNIST))[1]
    expected = restored(checkpoint).logits(test)
    assert len(expected) == 10_000 and (expected.argmax(1) == test.labels).mean() > 0.9
    export(checkpoint, tmp_path)
    for compiler in ("gcc", "clang"):
        command = build(tmp_path, compiler)
        found = np.frombuffer(call(tmp_path, command, [[floats(test.pixels)]]), RESULT)
        np.testing.assert_array_equal(found["label"], expected.argmax(1))
        np.testing.assert_allclose(found["logits"], expected, atol=1e-4)
        assert "out_classes i32 (1): 7" in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.mark.parametrize("target", ["c11", "neon"])
def test_exact_inference_has_the_same_bits_on_aarch64(checkpoint, tmp_path, target):
    images = floats(load_images("sample")[1].pixels[:4])
    with uop_ir.options(numerics="exact"):
        expected = restored(checkpoint).model(Tensor(images)).numpy()
    export(checkpoint, tmp_path, f"--numerics exact --target {target}")
    for compiler in (["gcc", "-march=native"], ["clang", "-march=native"], [ARM]):
        found = np.frombuffer(call(tmp_path, build(tmp_path, *compiler), [[images]]), RESULT)
        assert found["logits"].tobytes() == expected.tobytes(), compiler


def test_fast_neon_code_agrees_within_rounding(checkpoint, tmp_path):
    images = floats(load_images("sample")[1].pixels[:4])
    export(checkpoint, tmp_path, "--target neon --threads 2 --embed")
    found = np.frombuffer(call(tmp_path, build(tmp_path, ARM), [[images]]), RESULT)
    expected = restored(checkpoint).model(Tensor(images)).numpy()
    np.testing.assert_allclose(found["logits"], expected, atol=1e-4)
    code = subprocess.check_output([ARM, "-O2", "-S", "cnn.c", "-o-"], cwd=tmp_path, text=True)
    assert any("fmla" in line and ".4s" in line for line in code.splitlines())


@pytest.mark.parametrize(("target", "native", "n"), [("c11", "gcc", 1), ("neon", "clang", 2)])
def test_fifty_exact_steps_have_the_same_bits_on_aarch64(checkpoint, tmp_path, target, native, n):
    train, training = load_images("sample")[0], restored(checkpoint)
    batches = [(floats(train.pixels[r]), train.labels[r]) for r in np.arange(50 * n).reshape(50, n)]
    with uop_ir.options(numerics="exact"):
        losses = [training.update(*map(Tensor, batch)).numpy() for batch in batches]
    export(checkpoint, tmp_path, f"--train --batch-size {n} --numerics exact --target {target}")
    for compiler in (native, ARM):
        found = call(tmp_path, build(tmp_path, compiler), batches, "-s", compiler)
        assert found == np.array(losses).tobytes(), compiler
    assert (tmp_path / ARM).read_bytes() == (tmp_path / native).read_bytes()
    after = weights_of(tmp_path, "cnn", ARM)
    assert set(after["opt_steps"]) == {150}
    for name, tensor in nn.state_dict(training.model).items():
        assert after[f"model_{name.replace('.', '_')}"].tobytes() == tensor.numpy().tobytes()


@pytest.mark.parametrize("flags", ["--batch-size 0", "--target z80", "--name 1st", "--threads 0"])
def test_a_bad_flag_gets_one_message(checkpoint, tmp_path, capsys, flags):
    assert main(["export", str(checkpoint), "-o", str(tmp_path / "out"), *flags.split()]) == 2
    assert capsys.readouterr().err.count("\n") == 1 and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        ("--target neon --threads 2", "cc -O2 *.c -lm -pthread"),
        ("--target avx2", "cc -O2 -march=native *.c -lm"),
    ],
)
def test_the_build_command_suits_the_flags(checkpoint, tmp_path, capsys, flags, command):
    assert main(["export", str(checkpoint), "-o", str(tmp_path), *flags.split()]) == 0
    assert capsys.readouterr().out.endswith(f"build there with: {command}\n")

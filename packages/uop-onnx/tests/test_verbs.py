"""`uop run`, `bench`, `explain` and `export`, on an `.onnx` file."""

import subprocess

import numpy as np
import onnx
import pytest
from onnx_models import network, normal, proto

import uop_onnx
from uop_ir import cli


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "net.onnx")
    np.save("x.npy", normal(3, 2, 2))
    np.savez("x.npz", x=normal(3, 2, 2))


def uop(line):
    return cli.main(line.split())


@pytest.mark.parametrize("inputs", ["x.npy", "x=x.npy", "x.npz", "--input x.npz"])
def test_run_reads_and_writes_numpys_files(inputs, capsys):
    assert uop(f"run net.onnx -o y.npz {inputs}") == 0
    logits = uop_onnx.load("net.onnx")(normal(3, 2, 2)).logits.numpy()
    np.testing.assert_array_equal(np.load("y.npz")["logits"], logits)
    assert f"output logits: f32 (3, 3) = {logits[0, 0]:g} " in capsys.readouterr().out


def test_random_inputs_follow_the_seed(capsys):
    printed = []
    for flags in ("--size batch=3", "--size x=3,2,2", "--size batch=3 --seed 1"):
        assert uop(f"run {flags} net.onnx") == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] != printed[2] and "input  x: f32 (3, 2, 2)" in printed[0]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run absent.onnx", "absent.onnx: No such file"),
        ("run net.onnx y=x.npy", "no input 'y'; it takes x"),
        ("run net.onnx x.npy x.npy", "no input left for x.npy"),
        ("run net.onnx x.npy x.npz", "'x' is given twice"),
        ("run net.onnx net.onnx", "not a whole .npy or .npz file"),
        ("run net.onnx --size rows=2", "no size or input 'rows'"),
        ("run net.onnx --size batch=-2", "--size takes NAME=N"),
        ("run net.onnx --size x=2,2", "has shape (2, 2)"),
        ("run net.onnx -o y.npy", "must end in .npz"),
        ("bench net.onnx --repeats 0", "1 or more"),
        ("explain net.onnx -o net.onnx", "would replace net.onnx"),
        ("explain net.onnx x=x.npy -o x.npy", "would replace x.npy"),
        ("run net.onnx x.npz -o x.npz", "would replace x.npz"),
        ("run net.onnx x.npy --size batch=5", "which have batch=3"),
        ("run net.onnx x.npy --size x=5,2,2", "which have x=3,2,2"),
        ("export net.onnx -o out --vary rows=4", "no size 'rows'"),
        ("export net.onnx x.npy -o out --vary batch=2", "batch is [3]"),
        ("simplify net.onnx", "try one of bench, explain, export, run"),
    ],
)
def test_a_mistake_gets_one_line(line, words, capsys):
    assert uop(line) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert words in message


def test_a_scripts_own_argument_is_not_the_model(tmp_path):
    lines = "import sys, uop_onnx", "uop_onnx.load(sys.argv[1])([[[1.0] * 2] * 2])[0].numpy()"
    (tmp_path / "script.py").write_text("\n".join(lines))
    assert uop("explain -o page.html script.py --args net.onnx") == 0
    assert "script.py" in (tmp_path / "page.html").read_text()


def test_bench_and_explain(capsys, tmp_path):
    assert uop("bench net.onnx x.npy --repeats 2") == 0
    printed = capsys.readouterr().out
    assert "\ntotal " in printed and "kernels, best of 2\na call takes" in printed
    assert uop("explain net.onnx x.npy") == 0
    assert "tanh" in (tmp_path / "net.html").read_text()


def built_and_run(folder):
    subprocess.run("cc -O2 *.c -lm", shell=True, cwd=folder, check=True)
    return subprocess.run("./a.out", cwd=folder, capture_output=True, text=True)


def test_export_builds_alone_and_checks_itself(tmp_path):
    assert uop("export net.onnx x.npy -o out") == 0
    assert "const float *in_x" in (tmp_path / "out/model.h").read_text()
    result = built_and_run("out")
    assert "out_logits f32 (3, 3)" in result.stdout and "ok: the results match" in result.stdout
    weights = tmp_path / "out/model.weights"
    weights.write_bytes(weights.read_bytes()[:8] + bytes(8) + weights.read_bytes()[16:])
    result = subprocess.run("./a.out", cwd="out", capture_output=True, text=True)
    assert result.returncode == 1 and "but model.outputs has" in result.stderr


def test_an_exported_size_may_vary(tmp_path):
    assert uop("export net.onnx -o out --vary batch=2:6") == 0
    assert "ok: the results match" in built_and_run("out").stdout
    (tmp_path / "three").write_bytes(np.int64(3).tobytes() + normal(3, 2, 2).tobytes())
    subprocess.run(["./a.out", "-i", "../three", "-o", "../results"], cwd="out", check=True)
    expected = [x.numpy().ravel() for x in uop_onnx.load("net.onnx")(normal(3, 2, 2))]
    np.testing.assert_allclose(np.fromfile("results", "f"), np.concatenate(expected), atol=1e-5)


def test_a_model_that_draws_and_quantises_is_exported(tmp_path):
    text = """(float[40] x) => (uint8[40] q) {
        noise = RandomNormalLike(x) y = Add(x, noise) q, scale, zero = DynamicQuantizeLinear(y) }"""
    onnx.save(proto(text), "noisy.onnx")
    assert uop("export noisy.onnx -o out") == 0
    assert "exact numerics" in (tmp_path / "out/model.h").read_text()
    assert "ok: the results match" in built_and_run("out").stdout


def test_a_shape_that_depends_on_data_is_not_exported(capsys):
    onnx.save(proto("(float[4] x) => (y) { [find] y = NonZero(x) }"), "find.onnx")
    assert uop("export find.onnx -o out") == 2
    assert "cannot be exported: node 'find' (NonZero) needs" in capsys.readouterr().err


def test_arrays_with_no_names_are_taken_in_order_and_a_new_folder_is_made():
    onnx.save(proto("(float[n] b, float[n] a) => (float[n] y) { y = Sub(b, a) }"), "sub.onnx")
    np.savez("two.npz", np.float32([5, 7]), np.float32([1, 2]))
    assert uop("run sub.onnx two.npz -o new/y.npy") == 0
    assert np.load("new/y.npy").tolist() == [4, 5]
    assert uop("run sub.onnx --size b=3 -o new/y.npy") == 0  # and `a` has that size too
    assert np.load("new/y.npy").shape == (3,)


def test_export_spares_the_models_external_data(capsys):
    apart = {"save_as_external_data": True, "location": "model.weights", "size_threshold": 0}
    onnx.save(network(), "apart.onnx", **apart)
    assert uop("export apart.onnx -o .") != 0
    assert "would replace model.weights" in capsys.readouterr().err

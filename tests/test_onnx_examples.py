"""The two ONNX examples, on the real all-MiniLM-L6-v2."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

from uop_tensor import Tensor, nn, no_grad

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[1] / "examples")


def test_embeddings_are_those_of_onnx_runtime():
    example = importlib.import_module("onnx_embed")
    embedder = example.Embedder()
    ids, mask = embedder.tokens(example.TEXTS)
    session = onnxruntime.InferenceSession(example.model_file(example.NAME, "onnx/model.onnx"))
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    sums = (session.run(None, feeds)[0] * mask[..., None]).sum(1)
    with no_grad():
        vectors = embedder(Tensor(ids), Tensor(mask)).numpy()
    np.testing.assert_allclose(vectors, sums / np.linalg.norm(sums, axis=1)[:, None], atol=1e-5)
    assert (vectors[1:] @ vectors[0]).argmax() == 0


def test_fine_tuning_learns_negation(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["onnx_finetune", "--save", str(tmp_path / "w.safetensors")])
    Tensor.manual_seed(0)
    importlib.import_module("onnx_finetune").main()
    assert int(capsys.readouterr().out.split()[-1].rstrip("%")) >= 85
    assert len(nn.load(tmp_path / "w.safetensors")) > 100

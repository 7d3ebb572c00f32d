"""The pretrained examples on tiny models: they implement what a folder asks for, or refuse it."""

import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from uop_ir.driver import compiled
from uop_tensor import Tensor, nn

TABLE = np.random.default_rng(4).standard_normal((3, 2)).astype(np.float32)
VALUE_BIAS = "layers.0.self_attn.v_proj.bias"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[1] / "examples")


def llama(folder, settings, tensors, sharded=False):
    """One layer with one head of width 2, no MLP, and the identity for every other matrix."""
    eye = np.eye(2, dtype=np.float32)
    weights = {"embed_tokens.weight": TABLE}
    weights |= {f"layers.0.self_attn.{k}_proj.weight": eye for k in "qkvo"}
    weights |= {f"layers.0.mlp.{k}_proj.weight": eye * 0 for k in ("gate", "up", "down")}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"{name}.weight"] = np.ones(2, np.float32)
    config = {"model_type": "llama", "hidden_size": 2, "num_hidden_layers": 1, "rms_norm_eps": 0.0}
    config |= {"num_attention_heads": 1, "rope_theta": 10000.0, "max_position_embeddings": 8}
    (folder / "config.json").write_text(json.dumps(config | settings))
    nn.save(weights | tensors, folder / ("shard" if sharded else "model.safetensors"))
    if sharded:
        index = {"weight_map": dict.fromkeys(weights, "shard")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return importlib.import_module("smollm2").SmolLM2(str(folder))


@pytest.mark.parametrize(("bias", "stretch"), [(None, 1), ([1, -2], 1), (None, 4)])
def test_the_llama_example_uses_biases_stretched_positions_and_shards(tmp_path, bias, stretch):
    scaling = {"type": "linear", "factor": stretch} if stretch > 1 else None
    tensors = {VALUE_BIAS: np.float32(bias)} if bias else {}
    model = llama(tmp_path, {"rope_scaling": scaling}, tensors, sharded=stretch > 1)
    h = TABLE / np.sqrt((TABLE**2).mean(1, keepdims=True))
    turned = (h[:, 0] + 1j * h[:, 1]) * np.exp(1j * np.arange(3) / stretch)
    shares = np.tril(np.exp(np.outer(turned, turned.conj()).real / 2**0.5))
    want = TABLE + shares / shares.sum(1, keepdims=True) @ (h + (bias or 0))
    hidden = model(Tensor([0, 1, 2]), Tensor(0), model.new_caches(3))
    np.testing.assert_allclose(hidden.numpy(), want, atol=1e-4)


def test_a_generator_keeps_its_cache_and_reads_each_prompt_in_one_pass(tmp_path, monkeypatch):
    pretrained = importlib.import_module("pretrained")
    monkeypatch.setattr(pretrained, "SMALLEST_CACHE", 128)
    head = {"lm_head.weight": TABLE[::-1] * np.float32([1, -1])}
    model = llama(tmp_path, {"max_position_embeddings": 200}, head)
    generator, text, runs = pretrained.Generator(model, 128), [], []
    monkeypatch.setattr(compiled, "OBSERVERS", [lambda program, _: runs.append(program)])
    for length in (2, 5, 17, 30, 45):  # The caches grow for the last.
        prompt = np.random.default_rng(length).integers(3, size=length).tolist()
        text += prompt + list(generator(prompt, 3))
    assert len(runs) == 5 * 3 and len(set(runs[:12])) == 2 and generator.room == 200
    whole = model.new_caches(len(text) - 1)
    assert model.logits(model(Tensor(text[:-1]), Tensor(0), whole))[-1].argmax().item() == text[-1]
    kept = generator.caches[0].keys[:, : len(text) - 1]
    np.testing.assert_allclose(kept.numpy(), whole[0].keys.numpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"model_type": "gemma"}, {}, "gemma"),
        ({"hidden_act": "gelu"}, {}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "llama3"}}, {}, "llama3"),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "yarn"),
        ({"use_sliding_window": True}, {}, "use_sliding_window"),
        ({"tie_word_embeddings": False}, {}, "lacks lm_head.weight"),
        ({}, {"layers.0.self_attn.q_norm.weight": TABLE}, "does not implement layers.0"),
    ],
)
def test_the_llama_example_refuses_the_rest(tmp_path, settings, tensors, message):
    with pytest.raises(SystemExit, match=message):
        llama(tmp_path, settings, tensors)


@pytest.mark.parametrize(
    ("example", "kind", "settings"),
    [
        ("gpt2", "GPT2", {"activation_function": "relu"}),
        ("gpt2", "GPT2", {"scale_attn_by_inverse_layer_idx": True}),
        ("resnet18", "ResNet18", {"architecture": "resnet18d"}),
    ],
)
def test_the_other_examples_refuse_a_config_too(tmp_path, example, kind, settings):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(SystemExit, match=next(iter(settings))):
        getattr(importlib.import_module(example), kind)(str(tmp_path))


def test_a_cut_download_is_one_line(monkeypatch):
    """The hub's client raises httpx's errors, which are no `OSError`."""
    hub = mock.Mock(**{"hf_hub_download.side_effect": Exception("peer closed\nthe connection")})
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    with pytest.raises(SystemExit, match=r"^error: .* downloaded: peer closed the connection$"):
        importlib.import_module("pretrained").model_weights("some/model")

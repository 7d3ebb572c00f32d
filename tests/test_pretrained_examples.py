"""The pretrained examples against transformers and PyTorch, on the real weights."""

import importlib
import io
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import uop_ir
from uop_tensor import Tensor, no_grad

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
PROMPT = "The three laws of thermodynamics, in plain words, are"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def check_logits(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)
    return float(np.abs(got - want).max())


def run_script(name, *args, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize(("name", "kind"), [("gpt2", "GPT2"), ("smollm2", "SmolLM2")])
def test_language_model(name, kind, monkeypatch, capsys, record_property):
    transformers = pytest.importorskip("transformers")
    example, pretrained = importlib.import_module(name), importlib.import_module("pretrained")
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.NAME)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(example.NAME, dtype=torch.float32)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    ids = prompt.input_ids[0].tolist()
    with torch.no_grad():
        want_logits = theirs(**prompt).logits[0].numpy()
        want = theirs.generate(**prompt, max_new_tokens=32, do_sample=False)[0].tolist()
    assert len(want) == len(ids) + 32
    del theirs

    ours = getattr(example, kind)()
    with no_grad():
        logits = ours.logits(ours(Tensor(ids), Tensor(0), ours.new_caches(len(ids)))).numpy()
    record_property("logit_error", check_logits(logits, want_logits))

    with monkeypatch.context() as patch:
        tokens = pretrained.generate(ours, ids, 32)
        first = next(tokens), next(tokens)  # one plan reads the prompt, and another each token
        patch.setattr(uop_ir, "compile", lambda *_, **__: pytest.fail("compiled again"))
        assert [*ids, *first, *tokens] == want

    flags = ["--prompt", PROMPT, "--tokens", 32, "--temperature", 0]
    run_script(name, *flags, *(["--raw"] if name == "smollm2" else []), monkeypatch=monkeypatch)
    assert capsys.readouterr().out == tokenizer.decode(want) + "\n"


def test_a_conversation_agrees_with_transformers(monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    name = importlib.import_module("smollm2").NAME
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    lines, messages = ["Hello! My name is Ada.", "Name three planets.", "Who am I?"], []
    for line in lines:
        messages.append({"role": "user", "content": line})
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer(text, return_tensors="pt")
        ids = theirs.generate(**prompt, max_new_tokens=16, do_sample=False)[0]
        answer = tokenizer.decode(ids[prompt.input_ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    run_script("smollm2", "--chat", "--tokens", 16, "--temperature", 0, monkeypatch=monkeypatch)
    assert capsys.readouterr().out == "".join(f"{said['content']}\n" for said in messages[1::2])


def torch_resnet18(weights, x):
    functional = torch.nn.functional

    def unit(x, conv, norm, stride):
        w = weights[f"{conv}.weight"]
        stats = (weights[f"{norm}.{k}"] for k in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(
            functional.conv2d(x, w, None, stride, w.shape[-1] // 2), *stats
        )

    x = functional.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{i}.{j}" for i in (1, 2, 3, 4) for j in (0, 1)):
        halves = f"{block}.downsample.0.weight" in weights
        y = unit(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1).relu()
        x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = (x + unit(y, f"{block}.conv2", f"{block}.bn2", 1)).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def test_resnet18(tmp_path, monkeypatch, capsys, record_property):
    from PIL import Image
    from safetensors.torch import load_file

    example, pretrained = importlib.import_module("resnet18"), importlib.import_module("pretrained")
    noise = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((400, 300)).save(tmp_path / "picture.png")
    config = pretrained.model_config(example.NAME)["pretrained_cfg"]
    x = example.prepare(tmp_path / "picture.png", config)
    file = pretrained.model_file(example.NAME, "model.safetensors")
    want = torch_resnet18(load_file(file), torch.tensor(x.numpy()))[0].numpy()
    with no_grad():
        got = example.ResNet18(file.parent)(x)[0].numpy()
    record_property("logit_error", check_logits(got, want))
    run_script("resnet18", tmp_path / "picture.png", monkeypatch=monkeypatch)
    lines = [line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines()]
    assert [int(index) for _, index, _ in lines] == np.argsort(-want)[:5].tolist()

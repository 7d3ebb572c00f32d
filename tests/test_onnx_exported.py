"""Models from both of PyTorch's exporters give PyTorch's results, at sizes it did not export."""

import warnings

import numpy as np
import pytest

uop_onnx = pytest.importorskip("uop_onnx")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.torch
nn = torch.nn

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"intermediate_size": 48}
TEXT = SMALL | {"vocab_size": 50}
# The newer exporter fails on PyTorch's fused attention when that is given a learned bias.
PLAIN = {"attn_implementation": "eager"}


class Call(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def hub(kind, call=lambda x, model: model(x)[0], **settings):
    def build():
        config = getattr(transformers, f"{kind}Config")(**settings)
        return Call(call, getattr(transformers, f"{kind}Model")(config))

    return build


def masked(ids, model):
    return model(ids, attention_mask=(ids != 3).long())[0]


def translated(x, model):
    ids = (x.flatten(1)[:, :4].abs() * 7).long() % 50
    mask = torch.ones_like(ids)  # with none, Whisper uses an op that TorchScript cannot export
    return model(x, decoder_input_ids=ids, decoder_attention_mask=mask, use_cache=False)[0]


def unet(x, down, norm, up, last):
    y = up(nn.functional.silu(norm(down(nn.functional.pad(x, (1, 1, 1, 1), "reflect")))))
    y = nn.functional.interpolate(y, scale_factor=0.5, mode="bicubic")
    y = nn.functional.interpolate(
        nn.functional.avg_pool2d(y, 3, 2, ceil_mode=True), x.shape[2:], mode="bilinear"
    )
    return nn.functional.pixel_shuffle(last(torch.cat([y, x], 1)), 2)


def spectrum(x, layer):
    parts = torch.stft(x, 160, 40, window=torch.hann_window(160), return_complex=False)
    return layer(parts.square().sum(-1).add(1).log())


def ids(batch, n):
    return torch.randint(4, 50, (batch, n)).index_fill(1, torch.tensor(n - 1), 3)


def image(batch, n):
    return torch.randn(batch, 3, 32, 32)


def steps(batch, n):
    return torch.randn(batch, n, 6)


def sound(batch, n):
    return torch.randn(batch, 100 * n)


WHISPER = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "vocab_size": 50}
WHISPER |= {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
WHISPER |= dict.fromkeys(
    ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0
)

# How to build each, its input for a batch and a length, and whether that length may change.
MODELS = {
    "bert": (hub("Bert", masked, **TEXT), ids, True),
    "gpt2": (
        hub("GPT2", masked, **TEXT, use_cache=False, bos_token_id=0, eos_token_id=0),
        ids,
        True,
    ),
    "llama": (hub("Llama", masked, **TEXT, num_key_value_heads=2, use_cache=False), ids, True),
    "t5": (
        hub("T5", translated, vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=1, **PLAIN),
        ids,
        True,
    ),
    "convnext": (hub("ConvNext", hidden_sizes=[8, 16], depths=[1, 1], num_stages=2), image, False),
    "swin": (
        hub(
            "Swin",
            image_size=32,
            embed_dim=8,
            depths=[2, 1],
            num_heads=[2, 2],
            window_size=4,
            **PLAIN,
        ),
        image,
        False,
    ),
    "segformer": (hub("Segformer", hidden_sizes=[8, 8, 10, 16], depths=[1] * 4), image, False),
    "unet": (
        lambda: Call(
            unet,
            nn.Conv2d(3, 8, 3, 2),
            nn.GroupNorm(2, 8),
            nn.ConvTranspose2d(8, 5, 4, 2, 1),
            nn.Conv2d(8, 8, 1),
        ),
        image,
        False,
    ),
    "whisper": (
        hub("Whisper", translated, **WHISPER),
        lambda batch, n: torch.randn(batch, 8, 20),
        False,
    ),
    "wav2vec2": (
        hub(
            "Wav2Vec2",
            **SMALL,
            conv_dim=[8, 8],
            conv_stride=[5, 4],
            conv_kernel=[10, 4],
            num_conv_pos_embeddings=8,
        ),
        sound,
        True,
    ),
    "stft": (lambda: Call(spectrum, nn.Conv1d(81, 4, 3)), sound, True),
    "lstm": (
        lambda: Call(lambda x, f: f(x)[0], nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True)),
        steps,
        True,
    ),
    "gru": (lambda: Call(lambda x, f: f(x)[1], nn.GRU(6, 8, 2, batch_first=True)), steps, True),
}


def export(name, dynamo, path):
    build, example, stretches = MODELS[name]
    torch.manual_seed(0)
    model, axes = build().eval(), dict(enumerate(["batch", "length"][: 1 + stretches]))
    if dynamo:
        pytest.importorskip("onnxscript")
        # This exporter fixes the length of a recurrent layer's input.
        sizes = {"dynamic_shapes": [{k: torch.export.Dim.AUTO for k in axes}], "verbose": False}
    else:
        sizes = {"dynamic_axes": {"x": axes}, "input_names": ["x"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (example(2, 7),), path, dynamo=dynamo, **sizes)
    return model


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", MODELS)
def test_an_exported_model_agrees_with_pytorch(name, dynamo, tmp_path):
    theirs, ours = export(name, dynamo, tmp_path / "m.onnx"), uop_onnx.load(tmp_path / "m.onnx")
    declared = ours.inputs[0].shape
    for batch, length in ((2, 7), (3, 9)):
        x = MODELS[name][1](
            *(
                n if isinstance(d, str) else e
                for n, d, e in zip((batch, length), declared, (2, 7), strict=False)
            )
        )
        expected = theirs(x).detach().numpy()
        tolerance = 2e-5 * np.abs(expected).max()
        np.testing.assert_allclose(ours(x.numpy()).numpy(), expected, rtol=0, atol=tolerance)

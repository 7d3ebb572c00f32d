"""Ask SmolLM2-135M-Instruct: python examples/smollm2.py --prompt "What is a compiler?" """

import numpy as np
from pretrained import Cache, model_config, model_file, text_arguments, write

from uop_tensor import Tensor, nn

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


def rotate(x, cos, sin):
    """RoPE: turn each pair (i, i + width / 2) by an angle that grows with the position."""
    first, second = x.chunk(2, -1)
    return Tensor.cat([first * cos - second * sin, second * cos + first * sin], -1)


class SmolLM2:
    """A Llama: RMS norm, grouped-query attention, RoPE and a gated MLP.

    The weights stay bf16 and are widened inside each product: half the memory, and half the
    traffic, with all arithmetic in f32.
    """

    def __init__(self, name=NAME):
        self.config = config = model_config(name)
        stored = nn.load(model_file(name, "model.safetensors"))
        self.weights = {key.removeprefix("model."): value for key, value in stored.items()}
        self.context = config["max_position_embeddings"]
        self.width = config["hidden_size"] // config["num_attention_heads"]
        theta = config.get("rope_parameters", config)["rope_theta"]
        self.frequencies = Tensor(theta ** (-np.arange(0, self.width, 2) / self.width))

    def new_caches(self, length):
        heads, layers = self.config["num_key_value_heads"], self.config["num_hidden_layers"]
        return [Cache(heads, length, self.width) for _ in range(layers)]

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T.float()

    def norm(self, name, x):
        return x.rms_norm(self.weights[f"{name}.weight"].float(), self.config["rms_norm_eps"])

    def __call__(self, ids, start, caches):
        """The last hidden state of each token of `ids`, the first being at position `start`."""
        angles = (start + Tensor.arange(len(ids))).reshape(-1, 1, 1) * self.frequencies
        cos, sin = angles.cos().contiguous(), angles.sin().contiguous()
        x = self.weights["embed_tokens.weight"].embedding(ids).float()
        for i, cache in enumerate(caches):
            attention, mlp = f"layers.{i}.self_attn", f"layers.{i}.mlp"
            h = self.norm(f"layers.{i}.input_layernorm", x)
            q, k, v = (
                self.linear(f"{attention}.{part}_proj", h).reshape(len(ids), -1, self.width)
                for part in "qkv"
            )
            heads = cache.attend(rotate(q, cos, sin), rotate(k, cos, sin), v, start)
            x = x + self.linear(f"{attention}.o_proj", heads)
            h = self.norm(f"layers.{i}.post_attention_layernorm", x)
            gated = self.linear(f"{mlp}.gate_proj", h).silu() * self.linear(f"{mlp}.up_proj", h)
            x = x + self.linear(f"{mlp}.down_proj", gated)
        return x

    def logits(self, x):
        head = "lm_head" if "lm_head.weight" in self.weights else "embed_tokens"
        return self.linear(head, self.norm("norm", x))


if __name__ == "__main__":
    parser = text_arguments(__doc__, NAME, "What is a compiler?")
    parser.add_argument("--raw", action="store_true", help="continue the prompt; do not answer it")
    args = parser.parse_args()
    prompt = args.prompt if args.raw else CHAT.format(args.prompt)
    write(SmolLM2(args.model), args, prompt, echo=args.raw)

"""Continue a text with GPT-2: python examples/gpt2.py --prompt "Once upon a time" --tokens 32"""

from pretrained import Cache, model_config, model_file, text_arguments, write

from uop_tensor import nn

NAME = "openai-community/gpt2"


class GPT2:
    """The weights keep the names and the layout that they have in the file."""

    def __init__(self, name=NAME):
        self.config = model_config(name)
        stored = nn.load(model_file(name, "model.safetensors"))
        self.weights = {key.removeprefix("transformer."): value for key, value in stored.items()}
        self.context, self.heads = self.config["n_positions"], self.config["n_head"]

    def new_caches(self, length):
        width = self.config["n_embd"] // self.heads
        return [Cache(self.heads, length, width) for _ in range(self.config["n_layer"])]

    def linear(self, name, x):
        return x.linear(self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def norm(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return x.layer_norm(weight, bias, self.config["layer_norm_epsilon"])

    def __call__(self, ids, start, caches):
        """The last hidden state of each token of `ids`, the first being at position `start`."""
        positions = self.weights["wpe.weight"].narrow(0, start, len(ids))
        x = self.weights["wte.weight"].embedding(ids).float() + positions
        for i, cache in enumerate(caches):
            qkv = self.linear(f"h.{i}.attn.c_attn", self.norm(f"h.{i}.ln_1", x))
            q, k, v = qkv.reshape(len(ids), 3 * self.heads, -1).chunk(3, 1)
            x = x + self.linear(f"h.{i}.attn.c_proj", cache.attend(q, k, v, start))
            hidden = self.linear(f"h.{i}.mlp.c_fc", self.norm(f"h.{i}.ln_2", x)).gelu()
            x = x + self.linear(f"h.{i}.mlp.c_proj", hidden)
        return x

    def logits(self, x):
        return self.norm("ln_f", x) @ self.weights["wte.weight"].T


if __name__ == "__main__":
    args = text_arguments(__doc__, NAME, "The meaning of life is").parse_args()
    write(GPT2(args.model), args, args.prompt, echo=True)

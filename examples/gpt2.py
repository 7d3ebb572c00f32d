"""Continue a text with GPT-2: python examples/gpt2.py --prompt "Once upon a time" --tokens 32"""

from pretrained import (
    Cache,
    check_config,
    check_weights,
    model_config,
    model_weights,
    start_writing,
    text_arguments,
    write,
)

NAME = "openai-community/gpt2"
PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


class GPT2:
    """The weights keep the names and the layout that they have in the file."""

    def __init__(self, name=NAME):
        self.config = model_config(name)
        check_config(
            self.config,
            model_type=["gpt2"],
            activation_function=["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
            scale_attn_weights=[True],
            scale_attn_by_inverse_layer_idx=[False],
            add_cross_attention=[False],
        )
        self.weights = model_weights(name, "transformer.")
        self.head = "wte" if self.config.get("tie_word_embeddings", True) else "lm_head"
        blocks = [f"h.{i}" for i in range(self.config["n_layer"])]
        layers = ["ln_f", *(f"{block}.{part}" for block in blocks for part in PARTS)]
        needed = [f"{layer}.weight" for layer in (*layers, "wte", "wpe", self.head)]
        needed += [f"{layer}.bias" for layer in layers]
        masks = [f"{block}.attn.{mask}" for block in blocks for mask in ("bias", "masked_bias")]
        check_weights(self.weights, needed, allowed=["lm_head.weight", *masks])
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
        return self.norm("ln_f", x) @ self.weights[f"{self.head}.weight"].T


if __name__ == "__main__":
    args = text_arguments(__doc__, NAME, "The meaning of life is").parse_args()
    model, tokenizer = GPT2(args.model), start_writing(args)
    write(model, args, tokenizer, tokenizer.encode(args.prompt).ids, echo=args.prompt)

"""Ask SmolLM2-135M-Instruct a question, or with --chat, hold a conversation with it.

python examples/smollm2.py --prompt "What is a compiler?"
"""

import contextlib
import itertools
import sys
from functools import partial

import numpy as np
from pretrained import (
    Cache,
    Generator,
    check_config,
    check_weights,
    model_config,
    model_weights,
    print_tokens,
    start_writing,
    text_arguments,
    write,
)

from uop_tensor import Tensor, nn

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
QUESTION = "What is a compiler?"
CHAT_ROOM = 2048  # positions. A longer conversation doubles its caches, and compiles for that.
PROJECTIONS = [f"self_attn.{part}_proj" for part in "qkvo"]
PROJECTIONS += [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
NORMS = ["input_layernorm", "post_attention_layernorm"]
# The bits for a projection, and for the table of tokens, which loses too much in four.
BITS = {"bf16": None, "int8": (8, 8), "int4": (4, 8)}


def quantized(kind, name, tensor):
    """What to keep of a tensor that has just been read."""
    if not BITS[kind] or tensor.ndim != 2:
        return tensor
    return nn.Quantized(tensor, BITS[kind]["_proj" not in name])


def frequencies(config, width):
    """The angle by which RoPE turns each pair, from one position to the next."""
    rope = config | (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    check_config(rope, rope_type=["default", "linear"], partial_rotary_factor=[1.0])
    stretch = rope["factor"] if rope["rope_type"] == "linear" else 1
    return Tensor(rope.get("rope_theta", 10000.0) ** (-np.arange(0, width, 2) / width) / stretch)


def rotate(x, cos, sin):
    """RoPE: turn each pair (i, i + width / 2) by an angle that grows with the position."""
    first, second = x.chunk(2, -1)
    return Tensor.cat([first * cos - second * sin, second * cos + first * sin], -1)


class SmolLM2:
    """A Llama: RMS norm, grouped-query attention, RoPE and a gated MLP.

    The weights stay in 16, 8 or 4 bits and are widened inside each product. That saves memory and
    traffic, and all arithmetic is in f32.
    """

    def __init__(self, name=NAME, weights="bf16"):
        self.config = config = model_config(name)
        check_config(
            config,
            model_type=["llama", "qwen2"],
            hidden_act=["silu", "swish"],
            use_sliding_window=[False],
            rope_interleaved=[False],
            quantization_config=[None],
        )
        self.context = config["max_position_embeddings"]
        self.width = (
            config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        )
        self.frequencies = frequencies(config, self.width)
        self.weights = model_weights(name, "model.", partial(quantized, weights))
        tied = config.get("tie_word_embeddings", True) and "lm_head.weight" not in self.weights
        self.head = "embed_tokens" if tied else "lm_head"
        blocks = [f"layers.{i}" for i in range(config["num_hidden_layers"])]
        layers = [f"{block}.{part}" for block in blocks for part in PROJECTIONS + NORMS]
        needed = [f"{layer}.weight" for layer in (*layers, "embed_tokens", "norm", self.head)]
        optional = [f"{part}.bias" for part in PROJECTIONS] + ["self_attn.rotary_emb.inv_freq"]
        check_weights(self.weights, needed, [f"{b}.{part}" for b in blocks for part in optional])

    def new_caches(self, length):
        heads = self.config.get("num_key_value_heads") or self.config["num_attention_heads"]
        return [Cache(heads, length, self.width) for _ in range(self.config["num_hidden_layers"])]

    def linear(self, name, x):
        y = x @ self.weights[f"{name}.weight"].float().T
        return y + self.weights[f"{name}.bias"].float() if f"{name}.bias" in self.weights else y

    def norm(self, name, x):
        return x.rms_norm(self.weights[f"{name}.weight"].float(), self.config["rms_norm_eps"])

    def __call__(self, ids, start, caches):
        """The last hidden state of each token of `ids`, the first being at position `start`."""
        angles = (start + Tensor.arange(len(ids))).reshape(-1, 1, 1) * self.frequencies
        cos, sin = angles.cos().contiguous(), angles.sin().contiguous()
        x = self.weights["embed_tokens.weight"].float().embedding(ids)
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
        return self.linear(self.head, self.norm("norm", x))


class ChatFormat:
    """The tokens of a conversation. A marker in what the user types stays text."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.start, self.end = self.encode("<|im_start|>"), self.encode("<|im_end|>")
        self.opening = tokenizer.encode("<|im_start|>").ids + self.encode(f"system\n{SYSTEM}")
        tokenizer.encode_special_tokens = True

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def turn(self, text, last):
        """What follows the tokens `last` to ask `text`. With none, the conversation begins."""
        between = self.end + self.encode("\n") + self.start
        ids = between + self.encode(f"user\n{text}") + between + self.encode("assistant\n")
        if not last:
            return self.opening + ids
        return ids[len(last) :] if last == self.end else ids  # An answer may have been cut short.


def typed_lines():
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if sys.stdin.isatty() else "")


def converse(model, args, tokenizer, lines):
    """Answer each line. The caches keep the conversation, so only what is new is read."""
    generator, chat = Generator(model, CHAT_ROOM, args.temperature), ChatFormat(tokenizer)
    for line in filter(str.strip, lines):
        if not generator.fits(chat.turn(line, generator.unread), args.tokens):
            print(f"past {model.context} tokens: the conversation starts anew", file=sys.stderr)
            generator.forget()
        if generator.fits(ids := chat.turn(line, generator.unread), args.tokens):
            print_tokens(generator(ids, args.tokens), tokenizer, model.config)
        else:
            print(f"error: {len(ids)} tokens and --tokens are too many", file=sys.stderr)


if __name__ == "__main__":
    parser = text_arguments(__doc__, NAME, None)
    manner = parser.add_mutually_exclusive_group()
    manner.add_argument("--raw", action="store_true", help="continue the prompt; do not answer it")
    manner.add_argument("--chat", action="store_true", help="go on to answer each line of input")
    parser.add_argument("--weights", choices=BITS, default="bf16", help="how to keep the weights")
    args = parser.parse_args()
    if args.chat and (args.json or args.tokens < 1):
        parser.error("--chat takes no --json, and needs --tokens of 1 or more")
    model, tokenizer = SmolLM2(args.model, args.weights), start_writing(args)
    prompt = QUESTION if args.prompt is None else args.prompt
    if args.chat:
        with contextlib.suppress(KeyboardInterrupt):
            converse(model, args, tokenizer, itertools.chain([args.prompt or ""], typed_lines()))
    elif args.raw:
        write(model, args, tokenizer, tokenizer.encode(prompt).ids, echo=prompt)
    else:
        write(model, args, tokenizer, ChatFormat(tokenizer).turn(prompt, []))

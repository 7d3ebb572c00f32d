"""What the pretrained examples share: finding a model's files, and generating text.

Beside uop, they need huggingface_hub, tokenizers and pillow: `pip install ".[examples]"`.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np

from uop_tensor import Tensor, jit, nn

STARTED = time.perf_counter()
# Each size of a prompt or of a cache has a plan, so sizes are rounded up, from these on.
SHORTEST_PROMPT, SMALLEST_CACHE = 64, 512


def model_file(model, name):
    """The path of one file of a model, which is a folder or a name on the Hugging Face hub."""
    if Path(model).is_dir():
        if not Path(model, name).is_file():
            sys.exit(f"error: {model} has no {name}")
        return Path(model, name)
    try:
        from huggingface_hub import hf_hub_download, logging

        logging.set_verbosity_error()  # or each retry is a line
        return Path(hf_hub_download(model, name))
    except ImportError as error:
        sys.exit(f'error: {error}; to download {model}, run pip install ".[examples]"')
    except Exception as error:  # the client lets through those of its HTTP libraries
        reason = " ".join(str(error).split()) or type(error).__name__
        sys.exit(f"error: {model} is not a folder, and its {name} cannot be downloaded: {reason}")


def model_config(model):
    return json.loads(model_file(model, "config.json").read_bytes())


def model_weights(model, prefix="", convert=None):
    """A model's tensors, from its one file or from its shards, without `prefix` in their names.

    `convert(name, tensor)` gives what to keep of each, as it is read.
    """
    try:
        path = model_file(model, "model.safetensors")
    except SystemExit as no_single_file:
        try:
            path = model_file(model, "model.safetensors.index.json")
        except SystemExit:
            raise no_single_file from None
        for shard in set(json.loads(path.read_bytes())["weight_map"].values()):
            model_file(model, shard)  # which downloads it beside the index
    return {name.removeprefix(prefix): tensor for name, tensor in nn.load(path, convert).items()}


def check_config(config, **implemented):
    """Exit unless each of these settings is absent, or has one of the values that are listed."""
    for name, values in implemented.items():
        if name in config and config[name] not in values:
            known = " or ".join(map(json.dumps, values))
            found = json.dumps(config[name])
            sys.exit(f"error: this example implements {name} = {known}; the model has {found}")


def check_weights(weights, needed, allowed):
    """Exit if a tensor is missing, or if there is one that the example would pass over."""
    for problem, names in (
        ("the model lacks", set(needed) - weights.keys()),
        ("this example does not implement", weights.keys() - {*needed, *allowed}),
    ):
        if names:
            sys.exit(f"error: {problem} {', '.join(sorted(names)[:3])}{', ...' * (len(names) > 3)}")


class Cache:
    """One layer's keys and values, with room for `length` positions.

    Nobody else holds them, so they are updated in place. Attention stops where its mask does. So a
    token costs by the positions that are filled, and not by the room.
    """

    def __init__(self, heads, length, width):
        self.keys, self.values = (Tensor.zeros(heads, length, width) for _ in range(2))

    def grow(self, length):
        self.keys, self.values = (
            Tensor(np.pad(x.numpy(), [(0, 0), (0, length - x.shape[1]), (0, 0)]))
            for x in (self.keys, self.values)
        )

    def attend(self, q, k, v, start):
        """Store `k` and `v` from position `start` on, and let each query see up to its own.

        Each is (tokens, heads, width), and `q` may have several heads for each of `k`'s.
        """
        self.keys.assign(self.keys.update_slice(k.transpose(0, 1), start, 1))
        self.values.assign(self.values.update_slice(v.transpose(0, 1), start, 1))
        tokens, length = q.shape[0], self.keys.shape[1]
        visible = Tensor.arange(length) <= (start + Tensor.arange(tokens)).unsqueeze(1)
        q = q.transpose(0, 1)
        out = q.scaled_dot_product_attention(self.keys, self.values, visible, enable_gqa=True)
        return out.transpose(0, 1).flatten(1)


def room_for(length):
    return max(1 << (length - 1).bit_length(), SMALLEST_CACHE)


class Generator:
    """Continues a text, and remembers it from call to call. Its caches start with `room` positions.

    The position is data, so one plan makes every token, and one reads each rounded size of prompt.
    """

    def __init__(self, model, room, temperature=0.0):
        self.model, self.room = model, min(room, model.context)
        self.caches = caches = model.new_caches(self.room)
        self.forget()

        def choose(hidden):
            logits = model.logits(hidden)
            if temperature:
                return (logits / temperature).softmax().multinomial(1)[0]
            return logits.argmax()

        @jit
        def after_prompt(ids, start, last):
            return choose(model(ids, start, caches).narrow(0, last, 1))

        @jit
        def after_token(ids, start):
            return choose(model(ids, start, caches))

        self.after_prompt, self.after_token = after_prompt, after_token

    def forget(self):
        self.position = 0  # how many tokens the caches hold
        self.unread = []  # the token that was made last, which the model has not seen yet

    def fits(self, prompt, count):
        return self.position + len(self.unread) + len(prompt) + count <= self.model.context

    def __call__(self, prompt, count):
        """Add `prompt` to the text, and yield `count` token ids that follow."""
        self.unread = [*self.unread, *prompt]
        for _ in range(count):
            self.unread = [self.read(self.unread)]
            yield self.unread[0]

    def read(self, ids):
        """Put `ids` in the caches, in one pass, and give the token that comes next."""
        # The sizes are 64, 128, 192, 256, 384, 512 and so on. No token sees the padding after it.
        grain = max(SHORTEST_PROMPT, (1 << (len(ids) - 1).bit_length()) // 4)
        size = len(ids) + -len(ids) % grain if len(ids) > 1 else 1
        size = max(min(size, self.model.context - self.position), len(ids))
        if self.position + size > self.room:
            self.room = min(room_for(self.position + size), self.model.context)
            for cache in self.caches:
                cache.grow(self.room)
        padded, start = Tensor(ids + [0] * (size - len(ids))), Tensor(self.position)
        if len(ids) == 1:
            token = self.after_token(padded, start)
        else:
            token = self.after_prompt(padded, start, Tensor(len(ids) - 1))
        self.position += len(ids)
        return token.item()

    def rates(self, prompt, count):
        """The tokens a second at which it reads and writes. Call it once all is compiled."""
        self.forget()
        start, times = time.perf_counter(), [time.perf_counter() for _ in self(prompt, count)]
        return {
            "prompt_tokens_s": len(prompt) / (times[0] - start) if times else None,
            "tokens_s": (count - 1) / (times[-1] - times[0]) if count > 1 else None,
        }


def generate(model, prompt, count, temperature=0.0):
    """Yield `count` token ids."""
    return Generator(model, room_for(len(prompt) + count), temperature)(prompt, count)


def text_arguments(description, model, prompt):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model, help="a name on the hub, or a folder")
    parser.add_argument("--prompt", default=prompt)
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="end with a line of timings")
    return parser


def start_writing(args):
    """Check the arguments and seed the sampling. Gives the model's tokenizer."""
    from tokenizers import Tokenizer

    if not (args.temperature >= 0 and args.seed >= 0 and args.tokens >= 0):
        sys.exit("error: --temperature, --seed and --tokens cannot be negative")
    Tensor.manual_seed(args.seed)
    return Tokenizer.from_file(str(model_file(args.model, "tokenizer.json")))


def print_tokens(tokens, tokenizer, config):
    """Print tokens as they come, up to one that ends the text. Gives the time of each."""
    pending, times = [], []
    for token in tokens:
        times.append(time.perf_counter())
        if token in np.ravel(config["eos_token_id"]):  # some models have several
            break
        pending.append(token)
        text = tokenizer.decode(pending)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # a character may span several tokens
            print(text, end="", flush=True)
            pending = []
    print(tokenizer.decode(pending), flush=True)
    return times


def write(model, args, tokenizer, ids, echo=""):
    """Print `echo`, the continuation of `ids` as it comes, and then the speed on stderr."""
    ids = ids or [model.config["bos_token_id"]]
    generator = Generator(model, room_for(len(ids) + args.tokens), args.temperature)
    if not generator.fits(ids, args.tokens):
        sys.exit(f"error: the prompt has {len(ids)} tokens; with --tokens, {model.context} at most")
    print(echo, end="", flush=True)
    times = print_tokens(generator(ids, args.tokens), tokenizer, model.config)
    if len(times) > 2:  # The second token waits for its plan.
        print(f"{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s", file=sys.stderr)
    if args.json:  # The rates come from a second run, which compiles nothing.
        first = {"first_token_s": times[0] - STARTED if times else None}
        generator.rates(ids, min(args.tokens, 2))
        print(json.dumps(first | generator.rates(ids, args.tokens)))

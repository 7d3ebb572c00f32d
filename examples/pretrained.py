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
# A prompt of more tokens is worth compiling a second plan for, which reads it in one pass.
LONG_PROMPT = 100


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
    """One layer's keys and values for `length` positions. Its shape is fixed, so its plan is."""

    def __init__(self, heads, length, width):
        empty = np.zeros((heads, length, width), np.float32)
        self.keys, self.values = Tensor(empty), Tensor(empty)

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


class Generator:
    """Continues prompts, up to `length` tokens in all. The position is data, so one plan serves."""

    def __init__(self, model, length, temperature=0.0):
        caches = model.new_caches(length)

        @jit
        def read(ids):
            model(ids, Tensor(0), caches)

        @jit
        def next_token(ids, start):
            logits = model.logits(model(ids, start, caches)[-1:])
            if temperature:
                return (logits / temperature).softmax().multinomial(1)[0]
            return logits.argmax()

        self.read, self.next_token = read, next_token

    def __call__(self, prompt, count):
        """Yield `count` token ids."""
        done = len(prompt) - 1 if len(prompt) > LONG_PROMPT else 0
        if done:
            self.read(Tensor(prompt[:done]))
        ids = list(prompt)
        for position in range(done, len(prompt) - 1 + count):
            token = self.next_token(Tensor([ids[position]]), Tensor(position)).item()
            if position == len(ids) - 1:
                ids.append(token)
                yield token

    def rates(self, prompt, count):
        """The tokens a second at which it reads and writes. Call it once all is compiled."""
        start, times = time.perf_counter(), [time.perf_counter() for _ in self(prompt, count)]
        return {
            "prompt_tokens_s": len(prompt) / (times[0] - start) if times else None,
            "tokens_s": (count - 1) / (times[-1] - times[0]) if count > 1 else None,
        }


def generate(model, prompt, count, temperature=0.0):
    """Yield `count` token ids."""
    return Generator(model, len(prompt) + count, temperature)(prompt, count)


def text_arguments(description, model, prompt):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model, help="a name on the hub, or a folder")
    parser.add_argument("--prompt", default=prompt)
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="end with a line of timings")
    return parser


def write(model, args, prompt, echo):
    """Print the continuation of `prompt` as it comes, and then the speed on stderr."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model_file(args.model, "tokenizer.json")))
    ids = tokenizer.encode(prompt).ids or [model.config["bos_token_id"]]
    if not (args.temperature >= 0 and args.seed >= 0):
        sys.exit("error: --temperature and --seed cannot be negative")
    if not 0 <= args.tokens <= model.context - len(ids):
        sys.exit(f"error: the prompt has {len(ids)} tokens; with --tokens, {model.context} at most")
    Tensor.manual_seed(args.seed)
    print(prompt if echo else "", end="", flush=True)
    pending, times = [], []
    generator = Generator(model, len(ids) + args.tokens, args.temperature)
    for token in generator(ids, args.tokens):
        times.append(time.perf_counter())
        if token in np.ravel(model.config["eos_token_id"]):  # some models have several
            break
        pending.append(token)
        text = tokenizer.decode(pending)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # a character may span several tokens
            print(text, end="", flush=True)
            pending = []
    print(tokenizer.decode(pending))
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s", file=sys.stderr)
    if args.json:  # The rates come from a second run, which compiles nothing.
        first = {"first_token_s": times[0] - STARTED if times else None}
        print(json.dumps(first | generator.rates(ids, args.tokens)))

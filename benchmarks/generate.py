"""The workload `gpt2`: greedy generation with a KV cache, by our example or by transformers."""

import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

NAME = "openai-community/gpt2"
PROMPT, TOKENS = [464, 3616, 286, 1204, 318], 64  # "The meaning of life is"


def ours() -> Iterator[int]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from gpt2 import GPT2
    from pretrained import generate

    return generate(GPT2(NAME), PROMPT, TOKENS)


def theirs() -> Iterator[int]:
    """A bare loop over the model, which is a little faster than its `generate`."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(2)
    model, ids, cache = AutoModelForCausalLM.from_pretrained(NAME).eval(), PROMPT, None
    for _ in range(TOKENS):
        with torch.inference_mode():
            result = model(torch.tensor([ids]), past_key_values=cache, use_cache=True)
        ids, cache = [int(result.logits[0, -1].argmax())], result.past_key_values
        yield ids[0]


def time_generation(peer: str) -> tuple[dict[str, float], np.ndarray]:
    """The median time from one token to the next, and the tokens."""
    stream = ours() if peer == "uop" else theirs()
    tokens, times = zip(*((token, time.perf_counter()) for token in stream), strict=True)
    return {"ms": statistics.median(np.diff(times)) * 1e3}, np.array(tokens)

"""SmolLM2 beside llama.cpp, with weights of 16, 8 and 4 bits, on two cores.

    python benchmarks/llama.py [bf16] [int8] [int4] [--rounds 3]     speed and peak memory
    python benchmarks/llama.py --perplexity tinyshakespeare.txt      what the bits cost us

Each figure comes from a new process, the two peers in turn. It needs `gguf` and `llama-cpp-python`,
which pip builds for this processor in some minutes. The GGUF files are kept in the temporary
folder. They have no vocabulary, and their rotary pairs are not reordered, so they serve for timing
alone.
"""

import argparse
import ctypes
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
os.environ["UOP_THREADS"] = "2"

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = "SMOLLM2_FOLDER"  # Both peers read local files, so neither loads the hub's client.
PROMPT, TOKENS, THREADS = 512, 128, 2
THEIR_TYPES = {"bf16": "f16", "int8": "q8_0", "int4": "q4_0"}
FIGURES = {"tokens_s": "tokens/s", "prompt_tokens_s": "prompt tokens/s", "peak_mib": "peak MiB"}


def ours(weights: str) -> dict[str, float]:
    from pretrained import Generator
    from smollm2 import SmolLM2

    model, prompt = SmolLM2(os.environ.get(FOLDER, MODEL), weights), list(range(100, 100 + PROMPT))
    generator = Generator(model, PROMPT + 2)
    generator.rates(prompt, 2)
    reading = generator.rates(prompt, 1)["prompt_tokens_s"]
    return {"prompt_tokens_s": reading, "tokens_s": generator.rates([100], TOKENS)["tokens_s"]}


def theirs(weights: str) -> dict[str, float]:
    import llama_cpp as llama

    llama.llama_backend_init()
    path = bytes(gguf_path(THEIR_TYPES[weights]))
    model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = PROMPT, THREADS, THREADS
    context = llama.llama_init_from_model(model, options)

    def rate(calls: int, length: int) -> float:
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        ids = (llama.llama_token * length)(*range(100, 100 + length))
        start = time.perf_counter()
        for _ in range(calls):
            assert not llama.llama_decode(context, llama.llama_batch_get_one(ids, length))
            llama.llama_synchronize(context)
        return calls * length / (time.perf_counter() - start)

    rate(1, PROMPT)
    return {"prompt_tokens_s": rate(1, PROMPT), "tokens_s": rate(TOKENS, 1)}


def gguf_path(kind: str) -> Path:
    return Path(tempfile.gettempdir(), f"{MODEL.split('/')[-1]}-{kind}.gguf")


def make_gguf(weights: str) -> dict[str, float]:
    """Write the model in bf16, and have llama.cpp convert that."""
    import llama_cpp as llama

    base, path = gguf_path("bf16"), gguf_path(THEIR_TYPES[weights])
    if not base.exists():
        write_bf16(base)
    if not path.exists():
        options = llama.llama_model_quantize_default_params()
        options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{THEIR_TYPES[weights].upper()}")
        assert not llama.llama_model_quantize(bytes(base), bytes(path), ctypes.byref(options))
    return {}


def write_bf16(path: Path) -> None:
    import gguf
    from pretrained import model_config, model_weights

    config, out = model_config(MODEL), gguf.GGUFWriter(path, "llama")
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(layers)
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_dimension_count(config["hidden_size"] // heads)
    out.add_vocab_size(config["vocab_size"])
    out.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for key, tensor in model_weights(MODEL).items():
        name = names.get_name(key, try_suffixes=(".weight",))
        if tensor.ndim == 1:
            out.add_tensor(name, tensor.float().numpy())
        else:
            raw = tensor.numpy().view(np.uint8)
            out.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


JOBS = {"uop": ours, "llama.cpp": theirs, "gguf": make_gguf}


def peak_mib() -> float:
    """Of this program alone: `getrusage` would count the process that started it too."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def in_a_process(job: str, weights: str) -> dict[str, float]:
    command = [sys.executable, __file__, weights, "--job", job]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{job} failed on {weights}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(kinds: list[str], rounds: int) -> None:
    from pretrained import model_file

    model_file(MODEL, "config.json")
    os.environ[FOLDER] = str(model_file(MODEL, "model.safetensors").parent)
    print("| weights | figure | uop | llama.cpp | our lead |\n|---|---|---|---|---|")
    for weights in kinds:
        in_a_process("gguf", weights)
        in_a_process("uop", weights)  # which fills the compile cache
        runs = [[in_a_process(p, weights) for p in ("uop", "llama.cpp")] for _ in range(rounds)]
        for key, name in FIGURES.items():
            a, b = (statistics.median(run[k][key] for run in runs) for k in (0, 1))
            ratio = b / a if key == "peak_mib" else a / b
            label = f"{weights}, {THEIR_TYPES[weights]}"
            print(f"| {label} | {name} | {a:.0f} | {b:.0f} | {ratio:.2f} |", flush=True)


def perplexity(weights: str, text: str, windows: int) -> float:
    """Over the text's first `windows` runs of PROMPT tokens, each read with no earlier context."""
    from pretrained import model_file
    from smollm2 import SmolLM2
    from tokenizers import Tokenizer

    from uop_tensor import Tensor, jit

    ids = Tokenizer.from_file(str(model_file(MODEL, "tokenizer.json"))).encode(text).ids
    if len(ids) <= windows * PROMPT:
        sys.exit(f"the text has {len(ids)} tokens, too few for {windows} windows of {PROMPT}")
    model = SmolLM2(MODEL, weights)
    caches = model.new_caches(PROMPT)

    @jit
    def loss(window):
        return model.logits(model(window[:-1], Tensor(0), caches)).cross_entropy(window[1:])

    starts = range(0, windows * PROMPT, PROMPT)
    return math.exp(statistics.mean(loss(Tensor(ids[k : k + PROMPT + 1])).item() for k in starts))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("weights", nargs="*", help="any of bf16, int8 and int4; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--perplexity", type=Path, metavar="TEXT")
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens, for the perplexity")
    parser.add_argument("--job", choices=JOBS, help="do one job here, and print its figures")
    args = parser.parse_args()
    kinds = args.weights or list(THEIR_TYPES)
    if unknown := set(kinds) - THEIR_TYPES.keys():
        parser.error(f"unknown weights: {', '.join(sorted(unknown))}")
    if args.job:
        print(json.dumps(JOBS[args.job](kinds[0]) | {"peak_mib": peak_mib()}))
    elif args.perplexity:
        text = args.perplexity.read_text(encoding="utf-8")
        for weights in kinds:
            print(f"{weights}: {perplexity(weights, text, args.windows):.3f}", flush=True)
    else:
        compare(kinds, args.rounds)


if __name__ == "__main__":
    main()

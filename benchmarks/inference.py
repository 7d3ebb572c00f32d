"""ONNX models beside ONNX Runtime, on two threads each: `inference.py [WORKLOAD ...]`.

Each peer runs in a process of its own, in turn. `first` is the time from before the imports to the
end of the first pass, with uop's plans already on disk; `ms` is the median of the later passes.
MiniLM is downloaded. The other models have random weights, and PyTorch exports them on first use.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

os.environ["UOP_THREADS"] = "2"
rng = np.random.default_rng(0)

Feed = list[np.ndarray]
PEERS = ("uop", "onnxruntime")


def minilm(file: str = "model.onnx") -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")


def tokens(batch: int, length: int) -> Feed:
    ids = rng.integers(1000, 20000, (batch, length))
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


def picture(kind: str, **settings: Any) -> tuple[str, list[Feed]]:
    """The model `kind` of transformers as a file, and one image for it."""
    image = rng.standard_normal((1, 3, 224, 224), np.float32)
    path = Path(tempfile.gettempdir(), f"uop-benchmark-{kind}.onnx")
    if not path.exists():
        import torch
        import transformers

        torch.manual_seed(0)
        config = getattr(transformers, f"{kind}Config")(**settings)
        model = getattr(transformers, f"{kind}Model")(config)
        first = torch.nn.Sequential(model).eval()
        first.register_forward_hook(lambda module, inputs, outputs: outputs[0])
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(first, (torch.from_numpy(image),), f"{path}.draft", dynamo=False)
        os.replace(f"{path}.draft", path)
    return str(path), [[image]]


WORKLOADS: dict[str, Callable[[], tuple[str, list[Feed]]]] = {
    "minilm_one": lambda: (minilm(), [tokens(1, 16)]),
    "minilm_batch": lambda: (minilm(), [tokens(16, 128)]),
    "minilm_lengths": lambda: (minilm(), [tokens(1, n) for n in rng.permutation(range(4, 64))]),
    "minilm_int8": lambda: (minilm("model_quantized.onnx"), [tokens(16, 128)]),
    "resnet18": lambda: picture(
        "ResNet", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    ),
    "mobilenet": lambda: picture("MobileNetV2", initializer_range=0.15),
    "vit_small": lambda: picture(
        "ViT", hidden_size=384, num_attention_heads=6, intermediate_size=1536
    ),
}


def load(peer: str, path: str) -> Callable[[Feed], Any]:
    if peer == "uop":
        import onnx

        from uop_onnx import backend

        return backend.prepare(onnx.load(path)).run
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(path, options)
    names = [x.name for x in session.get_inputs()]
    return lambda feed: session.run(None, dict(zip(names, feed, strict=True)))


def measure(peer: str, workload: str, seconds: float, output: Path | None) -> dict[str, float]:
    path, feeds = WORKLOADS[workload]()
    start = time.perf_counter()
    run = load(peer, path)
    results = [run(feed)[0].ravel() for feed in feeds]
    first, times = time.perf_counter() - start, []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        for feed in feeds:
            run(feed)
        times.append(time.perf_counter() - start)
    if output:
        np.save(output, np.concatenate(results))
    return {"ms": 1e3 * statistics.median(times), "first": first}


def compare(workload: str, rounds: int, seconds: float, folder: Path) -> str:
    def child(peer: str, seconds: float) -> dict[str, float]:
        flags = [f"--peer={peer}", f"--seconds={seconds}", f"--output={folder / peer}.npy"]
        return json.loads(subprocess.check_output([sys.executable, __file__, workload, *flags]))

    child("uop", 0)  # which compiles
    runs = [[child(peer, seconds) for peer in PEERS] for _ in range(rounds)]
    ms, first = (
        [statistics.median(r[k][x] for r in runs) for k in (0, 1)] for x in ("ms", "first")
    )
    ours, theirs = (np.load(folder / f"{peer}.npy") for peer in PEERS)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    ratios = [b["ms"] / a["ms"] for a, b in runs]  # within a round, since the host's speed drifts
    ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    cells = [*(f"{x:.1f}" for x in ms), ratio, *(f"{x:.1f}" for x in first)]
    return f"| {workload} | {' | '.join(cells)} | {error:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing, in each process")
    parser.add_argument("--peer", choices=PEERS, help="time it alone, here, and print JSON")
    parser.add_argument("--output", type=Path, help="with --peer, save the result as .npy")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(unknown)}")
    if not args.peer:
        heads = "uop ms | ONNX Runtime ms | theirs ÷ ours | uop first s | ONNX Runtime first s"
        print(f"| workload | {heads} | relative difference |\n|{'---|' * 7}")
    with tempfile.TemporaryDirectory() as folder:
        for workload in args.workloads or WORKLOADS:
            if args.peer:
                print(json.dumps(measure(args.peer, workload, args.seconds, args.output)))
            else:
                print(compare(workload, args.rounds, args.seconds, Path(folder)), flush=True)


if __name__ == "__main__":
    main()

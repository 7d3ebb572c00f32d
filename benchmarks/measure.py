"""Time one peer on one workload: `measure.py PEER WORKLOAD [--output FILE.npy]` prints JSON.

All peers get the same weights and inputs, so their outputs can be compared. The workload `mnist`
is 600 steps and a test pass on the archives in $UOP_DATA_MIRROR; time that process from outside.
"""

import argparse
import gzip
import itertools
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

for name in ("OMP", "MKL", "OPENBLAS"):
    os.environ.setdefault(f"{name}_NUM_THREADS", "2")
os.environ.update(UOP_THREADS="2", DEV="CPU", NUM_CPU_THREADS="2", JAX_PLATFORMS="cpu")
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # these would slow NumPy down
    os.environ.pop(name, None)
if hasattr(os, "sched_setaffinity"):  # JAX has no setting for its threads
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

import numpy as np  # noqa: E402
from peers import PEERS  # noqa: E402
from workloads import KERNELS, MODELS, OTHER_SHAPES, Fn, mlp, randn, rng  # noqa: E402

Result = tuple[dict[str, float], Any]


def measure(run: Fn, seconds: float, outputs: int = 1) -> Result:
    """Time the first call, keep the next results, warm up, and take the median over `seconds`."""

    def sample(calls: int, budget: float) -> list[float]:
        ms: list[float] = []
        end = time.perf_counter() + budget
        while len(ms) < calls or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            ms.append((time.perf_counter() - start) * 1e3)
        return ms

    (first,) = sample(1, 0)
    results = (run() for _ in range(outputs))
    output = np.array([y.numpy() if hasattr(y, "numpy") else y for y in results])
    sample(1, seconds / 4)
    return {"ms": statistics.median(sample(5, seconds)), "first_ms": first}, output


def mnist(peer: Any) -> Result:
    def read(name: str, header: int) -> np.ndarray:
        path = Path(os.environ["UOP_DATA_MIRROR"], f"{name}-ubyte.gz")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    step, predict = peer.trainer(mlp, MODELS["mlp_step"][1]())
    x = read("train-images-idx3", 16).reshape(-1, 784)
    y = read("train-labels-idx1", 8).astype(np.int64)
    for rows in rng.integers(len(y), size=(600, 128)):
        step(x[rows] / np.float32(255), y[rows])
    guess = predict(read("t10k-images-idx3", 16).reshape(-1, 784) / np.float32(255)).argmax(1)
    return {}, np.array([(guess == read("t10k-labels-idx1", 8)).mean()])


def bench(name: str, workload: str, seconds: float) -> Result:
    if workload == "gpt2":
        from generate import time_generation

        return time_generation(name)
    peer = PEERS[name]()
    if workload == "mnist":
        return mnist(peer)
    if workload not in MODELS:
        f, shapes = (KERNELS | OTHER_SHAPES)[workload]
        return measure(peer.kernel(f, [randn(*shape) for shape in shapes]), seconds)
    model, weights, batch, labels, classes = MODELS[workload]
    step, _ = peer.trainer(model, weights())
    batches = itertools.cycle([(batch(), rng.integers(classes, size=labels)) for _ in range(16)])
    return measure(lambda: step(*next(batches)), seconds, outputs=3)  # losses after updates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=[*PEERS, "transformers"])
    names = [*MODELS, *KERNELS, *OTHER_SHAPES, "mnist", "gpt2"]
    parser.add_argument(
        "workload", choices=[*names, "-"], help="- reads one from each line of stdin"
    )
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--output", type=Path, help="save the result here, as .npy")
    args = parser.parse_args()
    for workload in map(str.strip, sys.stdin) if args.workload == "-" else [args.workload]:
        rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
        figures, result = bench(args.peer, workload, args.seconds)
        if args.output:
            np.save(args.output, result)
        print(json.dumps(figures), flush=True)

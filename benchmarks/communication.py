"""The share of a data-parallel step that goes to communication, and an estimate for many hosts.

    mpiexec -n 2 python benchmarks/communication.py

It prints the two tables of docs/distributed.md. Each rank has the batch of one process.
"""

import argparse
import math
import statistics
import time

import numpy as np

from uop_tensor import Tensor, jit, nn
from uop_tensor.distributed import World
from uop_tensor.train.models import MODELS

# Assumed, not measured: seconds for one message, and bytes a second.
NETWORKS = {"10 Gb/s, 30 µs": (30e-6, 1.25e9), "100 Gb/s, 2 µs": (2e-6, 12.5e9)}


def measure(world, name, rows, steps):
    """The gradients' bytes, and the median seconds of: a lone step, a shared one, its wait."""
    model = MODELS[name]((1, 28, 28), 10)
    opt = nn.AdamW(nn.parameters(model), lr=1e-6)  # so that the one batch is never learnt
    world.broadcast({"model": model, "opt": opt})
    x, y = Tensor.randn(rows, 1, 28, 28), Tensor(np.arange(rows) % 10)

    @jit
    def step(x, y, shared):
        loss = model(x).cross_entropy(y)
        opt.zero_grad()
        loss.backward(opt.params)
        if shared:
            loss = world.average_gradients(opt.params, loss, count=rows)
        opt.step(loss)
        return loss

    times = {False: [], True: []}
    for _ in range(steps // 20):
        for shared in [False] * 20 + [True] * 20:  # in turns, so that noise falls on both
            began, waited = time.perf_counter(), world.seconds
            step(x, y, shared)
            times[shared].append((time.perf_counter() - began, world.seconds - waited))
    columns = [next(zip(*times[False], strict=True)), *zip(*times[True], strict=True)]
    medians = Tensor([statistics.median(column) for column in columns])
    return 4 * sum(p.numel() for p in opt.params), *world.mean(medians, count=1).tolist()


def all_reduce_seconds(size, hosts, latency, bandwidth):
    """A reduce-scatter and an all-gather, each in log2(hosts) rounds."""
    return 2 * math.log2(hosts) * latency + 2 * (hosts - 1) / hosts * size / bandwidth


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=128, help="of a batch, on each rank")
    parser.add_argument(
        "--steps", type=int, default=60, help="the cnn's (20 or more); mlp: 10 times"
    )
    args = parser.parse_args()
    with World() as world:
        steps = {"mlp": 10 * args.steps, "cnn": args.steps}
        found = {name: measure(world, name, args.rows, n) for name, n in steps.items()}
        if world.rank:
            return
    print("| model | gradients | step, unshared | step, shared | in MPI | share |")
    print("|---|---|---|---|---|---|")
    for name, (size, alone, shared, waited) in found.items():
        times = " | ".join(f"{seconds * 1e3:.2f} ms" for seconds in (alone, shared, waited))
        print(f"| {name} | {size / 1e3:.0f} kB | {times} | {waited / shared:.0%} |")
    print("\n| model | network (assumed) | 8 hosts (estimate) | 64 hosts (estimate) |")
    print("|---|---|---|---|")
    for name, (size, _, shared, waited) in found.items():
        for network, link in NETWORKS.items():
            costs = [all_reduce_seconds(size, hosts, *link) for hosts in (8, 64)]
            shares = " | ".join(f"{cost / (shared - waited + cost):.1%}" for cost in costs)
            print(f"| {name} | {network} | {shares} |")


if __name__ == "__main__":
    main()

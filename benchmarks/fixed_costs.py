"""Time what does not grow with the work: `fixed_costs.py PEER MEASURE` prints JSON.

`call` is a jitted sum of 16 elements, by uop or jax. `line` is an expression never seen before, as
typed at a prompt, by uop on an empty cache; its peer `cc` is the C compiler on an empty library.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import timeit

import measure  # noqa: F401  (it gives every peer the same two cores)
import numpy as np

LINES = [
    lambda t: t.isnan().any(),
    lambda t: t.abs().max(),
    lambda t: t.std(),
    lambda t: t.softmax(-1)[0],
    lambda t: (t > 0).float().mean(0),
    lambda t: t.argmax(-1),
    lambda t: (t @ t.T).sum(),
    lambda t: t.tanh().norm(),
]
CALLS = 2000


def best_call(run) -> float:
    return min(timeit.repeat(run, number=CALLS, repeat=7)) / CALLS


def uop_call() -> float:
    from uop_tensor import Tensor, jit

    x, add = Tensor(np.arange(16, dtype=np.float32)).realize(), jit(lambda a, b: a + b)
    return best_call(lambda: add(x, x).realize())


def jax_call() -> float:
    import jax

    x, add = jax.numpy.arange(16, dtype=np.float32), jax.jit(lambda a, b: a + b)
    return best_call(lambda: add(x, x).block_until_ready())


def uop_line() -> float:
    from uop_tensor import Tensor

    tensors = [Tensor.randn(32 + k, 100 - k).realize() for k in range(len(LINES))]
    looks = [lambda f=f, t=t: f(t).numpy() for f, t in zip(LINES, tensors, strict=True)]
    return statistics.median(timeit.timeit(look, number=1) for look in looks)


def cc_line() -> float:
    command = ["cc", "-O2", "-fPIC", "-pipe", "-shared", "-xc", "/dev/null", "-o", "empty.so"]
    with tempfile.TemporaryDirectory() as folder:
        build = timeit.Timer(lambda: subprocess.run(command, cwd=folder, check=True))
        return statistics.median(build.repeat(len(LINES), number=1))


TIMERS = {
    ("uop", "call"): uop_call,
    ("jax", "call"): jax_call,
    ("uop", "line"): uop_line,
    ("cc", "line"): cc_line,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["uop", "jax", "cc"])
    parser.add_argument("measure", choices=["call", "line"])
    args = parser.parse_args()
    if (args.peer, args.measure) not in TIMERS:
        parser.error(f"{args.peer} is no peer for {args.measure}")
    print(json.dumps({"ms": TIMERS[args.peer, args.measure]() * 1e3}))

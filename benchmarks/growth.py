"""Time operations at large sizes, in turn with PyTorch, and print a Markdown table.

    python benchmarks/growth.py                 # everything
    python benchmarks/growth.py sort topk_vocab # the rows whose names start so

A ratio is PyTorch's best time divided by ours. Each case is one function for both libraries.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import uop_tensor
from uop_tensor import Tensor

rng = np.random.default_rng(0)
Case = tuple[Callable[..., Any], Callable[[], list[np.ndarray]]]


def floats(*shapes: tuple[int, ...], dtype: type = np.float32) -> Callable[[], list[np.ndarray]]:
    return lambda: [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def integers(below: int, *shape: int) -> Callable[[], list[np.ndarray]]:
    return lambda: [rng.integers(below, size=shape)]


def attention_gradients(causal: bool) -> Callable[..., Any]:
    def run(*qkv: Any) -> list[Any]:
        qkv = tuple(x.detach().requires_grad_() for x in qkv)
        home = Tensor if isinstance(qkv[0], Tensor) else torch.nn.functional
        home.scaled_dot_product_attention(*qkv, is_causal=causal).square().sum().backward()
        return [x.grad for x in qkv]

    return run


def sort(x: Any) -> Any:
    return x.sort()


CASES: dict[str, Case] = {
    "sort_million": (sort, floats((1_000_000,))),
    "sort_descending": (lambda x: x.sort(descending=True), floats((50_257,))),
    "sort_f64": (sort, floats((300_000,), dtype=np.float64)),
    "sort_labels": (sort, integers(50_000, 1_000_000)),
    "sort_i64": (sort, integers(2**62, 1_000_000)),
    "sort_i32": (sort, lambda: [rng.integers(2**31, size=1_000_000, dtype=np.int32)]),
    "sort_rows_1000": (sort, floats((1000, 1000))),
    "sort_rows_130": (sort, floats((4000, 130))),
    "sort_rows_100": (sort, floats((5000, 100))),
    "sort_rows_7": (sort, floats((50_000, 7))),
    "sort_columns": (lambda x: x.sort(0), floats((2000, 300))),
    "topk_million": (lambda x: x.topk(5), floats((1_000_000,))),
    "topk_vocab": (lambda x: x.topk(50), floats((8, 50_257))),
    "topk_classes": (lambda x: x.topk(5), floats((512, 1000))),
    "topk_experts": (lambda x: x.topk(2), floats((8192, 16))),
    "multinomial": (lambda x: x.abs().multinomial(100_000, True), floats((100_000,))),
    "attention_gradients": (attention_gradients(False), floats(*[(1, 2, 4096, 64)] * 3)),
    "attention_gradients_causal": (attention_gradients(True), floats(*[(1, 2, 4096, 64)] * 3)),
}


def best_ms(run: Callable[[], Any], seconds: float) -> float:
    run()
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def compare(name: str, seconds: float) -> str:
    function, inputs = CASES[name]
    arrays = inputs()
    ours, theirs = [*map(Tensor, arrays)], [*map(torch.from_numpy, arrays)]

    def results() -> list[Tensor]:
        found = function(*ours)
        return [found] if isinstance(found, Tensor) else list(found)

    megabytes = sum(
        buffer.size * buffer.dtype.itemsize / 1e6
        for buffer in uop_tensor.plan(*results()).buffers
        if buffer.slot is None
    )
    mine = best_ms(lambda: Tensor.realize_all(*results()), seconds)
    other = best_ms(lambda: function(*theirs), seconds)
    return f"| {name} | {other / mine:.2f} | {mine:.3g} | {other:.3g} | {megabytes:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=[""], metavar="ROW")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each measurement")
    args = parser.parse_args()
    if not (names := [name for name in CASES if name.startswith(tuple(args.rows))]):
        parser.error(f"no such row; there are {', '.join(CASES)}")
    torch.set_num_threads(2)
    print("| case | ratio | uop, ms | PyTorch, ms | our temporaries, MB |\n|---|---|---|---|---|")
    for name in names:
        print(compare(name, args.seconds), flush=True)


if __name__ == "__main__":
    main()

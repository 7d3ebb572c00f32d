"""What is timed: training steps and single kernels, written once for every peer `o`."""

from collections.abc import Callable
from typing import Any

import numpy as np

T = Any  # a peer's own tensor type
Fn = Callable[..., Any]
Arrays = list[np.ndarray]
rng = np.random.default_rng(0)


def mlp(o: Any, p: list[T], x: T) -> T:
    return o.linear(o.relu(o.linear(x, *p[:2])), *p[2:])


def cnn(o: Any, p: list[T], x: T) -> T:
    x = o.pool(o.relu(o.conv(x, *p[:2])))
    x = o.pool(o.relu(o.conv(x, *p[2:4])))
    return o.linear(x.reshape(-1, 3136), *p[4:])


def gpt(o: Any, p: list[T], tokens: T) -> T:
    x = o.embed(p[0], tokens) + p[1]
    for w in (p[i : i + 12] for i in range(2, 50, 12)):
        qkv = o.linear(o.norm(x, *w[:2]), *w[2:4])
        heads = [o.swap(qkv[..., i : i + 128].reshape(16, 128, 4, 32)) for i in (0, 128, 256)]
        x = x + o.linear(o.swap(o.attend(*heads)).reshape(16, 128, 128), *w[4:6])
        x = x + o.linear(o.gelu(o.linear(o.norm(x, *w[6:8]), *w[8:10])), *w[10:])
    return o.linear(o.norm(x, *p[50:52]), *p[52:]).reshape(-1, 65)


def randn(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def layer(out: int, *rest: int) -> Arrays:
    return [randn(out, *rest) * float(3 * np.prod(rest)) ** -0.5, np.zeros(out, np.float32)]


def gpt_weights() -> Arrays:
    def norm() -> Arrays:
        return [np.ones(128, np.float32), np.zeros(128, np.float32)]

    p = [randn(65, 128), randn(128, 128)]
    for _ in range(4):
        p += norm() + layer(384, 128) + layer(128, 128) + norm() + layer(512, 128) + layer(128, 512)
    return p + norm() + layer(65, 128)


MODELS: dict[
    str, tuple[Fn, Fn, Fn, int, int]
] = {  # model, weights, input, labels per batch, classes
    "mlp_step": (mlp, lambda: layer(128, 784) + layer(10, 128), lambda: randn(128, 784), 128, 10),
    "cnn_step": (
        cnn,
        lambda: layer(32, 1, 3, 3) + layer(64, 32, 3, 3) + layer(10, 3136),
        lambda: randn(64, 1, 28, 28),
        64,
        10,
    ),
    "gpt_step": (gpt, gpt_weights, lambda: rng.integers(65, size=(16, 128)), 2048, 65),
}
KERNELS: dict[str, tuple[Fn, list[tuple[int, ...]]]] = {
    "matmul_1024": (lambda o, a, b: a @ b, [(1024, 1024)] * 2),
    "matmul_small": (lambda o, a, b: a @ b, [(128, 784), (784, 128)]),
    "conv": (lambda o, *a: o.conv(*a), [(64, 16, 28, 28), (32, 16, 3, 3), (32,)]),
    "softmax": (lambda o, x: o.softmax(x), [(4096, 1024)]),
    "layernorm": (lambda o, *a: o.norm(*a), [(4096, 1024), (1024,), (1024,)]),
    "gelu_chain": (lambda o, x: o.gelu(x * 1.5 + 0.25) * x, [(1 << 22,)]),
    "attention": (lambda o, *a: o.attend(*a), [(4, 8, 512, 64)] * 3),
}


def _like(name: str, *shapes: tuple[int, ...]) -> tuple[Fn, list[tuple[int, ...]]]:
    return KERNELS[name][0], list(shapes)


# The same operations on awkward shapes: primes, skinny and transposed.
OTHER_SHAPES: dict[str, tuple[Fn, list[tuple[int, ...]]]] = {
    "matmul_primes": _like("matmul_small", (509, 521), (521, 503)),
    "matmul_tall": _like("matmul_small", (8191, 67), (67, 31)),
    "matmul_flat": _like("matmul_small", (7, 1021), (1021, 2053)),
    "matmul_deep": _like("matmul_small", (37, 20011), (20011, 41)),
    "matmul_outer": _like("matmul_small", (1031, 13), (13, 1033)),
    "matmul_batched": _like("matmul_small", (61, 53, 47), (61, 47, 59)),
    "matmul_at_b": (lambda o, a, b: a.T @ b, [(1024, 512), (1024, 768)]),
    "matmul_a_bt": (lambda o, a, b: a @ b.T, [(512, 1024), (768, 1024)]),
    "matmul_flat_bt": (lambda o, a, b: a @ b.T, [(4, 1024), (4096, 1024)]),
    "matmul_8_rows": _like("matmul_small", (8, 2048), (2048, 4096)),
    "matmul_32_rows": _like("matmul_small", (32, 2048), (2048, 4096)),
    "matmul_16_rows_bt": (lambda o, a, b: a @ b.T, [(16, 2048), (4096, 2048)]),
    "matrix_vector": _like("matmul_small", (4093, 2053), (2053,)),
    "vector_matrix": _like("matmul_small", (2053,), (2053, 4093)),
    "conv_primes": _like("conv", (13, 17, 31, 29), (37, 17, 3, 3), (37,)),
    "conv_rgb": _like("conv", (4, 3, 224, 224), (16, 3, 3, 3), (16,)),
    "conv_deep": _like("conv", (2, 256, 14, 14), (256, 256, 3, 3), (256,)),
    "softmax_primes": _like("softmax", (1009, 1013)),
    "softmax_short": _like("softmax", (100003, 11)),
    "softmax_long": _like("softmax", (7, 50257)),
    "softmax_transposed": (lambda o, x: o.softmax(x.T), [(1024, 2048)]),
    "layernorm_primes": _like("layernorm", (3001, 769), (769,), (769,)),
    "layernorm_short": _like("layernorm", (50021, 37), (37,), (37,)),
    "layernorm_long": _like("layernorm", (307, 10007), (10007,), (10007,)),
    "conv_single": _like("conv", (1, 64, 56, 56), (64, 64, 3, 3), (64,)),
    "matmul_at_skinny": (lambda o, a, b: a.T @ b, [(4096, 16), (4096, 1024)]),
    "gelu_prime": _like("gelu_chain", (1000003,)),
    "attention_primes": _like("attention", *[(3, 5, 331, 47)] * 3),
    "attention_short": _like("attention", *[(32, 8, 37, 32)] * 3),
    "attention_long": _like("attention", *[(1, 1, 4096, 64)] * 3),
}

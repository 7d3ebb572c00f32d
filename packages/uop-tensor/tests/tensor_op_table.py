"""Every operation on tensors, once: ours, NumPy's answer, and PyTorch's if spelled apart.

The tests of values, gradients, layouts and opt levels, and the comparison with PyTorch, all come
from this table. Sizes are odd, and the usual row is longer than a vector.
"""

import functools
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from uop_tensor import Tensor, dtypes


def real(*shape, low=-2.0, high=2.0):
    """Distinct values, spaced so that finite differences cross no tie, no zero and no half."""

    def draw(rng):
        count = math.prod(shape)
        values = (
            low + (high - low) * (rng.permutation(count) + rng.uniform(0.2, 0.4, count)) / count
        )
        return values.reshape(shape).astype(np.float32)

    return draw


def whole(*shape, low=-9, high=9):
    return lambda rng: rng.integers(low, high, shape, np.int64)


def flags(*shape):
    return lambda rng: rng.random(shape) < 0.6


def given(values):
    return lambda rng: np.array(values, np.float32)


class Case(NamedTuple):
    """`torch` takes the module `torch` and then the inputs; without it, `ours` serves for both."""

    ours: Callable
    numpy: Callable
    inputs: list
    torch: Callable | None = None
    smooth: bool = True  # whether finite differences give the gradient

    def arrays(self, name):
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        return [np.asarray(draw(rng)) for draw in self.inputs]


X, ROW, CUBE = real(3, 19), real(19), real(3, 5, 7)
POSITIVE, UNIT = real(3, 19, low=0.3, high=3), real(3, 19, low=0.05, high=0.95)
INTS, COUNTS, FLAGS = whole(3, 19), whole(19, low=1, high=5), flags(3, 19)
ODDITIES = given([0.0, -0.0, np.nan, np.inf, -np.inf, 1.5, -2.5])
IMAGE, LABELS = real(2, 3, 7, 9), whole(3, low=0, high=19)

erf = np.vectorize(math.erf)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def fn(torch):
    return torch.nn.functional


def windows(x, k, stride, pad, dilation=(1, 1), fill=0.0):
    x = np.pad(x, [(0, 0), (0, 0), *pad], constant_values=fill)
    reach = [(n - 1) * d + 1 for n, d in zip(k, dilation, strict=True)]
    view = sliding_window_view(x, reach, (2, 3))
    return view[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def conv(x, w, stride=(1, 1), pad=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    patches = np.split(windows(x, w.shape[2:], stride, pad, dilation), groups, 1)
    parts = zip(patches, np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", p, k) for p, k in parts], 1)


def pool(x, how, k, stride, pad=((0, 0), (0, 0)), fill=0.0):
    return how(windows(x, k, stride, pad, fill=fill), (4, 5))


def attention(q, k, v, allowed=True, bias=0.0, scale=None):
    scores = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5) + bias
    return softmax(np.where(allowed, scores, -np.inf)) @ v


def picked(x, labels):
    return np.take_along_axis(x, labels[..., None], -1)[..., 0]


def surprise(x, labels):
    return -picked(np.log(softmax(x)), labels)


def binary_loss(p, t, positive=1):
    return -(positive * t * np.log(p) + (1 - t) * np.log(1 - p))


def scattered(x, index, src):
    x = x.copy()
    np.add.at(x, (np.arange(len(index))[:, None], index), src[: len(index), : index.shape[1]])
    return x


def overwritten(x, keys, index, src):
    x = x.copy()
    np.put_along_axis(x, keys.argsort(1)[:, :7], src, 1)
    np.put_along_axis(x[:, :5], index, 9.0, 0)
    return x


def conv_transposed(x, w):
    """At stride 2, padding 1 and output padding 1: a convolution of `x` with zeros put between."""
    spread = np.zeros((*x.shape[:2], 2 * x.shape[2] - 1, 2 * x.shape[3] - 1))
    spread[:, :, ::2, ::2] = x
    return conv(spread, w.swapaxes(0, 1)[:, :, ::-1, ::-1], pad=[(1, 2)] * 2)


def conv3(x, w):
    """With 2 groups, at stride 2 in depth, and with padding 1 in width."""
    x = np.pad(x, [(0, 0)] * 4 + [(1, 1)])
    patches = np.split(sliding_window_view(x, w.shape[2:], (2, 3, 4))[:, :, ::2], 2, 1)
    parts = zip(patches, np.split(w, 2), strict=True)
    return np.concatenate([np.einsum("ncdhwijk,ocijk->nodhw", p, k) for p, k in parts], 1)


def stamped(x, w, stride, dilation, groups):
    """A transposed convolution by its definition: each input element adds a copy of its kernel."""
    places, taps = np.array(x.shape[2:]), np.array(w.shape[2:])
    y = np.zeros((len(x), groups, w.shape[1], *((places - 1) * stride + (taps - 1) * dilation + 1)))
    x, w = x.reshape(len(x), groups, -1, *places), w.reshape(groups, -1, *w.shape[1:])
    for tap in np.ndindex(*taps):
        at = [slice(k * dilation, k * dilation + n * stride, stride) for k, n in np.c_[tap, places]]
        y[..., *at] += np.einsum("ngc...,gco->ngo...", x, w[..., *tap])
    return y.reshape(len(y), -1, *y.shape[3:])


def added(x, index, source):
    x = x.copy()
    np.add.at(x, (slice(None), index), 2 * source)
    return x


def stretched(x, *sizes):
    """Linear interpolation of the last axes, between the centres of their elements."""
    for k, new in enumerate(sizes, x.ndim - len(sizes)):
        at, old = (np.arange(new) + 0.5) * x.shape[k] / new - 0.5, np.arange(x.shape[k])
        x = np.apply_along_axis(functools.partial(np.interp, at, old), k, x)
    return x


def smoothed(x, y, w):
    spread = (-np.log(softmax(x)) * w).sum() / x.shape[-1]
    return (0.8 * (surprise(x, y) * w[y]).sum() + 0.2 * spread) / w[y].sum()


def unary(name, numpy, domain=X):
    def ours(x):
        return getattr(x, name)()

    def theirs(torch, x):
        return getattr(torch if hasattr(torch, name) else fn(torch), name)(x)

    return name, Case(ours, numpy, [domain], theirs)


def binary(name, numpy, a=X, b=ROW):
    return name, Case(lambda x, y: getattr(x, name)(y), numpy, [a, b])


# fmt: off
UNARY = dict([
    unary("neg", np.negative), unary("abs", np.abs), unary("sign", np.sign),
    unary("square", np.square), unary("reciprocal", np.reciprocal, POSITIVE),
    unary("sqrt", np.sqrt, POSITIVE), unary("rsqrt", lambda x: x**-0.5, POSITIVE),
    unary("exp", np.exp), unary("exp2", np.exp2), unary("expm1", np.expm1),
    unary("log", np.log, POSITIVE), unary("log2", np.log2, POSITIVE),
    unary("log10", np.log10, POSITIVE), unary("log1p", np.log1p, POSITIVE),
    unary("sin", np.sin), unary("cos", np.cos), unary("tan", np.tan, UNIT),
    unary("tanh", np.tanh), unary("erf", erf), unary("floor", np.floor), unary("ceil", np.ceil),
    unary("round", np.round), unary("trunc", np.trunc), unary("isnan", np.isnan, ODDITIES),
    unary("isinf", np.isinf, ODDITIES), unary("isfinite", np.isfinite, ODDITIES),
    unary("logical_not", np.logical_not, ODDITIES), unary("bitwise_not", np.invert, INTS),
    unary("relu", lambda x: np.maximum(x, 0)), unary("sigmoid", sigmoid),
    unary("silu", lambda x: x * sigmoid(x)), unary("logsigmoid", lambda x: np.log(sigmoid(x))),
    unary("softplus", lambda x: np.log1p(np.exp(x))),
    unary("elu", lambda x: np.where(x > 0, x, np.expm1(x))),
]) | {
    "relu6": Case(lambda x: (x * 4).relu6(), lambda x: (x * 4).clip(0, 6), [X],
                  lambda t, x: fn(t).relu6(x * 4)),
    "gelu": Case(lambda x: x.gelu(),
                 lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))), [X],
                 lambda t, x: fn(t).gelu(x, approximate="tanh")),
    "gelu exact": Case(lambda x: x.gelu(approximate="none"),
                       lambda x: x / 2 * (1 + erf(x / 2**0.5)), [X], lambda t, x: fn(t).gelu(x)),
    "leaky_relu": Case(lambda x: x.leaky_relu(0.2), lambda x: np.where(x > 0, x, x * 0.2), [X],
                       lambda t, x: fn(t).leaky_relu(x, 0.2)),
    "softplus beta": Case(lambda x: x.softplus(3, 4), lambda x: np.where(
        x * 3 > 4, x, np.log1p(np.exp(3 * x)) / 3), [X], lambda t, x: fn(t).softplus(x, 3, 4)),
}

ARITHMETIC = dict([
    binary("add", np.add), binary("sub", np.subtract), binary("mul", np.multiply),
    binary("div", np.divide, ROW, POSITIVE), binary("pow", np.power, POSITIVE),
    binary("atan2", np.arctan2),
    binary("maximum", np.maximum), binary("minimum", np.minimum),
    binary("floor_divide", np.floor_divide, INTS, COUNTS),
    binary("remainder", np.remainder, X, given(-0.7)),
    binary("eq", np.equal, INTS, COUNTS), binary("ne", np.not_equal, INTS, COUNTS),
    binary("lt", np.less, INTS, COUNTS), binary("le", np.less_equal, INTS, COUNTS),
    binary("gt", np.greater, INTS, COUNTS), binary("ge", np.greater_equal, INTS, COUNTS),
    binary("logical_and", np.logical_and, INTS, FLAGS),
    binary("logical_or", np.logical_or, INTS, FLAGS),
    binary("logical_xor", np.logical_xor, INTS, FLAGS),
    binary("bitwise_and", np.bitwise_and, INTS, COUNTS),
    binary("bitwise_or", np.bitwise_or, FLAGS, flags(19)),
    binary("bitwise_xor", np.bitwise_xor, INTS, COUNTS),
]) | {
    name: Case(f, f, inputs) for name, (f, inputs) in {
        "operators": (lambda x, y: (1 - x) * (2 + y) / (3 * y + 7) - 2 / (-x + 5), [X, ROW]),
        "small powers": (lambda x: x**2 + x**3 + x**-1 + x**0.5 + x**-0.5 + x**-2, [POSITIVE]),
        "other powers": (lambda x: x**5 + 1.5**x + abs(x) ** 1.7, [X]),
        "whole powers": (lambda x, n: x**n + 2**n + x**7, [INTS, COUNTS]),
        "whole division": (lambda x, n: x // -n + x % -n * 10 + 7 // n + -7 % n, [INTS, COUNTS]),
        "real division": (lambda x: x // 0.75 + 100 * (x % 0.75), [X]),
        "bits": (lambda x, n: (x << n) + (x >> n) + (~x & 6 | n ^ 1), [INTS, COUNTS]),
        "comparisons": (lambda x, y: (x < y) ^ (x >= 0.5) ^ (y < 1) ^ (x != x), [X, ROW]),
        "clip": (lambda x: x.clip(-1, 0.5), [X]),
    }.items()
} | {
    "remainder by tensor": Case(lambda x, y: x % y, np.remainder, [given([5.3, -5.3]), given(2.0)]),
    "nan_to_num": Case(lambda x: x.nan_to_num(2, neginf=-5), lambda x: np.nan_to_num(
        x, nan=2, posinf=np.finfo("f").max, neginf=-5), [ODDITIES], smooth=False),
    "lerp": Case(lambda x, y, w: x.lerp(y, w).lerp(y, 0.25),
                 lambda x, y, w: y + (x - y) * (1 - w) * 0.75, [X, ROW, UNIT]),
    "isclose": Case(lambda x: x.isclose(x.flip(0), 2.0, equal_nan=True) ^ x.isclose(x + 1e-6),
                    lambda x: np.isclose(x, x[::-1], 2, equal_nan=True) ^ np.isclose(x, x + 1e-6),
                    [ODDITIES]),
    "clamp": Case(lambda x, y: x.clamp(max=y), np.minimum, [X, ROW]),
    "where": Case(lambda c, x, y: c.where(x, y), np.where, [FLAGS, X, ROW],
                  lambda t, *a: t.where(*a)),
    "masked_fill": Case(lambda x, m: x.masked_fill(m, -3), lambda x, m: np.where(m, -3, x),
                        [X, flags(19)]),
    "casts": Case(lambda x: x.double().float() + x.int() + x.long() + x.bool(),
                  lambda x: x + 2 * np.trunc(x) + 1, [X]),
    "cast": Case(lambda x: x.cast(dtypes.u8).to(dtypes.i64), lambda x: x.astype(int), [POSITIVE],
                 lambda t, x: x.to(t.uint8).long()),
    "half": Case(lambda x: x.half().float() + x.bfloat16().float(), lambda x: 2 * x,
                 [given([0.5, -1.25, 3.0])], smooth=False),
}

MOVEMENT = {
    "like": Case(lambda x, y: x.t().mT.reshape_as(y).view_as(x).type_as(y) + y[0].expand_as(x),
                 lambda x, y: x + y[0], [X, real(57)]),
    "diagonal": Case(lambda x: x.diagonal(-1, 2, 0), lambda x: x.diagonal(-1, 2, 0), [CUBE]),
    "diagonal past the edge": Case(lambda x: x.diagonal(30), lambda x: x.diagonal(30), [X]),
    "diag": Case(lambda x: x.diag(2).diag(-1), lambda x: np.diag(np.diag(x, 2), -1), [X]),
    "meshgrid": Case(lambda *a: Tensor.stack(Tensor.meshgrid(*a, indexing="xy")),
                     lambda *a: np.stack(np.meshgrid(*a)), [real(2), real(3), real(5)],
                     lambda t, *a: t.stack(t.meshgrid(*a, indexing="xy"))),
    "pad reflect": Case(lambda x: x.pad((2, 6, 1, -1), "reflect"),
                        lambda x: np.pad(x, ((0, 0), (1, 0), (2, 6)), "reflect")[:, :-1], [CUBE],
                        lambda t, x: fn(t).pad(x, (2, 6, 1, -1), "reflect")),
    "pad replicate": Case(lambda x: x.pad((None, (0, 7), (2, 1)), mode="replicate"),
                          lambda x: np.pad(x, ((0, 0), (0, 7), (2, 1)), "edge"), [CUBE],
                          lambda t, x: fn(t).pad(x, (2, 1, 0, 7), "replicate")),
    "pad circular": Case(lambda x: x.pad((7, 2), "circular"),
                         lambda x: np.pad(x, ((0, 0), (0, 0), (7, 2)), "wrap"), [CUBE],
                         lambda t, x: fn(t).pad(x, (7, 2), "circular")),
    "reshape": Case(lambda x: x.reshape(7, -1), lambda x: x.reshape(7, 15), [CUBE]),
    "view": Case(lambda x: x.contiguous().view(-1).clone(), np.ravel, [CUBE]),
    "flatten": Case(lambda x: x.flatten(0, 1), lambda x: x.reshape(15, 7), [CUBE]),
    "unflatten": Case(lambda x: x.unflatten(1, (-1, 3)), lambda x: x.reshape(2, 5, 3),
                      [real(2, 15)]),
    "squeeze": Case(lambda x: x.unsqueeze(-1).unsqueeze(1).squeeze(3), lambda x: x[:, None], [X]),
    "permute": Case(lambda x: x.permute(2, 0, -2), lambda x: x.transpose(2, 0, 1), [CUBE]),
    "transpose": Case(lambda x: x.transpose(0, 2), lambda x: x.swapaxes(0, 2), [CUBE]),
    "T": Case(lambda x: x.T, lambda x: x.swapaxes(1, 2), [CUBE], lambda t, x: x.mT),
    "movedim": Case(lambda x: x.movedim(0, -1), lambda x: np.moveaxis(x, 0, -1), [CUBE]),
    "expand": Case(lambda x: x.expand(2, -1, 5).broadcast_to((1, 2, 3, 5)),
                   lambda x: np.broadcast_to(x, (1, 2, 3, 5)), [real(3, 1)]),
    "repeat": Case(lambda x: x.repeat(2, 1, 3), lambda x: np.tile(x, (2, 1, 3)), [real(3, 5)]),
    "repeat_interleave": Case(lambda x: x.repeat_interleave(2, dim=1), lambda x: x.repeat(2, 1),
                              [CUBE]),
    "flip": Case(lambda x: x.flip((0, 2)), lambda x: x[::-1, :, ::-1], [CUBE]),
    "roll": Case(lambda x: x.roll((1, -9), (0, 2)), lambda x: np.roll(x, (1, -9), (0, 2)), [CUBE]),
    "shrink": Case(lambda x: x.shrink((None, (2, 13))), lambda x: x[:, 2:13], [X],
                   lambda t, x: x[:, 2:13]),
    "pad": Case(lambda x: x.pad(((1, 0), (2, 3))), lambda x: np.pad(x, ((1, 0), (2, 3))), [X],
                lambda t, x: fn(t).pad(x, (2, 3, 1, 0))),
    "pad value": Case(lambda x: x.pad((None, (-2, 3)), value=7),
                      lambda x: np.pad(x[:, 2:], ((0, 0), (0, 3)), constant_values=7), [X],
                      lambda t, x: fn(t).pad(x, (-2, 3), value=7)),
    "cat": Case(lambda *a: Tensor.cat(a, dim=-1), lambda *a: np.concatenate(a, -1),
                [X, real(3, 0), real(3, 2)], lambda t, *a: t.cat(a, -1)),
    "stack": Case(lambda *a: Tensor.stack(a, 1), lambda *a: np.stack(a, 1), [X, X, X],
                  lambda t, *a: t.stack(a, 1)),
    "stack_with": Case(lambda x, y: x.stack_with(y), lambda *a: np.stack(a), [X, X],
                       lambda t, *a: t.stack(a)),
    "split": Case(lambda x: x.split(8, 1)[2] * x.split([16, 3], dim=1)[0][:, :3],
                  lambda x: x[:, 16:] * x[:, :3], [X]),
    "chunk": Case(lambda x: x.chunk(4, -1)[3], lambda x: x[:, 15:], [X]),
    "unbind": Case(lambda x: x.unbind(1)[3], lambda x: x[:, 3], [CUBE]),
    "tril": Case(lambda x: x.tril(1), lambda x: np.tril(x, 1), [CUBE]),
    "triu": Case(lambda x: x.triu(-1), lambda x: np.triu(x, -1), [CUBE]),
    "detach": Case(lambda x: x.detach() * x, np.square, [X], smooth=False),
}

INDEXING = {
    name: Case(f, f, inputs) for name, (f, inputs) in {
        "ints": (lambda x: x[1, -2], [CUBE]),
        "slices": (lambda x: x[1:, -4:99, :-2], [CUBE]),
        "strides": (lambda x: x[::2, 1::3, 1:6:2], [CUBE]),
        "none and dots": (lambda x: x[None, ..., 2, None], [CUBE]),
        "empty slice": (lambda x: x[:, 3:1], [CUBE]),
        "rows": (lambda x, i: x[i], [X, whole(2, 5, low=-3, high=3)]),
        "columns": (lambda x, i: x[:, i], [CUBE, whole(2, 3, low=-5, high=5)]),
        "neighbours": (lambda x, i, j: x[:, i, j],
                       [CUBE, whole(2, 1, low=0, high=5), whole(3, low=-7, high=7)]),
        "apart": (lambda x, i: x[:, i, :, i], [IMAGE, whole(5, low=0, high=3)]),
        "list": (lambda x: x[[2, 0, 2], 1:], [X]),
        "mask": (lambda x, m: x[m], [X, FLAGS]),
        "mask on an axis": (lambda x, m: x[:, m], [CUBE, flags(5)]),
    }.items()
} | {
    "backwards": Case(lambda x: x[::-1, 15:2:-4], lambda x: x[::-1, 15:2:-4], [X],
                      lambda t, x: x.flip(0)[:, [15, 11, 7, 3]]),
    "gather": Case(lambda x, i: x.gather(1, i), lambda x, i: np.take_along_axis(x[:2], i, 1),
                   [CUBE, whole(2, 9, 7, low=0, high=5)]),
    "scatter_add": Case(lambda x, i, s: x.scatter_add(1, i, s), scattered,
                        [real(3, 5), whole(2, 11, low=0, high=5), X],
                        lambda t, x, i, s: x.scatter_add(1, i, s[:2, :11])),
    "scatter": Case(lambda x, i, j, s: x.scatter(1, i.argsort(1)[:, :7], s).scatter(0, j, 9.0),
                    overwritten, [X, real(3, 19), whole(2, 5, low=0, high=3), real(3, 7)]),
    "index_add": Case(lambda x, i, s: x.index_add(1, i, s, alpha=2), added,
                      [real(3, 5), COUNTS, X]),
    "searchsorted": Case(lambda x, y: x.cumsum(0).searchsorted(y * 6, right=True),
                         lambda x, y: x.cumsum().searchsorted(y * 6, "right"), [COUNTS, INTS],
                         lambda t, x, y: t.searchsorted(x.cumsum(0), y * 6, right=True)),
    "searchsorted rows": Case(lambda x, y: x.sort().values.searchsorted(y),
                              lambda x, y: (x[:, None] < y[..., None]).sum(2), [INTS, whole(3, 7)],
                              lambda t, x, y: t.searchsorted(x.sort().values, y)),
    "index_select": Case(lambda x, i: x.index_select(1, i), lambda x, i: x[:, i], [CUBE, COUNTS]),
    "embedding": Case(lambda w, i: w.embedding(i), lambda w, i: w[i],
                      [X, whole(2, 5, low=0, high=3)], lambda t, w, i: fn(t).embedding(i, w)),
    "narrow": Case(lambda x, i: x.narrow(1, i, 5), lambda x, i: x[:, i : i + 5],
                   [X, whole(low=1, high=14)]),
    "update_slice": Case(lambda x, p, i: x.update_slice(p, i, 1),
                         lambda x, p, i: np.concatenate([x[:, :i], p, x[:, i + 3 :]], 1),
                         [X, real(3, 3), whole(low=1, high=16)],
                         lambda t, x, p, i: x.slice_scatter(p, 1, i, i + 3)),
    "one_hot": Case(lambda i: i.one_hot(5), lambda i: np.eye(5)[i], [COUNTS],
                    lambda t, i: fn(t).one_hot(i, 5).float()),
    "nonzero": Case(lambda m: m.nonzero(), np.argwhere, [FLAGS]),
}

REDUCTIONS = {
    "var unbiased": Case(lambda x: x.var(1, unbiased=True) + x.std(unbiased=True),
                         lambda x: x.var(1, ddof=1) + x.std(ddof=1), [X]),
    "var_mean": Case(lambda x: Tensor.stack(x.var_mean(0)),
                     lambda x: np.stack([x.var(0), x.mean(0)]), [X],
                     lambda t, x: t.stack(t.var_mean(x, 0, correction=0))),
    "top one": Case(lambda x: x.topk(1, 1).values, lambda x: x.max(1, keepdims=True), [CUBE]),
    "normalize": Case(lambda x: x.normalize(), lambda x: x / np.linalg.norm(x, 2, 1, True), [CUBE],
                      lambda t, x: fn(t).normalize(x)),
    "cosine_similarity": Case(
        lambda x, y: x.cosine_similarity(y),
        lambda x, y: x @ y / np.linalg.norm(x, axis=1) / np.linalg.norm(y), [X, ROW],
        lambda t, x, y: fn(t).cosine_similarity(x, y)),
    "sum": Case(lambda x: x.sum(), np.sum, [CUBE]),
    "sum axes": Case(lambda x: x.sum(dim=(0, -1), keepdim=True),
                     lambda x: x.sum((0, 2), keepdims=True), [CUBE]),
    "sum flags": Case(lambda x: x.sum(1), lambda x: x.sum(1), [FLAGS]),
    "sum nothing": Case(lambda x: x.sum(1), lambda x: x.sum(1), [real(3, 0)]),
    "prod": Case(lambda x: x.prod(1), lambda x: x.prod(1), [CUBE]),
    "prod zero": Case(lambda x: x.prod(), np.prod, [given([2.0, 0.0, -3.0])]),
    "max": Case(lambda x: x.max(1) + x.amax(), lambda x: x.max(1) + x.max(), [CUBE],
                lambda t, x: x.amax(1) + x.max()),
    "min": Case(lambda x: x.min((0, 2)) + x.amin(), lambda x: x.min((0, 2)) + x.min(), [CUBE],
                lambda t, x: x.amin((0, 2)) + x.min()),
    "min whole": Case(lambda x: x.amin(1), lambda x: x.min(1), [INTS]),
    "mean": Case(lambda x: x.mean(0), lambda x: x.mean(0), [X]),
    "var": Case(lambda x: x.var(-1), lambda x: x.var(-1), [X],
                lambda t, x: x.var(-1, correction=0)),
    "std": Case(lambda x: x.std((0, 1), correction=1), lambda x: x.std((0, 1), ddof=1), [CUBE]),
    "norm": Case(lambda x: x.norm(dim=1) + x.norm(1) + x.norm(math.inf),
                 lambda x: np.linalg.norm(x, axis=1) + abs(x).sum() + abs(x).max(), [X]),
    "any": Case(lambda x: x.any(0), lambda x: x.any(0), [FLAGS]),
    "all": Case(lambda x: x.all(0), lambda x: x.all(0), [FLAGS]),
    "argmax": Case(lambda x: x.argmax(1), lambda x: x.argmax(1), [INTS]),
    "argmin": Case(lambda x: x.argmin(None), np.argmin, [CUBE]),
    "argmax nan": Case(lambda x: x.argmax(0), np.argmax, [ODDITIES]),
    "softmax": Case(lambda x: x.softmax(-1), softmax, [X]),
    "log_softmax": Case(lambda x: x.log_softmax(dim=1), lambda x: np.log(softmax(x, 1)), [CUBE]),
    "logsumexp": Case(lambda x: x.logsumexp(1, True),
                      lambda x: np.log(np.exp(x).sum(1, keepdims=True)), [X]),
    "cumsum": Case(lambda x: x.cumsum(1), lambda x: x.cumsum(1), [CUBE]),
    "cumsum whole": Case(lambda x: x.cumsum(-1), lambda x: x.cumsum(-1), [FLAGS]),
    "cumprod": Case(lambda x: x.cumprod(0), lambda x: x.cumprod(0), [X]),
    "sort": Case(lambda x: x.sort(1).values, lambda x: np.sort(x, 1), [CUBE]),
    "argsort": Case(lambda x: x.argsort(dim=1, descending=True, stable=True),
                    lambda x: np.argsort(-x, 1, stable=True), [INTS]),
    "topk": Case(lambda x: x.topk(4).values, lambda x: -np.sort(-x)[:, :4], [X]),
    "topk least": Case(lambda x: x.topk(2, 0, False).indices, lambda x: x.argsort(0)[:2], [X]),
}

PRODUCTS = {
    f"matmul {a} {b}": Case(lambda x, y: x.matmul(y), np.matmul, [real(*a), real(*b)])
    for a, b in [((7, 5), (5, 19)), ((5,), (5, 3)), ((3, 5), (5,)), ((2, 3, 5), (5, 7)),
                 ((5,), (2, 5, 3)), ((2, 1, 3, 5), (3, 5, 2)), ((3, 0), (0, 2))]
} | {
    f"einsum {text}": Case(lambda *a, text=text: Tensor.einsum(text, *a),
                           lambda *a, text=text: np.einsum(text, *a), [real(*s) for s in shapes],
                           lambda t, *a, text=text: t.einsum(text, *a))
    for text, *shapes in [("bij,bkj->bki", (2, 3, 5), (2, 7, 5)), ("ii->i", (5, 5)),
                          ("...j,ji", (2, 3, 5), (5, 3)), ("ij,jk,kl->l", (2, 3), (3, 5), (5, 3))]
} | {
    "matmul whole": Case(lambda x, y: x @ y, np.matmul, [INTS, COUNTS]),
    "linear": Case(lambda x, w, b: x.linear(w, b), lambda x, w, b: x @ w + b,
                   [CUBE, real(7, 19), ROW], lambda t, x, w, b: fn(t).linear(x, w.T, b)),
    "dot": Case(lambda x, y: x.dot(y), np.dot, [ROW, ROW]),
    "outer": Case(lambda x, y: x.outer(y), np.outer, [real(3), ROW]),
}

WINDOWS = {
    "conv2d": Case(lambda x, w, b: x.conv2d(w, b, 1),
                   lambda x, w, b: conv(x, w, pad=((1, 1), (1, 1))) + b[:, None, None],
                   [IMAGE, real(5, 3, 3, 3), real(5)], lambda t, *a: fn(t).conv2d(*a, padding=1)),
    "conv2d all": Case(lambda x, w: x.conv2d(w, None, (2, 0), (2, 1), dilation=(1, 2), groups=3),
                       lambda x, w: conv(x, w, (2, 1), ((2, 2), (0, 0)), (1, 2), 3),
                       [IMAGE, real(6, 1, 3, 2)],
                       lambda t, x, w: fn(t).conv2d(x, w, None, (2, 1), (2, 0), (1, 2), 3)),
    "conv1d": Case(lambda x, w: x.conv1d(w, padding="same"),
                   lambda x, w: conv(x[None, :, None], w[:, :, None], pad=[(0, 0), (2, 2)])
                   .squeeze(),
                   [X, real(2, 3, 5)], lambda t, x, w: fn(t).conv1d(x, w, padding="same")),
    "conv_transpose2d": Case(
        lambda x, w: x.conv_transpose2d(w, stride=2, padding=1, output_padding=1), conv_transposed,
        [real(2, 3, 3, 5), real(3, 2, 3, 3)],
        lambda t, x, w: fn(t).conv_transpose2d(x, w, None, 2, 1, 1)),
    "conv3d": Case(lambda x, w: x.conv3d(w, stride=(2, 1, 1), padding=(0, 0, 1), groups=2), conv3,
                   [real(1, 2, 5, 3, 4), real(4, 1, 2, 2, 3)],
                   lambda t, x, w: fn(t).conv3d(x, w, None, (2, 1, 1), (0, 0, 1), groups=2)),
    "conv_transpose1d": Case(
        lambda x, w, b: x.conv_transpose1d(w, b, stride=3, padding=2, dilation=2, groups=2),
        lambda x, w, b: stamped(x[None], w, 3, 2, 2)[0, :, 2:-2] + b[:, None],
        [real(4, 5), real(4, 3, 3), real(6)],
        lambda t, *a: fn(t).conv_transpose1d(*a, 3, 2, 0, 2, 2)),
    "conv_transpose2d groups": Case(
        lambda x, w: x.conv_transpose2d(w, stride=2, groups=3), lambda *a: stamped(*a, 2, 1, 3),
        [real(2, 3, 2, 3), real(3, 2, 3, 2)],
        lambda t, *a: fn(t).conv_transpose2d(*a, stride=2, groups=3)),
    "conv_transpose3d": Case(lambda x, w: x.conv_transpose3d(w), lambda *a: stamped(*a, 1, 1, 1),
                             [real(1, 2, 2, 3, 2), real(2, 3, 2, 1, 2)],
                             lambda t, *a: fn(t).conv_transpose3d(*a)),
    "max_pool3d": Case(lambda x: x.max_pool3d((2, 3, 3), (1, 2, 3)),
                       lambda x: sliding_window_view(x, (2, 3, 3), (1, 2, 3))[:, :, ::2, ::3]
                       .max((4, 5, 6)),
                       [IMAGE], lambda t, x: fn(t).max_pool3d(x, (2, 3, 3), (1, 2, 3))),
    "avg_pool3d": Case(lambda x: x.avg_pool3d(3),
                       lambda x: x[:, :, :6].reshape(2, 1, 3, 2, 3, 3, 3).mean((2, 4, 6)), [IMAGE],
                       lambda t, x: fn(t).avg_pool3d(x, 3)),
    "adaptive_avg_pool2d": Case(lambda x: x.adaptive_avg_pool2d((2, 3)),
                                lambda x: pool(x, np.mean, (4, 3), (3, 3)), [IMAGE],
                                lambda t, x: fn(t).adaptive_avg_pool2d(x, (2, 3))),
    "adaptive_avg_pool1d": Case(lambda x: x.adaptive_avg_pool1d(2),
                                lambda x: np.stack([x[..., :4].mean(2), x[..., 3:].mean(2)], 2),
                                [CUBE], lambda t, x: fn(t).adaptive_avg_pool1d(x, 2)),
    "adaptive_avg_pool3d": Case(lambda x: x.adaptive_avg_pool3d(1),
                                lambda x: x.mean((1, 2, 3), keepdims=True), [IMAGE],
                                lambda t, x: fn(t).adaptive_avg_pool3d(x, 1)),
    "interpolate": Case(lambda x: x.interpolate((14, 4)),
                        lambda x: x.repeat(2, 2)[..., [0, 2, 4, 6]], [IMAGE],
                        lambda t, x: fn(t).interpolate(x, (14, 4))),
    "interpolate bilinear": Case(lambda x: x.interpolate((11, 4), mode="bilinear"),
                                 lambda x: stretched(x, 11, 4), [real(1, 2, 5, 9)],
                                 lambda t, x: fn(t).interpolate(x, (11, 4), mode="bilinear")),
    "max_pool2d": Case(lambda x: x.max_pool2d(), lambda x: pool(x, np.max, (2, 2), (2, 2)), [IMAGE],
                       lambda t, x: fn(t).max_pool2d(x, 2)),
    "max_pool2d overlap": Case(lambda x: x.max_pool2d(3, 2, 1),
                               lambda x: pool(x, np.max, (3, 3), (2, 2), [(1, 1)] * 2, -np.inf),
                               [IMAGE], lambda t, x: fn(t).max_pool2d(x, 3, 2, 1)),
    "max_pool1d": Case(lambda x: x.max_pool1d(3, ceil_mode=True),
                       lambda x: np.maximum.reduceat(x, [0, 3, 6], 2), [CUBE],
                       lambda t, x: fn(t).max_pool1d(x, 3, ceil_mode=True)),
    "avg_pool2d": Case(lambda x: x.avg_pool2d((3, 2), (2, 1), (1, 0)),
                       lambda x: pool(x, np.mean, (3, 2), (2, 1), ((1, 1), (0, 0))), [IMAGE],
                       lambda t, x: fn(t).avg_pool2d(x, (3, 2), (2, 1), (1, 0))),
    "avg_pool1d": Case(lambda x: x.avg_pool1d(3, 3, 1, count_include_pad=False),
                       lambda x: np.add.reduceat(x, [0, 2, 5], 2) / [2, 3, 2], [CUBE],
                       lambda t, x: fn(t).avg_pool1d(x, 3, 3, 1, count_include_pad=False)),
}

QKV = [real(2, 5, 3), real(2, 7, 3), real(2, 7, 4)]
LAYERS = {
    "layer_norm": Case(
        lambda x, w, b: x.layer_norm(w, b),
        lambda x, w, b: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * w + b,
        [X, ROW, ROW], lambda t, x, w, b: fn(t).layer_norm(x, (19,), w, b)),
    "rms_norm": Case(
        lambda x, w: x.rms_norm(w, 0.1),
        lambda x, w: x / np.sqrt((x * x).mean(1) + 0.1)[:, None] * w,
        [X, ROW], lambda t, x, w: fn(t).rms_norm(x, (19,), w, 0.1)),
    "attention causal": Case(
        lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True),
        lambda *a: attention(*a, np.tri(5, 7)), QKV,
        lambda t, *a: fn(t).scaled_dot_product_attention(*a, is_causal=True)),
    "attention mask": Case(
        lambda q, k, v, m: q.scaled_dot_product_attention(k, v, m, scale=0.3),
        lambda *a: attention(*a, scale=0.3), [*QKV, flags(5, 7)],
        lambda t, *a: fn(t).scaled_dot_product_attention(*a, scale=0.3)),
    "attention groups": Case(
        lambda q, k, v, b: q.scaled_dot_product_attention(k, v, b, enable_gqa=True),
        lambda q, k, v, b: attention(q, k.repeat(3, 0), v.repeat(3, 0), bias=b),
        [real(6, 5, 3), *QKV[1:], real(5, 7)],
        lambda t, *a: fn(t).scaled_dot_product_attention(*a, enable_gqa=True)),
    "cross_entropy": Case(lambda x, y: x.cross_entropy(y), lambda x, y: surprise(x, y).mean(),
                          [X, LABELS], lambda t, x, y: fn(t).cross_entropy(x, y)),
    "cross_entropy ignoring": Case(
        lambda x, y: x.cross_entropy(y, ignore_index=-1),
        lambda x, y: surprise(x, y)[y >= 0].mean(),
        [CUBE, whole(3, 5, low=-1, high=2)],
        lambda t, x, y: fn(t).cross_entropy(x.movedim(2, 1), y, ignore_index=-1)),
    "cross_entropy smoothed": Case(
        lambda x, y, w: x.cross_entropy(y, weight=w / 2, label_smoothing=0.2), smoothed,
        [X, LABELS, COUNTS],
        lambda t, x, y, w: fn(t).cross_entropy(x, y, w / 2, label_smoothing=0.2)),
    "cross_entropy soft": Case(
        lambda x, p: x.cross_entropy(p, reduction="none"),
        lambda x, p: -(np.log(softmax(x)) * p).sum(1), [X, UNIT],
        lambda t, x, p: fn(t).cross_entropy(x, p, reduction="none")),
    "nll_loss": Case(lambda x, y: x.nll_loss(y, reduction="sum"), lambda x, y: -picked(x, y).sum(),
                     [X, LABELS], lambda t, x, y: fn(t).nll_loss(x, y, reduction="sum")),
    "mse_loss": Case(lambda x, y: x.mse_loss(y), lambda x, y: ((x - y) ** 2).mean(), [X, X],
                     lambda t, *a: fn(t).mse_loss(*a)),
    "l1_loss": Case(lambda x, y: x.l1_loss(y), lambda x, y: abs(x - y).mean(), [X, UNIT],
                    lambda t, *a: fn(t).l1_loss(*a)),
    "binary_cross_entropy": Case(lambda p, y: p.binary_cross_entropy(y),
                                 lambda p, y: binary_loss(p, y).mean(), [UNIT, UNIT],
                                 lambda t, *a: fn(t).binary_cross_entropy(*a)),
    "with logits": Case(
        lambda x, y, w: x.binary_cross_entropy_with_logits(y, pos_weight=w.float()),
        lambda x, y, w: binary_loss(sigmoid(x), y, w).mean(), [X, UNIT, COUNTS],
        lambda t, x, y, w: fn(t).binary_cross_entropy_with_logits(x, y, pos_weight=w.float())),
    "smooth_l1_loss": Case(
        lambda x, y: x.smooth_l1_loss(y, beta=0.7),
        lambda x, y: np.where(abs(x - y) < 0.7, (x - y) ** 2 / 1.4, abs(x - y) - 0.35).mean(),
        [X, UNIT], lambda t, x, y: fn(t).smooth_l1_loss(x, y, beta=0.7)),
    "huber_loss": Case(
        lambda x, y: x.huber_loss(y, delta=0.7),
        lambda x, y: np.where(abs(x - y) < 0.7, (x - y) ** 2 / 2, 0.7 * (abs(x - y) - 0.35)).mean(),
        [X, UNIT], lambda t, x, y: fn(t).huber_loss(x, y, delta=0.7)),
    "kl_div": Case(lambda x, p: x.kl_div(p, reduction="batchmean"),
                   lambda x, p: (p * (np.log(p) - x)).sum() / 3, [X, POSITIVE],
                   lambda t, *a: fn(t).kl_div(*a, reduction="batchmean")),
    "kl_div of logarithms": Case(
        lambda x, y: x.kl_div(y, reduction="none", log_target=True),
        lambda x, y: np.exp(y) * (y - x), [X, X],
        lambda t, *a: fn(t).kl_div(*a, reduction="none", log_target=True)),
    "dropout off": Case(lambda x: x.dropout(0.5), lambda x: x, [X],
                        lambda t, x: fn(t).dropout(x, 0.5, training=False)),
    "multinomial sure": Case(lambda p: p.multinomial(1), lambda p: p.argmax(1)[:, None],
                             [given([[0, 0, 3], [0.5, 0, 0]])]),
}

CREATION = {
    "constants": Case(lambda: Tensor.full((2, 3), 1.5) + Tensor.zeros(3) + Tensor.ones(2, 1),
                      lambda: np.full((2, 3), 2.5), [],
                      lambda t: t.full((2, 3), 1.5) + t.zeros(3) + t.ones(2, 1)),
    "likes": Case(lambda x: x.full_like(3) + x.zeros_like() + x.ones_like(), lambda x: x * 0 + 4,
                  [INTS], lambda t, x: t.full_like(x, 3) + t.zeros_like(x) + t.ones_like(x)),
    "arange": Case(lambda: Tensor.arange(19) * Tensor.arange(40, 3, -2),
                   lambda: np.arange(19) * np.arange(40, 3, -2), [],
                   lambda t: t.arange(19) * t.arange(40, 3, -2)),
    "arange real": Case(lambda: Tensor.arange(0, 1, 0.3), lambda: np.arange(0, 1, 0.3), [],
                        lambda t: t.arange(0, 1, 0.3)),
    "linspace": Case(lambda: Tensor.linspace(-1, 2, 7), lambda: np.linspace(-1, 2, 7), [],
                     lambda t: t.linspace(-1, 2, 7)),
    "eye": Case(lambda: Tensor.eye(3, 5), lambda: np.eye(3, 5), [], lambda t: t.eye(3, 5)),
}
# fmt: on

GROUPS = [UNARY, ARITHMETIC, MOVEMENT, INDEXING, REDUCTIONS, PRODUCTS, WINDOWS, LAYERS, CREATION]
CASES = {name: case for group in GROUPS for name, case in group.items()}
assert len(CASES) == sum(map(len, GROUPS)), "two cases have one name"


def is_real(array):
    return array.dtype.kind == "f"


def weights_for(shape):
    """What each element of a result counts for in the loss that the gradient tests take."""
    return np.random.default_rng(0).uniform(0.5, 1.5, shape).astype(np.float32)


def build(name, permuted=False, dtype=None):
    """A case's lazy result, and its float inputs, which are parameters."""
    inputs, params = [], []
    for array in CASES[name].arrays(name):
        kind = dtype if is_real(array) else None
        x = Tensor(array.T if permuted else array, kind)
        x = x.requires_grad_(is_real(array))
        params += [x] * is_real(array)
        inputs.append(x.permute(*reversed(range(x.ndim))) if permuted else x)
    return CASES[name].ours(*inputs), params


def value_and_gradients(name, permuted=False):
    y, params = build(name, permuted)
    if not y.requires_grad:
        return [y]
    (y * Tensor(weights_for(y.shape))).sum().backward(params)
    return [y, *(p.grad for p in params)]


def run_together(name, compute):
    """`compute` for each case in the group of `name`, all in one plan, as arrays by name."""
    group = next(group for group in GROUPS if name in group)
    lazy = {each: compute(each) for each in group}
    Tensor.realize_all(*(t for tensors in lazy.values() for t in tensors))
    return {each: [t.numpy() for t in tensors] for each, tensors in lazy.items()}

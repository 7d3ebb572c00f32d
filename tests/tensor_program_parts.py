"""What a random Tensor program is made of: its inputs, and lines of Python that use them.

A program for `fast` numerics is compared with float64, so it must not turn a rounding error into a
jump. Each value has a roughness: small multiples of 1/8 are GRID, their sums of products are still
EXACT in f32, and all else is ROUNDED. Only values that are not ROUNDED may meet an op with a kink.
"""

import math
import random
from dataclasses import dataclass, field

import numpy as np

from uop_tensor import Tensor, dtypes, no_grad, scan

GRID, EXACT, ROUNDED = 0, 1, 2
DTYPES = ["bool", "u8", "i8", "i16", "u16", "i32", "i64", "f16", "bf16", "f32", "f64"]
# 0, 1, primes, and one either side of each number of lanes.
SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 11, 13, 15, 16, 17, 23, 31, 32, 33, 63, 64, 65]
LENGTHS = [47, 64, 67, 95, 96, 97, 101, 112, 127, 128, 129, 131, 160, 193]
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 3e38, -1.0, 0.5, 2.5]
LAYOUTS = ["plain"] * 4 + ["permuted"] * 2 + ["padded", "broadcast", "strided"]
MOST_ELEMENTS, MOST_PRODUCTS = 260_000, 2_500_000


@dataclass
class Program:
    """`lines` compute the `outputs` from the `inputs`, each an (array, dtype, requires_grad).

    The lines may name the `sizes`. `updates` has the next value of each input that is state.
    """

    seed: int
    inputs: dict = field(default_factory=dict)
    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    loss: str | None = None
    sizes: dict = field(default_factory=dict)
    updates: dict = field(default_factory=dict)

    def __str__(self):
        heads = [f"# {name}: {x.shape} {d}" for name, (x, d, _) in self.inputs.items()]
        lines = [f"{name} = {text}" for name, text in [*self.sizes.items(), *self.lines]]
        lines += [f"{name}.assign({text})" for name, text in self.updates.items()]
        return "\n".join([*heads, *lines, f"# outputs {self.outputs}, gradients of {self.loss}"])

    def tensors(self, wide=False):
        """Fresh inputs. With `wide`, f32 ones are f64."""
        found = self.inputs.values()
        return tuple(tensor(x, "f64" if wide and d == "f32" else d, g) for x, d, g in found)

    def __call__(self, tensors, wide=False):
        """The lazy outputs, then the gradients, and last the next state."""
        names = namespace(wide) | self.sizes | dict(zip(self.inputs, tensors, strict=True))
        for name, text in self.lines:
            names[name] = eval(text, names)
        params = [t for t in tensors if t.requires_grad] if self.loss else []
        for t in params:
            t.grad = None
        if params and wide and not names[self.loss].requires_grad:
            for t in params:  # written out, a scan of one step may not reach them at all
                t.grad = t.detach().zeros_like()
        elif params:
            names[self.loss].backward(params)
        with no_grad():
            state = [eval(text, names) for text in self.updates.values()]
        return [names[name] for name in self.outputs] + [t.grad for t in params] + state


def namespace(wide=False):
    names = {name: getattr(dtypes, name) for name in DTYPES}
    return (
        names
        | {"Tensor": Tensor, "inf": math.inf, "scan": scan, "loop": loop, "put": put}
        | ({"f32": dtypes.f64, "scan": loop} if wide else {})
    )


MOST_WRITTEN_STEPS = 300  # a mask may leave tens of thousands of rows


def loop(body, carry, xs, reverse=False):
    """What `scan` means, written out. A loop too long for that is left to the interpreter."""
    if not 0 < len(xs) <= MOST_WRITTEN_STEPS:
        return scan(body, carry, xs, reverse=reverse)
    ys = []
    for t in range(len(xs))[:: -1 if reverse else 1]:
        carry, y = body(carry, xs[t])
        ys.append(y)
    return carry, Tensor.stack(ys[:: -1 if reverse else 1])


def put(x, index, value):
    y = x.clone()
    y[index] = value
    return y


def tensor(array, dtype, requires_grad):
    return Tensor(array, getattr(dtypes, dtype), requires_grad)


class UnsuitedError(Exception):
    """This step does not suit its operand; another is tried."""


class Builder:
    """Adds to a program. Each line is tried on lazy tensors, which gives its shape and dtype."""

    def __init__(self, seed, exact):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.exact = self.random.choice, exact
        self.program, self.names, self.rough, self.values = Program(seed), namespace(), {}, []
        self.indices = set()
        self.specials = exact and self.chance(0.3)

    def chance(self, p):
        return self.random.random() < p

    def let(self, text, rough):
        try:
            value = eval(text, self.names)
        except (ValueError, TypeError) as refusal:
            raise UnsuitedError from refusal
        if value.numel() > MOST_ELEMENTS:
            raise UnsuitedError
        name = f"v{len(self.program.lines)}"
        self.program.lines.append((name, text))
        return self.named(name, value, rough if value.dtype.is_float else GRID)

    def named(self, name, value, rough):
        self.names[name], self.rough[name] = value, rough
        self.values.append(name)
        return name

    def input(self, shape, dtype="f32", learns=True, below=None, less=0):
        """With `below`, it holds indices that are more than `less` below that."""
        if math.prod(shape) > MOST_ELEMENTS:
            raise UnsuitedError
        rng, rough = self.rng, GRID
        if below is not None or dtype == "bool":
            array = rng.integers(0, (below or 2) - less, shape)
        elif dtype[0] in "ui":
            limits = np.iinfo(getattr(dtypes, dtype).numpy)
            array = rng.integers(max(limits.min, -9), 10, shape)
            odd = [limits.min, limits.max, limits.max - 1, limits.max // 3]
        elif (self.exact or self.chance(0.3)) and self.chance(0.85):
            array, rough, odd = rng.standard_normal(shape).astype(np.float32), EXACT, SPECIAL
        else:
            array, odd = rng.integers(-12, 13, shape) / 8, SPECIAL
        if self.specials and below is None and dtype != "bool":
            rate = min(0.2, 4 / max(math.prod(shape), 1))
            array = np.where(rng.random(shape) < rate, rng.choice(odd, shape), array)
        halves = ["f16", "bf16"] * self.exact
        learns = learns and dtype in ["f32", "f64", *halves] and self.chance(0.8)
        name = self.add_input(np.asarray(array), dtype, learns, rough, below, less)
        is_half = dtype in ("f16", "bf16")
        return self.let(f"{name}.cast(f32)", rough) if is_half and not self.exact else name

    def add_input(self, array, dtype, learns, rough, below, less):
        name = f"x{len(self.program.inputs)}"
        self.program.inputs[name] = (array, dtype, learns)
        self.indices |= set() if below is None else {name}
        return self.named(name, tensor(array, dtype, learns), rough)

    def operand(self, shape, dtype="f32", layouts=LAYOUTS):
        """An input of this shape: plain, permuted, padded, broadcast or strided."""
        shape, axes = tuple(shape), range(len(shape))
        how = self.pick(layouts)
        if how == "plain" or not shape:
            return self.input(shape, dtype)
        if how == "permuted":
            order = self.random.sample(axes, len(shape))
            stored, view = [shape[order.index(k)] for k in axes], f".permute({order})"
        elif how == "padded":
            pads = [(self.pick([0, 1, 2]), self.pick([0, 0, 3])) for _ in axes]
            pads = [pad if sum(pad) <= n else (0, 0) for pad, n in zip(pads, shape, strict=True)]
            stored, view = [shape[k] - sum(pads[k]) for k in axes], f".pad({pads})"
        elif how == "broadcast":
            stored, view = [self.pick([1, n]) for n in shape], f".expand({shape})"
        else:
            stored, view = [*shape[:-1], 2 * shape[-1] + 1], "[..., 1::2]"
        x = self.input(tuple(stored), dtype)
        return self.let(x + view, self.rough[x])

    def shape(self):
        while True:
            shape = [self.pick(SIZES) for _ in range(self.pick([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4]))]
            if math.prod(max(n, 1) for n in shape) <= 6000:
                return shape

    def dtype(self):
        return self.pick(DTYPES) if self.chance(0.45) else "f32"

    def partner(self, x, shape=None):
        """A value that broadcasts against `x`: an earlier one if there is one, or a new one."""
        t = self.names[x]
        shape = t.shape if shape is None else shape
        earlier = [y for y in self.values if y != x and self.names[y].shape == tuple(shape)]
        if earlier and self.chance(0.6):
            return self.pick(earlier)
        shape = [n if self.chance(0.75) else 1 for n in shape[self.pick([0, 0, 1]) :]]
        return self.operand(shape, self.dtype() if self.chance(0.3) else self.dtype_of(x))

    def dtype_of(self, x):
        return str(self.names[x].dtype)

    def axis(self, x, least=0):
        """An axis of `x`, most often the last, and its size."""
        shape = self.names[x].shape
        if not shape:
            raise UnsuitedError
        k = len(shape) - 1 if self.chance(0.4) else self.random.randrange(len(shape))
        if shape[k] < least:
            raise UnsuitedError
        return k, shape[k]

    def sharp(self, *xs):
        """The roughness of a kinked op of `xs`."""
        rough = max(self.rough[x] for x in xs)
        if rough == ROUNDED and not self.exact:
            raise UnsuitedError
        return rough

    def summed(self, *xs):
        """The roughness of a sum of products of `xs`."""
        return EXACT if all(self.rough[x] == GRID for x in xs) else ROUNDED

    def real(self, x):
        return x if self.names[x].dtype.is_float else self.let(f"({x} != 0).cast(f32)", GRID)

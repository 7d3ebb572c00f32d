"""The state of a random program while it grows: its values, its memory, and the dice."""

from __future__ import annotations

import copy
import math
import random
from collections.abc import Sequence
from enum import Flag, auto
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from uop_ir.dtype import DType, dtypes
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.typecheck import Shape

T = TypeVar("T")


class Feature(Flag):
    """What a random program may hold, beyond elementwise ops on scalars read from buffers."""

    SCALARS = 0
    SHAPES = auto()  # values with axes, and the movement ops
    REDUCTIONS = auto()
    MEMORY = auto()  # allocs, and stores in place or into a part
    LOOPS = auto()
    CALLS = auto()
    MATH = auto()
    GRADIENTS = auto()
    SPECIALS = auto()  # NaN, infinities, signed zeros, subnormals and the ends of the integers
    EXTENSIONS = auto()  # the ops, dtypes and empty axes that are not in the language
    LARGE = auto()  # shapes that are worth vectors, tiles and threads
    FAULTS = auto()  # now and then, an operand that is not made safe
    NARROW = auto()  # with the extensions, i8, i16 and u16

    LANGUAGE = SHAPES | REDUCTIONS | MEMORY | LOOPS | CALLS | MATH | GRADIENTS | SPECIALS


_SMALL_SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8)
_LARGE_SIZES = (1, 2, 3, 6, 8, 15, 16, 17, 32, 33, 48, 64, 67, 100, 128, 257, 600, 1100)


class RandomValues:
    """`values` may be used by later steps. `versions` holds the latest version of each storage."""

    def __init__(self, seed: int, features: Feature) -> None:
        self.random, self.features = random.Random(seed), features
        self.values: list[UOp] = []
        self.versions: list[UOp] = []
        self.data: dict[UOp, NDArray[Any]] = {}
        self.reads_memory = True
        self.most = 2**17 if Feature.LARGE in features else 300  # elements in a value
        self.numbers = iter(range(2**31))
        more = Feature.EXTENSIONS in features
        self.floats = [dtypes.f32] * 4 + [dtypes.f64] * more
        self.ints = [dtypes.i32] * 2 + [dtypes.i64, dtypes.u8] * more
        self.ints += [dtypes.i8, dtypes.i16, dtypes.u16] * (more and Feature.NARROW in features)
        self.arithmetic = self.floats * 2 + self.ints
        self.dtypes = [*self.arithmetic, dtypes.bool] + [dtypes.f16, dtypes.bf16] * more

    def inside(self, values: Sequence[UOp], features: Feature) -> RandomValues:
        """A builder for a call's or a loop's body, which starts from `values` and constants."""
        inner = copy.copy(self)
        inner.values, inner.reads_memory = list(values), False
        inner.features = self.features & features
        return inner

    # ---- Dice

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def between(self, low: int, high: int) -> int:
        return self.random.randint(low, high)

    def choose(self, options: Sequence[T]) -> T:
        return self.random.choice(options)

    def offered(self, always: Sequence[T], extensions: Sequence[T]) -> T:
        return self.choose([*always, *(extensions if Feature.EXTENSIONS in self.features else ())])

    def risks_a_fault(self) -> bool:
        return Feature.FAULTS in self.features and self.chance(0.15)

    def size(self) -> int:
        if Feature.EXTENSIONS in self.features and self.chance(0.01):
            return 0
        return self.choose(_LARGE_SIZES if Feature.LARGE in self.features else _SMALL_SIZES)

    def shape(self, least_rank: int = 0) -> Shape:
        if not least_rank and Feature.SHAPES not in self.features:
            return ()
        rank = max(least_rank, self.choose((0, 1, 1, 2, 2, 2, 3, 3, 4)))
        while math.prod(shape := tuple(self.size() for _ in range(rank))) > self.most:
            pass
        return shape

    def contents(self, dtype: DType, size: int) -> NDArray[Any]:
        """Mostly tame numbers, since one NaN hides every other error in a sum."""
        rng = np.random.default_rng(self.random.getrandbits(32))
        if dtype is dtypes.bool:
            return rng.random(size) < 0.5
        if dtype.is_int or self.chance(0.15):
            data = rng.integers(-9, 10, size).astype(dtype.numpy)
        else:
            data = (rng.standard_normal(size) * self.choose((0.1, 1, 1, 4))).astype(dtype.numpy)
        if Feature.SPECIALS in self.features and self.chance(0.3) and size:
            for _ in range(self.between(1, min(size, 4))):
                data[rng.integers(size)] = dtype.convert(self.choose(_specials(dtype)))
        return data

    # ---- Operands

    def constant(self, dtype: DType, shape: Shape = ()) -> UOp:
        """Often one that tempts a simplifier."""
        if self.chance(0.5):
            return UOp.const(self.choose((0, 1, 1, -1, 2, 2, 3, 4, 8)), dtype, shape)
        return UOp.const(self.contents(dtype, 1)[0].item(), dtype, shape)

    def buffer(self, dtype: DType, size: int) -> UOp:
        node = UOp.buffer(len(self.data), dtype, size)
        self.data[node] = self.contents(dtype, size)
        return node

    def fresh(self, dtype: DType, shape: Shape) -> UOp:
        """A new input, or a constant where memory cannot be read."""
        if not self.reads_memory:
            return self.constant(dtype, shape)
        self.versions.append(buffer := self.buffer(dtype, max(math.prod(shape), 1)))
        if 0 in shape:
            return buffer.load().shrink([0], (0,)).reshape(shape)
        return buffer.load().reshape(shape) if shape else buffer.at(0).load()

    def recent(self, candidates: Sequence[UOp]) -> UOp:
        """Late values are favoured, which makes programs deep and not only wide."""
        return self.choose(candidates[-2:] if self.chance(0.6) else candidates)

    def pick(self, allowed: Sequence[DType], least_rank: int = 0) -> UOp:
        """A value of one of these dtypes, of any shape with enough axes."""
        found = [x for x in self.values if x.dtype in allowed and len(x.shape) >= least_rank]
        if found and self.chance(0.9):
            return self.recent(found)
        return self.operand(self.choose(allowed), self.shape(least_rank))

    def operand(self, dtype: DType, shape: Shape) -> UOp:
        """A value of just this type: an old one, made to fit if need be, or a new one."""
        exact = [x for x in self.values if (x.dtype, x.shape) == (dtype, shape)]
        if exact and self.chance(0.5):
            return self.choose(exact)
        if self.chance(0.15):
            return self.constant(dtype, shape)
        can_move = Feature.SHAPES in self.features
        near = [x for x in self.values if x.shape == shape or (can_move and x.size and all(shape))]
        if near and (self.chance(0.5) or not self.reads_memory):
            return self.fitted(self.converted(self.choose(near), dtype), shape)
        return self.fresh(dtype, shape)

    def converted(self, x: UOp, dtype: DType) -> UOp:
        if x.dtype.is_float and dtype.is_int and not self.risks_a_fault():
            x = x.cast(dtypes.f32) if x.dtype.is_storage else x
            low, high = max(dtype.limits[0], -200), min(dtype.limits[1], 200)
            x = x.lt(high).where(x.maximum(low), 7.0)
        return x.cast(dtype)

    def fitted(self, x: UOp, shape: Shape) -> UOp:
        """Some of x's elements, spread over `shape` by broadcasting."""
        if x.size == math.prod(shape):
            return x.reshape(shape)
        kept, room = [], x.size
        for n in reversed(shape):
            kept.append(n if n <= room and self.chance(0.8) else 1)
            room //= kept[-1]
        count = math.prod(kept)
        part = x.reshape((x.size,)).shrink([self.between(0, x.size - count)], (count,))
        return part.reshape(tuple(kept[::-1])).expand(shape)

    def below(self, count: int, shape: Shape = ()) -> UOp:
        """An i32 that is provably in [0, count): a literal, or computed."""
        if not shape and self.chance(0.6):
            return UOp.const(self.between(0, count - 1), dtypes.i32)
        return self.operand(dtypes.i32, shape).maximum(0) % count

    def index(self, count: int, shape: Shape = ()) -> UOp:
        """An index that is in range unless faults are wanted."""
        return self.below(count + 2 * self.risks_a_fault(), shape)

    def sum(self, x: UOp) -> UOp:
        return x.reduce(Op.ADD, len(x.shape)) if x.shape else x


def _specials(dtype: DType) -> Sequence[float]:
    if dtype.is_int:
        return (*dtype.limits, dtype.limits[1] // 2 + 1, 2**24 + 1, -1, 0)
    wide = (5e-324, 1.7e308, 2.0**53) if dtype is dtypes.f64 else (1e-45, 3.4e38, 2.0**23)
    return (math.nan, math.inf, -math.inf, 0.0, -0.0, -0.0, -1e-39, 1e20, *wide)

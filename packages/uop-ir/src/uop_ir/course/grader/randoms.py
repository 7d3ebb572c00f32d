"""Random programs for a level: they hold only what the steps up to that level have covered."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from uop_ir.autodiff import check_gradient
from uop_ir.course.grader.cases import Data, case
from uop_ir.course.grader.listing import Line, Listing, read, write
from uop_ir.course.grader.shrinking import is_valid
from uop_ir.dtype import DType, dtypes
from uop_ir.errors import InvalidGraphError
from uop_ir.fuzz import Feature, generate, values
from uop_ir.fuzz.builder import RandomValues
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.text.printer import format_uir
from uop_ir.typecheck import Shape
from uop_ir.walk import toposort

Growth = Callable[[RandomValues], UOp]
Maker = Callable[[int], Listing]

ELEMENTWISE: list[Growth] = [
    *[values.arithmetic] * 3,
    values.choice,
    values.float_op,
    values.marker,
]
INTEGERS: list[Growth] = [values.integer_op, values.conversion]
MOVEMENT: list[Growth] = [values.permute, values.reshape, values.shrink, values.expand]
STACKING: list[Growth] = [values.stack, values.index]
PADDING: list[Growth] = [values.pad] * 2
REDUCTIONS: list[Growth] = [*[values.reduce] * 3, values.normalise, values.contraction]
MATH: list[Growth] = [values.math_op] * 2


def add_or_mul(b: RandomValues) -> UOp:
    x = b.pick(b.floats)
    return x.apply(b.choose((Op.ADD, Op.MUL)), b.operand(x.dtype, x.shape))


class _Values(RandomValues):
    """Its inputs are arrays. Given `only`, every value has that shape, and none is moved."""

    def __init__(self, seed: int, features: Feature, only: Shape | None) -> None:
        super().__init__(seed, features if only is not None else features | Feature.SHAPES)
        self.only, self.most = only, 60

    def shape(self, least_rank: int = 0) -> Shape:
        return super().shape(least_rank) if self.only is None else self.only

    def fresh(self, dtype: DType, shape: Shape) -> UOp:
        return UOp.array(self.contents(dtype, math.prod(shape)).reshape(shape))

    def grow(self, steps: Sequence[Growth], count: int) -> None:
        while len(self.values) < count:
            value = self.choose(steps)(self)
            if value.size <= 4 * self.most and len(value.shape) <= 5:
                self.values.append(value)


def expression(steps: Sequence[Growth], only: Shape | None = None) -> Maker:
    """Programs that compute a few values from arrays, special numbers among them."""

    def make(seed: int) -> Listing:
        b = _Values(seed, Feature.SPECIALS, only)
        b.grow(steps, 8)
        used = {x for node in toposort(b.values) for x in node.src}
        last = [x for x in dict.fromkeys(b.values) if x not in used]
        return read(format_uir({f"out{k}": x for k, x in enumerate(last)}))

    return make


def gradient(steps: Sequence[Growth], only: Shape | None = None, wanted: int = 1) -> Maker:
    """Programs that differentiate a weighted sum of a value, by `wanted` of the values under it."""

    def attempt(seed: int) -> Listing | None:
        b = _Values(seed, Feature.SCALARS, only)
        b.arithmetic = b.dtypes = b.floats
        b.grow(steps, 8)
        value = max(b.values, key=lambda x: x.dtype.is_float * len(toposort([x])))
        y = b.sum(value * b.fresh(value.dtype, value.shape)) if value.dtype.is_float else value
        under = [x for x in toposort([value]) if x.dtype is dtypes.f32 and x.op is not Op.CONST]
        xs = under[:1] + b.random.sample(under[1:], min(wanted - 1, len(under[1:])))
        try:
            for x in xs:
                check_gradient(y, x)
        except InvalidGraphError:
            return None
        if not xs or y in xs:
            return None
        lines = read(format_uir({"y": y} | {f"x{k}": x for k, x in enumerate(xs)}))
        asked = [Line(f"out{k}", "gradient", ("%y", f"%x{k}"), {}) for k in range(len(xs))]
        return (*lines, *asked)

    def make(seed: int) -> Listing:
        while (listing := attempt(seed)) is None:
            seed += 1
        return listing

    return make


def whole(features: Feature, steps: int = 8) -> Maker:
    """Programs with buffers, straight from the fuzzer."""

    def make(seed: int) -> Listing:
        sample = generate(seed, features, steps)
        data = dict(zip(sample.graph.buffers, sample.data, strict=True))
        return read(format_uir(sample.graph, data))

    return make


def composition(ops: str, count: int = 3) -> Maker:
    """Programs that apply `count` of these f32 ops in a row, sugar or not, to any bit patterns."""

    def make(seed: int) -> Listing:
        dice, text = random.Random(seed), "x"
        for op in dice.choices(ops.split(), k=count):
            text = f"({op} {text} y)" if op in ("sub", "fdiv", "add", "mul") else f"({op} {text})"
        return case(text[1:-1], x=_any_floats(dice), y=_any_floats(dice)).listing

    return make


def _any_floats(dice: random.Random) -> Data:
    wild = np.array([dice.getrandbits(32) for _ in range(24)], np.uint32).view(np.float32)
    tame = [dice.gauss(0, 1) * dice.choice((1, 4, 50)) for _ in range(40)]
    return np.concatenate(
        [np.where(np.isnan(wild), np.float32(0), wild), np.array(tame, np.float32)]
    )


def with_tempting_constants(make: Maker) -> Maker:
    """The same programs with some inputs made constant, or equal: what a simplifier looks for."""

    def remake(seed: int) -> Listing:
        dice, lines = random.Random(seed), list(make(seed))
        for k, line in enumerate(lines):
            if line.op == "array" and dice.random() < 0.4:
                tempting = {"f32": "0.0 -0.0 1.0 -1.0 2.0 0.5", "i32": "0 1 -1 2 4"}
                value = dice.choice(tempting.get(line.attributes["dtype"], "true false").split())
                lines[k] = Line(line.name, "expand", (value,), {"shape": line.attributes["shape"]})
            elif line.op in ("add", "mul", "max", "xor", "cmplt") and dice.random() < 0.1:
                lines[k] = replace(line, operands=line.operands[:1] * 2)
        # An offset may no longer be provably in range.
        return tuple(lines) if is_valid(write(tuple(lines))) else make(seed)

    return remake

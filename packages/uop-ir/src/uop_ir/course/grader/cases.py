"""Cases and levels, and the short notation in which the fixed cases are written.

    case("add x (mul x ~2.0)", x=floats(3))        %x = array dtype=f32 shape=[3] data=[...]
                                                   %t1 = expand 2.0 shape=[3]
                                                   %t2 = mul %x %t1
                                                   %out = add %x %t2

Brackets nest lines, `;` separates them, `name = ...` names one, and `~c` is the constant c in the
shape of the first input.
"""

from __future__ import annotations

import itertools
import math
import random
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.course.grader.listing import Line, Listing, bracket, read
from uop_ir.dtype import dtypes

_TOKEN = re.compile(r"[()]|\w+=\[[^\]]*\]|[^\s()]+")

Data = NDArray[Any]


@dataclass(frozen=True)
class Case:
    """A program. `hint` says what a failure most likely means, and `asks` for further tests.

    An ask is a word, such as "segments", or a limit, such as "max_ops=2". See `judges.py`.
    A case from somebody's file has a `source` in place of a listing, and is judged as it stands.
    """

    name: str
    listing: Listing
    hint: str = ""
    asks: tuple[str, ...] = ()
    source: str = ""


@dataclass(frozen=True)
class Level:
    """One step of a lab: the task as its sheet gives it, and the cases that grade it.

    `random` makes a program from a seed, and `count` of those are run. `asks` go for every case.
    """

    name: str
    task: str
    fixed: Sequence[Case]
    random: Callable[[int], Listing] | None = None
    count: int = 30
    asks: tuple[str, ...] = ()

    def cases(self, seed: int, count: int | None) -> list[Case]:
        cases, dice = list(self.fixed), random.Random(f"{self.name} {seed}")
        if self.random:
            for k in range(self.count if count is None else count):
                cases.append(Case(f"random program {k}", self.random(dice.getrandbits(32))))
        return [replace(x, asks=(*self.asks, *x.asks)) for x in cases]


def case(text: str, hint: str = "", asks: str = "", **inputs: Data) -> Case:
    """A case from the notation above. It has only the inputs that it uses."""
    shape = bracket(next(iter(inputs.values())).shape if inputs else ())
    inputs = {name: x for name, x in inputs.items() if re.search(rf"\b{name}\b", text)}
    rows, names = [str(Line.array(name, x)) for name, x in inputs.items()], set(inputs)
    fresh = (f"t{k}" for k in itertools.count(1))

    def define(name: str, words: Sequence[str]) -> str:
        rows.append(f"%{name} = {' '.join(words)}")
        names.add(name)
        return f"%{name}"

    for statement in text.split(";"):
        name, _, expression = statement.rpartition(" = ")
        unfinished: list[list[str]] = [[]]
        for token in _TOKEN.findall(expression):
            if token == "(":
                unfinished.append([])
                continue
            if token == ")":
                token = define(next(fresh), unfinished.pop())
            elif token[0] == "~":
                token = define(next(fresh), ["expand", token[1:], f"shape={shape}"])
            unfinished[-1].append(f"%{token}" if token in names else token)
        define(name.strip() or "out", unfinished[0])
    kinds = [
        f"{name}: {dtypes.from_numpy(x.dtype)}{bracket(x.shape)}" for name, x in inputs.items()
    ]
    label = textwrap.shorten(text, 120) + (f"  ({', '.join(kinds)})" if kinds else "")
    return Case(label, read("\n".join(rows)), hint, tuple(asks.split()))


def each(texts: str, hint: str = "", asks: str = "", **inputs: Data) -> list[Case]:
    """A case for each line of `texts`. A line that ends with `;` goes on in the next."""
    rows = re.split(r"(?<!;)\n", texts.strip())
    return [case(row.strip(), hint, asks, **inputs) for row in rows]


# ---- Inputs


def f32(*values: float) -> Data:
    return np.array(values, np.float32)


def i32(*values: int) -> Data:
    return np.array(values, np.int32)


def floats(*shape: int, seed: int = 0) -> Data:
    """Numbers of two decimals that all differ, so that a misplaced one shows and sums round."""
    size = math.prod(shape)
    picked = random.Random(seed).sample(range(11, 400 + size), size)
    signed = [(-n if n % 3 == 0 else n) / 100 for n in picked]
    return np.array(signed, np.float32).reshape(shape)


def ints(*shape: int, seed: int = 0) -> Data:
    return np.array(floats(*shape, seed=seed) * 100).astype(np.int32)


def sweep(low: float, high: float, count: int = 600) -> Data:
    """Points all over an interval; half are evenly spaced, and half fall anywhere."""
    dice = random.Random(count)
    scattered = [dice.uniform(low, high) for _ in range(count // 2)]
    return f32(*np.linspace(low, high, count // 2), *scattered)


def around(*values: float) -> Data:
    """Each value, and the f32 on either side of it."""
    middle, far = f32(*values), np.float32(np.inf)
    return np.concatenate([middle, np.nextafter(middle, -far), np.nextafter(middle, far)])


def pairs(left: Data, right: Data | None = None) -> dict[str, Any]:
    """Inputs `x` and `y` that meet in every combination."""
    right = left if right is None else right
    return {"x": np.repeat(left, len(right)), "y": np.tile(right, len(left))}


INT_MIN, INT_MAX = -(2**31), 2**31 - 1
EDGE_FLOATS = f32(1.5, -2.25, 0.1, 0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, -1e-39, 3.4e38)
EDGE_INTS = i32(7, -7, 2, -3, 1, -1, 0, 2**24 + 1, 2**30, INT_MAX, INT_MIN)
BOOLS = np.array([True, False])

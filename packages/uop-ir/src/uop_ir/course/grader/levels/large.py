"""Large cases. A stage may take another path for large arrays, which no small case reaches."""

from __future__ import annotations

import math

from uop_ir.course.grader.cases import Case, case
from uop_ir.course.grader.listing import bracket, read

_HINT = "The small cases pass, so look at what your code does only for large or odd sizes."


def large(text: str, hint: str = _HINT, asks: str = "", **shapes: tuple[int, ...]) -> Case:
    """A case on f32 inputs of these shapes. They are buffers, which the judge fills with noise."""
    inputs = []
    for slot, (name, shape) in enumerate(shapes.items()):
        inputs.append(f"b_{name} = buffer {math.prod(shape)} dtype=f32 slot={slot}")
        inputs.append(f"{name} = reshape (load b_{name}) shape={bracket(shape)}")
    listing = read("\n".join(map(str, case("; ".join([*inputs, text])).listing)))
    kinds = ", ".join(f"{name}: f32{bracket(shape)}" for name, shape in shapes.items())
    return Case(f"{text}  ({kinds})", listing, hint, ("large", *asks.split()))


def product(m: int, k: int, n: int, hint: str = _HINT, asks: str = "", turned: str = "") -> Case:
    """An m by k matrix times a k by n one. Those named in `turned`, x or y, lie transposed."""
    x, y = (f"(permute {name} order=[1 0])" if name in turned else name for name in "xy")
    shapes = {"x": (k, m) if "x" in turned else (m, k), "y": (n, k) if "y" in turned else (k, n)}
    return large(f"matmul {x} {y}", hint, asks, **shapes)


MAPS = [
    large("add (mul x x) (permute y order=[1 0])", x=(1021, 1031), y=(1031, 1021)),
    large("mul x x", x=(1024, 1024)),
]
SUMS = [large("reduce x op=add", x=(1024, 1031))]
ROUND_PRODUCT = product(512, 512, 512)

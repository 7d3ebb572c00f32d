"""`Size`: a size that an exported function takes as an argument."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

from uop_tensor.engine.value import Shape
from uop_tensor.errors import ExportError


class Size:
    """A size from 1 to `bound`, or any in a `range`, and the axes that have it.

        Size(128, ("ids", 1), ("mask", 1))

    An axis is given as an input's name, or its position among the tensor inputs, and a number.
    """

    def __init__(self, bound: int | range, /, *axes: tuple[str | int, int]) -> None:
        self.values = bound if isinstance(bound, range) else range(1, operator.index(bound) + 1)
        if not self.values or self.values.start < 0 or self.values.step < 0:
            raise ValueError(f"Size: expected a positive bound or a rising range, not {bound!r}")
        if not axes or not all(isinstance(axis, tuple) and len(axis) == 2 for axis in axes):
            raise TypeError(f"Size: expected one or more (input, axis) pairs, not {axes!r}")
        self.axes = axes

    def __repr__(self) -> str:
        return f"Size({self.values}, {', '.join(map(repr, self.axes))})"


def axes_of(
    sizes: Mapping[str, Size], inputs: Sequence[tuple[str, Shape]]
) -> tuple[dict[tuple[int, int], int], tuple[int, ...]]:
    """Which of the sizes each (input, axis) has, by position; and the sizes of the example."""
    names = [name for name, _ in inputs]
    found: dict[tuple[int, int], int] = {}
    example = []
    for number, (name, size) in enumerate(sizes.items()):
        if not isinstance(name, str) or not isinstance(size, Size):
            raise TypeError(f"export: sizes maps each name to a Size, not {name!r} to {size!r}")
        seen = set()
        for which, axis in size.axes:
            k = names.index(which) if isinstance(which, str) and which in names else which
            if not isinstance(k, int) or not 0 <= k < len(names):
                raise ExportError(f"export: {name} names the input {which!r}; there are {names}")
            shape = inputs[k][1]
            if not -len(shape) <= axis < len(shape):
                raise ExportError(f"export: {name} names axis {axis} of {which!r}, a {shape}")
            if found.setdefault((k, axis % len(shape)), number) != number:
                raise ExportError(f"export: axis {axis} of {which!r} is given two sizes")
            seen.add(shape[axis])
        if len(seen) > 1 or min(seen) not in size.values:
            raise ExportError(
                f"export: in the examples {name} is {sorted(seen)}, and not one of {size.values}"
            )
        example.append(min(seen))
    return found, tuple(example)

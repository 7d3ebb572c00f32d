"""Which of a form's numbers change, and which of them change together.

    seen     7 3  3  7  14        then     9 3  3  9  18        gives     a 3  3  a  b

Nothing is assumed of how one symbol follows from another: b is not known to be 2a. So a pattern is
no guess. Any numbers that fit it belong to a graph that is the pattern's, with values put in.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from uop_tensor.engine.sizes.form import Numbers


@dataclass(frozen=True, eq=False)
class Symbol:
    """A number that changes: the `index`-th such. It first stands at `position`."""

    index: int
    position: int


Size = int | Symbol


class Pattern:
    """At first, it is one set of numbers and has no symbols."""

    def __init__(self, numbers: Numbers, indices: dict[int, int] | None = None) -> None:
        """`indices` has the symbol at each position that holds one."""
        self._numbers, self._indices = numbers, indices or {}
        firsts: dict[int, int] = {}
        for position, index in self._indices.items():
            firsts.setdefault(index, position)
        self.symbols = [Symbol(*pair) for pair in sorted(firsts.items())]
        self._firsts = np.array([x.position for x in self.symbols], np.intp)
        self._positions = np.array(list(self._indices), np.intp)
        self._at_positions = np.array(list(self._indices.values()), np.intp)

    @property
    def first_values(self) -> list[int]:
        """The value of each symbol in the numbers that the pattern began with."""
        values: list[int] = self._numbers[self._firsts].tolist()
        return values

    def values_in(self, numbers: Numbers) -> Numbers | None:
        """The value of each symbol, or None if `numbers` do not fit."""
        values = numbers[self._firsts]
        return values if np.array_equal(self._filled(values), numbers) else None

    def completed(self, start: Numbers) -> Numbers | None:
        """The numbers that fit and begin with `start`, if that gives every symbol a value."""
        if (self._firsts >= len(start)).any():
            return None
        numbers = self._filled(start[self._firsts])
        return numbers if np.array_equal(numbers[: len(start)], start) else None

    def _filled(self, values: Numbers) -> Numbers:
        numbers = self._numbers.copy()
        numbers[self._positions] = values[self._at_positions]
        return numbers

    def widened(self, numbers: Numbers) -> Pattern:
        """The pattern with the fewest symbols that fits all that this one does, and `numbers`."""
        positions = np.union1d(self._positions, np.flatnonzero(numbers != self._numbers))
        groups: dict[tuple[int | None, int, int], int] = {}
        indices = {}
        for k, old, new in zip(
            positions.tolist(),
            self._numbers[positions].tolist(),
            numbers[positions].tolist(),
            strict=True,
        ):
            indices[k] = groups.setdefault((self._indices.get(k), old, new), len(groups))
        return Pattern(self._numbers, indices)

    def spelled_out(self) -> list[Size]:
        """The numbers, with a symbol for each that changes."""
        sizes: list[Size] = self._numbers.tolist()
        for position, index in self._indices.items():
            sizes[position] = self.symbols[index]
        return sizes

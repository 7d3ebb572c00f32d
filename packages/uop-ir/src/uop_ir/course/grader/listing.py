"""A `.uir` program as a list of lines that can be cut and joined.

Parsing expands sugar and gradients, which are just what two of the stages are graded on. So the
grader keeps its programs as text. In a case, each `array` is an input, and the results are the
buffers and each value whose name starts with `out`.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from uop_ir.dtype import dtypes
from uop_ir.text.forms import HEADER
from uop_ir.text.printer import format_literal

_LINE = re.compile(r"\s*%(\w+)\s*=\s*(\w+)(.*)")
_WORD = re.compile(r"""(\w+)=(\[[^\]]*\]|"(?:\\.|[^"\\])*"|\S+)|(\S+)""")


@dataclass(frozen=True)
class Line:
    """`%name = op operands attributes`. A kernel's `block` is kept as it was written."""

    name: str
    op: str
    operands: tuple[str, ...]
    attributes: Mapping[str, str]
    block: str = ""

    @staticmethod
    def array(name: str, data: NDArray[Any]) -> Line:
        dtype = dtypes.from_numpy(data.dtype)
        attributes = {"dtype": str(dtype), "shape": bracket(data.shape), "data": spell(data)}
        return Line(name, "array", (), attributes)

    @property
    def uses(self) -> list[str]:
        return [word[1:] for word in self.operands if word[0] == "%"]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.attributes.get("shape", "[]")[1:-1].split()))

    def with_attributes(self, **changes: str) -> Line:
        return replace(self, attributes={**self.attributes, **changes})

    def using(self, words: Mapping[str, str]) -> Line:
        """The same line, with other operands in place of some."""
        return replace(self, operands=tuple(words.get(word, word) for word in self.operands))

    def __str__(self) -> str:
        attributes = [f"{key}={value}" for key, value in self.attributes.items()]
        return " ".join([f"%{self.name} =", self.op, *self.operands, *attributes]) + self.block


Listing = tuple[Line, ...]


def bracket(items: Iterable[object]) -> str:
    return f"[{' '.join(map(str, items))}]"


def spell(data: NDArray[Any]) -> str:
    """An array's elements as a list of literals."""
    dtype = dtypes.from_numpy(data.dtype)
    values = (data.astype(float) if dtype.is_float else data).ravel().tolist()
    return bracket(format_literal(value, dtype) for value in values)


def read(text: str) -> Listing:
    """The lines of a program that is known to parse."""
    lines = []
    rows = (row.partition("#")[0].rstrip() for row in text.lstrip("\ufeff").splitlines())
    for row in rows:
        if not (found := _LINE.match(row)):
            continue
        name, op, rest = found.groups()
        block = ""
        if rest.endswith("{"):
            rest, block = rest[:-1], " {"
            for inner in rows:
                block += "\n" + inner
                if inner.lstrip().startswith("}"):
                    break
        words = _WORD.findall(rest)
        operands = tuple(word for key, _, word in words if not key)
        attributes = {key: value for key, value, _ in words if key and key != "id"}
        lines.append(Line(name, op, operands, attributes, block))
    return tuple(lines)


def write(listing: Listing, *, extended: bool = True) -> str:
    return "".join(f"{line}\n" for line in [*[HEADER] * extended, *listing])


def is_result(name: str) -> bool:
    return name.startswith("out")


def needed_by(listing: Listing, roots: Iterable[str]) -> Listing:
    """The lines named in `roots`, and those that they use."""
    wanted = set(roots)
    for line in reversed(listing):
        if line.name in wanted:
            wanted.update(line.uses)
    return tuple(line for line in listing if line.name in wanted)


def pruned(listing: Listing) -> Listing:
    """Without the lines that no result depends on."""
    kept = [x.name for x in listing if is_result(x.name) or x.op in ("after", "assert", "check")]
    return needed_by(listing, kept)


def joined(listings: Sequence[Listing]) -> Listing:
    """One program that does the work of several, so that one compile serves them all."""
    lines, slots = [], itertools.count()
    for k, listing in enumerate(listings):
        names = {f"%{line.name}": f"%{line.name}_{k}" for line in listing}
        for line in listing:
            line = replace(line.using(names), name=f"{line.name}_{k}")
            is_buffer = line.op == "buffer"
            lines.append(line.with_attributes(slot=str(next(slots))) if is_buffer else line)
    return tuple(lines)


def with_buffers(listing: Listing) -> Listing:
    """Each `array` as a buffer that is loaded, which the standard language can say."""
    taken = [int(line.attributes["slot"]) for line in listing if line.op == "buffer"]
    lines, slots = [], itertools.count(max(taken, default=-1) + 1)
    for line in listing:
        if line.op != "array":
            lines.append(line)
            continue
        name, given, flat = line.name, line.attributes, len(line.shape) == 1
        attributes = {"dtype": given["dtype"], "slot": str(next(slots)), "data": given["data"]}
        lines.append(Line(f"b_{name}", "buffer", (str(math.prod(line.shape)),), attributes))
        lines.append(Line(name if flat else f"v_{name}", "load", (f"%b_{name}",), {}))
        if not flat:
            lines.append(Line(name, "reshape", (f"%v_{name}",), {"shape": given["shape"]}))
    return tuple(lines)

"""A model at a glance: its layers, their weights' shapes, and how many numbers they hold."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from uop_tensor.nn.quantized import Quantized
from uop_tensor.nn.walk import holders, named_parameters
from uop_tensor.tensor import Tensor

_ALIGNMENTS = "<<<<><"  # of the columns: the counts stand to the right


@dataclass(frozen=True, repr=False)
class Summary:
    """The counts of numbers in a model's parameters. It prints as a table."""

    trainable: int
    frozen: int
    table: str

    @property
    def total(self) -> int:
        return self.trainable + self.frozen

    def __repr__(self) -> str:
        return self.table


def summary(model: object) -> Summary:
    """A row for each parameter, frozen ones too, and the totals. A tied one is counted once."""
    held = list(holders(model))
    kinds = {name: type(holder).__name__ for name, holder in held}
    narrow = {id(x.scales): x for _, x in held if isinstance(x, Quantized)}
    named = named_parameters(model, include_frozen=True)
    found = [
        _quantized(name, narrow[id(p)]) if id(p) in narrow else _plain(name, p) for name, p in named
    ]
    rows = [("parameter", "in", "shape", "dtype", "count", "")]
    rows += [_row(x, kinds.get(x.name.rpartition(".")[0], "")) for x in found]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map("{:{}{}}".format, row, _ALIGNMENTS, widths)).rstrip() for row in rows]
    trainable = sum(math.prod(x.shape) for x in found if x.is_trained)
    frozen = sum(math.prod(x.shape) for x in found) - trainable
    megabytes = sum(t.numel() * t.dtype.itemsize for x in found for t in x.tensors) / 1e6
    lines.append(
        f"{trainable + frozen:,} parameters in {megabytes:,.2f} MB: "
        f"{trainable:,} trainable, {frozen:,} frozen"
    )
    return Summary(trainable, frozen, "\n".join(lines))


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    is_trained: bool
    tensors: tuple[Tensor, ...]


def _plain(name: str, p: Tensor) -> _Entry:
    return _Entry(name, p.shape, str(p.dtype), p.requires_grad, (p,))


def _quantized(name_of_scales: str, matrix: Quantized) -> _Entry:
    """The weight that the matrix stands for."""
    name = name_of_scales.rpartition(".")[0]
    shape = matrix.shape[::-1] if name.endswith(".T") else matrix.shape
    tensors = (matrix.codes, matrix.scales)
    return _Entry(name.removesuffix(".T"), shape, f"{matrix.bits} bits", False, tensors)


def _row(x: _Entry, kind: str) -> tuple[str, str, str, str, str, str]:
    note = "" if x.is_trained else "frozen"
    return x.name, kind, str(x.shape), x.dtype, f"{math.prod(x.shape):,}", note

"""A model at a glance: its layers, their weights' shapes, and how many numbers they hold."""

from __future__ import annotations

from dataclasses import dataclass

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
    kinds = {name: type(holder).__name__ for name, holder in holders(model)}
    found = named_parameters(model, include_frozen=True)
    rows = [("parameter", "in", "shape", "dtype", "count", "")]
    rows += [_row(name, kinds.get(name.rpartition(".")[0], ""), p) for name, p in found]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map("{:{}{}}".format, row, _ALIGNMENTS, widths)).rstrip() for row in rows]
    trainable = sum(p.numel() for _, p in found if p.requires_grad)
    frozen = sum(p.numel() for _, p in found) - trainable
    megabytes = sum(p.numel() * p.dtype.itemsize for _, p in found) / 1e6
    lines.append(
        f"{trainable + frozen:,} parameters in {megabytes:,.2f} MB: "
        f"{trainable:,} trainable, {frozen:,} frozen"
    )
    return Summary(trainable, frozen, "\n".join(lines))


def _row(name: str, kind: str, p: Tensor) -> tuple[str, str, str, str, str, str]:
    note = "" if p.requires_grad else "frozen"
    return name, kind, str(p.shape), str(p.dtype), f"{p.numel():,}", note

"""Numbers that Python keeps between steps, such as a learning rate or a count of steps.

A step says what it does with such a `Variable` in one of two ways: a `Formula` computes data from
it, and an `Increment` moves it on. Both can be called, which is all that `host_data` and
`after_step` need. Both can also be read, so `export` can do the same work on tensors.

    rate = Variable(opt, "lr", dtypes.f64, lambda: opt.lr)
    host_data(Formula(lambda lr: lr / 2, (rate,)))
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

from uop_ir import DType


class Variable(NamedTuple):
    """A number or a list of numbers, which `read` gives. It goes by the name `owner.attribute`."""

    owner: object
    attribute: str
    dtype: DType
    read: Callable[[], Any]


@dataclass(slots=True, eq=False)
class Formula:
    """`function` of the variables: a number, or a tuple of them. It must work on tensors too.

    With `row`, each variable that is a list stands for that one of its elements.
    """

    function: Callable[..., Any]
    variables: tuple[Variable, ...] = ()
    row: int | None = None

    def __call__(self) -> Any:
        values = [variable.read() for variable in self.variables]
        if self.row is not None:
            values = [x[self.row] if isinstance(x, list) else x for x in values]
        return self.function(*values)


@dataclass(slots=True, eq=False)
class Increment:
    """Add `amounts` to a list of counts, element by element."""

    counts: Variable
    amounts: Sequence[int]

    def __call__(self) -> None:
        totals = list(map(add, self.counts.read(), self.amounts))
        # A store, and not a call of `setattr`: after a call, Ctrl-C would have this count twice.
        vars(self.counts.owner)[self.counts.attribute] = totals

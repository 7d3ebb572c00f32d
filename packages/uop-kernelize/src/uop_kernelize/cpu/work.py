"""`Work`: one nest as a scheduler sees it, with names for its axes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from uop_ir import Context, Op, UOp, dtypes
from uop_kernelize.cpu.layout import Layouts
from uop_kernelize.nests.access import strides
from uop_kernelize.nests.nest import Nest, extent
from uop_kernelize.nests.order import Way
from uop_kernelize.nests.product import Product


class Work:
    """For each point of `axes`, fold a term over `fold_axes`, if there are any, and store.

    Axes that memory walks as one have been joined, and none has size 1.
    """

    _nest: Nest
    _context: Context

    @cached_property
    def _names(self) -> dict[UOp, str]:
        outputs = {axis: f"i{k}" for k, axis in enumerate(self._nest.axes)}
        return outputs | {axis: f"k{k}" for k, axis in enumerate(self._nest.fold_axes)}

    @property
    def axes(self) -> tuple[str, ...]:
        """The output axes: "i0", "i1" and so on."""
        return tuple(self._names[axis] for axis in self._nest.axes)

    @property
    def fold_axes(self) -> tuple[str, ...]:
        """The axes of the sum, product or maximum: "k0", "k1" and so on."""
        return tuple(self._names[axis] for axis in self._nest.fold_axes)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: extent(axis) for axis, name in self._names.items()}

    @property
    def reads(self) -> list[dict[str, int]]:
        """For each load, how many elements it moves by for a step along each axis that it uses."""
        return list(map(self._moves, self._nest.reads))

    @property
    def writes(self) -> list[dict[str, int]]:
        """The same for each store."""
        return list(map(self._moves, self._nest.writes))

    @property
    def itemsize(self) -> int:
        """The bytes in the widest element that is read, folded or written."""
        nest = self._nest
        elements = [*nest.reads, *nest.writes, *([] if nest.term is None else [nest.term])]
        return max((u.dtype.itemsize for u in elements), default=1)

    @property
    def rows(self) -> tuple[str, ...]:
        """In a contraction, the output axes that only one side uses. Otherwise there are none."""
        return self._sides[0]

    @property
    def columns(self) -> tuple[str, ...]:
        """In a contraction, the output axes of the other side, which has the last of them all."""
        return self._sides[1]

    @property
    def may_reorder(self) -> bool:
        """Whether the terms may be folded in another order than that of `fold_axes`."""
        return self._nest.may_reorder(self._context.numerics)

    def __repr__(self) -> str:
        sizes = self.sizes
        text = " ".join(f"{name}={sizes[name]}" for name in self.axes) or "one output"
        folded = " ".join(f"{name}={sizes[name]}" for name in self.fold_axes)
        return f"{text}, {_FOLDS[self._nest.fold_op]} over {folded}" if folded else text

    @cached_property
    def _sides(self) -> list[tuple[str, ...]]:
        if (product := Product.of(self._nest)) is None:
            return [(), ()]
        sides = sorted(product.sides, key=lambda side: self._nest.axes.index(side.axes[-1]))
        return [tuple(self._names[axis] for axis in side.axes) for side in sides]

    def _moves(self, view: UOp) -> dict[str, int]:
        return {self._names[a]: step for a, step in strides(view).items() if a in self._names}


_FOLDS = {Op.ADD: "sum", Op.MUL: "product", Op.MAX: "max"}


class Problem(Work):
    """A `Work` with what our own scheduler and emitters need besides, which is not public.

    `in_task` says that an outer loop has the threads already. `limited` says that a mask may cut
    the nest's loops short.
    """

    def __init__(
        self, nest: Nest, context: Context, layouts: Layouts, in_task: bool, limited: bool
    ) -> None:
        self.nest = self._nest = nest
        self.context = self._context = context
        self.layouts, self.in_task, self.limited = layouts, in_task, limited

    @property
    def has_threads(self) -> bool:
        return self.context.target.threads and not self.in_task

    @cached_property
    def lane_bytes(self) -> int:
        """The width of a lane: 8 bytes for a nest that reads 64-bit data and needs no f32."""
        sizes = {view.dtype.itemsize for view in self.nest.reads}
        has_f32 = any(node.dtype is dtypes.f32 for node in self.nest.nodes)
        return 8 if 8 in sizes and min(sizes) >= 4 and not has_f32 else 4

    @property
    def way(self) -> Way | None:
        """How the graph has ordered the fold. With None, it takes its terms as the axes do."""
        return self.nest.order and self.nest.order.way

    @property
    def is_chain(self) -> bool:
        """Whether that order adds each term to one total, in turn."""
        return self.way in (Way.CHAIN, Way.RUNS) and not self.nest.has_runs

    @cached_property
    def product(self) -> Product:
        found = Product.of(self.nest)
        assert found is not None, "only a contraction has sides"
        return found

    def name(self, axis: UOp) -> str:
        return self._names[axis]

    def names(self, axes: Iterable[UOp]) -> tuple[str, ...]:
        return tuple(map(self.name, axes))

    def axis(self, name: str) -> UOp:
        return next(axis for axis, known in self._names.items() if known == name)

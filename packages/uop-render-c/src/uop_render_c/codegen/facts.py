"""What a kernel's nodes depend on, worked out once however many times they are unrolled."""

from __future__ import annotations

from collections.abc import Sequence

from uop_ir import AxisKind, Linear, Op, UOp, toposort

_NOTHING: frozenset[UOp] = frozenset()

# A loop that copies at most this many vectors would spend longer on counting than on copying.
SHORT_COPY = 4


class Facts:
    """For each node under `statements`, the `ranges` that it varies with and what it `writes`."""

    def __init__(self, statements: Sequence[UOp]) -> None:
        self.nodes = toposort(statements)
        self.ranges: dict[UOp, frozenset[UOp]] = {}
        self.writes: dict[UOp, frozenset[UOp]] = {}
        self._offsets: dict[UOp, Linear] = {}
        self._orders: dict[tuple[UOp, UOp | None], list[UOp]] = {}
        for node in self.nodes:
            found = _NOTHING
            for x in node.src:
                found = found | self.ranges[x] if found else self.ranges[x]
            self.ranges[node] = frozenset((node,)) if node.op is Op.RANGE else found
            if node.op is Op.STORE:
                self.writes[node] = frozenset((node.memory,))
            elif node.op is Op.END:
                self.writes[node] = _NOTHING.union(*(self.writes.get(x, ()) for x in node.src))
        self.written = _NOTHING.union(*self.writes.values())

    def offset(self, view: UOp) -> Linear:
        """A view's offset, as a sum that cannot overflow in whatever order it is added up."""
        index = view.src[1]
        if (form := self._offsets.get(index)) is None:
            form = Linear.of(index)
            reach = sum(abs(c) * max(1, *map(abs, t.bounds)) for t, c in form.terms.items())
            if reach + abs(form.const) > index.dtype.limits[1]:
                form = Linear({index: 1}, 0, index.dtype)
            self._offsets[index] = form
        return form

    def order(self, root: UOp, lane: UOp | None) -> list[UOp]:
        """The nodes to compute for `root`, operands first.

        Of an offset, those are its terms, less those that vary with the `lane` of a vector loop.
        """

        def needs(node: UOp) -> Sequence[UOp]:
            if node.op is Op.SHRINK:
                return [t for t in self.offset(node).terms if lane not in self.ranges[t]]
            return () if node.op is Op.RANGE else node.src

        if (order := self._orders.get((root, lane))) is None:
            order = [u for u in toposort([root], needs) if u.op is not Op.SHRINK]
            self._orders[root, lane] = order
        return order

    def stride(self, view: UOp, axis: UOp) -> int | None:
        """How far a view moves when `axis` grows by one, if that is always the same."""
        terms = self.offset(view).terms
        for term in terms:
            if term is not axis and axis in self.ranges[term]:
                return None
        return terms.get(axis, 0)


def cleared_by(loop: UOp) -> UOp | None:
    """The alloc that a plain loop fills with zero bits, if that is all that it does."""
    store, axis = loop.src[0], loop.src[-1]
    if len(loop.src) > 2 or store.op is not Op.STORE or axis.arg.kind is not AxisKind.LOOP:
        return None
    (memory, offset), value = store.src[0].src, store.src[1]
    whole = memory.op is Op.ALLOC and offset is axis and axis.src[0].bounds == (memory.size,) * 2
    return memory if whole and value is value.like(0) else None


def is_unrolled(loop: UOp) -> bool:
    """Whether a loop is written out: it asks to be, or it only copies or sets a few vectors."""
    inner, axis = loop.src[0], loop.src[-1]
    if axis.arg.kind is not AxisKind.LOOP:
        return axis.arg.kind is AxisKind.UNROLL
    count = axis.src[0]
    if count.op is not Op.CONST or count.arg > SHORT_COPY or len(loop.src) > 2:
        return False
    if inner.op is not Op.END or inner.src[-1].arg.kind is not AxisKind.VECTOR:
        return False
    return all(s.op is Op.STORE and s.src[1].op in (Op.LOAD, Op.CONST) for s in inner.src[:-1])


def is_innermost(loop: UOp) -> bool:
    """Whether no loop inside this one becomes a `for`."""
    return all(
        (is_unrolled(inner) or inner.src[-1].arg.kind is AxisKind.VECTOR) and is_innermost(inner)
        for inner in loop.src[:-1]
        if inner.op is Op.END
    )


def accumulations(store: UOp) -> dict[UOp, int]:
    """The sums that add a product to the element being stored, and which operand the product is.

    These alone become fused multiply-adds. Fusing elsewhere would let one value round differently
    in two kernels that both compute it, and then `x * s - max(x * s)` need not reach 0.
    """
    view, total = store.src
    found: dict[UOp, int] = {}
    while total.op is Op.ADD and total.dtype.is_float:
        side = int(total.src[1].op is Op.MUL)
        if total.src[side].op is not Op.MUL:
            break
        found[total] = side
        total = total.src[1 - side]
    return found if total.op is Op.LOAD and total.src[0] is view else {}

"""`Nest`: what a loop nest computes, before anything is said about how.

    for each i, j of `axes`:
        total = the fold of `term` over k
        effects: out[i * 10 + j] = max(total + bias[j], 0)

Memory is a flat block, a BUFFER node, and an index is a linear form of the axes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from uop_ir import DType, Linear, Op, UOp, dtypes, substitute, toposort
from uop_kernelize.nests.cost import expression_cost
from uop_kernelize.nests.order import Order, Span

# Python 3.11 is slow to find an enum's member.
_LOAD, _SHRINK, _DIVIDING = Op.LOAD, Op.SHRINK, (Op.DIV, Op.MOD)
ZERO = UOp.const(0, dtypes.i64)

Ids = Iterator[int]
Placing = Callable[[UOp, Linear], Linear]


@dataclass(frozen=True)
class Nest:
    """Stores and checks for each point of `axes`. With a `term`, they may use `total`.

    The fold takes its terms in `order`, and only those within its `spans`. Each of the `limits` is
    an index and a count: only points with a smaller index are needed, though more do no harm.
    """

    axes: tuple[UOp, ...]
    effects: tuple[UOp, ...]
    term: UOp | None = None
    fold_axes: tuple[UOp, ...] = ()
    fold_op: Op = Op.ADD
    order: Order | None = None
    spans: tuple[Span, ...] = ()
    limits: tuple[tuple[UOp, UOp], ...] = ()

    @property
    def total(self) -> UOp:
        """The node that stands, in the effects, for the result of the fold."""
        assert self.term is not None, "only a nest with a fold has a total"
        return UOp.param(0, self.term.dtype)

    @property
    def roots(self) -> tuple[UOp, ...]:
        return self.effects if self.term is None else (*self.effects, self.term)

    @cached_property
    def nodes(self) -> list[UOp]:
        return toposort(self.roots)

    @cached_property
    def reads(self) -> list[UOp]:
        """The views that are loaded."""
        return [u.src[0] for u in self.nodes if u.op is _LOAD]

    @cached_property
    def divisions(self) -> list[UOp]:
        """The indices that are divided by a constant."""
        return [u for u in self.nodes if u.op in _DIVIDING and divisor_of(u)]

    @property
    def writes(self) -> list[UOp]:
        """The views that are stored into."""
        return [u.src[0] for u in self.effects if u.op is Op.STORE]

    @cached_property
    def term_reads(self) -> list[UOp]:
        """The views that are loaded for each term."""
        return [] if self.term is None else views_in(self.term)

    @cached_property
    def finishing_views(self) -> list[UOp]:
        """The views that are written or loaded once for each output."""
        return self.writes + (self.reads if self.term is None else views_in(*self.effects))

    @property
    def updates_in_place(self) -> bool:
        return not set(self.writes).isdisjoint(self.reads)

    def may_reorder(self, numerics: str) -> bool:
        """Whether the terms may be folded in any order. Only a float sum or product can tell."""
        if self.term is None or self.fold_op is Op.MAX or not self.term.dtype.is_float:
            return True
        return numerics == "fast"

    def span(self, axis: UOp) -> Span:
        whole = ZERO.like(extent(axis))
        return next((s for s in self.spans if s.axis is axis), Span(axis, ZERO, whole, whole))

    def with_spans(self, spans: Iterable[Span]) -> Nest:
        """The nest with those of the spans that say something."""
        bare = replace(self, spans=())
        return replace(self, spans=tuple(span for span in spans if span != bare.span(span.axis)))

    @property
    def has_runs(self) -> bool:
        return any(span.run.bounds[0] < extent(span.axis) for span in self.spans)

    @cached_property
    def steering(self) -> frozenset[UOp]:
        """The output axes on which the spans depend. Their steps cannot share a loop over terms."""
        return frozenset(self.axes).intersection(toposort(u for span in self.spans for u in span))

    def limited(self, limits: Iterable[tuple[UOp, UOp]]) -> Nest:
        """The nest with those of the limits that can cut something off."""
        cutting = (pair for pair in limits if pair[1].bounds[0] <= pair[0].bounds[1])
        return replace(self, limits=tuple(dict.fromkeys(cutting)))

    @property
    def bounds(self) -> list[UOp]:
        """The expressions in the spans and limits."""
        return [u for bound in (*self.spans, *self.limits) for u in bound]

    def accumulate(self, cell: UOp) -> UOp:
        """The statement that folds one term into the view `cell`."""
        assert self.term is not None, "only a nest with a fold has terms"
        return cell.store(cell.load().apply(self.fold_op, self.term.cast(cell.dtype)))

    @cached_property
    def cycles(self) -> int:
        """A rough cost, were it run one scalar at a time."""
        fold = 0 if self.term is None else volume(self.fold_axes) * expression_cost([self.term])
        return volume(self.axes) * (fold + expression_cost(self.effects))

    def ids(self) -> Ids:
        """Numbers that none of the axes has."""
        return itertools.count(1 + max((a.arg.id for a in self.axes + self.fold_axes), default=0))

    def rewritten(self, replacements: Mapping[UOp, UOp], place: Placing | None = None) -> Nest:
        """The nest through `resolve`."""
        return self._with_roots(resolve([*self.roots, *self.bounds], replacements, place))

    def renamed(self, blocks: Mapping[UOp, UOp]) -> Nest:
        """The nest on other blocks."""
        return self._with_roots(substitute([*self.roots, *self.bounds], blocks))

    def _with_roots(self, roots: list[UOp]) -> Nest:
        take = iter(roots).__next__
        effects = tuple([take() for _ in self.effects])
        term = None if self.term is None else take()
        spans = tuple([Span(take(), take(), take(), take()) for _ in self.spans])
        limits = tuple([(take(), take()) for _ in self.limits])
        return Nest(
            self.axes, effects, term, self.fold_axes, self.fold_op, self.order, spans, limits
        )

    def reindexed(self, changes: Mapping[UOp, tuple[UOp, Sequence[UOp]]]) -> Nest:
        """The nest with each changed axis replaced by an index, over the axes that follow it."""

        def new(axes: tuple[UOp, ...]) -> tuple[UOp, ...]:
            parts = (changes[axis][1] if axis in changes else [axis] for axis in axes)
            return tuple(axis for part in parts for axis in part if axis is not ZERO)

        nest = self.rewritten({axis: index for axis, (index, _) in changes.items()})
        return replace(nest, axes=new(self.axes), fold_axes=new(self.fold_axes))


def views_in(*expressions: UOp) -> list[UOp]:
    """The views that some expressions load."""
    return [u.src[0] for u in toposort(expressions) if u.op is _LOAD]


def copying(source: UOp, target: UOp) -> Nest:
    """The nest that copies one block to another."""
    each = new_axis(source.size, itertools.count())
    return Nest(() if each is ZERO else (each,), (target.at(each).store(source.at(each).load()),))


def copied_by(nest: Nest) -> UOp | None:
    """The block of which the nest makes a whole copy, if that is all that it does."""
    store = nest.effects[0]
    if len(nest.effects) > 1 or store.op is not Op.STORE or store.src[1].op is not Op.LOAD:
        return None
    target, source = store.src[0], store.src[1].src[0]
    is_whole = volume(nest.axes) == source.memory.size == target.memory.size
    in_step = Linear.of(source.src[1]) == Linear.of(target.src[1])
    return source.memory if is_whole and in_step else None


def new_axis(count: int, ids: Ids) -> UOp:
    """A range of `count`, or the constant 0 where that would do."""
    return ZERO if count == 1 else UOp.range(count, next(ids))


def extent(axis: UOp) -> int:
    return axis.bounds[1] + 1


def volume(axes: Iterable[UOp]) -> int:
    return math.prod(map(extent, axes))


@lru_cache(maxsize=4096)
def tidied(index: UOp) -> UOp:
    """An index expression with all that is known worked out."""
    return resolve([_node_of(Linear.of(index))], {})[0]


def least(a: UOp, b: UOp | int) -> UOp:
    return tidied(a if a is b else tidied(a).apply(Op.MIN, tidied(a.like(b))))


def product_of(lengths: Iterable[UOp]) -> UOp:
    first, *others = sorted(lengths, key=lambda length: length.op is Op.CONST)  # as `Linear` likes
    return tidied(math.prod(others, start=first))


def steps_for(count: UOp, size: UOp | int) -> UOp:
    """How many steps of `size` cover `count`."""
    return tidied(tidied(count + size - 1) // size)


def flatten(indices: Sequence[UOp], shape: Sequence[int] | None = None) -> Linear:
    """The row-major offset of an element. Without a shape, the indices are whole axes."""
    offset = Linear({})
    for index, size in zip(indices, shape or list(map(extent, indices)), strict=True):
        offset = offset * size + Linear.of(index)
    return offset


def unflatten(offset: Linear, shape: Sequence[int]) -> tuple[UOp, ...]:
    """The indices of the element at a row-major offset."""
    indices = []
    for k, size in enumerate(shape):
        digit = offset // math.prod(shape[k + 1 :]) if size > 1 else Linear({})
        indices.append(tidy_node((digit % size if k else digit).node()))
    return tuple(indices)


def digits(offset: UOp, lengths: Sequence[UOp]) -> list[UOp]:
    """The same for lengths that may be data. The first index is clamped to its length."""
    indices = []
    for length in reversed(lengths[1:]):
        indices.append(tidied(offset % length))
        offset = tidied(offset // length)
    return [least(offset, lengths[0] - 1), *reversed(indices)]


def resolve(
    roots: Sequence[UOp], replacements: Mapping[UOp, UOp], place: Placing | None = None
) -> list[UOp]:
    """Expressions or stores with some nodes replaced, and their indices tidied.

    `place` may move each access, given its block and its offset. An offset is rebuilt from its
    terms as a linear form, and not node by node, which would take twice as long.
    """
    new = dict(replacements)

    def parts(node: UOp) -> Sequence[UOp]:
        if node in new:
            return ()
        return (node.src[0], *Linear.of(node.src[1]).terms) if node.op is _SHRINK else node.src

    for node in toposort(roots, parts):
        if node in new:
            continue
        if node.op is _SHRINK:
            block, offset = new[node.src[0]], _with_terms(node.src[1], new)
            new[node] = block.at(_node_of(place(block, offset) if place else offset))
        else:
            new[node] = tidy_node(node.with_src(tuple([new[x] for x in node.src])))
    return [new[root] for root in roots]


def _with_terms(offset: UOp, new: Mapping[UOp, UOp]) -> Linear:
    form = Linear.of(offset)
    terms: dict[UOp, int] = {}
    const = form.const
    for old, weight in form.terms.items():
        part = Linear.of(new[old])
        const += part.const * weight
        for term, coefficient in part.terms.items():
            terms[term] = terms.get(term, 0) + coefficient * weight
    return Linear({term: c for term, c in terms.items() if c}, const, form.dtype)


def _node_of(form: Linear) -> UOp:
    return _build(tuple(form.terms.items()), form.const, form.dtype)


@lru_cache(maxsize=4096)
def _build(terms: tuple[tuple[UOp, int], ...], const: int, dtype: DType) -> UOp:
    return Linear(dict(terms), const, dtype).node()


@lru_cache(maxsize=16384)
def tidy_node(node: UOp) -> UOp:
    return tidy(node) or node


def tidy(node: UOp) -> UOp | None:
    """A simpler node for index arithmetic, or for a mask that intervals can decide."""
    if node.op is Op.SHRINK:
        return node.src[0].at(_node_of(Linear.of(node.src[1])))
    if node.op is Op.WHERE and node.src[0].op is Op.CONST:
        return node.src[1 if node.src[0].arg else 2]
    if node.op is Op.WHERE and node.src[1] is node.src[2]:
        return node.src[1]
    if node.dtype is not dtypes.i64 and node.dtype is not dtypes.bool:
        return None
    if node.bounds[0] == node.bounds[1]:
        return UOp.const(node.bounds[0], node.dtype)
    if divisor := divisor_of(node):
        form = Linear.of(node.src[0])
        return (form // divisor if node.op is Op.DIV else form % divisor).node()
    if node.op in (Op.MIN, Op.MAX):
        low, high = sorted(node.src, key=lambda x: x.bounds)
        if low.bounds[1] <= high.bounds[0]:
            return low if node.op is Op.MIN else high
    return None


def divisor_of(node: UOp) -> int:
    """The positive constant that an index is divided by, or 0."""
    divides = node.op in _DIVIDING and node.dtype is dtypes.i64
    return max(node.src[1].arg, 0) if divides and node.src[1].op is Op.CONST else 0

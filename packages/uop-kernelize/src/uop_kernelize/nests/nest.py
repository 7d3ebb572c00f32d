"""`Nest`: what a loop nest computes, before anything is said about how.

    for each i, j of `axes`:
        total = the fold of `term` over k
        effects: out[i * 10 + j] = max(total + bias[j], 0)

Memory is a flat block, a BUFFER node, and an index is a linear form of the axes. The functions here
change a nest's axes without changing what it computes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from uop_ir import DType, Linear, Op, UOp, dtypes, substitute, toposort
from uop_kernelize.nests.cost import expression_cost

_SHRINK = Op.SHRINK  # Python 3.11 is slow to find an enum's member
ZERO = UOp.const(0, dtypes.i64)

Ids = Iterator[int]
Placing = Callable[[UOp, Linear], Linear]


@dataclass(frozen=True)
class Nest:
    """Stores and checks for each point of `axes`. With a `term`, they may use `total`."""

    axes: tuple[UOp, ...]
    effects: tuple[UOp, ...]
    term: UOp | None = None
    fold_axes: tuple[UOp, ...] = ()
    fold_op: Op = Op.ADD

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
        return [u.src[0] for u in self.nodes if u.op is Op.LOAD]

    @property
    def writes(self) -> list[UOp]:
        """The views that are stored into."""
        return [u.src[0] for u in self.effects if u.op is Op.STORE]

    @property
    def term_reads(self) -> list[UOp]:
        """The views that are loaded for each term."""
        return [] if self.term is None else views_in(self.term)

    @property
    def finishing_views(self) -> list[UOp]:
        """The views that are written or loaded once for each output."""
        return self.writes + views_in(*self.effects)

    @property
    def updates_in_place(self) -> bool:
        return not set(self.writes).isdisjoint(self.reads)

    def may_reorder(self, numerics: str) -> bool:
        """Whether the terms may be folded in any order. Only a float sum or product can tell."""
        if self.term is None or self.fold_op is Op.MAX or not self.term.dtype.is_float:
            return True
        return numerics == "fast"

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
        return self._with_roots(resolve(self.roots, replacements, place))

    def renamed(self, blocks: Mapping[UOp, UOp]) -> Nest:
        """The nest on other blocks."""
        return self._with_roots(substitute(self.roots, blocks))

    def _with_roots(self, roots: list[UOp]) -> Nest:
        term = None if self.term is None else roots.pop()
        return replace(self, effects=tuple(roots), term=term)

    def reindexed(self, changes: Mapping[UOp, tuple[UOp, Sequence[UOp]]]) -> Nest:
        """The nest with each changed axis replaced by an index, over the axes that follow it."""

        def new(axes: tuple[UOp, ...]) -> tuple[UOp, ...]:
            parts = (changes[axis][1] if axis in changes else [axis] for axis in axes)
            return tuple(axis for part in parts for axis in part if axis is not ZERO)

        nest = self.rewritten({axis: index for axis, (index, _) in changes.items()})
        return replace(nest, axes=new(self.axes), fold_axes=new(self.fold_axes))


def views_in(*expressions: UOp) -> list[UOp]:
    """The views that some expressions load."""
    return [u.src[0] for u in toposort(expressions) if u.op is Op.LOAD]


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
    divides = node.op in (Op.DIV, Op.MOD) and node.dtype is dtypes.i64
    return max(node.src[1].arg, 0) if divides and node.src[1].op is Op.CONST else 0


def refine(nest: Nest, ids: Ids) -> Nest:
    """Split axes until no index divides one: `i // 4` and `i % 4` become two axes."""
    while found := _divided_axis(nest):
        axis, factor = found
        high, low = new_axis(extent(axis) // factor, ids), new_axis(factor, ids)
        nest = nest.reindexed({axis: (high * factor + low, [high, low])})
    return nest


def _divided_axis(nest: Nest) -> tuple[UOp, int] | None:
    for node in nest.nodes:
        if divisor := divisor_of(node):
            for axis, coefficient in Linear.of(node.src[0]).terms.items():
                factor, rest = divmod(divisor, abs(coefficient))
                ours = axis in nest.axes or axis in nest.fold_axes
                if ours and not rest and 1 < factor < extent(axis) and extent(axis) % factor == 0:
                    return axis, factor
    return None


def coalesce(nest: Nest, ids: Ids, keep_fold_order: bool = True) -> Nest:
    """Join axes that every index walks as one: `i * 4 + j`, with j in [0, 3], becomes one axis."""
    if len(nest.axes) < 2 and len(nest.fold_axes) < 2:
        return nest
    forms = [Linear.of(index).terms for index in _whole_indices(nest)]
    pairs = itertools.chain(
        itertools.permutations(nest.axes, 2),
        itertools.pairwise(nest.fold_axes)
        if keep_fold_order
        else itertools.permutations(nest.fold_axes, 2),
    )
    outside: dict[UOp, UOp] = {}
    for outer, inner in pairs:
        free = inner not in outside and outer not in outside.values()
        joins = all(form.get(outer, 0) == form.get(inner, 0) * extent(inner) for form in forms)
        if (
            free
            and joins
            and outer not in _chain(inner, outside)
            and inner not in _chain(outer, outside)
        ):
            outside[inner] = outer
    changes: dict[UOp, tuple[UOp, Sequence[UOp]]] = {}
    for innermost in (axis for axis in outside if axis not in outside.values()):
        chain = _chain(innermost, outside)
        joined = new_axis(volume(chain), ids)
        changes |= {axis: (ZERO, []) for axis in chain} | {innermost: (joined, [joined])}
    return nest.reindexed(changes) if changes else nest


def _chain(axis: UOp, outside: dict[UOp, UOp]) -> list[UOp]:
    chain = [axis]
    while chain[-1] in outside:
        chain.append(outside[chain[-1]])
    return chain


def _whole_indices(nest: Nest) -> list[UOp]:
    """The i64 nodes that are used by something other than a sum or a multiple."""

    def is_linear(u: UOp) -> bool:
        return u.op is Op.ADD or (u.op is Op.MUL and u.src[1].op is Op.CONST)

    used = (x for u in nest.nodes if not is_linear(u) for x in u.src)
    return [x for x in (*used, *nest.roots) if x.dtype is dtypes.i64 and x.op is not Op.CONST]


def partition(nest: Nest, ids: Ids, most: int) -> list[Nest]:
    """Cut the axes where a mask changes, into at most `most` nests that need fewer masks."""
    done: list[Nest] = []
    pending = [nest]
    while pending:
        nest = pending.pop()
        found = _mask_edge(nest) if len(done) + len(pending) + 2 <= most else None
        if found is None:
            done.append(nest)
            continue
        axis, edge = found
        for start, stop in ((edge, extent(axis)), (0, edge)):
            part = new_axis(stop - start, ids)
            pending.append(nest.reindexed({axis: (part + start, [part])}))
    return done


def _mask_edge(nest: Nest) -> tuple[UOp, int] | None:
    for node in reversed(nest.nodes):
        if node.op is Op.CMPLT and node.src[0].dtype is dtypes.i64:
            gap = Linear.of(node.src[0]) - Linear.of(node.src[1])
            for axis, sign in gap.terms.items():
                edge = -gap.const if sign == 1 else gap.const + 1
                if (
                    len(gap.terms) == abs(sign) == 1
                    and axis in nest.axes
                    and 0 < edge < extent(axis)
                ):
                    return axis, edge
    return None

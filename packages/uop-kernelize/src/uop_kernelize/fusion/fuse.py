"""Decide which values are stored. Every other one is computed where it is used.

    (x * 2 + 1).relu().sum(1)       one nest: nothing but the sum is stored
    layer_norm(x) @ w               two: the product would redo the norm for each column of w

A first walk, from the inputs, estimates what each value costs to compute again. A second, from the
outputs, follows the places where it would be computed, and stores it if that is cheaper.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from uop_ir import ELEMENTWISE_OPS, MOVEMENT_OPS, Context, Op, UOp, dtypes, version_of
from uop_kernelize.fusion.unpacking import unpacked
from uop_kernelize.nests.cost import op_cost
from uop_kernelize.nests.order import Lengths
from uop_kernelize.nests.values import (
    is_value,
    outputs_of,
    overwrites_of,
    padded_result,
    unreshaped,
)

# A value is cheap if it takes one full-size read and at most this many cycles, which is about what
# a store and a load cost. Without optimization the limit is higher, so that kernels are few.
CHEAP, CHEAP_UNOPTIMIZED = 6, 16
# C compilers take more than linear time on one huge expression, so one this deep is cut.
MAX_DEPTH = 2000
# With this many equal slices of one value, the program is probably a written-out loop.
MANY_SLICES = 8

_SLICE = "it is one of many slices; once it is copied, the steps that use them can share kernels"
_FORBIDDEN = "it is a reduction, and `fuse_reduce` keeps it apart from its reader"
_FINISHES = "it finishes a reduction, and is used more than once"

_FOLDS = (Op.REDUCE, Op.FOLD)
_ALWAYS = {
    Op.STAGE: "the program asks for it with `stage`",
    **dict.fromkeys((Op.STACK, Op.CAT, Op.UPDATE), "it is put together from parts"),
}


class Estimate(NamedTuple):
    """What it takes to compute one element of a value from stored ones."""

    cycles: int = 0
    reads: frozenset[UOp] = frozenset()  # of values as large as this one; two at most are kept
    constant: bool = True  # it reads no memory at all
    follows_fold: bool = False  # it can be a reduction's last step, so storing it costs nothing


class Site(NamedTuple):
    """A place where a value would be computed: in `root`'s nest, at the index that `path` names."""

    root: UOp
    path: int = 0
    one_to_one: bool = True  # each element once, along whole axes of the root
    repeated: bool = False
    in_fold: bool = False


def _read(node: UOp) -> Estimate:
    return Estimate(reads=frozenset([node]), constant=False)


def fuse(order: list[UOp], context: Context, needs: Mapping[UOp, Lengths]) -> dict[UOp, str]:
    """The nodes to store, each with the reason."""
    return _Fuser(order, context, needs).run()


def kept_alone(stored: dict[UOp, str]) -> set[UOp]:
    """The stored nodes that are to have a kernel each."""
    return {node for node, reason in stored.items() if reason in (_SLICE, _FORBIDDEN)}


class _Fuser:
    def __init__(self, order: list[UOp], context: Context, needs: Mapping[UOp, Lengths]) -> None:
        self.order, self.tuned, self.needs = order, context.opt > 0, needs
        self.fuse_reduce = context.fuse_reduce
        self.position = {node: k for k, node in enumerate(order)}
        last = overwrites_of(order)  # these stores wait for all else
        writes = (u.src for u in order if u.op is Op.AFTER and u.src[1] not in last)
        self.overwritten = {version: self.position[effect] for version, effect in writes}
        self.stored = dict.fromkeys([*outputs_of(order), *last.values()], "it is an output")
        self.updates = {unreshaped(u.src[0]): u for u in order if u.op is Op.UPDATE}
        self.slices = Counter(key for key in map(_slice_key, order) if key)
        self.unpacked = unpacked(order)
        self.framed = {x for u in order if u.op is Op.STAGE and (x := padded_result(u.src[0]))}
        self.estimates = self._estimate()
        self.sites: dict[UOp, dict[Site, None]] = defaultdict(dict)
        self.depth: dict[UOp, int] = defaultdict(int)
        self.paths: dict[tuple[object, ...], int] = {}
        self.folding: set[UOp] = set()

    def run(self) -> dict[UOp, str]:
        for node in reversed(self.order):
            sites = list(self.sites.pop(node, ()))
            if node.op is Op.KERNEL:
                operands = map(unreshaped, filter(is_value, node.src))
                self.stored |= dict.fromkeys(operands, "a hand-written loop reads it")
                continue
            if node.op in _FOLDS and self._is_forbidden(node, sites):
                self.stored[node] = _FORBIDDEN
            if is_value(node) and node not in self.stored and (why := self._reason(node, sites)):
                self.stored[node] = why
            if node in self.stored or node.op in (Op.STORE, Op.CHECK):
                sites, self.depth[node] = [Site(node)], 0
            if node.op in _FOLDS:
                self.folding.add(sites[0].root)
            for k, x in enumerate(node.src):
                if x.op not in (Op.CONST, Op.AFTER) and x.dtype is not dtypes.void:
                    self.sites[x] |= {self._enter(site, node, k): None for site in sites}
                    self.depth[x] = max(self.depth[x], self.depth[node] + 1)
        return self.stored

    def _reason(self, node: UOp, sites: list[Site]) -> str | None:
        """Why `node` must be stored, if it must."""
        if node.op in _ALWAYS:
            return _ALWAYS[node.op]
        if node.op in _FOLDS:
            return self._fold_reason(node, sites)
        if node.op is Op.LOAD and self._is_overwritten(node, sites):
            return "its memory is overwritten before its last use"
        if node.op in (Op.SHRINK, Op.INDEX) and self._outlives_its_source(node, sites):
            return "it is a small part of a value that is then updated in place"
        repeated = any(site.repeated for site in sites)
        computed_again = repeated or _places(sites) > 1
        if computed_again and self.slices[_slice_key(node)] >= MANY_SLICES:
            return _SLICE
        if self.depth[node] > MAX_DEPTH:
            return "the expression that uses it is already very long"
        if node in self.framed:
            return "it finishes a reduction, which can then write straight into a padded image"
        if not computed_again or node in self.unpacked:
            return None
        # A reduction that is used twice must be stored. Its last steps may as well come first.
        finishes = self.tuned and self.estimates[node].follows_fold
        if node.op in ELEMENTWISE_OPS or node.op in (Op.PAD, Op.GATHER):
            return _FINISHES if finishes else self._cost_reason(node, sites)
        # The other ops only change an index, which costs nothing to do again.
        return _FINISHES if finishes and node.op is Op.PERMUTE and not repeated else None

    def _is_overwritten(self, load: UOp, sites: list[Site]) -> bool:
        deadline = self.overwritten.get(version_of(load.src[0]), len(self.order))
        return any(self.position[site.root] > deadline for site in sites)

    def _outlives_its_source(self, part: UOp, sites: list[Site]) -> bool:
        update = self.updates.get(unreshaped(part.src[0]))
        is_small = update is not None and part.size <= update.src[1].size
        return is_small and any(site.root is not update for site in sites)

    def _cost_reason(self, node: UOp, sites: list[Site]) -> str | None:
        """Why a value that would be computed more than once is better read back, if it is."""
        estimate, repeated = self.estimates[node], any(site.repeated for site in sites)
        if not self._is_cheap(estimate) or (repeated and estimate.cycles > CHEAP):
            return "it costs more to compute again than to read back"
        if self.tuned and repeated and _narrows_indices(node):
            return "it is read many times, and as 64 bits it would take two registers for a vector"
        # In a fold's inner loop even a cheap value is too dear, unless it costs next to nothing.
        bare = (node.op is Op.CAST or _negates(node)) and self.estimates[node.src[0]].cycles == 0
        free = estimate.constant or bare or node.size == 1
        if self.tuned and not free and any(site.repeated and site.in_fold for site in sites):
            return "a reduction reads each of its elements many times"
        return None

    def _is_forbidden(self, fold: UOp, sites: list[Site]) -> bool:
        """Whether the user's `fuse_reduce` keeps a reduction out of some reader's kernel."""
        if not callable(self.fuse_reduce):
            return self.fuse_reduce is False
        readers = (_value_of(site.root) for site in sites)
        try:
            return not all(self.fuse_reduce(fold, x) for x in readers if unreshaped(x) is not fold)
        except Exception as error:
            error.add_note("raised in the call fuse_reduce(reduction, reader)")
            raise

    def _fold_reason(self, fold: UOp, sites: list[Site]) -> str | None:
        if not self.tuned and self.fuse_reduce is None:
            return "without optimization, every reduction is stored"
        if (readers := len({site.root for site in sites})) > 1:
            return f"it is a reduction, and {readers} other results use it"
        if len(sites) > 1:
            return "it is a reduction, and its user reads it at several indices"
        if sites[0].repeated:
            return "it is a reduction, and its user reads each of its results many times"
        if sites[0].in_fold or sites[0].root in self.folding:
            return "it is a reduction, and its user has one already"
        if not sites[0].one_to_one:
            return "it is a reduction whose results are not used one for one"
        ours, theirs = (sum(map(bool, self.needs.get(u, ()))) for u in (fold, sites[0].root))
        if ours > theirs:
            return "it is a reduction, of which less is needed than of its user"
        return None

    def _enter(self, site: Site, node: UOp, k: int) -> Site:
        """Where operand k is computed, when `node` is computed at `site`."""
        x = node.src[k]
        if node.op in ELEMENTWISE_OPS or node.op in (Op.DETACH, Op.STAGE, Op.STORE, Op.CHECK):
            return site
        step = (site.path, node.op, node.arg, node.shape, x.shape, node.src[1:], k)
        keeps_axes = node.op is Op.PERMUTE or (node.op is Op.RESHAPE and _splits_evenly(node))
        return Site(
            site.root,
            self.paths.setdefault(step, len(self.paths) + 1),
            site.one_to_one and keeps_axes,
            site.repeated or (node.size > x.size and node.op not in (Op.PAD, *_ALWAYS)),
            site.in_fold or node.op in _FOLDS,
        )

    def _is_cheap(self, estimate: Estimate) -> bool:
        limit = CHEAP if self.tuned else CHEAP_UNOPTIMIZED
        return len(estimate.reads) <= 1 and estimate.cycles <= limit * (1 + estimate.constant)

    def _estimate(self) -> dict[UOp, Estimate]:
        users = Counter(x for node in self.order for x in set(node.src))
        estimates: dict[UOp, Estimate] = {}

        def as_operand(x: UOp) -> Estimate:
            own = estimates[x]
            shared = users[x] > 1 and (own.follows_fold or not self._is_cheap(own))
            return _read(x) if shared or x in self.stored else own

        for node in self.order:
            if node.op in _FOLDS:
                estimate = _read(node)._replace(follows_fold=True)
            elif node.op in (Op.CONST, Op.IOTA):
                estimate = Estimate()
            elif not is_value(node) or node.op is Op.LOAD or node.op in _ALWAYS:
                estimate = _read(node)
            elif node.op is Op.EXPAND:
                estimate = Estimate(constant=estimates[node.src[0]].constant)
            else:
                parts = [as_operand(x) for x in set(node.src)]
                reads = list({x for part in parts for x in part.reads})[:2]
                if node.op in MOVEMENT_OPS and len(reads) == 1:
                    reads = [node]  # the same memory, but other elements of it
                in_line = node.op not in MOVEMENT_OPS or node.op in (Op.RESHAPE, Op.PERMUTE)
                estimate = Estimate(
                    op_cost(node) + (node.op is Op.PAD) + sum(part.cycles for part in parts),
                    frozenset(reads),
                    all(part.constant for part in parts),
                    in_line and any(part.follows_fold for part in parts),
                )
            estimates[node] = estimate
        return estimates


def _narrows_indices(node: UOp) -> bool:
    """Whether this is a cast of several i64 to i32."""
    is_cast = node.op is Op.CAST and node.size > 1
    return is_cast and node.dtype is dtypes.i32 and node.src[0].dtype is dtypes.i64


def _negates(node: UOp) -> bool:
    """Whether this is `x * -1`, which is how a subtraction's second operand is written."""
    factor = node.src[-1].src[0] if node.src[-1].op is Op.EXPAND else node.src[-1]
    return node.op is Op.MUL and factor.op is Op.CONST and factor.arg == -1


def _places(sites: list[Site]) -> int:
    """In how many different nests, or at how many different indices, a value would be computed."""
    return len({(site.root, site.path) for site in sites})


def _value_of(root: UOp) -> UOp:
    """What a nest computes: the root itself, or the operand of a store or a check."""
    return root if is_value(root) else root.src[-1]


def _splits_evenly(reshape: UOp) -> bool:
    """Whether both shapes are groupings of one finer shape, so that no index needs a division."""
    shapes = (reshape.shape, reshape.src[0].shape)
    cuts = sorted({n for shape in shapes for n in itertools.accumulate(shape, operator.mul)})
    return all(b % a == 0 for a, b in itertools.pairwise(cuts))


def _slice_key(node: UOp) -> tuple[object, ...]:
    """What equal slices at fixed offsets have in common; nothing for any other node."""
    view = node.src[0] if node.op is Op.LOAD else node
    if view.op not in (Op.SHRINK, Op.INDEX) or node.is_memory or node.size == 1:
        return ()
    return (view.src[0], view.shape) if all(x.op is Op.CONST for x in view.src[1:]) else ()

"""Hand-written loops become kernels: from versions and dependencies to statements in order.

    %x = load %acc            for i < 3:
    %y = add %x %i                t[0] = acc[0]
    %s = store %acc %y            acc[0] = t[0] + i
    %e = end %s %i

A kernel reads memory when a statement runs, so a load that a later store would spoil is first
copied to scratch. So is a value that can fault, to make it fault in the loop where it belongs.

An alloc becomes the kernel's own scratch, which the kernel clears, if it is private to a thread
loop, or if it is small and nothing else uses it. Only such scratch can be kept in registers.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from uop_ir.dtype import dtypes
from uop_ir.graph import Graph
from uop_ir.hazards import may_fault
from uop_ir.loops.early import restate
from uop_ir.loops.kinds import refused_kinds
from uop_ir.loops.nest import Nest, RuleError
from uop_ir.loops.races import check_thread_loops
from uop_ir.lower.writes import isolate_lost_writes
from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, AxisKind, Hazard, Op
from uop_ir.plan import Kernel, Note
from uop_ir.walk import substitute, toposort

# An expression of up to this many nodes is repeated for each use: most are offsets, whose
# intervals would be lost in scratch.
MAX_REPEATED_NODES = 16
# The largest register file: 32 registers of 64 bytes.
MAX_OWN_BYTES = 2048

_SAME_SCALAR = frozenset(
    (Op.DETACH, Op.STAGE, Op.RESHAPE, Op.PERMUTE, Op.PAD, Op.SHRINK, Op.EXPAND, Op.FLIP)
)
_BAD_INDEX = Hazard("index", "index out of range")


def lower_loops(graph: Graph, *, others: Iterable[UOp] = ()) -> Graph:
    """`graph` with one KERNEL in place of each outermost loop.

    `others` are nodes of the same program that the graph does not need. They are not run, but
    they count as uses when deciding whether a load is an accumulator.
    """
    nodes = toposort(graph.roots)
    if not any(node.op is Op.END for node in nodes):
        return graph
    nest, restated = restate(Nest(toposort([*nodes, *others])))
    roots = [restated.get(root, root) for root in graph.roots]
    nodes = toposort(roots) if restated else nodes
    program, given = _Program(nest), set(roots)
    inside: dict[UOp, list[UOp]] = defaultdict(list)
    for node in nodes:
        if loops := nest.loops(node):
            inside[nest.ends[loops[0]]].append(node)
    outside = [node for node in nodes if not nest.loops(node)]
    # An `after` is only another name for its version if the loop leaves that as it was.
    idle = {u for u in outside if u.op is Op.AFTER and (u in nest.same or program.is_own(u))}
    followed = {u.src[1] for u in outside if u.op is Op.AFTER and u not in idle}

    new: dict[UOp, UOp] = {}
    for_faults: list[UOp] = []  # roots for the effects that no version needs, as they may fault
    for node in outside:
        if node.op is Op.END:
            writer = _LoopKernel(program, [*inside[node], node])
            token = None if node in followed else writer.add_token()
            operands = tuple(new.get(x, x) for x in writer.params)
            new[node] = UOp(Op.KERNEL, operands, writer.kernel())
            for_faults += [token.after(new[node])] if token else []
        elif node in idle:
            new[node] = new[node.src[0]]
        else:
            new[node] = node.with_src(tuple([new.get(x, x) for x in node.src]))
            if node.op is Op.STORE and node not in followed:
                for_faults += [UOp(Op.ASSERT, (x, x)) for x in _values_of(new[node])]
            elif node.op is Op.CHECK and node not in given:
                for_faults.append(new[node])
    return isolate_lost_writes(graph.with_roots([*(new[root] for root in roots), *for_faults]))


def _values_of(store: UOp) -> list[UOp]:
    """The value that a store writes, and its offsets."""
    views = toposort([store.src[0]], lambda u: u.src[:1] if u.op is Op.SHRINK else ())
    return [store.src[1], *(view.src[1] for view in views if view.op is Op.SHRINK)]


class _Program:
    """What is worked out once for all the loops of a program.

    `own` has the allocs that become a kernel's scratch, each with its thread loop if it has one.
    """

    def __init__(self, nest: Nest) -> None:
        self.nest, self.refused = nest, refused_kinds(nest)
        self.position = {node: k for k, node in enumerate(nest.order())}
        self.own: dict[UOp, UOp | None] = {**check_thread_loops(nest)}
        for storage, accesses in nest.accesses.items():
            small = storage.size * storage.dtype.itemsize <= MAX_OWN_BYTES
            outermost = {nest.loops(access)[:1] for access in accesses}
            if storage.op is Op.ALLOC and small and len(outermost) == 1 and () not in outermost:
                self.own.setdefault(storage, None)

    def is_own(self, version: UOp) -> bool:
        return self.nest.storage[version] in self.own

    def new_alloc(self, like: UOp) -> UOp:
        return UOp.alloc(next(self._free_numbers), like.dtype, like.size)

    @cached_property
    def _free_numbers(self) -> Iterator[int]:
        taken = (u.arg for u in self.nest.nodes if u.op is Op.ALLOC)
        return itertools.count(1 + max(taken, default=0))


class _LoopKernel:
    """The kernel for one loop nest. `nodes` are in operand order and finish with its end."""

    def __init__(self, program: _Program, nodes: list[UOp]) -> None:
        self.params: dict[UOp, UOp] = {}  # from a version or value outside to its BUFFER
        self._program, self._nest, self._position = program, program.nest, program.position
        self._numbers = itertools.count()
        self._entry: dict[UOp, UOp] = {}  # from a version inside to the one that it is built on
        self._values: dict[UOp, UOp] = {}  # a scalar's expression, or the scratch that holds it
        self._weight: dict[UOp, int] = {}
        self._statements: dict[UOp, list[tuple[int, UOp]]] = defaultdict(list)  # by loop
        self._own: dict[UOp | None, list[UOp]] = defaultdict(list)  # scratch, by thread loop
        self._left_in_place: set[UOp] = set()  # vector loads that need no copy
        self._users: dict[UOp, list[UOp]] = defaultdict(list)
        for node in nodes:
            for x in node.src:
                self._users[x].append(node)
            if node.op is Op.AFTER:
                self._entry[node] = self._outer_version(node.src[0])
        self.written = {self._outer_version(u.src[0]) for u in nodes if u.op is Op.STORE}

        # The ranges come first, as a load that was moved into a loop may precede its range.
        for node in sorted(nodes[:-1], key=lambda u: u.op is not Op.RANGE):
            self._lower(node)
        counts = [u.src[0] for u in nodes if u.op is Op.RANGE][:4]
        self._name = "l" + "".join(f"_{max(n.arg, 0) if n.op is Op.CONST else 0}" for n in counts)
        self._body = [self._loop(nodes[-1])]
        self._body[:0] = self._clears(None)
        shared = {x: self._flat(program.new_alloc(x)) for x in _shared_with_threads(self._body)}
        self._body = substitute(self._body, shared) if shared else self._body

    def add_token(self) -> UOp:
        """A new alloc that the kernel writes, so that a root can ask for the kernel to be run."""
        token = self._program.new_alloc(UOp.const(0, dtypes.i32))
        self._body.append(self._flat(token).at(0).store(0))
        return token

    def kernel(self) -> Kernel:
        params, note = tuple(self.params.values()), Note("hand-written loop")
        return Kernel(self._name, params, tuple(self._body), note=note)

    def _lower(self, node: UOp) -> None:
        if node.op is Op.RANGE:
            kind = AxisKind.LOOP if node in self._program.refused else node.arg.kind
            self._values[node] = UOp.range(self._scalar(node.src[0]), next(self._numbers), kind)
        elif node.op is Op.END:
            self._emit(node, self._loop(node))
        elif node.op is Op.STORE:
            self._emit(node, self._store(*node.src))
        elif node.op is Op.CHECK:
            self._emit(node, node.with_src((self._scalar(node.src[0]),)))
        elif node.op is Op.LOAD and node.shape:
            if all(self._indexes_in_time(user, node) for user in self._users[node]):
                self._left_in_place.add(node)
                return
            scratch = self._values[node] = UOp.alloc(next(self._numbers), node.dtype, node.size)
            k = UOp.range(node.size, next(self._numbers))
            self._emit(node, k.end(scratch.at(k).store(self._element(node.src[0], k).load())))
        elif not node.is_memory:
            self._define(node, self._expression(node))

    def _indexes_in_time(self, user: UOp, load: UOp) -> bool:
        """Whether `user` takes one element of a vector before that is overwritten."""
        writer = self._nest.writers[self._nest.version(load.src[0])]
        first, second = self._nest.side_by_side(user, writer)
        beside = self._nest.loops(user) == self._nest.loops(load)
        return user.op is Op.INDEX and beside and self._position[first] < self._position[second]

    def _emit(self, node: UOp, statement: UOp) -> None:
        self._statements[self._nest.loops(node)[-1]].append((self._position[node], statement))

    def _loop(self, end: UOp) -> UOp:
        statements = sorted(self._statements.pop(end.src[-1]), key=lambda pair: pair[0])
        loop = end.src[-1]
        return self._values[loop].end(*self._clears(loop), *(s for _, s in statements))

    def _clears(self, loop: UOp | None) -> Iterator[UOp]:
        """Loops that zero the scratch of an iteration of `loop`, or with None of the kernel."""
        for scratch in self._own[loop]:
            k = UOp.range(scratch.size, next(self._numbers))
            yield k.end(scratch.at(k).store(0))

    def _store(self, view: UOp, value: UOp) -> UOp:
        if not value.shape:
            return self._element(view).store(self._scalar(value))
        k = UOp.range(value.size, next(self._numbers))
        return k.end(self._element(view, k).store(self._flat(value).at(k).load()))

    def _expression(self, node: UOp) -> UOp:
        if node.op is Op.LOAD:
            return self._element(node.src[0]).load()
        if node.op in (Op.INDEX, Op.GATHER) and node.src[0].shape:
            return self._index(node.src[0], node.src[1:])
        if node.op in _SAME_SCALAR or node.op is Op.INDEX:
            return self._scalar(node.src[0])
        if node.op in ELEMENTWISE_OPS or (node.op is Op.GUARD and not node.src[1].shape):
            return node.with_src(tuple([self._scalar(x) for x in node.src]))
        raise RuleError(node, "expected an op on scalars inside a loop, found one on arrays")

    def _define(self, node: UOp, value: UOp) -> None:
        """Keep `node` as an expression if that is safe and cheap, and otherwise in scratch."""
        weight = 1 + sum(self._weight.get(x, 1) for x in node.src)
        spoils = node.op is Op.LOAD and self._outer_version(node.src[0]) in self.written
        spoils = spoils or (node.op is Op.INDEX and node.src[0] in self._left_in_place)
        user, *others = self._users[node]
        repeated = others or self._nest.loops(user) != self._nest.loops(node)
        if spoils or may_fault(value) or (repeated and weight > MAX_REPEATED_NODES):
            loop = self._values[self._nest.loops(node)[-1]]
            size, at = (loop.src[0].arg, loop) if loop.arg.kind is AxisKind.VECTOR else (1, 0)
            scratch = UOp.alloc(next(self._numbers), node.dtype, size).at(at)
            self._emit(node, scratch.store(value))
            value, weight = scratch.load(), 1
        self._values[node], self._weight[node] = value, weight

    def _index(self, x: UOp, indices: tuple[UOp, ...]) -> UOp:
        terms, stride = [], x.size
        sound = yes = UOp.const(True, dtypes.bool)
        for index, size in zip(indices, x.shape, strict=True):
            i = self._scalar(index).cast(dtypes.i64)
            stride //= max(size, 1)
            terms.append(i if stride == 1 else i * stride)
            if index.bounds[0] < 0 or index.bounds[1] >= size:
                sound = i.lt(size).where(i.like(-1).lt(i).where(sound, False), False)
        if not x.size:
            value = UOp.const(0, x.dtype)
        elif x in self._left_in_place:
            value = self._element(x.src[0], *terms).load()
        else:
            value = _at(self._flat(x), terms).load()
        return value if sound is yes else UOp(Op.GUARD, (value, sound), _BAD_INDEX)

    def _scalar(self, node: UOp) -> UOp:
        if node in self._values:
            return self._values[node]
        return node if node.op is Op.CONST else self._flat(node).at(0).load()

    def _flat(self, node: UOp) -> UOp:
        """The memory that holds a vector, or any value or version from outside."""
        if node in self._values:
            return self._values[node]
        return self.params.setdefault(node, UOp.buffer(len(self.params), node.dtype, node.size))

    def _element(self, view: UOp, *terms: UOp) -> UOp:
        """One element of a view, at the sum of the view's offsets and `terms`."""
        offsets = list(terms)
        while view.op is Op.SHRINK:
            offsets.append(self._scalar(view.src[1]))
            view = view.src[0]
        version = self._outer_version(view)
        if version not in self._values and version in self._program.own:
            self._values[version] = UOp.alloc(next(self._numbers), version.dtype, version.size)
            self._own[self._program.own[version]].append(self._values[version])
        return _at(self._flat(version), offsets)

    def _outer_version(self, view: UOp) -> UOp:
        version = self._nest.version(view)
        return self._entry.get(version, version)


def _shared_with_threads(body: list[UOp]) -> list[UOp]:
    """The scratch that is written outside a thread loop and used inside it.

    It must become a param, since in a kernel each iteration has its own copy of any ALLOC.
    """
    threads = (AxisKind.PARALLEL, AxisKind.THREAD)

    def is_threaded(node: UOp) -> bool:
        return node.op is Op.END and node.src[-1].arg.kind in threads

    serial = toposort(body, lambda u: () if is_threaded(u) else u.src)
    threaded = set(toposort(filter(is_threaded, serial)))
    return [node for node in serial if node.op is Op.ALLOC and node in threaded]


def _at(memory: UOp, terms: list[UOp]) -> UOp:
    """The element at the sum of `terms`, with an offset whose interval shows it in range."""
    if len(terms) > 1:
        terms = [term.cast(dtypes.i64) for term in terms]
    offset = sum(terms[1:], terms[0]) if terms else UOp.const(0, dtypes.i32)
    if offset.bounds[0] < 0:
        offset = offset.maximum(0)
    if offset.bounds[1] >= memory.size:
        offset = offset % memory.size
    return memory.at(offset)

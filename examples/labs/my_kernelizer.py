"""A solution to the kernelizer lab: cut at every reduce, and fuse everything else.

A value is either stored, or computed inside each kernel that uses it. To compute one element, push
its index down through the movement ops until it reaches something stored.

    uop check kernelizer my_kernelizer:kernelize
"""

import math
from collections import Counter
from dataclasses import replace

from uop_ir import CORE_ALU_OPS, Kernel, Op, Plan, Storage, UOp, dtypes, run_order, version_of

# `element` recurses, and so stores a value that is this many unstored ops deep.
DEEPEST = 150


def kernelize(graph, context):
    """The graph as a list of kernels of plain loops."""
    return Planner(graph).plan()


class Planner:
    def __init__(self, graph):
        self.graph, self.kernels = graph, []
        self.buffers = [Storage(b.dtype, b.size, b.arg) for b in graph.buffers]
        # The place in `buffers` of each version of memory, and of each value that is stored.
        self.places = {b: k for k, b in enumerate(graph.buffers)}

    def plan(self):
        order = run_order(self.graph)
        overwritten = {node.src[0] for node in order if node.op is Op.AFTER}
        repeated = worth_keeping(order)
        depth = Counter()
        for node in order:
            if node.op is Op.ALLOC:
                self.places[node] = self.temporary(node, zeroed=True)
            elif node.op is Op.AFTER:
                self.places[node] = self.places[node.src[0]]
            elif node.op is Op.STORE:
                self.emit(node.src[1].shape, Body.store, node)
            elif node.op is Op.CHECK:
                self.emit(node.src[0].shape, Body.check, node)
            elif node.op is Op.KERNEL:
                self.call(node)
            elif node.op is Op.LOAD and version_of(node.src[0]) in overwritten:
                self.keep(node)  # fused, it might run during or after the store
            else:
                depth[node] = 1 + max((depth[x] for x in node.src), default=0)
                must = node.op in (Op.REDUCE, Op.STAGE) or node in repeated or depth[node] > DEEPEST
                if must and not node.is_memory:
                    self.keep(node)
                    depth[node] = 0
        return Plan(tuple(self.buffers), tuple(self.kernels))

    def temporary(self, like, zeroed=False):
        self.buffers.append(Storage(like.dtype, like.size, zeroed=zeroed))
        return len(self.buffers) - 1

    def copy(self, value):
        place = self.temporary(value)
        self.emit(value.shape, Body.fill, value, place)
        return place

    def keep(self, value):
        self.places[value] = self.copy(value)

    def call(self, node):
        """A finished kernel. Its args must differ, so one that it only reads may need a copy."""
        kernel, args = node.arg, {}
        for k in sorted(range(len(node.src)), key=lambda k: k not in kernel.written):
            x = node.src[k]
            place = self.places.get(x)
            if place is None or place in args.values():
                place = self.copy(x.load() if x.is_memory else x)
            args[k] = place
        self.kernels.append(replace(kernel, args=tuple(args[k] for k in range(len(args)))))

    def emit(self, shape, statements, *arguments):
        """A kernel that runs `statements(body, index, *arguments)` for each index of `shape`."""
        body = Body(self)
        nest = body.loops(shape, lambda index: statements(body, index, *arguments))
        name = "_".join(["k", *map(str, shape)])
        params, args = tuple(body.params.values()), tuple(body.params)
        self.kernels.append(Kernel(name, params, tuple(nest), args))


def worth_keeping(order):
    """The computed values that an EXPAND would make us compute many times over."""
    computed = set()
    for node in order:
        moves = node.op not in (Op.REDUCE, Op.STAGE, Op.LOAD, Op.EXPAND) and not node.is_memory
        if node.op in CORE_ALU_OPS or (moves and node.src and node.src[0] in computed):
            computed.add(node)
    return {node.src[0] for node in order if node.op is Op.EXPAND} & computed


class Body:
    """One kernel while it is built. An index is a tuple with an i64 scalar for each axis."""

    def __init__(self, planner):
        self.planner, self.ranges, self.known = planner, 0, {}
        self.params = {}  # from a place in the plan's buffers to the BUFFER that stands for it

    def memory(self, place):
        storage = self.planner.buffers[place]
        param = UOp.buffer(len(self.params), storage.dtype, storage.size)
        return self.params.setdefault(place, param)

    def loops(self, shape, inside):
        index = tuple(UOp.range(n, self.ranges + k) for k, n in enumerate(shape))
        self.ranges += len(shape)
        statements = inside(index)
        for counter in reversed(index):
            statements = [counter.end(*statements)]
        return statements

    def store(self, index, node):
        view, value = node.src
        return [self.cell(view, index).store(self.element(value, index))]

    def check(self, index, node):
        return [node.with_src((self.element(node.src[0], index),))]

    def fill(self, index, node, place):
        out = self.memory(place).at(flatten(index, node.shape))
        if node.op is not Op.REDUCE:
            return [out.store(self.element(node, index))]
        x, total = node.src[0], UOp.alloc(0, node.dtype, 1).at(0)

        def accumulate(inner):
            return [total.store(total.load().apply(node.arg.op, self.element(x, inner + index)))]

        nest = self.loops(x.shape[: node.arg.pop], accumulate)
        return [total.store(identity(node)), *nest, out.store(total.load())]

    def cell(self, view, index):
        """One element of a view of memory."""
        offset = flatten(index, view.shape)
        while view.op is Op.SHRINK:
            view, offset = view.src[0], offset + self.position(view.src[1])
        return self.memory(self.planner.places[view]).at(offset)

    def position(self, scalar):
        return self.element(scalar, ()).cast(dtypes.i64)

    def element(self, node, index):
        if (node, index) not in self.known:
            self.known[node, index] = self.compute(node, index)
        return self.known[node, index]

    def compute(self, node, index):
        if node in self.planner.places:
            return self.memory(self.planner.places[node]).at(flatten(index, node.shape)).load()
        if node.op is Op.CONST:
            return node
        if node.op in CORE_ALU_OPS:
            return node.with_src(tuple([self.element(x, index) for x in node.src]))
        x, *others = node.src
        match node.op:
            case Op.LOAD:
                return self.cell(x, index).load()
            case Op.PAD:
                return self.padded(node, index)
            case Op.STACK:
                value = self.element(x, index[1:])
                for k, other in enumerate(others, 1):
                    value = index[0].lt(k).where(value, self.element(other, index[1:]))
                return value
            case Op.RESHAPE:
                index = unflatten(index, node.shape, x.shape)
            case Op.PERMUTE:
                index = [index[node.arg.index(axis)] for axis in range(len(index))]
            case Op.EXPAND:
                index = [ZERO if n == 1 else i for n, i in zip(x.shape, index, strict=False)]
            case Op.SHRINK:
                index = [i + self.position(start) for i, start in zip(index, others, strict=True)]
            case Op.INDEX:
                index = [*map(self.position, others), *index]
        return self.element(x, tuple(index))

    def padded(self, node, index):
        """`where` evaluates both arms, so the read must be in range even where it is not used."""
        x, inner, outside = node.src[0], [], []
        for i, n, (before, after) in zip(index, x.shape, node.arg, strict=True):
            if before or after:
                i = i - before
                outside += [i.lt(0), i.like(n - 1).lt(i)]
                i = i.lt(n).where(i.maximum(0), n - 1)
            inner.append(i)
        value = self.element(x, tuple(inner))
        for condition in outside:
            value = condition.where(value.like(0), value)
        return value


ZERO = UOp.const(0, dtypes.i64)


def identity(reduce):
    """The value whose fold with any x is x. For a float sum that is -0.0, and not 0.0."""
    least = -math.inf if reduce.dtype.is_float else reduce.dtype.limits[0]
    return {Op.ADD: -0.0, Op.MUL: 1, Op.MAX: least}[reduce.arg.op]


def flatten(index, shape):
    offset = ZERO
    for i, n in zip(index, shape, strict=True):
        offset = i if offset is ZERO else offset * n + i
    return offset


def unflatten(index, shape, new):
    """The same element's index in the shape `new`. Axes of 1 come and go with no division."""
    if [n for n in shape if n != 1] == [n for n in new if n != 1]:
        rest = iter([i for i, n in zip(index, shape, strict=True) if n != 1])
        return [ZERO if n == 1 else next(rest) for n in new]
    offset = flatten(index, shape)
    strides = [math.prod(new[axis + 1 :]) for axis in range(len(new))]
    return [offset // stride % n for stride, n in zip(strides, new, strict=True)]

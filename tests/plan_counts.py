"""What a plan costs, in counts that are the same on every run: memory, work and code."""

import functools
import operator

import numpy as np

import uop_ir
from uop_ir import Op
from uop_tensor import Tensor


def data(*shape, requires_grad=False):
    values = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    return Tensor(values, requires_grad=requires_grad)


def temporary_bytes(found):
    """The memory that a plan needs besides its inputs and outputs."""
    return sum(b.size * b.dtype.itemsize for b in found.buffers if b.slot is None)


def operations(found):
    """The scalar operations that a plan runs: each statement's nodes, times its loops' counts."""

    def cost(statement):
        if statement.op is not Op.END:
            return len(uop_ir.toposort([statement]))
        *inner, loop = statement.src
        return (loop.bounds[1] + 1) * sum(map(cost, inner))

    return sum(cost(statement) for kernel in found.kernels for statement in kernel.body)


_ON_INDICES = {
    Op.ADD: operator.add,
    Op.MUL: operator.mul,
    Op.MAX: max,
    Op.MIN: min,
    Op.DIV: lambda a, b: int(a / b),
    Op.MOD: lambda a, b: a - int(a / b) * b,
    Op.CMPLT: operator.lt,
    Op.WHERE: lambda condition, a, b: a if condition else b,
}


def operations_at(found, lengths):
    """The float operations that a plan runs when its loops' counts read the table `lengths`."""

    def value(node, known):
        if node.op is Op.LOAD:
            return lengths[value(node.src[0].src[1], known)]
        if node.op is not Op.CONST and node not in known:
            known[node] = _ON_INDICES[node.op](*(value(x, known) for x in node.src))
        return known.get(node, node.arg)

    @functools.cache
    def counts_use(statement):
        if statement.op is not Op.END:
            return set()
        *inner, loop = statement.src
        return set(uop_ir.toposort(loop.src)).union(*map(counts_use, inner))

    @functools.cache
    def floats_in(statement):
        return sum(u.dtype.is_float and not u.is_memory for u in uop_ir.toposort([statement]))

    def cost(statement, steps):
        if statement.op is not Op.END:
            return floats_in(statement)
        *inner, loop = statement.src
        count = max(value(loop.src[0], dict(steps)), 0)
        if not any(loop in counts_use(x) for x in inner):
            return count * sum(cost(x, steps) for x in inner)
        return sum(cost(x, steps | {loop: k}) for k in range(count) for x in inner)

    return sum(cost(statement, {}) for kernel in found.kernels for statement in kernel.body)


def code_size(found):
    """The nodes of the distinct kernels, which are what the C compiler is given."""
    return sum(len(uop_ir.toposort(list(body))) for body in {k.body for k in found.kernels})

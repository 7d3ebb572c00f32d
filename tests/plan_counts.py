"""What a plan costs, in counts that are the same on every run: memory, work and code."""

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


def code_size(found):
    """The nodes of the distinct kernels, which are what the C compiler is given."""
    return sum(len(uop_ir.toposort(list(body))) for body in {k.body for k in found.kernels})

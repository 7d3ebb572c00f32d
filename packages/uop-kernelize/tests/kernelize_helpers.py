"""Small graph builders, and a check of a plan against the graph that it came from."""

import numpy as np

from uop_ir import (
    ELEMENTWISE_OPS,
    Context,
    Graph,
    Op,
    Target,
    UOp,
    Window,
    dtypes,
    interpret,
    interpret_plan,
    toposort,
    verify_plan,
)
from uop_kernelize import kernelize

AVX2 = Target(32, 16, True, ELEMENTWISE_OPS)
NEON = Target(16, 32, True, ELEMENTWISE_OPS)
AVX512 = Target(64, 32, True, ELEMENTWISE_OPS)
SCALAR = Target(ops=ELEMENTWISE_OPS)
FAST = Context("fast", 1, AVX2)


def data(*shape, dtype=np.float32):
    rng = np.random.default_rng(shape)
    return UOp.array((rng.standard_normal(shape) * 3).astype(dtype))


def broadcast(x, shape):
    return x.reshape((1,) * (len(shape) - len(x.shape)) + x.shape).expand(shape)


def fold(x, op, *axes, keep=False):
    """`x` reduced over `axes`; with `keep`, expanded back to its shape."""
    axes = [k % len(x.shape) for k in axes]
    y = x.permute(axes + [k for k in range(len(x.shape)) if k not in axes]).reduce(op, len(axes))
    kept = tuple(1 if k in axes else n for k, n in enumerate(x.shape))
    return y.reshape(kept).expand(x.shape) if keep else y


def swap(x):
    n = len(x.shape)
    return x.permute([*range(n - 2), n - 1, n - 2])


def matmul(a, b):
    shape = (*a.shape, b.shape[-1])
    b = b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    return fold(a.reshape((*a.shape, 1)).expand(shape) * broadcast(b, shape), Op.ADD, -2)


def pairs(a, b):
    """Each row of `a` beside each row of `b`."""
    shape = (a.shape[0], *b.shape)
    return a.reshape((a.shape[0], 1, a.shape[1])).expand(shape), broadcast(b, shape)


def distances(a, b):
    x, y = pairs(a, b)
    return fold((x - y) * (x - y), Op.ADD, 2)


def softmax(x):
    e = (x - fold(x.apply(Op.DETACH), Op.MAX, -1, keep=True)).apply(Op.EXP)
    return e.apply(Op.FDIV, fold(e, Op.ADD, -1, keep=True))


def layer_norm(x):
    d = x - fold(x, Op.ADD, -1, keep=True) * (1 / x.shape[-1])
    return d.apply(Op.FDIV, (fold(d * d, Op.ADD, -1, keep=True) + 1e-5).apply(Op.SQRT))


def attention(q, k, v):
    scores = matmul(q * 0.05, swap(k))
    steps = UOp(Op.IOTA, dtype=dtypes.i32, shape=scores.shape[-1:])
    later = broadcast(steps.reshape((steps.size, 1)), scores.shape).lt(
        broadcast(steps, scores.shape)
    )
    return matmul(softmax(later.where(scores.like(-np.inf), scores)), v)


def conv(x, w, padding=1, step=1):
    x = x.pad([(0, 0), (0, 0), (padding, padding), (padding, padding)])
    patches = UOp(Op.WINDOW, (x,), Window(w.shape[2:], (step, step), (1, 1)))
    n, c, *rest = patches.shape
    shape = (n, w.shape[0], c, *rest)
    taps = w.reshape((1, *w.shape[:2], 1, 1, *w.shape[2:])).expand(shape)
    return fold(patches.reshape((n, 1, c, *rest)).expand(shape) * taps, Op.ADD, 2, 5, 6)


def graph_of(*outputs):
    """The graph that computes `outputs`, and its buffers."""
    inputs = [u for u in toposort(outputs) if u.op is Op.ARRAY]
    buffers = [x.arg.data.ravel() for x in inputs]
    return Graph.of(inputs, outputs), buffers + [np.zeros(y.size, y.dtype.numpy) for y in outputs]


def plan_of(*outputs, context=FAST):
    return kernelize(graph_of(*outputs)[0], context)


def check_graph(graph, buffers, context):
    """The plan must leave the buffers as the graph does: to the bit, in exact numerics."""
    plan = kernelize(graph, context)
    verify_plan(plan, ops=context.target.ops)
    wanted, found = [b.copy() for b in buffers], [b.copy() for b in buffers]
    interpret(graph, wanted, context)
    assert interpret_plan(plan, found, context) == -1
    for want, got in zip(wanted, found, strict=True):
        if context.numerics == "exact":
            assert got.tobytes() == want.tobytes()
        else:
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5 * np.nanmax(abs(want)))
    return plan


def check(*outputs, context=FAST):
    return check_graph(*graph_of(*outputs), context)


def schedules_of(plan):
    return [line for kernel in plan.kernels for line in kernel.note.schedules]

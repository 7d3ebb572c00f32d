"""A solution to the autodiff lab: one backward walk, and a table of shares.

uop check autodiff my_autodiff:gradients
"""

from uop_ir import Op, dtypes, toposort

LN2 = 0.6931472


def gradients(y, xs, context):
    """For each x, nodes for the gradient of the scalar y."""
    order = toposort([y])
    varying = set(xs)
    for node in order:
        if any(x in varying for x in node.src):
            varying.add(node)

    sums = {y: y.like(1.0)}
    for node in reversed(order):  # every user of a node comes before it
        if node not in sums or node.op is Op.DETACH:
            continue
        for k, x in enumerate(node.src):
            if x.dtype is dtypes.f32 and x in varying:
                share = SHARES[node.op](sums[node], node, k)
                sums[x] = sums[x] + share if x in sums else share
    return [sums.get(x, x.like(0.0)) for x in xs]


# Each rule takes g, the gradient at the node u, and gives the share of u's operand number k.


def max_share(g, u, k):
    mine, other = u.src[k], u.src[1 - k]
    return other.lt(mine).where(g, mine.lt(other).where(g.like(0.0), g * 0.5))


def where_share(g, u, k):
    return u.src[0].where(g, 0.0) if k == 1 else u.src[0].where(g.like(0.0), g)


def reduce_share(g, u, k):
    a, pop = u.src[0], u.arg.pop

    def spread(x):
        return x.reshape((1,) * pop + x.shape).expand(a.shape)

    if u.arg.op is Op.ADD:
        return spread(g)
    hit = a.lt(spread(u)).where(a.like(0.0), 1.0)
    count = hit.reduce(Op.ADD, pop)
    return spread(g * count.apply(Op.RECIP)) * hit


def expand_share(g, u, k):
    old, axes = u.src[0].shape, range(len(u.shape))
    grown = [axis for axis in axes if not old or old[axis] != u.shape[axis]]
    kept = [axis for axis in axes if axis not in grown]
    return g.permute(grown + kept).reduce(Op.ADD, len(grown)).reshape(old) if grown else g


def permute_share(g, u, k):
    inverse = [u.arg.index(axis) for axis in range(len(u.shape))]
    return g.permute(inverse)


def pad_share(g, u, k):
    return g.shrink([before for before, after in u.arg], u.src[0].shape)


def shrink_share(g, u, k):
    a, *offsets = u.src
    return place(g, [offset.arg for offset in offsets], a.shape)


def index_share(g, u, k):
    a, *indices = u.src
    corner = [index.arg for index in indices] + [0] * len(g.shape)
    return place(g.reshape((1,) * len(indices) + g.shape), corner, a.shape)


def place(g, corner, shape):
    """Zeros of `shape`, with g's first element at `corner`."""
    axes = zip(corner, g.shape, shape, strict=True)
    return g.pad([(start, whole - part - start) for start, part, whole in axes])


SHARES = {
    Op.ADD: lambda g, u, k: g,
    Op.MUL: lambda g, u, k: g * u.src[1 - k],
    Op.MAX: max_share,
    Op.RECIP: lambda g, u, k: g * (u * u * -1.0),
    Op.WHERE: where_share,
    Op.EXP2: lambda g, u, k: g * (u * LN2),
    Op.LOG2: lambda g, u, k: g * (u.src[0] * LN2).apply(Op.RECIP),
    Op.SQRT: lambda g, u, k: g * (u * 2.0).apply(Op.RECIP),
    Op.SIN: lambda g, u, k: g * (u.src[0] + 1.5707964).apply(Op.SIN),
    Op.STAGE: lambda g, u, k: g.apply(Op.STAGE),
    Op.CAST: lambda g, u, k: g,
    Op.BITCAST: lambda g, u, k: g,
    Op.REDUCE: reduce_share,
    Op.EXPAND: expand_share,
    Op.RESHAPE: lambda g, u, k: g.reshape(u.src[0].shape),
    Op.PERMUTE: permute_share,
    Op.PAD: pad_share,
    Op.SHRINK: shrink_share,
    Op.STACK: lambda g, u, k: g.index(k),
    Op.INDEX: index_share,
}

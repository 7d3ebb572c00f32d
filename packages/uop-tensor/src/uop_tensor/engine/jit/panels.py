"""Storing a weight matrix in the order in which a product of a few rows reads it.

    w[k, n]   ->   panels[n // 16, k, n % 16]

A tile of the product takes 16 columns for each k in turn, or 32 with AVX-512. In `panels` those are
one long stream, so the product need not copy them first. With few rows, that copy would take as
long as the sums.

A convolution's kernel is such a matrix too, with a column for each output channel.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container
from functools import lru_cache

from uop_ir import Op, UOp, current_target, dtypes, toposort
from uop_tensor.engine.record import apply_to_values
from uop_tensor.engine.value import Recipe, Value, Walk

# A matrix of fewer elements stays in the cache, where its order hardly matters.
LARGE_MATRIX = 64 << 10
# One row streams through a matrix in either order. With more than these, packing it costs little.
FEW_ROWS = range(2, 65)
# The least width is a cache line of f32. Where that does not divide a matrix, a column is a panel.
LEAST_WIDTH = 16
# A tile that is one vector wide waits for its loads, so a panel has this many if it can.
PANEL_VECTORS = 2
# A convolution packs its kernel again for each block of places, so it gains up to this many.
FEW_PLACES = 8192
# A kernel of one tap is small, so packing it takes a smaller share of the time. Fitted.
FEW_PLACES_FOR_ONE_TAP = 256
# Our kernelizer sums channels in blocks of this many. Any other order would only be slower.
CHANNEL_BLOCK = 64


def worth_packing(weights: Container[Value], walk: Walk) -> dict[Value, int]:
    """The large matrices that only multiply a few rows, each with the axis that is summed."""
    large = [x for x in walk.inputs if x in weights and _could_gain(x)]
    uses: dict[Value, list[tuple[Value, int]]] = defaultdict(list)
    for value, src in walk.edges.items() if large else ():
        for k, x in enumerate(src):
            uses[x].append((value, k))

    def summed_axis(x: Value) -> int | None:
        """The axis that every use of `x` sums over, if they agree."""
        axes: set[int | None] = {None} if x in walk.roots else set()
        for user, k in uses[x]:
            if not isinstance(user.op, Recipe):
                return None
            if _transposes(user.op):
                axes.add(None if (axis := summed_axis(user)) is None else 1 - axis)
            else:
                axes.add(_axis_in_product(user.op, k))
        return axes.pop() if len(axes) == 1 else None

    found = {x: axis for x in large if (axis := summed_axis(x)) is not None}
    # A matrix whose panels would be its rows is in order as it is.
    return {x: axis for x, axis in found.items() if axis == 0 or x.type[1][0] % LEAST_WIDTH == 0}


def _could_gain(x: Value) -> bool:
    dtype, shape = x.type
    if 0 in shape:
        return False
    if len(shape) > 2:  # a kernel with one tap, or with whole blocks of channels
        return dtype is dtypes.f32 and (shape[1] % CHANNEL_BLOCK == 0 or math.prod(shape[2:]) == 1)
    return dtype is dtypes.f32 and len(shape) == 2 and math.prod(shape) >= LARGE_MATRIX


def in_panels(matrix: Value, axis: int) -> Value:
    return apply_to_values(_cut, [matrix], (axis, _width(matrix.type[1][1 - axis])))


def from_panels(panels: Value, axis: int) -> Value:
    """A view of the matrix that `in_panels` was given."""
    return apply_to_values(_joined, [panels], (axis,))


def _width(columns: int) -> int:
    width = max(PANEL_VECTORS * current_target().vector_bytes // 4, LEAST_WIDTH)
    return math.gcd(columns, width) if columns % LEAST_WIDTH == 0 else 1


def _cut(matrix: UOp, axis: int, width: int) -> UOp:
    if len(matrix.shape) > 2:
        outputs, channels, *taps = matrix.shape
        block = CHANNEL_BLOCK if math.prod(taps) > 1 else channels
        blocks = (outputs // width, width, channels // block, block)
        return matrix.reshape((*blocks, *taps)).permute((0, 2, *range(4, 4 + len(taps)), 3, 1))
    terms, columns = matrix.shape[axis], matrix.shape[1 - axis]
    by_columns = matrix.permute((1 - axis, axis))
    return by_columns.reshape((columns // width, width, terms)).permute((0, 2, 1))


def _joined(panels: UOp, axis: int) -> UOp:
    if (rank := len(panels.shape)) > 3:
        count, blocks, *taps, block, width = panels.shape
        kernel = panels.permute((0, rank - 1, 1, rank - 2, *range(2, rank - 2)))
        return kernel.reshape((count * width, blocks * block, *taps))
    count, terms, width = panels.shape
    return panels.permute((0, 2, 1)).reshape((count * width, terms)).permute((1 - axis, axis))


@lru_cache(maxsize=4096)
def _transposes(recipe: Recipe) -> bool:
    y, *others = recipe.outputs
    return not others and y.op is Op.PERMUTE and y.arg == (1, 0) and y.src[0].op is Op.PARAM


@lru_cache(maxsize=4096)
def _axis_in_product(recipe: Recipe, k: int) -> int | None:
    """The axis of operand number k that is summed, if the recipe multiplies a few rows by it."""
    nodes, shape = toposort(recipe.outputs), recipe.params[k].shape
    if len(shape) > 2:
        windows = [u for u in nodes if u.op is Op.WINDOW and u.arg.size == shape[2:]]
        channels = [u.src[0].shape[1 - len(shape) :][0] for u in windows]
        places = recipe.outputs[0].size // shape[0]
        few = FEW_PLACES if math.prod(shape[2:]) > 1 else FEW_PLACES_FOR_ONE_TAP
        return 1 if k == 1 and channels == [shape[1]] and places <= few else None
    for node in nodes:
        if node.op is Op.REDUCE and node.arg.pop == 1:
            product, axis = _behind_views(node.src[0], 0)
            for factor in product.src if product.op is Op.MUL else ():
                source, summed = _behind_views(factor, axis)
                if source is recipe.params[k]:
                    return summed if factor.size // source.size in FEW_ROWS else None
    return None


def _behind_views(x: UOp, axis: int) -> tuple[UOp, int]:
    """What `x` rearranges or repeats, and which of its axes is x's `axis`."""
    while x.op in (Op.PERMUTE, Op.EXPAND, Op.RESHAPE) and x.src[0].shape:
        shape = x.src[0].shape
        if x.op is Op.PERMUTE:
            axis = x.arg[axis]
        elif x.op is Op.RESHAPE:
            place = (math.prod(x.shape[:axis]), x.shape[axis])
            same = [k for k, size in enumerate(shape) if (math.prod(shape[:k]), size) == place]
            if not same:
                break
            axis = same[0]
        x = x.src[0]
    return x, axis

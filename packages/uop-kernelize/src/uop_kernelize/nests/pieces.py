"""Cut a long fold into pieces, for accuracy and to give threads something to share.

    sum over k=1000000 of x[k]    ->    for p in 977: part[p] = sum over k=1024 of x[p * 1024 + k]
                                        sum over p of part[p]

Every cut is an expression of the fold's true lengths. With static sizes these become constants.
With sizes that come at run time the kernel works them out, and so cuts in just the same places.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from uop_ir import Op, UOp, dtypes
from uop_kernelize.nests.blocks import Blocks
from uop_kernelize.nests.nest import (
    ZERO,
    Nest,
    digits,
    extent,
    flatten,
    least,
    new_axis,
    product_of,
    steps_for,
    tidied,
    volume,
)
from uop_kernelize.nests.order import Order, Span, Way, is_short
from uop_kernelize.nests.product import Product
from uop_kernelize.nests.reshaping import refine

# The most terms in a piece. An f32 chain of so many keeps within docs/numerics.md's error.
PIECE = 1024
# Runs and lanes are more accurate than a chain, so up to this many terms are left whole. Order
# does not affect the accuracy of a maximum or of integers: they are cut only for threads.
LONGEST = {Way.CHAIN: PIECE, Way.RUNS: 2048, Way.LANES: 8192, Way.ANY: 1 << 15}
# A fold with more outputs than this keeps threads busy without pieces.
FEW_OUTPUTS = 4096
# A contraction can add up its pieces as it goes. They are stored, which gives the same bits, only
# if it has more terms than the first of these and few outputs, or more than the second.
LONG_CONTRACTION, LONGEST_CONTRACTION = 2048, 1 << 16
# A piece of the last axis is a multiple of this, so that it takes whole vectors, and whole heads.
GRAIN = 64
# A run takes this many rows side by side: few enough for the prefetcher to follow. Fitted.
ROWS_AT_ONCE = 8


def in_pieces(nest: Nest, blocks: Blocks, grain: int = GRAIN) -> list[Nest]:
    """Nests that together make the fold in its order. All but the last fill blocks of their own."""
    if nest.order is None or nest.term is None:
        return [nest]
    way, unmasked = nest.order.way, nest.order.unmasked
    nest = _joined(replace(nest, order=nest.order._replace(unmasked=None)), nest.order.joined)
    if any(view.dtype.itemsize == 1 and view.dtype.is_int for view in nest.term_reads):
        # Packed weights come in blocks, which must be axes of the fold, so they shape its order.
        nest = replace(refine(replace(nest, order=None), nest.ids()), order=nest.order)
    terms, few_outputs = volume(nest.fold_axes), volume(nest.axes) <= FEW_OUTPUTS
    if terms <= LONGEST[way] or (way is Way.ANY and not few_outputs):
        return [_in_runs(nest)]
    spans = [nest.span(axis) for axis in nest.fold_axes]
    lengths = [unmasked] if unmasked and len(spans) == 1 else [span.stop for span in spans]
    sizes = _piece_sizes(lengths, LONGEST[way], grain)
    most = LONG_CONTRACTION if few_outputs else LONGEST_CONTRACTION
    if way is Way.CHAIN and terms <= most and Product.of(refine(nest, nest.ids())):
        return [nest.with_spans(s._replace(run=n) for s, n in zip(spans, sizes, strict=True))]
    parts, rest = _stored_pieces(nest, spans, sizes, blocks)
    return [_in_runs(parts), *in_pieces(rest, blocks, grain=1)]


def _joined(nest: Nest, count: int) -> Nest:
    """The nest with its last `count` fold axes as one, which has no gaps whatever their lengths."""
    if count == 1:
        return nest
    spans = [nest.span(axis) for axis in nest.fold_axes]
    outer, inner = spans[:-count], spans[-count:]
    axis = new_axis(volume(span.axis for span in inner), nest.ids())
    lengths = [span.stop for span in inner]
    index = dict(zip(nest.fold_axes[-count:], digits(axis, lengths), strict=True))
    nest = replace(nest, spans=()).rewritten(index)
    nest = replace(nest, fold_axes=(*nest.fold_axes[:-count], axis))
    return nest.with_spans([*outer, nest.span(axis)._replace(stop=product_of(lengths))])


def _piece_sizes(lengths: Sequence[UOp], longest: int, grain: int) -> list[UOp]:
    """A piece's size along each axis: the last axes whole, and an even share of one more."""
    room = tidied(product_of(lengths).lt(longest + 1).where(ZERO.like(longest), PIECE))
    sizes = []
    for length in reversed(lengths):
        even = steps_for(length, steps_for(length, room))
        sizes.append(least(least(steps_for(even, grain) * grain, room), length).maximum(1))
        room, grain = tidied((room // length).maximum(1)), 1
    return [tidied(size) for size in reversed(sizes)]


def _stored_pieces(
    nest: Nest, spans: Sequence[Span], sizes: Sequence[UOp], blocks: Blocks
) -> tuple[Nest, Nest]:
    """A nest that stores each piece's total, and one that folds those and does what `nest` does."""
    assert nest.order is not None
    ids, way = nest.ids(), nest.order.way
    counts, windows, index = {}, [], {}
    for span, size in zip(spans, sizes, strict=True):
        count, width = steps_for(span.stop, size), size.bounds[1]
        piece = new_axis(min(count.bounds[1], _most_pieces(span, spans)), ids)
        # Each piece lies in a window of a fixed width. The last window is moved back to fit.
        first = tidied(least(piece, count - 1) * size)
        corner, inside = least(first, extent(span.axis) - width), new_axis(width, ids)
        index[span.axis] = tidied(corner + inside)
        if inside is not ZERO:
            stop = least(first + size, span.stop)
            stop = tidied(ZERO + width if _fills_windows(span, size) else stop - corner)
            windows.append(Span(inside, tidied(first - corner), stop, ZERO.like(width)))
        if piece is not ZERO:
            counts[piece] = count

    # A row's pieces stay together, so that it can be part of a tile of rows.
    axes = (*nest.axes, *counts) if way in (Way.LANES, Way.ANY) else (*counts, *nest.axes)
    block = blocks.add(nest.total.dtype, volume(axes))
    blocks.single.add(block)
    blocks.free.add(block)
    cell = block.at(flatten(axes).node())
    parts = replace(nest, axes=axes, effects=(cell.store(nest.total),), spans=()).rewritten(index)
    parts = replace(parts, fold_axes=tuple(span.axis for span in windows)).with_spans(windows)
    parts = parts.limited((*parts.limits, *counts.items()))

    # A wide total makes the last level exact enough. A contraction's is as narrow as its tiles'.
    is_wide = way in (Way.RUNS, Way.LANES) and cell.dtype is dtypes.f32 and nest.fold_op is Op.ADD
    term = cell.load().cast(dtypes.f64) if is_wide else cell.load()
    rest = nest.renamed({nest.total: UOp.param(0, term.dtype).cast(cell.dtype)})
    order = Order(Way.ANY if way is Way.ANY else Way.CHAIN)
    rest = replace(rest, term=term, fold_axes=tuple(counts), order=order)
    return parts, rest.with_spans(rest.span(p)._replace(stop=n) for p, n in counts.items())


def _most_pieces(span: Span, spans: Sequence[Span]) -> int:
    """How many pieces an axis can have. Shorter axes after it only leave each more room."""
    inner = volume(other.axis for other in spans[spans.index(span) + 1 :])
    return -(-extent(span.axis) // max(PIECE // inner, 1))


def _fills_windows(span: Span, size: UOp) -> bool:
    """Whether every piece ends with its window, as it does if the axis is cut statically."""
    return size.op is Op.CONST and span.stop.bounds[0] == extent(span.axis)


def _in_runs(nest: Nest) -> Nest:
    """A run is a few steps of the last axis. If that is short, it is a few whole lines of it."""
    assert nest.order is not None
    if nest.order.way is not Way.RUNS:
        return nest
    has_lines = is_short(extent(nest.fold_axes[-1]))
    spans, room = [], ZERO.like(2 * ROWS_AT_ONCE if has_lines else ROWS_AT_ONCE)
    for span in map(nest.span, reversed(nest.fold_axes)):
        spans.append(span._replace(run=least(room, extent(span.axis))))
        length = tidied(span.stop - span.start).maximum(1)
        room = tidied((room // length).maximum(1)) if has_lines else ZERO.like(1)
    return nest.with_spans(spans)

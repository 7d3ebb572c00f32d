"""Turn a transposed convolution into a plain one, where the numerics allow it.

A convolution's input gradient multiplies first, and then folds the windows onto one another. That
stores a value for every tap, and reads each back under a mask. The same sum is one contraction:

    fold(sum over c of g[c, p] * w[c, t])[i]   =   sum over c, t of g[c, i - t] * w[c, t]

With a step of s, output s * q + r meets only the taps r, r + s, r + 2s and so on. So each of the s
*phases* r is a convolution of its own, with a shorter kernel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from uop_ir import ELEMENTWISE_OPS, Context, Graph, Op, UOp, Window, toposort, transform
from uop_kernelize.fusion.images import WIDE_PLANE
from uop_kernelize.nests.cost import ceil_div
from uop_kernelize.nests.order import Folding, is_short
from uop_kernelize.nests.values import factors_of

# Storing a tap and folding it in takes as long as this many multiply-adds in a tile. Fitted.
FOLDED_TAP = 8
# The two forms round differently, so the choice may not depend on an image's size, which can come
# at run time. It is made for an axis of so many places, if that is short and if it is long.
TYPICAL_SHORT, TYPICAL_LONG = 8, 48


class Factors(NamedTuple):
    """A sum of `image * kernel` over their first `pop` axes. `lead` is the shape but for windows.

    The axes of both end with places and taps. The image has one tap, and the kernel one place.
    """

    image: UOp
    kernel: UOp
    lead: tuple[int, ...]
    pop: int


def correlate(graph: Graph, context: Context) -> Graph:
    def cropped(node: UOp) -> UOp | None:
        if node.op is not Op.SHRINK:
            return None
        padded, *offsets = node.src
        is_longer = padded.op is Op.PAD and not any(before for before, _ in padded.arg)
        fold = padded.src[0] if is_longer else padded
        if fold.op is not Op.FOLD or fold.shape[: -(n := len(fold.arg.size))] != padded.shape[:-n]:
            return None
        if any(offset.op is not Op.CONST for offset in offsets[-n:]):
            return None
        part = _as_convolution(fold, [offset.arg for offset in offsets[-n:]], node.shape[-n:])
        return None if part is None else part.shrink([*offsets[:-n], *[0] * n], node.shape)

    def whole(node: UOp) -> UOp | None:
        if node.op is not Op.FOLD:
            return None
        n = len(node.arg.size)
        return _as_convolution(node, [0] * n, node.shape[-n:])

    if context.numerics != "fast":
        return graph
    return graph.with_roots(transform(transform(graph.roots, cropped), whole))


def _as_convolution(fold: UOp, starts: Sequence[int], sizes: Sequence[int]) -> UOp | None:
    """The part of a fold that has these `starts` and `sizes`, if a convolution makes it sooner."""
    window, n = fold.arg, len(fold.arg.size)
    found = _factors(fold.src[0], n)
    if found is None or any(s > 1 and d > 1 for _, s, d in zip(*window, strict=True)):
        return None
    image, kernel, lead, pop = found
    if _wasted_share(window, image.shape[-2 * n : -n], starts) * math.prod(lead[:pop]) > FOLDED_TAP:
        return None
    taps = [ceil_div(k, s) for k, s in zip(window.size, window.step, strict=True)]
    firsts = [start // s for start, s in zip(starts, window.step, strict=True)]
    ends = [ceil_div(a + b, s) for a, b, s in zip(starts, sizes, window.step, strict=True)]
    places = [end - first for first, end in zip(firsts, ends, strict=True)]
    reaches = [(t - 1) * d for t, d in zip(taps, window.dilation, strict=True)]
    spans = [(first - r, end) for first, end, r in zip(firsts, ends, reaches, strict=True)]
    # The image gets back the order that images have, with its channels next to its places.
    order = [*range(pop, len(lead)), *range(pop)]
    planes = image.permute([*order, *range(len(lead), len(image.shape))])
    planes = _part(planes.reshape(planes.shape[:-n]), spans)
    patches = UOp(Op.WINDOW, (planes,), Window(tuple(taps), (1,) * n, window.dilation))
    back = [order.index(k) for k in range(len(lead))]
    patches = patches.permute([*back, *range(len(lead), len(patches.shape))])
    patches = patches.reshape((*image.shape[: -2 * n], *_in_turn(places, [1] * n), *taps))
    shape = (*lead, *_in_turn(places, window.step), *taps)
    terms = patches.expand(shape) * _phases(kernel, taps, window.step).expand(shape)

    kept = range(pop, len(shape) - n)
    total = terms.permute([*range(pop), *range(kept.stop, len(shape)), *kept])
    lengths = [count * s for count, s in zip(places, window.step, strict=True)]
    total = total.reduce(Op.ADD, pop + n).reshape((*fold.shape[:-n], *lengths))
    rests = (start % s for start, s in zip(starts, window.step, strict=True))
    total = _part(total, [(rest, rest + size) for rest, size in zip(rests, sizes, strict=True)])
    # With places in the lanes, the phases are woven together here, and not by every reader.
    in_planes = math.prod(lead[:pop]) == 1 and window.step[-1] > 1 and places[-1] >= WIDE_PLANE // 2
    return total.apply(Op.STAGE) if in_planes else total


def _wasted_share(window: Window, counts: Sequence[int], starts: Sequence[int]) -> float:
    """The products with the zeros that pad the image and the kernel, for each tap of a fold."""
    products = needed = folded = 1
    for count, start, k, s, d in zip(counts, starts, *window, strict=True):
        count = 1 if count == 1 else TYPICAL_SHORT if is_short(count) else TYPICAL_LONG
        size = max((count - 1) * s + (k - 1) * d + 1 - 2 * start, 1)
        products *= (ceil_div(start + size, s) - start // s) * s * ceil_div(k, s)
        needed, folded = needed * count * k, folded * size * k
    return (products - needed) / folded


def _factors(x: UOp, n: int) -> Factors | None:
    """The windows `x` as a product, if one factor has their places and the other their taps."""
    windows = x.shape[-2 * n :]
    masks: list[UOp] = []
    while True:
        if x.op is Op.DETACH or (x.op is Op.RESHAPE and x.src[0].shape[-2 * n :] == windows):
            x = x.src[0]
        elif x.op is Op.WHERE and _is_zero(x.src[2]) and (mask := _of_places(x.src[0], n)):
            x, masks = x.src[1], [*masks, mask]  # it may as well clear those places of the image
        else:
            break
    pop = 0
    if x.op is Op.REDUCE and x.arg.op is Op.ADD and Folding(*x.arg).is_static:
        x, pop = x.src[0], x.arg.pop
    factors = factors_of(x) if x.dtype.is_float else ()
    for image, kernel in itertools.permutations(factors) if factors else ():
        if math.prod(image.shape[-n:] + kernel.shape[-2 * n : -n]) == 1:
            image = image.expand((*image.shape[: -2 * n], *windows[:n], *[1] * n))
            for mask in masks:
                mask = mask.reshape((*[1] * (len(image.shape) - 2 * n), *mask.shape))
                image = mask.expand(image.shape).where(image, 0)
            kernel = kernel.expand((*kernel.shape[:-n], *windows[n:]))
            return Factors(image, kernel, x.shape[: -2 * n], pop)
    return None


def _is_zero(x: UOp) -> bool:
    x = x.src[0] if x.op is Op.EXPAND else x
    return x.op is Op.CONST and x.arg == 0


def _of_places(mask: UOp, n: int) -> UOp | None:
    """A mask of windows, as one of their places and a single tap, if only the place decides it."""
    rank = len(mask.shape)
    shape = (*mask.shape[-2 * n : -n], *[1] * n)
    for x in toposort([mask], lambda u: u.src if u.op in ELEMENTWISE_OPS else ()):
        sizes = x.src[0].shape if x.op is Op.EXPAND else x.shape
        if x.op not in ELEMENTWISE_OPS and math.prod(sizes) != math.prod(sizes[-2 * n : -n]):
            return None
    return mask.shrink([0] * rank, (*[1] * (rank - 2 * n), *shape)).reshape(shape)


def _phases(kernel: UOp, taps: Sequence[int], steps: Sequence[int]) -> UOp:
    """The kernel with a place and a phase for each axis, and then each phase's taps, backwards."""
    n = len(taps)
    lead = kernel.shape[: -2 * n]
    kernel = _part(kernel, [(0, count * s) for count, s in zip(taps, steps, strict=True)])
    kernel = kernel.reshape((*lead, *_in_turn(taps, steps)))
    pairs = range(len(lead), len(kernel.shape))
    kernel = UOp(Op.FLIP, (kernel,), tuple(pairs[::2]))
    kernel = kernel.permute([*range(len(lead)), *pairs[1::2], *pairs[::2]])
    return kernel.reshape((*lead, *_in_turn([1] * n, steps), *taps))


def _part(x: UOp, spans: Sequence[tuple[int, int]]) -> UOp:
    """From each of the last axes, the elements from a start up to an end. Beyond x they are 0."""
    spans = [*((0, size) for size in x.shape[: -len(spans)]), *spans]
    pads = [(max(-a, 0), max(b - size, 0)) for (a, b), size in zip(spans, x.shape, strict=True)]
    x = x.pad(pads) if any(map(any, pads)) else x
    shape = tuple(b - a for a, b in spans)
    return x if shape == x.shape else x.shrink([max(a, 0) for a, _ in spans], shape)


def _in_turn(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [size for pair in zip(first, second, strict=True) for size in pair]

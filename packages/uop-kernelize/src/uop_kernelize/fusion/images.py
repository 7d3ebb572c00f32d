"""Lay images out so that sliding windows have channels in the vector lanes.

Programs keep an image as planes, (channels, height, width). A row of a plane often fills vectors
badly, and a window with a step skips elements of it. So the image is stored channels-last, which
costs little, as it is mostly stored anyway for its padding:

    window(x)   ->   window(stage(x.permute(channels last)).permute(back))

A convolution then sums over its channels innermost, if the numerics allow another order.

A layout has a say in the order of later sums, so `lay_out_images` asks of an image only whether it
is short. `lay_out_narrow_images` looks at its exact size, and runs once the orders are settled.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from uop_ir import ELEMENTWISE_OPS, MOVEMENT_OPS, Context, Graph, Op, UOp, toposort
from uop_kernelize.fusion.lengths import matching_axes
from uop_kernelize.nests.order import Folding, is_short
from uop_kernelize.nests.values import factors_of, padded_result

# Fewer channels than this do not fill a vector.
FEW_CHANNELS = 8
# Channels are summed in blocks of up to this many, so that a block's weights lie together.
CHANNEL_BLOCK = 64
# A depthwise window may leave planes this wide as they are. Their rows fill vectors well, and each
# plane is padded and used while it is in the L1 cache. Fitted.
WIDE_PLANE = 32

_KEEP_LAYOUT = ELEMENTWISE_OPS | MOVEMENT_OPS | {Op.DETACH}


class Convolution(NamedTuple):
    """A sum of `patches * kernel` over `channels` and the taps of `window`, in that order."""

    window: UOp
    patches: UOp
    kernel: UOp
    channels: int
    is_dense: bool  # it takes many channels to many


def lay_out_images(graph: Graph, context: Context) -> Graph:
    return _laid_out(graph, context, _channels_last)


def lay_out_narrow_images(graph: Graph, context: Context) -> Graph:
    return _laid_out(graph, context, _narrow)


def _laid_out(graph: Graph, context: Context, choose: Callable[[list[UOp]], set[UOp]]) -> Graph:
    nodes = toposort(graph.roots)
    windows = choose(nodes) if context.numerics == "fast" else set()
    if not windows:
        return graph
    new: dict[UOp, UOp] = {}
    for node in nodes:
        new[node] = rebuilt = node.with_src(tuple([new[x] for x in node.src]))
        if node in windows:
            new[node] = rebuilt.with_src((_staged(rebuilt.src[0], _channel_axis(node)),))
        elif (found := _convolution(node)) and found.window in windows:
            new[node] = _channels_innermost(rebuilt)
    return graph.with_roots([new[root] for root in graph.roots])


def _channels_last(nodes: list[UOp]) -> set[UOp]:
    """The windows whose image is best channels-last: for a convolution, or as it is so already."""
    found = {node: c for node in nodes if (c := _convolution(node))}
    windows = {c.window for c in found.values() if c.is_dense and _sums_a_vector(c)}
    depthwise = {c.window for c in found.values() if c.channels == 1 and not c.is_dense}
    few_outputs = {c.window for c in found.values() if c.channels > 1 and not c.is_dense}
    follow = {node for node, c in found.items() if c.is_dense}  # these will be channels-last
    for node in nodes:
        if node.op is Op.WINDOW and _has_true_channels(node):
            places = node.shape[-len(node.arg.size) - 1]
            narrow = node in depthwise and is_short(places)
            follows = node.src[0] in follow and node not in few_outputs
            if math.prod(node.arg.size) > 1 and (narrow or follows):
                windows.add(node)
        elif node.op in _KEEP_LAYOUT and not follow.isdisjoint(node.src):
            follow.add(node)
    return windows


def _narrow(nodes: list[UOp]) -> set[UOp]:
    """The windows of depthwise convolutions that still have planes, and would gain without them.

    Wide planes gain only if a product can write straight into the padded image, and no kernel's
    gradient is to be summed along them.
    """
    found = (c for node in nodes if (c := _convolution(node)))
    windows = {c.window for c in found if c.channels == 1 and not c.is_dense}
    has_gradients = bool(windows) and _has_other_sums(windows, nodes)

    def gains(image: UOp) -> bool:
        if image.op is Op.PERMUTE and image.src[0].op is Op.STAGE:
            return False
        can_be_framed = padded_result(image) is not None
        return image.shape[-1] < WIDE_PLANE or (can_be_framed and not has_gradients)

    return {x for x in windows if _channels(x) >= FEW_CHANNELS and gains(x.src[0])}


def _has_other_sums(windows: set[UOp], nodes: list[UOp]) -> bool:
    """Whether the windows' patches are in a second product, such as a kernel's gradient."""
    patches = set(windows)
    for node in nodes:
        if node.op in MOVEMENT_OPS and node.src[0] in patches:
            patches.add(node)
    return sum(u.op is Op.MUL and not patches.isdisjoint(u.src) for u in nodes) > len(windows)


def _has_true_channels(window: UOp) -> bool:
    """Whether a vector can be filled from the axis just before the image's, and not the batch."""
    lead = window.shape[: -2 * len(window.arg.size)]
    return bool(lead) and lead[-1] >= FEW_CHANNELS


def _channel_axis(window: UOp) -> int:
    """The last axis of several elements before those that the window slides along, or -1."""
    lead = window.shape[: -2 * len(window.arg.size)]
    return max((k for k, size in enumerate(lead) if size > 1), default=-1)


def _channels(window: UOp) -> int:
    return window.shape[axis] if (axis := _channel_axis(window)) >= 0 else 1


def _sums_a_vector(found: Convolution) -> bool:
    return min(found.channels, _channels(found.window)) >= FEW_CHANNELS


def _convolution(node: UOp) -> Convolution | None:
    if node.op is not Op.REDUCE or node.arg.op is not Op.ADD or not Folding(*node.arg).is_static:
        return None
    factors, pop = factors_of(node.src[0]), node.arg.pop
    for patches, kernel in (factors, factors[::-1]) if factors else ():
        window = patches
        while window.op in (Op.PERMUTE, Op.RESHAPE):
            window = window.src[0]
        if window.op is not Op.WINDOW or math.prod(taps := window.arg.size) == 1:
            continue
        ends_in_taps = patches.shape[:pop][-len(taps) :] == taps and _folds_taps(patches, pop)
        if ends_in_taps and patches.shape[:pop] == kernel.shape[:pop]:
            channels = math.prod(patches.shape[: pop - len(taps)])
            is_dense = node.src[0].size >= FEW_CHANNELS * patches.size
            return Convolution(window, patches, kernel, channels, is_dense)
    return None


def _folds_taps(patches: UOp, pop: int) -> bool:
    """Whether the first `pop` axes hold the window's last, and not places that are as many."""
    axes = set(range(pop))
    while patches.op is not Op.WINDOW:
        if patches.op is Op.PERMUTE:
            axes = {patches.arg[k] for k in axes}
        else:
            runs = matching_axes(patches.shape, patches.src[0].shape)
            axes = {k for ours, theirs in runs if axes.issuperset(ours) for k in theirs}
        patches = patches.src[0]
    return max(k for k, size in enumerate(patches.shape) if size > 1) in axes


def _staged(x: UOp, axis: int) -> UOp:
    """`x`, stored with this axis last."""
    order = [*(k for k in range(len(x.shape)) if k != axis), axis]
    return x.permute(order).apply(Op.STAGE).permute([order.index(k) for k in range(len(order))])


def _channels_innermost(node: UOp) -> UOp:
    """The convolution as a sum over blocks of channels, taps, and the channels of a block."""
    found = _convolution(node)
    assert found is not None
    taps, channels = found.window.arg.size, found.channels
    if channels == 1:  # it is depthwise, so its kernel's channels go in the lanes too
        shape = node.src[0].shape
        terms = found.patches.expand(shape) * found.kernel.apply(Op.STAGE).expand(shape)
        return node.with_src((terms,))
    sizes = range(CHANNEL_BLOCK, CHANNEL_BLOCK // 4, -FEW_CHANNELS)
    block = next((size for size in sizes if channels % size == 0), channels)
    pop = len(taps) + 2

    def in_blocks(x: UOp) -> UOp:
        x = x.reshape((channels // block, block, *taps, *x.shape[node.arg.pop :]))
        x = x.permute([0, *range(2, pop), 1, *range(pop, len(x.shape))])
        return x.expand((*x.shape[:pop], *node.shape))

    return (in_blocks(found.patches) * in_blocks(found.kernel)).reduce(Op.ADD, pop)

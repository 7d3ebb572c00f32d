"""Which of a graph's nodes are values, and which values can be made straight in a buffer."""

from __future__ import annotations

from collections import Counter

from uop_ir import ELEMENTWISE_OPS, Op, UOp, dtypes, toposort


def is_value(node: UOp) -> bool:
    return node.dtype is not dtypes.void and not node.is_memory


def unreshaped(node: UOp) -> UOp:
    while node.op in (Op.RESHAPE, Op.DETACH):
        node = node.src[0]
    return node


def final_stores(order: list[UOp]) -> list[UOp]:
    """The stores that replace the whole of a buffer, and are all that is ever written to it."""
    used = {x for node in order for x in node.src}
    last = (node.src[1] for node in order if node.op is Op.AFTER and node not in used)
    return [store for store in last if store.op is Op.STORE and store.src[0].op is Op.BUFFER]


def outputs_of(order: list[UOp]) -> dict[UOp, UOp]:
    """Values that can live in a buffer from the start, as it is only ever written with them."""
    users = Counter(x for node in order for x in node.src)
    found: dict[UOp, UOp] = {}
    for store in final_stores(order):
        if users[store.src[0]] == 2:
            found.setdefault(unreshaped(store.src[1]), store)
    return found


def factors_of(x: UOp) -> tuple[UOp, ...]:
    """If `x` is a product, its factors, with a size of 1 on each axis that only repeats them."""
    product, order = (x.src[0], x.arg) if x.op is Op.PERMUTE else (x, range(len(x.shape)))
    return tuple(_unexpanded(a).permute(order) for a in product.src) if product.op is Op.MUL else ()


def _unexpanded(x: UOp) -> UOp:
    if x.op is Op.PERMUTE:
        return _unexpanded(x.src[0]).permute(x.arg)
    return x.src[0].reshape(x.src[0].shape or (1,) * len(x.shape)) if x.op is Op.EXPAND else x


def overwrites_of(order: list[UOp]) -> dict[UOp, UOp]:
    """The final stores to buffers that are also read, each with its value."""
    users = Counter(x for node in order for x in node.src)
    return {u: unreshaped(u.src[1]) for u in final_stores(order) if users[u.src[0]] > 2}


def padded_result(x: UOp) -> UOp | None:
    """The image that `x` pads, if that is a reduction's result, or is made of one elementwise."""
    is_padded = False
    while x.op in (Op.PAD, Op.PERMUTE, Op.RESHAPE) or (x.op is Op.WHERE and not is_padded):
        is_padded |= x.op is Op.PAD
        x = x.src[1] if x.op is Op.WHERE else x.src[0]  # a choice pads with other than zeros

    def in_line(u: UOp) -> tuple[UOp, ...]:
        return u.src if u.op in ELEMENTWISE_OPS or u.op in (Op.PERMUTE, Op.RESHAPE) else ()

    follows_fold = is_padded and any(u.op is Op.REDUCE for u in toposort([x], in_line))
    return x if follows_fold else None

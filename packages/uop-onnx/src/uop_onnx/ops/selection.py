"""Ops whose result has a shape that depends on the data. A model with one runs eagerly."""

from typing import Any, Literal

import numpy as np

from uop_ir import dtypes
from uop_onnx.table import op
from uop_onnx.values import Array, Value, along, known, tensor
from uop_tensor import Tensor


@op("NonZero")
def non_zero(x: Array) -> Array:
    return np.argwhere(x).T.astype(np.int64)


@op("Compress")
def compress(x: Value, condition: Array, *, axis: int | None = None) -> Any:
    x = x.reshape(-1) if axis is None else x
    return along(x, axis or 0, np.flatnonzero(condition))


@op("Unique", reads=True)
def unique(x: Value, *, sorted: int, axis: int | None = None) -> tuple[Any, ...]:
    _, firsts, inverse, counts = np.unique(known(x), True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else firsts.argsort()
    chosen = along(x.reshape(-1) if axis is None else x, axis or 0, firsts[order])
    return chosen, firsts[order], order.argsort()[inverse.ravel()], counts[order]


@op("NonMaxSuppression", reads=True)
def non_max_suppression(
    boxes: Value,
    scores: Array,
    most: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: float | None = None,
    *,
    center_point_box: Literal[0, 1],
) -> Array:
    """From the best box down, keep each one that no kept box overlaps by too much."""
    found = []
    for batch, kind in np.ndindex(scores.shape[:2]):
        score, kept = scores[batch, kind], 0
        order = np.argsort(-score, kind="stable")
        order = order if score_threshold is None else order[score[order] > score_threshold]
        left = np.ones(len(score), bool)
        for box in order:
            if left[box] and kept < (most or 0):
                found.append((batch, kind, box))
                kept += 1
                overlaps = _overlaps(tensor(boxes)[batch], int(box), center_point_box)
                left &= ~known(overlaps.gt(iou_threshold or 0.0))
    return np.array(found, np.int64).reshape(-1, 3)


def _overlaps(boxes: Tensor, chosen: int, centred: int) -> Tensor:
    """Each box's intersection with the chosen one, over their union."""
    a, b = boxes[:, :2], boxes[:, 2:]
    low, high = (a - b / 2, a + b / 2) if centred else (a.minimum(b), a.maximum(b))
    k, areas = Tensor(chosen, dtypes.i64), (high - low).prod(-1)
    shared = (high.minimum(high[k]) - low.maximum(low[k])).relu().prod(-1)
    return shared / (areas + areas[k] - shared)

"""How some axes are cut into equal boxes. The cost model and the emitters must agree on it."""

from __future__ import annotations

from collections.abc import Sequence

from uop_kernelize.nests.cost import ceil_div, round_up


def box_shape(sizes: Sequence[int], most: int, multiple: int = 1) -> tuple[int, int]:
    """For boxes of about `most` points: the axis to cut (-1 for none), and the size of its parts.

    The axes after it stay whole. If it is the last, its parts are a multiple of `multiple` long.
    """
    inner = 1
    for k in reversed(range(len(sizes))):
        if inner * sizes[k] > most:
            parts = ceil_div(sizes[k], max(most // inner, 1))
            step = multiple if inner == 1 else 1
            return k, min(round_up(ceil_div(sizes[k], parts), step), sizes[k])
        inner *= sizes[k]
    return -1, 1

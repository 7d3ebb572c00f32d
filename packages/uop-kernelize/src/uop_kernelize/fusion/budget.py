"""`Budget`: all that fusion is told about the machine."""

from __future__ import annotations

from typing import NamedTuple


class Budget(NamedTuple):
    """How much one worker can keep at hand, and how much work is worth sharing out.

    `near_bytes` can be reused at no cost, and `far_bytes` at little. Work of under `small_cycles`
    is left to one worker, who does about `speedup` scalar operations at once. Without `tiles`, the
    kernels will be plain loops, which gain nothing from regrouped sums or tiles of rows.
    """

    near_bytes: int
    far_bytes: int
    small_cycles: int
    speedup: int
    tiles: bool

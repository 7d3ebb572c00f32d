"""Which sizes may share a plan.

A plan that takes a size at run time must give the bits of the plan that is compiled for that size
alone. So a kernelizer may let the order of a sum depend on a size only through its *band*.
"""

from __future__ import annotations

import sys

# The largest size of each band but the last.
_EDGES = (0, 1, 16)


def band_of(size: int) -> range:
    """The sizes whose sums are ordered alike. A capacity for `size` must be one of them."""
    start = max((edge + 1 for edge in _EDGES if edge < size), default=0)
    return range(start, min((edge + 1 for edge in _EDGES if edge >= size), default=sys.maxsize))

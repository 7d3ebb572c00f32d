"""From a shaped graph to a `Plan`: fuse, rangeify, schedule loops, plan memory."""

from uop_kernelize.pipeline import kernelize

__all__ = ["kernelize"]

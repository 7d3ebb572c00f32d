"""Data-parallel training on MPI: each rank holds the whole model, and a share of each batch."""

from uop_tensor.distributed.link import DistributedError
from uop_tensor.distributed.world import World

__all__ = ["DistributedError", "World"]

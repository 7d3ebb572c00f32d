"""MPI's collectives, made so that none waits for ever.

MPI ends the job when a rank dies, but not when one leaves its loop early or gets stuck. So each
collective is started and then polled. A rank that leaves tells the next one in a ring how many
collectives it took part in; if some ranks wait and others have left, one that waits is told.
"""

from __future__ import annotations

import json
import os
import time
import warnings
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from uop_ir import UopError, usable_cores
from uop_tensor.distributed.watchdog import deadline

MOST_BYTES = 1 << 30  # in one message, since MPI before version 4 counts in 32 bits
SPIN_SECONDS = 0.002  # a usual wait; yielding the core sooner could lose it for a whole time slice
FLUSH_SECONDS = 0.2  # for the launcher to pass a last message on, before it is told to abort


class DistributedError(UopError, RuntimeError):
    """MPI is missing, or the ranks no longer agree."""


def _load_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DistributedError(
            f"MPI cannot be loaded ({str(error).splitlines()[0]}); `pip install mpi4py mpich`"
        ) from None
    for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"):
        if MPI.COMM_WORLD.size == 1 and os.environ.get(name, "1") != "1":
            raise DistributedError(
                "this mpiexec belongs to another MPI than the one that mpi4py loaded, so each "
                "rank would train alone; use the mpiexec that came with that library"
            )
    return MPI


def _is_bound_by_default() -> bool:
    """Whether this is Open MPI, which binds ranks to cores, and the user chose no thread count."""
    return "OMPI_COMM_WORLD_SIZE" in os.environ and not os.environ.get("UOP_THREADS")


class Link:
    """This rank's connection to the others. `seconds` is its time in collectives so far."""

    def __init__(self, timeout: float, start_timeout: float) -> None:
        with deadline(start_timeout):
            self.mpi = _load_mpi()
            self.comm = self.mpi.COMM_WORLD.Dup()  # so no message of the user's is taken for ours
        self.rank: int = self.mpi.COMM_WORLD.rank
        self.size: int = self.mpi.COMM_WORLD.size
        self.timeout, self.seconds, self.count = timeout, 0.0, 0
        self.spin = 0.0
        self.before = (self.rank - 1) % self.size
        self.left_after = np.zeros(1, np.int64)
        self.goodbye = self.comm.Irecv(self.left_after, self.before)

    def share_of_cores(self) -> int:
        """The cores that this rank may use, divided among the ranks that may use them too."""
        host = self.comm.Split_type(self.mpi.COMM_TYPE_SHARED)
        mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        neighbours = host.allgather(mine)
        host.Free()
        share = usable_cores() // sum(bool(mine & theirs) for theirs in neighbours)
        fair = usable_cores(affinity=False) // len(neighbours)
        if self.rank == 0 and 0 < share < fair and _is_bound_by_default():
            warnings.warn(
                f"Open MPI has bound each rank to {share} of the {fair} cores that it could have; "
                "start it with `mpiexec --bind-to none`",
                RuntimeWarning,
                stacklevel=3,
            )
        share = min(share, fair)
        self.spin = SPIN_SECONDS if share else 0.0  # with no core of its own, a rank makes way
        return max(share, 1)

    def sum(self, array: NDArray[Any]) -> None:
        for piece in _pieces(array):
            self._wait(self.comm.Iallreduce(self.mpi.IN_PLACE, piece))

    def broadcast(self, array: NDArray[Any]) -> None:
        for piece in _pieces(array.reshape(-1).view(np.uint8)):
            self._wait(self.comm.Ibcast(piece))

    def from_first(self, value: Any) -> Any:
        """Rank 0's `value`, as JSON carries it."""
        text = np.frombuffer(bytearray(json.dumps(value).encode()), np.uint8)
        length = np.array([text.size])
        self.broadcast(length)
        text = text if self.rank == 0 else np.empty(length[0], np.uint8)
        self.broadcast(text)
        return json.loads(text.tobytes())

    def close(self) -> None:
        """Wait until every rank has finished, so that a late error still ends them all."""
        count = np.array([self.count])
        sent = self.comm.Isend(count, (self.rank + 1) % self.size)
        for request in (sent, self.goodbye):
            self._wait(request, leaving=True)
        self._wait(self.comm.Ibarrier(), leaving=True)
        self.comm.Free()

    def abort(self, status: int) -> NoReturn:
        time.sleep(FLUSH_SECONDS)
        self.mpi.COMM_WORLD.Abort(status)
        os._exit(status)  # some MPIs return from Abort before the launcher has acted

    def _wait(self, request: Any, leaving: bool = False) -> None:
        began = time.perf_counter()
        self.count += not leaving
        while not request.Test():
            if self.goodbye.Test() and self.left_after[0] < self.count:
                raise DistributedError(
                    f"rank {self.before} has finished while this rank waits for it; every rank "
                    "must take the same number of steps"
                )
            if (waited := time.perf_counter() - began) > self.timeout:
                raise DistributedError(
                    f"waited {self.timeout:g} s for the other ranks; one is stuck, or is making "
                    "another call than this rank"
                )
            if leaving:
                time.sleep(0.002)  # rank 0 may have long to go, and can use the core
            elif waited > self.spin:
                os.sched_yield()
        self.seconds += time.perf_counter() - began


def _pieces(flat: NDArray[Any]) -> list[NDArray[Any]]:
    step = MOST_BYTES // flat.itemsize
    return [flat[start : start + step] for start in range(0, flat.size, step)]

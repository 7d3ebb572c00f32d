"""`World`: the ranks of one MPI job, and the few things that training asks of them."""

from __future__ import annotations

import hashlib
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Any

import numpy as np

import uop_ir
from uop_ir import UopError, dtypes, usable_cores
from uop_tensor import Tensor, nn, no_grad
from uop_tensor.distributed.link import DistributedError, Link
from uop_tensor.engine.handle import expect_tensor
from uop_tensor.engine.jit.exchange import Arrays, exchange
from uop_tensor.internal import peek, random_state, set_random_state, tracing

_SEED_STRIDE = 0x9E3779B97F4A7C15  # between ranks; so large that nearby seeds never meet
_MARK_BYTES = 4  # of a hash of the shapes; each is one float, summed exactly by up to 65,536 ranks


class World:
    """The ranks of an MPI job, for the length of a `with` block. Without mpiexec there is one.

    Every rank must make the same calls in the same order. An exception on one is printed with its
    rank, and ends them all; so does a wait for the others of more than `timeout` seconds, or of
    `start_timeout` for them to enter the block.
    """

    def __init__(self, *, timeout: float = 1800.0, start_timeout: float = 120.0) -> None:
        if not (timeout > 0 and start_timeout > 0):
            raise ValueError(f"timeouts must be above 0 s; got {timeout} and {start_timeout}")
        self._timeouts, self._options = (timeout, start_timeout), ExitStack()
        self._open: Link | None = None
        self._flat = np.empty(0, np.uint8)

    def __enter__(self) -> World:
        if self._open is not None:
            raise DistributedError("this World is already open")
        self._open = link = Link(*self._timeouts)
        try:
            share = link.share_of_cores()
            if not os.environ.get("UOP_THREADS") and uop_ir.settings().threads == usable_cores():
                self._options.enter_context(uop_ir.options(threads=share))
        except BaseException as error:
            self._fail(error)
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is not None and not (isinstance(error, SystemExit) and not error.code):
                self._fail(error)
            try:
                self._link.close()
            except BaseException as late:
                self._fail(late)
                raise
        finally:
            self._open = None
            self._options.close()

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._link.rank

    @property
    def size(self) -> int:
        """How many ranks there are."""
        return self._link.size

    @property
    def seconds(self) -> float:
        """This rank's time in MPI so far, waiting for slower ranks included."""
        return self._link.seconds

    def broadcast(self, obj: object) -> None:
        """Give every rank rank 0's `nn.state_dict(obj)`, and its random state.

        `Tensor.rng` then draws the same numbers on every rank, and dropout different ones.
        """
        link, arrays = self._link, self._state("broadcast", obj)
        layout = [(name, dtypes.from_numpy(a.dtype).name, a.shape) for name, a in arrays.items()]
        layout, random = link.from_first([layout, random_state()])
        if link.rank:
            arrays = {name: np.empty(s, getattr(dtypes, t).numpy) for name, t, s in layout}
        for array in arrays.values():
            link.broadcast(array)
        if link.rank:
            nn.load_state_dict(obj, arrays)
            set_random_state(random | {"seed": (random["seed"] + link.rank * _SEED_STRIDE) % 2**64})

    def shard(self, *batch: Any) -> Any:
        """This rank's rows of an array or tensor, or a tuple of those of several.

        Shares differ by at most one row, and may be empty.
        """
        for x in batch:
            if isinstance(x, tuple | dict) or not hasattr(x, "__len__"):
                raise TypeError(
                    f"shard: expected arrays or tensors, not {type(x).__name__}; "
                    "give each as an argument of its own, as in shard(x, y)"
                )
        lengths = {len(x) for x in batch}
        if len(lengths) != 1:
            raise ValueError(f"shard: expected arrays of one length; got {[*map(len, batch)]}")
        start, stop = (-(-max(lengths) * k // self.size) for k in (self.rank, self.rank + 1))
        shares = tuple(x[start:stop] for x in batch)
        return shares if len(shares) > 1 else shares[0]

    def average_gradients(
        self, params: Iterable[Tensor], loss: Tensor, *, count: float | Tensor
    ) -> Tensor:
        """Make each `.grad` the whole batch's, and return the whole batch's loss. One all-reduce.

        `count` is the number of terms that this rank's loss is the mean of, such as its rows.
        `loss` may have any shape, so other means can be stacked with it.
        """
        params = [expect_tensor(p, "average_gradients: each parameter") for p in params]
        params = list({id(p): p for p in params if p.requires_grad}.values())
        grads = [p.grad for p in params]
        if all(grad is None for grad in grads):
            raise ValueError("average_gradients: no parameter has a gradient; call backward first")
        # A missing gradient keeps its place, so that ranks which disagree can still find that out.
        sent = [Tensor.zeros(*p.shape, dtype=p.dtype) if p.grad is None else p.grad for p in params]
        present = [grad is not None for grad in grads]
        mean, *means = self._means([expect_tensor(loss, "the loss"), *sent], count, present)
        for p, grad, new in zip(params, grads, means, strict=True):
            if grad is not None:
                p.grad = new.cast(grad.dtype)
        return mean

    def mean(self, x: Tensor, *, count: float | Tensor) -> Tensor:
        """The mean of all ranks' `x`, each being a mean of `count` terms: an accuracy, say."""
        return self._means([expect_tensor(x, "mean: x")], count, [])[0]

    def check_same(self, obj: object) -> None:
        """Raise unless `nn.state_dict(obj)` has rank 0's bits. The random state is left out."""
        mine = {
            name: hashlib.sha256(repr(array.shape).encode() + array.tobytes()).hexdigest()
            for name, array in self._state("check_same", obj).items()
            if name.rpartition(".")[2] != "random_state"
        }
        first = self._link.from_first(mine)
        if differing := [name for name in first | mine if first.get(name) != mine.get(name)]:
            raise DistributedError(f"these differ from rank 0's: {', '.join(differing)}")

    @property
    def _link(self) -> Link:
        if self._open is None:
            raise DistributedError("use a World inside `with World() as world:`")
        return self._open

    def _state(self, caller: str, obj: object) -> dict[str, Any]:
        if tracing():
            raise DistributedError(f"call {caller} outside the jitted function")
        tensors = nn.state_dict(obj)
        if not tensors and not (isinstance(obj, list | tuple | dict) and len(obj) == 0):
            raise ValueError(
                f"{caller}: this {type(obj).__name__} holds no tensors; "
                "put an array or a number in a Tensor first"
            )
        return {name: peek(x) for name, x in tensors.items()}

    def _means(self, xs: list[Tensor], count: float | Tensor, present: list[bool]) -> list[Tensor]:
        dtype = dtypes.f64 if any(x.dtype is dtypes.f64 for x in xs) else dtypes.f32
        layout = repr([dtype.name, len(present), *(x.shape for x in xs)])
        mark = list(hashlib.sha256(layout.encode()).digest()[:_MARK_BYTES])
        with no_grad():
            weight = count if isinstance(count, Tensor) else Tensor(float(count), dtype)
            if weight.numel() != 1:
                raise ValueError(f"count must be one number, not a tensor of shape {weight.shape}")
            weight = weight.cast(dtype).reshape(())
            # The mean of an empty share is NaN, and must not count.
            sums = [weight.eq(0).where(0, x.cast(dtype) * weight) for x in xs]
            total, *sums = exchange(partial(self._all_reduce, mark, present), [weight, *sums])
            return [x / total for x in sums]

    def _all_reduce(
        self, mark: Sequence[int], present: Sequence[bool], sent: Arrays, received: Arrays
    ) -> None:
        """Sum one buffer: `mark`, the count, the other arrays, and which gradients this rank has.

        MPI may add up buffers of different sizes without a word. The mark is a hash of the shapes,
        and comes first so that it is in the same place in each.
        """
        if not 0 <= sent[0][0] < np.inf:
            raise ValueError(f"count is {sent[0][0]}; it must be 0 or more")
        dtype, start = sent[0].dtype, len(mark)
        end = start + sum(array.size for array in sent)
        if self._flat.size < (needed := (end + len(present)) * dtype.itemsize):
            self._flat = np.empty(needed, np.uint8)
        flat = self._flat[:needed].view(dtype)
        np.concatenate(sent, out=flat[start:end])
        flat[:start], flat[end:] = mark, present
        self._link.sum(flat)
        if flat[:start].tolist() != [byte * self.size for byte in mark]:
            raise DistributedError(
                "the ranks are averaging tensors of different shapes or dtypes; every rank must "
                "make the same calls, with a loss that is already a mean over its rows"
            )
        if flat[start] == 0:
            raise ValueError("count is 0 on every rank, so there is no mean")
        for k, ranks in enumerate(flat[end:].tolist()):
            if ranks not in (0, self.size):
                raise DistributedError(
                    f"parameter {k} has a gradient on only some ranks; "
                    "loss.backward(params) gives one to each"
                )
        for array in received:
            array[:] = flat[start : start + array.size]
            start += array.size

    def _fail(self, error: BaseException) -> None:
        """Print the error and end the job. A lone rank just lets the error go on."""
        if self.size == 1:
            return
        if isinstance(error, KeyboardInterrupt):
            status, message = 130, "interrupted"
        elif isinstance(error, SystemExit):
            code = error.code % 256 if isinstance(error.code, int) else 1  # all that a shell sees
            status, message = code or 1, f"exit: {error}"
        elif isinstance(error, UopError | OSError):
            status, message = 2, str(error)
        else:
            status, message = 1, "".join(traceback.format_exception(error)).rstrip()
        try:
            sys.stderr.write(f"uop: rank {self.rank} of {self.size}: {message}\n")
            sys.stderr.flush()
            sys.stdout.flush()
        finally:
            self._link.abort(status)

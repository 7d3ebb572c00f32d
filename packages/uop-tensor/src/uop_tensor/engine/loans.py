"""Lending a tensor's memory to the plan that computes its next value.

A plan that replaces a value writes over its operand, and leaves that as it was if a check fails. It
is lent the operand's own block if nobody else holds that, and is otherwise given a copy. So the
plan and its bits are the same either way, and no holder sees a change.

Another thread may take hold of a value after its holders were counted. So a loan is listed before
they are, and whoever holds a value looks at the list before using its data.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import call
from sys import getrefcount

import numpy as np

from uop_tensor.engine.interrupts import finish
from uop_tensor.engine.memory import Block
from uop_tensor.engine.value import Value

# Pairs of a result's number and that of the operand which it is written over.
Overwrites = tuple[tuple[int, int], ...]

open_loans: set[Loan] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=open_loans.clear)


class Loan:
    """One run of a plan, which may be lent the blocks of the `offered` values.

    The plan itself sets `succeeded`. So even if Ctrl-C comes as C returns, it is known whether the
    blocks have changed. `results` are then the plan's, and `trim` takes any padding off them.
    """

    __slots__ = ("lent", "lock", "offered", "results", "succeeded", "trim")
    closed = 0  # how many have ended, on all threads

    def __init__(self, offered: list[Value]) -> None:
        self.offered, self.lock = offered, threading.RLock()
        self.lent: dict[int, Block] = {}  # by the number of the result
        self.succeeded = np.zeros(1, np.int32)
        self.results: list[Block] = []
        self.trim: Callable[[list[Block]], list[Block]] = list

    def take(self, value: Value, result: int) -> None:
        """Lend the block of a value that nobody needs, unless something else shares its memory."""
        # Each count is one more than the holders, since an attribute is held while it is passed.
        if (
            value.block is not None
            and value.block.is_ours
            and getrefcount(value.block) == 2
            and getrefcount(value.block.array) == 2 + (value.block.ticket is not None)
            and (value.block.array.base is None or getrefcount(value.block.array.base) == 2)
        ):
            self.lent[result] = value.block

    def run(
        self,
        attempt: Callable[[Loan], list[Block]],
        publish: Callable[[list[Block]], object],
        effects: Sequence[Callable[[], object]],
    ) -> list[Block]:
        """Once the plan in `attempt` has succeeded, no interrupt stops `publish` and `effects`."""
        blocks, done = None, list[object]()
        changes: list[Callable[[], object]]
        with self.lock:
            try:
                open_loans.add(self)
                blocks = attempt(self)
                changes = [partial(publish, blocks), *effects]
                done.extend(map(call, changes))
            except BaseException as error:
                if blocks is None and self.succeeded[0]:
                    blocks = self.trim(self.results)
                if blocks is not None and not (done and isinstance(error, Exception)):
                    changes = [partial(publish, blocks), *effects]
                    finish(changes[len(done) :])
                raise
            finally:
                Loan.closed += 1
                open_loans.discard(self)
        return blocks


def await_loans(values: Iterable[Value]) -> None:
    """Wait until no other thread is writing over these. None can start while they are held."""
    blocks = {x.block for x in values}
    for loan in open_loans.copy():
        if any(x.block in blocks for x in loan.offered):
            with loan.lock:
                pass

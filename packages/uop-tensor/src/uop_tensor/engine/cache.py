"""Bounded caches, shared by all threads."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from uop_tensor.engine.handle import unwatched
from uop_tensor.engine.value import Value, Walk

T = TypeVar("T")


class Cache(Generic[T]):
    """Holds at most `limit` entries, and keeps those in use.

    There are two generations. A hit in the old one moves the entry to the young one; when that
    is full, the old one is dropped. A usual hit is thus one lookup, with no lock.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.young: dict[Hashable, T] = {}
        self.old: dict[Hashable, T] = {}

    def __len__(self) -> int:
        return len(self.young) + len(self.old)

    def get(self, key: Hashable) -> T | None:
        found = self.young.get(key)
        if found is None and (found := self.old.pop(key, None)) is not None:
            self.put(key, found)
        return found

    def put(self, key: Hashable, entry: T) -> T:
        if len(self.young) >= self.limit // 2:
            self.old, self.young = self.young, {}
        self.young[key] = entry
        return entry

    def discard(self, key: Hashable) -> None:
        for generation in (self.young, self.old):
            with contextlib.suppress(KeyError):
                del generation[key]


class _Variant(NamedTuple, Generic[T]):
    numbers: list[object]
    varying: list[int]
    product: T


class StructureCache(Generic[T]):
    """What was built for a record, found again by the record's structure.

    Python numbers start as constants. One that turns out to change becomes an operand instead,
    so `x * step` in a loop is built twice, not once a step.
    """

    def __init__(self, limit: int) -> None:
        self.variants: Cache[_Variant[T]] = Cache(limit)

    def find(
        self, walk: Walk, context: Hashable, build: Callable[[list[Value]], T]
    ) -> tuple[T, list[Value]]:
        """`build(operands)`, or its like from an earlier walk; and the operands."""
        key = (walk.key, context)
        numbers = [spelling(x.number) for x in walk.numbers]
        known = self.variants.get(key)
        varying: list[int] = []
        if known is not None:
            varying = known.varying
            for k in varying:
                numbers[k] = known.numbers[k]
            if numbers != known.numbers:
                changed = [k for k, n in enumerate(numbers) if n != known.numbers[k]]
                varying, known = varying + changed, None
        operands = walk.inputs + [walk.numbers[k] for k in varying]
        if known is None:
            known = self.variants.put(key, _Variant(numbers, varying, unwatched(build, operands)))
        return known.product, operands


def spelling(number: object) -> object:
    """A stand-in under which NaN equals itself, and 0.0 differs from -0.0."""
    return number.hex() if isinstance(number, float) else number

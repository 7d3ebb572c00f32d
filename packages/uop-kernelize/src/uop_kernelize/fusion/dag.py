"""The order that steps must keep, and merging them without breaking it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from uop_ir import UOp

# The search for a path between two steps gives up, and assumes one, after this many. That keeps
# compile time linear; steps so far apart gain nothing from sharing a cache anyway.
SEARCH_LIMIT = 64


class Touches(Protocol):
    @property
    def reads(self) -> Sequence[UOp]: ...

    @property
    def writes(self) -> Sequence[UOp]: ...


T = TypeVar("T", bound=Touches)


@dataclass(eq=False)
class Vertex(Generic[T]):
    """An item, those that must run before and after it, and its place in the original order."""

    item: T
    position: int
    before: dict[Vertex[T], None] = field(default_factory=dict)
    after: dict[Vertex[T], None] = field(default_factory=dict)


def dependencies(items: Sequence[T]) -> list[Vertex[T]]:
    """Vertices for `items`: a read follows the last write, and a write the last write and reads."""
    vertices = [Vertex(item, k) for k, item in enumerate(items)]
    writer: dict[UOp, Vertex[T]] = {}
    readers: dict[UOp, list[Vertex[T]]] = defaultdict(list)
    for vertex in vertices:
        earlier = [writer[b] for b in (*vertex.item.reads, *vertex.item.writes) if b in writer]
        for block in vertex.item.reads:
            readers[block].append(vertex)
        for block in vertex.item.writes:
            earlier += readers.pop(block, ())
            writer[block] = vertex
        for other in earlier:
            if other is not vertex:
                vertex.before[other] = other.after[vertex] = None
    return vertices


def merge_greedily(items: Sequence[T], join: Callable[[T, T], T | None]) -> list[T]:
    """Merge each item with those it depends on, latest first, wherever `join` returns a result.

    Two items cannot be merged if a third has to run between them.
    """
    vertices = dependencies(items)
    merged: set[Vertex[T]] = set()
    for vertex in vertices:
        refused: set[Vertex[T]] = set()
        while candidates := [v for v in vertex.before if v not in refused][-SEARCH_LIMIT:]:
            for producer in sorted(candidates, key=lambda v: -v.position):
                if _has_detour(producer, vertex):
                    continue
                if (joined := join(producer.item, vertex.item)) is None:
                    refused.add(producer)
                    continue
                vertex.item = joined
                _absorb(vertex, producer)
                merged.add(producer)
                break
            else:
                break
    return [vertex.item for vertex in in_order(v for v in vertices if v not in merged)]


def in_order(
    vertices: Iterable[Vertex[T]], is_urgent: Callable[[T], bool] = lambda _: False
) -> list[Vertex[T]]:
    """The vertices, each after those that it needs; an urgent one as early as that allows."""
    done: dict[Vertex[T], None] = {}
    for vertex in vertices:
        pending = [vertex]
        while pending:
            current = pending[-1]
            if current in done:
                pending.pop()
            elif missing := [v for v in current.before if v not in done]:
                pending += sorted(missing, key=lambda v: -v.position)
            else:
                done[pending.pop()] = None
                urgent = (v for v in reversed(current.after) if is_urgent(v.item))
                pending += [v for v in urgent if all(u in done for u in v.before)]
    return list(done)


def _has_detour(producer: Vertex[T], consumer: Vertex[T]) -> bool:
    """Whether a path of two or more edges might lead from one to the other."""
    if len(producer.after) > SEARCH_LIMIT:
        return True
    pending = [v for v in producer.after if v.position < consumer.position]
    seen = set(pending)
    while pending:
        vertex = pending.pop()
        if consumer in vertex.after or len(seen) > SEARCH_LIMIT:
            return True
        found = [v for v in vertex.after if v.position < consumer.position and v not in seen]
        seen.update(found)
        pending += found
    return False


def _absorb(vertex: Vertex[T], producer: Vertex[T]) -> None:
    for other in producer.before:
        del other.after[producer]
        vertex.before[other] = other.after[vertex] = None
    for other in producer.after:
        del other.before[producer]
        if other is not vertex:
            vertex.after[other] = other.before[vertex] = None

"""Seeing a loop in the record: the same work, done again on other data.

    for batch in loader:
        total += loss_of(batch)                 each term repeats the one before
        guesses.append(model(batch).argmax())   and so does each operand of a later `cat`

Such work is best computed a few turns at a time, since one small plan then serves them all.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from uop_tensor.engine.value import Recipe, Value

# What the turns share is computed again in each plan, so it may be no deeper than a cast or a
# transpose of a weight. A recurrent network's steps share all that came before them.
DEEPEST_SHARED = 2


def repeats(first: Value, second: Value) -> bool:
    """Whether two lazy values apply the same operations, each to data of its own."""
    if first is second or first.depth != second.depth or first.depth < 2:
        return False
    seen, pairs = {first}, [(first, second)]
    for a, b in pairs:
        if not (a.depth or b.depth) or (a is b and a.depth <= DEEPEST_SHARED):
            continue
        if b in seen or a.op != b.op or a.depth != b.depth:
            return False
        for x, y in zip(a.src, b.src, strict=True):
            if x not in seen:
                seen.add(x)
                pairs.append((x, y))
    return True


def turns_of_total(recipe: Recipe, src: Sequence[Value]) -> int:
    """If `recipe` takes one more like term into a lazy total, the turns of the result; else 0."""
    for k, total in enumerate(src):
        if total.op is recipe and total.depth and repeats(total.src[1 - k], src[1 - k]):
            return total.turns + 1
    return 0


def like_runs(values: Sequence[Value], length: int) -> Iterator[Sequence[Value]]:
    """Each run of `length` values that repeat each other, and of which no gradient is wanted."""
    for start in range(0, len(values) - length + 1, length):
        run = values[start : start + length]
        if all(not a.tracked and repeats(a, b) for a, b in itertools.pairwise(run)):
            yield run

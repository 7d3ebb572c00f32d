"""Contractions. Each is a sum over a product of two broadcast operands, and nothing more:

    a @ b    is    reduce(add, a[..., M, K, 1] * b[..., 1, K, N])    over K

The kernelizer recognises that form, whichever operation built it.
"""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from uop_ir import Op, UOp
from uop_tensor.engine.record import apply
from uop_tensor.ops.rules import (
    broadcast,
    broadcast_shape,
    fold,
    positions,
    promote,
    stretch,
    working_type,
)

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor


def widened(*xs: UOp) -> tuple[list[UOp], Any]:
    """The operands in the type that they are multiplied in, and the type of the result."""
    dtype = functools.reduce(promote, (x.dtype for x in xs))
    if dtype.kind == "bool":
        raise TypeError("cannot take a sum of products of bools; cast them first")
    return [x.cast(working_type(dtype)) for x in xs], dtype


def contract(name: str, a: UOp, b: UOp, axes: Sequence[int]) -> UOp:
    a, b = broadcast(name, a, b)
    return fold(a * b, Op.ADD, axes)


def matmul(x: Tensor, other: Tensor) -> Tensor:
    """The matrix product, with NumPy's rules for vectors and for leading axes."""
    return apply(_linear, (x, other))


def linear(x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    """x @ w + b, with `w` of shape (n_in, n_out)."""
    return apply(_linear, (x, w) if b is None else (x, w, b))


def _linear(*operands: UOp) -> UOp:
    (x, w, *bias), dtype = widened(*operands)
    y = product(x, w)
    for b in bias:
        if broadcast_shape("linear", y.shape, b.shape) != y.shape:
            raise ValueError(f"linear: a bias of shape {b.shape} does not fit results {y.shape}")
        y = y + stretch(b, y.shape)
    return y.cast(dtype)


def product(a: UOp, b: UOp) -> UOp:
    what = f"matmul: {a.shape} @ {b.shape}"
    if not a.shape or not b.shape:
        raise ValueError(f"{what}: use * to multiply by a scalar")
    k, j = a.shape[-1], b.shape[-2:][0]
    if k != j:
        raise ValueError(f"{what}: inner sizes {k} and {j} differ; transpose one side?")
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    if len(b.shape) <= 2:  # all of a's leading axes are rows of one matrix
        left, right = a.reshape((math.prod(a.shape[:-1]), k, 1)), (1, k, math.prod(columns))
        return contract(what, left, b.reshape(right), [1]).reshape(a.shape[:-1] + columns)
    batch = broadcast_shape(what, a.shape[:-2], b.shape[:-2])
    left, matrices = a.reshape((*a.shape, 1)), b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    y = contract(what, left, matrices, [len(batch) + 1])
    return y.reshape(batch + a.shape[-2:-1] + columns)


def dot(x: Tensor, other: Tensor) -> Tensor:
    """The inner product of two vectors."""
    if x.ndim != 1 or other.ndim != 1:
        raise ValueError(f"dot takes two vectors, not {x.shape} and {other.shape}; use @")
    return matmul(x, other)


def outer(x: Tensor, other: Tensor) -> Tensor:
    """The outer product of two vectors."""
    if x.ndim != 1 or other.ndim != 1:
        raise ValueError(f"outer takes two vectors, not {x.shape} and {other.shape}")
    return x.unsqueeze(1) * other


def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """Einstein summation, with `...`, diagonals and an implicit result; from left to right."""
    listed = len(operands) == 1 and isinstance(operands[0], list | tuple)
    tensors: Any = operands[0] if listed else operands
    result: Tensor = apply(_einsum, tensors, equation.replace(" ", ""))
    return result


def _einsum(*rest: Any) -> UOp:
    *given, equation = rest
    terms, result = _parse(equation, given)
    xs, dtype = widened(*given)
    labelled = [_diagonal(x, term) for x, term in zip(xs, terms, strict=True)]
    sizes: dict[str, int] = {}
    for x, term in labelled:
        for label, n in zip(term, x.shape, strict=True):
            if n != 1 and sizes.setdefault(label, n) != n:
                raise ValueError(f"einsum: {label!r} has sizes {sizes[label]} and {n}")
    y, held = labelled[0]
    for k, (x, term) in enumerate(labelled[1:], 2):
        needed = set(result).union(*(later for _, later in labelled[k:]))
        y, held = _sum_out(y, held, needed | set(term))
        x, term = _sum_out(x, term, needed | set(held))
        labels = list(dict.fromkeys(held + term))
        axes = [j for j, label in enumerate(labels) if label not in needed]
        y = contract("einsum", _aligned(y, held, labels), _aligned(x, term, labels), axes)
        held = [label for label in labels if label in needed]
    return _aligned(*_sum_out(y, held, set(result)), result).cast(dtype)


def _parse(equation: str, xs: Sequence[UOp]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand's axes, and the result's. Those under `...` are numbered."""
    left, arrow, right = equation.partition("->")
    texts = left.split(",")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text) for text in [*texts, right]):
        raise ValueError(f"einsum: cannot read {equation!r}")
    if len(texts) != len(xs):
        raise ValueError(f"einsum: {equation!r} names {len(texts)} operands, not {len(xs)}")

    def labels(text: str, hidden: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *(f"...{k}" for k in range(hidden if dots else 0, 0, -1)), *after]

    hidden = [len(x.shape) - len(t.replace("...", "")) for x, t in zip(xs, texts, strict=True)]
    terms = [labels(text, n) for text, n in zip(texts, hidden, strict=True)]
    for x, text, term in zip(xs, texts, terms, strict=True):
        if len(term) != len(x.shape):
            raise ValueError(f"einsum: {text!r} does not fit an operand of shape {x.shape}")
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    result = labels(right, max(hidden))
    if len(set(result)) < len(result) or not set(result) <= set().union(*terms):
        raise ValueError(f"einsum: each label of the result {right!r} must be an operand's, once")
    return terms, result


def _diagonal(x: UOp, term: list[str]) -> tuple[UOp, list[str]]:
    """`x` with the axes that share a label made one."""
    while repeated := [k for k, label in enumerate(term) if label in term[:k]]:
        k = repeated[0]
        first = term.index(term[k])
        if x.shape[first] != x.shape[k]:
            raise ValueError(f"einsum: {term[k]!r} has sizes {x.shape[first]} and {x.shape[k]}")
        on_it = positions(x.shape, first).apply(Op.CMPEQ, positions(x.shape, k))
        x, term = fold(on_it.where(x, 0), Op.ADD, [k]), term[:k] + term[k + 1 :]
    return x, term


def _sum_out(x: UOp, term: list[str], needed: set[str]) -> tuple[UOp, list[str]]:
    axes = [k for k, label in enumerate(term) if label not in needed]
    return fold(x, Op.ADD, axes), [label for label in term if label in needed]


def _aligned(x: UOp, term: list[str], labels: list[str]) -> UOp:
    """`x` with an axis for each of `labels`, of size 1 where it has none."""
    moved = x.permute([term.index(label) for label in labels if label in term])
    return moved.reshape(tuple(x.shape[term.index(c)] if c in term else 1 for c in labels))

"""Multi-head attention, with the arguments and results of PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Sequence

from uop_ir import dtypes
from uop_tensor.nn.layers import Linear, check_probability, check_sizes, filled
from uop_tensor.nn.weights import Weight
from uop_tensor.tensor import Tensor


class MultiheadAttention:
    """`out_proj(heads side by side)`, where a head is `softmax(q kᵀ / √width + mask) v`.

    Inputs are `(length, batch, dim)`, or `(batch, length, dim)` with `batch_first`, or
    `(length, dim)`. `in_proj_weight` is `(3 * dim, dim)`: the rows for q, then k, then v, uniform
    in ±√(1.5 / dim). `in_proj_bias` is zero, and `out_proj` is a `Linear`.
    """

    in_proj_weight, in_proj_bias = Weight[Tensor](), Weight[Tensor | None]()

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        batch_first: bool = False,
    ) -> None:
        check_sizes(self, embed_dim=embed_dim, num_heads=num_heads)
        check_probability(self, dropout)
        if embed_dim % num_heads:
            raise ValueError(f"MultiheadAttention: {num_heads} heads do not divide {embed_dim}")
        bound = math.sqrt(1.5 / embed_dim)
        self.in_proj_weight = Tensor.uniform(
            3 * embed_dim, embed_dim, low=-bound, high=bound, requires_grad=True
        )
        self.in_proj_bias = filled(3 * embed_dim, 0) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.dropout, self.batch_first = dropout, batch_first

    def __call__(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the attention weights before dropout, which cost nothing unless read.

        `key` defaults to `query`, and `value` to `key`. A bool mask is True where attention is
        *not* allowed; a float mask is added. `key_padding_mask` is `(batch, keys)`, and
        `attn_mask` is `(queries, keys)` or `(batch * heads, queries, keys)`.
        """
        key = query if key is None else key
        value = key if value is None else value
        q, k, v = self._project(query, key, value)
        mask = _joint_mask(q, k, attn_mask, key_padding_mask)
        if is_causal and mask is not None:
            mask, is_causal = mask + _causal_mask(q, k), False
        dropout = self.dropout if Tensor.training else 0.0
        heads = q.scaled_dot_product_attention(k, v, mask, is_causal, dropout_p=dropout)
        out = self.out_proj(heads.transpose(1, 2).flatten(2))
        out = (out if self.batch_first else out.transpose(0, 1)).reshape(query.shape)
        if not need_weights:
            return out, None
        scores = q @ k.T * q.shape[-1] ** -0.5
        mask = _causal_mask(q, k) if is_causal else mask
        weights = (scores if mask is None else scores + mask).softmax(-1)
        weights = weights.mean(1) if average_attn_weights else weights
        return out, weights[0] if query.ndim == 2 else weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """q, k and v, each `(batch, heads, length, width)`."""
        dim, inputs = self.embed_dim, [query, key, value]
        fits = all(x.ndim == query.ndim in (2, 3) and x.shape[-1] == dim for x in inputs)
        if fits and query.ndim == 2:
            inputs = [x.unsqueeze(0) for x in inputs]
        elif fits and not self.batch_first:
            inputs = [x.transpose(0, 1) for x in inputs]
        if not fits or key.shape != value.shape or inputs[0].shape[0] != inputs[1].shape[0]:
            layout = "batch, length" if self.batch_first else "length, batch"
            raise ValueError(
                f"MultiheadAttention: expected ({layout}, {dim}), with one batch size, and as "
                f"many values as keys; got {query.shape}, {key.shape} and {value.shape}"
            )
        projected = []
        for i, x in enumerate(inputs):
            rows = slice(i * dim, (i + 1) * dim)
            bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
            y = x.linear(self.in_proj_weight[rows].T, bias)
            split = y.reshape(*y.shape[:2], self.num_heads, dim // self.num_heads)
            projected.append(split.transpose(1, 2))
        return projected


def _joint_mask(q: Tensor, k: Tensor, pairs: Tensor | None, keys: Tensor | None) -> Tensor | None:
    """What to add to the `(batch, heads, queries, keys)` scores."""
    batch, heads, n, m = *q.shape[:3], k.shape[2]
    total = None
    if pairs is not None:
        pairs = _additive("attn_mask", pairs, q, [(n, m), (batch * heads, n, m)])
        total = pairs if pairs.ndim == 2 else pairs.reshape(batch, heads, n, m)
    if keys is not None:
        shapes = [(batch, m), (m,)] if batch == 1 else [(batch, m)]
        keys = _additive("key_padding_mask", keys, q, shapes).reshape(batch, 1, 1, m)
        total = keys if total is None else total + keys
    return total


def _additive(name: str, mask: Tensor, q: Tensor, shapes: Sequence[tuple[int, ...]]) -> Tensor:
    if mask.shape not in shapes or mask.dtype.is_int:
        raise ValueError(
            f"MultiheadAttention: {name} must be bool or float, of shape "
            f"{' or '.join(map(str, shapes))}; got {mask.dtype} {mask.shape}"
        )
    return (mask.where(-math.inf, 0.0) if mask.dtype is dtypes.bool else mask).cast(q.dtype)


def _causal_mask(q: Tensor, k: Tensor) -> Tensor:
    future = Tensor.arange(k.shape[2]) > Tensor.arange(q.shape[2]).unsqueeze(1)
    return future.where(-math.inf, 0.0).cast(q.dtype)

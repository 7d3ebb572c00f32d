"""`Tensor`: a handle on a lazy value, and the index of everything that can be done with one."""

from __future__ import annotations

import builtins
import math
from collections.abc import Iterable
from typing import Any

from uop_ir import DType, UOp, dtypes
from uop_tensor import printing, protocols
from uop_tensor.class_settings import ClassSettings
from uop_tensor.engine import random
from uop_tensor.engine.backward import backward
from uop_tensor.engine.handle import (
    Handle,
    expect_tensor,
    grad_of,
    rebind,
    set_grad,
    state,
    value_of,
    wrap,
)
from uop_tensor.engine.realize import commit, realize_soon
from uop_tensor.engine.value import Shape
from uop_tensor.errors import GradientError
from uop_tensor.graphs import node_of
from uop_tensor.ops import (
    arithmetic,
    composed,
    convolution,
    create,
    indexing,
    layers,
    lookups,
    losses,
    movement,
    padding,
    products,
    reductions,
    resampling,
    sampling,
    searching,
    sorting,
    unary,
    views,
    windows,
    writes,
)
from uop_tensor.ops.writes import augmented
from uop_tensor.protocols import operator


class Tensor(Handle, metaclass=ClassSettings):
    """An array that is computed, by compiled code, when it is read.

    `data` is copied: a number, nested lists, an array, another tensor, or a `UOp`. Floats become
    f32 and Python ints i32, unless `dtype` says otherwise; NumPy's integers keep their values.
    """

    _view: views.Link | None = None

    def __init__(
        self, data: Any, dtype: DType | None = None, requires_grad: builtins.bool = False
    ) -> None:
        if isinstance(data, UOp):
            data = wrap(create.value_from_graph(data))
        if isinstance(data, Tensor):
            self._value = value_of(data.cast(dtype) if dtype else data).alias()
        else:
            self._value = create.value_from(data, dtype)
        self._grad = None
        if state.trace is not None:
            state.trace.own[id(self)] = self
        if requires_grad:
            self.requires_grad = True

    def __repr__(self) -> str:
        return f"<Tensor {self.shape} {self.dtype}>"

    @property
    def dtype(self) -> DType:
        return self._value.type[0]

    @property
    def shape(self) -> Shape:
        return self._value.type[1]

    @property
    def ndim(self) -> builtins.int:
        return len(self._value.type[1])

    def numel(self) -> builtins.int:
        """The number of elements."""
        return math.prod(self._value.type[1])

    def dim(self) -> builtins.int:
        """The number of axes."""
        return self.ndim

    def size(self, dim: builtins.int | None = None) -> Any:
        """The shape, or one size of it."""
        return self.shape if dim is None else self.shape[dim]

    @property
    def uop(self) -> UOp:
        """The graph of this value, down to the arrays that it starts from."""
        return node_of(self)

    @property
    def T(self) -> Tensor:  # noqa: N802
        """The last two axes swapped."""
        return movement.transpose(self)

    mT = T  # noqa: N815

    # ---- State

    def realize(self) -> Tensor:
        """Compute the value now."""
        if self._value.block is None or state.pending:
            commit((), (self,))
        return self

    @staticmethod
    def realize_all(*ts: Tensor) -> None:
        """Compute several tensors as one plan, so that they share their work."""
        commit((), [expect_tensor(t, "realize_all: each argument") for t in ts])

    assign = writes.assign

    def detach(self) -> Tensor:
        """The same value, through which no gradient flows."""
        return views.view(self, views.without_history)

    def clone(self) -> Tensor:
        """The same value and history, in a tensor that can be assigned on its own."""
        return self.cast(self.dtype) if self.requires_grad else views.without_history(self)

    # ---- Gradients

    @property
    def requires_grad(self) -> builtins.bool:
        """Whether this is a parameter, or was computed from one. Setting it makes a parameter."""
        return value_of(self).tracked

    @requires_grad.setter
    def requires_grad(self, wanted: builtins.bool) -> None:
        value = value_of(self)
        if wanted and not self.dtype.is_float:
            raise GradientError(f"only floats can have a gradient, not {self.dtype}")
        if value.leaf is None if wanted else value.tracked:
            rebind(self, value, builtins.bool(wanted))
            realize_soon(self)  # or every step would compute a lazy parameter again

    def requires_grad_(self, requires_grad: builtins.bool = True) -> Tensor:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = requires_grad
        return self

    # `p.data -= lr * p.grad` works as in PyTorch.
    data = property(detach, writes.set_data, doc="`detach()`. Writing to it changes this tensor.")

    @property
    def is_leaf(self) -> builtins.bool:
        """False if this was computed from a parameter, and so has a history."""
        value = value_of(self)
        return value.leaf is not None or not value.tracked

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has added up so far: lazy, and itself differentiable."""
        return grad_of(self)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and expect_tensor(grad, "grad")._value.type != self._value.type:
            if grad.shape != self.shape:
                raise ValueError(f"a gradient of shape {grad.shape} does not fit {self.shape}")
            grad = grad.cast(self.dtype)
        set_grad(self, grad)

    def backward(
        self,
        params: Iterable[Tensor] | None = None,
        *,
        gradient: Tensor | None = None,
        create_graph: builtins.bool = False,
        retain_graph: builtins.bool | None = None,
    ) -> Tensor:
        """Add this scalar's gradient to the `.grad` of `params`, or of each parameter it uses.

        A result that is not a scalar needs its own `gradient`. A first `.grad` can always be
        differentiated; a sum of several, with `create_graph`. The graph is always retained.
        """
        if isinstance(params, Tensor) and gradient is None and params.shape == self.shape:
            is_parameter = params.requires_grad and self.numel() == 1
            params, gradient = (params, None) if is_parameter else (None, params)  # as in PyTorch
        backward(self, gradient, params, create_graph)
        return self

    # ---- Casts

    def float(self) -> Tensor:
        """Cast to f32."""
        return arithmetic.cast(self, dtypes.f32)

    def double(self) -> Tensor:
        """Cast to f64."""
        return arithmetic.cast(self, dtypes.f64)

    def half(self) -> Tensor:
        """Cast to f16."""
        return arithmetic.cast(self, dtypes.f16)

    def bfloat16(self) -> Tensor:
        """Cast to bf16."""
        return arithmetic.cast(self, dtypes.bf16)

    def int(self) -> Tensor:
        """Cast to i32."""
        return arithmetic.cast(self, dtypes.i32)

    def long(self) -> Tensor:
        """Cast to i64."""
        return arithmetic.cast(self, dtypes.i64)

    def bool(self) -> Tensor:
        """Cast to bool."""
        return arithmetic.cast(self, dtypes.bool)

    # ---- Reading
    numpy, item, tolist = protocols.numpy, protocols.item, protocols.tolist

    # ---- Arithmetic
    add, sub, mul, div = arithmetic.add, arithmetic.sub, arithmetic.mul, arithmetic.div
    floor_divide, remainder, pow = arithmetic.floor_divide, arithmetic.remainder, arithmetic.pow
    maximum, minimum, eq, ne = arithmetic.maximum, arithmetic.minimum, arithmetic.eq, arithmetic.ne
    lt, le, gt, ge = arithmetic.lt, arithmetic.le, arithmetic.gt, arithmetic.ge
    logical_and, logical_or = arithmetic.logical_and, arithmetic.logical_or
    logical_xor, bitwise_and = arithmetic.logical_xor, arithmetic.bitwise_and
    bitwise_or, bitwise_xor, where = arithmetic.bitwise_or, arithmetic.bitwise_xor, arithmetic.where
    masked_fill = arithmetic.masked_fill
    clip = clamp = arithmetic.clip
    cast = to = arithmetic.cast
    type_as, nan_to_num = composed.type_as, composed.nan_to_num
    atan2, lerp = arithmetic.atan2, composed.lerp
    isclose, allclose = composed.isclose, composed.allclose

    # ---- Functions of one tensor
    neg, abs, sign, square = unary.neg, unary.abs, unary.sign, unary.square
    reciprocal, sqrt, rsqrt, exp = unary.reciprocal, unary.sqrt, unary.rsqrt, unary.exp
    exp2, expm1, log, log2, log10 = unary.exp2, unary.expm1, unary.log, unary.log2, unary.log10
    log1p, sin, cos, tan, tanh = unary.log1p, unary.sin, unary.cos, unary.tan, unary.tanh
    erf, floor, ceil, round, trunc = unary.erf, unary.floor, unary.ceil, unary.round, unary.trunc
    isnan, isinf, isfinite = unary.isnan, unary.isinf, unary.isfinite
    logical_not, bitwise_not, relu = unary.logical_not, unary.bitwise_not, unary.relu
    leaky_relu, elu, gelu, silu = unary.leaky_relu, unary.elu, unary.gelu, unary.silu
    sigmoid, logsigmoid, softplus = unary.sigmoid, unary.logsigmoid, unary.softplus
    relu6 = unary.relu6

    # ---- Movement
    reshape = view = movement.reshape
    flatten, unsqueeze, squeeze = movement.flatten, movement.unsqueeze, movement.squeeze
    permute, transpose, movedim = movement.permute, movement.transpose, movement.movedim
    expand = broadcast_to = movement.expand
    repeat, repeat_interleave, flip = movement.repeat, movement.repeat_interleave, movement.flip
    roll, shrink, pad, split = movement.roll, movement.shrink, padding.pad, movement.split
    chunk, unbind, stack_with = movement.chunk, movement.unbind, movement.stack_with
    tril, triu, contiguous = movement.tril, movement.triu, movement.contiguous
    unflatten, t, diagonal = movement.unflatten, composed.t, composed.diagonal
    reshape_as = view_as = composed.reshape_as
    expand_as, diag = composed.expand_as, composed.diag
    meshgrid = staticmethod(composed.meshgrid)
    cat = staticmethod(movement.cat)
    stack = staticmethod(movement.stack)

    # ---- Indexing
    gather, scatter_add, index_select = lookups.gather, lookups.scatter_add, lookups.index_select
    embedding, narrow, update_slice = lookups.embedding, lookups.narrow, lookups.update_slice
    one_hot, nonzero = lookups.one_hot, indexing.nonzero
    scatter, index_add, searchsorted = lookups.scatter, lookups.index_add, searching.searchsorted

    # ---- Along axes
    sum, prod = reductions.sum, reductions.prod
    max, min, amax, amin = reductions.max, reductions.min, reductions.amax, reductions.amin
    mean, var, std, norm = reductions.mean, reductions.var, reductions.std, reductions.norm
    var_mean = reductions.var_mean
    any, all, argmax, argmin = reductions.any, reductions.all, reductions.argmax, reductions.argmin
    softmax, log_softmax = reductions.softmax, reductions.log_softmax
    logsumexp, cumsum, cumprod = reductions.logsumexp, reductions.cumsum, reductions.cumprod
    normalize, cosine_similarity = composed.normalize, composed.cosine_similarity
    sort, argsort, topk = sorting.sort, sorting.argsort, sorting.topk

    # ---- Products, windows and layers
    matmul, linear, dot, outer = products.matmul, products.linear, products.dot, products.outer
    einsum = staticmethod(products.einsum)
    conv1d, conv2d, conv3d = convolution.conv1d, convolution.conv2d, convolution.conv3d
    conv_transpose1d, conv_transpose2d = convolution.conv_transpose1d, convolution.conv_transpose2d
    conv_transpose3d = convolution.conv_transpose3d
    max_pool1d, max_pool2d, max_pool3d = windows.max_pool1d, windows.max_pool2d, windows.max_pool3d
    avg_pool1d, avg_pool2d, avg_pool3d = windows.avg_pool1d, windows.avg_pool2d, windows.avg_pool3d
    layer_norm, rms_norm = layers.layer_norm, layers.rms_norm
    scaled_dot_product_attention = layers.scaled_dot_product_attention
    adaptive_avg_pool1d = resampling.adaptive_avg_pool1d
    adaptive_avg_pool2d = resampling.adaptive_avg_pool2d
    adaptive_avg_pool3d = resampling.adaptive_avg_pool3d
    interpolate = resampling.interpolate

    # ---- Losses
    cross_entropy, nll_loss, mse_loss = losses.cross_entropy, losses.nll_loss, losses.mse_loss
    l1_loss, binary_cross_entropy = losses.l1_loss, losses.binary_cross_entropy
    smooth_l1_loss, huber_loss, kl_div = losses.smooth_l1_loss, losses.huber_loss, losses.kl_div
    binary_cross_entropy_with_logits = losses.binary_cross_entropy_with_logits

    # ---- Drawn inside the kernel
    dropout, multinomial, rand_like = sampling.dropout, sampling.multinomial, sampling.rand_like
    randn_like = sampling.randn_like

    # ---- New tensors
    full = staticmethod(create.full)
    zeros = staticmethod(create.zeros)
    ones = staticmethod(create.ones)
    full_like, zeros_like, ones_like = create.full_like, create.zeros_like, create.ones_like
    arange = staticmethod(create.arange)
    linspace = staticmethod(create.linspace)
    eye = staticmethod(create.eye)
    randn = staticmethod(create.randn)
    uniform = staticmethod(create.uniform)
    rand = staticmethod(create.rand)
    randint = staticmethod(create.randint)
    kaiming = staticmethod(create.kaiming)
    from_dlpack = staticmethod(create.from_dlpack)
    manual_seed = staticmethod(random.manual_seed)

    # ---- Operators
    __add__, __radd__ = operator(arithmetic.add), operator(arithmetic.radd)
    __sub__, __rsub__ = operator(arithmetic.sub), operator(arithmetic.rsub)
    __mul__, __rmul__ = operator(arithmetic.mul), operator(arithmetic.rmul)
    __truediv__, __rtruediv__ = operator(arithmetic.div), operator(arithmetic.rdiv)
    __floordiv__, __rfloordiv__ = (
        operator(arithmetic.floor_divide),
        operator(arithmetic.rfloor_divide),
    )
    __mod__, __rmod__ = operator(arithmetic.remainder), operator(arithmetic.rremainder)
    __pow__, __rpow__ = operator(arithmetic.pow), operator(arithmetic.rpow)
    __and__, __rand__ = operator(arithmetic.bitwise_and), operator(arithmetic.rbitwise_and)
    __or__, __ror__ = operator(arithmetic.bitwise_or), operator(arithmetic.rbitwise_or)
    __xor__, __rxor__ = operator(arithmetic.bitwise_xor), operator(arithmetic.rbitwise_xor)
    __lshift__, __rlshift__ = operator(arithmetic.lshift), operator(arithmetic.rlshift)
    __rshift__, __rrshift__ = operator(arithmetic.rshift), operator(arithmetic.rrshift)
    __iadd__, __isub__ = augmented(arithmetic.add), augmented(arithmetic.sub)
    __imul__, __itruediv__ = augmented(arithmetic.mul), augmented(arithmetic.div)
    __ifloordiv__, __imod__ = augmented(arithmetic.floor_divide), augmented(arithmetic.remainder)
    __ipow__ = augmented(arithmetic.pow)
    __lt__, __le__ = operator(arithmetic.lt), operator(arithmetic.le)
    __gt__, __ge__ = operator(arithmetic.gt), operator(arithmetic.ge)
    __eq__, __ne__ = operator(arithmetic.eq), operator(arithmetic.ne)  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = unary.neg, clone, unary.abs, unary.bitwise_not
    __getitem__, __setitem__ = indexing.getitem, writes.setitem

    def __matmul__(self, other: arithmetic.Operand) -> Tensor:
        return products.matmul(self, arithmetic.pair(self, other)[0])

    def __rmatmul__(self, other: arithmetic.Operand) -> Tensor:
        return products.matmul(arithmetic.pair(self, other)[0], self)

    # ---- Protocols
    __hash__ = object.__hash__
    __str__, _repr_pretty_ = printing.text, printing.pretty
    __bool__, __float__, __int__ = protocols.as_bool, protocols.as_float, protocols.as_int
    __index__, __format__, __reduce__ = protocols.as_index, protocols.formatted, protocols.pickled
    __len__, __iter__, __contains__ = protocols.length, protocols.rows, protocols.contains
    __array__ = protocols.as_array
    __array_priority__ = 1000  # so that `array * tensor` is ours to compute
    __dlpack__, __dlpack_device__ = protocols.dlpack, protocols.dlpack_device


Handle._concrete = Tensor

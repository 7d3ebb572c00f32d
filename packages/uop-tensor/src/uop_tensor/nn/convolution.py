"""Convolutions and their transposes, over one to three axes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, ParamSpec

from uop_tensor.nn.layers import check_sizes, filled
from uop_tensor.nn.weights import Weight
from uop_tensor.ops.habits import check_conv_order
from uop_tensor.tensor import Tensor

P = ParamSpec("P")
Size = int | Sequence[int]


class _Windowed:
    """What convolutions and their transposes share."""

    _rank: ClassVar[int]
    weight, bias = Weight[Tensor](), Weight[Tensor | None]()

    def _window(self, c_in: int, c_out: int, k: Size, groups: int) -> tuple[int, ...]:
        """The kernel's size along each axis, once all sizes are checked."""
        window = tuple(k) if isinstance(k, Sequence) else (k,) * self._rank
        name = type(self).__name__
        if len(window) != self._rank:
            raise ValueError(f"{name}: k is one size or {self._rank} of them; got {k}")
        check_sizes(self, c_in=c_in, c_out=c_out, k=min(window), groups=groups)
        if c_in % groups or c_out % groups:
            raise ValueError(f"{name}: {groups} groups must divide {c_in} and {c_out} channels")
        return window


def _checking_the_order(init: Callable[P, None]) -> Callable[P, None]:
    """A constructor that says if its padding and stride seem to come in PyTorch's order."""
    before_padding = list(inspect.signature(init).parameters).index("padding")

    @functools.wraps(init)
    def checked(*args: P.args, **named: P.kwargs) -> None:
        if (by_position := args[before_padding:]) and "stride" not in named:
            k, dilation = args[before_padding - 1], named.get("dilation", 1)
            check_conv_order(type(args[0]).__name__, k, dilation, by_position)
        init(*args, **named)

    return checked


class _Conv(_Windowed):
    @_checking_the_order
    def __init__(
        self,
        c_in: int,
        c_out: int,
        k: Size = 0,
        padding: Any = 0,
        stride: Any = 1,
        *,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        kernel_size: Size | None = None,
    ) -> None:
        window = self._window(c_in, c_out, k if kernel_size is None else kernel_size, groups)
        self.weight = Tensor.kaiming(c_out, c_in // groups, *window)
        self.bias = filled(c_out, 0) if bias else None
        self.padding, self.stride, self.dilation, self.groups = padding, stride, dilation, groups

    def __call__(self, x: Tensor) -> Tensor:
        return (x.conv1d, x.conv2d, x.conv3d)[self._rank - 1](
            self.weight,
            self.bias,
            padding=self.padding,
            stride=self.stride,
            dilation=self.dilation,
            groups=self.groups,
        )


class Conv1d(_Conv):
    """As `Conv2d`, from `(n, c_in, length)`; `weight` is `(c_out, c_in / groups, k)`."""

    _rank = 1


class Conv2d(_Conv):
    """Cross-correlation, from `(n, c_in, h, w)` to `(n, c_out, h', w')`.

    `weight` is `(c_out, c_in / groups, k, k)`, uniform in ±1/√(inputs of one output). `bias` is
    zero. `k`, `padding`, `stride` and `dilation` are each a number or a pair.
    """

    _rank = 2


class Conv3d(_Conv):
    """As `Conv2d`, from `(n, c_in, d, h, w)`; `weight` is `(c_out, c_in / groups, k, k, k)`.

    The settings go by keyword, so that neither `Conv2d`'s order nor PyTorch's passes for the other.
    """

    _rank = 3

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        *,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        settings: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
        super().__init__(
            in_channels, out_channels, kernel_size, groups=groups, bias=bias, **settings
        )


class _ConvTranspose(_Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
    ) -> None:
        window = self._window(in_channels, out_channels, kernel_size, groups)
        self.weight = Tensor.kaiming(in_channels, out_channels // groups, *window)
        self.bias = filled(out_channels, 0) if bias else None
        self.stride, self.padding, self.output_padding = stride, padding, output_padding
        self.dilation, self.groups = dilation, groups

    def __call__(self, x: Tensor) -> Tensor:
        return (x.conv_transpose1d, x.conv_transpose2d, x.conv_transpose3d)[self._rank - 1](
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            output_padding=self.output_padding,
            dilation=self.dilation,
            groups=self.groups,
        )


class ConvTranspose1d(_ConvTranspose):
    """As `ConvTranspose2d`, from `(n, in_channels, length)`."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """The transpose of a `Conv2d`, with PyTorch's arguments in PyTorch's order: stride first.

    A side of `n` becomes `(n - 1) stride - 2 padding + dilation (k - 1) + output_padding + 1`.
    `weight` is `(in_channels, out_channels / groups, k, k)`, uniform in ±1/√(the size of its last
    three axes). `bias` is zero.
    """

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """As `ConvTranspose2d`, from `(n, in_channels, d, h, w)`."""

    _rank = 3

"""Gradients as values, with `grad`, and gradients of the user's own, with `Function`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from uop_tensor.engine.backward import gradients, has_live_history
from uop_tensor.engine.custom import with_backward
from uop_tensor.engine.handle import expect_tensor, stand_in, state, value_of
from uop_tensor.engine.jit.trees import map_leaves
from uop_tensor.engine.modes import no_grad
from uop_tensor.errors import GradientError, JitError
from uop_tensor.tensor import Tensor

Tensors = Tensor | Sequence[Tensor]


@overload
def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
) -> tuple[Any, ...]: ...


@overload
def grad(
    outputs: Callable[..., Any], *, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Any: ...


def grad(
    outputs: Any,
    inputs: Any = None,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
) -> Any:
    """The gradient of `outputs` for each of `inputs`, in a tuple. No `.grad` changes.

    An output that is not a scalar needs its own gradient, in `grad_outputs`. With `create_graph`,
    the results can be differentiated. With `allow_unused`, an input that plays no part gets None.

    `grad(f)`, of a function, is the function that gives f's gradient for the arguments `argnums`.
    Each may be a list or a dict of tensors. With `has_aux`, f's second result is passed on.
    """
    if callable(outputs):
        return _derivative(outputs, argnums if inputs is None else inputs, has_aux)
    ys, xs = _listed(outputs), _listed(inputs)
    seeds = [None] * len(ys) if grad_outputs is None else _listed(grad_outputs)
    if len(seeds) != len(ys):
        raise GradientError(f"grad: there are {len(ys)} outputs, but {len(seeds)} grad_outputs")
    found = {id(x.tensor): x for x in gradients(ys, seeds, xs)}
    results = []
    for k, x in enumerate(xs):
        _, slope, used = found[id(stand_in(x))]
        if not (used or allow_unused):
            raise GradientError(f"grad: input {k} plays no part; pass allow_unused=True for None")
        results.append(None if not used else slope if create_graph else slope.detach())
    return tuple(results)


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if tensors is None or isinstance(tensors, Tensor) else list(tensors)


def _derivative(function: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool) -> Any:
    chosen = [argnums] if isinstance(argnums, int) else argnums

    @functools.wraps(function)
    def derivative(*args: Any, **named: Any) -> Any:
        given, outside, xs = list(args), state.no_grad, list[Tensor]()

        def own(x: Tensor) -> Tensor:
            """A tensor of its own, so that other uses of the argument do not count."""
            expect_tensor(x, "grad: an argument to differentiate by")
            xs.append(x.clone() if _is_live(x) else x.detach().requires_grad_())
            return xs[-1]

        try:
            state.no_grad = []
            for k in chosen:
                given[k] = map_leaves(args[k], own)
            result = function(*given, **named)
        finally:
            state.no_grad = outside
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("grad: with has_aux, the function must return a pair (loss, aux)")
        y = result[0] if has_aux else result
        if expect_tensor(y, "grad: the function's result").requires_grad:
            slopes = [found.gradient for found in gradients([y], [None], xs)]
        else:
            slopes = [x.zeros_like() for x in xs]
        for x in xs:  # so that only the caller's parameters give the slopes a history
            x.requires_grad = False
        in_order = map(_without_dead_history, slopes)
        found = tuple(map_leaves(given[k], lambda _: next(in_order)) for k in chosen)
        answer = found[0] if isinstance(argnums, int) else found
        return (answer, map_leaves(result[1], _without_dead_history)) if has_aux else answer

    return derivative


def _without_dead_history(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) and not _is_live(x) else x


def _is_live(x: Tensor) -> bool:
    return has_live_history(value_of(x))


class FunctionContext:
    """What `forward` leaves for `backward`. It takes any other attribute too."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self._constant: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._constant = outputs


class Function:
    """An operation with a gradient of your own. Define two static methods, and call `apply`.

    `forward(ctx, *args)` gives a tensor, or a tuple. `backward(ctx, *gradients)` takes a gradient
    for each result, and gives one, or None, for each argument. It is traced within `apply`, so it
    computes with tensor operations and cannot read a gradient's numbers.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """`forward(ctx, *args)`, with `backward` for its gradient."""
        needs = tuple(isinstance(x, Tensor) and x.requires_grad and not state.no_grad for x in args)
        ctx = FunctionContext(needs)
        with no_grad():
            if setup_context := getattr(cls, "setup_context", None):  # PyTorch's newer form
                setup_context(ctx, args, result := cls.forward(*args))
            else:
                result = cls.forward(ctx, *args)
        given = list(result) if isinstance(result, tuple) else [result]
        outputs = [y.detach() if isinstance(y, Tensor) else y for y in given]
        floats = [k for k, y in enumerate(given) if isinstance(y, Tensor) and y.dtype.is_float]
        varying = [k for k in floats if all(given[k] is not y for y in ctx._constant)]
        parts = [outputs[k] for k in varying]

        def backward(gradient: Tensor, whole: Tensor) -> list[Tensor]:
            # A saved result gets its history, so that a second derivative passes through it.
            results = {
                id(given[k]): y for k, y in zip(varying, _unpacked(whole, parts), strict=True)
            }
            results |= {id(x): x for x in args}
            ctx.saved_tensors = tuple(results.get(id(x), x) for x in ctx.saved_tensors)
            arrived = [y.zeros_like() if isinstance(y, Tensor) else None for y in outputs]
            for k, part in zip(varying, _unpacked(gradient, parts), strict=True):
                arrived[k] = part
            return _shares(cls, ctx, args, arrived)

        if any(needs) and varying:
            inputs = [x for x, needed in zip(args, needs, strict=True) if needed]
            whole = with_backward(_packed(parts), inputs, backward)
            for k, part in zip(varying, _unpacked(whole, parts), strict=True):
                outputs[k] = part
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _packed(parts: list[Tensor]) -> Tensor:
    """Several results as one vector, since `backward` must see all their gradients at once."""
    return parts[0] if len(parts) == 1 else Tensor.cat([y.flatten() for y in parts])


def _unpacked(whole: Tensor, parts: list[Tensor]) -> list[Tensor]:
    if len(parts) == 1:
        return [whole]
    pieces = zip(whole.split([y.numel() for y in parts]), parts, strict=True)
    return [piece.reshape(y.shape).cast(y.dtype) for piece, y in pieces]


def _shares(
    function: type[Function], ctx: FunctionContext, args: Sequence[Any], arrived: Sequence[Any]
) -> list[Tensor]:
    """What the user's `backward` gives the arguments that need a gradient, in their own types."""
    name = f"{function.__name__}.backward"
    try:
        given = function.backward(ctx, *arrived)
    except JitError as error:
        raise GradientError(f"{name} is traced, so it cannot read a gradient's numbers") from error
    given = given if isinstance(given, tuple | list) else (given,)
    if len(given) < len(args) or any(extra is not None for extra in given[len(args) :]):
        raise GradientError(f"{name} must give {len(args)} gradients, or Nones, not {len(given)}")
    shares = []
    for x, share, needed in zip(args, given, ctx.needs_input_grad, strict=False):
        if needed:
            share = x.zeros_like() if share is None else expect_tensor(share, f"a result of {name}")
            shares.append(_summed_to(name, share, x).cast(x.dtype))
    return shares


def _summed_to(name: str, share: Tensor, x: Tensor) -> Tensor:
    """The gradient of an argument that was broadcast is summed over the axes that grew."""
    shape = (1,) * (share.ndim - x.ndim) + x.shape
    grown = tuple(k for k, n in enumerate(share.shape) if shape[k] != n)
    if share.ndim < x.ndim or any(shape[k] != 1 for k in grown):
        raise GradientError(f"{name} gave a gradient of shape {share.shape} for one of {x.shape}")
    return (share.sum(grown) if grown else share).reshape(x.shape)

"""Recurrent layers, with PyTorch's arguments, and the names and layouts of its weights.

The inputs of all the steps are multiplied by `weight_ih` at once. Only the rest is in the `scan`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

from uop_ir import Hazard, Op, UOp, dtypes
from uop_tensor.engine.record import apply, number
from uop_tensor.nn.layers import check_probability, check_sizes
from uop_tensor.scanning import scan
from uop_tensor.tensor import Tensor

State = tuple[Tensor, ...]  # h, and for an LSTM also c


class _Recurrence:
    """The weights, and the equations of one step. A `suffix` names a layer and a direction."""

    gates: ClassVar[int]  # how many blocks of `hidden_size` rows a weight has
    proj_size = 0

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        check_sizes(self, input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bool(bias)

    def _step(self, x: Tensor, state: State, suffix: str) -> State:
        """The next state. `x` is what `_projected` made of the step's input."""
        raise NotImplementedError

    @property
    def _state_sizes(self) -> tuple[int, ...]:
        return (self.hidden_size,)

    def _add_weights(self, n_in: int, suffix: str) -> None:
        rows, bound = self.gates * self.hidden_size, self.hidden_size**-0.5
        shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, n_in)}
        shapes["weight_hh"] = (rows, self._state_sizes[0])
        shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}
        shapes |= {"weight_hr": (self.proj_size, self.hidden_size)} if self.proj_size else {}
        for name, shape in shapes.items():
            weight = Tensor.uniform(*shape, low=-bound, high=bound, requires_grad=True)
            setattr(self, name + suffix, weight)

    def _weight(self, name: str, suffix: str) -> Tensor:
        weight: Tensor = getattr(self, name + suffix)
        return weight

    def _projected(self, x: Tensor, suffix: str) -> Tensor:
        """All that the gates take from the input and the biases."""
        x = x @ self._weight("weight_ih", suffix).T
        if not self.bias:
            return x
        return x + (self._weight("bias_ih", suffix) + self._weight("bias_hh", suffix))

    def _check_input(self, x: Tensor, ranks: tuple[int, int]) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"{type(self).__name__}: expected a Tensor, not {type(x).__name__}")
        if x.ndim not in ranks or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__}: expected {ranks[0]} or {ranks[1]} axes, the last of size "
                f"{self.input_size}; got {x.shape}"
            )

    def _first_state(self, hx: Any, leading: tuple[int, ...]) -> tuple[Tensor | None, ...]:
        """The user's state as a tuple, checked to have these leading axes. None is for zeros."""
        shapes = [(*leading, size) for size in self._state_sizes]
        if hx is None:
            return (None,) * len(shapes)
        state = tuple(hx) if isinstance(hx, tuple | list) and len(shapes) > 1 else (hx,)
        found = [x.shape if isinstance(x, Tensor) else type(x).__name__ for x in state]
        if found != shapes:
            expected, given = (" and ".join(map(str, each)) for each in (shapes, found))
            raise ValueError(f"{type(self).__name__}: expected a state of {expected}; got {given}")
        return state

    def _filled(self, state: Sequence[Tensor | None], x: Tensor, batch: tuple[int, ...]) -> State:
        """The state in the dtype of the projected input `x`, with zeros for None."""
        return tuple(
            Tensor.zeros(*batch, size, dtype=x.dtype) if given is None else given.cast(x.dtype)
            for given, size in zip(state, self._state_sizes, strict=True)
        )


class _Elman(_Recurrence):
    gates = 1
    nonlinearity: str

    def _set_nonlinearity(self, name: str) -> None:
        if name not in ("tanh", "relu"):
            raise ValueError(f"{type(self).__name__}: nonlinearity is tanh or relu; got {name!r}")
        self.nonlinearity = name

    def _step(self, x: Tensor, state: State, suffix: str) -> State:
        total = x + state[0] @ self._weight("weight_hh", suffix).T
        return (total.tanh() if self.nonlinearity == "tanh" else total.relu(),)


class _LongShort(_Recurrence):
    gates = 4

    @property
    def _state_sizes(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    def _step(self, x: Tensor, state: State, suffix: str) -> State:
        h, c = state
        i, f, g, o = (x + h @ self._weight("weight_hh", suffix).T).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h @ self._weight("weight_hr", suffix).T if self.proj_size else h, c


class _Gated(_Recurrence):
    gates = 3

    def _projected(self, x: Tensor, suffix: str) -> Tensor:
        bias = self._weight("bias_ih", suffix) if self.bias else None
        return x.linear(self._weight("weight_ih", suffix).T, bias)

    def _step(self, x: Tensor, state: State, suffix: str) -> State:
        (h,), bias = state, self._weight("bias_hh", suffix) if self.bias else None
        x_r, x_z, x_n = x.chunk(3, -1)
        h_r, h_z, h_n = h.linear(self._weight("weight_hh", suffix).T, bias).chunk(3, -1)
        new = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
        return (new + (x_z + h_z).sigmoid() * (h - new),)


class _Layers(_Recurrence):
    """Layers of a recurrence, each over a whole sequence, in one direction or both."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        check_sizes(self, num_layers=num_layers)
        check_probability(self, dropout)
        self.num_layers, self.batch_first = num_layers, batch_first
        self.dropout, self.bidirectional = dropout, bidirectional
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            for suffix in suffixes:
                n_in = len(suffixes) * self._state_sizes[0] if layer else input_size
                self._add_weights(n_in, suffix)

    def __call__(
        self, x: Tensor, hx: Any = None, *, lengths: Tensor | Sequence[int] | None = None
    ) -> tuple[Tensor, Any]:
        """The last layer's h in every step, and the final state of each layer and direction.

        `x` is `(steps, batch, input_size)`, or `(batch, steps, input_size)` with `batch_first`, or
        `(steps, input_size)`. With `lengths`, each sequence of the batch ends after that many
        steps: its later outputs are zeros, and its final state is the one that it had then.
        """
        self._check_input(x, (2, 3))
        swaps = self.batch_first and x.ndim == 3
        x = x.transpose(0, 1) if swaps else x
        first = self._first_state(hx, (self.num_layers * (1 + self.bidirectional), *x.shape[1:-1]))
        running = None if lengths is None else self._running(lengths, x)
        finals, places = [], itertools.count()
        for layer in range(self.num_layers):
            x = x.dropout(self.dropout) if layer and self.dropout else x
            outputs = []
            for suffix, k in zip(self._suffixes(layer), places, strict=False):
                state = [None if given is None else given[k] for given in first]
                final, output = self._run(x, state, running, suffix)
                finals.append(final)
                outputs.append(output)
            x = Tensor.cat(outputs, -1) if self.bidirectional else outputs[0]
        last = tuple(map(Tensor.stack, zip(*finals, strict=True)))
        return x.transpose(0, 1) if swaps else x, last if len(last) > 1 else last[0]

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _running(self, lengths: Tensor | Sequence[int], x: Tensor) -> Tensor:
        """Whether each step is part of its sequence, with a last axis of size 1."""
        ends = lengths if isinstance(lengths, Tensor) else Tensor(lengths)
        if ends.shape != x.shape[1:-1] or not ends.dtype.is_int:
            raise ValueError(
                f"{type(self).__name__}: expected integer lengths of shape {x.shape[1:-1]}; "
                f"got {ends.dtype} of shape {ends.shape}"
            )
        steps = Tensor.arange(x.shape[0]).reshape(x.shape[0], *[1] * (x.ndim - 1))
        return steps < _checked(ends, x.shape[0]).unsqueeze(-1)

    def _run(
        self, x: Tensor, first: Sequence[Tensor | None], running: Tensor | None, suffix: str
    ) -> tuple[State, Tensor]:
        def step(state: State, given: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
            row, runs = given
            new = self._step(row, state, suffix)
            if runs is not None:
                new = tuple(runs.where(a, b) for a, b in zip(new, state, strict=True))
            return new, new[0]

        # Padding may hold anything, and a NaN there would spoil the gradient of the weights.
        rows = self._projected(x if running is None else running.where(x, 0), suffix)
        start = self._filled(first, rows, x.shape[1:-1])
        final, output = scan(step, start, (rows, running), reverse=suffix.endswith("reverse"))
        return final, output if running is None else running.where(output, 0)


def _checked(lengths: Tensor, steps: int) -> Tensor:
    return apply(_within_sequence, (lengths, number(steps, dtypes.i64)))


def _within_sequence(lengths: UOp, steps: UOp) -> UOp:
    lengths = lengths.cast(dtypes.i64)
    fits = lengths.lt(0).apply(Op.OR, steps.expand(lengths.shape).lt(lengths)) ^ True
    hazard = Hazard("value", "a length is negative, or more than the number of steps")
    return UOp(Op.GUARD, (lengths, fits), hazard)


class _Cell(_Recurrence):
    """One step of a recurrence, for a loop of your own."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights(input_size, "")

    def __call__(self, x: Tensor, hx: Any = None) -> Any:
        """The next state, for `x` of shape `(batch, input_size)` or `(input_size,)`."""
        self._check_input(x, (1, 2))
        row = self._projected(x, "")
        state = self._filled(self._first_state(hx, x.shape[:-1]), row, x.shape[:-1])
        new = self._step(row, state, "")
        return new if len(new) > 1 else new[0]


class RNN(_Elman, _Layers):
    """`h = tanh(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)`, or with relu.

    Layer k has `weight_ih_lk` and so on, and for the other direction `weight_ih_lk_reverse`. All
    start uniform in ±1/√hidden_size. `dropout` applies between the layers.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        options = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, *options)


class LSTM(_LongShort, _Layers):
    """Like `RNN`, with the state `(h, c)`. The sum is cut into the gates i, f, g and o:

        c = sigmoid(f) * c + sigmoid(i) * tanh(g)        h = sigmoid(o) * tanh(c)

    With a `proj_size`, h is then multiplied by `weight_hr.T`, and has that size.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        if proj_size and not 0 < proj_size < hidden_size:
            raise ValueError(f"LSTM: proj_size must be from 0 to hidden_size - 1; got {proj_size}")
        self.proj_size = proj_size
        options = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, *options)


class GRU(_Gated, _Layers):
    """Like `RNN`. The input's term and the state's are each cut into the parts r, z and n:

    n = tanh(x_n + sigmoid(x_r + h_r) * h_n)        h = n + sigmoid(x_z + h_z) * (h - n)
    """


class RNNCell(_Elman, _Cell):
    """One step of `RNN`. Its weights are `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh"
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias)


class LSTMCell(_LongShort, _Cell):
    """One step of `LSTM`: `h, c = cell(x, (h, c))`."""


class GRUCell(_Gated, _Cell):
    """One step of `GRU`: `h = cell(x, h)`."""

"""Tell the compiler which 8-bit weights use only half of their range.

Quantisers have an option for this, `reduce_range`, since AVX2 can multiply four pairs of such bytes
at once without saturating. The compiler goes by intervals, so we clip those weights, which changes
none of their numbers. A weight can be assigned to, so that is checked before each call.
"""

from collections.abc import Mapping

from uop_ir import dtypes
from uop_onnx.values import MOST_FOLDED
from uop_tensor import JitError, Tensor, jit

HALF_RANGE = 64

Weights = Mapping[str, Tensor]


class HalfRanges:
    def __init__(self, weights: Weights) -> None:
        names = [k for k, x in weights.items() if x.dtype is dtypes.i8 and x.numel() > MOST_FOLDED]
        # `jit` keeps what is computed from weights alone, until one of them changes.
        self._fit = jit(lambda: Tensor.stack([_largest(weights[k]) for k in names]) <= HALF_RANGE)
        self._names = names

    def names(self) -> tuple[str, ...]:
        """Those that are within the half now. A caller's `jit` or `export` can count on none."""
        try:
            fit = self._fit().tolist() if self._names else []
        except JitError:
            return ()
        return tuple(name for name, fits in zip(self._names, fit, strict=True) if fits)


def clipped(weights: Weights, names: tuple[str, ...]) -> Weights:
    small = {name: weights[name].maximum(-HALF_RANGE).minimum(HALF_RANGE) for name in names}
    return {**weights, **small}


def _largest(x: Tensor) -> Tensor:
    return x.amax().float().maximum(-x.amin().float())

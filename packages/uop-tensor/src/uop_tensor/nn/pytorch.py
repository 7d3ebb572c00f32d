"""PyTorch's weights in our layers. Names and layouts agree, but for `Linear`'s weight."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from uop_tensor.nn.state import Unmatched, as_array, check_is_dict, linear_weights, load_state_dict
from uop_tensor.nn.walk import walk

_WRAPPERS = ("module.", "_orig_mod.")  # what DataParallel and torch.compile put before each name


def load_torch_state_dict(obj: object, d: Mapping[str, Any], *, strict: bool = True) -> Unmatched:
    """`load_state_dict` for the state dict of a PyTorch model with the same attributes.

    The weight of each `Linear` is transposed. `d` may hold PyTorch's tensors, arrays, or what
    `load` reads from a file of PyTorch's.
    """
    check_is_dict(d)
    ours = {name for name, _ in walk(obj)}
    values = dict(d)
    while values and ours.isdisjoint(values) and all(name.startswith(_WRAPPERS) for name in values):
        values = {name.partition(".")[2]: value for name, value in values.items()}
    for name in linear_weights(obj).keys() & values.keys():
        values[name] = as_array(values[name]).T
    return load_state_dict(obj, values, strict=strict)

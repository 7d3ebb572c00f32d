"""What the verbs share: a model, and inputs for it from files or from a seeded generator."""

from __future__ import annotations

import argparse
import functools
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from uop_ir import UopError
from uop_onnx.errors import InputError
from uop_onnx.files import data_files
from uop_onnx.graph import Port
from uop_onnx.model import Model, load
from uop_onnx.values import Array
from uop_tensor import Tensor, no_grad

Arrays = dict[str, Array]


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx")
    files = "FILE.npz with arrays by name, NAME=FILE.npy, or FILE.npy for the next input"
    add("files", nargs="*", metavar="INPUT", help=f"{files}; an input with no file is random")
    add("-i", "--input", action="append", default=[], help="the same, as a flag")
    sizes = "a named size of the random inputs (default: 1), or an input's shape, as in x=1,3,64"
    add("--size", action="append", default=[], metavar="NAME=N", help=sizes)
    parser.set_defaults(vary=[])  # only `export` has this flag
    add("--seed", type=int, default=0, help="of the random inputs and ops (default: 0)")


def on_model(
    verb: Callable[[Model, Arrays, argparse.Namespace], int],
) -> Callable[[argparse.Namespace], int]:
    """Make a verb load its model and its inputs, and answer a fault with a message."""

    @functools.wraps(verb)
    def run(args: argparse.Namespace) -> int:
        if args.seed < 0:
            raise UopError(f"--seed is {args.seed}; it must be 0 or more")
        model = load(args.model)
        inputs = _from_files(model, [*args.files, *args.input])
        largest = {name: values[-1] for name, values in args.vary}
        inputs |= _random(model, inputs, args.size, largest, np.random.default_rng(args.seed))
        Tensor.manual_seed(args.seed)
        try:
            with no_grad():
                return verb(model, inputs, args)
        except (IndexError, ZeroDivisionError) as fault:
            raise UopError(f"{args.model}: fault: {fault}") from None

    return run


def outputs_of(model: Model, inputs: Arrays) -> Arrays:
    results = model(inputs)
    tensors = [results] if isinstance(results, Tensor) else results
    return {port.name: x.numpy() for port, x in zip(model.outputs, tensors, strict=True)}


def _from_files(model: Model, words: list[str]) -> Arrays:
    inputs: Arrays = {}
    for word in words:
        name, path = _name_and_path(word)
        free = [port.name for port in model.inputs if port.name not in inputs]
        if isinstance(found := _read(path), np.ndarray):
            found = {name or "arr_0": found}
        elif name:
            raise InputError(f"{path} names its own arrays; leave out {name}=")
        # These are the names that `np.savez` gives to arrays that have none.
        if [*found] == [f"arr_{k}" for k in range(len(found))] and not found.keys() <= {*free}:
            if len(found) > len(free):
                raise InputError(f"the model has no input left for {path}")
            found = dict(zip(free, found.values(), strict=False))
        if twice := inputs.keys() & found.keys():
            raise InputError(f"the input {min(twice)!r} is given twice")
        inputs |= found
    return inputs


def _name_and_path(word: str) -> tuple[str, str]:
    name, path = word.split("=", 1) if "=" in word and not Path(word).exists() else ("", word)
    return name, path


def check_unread(targets: Iterable[Path], args: argparse.Namespace) -> None:
    """Refuse to write over the model, its external data, or a file of inputs."""
    if not (existing := [path for path in targets if path.exists()]):
        return
    inputs = [Path(_name_and_path(word)[1]) for word in [*args.files, *args.input]]
    for source in [args.model, *inputs, *data_files(args.model)]:
        if source.exists() and any(map(source.samefile, existing)):
            raise UopError(f"the output would replace {source}; choose another with -o")


def _read(path: str) -> Array | Arrays:
    with open(path, "rb") as file:
        try:
            found: Any = np.load(file, allow_pickle=False)
            return found if isinstance(found, np.ndarray) else dict(found)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise InputError(f"{path} is not a whole .npy or .npz file of numbers") from None


def _random(
    model: Model, given: Arrays, words: list[str], usual: dict[str, int], rng: np.random.Generator
) -> Arrays:
    """Floats are standard normal. Others are 0 or 1, which suits token ids and masks alike."""
    sizes: dict[Any, tuple[int, ...]] = {}
    asked = dict(_size(word, model) for word in words)
    shapes = asked | {name: x.shape for name, x in given.items()}
    for port in (port for port in model.inputs if port.name in shapes):
        pairs = zip(port.shape or (), shapes[port.name], strict=False)
        sizes |= {name: (n,) for name, n in pairs if isinstance(name, str)}
        sizes[port.name] = shapes[port.name]
    for name, size in asked.items():
        if sizes.setdefault(name, size) != size:
            found = ",".join(map(str, sizes[name]))
            raise InputError(f"--size does not fit the inputs, which have {name}={found}")
    sizes = {name: (n,) for name, n in usual.items()} | sizes

    def draw(port: Port) -> Array:
        if port.shape is None and port.name not in sizes:
            raise InputError(f"the model has no shape for {port.name!r}; give one with --size")
        declared = [n if isinstance(n, int) else sizes.get(n, (1,))[0] for n in port.shape or ()]
        shape, dtype = sizes.get(port.name, declared), port.dtype
        assert dtype is not None
        try:
            drawn = rng.standard_normal(shape) if dtype.is_float else rng.integers(0, 2, shape)
        except ValueError:
            raise InputError(f"a random {port.name!r} of shape {shape} is too large") from None
        return np.asarray(drawn).astype(dtype.numpy)

    return {port.name: draw(port) for port in model.inputs if port.name not in given}


def _size(word: str, model: Model) -> tuple[str, tuple[int, ...]]:
    name, _, numbers = word.rpartition("=")
    is_input = any(port.name == name for port in model.inputs)
    if not all(map(str.isdecimal, numbers.split(",") if is_input else [numbers])):
        raise InputError(f"--size takes NAME=N, or INPUT=N,N,..., not {word!r}")
    if not is_input and not any(name in (port.shape or ()) for port in model.inputs):
        takes = "; ".join(map(str, model.inputs))
        raise InputError(f"the model has no size or input {name!r}; it takes {takes}")
    return name, tuple(map(int, numbers.split(",")))

"""Run an ONNX model, and print or save its outputs.

examples:
    uop run model.onnx --size batch=4
    uop run model.onnx inputs.npz -o outputs.npz
    uop run model.onnx input_ids=ids.npy attention_mask=mask.npy
"""

from __future__ import annotations

import argparse
import zipfile
from pathlib import Path

import numpy as np

import uop_ir
from uop_ir import UopError
from uop_onnx.graph import Port
from uop_onnx.model import Model
from uop_onnx.values import Array, dtype_of
from uop_onnx.verbs.common import Arrays, add_model_arguments, check_unread, on_model, outputs_of

_MOST_PRINTED = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    saving = "save the outputs: an .npz by name, or an .npy if there is just one"
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=saving)


@on_model
def run(model: Model, inputs: Arrays, args: argparse.Namespace) -> int:
    suffixes = (".npz", ".npy") if len(model.outputs) == 1 else (".npz",)
    if args.output and args.output.suffix not in suffixes:
        raise UopError(
            f"-o is {args.output}; for this model it must end in {' or '.join(suffixes)}"
        )
    if args.output:
        check_unread([args.output], args)
        args.output.parent.mkdir(parents=True, exist_ok=True)
    outputs = outputs_of(model, inputs)
    for role, arrays in (("input", inputs), ("output", outputs)):
        for name, x in arrays.items():
            print(f"{role:<6} {_summary(name, x)}")
    if args.output:
        _save(outputs, args.output)
    return 0


def _summary(name: str, x: Array) -> str:
    x = x.astype(x.dtype.newbyteorder("="), copy=False)
    first = [f"{n:g}" if isinstance(n, float) else str(n) for n in x.flat[:_MOST_PRINTED].tolist()]
    return f"{Port(name, dtype_of(x), x.shape)} = {' '.join(first)}{' ...' * (x.size > len(first))}"


def _save(outputs: Arrays, path: Path) -> None:
    """NumPy's files have no bf16, so that is widened. `savez` would refuse the name "file"."""
    arrays = {k: x.astype(np.float32) if x.dtype.kind == "V" else x for k, x in outputs.items()}
    with uop_ir.replacing([path]) as (draft,), draft.open("wb") as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(arrays.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, x in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, x)

"""Write an ONNX model as C that needs no library, with a demo that checks its results.

The inputs fix each size that --vary does not name. They are saved with the outputs that uop
computes for them here, and the demo exits with 1 if its own differ.

examples:
    uop export model.onnx -o out && cd out && cc -O2 *.c -lm && ./a.out
    uop export model.onnx inputs.npz -o out --target neon --embed
    uop export model.onnx -o out --vary batch=4 --vary length=16:128:16
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import uop_ir
from uop_ir import UopError
from uop_onnx.graph import Graph
from uop_onnx.model import Model, graph_of
from uop_onnx.verbs.common import Arrays, add_model_arguments, check_unread, on_model, outputs_of
from uop_tensor import JitError, Size, Tensor, export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write into")
    sizes = "make a named size an argument in C, from 1 to N, or NAME=FIRST:LAST[:STEP]"
    add("--vary", action="append", default=[], type=_range, metavar="NAME=N", help=sizes)
    add("--name", default="model", help="of the files, and the start of each C name")
    exact = "exact has the same bits on any machine, and is the default for a quantised model"
    add("--numerics", choices=("fast", "exact"), help=exact)
    add("--target", default="c11", help="c11 (the default), sse2, neon, avx2, avx512 or native")
    add("--threads", type=int, default=1, metavar="N", help="more than 1 needs POSIX threads")
    add("--embed", action="store_true", help="compile the weights in")


@on_model
def run(model: Model, inputs: Arrays, args: argparse.Namespace) -> int:
    sizes = {name: _declared(name, values, model) for name, values in args.vary}
    if len(inputs) > len(model.inputs):
        raise UopError("export takes no value for an input that the model stores one for")
    kinds = ("h", "c", "weights", "inputs", "outputs")
    check_unread([args.output / f"{args.name}.{kind}" for kind in kinds], args)
    numerics: Any = args.numerics or ("exact" if _rounds(graph_of(model)) else None)
    with uop_ir.options(numerics=numerics):
        expected = outputs_of(model, inputs)
    Tensor.manual_seed(args.seed)  # so that C draws the same numbers
    try:
        files = export(
            model,
            *(Tensor(inputs[port.name], port.dtype) for port in model.inputs),
            path=args.output,
            name=args.name,
            numerics=numerics,
            target=args.target,
            threads=args.threads,
            embed=args.embed,
            sizes=sizes or None,
            expected=[expected[port.name] for port in model.outputs],
        )
    except JitError as error:
        raise UopError(f"{args.model} cannot be exported: {error}") from None
    print(f"wrote {', '.join(file.name for file in files)} in {args.output}")
    march = " -march=native" * (args.target in ("avx2", "avx512", "native"))
    print(f"build there with: cc -O2{march} *.c -lm{' -pthread' * (args.threads > 1)}")
    return 0


def _range(word: str) -> tuple[str, range]:
    name, _, text = word.rpartition("=")
    parts = text.split(":") if ":" in text else ["1", text]
    if name and len(parts) <= 3 and all(map(str.isdecimal, parts)):
        first, last, step, *_ = map(int, [*parts, "1"])
        if first <= last < 2**31 and step:
            return name, range(first, last + 1, step)
    raise argparse.ArgumentTypeError(f"expected NAME=N or NAME=FIRST:LAST[:STEP], not {word!r}")


def _declared(name: str, values: range, model: Model) -> Size:
    shapes = enumerate(port.shape or () for port in model.inputs)
    axes = [(k, axis) for k, shape in shapes for axis, size in enumerate(shape) if size == name]
    if not axes:
        takes = "; ".join(map(str, model.inputs))
        raise UopError(f"the model has no size {name!r}; it takes {takes}")
    return Size(values, *axes)


def _rounds(graph: Graph) -> bool:
    """Whether it quantises. A last bit may then move a whole step, and later layers spread that."""
    steps = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")
    return any(node.op.name in steps or any(map(_rounds, node.graphs)) for node in graph.nodes)

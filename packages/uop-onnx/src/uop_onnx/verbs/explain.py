"""Run an ONNX model, and write a web page of what the compiler did with it.

example:
    uop explain model.onnx -o model.html
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import uop_ir
from uop_onnx.model import Model
from uop_onnx.verbs.common import Arrays, add_model_arguments, check_unread, on_model, outputs_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    page = "the page (default: the model's name with .html, here)"
    parser.add_argument("-o", "--output", type=Path, metavar="PAGE", help=page)


@on_model
def run(model: Model, inputs: Arrays, args: argparse.Namespace) -> int:
    page = args.output or Path(f"{args.model.stem}.html")
    check_unread([page], args)
    with uop_ir.explain(page, title=args.model.name):
        outputs_of(model, inputs)
    print(f"wrote {page}", file=sys.stderr)
    return 0

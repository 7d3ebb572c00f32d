"""Show which stages are in use, and which others are installed.

A stage is chosen by its variable, which holds a registered name or module:attribute. Each one in
use is loaded, and the exit status is 1 if one that you chose cannot be.

examples:
    uop stages
    UOP_RENDERER=my_lab:render uop stages
"""

from __future__ import annotations

import argparse

from uop_ir.errors import UopError
from uop_ir.swap.config import KINDS, settings
from uop_ir.swap.registry import MissingStageError, offered, stage, stage_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", choices=KINDS, help="show only this kind of stage")


def run(args: argparse.Namespace) -> int:
    now, status = settings(), 0
    for kind in [args.kind] if args.kind else KINDS:
        print(f"{kind} (UOP_{kind.upper()})")
        names, in_use, problem = offered(kind), None, None
        try:
            in_use = stage_name(kind)
            stage(kind)
        except UopError as error:
            problem = error
            status = status if isinstance(error, MissingStageError) else 1
        if in_use is not None and in_use not in names.values():
            names["(unregistered)"] = in_use
        for name, spec in names.items():
            print(f"  {'*' if spec == in_use else ' '} {name:<16} {spec}")
        if problem:
            print(f"  ! {problem}")
    numerics = now.numerics or "exact for .uir, fast for Tensor"
    print(f"\n* in use; numerics: {numerics}; opt: {now.opt}; threads: {now.threads}")
    return status

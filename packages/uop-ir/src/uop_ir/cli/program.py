"""What the verbs that read a `.uir` file have in common."""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable

from uop_ir.errors import FaultError, InvalidGraphError
from uop_ir.node import UOp
from uop_ir.text.limits import MAX_SOURCE_BYTES
from uop_ir.text.module import Module
from uop_ir.text.parser import parse
from uop_ir.text.source import ParseError, did_you_mean

_STDIN = "<stdin>"


def add_file_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .uir program, or - for standard input")


def on_program(
    verb: Callable[[Module, argparse.Namespace], int],
) -> Callable[[argparse.Namespace], int]:
    """Make a verb read its file, and answer an invalid program or a fault as the language says."""

    @functools.wraps(verb)
    def run(args: argparse.Namespace) -> int:
        file = _STDIN if args.file == "-" else args.file
        try:
            module = parse(_read(args.file), path=file)
            for warning in module.warnings:
                print(f"warning: {warning}", file=sys.stderr)
            return verb(module, args)
        except ParseError as error:
            print(f"invalid: {error}", file=sys.stderr)
        except FaultError as error:
            print(f"invalid: {file}: fault: {error}", file=sys.stderr)
        except InvalidGraphError as error:
            print(f"invalid: {file}: {error}", file=sys.stderr)
        return 2

    return run


def named_value(module: Module, name: str) -> UOp:
    """The value that `name` has outside every loop; for memory, its contents."""
    name = name.removeprefix("%")
    if name not in module.names:
        hint = did_you_mean("%" + name, ["%" + other for other in module.names])
        raise InvalidGraphError(f"expected a line that defines `%{name}`, found none{hint}")
    node = module[name]
    if node.dtype.kind == "void":
        raise InvalidGraphError(
            f"expected `%{name}` to be a value, found the effect of `{node.op}`"
        )
    value = node.load() if node.is_memory else node
    if module.in_a_loop(node) or module.in_a_loop(value):
        raise InvalidGraphError(f"expected `%{name}` to have one value, found it inside a loop")
    return value


def _read(file: str) -> bytes:
    """A file's bytes. Reading stops just past the limit, since a stream may have no end."""
    with open(file, "rb") if file != "-" else contextlib.nullcontext(sys.stdin.buffer) as stream:
        data = bytearray()
        while len(data) <= MAX_SOURCE_BYTES and (chunk := stream.read(2**20)):
            data += chunk
    return bytes(data)

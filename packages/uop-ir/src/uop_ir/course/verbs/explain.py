"""Run a .uir program or a Python script, and write a web page of what the compiler did.

The page shows the graph cut into kernels and the reasons, each kernel's lines, schedule, loops and
C, the rewrites, the times and a roofline. It is one file, and uses no network. It is written even
if the program fails; the exit status is then the program's. A .uir file that only defines %out is
simplified, and its rewrites are shown.

examples:
    uop explain program.uir -o program.html
    uop explain train.py -o step.html --args --steps 10
"""

from __future__ import annotations

import argparse
import os
import runpy
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import uop_ir
from uop_ir.cli.program import named_value, on_program
from uop_ir.errors import FaultError, UopError
from uop_ir.graph import Graph
from uop_ir.loops import lower_loops
from uop_ir.node import UOp
from uop_ir.origins import Origin, Origins
from uop_ir.text.module import Module


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a .py script, a .uir program, or - for one on standard input"
    )
    parser.add_argument(
        "-o", "--output", metavar="PAGE", help="the page (default: FILE's name with .html, here)"
    )
    parser.add_argument(
        "--args", nargs=argparse.REMAINDER, default=[], help="give all that follows to the script"
    )


def run(args: argparse.Namespace) -> int:
    is_script = args.file.endswith(".py")
    if args.args and not is_script:
        raise UopError(f"--args is for a .py script, and {args.file} is not one")
    if args.output is None:
        args.output = "explain.html" if args.file == "-" else f"{Path(args.file).stem}.html"
    if args.file != "-" and os.path.exists(args.output) and Path(args.file).samefile(args.output):
        raise UopError(f"the page would replace {args.file}; choose another with -o")
    return _explain_script(args) if is_script else _explain_program(args)


@on_program
def _explain_program(module: Module, args: argparse.Namespace) -> int:
    from uop_ir.course.explainer import recording

    names = {node: f"%{name}" for name, node in reversed([*module.names.items()])}
    asserts = module.asserts
    if not (roots := [*asserts.values(), *dict.fromkeys(module.checks + module.outputs)]):
        return _explain_rewrites(module, names, args.output)
    origins = _origins_in(module)
    with origins.following():
        graph = module.graph(roots)
    compiled, status = uop_ir.compile(replace(graph, origins=origins)), 0
    with recording(args.output, os.path.basename(module.file)) as recorder:
        recorder.names = names
        try:
            compiled.run(module.arrays())
        except FaultError as fault:
            if fault.kind == "assert" and (fault.kind, str(fault)) not in module.hazards:
                status, message = 1, f"assert failed: %{list(asserts)[fault.code or 0]}"
            else:
                status, message = 2, f"invalid: {module.file}: fault: {fault}"
            print(message, file=sys.stderr)
            recorder.steps[compiled].fault = message
        recorder.steps[compiled].place = recorder.steps[compiled].line = ""
    print(f"wrote {args.output}: {_count(len(compiled.plan.kernels), 'kernel')}", file=sys.stderr)
    return status


def _origins_in(module: Module) -> Origins:
    origins = Origins()
    for node in module.names.values():
        if (line := module._origins.get(node)) is not None:
            origin = Origin(line.op, ((line.file, line.line),))
            origins.claim(
                [node], origin._replace(phase="backward") if line.op == "gradient" else origin
            )
    return origins


def _explain_rewrites(module: Module, names: dict[UOp, str], output: str) -> int:
    """A case for `uop simplify` runs nothing. What happens to it is its rewrites."""
    from uop_ir.course.explainer.document import write_page
    from uop_ir.course.explainer.report import simplification

    if "out" not in module.names:
        raise UopError(
            f"{module.file} writes no buffer and has no assert, so nothing would run; "
            "to see a value's rewrites, name it %out"
        )
    named_value(module, "out")  # raises unless it is a value
    (out,) = lower_loops(Graph(module.buffers, (module["out"],)), others=module.nodes).roots
    report = simplification(out, names)
    write_page(Path(output), os.path.basename(module.file), report)
    fired = sum(rule["count"] for rule in report["steps"][0]["rewrites"])
    print(f"wrote {output}: {_count(fired, 'rewrite')}", file=sys.stderr)
    return 0


def _explain_script(args: argparse.Namespace) -> int:
    from uop_ir.course.explainer import recording

    try:  # A script that cannot start is no reason to replace a page.
        compile(Path(args.file).read_bytes(), args.file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:  # before Python 3.12, a null byte is the latter
        traceback.print_exception(type(error), error, None)
        return 1
    with recording(args.output, os.path.basename(args.file)) as recorder:
        status = _run_script(args.file, args.args)
    hint = "" if recorder.steps else "; a tensor is computed only when it is realized or read"
    print(f"wrote {args.output}: {_count(len(recorder.steps), 'step')}{hint}", file=sys.stderr)
    return status


def _run_script(file: str, arguments: list[str]) -> int:
    """Do as `python file arguments` would, and return its exit status."""
    saved = sys.argv, sys.path[:]
    sys.argv, file = [file, *arguments], os.path.abspath(file)  # it may change its folder
    sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    try:
        runpy.run_path(file, run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != file:
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        return 1
    finally:
        sys.argv, sys.path[:] = saved
    return 0


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"

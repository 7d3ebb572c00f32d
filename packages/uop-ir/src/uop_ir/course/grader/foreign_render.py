"""The C that another compiler renders: its rules, its results, and for a speed case its time."""

from __future__ import annotations

import graphlib
import math
import re
import tempfile
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np

import uop_ir
from uop_ir import AxisKind, Module, Op, UOp, dtypes, options, toposort
from uop_ir.course.grader.cases import Data
from uop_ir.course.grader.compare import Failure, compare
from uop_ir.course.grader.foreign_process import bad_case, execute, warm_up
from uop_ir.course.grader.trial import can_compile
from uop_ir.driver.pipeline import render_plan
from uop_ir.loops.nest import Nest
from uop_ir.ops import ELEMENTWISE_OPS
from uop_ir.swap.cores import usable_cores

MAX_BYTES = 20_000  # the language's limit, unless a header says otherwise
ROUNDS = 3  # a speed case's kernel and the reference take this many turns
# A kernel with a thread loop is checked on this many threads, and is not timed on fewer cores.
THREADS = 4
# The interpreter takes some seconds over this many nodes. Past that, the reference is the oracle.
_MOST_INTERPRETED = 5_000_000

_FLAGS = ["-std=c11", "-O2", "-ffp-contract=off"]
_SANITIZERS = ["-fsanitize=undefined,address", "-fno-sanitize-recover=all"]
_C_TYPES = {dtypes.f32: "float", dtypes.i32: "int32_t", dtypes.bool: "bool"}
_NOT_CODE = re.compile(r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.DOTALL)
_LOOPING = (Op.RANGE, Op.REDUCE, Op.EXPAND, Op.STAGE, Op.RESHAPE, Op.PERMUTE, Op.PAD, Op.SHRINK)


class Outcome(NamedTuple):
    """What a kernel left in the buffers, and how long it took."""

    buffers: list[Data]
    seconds: float


def judge_rendering(module: Module, source: str, header: Mapping[str, str], seconds: float) -> None:
    if any(buffer.dtype not in _C_TYPES for buffer in module.buffers):
        raise bad_case("a buffer has a dtype that the language lacks")
    nest, live = Nest(module.nodes), toposort(module.outputs)
    loops = [u.src[-1] for u in live if u.op is Op.END]
    threaded = any(loop.arg.kind is AxisKind.PARALLEL for loop in loops)
    _check_text(module, source, int(header.get("max_bytes", MAX_BYTES)), threaded)
    timed = "speed" in header and (not threaded or usable_cores() >= THREADS)
    with tempfile.TemporaryDirectory() as folder:
        theirs = _Binary(module, source, Path(folder, "theirs"), seconds, "speed" in header)
        found = theirs.run()
        if check := header.get("render check"):
            _, slot, _, least = check.split()
            firsts = {b.arg: x[0] for b, x in zip(module.buffers, found.buffers, strict=True)}
            if (first := firsts.get(int(slot))) is None or not first >= float(least):
                raise Failure("wrong", f"slot {slot} ends too low", f"{least} or more", str(first))
        work = sum(math.prod(_most(r) for r in nest.loops(u)) for u in live)
        is_long = not check and work > _MOST_INTERPRETED and ("speed" in header or can_compile())
        if timed or is_long:
            ours = _Binary(module, _reference(module), Path(folder, "ours"), math.inf, True)
        if is_long:
            expected = ours.run().buffers
        elif not check:
            uop_ir.interpret(module.graph(module.outputs), expected := module.arrays())
        for k, buffer in enumerate(() if check else module.buffers):
            compare(f"slot {buffer.arg}", expected[k], found.buffers[k])
        if timed:
            _check_speed(theirs, ours, float(header["speed"]))


def _most(loop: UOp) -> int:
    """A loop's count, or 1 if it is not a constant."""
    return max(loop.src[0].arg, 0) if loop.src[0].op is Op.CONST else 1


def _reference(module: Module) -> str:
    """The program's loops as they are written, with no schedule of ours."""
    with options(opt=0):
        plan, context, _ = uop_ir.make_plan(
            module.graph(module.outputs), portable=True, checks=False
        )
        return render_plan(plan, context)


def _check_speed(theirs: _Binary, ours: _Binary, least: float) -> None:
    turns = [(theirs.run().seconds, ours.run().seconds) for _ in range(ROUNDS)]
    taken, reference = map(min, zip(*turns, strict=True))
    if taken * least > reference:
        found = f"{reference / taken:.2f} ({taken * 1e3:.1f} ms against {reference * 1e3:.1f} ms)"
        wanted = f"at least {least:g} of the reference's speed"
        raise Failure("limit", "the buffers are right, but the kernel is too slow", wanted, found)


# ---- The rules on the text


def _check_text(module: Module, source: str, most_bytes: int, threaded: bool) -> None:
    if (size := len(source.encode())) > most_bytes:
        raise Failure("limit", "the C has too many bytes", f"at most {most_bytes}", str(size))
    code = _NOT_CODE.sub(" ", source)
    for word in ["while", "do", "goto"] + ["for"] * (not _may_loop(module)):
        if re.search(rf"\b{word}\b", code):
            raise Failure("limit", f"the C of this program may not use `{word}`")
    if _recurses(code):
        raise Failure("limit", "the C may not recurse")
    if threaded and not re.search(
        r"(?<!void)[\s;{})]uir_parallel_for\s*\(", " ".join(code.split())
    ):
        raise Failure("limit", "a thread loop must become a call of `uir_parallel_for`")


def _may_loop(module: Module) -> bool:
    """Short vectors that are only stacked, indexed, loaded or stored must be written out.

    So must an upcast loop, though a `for` may be needed for scratch or a vector that it uses.
    """
    views = [u.src[0] for u in module.nodes if u.op in (Op.LOAD, Op.STORE)]
    has_arrays = any(u.op is Op.ALLOC for u in module.nodes) or any(v.shape for v in views)
    return any(
        (
            (u.op in _LOOPING and not (u.op is Op.RANGE and u.arg.kind is AxisKind.UNROLL))
            or (u.op is Op.RANGE and has_arrays)
            or (u.op in ELEMENTWISE_OPS and u.shape)
            or len(u.shape) > 1
            or u.size > 32
        )
        for u in module.nodes
        if not u.is_memory
    )


def _recurses(code: str) -> bool:
    callees: dict[str, set[str]] = {}
    depth, caller = 0, ""
    for name, brace in re.findall(r"(\w+)\s*\(|([{}])", re.sub(r"(?m)^\s*#(.*\\\n)*.*", "", code)):
        if brace:
            depth += 1 if brace == "{" else -1
        elif depth:
            callees.setdefault(caller, set()).add(name)
        else:
            caller = name
    try:
        graphlib.TopologicalSorter(callees).prepare()
    except graphlib.CycleError:
        return True
    return False


# ---- Running it


class _Binary:
    """A kernel built with harness.c. One that is to be `timed` has no sanitizers."""

    def __init__(
        self, module: Module, source: str, file: Path, seconds: float, timed: bool
    ) -> None:
        self.file, self.seconds, self.arrays = file, seconds, module.arrays()
        self.what = "the kernel" if timed else "the kernel, under the sanitizers,"
        macros = {
            "TYPES": ", ".join(f"{_C_TYPES[b.dtype]} *" for b in module.buffers) or "void",
            "ARGUMENTS": ", ".join(f"buffers[{k}]" for k in range(len(self.arrays))),
            "SIZES": "".join(f"{array.nbytes}, " for array in self.arrays) + "0",
            "THREADS": max(usable_cores(), 2) if timed else THREADS,
        }
        harness = files("uop_ir.course.grader").joinpath("harness.c").read_text("ascii")
        main, kernel = file.with_suffix(".main.c"), file.with_suffix(".c")
        main.write_text("".join(f"#define {k} {v}\n" for k, v in macros.items()) + harness, "ascii")
        kernel.write_text(source, "utf-8")
        cc = uop_ir.c_compiler()
        flags = (*_FLAGS, *_SANITIZERS * (not timed), "-lm", "-pthread")
        if cc.is_zig:
            warm_up(cc, flags)
        command = [*cc.command, str(main), str(kernel), "-o", str(file), *flags]
        execute("the C compiler", command, seconds, variables=cc.environment())

    def run(self) -> Outcome:
        given = b"".join(array.tobytes() for array in self.arrays)
        output = execute(self.what, [str(self.file)], self.seconds, given=given)[0]
        if len(output) != len(given) + 8:
            raise Failure("wrong", "the kernel prints, or does not return")
        starts = np.cumsum([0, *(array.nbytes for array in self.arrays)])
        found = [
            np.frombuffer(output, x.dtype, x.size, starts[k]) for k, x in enumerate(self.arrays)
        ]
        return Outcome(found, float(np.frombuffer(output[-8:], np.float64)[0]))

"""One case against another compiler's `run`, `simplify` or `render`. Each raises `Failure`."""

from __future__ import annotations

import contextlib
import graphlib
import os
import random
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

import uop_ir
from uop_ir import FaultError, Module, Op, UOp, dtypes, toposort
from uop_ir.course.grader.cases import BOOLS, EDGE_FLOATS, EDGE_INTS, Data
from uop_ir.course.grader.compare import Failure, compare
from uop_ir.course.grader.listing import needed_by, read, spell
from uop_ir.course.grader.meter import Meter, has_ended
from uop_ir.ops import ELEMENTWISE_OPS
from uop_ir.text.source import read_lines

SECONDS, MAX_BYTES = 10.0, 20_000  # the language's limits, unless a header says otherwise
SAMPLES = 250  # inputs on which a simplified program is compared
_MOST_OUTPUT = 2**28

_FIELDS = {
    "expect": "pass|assert_fail|invalid",
    "failing": r"%\w+",
    "simplify": r"max_ops=\d+",
    "render": "",
    "render check": r"slot \d+ >= -?[\d.]+",
    "time": r"\d+(?:\.\d*)?",
    "max_bytes": r"\d+",
}
_VERDICTS = ["pass", "assert_fail", "invalid"]
_FLAGS = ["-std=c11", "-O2", "-ffp-contract=off", "-fsanitize=undefined,address"]
_C_TYPES = {dtypes.f32: "float", dtypes.i32: "int32_t", dtypes.bool: "bool"}
_NOT_CODE = re.compile(r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.DOTALL)
_LOOPING = (Op.RANGE, Op.REDUCE, Op.EXPAND, Op.STAGE, Op.RESHAPE, Op.PERMUTE, Op.PAD, Op.SHRINK)


@dataclass(frozen=True)
class Header:
    """The comments before a case's first statement that say how it is judged."""

    fields: dict[str, str]

    @staticmethod
    def of(text: str) -> Header:
        top = re.split(r"(?m)^[ \t]*[^#\s]", text, maxsplit=1)[0]
        comments = [" ".join(line.split()) for line in top.splitlines()]
        lines = [line[2:].partition(":") for line in comments if line.startswith("# ")]
        pairs = [(key.strip(), value.strip()) for key, _, value in lines]
        return Header({k: v for k, v in pairs if k in _FIELDS and re.fullmatch(_FIELDS[k], v)})

    @property
    def verb(self) -> str:
        verbs = {
            "expect": "run",
            "simplify": "simplify",
            "render": "render",
            "render check": "render",
        }
        return next((verb for key, verb in verbs.items() if key in self.fields), "")


def judge(command: Sequence[str], case: Path, seconds: float | None, seed: int) -> None:
    header = Header.of(case.read_bytes().decode("utf-8-sig", errors="replace"))
    if not header.verb:
        try:
            read_lines(case.read_bytes(), str(case))
        except uop_ir.ParseError as error:  # the way that it was saved may hide its header
            raise _bad_case(error.reason) from None
        raise _bad_case("it has no `# expect:`, `# simplify:` or `# render` header")
    seconds = seconds or float(header.fields.get("time", SECONDS))
    whole = [*command, header.verb, str(case)]
    if header.verb == "run":
        _run(whole, case, header, seconds)
        return
    try:
        module = uop_ir.parse(case.read_bytes(), path=case)
        output = _execute(header.verb, whole, seconds)[0].decode(errors="replace")
        if header.verb == "simplify":
            _simplify(module, output, header, seed)
        else:
            _render(module, output, header, seconds)
    except uop_ir.UopError as error:
        raise _bad_case(str(error)) from None


def _bad_case(reason: str) -> Failure:
    return Failure("error", f"the case itself is wrong: {reason}")


def _execute(
    what: str, command: Sequence[str], seconds: float, status: int = 0, given: bytes = b""
) -> tuple[bytes, list[str]]:
    """The output of a command that must end in time with `status`, and its lines of errors."""
    with contextlib.ExitStack() as stack:
        stdin, stdout, stderr = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        stdin.write(given)
        stdin.seek(0)
        env = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
        try:
            child = subprocess.Popen(
                command, stdin=stdin, stdout=stdout, stderr=stderr, env=env, start_new_session=True
            )
        except OSError as error:
            raise Failure("error", f"{what}: cannot start {command[0]}: {error.strerror}") from None
        try:
            if Meter(child.pid).wait(partial(has_ended, child), seconds):
                raise Failure("hang", f"{what} gave no answer in {seconds:g} s")
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            found = child.wait()
        stdout.seek(0)
        stderr.seek(0)
        output, errors = stdout.read(_MOST_OUTPUT), stderr.read(2**16).decode(errors="replace")
    detail = f"its errors:\n{errors[:2000]}" if errors else ""
    if found < 0:
        raise Failure("crash", f"{what} died: {signal.strsignal(-found)}", detail=detail)
    if found != status:
        raise Failure("wrong", f"{what} has the wrong exit status", str(status), str(found), detail)
    return output, errors.splitlines()


# ---- run


def _run(command: Sequence[str], case: Path, header: Header, seconds: float) -> None:
    verdict, line = "pass", ""
    try:
        module = uop_ir.parse(case.read_bytes(), path=case)
        roots = [*module.asserts.values(), *module.checks]
        uop_ir.interpret(module.graph(roots), module.arrays())
    except uop_ir.FailedAssertError as error:
        verdict, line = "assert_fail", f"assert failed: %{list(module.asserts)[error.code or 0]}"
    except uop_ir.UopError as error:
        verdict, line = "invalid", f"invalid: {getattr(error, 'reason', error)}"
    failing = header.fields.get("failing")
    if verdict != header.fields["expect"] or (failing and line != f"assert failed: {failing}"):
        raise _bad_case(f"its header disagrees with the interpreter, which says: {line or verdict}")
    try:
        errors = _execute("`run`", command, seconds, _VERDICTS.index(verdict))[1]
    except Failure as failure:
        expected = failure.expected and f"{failure.expected} ({line or 'every assert passes'})"
        raise replace(failure, expected=expected) from None
    printed = " | ".join(errors[:3]) or "nothing"
    if verdict == "assert_fail" and errors != [line]:
        raise Failure("wrong", "stderr is not the one line", line, printed)
    if verdict == "invalid" and not any(x.startswith("invalid:") for x in errors):
        raise Failure("wrong", "no line of stderr starts `invalid:`", line, printed)


# ---- simplify


def _simplify(module: Module, output: str, header: Header, seed: int) -> None:
    shown = f"it printed:\n{output}"
    if "out" not in module.names:
        raise _bad_case("it defines no %out")
    try:
        simpler = uop_ir.parse(output, path=module.file)
    except uop_ir.InvalidGraphError as error:
        raise Failure("wrong", f"its output is invalid: {error}", detail=shown) from None
    before, after = module["out"], simpler.names.get("out")
    if after is None or (after.dtype, after.shape) != (before.dtype, before.shape):
        found = "none" if after is None else f"{after.dtype} {after.shape}"
        raise Failure(
            "wrong", "%out has changed type", f"{before.dtype} {before.shape}", found, shown
        )
    for inputs in _inputs(module, seed):
        if (expected := _value(module, inputs)) is None:
            continue
        given = ", ".join(f"param {p.arg} = {spell(x)}" for p, x in inputs.items())
        if (actual := _value(simpler, inputs)) is None:
            raise Failure("wrong", f"%out faults on {given}", spell(expected), "a fault", shown)
        try:
            compare("%out", expected, actual, f" on {given}" * bool(given))
        except Failure as failure:
            raise replace(failure, detail=shown) from None
    size = sum(line.op not in ("const", "param") for line in needed_by(read(output), ["out"]))
    if size > (most := int(header.fields["simplify"].partition("=")[2])):
        raise Failure("limit", "too many lines are left", f"at most {most}", str(size), shown)


def _inputs(module: Module, seed: int) -> Iterator[dict[UOp, Data]]:
    """Edge values, small ones, and those beside the program's constants, in many combinations."""
    params = [u for u in toposort([module["out"]]) if u.op is Op.PARAM]
    constants = [u for u in module.nodes if u.op is Op.CONST]
    dice = random.Random(seed)

    def number(dtype: uop_ir.DType) -> float:
        if dtype is dtypes.bool:
            return bool(dice.choice(BOOLS))
        near = [u.arg + dice.choice((-1, 0, 1)) for u in constants if u.dtype is dtype]
        edges = (EDGE_FLOATS if dtype.is_float else EDGE_INTS).tolist()
        wild = dice.gauss(0, 3) if dtype.is_float else dice.getrandbits(32)
        pool = dice.choice([edges, edges, near or edges, [wild], [dice.randint(-9, 33)]])
        return dtype.convert(dice.choice(pool))

    for _ in range(SAMPLES if params else 1):
        yield {
            p: np.array([number(p.dtype) for _ in range(p.size)], p.dtype.numpy).reshape(p.shape)
            for p in params
        }


def _value(module: Module, inputs: dict[UOp, Data]) -> Data | None:
    """`%out` on these inputs, or None if it faults."""
    out = module["out"]
    graph, value = module.graph((), [out]), np.zeros(out.size, out.dtype.numpy)
    roots = uop_ir.substitute(graph.roots, {p: UOp.array(x) for p, x in inputs.items()})
    try:
        uop_ir.interpret(graph.with_roots(roots), [*module.arrays(), value])
    except FaultError:
        return None
    return value.reshape(out.shape)


# ---- render


def _render(module: Module, source: str, header: Header, seconds: float) -> None:
    most = int(header.fields.get("max_bytes", MAX_BYTES))
    if (size := len(source.encode())) > most:
        raise Failure("limit", "the C has too many bytes", f"at most {most}", str(size))
    code = _NOT_CODE.sub(" ", source)
    for word in ["while", "do", "goto"] + ["for"] * (not _may_loop(module)):
        if re.search(rf"\b{word}\b", code):
            raise Failure("limit", f"the C of this program may not use `{word}`")
    if _recurses(code):
        raise Failure("limit", "the C may not recurse")
    if any(buffer.dtype not in _C_TYPES for buffer in module.buffers):
        raise _bad_case("a buffer has a dtype that the language lacks")
    found = _run_kernel(module, source, seconds)
    if check := header.fields.get("render check"):
        _, slot, _, least = check.split()
        first = {b.arg: x[0] for b, x in zip(module.buffers, found, strict=True)}.get(int(slot))
        if first is None or not first >= float(least):
            raise Failure("wrong", f"slot {slot} ends too low", f"{least} or more", str(first))
        return
    uop_ir.interpret(module.graph(module.outputs), expected := module.arrays())
    for buffer, want, got in zip(module.buffers, expected, found, strict=True):
        compare(f"slot {buffer.arg}", want, got)


def _may_loop(module: Module) -> bool:
    """Short vectors that are only stacked, indexed, loaded or stored must be written out."""
    return any(
        (
            u.op in _LOOPING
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


def _run_kernel(module: Module, source: str, seconds: float) -> list[Data]:
    """Each buffer is a heap block of its own, so the sanitizer sees a step outside it."""
    arrays = module.arrays()
    types = ", ".join(f"{_C_TYPES[buffer.dtype]} *" for buffer in module.buffers) or "void"
    sizes = list(enumerate(array.nbytes for array in arrays))
    main = [
        *(f"#include <{name}.h>" for name in ("stdbool", "stdint", "stdio", "stdlib")),
        f"void kernel({types});\nint main(void) {{",
        *(
            f"void *b{k} = malloc({n}); if (!fread(b{k}, {n}, 1, stdin)) return 3;"
            for k, n in sizes
        ),
        f"kernel({', '.join(f'b{k}' for k, _ in sizes)});",
        *(f"fwrite(b{k}, {n}, 1, stdout);" for k, n in sizes),
        "}\n",
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.c").write_text("\n".join(main), encoding="utf-8")
        Path(folder, "kernel.c").write_text(source, encoding="utf-8")
        compiler, binary = shlex.split(os.environ.get("CC") or "cc"), f"{folder}/kernel"
        files = [f"{folder}/main.c", f"{folder}/kernel.c", "-o", binary, "-lm"]
        _execute(
            "the C compiler", [*compiler, *_FLAGS, "-fno-sanitize-recover=all", *files], seconds
        )
        given = b"".join(array.tobytes() for array in arrays)
        output = _execute("the kernel, under the sanitizers,", [binary], seconds, given=given)[0]
    if len(output) != len(given):
        raise Failure("wrong", "the kernel prints, or does not return")
    starts = np.cumsum([0, *(n for _, n in sizes)])
    return [np.frombuffer(output, x.dtype, x.size, starts[k]) for k, x in enumerate(arrays)]

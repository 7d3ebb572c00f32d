"""One case against another compiler's `run`, `simplify` or `render`. Each raises `Failure`."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import uop_ir
from uop_ir import FaultError, Module, Op, UOp, dtypes, toposort
from uop_ir.course.grader.cases import BOOLS, EDGE_FLOATS, EDGE_INTS, Data
from uop_ir.course.grader.compare import Failure, compare
from uop_ir.course.grader.foreign_process import bad_case, execute
from uop_ir.course.grader.foreign_render import judge_rendering
from uop_ir.course.grader.listing import needed_by, read, spell
from uop_ir.text.source import read_lines

SECONDS = 10.0  # the language's limit, unless a header says otherwise
SAMPLES = 250  # inputs on which a simplified program is compared

_FIELDS = {
    "expect": "pass|assert_fail|invalid",
    "failing": r"%\w+",
    "simplify": r"max_ops=\d+",
    "render": "",
    "render check": r"slot \d+ >= -?[\d.]+",
    "speed": r"\d+(?:\.\d*)?|\.\d+",
    "time": r"\d+(?:\.\d*)?",
    "max_bytes": r"\d+",
}
_VERDICTS = ["pass", "assert_fail", "invalid"]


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
            "speed": "render",
        }
        return next((verb for key, verb in verbs.items() if key in self.fields), "")


def judge(command: Sequence[str], case: Path, seconds: float | None, seed: int) -> None:
    header = Header.of(case.read_bytes().decode("utf-8-sig", errors="replace"))
    if not header.verb:
        try:
            read_lines(case.read_bytes(), str(case))
        except uop_ir.ParseError as error:  # the way that it was saved may hide its header
            raise bad_case(error.reason) from None
        raise bad_case("it has no `# expect:`, `# simplify:`, `# render` or `# speed:` header")
    seconds = seconds or float(header.fields.get("time", SECONDS))
    whole = [*command, header.verb, str(case)]
    if header.verb == "run":
        _run(whole, case, header, seconds)
        return
    try:
        module = uop_ir.parse(case.read_bytes(), path=case)
        output = execute(header.verb, whole, seconds)[0].decode(errors="replace")
        if header.verb == "simplify":
            _simplify(module, output, header, seed)
        else:
            judge_rendering(module, output, header.fields, seconds)
    except uop_ir.UopError as error:
        raise bad_case(str(error)) from None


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
        raise bad_case(f"its header disagrees with the interpreter, which says: {line or verdict}")
    try:
        errors = execute("`run`", command, seconds, _VERDICTS.index(verdict))[1]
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
        raise bad_case("it defines no %out")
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

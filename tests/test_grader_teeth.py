"""The grader has teeth: bugs planted in the example solutions are caught, in small programs."""

import json
import shlex
import sys
from pathlib import Path

import pytest

import uop_ir
from uop_ir.cli import main
from uop_ir.course.lab import FUNCTIONS

SOLUTIONS = Path(__file__).resolve().parent.parent / "examples" / "labs"

# For each bug: the stage, the step that must catch it, a word of the hint, and the edits.
BUGS = {
    "exp2 one term short": ("expander", "exp2", "coefficient", "[1.5252734e-05, ", "["),
    "log2 one term short": ("expander", "log2", "coefficient", "[0.3205989, ", "["),
    "sin one term short": ("expander", "sin", "coefficient", "[1.6059044e-10, ", "["),
    "exp2 rounds n down": ("expander", "exp2", "nearest", "floor(x + 0.5)", "floor(x)"),
    "2^n as one bit pattern": (
        *("expander", "exp2", "bit pattern"),
        *("pow2(half) * pow2(n - half)", "pow2(n)"),
    ),
    "log2 without its fold": ("expander", "log2", "Fold", "above(m, 1.4142135)", "above(m, 2.0)"),
    "log2 without subnormal scaling": (
        *("expander", "log2", "subnormal"),
        *("x.lt(1.1754944e-38)", "x.lt(0.0)"),
    ),
    "sqrt without the Newton step": (
        *("expander", "sqrt", "Newton"),
        *("(y + x * y.apply(Op.RECIP)) * 0.5", "y"),
    ),
    "floor truncates": (
        *("expander", "floor", "truncates"),
        *("x.lt(whole).where(whole - 1.0, whole)", "whole"),
    ),
    "mul's shares swapped": ("autodiff", "walk", "other", "g * u.src[1 - k]", "g * u.src[k]"),
    "shares summed in another order": (
        *("autodiff", "walk", "order"),
        *("sums = {y: y.like(1.0)}", "sums, seen = {y: y.like(1.0)}, {}"),
        "sums[x] = sums[x] + share if x in sums else share",
        "seen.setdefault(x, []).insert(0, share); sums[x] = sum(seen[x][1:], seen[x][0])",
    ),
    "another walk": (
        *("autodiff", "walk", "order"),
        *("toposort([y])", "toposort([y], lambda u: u.src[::-1])"),
    ),
    "shares overwritten": (
        *("autodiff", "walk", "twice"),
        *("sums[x] + share if x in sums else share", "share"),
    ),
    "detach ignored": (
        *("autodiff", "stops", "detach"),
        *(" or node.op is Op.DETACH", ""),
        *("Op.ADD: ", "Op.DETACH: lambda g, u, k: g, Op.ADD: "),
    ),
    "a gradient through an integer": (
        *("autodiff", "stops", "integer"),
        *("x.dtype is dtypes.f32", "x.dtype is not dtypes.bool"),
        *("Op.CAST: lambda g, u, k: g", "Op.CAST: lambda g, u, k: g.cast(u.src[0].dtype)"),
    ),
    "a wrong inverse permutation": (
        *("autodiff", "movement", "inverse"),
        *("g.permute(inverse)", "g.permute(u.arg)"),
    ),
    "a wrong pad side": ("autodiff", "movement", "before", "[before for", "[after for"),
    "a wrong shrink offset": ("autodiff", "movement", "offset", "[offset.arg for", "[0 for"),
    "reduce max keeps ties whole": ("autodiff", "reduce", "Ties", " * count.apply(Op.RECIP)", ""),
    "x + 0.0 is x": ("simplifier", "floats", "-0.0", " and math.copysign(1, c) < 0", ""),
    "two bitcasts cancel": (
        *("simplifier", "choices", "NaN"),
        "    if node.op is Op.CAST and",
        "    if node.op is first.op is Op.BITCAST and first.src[0].dtype is node.dtype:\n"
        "        return first.src[0]\n    if node.op is Op.CAST and",
    ),
    "a fused store reads its own buffer": (
        *("kernelizer", "memory", "old contents"),
        *("version_of(node.src[0]) in overwritten", "False"),
    ),
    "an unclamped padded read": (
        *("kernelizer", "pad", "clamp"),
        *("i = i.lt(n).where(i.maximum(0), n - 1)", "pass"),
    ),
    "a padded read clamped on one side": (
        *("kernelizer", "pad", "clamp"),
        *("i.lt(n).where(i.maximum(0), n - 1)", "i.maximum(0)"),
    ),
    "a sum starts from 0.0": ("kernelizer", "reduce", "identity", "Op.ADD: -0.0", "Op.ADD: 0.0"),
    "a reduction's loop is called a vector": (
        *("kernelizer", "reduce", ""),
        "UOp.range(n, self.ranges + k)",
        "UOp.range(n, self.ranges + k, AxisKind('vector' if self.ranges and n == 4 else 'loop'))",
        *("import math", "import math; from uop_ir import AxisKind"),
    ),
    "args shifted after a read is simplified away": (
        *("kernelizer", "elementwise", "place"),
        "self.places = {b: k for k, b in enumerate(graph.buffers)}",
        "used = [b for b in graph.buffers if b in run_order(graph)]\n"
        "        self.places = {b: k for k, b in enumerate(used)}",
    ),
    "params shifted after a read is simplified away": (
        *("renderer", "loops", "BUFFER k"),
        'names = {param: f"p{k}" for k, param in enumerate(kernel.params)}',
        "order = sorted(kernel.params, key=lambda p: p not in toposort(kernel.body))\n"
        '    names = {param: f"p{k}" for k, param in enumerate(order)}',
        *("*restrict {names[param]}", "*restrict p{param.arg}"),
    ),
    "bitcast leaks a NaN's bits": ("renderer", "casts", "NaN", "if reads_a_float", "if False"),
    "max is fmax": ("renderer", "floats", "fmax", " || {b} != {b}", ""),
    "no NaN is assumed": ("runtime", "numerics", "", '"-fno-math-errno"', '"-ffinite-math-only"'),
    "temporaries are zeroed once": ("runtime", "temporaries", "zeros", "array.fill(0)", "pass"),
    "segments lose temporaries": ("runtime", "segments", "", " and start == 0", ""),
    "threads share temporaries": ("runtime", "threads", "", "threading.local()", "lambda: 0"),
}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(capsys, *words):
    status = main(["check", *words, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert status == (0 if report["ok"] else 1)
    return [failure for level in report["levels"] for failure in level["failures"]]


def assert_short_and_repeatable(capsys, failure):
    text = Path(failure["file"]).read_text()
    assert len(text.splitlines()) <= 15, text
    assert failure["command"] in text
    assert failure["expected"] in text
    assert failure["actual"] in text
    [again] = check(capsys, *shlex.split(failure["command"])[2:])
    assert (again["kind"], again["actual"]) == (failure["kind"], failure["actual"])


def plant(kind, edits):
    source = (SOLUTIONS / f"my_{kind}.py").read_text()
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path("planted.py").write_text(source)
    return f"planted:{FUNCTIONS[kind]}"


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, capsys):
    kind, level, word, *edits = BUGS[bug]
    [failure] = check(capsys, kind, plant(kind, edits), "--level", level, "--random", "0")
    assert failure["kind"] in ("wrong", "error")
    assert word in failure["hint"]
    uop_ir.parse(Path(failure["file"]).read_text())
    assert_short_and_repeatable(capsys, failure)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "level", "old", "new"),
    [
        ("autodiff", "programs", "[before for", "[after for"),
        ("simplifier", "programs", "c == 1) or", "c in (1, 2)) or"),
        ("kernelizer", "effects", "[node.arg.index(axis)", "[node.arg[axis]"),
        ("renderer", "dtypes", 'f"{a} ? {b} : {c}"', 'f"{a} ? {c} : {b}"'),
    ],
)
def test_random_programs_catch_bugs_and_shrink(kind, level, old, new, capsys, monkeypatch):
    from uop_ir.course.grader.cases import Level

    every = Level.cases
    monkeypatch.setattr(Level, "cases", lambda self, *a: every(self, *a)[len(self.fixed) :])
    [failure] = check(capsys, kind, plant(kind, [old, new]), "--level", level, "--random", "150")
    assert failure["case"].startswith("random program")
    assert_short_and_repeatable(capsys, failure)


# Our own command line, with its check of a data file replaced.
TRUSTING = """
import hashlib, sys
from uop_ir.cli import main
from uop_ir.text import data

read_file = data._read_file

def read(statement, path, dtype, count):
    raw, size = path.read_bytes(), count * dtype.itemsize
    honest = hashlib.sha256(raw).hexdigest() == statement.attributes["sha256"]
    if sys.argv[1] == "hash":
        raw = read_file(statement, path, dtype, count)
    elif honest:
        raw = raw[:size].ljust(size, bytes(1))
    else:
        return raw
    statement.attributes["sha256"] = hashlib.sha256(raw).hexdigest()
    return raw

data._read_file = read
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unchecked", "caught"),
    [("hash", ["wrong_hash"]), ("size", ["too_long", "too_short", "odd_size"])],
)
def test_a_trusted_data_file_is_caught_even_if_no_case_is_about_it(unchecked, caught, capsys):
    Path("compiler.py").write_text(TRUSTING)
    Path("cases").mkdir()
    Path("cases/one.bin").write_bytes(b"\1")
    digest = "4bf5122f344554c53bde2ebb8cd2b7e3d1600ad631c385a5d7cce23c7785459a"
    Path("cases/sound.uir").write_text(
        f"# expect: pass\n%b = buffer 1 dtype=bool slot=0 url=one.bin sha256={digest}\n"
    )
    command = shlex.join([sys.executable, "compiler.py", unchecked])
    failures = check(capsys, "cli", "--command", command, "cases")
    assert [Path(failure["file"]).stem for failure in failures] == caught
    assert_short_and_repeatable(capsys, failures[0])

"""`uop check --own-work` fails a stage that calls ours, by whatever way, and no other."""

import json
import textwrap
from pathlib import Path

import pytest

from uop_ir.cli import main
from uop_ir.course.grader.own_work import OUR_FILES
from uop_ir.course.grader.worker import Terms, Worker
from uop_ir.swap.config import KINDS

HEAD = """\
import concurrent.futures, contextlib, functools, importlib, multiprocessing, subprocess, sys
import uop_ir
from uop_ir import Op, dtypes
from uop_ir.simplifier import LOCAL_RULES, simplifier as ours
"""
IN_ANOTHER_PYTHON = "import uop_ir; uop_ir.simplify([uop_ir.UOp.const(1, uop_ir.dtypes.i32)])"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simplify_that(does):
    return f"def simplify(roots, context):\n{textwrap.indent(does, '    ')}\n    return roots\n"


def verdicts(kind, spec, source, *cases):
    Path("theirs.py").write_text(HEAD + source)
    worker = Worker(kind, spec, Terms(own_work=True))
    try:
        return [worker.judge(case, ()) for case in cases]
    finally:
        worker.close()


def test_every_kind_of_stage_is_watched():
    assert set(OUR_FILES) >= set(KINDS)


WAYS = {
    "alias": "simplify = ours",
    "partial": "simplify = functools.partial(ours)",
    "at_import": "ours([], uop_ir.Context())\n" + simplify_that("pass"),
    "one_part": simplify_that("LOCAL_RULES.rewrite(roots)"),
    "options": simplify_that("with uop_ir.options(simplifier='default'): uop_ir.simplify(roots)"),
    "caught": simplify_that("with contextlib.suppress(BaseException): ours(None, None)"),
    "thread": simplify_that("concurrent.futures.ThreadPoolExecutor().submit(ours, [], 0).result()"),
    "fork": simplify_that("multiprocessing.get_context('fork').Pool(1).apply(ours, ([], 0))"),
    "python": simplify_that(f"subprocess.run([sys.executable, '-c', {IN_ANOTHER_PYTHON!r}])"),
    "isolated": simplify_that("subprocess.run([sys.executable, '-I', '-c', ''])"),
    "no_path": simplify_that("subprocess.run([sys.executable, '-c', ''], env={})"),
    "source": "exec(open(ours.__code__.co_filename).read(), copy := {})\n"
    "simplify = copy['simplifier']",
    "untraced": simplify_that("sys.settrace(None); ours(roots, context)"),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_call_of_our_stage_is_seen(way):
    [failure] = verdicts("simplifier", "theirs:simplify", WAYS[way], "%out = add 2 3")
    assert failure.kind == "borrowed"


def test_importing_our_stage_and_using_the_rest_of_uop_is_own_work():
    source = simplify_that("uop_ir.evaluate([uop_ir.UOp.const(2.0, dtypes.f32).apply(Op.SIN)])")
    assert verdicts("simplifier", "theirs:simplify", source, "%out = add 2 3") == [None]


def test_an_expander_may_build_on_its_own_ops_and_decline_but_not_ask_for_ours():
    source = """
def expand(name, operands, context):
    if name == "neg":
        return operands[0] * -1.0
    if name == "sub":
        return operands[0] + uop_ir.expand("neg", operands[1:])
    if name == "floor":
        return uop_ir.expand("relu", operands)
"""
    cases = ["%out = sub 2.0 3.0", "%out = relu 2.0", "%out = floor 2.0", "%out = sub 2.0 3.0"]
    found = verdicts("expander", "theirs:expand", source, *cases)
    assert [x and x.kind for x in found] == [None, None, "borrowed", None]
    assert 'theirs.py", line 12 in expand' in found[2].detail


def test_a_result_that_was_borrowed_once_helps_no_later_level(capsys):
    source = "once = functools.cache(lambda: ours([], None))\n" + simplify_that("once()")
    Path("theirs.py").write_text(HEAD + source)
    flags = ["--level", "1", "--level", "2", "--random", "0", "--own-work", "--json"]
    assert main(["check", "simplifier", "theirs:simplify", *flags]) == 1
    failures = [level["failures"][0] for level in json.loads(capsys.readouterr().out)["levels"]]
    assert [x["kind"] for x in failures] == ["borrowed", "borrowed"]
    assert failures[0]["command"].endswith("--own-work")

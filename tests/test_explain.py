"""What `uop explain` and `uop_ir.explain` record. test_explain_page.py opens the page."""

import json
import os
import re
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import uop_ir
from uop_ir import Graph, Note, UOp, dtypes
from uop_ir.cli import main
from uop_ir.course.explainer import roofs
from uop_ir.driver.compiled import OBSERVERS
from uop_tensor import Tensor, jit

DOUBLE = """\
%x = buffer 4 dtype=f32 slot=0 data=[1.0 2.0 3.0 4.0]
%v = load %x
%twice = add %v %v
%sum = reduce %twice op=add
%ok = assert %sum 20.0
"""
REPORT = sys.modules["uop_ir.course.explainer.report"]


@pytest.fixture(autouse=True)
def in_a_folder_without_roofs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(REPORT, "measure_roofs", lambda threads: None)


def report_in(path="page.html"):
    text = Path(path).read_text("utf-8")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])


def steps_in(path="page.html"):
    return report_in(path)["steps"]


def rows():
    return Tensor(np.arange(-6, 6, dtype=np.float32).reshape(3, 4))


def test_a_step_compiled_before_the_block_is_shown_in_full():
    step = jit(lambda x: (x * 1 + 3).sum(1))
    step(rows()).realize()
    with uop_ir.explain("page.html"):
        for _ in range(3):
            assert step(rows()).numpy().tolist() == [-6, 10, 26]
    (shown,) = steps_in()
    assert shown["runs"] == 3
    assert shown["place"].startswith("test_explain.py:") and "step(rows())" in shown["line"]
    changes = [example[:2] for rule in shown["rewrites"] for example in rule["examples"]]
    assert ["mul(a, 1.0)", "a"] in changes
    (kernel,) = shown["kernels"]
    assert kernel["seconds"] > 0 and (kernel["flops"], kernel["bytes"]) == (24, 60)
    assert not OBSERVERS


def test_cuts_have_reasons_and_each_kernel_its_own_code():
    with uop_ir.explain("page.html"), uop_ir.options(opt=0):
        rows().softmax().realize()
    (step,) = steps_in()
    kernels = step["kernels"]
    assert [k["needs"] for k in kernels] == [[], [0], [0, 1]]
    reasons = [[box["why"] for box in k["boxes"] if "why" in box] for k in kernels]
    assert "every reduction is stored" in reasons[0][0] and reasons[2] == ["it is an output"]
    for number, kernel in enumerate(kernels):
        source = step["listings"][kernel["listing"]]["source"]
        assert re.findall(r"static void (\w+)", source) == [f"k{number}_{kernel['name']}"]
        assert source in step["source"]
        for k, j in (pair for box in kernel["boxes"] for pair in box["src"]):
            assert k == number or "why" in kernels[k]["boxes"][j]


def test_loops_are_shown_before_and_after_scheduling():
    with uop_ir.explain("page.html"):
        (Tensor(np.ones((8, 16), np.float32)) @ Tensor(np.ones((16, 32), np.float32))).realize()
    (listing,) = steps_in()[0]["listings"]
    assert re.findall(r"in (\w+\(\d+\))", listing["before"]) == [f"range({n})" for n in (8, 32, 16)]
    assert "in vector(" in listing["after"]


def test_timing_leaves_a_buffer_that_is_updated_in_place_alone():
    b = UOp.buffer(0, dtypes.f32, 4)
    compiled = uop_ir.compile(Graph((b,), (b.after(b.store(b.load() + 1)),)))
    data = np.zeros(4, np.float32)
    with uop_ir.explain("outer.html"):
        with uop_ir.explain("inner.html"):
            compiled.run([data])
        thread = threading.Thread(target=compiled.run, args=([data],))
        thread.start()
        thread.join()
    assert data.tolist() == [2] * 4
    assert [steps_in(f"{name}.html")[0]["runs"] for name in ("inner", "outer")] == [1, 2]


def test_a_fault_is_raised_as_usual_and_shown():
    with pytest.raises(IndexError), uop_ir.explain("page.html"):
        rows()[Tensor([1, 2]) + 1].realize()
    (step,) = steps_in()
    assert step["fault"] and step["kernels"] and not OBSERVERS


def test_other_stages_are_shown_with_what_they_give():
    ours = {kind: uop_ir.stage(kind) for kind in ("kernelizer", "renderer")}

    def silent(graph, context):
        plan = ours["kernelizer"](graph, context)
        return replace(plan, kernels=tuple(replace(k, note=Note()) for k in plan.kernels))

    def signed(plan, context):
        return f"/* {len(plan.kernels)} by me */\n{ours['renderer'](plan, context)}"

    with uop_ir.explain("page.html"), uop_ir.options(kernelizer=silent, renderer=signed, opt=0):
        (rows() - rows().max(1, keepdim=True)).realize()
    (step,) = steps_in()
    assert set(step["swapped"]) == {"kernelizer", "renderer"}
    assert "reduce max" in [box["label"] for box in step["uncut"]]
    assert [k["needs"] for k in step["kernels"]] == [[], [0]]
    assert [k["flops"] for k in step["kernels"]] == [12, 24]  # max; then mul and add
    assert step["source"].startswith("/* 2 by me */")
    for listing in step["listings"]:
        assert listing["before"] is None and listing["source"].startswith("/* 1 by me */")


def test_the_steps_that_took_least_time_are_left_out(monkeypatch):
    monkeypatch.setattr(REPORT, "MOST_STEPS", 1)
    with uop_ir.explain("page.html"):
        (rows() + 1).realize()
        for _ in range(500):
            (rows() * 1 + 3).sum(1).realize()
    assert report_in()["omitted"] == 1 and [step["runs"] for step in steps_in()] == [500]


@pytest.mark.parametrize(
    ("path", "error"), [("no/page.html", FileNotFoundError), (".", IsADirectoryError)]
)
def test_a_bad_path_is_refused_before_the_block_runs(path, error):
    with pytest.raises(error), uop_ir.explain(path):
        pytest.fail("the block ran")


def test_the_roofs_are_measured_with_our_stages_whatever_is_swapped(monkeypatch):
    monkeypatch.setattr(roofs, "SIDE", 32)
    monkeypatch.setattr(roofs, "STREAM", 1024)
    with uop_ir.options(kernelizer=lambda graph, context: pytest.fail("it was called")):
        measured = roofs.measure_roofs.__wrapped__(1)
    assert measured["flops"] > 0 and measured["bytes"] > 0


def test_a_uir_file_keeps_its_names():
    Path("double.uir").write_text(DOUBLE)
    assert main(["explain", "double.uir"]) == 0
    boxes = [box for k in steps_in("double.html")[0]["kernels"] for box in k["boxes"]]
    assert {"%x", "%twice"} <= {box.get("name", box["label"]) for box in boxes}


def test_a_failed_assert_still_gives_a_page(capsys):
    Path("double.uir").write_text(DOUBLE.replace("20.0", "21.0"))
    assert main(["explain", "double.uir", "-o", "page.html"]) == 1
    assert "assert failed: %ok" in capsys.readouterr().err
    assert "%ok" in steps_in()[0]["fault"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.py -o page.html", "No such file"),
        ("missing.uir -o page.html", "No such file"),
        ("bad.uir -o page.html", "invalid: bad.uir:1"),
        ("idle.uir -o page.html", "nothing would run"),
        ("idle.uir -o page.html --args x", "--args is for"),
        ("page.html", "would replace"),
    ],
)
def test_mistakes_are_named_and_replace_nothing(arguments, message, capsys):
    for name, text in {
        "page.html": "old",
        "bad.uir": "%a = ad 1",
        "idle.uir": "%a = add 1 1",
    }.items():
        Path(name).write_text(text)
    assert main(["explain", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert Path("page.html").read_text() == "old"


SCRIPT = """\
import os, sys
import uop_ir
from uop_tensor import Tensor

def unchanged(roots, context):
    return roots

if __name__ == "__main__":
    os.chdir("elsewhere")
    with uop_ir.options(simplifier="__main__:unchanged"):
        print(sys.argv[1:], (Tensor([1.0, 2.0]) * 3).sum().item())
"""


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("", 0, "1 step"),
        ("sys.exit(7)", 7, "1 step"),
        ("sys.exit('no data')", 1, "no data"),
        ("raise KeyboardInterrupt", 130, "1 step"),
        ("open('absent')", 1, 'last):\n  File "script.py", line 12'),
    ],
)
def test_a_script_runs_as_under_python(ending, status, said, tmp_path, capsys):
    os.mkdir("elsewhere")
    Path("script.py").write_text(SCRIPT + ending)
    before = sys.argv[:], sys.path[:]
    assert main(["explain", "script.py", "-o", "page.html", "--args", "-o", "2"]) == status
    out, err = capsys.readouterr()
    assert out == "['-o', '2'] 9.0\n" and said in err
    (step,) = steps_in(tmp_path / "page.html")
    assert (step["place"], step["swapped"]) == (
        "script.py:11",
        {"simplifier": "__main__:unchanged"},
    )
    assert (sys.argv, sys.path) == before


def test_the_example_in_the_docs_runs():
    text = (Path(__file__).resolve().parents[1] / "docs/explain.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", text, re.S)
    exec(code, {})
    assert steps_in("softmax.html")

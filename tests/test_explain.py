"""What `uop explain` and `uop_ir.explain` record. test_explain_page.py opens the page."""

import json
import os
import re
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import uop_ir
import uop_tensor
from uop_ir import Graph, Note, UOp, dtypes
from uop_ir.cli import main
from uop_ir.course.explainer import recorder, rewrites, roofs
from uop_ir.driver.compiled import OBSERVERS
from uop_tensor import Tensor, jit
from uop_tensor.engine import origins
from uop_tensor.nn import SGD, Linear, parameters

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


def made_by(step):
    """For each kernel, the op, the phase and the innermost line of each origin."""

    def text(file, line):
        return dict(step["files"][file]["lines"])[line].strip()

    found = [(x["op"], x["phase"], text(*x["lines"][0])) for x in step["origins"]]
    return [[found[number] for number, _ in kernel["made"]] for kernel in step["kernels"]]


def examples_in(step):
    return [example for rule in step["rewrites"] for example in rule["examples"]]


@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])
def test_each_kernel_names_its_lines_and_its_phase(wrap):
    first, second = Linear(4, 24), Linear(24, 3)
    opt = SGD(parameters([first, second]))

    @wrap
    def step(x):
        hidden = first(x).relu()
        loss = second(hidden).cross_entropy(Tensor([0, 1, 2]))
        opt.zero_grad()
        loss.backward()
        opt.step(loss)

    step(rows())
    with uop_ir.explain("page.html"):
        step(rows())
    (shown,) = steps_in()
    kernels = made_by(shown)
    one, two = "hidden = first(x).relu()", "loss = second(hidden).cross_entropy(Tensor([0, 1, 2]))"
    ops = [("Linear", one), ("relu", one), ("Linear", two), ("cross_entropy", two)]
    expected = {(op, phase, line) for op, line in ops for phase in ("forward", "backward")}
    assert set().union(*kernels) == expected | {("SGD", "update", "opt.step(loss)")}
    products = [made for made, k in zip(kernels, shown["kernels"], strict=True) if k["matmul"]]
    assert ("Linear", "forward", one) in products[0]
    assert any(("Linear", "backward", one) in made for made in products)
    for kernel in shown["kernels"]:
        assert sum(share for _, share in kernel["made"]) == pytest.approx(1)
        assert None not in [box["origin"] for box in kernel["boxes"] if box["kind"] == "compute"]


def test_lines_follow_a_value_through_lowering_and_a_students_simplifier():
    w = Tensor(np.ones(5000), requires_grad=True)
    with uop_ir.explain("page.html"), uop_ir.options(simplifier=lambda roots, context: roots):
        running = w.tanh().cumsum(0)
        running.sum().backward()
        moved = (w - w.grad).realize()
    found = set().union(*made_by(steps_in()[0]))
    assert ("cumsum", "backward", "running = w.tanh().cumsum(0)") in found
    assert ("sub", "update", "moved = (w - w.grad).realize()") in found and moved.shape
    assert {op for op, _, _ in found} <= {"tanh", "cumsum", "sum", "sub"}


def test_no_line_is_noted_outside_a_block(monkeypatch):
    with uop_ir.explain("page.html"):
        (rows() + 1).realize()
    monkeypatch.setattr(origins, "_origin", lambda frame: pytest.fail("the stack was read"))
    monkeypatch.setattr(uop_ir.Origins, "following", lambda _: pytest.fail("nodes were followed"))
    x = Tensor(np.ones((3, 11)), requires_grad=True)
    x.square().sum().backward()
    assert x.grad.numpy().sum() == 66


@pytest.fixture
def deep_step():
    """The program for 24 small layers, each far quicker than a call, and its buffers."""
    layers, seen = [Linear(64, 64) for _ in range(24)], []
    x = Tensor(np.ones((1, 64)))
    for layer in layers:
        x = layer(x).relu()
    OBSERVERS.append(lambda compiled, buffers: seen.append((compiled, [*map(np.array, buffers)])))
    try:
        with uop_ir.options(opt=0, threads=1):
            x.realize()
    finally:
        OBSERVERS.pop()
    return seen[-1]


def test_a_kernels_time_leaves_out_the_call(deep_step, monkeypatch):
    """On a clock by which a call takes 26 µs, kernel k takes k + 1, and a run alone 10% more."""
    compiled, buffers = deep_step
    costs, now = np.arange(1, len(compiled.plan.kernels) + 1) * 1e-6, [0.0]

    class Clocked:
        def run(self, arrays, start, stop):
            now[0] += 26e-6 + costs[start:stop].sum() * (1.1 if stop == start + 1 else 1)
            return -1

    monkeypatch.setattr(recorder, "clock", lambda: now[0])
    seconds, call = recorder.time_kernels(replace(compiled, program=Clocked()), buffers)
    assert len(costs) >= 24 and [*seconds, call] == pytest.approx([*costs, 26e-6])


def test_the_times_add_up_to_the_real_step(deep_step, monkeypatch):
    """The same runs are timed from within too, and in processor time, so no load can part them."""
    compiled, buffers = deep_step
    count, wholes = len(compiled.plan.kernels), []

    class Watched:
        def run(self, arrays, start, stop):
            before = time.thread_time()
            code = compiled.program.run(arrays, start, stop)
            wholes.extend([time.thread_time() - before] * (stop - start == count))
            return code

    monkeypatch.setattr(recorder, "clock", time.thread_time)
    seconds, call = recorder.time_kernels(replace(compiled, program=Watched()), buffers)
    assert min(wholes) * 0.999 <= sum(seconds) + call < 2 * min(wholes)


def test_rewrites_are_true_for_any_value_of_their_letters():
    x, w = rows(), Tensor(np.ones((4, 5)), requires_grad=True)
    labels = (Tensor([0, 9, 2]) & 3).clip(0, 4) * 1
    with uop_ir.record_rewrites() as firings:
        ((x @ w).relu().neg() * -Tensor.ones(1).reshape(1, 1)).cross_entropy(labels).backward()
        uop_tensor.plan(w.grad)
    rng, spelled = np.random.default_rng(0), []
    for law in map(rewrites.law_of, firings):
        before, after, _ = rewrites.spell(law)
        assert before != after and "…" not in before + after
        params = [u for u in uop_ir.toposort(law.letters) if u.op is uop_ir.Op.PARAM]
        values = {p: UOp.array(rng.integers(-3, 9, p.shape).astype(p.dtype.numpy)) for p in params}
        np.testing.assert_array_equal(
            *uop_ir.evaluate(uop_ir.substitute([law.before, law.after], values))
        )
        spelled.append((before, after))
    assert ("where(cmpeq(max(a, 0.0), 0.0), 0.0, a)", "max(a, 0.0)") in spelled
    assert len(set(spelled)) > 8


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
    checks = [box for k in step["kernels"] for box in k["boxes"] if box["label"] == "check"]
    assert {step["origins"][box["origin"]]["op"] for box in checks} == {"getitem"}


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
    lines = {line for made in made_by(steps_in("double.html")[0]) for _, _, line in made}
    assert lines == set(DOUBLE.splitlines()[2:])


def test_a_simplify_case_shows_its_rewrites():
    Path("case.uir").write_text("%x = param 0 dtype=i32\n%low = mod %x 8\n%out = cmplt %low 8")
    assert main(["explain", "case.uir", "-o", "page.html"]) == 0
    (step,) = steps_in()
    assert ["cmplt(a, 8)", "True", "a: i32 from -7 to 7", 1] in examples_in(step)
    assert not step["kernels"] and "cmplt" not in step["source"]


@pytest.mark.parametrize("text", [b"def f(:\n", b"x = 1\0\n", b"print('caf\xe9')\n"])
def test_a_script_that_does_not_compile_leaves_an_earlier_page_alone(text, capsys):
    Path("page.html").write_text("old")
    Path("broken.py").write_bytes(text)
    assert main(["explain", "broken.py", "-o", "page.html"]) == 1
    assert "Error" in capsys.readouterr().err and Path("page.html").read_text() == "old"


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
        ("open('absent')", 1, 'last):\n  File "FOLDER/script.py", line 12'),
    ],
)
def test_a_script_runs_as_under_python(ending, status, said, tmp_path, capsys):
    os.mkdir("elsewhere")
    Path("script.py").write_text(SCRIPT + ending)
    before = sys.argv[:], sys.path[:]
    assert main(["explain", "script.py", "-o", "page.html", "--args", "-o", "2"]) == status
    out, err = capsys.readouterr()
    assert out == "['-o', '2'] 9.0\n" and said.replace("FOLDER", str(tmp_path)) in err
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


def test_lines_follow_a_value_through_the_passes_that_order_sums():
    shapes = [(2, 8, 20, 20), (8, 8, 3, 3), (8, 1, 3, 3)]
    x, dense, depthwise = (Tensor(np.ones(s, np.float32), requires_grad=True) for s in shapes)
    with uop_ir.explain("page.html"):
        y = x.conv2d(dense, padding=1).cumsum(0).conv2d(depthwise, groups=8)
        y.scaled_dot_product_attention(y, y, is_causal=True).sum().backward()
        Tensor.realize_all(x.grad, dense.grad, depthwise.grad)
    (step,) = steps_in()
    boxes = [box for kernel in step["kernels"] for box in kernel["boxes"]]
    assert not [box for box in boxes if box["kind"] == "compute" and box["origin"] is None]
    made = {(op, phase) for kernel in made_by(step) for op, phase, _ in kernel}
    assert made >= {("conv2d", "forward"), ("conv2d", "backward")}

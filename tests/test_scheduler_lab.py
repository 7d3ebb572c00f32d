"""The graders that look at speed and at large sizes catch what is planted for them."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from uop_ir.cli import main
from uop_ir.course.grader import foreign_render
from uop_ir.course.grader.compare import Failure
from uop_ir.course.grader.levels import choose_levels
from uop_ir.course.grader.listing import write
from uop_ir.text.parser import parse

ROOT = Path(__file__).resolve().parents[1]
SOLUTIONS = ROOT / "examples" / "labs"
WEEK7 = ROOT.parent / "shared" / "uir" / "week7"
STEADY_CLOCK = """
import itertools, uop_ir.course.grader.speed
uop_ir.course.grader.speed.clock = itertools.count().__next__
"""

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler named cc")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def failure(capsys, kind, level, old, new, more=STEADY_CLOCK):
    source = (SOLUTIONS / f"my_{kind}.py").read_text()
    assert source.count(old) == 1
    Path("planted.py").write_text(source.replace(old, new) + more)
    spec = f"planted:{'schedule' if kind == 'scheduler' else 'kernelize'}"
    assert main(["check", kind, spec, "--level", level, "--random", "0", "--json"]) == 1
    [found] = json.loads(capsys.readouterr().out)["levels"][0]["failures"]
    return found


TILES = "return tiles(work, lane, context.target)"
PLANTED = {
    "a race on the totals": ("thread", "1 if order[0] in work.fold_axes else ", "", "would race"),
    "lanes along the sum": ("reorder", TILES, "return Loops(('i0','i1','k0'), 'k0', 2)", "race"),
    "a product left to ours": ("reorder", TILES, "return None", "None for a product"),
    "no lanes": ("vectorise", TILES, "return Loops(('i0', 'k0', 'i1'))", "no loop is a vector"),
    "no threads": ("thread", "        tasks=tasks(work, target),\n", "", "too slow"),
    "blocking that raises": (
        "block",
        "    parts = ",
        "    assert size < 999\n    parts = ",
        "Assert",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_mistake_in_a_scheduler_is_caught(name, capsys):
    level, old, new, words = PLANTED[name]
    assert words in failure(capsys, "scheduler", level, old, new)["message"]


@pytest.mark.slow
def test_the_textbook_order_is_too_slow_for_a_tile(capsys):
    """The real clock: it is over ten times too slow on any machine."""
    found = failure(capsys, "scheduler", "tile", TILES, "return Loops(('i0','i1','k0'))", more="")
    assert found["kind"] == "limit" and "too slow" in found["message"]
    assert "Loops(order=" in found["detail"] and "speed=0.6" in Path(found["file"]).read_text()


@pytest.mark.slow
def test_a_kernelizers_path_for_large_arrays_is_reached(capsys):
    head = "def kernelize(graph, context):\n"
    tiling = "    assert all(b.size < 10_000 for b in graph.buffers), 'tiling'\n"
    assert "tiling" in failure(capsys, "kernelizer", "fusion", head, head + tiling, "")["message"]


@pytest.mark.slow
def test_a_kernelizers_speed_is_reported_and_fails_it_only_if_a_case_names_a_least(capsys):
    """The real clock: the solution's plain loops are some thirty times slower than our tiles."""
    shutil.copy(SOLUTIONS / "my_kernelizer.py", "plain.py")
    timed = choose_levels("kernelizer", ["fusion"])[0][1].fixed[-2]
    for least, status, words in (("", 0, " of our speed ("), ("=0.9", 1, "too slow")):
        Path("a.uir").write_text(f"# asks: {' '.join(timed.asks)}{least}\n{write(timed.listing)}")
        assert main(["check", "kernelizer", "plain:kernelize", "--case", "a.uir"]) == status
        assert words in capsys.readouterr().out


def test_the_ladder_has_a_bar_for_each_step_that_is_taken(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("two_steps.py").write_text(
        "from uop_kernelize import Loops\n"
        "def schedule(work, context): return Loops(('i0', 'k0', 'i1'), 'i1', 4)"
    )
    assert main(["ladder", "two_steps:schedule", "--size", "24"]) == 0
    steps = ["textbook", "reorder", "vectorise", "ours"]
    assert re.findall(r"(?m)^(\w+) .* GFLOP/s", capsys.readouterr().out) == steps
    bars = ElementTree.parse("ladder.svg").findall("{*}rect/{*}title")
    assert len(bars) == 4 and "lanes=4" in bars[2].text and "lanes" not in bars[1].text
    assert main(["ladder", "--out", "ladder.png"]) == 2


# ---- `uop check cli` on labelled loops

FILL = """%o = buffer 8 dtype=i32 slot=0
%t = range 8 axis={}
%v = shrink %o %t shape=[]
%s = store %v %t
%e = end %s %t
%o1 = after %o %e
"""
HEAD = "#include <stdint.h>\n#include <unistd.h>\n"
PLAIN = HEAD + "void kernel(int32_t *o) { for (int i = 0; i < 8; i++) o[i] = i; }"
WRITTEN_OUT = (
    HEAD + "void kernel(int32_t *o) { %s" + "".join(f"o[{k}]={k};" for k in range(8)) + "}"
)
THREADED = (
    HEAD + "void uir_parallel_for(int32_t n, void (*body)(int32_t, void *), void *ctx);\n"
    "static void body(int32_t i, void *o) { ((int32_t *)o)[i] = i; usleep(%d); }\n"
    "void kernel(int32_t *o) { uir_parallel_for(8, body, o); }"
).replace("#include <unistd.h>", "int usleep(unsigned);")


def verdict(axis, source, **header):
    try:
        foreign_render.judge_rendering(parse(FILL.format(axis)), source, header, 60)
    except Failure as found:
        return found.message
    return "ok"


@pytest.mark.slow
def test_rendered_c_must_keep_to_the_labels():
    assert verdict("loop", PLAIN) == verdict("thread", THREADED % 0) == "ok"
    assert "may not use `for`" in verdict("upcast", PLAIN)
    assert "call of `uir_parallel_for`" in verdict("thread", PLAIN)
    assert "is wrong" in verdict("thread", (THREADED % 0).replace("(8, body", "(7, body"))


@pytest.mark.slow
def test_a_speed_case_is_timed_unless_it_has_threads_and_the_machine_has_few(monkeypatch):
    sleepy = WRITTEN_OUT % "sleep(0); int usleep(unsigned); usleep(200000);"
    assert "too slow" in verdict("upcast", sleepy, speed="0.5")
    assert verdict("upcast", sleepy, speed="0.0000000001") == "ok"
    for cores, expected in ((2, "ok"), (8, "the buffers are right, but the kernel is too slow")):
        monkeypatch.setattr(foreign_render, "usable_cores", lambda cores=cores: cores)
        assert verdict("thread", THREADED % 200_000, speed="0.9") == expected


@pytest.mark.slow
@pytest.mark.skipif(not WEEK7.is_dir(), reason=f"the cases are not at {WEEK7}")
def test_our_command_line_passes_a_large_speed_case_of_the_course(capsys, monkeypatch):
    monkeypatch.setattr(foreign_render, "usable_cores", lambda: 2)  # so that it is not timed
    case, command = (
        WEEK7 / "render/s_gemm_768_threads_and_upcast.uir",
        [sys.executable, "-m", "uop_ir"],
    )
    assert main(["check", "cli", "--command", shlex.join(command), str(case)]) == 0

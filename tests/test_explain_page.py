"""The page of `uop explain`, in headless Chromium.

Every test also requires a clean console, and no request but the one for the page itself.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import uop_ir
from uop_ir import Note
from uop_ir.cli import main
from uop_tensor import Tensor

pytestmark = pytest.mark.slow

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = "gpu quic background-networking component-update sync"
VIEWS = ("#strip div", ".row", ".frame", "#roofline circle", "#detail-head .chip", "#code-of .chip")
MARKUP = '</script><!--<b id=mine>"it\'s" &amp; $title</b> é'


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (path := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip("there is no Chromium on PATH")
    with api.sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in FLAGS.split())]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def visit(browser):
    context = browser.new_context(viewport={"width": 1440, "height": 960}, offline=True)
    page, complaints, requests, opened = context.new_page(), [], set(), set()
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error.stack))
    page.on("request", lambda request: requests.add(request.url.partition("#")[0]))

    def go(path, fragment=""):
        opened.add(path.as_uri())
        page.goto(path.as_uri() + fragment)
        return page

    yield go
    context.close()
    assert complaints == []
    assert requests == opened


def explain_training(name, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).resolve().parents[1] / "benchmarks")
        from peers import Uop
        from workloads import MODELS

    model, weights, batch, labels, _ = MODELS[name]
    step, predict = Uop().trainer(model, weights())
    with uop_ir.explain(folder / "page.html"):
        for _ in range(3):
            step(batch(), np.zeros(labels, np.int64))
        if name == "mlp_step":
            predict(batch())
    return folder / "page.html"


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    return explain_training("mlp_step", tmp_path_factory.mktemp("mlp"))


def selected(page):
    """The kernel that is selected, which must be the same one in every view."""
    (number,) = {page.locator(f"{view}.selected").get_attribute("data-kernel") for view in VIEWS}
    name = page.inner_text(".row.selected .name").split()[1]
    assert f"_{name}" in page.inner_text("#code-source")
    assert "for i0 in range(" in page.inner_text("#code-before")
    return int(number)


def slowest(page):
    seconds = page.evaluate("state.step.kernels.map((kernel) => kernel.seconds)")
    return sorted(range(len(seconds)), key=lambda k: -seconds[k])


def test_a_click_in_any_view_selects_in_all(visit, mlp):
    page = visit(mlp, "#0/")
    first, second, third = slowest(page)[:3]
    assert selected(page) == first
    for view, number in [("#strip div", second), (".row", third), (".box.stored", first)]:
        page.locator(f'{view}[data-kernel="{number}"]').first.click()
        assert selected(page) == number
    link = page.locator("#detail .links .chip:not(.selected)").first
    number = int(link.inner_text())
    link.click()
    page.reload()
    assert page.url.endswith(f"#0/{number}")
    assert page.get_attribute(".row.selected", "data-kernel") == str(number)

    # Dots overlap, so the one that is meant is whichever is on top.
    page.click(f'.row[data-kernel="{first}"]')
    page.locator("#roofline").scroll_into_view_if_needed()
    box = page.locator(f'#roofline circle[data-kernel="{third}"]').bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    on_top = page.evaluate(f"document.elementFromPoint({x}, {y}).dataset.kernel")
    page.mouse.click(x, y)
    assert selected(page) == int(on_top)


def test_the_strip_is_as_wide_as_the_times(visit, mlp):
    page = visit(mlp, "#0/")
    seconds = np.array(page.evaluate("state.step.kernels.map((kernel) => kernel.seconds)"))
    widths = [part.bounding_box()["width"] for part in page.locator("#strip div").all()]
    whole = page.locator("#strip").bounding_box()["width"]
    np.testing.assert_allclose(widths, whole * seconds / seconds.sum(), atol=0.5)


def test_the_controls(visit, mlp):
    page = visit(mlp, "#0/")
    assert "Stored, because" in page.inner_text("#detail")
    page.locator("#detail .value").first.click()
    assert page.locator(".box.found.stored").count() == 1

    ranking = slowest(page)
    page.select_option("#order", "time")
    page.locator(".row").first.click()
    page.keyboard.press("ArrowRight")
    assert selected(page) == ranking[1]
    page.fill("#filter", "sqrt")
    listed = page.locator(".row .ops").all_text_contents()
    assert 0 < len(listed) < len(ranking) and all("Adam" in ops for ops in listed)
    assert page.locator("#strip .faded").count() == len(ranking) - len(listed)

    boxes = page.locator(".box").count()
    page.check("#movement")
    assert page.locator(".box").count() > boxes
    width = page.locator("#graph svg").bounding_box()["width"]
    page.click("#zoom-in")
    assert page.locator("#graph svg").bounding_box()["width"] > width
    page.click("#graph-panel .enlarge")
    assert not page.is_visible("#code")
    page.click("#graph-panel .enlarge")

    page.click("#tab-rewrites")
    assert "join_reshapes" in page.inner_text("#rewrites") and not page.is_visible("#code")
    page.click("#tab-source")
    assert "uop_run" in page.inner_text("#source")
    page.select_option("#steps", index=page.locator("#steps option").count() - 1)
    assert 0 < page.locator(".row").count() < len(ranking)


def listed(page):
    return page.locator(".row").evaluate_all("rows => rows.map((row) => +row.dataset.kernel)")


def test_lines_share_the_time_and_lead_to_their_kernels(visit, mlp):
    page = visit(mlp, "#0/")
    shares = [float(text[:-1]) for text in page.locator(".line b").all_inner_texts() if text]
    assert len(shares) >= 3 and sum(shares) == pytest.approx(100, abs=0.1 * len(shares))
    assert {*page.locator(".row .phase").all_inner_texts()} == {"forward", "backward", "update"}
    everything = listed(page)
    for word in ("matmul", "relu", "backward"):
        page.fill("#filter", word)
        assert 0 < len(listed(page)) < len(everything)
        assert all(word in text for text in page.locator(".row").all_inner_texts())

    line = page.locator("button.line", has_text=".step(")
    line.click()
    assert all("update" in text for text in page.locator(".row").all_inner_texts())
    assert line.get_attribute("data-place") in page.inner_text("#made")
    assert "selected" in line.get_attribute("class")
    page.locator(".box.selected.compute").last.hover()
    assert f"update: {line.get_attribute('data-place')}" in page.inner_text("#tip")
    line.click()
    assert listed(page) == everything


def test_a_kernel_has_its_schedule_and_its_limit(visit, mlp):
    page = visit(mlp, "#0/")
    # With fixed roofs and times, what is said cannot depend on the machine.
    said = page.evaluate("""() => {
        const kernel = (flops, bytes, seconds) => ({ flops, bytes, seconds });
        const kernels = [kernel(5e7, 1e6, 1e-3), kernel(1e6, 8e6, 1e-3), kernel(5e5, 1e4, 1e-3)];
        const step = { kernels, roofs: { flops: 1e11, bytes: 1e10 } };
        return kernels.map((k) => html("p", {}, limitOf(step, k)).textContent);
    }""")
    assert said[0].startswith("Arithmetic limits it") and "50%" in said[0]
    assert said[1].startswith("Memory limits it") and "80%" in said[1]
    assert said[2].startswith("Neither")
    assert "FLOP per byte" in page.inner_text("#limit")
    schedules = page.evaluate("state.kernel.schedules")
    assert schedules and page.locator(".schedule").all_text_contents() == schedules


def test_focus_follows_the_selection_and_arrows_stay_where_they_belong(visit, mlp):
    page = visit(mlp, "#0/2")

    def chosen():
        return int(page.get_attribute(".row.selected", "data-kernel"))

    def is_focused(selector):
        return page.evaluate(f"document.activeElement.matches('{selector}')")

    for key, number in [("ArrowRight", 3), ("ArrowDown", 4), ("k", 3), ("Enter", 3)]:
        page.keyboard.press(key)
        assert chosen() == number and is_focused(".row.selected")
    page.locator("#detail .links .chip:not(.selected)").first.click()
    assert is_focused(".row.selected")
    number = chosen()
    for place in ("#graph", "#code-source", "#python"):
        page.click(place, position={"x": 3, "y": 3})
        number = chosen()
        page.keyboard.press("ArrowRight")
        assert chosen() == number and is_focused(place)
    page.focus("#steps")
    page.keyboard.press("ArrowDown")
    assert is_focused("#steps") and "#1/" in page.url


CUT_OFF = """[...document.querySelectorAll(
    "header select, .bar > *, #totals div, #roofline text")].filter((part) => {
    const [box, room] = [part, part.closest(".panel, body")].map((x) => x.getBoundingClientRect());
    const squeezed = part.matches("button, select:not(#steps)") && part.scrollWidth > box.width + 1;
    return box.width && (squeezed || box.left < room.left || box.right > room.right
        || box.top < room.top || box.bottom > room.bottom);
}).map((part) => part.outerHTML)"""


@pytest.mark.parametrize("width", [390, 1120, 1440])
def test_controls_are_whole_and_enlarge_has_a_way_back(visit, mlp, width):
    page = visit(mlp, "#0/")
    page.click("#text-panel .enlarge")
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate(CUT_OFF) == [] and not page.is_visible("#graph")
    page.get_by_role("button", name="Restore").click()
    assert page.evaluate(CUT_OFF) == [] and page.is_visible("#graph")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    labels = page.locator("#roofline text")
    assert min(label.bounding_box()["height"] for label in labels.all()) >= 12
    text = " ".join(labels.all_text_contents())
    assert "memory: " in text and "arithmetic: " in text
    page.click("#graph-panel .enlarge")
    page.keyboard.press("Escape")
    assert page.is_visible("#code")


def test_a_rules_sentence_keeps_its_first_word_on_a_phone(visit, tmp_path):
    (tmp_path / "a.uir").write_text("%p = param 0 dtype=i32\n%out = mul %p 1\n")
    assert main(["explain", str(tmp_path / "a.uir"), "-o", str(tmp_path / "a.html")]) == 0
    page = visit(tmp_path / "a.html")
    page.set_viewport_size({"width": 390, "height": 800})
    name, sentence = (page.locator(f"#rewrites summary {tag}") for tag in ("code", "span"))
    assert sentence.inner_text().startswith("x * 1 is x")
    assert sentence.bounding_box()["y"] > name.bounding_box()["y"] + 10


def test_the_gpt_step(visit, tmp_path):
    path = explain_training("gpt_step", tmp_path)
    assert path.stat().st_size < 4e6
    page = visit(path)
    kernels = page.locator(".row").count()
    assert kernels > 50 and page.locator(".box").count() < 200
    page.click(f'#strip div[data-kernel="{max(slowest(page)[:10])}"]')
    neighbour = page.locator(".stub").first.get_attribute("data-kernel")
    page.locator(".stub").first.click()
    for view in (".frame", ".row.selected"):
        assert page.get_attribute(view, "data-kernel") == neighbour
    page.select_option("#scope", "step")
    assert page.locator(".frame").count() == kernels
    for number in slowest(page)[:3]:
        page.click(f'#strip div[data-kernel="{number}"]')
        assert selected(page) == number
        panel, frame = (page.locator(s).bounding_box() for s in ("#graph", ".frame.selected"))
        assert panel["y"] <= frame["y"] < panel["y"] + panel["height"]
    overlaps = """view.frames.flatMap((frame) => frame.boxes).filter((a, _, all) => all.some((b) =>
        a !== b && Math.abs(a.y - b.y) < a.height
        && 2 * Math.abs(a.x - b.x) < a.width + b.width))"""
    assert page.evaluate(f"{overlaps}.length") == 0


def with_notes(change):
    ours = uop_ir.stage("kernelizer")

    def kernelize(graph, context):
        plan = ours(graph, context)
        return replace(plan, kernels=tuple(map(change, plan.kernels)))

    return uop_ir.options(kernelizer=kernelize)


def test_a_users_text_is_shown_as_it_is(visit, tmp_path):
    def mark(kernel):
        reasons = tuple((node, MARKUP) for node, _ in kernel.note.reasons)
        return replace(kernel, note=replace(kernel.note, ops=MARKUP, reasons=reasons))

    with uop_ir.explain(tmp_path / "page.html", title=MARKUP), with_notes(mark):
        (Tensor([1.0, 2.0]) * 2).realize()  # <b id=mine>
    page = visit(tmp_path / "page.html")
    for place in ("title", "#title", ".reason >> nth=0", ".reason >> nth=-1"):
        assert MARKUP in page.text_content(place)
    for place in ("#steps", "#python"):
        assert "# <b id=mine>" in page.text_content(place)
    assert page.locator("#mine").count() == 0


def test_pages_with_little_to_show(visit, tmp_path):
    with uop_ir.explain(tmp_path / "empty.html"):
        Tensor([1.0]) + 1
    assert "No compiled program ran" in visit(tmp_path / "empty.html").inner_text("#notice")

    with uop_ir.explain(tmp_path / "bare.html"), with_notes(lambda k: replace(k, note=Note())):
        (Tensor([1.0, 2.0]) * 2).realize()
    page = visit(tmp_path / "bare.html")
    assert "mul" in page.text_content("#graph") and "no reason" in page.inner_text("#detail")

    with pytest.raises(IndexError), uop_ir.explain(tmp_path / "fault.html"):
        Tensor([1.0, 2.0])[Tensor([1]) + 1].realize()
    page = visit(tmp_path / "fault.html")
    assert "failed a check" in page.inner_text("#notice")
    assert "NaN" not in "".join(page.locator("main > :not(#python-panel)").all_inner_texts())

    (tmp_path / "folded.uir").write_text("%two = add 1 1\n%ok = assert %two 2")
    assert main(["explain", str(tmp_path / "folded.uir"), "-o", str(tmp_path / "folded.html")]) == 0
    page = visit(tmp_path / "folded.html")
    assert "No work was left" in page.inner_text("#notice")
    assert "add(1, 1)\t→\t2" in page.inner_text("#rewrites") and page.is_visible("#rewrites")

    (tmp_path / "case.uir").write_text("%x = param 0 dtype=i32\n%out = mul %x 1")
    assert main(["explain", str(tmp_path / "case.uir"), "-o", str(tmp_path / "case.html")]) == 0
    page = visit(tmp_path / "case.html")
    assert "mul(a, 1)\t→\ta" in page.inner_text("#rewrites")
    assert "%out = mul" in page.text_content("#graph")

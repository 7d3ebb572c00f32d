"""Plans and kernels on disk: a second process does no compiling, and never meets a stale plan."""

import contextlib
import gc
import io
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import uop_ir
import uop_kernelize
import uop_render_c
from uop_ir import DiskCache, Graph, Op, UOp, dtypes
from uop_ir.driver import disk_cache, pipeline, plan_key, progress
from uop_ir.swap.config import KINDS
from uop_render_c import cpu
from uop_render_c.codegen import effort
from uop_render_c.runtime import build
from uop_render_c.runtime.compiler import find_compiler
from uop_tensor import Tensor

TRAIN = """
import json, sys
import numpy as np
from uop_tensor import Tensor

x = Tensor(np.linspace(-2, 3, 35, dtype=np.float32).reshape(5, 7))
bits = (x @ x.T).softmax().numpy().tobytes().hex()
heavy = {"uop_kernelize", "uop_ir.simplifier", "uop_render_c.codegen", "subprocess"}
loaded = heavy & set(sys.modules)
print(json.dumps([bits, sorted(loaded)]))
"""


@pytest.fixture(autouse=True)
def made(tmp_path, monkeypatch):
    """On an empty cache, the list of the graphs that have been kernelized."""
    monkeypatch.setenv("UOP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(plan_key, "IMPORTED_AT", time.time())  # whatever was edited before this
    plan_key._digest_of_our_source.cache_clear()
    graphs, plan = [], pipeline._plan
    monkeypatch.setattr(pipeline, "_plan", lambda g, *a, **k: graphs.append(g) or plan(g, *a, **k))
    return graphs


def scaled(factor=2.0, size=4):
    x = UOp.param(0, dtypes.f32, (size,))
    return Graph.of([x], [x * factor])


def result(compiled):
    out = np.empty(4, np.float32)
    compiled.run([np.arange(4, dtype=np.float32), out])
    return out.tolist()


def key_of(graph, context=None, **settings):
    context = context or uop_ir.Context()
    return plan_key.plan_key(graph, context, uop_ir.settings()._replace(**settings))


def process(**env):
    done = subprocess.run([sys.executable, "-c", TRAIN], env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


@pytest.mark.slow
def test_a_second_process_has_the_same_bits_and_no_compiler_until_our_source_changes(tmp_path):
    copy = tmp_path / "edited" / "uop_render_c"
    shutil.copytree(Path(uop_render_c.__file__).parent, copy)
    path = os.pathsep.join([str(copy.parent), os.environ.get("PYTHONPATH", "")])
    bits, loaded = process(PYTHONPATH=path)
    assert "uop_kernelize" in loaded
    assert process(PYTHONPATH=path, PYTHONHASHSEED="1") == [bits, []]
    header = copy / "c" / "math.h"
    times = header.stat()
    header.write_text(header.read_text().replace("0.49999997f", "0.39999997f"))
    os.utime(header, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert process(PYTHONPATH=path)[0] != bits


def test_a_kept_plan_can_be_read_and_profiled_under_any_settings(made, capsys):
    cold, warm = uop_ir.compile(scaled()), uop_ir.compile(scaled())
    assert (result(warm), repr(warm), warm.source) == ([0, 2, 4, 6], repr(cold), cold.source)
    assert len(made) == 1
    with uop_ir.options(kernelizer=lambda *_: 1 / 0, opt=0, debug=4):
        assert warm.plan == cold.plan
    assert not capsys.readouterr().err
    (timing,) = warm.profile([np.ones(4, np.float32), np.empty(4, np.float32)])
    assert timing.kernel.note.nodes
    assert len(made) == 2


def test_making_a_kept_plan_again_is_no_part_of_a_timed_run(made):
    uop_ir.compile(scaled())
    with uop_ir.options(debug=2):
        compiled = uop_ir.compile(scaled())
    assert len(made) == 2
    assert (result(compiled), len(made)) == ([0, 2, 4, 6], 2)


def test_a_kept_plan_has_its_faults_its_constants_and_its_checks(made):
    index = UOp.param(0, dtypes.i64, (1,))

    def lookup(table):
        gathered = UOp(Op.GATHER, (UOp.array(np.array(table, np.float32)), index))
        return uop_ir.compile(Graph.of([index], [gathered]))

    lookup([1, 2])
    warm, out = lookup([3, 4]), np.empty(1, np.float32)
    warm.run([np.array([1]), out])
    assert (out.tolist(), len(made)) == ([4], 1)
    with pytest.raises(uop_ir.FaultError, match="out of range"):
        warm.run([np.array([2]), out])
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        warm.run([np.array([1]), out])


def test_whoever_watches_the_passes_sees_them_run(capsys):
    uop_ir.compile(scaled(1.0))
    with uop_ir.record_rewrites() as firings:
        uop_ir.compile(scaled(1.0))
    assert firings
    with uop_ir.options(debug=4):
        compiled = uop_ir.compile(scaled(1.0))
    printed = capsys.readouterr().err
    assert compiled.source in printed
    assert uop_ir.format_plan(compiled.plan) in printed


def test_the_key_holds_the_graph_the_settings_and_the_machine():
    graph, context = scaled(), uop_ir.Context()
    keys = [key_of(scaled(c, n)) for c in (2.0, 0.0, -0.0, np.nan) for n in (4, 5)]
    keys += [key_of(replace(graph, hazards=(uop_ir.Hazard("value", "no"),)))]
    others = set(uop_ir.Settings._fields) - {*KINDS, "debug", "cache", "reloads"}
    keys += [key_of(graph, **{name: "another"}) for name in others]
    keys += [key_of(graph, replace(context, **{name: 77})) for name in vars(context)]
    targets = [replace(context.target, **{name: 77}) for name in vars(context.target)]
    keys += [key_of(graph, replace(context, target=target)) for target in targets]
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert key_of(graph, debug=2) == keys[0]


def test_the_key_holds_the_statements_of_a_ready_made_kernel():
    def graph(value):
        out = UOp.buffer(0, dtypes.f32, 1)
        kernel = uop_ir.Kernel("fill", (out,), (out.at(0).store(value),))
        return Graph((out,), (out.after(UOp(Op.KERNEL, (out,), kernel)),))

    assert key_of(graph(1.0)) == key_of(graph(1.0)) != key_of(graph(2.0))


@pytest.mark.parametrize("kind", KINDS)
def test_no_plan_is_kept_or_recalled_with_a_swapped_stage(kind):
    with uop_ir.options(**{kind: lambda *_: None}):
        assert key_of(scaled()) is None


def test_no_plan_is_kept_with_a_function_among_the_settings():
    with uop_ir.options(fuse_reduce=lambda *_: True):
        assert key_of(scaled()) is None


def test_a_stage_that_is_assigned_over_ours_is_called(monkeypatch):
    ours = uop_kernelize.kernelize
    assert result(uop_ir.compile(scaled())) == [0, 2, 4, 6]
    with monkeypatch.context() as patch:
        patch.setattr(uop_kernelize, "kernelize", lambda _, context: ours(scaled(3.0), context))
        assert result(uop_ir.compile(scaled())) == [0, 3, 6, 9]
    assert result(uop_ir.compile(scaled())) == [0, 2, 4, 6]


def test_another_object_of_ours_that_is_assigned_over_a_stage_counts_as_swapped(monkeypatch):
    variant = type(uop_kernelize.kernelize)()
    variant.ops = frozenset()
    assert key_of(scaled())
    monkeypatch.setattr(uop_kernelize, "kernelize", variant)
    assert key_of(scaled()) is None


def test_a_process_whose_source_changed_under_it_recalls_nothing(monkeypatch, made):
    uop_ir.compile(scaled())
    monkeypatch.setattr(plan_key, "IMPORTED_AT", 0.0)  # as after an edit, and a reload
    uop_ir.compile(scaled())
    assert len(made) == 2


def test_a_process_whose_source_changed_under_it_keeps_nothing(monkeypatch):
    assert key_of(scaled())
    monkeypatch.setattr(plan_key, "IMPORTED_AT", 0.0)
    uop_ir.compile(scaled())
    assert not list(DiskCache.current().folder.glob("*.plan"))


def test_a_searched_plan_holds_only_while_its_verdicts_do(made):
    (folder := disk_cache.verdict_folder()).mkdir(parents=True)
    with uop_ir.options(opt=2):
        for name, verdict, count in [("a", "1", 1), ("b", "1", 1), ("a", "2", 2), ("a", "2", 2)]:
            (folder / name).write_text(verdict)
            uop_ir.compile(scaled())
            assert len(made) == count


def test_damaged_and_missing_entries_are_made_again(made):
    uop_ir.compile(scaled())
    folder = DiskCache.current().folder
    (plan,) = folder.glob("*.plan")
    good = plan.read_bytes()
    for count, bad in enumerate([b"", good[:-1], good[:9] + b"?" + good[10:]], 2):
        plan.write_bytes(bad)
        assert (result(uop_ir.compile(scaled())), len(made)) == ([0, 2, 4, 6], count)
    gc.collect()
    for library in folder.glob("*.so"):
        library.unlink()
    assert (result(uop_ir.compile(scaled())), len(made)) == ([0, 2, 4, 6], 4)


def test_a_small_change_compiles_only_the_kernels_that_changed(monkeypatch):
    monkeypatch.setattr(build, "BATCH_BYTES", 1500)
    compiled, write = [], build._source

    def counting(parts):
        compiled.extend(part for part in parts if part.is_reusable)
        return write(parts)

    def run(factors):
        compiled.clear()
        xs = [UOp.param(k, dtypes.f32, (int(f) * 100_000,)) for k, f in enumerate(factors)]
        graph = Graph.of(xs, [x * f for x, f in zip(xs, factors, strict=True)])
        arrays = [np.ones(b.size, np.float32) for b in graph.buffers]
        uop_ir.compile(graph).run(arrays)
        assert [{out.min(), out.max()} for out in arrays[len(xs) :]] == [{f} for f in factors]
        return len(compiled)

    monkeypatch.setattr(build, "_source", counting)
    assert run([2.0, 3.0, 4.0, 5.0, 6.0, 7.0]) == 6
    assert run([9.0, 2.0, 3.0, 4.5, 5.0, 6.0, 7.0]) == 2
    for path in DiskCache.current().folder.glob("*.o"):
        path.write_bytes(path.read_bytes()[:100])
    assert run([2.0, 3.0, 4.0, 5.0, 6.0]) == 5


@pytest.mark.parametrize("cores", [1, 2])
def test_an_idle_core_compiles_kernels_before_the_plan_is_complete(monkeypatch, cores):
    events, write, finish = [], build._source, pipeline.verify_plan
    xs = [UOp.param(k, dtypes.f32, (k * 100_000,)) for k in range(1, 5)]
    graph = Graph.of(xs, [x * (k + 2.0) for k, x in enumerate(xs)])  # equal kernels would be shared
    uop_ir.compile(Graph.of(xs, xs[:1]))  # which builds the pool
    monkeypatch.setattr(build, "BATCH_BYTES", 1)
    monkeypatch.setattr(cpu, "cores", lambda: cores)
    monkeypatch.setattr(build, "_source", lambda parts: events.append("cc") or write(parts))
    monkeypatch.setattr(
        pipeline,
        "verify_plan",
        lambda *args, **named: events.append("plan") or finish(*args, **named),
    )
    compiled = uop_ir.compile(graph)
    assert events.index("plan") == 4 * (cores - 1) and events.count("cc") == 4 + 1
    assert compiled.source == pipeline.render_plan(compiled.plan, compiled.context)


@pytest.mark.skipif(not cpu.vector_unit()[0], reason="needs vectors")
def test_a_kernel_is_compiled_once_when_the_rest_of_its_plan_has_settled_its_effort(monkeypatch):
    small, large = UOp.param(0, dtypes.f32, (100_000,)), UOp.param(1, dtypes.f32, (2_000_000,))
    graph, sent, write = Graph.of([small, large], [small * 2.0, large * 3.0]), [], build._source
    monkeypatch.setattr(effort, "MANY_VECTORS", 0)
    monkeypatch.setattr(build, "BATCH_BYTES", 1)
    monkeypatch.setattr(cpu, "cores", lambda: 2)
    monkeypatch.setattr(build, "_source", lambda parts: sent.extend(parts) or write(parts))
    arrays = [np.ones(x.size, np.float32) for x in (small, large) * 2]
    uop_ir.compile(graph).run(arrays)
    assert [part.is_scheduled for part in sent if part.is_reusable] == [True, False]
    assert (set(arrays[2]), set(arrays[3])) == ({2}, {3})


def starts_early():
    return find_compiler().starts_early and cpu.cores() > 1


@pytest.fixture
def early_start():
    if not starts_early():
        pytest.skip("needs GCC on Linux, and two cores")
    uop_ir.compile(scaled(5.0))  # the launcher is now built


def while_planning(monkeypatch, act):
    make = pipeline._plan
    monkeypatch.setattr(pipeline, "_plan", lambda *a, **k: (act(), make(*a, **k))[1])


def noting_commands(monkeypatch):
    started, popen = [], subprocess.Popen

    def noting(*arguments, **options):
        started.append(popen(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", noting)
    return started


def test_ctrl_c_ends_the_compiler_that_waits_for_a_plan(monkeypatch, early_start):
    started = noting_commands(monkeypatch)
    while_planning(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        uop_ir.compile(scaled())
    assert [process.returncode for process in started] == [-signal.SIGKILL]
    assert not list(DiskCache.current().folder.glob("work/*"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_stall_the_compiler_that_waits(monkeypatch, early_start):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    while_planning(monkeypatch, child.start)
    try:
        assert result(uop_ir.compile(scaled())) == [0, 2, 4, 6]
        assert child.is_alive()
    finally:
        child.kill()
        child.join()


def test_a_linker_that_cannot_wait_costs_only_another_link(monkeypatch, early_start):
    monkeypatch.setattr(build, "_EARLY_LINK", "-Wl,--no-such-option")
    started = noting_commands(monkeypatch)
    assert result(uop_ir.compile(scaled())) == [0, 2, 4, 6]
    assert [process.returncode for process in started] == [0, 1, 0]


@pytest.mark.skipif(not cpu.vector_unit()[0], reason="needs vectors")
def test_a_new_line_is_compiled_once_with_no_header_and_few_passes(monkeypatch):
    uop_ir.compile(scaled())  # the launcher is now built
    started, texts, write = noting_commands(monkeypatch), [], build._source
    monkeypatch.setattr(build, "_source", lambda parts: texts.append(write(parts)) or texts[-1])
    x = UOp.param(0, dtypes.f32, (3000,))
    uop_ir.compile(Graph.of([x], [x.apply(Op.EXP).reduce(Op.MAX)]), default_numerics="fast")
    (command, *link), (text,) = [process.args for process in started], texts
    assert len(link) == starts_early()
    assert "math.h" not in text and "uop_walk" not in text
    assert set(find_compiler().few_passes) <= set(command)


@pytest.mark.parametrize(("is_terminal", "seconds"), [(True, 0), (True, 60), (False, 0)])
def test_only_a_long_compile_on_a_terminal_shows_progress(monkeypatch, is_terminal, seconds):
    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

    screen, shows = Screen(), is_terminal and not seconds

    def slow_runtime(*arguments):
        deadline = time.monotonic() + (30 if shows else 0.05)
        while "C compiler" not in screen.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        return uop_render_c.load(*arguments)

    monkeypatch.setattr(progress, "QUIET_SECONDS", seconds)
    with contextlib.redirect_stderr(screen), uop_ir.options(runtime=slow_runtime):
        uop_ir.compile(scaled())
    if shows:
        assert "compiling: waiting for the C compiler [00:" in screen.getvalue()
        assert screen.getvalue().endswith(" \r")
    else:
        assert not screen.getvalue()


@pytest.mark.parametrize("heights", [(192, 1536), (1536, 192)])
def test_kernels_that_differ_only_in_their_count_of_tasks_each_run_their_own(heights):
    rng = np.random.default_rng(0)
    x, *weights = (rng.standard_normal((n, 576), np.float32) for n in (1, *heights))
    products = [Tensor(x) @ Tensor(w).T for w in weights]
    Tensor.realize_all(*products)
    for y, w in zip(products, weights, strict=True):
        np.testing.assert_allclose(y.numpy(), x @ w.T, atol=1e-3)


def test_a_folder_in_place_of_an_entry_is_replaced_or_cleared(made, tmp_path):
    def spoil():
        for path, _ in cache.entries():
            path.unlink()
            (path / "inside").mkdir(parents=True)

    cache = DiskCache.current()
    uop_ir.compile(scaled())
    spoil()
    for _ in range(2):
        uop_ir.compile(scaled())
    assert len(made) == 2
    cache.clear()
    uop_ir.compile(scaled())
    spoil()
    (outside := tmp_path / "outside" / "kept").mkdir(parents=True)
    (cache.folder / "link.so").symlink_to(outside.parent)
    (cache.folder / "dangling.so").symlink_to(tmp_path / "nothing")
    cache.clear()
    assert not list(cache.folder.glob("*.*")) and outside.exists()


def test_a_folder_in_place_of_the_tally_does_not_lift_the_limit(tmp_path):
    cache = DiskCache(tmp_path / "small", 1 << 20)
    cache.write("first.so", b"")
    (cache.folder / "tally").unlink()
    (cache.folder / "tally").mkdir()
    for k in range(30):
        cache.write(f"{k}.so", bytes(200_000))
    assert 0 < sum(status.st_size for _, status in cache.entries()) <= cache.limit

"""Running programs: buffers, arenas, the ABI, threads and processes."""

import ctypes
import gc
import os
import shutil
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from c_plans import LOOP, THREAD, Builder, axes, context, matmul

from uop_ir import Kernel, Plan, StageError, Storage, UOp, dtypes
from uop_render_c import load, render
from uop_render_c.abi import fixed_source
from uop_render_c.runtime import program as runtime

f32 = dtypes.f32
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def product(seed=0):
    builder = Builder()
    matmul(builder, 100, 64, 30, seed=seed)
    return builder


def running_total(size=4, zeroed=True):
    """Kernel 0 adds the input to a temporary, and kernel 1 copies that out."""
    a, b, (i,) = UOp.buffer(0, f32, 4), UOp.buffer(1, f32, 4), axes((4, LOOP))
    add = Kernel("add", (a, b), (i.end(a.at(i).store(a.at(i).load() + b.at(i).load())),), (2, 0))
    copy = Kernel("copy", (a, b), (i.end(a.at(i).store(b.at(i).load())),), (1, 2))
    storage = Storage(f32, 4, 0), Storage(f32, 4, 1), Storage(f32, size, zeroed=zeroed)
    plan = Plan(storage, (add, copy))
    return load(plan, render(plan, context()), context())


def handwritten(body, *storage, threads=2):
    """A program from C that knows only the ABI, as another renderer's would."""
    source = "#include <sched.h>\n" + fixed_source("abi.h") + body
    return load(Plan(storage, (Kernel("k", (), ()),)), source, context(threads=threads))


def test_temporaries_start_as_zeros_and_last_between_segments():
    program, other = running_total(), running_total()
    x, out = np.float32([1, 2, 3, 4]), np.zeros(4, np.float32)
    for _ in range(2):
        assert program.run([x, out]) == -1
        assert out.tolist() == [1, 2, 3, 4]
    program.run([x * 10, out], 0, 1)
    assert out.tolist() == [1, 2, 3, 4]
    other.run([x * 7, out])
    program.run([x, out], 1)
    assert out.tolist() == [10, 20, 30, 40]


def test_a_plan_with_nothing_in_it():
    plan = Plan((Storage(f32, 0, 0),), ())
    assert load(plan, render(plan, context()), context()).run([np.zeros(0, np.float32)]) == -1


def test_unfit_buffers_are_refused():
    program, good = running_total(), np.zeros(4, np.float32)
    frozen = np.frombuffer(bytes(16), np.float32)
    for buffers, message in [
        ([good], "expected 2 buffers, found 1"),
        ([good, np.zeros(3, np.float32)], "slot 1: expected an array of 4 f32, found 3 of"),
        ([np.zeros(4, np.int32), good], "slot 0: .* found 4 of int32"),
        ([good, np.zeros(8, np.float32)[::2]], "not contiguous"),
        ([good, np.zeros(17, np.uint8)[1:].view(np.float32)], "aligned"),
        ([good, frozen], "read-only"),
        ([good, [0.0] * 4], "found a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            program.run(buffers)
    references = sys.getrefcount(good)
    assert program.run([frozen, good]) == -1
    assert sys.getrefcount(good) == references


@pytest.mark.parametrize("size", [2**55, 2**70])
def test_an_arena_that_cannot_be_had_is_a_memory_error(size):
    x, out = np.ones(4, np.float32), np.zeros(4, np.float32)
    with pytest.raises(MemoryError, match="for temporaries"):
        running_total(size).run([x, out])
    assert not out.any()
    running_total().run([x, out])
    assert out.all()


def test_a_large_arena_is_let_go_once_it_is_not_needed():
    buffers, small = [np.ones(4, np.float32), np.zeros(4, np.float32)], running_total()
    running_total(2**26, zeroed=False).run(buffers)
    assert runtime._SHARED.arena.size > 2**28
    for _ in range(runtime.WASTEFUL_RUNS):
        small.run(buffers)
    assert runtime._SHARED.arena.size < 2**20


def test_more_than_two_billion_elements():
    try:
        x = np.zeros(2**32 + 8, np.uint8)  # untouched pages cost nothing
    except MemoryError:
        pytest.skip("cannot reserve 4 GB")
    param, (t,) = UOp.buffer(0, dtypes.u8, x.size), axes((5, THREAD))
    kernel = Kernel("far", (param,), (t.end(param.at(t * 2**30 + 7).store(9)),), (0,))
    plan = Plan((Storage(dtypes.u8, x.size, 0),), (kernel,))
    load(plan, render(plan, context()), context()).run([x])
    assert x[7 :: 2**30].tolist() == [9] * 5


def test_our_source_runs_under_a_runtime_of_a_few_lines(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("cc is not installed")
    builder = product()
    x, scratch = builder.buffer(np.float32([1, 2, 3])), UOp.alloc(0, f32, 5000)
    (i,) = axes((3, LOOP))
    there, back = scratch.at(i).store(x.at(i).load()), x.at(i).store(scratch.at(-i + 2).load())
    builder.kernel("reverse", i.end(there), i.end(back))
    (tmp_path / "a.c").write_text(render(builder.plan, context()))
    command = "cc -O2 -ffp-contract=off -shared -fPIC a.c -o a.so -lm"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    arrays = [array.copy() for array in builder.arrays]
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    run = ctypes.CDLL(str(tmp_path / "a.so")).uop_run
    assert run(pointers, ctypes.c_int64(0), ctypes.c_int64(2), None) == -1
    builder.compare(arrays, builder.expected(context())[1])


def test_our_runtime_takes_a_source_of_a_few_lines():
    source = (
        "int uop_run(void **b, long start, long stop, void *host) { *(float *)b[0] = 2; return 3; }"
    )
    plan, x = Plan((Storage(f32, 1, 0),), ()), np.zeros(1, np.float32)
    assert (load(plan, source, context()).run([x]), x[0]) == (3, 2)
    with pytest.raises(StageError, match="no `uop_run`"):
        load(plan, "int other;", context())


@linux
def test_a_library_is_unloaded_with_its_program():
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split("/")[-1] for line in lines if ".so" in line}

    running_total()
    gc.collect()
    before = mapped()
    program = handwritten(
        "int uop_run(void *const *b, int64_t i, int64_t j, const struct uop_host *h) { return 8; }"
    )
    assert len(mapped() - before) == 1
    del program
    assert mapped() == before


# ---- Threads and processes

# Each iteration waits for all the others, so this ends only if they run at once.
MEETING = """
static int meet(void *const *args, char *scratch, int64_t begin, int64_t end) {
  _Atomic int *arrived = args[0];
  ++arrived[0];
  for (long k = 0; arrived[0] < arrived[1]; k++, sched_yield()) if (k > 50000000) return 1;
  return -1;
}
int uop_run(void *const *buffers, int64_t start, int64_t stop, const struct uop_host *host) {
  return host->spread(host, meet, buffers, ((int *)buffers[0])[2]);
}
"""


def meeting(threads):
    return handwritten(MEETING, Storage(dtypes.i32, 3, 0), threads=threads)


def test_the_pool_runs_iterations_at_once_and_wakes_from_sleep():
    program = meeting(5)
    for _ in range(3):
        assert program.run([np.int32([0, 5, 5])]) == -1
        time.sleep(0.01)


def test_the_gil_is_released():
    program, shared = meeting(1), np.int32([0, 2, 1])
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(program.run, [[shared]] * 2)) == [-1, -1]


def test_any_thread_count_gives_the_same_bits():
    builder = product()
    expected = builder.run(context("fast", threads=1))[1]
    for threads in (2, 3, 7):
        builder.compare(builder.run(context("fast", threads=threads))[1], expected)


def test_python_threads_share_programs_but_not_temporaries():
    total, multiply, barrier = running_total(), product().program(context()), threading.Barrier(4)

    def work(seed):
        builder, x, out = product(seed), np.full(4, seed, np.float32), np.zeros(4, np.float32)
        expected = builder.run(context(threads=1))[1][2]
        for _ in range(100):
            total.run([x, out], 0, 1)
            barrier.wait(30)
            builder.arrays[2][:] = 0
            multiply.run(builder.arrays)
            total.run([x, out], 1)
            assert (out == seed).all()
            assert (builder.arrays[2] == expected).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_a_child_forked_in_the_middle_of_a_job_has_a_pool_of_its_own():
    program, stalled = meeting(2), np.int32([0, 3, 2])
    with ThreadPoolExecutor(1) as threads, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of fork with threads
        job = threads.submit(program.run, [stalled])
        while stalled[0] < 2 and not job.done():
            time.sleep(0.001)
        if (child := os.fork()) == 0:
            os._exit(program.run([np.int32([0, 2, 2])]) + 1)
        stalled[1] = 2
        assert (os.waitpid(child, 0)[1], job.result()) == (0, -1)


@linux
def test_an_idle_pool_sleeps():
    def threads():
        return set(os.listdir("/proc/self/task"))

    def activity():
        lines = "".join(Path(f"/proc/self/task/{k}/status").read_text() for k in new).splitlines()
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    program, before = meeting(12), threads()
    assert program.run([np.int32([0, 12, 12])]) == -1
    new = threads() - before
    assert new
    for _ in range(200):
        earlier = activity()
        time.sleep(0.05)
        if activity() == earlier:
            break
    assert activity() == earlier
    assert sum("sleeping" in line for line in earlier) == len(new)


@linux
def test_one_usable_core_starts_no_worker():
    script = """
import os
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import c_plans, uop_ir
builder = c_plans.Builder()
c_plans.matmul(builder, 100, 64, 30)
program = builder.program(c_plans.context(threads=uop_ir.settings().context("exact").threads))
before = set(os.listdir("/proc/self/task"))
program.run(builder.arrays)
print(len(set(os.listdir("/proc/self/task")) - before))
"""
    env = {key: value for key, value in os.environ.items() if key != "UOP_THREADS"}
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, cwd=Path(__file__).parent, env=env) == b"0\n"


STRESS = """
#include <unistd.h>
static int count_up(void *const *args, char *scratch, int64_t begin, int64_t end) {
  for (int64_t k = begin; k < end; k++) ((int *)args[0])[k] += *scratch = 1;
  return begin <= 1 && 1 < end ? 4 : end == 2000 ? 9 : -1;
}
static void *client(void *unused) {
  int cells[2000] = {0}, expected[2000] = {0};
  char scratch[6 * 64];
  for (int round = 0; round < 3000; round++) {
    struct pool_host host = {{spread, scratch}, 2 + round % 5, 64};
    int count = round % 7 ? 2 + round % 23 : 2000;
    if (spread(&host.host, count_up, (void *[]){cells}, count) != 4) return "fault";
    for (int k = 0; k < count; k++) if (cells[k] != ++expected[k]) return "count";
    if (round % 100 == 0) usleep(1000);
  }
  return 0;
}
int main(void) {
  pthread_t other;
  void *theirs;
  pthread_create(&other, 0, client, 0);
  void *ours = client(0);
  pthread_join(other, &theirs);
  return ours || theirs || client(0);
}
"""


def sanitized(folder, source, sanitizers):
    """Build and run a C program, unless this machine cannot do so even for an empty one."""
    checks = f"-fsanitize={sanitizers} -fno-sanitize-recover=all"
    command = f"gcc -O1 -Wno-psabi -ffp-contract=off {checks} a.c -lm"
    for text in ("int main(void) { return 0; }", source):
        (folder / "a.c").write_text(text)
        done = subprocess.run(f"{command} && ./a.out", shell=True, cwd=folder, capture_output=True)
        if done.returncode and text is not source:
            pytest.skip(f"gcc -fsanitize={sanitizers} does not work here")
    return done.returncode, done.stderr.decode()


def test_the_pool_has_no_data_race(tmp_path):
    source = fixed_source("abi.h") + fixed_source("pool.c") + STRESS
    assert sanitized(tmp_path, source, "thread") == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("subject", ["loops", "ops"])
def test_rendered_code_is_clean_under_address_and_undefined_sanitizers(tmp_path, subject):
    from test_c_elementwise import table
    from test_c_loops import everything

    builder = everything() if subject == "loops" else table(1)
    (tmp_path / "data").write_bytes(b"".join(array.tobytes() for array in builder.arrays))
    sizes = ", ".join(str(array.nbytes) for array in builder.arrays)
    main = f"""
#include <stdio.h>
#include <stdlib.h>
void *buffers[{len(builder.arrays)}];
int main(void) {{
  FILE *data = fopen("data", "rb");
  for (size_t k = 0, sizes[] = {{{sizes}}}; k < {len(builder.arrays)}; k++)
    if (fread(buffers[k] = malloc(sizes[k]), sizes[k], 1, data) != 1) return 1;
  return uop_run(buffers, 0, {len(builder.kernels)}, 0) != {builder.expected(context())[0]};
}}"""
    source = render(builder.plan, context()) + main
    assert sanitized(tmp_path, source, "address,undefined,float-cast-overflow") == (0, "")

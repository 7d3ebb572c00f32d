"""Inputs that would kill a C program, given to Tensor and to the `uop` command.

Most run in a process of their own, so that a crash fails one test and a limit binds only there.
"""

import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from exported import build

import uop_ir
from uop_ir.cli import main
from uop_ir.lower import calls
from uop_ir.text import limits
from uop_tensor import Tensor, dtypes, export, jit

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and /proc")
GB = 2**30


def python(*arguments, memory=None, **options):
    """Run Python, under `ulimit -v` if `memory` is given."""

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    env = os.environ | {"OPENBLAS_NUM_THREADS": "1", "UOP_THREADS": "2"}
    options |= {"capture_output": True, "text": True, "preexec_fn": memory and limit}
    return subprocess.run([sys.executable, *map(str, arguments)], env=env, **options)


def succeeds(script, memory=None):
    done = python("-c", f"from uop_tensor import *\nimport numpy as np\n{script}", memory=memory)
    assert (done.returncode, done.stderr) == (0, "")


def need_free_memory(size):
    free = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    cgroup = Path("/sys/fs/cgroup/memory.max")
    if cgroup.exists() and cgroup.read_text().strip().isdigit():
        free = min(free, int(cgroup.read_text()))
    if free < 2 * size:
        pytest.skip(f"needs {2 * size // GB} GB of free memory")


@pytest.mark.parametrize("opt", [0, 1])
@pytest.mark.parametrize("dtype", [dtypes.i32, dtypes.i64], ids=str)
def test_integer_division_and_casts(dtype, opt):
    least, most = dtype.limits
    with uop_ir.options(opt=opt):
        x, divisors = Tensor([least] * 19, dtype), Tensor([-1] * 19, dtype)
        assert Tensor.stack([x // divisors, x % divisors]).tolist() == [[least] * 19, [0] * 19]
        with pytest.raises(ZeroDivisionError):
            Tensor.stack([x // (divisors + 1), x % (divisors + 1)]).realize()
        odd = Tensor([np.nan, np.inf, -np.inf, 1e30, -1.5] * 4)
        assert odd.cast(dtype).tolist() == [0, most, least, most, -1] * 4


LOOKUPS = {
    "gather": lambda x, i: x.gather(0, i[:, None].expand(3, 17)),
    "embedding": lambda x, i: x.embedding(i),
    "index": lambda x, i: x[i, i],
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None].expand(3, 17), x[:3]),
    "scatter": lambda x, i: x.scatter(0, i[:, None].expand(3, 17), x[:3]),
    "narrow": lambda x, i: x.narrow(0, i[1], 2),
    "update_slice": lambda x, i: x.update_slice(x[:2], i[1]),
    "labels": lambda x, i: x[:3].cross_entropy(i),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_wild_index_forward_and_backward(name):
    @jit
    def step(x, index):
        y = LOOKUPS[name](x, index)
        y.square().sum().backward([x])
        return y, x.grad

    for wild in (2**63 - 1, -(2**63), 2**32, 2**32 + 1, -(2**32), 2**61, 17, -18):
        with pytest.raises(IndexError):
            x = Tensor(np.ones((5, 17)), requires_grad=True)
            Tensor.realize_all(*step(x, Tensor([0, wild, 1], dtypes.i64)))


@pytest.mark.slow
@linux
def test_more_than_two_billion_elements_are_written_moved_and_reduced():
    need_free_memory(3 * GB)
    succeeds("""
rows, columns = 2**15 + 3, 2**16 + 1
r, c = np.arange(rows) % 13, np.arange(columns) % 241
x = (Tensor(r, dtypes.u8)[:, None] + Tensor(c, dtypes.u8)).realize()
assert x.numel() > 2**31
places = np.array([0, 2**31 - 1, 2**31, 2**31 + 12345, x.numel() - 1])
want = r[places // columns] + c[places % columns]
assert x.flatten()[Tensor(places)].tolist() == want.tolist()
assert x.flatten().flip(0)[Tensor(x.numel() - 1 - places)].tolist() == want.tolist()
assert x.T[-5:, -2:].tolist() == (c[-5:, None] + r[-2:]).tolist()
assert x.max(1).tolist() == (r + 240).tolist()
assert x.flatten().sum().item() == r.sum() * columns + c.sum() * rows
""")


@pytest.mark.slow
def test_positions_past_two_billion_do_not_wrap():
    n = 2**31 + 5
    assert Tensor.arange(n, dtype=dtypes.i64)[-2:].tolist() == [n - 2, n - 1]
    assert Tensor([7]).pad([(n, 0)])[-2:].tolist() == [0, 7]
    assert Tensor.arange(n)[-1].item() == n - 1
    assert Tensor([7]).pad([(n, 0)]).argmax().item() == n


@linux
def test_a_large_temporary_is_not_on_the_stack():
    succeeds("""
import threading
def work():
    x = Tensor(np.ones((4, 1), np.float32)).expand(4, 3_000_000)
    results.append((x * 2).contiguous().softmax().cumsum(1)[:, 2].tolist())
results = []
threading.stack_size(256 << 10)
(thread := threading.Thread(target=work)).start()
thread.join()
assert np.allclose(results, [[1e-6] * 4])
""")


@linux
def test_memory_that_cannot_be_had_fails_the_step_and_changes_nothing():
    script = """
from uop_tensor.nn import AdamW
w = Tensor([1.0, 2.0], requires_grad=True)
opt = AdamW([w])
def step(n, keep):
    big = (w[:, None] * Tensor.arange(n)).contiguous()
    opt.zero_grad()
    big.square().mean().backward()
    opt.step(*[big] * keep)
for run, keep in ((step, False), (step, True), (jit(step), False)):
    try:
        run(2**29, keep)
        raise SystemExit("4 GB were found")
    except MemoryError:
        assert (w.tolist(), opt.t) == ([1, 2], 0)
step(3, False)
assert opt.t == 1 and w.tolist()[0] < 1
"""
    succeeds(script, memory=GB)


@linux
def test_with_no_room_for_a_workers_stack_the_caller_does_the_work():
    succeeds("""
import resource, uop_ir
x = Tensor(np.ones((300, 300), np.float32))
with uop_ir.options(threads=200):
    step = uop_ir.compile(uop_ir.Graph.of([x.uop], [(x @ x).uop]))
arrays = [x.numpy().ravel(), np.zeros(90_000, np.float32)]
from uop_render_c.runtime import program
program._shared_arena(1 << 28)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 100_000, -1))
step.run(arrays)
assert arrays[1].min() == arrays[1].max() == 300
""")


def chain(first, step, count):
    return f"%0 = {first}\n" + "".join(f"%{k + 1} = {step.format(k)}\n" for k in range(count))


def doubling_calls(depth):
    """A short program whose calls inline to 2^depth different nodes."""
    lines = ["%p = param 0 dtype=f32", "%f0 = sin %p", "%q = add %p 1.0", "%r = mul %p 3.0"]
    for k in range(depth):
        lines += [
            f"%a{k} = call %f{k} %q",
            f"%b{k} = call %f{k} %r",
            f"%f{k + 1} = add %a{k} %b{k}",
        ]
    lines += ["%m = buffer 1 slot=0 dtype=f32", "%v = load %m", "%x = reshape %v shape=[]"]
    return "\n".join([*lines, f"%y = call %f{depth} %x"])


PAST_A_LIMIT = {
    "lines": (lambda: "\n" * (limits.MAX_LINES + 1), "run", "lines"),
    "rank": (lambda: chain("const 1", "stack %{}", 99), "run", "axes"),
    "elements": (lambda: "%a = expand 1 shape=[99999999 99999999]", "run", "elements"),
    "buffer": (lambda: f"%a = buffer {2**40} slot=0 dtype=f32", "run", "2147483647"),
    "call depth": (lambda: chain("const 1", "call %{}", 10_001), "run", "depth"),
    "params": (lambda: chain("const 1", "param {} dtype=i32", 4097), "run", "params"),
    "loop depth": (
        lambda: (
            "".join(f"%r{k} = range 1\n" for k in range(49))
            + chain("const 0", "add %{0} %r{0}", 49)
        ),
        "run",
        "nested",
    ),
    "memory": (
        lambda: f"%a = buffer {2**30} slot=0 dtype=f32\n%v = load %a\n%t = assert %v %v",
        "run",
        "out of memory",
    ),
}


@linux
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit_there_is_a_clear_refusal_under_ulimit(name):
    text, verb, word = PAST_A_LIMIT[name]
    done = python("-m", "uop_ir", verb, "-", input=text(), memory=GB // 2)
    assert done.returncode == 2 and word in done.stdout + done.stderr, done
    assert "Traceback" not in done.stderr and len(done.stderr) < 500


@linux
def test_a_source_larger_than_memory_is_not_read_whole(tmp_path):
    with (tmp_path / "big.uir").open("wb") as file:
        file.truncate(8 * GB)  # a hole, which takes no room
    done = python("-m", "uop_ir", "run", tmp_path / "big.uir", memory=GB // 2)
    assert done.returncode == 2 and "128 MiB" in done.stdout + done.stderr


def test_inlining_stops_at_its_limit(monkeypatch):
    monkeypatch.setattr(calls, "MAX_NODES", 10_000)
    module = uop_ir.parse(doubling_calls(60))
    with pytest.raises(uop_ir.UopError, match="over 10,000 nodes"):
        uop_ir.make_plan(module.graph(results=[module["y"]]))


def test_names_and_paths_never_become_code(tmp_path, monkeypatch, capsys):
    folder = tmp_path / "é $(touch made) `touch made` '\"; *"
    folder.mkdir()
    path = folder / "-x\n#error ??.uir"
    path.write_text("""# */ #error \\
        %uop_run = buffer 2 slot=0 dtype=i32 data=[3 4]
        %float = load %uop_run
        %return = mul %float %float
        %sum = reduce %return op=add pop=1
        %t = assert %sum 25""")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UOP_CACHE", str(folder))
    assert main(["run", "--compiled", str(path)]) == 0, capsys.readouterr()
    assert not list(tmp_path.rglob("made"))


def test_a_tensors_name_never_becomes_exported_code(tmp_path):
    odd = ["*/\n#error weights", '"); é\\', "??/", "%s%n"]
    weights = {name: Tensor([float(k)]) for k, name in enumerate(odd)}

    def model(x):
        return {name: x + w for name, w in weights.items()}

    files = export(model, Tensor([10.0]), path=tmp_path)
    assert not any(b"#error weights" in path.read_bytes() for path in files)
    printed = subprocess.check_output(build(tmp_path), cwd=tmp_path, text=True)
    assert [line.split()[-1] for line in printed.splitlines()] == ["10", "11", "12", "13"]

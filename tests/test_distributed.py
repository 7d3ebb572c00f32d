"""Data-parallel training, under a real mpiexec, over loopback and shared memory."""

import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from uop_ir.cli import main
from uop_tensor import nn
from uop_tensor.distributed import link

ROOT = Path(__file__).resolve().parent.parent
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
LOOPBACK = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm", "MPIR_CVAR_CH4_NETMOD": "ucx"}
LOOPBACK |= {"OMPI_MCA_btl": "self,vader"}
TRAIN = ["-m", "uop_ir", "train", "--distributed"]
DEADLINE = 150  # no test is timed; this only tells a hang from a slow machine

PRELUDE = """
import os, signal, sys, time
import numpy as np
import uop_ir
from uop_tensor import Tensor, jit, nn
from uop_tensor.distributed import World
"""


@pytest.fixture
def mpiexec(tmp_path, monkeypatch):
    """Starts ranks of Python. Any that are left at the end are stopped by their own launcher."""
    if not (MPIEXEC and importlib.util.find_spec("mpi4py")):
        if os.environ.get("UOP_TEST_MPI") == "required":
            pytest.fail("mpi4py or mpiexec is missing")
        pytest.skip("needs mpi4py and mpiexec: pip install mpi4py mpich")
    monkeypatch.chdir(tmp_path)
    is_hydra = "HYDRA" in version()
    flags = (
        "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1" if is_hydra else "--oversubscribe"
    )
    jobs = []

    def start(ranks, *args, wait=True):
        command = [MPIEXEC, *flags.split(), "-n", str(ranks), sys.executable, *args]
        env = {k: v for k, v in os.environ.items() if k != "UOP_THREADS"} | LOOPBACK
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        jobs.append(job := subprocess.Popen(command, env=env, text=True, **pipes))
        return finished(job) if wait else job

    yield start
    for job in jobs:
        if job.poll() is None:
            job.terminate()
            job.wait()


def version():
    return subprocess.check_output([MPIEXEC, "--version"], text=True)


def finished(job):
    out, err = job.communicate(timeout=DEADLINE)
    return subprocess.CompletedProcess(job.args, job.returncode, out, err)


def ends(pid):
    """mpiexec may return a moment before the ranks that it has killed are gone."""
    for _ in range(DEADLINE * 10):
        try:
            if Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z":
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.1)
    return False


def script(text):
    Path("script.py").write_text(PRELUDE + textwrap.dedent(text))
    return "script.py"


def train_alone(capsys, *flags):
    assert main(["train", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "model", "batch"), [(4, "mlp", 127), (2, "cnn", 9), (4, "mlp", 3)]
)
def test_ranks_follow_one_process(mpiexec, capsys, ranks, model, batch):
    flags = f"--model {model} --batch-size {batch} --steps 30".split()
    alone = train_alone(capsys, *flags, "--save", "alone")
    job = mpiexec(ranks, *TRAIN, *flags, "--json", "--save", "shared")
    assert job.returncode == 0, job.stderr
    shared = json.loads(job.stdout)  # which would fail if a second rank printed
    assert job.stderr.count("bundled") == 1
    np.testing.assert_allclose(shared["losses"], alone["losses"], rtol=2e-5)
    ours, theirs = nn.load("shared"), nn.load("alone")
    assert ours.keys() == theirs.keys()
    assert ours["run"].numpy().tobytes() == theirs["run"].numpy().tobytes()
    assert sorted(os.listdir()) == ["alone", "shared"]


OWN_LOOP = """
    class Net:
        def __init__(self):
            self.a, self.b, self.spare = nn.Linear(5, 8), nn.Linear(8, 3), nn.Linear(2, 2)

    def train(world, wrap):
        Tensor.manual_seed(world.rank if world else 0)
        net = Net()
        opt = nn.AdamW(nn.parameters(net), lr=0.02, wd=0.1)
        schedule = nn.CosineAnnealingLR(opt, 20)
        if world:
            world.broadcast({"net": net, "opt": opt})

        @wrap
        def step(x, y):
            loss = net.b(net.a(x).tanh()).cross_entropy(y)
            opt.zero_grad()
            loss.backward()
            if world:
                loss = world.average_gradients(opt.params, loss, count=y.ne(-100).sum())
            nn.clip_grad_norm(opt.params, 0.3)
            opt.step(loss)
            schedule.step()
            return loss

        losses = []
        for k in range(12):
            x, y = Tensor.rng.normal(size=(7, 5)), Tensor.rng.integers(3, size=7)
            y[k % 7] = -100
            x, y = world.shard(x, y) if world else (x, y)
            losses.append(step(Tensor(x), Tensor(y)).item())
        return losses, np.concatenate([p.numpy().ravel() for p in opt.params])

    cores = uop_ir.settings().threads
    with World() as world:
        assert uop_ir.settings().threads == max(1, cores // world.size)
        for name, wrap in (("jit", jit), ("plain", lambda f: f)):
            np.savez(f"{name}{world.rank}", *train(world, wrap))
        np.savez(f"alone{world.rank}", *train(None, jit))

        mean = jit(lambda x: world.mean(world.mean(x, count=world.rank + 1) + x, count=1))
        ranks = np.arange(world.size)
        for k in (1.0, 2.0):
            expected = k * (np.average(ranks, weights=ranks + 1) + ranks.mean())
            assert abs(mean(Tensor(k * world.rank)).item() - expected) < 1e-5

        world.broadcast([])
        np.save(f"mask{world.rank}", Tensor.ones(64).dropout(0.5, True).numpy())
    assert uop_ir.settings().threads == cores
"""


@pytest.mark.slow
def test_a_users_loop_ends_with_identical_parameters(mpiexec):
    ranks = 4
    job = mpiexec(ranks, script(OWN_LOOP))
    assert job.returncode == 0, job.stderr
    alone = list(np.load("alone0.npz").values())
    for name in ("jit", "plain"):
        first, *others = (list(np.load(f"{name}{k}.npz").values()) for k in range(ranks))
        for other in others:
            assert [x.tobytes() for x in other] == [x.tobytes() for x in first]
        for ours, theirs in zip(first, alone, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    assert len({np.load(f"mask{k}.npy").tobytes() for k in range(ranks)}) == ranks


@pytest.mark.slow
def test_a_jitted_step_is_two_plans_and_one_all_reduce(mpiexec):
    code = """
        with World() as world:
            layer, norm = nn.Linear(64, 64), nn.BatchNorm1d(64)
            opt = nn.SGD(nn.parameters([layer, norm]))
            nn.train()

            @jit
            def step(x):
                loss = norm(layer(x)).dropout(0.1).square().mean()
                opt.zero_grad()
                loss.backward(opt.params)
                shared = world.average_gradients(opt.params, loss, count=len(x))
                opt.step()
                return loss, shared

            with uop_ir.options(debug=2):
                step(Tensor.ones(16, 64))
                before = world._link.count
                print("again", file=sys.stderr)
                os.environ["UOP_JIT_CHECK"] = "1"
                step(Tensor.ones(16, 64))
            assert world._link.count == before + 1
            assert norm.num_batches_tracked.item() == 2
    """
    job = mpiexec(1, script(code))
    assert job.returncode == 0, job.stderr
    first, second, _ = job.stderr.partition("again")[2].split("realize:")
    assert " r_" in first and " e_" in second
    assert " r_" not in second  # the forward pass is not run again for the loss or the statistics


FAILURES = {
    "killed": ("os.kill(os.getpid(), signal.SIGKILL)", "(?i)killed|signal 9"),
    "raises": ("raise KeyError('oh no')", "(?s)rank 1 of 2: Traceback.*KeyError: 'oh no'"),
    "bad label": ("y = Tensor([7])", "(?s)rank 1 of 2: .*IndexError"),
    "leaves early": ("break", "rank 0 of 2: rank 1 has finished"),
    "exits": ("sys.exit('enough')", "rank 1 of 2: exit: enough"),
    "exits with 256": ("sys.exit(256)", "rank 1 of 2: exit: 256"),
    "stuck": ("time.sleep(1000)", "rank 0 of 2: waited 2 s"),
    "drifts": ("layer.bias.assign(layer.bias + 1)", "rank 1 of 2: these differ .*: bias"),
    "skips a gradient": ("wanted = wanted[:1]", "parameter 1 has a gradient on only some"),
}


@pytest.mark.slow
@pytest.mark.parametrize("failure", FAILURES)
def test_trouble_on_one_rank_ends_them_all(mpiexec, failure):
    action, message = FAILURES[failure]
    code = f"""
        with World() as world:
            open(f"pid{{world.rank}}", "w").write(str(os.getpid()))
            layer, y = nn.Linear(2, 3), Tensor([1])
            wanted = params = nn.parameters(layer)
            for step in range(4):
                if step == 2 and {failure == "stuck"}:
                    world._link.timeout = 2  # only now, since compiling may take longer
                if step == 2 and world.rank == 1:
                    {action}
                layer.weight.grad = layer.bias.grad = None
                loss = layer(Tensor.ones(1, 2)).cross_entropy(y).backward(wanted)
                world.average_gradients(params, loss, count=1)
            else:
                world.check_same(layer)
        print("finished")
    """
    job = mpiexec(2, script(code))
    assert job.returncode != 0 and "finished\n" not in job.stdout
    assert re.search(message, job.stdout + job.stderr), job.stdout + job.stderr
    assert all(ends(Path(f"pid{rank}").read_text()) for rank in range(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", ["2 + world.rank", "3 - world.rank", "(1, 2)[:: 1 - 2 * world.rank]"]
)
def test_ranks_that_average_different_shapes_get_no_answer(mpiexec, shape):
    code = f"""
        with World() as world:
            print("answer", world.mean(Tensor.ones({shape}), count=1).tolist(), flush=True)
    """
    job = mpiexec(2, script(code))
    assert job.returncode != 0 and "answer" not in job.stdout
    assert re.search("different shapes|(?i:truncated)", job.stderr), job.stderr  # ours, or MPI's


@pytest.mark.slow
def test_mistaken_arguments_are_refused(mpiexec):
    code = """
        from pytest import raises
        from uop_tensor import ExportError, export

        x = np.zeros(4)
        with World() as world:
            for batch in ((x, x), {"x": x}, 3):
                with raises(TypeError, match="shard"):
                    world.shard(batch)
            for method in (world.broadcast, world.check_same):
                for obj in (x, 3, {"x": x}):
                    with raises(ValueError, match="holds no tensors"):
                        method(obj)
            with raises(ValueError, match="count must be one number"):
                world.mean(Tensor(x), count=Tensor([1, 2]))
            with raises(ExportError, match="no MPI"):
                export(lambda x: world.mean(x, count=1), x, path="out")
    """
    job = mpiexec(1, script(code))
    assert job.returncode == 0, job.stderr


@pytest.mark.slow
def test_a_rank_that_fails_before_it_joins_ends_the_others(mpiexec):
    code = """
        assert "1" not in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK"))
        with World(start_timeout=1):
            print("joined")
    """
    job = mpiexec(2, script(code))
    assert job.returncode != 0 and "joined" not in job.stdout
    assert "not every rank opened its World" in job.stderr or "HYDRA" not in version()


@pytest.mark.slow
def test_a_mistake_that_only_rank_0_sees_ends_the_command(mpiexec):
    job = mpiexec(2, *TRAIN, "--save", "nowhere/model")
    assert job.returncode != 0
    assert "rank 0 of 2: --save" in job.stderr and "Traceback" not in job.stderr


@pytest.mark.slow
def test_ctrl_c_on_one_rank_saves_a_run_that_resumes(mpiexec, capsys):
    code = """
        from uop_ir.cli import main
        from uop_tensor.train.shared import SharedRun

        def step(self, images, step=SharedRun.step):
            if self.world.rank == 1 and len(self.losses) == 5:
                os.kill(os.getpid(), signal.SIGINT)
            step(self, images)

        SharedRun.step = step
        sys.exit(main("train --distributed --steps 30 --save half".split()))
    """
    job = mpiexec(2, script(code))
    assert job.returncode == 128 + signal.SIGINT and "interrupted at step 7" in job.stderr
    job = mpiexec(2, *TRAIN, "--resume", "half", "--json")
    alone = train_alone(capsys, "--steps", "30")
    np.testing.assert_allclose(json.loads(job.stdout)["losses"], alone["losses"][7:], rtol=2e-5)


@pytest.mark.slow
def test_the_manuals_loop_runs(mpiexec):
    page = (ROOT / "docs/distributed.md").read_text("utf-8")
    Path("loop.py").write_text(page.split("```python\n")[1].split("```")[0])
    job = mpiexec(2, "loop.py")
    assert job.returncode == 0, job.stderr
    first, *_, last = (float(line.split()[-1]) for line in job.stdout.splitlines())
    assert last < first / 2


def test_without_mpi4py_the_command_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert main(["train", "--distributed"]) == 2
    assert "pip install mpi4py mpich" in capsys.readouterr().err


def test_a_rank_that_open_mpi_has_bound_to_one_core_says_so(monkeypatch, recwarn):
    mine = mock.Mock(rank=0, **{"comm.Split_type.return_value.allgather": lambda x: [x, {-1}]})
    monkeypatch.setattr(link, "usable_cores", lambda affinity=True: 1 if affinity else 8)
    monkeypatch.delenv("UOP_THREADS", raising=False)
    assert link.Link.share_of_cores(mine) == 1 and not recwarn
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.warns(RuntimeWarning, match="1 of the 4 cores.*--bind-to none"):
        link.Link.share_of_cores(mine)

"""Tensors in a process that forks, starts others, or lives long."""

import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

import uop_ir
from uop_tensor import Tensor, jit, nn
from uop_tensor.engine import random, run

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
NOBODY = 65534


def train(width):
    """The last of three losses. The products are large enough for the pool."""
    rng = np.random.default_rng(width)
    x, w = Tensor(rng.random((128, 200))), Tensor(rng.random((200, width)), requires_grad=True)
    opt = nn.SGD([w], lr=1e-3)

    @jit
    def step():
        opt.zero_grad()
        loss = (x @ w).square().mean().backward()
        opt.step(loss)
        return loss

    with uop_ir.options(threads=2):
        return [step() for _ in range(3)][-1]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_after_compute(method):
    before = train(64).item()
    with multiprocessing.get_context(method).Pool(2) as pool:
        known, new = pool.map_async(train, [64, 48]).get(timeout=120)
    assert known.item() == before == train(64).item()
    assert new.item() == train(48).item()


def draw():
    assert Tensor.ones(9).dropout(0.5, training=True).numpy().max() in (0, 2)


def exit_code_of_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


def test_a_child_forked_while_another_thread_trains():
    want, stop, losses = train(64).item(), threading.Event(), []

    def busy():
        while not stop.is_set():
            losses.append(train(64).item())

    (thread := threading.Thread(target=busy)).start()
    try:
        codes = [exit_code_of_fork(lambda: sys.exit(train(64).item() != want)) for _ in range(5)]
    finally:
        stop.set()
        thread.join()
    assert codes == [0] * 5 and set(losses) == {want}


def test_a_child_forked_while_the_generator_is_locked():
    with random._shared.lock:  # as another thread may hold it
        assert exit_code_of_fork(draw) == 0


def test_a_child_that_exits_leaves_its_parents_temporary_cache(tmp_path):
    (tmp_path / "file").touch()
    script = """
import os, sys
from uop_tensor import Tensor
assert (Tensor([1]) + 1).item() == 2
if not os.fork():
    sys.exit((Tensor([1]) * 3).item() != 3)
assert os.wait()[1] == 0 and (Tensor([1]) - 5).item() == -4
"""
    env = os.environ | {"UOP_CACHE": str(tmp_path / "file" / "cache")}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)


@linux
def test_plans_and_their_libraries_are_let_go(monkeypatch):
    def libraries():
        gc.collect()
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split("/", 1)[1] for line in lines if ".so" in line}

    assert run.steps.variants.limit <= 1024
    monkeypatch.setattr(run.steps, "variants", type(run.steps.variants)(4))
    (Tensor([1.0]) + 1).realize()
    before = libraries()
    for n in range(2, 14):
        assert (Tensor(np.ones(n)) * 7.25).sum().item() == n * 7.25
    assert 0 < len(libraries() - before) <= 4


def test_a_read_only_home_is_not_needed(monkeypatch):
    def compute():
        if not os.geteuid():  # root can write anywhere
            os.setuid(NOBODY)
        if not (os.access(uop_ir.__file__, os.R_OK) and os.access(tempfile.gettempdir(), os.W_OK)):
            sys.exit(77)
        assert not os.access(home, os.W_OK)
        assert (Tensor([2]) * 4321).item() == 8642

    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o555)
        monkeypatch.setenv("HOME", home)
        monkeypatch.delenv("UOP_CACHE")
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        code = exit_code_of_fork(compute)
        if code == 77:
            pytest.skip("an ordinary user cannot read this installation")
        assert (code, os.listdir(home)) == (0, [])

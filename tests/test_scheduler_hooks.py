"""Choosing a scheduler, and the book's two hooks, as a Tensor program does."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import uop_ir
from uop_kernelize import Loops
from uop_tensor import Tensor, jit, plan


@pytest.fixture(autouse=True)
def hooks_are_unset_afterwards():
    yield
    Tensor.opt = Tensor.fuse_reduce = None


def textbook(work, context):
    return Loops(work.axes + work.fold_axes)


def layer():
    return (Tensor.randn(24, 16) @ Tensor.randn(16, 40)).relu()


def schedule_of(y):
    return plan(y).kernels[-1].note.schedules[0].split(": ")[1]


def test_tensor_opt_sets_the_scheduler_on_every_thread_until_it_is_unset():
    assert Tensor.opt is None and schedule_of(layer()).startswith("Tiles")
    Tensor.opt = textbook
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: schedule_of(layer())).result().startswith("Loops")
    with uop_ir.options(scheduler="default"):
        assert Tensor.opt is textbook and schedule_of(layer()).startswith("Tiles")
    Tensor.opt = None
    assert schedule_of(layer()).startswith("Tiles")


def test_a_jitted_function_follows_a_hook_that_is_set_after_its_first_call():
    seen, f, x = [], jit(lambda x: (x @ x).relu()), Tensor(np.eye(9, dtype=np.float32))
    f(x)
    Tensor.opt = lambda work, context: seen.append(work.sizes)
    assert f(x).sum().item() == 9 and {"i0": 9, "i1": 9, "k0": 9} in seen


def test_tensor_fuse_reduce_keeps_reductions_apart_or_fuses_them():
    def kernels(allowed, opt):
        Tensor.fuse_reduce = allowed
        with uop_ir.options(opt=opt):
            return len(plan(layer()).kernels)

    assert [kernels(x, 1) for x in (None, False, True, lambda reduction, reader: 0)] == [1, 2, 1, 2]
    assert [kernels(x, 0) for x in (None, False, True, lambda reduction, reader: 1)] == [2, 2, 1, 1]


@pytest.mark.parametrize(("hook", "value"), [("opt", 2), ("fuse_reduce", "no")])
def test_a_hook_refuses_what_it_cannot_be(hook, value):
    with pytest.raises(uop_ir.SettingError, match=repr(value)):
        setattr(Tensor, hook, value)
    assert getattr(Tensor, hook) is None
    with pytest.raises(uop_ir.SettingError, match="no option is called shedule"):
        uop_ir.configure(shedule=textbook)


def test_the_variable_chooses_a_scheduler_and_debug_prints_its_schedules(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from uop_kernelize import Tiles\ndef run(work, context): return Tiles('i1', 4, rows=3)"
    )
    program = "from uop_tensor import Tensor as T; (T.randn(9, 5) @ T.randn(5, 8)).realize()"
    env = os.environ | {"UOP_SCHEDULER": "mine:run", "UOP_DEBUG": "3"}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert "# i0=9 i1=8, sum over k0=5: Tiles(lane='i1', lanes=4, rows=3)" in done.stderr

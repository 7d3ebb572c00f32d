"""Replacing files: all or none, beside other writers, and after one that was killed."""

import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from uop_ir import replacing

KILLED = """
import os, pathlib, sys, uop_ir
with uop_ir.replacing([pathlib.Path(sys.argv[1])]) as (draft,):
    draft.write_text("half")
    os.kill(os.getpid(), 9)
"""


def write(path, text):
    with replacing([path]) as (draft,):
        draft.write_text(text)


def test_a_dead_writers_draft_is_cleared_and_a_live_ones_is_not(tmp_path):
    with replacing([tmp_path / "slow"]) as (draft,):
        draft.write_text("slow")
        for name in "abc":
            assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / name]).returncode == -9
        assert sorted(x.read_text() for x in tmp_path.rglob("*.draft")) == ["half", "slow"]
        write(tmp_path / "quick", "quick")
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {k: k for k in ("slow", "quick")}


def test_a_failure_replaces_nothing(tmp_path):
    write(tmp_path / "a", "old")
    with pytest.raises(KeyboardInterrupt), replacing([tmp_path / "a", tmp_path / "b"]) as drafts:
        drafts[0].write_text("new")
        raise KeyboardInterrupt
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]


def test_many_writers_share_a_folder(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: write(tmp_path / str(k), str(k)), range(200)))
    assert sorted(int((tmp_path / name).read_text()) for name in os.listdir(tmp_path)) == [
        *range(200)
    ]


def test_a_writer_does_not_trust_a_lock_that_was_replaced_while_it_waited(tmp_path, monkeypatch):
    flock, replaced = fcntl.flock, []

    def lock_late(file, how):
        if not replaced:  # one cleaner removes the lock, and another makes it again
            replaced.append(lock := Path(file.name))
            lock.unlink()
            lock.touch()
        flock(file, how)

    monkeypatch.setattr(fcntl, "flock", lock_late)
    with replacing([tmp_path / "slow"]) as (draft,):
        draft.write_text("slow")
        write(tmp_path / "quick", "quick")
    assert replaced
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {k: k for k in ("slow", "quick")}


def test_a_cleaner_does_not_trust_a_lock_that_was_replaced_after_it_was_opened(
    tmp_path, monkeypatch
):
    folder = tmp_path / f".uop-drafts-{os.getuid()}" / "new"
    folder.mkdir(parents=True)
    flock = fcntl.flock

    def lock_late(file, how):
        if how & fcntl.LOCK_NB:  # another cleaner removes the lock, and the writer makes it again
            (folder / "lock").unlink()
            flock(held.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX)
            (folder / "0.draft").write_text("live")
        flock(file, how)

    monkeypatch.setattr(fcntl, "flock", lock_late)
    with ExitStack() as held:
        write(tmp_path / "quick", "quick")
        assert (folder / "0.draft").read_text() == "live"

"""Finding a compiler, and the disk cache under every fault that we can cause."""

import argparse
import contextlib
import multiprocessing
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from uop_ir import DiskCache, SettingError, UopError
from uop_render_c import cache_command
from uop_render_c.abi import CUT
from uop_render_c.runtime import build, cache, compiler

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="cc is not installed")

NOBODY = 65534
RUN_A_PLAN = """
import c_plans
builder = c_plans.Builder()
builder.map("twice", lambda x: x * 2, [1.0, 2.0], lanes=2)
assert builder.run(c_plans.context())[1][1].tolist() == [2, 4]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UOP_CACHE", str(tmp_path / "mon café's cache"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("UOP_CACHE_MB", raising=False)
    return DiskCache.current().folder


@pytest.fixture
def wrap(tmp_path, monkeypatch):
    """Sets CC to a script that logs each start, and runs some shell before the real compiler."""

    def wrap(before=""):
        script, log = tmp_path / "my cc", tmp_path / "log"
        log.touch()
        script.write_text(f'#!/bin/sh\necho >> {shlex.quote(str(log))}\n{before}\nexec cc "$@"\n')
        script.chmod(0o755)
        monkeypatch.setenv("CC", str(script))
        compiler._find.cache_clear()
        return lambda: len(log.read_text())

    return wrap


def entries():
    return DiskCache.current().entries()


def answer(n, padding=1):
    """Build, load, call and unload a function that returns n."""
    library = cache.library(f"char pad[{padding}] = {{1}}; int answer(void) {{ return {n}; }}")
    result = library.answer()
    sys.modules["_ctypes"].dlclose(library._handle)
    return result


def python(script, **options):
    return subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parent, **options)


def test_a_warm_process_starts_no_compiler(wrap, folder):
    starts = wrap()
    assert python(RUN_A_PLAN).wait() == 0
    assert starts() == len(entries()) == 2  # the plan, and the pool
    assert python(RUN_A_PLAN).wait() == 0
    assert starts() == 2


def test_the_key_holds_the_source_compiler_flags_and_processor(wrap, monkeypatch):
    starts = wrap()
    assert (answer(1), answer(1), answer(2), starts()) == (1, 1, 2, 2)
    wrap("# a new version")
    assert (answer(1), starts()) == (1, 3)
    monkeypatch.setenv("CC", shlex.quote(os.environ["CC"]) + " -g")
    assert (answer(1), starts()) == (1, 4)
    features = compiler.cpu.description()
    monkeypatch.setattr(compiler.cpu, "description", lambda: (*features, "another"))
    compiler._find.cache_clear()
    assert (answer(1), starts()) == (1, 5)


def test_a_big_source_is_compiled_in_parallel_pieces(wrap):
    starts = wrap()
    padding = " " * (build.BATCH_BYTES // 2)
    pieces = [f"int f{k}(void) {{ return BASE + {k}; }}{padding}" for k in range(5)]
    library = cache.library(CUT.join(["#define BASE 10", *pieces]))
    assert [library[f"f{k}"]() for k in range(5)] == [10, 11, 12, 13, 14]
    assert starts() == 3 + 1


@pytest.mark.slow
def test_sixteen_processes_start_on_one_empty_cache(folder):
    processes = [python(RUN_A_PLAN) for _ in range(16)]
    assert [process.wait() for process in processes] == [0] * 16
    assert len(entries()) == 2
    assert not list(folder.glob("work/*"))


def test_a_process_killed_while_compiling_leaves_no_entry(wrap, folder, tmp_path):
    stall = tmp_path / "stall"
    stall.touch()
    wrap(f"if [ -e {shlex.quote(str(stall))} ]; then echo half > out.so; sleep 3; fi")
    process = python(RUN_A_PLAN, start_new_session=True)
    while not list(folder.glob("work/*/out.so")) and process.poll() is None:
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    stall.unlink()
    assert not entries()
    for litter in folder.glob("work/*"):
        os.utime(litter, (0, 0))
    assert python(RUN_A_PLAN).wait() == 0
    assert not list(folder.glob("work/*"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_interrupted_compile_stops_the_compilers_children(wrap, tmp_path):
    note = tmp_path / "pid"
    wrap(f"sleep 20 &\necho $! > {shlex.quote(str(note))}\nsleep 0.3\nkill -INT $PPID\nwait")
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            answer(1)
    finally:
        signal.signal(signal.SIGINT, usual)

    def is_running():
        with contextlib.suppress(OSError):
            status = Path("/proc", note.read_text().strip(), "stat").read_text()
            return status.rpartition(")")[2].split()[0] != "Z"

    deadline = time.monotonic() + 5
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_running()
    assert not list(DiskCache.current().folder.glob("work/*"))


@pytest.mark.parametrize("damage", ["truncated", "empty", "flipped", "foreign"])
def test_a_damaged_library_is_rebuilt(folder, damage):
    answer(2)
    ((other, _),) = entries()
    answer(1)
    (path,) = set(folder.glob("*.so")) - {other}
    good = path.read_bytes()
    flipped = good[:4100] + bytes([good[4100] ^ 1]) + good[4101:]
    bad = {
        "truncated": good[:5000],
        "empty": b"",
        "flipped": flipped,
        "foreign": other.read_bytes(),
    }
    path.write_bytes(bad[damage])
    assert answer(1) == 1
    assert path.read_bytes() != bad[damage]


def test_a_full_disk_under_the_cache_falls_back_on_a_temporary_folder(wrap, folder):
    starts = wrap('case "$(pwd -P)" in *compiled-*) ulimit -f 1;; esac')  # writes there fail
    assert (answer(1), starts()) == (1, 2)
    assert not list(folder.glob("work/*"))


def test_with_every_disk_full_the_error_is_ours():
    script = """
import resource, uop_ir, uop_render_c.runtime.cache
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
try:
    uop_render_c.runtime.cache.library("int x;")
except uop_ir.UopError as error:
    print(error)
"""
    assert b"in a temporary folder" in python(script, stdout=subprocess.PIPE).communicate()[0]


def test_a_home_that_cannot_be_made_is_not_needed(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.delenv("UOP_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    assert DiskCache.current().folder.is_relative_to(tmp_path)
    assert answer(1) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_read_only_cache_is_read_and_not_written(monkeypatch):
    def as_an_ordinary_user():
        if not os.geteuid():  # root can write anywhere
            os.setuid(NOBODY)
        tempfile.tempdir = None  # root's choice may be closed to this user
        with tempfile.TemporaryDirectory() as root:
            monkeypatch.setenv("UOP_CACHE", root)
            answer(1)
            (folder := DiskCache.current().folder).chmod(0o500)
            (folder / "work").chmod(0o500)
            assert not os.access(folder, os.W_OK)
            assert (answer(2), len(entries())) == (2, 1)
            monkeypatch.delattr(compiler.Jobs, "start")
            assert answer(1) == 1

    answer(0)  # imports all that is needed, as that user may not be able to read this Python
    child = multiprocessing.get_context("fork").Process(target=as_an_ordinary_user)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_the_cache_is_private(wrap, folder, monkeypatch):
    starts = wrap()
    answer(1)
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)  # what it holds can no longer be trusted
    assert (answer(1), starts(), folder.stat().st_mode & 0o777) == (1, 2, 0o700)

    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    folder.rename(DiskCache.current().folder)  # our name, another's folder
    assert (answer(1), answer(2), starts(), len(entries())) == (1, 2, 4, 1)


def test_the_least_recently_used_go_when_the_cache_is_full(wrap, folder, monkeypatch):
    starts = wrap()
    monkeypatch.setenv("UOP_CACHE_MB", "1")
    for n in (1, 2, 1, 3, 1):
        assert answer(n, padding=400_000) == n
        time.sleep(0.02)  # file times are coarse
    assert (starts(), len(entries())) == (3, 2)
    monkeypatch.setenv("UOP_CACHE_MB", "lots")
    with pytest.raises(SettingError, match="UOP_CACHE_MB=lots"):
        answer(1)


def test_the_cache_command(folder, capsys):
    def command(action):
        assert cache_command.run(argparse.Namespace(action=action)) == 0
        return capsys.readouterr().out

    assert "libraries: 0" in command("info")
    assert "removed 0" in command("clear")
    answer(1)
    (folder.parent / "data").touch()
    assert f"{folder}\nlibraries: 1" in command("info")
    assert "removed 1" in command("clear")
    assert not entries()
    assert (folder.parent / "data").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("no-such-compiler", "CC=no-such-compiler: no such program"),
        ("cc 'unclosed", "is not a command"),
        ("false", "failed with status 1"),
        ("true", "wrote no library"),
        ("cc --no-such-flag", "no-such-flag"),
    ],
)
def test_a_wrong_compiler_is_named(monkeypatch, setting, message):
    monkeypatch.setenv("CC", setting)
    with pytest.raises(UopError, match=message):
        answer(1)


def test_without_a_compiler_ziglang_is_used_or_suggested(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(UopError, match="Install gcc or clang"):
        compiler.find_compiler()
    monkeypatch.delitem(sys.modules, "ziglang")
    (tmp_path / "ziglang.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert compiler.find_compiler().command == (sys.executable, "-m", "ziglang", "cc")


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_a_script_named_gcc_gets_no_flag_that_only_gcc_knows(monkeypatch, tmp_path):
    script = tmp_path / "gcc"
    script.write_text('#!/bin/sh\nexec clang "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", shlex.quote(str(script)))
    assert answer(1) == 1

"""A Mac and Windows, on stand-ins, and what `uop doctor` says of a machine."""

import os
import shutil
import subprocess
import sys

import pytest

import uop_ir
from uop_ir.cli import doctor, main
from uop_ir.swap import cores, system
from uop_render_c import cpu
from uop_render_c.runtime import compiler

STORE = "%b = buffer 1 dtype=i32 slot=0\n%v = shrink %b 0 shape=[]\n%s = store %v 1\n"
STORE += "%out = after %b %s\n"
WINDOWS = """
import os, signal, subprocess, sys, ctypes, random, threading, numpy
for name in "geteuid getuid fork register_at_fork killpg getpgid sched_getaffinity".split():
    vars(os).pop(name, None)
del signal.SIGKILL, signal.SIGUSR1
sys.modules.update(fcntl=None, resource=None)
ctypes.CDLL = lambda *args: sys.exit("Traceback: a library was opened")
"""


def python(code, folder, **env):
    env = os.environ | {"UOP_CACHE": str(folder / "cache")} | env
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


@pytest.fixture
def mac(tmp_path, monkeypatch):
    """Its `cc` only asks for the developer tools. A stand-in for ziglang runs the real compiler."""
    (tmp_path / "ziglang.py").write_text(
        f"import os, sys\nos.environ['PATH'] = {os.environ['PATH']!r}\n"
        "assert '--version' in sys.argv or os.path.isdir(os.environ['ZIG_GLOBAL_CACHE_DIR'])\n"
        "os.execvp('cc', sys.argv[1:])\n"
    )
    (tmp_path / "cc").write_text("#!/bin/sh\necho 'No developer tools were found' >&2\nexit 1\n")
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.delenv("ZIG_GLOBAL_CACHE_DIR", raising=False)
    return {"PATH": str(tmp_path), "PYTHONPATH": str(tmp_path), "CC": ""}


def test_past_a_stub_the_runtime_and_the_grader_both_find_zig(mac, tmp_path):
    (tmp_path / "case.uir").write_text(f"# render\n{STORE}")
    check = ["check", "cli", "--command", f"{sys.executable} -m uop_ir", "case.uir"]
    code = "from uop_tensor import Tensor; print(Tensor([1, 2]).sum().item())\n"
    done = python(f"{code}from uop_ir.cli import main; exit(main({check}))", tmp_path, **mac)
    assert (done.returncode, done.stdout[:2]) == (0, "3\n"), done.stdout + done.stderr
    assert done.stderr.count("zig first builds") == 1
    [folder] = tmp_path.glob("cache/*/tools/zig")
    uop_ir.DiskCache(folder.parent.parent, 0).clear()
    assert not folder.exists()


def test_a_stub_alone_is_named_and_a_later_compiler_is_preferred(mac, tmp_path, monkeypatch):
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "clang").symlink_to(shutil.which("cc"))
    monkeypatch.setenv("CC", "")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(uop_ir.CompilerError, match=r"cc is there, but does not work.*ziglang"):
        uop_ir.c_compiler()
    monkeypatch.setenv("PATH", f"{tmp_path}:{tmp_path / 'more'}")
    assert uop_ir.c_compiler().command == (str(tmp_path / "more" / "clang"),)


def test_without_cpuinfo_the_vectors_are_the_same_and_the_host_name_is_no_part(monkeypatch):
    def no_file(*args, **named):
        raise FileNotFoundError

    usual, found = cpu.vector_unit(), set()
    monkeypatch.setattr(system, "open", no_file, raising=False)
    monkeypatch.setattr(cpu, "description", system.describe_processor.__wrapped__)
    for name in ("at-home.local", "dhcp-7.campus"):
        monkeypatch.setattr(system.platform, "node", lambda name=name: name)
        found.add(compiler._find.__wrapped__(uop_ir.c_compiler()).identity)
    assert len(found) == 1 and cpu.vector_unit() == usual


def test_no_more_compilers_run_than_the_quota_allows(monkeypatch, tmp_path):
    monkeypatch.setattr(cores, "cgroup_cores", lambda: 1)
    jobs, started = compiler.Jobs(compiler.find_compiler(), tmp_path), []
    running = type("Process", (), {"poll": lambda self: None})
    monkeypatch.setattr(jobs, "_spawn", lambda words: (started.append(words), (running(), None))[1])
    for _ in range(3):
        jobs.start(["--version"])
    assert len(started) == 1


def test_on_windows_what_needs_no_compiler_works_and_the_rest_names_wsl(tmp_path):
    (tmp_path / "a.uir").write_text(STORE)
    (tmp_path / "case.uir").write_text(f"# render\n{STORE}")
    works = ["--help", "run a.uir", "simplify a.uir", "render a.uir", "kernelize a.uir", "stages"]
    works += ["cache info", "cache clear", "lab new expander lab", "lab handout handout"]
    refuses = [
        "bench a.uir",
        "train --data sample --steps 1",
        "check expander lab.my_expander:expander",
    ]
    refuses += ["check cli --command python case.uir", "explain a.uir -o a.html", "doctor"]
    code = f"""{WINDOWS}
import contextlib, io
from uop_ir.cli import main
for line in {works + refuses}:
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        status = main(line.split())
    assert "cannot be loaded" not in said.getvalue(), said.getvalue()
    assert (bool(status), "use WSL" in said.getvalue()) == (line in {refuses},) * 2, said.getvalue()
from uop_tensor import Tensor, nn
nn.save({{"w": Tensor([1.0])}}, "w.safetensors")
print(nn.load("w.safetensors")["w"].numpy())
"""
    done = python(code, tmp_path)
    assert done.stdout == "[1.]\n", done.stderr


def test_the_doctor_describes_a_sound_machine_and_keeps_passwords_out(capsys, monkeypatch):
    monkeypatch.setenv("UOP_DATA_MIRROR", "https://me:secret@example.com/data?token=secret")
    monkeypatch.setattr(doctor, "PACKAGES", doctor.PACKAGES[:5])
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    for part in ("uop-tensor 0.", uop_ir.c_compiler().command[0], "was right", "example.com/data"):
        assert part in said
    assert str(uop_ir.DiskCache.current().folder) in said and "secret" not in said


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("CC", "false", "unset it"),
        ("CC", "no-such-compiler", "no such program"),
        ("UOP_CACHE", os.devnull, "set UOP_CACHE"),
        ("UOP_THREADS", "many", "UOP_THREADS is 'many'"),
        ("UOP_RENDERER", "no_such_lab:render", "is it installed"),
        ("UOP_RUNTIME", f"{__name__}:idle_runtime", "wrong numbers"),
    ],
)
def test_the_doctor_says_how_to_mend(name, value, advice, capsys, monkeypatch):
    monkeypatch.setenv(name, value)
    assert main(["doctor"]) == 1
    assert advice in capsys.readouterr().out.partition("To mend:")[2]


def test_the_doctor_says_how_to_mend_a_compiler_that_has_no_headers(tmp_path):
    real = " ".join(uop_ir.c_compiler().command)
    (tmp_path / "cc").write_text(f'#!/bin/sh\nexec {real} -nostdinc "$@"\n')
    (tmp_path / "cc").chmod(0o755)
    code = "from uop_ir.cli import main; exit(main(['doctor']))"
    done = python(code, tmp_path, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}", CC="")
    advice = done.stdout.partition("To mend:")[2]
    assert done.returncode == 1 and "stdint.h" in advice
    assert "C library's headers" in advice and "-m ziglang cc" in advice


def idle_runtime(plan, source, context):
    return type("Idle", (), {"run": lambda *args, **named: -1})()


def test_the_doctor_sees_a_package_that_an_upgrade_left_behind(tmp_path):
    for name, version in (("uop_data", "0.1.0"), ("uop_onnx", "0.2.0")):
        (info := tmp_path / "site-packages" / f"{name}-{version}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        info.with_name(name).mkdir()
        (info.with_name(name) / "__init__.py").touch()
    code = "from uop_ir.cli import main; exit(main(['doctor']))"
    done = python(code, tmp_path, PYTHONPATH="site-packages", CC="false")
    assert "uop-data 0.1.0" in done.stdout and "different versions" in done.stdout

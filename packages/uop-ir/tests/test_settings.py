"""Settings, and the ways to choose a stage."""

import argparse
import importlib
import os
import sys
import threading

import pytest

from uop_ir import SettingError, StageError, options, settings, stage, stage_name
from uop_ir.cli import stages as stages_verb
from uop_ir.simplifier import simplifier
from uop_ir.swap.cores import cgroup_cores, usable_cores
from uop_ir.swap.registry import is_swapped


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in [k for k in os.environ if k.startswith("UOP_") or k in ("OPT", "DEBUG")]:
        monkeypatch.delenv(name)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """An installed package `a_lab`, which registers a simplifier as "mine"."""
    (tmp_path / "a_lab.py").write_text("def keep(roots, context):\n    return roots\n\nvalue = 3\n")
    info = tmp_path / "a_lab-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: a-lab\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[uop.simplifier]\nmine = a_lab:keep\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("a_lab", None)


def test_defaults():
    now = settings()
    assert (now.numerics, now.opt, now.debug, now.threads) == (None, 1, 0, usable_cores())
    assert now.context("fast").numerics == "fast"
    assert stage("simplifier") is simplifier


def test_options_beat_the_environment_and_nest(monkeypatch):
    monkeypatch.setenv("UOP_OPT", "2")
    monkeypatch.setenv("UOP_NUMERICS", "exact")
    with options(opt=0, threads=3), options(threads=5):
        assert settings().context("fast") == type(settings().context())("exact", 0, threads=5)
    assert settings().opt == 2


def test_options_end_with_an_error_and_stay_on_their_thread():
    seen = []
    with pytest.raises(KeyError), options(opt=0):
        thread = threading.Thread(target=lambda: seen.append(settings().opt))
        thread.start()
        thread.join()
        raise KeyError
    assert (seen, settings().opt) == ([1], 1)


@pytest.mark.parametrize(
    ("short", "long", "level"), [("2", "", 2), ("2", "0", 0), ("true", "", 0), ("*", "", 0)]
)
def test_short_names_count_when_they_hold_a_digit(monkeypatch, short, long, level):
    monkeypatch.setenv("DEBUG", short)
    monkeypatch.setenv("UOP_DEBUG", long)
    assert settings().debug == level


@pytest.mark.parametrize(
    ("name", "value"),
    [("OPT", "3"), ("OPT", "x"), ("THREADS", "0"), ("THREADS", "²"), ("NUMERICS", "quick")],
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"UOP_{name}", value)
    with pytest.raises(SettingError, match=f"UOP_{name} is '{value}'; it must be"):
        settings()


@pytest.mark.parametrize("bad", [{"opt": True}, {"threads": 1.5}, {"debug": -1}, {"renderer": 3}])
def test_a_bad_option_is_named(bad):
    with pytest.raises(SettingError, match=f"the option {next(iter(bad))} is"), options(**bad):
        pass


def test_every_choice_changes_the_key(monkeypatch):
    class Unhashable:
        __hash__ = None

        def __call__(self):
            pass

    a, b, keys = Unhashable(), Unhashable(), {settings()}
    choices = [{"opt": 0}, {"numerics": "fast"}, {"runtime": "x:y"}, {"runtime": a}, {"runtime": b}]
    for choice in choices * 2:
        with options(**choice):
            keys.add(settings())
    monkeypatch.setenv("CC", "some-other-cc")
    assert len(keys | {settings()}) == len(choices) + 2


@pytest.mark.parametrize("name", ["mine", "a_lab:keep"])
def test_a_stage_by_name(lab, monkeypatch, name):
    monkeypatch.setenv("UOP_SIMPLIFIER", name)
    assert stage("simplifier") is sys.modules["a_lab"].keep
    assert (stage_name("simplifier"), is_swapped("simplifier")) == ("a_lab:keep", True)
    with options(simplifier=simplifier):
        assert not is_swapped("simplifier")


def test_reloading_a_stage_changes_the_key_and_loading_it_does_not(lab):
    with options(simplifier="a_lab:keep"):
        stage("simplifier")
        before, old = settings(), stage("simplifier")
        assert settings() == before
        importlib.reload(sys.modules["a_lab"])
        assert settings() != before
        assert stage("simplifier") is not old


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("yours", "choose from default, .*mine"),
        ("no_such_lab:keep", "cannot be imported.*is it installed"),
        ("broken_lab:keep", "cannot be imported: ZeroDivisionError"),
        ("a_lab:lose", "does not exist"),
        ("a_lab:value", "is a int, which cannot be called"),
        ("labs/a.py:keep", "not of the form module:attribute"),
    ],
)
def test_a_stage_that_cannot_be_loaded(lab, name, words):
    (lab / "broken_lab.py").write_text("1 / 0\n")
    importlib.invalidate_caches()
    with pytest.raises((StageError, SettingError), match=words), options(simplifier=name):
        stage("simplifier")


@pytest.mark.parametrize(
    ("attribute", "value", "words"),
    [("api_version", 2, "version 2 of the stage API"), ("ops", {"exp"}, "a set of `uop_ir.Op`")],
)
def test_a_stage_with_a_bad_declaration(attribute, value, words):
    def mine(roots, context):
        return roots

    setattr(mine, attribute, value)
    with pytest.raises(StageError, match=words), options(simplifier=mine):
        stage("simplifier")


def test_the_stages_verb(lab, monkeypatch, capsys):
    def run(choice):
        monkeypatch.setenv("UOP_SIMPLIFIER", choice)
        status = stages_verb.run(argparse.Namespace(kind="simplifier"))
        return status, [line.split() for line in capsys.readouterr().out.splitlines()]

    status, lines = run("mine")
    assert status == 0
    assert ["*", "mine", "a_lab:keep"] in lines
    assert ["default", "uop_ir.simplifier:simplifier"] in lines
    status, lines = run("a_lab:lose")
    assert status == 1
    assert any(line[:1] == ["!"] for line in lines)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/hidden", {"cpu.max": "1000 100000"}, 1),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_cores(str(tmp_path)) == cores


def test_threads_follow_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3}, raising=False)
    assert settings().threads == 1


def test_quick_settings_follow_every_change_but_the_cores(monkeypatch):
    monkeypatch.setenv("OTHER", "1")
    changes = [
        lambda: monkeypatch.setenv("UOP_OPT", "0"),
        lambda: monkeypatch.setenv("UOP_OPT", "2"),
        lambda: monkeypatch.setenv("LATER", "1"),
        lambda: monkeypatch.delenv("UOP_OPT"),
        lambda: (monkeypatch.delenv("OTHER"), monkeypatch.setenv("UOP_DEBUG", "1")),
    ]
    for change in changes:
        settings(quick=True)
        change()
        assert settings(quick=True) == settings()
        with options(threads=7):
            assert settings(quick=True).threads == 7

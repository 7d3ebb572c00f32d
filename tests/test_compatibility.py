"""The public names, signatures and command flags may grow, but never shrink.

`public_surface.json` is the promise. To add today's new names to it:

    python tests/test_compatibility.py

That keeps every old entry that no longer holds, so breaking a promise means deleting it by hand.
"""

import argparse
import ast
import builtins
import dataclasses
import enum
import importlib
import inspect
import json
import operator
from pathlib import Path

import pytest

from uop_ir import cli

SNAPSHOT = Path(__file__).with_name("public_surface.json")
PACKAGES = SNAPSHOT.parent.parent / "packages"
MODULES = [
    *("uop_ir", "uop_ir.cli", "uop_ir.expander", "uop_ir.fuzz", "uop_ir.rewrite"),
    *("uop_kernelize", "uop_render_c", "uop_data", "uop_onnx", "uop_onnx.backend"),
    *("uop_tensor", "uop_tensor.nn", "uop_tensor.distributed"),
]
# Public, but in no `__all__`: `import *` would hide the builtin of the same name.
UNLISTED = {"uop_ir": ["compile"], "uop_tensor.nn": ["eval"]}
PROTOCOLS = {f"__{side}{name.strip('_')}__" for name in dir(operator) for side in ("", "r")} | {
    *("__call__", "__len__", "__iter__", "__bool__", "__int__", "__float__", "__array__"),
    *("__dlpack__", "__enter__", "__exit__"),
}


def spelled(value):
    """A default, in words that are the same on every Python and machine."""
    if isinstance(value, tuple | list):
        return f"({', '.join(map(spelled, value))})"
    plain = value is None or type(value) in (bool, int, float, str)
    return repr(value) if plain else value.name if isinstance(value, enum.Enum) else "..."


def signature(function):
    """Each parameter as `position name=default`; `*` is no position, and `/` no name."""
    words = []
    for k, p in enumerate(inspect.signature(function).parameters.values()):
        default = "" if p.default is p.empty else f"={spelled(p.default)}"
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            words.append(f"{k} *=" if p.kind is p.VAR_POSITIONAL else "* **=")
        else:
            name = "/" if p.kind is p.POSITIONAL_ONLY else p.name
            words.append(f"{'*' if p.kind is p.KEYWORD_ONLY else k} {name}{default}")
    return words


def described(name, thing):
    """Entries for a public object and its members: a signature, or None for a plain value."""
    thing = getattr(thing, "__func__", thing)
    if inspect.isfunction(thing):
        return {name: signature(thing)}
    kind = thing if inspect.isclass(thing) else type(thing)
    bases = [base for base in kind.__mro__ if base.__module__.startswith("uop_")]
    found = {name: None}
    if kind is thing:
        found |= {f"{name} is a {base.__name__}": None for base in error_bases(kind)}
        if not issubclass(kind, enum.Enum) and not getattr(kind, "_is_protocol", False):
            makers = [vars(b).get(key) for b in bases for key in ("__init__", "__new__")]
            found[name] = signature(kind) if any(makers) else None
    elif callable(thing) and bases:
        found[name] = signature(thing)
    members = {key: value for base in reversed(bases) for key, value in vars(base).items()}
    if dataclasses.is_dataclass(kind):
        members |= {field.name: None for field in dataclasses.fields(kind)}
    if issubclass(kind, enum.Enum):
        members = dict(kind.__members__)
    for key, value in members.items():
        if not key.startswith("_") or (key in PROTOCOLS and inspect.isfunction(value)):
            value = getattr(value, "__func__", value)
            value = value.__wrapped__ if hasattr(value, "cache_info") else value
            found[f"{name}.{key}"] = signature(value) if inspect.isfunction(value) else None
    return found


def error_bases(kind):
    bases = kind.__mro__[1:] if issubclass(kind, Exception) else ()
    return [base for base in bases if base not in (object, BaseException, Exception)]


def flags(name, parser):
    """A command's flags, as a signature. Their choices and sub-commands are entries too."""
    found, position = {name: []}, 0
    for action in parser._actions:
        if isinstance(action, argparse._HelpAction):
            continue
        optional = not action.required or action.nargs in ("?", "*")
        default = f"={spelled(action.default)}" if optional else ""
        takes = {0: "", None: " VALUE"}.get(action.nargs, f" VALUE{action.nargs}")
        labels = action.option_strings or [str(position)]
        for label in labels:
            found[name].append(
                f"* {label}{default}" if action.option_strings else f"{label} /{default}"
            )
            found[f"{name} {label}{takes}"] = None
            found |= {f"{name} {label} may be {choice}": None for choice in action.choices or ()}
        position += not action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                found |= flags(f"{name} {word}", inner)
    return found


def surface():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in (*module.__all__, *UNLISTED.get(module.__name__, ())):
            found |= described(f"{module.__name__}.{name}", getattr(module, name))
    for verb in cli._verbs():
        cli._load(verb).add_arguments(parser := argparse.ArgumentParser())
        found |= flags(f"uop {verb}", parser)
    for verb in cli._onnx_verbs("run"):
        cli._load(verb, is_onnx=True).add_arguments(parser := argparse.ArgumentParser())
        found |= flags(f"uop {verb} MODEL.onnx", parser)
    return found


def parsed(word):
    position, rest = word.split(" ", 1)
    name, has_default, default = rest.partition("=")
    return position, name, default if has_default else None


def takes_over(new, old):
    """Whether the parameter `new` accepts every way of passing, or leaving out, `old`."""
    (position, name, default), (was_at, was_named, had) = parsed(new), parsed(old)
    return was_at in ("*", position) and was_named in ("/", name) and had in (None, default)


def broken(promised, found):
    """What is wrong with each promised entry that no longer holds."""
    problems = {}
    for name, old in promised.items():
        new = found.get(name) or []
        if name not in found:
            problems[name] = "is gone"
        elif lost := [word for word in old or () if not any(takes_over(w, word) for w in new)]:
            problems[name] = f"no longer takes {lost}"
        elif old is not None:
            needed = [word for word in new if parsed(word)[2] is None]
            if added := [w for w in needed if not any(takes_over(w, word) for word in old)]:
                problems[name] = f"now requires {added}"
    return problems


def test_nothing_public_is_removed_or_narrowed():
    promised = json.loads(SNAPSHOT.read_text())
    assert {"uop_tensor.Tensor.conv2d", "uop train --steps VALUE"} <= promised.keys()
    assert broken(promised, surface()) == {}


def foreign_names(file):
    """Each name that a source file takes from another of our packages, in full."""
    own = file.relative_to(PACKAGES).parts[2]
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names = [f"{node.value.id}.{node.attr}"] * (node.value.id in MODULES)
        else:
            continue
        yield from (name for name in names if name.split(".")[0] in {*MODULES} - {own})


def test_a_package_uses_only_public_names_of_another():
    used = {name for file in PACKAGES.glob("*/src/**/*.py") for name in foreign_names(file)}
    assert {"uop_ir.Linear", "uop_ir.compile"} <= used
    assert used - surface().keys() - {*MODULES} == set()


@pytest.mark.parametrize("module", MODULES)
def test_a_star_import_hides_no_builtin(module):
    exec(f"from {module} import *", {}, names := {})
    assert names and names.keys().isdisjoint(dir(builtins))


@pytest.mark.parametrize(
    "new, is_compatible",
    [
        (lambda a, /, b, c=1, *, d=2: 0, True),
        (lambda z, b=0, c=1, d=2, *rest, e=3, **more: 0, True),
        (lambda a, /, b, *, c=1, d=2: 0, False),
        (lambda a, b, /, c=1, *, d=2: 0, False),
        (lambda a, /, b, c=1: 0, False),
        (lambda a, /, b, c, *, d=2: 0, False),
        (lambda a, /, b, c=5, *, d=2: 0, False),
        (lambda a, /, renamed, c=1, *, d=2: 0, False),
        (lambda a, /, b, e=0, c=1, *, d=2: 0, False),
        (lambda a, /, b, c=1, *, d=2, e: 0, False),
        (7, False),
    ],
)
def test_a_signature_may_only_widen(new, is_compatible):
    old = described("f", lambda a, /, b, c=1, *, d=2: 0)
    assert (not broken(old, described("f", new))) == is_compatible


def test_flags_may_only_be_added():
    def command(*names, **options):
        parser = argparse.ArgumentParser()
        parser.add_argument(*names, **options)
        return flags("verb", parser)

    old = command("--model", choices=["mlp", "cnn"])
    assert not broken(old, command("--model", "-m", choices=["mlp", "cnn", "gpt"]))
    assert broken(old, command("--model", choices=["mlp"]))
    assert broken(old, command("--net", choices=["mlp", "cnn"]))
    assert broken(old, command("--model", choices=["mlp", "cnn"], required=True))
    assert broken(command("--seed"), command("--seed", action="store_const", const=1))


if __name__ == "__main__":
    before, now = json.loads(SNAPSHOT.read_text()) if SNAPSHOT.exists() else {}, surface()
    for entry, problem in broken(before, now).items():
        print(entry, problem)
        now[entry] = before[entry]
    lines = (f"{json.dumps(entry)}: {json.dumps(now[entry])}" for entry in sorted(now))
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")

"""Give each package a new environment with only what it declares, and run its own tests there.

usage: alone.py SCRATCH_FOLDER [PACKAGE ...]
"""

import re
import subprocess
import sys
import tomllib
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {path.name: path for path in sorted((ROOT / "packages").glob("uop-*"))}
PIP = [sys.executable, "-m", "pip", "--quiet"]


def project_file(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


def with_those_below(name):
    """Ours are on no index, so each is handed to pip as a file."""
    names = [name]
    for package in names:
        for requirement in project_file(PACKAGES[package])["project"]["dependencies"]:
            needed = re.match(r"[\w-]+", requirement)[0]
            if needed in PACKAGES and needed not in names:
                names.append(needed)
    return names


def install(name, scratch):
    venv.create(scratch / name, clear=True, symlinks=True)
    python = scratch / name / "bin" / "python"
    wheels = [next(scratch.glob(f"{n.replace('-', '_')}-*.whl")) for n in with_those_below(name)]
    tools = project_file(ROOT)["dependency-groups"]["pytest"]
    subprocess.run(
        [*PIP, "--python", python, "install", "--no-compile", *wheels, *tools], check=True
    )
    return python


def passes(name, python):
    print(f"== {name}, alone", flush=True)
    options = ["-q", "-n", "auto", "--maxprocesses", "8", "-m", "not torch and not slow"]
    command = [python, "-m", "pytest", *options, PACKAGES[name] / "tests"]
    return subprocess.run(command, cwd=ROOT).returncode == 0


def main(scratch, *names):
    scratch, names = Path(scratch).resolve(), names or list(PACKAGES)
    build = ["wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", scratch]
    subprocess.run([*PIP, *build, *PACKAGES.values()], check=True)
    with ThreadPoolExecutor() as pool:
        pythons = list(pool.map(lambda name: install(name, scratch), names))
    failed = [name for name, python in zip(names, pythons, strict=True) if not passes(name, python)]
    return f"failed alone: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

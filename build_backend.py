"""Builds `uop`, a package with no code that has the real packages installed.

They are on no package index, where their names could be a stranger's. So each is required by a URL,
and the right URL depends on how this folder is being installed:

    pip install .                uop-ir @ file:///.../packages/uop-ir/.
    pip install git+URL          uop-ir @ git+URL@COMMIT#subdirectory=packages/uop-ir
    pip install -e .             uop-ir @ file:///.../.editable/uop_ir-....whl
"""

import hashlib
import re
import shutil
import subprocess
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).resolve().parent
PACKAGES = ROOT / "packages"
EDITABLE = ROOT / ".editable"


def build_wheel(wheel_directory: str, *_: object, **__: object) -> str:
    is_pips_clone = re.search(
        r"/pip-(req-build|install|wheel|download)-\w+(/[^/]+)?$", ROOT.as_posix()
    )
    return _build(wheel_directory, _git_url if is_pips_clone and (ROOT / ".git").exists() else _url)


def build_editable(wheel_directory: str, *_: object, **__: object) -> str:
    shutil.rmtree(EDITABLE, ignore_errors=True)
    return _build(wheel_directory, _editable_url)


def build_sdist(*_: object, **__: object) -> str:
    raise SystemExit("`uop` only points at packages/. To build their wheels, run `tox -e dist`")


def _url(package: Path) -> str:
    """pip takes a last word with a dash for `name-version`, and keeps its wheel for ever."""
    return f"{package.as_uri()}/."


def _git_url(package: Path) -> str:
    """pip deletes its clone but keeps our wheel, which must therefore not point into the clone."""
    origin, commit = (
        subprocess.check_output(["git", *words], cwd=ROOT, text=True).strip()
        for words in (["config", "remote.origin.url"], ["rev-parse", "HEAD"])
    )
    origin = origin.replace("file:///", "file://localhost/")  # old pip insists on a host
    return f"git+{origin}@{commit}#subdirectory=packages/{package.name}"


def _editable_url(package: Path) -> str:
    """A requirement cannot ask for an editable install, but it can name an editable wheel.

    Such a wheel holds only the folder's path and its metadata. The version changes when they do.
    """
    text = (package / "pyproject.toml").read_text("utf-8")
    stamp = hashlib.sha256(f"{package.as_uri()}{text}".encode()).hexdigest()[:8]
    release = WheelBuilder(str(package)).metadata.version.partition("+")[0]
    config = _with(tomllib.loads(text), version=f"{release}+editable.{stamp}")
    builder = WheelBuilder(str(package), config=config)
    [wheel] = builder.build(directory=str(EDITABLE), versions=["editable"])
    return Path(wheel).as_uri()


def _build(directory: str, url_of: Callable[[Path], str]) -> str:
    def located(names: list[str]) -> list[str]:
        return [f"{x} @ {url_of(PACKAGES / x)}" if x.startswith("uop-") else x for x in names]

    config = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    wanted = config["tool"]["uop"]
    fields = {
        "version": WheelBuilder(str(PACKAGES / "uop-ir")).metadata.version,
        "dependencies": located(wanted["packages"]),
        "optional-dependencies": {name: located(x) for name, x in wanted["extras"].items()},
    }
    builder = WheelBuilder(str(ROOT), config=_with(config, **fields))
    [wheel] = builder.build(directory=directory, versions=["standard"])
    return Path(wheel).name


def _with(config: dict[str, Any], **fields: object) -> dict[str, Any]:
    """The contents of a pyproject.toml, with its dynamic fields filled in."""
    config["project"] |= {**fields, "dynamic": []}
    config["tool"]["hatch"].pop("version", None)
    return config

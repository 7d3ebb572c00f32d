"""What students install: wheels of the packages that are running now.

The wheels are packed from the installed files, so students get the very grader that will mark them,
and the teacher needs neither a clone nor a network. The labs' solutions are in no package.
"""

from __future__ import annotations

import base64
import hashlib
import importlib.metadata
import importlib.util
import re
import shutil
import zipfile
from pathlib import Path

from uop_ir.errors import UopError

PACKAGES = ("uop-ir", "uop-kernelize", "uop-render-c", "uop-tensor", "uop-data")
_WHEEL = "Wheel-Version: 1.0\nGenerator: uop\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_README = """\
# Installing uop

You need Linux, macOS or WSL, with Python 3.11 or later and a C compiler. In this folder:

```sh
python3 -m venv ~/uop-env
. ~/uop-env/bin/activate
python -m pip install -r requirements.txt
python -m pip install --no-index --no-deps --force-reinstall wheels/*.whl
```

uop is on no package index, so a package there by the same name would be a stranger's. Install it
only from these wheels. If you have no C compiler, `pip install ziglang` brings one.

Then read your lab's README.md, or make a lab with `uop lab new STAGE FOLDER`.
"""


def write_handout(folder: Path, docs: Path | None = None) -> list[Path]:
    """Write the wheels, what they need from others, and how to install both. Returns the wheels."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UopError(f"{folder} is in the way; name a folder that is new, or empty")
    if docs and not (docs / "labs.md").is_file():
        raise UopError(f"--docs: expected uop's docs/ folder, and {docs} has no labs.md")
    if docs and folder.resolve().is_relative_to(docs.resolve()):
        raise UopError(f"{folder} is inside {docs}, which it is to hold a copy of")
    packages = {name: _installed(name) for name in PACKAGES}
    (folder / "wheels").mkdir(parents=True)
    wheels = [_write_wheel(*package, folder / "wheels") for package in packages.values()]
    needs = {x for installed, _ in packages.values() for x in installed.requires or ()}
    others = {x for x in needs if "extra ==" not in x and re.split(r"[^\w-]", x)[0] not in PACKAGES}
    requirements = sorted({*others, "pytest"})  # A lab comes with tests.
    (folder / "requirements.txt").write_text("\n".join(requirements) + "\n", encoding="utf-8")
    (folder / "README.md").write_text(_README, encoding="utf-8")
    if docs:
        shutil.copytree(docs, folder / "docs")
    return wheels


def _installed(name: str) -> tuple[importlib.metadata.Distribution, Path]:
    """A package's metadata, and the folder of its code."""
    module = importlib.util.find_spec(name.replace("-", "_"))
    if not (module and module.origin):
        raise UopError(f"students need {name}, which is not installed here")
    return importlib.metadata.distribution(name), Path(module.origin).parent


def _write_wheel(installed: importlib.metadata.Distribution, code: Path, folder: Path) -> Path:
    """A wheel is a zip of the code and the metadata, with a RECORD of each file's hash."""
    stem = f"{code.name}-{installed.version}"
    sources = [x for x in sorted(code.rglob("*")) if x.is_file() and "__pycache__" not in x.parts]
    files = {x.relative_to(code.parent).as_posix(): x.read_bytes() for x in sources}
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := installed.read_text(name):
            files[f"{stem}.dist-info/{name}"] = text.encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL.encode()
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{stem}.dist-info/RECORD"] = "".join([*record, f"{stem}.dist-info/RECORD,,\n"]).encode()
    wheel = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            # A `ZipInfo` has a fixed date, so the same code gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return wheel


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")

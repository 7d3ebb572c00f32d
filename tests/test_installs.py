"""Real installs and upgrades, with old pip, new pip and uv: `tox -e installs` runs these.

The packages of others are downloaded once. After that the installers see only an index on this
machine, which notes each name that it is asked for.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import threading
import tomllib
import venv
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not os.environ.get("UOP_TEST_INSTALLS"), reason="downloads packages; run `tox -e installs`"
)

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["uop"]["packages"]
PIPS = {"old pip": "pip==23.2.1", "new pip": "pip>=26"}
INSTALLERS = [*PIPS, "uv"]
GIT = ["git", "-c", "user.name=a teacher", "-c", "user.email=teacher@example.com"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done


def needs_of_others():
    files = [(ROOT / "packages" / name / "pyproject.toml").read_text() for name in PACKAGES]
    needs = {x for text in files for x in tomllib.loads(text)["project"]["dependencies"]}
    return [*sorted(x for x in needs if x[:4] != "uop-"), *PROJECT["build-system"]["requires"]]


@pytest.fixture(scope="session")
def downloads(tmp_path_factory):
    """Each pip in a folder of its own, and under `simple` the wheels of others, as an index."""
    folder, pip = tmp_path_factory.mktemp("downloads"), [sys.executable, "-m", "pip", "-q"]
    for name, wanted in PIPS.items():
        run(*pip, "install", "--target", folder / name, wanted)
    run(*pip, "download", "-d", folder, *needs_of_others(), "onnx")
    for wheel in list(folder.glob("*.whl")):
        os.renames(
            wheel, folder / "simple" / wheel.name.split("-")[0].replace("_", "-") / wheel.name
        )
    return folder


@pytest.fixture(scope="session")
def index(downloads):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            server.asked.append(self.path)

    handler = functools.partial(Handler, directory=downloads)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}/simple"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


class User:
    """Somebody with a home, caches that last from one install to the next, and a clone."""

    def __init__(self, folder, downloads, index):
        self.folder, self.downloads, self.clone = folder, downloads, folder / "my-uop"
        self.env = {"HOME": str(folder), "PATH": os.environ["PATH"], "no_proxy": "127.0.0.1"}
        self.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        self.env |= {"UV_NO_CONFIG": "1", "UV_PYTHON_DOWNLOADS": "never"}
        self.env |= {"PIP_INDEX_URL": index.url, "UV_DEFAULT_INDEX": index.url}
        unwanted = shutil.ignore_patterns("tests", "__pycache__")
        shutil.copytree(ROOT / "packages", self.clone / "packages", ignore=unwanted)
        for name in ("pyproject.toml", "build_backend.py", "README.md", "LICENSE", ".gitignore"):
            shutil.copy(ROOT / name, self.clone)
        self.run("git", "init", "-q")
        self.edit("first")

    def run(self, *command, **env):
        return run(*command, cwd=self.clone, env=self.env | env)

    def edit(self, word, commit=True):
        """Write a word into each package. Gives the commit."""
        for name in PACKAGES:
            [file] = self.clone.glob(f"packages/{name}/src/*/__init__.py")
            file.write_text(f"{file.read_text()}# {word}\n")
        if commit:
            self.run("git", "add", "--all")
            self.run(*GIT, "commit", "-qm", word)
        return self.run("git", "rev-parse", "HEAD").stdout.strip()

    def environment(self, name, bare=False):
        """A new one. Unless it is bare, it has the packages of others already, to save time."""
        venv.create(self.folder / name, symlinks=True)
        self.python = self.folder / name / "bin" / "python"
        if not bare:
            self.installer("uv", "install", *needs_of_others())

    def installer(self, name, verb, *words):
        if name == "uv":
            return self.run(sys.executable, "-m", "uv", "pip", verb, "-p", self.python, *words)
        return self.run(self.python, self.downloads / name / "pip/__pip-runner__.py", verb, *words)

    def install(self, name, *words):
        self.installer(name, "install", "--no-build-isolation", "--no-compile", *words)

    def files(self, *names):
        code = (
            "import importlib.util as u, sys; [print(u.find_spec(x).origin) for x in sys.argv[1:]]"
        )
        found = self.run(self.python, "-c", code, *(x.replace("-", "_") for x in names))
        return [Path(line) for line in found.stdout.splitlines()]

    def words(self):
        """The last word of each package that Python would import."""
        return {file.read_text().split()[-1] for file in self.files(*PACKAGES)}


@pytest.fixture
def user(tmp_path, downloads, index):
    index.asked.clear()
    yield User(tmp_path, downloads, index)
    assert index.asked and [path for path in index.asked if "uop" in path] == []


@pytest.mark.parametrize("installer", INSTALLERS)
def test_installing_a_folder_again_brings_its_changes_and_it_can_be_made_editable(installer, user):
    user.environment("env")
    user.install(installer, ".")
    user.edit("edited", commit=False)
    user.install(installer, ".")
    user.edit("edited again", commit=False)
    assert user.words() == {"edited"}
    versions = user.run(user.python.with_name("uop"), "--version").stdout
    assert re.findall(r"(\S+) 0\.2\.0\+g", versions) == PACKAGES

    user.install(installer, "-e", ".[onnx]")
    user.edit("live", commit=False)
    assert user.words() == {"live"}
    assert all(file.is_relative_to(user.clone) for file in user.files(*PACKAGES, "uop-onnx"))


@pytest.mark.parametrize("installer", INSTALLERS)
def test_a_git_url_installs_twice_from_one_cache_and_then_upgrades(installer, user):
    url = f"uop @ git+file://localhost{user.clone}"
    pinned, _ = user.edit("pinned"), user.edit("newest")
    for name in ("one", "another"):
        user.environment(name)
        user.install(installer, f"{url}@{pinned}")
        assert user.words() == {"pinned"}
    user.install(installer, "--upgrade", url)
    assert user.words() == {"newest"}


def test_wheels_install_and_upgrade_without_the_clone(user):
    user.environment("builder")
    folders = [f"./packages/{name}" for name in PACKAGES]
    for word in ("older", "newer"):
        user.edit(word)
        options = ["--no-deps", "--no-build-isolation", "-w", user.folder / word]
        user.installer("old pip", "wheel", *options, *folders)
    shutil.rmtree(user.clone / "packages")
    for installer in INSTALLERS:
        user.environment(installer)
        for word in ("older", "newer"):
            user.install(installer, *(user.folder / word).iterdir())
            assert user.words() == {word}


def test_uv_installs_the_command_as_a_tool_and_upgrades_it(user):
    for word in ("older", "newer"):
        user.edit(word, commit=False)
        user.run(sys.executable, "-m", "uv", "tool", "install", "-p", sys.executable, ".")
        user.python = user.folder / ".local/share/uv/tools/uop/bin/python"
        assert user.words() == {word}
    assert "train" in user.run(user.folder / ".local/bin/uop", "--help").stdout


def test_the_readmes_commands_train_a_classifier_in_90_mib_of_disk_and_of_memory(user):
    """This one builds in isolation, as a user's pip does."""
    user.environment("env", bare=True)
    user.installer("old pip", "install", ".")
    # A child's peak counts what it had when it was forked, so a small process starts it.
    code = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True)\n"
    code += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    said = user.run(user.python, "-c", code, user.python.with_name("uop"), "train").stdout
    assert float(re.findall(r"accuracy\D*([\d.]+)%", said)[-1]) > 90
    assert int(said.split()[-1]) / (2**20 if sys.platform == "darwin" else 2**10) < 90
    files = [*(user.folder / "env").rglob("*"), *(user.folder / ".cache/uop").rglob("*")]
    assert sum(file.lstat().st_size for file in files) / 2**20 < 90

"""The version that a build gets: the release, and the commit if this folder is in a clone.

pip keeps what is installed when a wheel or a git URL brings the same version, so each commit needs
a version of its own. Each package has a copy of this file, as each is built without the others.
"""

import subprocess
from pathlib import Path

RELEASE = "0.2.0"

try:
    describe = ["git", "describe", "--always", "--abbrev=8", "--exclude=*", "--dirty=.dirty"]
    commit = subprocess.check_output(describe, cwd=Path(__file__).parent, stderr=subprocess.DEVNULL)
    __version__ = f"{RELEASE}+g{commit.decode().strip()}"
except (OSError, subprocess.CalledProcessError):
    __version__ = RELEASE

"""Finding a server's program, and fetching it when this machine has none."""

import fcntl
import shutil
import subprocess
from pathlib import Path

from tests.servers import unavailable

CACHE = Path(__file__).parents[2] / ".cache"


def find_program(name, conda_package):
    """The path of `name`: installed, or else from conda-forge, kept in .cache/."""
    # Debian keeps /usr/sbin off an ordinary user's PATH.
    if found := shutil.which(name) or shutil.which(name, path="/usr/sbin"):
        return Path(found)
    prefix = CACHE / conda_package
    program = prefix / "bin" / name
    CACHE.mkdir(exist_ok=True)
    with open(CACHE / "fetch.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            _fetch(conda_package, prefix)
    return program


def _fetch(package, prefix):
    if not shutil.which("micromamba"):
        unavailable(f"{package} is not installed; install it, or micromamba to fetch it")
    channel = ["--override-channels", "--channel", "conda-forge"]
    fetch = subprocess.run(
        ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *channel, package],
        capture_output=True,
        text=True,
    )
    if fetch.returncode:
        unavailable(f"{package} could not be fetched from conda-forge: {fetch.stderr[-500:]}")

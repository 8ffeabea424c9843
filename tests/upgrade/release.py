"""The source of release 0.1.0, and how to run a program on it or on today's code."""

import functools
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

COMMIT = "ee78b1c"
ROOT = Path(__file__).parents[2]
OLD, NEW = "old", "new"


@functools.cache
def released_tree():
    tree = ROOT / ".cache" / f"release-{COMMIT}"
    if tree.exists():
        return tree
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise RuntimeError(
            f"these tests need the commit {COMMIT}; in a shallow clone, run "
            f"`git fetch --unshallow`. Git says: {archive.stderr.decode()}"
        )
    tree.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=tree.parent) as scratch:
        (whole := Path(scratch, "tree")).mkdir()
        subprocess.run(["tar", "-x"], cwd=whole, input=archive.stdout, check=True)
        with suppress(OSError):  # Another process was quicker.
            whole.rename(tree)
    return tree


def environment(version):
    """Makes `import babelqueue` give that version, and nothing else differ."""
    source = (released_tree() if version == OLD else ROOT) / "src"
    kept = {name: value for name, value in os.environ.items() if not name.startswith("BABELQUEUE_")}
    return kept | {"PYTHONPATH": str(source)}


def python(version, *arguments, **options):
    """Runs to its end, and gives what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment(version), capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr[-5_000:]
    return done.stdout

"""The README's command for a git URL, on the pip that this Python ships."""

import json
import re
import shlex
import shutil
import subprocess
import venv

from tests.docs.pages import ROOT
from tests.servers import unavailable


def test_the_readmes_command_installs_an_extra_from_a_git_file_url(tmp_path):
    if not shutil.which("git"):
        unavailable("needs git")
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "src", repository / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@localhost"]
    for step in ("init", "add .", "commit --no-gpg-sign --message first"):
        subprocess.run([*git, *step.split()], cwd=repository, check=True, capture_output=True)
    venv.create(tmp_path / "venv", with_pip=True, symlinks=True)
    command = re.search(r"`pip (install [^`]*git\+URL[^`]*)`", (ROOT / "README.md").read_text())[1]
    arguments = shlex.split(command.replace("URL", repository.as_uri()))

    pip = [tmp_path / "venv/bin/python", "-m", "pip", "--quiet", "--disable-pip-version-check"]
    report = subprocess.check_output([*pip, *arguments, "--dry-run", "--report", "-"])

    sources = {it["metadata"]["name"]: it["download_info"] for it in json.loads(report)["install"]}
    assert sources["babelqueue"]["url"] == repository.as_uri()
    assert "redis" in sources

"""Real bugs for the agents to fix: a workspace that has the bug, and a check of the solution."""

import subprocess
import sys
import sysconfig
import tomllib
import venv
from dataclasses import dataclass
from pathlib import Path

from bench.model import CHECKOUT
from bench.workload import check
from bench.workspaces import GIT_ENV, commit_all

FOLDER = Path(__file__).parent
LAUNCHER = '#!/bin/sh\nexec "$(dirname "$0")/python" -m {module} "$@"\n'


@dataclass(frozen=True)
class Task:
    name: str
    prompt: str
    # The commit that fixed the bug, and those of its files that check a solution.
    fix: str
    tests: list[str]
    # For pytest's `-k`, where the fix itself does not pass all of them on every Python.
    only: str = ""

    def recording(self, agent: str) -> Path:
        return FOLDER / f"{self.name}.{agent.lower()}.txt"

    def create(self, workspace: Path) -> None:
        """The tree before the fix, as a repository of one commit, with an environment."""
        _extract(f"{self.fix}^", workspace)
        commit_all(workspace)
        create_environment(workspace, "pytest", "triode")
        (workspace / ".venv/bin/ruff").symlink_to(Path(sys.executable).with_name("ruff"))

    def check(self, workspace: Path) -> None:
        _extract(self.fix, workspace, *self.tests)
        check_tests(workspace, ".venv/bin/pytest", "-xq", "-k", self.only, *self.tests)


def create_environment(workspace: Path, *commands: str) -> None:
    """A `.venv` that imports the workspace's code, and borrows this Python's libraries."""
    folder = workspace / ".venv"
    venv.create(folder, symlinks=True)
    libraries = [path for path in sys.path if path.endswith("-packages")]
    own = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (own / "workspace.pth").write_text("\n".join([str(workspace), *libraries]))
    for name in commands:
        (launcher := folder / "bin" / name).write_text(LAUNCHER.format(module=name))
        launcher.chmod(0o755)


def check_tests(workspace: Path, *argv: str) -> None:
    env = GIT_ENV | {"HOME": str(workspace.parent), "LANG": "C.UTF-8"}
    run = subprocess.run(argv, cwd=workspace, env=env, capture_output=True, text=True)
    check(run.returncode == 0, f"the tests fail: {(run.stdout + run.stderr)[-300:]}")


def _extract(commit: str, workspace: Path, *paths: str) -> None:
    archive = subprocess.run(["git", "archive", commit, *paths], cwd=CHECKOUT, capture_output=True)
    check(
        archive.returncode == 0,
        f"this checkout has no history with the commit {commit}; the tasks need a full clone",
    )
    subprocess.run(
        ["tar", "-x", "--no-same-owner"], cwd=workspace, input=archive.stdout, check=True
    )


TASKS = [
    Task(name, **fields)
    for name, fields in tomllib.loads((FOLDER / "tasks.toml").read_text()).items()
]

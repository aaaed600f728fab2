"""Git repositories for the agents to work in. Each is made once, when first asked for."""

import functools
import subprocess
from pathlib import Path

FILES_PER_FOLDER = 100
GIT_ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin", "GIT_CONFIG_NOSYSTEM": "1"}


@functools.cache
def repository(scratch: Path, files: int) -> Path:
    root = scratch / f"repository-{files}"
    root.mkdir()
    for number in range(files):
        path = root / f"package_{number // FILES_PER_FOLDER}" / f"module_{number}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"def function_{number}():\n    return {number}\n" * 20)
    commit_all(root)
    return root


def commit_all(root: Path) -> None:
    """Makes a folder a repository of one commit."""
    # No collection in the background, where it would be counted as an agent's.
    options = ["-c", "user.name=bench", "-c", "user.email=bench@localhost", "-c", "gc.auto=0"]
    options += ["-c", "maintenance.auto=false"]
    commit = ["commit", "--allow-empty", "-m", "Start"]
    # Packed, as a clone is.
    for arguments in (["init"], ["add", "."], commit, ["repack", "-ad", "--window=0"]):
        git = ["git", *options, *arguments]
        subprocess.run(git, cwd=root, env=GIT_ENV, check=True, capture_output=True)

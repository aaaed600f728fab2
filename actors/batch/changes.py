"""The diff of what happened in a run's copy."""

import shutil
from pathlib import Path

from triode.actors.sandbox.folder import SessionFolder
from triode.actors.system.git import Git
from triode.actors.worktrees.snapshots import Snapshots

MAX_CHANGED_BYTES = 32 * 2**20


class Changes:
    """Uses the base checkout's repository, never the `.git` that the model could change."""

    def __init__(self, git: Git, base: Path, tree: str, root: Path, folder: SessionFolder) -> None:
        self._baseline = tree
        git = git.with_env(
            GIT_DIR=base, GIT_INDEX_FILE=folder.temp / "index", GIT_OBJECT_DIRECTORY=folder.spill
        )
        self._snapshots = Snapshots(git, root)
        (folder.spill / "info").mkdir()
        (folder.spill / "info" / "alternates").write_bytes(bytes(base / "objects"))
        # The copy keeps its mtime, by which git decides whether it can trust the files' mtimes.
        shutil.copy2(base / "index", folder.temp / "index")

    async def set_baseline(self) -> None:
        """Leaves what has changed so far out of the diff."""
        if (await self._snapshots.stage()).any:
            self._baseline = await self._snapshots.git.write_tree()

    async def diff(self) -> tuple[bytes, list[str]]:
        """Returns the patch, and the files left out of it as too large or unreadable."""
        staged = await self._snapshots.stage(MAX_CHANGED_BYTES)
        patch = await self._snapshots.diff(self._baseline, "--binary") if staged.any else b""
        return patch, staged.left_out

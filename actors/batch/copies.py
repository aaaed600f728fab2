"""A run's own copy of its repository, and the diff of what happened there."""

import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from triode.actors.batch.originals import Original, Originals, new_folder
from triode.actors.batch.staging import stage_changes
from triode.actors.files import private_folder
from triode.actors.git import Git
from triode.actors.lifeline import run_tied
from triode.actors.paths import resolved
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.trees import make_folder
from triode.pipeline.batch.runs import Source
from triode.pipeline.config.settings import Launch
from triode.pipeline.errors import TriodeError

MAX_CHANGED_BYTES = 32 * 2**20
_LEAST_FREE_BYTES = 2**20
_COPY_SECONDS = 1800


class Copy:
    """Its diff is made with the original's repository, never with the `.git` that a model saw."""

    def __init__(self, git: Git, original: Original, holder: SessionFolder, subfolder: str) -> None:
        self.root = holder.path / "repo"
        self.cwd = self.root / subfolder
        self.commit = original.commit
        self._base = original.tree
        self._git = git.with_env(
            GIT_DIR=original.path / ".git",
            GIT_INDEX_FILE=holder.temp / "index",
            GIT_OBJECT_DIRECTORY=holder.spill,
        )
        (holder.spill / "info").mkdir()
        (holder.spill / "info" / "alternates").write_bytes(bytes(original.path / ".git/objects"))
        # With its time, by which git knows the files that it must not judge by theirs.
        shutil.copy2(original.path / ".git" / "index", holder.temp / "index")

    async def mark(self) -> None:
        """What has changed so far stays out of the diff."""
        if (await stage_changes(self._git, self.root)).any:
            self._base = await self._git.write_tree()

    async def diff(self) -> tuple[bytes, list[str]]:
        """With the files that were too large for it, or unreadable."""
        staged = await stage_changes(self._git, self.root, MAX_CHANGED_BYTES)
        how = ("--cached", "--patch", "--binary", "--ignore-submodules=all")
        patch = await self._git("diff-index", *how, self._base) if staged.any else b""
        return patch, staged.left_out

    def is_out_of_space(self) -> bool:
        return shutil.disk_usage(self.root.parent).free < _LEAST_FREE_BYTES


class Copies:
    def __init__(self, launch: Launch, scratch: Path) -> None:
        self._scratch = scratch
        self._originals = Originals(launch, scratch)

    @asynccontextmanager
    async def open(self, source: Source) -> AsyncIterator[Copy]:
        async with self._originals.borrow(source) as original:
            holder = new_folder(self._scratch)
            try:
                copy = Copy(self._originals.git, original, holder, source.subfolder)
                await _copy_tree(original.path, copy.root)
                if resolved(copy.cwd) != copy.cwd:
                    raise TriodeError(f"{source.subfolder} is a link in that commit")
                make_folder(copy.cwd)
                yield copy
            finally:
                await holder.remove()


@asynccontextmanager
async def open_copies(launch: Launch) -> AsyncIterator[Copies]:
    """In triode's home, which the sandbox hides, so that no run can read another's copy."""
    scratch = new_folder(private_folder(launch.home).resolve() / "batch")
    try:
        for killed in scratch.abandoned():
            await killed.remove()
        yield Copies(launch, scratch.path)
    finally:
        await scratch.remove()


async def _copy_tree(source: Path, target: Path) -> None:
    """`cp` works on another core, and shares blocks where the file system can."""
    command = ["/bin/cp", "-RPp", str(source), str(target)]
    done = await run_tied(command, _COPY_SECONDS, capture_stderr=True)
    if done.returncode:
        raise TriodeError(f"cannot copy the repo: {done.stderr.decode(errors='replace')[-300:]}")

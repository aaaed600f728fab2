"""A sub-agent's worktree, which starts as its parent's files and ends each task as a patch.

It has a repository of its own and writes nothing into the user's, since `.git` is read-only for
agents. The parent applies the patch as it would any command, under the sandbox and undo.
"""

import filecmp
import glob
import os
import shlex
import shutil
import time
from contextlib import suppress
from pathlib import Path

import trio
from msgspec.structs import replace

from triode.actors.sandbox.protected import git_folders
from triode.actors.system.files import read_text, replace_file, resolved
from triode.actors.system.git import IDENTITY, GitError, users_git
from triode.actors.system.project_root import origin_in
from triode.actors.system.trees import make_folder, remove_tree, walk
from triode.actors.turn.resources import Parent
from triode.actors.worktrees.snapshots import Snapshots
from triode.actors.worktrees.worktree import Worktree, checkout_around
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.turn_config import TurnConfig
from triode.pipeline.worktrees import Origin, some_of

_TREE = "tree"
_BASE = "base"  # Names the snapshot that the parent has had patches up to.
_PARKED = "parked"  # While the files are gone, it names their last snapshot.
_TAKEN = "taken"  # How many patches it made in earlier copies. The parent has them all.
_STALE = (
    "It went on in its earlier copy, which lacks your changes since its first task. To start from "
    "your present files, spawn a new agent.\n"
)
_COPIED_AT = "copied_at"  # When the ignored files were copied again, in nanoseconds.


class AgentWorktree:
    """After an interrupt its files stay, and join the next task's patch."""

    def __init__(self, worktrees: Path, agent_path: str, config: TurnConfig) -> None:
        self._settings, self._permissions = config.settings, config.permissions
        if self._settings.config.sandbox_mode == "read-only":
            raise TriodeError("A worktree is for an agent that writes, and you cannot.")
        self._folder = resolved(worktrees) / agent_path.removeprefix("/root/").replace("/", ".")
        self._worktree = Worktree(self._folder, self._settings)
        self._tree = self._folder / _TREE
        self._base = self._folder / _BASE
        self._parked = self._folder / _PARKED
        self._is_stale = False

    @property
    def unfinished(self) -> str:
        return f"Its work so far is in {self._tree}."

    async def enter(self, parent: Parent) -> Parent:
        """Puts the files in place, and returns `parent` with this worktree as the workspace."""
        worktree = self._worktree
        if not self._base.exists():
            await self._create()
        elif not origin_in(self._folder):
            await self._upgrade()
        elif await self._parent_has_its_work():
            taken = b"%d" % _patch_count(self._folder)
            self._base.unlink()
            await self._create()
            replace_file(self._folder / _TAKEN, taken, sync=False)
        else:
            self._is_stale = True
        worktree.forget_lock()
        if self._parked.exists():
            snapshot = self._parked.read_text() or self._base.read_text()
            await self._remove_ignored()  # An interrupt may have left them half copied.
            await worktree.snapshots.git("read-tree", "--reset", "-u", snapshot)
            await worktree.copy_ignored(self._permissions)
            replace_file(self._folder / _COPIED_AT, b"%d" % time.time_ns(), sync=False)
            self._parked.unlink()
        if resolved(cwd := worktree.cwd) != cwd:
            raise TriodeError(f"{cwd} has become a link.")
        make_folder(cwd)
        caller = replace(parent.settings.caller, cwd=cwd)
        return replace(
            parent,
            settings=replace(parent.settings, caller=caller, project_root=self._tree),
            writable=parent.writable - {self._permissions.workspace} | {cwd},
        )

    async def leave(self) -> str:
        """Saves the task's changes, and frees the space that the files took."""
        snapshots = self._worktree.snapshots
        changed = await _save_patch(self._worktree) + await _save_ignored(self._worktree)
        snapshot = await snapshots.git.write_tree()
        replace_file(self._parked, snapshot.encode(), sync=False)
        await self._remove_ignored()
        await snapshots.git("read-tree", "--reset", "-u", await snapshots.git.empty_tree())
        # This comes last, or an interrupt could leave a task out of every patch.
        replace_file(self._base, snapshot.encode(), sync=False)
        return _STALE * self._is_stale + (changed or "It changed no files.")

    async def _parent_has_its_work(self) -> bool:
        """Then nothing is lost if its next task starts from the parent's present files."""
        # The repositories of its own sub-agents' worktrees borrow from this one.
        lends = any(self._folder.parent.glob(f"{glob.escape(self._folder.name)}.*/"))
        if lends or not self._parked.exists():
            return False
        return not await _lacked_by(Path(self._worktree.origin.source), self._worktree)

    async def _create(self) -> None:
        await trio.to_thread.run_sync(remove_tree, self._folder)  # An interrupt left it half made.
        worktree, own = self._worktree, self._tree / ".git"
        tree = await worktree.create(self._tree, self._permissions)
        source, parents = Path(worktree.origin.source), []
        with suppress(GitError):  # There is no commit yet.
            parents = ["-p", await users_git(self._settings, source).commit_of(source, "HEAD")]
        git = worktree.snapshots.git
        commit = await git(*IDENTITY, "commit-tree", *parents, "-m", "Uncommitted work", tree)
        await worktree.init_repository(own, lender=worktree.repository)
        (own / "HEAD").write_bytes(commit)
        shutil.copytree(worktree.repository / "info", own / "info")
        shallow = git_folders(source)[-1] / "shallow"
        for file in (worktree.repository / "index", shallow):
            if file.is_file() and not file.is_symlink():
                shutil.copy2(file, own)
        replace_file(self._base, tree.encode(), sync=False)

    async def _upgrade(self) -> None:
        """The first release kept the snapshots as commits in the agent's own repository."""
        worktree, prefix = self._worktree, (self._folder / "prefix").read_text("utf-8")
        worktree.origin = Origin(str(checkout_around(self._settings)), str(self._tree), prefix)
        await worktree.begin_snapshots(self._tree / ".git", self._permissions)
        await worktree.snapshots.git("read-tree", self._base.read_text())

    async def _remove_ignored(self) -> None:
        for path in (self._tree / name for name in self._worktree.origin.copied):
            if resolved(path.parent) == path.parent:  # The agent may have put a link on the way.
                await trio.to_thread.run_sync(remove_tree, path)


async def remove_worktrees(worktrees: Path, settings: Settings) -> tuple[str, ...]:
    """Removes a thread's sub-agents' worktrees, and returns the paths of the work that stays."""
    folders = sorted(resolved(worktrees).glob("*/"))
    kept = [path for folder in folders for path in await _unmerged(Worktree(folder, settings))]
    for folder in folders:
        if folder / _TREE not in kept:
            for path in {*folder.iterdir()} - {*kept}:
                await trio.to_thread.run_sync(remove_tree, path)
    for folder in (*folders, worktrees):
        with suppress(OSError):
            folder.rmdir()
    return tuple(valid_unicode(str(path)) for path in kept)


async def _unmerged(worktree: Worktree) -> list[Path]:
    """Its saved work, unless the project has it. If triode cannot tell, nothing is given up."""
    folder = worktree.folder
    if (folder / _BASE).exists() and (folder / _TREE).exists() and not (folder / _PARKED).exists():
        try:
            worktree.forget_lock()
            await _save_patch(worktree)  # Its last task was interrupted.
            await _save_ignored(worktree)
        except (TriodeError, OSError):
            return [*_patches(folder), *_ignored(folder), folder / _TREE]
    try:
        project = Path(worktree.origin.source)
        while project.parent.parent == folder.parent and (outer := origin_in(project.parent)):
            project = Path(outer.source)  # Its parent worked in a worktree too.
    except (TriodeError, OSError):
        return [*_patches(folder), *_ignored(folder)]
    return await _lacked_by(project, worktree)


async def _lacked_by(project: Path, worktree: Worktree) -> list[Path]:
    """The worktree's patches and saved files, but for those that `project` certainly has."""
    patches, ignored = _patches(worktree.folder), _ignored(worktree.folder)
    with suppress(TriodeError, OSError):
        ignored = [
            each for each in ignored if not await trio.to_thread.run_sync(_has_all, project, each)
        ]
        if patches:
            git = Snapshots(worktree.snapshots.git, project).git
            changes = b"".join(map(Path.read_bytes, patches))
            await git("apply", "--reverse", "--check", stdin=changes)
            try:  # A patch may fit both ways, as one does that only makes a file executable.
                await git("apply", "--check", stdin=changes)
            except GitError:
                patches = []
    return [*patches, *ignored]


def _has_all(project: Path, saved: Path) -> bool:
    paths = [
        os.path.relpath(Path(at, name), saved) for at, _, names in walk(saved) for name in names
    ]
    return filecmp.cmpfiles(saved, project, paths, shallow=False)[0] == paths


async def _save_patch(worktree: Worktree) -> str:
    """Saves what has changed since the last patch, and returns what the parent is told of it."""
    snapshots, base = worktree.snapshots, (worktree.folder / _BASE).read_text()
    await snapshots.stage()
    if not (changed := (await snapshots.diff(base, "--stat")).decode(errors="replace")):
        return ""
    patch = worktree.folder / f"{_patch_count(worktree.folder) + 1}.patch"
    await snapshots.diff(base, "--binary", f"--output={patch}")
    # In a subfolder, git would skip the files outside it without a word.
    origin = worktree.origin
    at_root = ["-C", origin.source] if Path(origin.prefix).parts else []
    command = shlex.join(["git", *at_root, "apply", str(patch)])
    return f"Its changes are not in your files until you run `{command}`:\n{changed}"


async def _save_ignored(worktree: Worktree) -> str:
    """Like `_save_patch`, which must come first, for the changed files that git ignores."""
    since = int(read_text(worktree.folder / _COPIED_AT) or worktree.origin.made_at)
    if not (paths := await worktree.changed_ignored(since)):
        return ""
    saved = worktree.folder / f"ignored-{len(_ignored(worktree.folder)) + 1}"

    def save() -> None:
        for path in paths:
            make_folder((saved / path).parent)
            try:  # A link takes no space, and build output can be large.
                os.link(worktree.root / path, saved / path, follow_symlinks=False)
            except (OSError, NotImplementedError):
                shutil.copy2(worktree.root / path, saved / path, follow_symlinks=False)

    await trio.to_thread.run_sync(save)
    return (
        f"It wrote files that git ignores, so they are in no patch: {some_of(paths)}. "
        f"Copy those that you need from {saved}."
    )


def _ignored(folder: Path) -> list[Path]:
    return sorted(folder.glob("ignored-*"))


def _patch_count(folder: Path) -> int:
    return int(read_text(folder / _TAKEN) or 0) + len(_patches(folder))


def _patches(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("*.patch"), key=lambda patch: (len(patch.name), patch.name))

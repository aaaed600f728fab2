"""Takes one checkpoint. The checkpoint directory must be locked meanwhile."""

from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import trio
from msgspec.structs import replace

from triode.actors.system.channels import gather
from triode.actors.system.git import Git, GitError, joined
from triode.actors.undo.checkpoints.scan import (
    BLOCK_BYTES,
    Scan,
    SwapWatch,
    scan,
    store_without_links,
)
from triode.actors.undo.checkpoints.seed import find_seed
from triode.actors.undo.checkpoints.volumes import CAN_BORROW, CheckpointDirectory, Volume
from triode.actors.undo.workspace import Repository, Workspace
from triode.pipeline.undo.checkpoints import Manifest, covering, usual_mode
from triode.pipeline.undo.steps import UndoError

MAX_NEW_FILES = 500_000
# From this many new files on, one pack is quicker to write than a file for each.
_PACK_THRESHOLD = 100


async def capture(
    workspace: Workspace, directory: CheckpointDirectory, git: Git, attributes: Path
) -> str:
    """Take a checkpoint in the newest volume, or in a new one if that is full or too old.

    Returns its name. `attributes` is the user's personal file of git attributes.
    """
    limits, repository = workspace.limits, Repository.at(workspace.root)
    into = partial(_Capture, workspace, repository, git, attributes)
    for volume in directory.volumes()[-1:]:
        if volume.accepts_checkpoints(repository, limits.keep_days):
            with suppress(_VolumeFull):
                return await into(volume).run()
    volume = directory.add_volume(repository)
    await trio.to_thread.run_sync(directory.trim, limits.max_store_bytes // 2)
    try:
        return await into(volume).run()
    except _VolumeFull:
        await trio.to_thread.run_sync(volume.remove)
        raise _too_large(workspace) from None


class _VolumeFull(Exception):
    pass


class _Capture:
    """One attempt to take a checkpoint in one volume.

    `Progress` is saved before each step that changes git's index. If this is cancelled or killed,
    the next checkpoint knows which files to read again.
    """

    def __init__(
        self,
        workspace: Workspace,
        repository: Repository | None,
        git: Git,
        attributes: Path,
        volume: Volume,
    ) -> None:
        self._workspace = workspace
        self._volume = volume
        self._repository = repository
        self._git = volume.writer(git)
        self._attributes = attributes
        self._progress = volume.progress()
        # Half the store, which leaves room for the volume before this one.
        self._budget = workspace.limits.max_store_bytes // 2

    async def run(self) -> str:
        (self._volume.path / "index.lock").unlink(missing_ok=True)
        await self._check_budget()
        if CAN_BORROW:
            self._notice_lost_packs()
        elif self._repository:
            self._volume.copy_excludes(self._repository)
        if not (self._volume.path / "index").exists():
            self._reset_index()
            await self._seed()
        # Git gives up when a file vanishes under it. The last try is for a damaged index.
        for _ in range(2):
            with suppress(GitError):
                return await self._take()
        self._reset_index()
        return await self._take()

    def _reset_index(self) -> None:
        self._volume.delete_index()
        progress = self._progress
        progress.latest = replace(progress.latest, tree="", odd_modes={})
        progress.index_stamp, progress.seeded = 0, False

    async def _seed(self) -> None:
        progress, repository = self._progress, self._repository
        if not (repository and progress.borrowed_packs):
            return
        stamp = repository.index_stamp()
        seed = await find_seed(
            self._workspace, repository, self._volume, self._git, self._attributes
        )
        if seed:
            progress.latest = replace(progress.latest, usual_mode=seed.usual_mode)
            progress.to_recheck, progress.seeded = seed.to_recheck, True
            progress.index_stamp = stamp if seed.is_whole else 0
            self._save()
            seed.index.replace(self._volume.path / "index")

    def _notice_lost_packs(self) -> None:
        """The user's `git gc` may have taken objects that the index counts on."""
        packs = self._repository.pack_names() if self._repository else set()
        if not packs >= self._progress.borrowed_packs:
            self._volume.delete_index()
        self._progress.borrowed_packs = packs

    async def _take(self) -> str:
        progress = self._progress
        if progress.unchecked:  # The last checkpoint was interrupted while git read these.
            await self._git.forget(progress.unchecked)
            progress.unchecked, progress.index_stamp = [], 0
        index_stamp = self._repository.index_stamp() if self._repository else 0
        indexed, new, ignored = await gather(
            partial(self._git.paths, "diff-files", "--name-only"),
            partial(self._new_paths, index_stamp),
            self._ignored,
        )
        paths = dict.fromkeys([*indexed, *new, *progress.to_recheck])
        found = await trio.to_thread.run_sync(scan, self._workspace, paths, abandon_on_cancel=True)
        tree = await self._store(found, stale={*indexed, *new}, indexed=set(indexed))
        if _ignored_is_outdated(set(ignored), found, set(indexed)):
            ignored = await self._ignored()
        manifest = self._manifest(tree, found, ignored)
        name, size = self._volume.add_manifest(manifest)
        progress.size_bound += size
        progress.latest, progress.to_recheck = manifest, found.to_recheck
        progress.index_stamp, progress.interrupted = index_stamp, False
        self._save()
        return name

    async def _new_paths(self, index_stamp: int) -> list[bytes]:
        paths = await self._git.paths("ls-files", "--others", "--exclude-standard")
        if len(paths) > MAX_NEW_FILES:
            raise UndoError(
                f"{self._workspace.root} has over {MAX_NEW_FILES:,} files, too many for undo. "
                "Add bulky folders to .gitignore."
            )
        if index_stamp != self._progress.index_stamp:
            paths += await self._tracked_by_user("--ignored", "--exclude-standard")
        return paths

    async def _tracked_by_user(self, *options: str) -> list[bytes]:
        if self._repository:
            theirs = self._git.with_env(GIT_INDEX_FILE=self._repository.index)
            with suppress(GitError):
                return await theirs.paths("ls-files", "--cached", *options)
        return []

    async def _refuse_if_too_large(self, found: Scan, added: list[bytes]) -> None:
        """Give up before copying anything. What the user tracks can mostly be borrowed."""
        if found.size_of(added) > self._budget:
            untracked = set(added).difference(await self._tracked_by_user())
            if found.size_of(untracked) > self._budget:
                raise _too_large(self._workspace)

    async def _store(self, found: Scan, stale: set[bytes], indexed: set[bytes]) -> str:
        progress = self._progress
        added = [path for path in found.present if path in stale]
        removed = [path for path in found.absent if path in indexed]
        if progress.latest.tree and not (added or removed or progress.interrupted):
            return progress.latest.tree
        await self._refuse_if_too_large(found, added)
        # If this is interrupted, git no longer reports these as changed, but no manifest has their
        # modes yet.
        progress.to_recheck, progress.interrupted = [*found.present, *found.absent], True
        self._save()
        await self._git.forget(removed)
        new = [path for path in added if path not in indexed]
        if len(new) >= _PACK_THRESHOLD:
            await self._add(self._git.configured("core.bigFileThreshold=0"), found, new)
            added = [path for path in added if path in indexed]
        await self._add(self._git, found, added)
        # Each folder above a change is stored anew.
        progress.size_bound += 16 * BLOCK_BYTES
        return await self._git.write_tree()

    async def _add(self, git: Git, found: Scan, paths: list[bytes]) -> None:
        options = ("--add", "--remove", "--replace", "-z", "--stdin")
        for batch, size in found.batches(paths, self._budget // 8):
            self._progress.unchecked = batch
            self._save()
            watch = await trio.to_thread.run_sync(
                SwapWatch, self._workspace, batch, self._volume.saved_at()
            )
            await git("update-index", *options, stdin=joined(batch))
            if suspects := await trio.to_thread.run_sync(watch.suspects):
                unread = await store_without_links(
                    self._workspace, self._git, suspects, self._volume.path
                )
                found.uncovered.update(unread)
            self._progress.unchecked = []
            await self._count_bytes(size)

    def _manifest(self, tree: str, found: Scan, ignored: list[bytes]) -> Manifest:
        latest, modes = self._progress.latest, found.file_modes()
        if not (latest.tree or self._progress.seeded):
            latest = replace(latest, usual_mode=usual_mode(modes.values()))
        seen = {*found.present, *found.absent}
        odd = {path: mode for path, mode in latest.odd_modes.items() if path not in seen}
        odd |= {path: mode for path, mode in modes.items() if mode != latest.default_mode(mode)}
        uncovered = sorted({*found.uncovered, *ignored})
        return Manifest(tree, latest.usual_mode, dict(sorted(odd.items())), tuple(uncovered))

    async def _ignored(self) -> list[bytes]:
        paths = await self._git.paths("ls-files", "-oi", "--directory", "--exclude-standard")
        # Git also names a folder that is not ignored itself, just before its ignored content.
        return [
            path
            for path, following in pairwise([*paths, b""])
            if not (path.endswith(b"/") and following.startswith(path))
        ]

    async def _count_bytes(self, size: int) -> None:
        self._progress.size_bound += size
        self._save()
        await self._check_budget()

    async def _check_budget(self) -> None:
        if self._progress.size_bound > self._budget:
            self._progress.size_bound = await trio.to_thread.run_sync(self._volume.size)
            if self._progress.size_bound > self._budget:
                raise _VolumeFull

    def _save(self) -> None:
        self._volume.save(self._progress)


def _too_large(workspace: Workspace) -> UndoError:
    return UndoError(
        f"The files in {workspace.root} take over half of undo.max_store_bytes "
        f"({workspace.limits.max_store_bytes:,}). Add bulky folders to .gitignore, or raise it."
    )


def _ignored_is_outdated(ignored: set[bytes], found: Scan, indexed: set[bytes]) -> bool:
    """Whether to list ignored paths again: git leaves out those in the index, which changed."""
    gained = ignored and any(covering(path, ignored) for path in found.present)
    return bool(gained) or not indexed.isdisjoint(found.absent)

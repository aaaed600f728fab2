"""Takes one checkpoint. The caller holds the shelf's lock."""

import os
import shutil
import stat
import time
from contextlib import suppress
from functools import partial
from itertools import compress, pairwise
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.system.channels import gather
from triode.actors.system.files import open_private
from triode.actors.system.git import Git, GitError, joined
from triode.actors.undo.survey import (
    BLOCK_BYTES,
    SETTLING_SECONDS,
    Survey,
    SwapWatch,
    ctimes,
    store_safely,
    survey,
)
from triode.actors.undo.volumes import SnapshotDirectory, Volume
from triode.actors.undo.workspace import Repository, Workspace
from triode.pipeline.undo import (
    Manifest,
    Snapshot,
    UndoError,
    covering,
    raw_records,
    shown,
    usual_mode,
)

# MERGED actors/undo/seed: Starts a volume's index from the user's own, so that a first checkpoint need not read every file.
#
# An entry is kept only if its blob is in a pack and is the file's exact bytes. Converting line ends
# always changes the size, and files that any other conversion applies to are left out. Whether a
# file has changed since its entry was made is for the checkpoint to ask, as of any entry.
# An index of about 200 files. Fewer are read sooner than they are vouched for.
WORTHWHILE_BYTES = 2**14

_CONVERTED = (".", ":(exclude,attr:!filter !ident !working-tree-encoding)")
# In a line of `ls-files --stage -v`: "H 100644 <name> 0\t<path>". Any other letter is a flag, such
# as assume-unchanged, under which git would not look at the file.
_ORDINARY = b"H 100"
_NAME = slice(9, 49)
_PATH = slice(52, None)


class Seed(Struct, frozen=True):
    index: Path
    # Every file in the index has this mode, or its executable twin.
    usual_mode: int
    unsettled: list[bytes]
    is_whole: bool


class _Files(Struct, frozen=True):
    """Columns, since a struct for each of 100,000 files would cost as much as the looking."""

    modes: list[int] = []
    sizes: list[int] = []
    unsettled: list[bytes] = []


async def find_seed(
    workspace: Workspace, repository: Repository, volume: Volume, git: Git, attributes: Path
) -> Seed | None:
    """None where the user's index is unreadable on its own, or of little use."""
    draft = volume.path / "seed"
    draft.with_suffix(".lock").unlink(missing_ok=True)
    with suppress(OSError, GitError):
        if repository.index.stat().st_size < WORTHWHILE_BYTES:
            return None
        await trio.to_thread.run_sync(_copy, repository.index, draft)
        git = git.with_env(GIT_INDEX_FILE=draft)
        theirs = volume.with_users_attributes(git, repository, attributes)
        entries, converted = await gather(
            partial(git.paths, "ls-files", "--stage", "-v"),
            partial(theirs, "ls-files", "-z", "--", *_CONVERTED),
        )
        if seed := await _weed(workspace, git, draft, entries, set(converted.split(b"\0"))):
            return seed
    draft.unlink(missing_ok=True)
    return None


def _copy(index: Path, draft: Path) -> None:
    """With its time, by which git knows the entries that are too young to trust."""
    with index.open("rb") as source, open_private(draft) as target:
        shutil.copyfileobj(source, target)
        written = os.fstat(source.fileno()).st_mtime_ns
    os.utime(draft, ns=(written, written))


async def _weed(
    workspace: Workspace, git: Git, draft: Path, entries: list[bytes], converted: set[bytes]
) -> Seed | None:
    paths = [entry[_PATH] for entry in entries]
    names = joined((entry[_NAME] for entry in entries), b"\n")
    packed_sizes, files = await gather(
        partial(git, "cat-file", "--buffer", "--batch-check=%(objectsize)", stdin=names),
        partial(trio.to_thread.run_sync, _look_at, workspace.root, paths, abandon_on_cancel=True),
    )
    usual = Manifest(usual_mode=usual_mode(filter(stat.S_ISREG, files.modes)))
    modes = {stat.S_IFREG | usual.default_mode(mode) for mode in (0o644, 0o755)}
    limit = workspace.limits.max_file_bytes
    doubtful = [
        not (entry.startswith(_ORDINARY) and mode in modes and b"%d" % size == packed)
        or size > limit
        or path in converted
        or (workspace.hidden and workspace.hiding(path))
        for entry, path, mode, size, packed in zip(
            entries, paths, files.modes, files.sizes, packed_sizes.splitlines(), strict=True
        )
    ]
    weeds = list(compress(paths, doubtful))
    if len(weeds) == len(paths):
        return None
    await git.forget(weeds)
    return Seed(draft, usual.usual_mode, files.unsettled, is_whole=not weeds)


def _look_at(root: Path, paths: list[bytes]) -> _Files:
    files, recent = _Files(), time.time() - SETTLING_SECONDS
    folder = os.open(root, os.O_RDONLY)
    try:
        for path in paths:
            try:
                status = os.lstat(path, dir_fd=folder)
            except OSError:
                status = os.fstat(folder)  # As good as any other thing that is no file.
            files.modes.append(status.st_mode)
            files.sizes.append(status.st_size)
            if status.st_ctime > recent:
                files.unsettled.append(path)
    finally:
        os.close(folder)
    return files


# MERGED actors/undo/capture: Takes one checkpoint. The caller holds the shelf's lock.
MAX_NEW_FILES = 500_000
# From this many new files on, one pack is quicker to write than a file for each.
_WORTH_A_PACK = 100


class _VolumeFull(Exception):
    pass


async def capture(
    workspace: Workspace, directory: SnapshotDirectory, git: Git, attributes: Path
) -> Snapshot:
    """`attributes` is the user's personal file of git attributes."""
    limits, repository = workspace.limits, Repository.at(workspace.root)
    into = partial(_Capture, workspace, directory, repository, git, attributes)
    previous = Manifest()
    for volume in directory.volumes()[-1:]:
        previous = volume.progress().latest
        if volume.suits(repository, limits.keep_days):
            with suppress(_VolumeFull):
                return await into(volume).run(previous)
    volume = directory.add_volume(repository)
    await trio.to_thread.run_sync(directory.trim, limits.max_store_bytes // 2)
    try:
        return await into(volume).run(previous)
    except _VolumeFull:
        await trio.to_thread.run_sync(volume.remove)
        raise _too_large(workspace) from None


def _too_large(workspace: Workspace) -> UndoError:
    return UndoError(
        f"The files in {workspace.root} take over half of undo.max_store_bytes "
        f"({workspace.limits.max_store_bytes:,}). Add bulky folders to .gitignore, or raise it."
    )


def _outdated(ignored: set[bytes], found: Survey, indexed: set[bytes]) -> bool:
    """Git never calls a path in the index ignored, and the index has since changed."""
    gained = ignored and any(covering(path, ignored) for path in found.present)
    return bool(gained) or not indexed.isdisjoint(found.absent)


class _Capture:
    def __init__(
        self,
        workspace: Workspace,
        directory: SnapshotDirectory,
        repository: Repository | None,
        git: Git,
        attributes: Path,
        volume: Volume,
    ) -> None:
        self._workspace = workspace
        self._directory = directory
        self._volume = volume
        self._repository = repository
        self._git = volume.writer(git)
        self._attributes = attributes
        self._progress = volume.progress()
        # Half the store, which leaves room for the volume before this one.
        self._room = workspace.limits.max_store_bytes // 2

    async def run(self, previous: Manifest) -> Snapshot:
        (self._volume.path / "index.lock").unlink(missing_ok=True)
        await self._require_room()
        self._notice_lost_packs()
        if not (self._volume.path / "index").exists():
            self._start_over()
            await self._seed()
        # Git gives up when a file vanishes under it. The last try is for a damaged index.
        for _ in range(2):
            with suppress(GitError):
                return await self._take(previous)
        self._start_over()
        return await self._take(previous)

    def _start_over(self) -> None:
        self._volume.forget_files()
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
            progress.unsettled, progress.seeded = seed.unsettled, True
            progress.index_stamp = stamp if seed.is_whole else 0
            self._save()
            seed.index.replace(self._volume.path / "index")

    def _notice_lost_packs(self) -> None:
        """The user's `git gc` may have taken objects that the index counts on."""
        packs = self._repository.pack_names() if self._repository else set()
        if not packs >= self._progress.borrowed_packs:
            self._volume.forget_files()
        self._progress.borrowed_packs = packs

    async def _take(self, previous: Manifest) -> Snapshot:
        progress = self._progress
        if progress.unchecked:  # Cut short, so they are read again.
            await self._git.forget(progress.unchecked)
            progress.unchecked, progress.index_stamp = [], 0
        index_stamp = self._repository.index_stamp() if self._repository else 0
        indexed, new, ignored = await gather(
            partial(self._git.paths, "diff-files", "--name-only"),
            partial(self._new_paths, index_stamp),
            self._ignored,
        )
        paths = dict.fromkeys([*indexed, *new, *progress.unsettled])
        found = await trio.to_thread.run_sync(
            survey, self._workspace, paths, abandon_on_cancel=True
        )
        tree = await self._store(found, stale={*indexed, *new}, indexed=set(indexed))
        if _outdated(set(ignored), found, set(indexed)):
            ignored = await self._ignored()
        manifest = self._manifest(tree, found, ignored)
        if previous.tree not in ("", tree) and progress.borrowed_packs:
            # If the old content is gone already, a restore that needs it will say so.
            with suppress(GitError):
                await self._keep_borrowed(previous.tree, tree)
        name, size = self._volume.add_manifest(manifest)
        progress.size_bound += size
        progress.latest, progress.unsettled = manifest, found.unsettled
        progress.index_stamp, progress.interrupted = index_stamp, False
        self._save()
        times = await trio.to_thread.run_sync(ctimes, self._workspace, manifest.uncovered)
        return Snapshot(name, shown(manifest.uncovered), times)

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

    async def _refuse_bulk(self, found: Survey, added: list[bytes]) -> None:
        """Give up before copying anything. What the user tracks can mostly be borrowed."""
        if found.size_of(added) > self._room:
            untracked = set(added).difference(await self._tracked_by_user())
            if found.size_of(untracked) > self._room:
                raise _too_large(self._workspace)

    async def _store(self, found: Survey, stale: set[bytes], indexed: set[bytes]) -> str:
        progress = self._progress
        added = [path for path in found.present if path in stale]
        removed = [path for path in found.absent if path in indexed]
        if progress.latest.tree and not (added or removed or progress.interrupted):
            return progress.latest.tree
        await self._refuse_bulk(found, added)
        # Once in the index, git stops reporting them, yet their modes are not recorded.
        progress.unsettled, progress.interrupted = [*found.present, *found.absent], True
        self._save()
        await self._git.forget(removed)
        new = [path for path in added if path not in indexed]
        if len(new) >= _WORTH_A_PACK:
            await self._add(self._git.configured("core.bigFileThreshold=0"), found, new)
            added = [path for path in added if path in indexed]
        await self._add(self._git, found, added)
        # Each folder above a change is stored anew.
        progress.size_bound += 16 * BLOCK_BYTES
        return await self._git.write_tree()

    async def _add(self, git: Git, found: Survey, paths: list[bytes]) -> None:
        options = ("--add", "--remove", "--replace", "-z", "--stdin")
        for batch, size in found.batches(paths, self._room // 8):
            self._progress.unchecked = batch
            self._save()
            watch = await trio.to_thread.run_sync(
                SwapWatch, self._workspace, batch, self._volume.saved_at()
            )
            await git("update-index", *options, stdin=joined(batch))
            if suspects := await trio.to_thread.run_sync(watch.suspects):
                unread = await store_safely(self._workspace, self._git, suspects, self._volume.path)
                found.uncovered.update(unread)
            self._progress.unchecked = []
            await self._grow(size)

    def _manifest(self, tree: str, found: Survey, ignored: list[bytes]) -> Manifest:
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

    async def _keep_borrowed(self, old: str, new: str) -> None:
        """Copy all that a restore across this step reads, so the user's `git gc` cannot hurt."""
        git = self._directory.reader(self._git)
        records = raw_records(await git("diff-tree", "-r", "-t", "-z", old, new))
        names = {name for _, fields in records for name in fields[2:4] if name.strip(b"0")}
        borrowed = [n for n in {old.encode(), new.encode(), *names} if not self._volume.holds(n)]
        if not borrowed:
            return
        base = self._volume.path / "kept/pack/pack"
        name = await git("pack-objects", "-q", "--window=0", base, stdin=joined(borrowed, b"\n"))
        pack = base.with_name(f"pack-{name.decode().strip()}.pack")
        if pack.stat().st_size > self._room // 8:
            # A step this large stays borrowed, or it would crowd out every checkpoint.
            pack.with_suffix(".idx").unlink()
            pack.unlink()
        else:
            self._progress.size_bound += pack.stat().st_size + 2 * BLOCK_BYTES

    async def _grow(self, size: int) -> None:
        self._progress.size_bound += size
        self._save()
        await self._require_room()

    async def _require_room(self) -> None:
        if self._progress.size_bound > self._room:
            self._progress.size_bound = await trio.to_thread.run_sync(self._volume.size)
            if self._progress.size_bound > self._room:
                raise _VolumeFull

    def _save(self) -> None:
        self._volume.save(self._progress, self._workspace.limits.keep_days)

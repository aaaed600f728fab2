"""A run's own copy of its repository, and the diff of what happened there.

Each revision is checked out once, where no session can reach it, and each run gets a copy of that
base checkout. It has the revision's submodules, and the tags of its history. Taking back what one
run changed costs far less than copying and deleting every file, so later runs use a copy again.
"""

import hashlib
import os
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.batch.answers import withhold
from triode.actors.batch.changes import Changes
from triode.actors.batch.files import CAN_RESTORE, CleanState, restore
from triode.actors.batch.submodules import Submodule, submodules_of
from triode.actors.config.load import find_project
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.supervisor.git_config import git_folders_of
from triode.actors.system.files import private_folder, resolved
from triode.actors.system.git import FETCH_SECONDS, IDENTITY, Git, GitError, plain_git, users_git
from triode.actors.system.spawn import run_tied
from triode.actors.system.trees import make_folder, remove_tree
from triode.actors.worktrees.snapshots import Snapshots, keep_exact_bytes
from triode.pipeline.batch.runs import Source
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import is_absolute

# Enough commits for `git log` and `git blame` to help. Later commits are never fetched.
_HISTORY_DEPTH = 100
_MAX_IDLE_CHECKOUTS = 4
_LEAST_FREE_BYTES = 2**20
_COPY_SECONDS = 1800


class BaseCheckout(Struct, frozen=True):
    """A clean checkout of one revision, from which working copies are made."""

    folder: SessionFolder
    commit: str | None  # None for a plain folder.
    tree: str
    files: Path  # What a copy is made of.
    used_copies: list[tuple[Path, CleanState]] = []

    @property
    def path(self) -> Path:
        return self.folder.temp


class _InImage(Source, frozen=True):
    """A folder of an image. A copy has all of its files, since it may hold what was built there."""


class WorkingCopy:
    """The folder in which one run works."""

    def __init__(self, root: Path, subfolder: str, commit: str | None, changes: Changes) -> None:
        self.root = root
        self.cwd = root / subfolder
        self.commit = commit
        self.changes = changes

    def is_out_of_space(self) -> bool:
        return shutil.disk_usage(self.root.parent).free < _LEAST_FREE_BYTES


class WorkingCopies:
    """Makes working copies. None is left where its run had it, even after cancellation."""

    def __init__(self, caller: Caller, scratch: Path) -> None:
        self.scratch = scratch
        self._bases = BaseCheckouts(caller, scratch)

    @asynccontextmanager
    async def open(
        self, source: Source, in_image: Path | None = None, saved: Path | None = None
    ) -> AsyncIterator[WorkingCopy]:
        """`in_image` is the image's working folder, and `saved` a copy that has been set up."""
        is_in_image = in_image and not source.location
        async with self._bases.use(
            _InImage(str(in_image), source.revision) if is_in_image else source
        ) as base:
            folder = new_folder(self.scratch)
            git, root, clean = self._bases.git, folder.path / "repo", None
            try:
                if saved or base.files != base.path:
                    await copy_tree(saved or base.files, root)
                else:
                    clean = await _clean_copy(git, base, root)
                changes = Changes(git, base.path / ".git", base.tree, root, folder, clean)
                copy = WorkingCopy(root, source.subfolder, base.commit, changes)
                if resolved(copy.cwd) != copy.cwd:
                    raise TriodeError(f"{source.subfolder} is a link in that commit")
                make_folder(copy.cwd)
                yield copy
                with suppress(OSError):
                    if CAN_RESTORE and clean and not (root.is_symlink() or copy.is_out_of_space()):
                        kept = root.rename(base.folder.spill / folder.path.name)
                        base.used_copies.append((kept, clean))
            finally:
                await folder.remove()


async def _clean_copy(git: Git, base: BaseCheckout, root: Path) -> CleanState:
    is_stale = True
    if base.used_copies:
        used, clean = base.used_copies.pop()
        try:
            is_stale = await trio.to_thread.run_sync(restore, used, base.path, clean)
            used.rename(root)
        except (OSError, RecursionError):
            is_stale = True
            await trio.to_thread.run_sync(remove_tree, used)
    if not root.exists():
        await copy_tree(base.path, root)
    if is_stale:  # Or each `git status` and the diff would read the copied files again.
        await replace(git, folder=root)("update-index", "-q", "--ignore-submodules", "--refresh")
    return await trio.to_thread.run_sync(CleanState.of, root)


@asynccontextmanager
async def open_working_copies(caller: Caller) -> AsyncIterator[WorkingCopies]:
    """Keeps the copies in triode's home, which the sandbox hides, so no run can read another's."""
    scratch = new_folder(private_folder(caller.home).resolve() / "batch")
    try:
        for abandoned in scratch.abandoned():
            await abandoned.remove()
        yield WorkingCopies(caller, scratch.path)
    finally:
        await scratch.remove()


async def copy_tree(source: Path | str, target: Path) -> None:
    """Uses `cp`, which runs on another core and shares blocks where the file system can."""
    if sys.platform == "win32":
        whole = partial(shutil.copytree, symlinks=True, dirs_exist_ok=True)
        copy = whole if os.path.isdir(source) else shutil.copy2
        try:
            await trio.to_thread.run_sync(copy, source, target)
        except OSError as error:
            raise TriodeError(f"cannot copy the repo: {str(error)[-300:]}") from None
        return
    command = ["/bin/cp", "-a", str(source), str(target)]
    done = await run_tied(command, _COPY_SECONDS, capture_stderr=True)
    if done.returncode:
        raise TriodeError(f"cannot copy the repo: {done.stderr.decode(errors='replace')[-300:]}")


class BaseCheckouts:
    """Makes each base checkout once, and removes those that have been idle the longest."""

    def __init__(self, caller: Caller, scratch: Path) -> None:
        settings = find_project(caller)
        self.git = replace(plain_git(settings, Path("/")), seconds=FETCH_SECONDS)
        self._users_git = replace(users_git(settings, Path("/")), seconds=FETCH_SECONDS)
        self._scratch = scratch
        self._checkouts: dict[Source, BaseCheckout] = {}
        self._use_counts: Counter[Source] = Counter()
        self._locks: defaultdict[str, trio.Lock] = defaultdict(trio.Lock)
        self._clones: dict[str, Path] = {}

    @asynccontextmanager
    async def use(self, source: Source) -> AsyncIterator[BaseCheckout]:
        self._use_counts[source] += 1
        try:
            yield self._checkouts.get(source) or await self._make_once(source)
        finally:
            self._use_counts -= Counter([source])
            idle = [made for made in self._checkouts if made not in self._use_counts]
            for base in [self._checkouts.pop(oldest) for oldest in idle[:-_MAX_IDLE_CHECKOUTS]]:
                await base.folder.remove()

    async def _make_once(self, source: Source) -> BaseCheckout:
        async with self._locks[source.location]:
            if source not in self._checkouts:
                folder = new_folder(self._scratch)
                try:
                    with trio.move_on_after(FETCH_SECONDS):
                        self._checkouts[source] = await self._make(source, folder)
                finally:
                    if source not in self._checkouts:
                        await folder.remove()
            if source not in self._checkouts:
                raise TriodeError(f"fetching the repo took more than {FETCH_SECONDS} s")
            return self._checkouts[source]

    async def _make(self, source: Source, folder: SessionFolder) -> BaseCheckout:
        git, commit, files = await self._new_repository(folder.temp), None, folder.temp
        if isinstance(source, _InImage):
            commit, files = await self._from_image(git, source, folder)
        elif source.revision:
            origin = await self._origin(source.location)
            commit = await self._check_out(git, origin, source.revision, source.location)
        else:
            await _commit_folder(git, source)
            await git("reset", "--quiet", "--hard")
        await withhold(git, source.withheld)
        return BaseCheckout(folder, commit, await git.write_tree(), files)

    async def _new_repository(self, folder: Path) -> Git:
        # With no reflog, there is less to copy for each run.
        git = replace(self.git, folder=folder).configured("core.logAllRefUpdates=false")
        await git("init", "--quiet", "--template=", "--initial-branch=main")
        keep_exact_bytes(folder / ".git")
        return git

    async def _from_image(
        self, git: Git, source: Source, folder: SessionFolder
    ) -> tuple[str | None, Path]:
        """With a revision, the history is cut at the image's commit, as it may hold later ones."""
        own = Path(source.location)
        if not source.revision:
            files = own if own.is_dir() else folder.spill
            await _commit_folder(git, replace(source, location=str(files)))
            return None, files
        # Git must not take a repository around triode's home for the image's.
        commit = (
            await self._commit_of(own / ".git", source.revision)
            if (own / ".git").exists()
            else None
        )
        if not commit:
            raise TriodeError(f"the image's working folder has no commit {source.revision}")
        await self._fetch(git, own, await self._users_git.commit_of(own, "HEAD"))
        modules = [".git/modules"] if (own / ".git/modules").is_dir() else []
        for name in {*os.listdir(own), *modules} - {".git"}:
            await copy_tree(own / name, git.folder / name)
        await git("reset", "--quiet")
        return commit, git.folder

    async def _check_out(self, git: Git, origin: Path, revision: str, location: str) -> str:
        """`origin` has the objects of the repository at `location`. Returns the commit."""
        if not (commit := await self._commit_of(origin, revision)):
            raise TriodeError(f"the repo has no commit {revision} here")
        await self._fetch(git, origin, commit)
        await git("reset", "--quiet", "--hard")
        if (git.folder / ".gitmodules").is_file():
            await git("config", "submodule.active", ".")
            for submodule in await submodules_of(git):
                try:
                    await self._add_submodule(git.folder, submodule, origin, location)
                except TriodeError as error:
                    raise TriodeError(f"its submodule {submodule.path}: {error}") from None
        return commit

    async def _add_submodule(
        self, parent: Path, submodule: Submodule, origin: Path, location: str
    ) -> None:
        """From the user's own checkout of it if that has the commit, and else from its URL."""
        remote = location
        if is_absolute(location) and submodule.url.startswith("."):
            with suppress(GitError):
                named = await self._users_git("-C", origin, "config", "remote.origin.url")
                remote = os.fsdecode(named).strip()
        url = submodule.url_from(remote)
        checkouts = [folder for folder in [origin / submodule.path] if (folder / ".git").exists()]
        git_folders = [*git_folders_of(str(origin)), str(origin)]
        stores = [Path(folder, "modules", submodule.name) for folder in git_folders]
        for own in (*checkouts, *filter(Path.is_dir, stores)):
            if await self._commit_of(own, submodule.commit):
                break
        else:
            if _is_local(url) and not _is_local(location):
                raise TriodeError("a remote repo cannot name a folder of this machine")
            own = await self._origin(url)
        git = await self._new_repository(make_folder(parent / submodule.path))
        await self._check_out(git, own, submodule.commit, url)

    async def _origin(self, location: str) -> Path:
        return Path(location) if is_absolute(location) else await self._clone(location)

    async def _commit_of(self, origin: Path, revision: str) -> str | None:
        with suppress(TriodeError):
            return await self._users_git.commit_of(origin, revision)
        return None

    async def _fetch(self, into: Git, origin: Path, commit: str) -> None:
        """Makes it the branch's commit. Git brings along the tags of the fetched history."""
        depth = _HISTORY_DEPTH + await self._commits_since_tag(origin, commit)
        # One pack, which is quicker to copy than loose objects are.
        git = replace(self._users_git, folder=into.folder).configured("fetch.unpackLimit=1")
        git = git.configured("core.logAllRefUpdates=false").with_env(GIT_ALLOW_PROTOCOL="file")
        options = ("--quiet", "--no-write-fetch-head", "--update-head-ok", f"--depth={depth}")
        await git("fetch", *options, origin, f"{commit}:refs/heads/main")

    async def _commits_since_tag(self, origin: Path, commit: str) -> int:
        """Builds take their version from `git describe`, which needs all of these."""
        for kinds in ((), ("--tags",)):
            with suppress(GitError):
                name = await self._users_git("-C", origin, "describe", "--long", *kinds, commit)
                return int(name.split(b"-")[-2])
        return 0

    async def _clone(self, url: str) -> Path:
        if url not in self._clones:
            clone = self._scratch / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}.git"
            git = self._users_git.online()
            await git("clone", "--quiet", "--bare", "--template=", "--", url, clone)
            self._clones[url] = clone
        return self._clones[url]


def new_folder(parent: Path) -> SessionFolder:
    folder = SessionFolder(parent / os.urandom(4).hex())
    folder.create("TRIODE_HOME")
    return folder


def _is_local(location: str) -> bool:
    return is_absolute(location) or location.startswith("file:") or ":" not in location


async def _commit_folder(git: Git, source: Source) -> None:
    """Commits a plain folder's files as they are on disk, except those that git would ignore."""
    if not Path(source.location).is_dir():
        raise TriodeError(f"there is no folder {source.location} here")
    snapshots = Snapshots(git.with_env(GIT_DIR=git.folder / ".git"), Path(source.location))
    staged = await snapshots.stage()
    if staged.left_out:
        raise TriodeError(f"cannot read {staged.left_out[0]} in {source.location}")
    await git(*IDENTITY, "commit", "--quiet", "--allow-empty", "--message=Start")

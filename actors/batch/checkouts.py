"""A run's own copy of its repository, and the diff of what happened there.

Each revision is checked out once, where no session can reach it, and each run gets a copy of that
base checkout.
"""

import hashlib
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.batch.answers import withhold
from triode.actors.batch.changes import Changes
from triode.actors.config.load import find_project
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.system.files import private_folder, resolved
from triode.actors.system.git import FETCH_SECONDS, IDENTITY, Git, plain_git, users_git
from triode.actors.system.spawn import run_tied
from triode.actors.system.trees import make_folder
from triode.actors.worktrees.snapshots import Snapshots, keep_exact_bytes
from triode.pipeline.batch.runs import Source
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError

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

    @property
    def path(self) -> Path:
        return self.folder.temp


class WorkingCopy:
    """The folder in which one run works."""

    def __init__(self, git: Git, base: BaseCheckout, folder: SessionFolder, subfolder: str) -> None:
        self.root = folder.path / "repo"
        self.cwd = self.root / subfolder
        self.commit = base.commit
        self.changes = Changes(git, base.path / ".git", base.tree, self.root, folder)

    def is_out_of_space(self) -> bool:
        return shutil.disk_usage(self.root.parent).free < _LEAST_FREE_BYTES


class WorkingCopies:
    """Makes working copies. Each is removed when its block ends, also by cancellation."""

    def __init__(self, caller: Caller, scratch: Path) -> None:
        self._scratch = scratch
        self._bases = BaseCheckouts(caller, scratch)

    @asynccontextmanager
    async def open(self, source: Source) -> AsyncIterator[WorkingCopy]:
        async with self._bases.use(source) as base:
            folder = new_folder(self._scratch)
            try:
                copy = WorkingCopy(self._bases.git, base, folder, source.subfolder)
                await _copy_tree(base.path, copy.root)
                if resolved(copy.cwd) != copy.cwd:
                    raise TriodeError(f"{source.subfolder} is a link in that commit")
                make_folder(copy.cwd)
                yield copy
            finally:
                await folder.remove()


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


async def _copy_tree(source: Path, target: Path) -> None:
    """Uses `cp`, which runs on another core and shares blocks where the file system can."""
    command = ["/bin/cp", "-RPp", str(source), str(target)]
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
        # With no reflog, there is less to copy for each run.
        git = replace(self.git, folder=folder.temp).configured("core.logAllRefUpdates=false")
        await git("init", "--quiet", "--template=", "--initial-branch=main")
        keep_exact_bytes(folder.temp / ".git")
        commit = None
        if source.revision:
            commit = await self._fetch(folder.temp, source.location, source.revision)
        else:
            await _commit_folder(git, source)
        await git("reset", "--quiet", "--hard", commit or "HEAD")
        await withhold(git, source.withheld)
        return BaseCheckout(folder, commit, await git.write_tree())

    async def _fetch(self, into: Path, location: str, revision: str) -> str:
        origin = Path(location) if location.startswith("/") else await self._clone(location)
        try:
            commit = await self._users_git.commit_of(origin, revision)
        except TriodeError:
            raise TriodeError(f"the repo has no commit {revision} here") from None
        # One pack, which is quicker to copy than loose objects are.
        git = replace(self._users_git, folder=into).configured("fetch.unpackLimit=1")
        arguments = ("--quiet", "--no-write-fetch-head", "--no-tags", f"--depth={_HISTORY_DEPTH}")
        await git.with_env(GIT_ALLOW_PROTOCOL="file")("fetch", *arguments, origin, commit)
        return commit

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


async def _commit_folder(git: Git, source: Source) -> None:
    """Commits a plain folder's files as they are on disk, except those that git would ignore."""
    if not Path(source.location).is_dir():
        raise TriodeError(f"there is no folder {source.location} here")
    snapshots = Snapshots(git.with_env(GIT_DIR=git.folder / ".git"), Path(source.location))
    staged = await snapshots.stage()
    if staged.left_out:
        raise TriodeError(f"cannot read {staged.left_out[0]} in {source.location}")
    await git(*IDENTITY, "commit", "--quiet", "--allow-empty", "--message=Start")

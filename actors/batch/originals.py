"""The clean checkouts that runs are copied from. Each is made once, and no session can reach it."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.batch.staging import stage_changes
from triode.actors.config.load import find_project
from triode.actors.git import (
    EXACT_BYTES,
    FETCH_SECONDS,
    IDENTITY,
    USUAL_EXCLUDES,
    Git,
    plain_git,
    users_git,
)
from triode.actors.sandbox.folder import SessionFolder
from triode.pipeline.batch.runs import Source
from triode.pipeline.config.settings import Launch
from triode.pipeline.errors import TriodeError

# Enough for `git log` and `git blame` to help. Nothing later than the revision is there to find.
HISTORY = 100
_KEPT_IDLE = 4


class Original(Struct, frozen=True):
    holder: SessionFolder
    commit: str | None  # None for a plain folder.
    tree: str

    @property
    def path(self) -> Path:
        return self.holder.temp


class Originals:
    def __init__(self, launch: Launch, scratch: Path) -> None:
        settings = find_project(launch)
        self.git = replace(plain_git(settings, Path("/")), seconds=FETCH_SECONDS)
        self._users_git = replace(users_git(settings, Path("/")), seconds=FETCH_SECONDS)
        self._scratch = scratch
        self._made: dict[Source, Original] = {}
        self._users: Counter[Source] = Counter()
        self._making: defaultdict[str, trio.Lock] = defaultdict(trio.Lock)
        self._clones: dict[str, Path] = {}

    @asynccontextmanager
    async def borrow(self, source: Source) -> AsyncIterator[Original]:
        self._users[source] += 1
        try:
            yield self._made.get(source) or await self._make_once(source)
        finally:
            self._users -= Counter([source])
            idle = [made for made in self._made if made not in self._users]
            for original in [self._made.pop(oldest) for oldest in idle[:-_KEPT_IDLE]]:
                await original.holder.remove()

    async def _make_once(self, source: Source) -> Original:
        async with self._making[source.location]:
            if source not in self._made:
                holder = new_folder(self._scratch)
                try:
                    with trio.move_on_after(FETCH_SECONDS):
                        self._made[source] = await self._make(source, holder)
                finally:
                    if source not in self._made:
                        await holder.remove()
            if source not in self._made:
                raise TriodeError(f"fetching the repo took more than {FETCH_SECONDS} s")
            return self._made[source]

    async def _make(self, source: Source, holder: SessionFolder) -> Original:
        # With no reflog, there is less to copy for each run.
        git = replace(self.git, folder=holder.temp).configured("core.logAllRefUpdates=false")
        await git("init", "--quiet", "--template=", "--initial-branch=main")
        (info := holder.temp / ".git" / "info").mkdir()
        (info / "attributes").write_text(EXACT_BYTES)
        (info / "exclude").write_text(USUAL_EXCLUDES)
        commit = None
        if source.revision:
            commit = await self._fetch(holder.temp, source.location, source.revision)
        else:
            await _commit_folder(git, source)
        await git("reset", "--quiet", "--hard", commit or "HEAD")
        return Original(holder, commit, await git.write_tree())

    async def _fetch(self, into: Path, location: str, revision: str) -> str:
        origin = Path(location) if location.startswith("/") else await self._clone(location)
        try:
            commit = await self._users_git.commit_of(origin, revision)
        except TriodeError:
            raise TriodeError(f"the repo has no commit {revision} here") from None
        # One pack, which is quicker to copy than loose objects are.
        git = replace(self._users_git, folder=into).configured("fetch.unpackLimit=1")
        how = ("--quiet", "--no-write-fetch-head", "--no-tags", f"--depth={HISTORY}")
        await git.with_env(GIT_ALLOW_PROTOCOL="file")("fetch", *how, origin, commit)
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
    """Its files as they are on disk, without those that it tells git to ignore."""
    if not Path(source.location).is_dir():
        raise TriodeError(f"there is no folder {source.location} here")
    staged = await stage_changes(git.with_env(GIT_DIR=git.folder / ".git"), Path(source.location))
    if staged.left_out:
        raise TriodeError(f"cannot read {staged.left_out[0]} in {source.location}")
    await git(*IDENTITY, "commit", "--quiet", "--allow-empty", "--message=Start")

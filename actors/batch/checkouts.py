"""A run's own copy of its repository, and the diff of what happened there."""

import hashlib
import math
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.config.load import find_project
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.system.files import private_folder, resolved
from triode.actors.system.git import (
    EXACT_BYTES,
    FETCH_SECONDS,
    IDENTITY,
    USUAL_EXCLUDES,
    Git,
    joined,
    plain_git,
    users_git,
)
from triode.actors.system.spawn import run_tied
from triode.actors.system.trees import make_folder
from triode.pipeline.batch.runs import Source
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError

# MERGED actors/batch/staging: Puts a folder's changes into an index.
#
# Not `git add`: that runs git inside a nested repository, with whatever settings a model left there.
_PLACEHOLDER = b".triode-placeholder"
_EMPTY_BLOB = b"e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"


class Staged(Struct, frozen=True):
    any: bool
    left_out: list[str]


async def stage_changes(git: Git, folder: Path, max_bytes: float = math.inf) -> Staged:
    """Past `max_bytes` in all, the largest files are left out, as are unreadable ones."""
    git = replace(git, folder=folder).with_env(GIT_WORK_TREE=folder)
    sizes = {path: _size(folder, path) for path in await _changed(git)}
    kept: list[bytes] = []
    left_out: list[bytes] = []
    for path in sorted(sizes, key=sizes.__getitem__):
        (kept if sizes[path] < max_bytes else left_out).append(path)
        max_bytes -= sizes[path]
    gone = [path for path in kept if sizes[path] < 0]
    present = [path for path in kept if sizes[path] >= 0]
    for paths, how in ((gone, ["--force-remove"]), (present, ["--add", "--replace"])):
        if paths:
            await git("update-index", *how, "-z", "--stdin", stdin=joined(paths))
    return Staged(bool(kept), [path.decode(errors="replace") for path in left_out])


async def _changed(git: Git) -> list[bytes]:
    opened: set[bytes] = set()  # One with a name that an index refuses, such as `.GIT`, stays shut.
    while True:
        paths = await git.paths("ls-files", "--others", "--modified", "--exclude-standard")
        if not (nested := {path for path in paths if path.endswith(b"/")} - opened):
            return [path for path in paths if path not in opened]
        opened |= nested
        # Git looks inside a nested repository once the index has an entry below it.
        entries = (b"100644 %s\t%s%s" % (_EMPTY_BLOB, path, _PLACEHOLDER) for path in nested)
        await git("update-index", "--replace", "-z", "--index-info", stdin=joined(entries))


def _size(folder: Path, path: bytes) -> float:
    """Negative for what is no longer a file or a link of this folder; infinite if unreadable."""
    file = folder / os.fsdecode(path)
    with suppress(OSError):
        beyond_link = file.parent != folder and resolved(file.parent) != file.parent
        if not beyond_link and (file.is_symlink() or file.is_file()):
            readable = os.access(file, os.R_OK) or file.is_symlink()
            return file.lstat().st_size if readable else math.inf
    return -1


# MERGED actors/batch/originals: The clean checkouts that runs are copied from. Each is made once, and no session can reach it.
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
    def __init__(self, caller: Caller, scratch: Path) -> None:
        settings = find_project(caller)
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


# MERGED actors/batch/copies: A run's own copy of its repository, and the diff of what happened there.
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
    def __init__(self, caller: Caller, scratch: Path) -> None:
        self._scratch = scratch
        self._originals = Originals(caller, scratch)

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
async def open_copies(caller: Caller) -> AsyncIterator[Copies]:
    """In triode's home, which the sandbox hides, so that no run can read another's copy."""
    scratch = new_folder(private_folder(caller.home).resolve() / "batch")
    try:
        for killed in scratch.abandoned():
            await killed.remove()
        yield Copies(caller, scratch.path)
    finally:
        await scratch.remove()


async def _copy_tree(source: Path, target: Path) -> None:
    """`cp` works on another core, and shares blocks where the file system can."""
    command = ["/bin/cp", "-RPp", str(source), str(target)]
    done = await run_tied(command, _COPY_SECONDS, capture_stderr=True)
    if done.returncode:
        raise TriodeError(f"cannot copy the repo: {done.stderr.decode(errors='replace')[-300:]}")

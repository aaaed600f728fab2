"""The user's own worktrees. Each has a name and a branch, and git knows it as a linked worktree."""

import hashlib
import os
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from itertools import count
from pathlib import Path

import trio

from triode.actors import system
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.permissions import permissions_for
from triode.actors.sandbox.protected import git_folders
from triode.actors.supervisor.journal import JournalWriter
from triode.actors.supervisor.messages import JournalSpec
from triode.actors.system.files import open_lock, private_folder, read_text, replace_file, resolved
from triode.actors.system.git import GitError, joined, users_git
from triode.actors.system.project_root import origin_in, worktree_folder
from triode.actors.system.refs import read_ref
from triode.actors.system.trees import remove_tree, scratch_folder
from triode.actors.undo import bases
from triode.actors.undo.disk import RealDisk
from triode.actors.worktrees import lending
from triode.actors.worktrees.merge import Merge
from triode.actors.worktrees.worktree import Worktree, checkout_around
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.paths import relative
from triode.pipeline.protocol import worktrees as protocol
from triode.pipeline.worktrees import checked_name, name_from, some_of

# A folder with this file is being made or removed, and holds no work.
_UNFINISHED = ".unfinished"
_FIRST_STAGED = ".staged"  # The ids of what the user had staged when it was made.


class NamedWorktrees:
    """Those of the repository that the caller is in."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._checkout = checkout_around(settings)
        self._shared = git_folders(self._checkout)[-1]
        project = self._shared.parent if self._shared.name == ".git" else self._shared
        # A script's first line cannot name an interpreter whose path has a space.
        self._project = re.sub(r"[^\w.-]+", "-", project.name).lstrip(".")[:40] or "project"
        key = hashlib.sha256(bytes(self._shared)).hexdigest()[:6]
        self._folder = resolved(settings.caller.home) / "worktrees" / f"{self._project}-{key}"
        self._git = users_git(settings, self._shared).with_env(GIT_DIR=self._shared)

    def all(self) -> list[Worktree]:
        """One that was made before the project moved is linked to it again."""
        whole = (folder for folder in self._folders() if (folder / bases.BASES).exists())
        usable = (each for each in whole if origin_in(each) and not (each / _UNFINISHED).exists())
        found = (Worktree(folder, self._settings) for folder in usable)
        return sorted(filter(self._claim, found), key=lambda worktree: worktree.origin.made_at)

    def named(self, name: str) -> Worktree:
        known = {worktree.folder.name: worktree for worktree in self.all()}
        if name.lower() not in known:
            others = f"It has: {', '.join(known)}." if known else "It has none."
            raise TriodeError(f"This repository has no worktree named {name!r}. {others}")
        return known[name.lower()]

    async def create(self, name: str | None, hint: str, commit: str | None = None) -> Worktree:
        """With a `commit`, it has that commit's files, and only the checkout's ignored ones."""
        await self._discard_unfinished()
        worktree = Worktree(folder := await self._reserve(name, hint), self._settings)
        temp = SessionFolder.new(self._settings.caller.env).temp
        with open_lock(folder) as lock:
            system.lock(lock, wait=True)
            (folder / _UNFINISHED).touch()
            try:
                permissions = permissions_for(self._settings, temp, ())
                tree = await worktree.create(folder / self._project, permissions)
                hidden = (*permissions.hidden, *permissions.sealed)
                inside = [
                    relative(p, self._checkout) for p in hidden if self._checkout in p.parents
                ]
                missing = [*inside, *worktree.origin.left_out]
                if commit:
                    tree = await worktree.check_out(commit, missing)
                await self._link(worktree, missing, commit)
                await lending.hold(folder.name, [tree], worktree.snapshots.git, self._git)
                (folder / _FIRST_STAGED).write_bytes(b" ".join(await self._staged(worktree)))
                bases.store(folder, [bases.Base(tree)])
            except BaseException:
                with trio.CancelScope(shield=True):
                    await self._discard(folder)
                raise
            (folder / _UNFINISHED).unlink()
        return worktree

    @asynccontextmanager
    async def planning(self, worktree: Worktree) -> AsyncIterator[Merge]:
        """What a merge would do now. No other triode merges or removes it during the block."""
        with open_lock(worktree.folder) as lock:
            while not _try_lock(lock.fileno()):  # noqa: ASYNC110 (a file lock has no event)
                await trio.sleep(0.05)
            for folder in (worktree.origin.source, worktree.root):
                if not os.path.isdir(folder):
                    raise TriodeError(
                        f"{folder} is gone, so {worktree.folder.name} cannot be merged."
                    )
            worktree.forget_lock()
            for abandoned in worktree.folder.glob(".merge-*"):
                remove_tree(abandoned)
            with suppress(GitError):  # The repository no longer knows the worktree.
                own = self._git.with_env(GIT_DIR=self._entry(worktree.folder.name))
                await worktree.snapshots.include(await own.paths("ls-files"))
            with scratch_folder(".merge-", worktree.folder) as scratch:
                merge = Merge(worktree, bases.standing(worktree.folder)[-1].tree, scratch)
                await merge.plan()
                await self._hold(worktree)
                yield merge

    async def merge(
        self, request: protocol.WorktreeMerge, turn_id: str, spec: JournalSpec | None
    ) -> protocol.Merged:
        """Writes in the journal `spec` of that turn, if the turn has one."""
        worktree = self.named(request.name)
        if (source := Path(worktree.origin.source)) != self._checkout:
            raise TriodeError(f"{request.name} was copied from {source}. Merge it there.")
        async with self.planning(worktree) as merge:
            if (conflicts := [*merge.marked, *merge.left]) and not request.with_conflicts:
                raise conflict_error(conflicts)
            ignored = await worktree.changed_ignored(worktree.origin.made_at)
            with (
                scratch_folder(".merge-", worktree.folder) as scratch,
                trio.CancelScope(shield=True),
            ):
                spec = spec or JournalSpec(bytes(scratch), bytes(source), None, 0)
                with closing(JournalWriter(spec)) as journal:
                    await trio.to_thread.run_sync(merge.apply, RealDisk(journal, lambda: None))
                if merge.paths:
                    base = bases.Base(await merge.next_base(), turn_id)
                    bases.store(worktree.folder, [*bases.standing(worktree.folder), base])
                    await self._hold(worktree, base.tree)
        paths, marked = (tuple(map(valid_unicode, each)) for each in (merge.paths, merge.marked))
        left = {valid_unicode(path): reason for path, reason in merge.left.items()}
        return protocol.Merged(paths, marked, left, tuple(map(valid_unicode, ignored)))

    async def remove(self, worktree: Worktree, force: bool) -> str | None:
        """Returns its branch, if that stays."""
        if not force and (losses := await self.losses(worktree)):
            name = worktree.folder.name
            raise TriodeError(
                f"{name} has {'; and '.join(losses)}. Merge or copy what you want to keep. "
                f"`triode worktree remove --force {name}` discards the rest."
            )
        (worktree.folder / _UNFINISHED).touch()
        return await self._discard(worktree.folder)

    async def losses(self, worktree: Worktree) -> tuple[str, ...]:
        """Each kind of work that its removal would lose, in words."""
        if not worktree.root.exists():
            return ()
        found = []
        async with self.planning(worktree) as merge:
            if paths := [*merge.paths, *merge.left]:
                found.append(f"work that is not merged: {some_of(paths)}")
            if paths := await worktree.changed_ignored(worktree.origin.made_at):
                names = some_of(paths)
                found.append(f"ignored files that have changed, which no merge takes: {names}")
            if paths := await self._only_staged(worktree):
                found.append(f"staged changes that are not in its files: {some_of(paths)}")
        head = read_ref(self._entry(worktree.folder.name), "HEAD")
        if head.isalnum() and await self._has_own_commits(head):
            found.append("commits that are on no branch")
        return tuple(found)

    def _folders(self) -> set[Path]:
        """A worktree stays where it was made, since its environments name its path."""
        entries = self._shared.glob("worktrees/triode-*")
        linked = (worktree_folder(_named_by(each), self._settings.caller.home) for each in entries)
        return {*self._folder.glob("*"), *filter(None, linked)}

    def _claim(self, worktree: Worktree) -> bool:
        """Whether it is this repository's. A copy of a project takes none from the original."""
        name, pointer = worktree.folder.name, worktree.root / ".git"
        lender, entry = lending.lender_of(worktree.repository), self._entry(name)
        if lender is None or lender == self._shared:
            return True
        is_still_there = _named_by(lender / "worktrees" / entry.name) == pointer
        if (is_still_there and resolved(lender) != self._shared) or _named_by(entry) != pointer:
            return False
        source = Path(worktree.origin.source)
        moved = Path(os.path.normpath(self._shared / os.path.relpath(source, lender)))
        with suppress(FileNotFoundError):  # The user has deleted its files.
            replace_file(pointer, b"gitdir: " + bytes(entry) + b"\n")
        worktree.follow(moved if self._shared in git_folders(moved) else source, self._shared)
        return True

    async def _hold(self, worktree: Worktree, tree: str = "") -> None:
        """By default, what its latest snapshot has borrowed."""
        with suppress(GitError):  # The repository may be read-only or locked just now.
            tree = tree or await worktree.snapshots.git.write_tree()
            await lending.hold(worktree.folder.name, [tree], worktree.snapshots.git, self._git)

    async def _staged(self, worktree: Worktree) -> dict[bytes, bytes]:
        """By its id, the path of each content in the worktree's index that HEAD does not have."""
        git = self._git.with_env(GIT_DIR=self._entry(worktree.folder.name))
        try:
            head = await git("rev-parse", "--verify", "HEAD")
        except GitError:  # There is no commit yet.
            head = await git("hash-object", "-t", "tree", "--stdin")
        options = ("--cached", "--diff-filter=AMT", "--ita-invisible-in-index")
        fields = await git.paths(
            "diff-index", *options, "--ignore-submodules", head.decode().strip()
        )
        return {
            header.split()[3]: path for header, path in zip(fields[::2], fields[1::2], strict=True)
        }

    async def _only_staged(self, worktree: Worktree) -> list[str]:
        """The paths whose staged content is in no file of the worktree, and was never merged."""
        index, git = self._entry(worktree.folder.name) / "index", worktree.snapshots.git
        if not (index.exists() and (staged := await self._staged(worktree))):
            return []
        trees = [await git.write_tree(), *(base.tree for base in bases.standing(worktree.folder))]
        known = {*(await git("rev-list", "--objects", "--no-object-names", *trees)).split()}
        with suppress(FileNotFoundError):
            known.update((worktree.folder / _FIRST_STAGED).read_bytes().split())
        # A file that is untouched since it was staged may still differ, by a filter or line ends.
        touched = {*await git.with_env(GIT_INDEX_FILE=index).paths("diff-files", "--name-only")}
        return [
            os.fsdecode(path) for id, path in staged.items() if id not in known and path in touched
        ]

    async def _reserve(self, name: str | None, hint: str) -> Path:
        stem = name_from(hint) if name is None else checked_name(name)
        listed = await self._git(
            "for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads/triode"
        )
        branches = os.fsdecode(listed).lower().split()
        private_folder(self._folder)
        for free in (f"{stem}-{number}" if number > 1 else stem for number in count(1)):
            if branch_of(free) not in branches and not self._entry(free).exists():
                with suppress(FileExistsError):
                    (self._folder / free).mkdir(0o700)
                    return self._folder / free
            if name is not None:
                break
        raise TriodeError(f"The worktree {stem}, or its branch {branch_of(stem)}, exists already.")

    async def _link(self, worktree: Worktree, missing: list[str], commit: str | None) -> None:
        """Like `git worktree add`, but it works before the first commit, and runs no filter."""
        name, root = worktree.folder.name, worktree.root
        ref, entry = f"refs/heads/{branch_of(name)}", self._entry(name)
        head = commit
        with suppress(GitError):  # There is no commit yet.
            head = head or await users_git(self._settings, self._checkout).commit_of(
                self._checkout, "HEAD"
            )
        if head:
            await self._git("update-ref", ref, head, "")
        entry.mkdir(parents=True)
        (entry / "commondir").write_text("../..\n")
        (entry / "HEAD").write_text(f"ref: {ref}\n")
        (entry / "gitdir").write_bytes(bytes(root / ".git") + b"\n")
        (root / ".git").write_bytes(b"gitdir: " + bytes(entry) + b"\n")
        git = users_git(self._settings, root).with_env(GIT_LITERAL_PATHSPECS="1")
        if (self._shared / "reftable").is_dir():  # Git then takes no notice of the file HEAD.
            for folder in ("refs", "reftable"):
                (entry / folder).mkdir()
            await git("symbolic-ref", "HEAD", ref)
        if commit:
            await git("read-tree", "--no-recurse-submodules", commit)
        else:
            own = git_folders(self._checkout)[0]
            for index in (*own.glob("sharedindex.*"), *own.glob("index")):
                shutil.copy2(index, entry)
        # What was not copied must not look deleted, or a commit on the branch would delete it.
        if missing:
            tracked = (await git("ls-files", "-z", "--", *missing)).split(b"\0")[:-1]
            await git("update-index", "--skip-worktree", "-z", "--stdin", stdin=joined(tracked))
        # The index is read-only in the sandbox, where each `git status` would read every file.
        with suppress(GitError):
            refreshing = worktree.snapshots.git.with_env(GIT_INDEX_FILE=entry / "index")
            await refreshing("-c", "core.splitIndex=false", "update-index", "-q", "--refresh")

    async def _discard_unfinished(self) -> None:
        for marker in list(self._folder.glob(f"*/{_UNFINISHED}")):
            with open_lock(marker.parent) as lock:
                if _try_lock(lock.fileno()) and marker.exists():
                    await self._discard(marker.parent)

    async def _discard(self, folder: Path) -> str | None:
        """The marker outlasts the files, so a removal that is cut short is finished later."""
        (folder / bases.BASES).unlink(missing_ok=True)
        await lending.release(folder.name, self._git)
        remove_tree(self._entry(folder.name))
        with suppress(OSError):
            (self._shared / "worktrees").rmdir()
        branch, kept = branch_of(folder.name), None
        with suppress(GitError):  # It has no commit, or is checked out somewhere else.
            if await self._has_own_commits(f"refs/heads/{branch}", f"--exclude={branch}"):
                kept = branch
            else:
                await self._git("branch", "--delete", "--force", branch)
        for path in (*(each for each in folder.glob("*") if each.is_dir()), folder):
            await trio.to_thread.run_sync(remove_tree, path)
        return kept

    async def _has_own_commits(self, tip: str, *excluded: str) -> bool:
        others = (*excluded, "--branches", "--remotes", "--tags")
        return bool(await self._git("rev-list", "-1", tip, "--not", *others, "--"))

    def _entry(self, name: str) -> Path:
        """What the repository keeps about the worktree."""
        return self._shared / "worktrees" / f"triode-{name}"


def conflict_error(paths: list[str]) -> TriodeError:
    return TriodeError(f"Nothing was merged, since these conflict: {some_of(paths)}.")


def branch_of(name: str) -> str:
    return f"triode/{name}"


def described(worktree: Worktree) -> protocol.Worktree:
    name, origin = worktree.folder.name, worktree.origin
    source_cwd = str(Path(origin.source, origin.prefix))
    left_out = tuple(map(valid_unicode, origin.left_out))
    return protocol.Worktree(
        name, branch_of(name), origin.root, str(worktree.cwd), source_cwd, left_out
    )


def _named_by(entry: Path) -> Path:
    """The `.git` file of the worktree that a repository's entry is about."""
    with suppress(TriodeError):
        return Path(os.path.normpath(entry / (read_text(entry / "gitdir") or "").strip()))
    return entry


def _try_lock(fd: int) -> bool:
    with suppress(BlockingIOError):
        system.lock(fd)
        return True
    return False

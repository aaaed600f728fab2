"""One copy of a project as it is on disk, with the snapshots that tell what has changed in it."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import msgspec
import trio
from msgspec.structs import replace

from triode.actors.sandbox.protected import git_folders
from triode.actors.system import last_change
from triode.actors.system.files import private_folder, replace_file, resolved
from triode.actors.system.git import USUAL_EXCLUDES, Git, GitError, joined, plain_git, users_git
from triode.actors.system.project_root import marked_root, origin_in, worktree_variables
from triode.actors.system.trees import make_folder, walk
from triode.actors.undo.diff import by_patterns
from triode.actors.undo.workspace import Workspace, personal_files
from triode.actors.worktrees.copying import Copier, editable_folders, is_cache, is_installed
from triode.actors.worktrees.lending import borrow
from triode.actors.worktrees.snapshots import Snapshots, keep_exact_bytes
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import is_within, slashed
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.worktrees import ORIGIN, Origin

_PACKAGE = re.compile(
    r"(.*/)?(node_modules(/@[^/]+)?|site-packages|bower_components|Pods)/[^.@/][^/]*", re.DOTALL
)


def checkout_around(settings: Settings) -> Path:
    cwd = resolved(settings.caller.cwd)
    root = marked_root(cwd, [".git"])
    if not (root and git_folders(root)) or is_within(resolved(settings.caller.user_home), root):
        raise TriodeError(f"{cwd} is not a git repository, nor in one, and a worktree needs one.")
    return root


class Worktree:
    """Its folder holds the checkout and, out of any command's reach, its origin and snapshots."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder = folder
        self.repository = folder / ".snapshots"
        self._settings = settings

    @cached_property
    def origin(self) -> Origin:
        if not (found := origin_in(self.folder)):
            raise TriodeError(f"{self.folder / ORIGIN} is missing or damaged.")
        return found

    @property
    def root(self) -> Path:
        return Path(self.origin.root)

    @property
    def cwd(self) -> Path:
        return self.root / self.origin.prefix

    @property
    def snapshots(self) -> Snapshots:
        return Snapshots(self._git.with_env(GIT_DIR=self.repository), self.root)

    async def create(self, root: Path, permissions: Permissions) -> str:
        """Copies the caller's checkout to `root`, less what is hidden, and returns the first tree.

        That is read from the copy, so an edit that the user makes meanwhile is never taken for the
        worktree's.
        """
        source, env = checkout_around(self._settings), self._variables
        copier = Copier(source, private_folder(root), _hider(permissions))
        users = users_git(self._settings, source)
        tracked, active = [*map(os.fsdecode, await users.paths("ls-files"))], env.get("VIRTUAL_ENV")
        await self._copying(
            lambda: copier.copy_project(tracked, partial(by_patterns, users), active)
        )
        editable = editable_folders(source, env)
        self.origin = Origin(
            str(source),
            str(root),
            os.path.relpath(resolved(self._settings.caller.cwd), source),
            time.time_ns(),
            tuple(copier.ignored),
            tuple(sorted(copier.left_out)),
            copier.environments,
            tuple(str(root / folder.relative_to(source)) for folder in editable),
        )
        make_folder(self.cwd)
        await self.begin_snapshots(git_folders(source)[-1], permissions, copier.files)
        await self.snapshots.add([*map(os.fsencode, copier.files)])
        # A tracked file may lie in an environment, which is copied whole.
        await self.snapshots.include([*map(os.fsencode, tracked)])
        return await self.snapshots.git.write_tree()

    async def check_out(self, commit: str, missing: list[str]) -> str:
        """Gives a new worktree the files of a commit, but for `missing`, and returns their tree.

        Its submodules stay as they were copied.
        """
        copied, index = await self.snapshots.git.write_tree(), self.repository / "wanted"
        git = self.snapshots.git.with_env(GIT_INDEX_FILE=index, GIT_LITERAL_PATHSPECS="1")
        await git("read-tree", commit)
        entries = await git.paths("ls-files", "--stage")
        links = [entry.partition(b"\t")[2] for entry in entries if entry.startswith(b"160000")]
        unwanted = (
            (await git("ls-files", "-z", "--", *missing)).split(b"\0")[:-1] if missing else []
        )
        await git.forget([*links, *unwanted])
        for link in links:
            with suppress(GitError):  # It was not checked out.
                await git("read-tree", b"--prefix=%s/" % link, b"%s:%s" % (copied.encode(), link))
        wanted = await git.write_tree()
        await self.snapshots.git("read-tree", "--reset", "-u", wanted)
        return wanted

    def follow(self, source: Path, lender: Path) -> None:
        """Takes note that the project is now at `source`, with the git folder `lender`."""
        self.origin = replace(self.origin, source=str(source))
        replace_file(self.folder / ORIGIN, msgspec.json.encode(self.origin))
        borrow(self.repository, lender)

    async def begin_snapshots(
        self, lender: Path, permissions: Permissions, files: Iterable[str] = ()
    ) -> None:
        """If the project's `files` include a `node_modules`, only its own patterns ignore one."""
        await self.init_repository(self.repository, lender)
        personal = await personal_files(self._settings, Workspace.of(self._settings))
        folders = {f"{name}/" for file in files for name in slashed(file).split("/")[:-1]}
        excludes = joined((f"!{f}".encode() for f in USUAL_EXCLUDES.split() if f in folders), b"\n")
        for file in (personal.excludes, lender / "info/exclude"):
            if os.path.isfile(file) and permissions.can_read(resolved(file)):
                with suppress(OSError):
                    excludes += file.read_bytes() + b"\n"
        keep_exact_bytes(self.repository, excludes + _patterns(self.origin.copied))
        replace_file(self.folder / ORIGIN, msgspec.json.encode(self.origin), sync=False)

    async def init_repository(self, git_folder: Path, lender: Path) -> None:
        """A repository for the copy, which borrows the objects of the git folder `lender`."""
        users = users_git(self._settings, Path(self.origin.source))
        hashes = (await users("rev-parse", "--show-object-format")).decode().strip()
        git = self._git.with_env(GIT_DIR=git_folder, GIT_WORK_TREE=self.root)
        await git("init", "--quiet", "--template=", f"--object-format={hashes}")
        borrow(git_folder, lender)

    async def copy_ignored(self, permissions: Permissions) -> None:
        """Gives it the ignored files again, as the project has them now."""
        copier = Copier(Path(self.origin.source), self.root, _hider(permissions))
        active = self._variables.get("VIRTUAL_ENV")
        await self._copying(lambda: copier.copy_ignored(self.origin.copied, active))

    async def changed_ignored(self, since: int) -> list[str]:
        """The files that the staged snapshot lacks, and that changed after `since` nanoseconds.

        Caches and what an installer wrote do not count, since they can be made again.
        """
        known = {*map(os.fsdecode, await self.snapshots.git.paths("ls-files"))}
        return await trio.to_thread.run_sync(lambda: sorted(_changed(self.root, known, since)))

    def forget_lock(self) -> None:
        """A git that was killed leaves its lock. Call this only while no other is at work here."""
        (self.repository / "index.lock").unlink(missing_ok=True)

    @cached_property
    def _git(self) -> Git:
        umask = self._settings.caller.umask
        git = replace(plain_git(self._settings, self.folder), umask=-1 if umask is None else umask)
        return git.configured("core.quotePath=false")

    @property
    def _variables(self) -> dict[str, str]:
        caller = self._settings.caller
        return worktree_variables(caller.env, caller.cwd, caller.home)

    async def _copying(self, copy: Callable[[], None]) -> None:
        try:
            await trio.to_thread.run_sync(copy)
        except OSError as error:
            raise TriodeError(f"Cannot copy the project to {self.folder}: {error}.") from None


def _changed(root: Path, known: set[str], since: int) -> Iterator[str]:
    """An installer writes all of a package, so one that has changed only in part was edited."""
    edited: defaultdict[str, list[str]] = defaultdict(list)
    intact: set[str] = set()  # The packages with a file that has not changed.
    installed: set[str] = set()  # The folders in an environment.
    for parent, folders, files in walk(root):
        here = Path(parent)
        folder = slashed(here.relative_to(root))
        if here != root:
            if os.path.dirname(folder) in installed or is_installed(here):
                installed.add(folder)
            elif is_cache(here):
                folders.clear()
                continue
        if folder in installed or here == root:
            folders[:] = (name for name in folders if name not in (".git", "__pycache__"))
        package = _PACKAGE.match(folder) if folder in installed else None
        if folder in installed and not package:
            continue
        for name in files:
            path = f"{folder}/{name}".removeprefix("./")
            with suppress(OSError):
                if name == ".git" or path in known:
                    continue
                if last_change(os.lstat(f"{parent}/{name}")) <= since:
                    intact.add(package[0] if package else "")
                elif not is_cache(here / name):
                    edited[package[0] if package else ""].append(path)
    return (path for package in intact | {""} for path in edited[package])


def _hider(permissions: Permissions) -> Callable[[str], bool]:
    """A copy goes from the top down, so it meets a hidden folder before all that is in it."""
    hidden = {str(path).lower() for path in (*permissions.hidden, *permissions.sealed)}
    return lambda path: path.lower() in hidden


def _patterns(paths: Iterable[str]) -> bytes:
    escaped = (re.sub(r"[\\*?\[ ]", r"\\\g<0>", path).replace("\n", "?") for path in paths)
    return os.fsencode("".join(f"/{path}\n" for path in escaped))

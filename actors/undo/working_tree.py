"""The diff of a working tree against its last commit, with its untracked files.

It is made outside the sandbox, in a scratch repository that borrows the user's objects and has a
copy of their index. So no filter or diff program of theirs runs, and nothing of theirs is written.
"""

import hashlib
import os
import shutil
import stat
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import trio
from msgspec.structs import replace

from triode.actors.sandbox.protected import git_folders
from triode.actors.system.files import private_folder
from triode.actors.system.git import Git, GitError, joined, plain_git, users_git
from triode.actors.system.project_root import marked_root
from triode.actors.system.trees import scratch_folder
from triode.actors.undo.workspace import Workspace
from triode.pipeline.config.settings import Settings
from triode.pipeline.diffs import versioned_files
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.diffs import ChangedFile, ShownFile

_MAX_UNTRACKED = 2000
_MAX_UNTRACKED_BYTES = 64 * 2**20
# These say how a file is compared with what was committed. None of them names a program.
_BORROWED_SETTINGS = (
    r"^(core\.(autocrlf|eol|filemode|symlinks|ignorecase|precomposeunicode|trustctime|checkstat)"
    r"|extensions\.objectformat)$"
)
_OWN_SETTINGS = "[core]\nrepositoryformatversion = 1\nquotePath = false\nbigFileThreshold = 2m\n"
_ENCODING_FILTERS = ("lfs", "git-crypt", "crypt")
_DIFF = ("diff-index", "--patch", "--find-renames", "--relative", "--ignore-submodules=dirty")


class WorkingTree(NamedTuple):
    """How the files of a workspace differ from its last commit. Hidden files are left out."""

    root: Path
    files: list[ChangedFile]
    left_out: int  # How many untracked files did not fit.
    git: Git  # For the scratch repository, in `root`.
    base: str

    def as_shown(self, shown: Sequence[ShownFile]) -> list[ChangedFile]:
        """Raises if one of them has changed since a client showed it."""
        by_version = {(file.path, file.version): file for file in self.files}
        for file in shown:
            if (file.path, file.version) not in by_version:
                raise TriodeError(f"{file.path} has changed since it was shown. Look at it again.")
        files = [by_version[file.path, file.version] for file in shown]
        if odd := [path for path in paths_of(files) if "\ufffd" in path]:
            raise TriodeError(f"The name of {odd[0]} is not UTF-8, so use git itself for it.")
        return files


def paths_of(files: Iterable[ChangedFile]) -> list[str]:
    """A moved file has two."""
    return list(dict.fromkeys(path for f in files for path in (f.path, f.old_path) if path))


@asynccontextmanager
async def open_working_tree(settings: Settings) -> AsyncIterator[WorkingTree | None]:
    """None outside a repository."""
    root = (workspace := Workspace.of(settings)).root
    if not (top := marked_root(root, [".git"])) or not (folders := git_folders(top)):
        yield None
        return
    users = users_git(settings, root)
    untracked = await users.paths("ls-files", "--others", "--exclude-standard", "--full-name")
    listed, left_out = await trio.to_thread.run_sync(_within_limits, untracked, top)
    base = await _base(users)
    private_folder(settings.caller.home)
    with scratch_folder("diff-", settings.caller.home) as scratch:  # No command can write there.
        git = plain_git(settings, root).with_env(
            GIT_DIR=scratch, GIT_WORK_TREE=top, GIT_OBJECT_DIRECTORY=folders[-1] / "objects"
        )
        git = await _set_up(scratch, folders[0], git, users)
        if listed:
            # An entry with no times is always read from its file, so any id will do.
            entries = joined(b"100644 %s\t%s" % (base.encode(), name) for name in listed)
            await git("update-index", "-z", "--index-info", stdin=entries)
        diff = (await git(*_DIFF, "--full-index", base, "--")).decode(errors="replace")
        files = [
            file
            for file in versioned_files(diff)
            if not any(workspace.hiding(os.fsencode(path)) for path in paths_of([file]))
        ]
        yield WorkingTree(root, await _unless_encoded(files, git, base), left_out, git, base)


async def _unless_encoded(files: list[ChangedFile], git: Git, base: str) -> list[ChangedFile]:
    """Leaves out the lines where a commit holds a pointer or cipher text in place of the file."""
    names = joined(os.fsencode(file.path) for file in files if file.kind != "add")
    found = (await git("check-attr", "-z", "--stdin", "filter", stdin=names)) if names else b""
    words = os.fsdecode(found).split("\0")
    filters, shown = dict(zip(words[::3], words[2::3], strict=False)), []
    for file in files:
        if not (name := filters.get(file.path, "")).startswith(_ENCODING_FILTERS):
            shown.append(file)
        elif not (name == "lfs" and await _matches_pointer(file, git, base)):
            shown.append(replace(file, hunks="", note=f"stored with {name}, so not compared"))
    return shown


async def _matches_pointer(file: ChangedFile, git: Git, base: str) -> bool:
    """Without the filter, git takes a file for changed as soon as its time has."""

    def digest() -> str:
        with open(git.folder / file.path, "rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()

    with suppress(GitError, OSError):
        if "mode" not in (file.note or "") and (git.folder / file.path).is_file():
            pointer = await git("cat-file", "blob", f"{base}:./{file.path}")
            return f"oid sha256:{await trio.to_thread.run_sync(digest)}".encode() in pointer
    return False


async def _base(git: Git) -> str:
    with suppress(GitError):  # There is no commit yet.
        return await git.commit_of(git.folder, "HEAD")
    return await git.empty_tree()


async def _set_up(scratch: Path, original: Path, git: Git, users: Git) -> Git:
    (scratch / "refs").mkdir()
    (scratch / "HEAD").write_text("ref: refs/heads/unused\n")
    for index in (*original.glob("index"), *original.glob("sharedindex.*")):
        # Git compares the index's time with those of the files, so the copy keeps it.
        await trio.to_thread.run_sync(shutil.copy2, index, scratch)
    found = b""
    with suppress(GitError):  # None is set.
        found = await users("config", "--get-regexp", _BORROWED_SETTINGS)
    borrowed = [line.replace(" ", "=", 1) for line in os.fsdecode(found).splitlines()]
    # Git reads a repository's format from its file alone.
    is_sha256 = "extensions.objectformat=sha256" in borrowed
    (scratch / "config").write_text(_OWN_SETTINGS + "[extensions]\nobjectformat=sha256" * is_sha256)
    return replace(git, options=(*git.options, *(w for each in borrowed for w in ("-c", each))))


def _within_limits(names: list[bytes], top: Path) -> tuple[list[bytes], int]:
    """Files nearest the top come first, so that an unignored build folder crowds out no source."""
    chosen, room = list[bytes](), _MAX_UNTRACKED_BYTES
    files = [name for name in names if not name.endswith(b"/")]  # That is a nested repository.
    for name in sorted(files, key=lambda name: name.count(b"/"))[:_MAX_UNTRACKED]:
        with suppress(OSError):
            status = os.lstat(path := os.path.join(bytes(top), name))
            # One file that it cannot read would stop git.
            if status.st_size <= room and (
                stat.S_ISLNK(status.st_mode) or os.access(path, os.R_OK)
            ):
                chosen.append(name)
                room -= status.st_size
    return chosen, len(files) - len(chosen)

"""The diff of a working tree against its last commit, with its untracked files.

It is made outside the sandbox, in a scratch repository that borrows the user's objects and has a
copy of their index. So no filter or diff program of theirs runs, and nothing of theirs is written.
"""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

import trio
from msgspec.structs import replace

from triode.actors.sandbox.protected import git_folders
from triode.actors.system.files import private_folder
from triode.actors.system.git import Git, GitError, joined, plain_git, users_git
from triode.actors.system.project_root import marked_root
from triode.actors.system.trees import scratch_folder
from triode.pipeline.config.settings import Settings

_MAX_UNTRACKED = 2000
_MAX_UNTRACKED_BYTES = 64 * 2**20
# These say how a file is compared with what was committed. None of them names a program.
_BORROWED_SETTINGS = (
    r"^(core\.(autocrlf|eol|filemode|symlinks|ignorecase|precomposeunicode|trustctime|checkstat)"
    r"|extensions\.objectformat)$"
)
_OWN_SETTINGS = "[core]\nrepositoryformatversion = 1\nquotePath = false\nbigFileThreshold = 2m\n"
_DIFF = ("diff-index", "--patch", "--find-renames", "--relative", "--ignore-submodules=dirty")


async def working_tree_diff(settings: Settings, root: Path) -> tuple[str, int]:
    """The diff of what is under `root`, and the number of untracked files that did not fit."""
    if not (top := marked_root(root, [".git"])) or not (folders := git_folders(top)):
        return "", 0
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
        return (await git(*_DIFF, base, "--")).decode(errors="replace"), left_out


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

"""Starts a volume's index from the user's own, to spare a first checkpoint reading every file.

An entry is kept only if its blob is in a pack and is the file's exact bytes. Converting line ends
always changes the size, and files that any other conversion applies to are left out. The checkpoint
then checks whether a file has changed since its entry was made, as it does for any entry.
"""

import os
import shutil
import stat
import time
from contextlib import suppress
from functools import partial
from itertools import compress
from pathlib import Path

import trio
from msgspec import Struct

from triode.actors.system import fs, last_change
from triode.actors.system.channels import gather
from triode.actors.system.files import open_private
from triode.actors.system.git import Git, GitError, joined
from triode.actors.undo.checkpoints.scan import RECHECK_NANOSECONDS
from triode.actors.undo.checkpoints.volumes import Volume
from triode.actors.undo.workspace import Repository, Workspace
from triode.pipeline.undo.checkpoints import Manifest, usual_mode

# An index of about 200 files. With fewer, reading the files is faster than checking the entries.
WORTHWHILE_BYTES = 2**14

_CONVERTED = (".", ":(exclude,attr:!filter !ident !working-tree-encoding)")
# In a line of `ls-files --stage -v`: "H 100644 <name> 0\t<path>". Any other letter is a flag, such
# as assume-unchanged, under which git would not look at the file.
_ORDINARY = b"H 100"
_NAME = slice(9, 49)
_PATH = slice(52, None)


class Seed(Struct, frozen=True):
    """A copy of the user's index, without the entries that cannot be trusted."""

    index: Path
    # Every file in the index has this mode, or its executable twin.
    usual_mode: int
    to_recheck: list[bytes]
    is_whole: bool


class _FileStats(Struct, frozen=True):
    """A list for each field, since a struct for each of 100,000 files would double the time."""

    modes: list[int] = []
    sizes: list[int] = []
    to_recheck: list[bytes] = []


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
        if seed := await _drop_doubtful(
            workspace, git, draft, entries, set(converted.split(b"\0"))
        ):
            return seed
    draft.unlink(missing_ok=True)
    return None


def _copy(index: Path, draft: Path) -> None:
    """Copy the mtime too, by which git knows the entries that are too recent to trust."""
    with index.open("rb") as source, open_private(draft) as target:
        shutil.copyfileobj(source, target)
        written = os.fstat(source.fileno()).st_mtime_ns
    os.utime(draft, ns=(written, written))


async def _drop_doubtful(
    workspace: Workspace, git: Git, draft: Path, entries: list[bytes], converted: set[bytes]
) -> Seed | None:
    paths = [entry[_PATH] for entry in entries]
    names = joined((entry[_NAME] for entry in entries), b"\n")
    packed_sizes, files = await gather(
        partial(git, "cat-file", "--buffer", "--batch-check=%(objectsize)", stdin=names),
        partial(
            trio.to_thread.run_sync, _stat_files, workspace.root, paths, abandon_on_cancel=True
        ),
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
    dropped = list(compress(paths, doubtful))
    if len(dropped) == len(paths):
        return None
    await git.forget(dropped)
    return Seed(draft, usual.usual_mode, files.to_recheck, is_whole=not dropped)


def _stat_files(root: Path, paths: list[bytes]) -> _FileStats:
    files, recent = _FileStats(), time.time_ns() - RECHECK_NANOSECONDS
    folder = fs.open(root, os.O_RDONLY)
    try:
        for path in paths:
            try:
                status = fs.lstat(path, dir_fd=folder)
            except OSError:
                status = os.fstat(folder)  # Any status that is not a regular file's will do.
            files.modes.append(status.st_mode)
            files.sizes.append(status.st_size)
            if last_change(status) > recent:
                files.to_recheck.append(path)
    finally:
        os.close(folder)
    return files

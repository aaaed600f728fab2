"""Examines the files that may have changed, and checks that git read those very files."""

import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import trio
from msgspec import Struct

from triode.actors.patching.files import File, FileError, read_entry
from triode.actors.system import is_link, last_change
from triode.actors.system.git import Git, joined
from triode.actors.system.trees import scratch_folder
from triode.actors.undo.workspace import Workspace
from triode.pipeline.undo.checkpoints import LINK_MODE, ctime_upper_bound

# Git compares ctimes in whole seconds, so it can miss a chmod that closely follows a write.
RECHECK_NANOSECONDS = 1_100_000_000
BLOCK_BYTES = 4096


class Scan(Struct, frozen=True):
    """The paths that may have changed, sorted into those to store, to drop and to leave out."""

    present: dict[bytes, os.stat_result] = {}
    absent: list[bytes] = []
    uncovered: set[bytes] = set()
    # Written so recently that git could miss their next change.
    to_recheck: list[bytes] = []

    def file_modes(self) -> dict[bytes, int]:
        modes = ((path, status.st_mode) for path, status in self.present.items())
        return {path: stat.S_IMODE(mode) for path, mode in modes if stat.S_ISREG(mode)}

    def size_of(self, paths: Iterable[bytes]) -> int:
        return sum(self.present[path].st_size for path in paths)

    def batches(self, paths: list[bytes], limit: int) -> Iterator[tuple[list[bytes], int]]:
        """Groups of present paths, each with the most that storing it can take."""
        batch: list[bytes] = []
        size = 0
        for path in paths:
            batch.append(path)
            size += self.present[path].st_size + BLOCK_BYTES
            if size >= limit:
                yield batch, size
                batch, size = [], 0
        if batch:
            yield batch, size


def scan(workspace: Workspace, paths: Iterable[bytes]) -> Scan:
    found = Scan()
    root = os.fsencode(workspace.root) + b"/"
    recent = time.time_ns() - RECHECK_NANOSECONDS

    real = {b"": True}  # Whether each folder is reached without a link.

    def is_real(folder: bytes) -> bool:
        unknown = []
        while folder not in real:
            unknown.append(folder)
            folder = os.path.dirname(folder)
        so_far = real[folder]
        for each in reversed(unknown):
            so_far = real[each] = so_far and not is_link(root + each)
        return so_far

    for path in paths:
        full = root + path
        status = status_of(full) if is_real(os.path.dirname(path)) else None
        # Git names a nested repository with a slash at its end.
        if path.endswith(b"/"):
            found.uncovered.add(path)
        elif status is None or stat.S_ISDIR(status.st_mode):
            found.absent.append(path)
        elif (hidden := workspace.hiding(path)) or not _storable(full, status, workspace):
            found.uncovered.add(hidden or path)
            found.absent.append(path)
        else:
            found.present[path] = status
            if last_change(status) > recent:
                found.to_recheck.append(path)
    return found


def status_of(path: bytes) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _storable(path: bytes, status: os.stat_result, workspace: Workspace) -> bool:
    if not stat.S_ISREG(status.st_mode):
        return stat.S_ISLNK(status.st_mode)
    return status.st_size <= workspace.limits.max_file_bytes and os.access(path, os.R_OK)


class SwapWatch:
    """Notices where a link may have led git out of the workspace.

    Git runs outside the sandbox and opens files by name. A job inside can swap a file or a folder
    for a link just after git has checked it, and then swap it back. But that leaves a trace: a swap
    sets the ctime of both the entry and the folder that holds it.
    """

    def __init__(self, workspace: Workspace, paths: list[bytes], since: int) -> None:
        """`since` is a ctime from just now: the kernel's clock for those lags behind ours."""
        self._root = os.fsencode(workspace.root) + b"/"
        self._paths = paths
        self._since = since
        self._folders = {b""}
        for path in paths:
            while (path := os.path.dirname(path)) not in self._folders:
                self._folders.add(path)
        self._before = self._stat_all()

    def suspects(self) -> list[bytes]:
        """The paths that may have led somewhere else at some time since this began."""
        now = self._stat_all()
        changed = {path for path, status in now.items() if self._has_changed(path, status)}
        swapped: set[bytes] = set()
        for path, status in reversed(now.items()):
            folder = os.path.dirname(path)
            no_folder = path in self._folders and not (status and stat.S_ISDIR(status.st_mode))
            moved = folder in changed and (path in changed or self._leaves_no_trace(path))
            if path and (no_folder or folder in swapped or moved):
                swapped.add(path)
        return [path for path in self._paths if path in swapped]

    def _leaves_no_trace(self, path: bytes) -> bool:
        """On Windows, anyone can swap a folder for a junction, and its own times do not move."""
        return sys.platform == "win32" and path in self._folders

    def _stat_all(self) -> dict[bytes, os.stat_result | None]:
        """Deepest first, so that a folder's status also covers the lookups made through it."""
        paths = [*self._paths, *sorted(self._folders, reverse=True)]
        return {path: status_of(self._root + path) for path in paths}

    def _has_changed(self, path: bytes, now: os.stat_result | None) -> bool:
        if not (now and (before := self._before[path])):
            return True
        changed = last_change(now)
        return changed != last_change(before) or ctime_upper_bound(changed) >= self._since


async def store_without_links(
    workspace: Workspace, git: Git, paths: list[bytes], scratch: Path
) -> list[bytes]:
    """Store files by reading them here, following no link. Returns those it could not read."""
    with scratch_folder("copies", scratch) as folder:
        modes, unread = await trio.to_thread.run_sync(_copy, workspace, paths, folder)
        copies = joined((b"%s/%d" % (os.fsencode(folder), n) for n in range(len(modes))), b"\n")
        blobs = await git("hash-object", "-w", "--no-filters", "--stdin-paths", stdin=copies)
    entries = zip(modes.values(), blobs.split(), modes, strict=True)
    lines = joined(b"%o %s\t%s" % entry for entry in entries)
    await git("update-index", "--replace", "-z", "--index-info", stdin=lines)
    await git.forget([path for path in paths if path not in modes])
    return unread


def _copy(
    workspace: Workspace, paths: list[bytes], into: Path
) -> tuple[dict[bytes, int], list[bytes]]:
    """Git's mode for each file that was copied, in the order of the copies' numbers."""
    modes: dict[bytes, int] = {}
    unread = []
    for path in paths:
        try:
            entry = read_entry(workspace.root / os.fsdecode(path), workspace.limits.max_file_bytes)
        except FileError:
            unread.append(path)
            continue
        copy = into / str(len(modes))
        if isinstance(entry, File):
            copy.write_bytes(entry.data)
            modes[path] = stat.S_IFREG | (entry.mode or 0)
        elif entry:
            copy.write_bytes(os.fsencode(entry.target))
            modes[path] = LINK_MODE
    return modes, unread

"""Sorts the paths that may have changed into those to store, to drop and to leave out."""

import os
import stat
import time
from collections.abc import Iterable, Iterator

from msgspec import Struct

from triode.actors.undo.workspace import Workspace

# Git compares ctimes in whole seconds, so it can miss a chmod that closely follows a write.
SETTLING_SECONDS = 1.1
BLOCK_BYTES = 4096


class Survey(Struct, frozen=True):
    present: dict[bytes, os.stat_result] = {}
    absent: list[bytes] = []
    uncovered: set[bytes] = set()
    unsettled: list[bytes] = []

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


def survey(workspace: Workspace, paths: Iterable[bytes]) -> Survey:
    found = Survey()
    root = os.fsencode(workspace.root) + b"/"
    recent = time.time() - SETTLING_SECONDS

    real = {b"": True}  # Whether each folder is reached without a link.

    def is_real(folder: bytes) -> bool:
        unknown = []
        while folder not in real:
            unknown.append(folder)
            folder = os.path.dirname(folder)
        so_far = real[folder]
        for each in reversed(unknown):
            so_far = real[each] = so_far and not os.path.islink(root + each)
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
            if status.st_ctime > recent:
                found.unsettled.append(path)
    return found


def ctimes(workspace: Workspace, paths: Iterable[bytes]) -> tuple[int, ...]:
    """In nanoseconds, and 0 where there is nothing."""
    root = os.fsencode(workspace.root) + b"/"
    return tuple(status.st_ctime_ns if (status := status_of(root + p)) else 0 for p in paths)


def status_of(path: bytes) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _storable(path: bytes, status: os.stat_result, workspace: Workspace) -> bool:
    if not stat.S_ISREG(status.st_mode):
        return stat.S_ISLNK(status.st_mode)
    return status.st_size <= workspace.limits.max_file_bytes and os.access(path, os.R_OK)

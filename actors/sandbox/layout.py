"""Permissions as they fall on the files that exist right now."""

import os
import stat
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from pathlib import Path

from triode.actors.paths import resolved
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.regions import Access, Region, boundaries, named_paths


def layout(permissions: Permissions) -> tuple[Region, ...]:
    # Most credential stores do not exist, and asking is far cheaper than judging them.
    present = (p for p in named_paths(permissions) if os.access(p, os.F_OK, follow_symlinks=False))
    found = boundaries(tuple(present), permissions)
    is_real = cache(_is_real)  # Most regions share their holders.
    regions = (_region(path, access, permissions, is_real) for path, access in found)
    return tuple(filter(None, regions))


def _region(
    path: Path, access: Access, permissions: Permissions, is_real: Callable[[Path], bool]
) -> Region | None:
    if access == "write" and not is_real(path):
        return None
    writable = takewhile(permissions.can_write, path.parents) if access != "write" else ()
    holders = tuple(takewhile(is_real, writable))
    try:
        status = os.lstat(path)
        link = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
        times = [folder.stat().st_mtime_ns for folder in holders if access == "hidden"]
    except OSError:
        return None
    is_folder = stat.S_ISDIR(status.st_mode)
    return Region(path, access, is_folder, status.st_ino, link, holders, max(times, default=0))


def _is_real(path: Path) -> bool:
    """A command may have put a link on the way since the path was resolved."""
    return resolved(path) == path

"""Finds the regions that a back end enforces, for the files that exist at this moment.

Each command needs them, and permissions name about a hundred paths. Those can only come, go or be
replaced by a change to a folder above them, so most commands look at just those few folders.
"""

import os
import stat
import sys
import time
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain, takewhile
from pathlib import Path

from msgspec.structs import replace

from triode.actors.supervisor.linux import birth_time
from triode.actors.system.files import resolved
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import FileIdentity, Region, boundaries, named_paths

# A second change this soon after the first may leave a folder's time as it was.
_FINE_TICK_NS, _COARSE_TICK_NS = 5 * 10**7, 2 * 10**9
_Files = tuple[tuple[bytes, FileIdentity | None], ...]


class _Folder:
    """The named paths that have this as the nearest folder above them that existed at first."""

    def __init__(self, path: bytes) -> None:
        self.path = path
        self.is_hidden: dict[bytes, bool] = {}
        self._version: object = None
        self._files: _Files = ()

    def files(self) -> _Files:
        """Those of the paths that exist."""
        version = _settled_version(self.path)
        if version is None or version != self._version:
            # Most credential stores do not exist, and `access` says so without an exception.
            present = (p for p in self.is_hidden if os.access(p, os.F_OK, follow_symlinks=False))
            self._files = tuple((path, _identity(path, self.is_hidden[path])) for path in present)
            self._version = version if self._sees_every_change() else None
        return self._files

    def _sees_every_change(self) -> bool:
        """Not once a folder on the way to a path has been made, since that changes by itself."""
        start = len(self.path.rstrip(b"/")) + 1
        between = {
            path[: path.find(b"/", start)] for path in self.is_hidden if b"/" in path[start:]
        }
        return not any(map(os.path.lexists, between))


def regions_of(permissions: Permissions) -> tuple[Region, ...]:
    """The places where access changes."""
    return _regions(permissions, tuple(folder.files() for folder in _folders(permissions)))


@lru_cache(maxsize=256)
def _folders(permissions: Permissions) -> list[_Folder]:
    hidden, folders = {*permissions.hidden}, dict[bytes, _Folder]()

    @cache
    def nearest(path: bytes) -> _Folder:
        while not os.access(path, os.F_OK):
            path = os.path.dirname(path)
        return folders.setdefault(path, _Folder(path))

    for path in named_paths(permissions):
        name = os.fsencode(path)
        nearest(os.path.dirname(name)).is_hidden[name] = path in hidden
    return list(folders.values())


def _settled_version(folder: bytes) -> object:
    """A value that any change to the folder's entries will alter. None if there is none yet."""
    with suppress(OSError):
        changed = (status := os.stat(folder)).st_ctime_ns
        tick = _FINE_TICK_NS if changed % 10**9 else _COARSE_TICK_NS
        if time.time_ns() - changed > tick:
            return status.st_dev, status.st_ino, changed
    return None


def _identity(path: bytes, is_hidden: bool) -> FileIdentity | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    # A deleted file's inode number can be given to a new one, so it does not tell them apart.
    # The time of change would make each write need a new layout. A hidden file is worth that:
    # replacing it undoes its mount, and the same inode could be put back.
    by_birth = sys.platform == "linux" and (stat.S_ISDIR(status.st_mode) or not is_hidden)
    born = birth_time(path) if by_birth else b""
    return status.st_ino, born or status.st_ctime_ns


@lru_cache(maxsize=256)
def _regions(permissions: Permissions, by_folder: tuple[_Files, ...]) -> tuple[Region, ...]:
    files = chain(*by_folder)
    permissions = replace(permissions, guarded=())  # The listener enforces those.
    identities = {Path(os.fsdecode(path)): identity for path, identity in files if identity}
    is_direct = cache(has_no_links)  # Most regions have the same folders above them.
    regions = []
    for path, access in boundaries(identities, permissions):
        if access == "write" and not is_direct(path):
            continue
        writable = takewhile(permissions.can_write, path.parents) if access != "write" else ()
        parents = tuple(takewhile(is_direct, writable))
        with suppress(OSError):  # It has just been removed.
            mode = os.lstat(path).st_mode
            link = os.readlink(path) if stat.S_ISLNK(mode) else None
            regions.append(
                Region(path, access, stat.S_ISDIR(mode), identities[path], link, parents)
            )
    return tuple(regions)


def has_no_links(path: Path) -> bool:
    """A command may have put a link on the way since the path was resolved."""
    return resolved(path) == path

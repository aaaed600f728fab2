"""Finds the file that a command's path names, in a way that the command cannot change afterwards.

The result is an open folder and a name in it, with the folder's real path as the kernel gives it.
A call that is made on those two, following no link, reaches the file whose path was checked.
"""

import errno
import os
import re
from typing import NamedTuple

from triode.actors.supervisor.linux import AT_FDCWD
from triode.actors.supervisor.syscall import as_int, failure

_MAX_LINKS = 40
_FOLDER = getattr(os, "O_PATH", 0) | os.O_DIRECTORY
# Opened by the listener, these would lead to the listener's own files.
_OWN_PROCESS = re.compile(rb"/proc/(?:thread-)?self(?=/)|/dev(?=/fd/)")
_IN_PROCESS = re.compile(rb"/proc/(\d+)(?:/task/\d+)?(/.*)")
_SHARED_MEMORY = b"/dev/shm/"


class Place(NamedTuple):
    """A name in an open folder. If the name is empty, `folder` is the open file itself."""

    folder: int
    name: bytes
    path: bytes
    slash: bytes = b""  # Set if the path ended with one, so that only a folder will do.

    @property
    def link(self) -> bytes:
        """A path that leads to exactly what `folder` has open."""
        return b"/proc/self/fd/%d" % self.folder

    def status(self) -> os.stat_result | None:
        """Of the file itself, without following a link. None if there is none."""
        try:
            return os.lstat(self.name, dir_fd=self.folder) if self.name else os.fstat(self.folder)
        except FileNotFoundError:
            return None


class Resolver:
    """Opens what paths lead to, and keeps it open until `close_all`."""

    def __init__(self, shared_memory: bytes | None) -> None:
        """A sandbox with no /dev/shm of its own has the folder `shared_memory` in its place."""
        self._shared_memory = shared_memory
        self._opened: list[int] = []

    def place(self, thread: int, folder_fd: int, path: bytes, follow: bool) -> Place:
        """As the kernel would resolve it for `thread`. `follow` is about a link at its end."""
        if not path:
            raise failure(errno.ENOENT)
        base = None if path.startswith(b"/") else self.open_file(thread, folder_fd)
        for _ in range(_MAX_LINKS):
            if path.startswith((b"/proc/", b"/dev/")):
                path = self._as_the_command_means(thread, path)
            trimmed = path.rstrip(b"/") or b"/."
            parent, separator, name = trimmed.rpartition(b"/")
            if name in (b".", b"..") and follow:
                folder = self._open(trimmed, _FOLDER, base)
                return Place(folder, b".", real_path(folder))
            if separator or base is None:
                base = self._open(parent or b"/", _FOLDER, base)
            real = real_path(base).rstrip(b"/") + b"/" + name
            if real.startswith(b"/proc/") and (in_process := _IN_PROCESS.match(real)):
                if os.path.exists(b"/proc/self/task/" + in_process[1]):  # Reached by a link.
                    path = b"/proc/%d%s" % (thread, in_process[2])
                    continue
                if follow and in_process[2].startswith(b"/fd/"):
                    return self._itself(self._open(name, os.O_PATH, base))
            if not follow or (target := _link_target(name, base)) is None:
                return Place(base, name, real, b"/" if path.endswith(b"/") else b"")
            path = target
        raise failure(errno.ELOOP)

    def place_of_fd(self, thread: int, fd: int) -> Place:
        return self._itself(self.open_file(thread, fd))

    def pinned(self, place: Place) -> Place:
        """The file itself, for calls that have no form which leaves a link unfollowed."""
        if not place.name:
            return place
        flags = os.O_PATH | os.O_NOFOLLOW | (os.O_DIRECTORY if place.slash else 0)
        return Place(self._open(place.name, flags, place.folder), b"", place.path)

    def open_file(self, thread: int, fd: int) -> int:
        """What the thread has open as `fd`, or its working folder."""
        name = b"cwd" if (fd := as_int(fd)) == AT_FDCWD else b"fd/%d" % fd
        try:
            return self._open(b"/proc/%d/%s" % (thread, name), os.O_PATH, None)
        except FileNotFoundError:
            raise failure(errno.EBADF) from None

    def close_all(self) -> None:
        while self._opened:
            os.close(self._opened.pop())

    def _open(self, path: bytes, flags: int, folder: int | None) -> int:
        self._opened.append(fd := os.open(path, flags, dir_fd=folder))
        return fd

    def _itself(self, fd: int) -> Place:
        return Place(fd, b"", real_path(fd))

    def _as_the_command_means(self, thread: int, path: bytes) -> bytes:
        if own := _OWN_PROCESS.match(path):
            return b"/proc/%d%s" % (thread, path[own.end() :])
        if self._shared_memory and path.startswith(_SHARED_MEMORY):
            os.makedirs(self._shared_memory, 0o700, exist_ok=True)
            return self._shared_memory + b"/" + path.removeprefix(_SHARED_MEMORY)
        return path


def real_path(fd: int) -> bytes:
    """The path of an open file. In a folder too deep to have one, `...` stands for the end."""
    try:
        return os.readlink(b"/proc/self/fd/%d" % fd)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
    above = os.dup(fd)
    try:
        while True:
            above, below = os.open(b"..", _FOLDER, dir_fd=above), above
            os.close(below)
            try:
                return os.readlink(b"/proc/self/fd/%d" % above) + b"/..."
            except OSError as error:
                if error.errno != errno.ENAMETOOLONG:
                    raise
    finally:
        os.close(above)


def _link_target(name: bytes, folder: int) -> bytes | None:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError:
        return None

"""Finds the file that a command's path names, in a way that the command cannot change afterwards.

The result is an open folder and a name in it, with the folder's real path as the kernel gives it.
A call that is made on those two, following no link, reaches the file whose path was checked.

Symbolic links are followed here and not by the kernel, because any of them may lead through
/proc/self, which the kernel would take to mean the listener.
"""

import errno
import os
import re
import stat
import sys
from contextlib import suppress

from triode.actors.supervisor import linux
from triode.actors.supervisor.linux import AT_FDCWD
from triode.actors.supervisor.syscall import PATH_MAX, as_int, failure

if sys.platform == "win32":  # Undo uses `Place` there too.
    from triode.actors.windows import files as fs
else:
    import os as fs

_MAX_LINKS = 40
_MAX_DEEP_FILES = 1000
_FOLDER = getattr(os, "O_PATH", 0) | fs.O_DIRECTORY
_IN_PROCESS = re.compile(rb"/proc/(\d+)/")
_SHORT_PART = re.compile(rb"/(.{1,%d})(?![^/])" % (PATH_MAX - 1), re.DOTALL)
_SHARED_MEMORY = re.compile(rb"/dev/shm(?![^/])")


class Place:
    """A name in an open folder. If the name is empty, `folder` is the open file itself."""

    __slots__ = ("folder", "name", "path", "slash")

    def __init__(self, folder: int, name: bytes, path: bytes, slash: bytes = b"") -> None:
        self.folder = folder
        self.name = name
        self.path = path
        self.slash = slash  # Set if the path ended with one, so that only a folder will do.

    @property
    def link(self) -> bytes:
        """A path that leads to exactly what `folder` has open."""
        return b"/proc/self/fd/%d" % self.folder

    def existing(self) -> os.stat_result:
        """The status of the file itself, without following a link."""
        return fs.lstat(self.name, dir_fd=self.folder) if self.name else os.fstat(self.folder)

    def status(self) -> os.stat_result | None:
        """None if there is no such file."""
        try:
            return self.existing()
        except FileNotFoundError:
            return None


class Resolver:
    """Opens what paths lead to, and keeps it open until `close_all`."""

    def __init__(self, shared_memory: bytes | None, alias: tuple[bytes, ...] = ()) -> None:
        """A sandbox with no /dev/shm of its own has the folder `shared_memory` in its place.

        A folder that has an `alias` is reported by its real path, which the rules and undo know.
        """
        self._alias = alias
        self._shared_memory = shared_memory
        self._opened: list[int] = []
        self._own_fds = os.open(b"/proc/self/fd", _FOLDER)
        self._links = 0  # How many the present path has gone through.
        self._deep_files: dict[tuple[int, int], bytes] = {}

    def place(
        self, thread: int, folder_fd: int, path: bytes, follow: bool, creates: bool = False
    ) -> Place:
        """As the kernel would resolve it for `thread`. `follow` is about a link at its end."""
        if not path:
            raise failure(errno.ENOENT)
        folder = AT_FDCWD if path.startswith(b"/") else self.open_file(thread, folder_fd, b"/.")
        self._links, slash = 0, b""
        while True:
            if self._shared_memory and _SHARED_MEMORY.match(path):
                os.makedirs(self._shared_memory, 0o700, exist_ok=True)
                path = self._shared_memory + path.removeprefix(b"/dev/shm")
            if path.endswith(b"/"):
                path, slash = path.rstrip(b"/") or b"/.", b"/"
            parent, separator, name = path.rpartition(b"/")
            if separator:
                # With the dot, a folder that may not be searched fails here, as in the kernel.
                folder = self._folder(thread, folder, parent + b"/.")
            if name in (b".", b".."):
                return Place(folder, name, self._real_path(self._open(name, _FOLDER, folder)))
            real = self._path_of(folder, name)
            if creates and slash:  # As for O_CREAT, which cannot make a folder.
                raise failure(errno.EISDIR)
            if not follow or (target := _link_target(folder, name)) is None:
                return Place(folder, name, real, slash)
            if not (path := self._meaning(thread, real, target)):
                return self._itself(self._open(name + slash, os.O_PATH, folder))

    def is_plain_folder(self, path: bytes) -> bool:
        """A quick look, which finds only a folder that has an absolute path with no link in it."""
        if not path.startswith(b"/") or _SHARED_MEMORY.match(path):
            return False
        if (folder := linux.open_folder_without_links(AT_FDCWD, path)) >= 0:
            os.close(folder)
        return folder >= 0

    def place_of_fd(self, thread: int, fd: int) -> Place:
        return self._itself(self.open_file(thread, fd))

    def pinned(self, place: Place) -> Place:
        """The file itself, for calls that have no form which leaves a link unfollowed."""
        if not place.name:
            return place
        flags = os.O_PATH | os.O_NOFOLLOW | (os.O_DIRECTORY if place.slash else 0)
        return Place(self._open(place.name, flags, place.folder), b"", place.path)

    def open_file(self, thread: int, fd: int, then: bytes = b"") -> int:
        """What the thread has open as `fd`, or its working folder. `then` extends the path."""
        name = b"cwd" if (fd := as_int(fd)) == AT_FDCWD else b"fd/%d" % fd
        try:
            return self._open(b"/proc/%d/%s%s" % (thread, name, then), os.O_PATH, AT_FDCWD)
        except FileNotFoundError:
            raise failure(errno.EBADF) from None

    def remember(self, fd: int, path: bytes) -> None:
        """Keeps a path that is too long for the kernel to give."""
        if len(path) >= PATH_MAX:
            if len(self._deep_files) == _MAX_DEEP_FILES:
                del self._deep_files[next(iter(self._deep_files))]
            self._deep_files[identity(os.fstat(fd))] = path

    def close_all(self) -> None:
        while self._opened:
            os.close(self._opened.pop())

    def _folder(self, thread: int, start: int, path: bytes) -> int:
        """Opens a folder: in one step if no link is on the way, and otherwise name by name."""
        if (folder := linux.open_folder_without_links(start, path)) >= 0:
            self._opened.append(folder)
            return folder
        folder, names = start, _names_in_reverse(path)
        while names:
            name, flags = names.pop(), _FOLDER | os.O_NOFOLLOW
            if (target := _link_target(folder, name)) is not None:
                if target := self._meaning(thread, self._path_of(folder, name), target):
                    names += _names_in_reverse(target)
                    continue
                flags = _FOLDER
            above, folder = folder, self._open(name, flags, folder)
            if above != start:  # A path can have more names than a process can have descriptors.
                os.close(self._opened.pop(-2))
        return folder

    def _meaning(self, thread: int, link: bytes, target: bytes) -> bytes:
        """Where a link leads the thread. Empty for a process's link, which leads to no path."""
        self._links += 1
        if self._links > _MAX_LINKS:
            raise failure(errno.ELOOP)
        if link == b"/proc/self":
            return b"%d" % thread
        if link == b"/proc/thread-self":
            return b"%d/task/%d" % (thread, thread)
        return b"" if _IN_PROCESS.match(link) else target

    def _path_of(self, folder: int, name: bytes) -> bytes:
        path = self._real_path(folder).rstrip(b"/") + b"/" + name
        # The kernel keeps commands out of the supervisor, but would let the listener in.
        if (process := _IN_PROCESS.match(path)) and os.path.exists(
            b"/proc/self/task/" + process[1]
        ):
            raise failure(errno.EACCES)
        return path

    def _open(self, path: bytes, flags: int, folder: int) -> int:
        self._opened.append(fd := os.open(path, flags, dir_fd=folder))
        return fd

    def _itself(self, fd: int) -> Place:
        return Place(fd, b"", self._real_path(fd))

    def _real_path(self, fd: int) -> bytes:
        path = self._kernel_path(fd)
        if self._alias and (path + b"/").startswith(self._alias[0] + b"/"):
            return self._alias[1] + path.removeprefix(self._alias[0])
        return path

    def _kernel_path(self, fd: int) -> bytes:
        try:
            return os.readlink(b"%d" % fd, dir_fd=self._own_fds)
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            if stat.S_ISDIR((status := os.fstat(fd)).st_mode):
                self.remember(fd, found := self._deep_path(fd))  # Spares the next call the climb.
                return found
            if path := self._deep_files.get(identity(status)):
                return path
            raise

    def _deep_path(self, folder: int) -> bytes:
        """Climbs until a path is known. The policy needs every name, such as `.git`."""
        names: list[bytes] = []
        folder = os.dup(folder)
        try:
            while not (known := self._known_path(folder)):
                status = os.fstat(folder)
                folder, below = os.open(b"..", os.O_RDONLY, dir_fd=folder), folder
                os.close(below)
                names.append(_name_in(folder, status))
        finally:
            os.close(folder)
        return b"/".join([known, *reversed(names)])

    def _known_path(self, folder: int) -> bytes:
        """The path that the folder last had, if it still leads there, or else the kernel's."""
        status = os.fstat(folder)
        if (path := self._deep_files.get(identity(status))) and _leads_to(path, status):
            return path
        with suppress(OSError):
            return os.readlink(b"%d" % folder, dir_fd=self._own_fds)
        return b""


def identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _names_in_reverse(path: bytes) -> list[bytes]:
    names = [name for name in reversed(path.split(b"/")) if name]
    return [*names, b"/"] if path.startswith(b"/") else names


def _leads_to(path: bytes, status: os.stat_result) -> bool:
    """Whether a path of any length leads to the folder, through no link."""
    folder = os.open(b"/", _FOLDER)
    for part in _SHORT_PART.findall(path):
        folder, above = linux.open_folder_without_links(folder, part), folder
        os.close(above)
        if folder < 0:
            return False
    try:
        return os.path.samestat(os.fstat(folder), status)
    finally:
        os.close(folder)


def _name_in(folder: int, child: os.stat_result) -> bytes:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False) and os.path.samestat(entry.stat(), child):
                return os.fsencode(entry.name)
    raise failure(errno.ENOENT)


def _link_target(folder: int, name: bytes) -> bytes | None:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError:
        return None

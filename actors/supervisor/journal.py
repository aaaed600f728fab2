"""Writes a journal of changes to files, with the content that they replaced.

A journal is a folder, which its first record creates. Its file `log` has a JSON array on each line,
and its other files hold content. Several processes may append at once: all the commands and patches
of a turn share one journal. `pipeline/undo/log.py` lists the records, and reads them.

A change is logged before it is made, so nothing is lost unrecorded. If its writer is killed, the
last change may therefore not have happened.
"""

import errno
import itertools
import json
import os
import re
import stat
import sys
from contextlib import suppress

from triode.actors.supervisor import linux
from triode.actors.supervisor.messages import JournalSpec
from triode.actors.supervisor.paths import Place

if sys.platform == "win32":
    from triode.actors.windows import files as fs
else:
    import os as fs

LOG = "log"
GENERATED = "generated"  # The subfolder for content that a build or an install can make again.
OWN = ""  # In place of the name of content that the turn itself wrote, and so needs no saving.
DEPENDENCIES = r"node_modules|\.venv|site-packages|__pycache__|\.tox|\.(mypy|pytest|ruff)_cache"
_BUILD_OUTPUT = r"build|dist|target|\.next|\.gradle"

_IS_GENERATED = re.compile(rf"/({DEPENDENCIES}|{_BUILD_OUTPUT})/".encode())
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | fs.O_DIRECTORY | fs.O_NOFOLLOW
_PIECE_BYTES = 4000  # A path is opened in pieces, since the kernel takes none much longer.
_BLOCK_BYTES = 4096
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

Record = tuple[object, ...]
# A file's mode, size, mtime, inode and number of links. Last comes the name of its content in the
# journal, or a symbolic link's target.
Fields = tuple[int, int, int, int, int, str | None]


class JournalWriter:
    """One process's access to a journal. It touches nothing until it is first used."""

    def __init__(self, spec: JournalSpec, host: int | None = None) -> None:
        """`host` is the root folder as it is outside the sandbox, where the journal is hidden."""
        self.spec = spec._replace(root=_slashed(spec.root), folder=_slashed(spec.folder))
        self.used = 0  # How much of `spec.room` the saved content takes.
        self._used_by_generated = 0
        self._host = host
        self._folder = self._log = -1
        self._has_generated = False
        self._ids = map(f"{os.urandom(4).hex()}-{{}}".format, itertools.count(1))
        self._deferred: list[Record] = []

    def new_id(self) -> str:
        return next(self._ids)

    def is_generated(self, path: bytes) -> bool:
        return bool(_IS_GENERATED.search(path.removeprefix(self.spec.root)))

    def defer(self, record: Record) -> None:
        """Logs it with the next `append`."""
        self._deferred.append(record)

    def append(self, *records: Record) -> None:
        if not (self._deferred or records):
            return
        self.open()
        records, self._deferred = (*self._deferred, *records), []
        self._write(*records)

    def save(self, name: str, place: Place, status: os.stat_result, by_link: bool) -> str | None:
        """Saves a regular file's content. Returns its name, or None if it does not fit.

        A link costs no copy, but will do only for a file that is about to lose this name.
        """
        size = status.st_size + _BLOCK_BYTES
        is_generated = self.is_generated(place.path)
        if size + (self._used_by_generated if is_generated else self.used) > self.spec.room:
            return None
        name = self._name_for(name, is_generated)
        if not (by_link and self._link(name, place, status)):
            self._copy(name, place, status)
        if is_generated:
            self._used_by_generated += size
        else:
            self.used += size
        return name

    def save_bytes(self, name: str, data: bytes) -> str:
        with open(self._create(self._name_for(name, False)), "wb") as file:
            file.write(data)
        self.used += len(data) + _BLOCK_BYTES
        return name

    def make_private(self, name: str, links: int) -> None:
        """Call this once a file that may have been saved by a link has lost its name."""
        if links == 1:
            fs.chmod(name, 0o600, dir_fd=self._folder)

    def discard(self, name: str, size: int) -> None:
        fs.unlink(name, dir_fd=self._folder)
        if not name.startswith(GENERATED):
            self.used -= size + _BLOCK_BYTES

    def detach(self, name: str, place: Place, status: os.stat_result) -> None:
        """Replaces content that was saved by a link with a copy, since the file may now change."""
        self._copy(f"{name}.copy", place, status)
        fs.rename(f"{name}.copy", name, src_dir_fd=self._folder, dst_dir_fd=self._folder)

    def open(self) -> None:
        if self._log >= 0:
            return
        if self._folder < 0:
            path = self.spec.folder if self._host is None else self.spec.folder.lstrip(b"/")
            _make_folder(path, self._host)
            self._folder = fs.open(path, _FOLDER, dir_fd=self._host)
        try:
            self._log = self._create(LOG, os.O_APPEND)
            self._write(("begin", text(self.spec.root), self.spec.head, self.spec.thread))
        except FileExistsError:
            self._log = fs.open(LOG, os.O_WRONLY | os.O_APPEND, dir_fd=self._folder)

    def close(self) -> None:
        for fd in (self._log, self._folder):
            if fd >= 0:
                os.close(fd)
        self._folder = self._log = -1

    def _write(self, *records: Record) -> None:
        # A line begins with its separator, so a write that a full disk cuts short spoils no other.
        data = "".join([f"\n{_encode(record)}" for record in records]).encode()
        if os.write(self._log, data) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _name_for(self, name: str, is_generated: bool) -> str:
        self.open()
        if is_generated and not self._has_generated:
            _make_folder(GENERATED.encode(), self._folder)
            self._has_generated = True
        return f"{GENERATED}/{name}" if is_generated else name

    def _create(self, name: str, flags: int = 0) -> int:
        fd = fs.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | flags, 0o600, dir_fd=self._folder)
        fs.fchmod(fd, 0o600)  # The listener has the command's umask.
        return fd

    def _link(self, name: str, place: Place, status: os.stat_result) -> bool:
        if not status.st_mode & stat.S_IRUSR:
            return False
        # A link cannot cross mounts, and in the sandbox each writable folder is one.
        inside = self._host is None
        source, start = (place.name, place.folder) if inside else (place.path[1:], self._host)
        with suppress(OSError):
            fs.link(source, name, src_dir_fd=start, dst_dir_fd=self._folder, follow_symlinks=False)
            # Another command may just have made that path lead to a file that it cannot read.
            if os.path.samestat(fs.lstat(name, dir_fd=self._folder), status):
                return True
            fs.unlink(name, dir_fd=self._folder)
        return False

    def _copy(self, name: str, place: Place, status: os.stat_result) -> None:
        with (
            open(open_to_read(place, status), "rb", 0) as old,
            open(self._create(name), "wb") as new,
        ):
            try:
                copy_content(old.fileno(), new.fileno())
            except OSError:
                fs.unlink(name, dir_fd=self._folder)
                raise


def text(path: bytes) -> str:
    return path.decode(errors="surrogateescape")


def fields_of(place: Place, status: os.stat_result, saved: str | None = None) -> Fields:
    if stat.S_ISLNK(status.st_mode):
        saved = text(os.fsencode(fs.readlink(place.name, dir_fd=place.folder)))
    elif not stat.S_ISREG(status.st_mode):
        saved = None
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ino, status.st_nlink, saved


def copy_content(source: int, target: int) -> None:
    if sys.platform == "linux":
        while os.sendfile(target, source, None, 2**30):
            pass
    else:
        with open(target, "wb", closefd=False) as file:
            while data := os.read(source, 2**20):
                file.write(data)


def open_parent(path: bytes) -> Place:
    """Opens the folder of an absolute path of any length, and follows no link. Close `folder`."""
    drive, rest = os.path.splitdrive(path := _slashed(path))
    rest, _, name = rest.rpartition(b"/")
    folder, rest = fs.open(drive + b"/", _FOLDER), rest[1:]
    while rest:
        try:
            piece = rest if len(rest) < _PIECE_BYTES else rest[: rest.rindex(b"/", 0, _PIECE_BYTES)]
            inner = (
                linux.open_folder_without_links(folder, piece) if sys.platform == "linux" else -1
            )
            if inner < 0:
                piece = rest.partition(b"/")[0]
                inner = fs.open(piece, _FOLDER, dir_fd=folder)
        finally:
            os.close(folder)
        folder, rest = inner, rest[len(piece) + 1 :]
    return Place(folder, name or b".", path)


def open_to_read(place: Place, status: os.stat_result) -> int:
    """Opens the file that `status` is about, even if its owner has taken away the right to read."""
    name, flags = place.name or place.link, fs.O_NONBLOCK | (fs.O_NOFOLLOW if place.name else 0)
    if status.st_mode & stat.S_IRUSR or sys.platform != "linux":
        return _checked(fs.open(name, os.O_RDONLY | flags, dir_fd=place.folder), status)
    pinned = Place(
        _checked(fs.open(name, os.O_PATH | flags, dir_fd=place.folder), status), b"", b""
    )
    try:
        fs.chmod(pinned.link, status.st_mode | stat.S_IRUSR)
        try:
            return fs.open(pinned.link, os.O_RDONLY | fs.O_NONBLOCK)
        finally:
            fs.chmod(pinned.link, status.st_mode)
    finally:
        os.close(pinned.folder)


def _slashed(path: bytes) -> bytes:
    return path.replace(b"\\", b"/") if sys.platform == "win32" else path


def _checked(fd: int, status: os.stat_result) -> int:
    found = os.fstat(fd)
    if stat.S_ISREG(found.st_mode) and os.path.samestat(found, status):
        return fd
    os.close(fd)
    raise OSError(errno.ESTALE, "it has just been replaced")


def _make_folder(path: bytes, start: int | None) -> None:
    with suppress(FileExistsError):
        try:
            fs.mkdir(path, 0o700, dir_fd=start)
        except FileNotFoundError:
            if not (parent := os.path.dirname(path)):
                raise
            _make_folder(parent, start)
            fs.mkdir(path, 0o700, dir_fd=start)
        fs.chmod(path, 0o700, dir_fd=start)

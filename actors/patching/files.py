"""Reads and replaces files by resolved path, all or none, without following a link.

triode is not in the sandbox, and a job that is can swap a folder for a link at any moment.
So each path is walked from the root by descriptor, and a link on the way is an error.
"""

import errno
import os
import stat
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct, field

from triode.actors.system import fs, lock_folder
from triode.pipeline.errors import TriodeError

MAX_FILE_BYTES = 64 * 2**20

_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | fs.O_DIRECTORY | fs.O_NOFOLLOW
_LOCK_SECONDS = 2
_MAX_LOCKS = 100  # Each takes a descriptor.
_umask_lock = threading.Lock()


class FileError(TriodeError):
    """A file cannot be read or written as asked."""


class ChangedMeanwhile(FileError):
    """A file is no longer as it was when the change to it was worked out."""


class File(Struct, frozen=True):
    data: bytes
    # None leaves it to the umask.
    mode: int | None = None


class Link(Struct, frozen=True):
    target: str


Entry = File | Link | None


class Replacement(Struct, frozen=True):
    """What is at a path now, and what is to be there. None means that nothing is."""

    path: Path
    before: Entry
    after: Entry
    # The name under which `after` is first written, in the same folder.
    temporary: str = field(default_factory=lambda: f".triode-{os.urandom(6).hex()}.tmp")


def read_entry(path: Path, limit: int = MAX_FILE_BYTES) -> Entry:
    with _explained("read", path), suppress(FileNotFoundError), _folder_of(path) as folder:
        status = fs.lstat(path.name or ".", dir_fd=folder)
        if stat.S_ISLNK(status.st_mode):
            return Link(fs.readlink(path.name, dir_fd=folder))
        _require_regular(status)
        with _opened(path.name, folder, os.O_RDONLY) as descriptor:
            if status.st_size > limit:
                raise OSError(errno.EFBIG, f"it is over {limit:,} bytes")
            with open(descriptor, "rb", closefd=False) as file:
                return File(file.read(status.st_size + 1), stat.S_IMODE(status.st_mode))
    return None


def replace_all(replacements: Sequence[Replacement], umask: int | None = None) -> None:
    """Turn each `before` into its `after`, or raise and leave all as it was.

    New files and folders follow `umask`, or else this process's.
    """
    # Removals go first: where letter case is ignored, a rename's two paths are one file.
    changes = sorted(
        (replacement for replacement in replacements if replacement.before != replacement.after),
        key=lambda s: s.after is not None,
    )
    with ExitStack() as rollback:
        # All that needs disk space happens before any file changes.
        with _with_umask(umask):
            staged = [_stage(replacement, rollback) for replacement in changes]
        for replacement in replacements:
            if (
                read_entry(replacement.path, max(MAX_FILE_BYTES, _size(replacement.before)))
                != replacement.before
            ):
                raise ChangedMeanwhile(
                    f"{replacement.path} has changed in the meantime. Read it again."
                )
        for replacement, temporary in zip(changes, staged, strict=True):
            _install(replacement, temporary)
            rollback.callback(_roll_back, replacement)
        rollback.pop_all()


def _remove_empty_folder(path: Path) -> bool:
    with suppress(OSError), _folder_of(path) as folder:
        fs.rmdir(path.name, dir_fd=folder)
        return True
    return False


@contextmanager
def folders_locked(paths: Iterable[Path]) -> Iterator[None]:
    """Keeps other processes' patches out between the last look at a file and its replacement.

    The lock is on the folder, since the file is replaced. Where a folder has yet to be made, the
    nearest one above it stands in.
    """
    with ExitStack() as held:
        folders = set(map(_nearest_folder, paths))
        if len(folders) > _MAX_LOCKS:
            folders = {Path(os.path.commonpath(folders))}
        deadline = time.monotonic() + _LOCK_SECONDS
        for folder in sorted(folders):  # One order for all rules out deadlock.
            with suppress(OSError):
                # A holder that takes this long is suspended, or is some other program.
                while not _try_lock(folder, held) and time.monotonic() < deadline:
                    time.sleep(0.001)
        yield


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in path.parents if os.path.isdir(folder))


def _try_lock(folder: Path, held: ExitStack) -> bool:
    with suppress(BlockingIOError):
        held.callback(os.close, lock_folder(folder, follow=True))
        return True
    return False


@contextmanager
def _with_umask(umask: int | None) -> Iterator[None]:
    """Unlike setting modes afterwards, a umask lets a folder's default access list apply.

    It does not harm other threads, since what triode stores for itself has explicit modes.
    """
    if umask is None:
        yield
        return
    with _umask_lock:
        own = os.umask(umask)
        try:
            yield
        finally:
            os.umask(own)


def _size(entry: Entry) -> int:
    return len(entry.data) if isinstance(entry, File) else 0


def _roll_back(replacement: Replacement) -> None:
    reverse = Replacement(replacement.path, replacement.after, replacement.before)
    try:
        with ExitStack() as rollback:
            _install(reverse, _stage(reverse, rollback))
            rollback.pop_all()
    except FileError as error:
        raise FileError(f"A write failed, and {replacement.path} stays changed: {error}") from error


def _stage(replacement: Replacement, rollback: ExitStack) -> str | None:
    """Write the new entry beside the old, and return its name."""
    if replacement.after is None:
        return None
    name = replacement.temporary
    with _explained("write", replacement.path), _folder_of(replacement.path, rollback) as folder:
        rollback.callback(_discard, replacement.path.with_name(name))
        if isinstance(replacement.after, Link):
            fs.symlink(replacement.after.target, name, dir_fd=folder)
            return name
        mode = replacement.after.mode
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with _opened(name, folder, flags, 0o666 if mode is None else 0o600) as descriptor:
            _fill(descriptor, replacement.after.data)
            if isinstance(replacement.before, File):
                with _opened(replacement.path.name, folder, os.O_RDONLY) as original:
                    copy_ownership(original, descriptor)
            if mode is not None:
                fs.fchmod(descriptor, mode)
    return name


def _install(replacement: Replacement, temporary: str | None) -> None:
    name = replacement.path.name
    with _explained("write", replacement.path), _folder_of(replacement.path) as folder:
        if temporary is None:
            fs.unlink(name, dir_fd=folder)
        elif _overwrite_if_hard_linked(replacement, folder):
            fs.unlink(temporary, dir_fd=folder)
        else:
            fs.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)


def _overwrite_if_hard_linked(replacement: Replacement, folder: int) -> bool:
    """A rename would separate hard links. If this is interrupted, the staged copy is whole."""
    if not (isinstance(replacement.before, File) and isinstance(replacement.after, File)):
        return False
    with suppress(FileNotFoundError):
        if fs.lstat(replacement.path.name, dir_fd=folder).st_nlink > 1:
            with _opened(replacement.path.name, folder, os.O_WRONLY) as descriptor:
                _overwrite(descriptor, replacement.before, replacement.after)
            return True
    return False


def _overwrite(descriptor: int, before: File, after: File) -> None:
    try:
        _fill(descriptor, after.data)
        if after.mode not in (None, before.mode):
            fs.fchmod(descriptor, after.mode or 0)
    except OSError:
        _fill(descriptor, before.data)
        raise


def _fill(descriptor: int, data: bytes) -> None:
    written = 0
    while written < len(data):
        written += fs.pwrite(descriptor, memoryview(data)[written:], written)
    os.ftruncate(descriptor, len(data))


def copy_ownership(source: int, target: int) -> None:
    """As far as this user and file system allow. Access lists are extended attributes."""
    if sys.platform == "win32":
        fs.copy_access_list(source, target)
        return
    status = os.fstat(source)
    for owner in (-1, status.st_uid):
        with suppress(OSError):
            os.fchown(target, owner, status.st_gid)
    if hasattr(os, "listxattr"):
        with suppress(OSError):
            for name in os.listxattr(source):
                os.setxattr(target, name, os.getxattr(source, name))


def _discard(path: Path) -> None:
    with suppress(OSError), _folder_of(path) as folder:
        fs.unlink(path.name, dir_fd=folder)


@contextmanager
def _folder_of(path: Path, rollback: ExitStack | None = None) -> Iterator[int]:
    """Open the path's folder. With `rollback`, make missing folders and register their removal."""
    folder = fs.open(path.anchor or "/", _FOLDER)
    try:
        for depth, name in enumerate(path.parts[1:-1], 2):
            if rollback is not None and not fs.access(name, os.F_OK, dir_fd=folder):
                fs.mkdir(name, dir_fd=folder)
                rollback.callback(_remove_empty_folder, Path(*path.parts[:depth]))
            parent, folder = folder, fs.open(name, _FOLDER, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


@contextmanager
def _opened(name: str, folder: int, flags: int, mode: int = 0) -> Iterator[int]:
    descriptor = fs.open(name, flags | fs.O_NOFOLLOW | fs.O_NONBLOCK, mode, dir_fd=folder)
    try:
        _require_regular(os.fstat(descriptor))
        yield descriptor
    finally:
        os.close(descriptor)


def _require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        is_folder = stat.S_ISDIR(status.st_mode)
        raise OSError(errno.EINVAL, "it is a folder" if is_folder else "it is not a regular file")


@contextmanager
def _explained(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"Cannot {verb} {path}: {error.strerror}.") from error

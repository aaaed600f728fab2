"""Files, processes, streams and trio helpers. It imports no other actor.

What differs between Unix and Windows is here for files and locks, in `spawn.py` for processes,
pipes and signals, and in `streams.py` for the standard streams. Each calls on `actors/windows`.

On Unix `fs` is `os` itself. Use it for what takes a `dir_fd`, `O_NOFOLLOW` or `O_DIRECTORY`, and
for a file that may be renamed while it is open.
"""

import os
import sys

if sys.platform == "win32":
    from triode.actors.windows import files as fs
    from triode.actors.windows.files import is_link
else:
    import os as fs
    from os.path import islink as is_link

TYPE_CHECKING = False  # Every command imports this file, and `typing` would slow its start.
if TYPE_CHECKING:
    from pathlib import Path
    from typing import IO

__all__ = [
    "bytes_used",
    "change_marks",
    "fs",
    "is_link",
    "last_change",
    "lock",
    "lock_folder",
    "unlock_folder",
]


def lock(file: "int | IO[bytes] | IO[str]", *, shared: bool = False, wait: bool = False) -> None:
    """Locks a file until it is closed. Without `wait`, a conflict raises BlockingIOError."""
    if sys.platform == "win32":
        fs.lock(file if isinstance(file, int) else file.fileno(), shared, wait)
    else:
        import fcntl

        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(file, kind if wait else kind | fcntl.LOCK_NB)


def lock_folder(path: "Path", *, shared: bool = False, follow: bool = False) -> int:
    """Locks it until the result is closed, or raises BlockingIOError. Windows cannot share it."""
    if sys.platform == "win32":
        return fs.lock_folder(path)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | (0 if follow else os.O_NOFOLLOW))
    try:
        lock(fd, shared=shared)
    except OSError:
        os.close(fd)
        raise
    return fd


def unlock_folder(fd: int) -> None:
    """Unlike closing alone, it also frees the lock if a process that is being forked has a copy."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(fd, fcntl.LOCK_UN)
    os.close(fd)


def last_change(status: os.stat_result) -> int:
    """In nanoseconds. On Windows `st_ctime` is when the file was made, and no write moves it."""
    if sys.platform == "win32":
        return max(status.st_ctime_ns, status.st_mtime_ns)
    return status.st_ctime_ns


def change_marks(status: os.stat_result) -> list[int]:
    """Numbers that a write changes. The first two are `last_change` and the inode."""
    marks = [last_change(status), status.st_ino]
    if sys.platform == "win32":  # A copy over the file can leave a time from before it was made.
        marks += status.st_mtime_ns, status.st_size
    return marks


def bytes_used(status: os.stat_result) -> int:
    """How much of the disk a file takes."""
    if sys.platform == "win32":
        return status.st_size
    return status.st_blocks * 512

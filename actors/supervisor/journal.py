"""The journal of one command's writes in the user's folders, with what they replaced.

It is a folder. The file `log` has four fields for each change, each ended by a NUL:

    action   create, write, mode, remove or rename; `failed` takes back the change before it
    path     for a rename, the new path, and what is described next is what the rename replaced
    before   empty if nothing was there or if the command itself had put it there; otherwise the
             old mode in octal, a space, and the name of the file in this folder that holds the
             old content or a link's old target. That name is empty if nothing could be saved
    source   for a rename, the old path

A change is logged before it is made, so a command that is killed has lost nothing unrecorded.
"""

import errno
import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from triode.actors.supervisor.paths import Place

Action = Literal["create", "write", "mode", "remove", "rename"]


class Write(NamedTuple):
    """One change, as `read_journal` gives it."""

    action: str
    path: str
    old_mode: int | None  # With the file's type. None if nothing of the user's was there.
    saved: str | None  # The file that has the old content.
    source: str | None


def read_journal(folder: str | os.PathLike[str]) -> list[Write]:
    with open(os.path.join(folder, "log"), "rb") as log:
        fields = [os.fsdecode(field) for field in log.read().split(b"\0")[:-1]]
    writes: list[Write] = []
    for action, path, before, source in zip(*[iter(fields)] * 4, strict=False):
        if action == "failed":
            writes.pop()
            continue
        mode, _, name = before.partition(" ")
        saved = os.path.join(folder, name) if name else None
        writes.append(Write(action, path, int(mode, 8) if mode else None, saved, source or None))
    return writes


class WriteJournal:
    """Writes the journal. A change that cannot be logged fails, as on a full disk."""

    def __init__(self, folder: bytes) -> None:
        self._folder = folder
        self._log = os.open(folder + b"/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._names = itertools.count(1)
        self._own: set[bytes] = set()  # Paths whose present content is this command's work.

    def close(self) -> None:
        os.close(self._log)

    @contextmanager
    def recording(self, action: Action, place: Place, source: Place | None) -> Iterator[None]:
        """The block makes the change."""
        path, own = place.path, self._own
        if action in ("write", "mode") and path in own:
            yield
            return
        status = None if action == "create" or path in own else place.status()
        if status and action != "mode":
            before = b"%o %s" % (status.st_mode, self._save(place, status, action != "write"))
        else:
            before = b"%o " % status.st_mode if status else b""
        named = b"create" if action == "write" and not status else action.encode()
        self._append(named, path, before, source.path if source else b"")
        try:
            yield
        except OSError:
            self._append(b"failed", b"", b"", b"")
            raise
        if action in ("create", "write") or (source and source.path in own):
            own.add(path)
        elif action != "mode":
            own.discard(path)
        if source:
            own.discard(source.path)
            if (moved := place.status()) and stat.S_ISDIR(moved.st_mode):
                own.clear()  # The paths below it now name other files.

    def _append(self, *fields: bytes) -> None:
        record = b"\0".join((*fields, b""))
        if (written := os.write(self._log, record)) < len(record):
            os.ftruncate(self._log, os.fstat(self._log).st_size - written)
            raise OSError(errno.ENOSPC, "the journal cannot be written")

    def _save(self, place: Place, status: os.stat_result, is_unlinked: bool) -> bytes:
        name = b"%d" % next(self._names)
        copy = self._folder + b"/" + name
        with suppress(OSError):
            if stat.S_ISLNK(status.st_mode):
                with open(copy, "xb") as file:
                    file.write(os.readlink(place.name, dir_fd=place.folder))
                return name
            if stat.S_ISREG(status.st_mode):
                # A file that loses its only name can no longer change, so it needs no copy.
                if not (is_unlinked and status.st_nlink == 1 and _link(place, copy)):
                    _copy(place, copy)
                return name
        return b""


def _link(place: Place, copy: bytes) -> bool:
    with suppress(OSError):  # Not across mounts.
        os.link(place.name, copy, src_dir_fd=place.folder, follow_symlinks=False)
        return True
    return False


def _copy(place: Place, copy: bytes) -> None:
    flags = os.O_RDONLY | os.O_NONBLOCK | (os.O_NOFOLLOW if place.name else 0)
    old = os.open(place.name or place.link, flags, dir_fd=place.folder)
    try:
        new = os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            while os.sendfile(new, old, None, 2**30):
                pass
        finally:
            os.close(new)
    finally:
        os.close(old)

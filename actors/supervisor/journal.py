"""The journal of one command's writes in the user's folders, and perhaps of what they replaced.

It is a folder. Its file `log` has the fields of each `Change` in order, each ended by a NUL, and
its other files hold old content. Reversing the changes from last to first restores the names, the
content and the modes. Times, owners and extended attributes are not recorded.

A change is logged before it is made, so nothing is lost unrecorded. If the supervisor itself is
killed, the last change may therefore not have happened.
"""

import errno
import itertools
import os
import stat
from contextlib import suppress
from types import TracebackType
from typing import Literal, NamedTuple, cast

from triode.actors.supervisor import linux
from triode.actors.supervisor.paths import Place

# "write" opens or truncates a file that exists. "link" gives a file a second name.
Action = Literal["create", "link", "write", "mode", "remove", "rename", "exchange"]

_FIELDS = 6
_FAILED = b"failed" + b"\0" * _FIELDS  # Takes back the change before it.


class Change(NamedTuple):
    """One change. The last three fields are about the file that it altered, removed or replaced.

    A file's content is saved once, as it was before the command first touched it. Nothing is saved
    of a file that the command made, and unless that is a folder, only its names are logged.
    """

    action: Action
    path: str  # It is empty if the file was reached through a descriptor after its name had gone.
    source: str | None  # The other path of a link, a rename or an exchange.
    file: int | None  # The same number under each of its names. A link has that of its source.
    old_mode: int | None  # With the file's type.
    saved: str | None  # The file that has the old content, or a symbolic link's old target.


def read_journal(folder: str | os.PathLike[str]) -> list[Change]:
    """The changes so far, in order."""
    if os.path.isdir(folder) and not os.path.exists(os.path.join(folder, "log")):
        return []
    with open(os.path.join(folder, "log"), "rb") as log:
        fields = os.fsdecode(log.read()).split("\0")[:-1]
    changes: list[Change] = []
    for action, path, source, file, mode, saved in zip(*[iter(fields)] * _FIELDS, strict=False):
        if action == "failed":
            changes.pop()
            continue
        about = int(file) if file else None, int(mode, 8) if mode else None
        copy = os.path.join(folder, file) if saved else None
        changes.append(Change(cast(Action, action), path, source or None, *about, copy))
    return changes


class _File:
    """What the journal knows of a file that the command has touched."""

    __slots__ = ("is_linked", "is_new", "is_saved", "number", "written_as")

    def __init__(self, number: int, is_new: bool) -> None:
        self.number = number
        self.is_new = is_new
        self.is_saved = False
        self.is_linked = False  # It was saved by a hard link, and not by a copy.
        self.written_as = b""


class WriteJournal:
    """Writes the journal. A change that cannot be logged fails, as on a full disk.

    Use it as `with journal.recording(...)`, around the call that makes the change.
    """

    def __init__(self, folder: bytes, saves_content: bool) -> None:
        self.saves_content = saves_content
        self._folder = folder
        self._log = -1  # Opened at the first change, since only the listener's thread may write it.
        self._numbers = itertools.count(1)
        self._files: dict[bytes, _File] = {}  # By identity, since names change.
        # These are about the change that is being made.
        self._is_logged = False
        self._created: tuple[Place, _File] | None = None
        self._touched: _File | None = None

    def close(self) -> None:
        if self._log >= 0:
            os.close(self._log)

    def recording(self, action: Action, place: Place, source: Place | None) -> "WriteJournal":
        """Logs a change, unless it will alter nothing. A write to no file is a "create"."""
        self._is_logged, self._created, self._touched = False, None, None
        old, other = self._describe(place), source and self._describe(source)
        if action in ("create", "link") and old:
            return self
        if action == "link" and other and other.links:
            about = b"%d\0%o\0" % (self._known(other).number, other.mode)
        elif not old and action in ("create", "link", "write"):  # Also O_TMPFILE's first name.
            self._created = place, _File(next(self._numbers), is_new=True)
            action, source, about = "create", None, b"%d\0\0" % self._created[1].number
        elif old and other and old.identity == other.identity:
            return self
        elif action == "exchange" or (action == "rename" and not old):
            about = b"\0\0"
        elif old and self._is_worth_logging(action, place, old):
            about = self._preserve(action, place, old)
        else:
            return self
        path, origin = _present_path(place), _present_path(source) if source else b""
        self._append(b"%s\0%s\0%s\0%s\0" % (action.encode(), path, origin, about))
        self._is_logged = True
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, failed: object, _: object, traceback: TracebackType | None) -> None:
        if failed:
            self._forget_change()
            if self._is_logged:
                self._append(_FAILED)
        elif self._created:
            place, file = self._created
            if made := linux.describe(place.folder, place.name):
                self._files[made.identity] = file

    def _describe(self, place: Place) -> linux.Description | None:
        found = linux.describe(place.folder, place.name)
        if found and (file := self._files.get(found.identity)) and file.is_linked:
            # The command has reached a removed file through a descriptor, and may now change it.
            saved = self._saved_as(file)
            if not _copy(place, found.mode, saved + b".copy"):
                raise OSError(errno.ENOSPC, "the journal cannot be written")
            os.rename(saved + b".copy", saved)
            file.is_linked = False
            return linux.describe(place.folder, place.name)
        return found

    def _saved_as(self, file: _File) -> bytes:
        return b"%s/%d" % (self._folder, file.number)

    def _known(self, found: linux.Description) -> _File:
        if (file := self._files.get(found.identity)) is None:
            file = self._files[found.identity] = _File(next(self._numbers), is_new=False)
        return file

    def _is_worth_logging(self, action: Action, place: Place, old: linux.Description) -> bool:
        if action not in ("write", "mode"):
            return True
        # Without a new folder's modes, its owner might be unable to reverse the changes in it.
        if not old.links or ((file := self._known(old)).is_new and not stat.S_ISDIR(old.mode)):
            return False
        return action == "mode" or (stat.S_ISREG(old.mode) and file.written_as != place.path)

    def _preserve(self, action: Action, place: Place, old: linux.Description) -> bytes:
        """Saves the content if that is due. Returns the change's last three fields."""
        file = self._touched = self._known(old)
        if action == "write":
            file.written_as = place.path
        if self.saves_content and action != "mode" and not (file.is_new or file.is_saved):
            copy = self._saved_as(file)
            # A file that loses its only name can no longer change, so it needs no copy.
            if action != "write" and old.links == 1 and _link(place, old.mode, copy):
                file.is_saved = file.is_linked = True
            else:
                file.is_saved = _copy(place, old.mode, copy)
        return b"%d\0%o\0%s" % (file.number, old.mode, b"saved" * file.is_saved)

    def _forget_change(self) -> None:
        if file := self._touched:
            file.written_as = b""
            if file.is_linked:  # It still has its name, so the saved file would change with it.
                os.unlink(self._saved_as(file))
                file.is_saved = file.is_linked = False

    def _append(self, record: bytes) -> None:
        try:
            if self._log < 0:
                self._log = _new_file(self._folder + b"/log", os.O_APPEND)
            if (written := os.write(self._log, record)) < len(record):
                os.ftruncate(self._log, os.fstat(self._log).st_size - written)
                raise OSError(errno.ENOSPC, "the journal cannot be written")
        except OSError:
            self._forget_change()
            raise


def _present_path(place: Place) -> bytes:
    is_gone = not place.name and place.path.endswith(b" (deleted)")
    return b"" if is_gone and not os.path.lexists(place.path) else place.path


def _new_file(path: bytes, flags: int = 0) -> int:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | flags, 0o600)
    os.fchmod(fd, 0o600)  # The listener has the command's umask.
    return fd


def _link(place: Place, mode: int, copy: bytes) -> bool:
    if stat.S_ISREG(mode) and mode & stat.S_IRUSR:
        with suppress(OSError):  # Not across mounts.
            os.link(place.name, copy, src_dir_fd=place.folder, follow_symlinks=False)
            return True
    return False


def _copy(place: Place, mode: int, copy: bytes) -> bool:
    """False if there is no content, or if it cannot be read or does not fit."""
    if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
        return False
    try:
        with open(_new_file(copy), "wb", 0) as new:
            if stat.S_ISLNK(mode):
                target = os.readlink(place.name, dir_fd=place.folder)
                return new.write(target) == len(target)
            with open(_open_to_read(place, mode), "rb", 0) as old:
                while os.sendfile(new.fileno(), old.fileno(), None, 2**30):
                    pass
        return True
    except OSError:
        with suppress(OSError):
            os.unlink(copy)
        return False


def _open_to_read(place: Place, mode: int) -> int:
    """Also opens a file whose owner has taken away the right to read it."""
    name, flags = place.name or place.link, os.O_NONBLOCK | (os.O_NOFOLLOW if place.name else 0)
    if mode & stat.S_IRUSR:
        return os.open(name, os.O_RDONLY | flags, dir_fd=place.folder)
    pinned = Place(os.open(name, os.O_PATH | flags, dir_fd=place.folder), b"", place.path)
    try:
        mode = pinned.existing().st_mode
        os.chmod(pinned.link, mode | stat.S_IRUSR)
        try:
            return os.open(pinned.link, os.O_RDONLY | os.O_NONBLOCK)
        finally:
            os.chmod(pinned.link, mode)
    finally:
        os.close(pinned.folder)

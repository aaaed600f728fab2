"""Logs one command's changes in a journal, each with the file's state before and after it.

The listener sees a file being opened, but not written or closed. So a change is *settled* later, by
a record of how the command left the file, as soon as nobody has it open for writing. Whatever
differs from that afterwards is somebody else's work, even while the command runs on. A thread
watches for that moment, from the command's first change to its end.

A failure to write the journal does not fail the command. It is reported at the end.
"""

import _thread
import fcntl
import os
import signal
import stat
import time
from contextlib import suppress
from types import TracebackType
from typing import Literal

from triode.actors.supervisor.journal import (
    OWN,
    JournalWriter,
    fields_of,
    open_parent,
    text,
)
from triode.actors.supervisor.linux import AT_FDCWD
from triode.actors.supervisor.messages import JournalSpec
from triode.actors.supervisor.paths import Place, identity
from triode.actors.supervisor.syscall import PATH_MAX

# "write" opens a file that exists, and so does "truncate", which is logged as a write. "replace"
# moves one in from a scratch folder.
Action = Literal[
    "create", "link", "write", "truncate", "replace", "mode", "times", "remove", "rename",
    "exchange",
]  # fmt: skip

# So many small files are copied as the command left them, for a merge with what the user saves
# before the turn's end. All others are copied then.
_MAX_COPIES, _MAX_COPY_BYTES = 200, 2**20
# So much is saved of files that a command has kept open, when it then removes or overwrites them.
_MAX_HELD_BYTES = 64 * 2**20
_SOON_SECONDS, _LATER_SECONDS = 0.005, 0.25
_FEW = 16  # With more unsettled files than this, they are looked at only now and then.
_COARSEST_TIME = 2 * 10**9


class _Written:
    """A regular file that the command has opened for writing."""

    __slots__ = (
        "change", "is_closing_unknown", "is_held", "old", "path", "saved", "settled", "shows_writes"
    )  # fmt: skip

    def __init__(self, change: str, path: bytes, old: os.stat_result | None, saved: str | None):
        self.change = change
        self.path = path
        self.old = old  # Set if it was opened in place.
        # Whether any write is sure to change its ctime, which is coarse on some file systems.
        self.shows_writes = bool(old and old.st_ctime_ns < time.time_ns() - _COARSEST_TIME)
        self.saved = saved
        self.settled: tuple[int, int, int] | None = None
        self.is_closing_unknown = False  # Then only the command's end settles it.
        self.is_held = False  # Whether the watching thread found it open, and there is no copy.


class WriteTracker:
    """Use it as `with tracker.recording(...)`, around the call that makes the change."""

    def __init__(self, spec: JournalSpec, host: int | None) -> None:
        self._journal = JournalWriter(spec, host)
        self._failure = ""
        self._files: dict[tuple[int, int], _Written] = {}
        self._unsettled: dict[tuple[int, int], _Written] = {}
        self._linked: dict[tuple[int, int], str] = {}  # Removed files that were saved by a link.
        self._copies_left, self._held_bytes_left = _MAX_COPIES, _MAX_HELD_BYTES
        self._change: tuple[str, Action, Place, Place | None, os.stat_result | None] | None = None
        self._saved: str | None = None
        self._settled_early: dict[tuple[int, int], _Written] = {}  # For the present call's sake.
        self._lock = _thread.allocate_lock()
        self._wake = _held_lock()
        self._finished: _thread.LockType | None = None  # Held while the thread runs.
        self._is_ending = self._is_resting = False

    def close(self) -> list[str]:
        """Settles what is left. Returns the line to report, if the command changed anything."""
        if self._finished is None:
            return []
        with self._lock:
            self._is_ending = self._is_resting = True
            self._wake_up()
        self._finished.acquire()
        self._journal.close()
        return [f"journalled {self._journal.used} {self._failure}"]

    def recording(self, action: Action, place: Place, source: Place | None) -> "WriteTracker":
        if self._finished is None:
            _thread.start_new_thread(self._watch, (finished := _held_lock(),))
            self._finished = finished
        self._change = self._saved = None
        self._lock.acquire()
        try:
            # A command often closes a file and then announces that with its next change.
            if self._copies_left and self._unsettled:
                key = next(reversed(self._unsettled))
                is_install = len(self._files) > _MAX_COPIES
                if not (is_install and self._journal.is_generated(self._unsettled[key].path)):
                    self._settle_if_closed(key)
            old, other = place.status(), source.status() if source else None
            try:
                self._log(action, place, old, source, other)
            except OSError as error:
                self._failure = error.strerror or str(error)
        except BaseException:
            self._lock.release()
            raise
        return self

    def settle_below(self, folder: bytes) -> None:
        """Call this before a folder may be closed to its owner."""
        with self._lock:
            for key, file in list(self._unsettled.items()):
                if file.path.startswith(folder + b"/"):
                    self._settle_if_closed(key, is_last=True)

    def __enter__(self) -> None:
        pass

    def __exit__(self, failed: object, _: object, traceback: TracebackType | None) -> None:
        try:
            if self._change:
                (self._take_back if failed else self._follow)(*self._change)
                self._wake_up()
            while self._settled_early:
                self._resume_if_open(*self._settled_early.popitem())
        except OSError as error:
            self._failure = error.strerror or str(error)
        finally:
            self._lock.release()

    def _log(
        self,
        action: Action,
        place: Place,
        old: os.stat_result | None,
        source: Place | None,
        other: os.stat_result | None,
    ) -> None:
        if action == "truncate":
            action, own = "write", self._unsettled.get(identity(old)) if old else None
            if old and old.st_size and own and own.path == place.path:  # noqa: SIM102
                if self._may_copy(own, old) or self._is_worth_saving(own, old):
                    self._settle_early(place, old)  # So that what is cut off is kept.
        # It comes from a scratch folder, or was opened with O_TMPFILE and has no name yet.
        if action == "link" and not (other and other.st_nlink):
            action, source = "create", None
        if old and _is_gone(place):
            if action == "write" and (name := self._linked.pop(identity(old), None)):
                self._journal.detach(name, place, old)
            return
        # What happens under another of its names is not part of an unsettled change.
        for each, status in ((place, old), (source, other)):
            own = self._unsettled.get(identity(status)) if status else None
            if each and status and own and (action == "link" or own.path != each.path):
                self._settle_early(each, status)
        if old is None and action == "write":
            action = "create"
        if not self._alters(action, place, old, source, other):
            return
        change, before = self._journal.new_id(), None
        if old:
            if action not in ("mode", "times", "exchange") and stat.S_ISREG(old.st_mode):
                self._saved = self._save(change, action, place, old)
            before = fields_of(place, old, self._saved)
        moved = (text(source.path), fields_of(source, other)) if source and other else ()
        self._journal.append((action, change, text(place.path), before, *moved))
        self._change = change, action, place, source, old

    def _alters(
        self,
        action: Action,
        place: Place,
        old: os.stat_result | None,
        source: Place | None,
        other: os.stat_result | None,
    ) -> bool:
        """False if the call will fail, will change nothing, or is part of an unsettled change."""
        if source and not other:
            return False
        if old is None:
            return action in ("create", "link", "rename", "replace")
        if action in ("create", "link") or (other and os.path.samestat(old, other)):
            return False
        if action not in ("write", "mode", "times"):
            return True
        is_open = identity(old) in self._unsettled
        return not is_open and (action == "mode" or stat.S_ISREG(old.st_mode))

    def _save(self, change: str, action: Action, place: Place, old: os.stat_result) -> str | None:
        """Content needs no saving if it is the command's own, and nobody has touched it since."""
        key = identity(old)
        if may_be_open := key in self._unsettled:
            self._settle_early(place, old)
        own = self._files.get(key)
        if own and (own.path, own.settled, old.st_nlink) == (place.path, _stamp(old), 1):
            if not self._is_worth_saving(own, old):
                return OWN
            self._held_bytes_left -= old.st_size
        # An open file can still be written after it has lost its name.
        by_link = action != "write" and not (may_be_open and old.st_nlink == 1)
        try:
            return self._journal.save(change, place, old, by_link)
        except OSError:  # The log then shows that it was not saved.
            return None

    def _settle_early(self, place: Place, status: os.stat_result) -> None:
        key = identity(status)
        self._settled_early[key] = self._unsettled[key]
        self._settle(key, place, status)

    def _resume_if_open(self, key: tuple[int, int], file: _Written) -> None:
        """A file that has kept its name may be written on, which counts as a new change."""
        place = Place(AT_FDCWD, file.path, file.path)
        try:
            status = place.existing()
        except OSError:
            return
        if identity(status) != key or key in self._unsettled or _status_if_closed(file, place):
            return
        self._change = self._saved = None
        self._log("write", place, status, None, None)
        if self._change:
            self._follow(*self._change)
            self._wake_up()

    def _take_back(self, change: str, *about: object) -> None:
        self._journal.append(("failed", change))
        if self._saved and isinstance(old := about[-1], os.stat_result):
            self._journal.discard(self._saved, old.st_size)

    def _follow(
        self,
        change: str,
        action: Action,
        place: Place,
        source: Place | None,
        old: os.stat_result | None,
    ) -> None:
        """Notes what the change has left."""
        if old and action in ("remove", "rename", "replace"):
            self._files.pop(identity(old), None)
            if self._saved:
                self._linked[identity(old)] = self._saved
                self._journal.make_private(self._saved, old.st_nlink)
        if action == "remove":
            return
        if source and action != "link":
            self._follow_move(source.path, place.path, place.existing(), action == "exchange")
            return
        key = identity(new := place.existing())
        if action in ("create", "write", "replace") and stat.S_ISREG(new.st_mode):
            in_place = (old, self._saved) if action == "write" else (None, None)
            self._files[key] = self._unsettled[key] = _Written(change, place.path, *in_place)
            return
        self._journal.defer(("settled", change, fields_of(place, new)))
        if old and (own := self._files.get(key)) and own.settled == _stamp(old):
            own.settled = _stamp(new)

    def _follow_move(self, old: bytes, new: bytes, moved: os.stat_result, exchange: bool) -> None:
        if exchange or stat.S_ISDIR(moved.st_mode):
            for file in self._unsettled.values():
                for here, there in [(old, new), (new, old)][: 1 + exchange]:
                    if (file.path + b"/").startswith(here + b"/"):
                        file.path = there + file.path[len(here) :]
                        break
            # A file is known as the command's own only under the name that it was written by.
            if exchange:
                self._files.clear()
        else:
            self._files.pop(identity(moved), None)
            if (own := self._unsettled.get(identity(moved))) and own.path == old:
                own.path = new

    def _wake_up(self) -> None:
        if self._is_resting and self._wake.locked():
            self._is_resting = False
            self._wake.release()

    def _watch(self, finished: _thread.LockType) -> None:
        """The thread's loop. Unlike the thread that runs commands, it may write files."""
        try:
            pause, is_last = _SOON_SECONDS, False
            while not is_last:
                was_woken = self._wake.acquire(timeout=pause)
                is_last = self._is_ending
                if was_woken and not is_last:
                    pause = _SOON_SECONDS
                    continue
                for key in (keys := list(self._unsettled)):
                    with self._lock:
                        self._settle_if_closed(key, is_last)
                        if still_open := self._unsettled.get(key):
                            still_open.is_held = True
                with self._lock:
                    try:
                        self._journal.append()
                    except OSError as error:
                        self._failure = error.strerror or str(error)
                    is_busy = len(keys) > _FEW
                    self._is_resting = not is_busy
                    later = _LATER_SECONDS if is_busy else min(2 * pause, _LATER_SECONDS)
                    pause = later if self._unsettled or is_busy else -1
        finally:
            finished.release()

    def _settle_if_closed(self, key: tuple[int, int], is_last: bool = False) -> None:
        if (file := self._unsettled.get(key)) is None or (file.is_closing_unknown and not is_last):
            return
        with suppress(OSError):
            # The file's identity is checked, so it does not matter how the path leads there.
            is_short = len(file.path) < PATH_MAX
            place = Place(AT_FDCWD, file.path, file.path) if is_short else open_parent(file.path)
            try:
                if identity(status := place.existing()) == key:
                    if is_last:
                        self._settle(key, place, status)
                    elif closed := _status_if_closed(file, place):
                        self._settle(key, place, closed)
                    return
            finally:
                if not is_short:
                    os.close(place.folder)
        del self._unsettled[key]  # Somebody else has moved, replaced or removed it.
        self._files.pop(key, None)
        self._journal.defer(("lost", file.change))

    def _settle(self, key: tuple[int, int], place: Place, status: os.stat_result) -> None:
        file = self._unsettled.pop(key)
        # A database, for one, is opened for writing even for a query.
        if is_untouched := file.shows_writes and file.old and _is_same(file.old, status):
            if file.saved:
                self._journal.discard(file.saved, status.st_size)
            self._journal.defer(("untouched", file.change))
        else:
            copy = self._copy(file, place, status) if self._may_copy(file, status) else None
            file.is_held = file.is_held and not copy
            self._journal.defer(("settled", file.change, fields_of(place, status, copy)))
        # A change to a file with several names shows under all, so no two are ever joined.
        if is_untouched or status.st_nlink > 1 or (file.old and file.old.st_nlink > 1):
            self._files.pop(key, None)
        file.settled = _stamp(status)

    def _is_worth_saving(self, file: _Written, status: os.stat_result) -> bool:
        """Whether it stayed open, so that what seems the command's own may be the user's."""
        fits = 0 < status.st_size <= self._held_bytes_left
        return file.is_held and fits and not self._journal.is_generated(file.path)

    def _may_copy(self, file: _Written, status: os.stat_result) -> bool:
        fits = self._copies_left > 0 and status.st_size <= _MAX_COPY_BYTES
        return fits and not self._journal.is_generated(file.path)

    def _copy(self, file: _Written, place: Place, status: os.stat_result) -> str | None:
        self._copies_left -= 1
        with suppress(OSError):
            return self._journal.save(f"{file.change}.after", place, status, by_link=False)
        return None


def _is_gone(place: Place) -> bool:
    """Whether a descriptor has led to a file that no longer has this name."""
    is_marked = not place.name and place.path.endswith(b" (deleted)")
    return is_marked and not os.path.lexists(place.path)


def _status_if_closed(file: _Written, place: Place) -> os.stat_result | None:
    """The kernel grants a read lease only on a file that nobody has open for writing."""
    try:
        fd = os.open(place.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=place.folder)
        try:
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # The usual signal would be fatal.
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            return os.fstat(fd)
        finally:
            os.close(fd)
    except OSError as error:
        file.is_closing_unknown = not isinstance(error, BlockingIOError)
        return None


def _is_same(old: os.stat_result, new: os.stat_result) -> bool:
    return (old.st_ctime_ns, _stamp(old)) == (new.st_ctime_ns, _stamp(new))


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_mode, status.st_size, status.st_mtime_ns


def _held_lock() -> _thread.LockType:
    (lock := _thread.allocate_lock()).acquire()
    return lock

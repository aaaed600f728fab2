"""Changes a file's mode, owner, times or extended attributes in a command's place."""

import errno
import os
import stat
from collections.abc import Callable
from typing import Any

from triode.actors.supervisor import linux
from triode.actors.supervisor.linux import (
    AT_FDCWD,
)
from triode.actors.supervisor.paths import Place
from triode.actors.supervisor.policy import (
    PLAIN_ZONES,
    WritePolicy,
    Zone,
)
from triode.actors.supervisor.syscall import Syscall, as_int, failure
from triode.actors.supervisor.writes import NOT_RECORDED, Writes

_ACCESS_LIST = b"system.posix_acl_access"


class Attributes:
    """The handlers. Each takes a descriptor, a path unless it means that very file, and flags."""

    def __init__(
        self,
        policy: WritePolicy,
        writes: Writes,
        is_own_terminal: Callable[[Place, os.stat_result], bool],
    ) -> None:
        self._policy = policy
        self._writes = writes
        self._is_own_terminal = is_own_terminal

    def chmod(self, call: Syscall, fd: int, path: int | None, flags: int, mode: int) -> int:
        place, zone = self._for_attributes(call, fd, path, flags)
        if (
            self._writes.tracker
            and not mode & stat.S_IXUSR
            and stat.S_ISDIR(place.existing().st_mode)
        ):
            self._writes.tracker.settle_below(place.path)
        with self._writes.recording("mode", place, zone):
            os.chmod(place.link, mode & 0o7777)
        return 0

    def chown(self, call: Syscall, fd: int, path: int | None, flags: int, *ids: int) -> int:
        os.chown(self._for_attributes(call, fd, path, flags)[0].link, *map(as_int, ids))
        return 0

    def set_times(
        self, call: Syscall, fd: int, path: int | None, flags: int, at: int, form: str = "utimensat"
    ) -> int:
        place, zone = self._for_attributes(call, fd, path, flags)
        times = call.read(at, 16 if form == "utime" else 32) if at else None
        arguments: tuple[Any, ...] = (AT_FDCWD, place.link, times, 0)
        with self._writes.recording("times", place, zone):
            return linux.call(form, *(arguments if form == "utimensat" else (place.link, times)))

    def setxattr(self, call: Syscall, fd: int, path: int | None, flags: int, *rest: int) -> int:
        name, value, size, how = rest
        attribute, content = call.read_path(name), call.read(value, size)
        place, zone = self._for_attributes(call, fd, path, flags)
        with (
            self._writes.recording("mode", place, zone)
            if attribute == _ACCESS_LIST
            else NOT_RECORDED
        ):
            os.setxattr(place.link, attribute, content, as_int(how))
        return 0

    def removexattr(self, call: Syscall, fd: int, path: int | None, flags: int, name: int) -> int:
        os.removexattr(self._for_attributes(call, fd, path, flags)[0].link, call.read_path(name))
        return 0

    def _for_attributes(
        self, call: Syscall, fd: int, path: int | None, flags: int
    ) -> tuple[Place, Zone]:
        place = self._writes.existing(call, fd, path, flags)
        if (zone := self._policy.zone(place.path)) in PLAIN_ZONES:
            return place, zone
        status = os.fstat(place.folder)
        if zone == "git control" and not stat.S_ISDIR(status.st_mode):  # It may enable a hook.
            raise failure(errno.EROFS)
        is_stored = place.path.startswith(b"/") and status.st_nlink
        if zone == "read-only" and is_stored and not self._is_own_terminal(place, status):
            raise self._writes.refusal(place)
        return place, zone

"""Opens a file in a command's place, and gives it the descriptor."""

import errno
import fcntl
import os
import stat
import time
from contextlib import suppress
from functools import partial

from triode.actors.supervisor.checkouts import (
    COMMONDIR,
    Checkouts,
)
from triode.actors.supervisor.copied_configs import CopiedConfigs
from triode.actors.supervisor.linux import (
    AT_FDCWD,
    memory_file,
)
from triode.actors.supervisor.messages import Confinement
from triode.actors.supervisor.paths import Place, Resolver, identity
from triode.actors.supervisor.policy import (
    PLAIN_ZONES,
    WritePolicy,
    Zone,
    risky_settings,
)
from triode.actors.supervisor.processes import stat_fields
from triode.actors.supervisor.reads import Reads
from triode.actors.supervisor.syscall import Syscall, as_int, failure
from triode.actors.supervisor.tracker import Action
from triode.actors.supervisor.writes import NOT_RECORDED, Writes

_DEVICES = {b"/dev/" + name for name in (b"null", b"zero", b"full", b"random", b"urandom")}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_TEMPORARY = getattr(os, "O_TMPFILE", 0) & ~os.O_DIRECTORY
_TIOCGPTN = 0x80045430
_LEASE_WAITS = 200


class Opening:
    """The handler of `open`, which may also be asked for a device, a FIFO or a terminal."""

    def __init__(
        self, confinement: Confinement, policy: WritePolicy, resolver: Resolver, writes: Writes
    ) -> None:
        self._policy = policy
        self._resolver = resolver
        self._writes = writes
        self._checkouts = Checkouts(confinement, policy)
        self._reads = Reads(confinement, policy, resolver)
        self._own_devices = bool(confinement.namespaces)  # Then /dev and /proc are not the host's.
        self._streams: set[tuple[int, int]] = set()
        self._terminals: dict[bytes, int] = {}  # Those that the command made, and when.
        self.configs = CopiedConfigs()

    def begin_command(self, streams: list[int]) -> None:
        """The command may open its `streams` again, as /dev/stdout does, wherever they lead."""
        writable = (fd for fd in streams if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE)
        self._streams = {identity(os.fstat(fd)) for fd in writable}

    def end_command(self) -> None:
        self._terminals = {}

    def open(self, call: Syscall, fd: int, path: int, flags: int, mode: int) -> int | None:
        if (flags := as_int(flags)) & os.O_PATH:  # The kernel then ignores the flags that write.
            call.let_through()
            return None
        if not flags & (_WRITING | os.O_CREAT):
            if (readable := self._reads.open(call, fd, path, flags)) is not None:
                return _give(call, readable, flags)
            call.let_through()
            return None
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        if flags & _TEMPORARY or (flags & os.O_CREAT and flags & os.O_DIRECTORY):
            with suppress(FileNotFoundError):  # The kernel judges the flags before the path.
                os.open(b"", flags)
        text = call.read_path(path)
        follow = text.endswith(b"/") or not (flags & os.O_NOFOLLOW or exclusive)
        place = self._resolver.place(call.thread, fd, text, follow, bool(flags & os.O_CREAT))
        if place.path == b"/dev/tty":
            place = self._controlling_terminal(call)
        if self._reads.may_be_hidden(place):
            raise self._writes.refusal(
                place, must_exist=not flags & os.O_CREAT, must_be_new=exclusive
            )
        zone = self._policy.zone(place.path)
        is_checked = zone in ("git config", "git control") and flags & os.O_CREAT
        if is_checked and (draft := self._open_for_git(call, place, zone, flags, mode)) is not None:
            return _give(call, draft, flags)
        if zone not in PLAIN_ZONES and not self._is_no_stored_file(place):
            if flags & _WRITING or exclusive or not place.status():
                raise self._writes.refusal(
                    place, must_exist=not flags & os.O_CREAT, must_be_new=exclusive
                )
            place, flags = self._only_to_read(place), flags & ~os.O_CREAT
        if flags & (os.O_CREAT | _TEMPORARY):
            mask = self._writes.umasks.adopt(call)
            if self._writes.tmp and self._writes.tmp.is_entry(place) and not place.status():
                return _give(call, self._writes.tmp.create(place, flags, mode & ~mask), flags)
        # The listener must not wait here, as it would on a FIFO that nobody reads.
        own_flags = flags | os.O_NONBLOCK | os.O_NOCTTY | (os.O_DIRECTORY if place.slash else 0)
        own_flags = own_flags | os.O_NOFOLLOW if place.name else own_flags & ~os.O_NOFOLLOW
        writing: Action = "truncate" if flags & os.O_TRUNC else "write"
        action = writing if flags & _WRITING and not exclusive else "create"
        recorded = zone in PLAIN_ZONES and not flags & _TEMPORARY
        try:
            with self._writes.recording(action, place, zone) if recorded else NOT_RECORDED:
                opened = _open_despite_lease(place, own_flags, mode & 0o7777)
        except OSError as error:
            if error.errno != errno.ENXIO or flags & os.O_NONBLOCK:
                raise
            self._open_fifo(call, place, flags)
            return None
        if place.path == b"/dev/ptmx" and not self._own_devices:
            number = int.from_bytes(fcntl.ioctl(opened, _TIOCGPTN, bytes(4)), "little")
            name = b"/dev/pts/%d" % number
            self._terminals[name] = os.stat(name).st_ctime_ns
        self._resolver.remember(opened, place.path)
        return _give(call, opened, flags)

    def is_own_terminal(self, place: Place, status: os.stat_result) -> bool:
        if self._own_devices:  # One of the host's could only have come as a stream.
            return place.path.startswith(b"/dev/pts/") and stat.S_ISCHR(status.st_mode)
        # Once it is closed, the user's next terminal gets its number, and a later time.
        return self._terminals.get(place.path) == status.st_ctime_ns

    def _open_for_git(
        self, call: Syscall, place: Place, zone: Zone, flags: int, mode: int
    ) -> int | None:
        """A file in memory for the command, if this is one that it may write subject to a check."""

        def open_real() -> int:
            self._writes.umasks.adopt(call)
            how = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            how |= os.O_TRUNC if status else os.O_CREAT | os.O_EXCL
            with self._writes.recording("write" if status else "create", place, "git"):
                return os.open(place.name + place.slash, how, mode & 0o7777, dir_fd=place.folder)

        status = place.status()
        replaces = flags & os.O_TRUNC and not flags & os.O_EXCL
        if not place.name or flags & (os.O_DIRECTORY | _TEMPORARY) or (status and not replaces):
            return None
        if self._checkouts.is_pointer(place.path):
            self._policy.forget()
            check = partial(self._checkouts.checked_pointer, place.path)
            return self.configs.begin(open_real(), place, check)
        if zone == "git config" and not status:
            return self.configs.begin(open_real(), place, _if_harmless)
        if self._checkouts.is_commondir(place.path):  # git reads it back at once.
            with open(open_real(), "wb") as file:
                file.write(COMMONDIR)
            return memory_file(b"commondir")
        return None

    def _only_to_read(self, place: Place) -> Place:
        """For O_CREAT without writing, as in `flock`, on a read-only file that is there."""
        place = self._resolver.pinned(place)
        mode = os.fstat(place.folder).st_mode
        if stat.S_ISDIR(mode):
            raise failure(errno.EISDIR)
        # The listener can read terminals and files of /proc that the command cannot.
        if not (stat.S_ISREG(mode) and os.fstatvfs(place.folder).f_blocks):
            raise failure(errno.EROFS)
        return place

    def _open_fifo(self, call: Syscall, place: Place, flags: int) -> None:
        fifo = self._resolver.pinned(place)
        if not stat.S_ISFIFO(os.fstat(fifo.folder).st_mode):
            raise failure(errno.ENXIO)
        kept = Place(os.dup(fifo.folder), b"", fifo.path)
        own_flags = flags & ~(os.O_CREAT | os.O_NOFOLLOW) | os.O_NONBLOCK

        def once_it_has_a_reader() -> int:
            try:
                while True:
                    try:
                        return _give(call, os.open(kept.link, own_flags), flags)
                    except OSError as error:
                        if error.errno != errno.ENXIO:
                            raise
                    call.raise_if_interrupted()
                    time.sleep(0.005)
            finally:
                os.close(kept.folder)

        call.answer_later(once_it_has_a_reader)

    def _is_no_stored_file(self, place: Place) -> bool:
        """Whether it is a device, a pipe or the like that a command may write."""
        path = place.path
        if self._own_devices and place.name and path.startswith((b"/dev/", b"/proc/")):
            return True
        if path in _DEVICES or path in (b"/dev/ptmx", b"/dev/pts/ptmx"):
            return True
        if (status := place.status()) is None:
            return False
        if identity(status) in self._streams or self.is_own_terminal(place, status):
            return True
        return not place.name and (not path.startswith(b"/") or status.st_nlink == 0)

    def _controlling_terminal(self, call: Syscall) -> Place:
        """What /dev/tty means to the caller. The listener has no such terminal."""
        if not (device := int(stat_fields(call.thread)[4])):
            raise failure(errno.ENXIO)
        for fd in os.listdir(f"/proc/{call.thread}/fd"):
            with suppress(OSError):
                if os.stat(f"/proc/{call.thread}/fd/{fd}").st_rdev == device:
                    return self._resolver.place_of_fd(call.thread, int(fd))
        path = b"/dev/pts/%d" % os.minor(device)
        return self._resolver.place(call.thread, AT_FDCWD, path, follow=False)


def _open_despite_lease(place: Place, flags: int, mode: int) -> int:
    """Another command's `WriteTracker` may hold a lease on the file for a moment."""
    for _ in range(_LEASE_WAITS):
        try:
            return os.open(place.name or place.link, flags, mode, dir_fd=place.folder)
        except BlockingIOError:
            time.sleep(0.005)
    raise failure(errno.EAGAIN)


def _give(call: Syscall, fd: int, flags: int) -> int:
    if not flags & os.O_NONBLOCK:
        os.set_blocking(fd, True)
    return call.give(fd, close_on_exec=bool(flags & os.O_CLOEXEC))


def _if_harmless(config: bytes) -> bytes | None:
    return None if risky_settings(config) else config

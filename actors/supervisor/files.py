"""Makes a command's calls that change files, if the policy allows them.

A refusal is EROFS, "Read-only file system", whichever back end is in use. Where the call would
have failed anyway, the command gets that error instead, since `mkdir -p` and `rm -f` rely on it.
"""

import errno
import fcntl
import os
import stat
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from triode.actors.supervisor import linux
from triode.actors.supervisor.checkouts import (
    COMMONDIR,
    LINK_PROBE,
    Checkouts,
    without_new_worktree,
)
from triode.actors.supervisor.copied_configs import CopiedConfigs
from triode.actors.supervisor.linux import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
)
from triode.actors.supervisor.messages import Confinement
from triode.actors.supervisor.paths import Place, Resolver, identity
from triode.actors.supervisor.policy import (
    MAX_CONFIG_BYTES,
    PLAIN_ZONES,
    WritePolicy,
    Zone,
    risky_settings,
)
from triode.actors.supervisor.processes import stat_fields
from triode.actors.supervisor.reads import Reads
from triode.actors.supervisor.rebases import Rebases
from triode.actors.supervisor.shared_tmp import SharedTmpPolicy
from triode.actors.supervisor.syscall import Syscall, as_int, failure
from triode.actors.supervisor.tracker import Action, WriteTracker
from triode.actors.supervisor.umasks import Umasks

# It gets the call and its six arguments.
Handler = Callable[..., int | None]

_DEVICES = {b"/dev/" + name for name in (b"null", b"zero", b"full", b"random", b"urandom")}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_TEMPORARY = getattr(os, "O_TMPFILE", 0) & ~os.O_DIRECTORY
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_ACCESS_LIST = b"system.posix_acl_access"
_TIOCGPTN = 0x80045430
_MAX_REFUSED = 16
_MAX_ASIDE = 1000
_LEASE_WAITS = 200
_NOT_RECORDED = nullcontext()


class Files:
    """The handlers of one listener's calls on files."""

    def __init__(self, confinement: Confinement, policy: WritePolicy, resolver: Resolver) -> None:
        self._policy = policy
        self._tmp = policy if isinstance(policy, SharedTmpPolicy) else None
        self._checkouts = Checkouts(confinement, policy)
        self._reads = Reads(confinement, policy, resolver)
        self._resolver = resolver
        self._own_devices = bool(confinement.namespaces)  # Then /dev and /proc are not the host's.
        self._tracker: WriteTracker | None = None
        self._aside: dict[bytes, bytes] = {}  # What the command tried to move to a scratch folder.
        self._streams: set[tuple[int, int]] = set()
        self._terminals: dict[bytes, int] = {}  # Those that the command made, and when.
        self._umasks = Umasks()
        self.configs = CopiedConfigs()
        self.rebases = Rebases(confinement.state)
        self.refused: deque[bytes] = deque(maxlen=_MAX_REFUSED)  # The command's latest paths.

    def begin_command(self, streams: list[int]) -> None:
        """The command may open its `streams` again, as /dev/stdout does, wherever they lead."""
        writable = (fd for fd in streams if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE)
        self._streams = {identity(os.fstat(fd)) for fd in writable}
        self.refused.clear()

    def switch_tracker(self, tracker: WriteTracker | None) -> list[str]:
        old, self._tracker = self._tracker, tracker
        return old.close() if old else []

    def end_command(self) -> list[str]:
        """Returns lines to report."""
        lines = self.switch_tracker(None)
        for source, target in self._aside.items():
            if os.path.lexists(target) and not os.path.lexists(source):
                lines.append(f"aside {source.hex()} {target.hex()}")
        self._terminals, self._aside = {}, {}
        self._umasks.forget()
        self._policy.forget()
        return lines

    def handlers(self) -> dict[str, Handler]:
        """By system call. The older forms of each are expressed in the newest."""
        cwd, nofollow, creat = AT_FDCWD, AT_SYMLINK_NOFOLLOW, os.O_CREAT | os.O_WRONLY | os.O_TRUNC
        chmod, chown, times = self._chmod, self._chown, self._set_times
        setxattr, removexattr = self._setxattr, self._removexattr
        return {
            "open": lambda c, *a: self._open(c, cwd, *a[:3]),
            "creat": lambda c, path, mode, *_: self._open(c, cwd, path, creat, mode),
            "openat": lambda c, fd, path, flags, mode, *_: self._open(c, fd, path, flags, mode),
            "truncate": lambda c, *a: self._truncate(c, *a[:2]),
            "mkdir": lambda c, *a: self._mkdir(c, cwd, *a[:2]),
            "mkdirat": lambda c, *a: self._mkdir(c, *a[:3]),
            "mknod": lambda c, *a: self._mknod(c, cwd, *a[:3]),
            "mknodat": lambda c, *a: self._mknod(c, *a[:4]),
            "symlink": lambda c, target, path, *_: self._symlink(c, target, cwd, path),
            "symlinkat": lambda c, *a: self._symlink(c, *a[:3]),
            "link": lambda c, old, new, *_: self._link(c, cwd, old, cwd, new, 0),
            "linkat": lambda c, *a: self._link(c, *a[:5]),
            "unlink": lambda c, path, *_: self._unlink(c, cwd, path, 0),
            "rmdir": lambda c, path, *_: self._unlink(c, cwd, path, AT_REMOVEDIR),
            "unlinkat": lambda c, *a: self._unlink(c, *a[:3]),
            "rename": lambda c, old, new, *_: self._rename(c, cwd, old, cwd, new, 0),
            "renameat": lambda c, *a: self._rename(c, a[0], a[1], a[2], a[3], 0),
            "renameat2": lambda c, *a: self._rename(c, *a[:5]),
            "chmod": lambda c, path, mode, *_: chmod(c, cwd, path, 0, mode),
            "fchmod": lambda c, fd, mode, *_: chmod(c, fd, None, 0, mode),
            "fchmodat": lambda c, fd, path, mode, *_: chmod(c, fd, path, 0, mode),
            "fchmodat2": lambda c, fd, path, mode, flags, *_: chmod(c, fd, path, flags, mode),
            "chown": lambda c, path, *a: chown(c, cwd, path, 0, *a[:2]),
            "lchown": lambda c, path, *a: chown(c, cwd, path, nofollow, *a[:2]),
            "fchown": lambda c, fd, *a: chown(c, fd, None, 0, *a[:2]),
            "fchownat": lambda c, fd, path, *a: chown(c, fd, path, a[2], *a[:2]),
            "utime": lambda c, path, at, *_: times(c, cwd, path, 0, at, "utime"),
            "utimes": lambda c, path, at, *_: times(c, cwd, path, 0, at, "utimes"),
            "futimesat": lambda c, fd, path, at, *_: times(c, fd, path or None, 0, at, "utimes"),
            "utimensat": lambda c, fd, path, at, flags, *_: times(c, fd, path or None, flags, at),
            "setxattr": lambda c, path, *a: setxattr(c, cwd, path, 0, *a[:4]),
            "lsetxattr": lambda c, path, *a: setxattr(c, cwd, path, nofollow, *a[:4]),
            "fsetxattr": lambda c, fd, *a: setxattr(c, fd, None, 0, *a[:4]),
            "removexattr": lambda c, path, name, *_: removexattr(c, cwd, path, 0, name),
            "lremovexattr": lambda c, path, name, *_: removexattr(c, cwd, path, nofollow, name),
            "fremovexattr": lambda c, fd, name, *_: removexattr(c, fd, None, 0, name),
            "umask": self._umasks.change,
        }

    def creating(
        self, call: Syscall, place: Place, also: tuple[Zone, ...] = ()
    ) -> AbstractContextManager[None]:
        """Raises unless the command may make this file. The block then makes it."""
        zone = self._require(place, new=True, also=also)
        self._umasks.adopt(call)
        return self._recording("create", place, "project" if zone == "read-only" else zone)

    def _open(self, call: Syscall, fd: int, path: int, flags: int, mode: int) -> int | None:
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
            raise self._refusal(place, must_exist=not flags & os.O_CREAT, must_be_new=exclusive)
        zone = self._policy.zone(place.path)
        is_checked = zone in ("git config", "git control") and flags & os.O_CREAT
        if is_checked and (draft := self._open_for_git(call, place, zone, flags, mode)) is not None:
            return _give(call, draft, flags)
        if zone not in PLAIN_ZONES and not self._is_no_stored_file(place):
            if flags & _WRITING or exclusive or not place.status():
                raise self._refusal(place, must_exist=not flags & os.O_CREAT, must_be_new=exclusive)
            place, flags = self._only_to_read(place), flags & ~os.O_CREAT
        if flags & (os.O_CREAT | _TEMPORARY):
            mask = self._umasks.adopt(call)
            if self._tmp and self._tmp.is_entry(place) and not place.status():
                return _give(call, self._tmp.create(place, flags, mode & ~mask), flags)
        # The listener must not wait here, as it would on a FIFO that nobody reads.
        own_flags = flags | os.O_NONBLOCK | os.O_NOCTTY | (os.O_DIRECTORY if place.slash else 0)
        own_flags = own_flags | os.O_NOFOLLOW if place.name else own_flags & ~os.O_NOFOLLOW
        writing: Action = "truncate" if flags & os.O_TRUNC else "write"
        action = writing if flags & _WRITING and not exclusive else "create"
        recorded = zone in PLAIN_ZONES and not flags & _TEMPORARY
        try:
            with self._recording(action, place, zone) if recorded else _NOT_RECORDED:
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

    def _open_for_git(
        self, call: Syscall, place: Place, zone: Zone, flags: int, mode: int
    ) -> int | None:
        """A file in memory for the command, if this is one that it may write subject to a check."""

        def open_real() -> int:
            self._umasks.adopt(call)
            how = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            how |= os.O_TRUNC if status else os.O_CREAT | os.O_EXCL
            with self._recording("write" if status else "create", place, "git"):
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
            return os.memfd_create("commondir")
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
        if identity(status) in self._streams or self._is_own_terminal(place, status):
            return True
        return not place.name and (not path.startswith(b"/") or status.st_nlink == 0)

    def _is_own_terminal(self, place: Place, status: os.stat_result) -> bool:
        if self._own_devices:  # One of the host's could only have come as a stream.
            return place.path.startswith(b"/dev/pts/") and stat.S_ISCHR(status.st_mode)
        # Once it is closed, the user's next terminal gets its number, and a later time.
        return self._terminals.get(place.path) == status.st_ctime_ns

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

    def _truncate(self, call: Syscall, path: int, length: int) -> int:
        if length >= 2**63:  # It is negative.
            raise failure(errno.EINVAL)
        place = self._resolver.pinned(self._place(call, AT_FDCWD, path, follow=True))
        with self._recording("truncate", place, self._require(place)):
            os.truncate(place.link, length)
        return 0

    def _mkdir(self, call: Syscall, fd: int, path: int, mode: int) -> int:
        # npm asks for a file's folder before each file, so this is half of its calls.
        if self._resolver.is_plain_folder(text := call.read_path(path)):
            raise failure(errno.EEXIST)
        place = self._resolver.place(call.thread, fd, text, follow=False)
        if self._tmp and self._tmp.is_entry(place) and not place.status():
            os.close(self._tmp.create(place, os.O_DIRECTORY, mode & ~self._umasks.adopt(call)))
            return 0
        # A granted file may lie in a protected folder that does not exist yet.
        is_needed = self._policy.holds_writable(place.path)
        also: tuple[Zone, ...] = ("git control", "read-only") if is_needed else ("git control",)
        with self.creating(call, place, also=also):
            os.mkdir(place.name, mode & 0o7777, dir_fd=place.folder)
        return 0

    def _mknod(self, call: Syscall, fd: int, path: int, mode: int, device: int) -> int:
        place = self._place(call, fd, path, follow=False)
        with self.creating(call, place):
            tmp = self._tmp
            name = tmp.link_to_temp(place) if tmp and tmp.is_entry(place) else place.name
            os.mknod(name + place.slash, mode & 0o177777, as_int(device), dir_fd=place.folder)
        return 0

    def _symlink(self, call: Syscall, target: int, fd: int, path: int) -> int:
        if not (text := call.read_path(target)):
            raise failure(errno.ENOENT)
        place = self._place(call, fd, path, follow=False)
        zone = self._require(place, new=True, movable=True)
        if text != LINK_PROBE and self._checkouts.is_in_modules(place.path):
            raise self._refusal(place, must_be_new=True)
        with self._recording("create", place, zone):
            os.symlink(text, place.name + place.slash, dir_fd=place.folder)
        return 0

    def _link(self, call: Syscall, old_fd: int, old: int, new_fd: int, new: int, flags: int) -> int:
        if as_int(flags) & ~(AT_SYMLINK_FOLLOW | AT_EMPTY_PATH):
            raise failure(errno.EINVAL)
        nofollow = 0 if flags & AT_SYMLINK_FOLLOW else AT_SYMLINK_NOFOLLOW
        source = self._existing(call, old_fd, old, flags & AT_EMPTY_PATH | nofollow)
        place = self._place(call, new_fd, new, follow=False)
        zone = self._require(place, new=True, movable=True)
        # A second name would let the file be written. With this error, tools copy it instead.
        origin = self._policy.zone(source.path)
        is_refused = origin not in PLAIN_ZONES or self._evades_journal(origin, zone)
        is_refused = is_refused or self._loses_its_rule(source, place)
        is_refused = is_refused or self._plants_git_folder(source, place)
        if is_refused and os.fstat(source.folder).st_nlink:
            raise failure(errno.EEXIST if place.status() else errno.EXDEV)
        with self._recording("link", place, zone, None if origin == "scratch" else source):
            name = place.name + place.slash
            linux.call("linkat", AT_FDCWD, source.link, place.folder, name, AT_SYMLINK_FOLLOW)
        return 0

    def _unlink(self, call: Syscall, fd: int, path: int, flags: int) -> int:
        if (flags := as_int(flags)) & ~AT_REMOVEDIR:
            raise failure(errno.EINVAL)
        place = self._place(call, fd, path, follow=False)
        zone = self._require(place, also=("git config", "git control"))
        with self._recording("remove", place, zone):
            (os.rmdir if flags else os.unlink)(place.name + place.slash, dir_fd=place.folder)
        return 0

    def _rename(self, call: Syscall, old_fd: int, old: int, new_fd: int, new: int, how: int) -> int:
        # The third flag would leave a device behind.
        if (how := as_int(how)) not in (0, _RENAME_NOREPLACE, _RENAME_EXCHANGE):
            raise failure(errno.EINVAL)
        source = self._place(call, old_fd, old, follow=False)
        target = self._place(call, new_fd, new, follow=False)
        zones = self._require_move(source, target)
        exchange = how == _RENAME_EXCHANGE
        if exchange and "git config" in (*zones, *self._require_move(target, source)):
            raise failure(errno.EROFS)
        if zones[1] == "git config":
            if how == _RENAME_NOREPLACE and target.status():
                raise failure(errno.EEXIST)
            return self._replace_git_config(source, target)
        origin, zone = zones
        if origin != "scratch" == zone and len(self._aside) < _MAX_ASIDE and source.status():
            self._aside[source.path] = target.path
        evades = self._evades_journal(origin, zone) or (
            exchange and self._evades_journal(zone, origin)
        )
        if evades or self._loses_its_rule(source, target, exchange):
            raise failure(errno.EXDEV)
        action: Action = "exchange" if exchange else "rename"
        is_moved_in = origin == "scratch" != zone
        with (
            self._recording("replace", target, zone)
            if is_moved_in
            else self._recording(action, target, zone, source)
        ):
            names = (source.name + source.slash, target.name + target.slash)
            linux.call("renameat2", source.folder, names[0], target.folder, names[1], how)
        self._policy.forget(source.path)
        self._policy.forget(target.path)
        return 0

    def _evades_journal(self, origin: Zone, zone: Zone) -> bool:
        """Nothing is saved in a scratch folder, so a file goes there only as a copy."""
        return self._tracker is not None and origin != "scratch" == zone

    def _loses_its_rule(self, source: Place, target: Place, exchange: bool = False) -> bool:
        """Landlock would let nobody read a file that came straight into /tmp from elsewhere."""
        entries = [self._tmp.is_entry(each) for each in (source, target)] if self._tmp else []
        return any(entries) if exchange else entries == [False, True]

    def _require_move(self, source: Place, target: Place) -> tuple[Zone, Zone]:
        origin = self._require(source, also=("git config", "git control"), movable=True)
        zone = self._policy.zone(target.path)
        if zone in ("read-only", "git control"):
            raise self._refusal(target) if source.status() else failure(errno.ENOENT)
        if self._plants_git_folder(source, target):
            raise failure(errno.EXDEV)
        holds_read_only = self._policy.holds_read_only(target.path)
        if holds_read_only or zone not in (origin, "scratch"):
            # A folder may hold anything. With this error `mv` copies it, a checked file at a time.
            if stat.S_ISDIR(source.existing().st_mode):
                raise failure(errno.EXDEV)
            if holds_read_only:
                raise failure(errno.EROFS)
        return origin, zone

    def _plants_git_folder(self, source: Place, target: Place) -> bool:
        """Whether a submodule would get a git folder whose settings nobody has checked."""
        in_modules = self._checkouts.is_in_modules(target.path)
        return in_modules and not stat.S_ISREG(source.existing().st_mode)

    def _replace_git_config(self, source: Place, target: Place) -> int:
        """git writes a new config under another name and renames it, so it can be checked here."""
        new, old = _read_config(source), _read_config(target) if target.status() else b""
        if self._checkouts.is_in_modules(target.path):
            new = without_new_worktree(new, old)
        if not risky_settings(new) <= risky_settings(old):
            raise self._refusal(target)
        # The checked text goes into a file of our own, since the command may have its own open.
        mode = source.existing().st_mode
        with suppress(FileNotFoundError), self._recording("remove", target, "project"):
            os.unlink(target.name, dir_fd=target.folder)
        with self._recording("create", target, "project"):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            fd = os.open(target.name, flags, 0o600, dir_fd=target.folder)
        with open(fd, "wb") as file:
            os.fchmod(fd, mode & 0o666)
            file.write(new)
        with self._recording("remove", source, "project"):
            os.unlink(source.name, dir_fd=source.folder)
        return 0

    def _chmod(self, call: Syscall, fd: int, path: int | None, flags: int, mode: int) -> int:
        place, zone = self._for_attributes(call, fd, path, flags)
        if self._tracker and not mode & stat.S_IXUSR and stat.S_ISDIR(place.existing().st_mode):
            self._tracker.settle_below(place.path)
        with self._recording("mode", place, zone):
            os.chmod(place.link, mode & 0o7777)
        return 0

    def _chown(self, call: Syscall, fd: int, path: int | None, flags: int, *ids: int) -> int:
        os.chown(self._for_attributes(call, fd, path, flags)[0].link, *map(as_int, ids))
        return 0

    def _set_times(
        self, call: Syscall, fd: int, path: int | None, flags: int, at: int, form: str = "utimensat"
    ) -> int:
        place, zone = self._for_attributes(call, fd, path, flags)
        times = call.read(at, 16 if form == "utime" else 32) if at else None
        arguments: tuple[Any, ...] = (AT_FDCWD, place.link, times, 0)
        with self._recording("times", place, zone):
            return linux.call(form, *(arguments if form == "utimensat" else (place.link, times)))

    def _setxattr(self, call: Syscall, fd: int, path: int | None, flags: int, *rest: int) -> int:
        name, value, size, how = rest
        attribute, content = call.read_path(name), call.read(value, size)
        place, zone = self._for_attributes(call, fd, path, flags)
        with self._recording("mode", place, zone) if attribute == _ACCESS_LIST else _NOT_RECORDED:
            os.setxattr(place.link, attribute, content, as_int(how))
        return 0

    def _removexattr(self, call: Syscall, fd: int, path: int | None, flags: int, name: int) -> int:
        os.removexattr(self._for_attributes(call, fd, path, flags)[0].link, call.read_path(name))
        return 0

    def _for_attributes(
        self, call: Syscall, fd: int, path: int | None, flags: int
    ) -> tuple[Place, Zone]:
        place = self._existing(call, fd, path, flags)
        if (zone := self._policy.zone(place.path)) in PLAIN_ZONES:
            return place, zone
        status = os.fstat(place.folder)
        if zone == "git control" and not stat.S_ISDIR(status.st_mode):  # It may enable a hook.
            raise failure(errno.EROFS)
        is_stored = place.path.startswith(b"/") and status.st_nlink
        if zone == "read-only" and is_stored and not self._is_own_terminal(place, status):
            raise self._refusal(place)
        return place, zone

    def _place(self, call: Syscall, fd: int, path: int, follow: bool) -> Place:
        return self._resolver.place(call.thread, fd, call.read_path(path), follow)

    def _existing(self, call: Syscall, fd: int, path: int | None, flags: int) -> Place:
        """The file itself. Without a path, it is the one that `fd` has open."""
        if as_int(flags) & ~(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH):
            raise failure(errno.EINVAL)
        if path is None and as_int(fd) == AT_FDCWD:
            raise failure(errno.EBADF)
        text = None if path is None else call.read_path(path)
        if text is None or (not text and flags & AT_EMPTY_PATH):
            return self._resolver.place_of_fd(call.thread, fd)
        follow = not flags & AT_SYMLINK_NOFOLLOW or text.endswith(b"/")
        return self._resolver.pinned(self._resolver.place(call.thread, fd, text, follow))

    def _require(
        self, place: Place, *, new: bool = False, also: tuple[Zone, ...] = (), movable: bool = False
    ) -> Zone:
        """Raises unless the path may be changed. `movable` is for a rename or a link."""
        zone = self._policy.zone(place.path)
        allowed = zone in PLAIN_ZONES or zone in also
        if not allowed or (movable and self._policy.holds_read_only(place.path)):
            raise self._refusal(place, must_exist=not new, must_be_new=new)
        return zone

    def _refusal(
        self, place: Place, *, must_exist: bool = False, must_be_new: object = False
    ) -> OSError:
        exists = place.status()
        if must_be_new if exists else must_exist:
            return failure(errno.EEXIST if exists else errno.ENOENT)
        self.refused.append(place.path)
        return failure(errno.EROFS)

    def _recording(
        self, action: Action, place: Place, zone: Zone, source: Place | None = None
    ) -> AbstractContextManager[None]:
        if zone == "git":
            self.rebases.before_change(place)
        if source and self._policy.zone(source.path) == "git":
            self.rebases.before_change(source)
        if self._tmp and action != "remove":
            self._tmp.refuse_if_unreadable(place)
        if self._tmp and action in ("create", "link", "rename") and self._tmp.is_entry(place):
            return self._tmp.marking(place)
        if self._tracker is None or zone in ("scratch", "read-only"):
            return _NOT_RECORDED
        return self._tracker.recording(action, place, source)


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


def _read_config(place: Place) -> bytes:
    opener = partial(os.open, dir_fd=place.folder)
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    with open(place.name, "rb", opener=lambda name, mode: opener(name, mode | flags)) as file:
        if len(config := file.read(MAX_CONFIG_BYTES + 1) or b"") > MAX_CONFIG_BYTES:
            raise failure(errno.EFBIG)
        return config

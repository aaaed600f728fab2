"""Makes a command's calls that change files, if the policy allows them.

Those that make, remove and move names are here, and the others in opening.py and attributes.py.
"""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from triode.actors.supervisor import linux
from triode.actors.supervisor.attributes import Attributes
from triode.actors.supervisor.checkouts import (
    LINK_PROBE,
    Checkouts,
    without_new_worktree,
)
from triode.actors.supervisor.linux import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
)
from triode.actors.supervisor.messages import Confinement
from triode.actors.supervisor.opening import Opening
from triode.actors.supervisor.paths import Place, Resolver
from triode.actors.supervisor.policy import (
    MAX_CONFIG_BYTES,
    PLAIN_ZONES,
    WritePolicy,
    Zone,
    risky_settings,
)
from triode.actors.supervisor.syscall import Syscall, as_int, failure
from triode.actors.supervisor.tracker import Action, WriteTracker
from triode.actors.supervisor.writes import Writes

# It gets the call and its six arguments.
Handler = Callable[..., int | None]

_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_MAX_ASIDE = 1000


class Files:
    """The handlers of one listener's calls on files."""

    def __init__(self, confinement: Confinement, policy: WritePolicy, resolver: Resolver) -> None:
        self._policy = policy
        self._resolver = resolver
        self._checkouts = Checkouts(confinement, policy)
        self._writes = writes = Writes(confinement, policy, resolver)
        self._opening = Opening(confinement, policy, resolver, writes)
        self._attributes = Attributes(policy, writes, self._opening.is_own_terminal)
        self._aside: dict[bytes, bytes] = {}  # What the command tried to move to a scratch folder.
        self.creating, self.refused, self.rebases = writes.creating, writes.refused, writes.rebases
        self.configs = self._opening.configs

    def begin_command(self, streams: list[int]) -> None:
        self._opening.begin_command(streams)
        self.refused.clear()

    def switch_tracker(self, tracker: WriteTracker | None) -> list[str]:
        old, self._writes.tracker = self._writes.tracker, tracker
        return old.close() if old else []

    def end_command(self) -> list[str]:
        """Returns lines to report."""
        lines = self.switch_tracker(None)
        for source, target in self._aside.items():
            if os.path.lexists(target) and not os.path.lexists(source):
                lines.append(f"aside {source.hex()} {target.hex()}")
        self._aside = {}
        self._opening.end_command()
        self._writes.umasks.forget()
        self._policy.forget()
        return lines

    def handlers(self) -> dict[str, Handler]:
        """By system call. The older forms of each are expressed in the newest."""
        cwd, nofollow, creat = AT_FDCWD, AT_SYMLINK_NOFOLLOW, os.O_CREAT | os.O_WRONLY | os.O_TRUNC
        attributes, open_ = self._attributes, self._opening.open
        chmod, chown, times = attributes.chmod, attributes.chown, attributes.set_times
        setxattr, removexattr = attributes.setxattr, attributes.removexattr
        return {
            "open": lambda c, *a: open_(c, cwd, *a[:3]),
            "creat": lambda c, path, mode, *_: open_(c, cwd, path, creat, mode),
            "openat": lambda c, fd, path, flags, mode, *_: open_(c, fd, path, flags, mode),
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
            "umask": self._writes.umasks.change,
        }

    def _truncate(self, call: Syscall, path: int, length: int) -> int:
        if length >= 2**63:  # It is negative.
            raise failure(errno.EINVAL)
        place = self._resolver.pinned(self._writes.place(call, AT_FDCWD, path, follow=True))
        with self._writes.recording("truncate", place, self._writes.require(place)):
            os.truncate(place.link, length)
        return 0

    def _mkdir(self, call: Syscall, fd: int, path: int, mode: int) -> int:
        # npm asks for a file's folder before each file, so this is half of its calls.
        if self._resolver.is_plain_folder(text := call.read_path(path)):
            raise failure(errno.EEXIST)
        place = self._resolver.place(call.thread, fd, text, follow=False)
        if self._writes.tmp and self._writes.tmp.is_entry(place) and not place.status():
            os.close(
                self._writes.tmp.create(
                    place, os.O_DIRECTORY, mode & ~self._writes.umasks.adopt(call)
                )
            )
            return 0
        # A granted file may lie in a protected folder that does not exist yet.
        is_needed = self._policy.holds_writable(place.path)
        also: tuple[Zone, ...] = ("git control", "read-only") if is_needed else ("git control",)
        with self._writes.creating(call, place, also=also):
            os.mkdir(place.name, mode & 0o7777, dir_fd=place.folder)
        return 0

    def _mknod(self, call: Syscall, fd: int, path: int, mode: int, device: int) -> int:
        place = self._writes.place(call, fd, path, follow=False)
        with self._writes.creating(call, place):
            tmp = self._writes.tmp
            name = tmp.link_to_temp(place) if tmp and tmp.is_entry(place) else place.name
            os.mknod(name + place.slash, mode & 0o177777, as_int(device), dir_fd=place.folder)
        return 0

    def _symlink(self, call: Syscall, target: int, fd: int, path: int) -> int:
        if not (text := call.read_path(target)):
            raise failure(errno.ENOENT)
        place = self._writes.place(call, fd, path, follow=False)
        zone = self._writes.require(place, new=True, movable=True)
        if text != LINK_PROBE and self._checkouts.is_in_modules(place.path):
            raise self._writes.refusal(place, must_be_new=True)
        with self._writes.recording("create", place, zone):
            os.symlink(text, place.name + place.slash, dir_fd=place.folder)
        return 0

    def _link(self, call: Syscall, old_fd: int, old: int, new_fd: int, new: int, flags: int) -> int:
        if as_int(flags) & ~(AT_SYMLINK_FOLLOW | AT_EMPTY_PATH):
            raise failure(errno.EINVAL)
        nofollow = 0 if flags & AT_SYMLINK_FOLLOW else AT_SYMLINK_NOFOLLOW
        source = self._writes.existing(call, old_fd, old, flags & AT_EMPTY_PATH | nofollow)
        place = self._writes.place(call, new_fd, new, follow=False)
        zone = self._writes.require(place, new=True, movable=True)
        # A second name would let the file be written. With this error, tools copy it instead.
        origin = self._policy.zone(source.path)
        is_refused = origin not in PLAIN_ZONES or self._evades_journal(origin, zone)
        is_refused = is_refused or self._loses_its_rule(source, place)
        is_refused = is_refused or self._plants_git_folder(source, place)
        if is_refused and os.fstat(source.folder).st_nlink:
            raise failure(errno.EEXIST if place.status() else errno.EXDEV)
        with self._writes.recording("link", place, zone, None if origin == "scratch" else source):
            name = place.name + place.slash
            linux.call("linkat", AT_FDCWD, source.link, place.folder, name, AT_SYMLINK_FOLLOW)
        return 0

    def _unlink(self, call: Syscall, fd: int, path: int, flags: int) -> int:
        if (flags := as_int(flags)) & ~AT_REMOVEDIR:
            raise failure(errno.EINVAL)
        place = self._writes.place(call, fd, path, follow=False)
        zone = self._writes.require(place, also=("git config", "git control"))
        with self._writes.recording("remove", place, zone):
            (os.rmdir if flags else os.unlink)(place.name + place.slash, dir_fd=place.folder)
        return 0

    def _rename(self, call: Syscall, old_fd: int, old: int, new_fd: int, new: int, how: int) -> int:
        # The third flag would leave a device behind.
        if (how := as_int(how)) not in (0, _RENAME_NOREPLACE, _RENAME_EXCHANGE):
            raise failure(errno.EINVAL)
        source = self._writes.place(call, old_fd, old, follow=False)
        target = self._writes.place(call, new_fd, new, follow=False)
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
            self._writes.recording("replace", target, zone)
            if is_moved_in
            else self._writes.recording(action, target, zone, source)
        ):
            names = (source.name + source.slash, target.name + target.slash)
            linux.call("renameat2", source.folder, names[0], target.folder, names[1], how)
        self._policy.forget(source.path)
        self._policy.forget(target.path)
        return 0

    def _evades_journal(self, origin: Zone, zone: Zone) -> bool:
        """Nothing is saved in a scratch folder, so a file goes there only as a copy."""
        return self._writes.tracker is not None and origin != "scratch" == zone

    def _loses_its_rule(self, source: Place, target: Place, exchange: bool = False) -> bool:
        """Landlock would let nobody read a file that came straight into /tmp from elsewhere."""
        entries = (
            [self._writes.tmp.is_entry(each) for each in (source, target)]
            if self._writes.tmp
            else []
        )
        return any(entries) if exchange else entries == [False, True]

    def _require_move(self, source: Place, target: Place) -> tuple[Zone, Zone]:
        origin = self._writes.require(source, also=("git config", "git control"), movable=True)
        zone = self._policy.zone(target.path)
        if zone in ("read-only", "git control"):
            raise self._writes.refusal(target) if source.status() else failure(errno.ENOENT)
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
            raise self._writes.refusal(target)
        # The checked text goes into a file of our own, since the command may have its own open.
        mode = source.existing().st_mode
        with suppress(FileNotFoundError), self._writes.recording("remove", target, "project"):
            os.unlink(target.name, dir_fd=target.folder)
        with self._writes.recording("create", target, "project"):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            fd = os.open(target.name, flags, 0o600, dir_fd=target.folder)
        with open(fd, "wb") as file:
            os.fchmod(fd, mode & 0o666)
            file.write(new)
        with self._writes.recording("remove", source, "project"):
            os.unlink(source.name, dir_fd=source.folder)
        return 0


def _read_config(place: Place) -> bytes:
    opener = partial(os.open, dir_fd=place.folder)
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    with open(place.name, "rb", opener=lambda name, mode: opener(name, mode | flags)) as file:
        if len(config := file.read(MAX_CONFIG_BYTES + 1) or b"") > MAX_CONFIG_BYTES:
            raise failure(errno.EFBIG)
        return config

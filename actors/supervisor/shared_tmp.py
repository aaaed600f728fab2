"""Lets commands use /tmp in a sandbox that has no mounts.

Reads never reach the listener, so a command's file has to be in the machine's own /tmp. A command
may take any name there that is free, and change only what the session has made. A mark records each
such name, so that triode removes it when the session ends and other sessions cannot read it.

Landlock's rules are fixed before a command starts, but each stays with its file. So triode makes
spare files and folders that have a rule already, and one of those is moved to the wanted name.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from triode.actors.supervisor import linux
from triode.actors.supervisor.linux import AT_FDCWD
from triode.actors.supervisor.messages import Confinement
from triode.actors.supervisor.paths import Place
from triode.actors.supervisor.policy import WritePolicy, Zone
from triode.actors.supervisor.syscall import failure

_TMP, _MARKS = b"/tmp/", b"/made/"
_RENAME_NOREPLACE = 1
# The user's own programs trust what they find under these names. Most of them follow $TMPDIR.
_RESERVED = (
    rb"(?i)\.(X\d|ICE-|s\.PGSQL).*|(triode|tmux|claude|codex|emacs|krb5cc|jest)[-_]?\d.*|jest(_.*)?"
    rb"|(hsperfdata_|pytest-of-|torchinductor_|nvim\.).*|.*compile-cache.*|mysql\.sock|node_modules"
)


class SharedTmpPolicy(WritePolicy):
    """Also counts the session's own entries of /tmp, and the free names there, as scratch."""

    def __init__(self, confinement: Confinement) -> None:
        super().__init__(confinement)
        self._state, self._temp = confinement.state, confinement.temp
        self._spares = list(confinement.spares)
        self._above_hidden = frozenset(confinement.above_hidden)

    def zone(self, path: bytes) -> Zone:
        if (zone := super().zone(path)) != "read-only" or not path.startswith(_TMP):
            return zone
        name = path.split(b"/", 3)[2]
        if self._entry(_TMP + name) or self.holds_read_only(_TMP + name):
            return zone
        is_open = is_free_or_own(name, self._state) and not re.fullmatch(_RESERVED, name)
        return "scratch" if is_open else zone

    def is_entry(self, place: Place) -> bool:
        """Whether it is directly in /tmp, under a name that the session may use."""
        return place.path == _TMP + place.name and self.zone(place.path) == "scratch"

    def refuse_if_unreadable(self, place: Place) -> None:
        """The listener may make a name anywhere under /tmp, even where no rule would cover it."""
        if place.path.rpartition(b"/")[0] in self._above_hidden and not place.status():
            raise failure(errno.EACCES)

    def create(self, place: Place, flags: int, mode: int) -> int:
        """Makes a new entry and opens it. With O_DIRECTORY, it is a folder."""
        flags = flags & ~(os.O_CREAT | os.O_EXCL | os.O_TRUNC) | os.O_NOFOLLOW
        if fd := self._move_spare(place.path, flags):
            self._mark(place)
        elif flags & os.O_DIRECTORY:
            os.mkdir(real := self.link_to_temp(place), 0o700)
            fd = os.open(real, flags)
        else:
            fd = os.open(self.link_to_temp(place), flags | os.O_CREAT | os.O_EXCL, 0o600)
        os.fchmod(fd, mode & 0o7777)
        os.utime(fd)
        return fd

    @contextmanager
    def marking(self, place: Place) -> Iterator[None]:
        """If the block succeeds, the entry that it has put there is the session's."""
        yield
        self._mark(place)

    def link_to_temp(self, place: Place) -> bytes:
        """With no spare, the entry is a link to a new name in the temp folder, which it returns."""
        os.symlink(real := b"%s/.tmp-%s" % (self._temp, os.urandom(6).hex().encode()), place.path)
        self._mark(place)
        return real

    def _mark(self, place: Place) -> None:
        os.makedirs(self._state + _MARKS, exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(mark := self._state + _MARKS + place.name)
        os.symlink(_identity(place.name), mark)

    def _move_spare(self, path: bytes, flags: int) -> int | None:
        is_folder = bool(flags & os.O_DIRECTORY)
        for spare in [each for each in self._spares if each.endswith(b"/") == is_folder]:
            self._spares.remove(spare)
            # Another supervisor may have taken it, or it may be on another disk.
            with suppress(OSError), ExitStack() as on_failure:
                on_failure.callback(os.close, fd := os.open(spare, flags))
                linux.call("renameat2", AT_FDCWD, spare, AT_FDCWD, path, _RENAME_NOREPLACE)
                on_failure.pop_all()
                return fd
        return None


def is_free_or_own(name: bytes, state: bytes) -> bool:
    identity = _identity(name)
    return not identity or identity == _marked(name, state)


def made_by(state: bytes) -> list[bytes]:
    """The entries of /tmp that the session with this state folder has made."""
    with suppress(OSError):
        names = os.listdir(state + _MARKS)
        return [_TMP + name for name in names if _identity(name) == _marked(name, state)]
    return []


def _identity(name: bytes) -> bytes:
    """Tells the entry from one that the user later makes under its name. Empty if there is none."""
    with suppress(FileNotFoundError):
        inode = os.lstat(path := _TMP + name).st_ino
        return b"%d-%s" % (inode, linux.birth_time(path).hex().encode())
    return b""


def _marked(name: bytes, state: bytes) -> bytes:
    with suppress(OSError):
        return os.readlink(state + _MARKS + name)
    return b""

"""What each call that changes a file goes through: finding its path, the policy, and the journal.

A refusal is EROFS, "Read-only file system", whichever back end is in use. Where the call would
have failed anyway, the command gets that error instead, since `mkdir -p` and `rm -f` rely on it.
"""

import errno
from collections import deque
from contextlib import AbstractContextManager, nullcontext

from triode.actors.supervisor.linux import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_SYMLINK_NOFOLLOW,
)
from triode.actors.supervisor.messages import Confinement
from triode.actors.supervisor.paths import Place, Resolver
from triode.actors.supervisor.policy import (
    PLAIN_ZONES,
    WritePolicy,
    Zone,
)
from triode.actors.supervisor.rebases import Rebases
from triode.actors.supervisor.shared_tmp import SharedTmpPolicy
from triode.actors.supervisor.syscall import Syscall, as_int, failure
from triode.actors.supervisor.tracker import Action, WriteTracker
from triode.actors.supervisor.umasks import Umasks

_MAX_REFUSED = 16
NOT_RECORDED = nullcontext()


class Writes:
    """The checks and the state that one listener's handlers share."""

    def __init__(self, confinement: Confinement, policy: WritePolicy, resolver: Resolver) -> None:
        self._policy = policy
        self._resolver = resolver
        self.tmp = policy if isinstance(policy, SharedTmpPolicy) else None
        self.tracker: WriteTracker | None = None
        self.umasks = Umasks()
        self.rebases = Rebases(confinement.state)
        self.refused: deque[bytes] = deque(maxlen=_MAX_REFUSED)  # The command's latest paths.

    def place(self, call: Syscall, fd: int, path: int, follow: bool) -> Place:
        return self._resolver.place(call.thread, fd, call.read_path(path), follow)

    def existing(self, call: Syscall, fd: int, path: int | None, flags: int) -> Place:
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

    def require(
        self, place: Place, *, new: bool = False, also: tuple[Zone, ...] = (), movable: bool = False
    ) -> Zone:
        """Raises unless the path may be changed. `movable` is for a rename or a link."""
        zone = self._policy.zone(place.path)
        allowed = zone in PLAIN_ZONES or zone in also
        if not allowed or (movable and self._policy.holds_read_only(place.path)):
            raise self.refusal(place, must_exist=not new, must_be_new=new)
        return zone

    def refusal(
        self, place: Place, *, must_exist: bool = False, must_be_new: object = False
    ) -> OSError:
        exists = place.status()
        if must_be_new if exists else must_exist:
            return failure(errno.EEXIST if exists else errno.ENOENT)
        self.refused.append(place.path)
        return failure(errno.EROFS)

    def recording(
        self, action: Action, place: Place, zone: Zone, source: Place | None = None
    ) -> AbstractContextManager[None]:
        if zone == "git":
            self.rebases.before_change(place)
        if source and self._policy.zone(source.path) == "git":
            self.rebases.before_change(source)
        if self.tmp and action != "remove":
            self.tmp.refuse_if_unreadable(place)
        if self.tmp and action in ("create", "link", "rename") and self.tmp.is_entry(place):
            return self.tmp.marking(place)
        if self.tracker is None or zone in ("scratch", "read-only"):
            return NOT_RECORDED
        return self.tracker.recording(action, place, source)

    def creating(
        self, call: Syscall, place: Place, also: tuple[Zone, ...] = ()
    ) -> AbstractContextManager[None]:
        """Raises unless the command may make this file. The block then makes it."""
        zone = self.require(place, new=True, also=also)
        self.umasks.adopt(call)
        return self.recording("create", place, "project" if zone == "read-only" else zone)

"""Opens the files that a command may read, though Landlock has no rule for them.

Landlock hides a file by having a rule for each of its neighbours, so a neighbour that is made later
has none. Nor can it show a settings file without its credentials. A sandbox that needs either sends
reads to the listener too. Any other read is left to the kernel, where Landlock still judges it.
"""

import os
import stat
from contextlib import suppress

from triode.actors.supervisor.messages import Confinement
from triode.actors.supervisor.paths import Place, Resolver
from triode.actors.supervisor.policy import WritePolicy
from triode.actors.supervisor.syscall import Syscall

_DELETED = b" (deleted)"  # The kernel adds this to the path of an open file that has no name.


class Reads:
    """Decides which reads one listener makes itself."""

    def __init__(self, confinement: Confinement, policy: WritePolicy, resolver: Resolver) -> None:
        self._policy = policy
        self._resolver = resolver
        self._folders = tuple(folder + b"/" for folder in confinement.read_by_listener)
        self._copies = confinement.copies
        self._copied_names = tuple(map(os.path.basename, self._copies))

    def open(self, call: Syscall, fd: int, path: int, flags: int) -> int | None:
        """A descriptor for the command, or None if the kernel is to make the call."""
        if flags & os.O_DIRECTORY:
            return None
        with suppress(OSError):  # The kernel then gives the right error.
            text = call.read_path(path)
            if not (self._folders or text.endswith(self._copied_names)):
                return None
            place = self._resolver.place(call.thread, fd, text, not flags & os.O_NOFOLLOW)
            flags |= os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY
            if copy := self._copies.get(place.path):
                return os.open(copy, flags)
            is_ours = place.path.startswith(self._folders) and not self.may_be_hidden(place)
            if is_ours and stat.S_ISREG(place.existing().st_mode):
                return os.open(place.name + place.slash, flags, dir_fd=place.folder)
        return None

    def may_be_hidden(self, place: Place) -> bool:
        """Whether the listener must not open it, since only the commands' rules would hide it."""
        path = place.path if place.name else place.path.removesuffix(_DELETED)
        return path.startswith(self._folders) and self._policy.is_read_only(path)

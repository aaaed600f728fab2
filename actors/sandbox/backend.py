"""The interface of a sandbox back end, and what the back ends share.

A back end turns permissions into a `Confinement`, which any number of supervisors can then enter.
"""

import os
import socket
import stat
from collections.abc import Awaitable, Callable, Hashable, Iterable
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from triode.actors.sandbox.caches import Caches
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.forwarding import OwnNetwork
from triode.actors.sandbox.permissions import write_rules
from triode.actors.sandbox.supervisor import Invocation
from triode.actors.supervisor.linux import AT_FDCWD, open_folder_without_links
from triode.actors.supervisor.messages import Confinement
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import Region
from triode.pipeline.sandbox.seccomp import Filter

STARTS = "The sandbox starts"


class Layout(Struct, frozen=True):
    """A confinement, with the descriptors that go with it."""

    confinement: Confinement = Confinement()
    fds: tuple[int, ...] = ()
    borrowed: tuple[int, ...] = ()  # Those of them that the back end closes.

    def close(self) -> None:
        for fd in {*self.fds} - {*self.borrowed}:
            os.close(fd)


class Backend(Protocol):
    """A back end, set up for one session."""

    # The proxy listens here. Commands can reach this socket, and no other outside the sandbox.
    proxy_socket: socket.socket
    is_watched: bool  # Whether triode has to look for a command's servers. See watching.py.

    @property
    def own_network(self) -> OwnNetwork | None:
        """None if commands share the machine's."""

    def stamp(self, permissions: Permissions, regions: tuple[Region, ...]) -> Hashable:
        """A layout is used again for as long as its permissions, its regions and this are equal."""

    async def build(self, permissions: Permissions) -> Layout: ...

    def wrap(self, invocation: Invocation, permissions: Permissions) -> Invocation:
        """For a back end that confines each command by itself."""

    def close(self) -> None: ...


OpenBackend = Callable[[SessionFolder, Caches], Awaitable[Backend]]


class Check(Struct, frozen=True):
    """One promise, as tested. A back end that fails a `required` one is not used."""

    promise: str
    required: bool
    failure: str = ""


def confinement_for(
    permissions: Permissions,
    folder: SessionFolder,
    seccomp: Filter,
    more_scratch: Iterable[Path] = (),
) -> Confinement:
    """What the listener needs to know. `more_scratch` is writable, like the temp folder."""
    rules, alias = write_rules(permissions, more_scratch), permissions.alias
    if permissions.in_image:  # What the machine hides says nothing about the image's own files.
        paths = (Path(os.fsdecode(path)) for path in rules.read_only)
        rules = rules._replace(
            read_only=tuple(map(bytes, filterfalse(permissions.is_in_image, paths))),
            home=b"" if permissions.is_in_image(permissions.user_home) else rules.home,
        )
    return rules._replace(
        in_image=permissions.in_image,
        alias=(bytes(alias.shown), bytes(alias.real)) if alias else (),
        filter=seccomp.program,
        calls=seccomp.listened,
        temp=os.fsencode(permissions.temp),
        state=os.fsencode(folder.state),
        open_network=permissions.open_network,
        sockets=tuple(granted_sockets(permissions).values()),
    )


def granted_sockets(permissions: Permissions) -> dict[Path, tuple[int, int]]:
    """Those that exist now, each with its device and inode. A server that restarts gets others."""
    found = {}
    for path in filterfalse(permissions.is_sealed, permissions.sockets):
        # A command may have put a link to another of the machine's sockets in its place.
        if (folder := open_folder_without_links(AT_FDCWD, os.fsencode(path.parent))) < 0:
            continue
        with suppress(OSError):
            status = os.lstat(path.name, dir_fd=folder)
            if stat.S_ISSOCK(status.st_mode) and status.st_nlink == 1:
                found[path] = status.st_dev, status.st_ino
        os.close(folder)
    return found

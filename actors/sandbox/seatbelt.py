"""The macOS back end, which runs each command under `sandbox-exec`."""

import os
import shutil
import socket
from contextlib import suppress

from msgspec.structs import replace

from triode.actors.sandbox.backend import Layout
from triode.actors.sandbox.caches import Caches
from triode.actors.sandbox.folder import SessionFolder, apple_folders
from triode.actors.sandbox.home import spelled_out
from triode.actors.sandbox.supervisor import Invocation
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import Region
from triode.pipeline.sandbox.seatbelt import seatbelt_arguments

SANDBOX_EXEC = "/usr/bin/sandbox-exec"
LIMITS = (
    "This back end has not yet been run on a Mac.",
    "Commands reach their own TCP servers only through the proxy, unless `localhost` is allowed.",
    "A server that listens on more than loopback is stopped, but only once triode has seen it.",
    "Only $TMPDIR can have a command's own unix sockets, and /tmp is not writable.",
    "A process that leaves its process group may outlive its command, still confined.",
)


class Seatbelt:
    """The `Backend` for macOS."""

    own_network = None
    is_watched = True

    def __init__(self, folder: SessionFolder, caches: Caches) -> None:
        self._caches = caches
        self._apple_folders = apple_folders(folder.path)
        if not self._apple_folders:
            raise TriodeError("macOS gives this user no temp folder")
        for own in self._apple_folders:
            own.mkdir(mode=0o700, exist_ok=True)
            # xcrun takes seconds without its cache. The user's own must not be written, since it
            # says which program /usr/bin/git runs.
            with suppress(OSError):
                shutil.copyfile(own.parent / "xcrun_db", own / "xcrun_db")
        self.proxy_socket = socket.socket()
        self.proxy_socket.bind(("127.0.0.1", 0))

    @classmethod
    async def open(cls, folder: SessionFolder, caches: Caches) -> "Seatbelt":
        return cls(folder, caches)

    def stamp(self, permissions: Permissions, regions: tuple[Region, ...]) -> None:
        pass

    async def build(self, permissions: Permissions) -> Layout:
        return Layout()

    def wrap(self, invocation: Invocation, permissions: Permissions) -> Invocation:
        port = self.proxy_socket.getsockname()[1]
        terminal = os.ttyname(invocation.fds[1]) if invocation.tty else None
        permissions = spelled_out(self._caches.writable_in(permissions), hide_home=False)
        permissions = replace(permissions, writable=(*permissions.writable, *self._apple_folders))
        profile = seatbelt_arguments(permissions, port, invocation.network.reserved, terminal)
        # mktemp, xcrun, clang, Java and Foundation ignore TMPDIR, and ask the system for a folder.
        moved = {"DIRHELPER_USER_DIR_SUFFIX": self._apple_folders[0].name}
        return replace(
            invocation, argv=[SANDBOX_EXEC, *profile, *invocation.argv], env=invocation.env | moved
        )

    def close(self) -> None:
        self.proxy_socket.close()

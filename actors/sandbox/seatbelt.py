"""The macOS back end, which runs each command under `sandbox-exec`."""

import os
import socket

from msgspec.structs import replace

from triode.actors.sandbox.backend import Layout
from triode.actors.sandbox.caches import Caches
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.home import spelled_out
from triode.actors.sandbox.supervisor import Invocation
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import Region
from triode.pipeline.sandbox.seatbelt import seatbelt_arguments

SANDBOX_EXEC = "/usr/bin/sandbox-exec"
LIMITS = (
    "This back end has not yet been run on a Mac.",
    "No loopback servers, and unix sockets only in $TMPDIR.",
    "A process that leaves its process group is not stopped with its command.",
)


class Seatbelt:
    """The `Backend` for macOS."""

    own_network = None

    def __init__(self, caches: Caches) -> None:
        self._caches = caches
        self.proxy_socket = socket.socket()
        self.proxy_socket.bind(("127.0.0.1", 0))

    @classmethod
    async def open(cls, folder: SessionFolder, caches: Caches) -> "Seatbelt":
        return cls(caches)

    def stamp(self, permissions: Permissions, regions: tuple[Region, ...]) -> None:
        pass

    async def build(self, permissions: Permissions) -> Layout:
        return Layout()

    def wrap(self, invocation: Invocation, permissions: Permissions) -> Invocation:
        port = self.proxy_socket.getsockname()[1]
        terminal = os.ttyname(invocation.fds[1]) if invocation.tty else None
        permissions = spelled_out(self._caches.writable_in(permissions), hide_home=False)
        argv = [SANDBOX_EXEC, *seatbelt_arguments(permissions, port, terminal), *invocation.argv]
        return replace(invocation, argv=argv)

    def close(self) -> None:
        self.proxy_socket.close()

"""The macOS back end, which runs each command under `sandbox-exec`."""

import os
import socket

from msgspec.structs import replace

from triode.actors.sandbox.backend import Invocation, ProcessTree, redirected_caches
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.supervisor import SupervisorHost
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

    nests_read_only = True

    def __init__(self, supervisor_host: SupervisorHost, variables: dict[str, str]) -> None:
        self.variables = variables
        self.listener: socket.socket | None = socket.socket()
        self._supervisor_host = supervisor_host

    @classmethod
    async def open(
        cls, supervisor_host: SupervisorHost, folder: SessionFolder, env: dict[str, str]
    ) -> "Seatbelt":
        return cls(supervisor_host, redirected_caches(env, folder.temp))

    async def start(
        self, invocation: Invocation, permissions: Permissions, regions: tuple[Region, ...]
    ) -> ProcessTree:
        port = self.listener.getsockname()[1] if self.listener else None
        terminal = os.ttyname(invocation.output) if invocation.tty else None
        argv = [SANDBOX_EXEC, *seatbelt_arguments(permissions, port, terminal), *invocation.argv]
        return await self._supervisor_host.start(replace(invocation, argv=argv))

    def close(self) -> None:
        if self.listener:
            self.listener.close()

"""What every back end does: start a program under a supervisor, which reports on it.

The supervisor writes lines to a socket: `started`; `exit STATUS` when the program ends; and
`alone` once no other process is left. Any other line is a complaint.
"""

import socket
from pathlib import Path
from signal import Signals
from typing import Protocol

import trio
from msgspec import Struct

from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import Region


class Invocation(Struct, frozen=True, kw_only=True):
    argv: list[str]
    env: dict[str, str]
    cwd: Path
    stdin: int
    output: int
    # Descriptors that the program finds under the same numbers.
    passed: tuple[int, ...]
    tty: bool
    umask: int | None = None  # By default, this process's.
    # For standard error, if not `output`. Only the keeper heeds it.
    errors: int | None = None


class ProcessTree(Protocol):
    """A supervisor and all the processes below it."""

    report: trio.SocketStream

    async def signal(self, number: Signals) -> None:
        """SIGINT goes to the program's group, SIGTERM and SIGKILL to the whole tree."""

    async def aclose(self) -> None:
        """Free the supervisor."""


class Backend(Protocol):
    """A back end, set up for one session."""

    # Whether a path can stay read-only inside a writable one.
    nests: bool
    variables: dict[str, str]
    # Where the proxy listens, if commands can be let through to it alone.
    listener: socket.socket | None

    async def start(
        self, invocation: Invocation, permissions: Permissions, regions: tuple[Region, ...]
    ) -> ProcessTree: ...

    def close(self) -> None: ...


def stream_pair() -> tuple[trio.SocketStream, socket.socket]:
    """Our end, and the end to give away."""
    ours, theirs = socket.socketpair()
    return trio.SocketStream(trio.socket.from_stdlib_socket(ours)), theirs

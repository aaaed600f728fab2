"""The interface of a sandbox back end, and what the back ends share.

A back end starts a program under a supervisor process. The supervisor reports in lines on a socket:
`started`; `exit STATUS` when the program ends; and `alone` once no other process is left. Any other
line is an error message.

Tools expect to write their caches, but a command must not poison the user's own. So each cache gets
a copy-on-write overlay where the back end has those, or else moves to the session's temp folder.
"""

import socket
from collections.abc import Collection, Mapping
from pathlib import Path
from signal import Signals
from typing import Protocol

import trio
from msgspec import Struct

from triode.actors.system.files import resolved
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import Region

# Each variable that moves a cache, with the cache's usual place in the home folder.
_MOVABLE = {"XDG_CACHE_HOME": ".cache", "npm_config_cache": ".npm"}
# These are never moved: an offline build needs what they hold.
_STORES = (".cargo/registry", ".cargo/git", "go/pkg/mod", ".m2/repository", ".gradle")


class Invocation(Struct, frozen=True, kw_only=True):
    """A program to start, with all that it inherits."""

    argv: list[str]
    env: dict[str, str]
    cwd: Path
    stdin: int
    output: int
    # Descriptors that the program finds under the same numbers.
    passed: tuple[int, ...]
    tty: bool
    umask: int | None = None  # By default, this process's.
    # For standard error, if not `output`. Only `SupervisorHost` supports it.
    errors: int | None = None


class ProcessTree(Protocol):
    """A supervisor and all the processes below it."""

    report: trio.SocketStream

    async def signal(self, number: Signals) -> None:
        """SIGINT goes to the program's group, SIGTERM and SIGKILL to the whole tree."""

    async def aclose(self) -> None:
        """End the supervisor, and close the report."""


class Backend(Protocol):
    """A back end, set up for one session."""

    # Whether a path can stay read-only inside a writable one.
    nests_read_only: bool
    # Added to the environment of each command.
    variables: dict[str, str]
    # Where the proxy listens, if commands can be let through to it alone.
    listener: socket.socket | None

    async def start(
        self, invocation: Invocation, permissions: Permissions, regions: tuple[Region, ...]
    ) -> ProcessTree: ...

    def close(self) -> None: ...


def stream_pair() -> tuple[trio.SocketStream, socket.socket]:
    """A connected pair of sockets: our end, and the end for a child process."""
    ours, theirs = socket.socketpair()
    return trio.SocketStream(trio.socket.from_stdlib_socket(ours)), theirs


def existing_caches(env: Mapping[str, str]) -> list[Path]:
    home = Path(env.get("HOME") or "/")
    caches = [*_movable(env).values(), *(home / store for store in _STORES)]
    return list(dict.fromkeys(resolved(cache) for cache in caches if cache.is_dir()))


def redirected_caches(
    env: Mapping[str, str], temp: Path, overlaid: Collection[Path] = ()
) -> dict[str, str]:
    """Variables that send each cache that has no overlay to the temp folder."""
    moved = (name for name, cache in _movable(env).items() if cache not in overlaid)
    return {name: str(temp / _MOVABLE[name]) for name in moved}


def _movable(env: Mapping[str, str]) -> dict[str, Path]:
    home = Path(env.get("HOME") or "/")
    return {name: resolved(home / (env.get(name) or usual)) for name, usual in _MOVABLE.items()}

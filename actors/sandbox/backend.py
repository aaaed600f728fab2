"""The interface of a sandbox back end, and what the back ends share.

A back end turns permissions into a `Confinement`, which any number of supervisors can then enter.

Tools expect to write their caches, but a command must not poison the user's own. So each cache gets
a copy-on-write overlay where the back end has those, or else moves to the session's temp folder.
"""

import os
import socket
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.permissions import write_rules
from triode.actors.sandbox.supervisor import Invocation
from triode.actors.supervisor.messages import Confinement
from triode.actors.system.files import resolved
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import Region
from triode.pipeline.sandbox.seccomp import Filter

STARTS = "The sandbox starts"

# Each variable that moves a cache, with the cache's usual place in the home folder.
_MOVABLE = {"XDG_CACHE_HOME": ".cache", "npm_config_cache": ".npm"}
# These are never moved: an offline build needs what they hold.
_STORES = (".cargo/registry", ".cargo/git", "go/pkg/mod", ".m2/repository", ".gradle")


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

    # Added to the environment of each command.
    variables: dict[str, str]
    # The proxy listens here. Commands can reach this socket, and no other outside the sandbox.
    proxy_socket: socket.socket

    def stamp(self, regions: tuple[Region, ...]) -> Hashable:
        """A layout is used again for as long as its permissions, its regions and this are equal."""

    async def build(self, permissions: Permissions, regions: tuple[Region, ...]) -> Layout: ...

    def wrap(self, invocation: Invocation, permissions: Permissions) -> Invocation:
        """For a back end that confines each command by itself."""

    def close(self) -> None: ...


# It gets the session's folder and the caller's variables.
OpenBackend = Callable[[SessionFolder, dict[str, str]], Awaitable[Backend]]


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
    return write_rules(permissions, more_scratch)._replace(
        filter=seccomp.program,
        calls=seccomp.listened,
        temp=os.fsencode(permissions.temp),
        state=os.fsencode(folder.state),
        open_network=permissions.open_network,
    )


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

"""The Windows back end, which starts each command with a restricted token.

pipeline/sandbox/acl.py explains how that confines it. It does not restrict the network.
"""

import logging
import os
import socket
import sys
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import trio
from msgspec.structs import replace

assert sys.platform == "win32"

from triode.actors.sandbox.acls_on_windows import Acls
from triode.actors.sandbox.backend import Layout
from triode.actors.sandbox.caches import Caches
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.supervisor import Invocation
from triode.actors.system.interpreter import python_command
from triode.actors.windows import launcher
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.acl import Rule, rules_for, sids_in
from triode.pipeline.sandbox.mounts import Region

LIMITS = (
    "This back end has not yet been run on Windows.",
    "The network is not blocked. Only programs that use the proxy are asked about.",
    "A protected path that does not exist yet can be created.",
    "Credential files are hidden, but the rest of your profile is readable.",
    "During a session, programs in its writable folders start with low integrity, also for you.",
)

_log = logging.getLogger(__name__)
_rules_for = lru_cache(maxsize=8)(rules_for)


class RestrictedToken:
    """The `Backend` for Windows."""

    own_network = None
    is_watched = False

    def __init__(self, acls: Acls, caches: Caches) -> None:
        self._acls = acls
        self._caches = caches
        self.proxy_socket = socket.socket()
        self.proxy_socket.bind(("127.0.0.1", 0))

    @classmethod
    async def open(cls, home: Path, folder: SessionFolder, caches: Caches) -> "RestrictedToken":
        return cls(await trio.to_thread.run_sync(Acls, home), caches)

    def stamp(self, permissions: Permissions, regions: tuple[Region, ...]) -> Hashable:
        """An entry stays with its file, so a file that is new or replaced needs another."""
        return tuple(_identity(rule.path) for rule in self._rules(permissions))

    async def build(self, permissions: Permissions) -> Layout:
        await trio.to_thread.run_sync(self._acls.apply, self._rules(permissions))
        return Layout()

    def wrap(self, invocation: Invocation, permissions: Permissions) -> Invocation:
        sids = sids_in(self._rules(permissions))
        return replace(
            invocation,
            argv=python_command(launcher.__name__, *invocation.argv),
            env=launcher.launch_variables(invocation.env, invocation.cwd, sids),
            cwd=Path(sys.base_prefix),
        )

    def close(self) -> None:
        """It is slow in a large workspace."""
        self.proxy_socket.close()
        try:
            _, failures = self._acls.close() or ([], [])
        except (OSError, TriodeError) as error:
            failures = [str(error)]
        for failure in failures:
            _log.warning("An ACL is left for `triode sandbox --remove-acls`: %s", failure)

    def _rules(self, permissions: Permissions) -> list[Rule]:
        return _rules_for(self._caches.writable_in(permissions))


def _identity(path: Path) -> int | None:
    with suppress(OSError):
        return os.lstat(path).st_ino
    return None

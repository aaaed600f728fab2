"""Keeps a session's supervisors between commands, so that each command only starts a shell.

A layout is the set of mounts or Landlock rules that confines a supervisor, and it is fixed for that
supervisor's life. It depends on the permissions and on the files that exist: a mount or a rule
stays with the file that it was put on, so replacing that file needs a new layout. Each command
therefore looks at the disk, and takes an idle supervisor only if its layout is still right.

Supervisors are kept only during a turn, so an idle session has no process.
"""

import sys
from collections.abc import Hashable
from contextlib import ExitStack, closing

import trio

from triode.actors.sandbox.backend import Backend, Layout
from triode.actors.sandbox.regions import regions_of
from triode.actors.sandbox.supervisor import Invocation, NotStarted, Supervisor, SupervisorHost
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import Region

_MAX_IDLE = 64  # For all sessions together. Each takes about 2 MB.
_MAX_LAYOUTS = 4  # For each session: its commands' own, and those of hooks and grants.

# What a layout was made from. None stands for no sandbox.
_Key = tuple[Permissions, tuple[Region, ...], Hashable] | None


class IdleSupervisors:
    """The idle supervisors of all sessions. Past the limit, the longest unused is closed."""

    def __init__(self) -> None:
        self._entries: list[tuple[object, _Key, Supervisor]] = []

    def take(self, owner: object, key: _Key) -> Supervisor | None:
        for place in reversed(range(len(self._entries))):
            if self._entries[place][0] is owner and self._entries[place][1] == key:
                return self._entries.pop(place)[2]
        return None

    def put(self, owner: object, key: _Key, supervisor: Supervisor) -> None:
        self._entries.append((owner, key, supervisor))
        if len(self._entries) > _MAX_IDLE:
            self._entries.pop(0)[2].close()

    def close(self, owner: object) -> None:
        for entry in self._entries:
            if entry[0] is owner:
                entry[2].close()
        self._entries = [entry for entry in self._entries if entry[0] is not owner]


class SupervisorPool:
    """One session's supervisors, and the layouts that they enter."""

    def __init__(self, host: SupervisorHost, idle: IdleSupervisors) -> None:
        self.backend: Backend | None = None  # Set before the first confined command.
        self.keeps_idle = False
        self._host = host
        self._idle = idle
        self._layouts: dict[_Key, Layout] = {}
        self._keys: dict[Supervisor, _Key] = {}  # For the supervisors that are running a command.
        self._creating = trio.Lock()

    async def prepare(self, permissions: Permissions) -> None:
        """Starts a supervisor for the first command, unless that command has come already."""
        key = self._key(permissions)
        async with self._creating:
            if self.keeps_idle and key not in self._layouts:
                self._keep(key, await self._create(key))

    async def start(self, invocation: Invocation, permissions: Permissions) -> Supervisor:
        """Starts a program. Give the supervisor to `release` once that has ended."""
        key = self._key(permissions)
        if permissions.confined and self.backend:
            invocation = self.backend.wrap(invocation, permissions)
        while True:
            if not (reused := self._idle.take(self, key)):
                async with self._creating:
                    reused = self._idle.take(self, key)  # `prepare` may just have made one.
                    supervisor = reused or await self._create(key)
            else:
                supervisor = reused
            with ExitStack() as on_failure:
                on_failure.enter_context(closing(supervisor))
                try:
                    await supervisor.start(invocation)
                except NotStarted as error:
                    if reused:  # It may have died while it was idle, or found itself changed.
                        continue
                    raise TriodeError(
                        f"The sandbox did not start: {error}. See `triode doctor`."
                    ) from None
                on_failure.pop_all()
            self._keys[supervisor] = key
            return supervisor

    def release(self, supervisor: Supervisor) -> None:
        self._keep(self._keys.pop(supervisor), supervisor)

    def close_idle(self) -> None:
        self.keeps_idle = False
        self._idle.close(self)
        while self._layouts:
            self._layouts.popitem()[1].close()

    def _keep(self, key: _Key, supervisor: Supervisor) -> None:
        if self.keeps_idle and supervisor.is_idle:
            self._idle.put(self, key, supervisor)
        else:
            supervisor.close()

    def _key(self, permissions: Permissions) -> _Key:
        if not permissions.confined:
            return None
        assert self.backend
        regions = () if sys.platform == "win32" else regions_of(permissions)  # Its stamp has them.
        return permissions, regions, self.backend.stamp(permissions, regions)

    async def _create(self, key: _Key) -> Supervisor:
        # The layout is out of `_layouts` while in use, so that `close_idle` cannot close it.
        layout = self._layouts.pop(key, None) or await self._build(key)
        try:
            return await self._host.new_supervisor(layout.confinement, layout.fds)
        finally:
            self._layouts[key] = layout
            while len(self._layouts) > _MAX_LAYOUTS * self.keeps_idle:
                self._layouts.pop(next(iter(self._layouts))).close()

    async def _build(self, key: _Key) -> Layout:
        return await self.backend.build(key[0]) if key and self.backend else Layout()

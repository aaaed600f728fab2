"""What a session lends to each of its turns."""

from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import trio
from msgspec import Struct

from triode.actors.compactor import ContextWindow
from triode.actors.config.secrets import Secrets
from triode.actors.extensions.mcp.servers import ServerPool, open_server_pool
from triode.actors.extensions.registry import Extensions
from triode.actors.patching.locks import PathLocks
from triode.actors.providers.model import ModelLink
from triode.actors.providers.shared import Providers, open_providers
from triode.actors.sandbox import Sandbox, Sandboxes, open_sandboxes
from triode.actors.tools.jobs import Jobs
from triode.actors.transcript_writer import Journal
from triode.actors.undo import UndoStores

if TYPE_CHECKING:
    from triode.actors.turn.turn import Parent


# MERGED actors/services: What all the sessions of one app server share.
class Services(Struct, frozen=True):
    providers: Providers
    sandboxes: Sandboxes
    undo: UndoStores
    mcp: ServerPool
    path_locks: PathLocks


@asynccontextmanager
async def open_services() -> AsyncIterator[Services]:
    async with (
        open_providers() as providers,
        open_sandboxes() as sandboxes,
        open_server_pool(sandboxes.supervisor_host) as mcp,
    ):
        yield Services(providers, sandboxes, UndoStores(), mcp, PathLocks())


# MERGED actors/turn/surroundings: What a session lends to each of its turns.
class SessionResources(Struct, frozen=True):
    services: Services
    journal: Journal
    link: ModelLink
    sandbox: Sandbox
    processes: Jobs
    room: ContextWindow
    extensions: Extensions
    secrets: Secrets
    transcript: Path | None  # None if the thread is ephemeral.
    parent: "Parent | None"
    stop: trio.CancelScope  # Cancelled when the session is asked to close.
    # What the user accepted for the rest of the session.
    approved: set[Hashable] = set()
    warned: set[str] = set()

    async def warn_once(self, *warnings: str) -> None:
        warned = self.parent.root.around.warned if self.parent else self.warned
        fresh = [warning for warning in warnings if warning not in warned]
        warned.update(fresh)
        await self.journal.warn(*fresh)

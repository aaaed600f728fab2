"""What a session lends to each of its turns."""

from collections.abc import Hashable
from pathlib import Path

import trio
from msgspec import Struct

from triode.actors.extensions.active import Extensions
from triode.actors.journal import Journal
from triode.actors.processes import Processes
from triode.actors.providers.link import ModelLink
from triode.actors.sandbox import Cage
from triode.actors.secrets import Secrets
from triode.actors.services import Services
from triode.actors.turn.parent import Parent
from triode.actors.turn.room import Room


class Surroundings(Struct, frozen=True):
    services: Services
    journal: Journal
    link: ModelLink
    cage: Cage
    processes: Processes
    room: Room
    extensions: Extensions
    secrets: Secrets
    transcript: Path | None  # None if the thread is ephemeral.
    parent: Parent | None
    stop: trio.CancelScope  # Cancelled when the session is asked to close.
    # What the user accepted for the rest of the session.
    approved: set[Hashable] = set()
    warned: set[str] = set()

    async def warn_once(self, *warnings: str) -> None:
        warned = self.parent.root.around.warned if self.parent else self.warned
        fresh = [warning for warning in warnings if warning not in warned]
        warned.update(fresh)
        await self.journal.warn(*fresh)

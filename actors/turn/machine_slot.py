"""A session's place for the other machine that its thread may run on."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import trio

from triode.actors.config.secrets import Secrets
from triode.actors.transcript_writer import Journal
from triode.pipeline.config.environments import is_over_ssh
from triode.pipeline.config.settings import Settings

if TYPE_CHECKING:
    from triode.actors.ssh.machine import Machine


class MachineSlot:
    """It creates the `Machine` when settings first name one, so other threads import nothing."""

    def __init__(self, journal: Journal, secrets: Secrets, nursery: trio.Nursery) -> None:
        self.in_use: Machine | None = None  # Set if the applied settings name one.
        self._journal = journal
        self._secrets = secrets
        self._nursery = nursery
        self._machine: Machine | None = None

    def machine(self) -> "Machine":
        from triode.actors.ssh.machine import Machine

        self._machine = self._machine or Machine(self._journal, self._secrets, self._nursery)
        return self._machine

    def for_settings(self, settings: Settings) -> "Machine | None":
        return self.machine() if is_over_ssh(settings.config) else None


@asynccontextmanager
async def open_machine_slot(journal: Journal, secrets: Secrets) -> AsyncIterator[MachineSlot]:
    async with trio.open_nursery() as nursery:
        yield MachineSlot(journal, secrets, nursery)
        nursery.cancel_scope.cancel()

"""The page of batches, with the progress of each and a link to its report."""

import time
from contextlib import suppress

import trio
from markupsafe import Markup

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.batches import BatchList
from triode.ui.app.tab import Page, macros

_REFRESH_SECONDS = 1


class BatchesPage(Page):
    title = "Batches"

    async def load(self) -> None:
        self._batches = (await self.app.client.call(BatchList())).data

    async def run(self) -> None:
        while True:
            await trio.sleep(_REFRESH_SECONDS)
            with suppress(TriodeError):  # The window already says that the daemon has gone.
                await self.load()
            self.tab.redraw()

    def render(self) -> Markup:
        batches = sorted(self._batches, key=lambda batch: not batch.running)
        return Markup(macros("batches").batches(self.tab, batches, time.time()))

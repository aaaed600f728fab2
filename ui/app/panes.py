"""The small panes beside a thread: its sub-agents, a diff that a command shows, and help."""

from contextlib import suppress

import trio
from markupsafe import Markup
from msgspec.structs import replace

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import extensions, items
from triode.pipeline.protocol.extensions import AgentItems, AgentSummary
from triode.pipeline.protocol.requests import JobsList, JobTerminate
from triode.ui.app.cells import CellList
from triode.ui.app.tab import FRAME, Pane, macros
from triode.ui.chat import notes
from triode.ui.html.items import file_html, output_html

_LIST_SECONDS = 1


class AgentsPane(Pane):
    """The tree of sub-agents, and with `agent=PATH` the work of one as it happens."""

    async def load(self) -> None:
        self.agents: tuple[AgentSummary, ...] = ()
        self.work: AgentItems | None = None
        self._completed: list[items.ThreadItem] = []
        self._cells = CellList(self.tab, "agent")
        await self._list()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            if path := self.address.query.get("agent"):
                nursery.start_soon(self._watch, extensions.AgentRead(self.thread.id, path))
            while True:
                await trio.sleep(_LIST_SECONDS)
                with suppress(TriodeError):
                    await self._list()

    def render(self) -> Markup:
        cells = Markup()
        if work := self.work:
            cells = self._cells.render(
                self._completed, work.running, work.cwd or self.thread.chat.cwd
            )
        return Markup(macros("panes").agents(self.tab, self, notes, cells))

    async def steer(self, path: str, fields: dict[str, str]) -> None:
        text = (items.TextInput(fields["text"]),)
        await self.app.client.call(extensions.AgentSteer(self.thread.id, path, text))

    async def stop(self, path: str) -> None:
        await self.app.client.call(extensions.AgentInterrupt(self.thread.id, path))

    async def _list(self) -> None:
        listed = (await self.app.client.call(extensions.AgentsList(self.thread.id))).data
        if listed != self.agents:
            self.agents = listed
            self.tab.redraw()

    async def _watch(self, request: extensions.AgentRead) -> None:
        while True:
            self.work = await self.app.client.call(request)
            self._completed += self.work.completed
            self.tab.redraw()
            request = replace(request, skip=len(self._completed), revision=self.work.revision)
            await trio.sleep(2 * FRAME)


class JobsPane(Pane):
    """The thread's background jobs, each with its servers and the end of its output."""

    async def load(self) -> None:
        self._jobs = (await self.app.client.call(JobsList(self.thread.id))).data

    async def run(self) -> None:
        while True:
            await trio.sleep(_LIST_SECONDS)
            with suppress(TriodeError):
                await self.load()
            self.tab.redraw()

    def render(self) -> Markup:
        return Markup(macros("panes").jobs(self.tab, self, self._jobs, output_html))

    async def stop(self, process_id: str) -> None:
        await self.app.client.call(JobTerminate(self.thread.id, process_id))
        await self.load()


class DiffPane(Pane):
    """What a command such as `/worktree diff` shows."""

    async def load(self) -> None:
        if not self.thread.shown_diff:
            raise TriodeError("Run the command again to see its diff.")
        title, diff = self.thread.shown_diff
        self._html = Markup(macros("panes").diff(title, [*map(file_html, diff.files)]))

    def render(self) -> Markup:
        return self._html


class HelpPane(Pane):
    def render(self) -> Markup:
        return Markup(macros("panes").help(self.thread.commands))

"""A sub-agent's items, for a user who watches it work."""

from collections.abc import Iterable

import trio
from msgspec.structs import replace

from triode.pipeline.protocol import items, notifications
from triode.pipeline.protocol.extensions import AgentItems, AgentSummary

_LIVE_CHARACTERS = 8000
_LONGEST_WAIT = 10


class ItemLog:
    """Completed items are kept only once somebody has asked, since the transcript has them."""

    def __init__(self) -> None:
        self.is_loaded = False
        self._completed: dict[str, items.ThreadItem] = {}
        self._open: dict[str, items.ThreadItem] = {}
        self._revision = 0
        self.cwd: str | None = None
        self._changed = trio.Event()

    def load(self, stored: Iterable[items.ThreadItem]) -> None:
        self._completed, self.is_loaded = {item.id: item for item in stored}, True

    def follow(self, event: object) -> None:
        match event:
            case notifications.ItemStarted(item=item):
                self._open[item.id] = item
            case notifications.ItemCompleted(item=item):
                self._open.pop(item.id, None)
                if self.is_loaded:
                    self._completed[item.id] = item
            case notifications.Delta(item_id=key) if key in self._open:
                self._open[key] = _extended(self._open[key], event.delta)
            case _:
                return
        self.note_change()

    def note_change(self) -> None:
        self._revision += 1
        self._changed.set()
        self._changed = trio.Event()

    async def wait_for_change(self, revision: int | None) -> None:
        """The wait is bounded, because nothing says that the client has stopped watching."""
        if revision == self._revision:
            with trio.move_on_after(_LONGEST_WAIT):
                await self._changed.wait()

    def read(self, agent: AgentSummary, skip: int) -> AgentItems:
        completed = tuple(self._completed.values())[max(skip, 0) :]
        running = tuple(item for key, item in self._open.items() if key not in self._completed)
        return AgentItems(agent, completed, running, self._revision, self.cwd)


def _extended(item: items.ThreadItem, delta: str) -> items.ThreadItem:
    match item:
        case items.CommandExecution():
            output = (item.aggregated_output or "") + delta
            return replace(item, aggregated_output=output[-_LIVE_CHARACTERS:])
        case items.AgentMessage():
            return replace(item, text=(item.text + delta)[-_LIVE_CHARACTERS:])
    return item

"""Shows the user, in their own thread, what matters of a sub-agent's events."""

import time
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from triode.actors.question import Event, Question
from triode.actors.reply import Reply
from triode.actors.turn.parent import Parent
from triode.pipeline.agents.showing import activity, asked_by
from triode.pipeline.errors import tells_of_internal_error
from triode.pipeline.protocol import items, notifications, threads
from triode.pipeline.transcript.records import Sampled
from triode.pipeline.transcript.state import ThreadState

if TYPE_CHECKING:
    from triode.actors.extensions.agents.agent import SubAgent


class Relay:
    """Edits to the user's files are shown, and whatever a question is about."""

    def __init__(self, agent: "SubAgent", parent: Parent, state: ThreadState) -> None:
        self.outcome = Reply[threads.Turn]()
        self._agent = agent
        self._root = root = parent.root
        self._journal = root.journal
        self._in_users_files = parent.settings.launch.cwd == root.setup.settings.launch.cwd
        self._state = state
        self._counted = state.usage, state.cost or 0
        self._unshown: dict[str, items.ThreadItem] = {}  # Open items, by the agent's own ids.

    async def publish(self, events: list[Event]) -> None:
        for event in events:
            await self._relay(event)

    async def _relay(self, event: Event) -> None:
        match event:
            case notifications.ItemStarted(item=item):
                await self._started(item)
            case notifications.ItemCompleted(item=item):
                if self._unshown.pop(item.id, None) is None:
                    await self._journal.complete(self._renamed(item))
            case Question():
                await self._ask(event)
            case notifications.QuestionResolved():
                await self._journal.record(replace(event, thread_id=self._journal.thread_id))
            case notifications.TokenUsageUpdated():
                await self._count()
            case notifications.ThreadWarning(message=message):
                await self._journal.warn(f"{self._agent.path}: {message}")
            case notifications.TurnErrored(will_retry=True):
                await self._agent.announce(self._root, message=f"retrying: {event.error.message}")
            case notifications.TurnErrored() if tells_of_internal_error(event.error.message):
                await self._journal.warn(f"{self._agent.path}: {event.error.message}")
            case notifications.TurnCompleted(turn=turn):
                await self._count()
                self.outcome.send(turn)

    async def _started(self, item: items.ThreadItem) -> None:
        edits = isinstance(item, items.FileChange) and self._in_users_files
        if edits or (self._agent.in_view and isinstance(item, items.CommandExecution)):
            await self._journal.start(self._renamed(item))
            return
        self._unshown[item.id] = item
        if doing := activity(item):
            await self._agent.announce(self._root, message=doing)

    async def _ask(self, question: Question) -> None:
        """The reply slot stays the agent's, so the answer goes straight to it."""
        thread_id, turn_id = self._journal.ids
        request: Any = replace(question.request, thread_id=thread_id, turn_id=turn_id)
        if item_id := getattr(request, "item_id", None):
            request = replace(request, item_id=self._id(item_id))
            if item := self._unshown.pop(item_id, None):
                await self._journal.start(self._renamed(item))
        await self._journal.record(replace(question, request=asked_by(self._agent.path, request)))

    async def _count(self) -> None:
        """The user's thread pays for its sub-agents."""
        state, (usage, cost) = self._state, self._counted
        if state.usage == usage:
            return
        self._counted = state.usage, state.cost or 0
        more = state.usage - usage
        price = None if state.cost is None else state.cost - cost
        model = state.configured.values["model"] if state.configured else ""
        await self._journal.record(Sampled(time.time(), model, more, price, step=False))
        await self._root.report_usage()
        await self._agent.announce(self._root, tokens=state.usage.total)

    def _renamed(self, item: items.ThreadItem) -> items.ThreadItem:
        return replace(item, id=self._id(item.id))

    def _id(self, item_id: str) -> str:
        """Two models may well choose the same id for a call."""
        return f"{self._agent.path}:{item_id}"

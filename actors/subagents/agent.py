"""One sub-agent: the session that it runs as for each task, and what the user sees of that."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.storage.store import TranscriptFile
from triode.actors.subagents.archive import Archive
from triode.actors.subagents.log import ItemLog
from triode.actors.system.channels import Event, Question, Reply
from triode.actors.transcript_writer import Publish
from triode.actors.turn.inbox import PendingInput, read_input
from triode.actors.turn.loop import TurnTask
from triode.actors.turn.resources import Parent, RootTurn
from triode.actors.turn.turn import Turn
from triode.pipeline.errors import TriodeError, mentions_internal_error
from triode.pipeline.history import Message
from triode.pipeline.protocol import items, notifications, threads
from triode.pipeline.protocol.extensions import AgentUpdated
from triode.pipeline.subagents import StoredAgent, activity_line, attributed_to, steered_message
from triode.pipeline.transcript.records import UsageRecord
from triode.pipeline.transcript.state import ThreadState


class SubAgentSession(Struct, frozen=True, kw_only=True):
    """What it takes to run a sub-agent's session, for one turn."""

    parent: Parent
    state: ThreadState
    file: TranscriptFile | None
    task: TurnTask
    output_schema: dict[str, Any] | None
    started: Reply[Any]  # Answered once the turn has begun, or cannot.
    publish: Publish
    stop: trio.CancelScope


# actors/session.py supplies this, since it is the one module that wires a session.
RunSession = Callable[[SubAgentSession], Awaitable[None]]


class SubAgent:
    """One agent of a `Team`, running or idle. Cancelling `scope` interrupts its present task."""

    def __init__(self, stored: StoredAgent) -> None:
        self.summary = stored.summary
        self.role = stored.role
        self.path = stored.summary.path
        # If set, the user sees its commands as the thread's own, and does not see the agent.
        self.is_inline = False
        self.scope = trio.CancelScope()
        self.idle = trio.Event()
        self.idle.set()
        self.stopped_by_user = False
        self.error: threads.TurnError | None = None  # Of its last turn.
        self.log = ItemLog()
        self._unread = list(stored.unread)
        self._turn: Turn | None = None

    @property
    def stored(self) -> StoredAgent:
        return StoredAgent(self.summary, self.role, tuple(self._unread))

    @property
    def accepts_messages(self) -> bool:
        """Whether its present task will see a message that is delivered now."""
        is_ending = self.scope.cancel_called or (self._turn and not self._turn.inbox.open)
        return not (self.idle.is_set() or is_ending)

    def deliver(self, message: Message) -> None:
        if self._turn and self._turn.inbox.open:
            self._turn.inbox.put(PendingInput(message, needs_answer=True))
        else:
            self._unread.append(message)

    def release_calls(self) -> None:
        if self._turn:
            self._turn.inbox.release_calls()

    async def steer(self, inputs: Sequence[items.Input]) -> None:
        """The user's message takes the path of any steer, so hooks see it and it is shown."""
        turn = self._turn
        received = turn and await read_input(inputs, turn.config.cwd, None)
        if not (turn and received and turn.inbox.open):
            raise TriodeError(f"{self.path} is not running. Its parent can give it another task.")
        turn.inbox.put(PendingInput(received.message, received.typed, True, steers=True))
        turn.root.inbox.add_note(steered_message(self.path))
        await turn.journal.record(received)

    async def stop_for_user(self) -> None:
        if self.idle.is_set():
            raise TriodeError(f"{self.path} is not running.")
        self.stopped_by_user = True
        self.scope.cancel()
        await self.idle.wait()

    def begin_task(self, task: str) -> None:
        self.stopped_by_user = False
        self.summary = replace(self.summary, status="running", task=task, message="")
        self.scope, self.idle = trio.CancelScope(), trio.Event()

    def end_task(self) -> None:
        self._turn, self.is_inline = None, False
        self.idle.set()

    async def update(self, root: RootTurn, **changes: Any) -> None:
        """Changes its summary, and tells clients."""
        self.summary = replace(self.summary, **changes)
        self.log.note_change()
        if not self.is_inline:
            await root.journal.record(AgentUpdated(root.journal.thread_id, self.summary))

    async def run_turn(
        self, run: RunSession, archive: Archive, parent: Parent, schema: dict[str, Any] | None
    ) -> threads.Turn:
        """Takes one turn. Cancelled or not, it returns with the session closed and recorded."""
        stop, started = trio.CancelScope(), Reply[Any]()
        self.log.cwd = str(parent.settings.caller.cwd)
        with archive.opened(self.summary.thread_id) as (state, file):
            relay = Relay(self, parent, state)
            session = SubAgentSession(
                parent=parent,
                state=state,
                file=file,
                task=self._begin,
                output_schema=schema,
                started=started,
                publish=relay.publish,
                stop=stop,
            )

            async def host() -> None:
                with trio.CancelScope(shield=True):  # Only `stop` shuts a session down in order.
                    await run(session)

            async with trio.open_nursery() as nursery:
                nursery.start_soon(host)
                try:
                    await started.wait()
                    ended = await relay.outcome.wait()
                    self.error = ended.error
                    return ended
                finally:
                    stop.cancel()

    async def _begin(self, turn: Turn) -> None:
        self._turn = turn
        unread, self._unread = self._unread, []
        for message in unread:
            turn.inbox.put(PendingInput(message, needs_answer=True))


class Relay:
    """Passes a sub-agent's events on to the user's thread.

    Questions, warnings and usage all go through. Of its items, the user sees only edits to their
    own files and those that a question is about. The rest become a line of status.
    """

    def __init__(self, agent: SubAgent, parent: Parent, state: ThreadState) -> None:
        self.outcome = Reply[threads.Turn]()
        self._agent = agent
        self._root = root = parent.root
        self._journal = root.journal
        self._in_users_files = parent.settings.caller.cwd == root.config.cwd
        self._state = state
        self._recorded = state.usage, state.cost or 0
        self._unshown: dict[str, items.ThreadItem] = {}  # Open items, by the agent's own ids.

    async def publish(self, events: list[Event]) -> None:
        for event in events:
            self._agent.log.follow(event)
            await self._relay(event)

    async def _relay(self, event: Event) -> None:
        match event:
            case notifications.ItemStarted(item=item):
                await self._started(item)
            case notifications.ItemCompleted(item=item):
                if self._unshown.pop(item.id, None) is None:
                    await self._journal.complete(self._for_user(item))
            case Question():
                await self._ask(event)
            case notifications.QuestionResolved():
                await self._journal.record(replace(event, thread_id=self._journal.thread_id))
            case notifications.TokenUsageUpdated():
                await self._record_usage()
            case notifications.ThreadWarning(message=message):
                await self._journal.warn(f"{self._agent.path}: {message}")
            case notifications.TurnErrored(will_retry=True):
                await self._agent.update(self._root, message=f"retrying: {event.error.message}")
            case notifications.TurnErrored() if mentions_internal_error(event.error.message):
                await self._journal.warn(f"{self._agent.path}: {event.error.message}")
            case notifications.TurnCompleted(turn=turn):
                await self._record_usage()
                self.outcome.send(turn)

    async def _started(self, item: items.ThreadItem) -> None:
        edits = isinstance(item, items.FileChange) and self._in_users_files
        if edits or (self._agent.is_inline and isinstance(item, items.CommandExecution)):
            await self._journal.start(self._for_user(item))
            return
        self._unshown[item.id] = item
        if activity := activity_line(item):
            await self._agent.update(self._root, message=activity)

    async def _ask(self, question: Question) -> None:
        """The reply slot stays the agent's, so the answer goes straight to it."""
        thread_id, turn_id = self._journal.ids
        request: Any = replace(question.request, thread_id=thread_id, turn_id=turn_id)
        if item_id := getattr(request, "item_id", None):
            request = replace(request, item_id=self._id(item_id))
            if item := self._unshown.pop(item_id, None):
                await self._journal.start(self._for_user(item))
        await self._journal.record(
            replace(question, request=attributed_to(self._agent.path, request))
        )

    async def _record_usage(self) -> None:
        """Adds the agent's new usage to that of the user's thread."""
        state, (usage, cost) = self._state, self._recorded
        if state.usage == usage:
            return
        self._recorded = state.usage, state.cost or 0
        more = state.usage - usage
        price = None if state.cost is None else state.cost - cost
        model = state.settings.values["model"] if state.settings else ""
        await self._journal.record(UsageRecord(time.time(), model, more, price, step=False))
        await self._root.sampler.report_usage()
        await self._agent.update(self._root, tokens=state.usage.total)

    def _for_user(self, item: items.ThreadItem) -> items.ThreadItem:
        if (
            isinstance(item, items.CommandExecution | items.FileChange)
            and not self._agent.is_inline
        ):
            item = replace(item, agent_path=self._agent.path)
        return replace(item, id=self._id(item.id))

    def _id(self, item_id: str) -> str:
        """Two models may well choose the same id for a call."""
        return f"{self._agent.path}:{item_id}"

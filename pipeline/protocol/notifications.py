"""What the server tells its clients."""

from collections import deque

from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.diffs import ChangedFile
from triode.pipeline.protocol.items import Change, CommandExecution, ThreadItem
from triode.pipeline.protocol.threads import (
    BackgroundJob,
    PlanStep,
    Thread,
    ThreadStatus,
    TokenUsage,
    Turn,
    TurnError,
)

# A client that joins late needs only the end of the output, as the completed item brings more.
_COMMAND_DELTAS = 200


class ThreadStarted(Notification):
    method = "thread/started"
    thread: Thread


class ThreadEvent(Notification):
    thread_id: str


class ThreadStatusChanged(ThreadEvent):
    method = "thread/status/changed"
    status: ThreadStatus


class ThreadNameUpdated(ThreadEvent):
    method = "thread/name/updated"
    thread_name: str


class ThreadArchived(ThreadEvent):
    method = "thread/archived"


class ThreadUnarchived(ThreadEvent):
    method = "thread/unarchived"


class ThreadDeleted(ThreadEvent):
    method = "thread/deleted"


class ThreadReverted(ThreadEvent):
    method = "thread/reverted"


class ThreadClosed(ThreadEvent):
    method = "thread/closed"


class ThreadWarning(ThreadEvent):
    method = "warning"
    message: str


class JobsUpdated(ThreadEvent):
    """Ours: a background job began or ended, or started a server."""

    method = "thread/backgroundTerminals/updated"
    data: tuple[BackgroundJob, ...]


class JobListening(ThreadEvent):
    """Ours: the user can reach a job's server, for as long as the job lives."""

    method = "thread/backgroundTerminals/listening"
    process_id: str
    port: int  # The one that the job asked for.
    url: str
    remark: str | None  # Why the URL has another port, if it has.

    def __str__(self) -> str:
        serves = f"Job {self.process_id} serves {self.url}"
        return f"{self.remark} {serves}" if self.remark else serves


class QuestionResolved(ThreadEvent):
    """It was answered, perhaps by another client, or withdrawn."""

    method = "serverRequest/resolved"
    request_id: int


class TurnStarted(ThreadEvent):
    method = "turn/started"
    turn: Turn


class TurnCompleted(ThreadEvent):
    method = "turn/completed"
    turn: Turn
    proposes_plan: bool = False  # Ours: its answer was given in plan mode.
    input_follows: bool = False  # Ours: its unread steering input goes to the next turn.


class TurnEvent(ThreadEvent):
    turn_id: str


class ItemStarted(TurnEvent):
    method = "item/started"
    item: ThreadItem
    started_at_ms: int


class ItemCompleted(TurnEvent):
    method = "item/completed"
    item: ThreadItem
    completed_at_ms: int


class Delta(TurnEvent):
    item_id: str
    delta: str


class AgentMessageDelta(Delta):
    method = "item/agentMessage/delta"


class ReasoningSummaryDelta(Delta):
    method = "item/reasoning/summaryTextDelta"
    summary_index: int


class ReasoningTextDelta(Delta):
    method = "item/reasoning/textDelta"
    content_index: int = 0


class CommandOutputDelta(Delta):
    """A flood is sampled; the completed item has its head and tail."""

    method = "item/commandExecution/outputDelta"


class TerminalInteraction(TurnEvent):
    """Input to a job, or a wait for it, for Codex's clients. The item is the one that began it."""

    method = "item/commandExecution/terminalInteraction"
    item_id: str
    process_id: str
    stdin: str


class ReasoningSummaryPartAdded(TurnEvent):
    method = "item/reasoning/summaryPartAdded"
    item_id: str
    summary_index: int


class PatchUpdated(TurnEvent):
    """The files named so far, without diffs, by a patch that is still streaming."""

    method = "item/fileChange/patchUpdated"
    item_id: str
    changes: tuple[Change, ...]


class PlanUpdated(TurnEvent):
    method = "turn/plan/updated"
    plan: tuple[PlanStep, ...]
    explanation: str | None = None


class DiffUpdated(TurnEvent):
    """All that the turn changed, by patch or by command, as a git diff."""

    method = "turn/diff/updated"
    diff: str
    files: int = 0  # Ours: how many changed, including those that are too large for the diff.
    # Ours: those files, without hunks. None if the turn may have changed others, or very many.
    changes: tuple[ChangedFile, ...] | None = None


class TurnWaiting(TurnEvent):
    """Ours: the turn waits for something slow that has no item of its own."""

    method = "turn/waiting"
    reason: str | None  # None once it is over.


class TokenUsageUpdated(TurnEvent):
    method = "thread/tokenUsage/updated"
    token_usage: TokenUsage


class TurnErrored(TurnEvent):
    method = "error"
    error: TurnError
    will_retry: bool
    # Ours, for a retry.
    attempt: int | None = None
    max_attempts: int | None = None
    delay_ms: int | None = None


class LiveTurn:
    """What a client that joins a running turn has missed, and the transcript does not hold yet."""

    def __init__(self, started: TurnStarted) -> None:
        self.started = started
        self._plan: list[Notification] = []
        self._items: dict[str, tuple[Notification, deque[Notification]]] = {}

    def note(self, event: object) -> None:
        match event:
            case Delta() | ReasoningSummaryPartAdded():
                if open_item := self._items.get(event.item_id):
                    open_item[1].append(event)
            case ItemStarted(item=item):
                most = _COMMAND_DELTAS if isinstance(item, CommandExecution) else None
                self._items[item.id] = event, deque(maxlen=most)
            case ItemCompleted(item=item):
                self._items.pop(item.id, None)
            case PlanUpdated():
                self._plan = [event]

    def replay(self) -> list[Notification]:
        """The plan, and each item that is still open, with what it has streamed."""
        items = (event for start, deltas in self._items.values() for event in (start, *deltas))
        return [*self._plan, *items]

"""A session as the server sees it: submissions go in, and events fan out to subscribers."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import outcome
import trio
from msgspec.structs import replace

from triode.actors.question import Event, Question
from triode.actors.reply import Abandoned, Reply
from triode.actors.turn_controller import Submission
from triode.pipeline.errors import TriodeError, tells_of_internal_error
from triode.pipeline.protocol import notifications, questions, requests
from triode.pipeline.protocol.base import Notification, Request, Result
from triode.pipeline.protocol.failures import turn_error
from triode.pipeline.protocol.mcp import Elicitation
from triode.pipeline.protocol.modes import ReviewStart
from triode.pipeline.protocol.threads import Thread, ThreadStatus
from triode.pipeline.protocol.under_way import UnderWay
from triode.pipeline.transcript.state import ThreadState
from triode.pipeline.transcript.views import live_thread

if TYPE_CHECKING:
    from triode.actors.server.connection import Connection

IDLE_SECONDS = 300
_SUBMISSION_BUFFER = 128  # Beyond this, a client that floods one thread waits its turn.


class LoadedThread:
    def __init__(
        self, state: ThreadState, path: Path | None, broadcast: Callable[[Notification], None]
    ) -> None:
        self.id = state.header.id
        self.path = path
        self.subscribers: set[Connection] = set()
        self.driver: Connection | None = None  # Who last gave it a task.
        self.status = ThreadStatus("idle")
        self.stop = trio.CancelScope()
        self.closed = trio.Event()
        self._to_session, self.submissions = trio.open_memory_channel[Submission](
            _SUBMISSION_BUFFER
        )
        self._state = state
        self._broadcast = broadcast
        self._turn: UnderWay | None = None
        self._has_jobs = False
        self._questions: dict[int, Question] = {}
        self._held: dict[Connection, list[Event]] = {}
        self._updated_at = int(state.header.at)
        self._unanswered: set[Reply[Any]] = set()
        self.unheard_fault: str | None = None  # An internal error of which no client was told.

    @property
    def active_turn(self) -> str | None:
        return self._turn.started.turn.id if self._turn else None

    @property
    def last_turn(self) -> str:
        return self._state.last_turn_id

    @property
    def busy(self) -> bool:
        return bool(self._turn or self._has_jobs)

    @property
    def in_use(self) -> bool:
        return self.busy or bool(self.subscribers)

    @property
    def is_stored(self) -> bool:
        """Not if it is ephemeral, or has taken no turn yet."""
        return bool(self.path and self.path.exists())

    def describe(self) -> Thread:
        thread = live_thread(self._state, self.path)
        return replace(thread, status=self.status, updated_at=self._updated_at)

    def subscribe(self, connection: "Connection", knows_turn: bool) -> None:
        """From this instant the newcomer misses nothing, but it hears nothing until `release`."""
        missed: list[Event] = [self._turn.started] if self._turn and not knows_turn else []
        missed += self._turn.replay() if self._turn else ()
        self._held[connection] = [*missed, *self._questions.values()]
        self.subscribers.add(connection)
        self._time_idleness()

    def release(self, connection: "Connection") -> None:
        for event in self._held.pop(connection, ()):
            connection.deliver(event)

    def unsubscribe(self, connection: "Connection") -> None:
        self.subscribers.discard(connection)
        self._held.pop(connection, None)
        self._time_idleness()

    async def submit(
        self, request: Request[Any], reply: Reply[Any], caller: "Connection | None" = None
    ) -> None:
        """With a `caller`, the session acts with that client's environment and settings."""
        if isinstance(request, requests.TurnStart | ReviewStart):
            self.driver = caller
        self._time_idleness()
        self._unanswered.add(reply)
        passing_on: Reply[Any] = Reply(partial(self._pass_on, reply))
        submission = Submission(request, passing_on, caller.launch if caller else None)
        try:
            await self._to_session.send(submission)
        except (trio.ClosedResourceError, trio.BrokenResourceError):
            raise TriodeError(f"thread {self.id} has been closed") from None

    async def call(self, request: Request[Result], caller: "Connection | None" = None) -> Result:
        reply: Reply[Result] = Reply()
        await self.submit(request, reply, caller)
        return await reply.wait()

    async def publish(self, events: list[Event]) -> None:
        """Tells all before it first waits, so the transcript is never ahead of the subscribers."""
        for event in events:
            self._publish(event)
        for connection in list(self.subscribers):
            await connection.keep_up()

    def mark_closed(self, failure: TriodeError | None) -> None:
        """With the `failure` of its session, which also ends a turn that was running."""
        self._to_session.close()
        self.closed.set()
        for reply in self._unanswered:
            reply.fail(failure or TriodeError("the thread has been closed"))
        if failure and self._turn:
            error = turn_error(failure)
            turn = replace(self._turn.started.turn, status="failed", error=error)
            self._publish(notifications.TurnErrored(self.id, turn.id, error, will_retry=False))
            self._publish(notifications.TurnCompleted(self.id, turn))
        elif failure:
            self._publish(notifications.ThreadWarning(self.id, str(failure)))

    def _pass_on(self, reply: Reply[Any], answer: outcome.Maybe[Any]) -> None:
        """A request that the session's end cut short waits to hear why the session ended."""
        if not (isinstance(answer, outcome.Error) and isinstance(answer.error, Abandoned)):
            self._unanswered.discard(reply)
            reply.settle(answer)

    def _publish(self, event: Event) -> None:
        if self._turn:
            self._turn.note(event)
        if not isinstance(event, notifications.Delta):
            self._follow(event)
        for connection in self._audience(event):
            if connection in self._held:
                self._held[connection].append(event)
            else:
                connection.deliver(event)
        if isinstance(event, notifications.QuestionResolved):
            del self._questions[event.request_id]
            self._set_status(self.status.type)

    def _follow(self, event: Event) -> None:
        match event:
            case notifications.TurnStarted():
                self._turn = UnderWay(event)
                self._set_status("active")
            case notifications.TurnCompleted(turn=turn):
                self._turn = None
                self._updated_at = turn.completed_at or self._updated_at
                self._set_status("systemError" if turn.status == "failed" else "idle")
            case notifications.JobsUpdated():
                self._has_jobs = bool(event.data)
            case notifications.ThreadWarning(message=message) if not self.subscribers:
                if tells_of_internal_error(message):
                    self.unheard_fault = message
                return
            case Question():
                self._questions[event.id] = event
                self._set_status(self.status.type)
            case _:
                return
        self._time_idleness()

    def _audience(self, event: Event) -> list["Connection"]:
        """A client that only watches does not have the driver's tools, and would fail the call."""
        asks = isinstance(event, Question) and event.request
        if isinstance(asks, questions.DynamicToolRequest) and self.driver in self.subscribers:
            return [self.driver]
        return list(self.subscribers)

    def _time_idleness(self) -> None:
        self.stop.deadline = math.inf if self.in_use else trio.current_time() + IDLE_SECONDS

    def _set_status(self, kind: Literal["notLoaded", "idle", "active", "systemError"]) -> None:
        waiting = (_WAITING.get(type(question.request)) for question in self._questions.values())
        status = ThreadStatus(kind, tuple(dict.fromkeys(filter(None, waiting))))
        if status != self.status:
            self.status = status
            self._broadcast(notifications.ThreadStatusChanged(self.id, status))


_WAITING: dict[type, Literal["waitingOnApproval", "waitingOnUserInput"]] = {
    questions.CommandApproval: "waitingOnApproval",
    questions.FileChangeApproval: "waitingOnApproval",
    questions.UserInputRequest: "waitingOnUserInput",
    Elicitation: "waitingOnUserInput",
}

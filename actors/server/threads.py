"""The thread manager: it loads threads as sessions, and unloads them."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import outcome
import trio
from msgspec.structs import replace

from triode.actors.session import run_session
from triode.actors.storage.store import ThreadStore, TranscriptFile
from triode.actors.system.channels import Abandoned, Reply
from triode.actors.system.faults import contained
from triode.actors.transcript_writer import Event, Question
from triode.actors.turn.resources import Services
from triode.actors.turn.setup import thread_settings
from triode.actors.turn_controller import Submission
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError, explained, tells_of_internal_error
from triode.pipeline.protocol import notifications, questions, requests
from triode.pipeline.protocol.base import Notification, Request, Result
from triode.pipeline.protocol.errors import turn_error
from triode.pipeline.protocol.extensions import Elicitation, ReviewStart
from triode.pipeline.protocol.notifications import LiveTurn, ThreadClosed, ThreadWarning
from triode.pipeline.protocol.threads import Thread, ThreadStatus
from triode.pipeline.transcript.state import ThreadState
from triode.pipeline.transcript.views import live_thread

if TYPE_CHECKING:
    from triode.actors.server.connection import Connection


# MERGED actors/server/loaded_thread: A session as the server sees it: submissions go in, and events fan out to subscribers.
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
        self._turn: LiveTurn | None = None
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
        self, request: Request[Any], reply: Reply[Any], client: "Connection | None" = None
    ) -> None:
        """With a `client`, the session acts with that client's environment and settings."""
        if isinstance(request, requests.TurnStart | ReviewStart):
            self.driver = client
        self._time_idleness()
        self._unanswered.add(reply)
        passing_on: Reply[Any] = Reply(partial(self._pass_on, reply))
        submission = Submission(request, passing_on, client.caller if client else None)
        try:
            await self._to_session.send(submission)
        except (trio.ClosedResourceError, trio.BrokenResourceError):
            raise TriodeError(f"thread {self.id} has been closed") from None

    async def call(self, request: Request[Result], client: "Connection | None" = None) -> Result:
        reply: Reply[Result] = Reply()
        await self.submit(request, reply, client)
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
                self._turn = LiveTurn(event)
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


# MERGED actors/server/thread_manager: The thread manager: it loads threads as sessions, and unloads them.
class ThreadManager:
    def __init__(
        self, services: Services, nursery: trio.Nursery, broadcast: Callable[[Notification], None]
    ) -> None:
        self.services = services
        self.loaded: dict[str, LoadedThread] = {}
        self._nursery = nursery
        self._broadcast = broadcast
        self._stopping = False
        self._failures: dict[str, str] = {}  # Of threads that were not resumed since.
        self.last_fault: str | None = None  # An internal error while the server was stopping.

    def get(self, thread_id: str) -> LoadedThread:
        if thread_id not in self.loaded:
            not_loaded = f"thread {thread_id} is not loaded; resume it first"
            raise TriodeError(self._failures.get(thread_id, not_loaded))
        return self.loaded[thread_id]

    def create(self, state: ThreadState, caller: Caller, ephemeral: bool) -> LoadedThread:
        file = None if ephemeral else ThreadStore(caller.home).creating(state.header.id)
        if file:
            file.add([state.header])
        return self._start(state, file, caller, [])

    async def load(self, thread_id: str, caller: Caller, cwd: str | None = None) -> LoadedThread:
        """In the thread's own folder, unless `cwd` names another or that folder is gone."""
        while (loaded := self.loaded.get(thread_id)) and loaded.stop.cancel_called:
            await loaded.closed.wait()
        if loaded:
            return loaded
        store = ThreadStore(caller.home)
        with ExitStack() as on_failure:
            file = on_failure.enter_context(closing(store.writing(thread_id)))
            if file.path != store.path(thread_id):
                raise TriodeError(f"thread {thread_id} is archived; unarchive it first")
            state, warnings = _read(store, file.path)
            own = Path(state.configured.cwd if state.configured else state.header.cwd)
            if cwd is None and not own.is_dir():
                warnings.append(f"The thread's folder {own} is gone; it goes on in {caller.cwd}.")
            folder = own if cwd is None and own.is_dir() else caller.cwd / (cwd or "")
            caller = replace(caller, cwd=folder)
            thread_settings(caller, state)  # Bad settings are refused before the thread is touched.
            on_failure.pop_all()
        return self._start(state, file, caller, warnings)

    @asynccontextmanager
    async def borrow(self, thread_id: str, caller: Caller) -> AsyncIterator[LoadedThread]:
        """Loads the thread for this block alone, unless someone else wants it too."""
        was_loaded = thread_id in self.loaded
        loaded = await self.load(thread_id, caller)
        try:
            yield loaded
        finally:
            if not (was_loaded or loaded.in_use):
                await self.unload(thread_id)

    async def unload(self, thread_id: str) -> None:
        if loaded := self.loaded.get(thread_id):
            loaded.stop.cancel()
            await loaded.closed.wait()

    def stop_all(self) -> None:
        self._stopping = True
        for loaded in self.loaded.values():
            loaded.stop.cancel()

    def _start(
        self,
        state: ThreadState,
        file: TranscriptFile | None,
        caller: Caller,
        warnings: list[str],
    ) -> LoadedThread:
        loaded = LoadedThread(state, file.path if file else None, self._broadcast)
        self.loaded[loaded.id] = loaded
        self._failures.pop(loaded.id, None)
        for warning in warnings:
            self._broadcast(ThreadWarning(loaded.id, warning))
        self._nursery.start_soon(self._host, loaded, state, file, caller)
        return loaded

    async def _host(
        self,
        loaded: LoadedThread,
        state: ThreadState,
        file: TranscriptFile | None,
        caller: Caller,
    ) -> None:
        failure = None
        try:
            await run_session(
                self.services,
                caller,
                state,
                file,
                loaded.submissions,
                loaded.publish,
                loaded.stop,
            )
        except Exception as error:  # One session's fault is not the others'.
            failure = TriodeError(f"The thread was closed; resume it to go on. {explained(error)}")
            self._failures[loaded.id] = str(failure)
        finally:
            del self.loaded[loaded.id]
            async with contained("Closing the transcript"):
                if file:
                    file.close()
            async with contained("Closing the thread"):
                loaded.mark_closed(failure)
                self._broadcast(ThreadClosed(loaded.id))
            if self._stopping:
                self.last_fault = loaded.unheard_fault or self.last_fault


def _read(store: ThreadStore, path: Path) -> tuple[ThreadState, list[str]]:
    with store.reading(path) as transcript:
        state = transcript.state(transcript.header())
    if lost := len(transcript.damaged):
        return state, [f"{path}: skipped {lost} damaged or torn line(s); the rest was kept."]
    return state, []

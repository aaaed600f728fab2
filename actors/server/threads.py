"""Loads threads as sessions, passes their events on to clients, and unloads them again.

Loading. A thread is stored as a transcript. `ThreadManager.load` locks that file, reads its state
and runs a session for it. No task can run between the check for a loaded thread and the new entry,
so a thread is never loaded twice. One that is still shutting down is waited for first.

Subscribers. A `LoadedThread` is the server's handle on a session: requests go in through `submit`,
and the session's events come out through `publish` to every subscriber. A client may subscribe in
the middle of a turn, so this takes two steps. `subscribe` starts to hold events for it, beginning
with the turn so far and the open questions. `release` delivers them once the client has been sent
the response that describes the thread. The client thus sees each event once, and in order.

Idleness. A thread is in use while it has a turn, a background job, a subscriber or an unanswered
request. The session runs inside the cancel scope `stop`. Whenever the thread falls out of use, that
scope gets a deadline of `IDLE_SECONDS`, and any use clears it. Unloading on request cancels the
same scope.

Ending. However a session ends, its transcript is closed, each unanswered request fails with the
reason, and clients are sent `ThreadClosed`. A failed session does not affect the others.
"""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

import outcome
import trio
from msgspec.structs import replace

from triode.actors.session import Services, run_session
from triode.actors.storage.store import ThreadStore, TranscriptFile
from triode.actors.system.channels import Abandoned, Event, Question, Reply
from triode.actors.system.faults import contained
from triode.actors.turn.setup import thread_settings
from triode.actors.turn_controller import HasTurn, Submission
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError, explained, mentions_internal_error
from triode.pipeline.protocol import notifications, questions, requests
from triode.pipeline.protocol.base import Notification, Request, Result
from triode.pipeline.protocol.environments import EnvironmentConnected, EnvironmentDisconnected
from triode.pipeline.protocol.errors import turn_error
from triode.pipeline.protocol.extensions import Elicitation, ReviewStart
from triode.pipeline.protocol.goals import ThreadCheck, ThreadGoalSet
from triode.pipeline.protocol.notifications import LiveTurn, ThreadClosed, ThreadWarning
from triode.pipeline.protocol.queue import QueueStart
from triode.pipeline.protocol.threads import Thread, ThreadStatus
from triode.pipeline.transcript.state import ThreadState
from triode.pipeline.transcript.views import live_thread, token_counts

IDLE_SECONDS = 300
_SUBMISSION_BUFFER = 128  # Beyond this, a client that floods one thread has to wait.
_StartsTurn = requests.TurnStart | ReviewStart | ThreadGoalSet | ThreadCheck | QueueStart
_WAITING_FLAGS: dict[type, Literal["waitingOnApproval", "waitingOnUserInput"]] = {
    questions.CommandApproval: "waitingOnApproval",
    questions.FileChangeApproval: "waitingOnApproval",
    questions.UserInputRequest: "waitingOnUserInput",
    Elicitation: "waitingOnUserInput",
}


class Subscriber(Protocol):
    """What a loaded thread needs of a client's connection."""

    def deliver(self, event: Event) -> None:
        """Queues the event, and never waits."""

    async def wait_until_caught_up(self) -> None:
        """Returns when the thread may publish more."""


class Requester(Subscriber, Protocol):
    """A subscriber that also sends requests, which run with its settings."""

    caller: Caller
    client_id: str


class LoadedThread:
    """A running session as the server sees it. The `ThreadManager` creates and closes it."""

    def __init__(
        self, state: ThreadState, path: Path | None, broadcast: Callable[[Notification], None]
    ) -> None:
        self.id = state.header.id
        self.path = path
        self.subscribers: set[Subscriber] = set()
        self.last_requester: Requester | None = None  # Who last started a turn or a review.
        self.status = ThreadStatus("idle")
        # If it runs on another machine, the latest news of its connection.
        self.connection: EnvironmentConnected | EnvironmentDisconnected | None = None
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
        self._missed: dict[Subscriber, list[Event]] = {}
        self._held: dict[Subscriber, list[Event]] = {}
        self._updated_at = int(state.header.at)
        self._unanswered: set[Reply[Any]] = set()
        # An internal error that happened while nobody was subscribed.
        self.unreported_fault: str | None = None
        self._reset_idle_timer()

    @property
    def active_turn(self) -> str | None:
        return self._turn.started.turn.id if self._turn else None

    @property
    def last_turn(self) -> str:
        return self._state.last_turn_id

    @property
    def spent(self) -> tuple[int, float | None]:
        """The thread's tokens so far, and their cost."""
        return token_counts(self._state.usage).total_tokens, self._state.cost

    @property
    def busy(self) -> bool:
        return bool(self._turn or self._has_jobs)

    @property
    def in_use(self) -> bool:
        return self.busy or bool(self.subscribers or self._unanswered)

    @property
    def is_stored(self) -> bool:
        """False if the thread is ephemeral, or has had no turn yet."""
        return bool(self.path and self.path.exists())

    def describe(self) -> Thread:
        thread = live_thread(self._state, self.path)
        return replace(thread, status=self.status, updated_at=self._updated_at)

    def subscribe(self, subscriber: Subscriber, knows_turn: bool) -> None:
        """Holds events for the subscriber until `release`, beginning with those that it missed.

        `knows_turn` says that it already knows that the running turn has started.
        """
        missed: list[Event] = [self._turn.started] if self._turn and not knows_turn else []
        missed += self._turn.replay() if self._turn else ()
        self._missed[subscriber], self._held[subscriber] = [*missed, *self._questions.values()], []
        self.subscribers.add(subscriber)
        self._reset_idle_timer()

    def release(self, subscriber: Subscriber, with_missed: bool = True) -> None:
        missed = self._missed.pop(subscriber, [])
        for event in (*(missed if with_missed else ()), *self._held.pop(subscriber, ())):
            subscriber.deliver(event)

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self.subscribers.discard(subscriber)
        self._missed.pop(subscriber, None)
        self._held.pop(subscriber, None)
        self._reset_idle_timer()

    async def unload(self) -> None:
        self.stop.cancel()
        await self.closed.wait()

    async def unload_if_unused(self, ends_jobs: bool = False) -> None:
        """Otherwise it stays until it has been idle for `IDLE_SECONDS`."""

        def is_wanted() -> bool:
            has_work = self._turn if ends_jobs else self.busy
            return bool(has_work or self.subscribers or self._unanswered)

        with suppress(TriodeError):  # It has closed meanwhile.
            # Only the session knows of a turn that is about to start by itself.
            if not (is_wanted() or await self.call(HasTurn()) or is_wanted()):
                await self.unload()

    async def submit(
        self, request: Request[Any], reply: Reply[Any], client: Requester | None = None
    ) -> None:
        """With a `client`, the session acts with that client's environment and settings."""
        if isinstance(request, _StartsTurn):
            self.last_requester = client
        self._unanswered.add(reply)
        self._reset_idle_timer()
        from_session: Reply[Any] = Reply(partial(self._forward_answer, reply))
        submission = Submission(request, from_session)
        if client:
            submission = replace(submission, caller=client.caller, client_id=client.client_id)
        try:
            await self._to_session.send(submission)
        except (trio.ClosedResourceError, trio.BrokenResourceError):
            raise TriodeError(f"thread {self.id} has been closed") from None
        except trio.Cancelled:  # The session never got it.
            self._unanswered.discard(reply)
            self._reset_idle_timer()
            raise

    async def call(self, request: Request[Result], client: Requester | None = None) -> Result:
        reply: Reply[Result] = Reply()
        await self.submit(request, reply, client)
        return await reply.wait()

    async def publish(self, events: list[Event]) -> None:
        """Delivers every event before it first waits.

        A client that subscribes during the wait reads these events from the transcript, so it must
        not be sent them as well.
        """
        for event in events:
            self._publish(event)
        for subscriber in list(self.subscribers):
            await subscriber.wait_until_caught_up()

    def mark_closed(self, failure: TriodeError | None) -> None:
        """Fails the unanswered requests. The session's `failure` also ends a running turn."""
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

    def _forward_answer(self, reply: Reply[Any], answer: outcome.Maybe[Any]) -> None:
        """Holds back `Abandoned`, so that `mark_closed` can answer with why the session ended."""
        if not (isinstance(answer, outcome.Error) and isinstance(answer.error, Abandoned)):
            self._unanswered.discard(reply)
            self._reset_idle_timer()
            reply.resolve(answer)

    def _publish(self, event: Event) -> None:
        if self._turn:
            self._turn.note(event)
        if not isinstance(event, notifications.Delta):
            self._update_status(event)
        for subscriber in self._recipients(event):
            if subscriber in self._held:
                self._held[subscriber].append(event)
            else:
                subscriber.deliver(event)
        if isinstance(event, notifications.QuestionResolved):
            del self._questions[event.request_id]
            self._set_status(self.status.type)

    def _update_status(self, event: Event) -> None:
        match event:
            case notifications.TurnStarted():
                self._turn = LiveTurn(event)
                self._set_status("active")
            case notifications.TurnCompleted(turn=turn):
                self._turn = None
                self._updated_at = turn.completed_at or self._updated_at
                self._set_status("systemError" if turn.status == "failed" else "idle")
            case EnvironmentDisconnected(error=""):  # It has moved, before its first turn.
                self.connection = None
            case EnvironmentConnected() | EnvironmentDisconnected():
                self.connection = event
            case notifications.JobsUpdated():
                self._has_jobs = bool(event.data)
            case notifications.ThreadWarning(message=message) if not self.subscribers:
                if mentions_internal_error(message):
                    self.unreported_fault = message
                return
            case Question():
                self._questions[event.id] = event
                self._set_status(self.status.type)
            case _:
                return
        self._reset_idle_timer()

    def _recipients(self, event: Event) -> list[Subscriber]:
        """A call of a client's own tool goes only to the client that started the turn.

        A client that only watches does not have that tool, and would fail the call.
        """
        request = isinstance(event, Question) and event.request
        if (
            isinstance(request, questions.DynamicToolRequest)
            and self.last_requester in self.subscribers
        ):
            return [self.last_requester]
        return list(self.subscribers)

    def _reset_idle_timer(self) -> None:
        self.stop.deadline = math.inf if self.in_use else trio.current_time() + IDLE_SECONDS

    def _set_status(self, kind: Literal["notLoaded", "idle", "active", "systemError"]) -> None:
        waiting = (
            _WAITING_FLAGS.get(type(question.request)) for question in self._questions.values()
        )
        status = ThreadStatus(kind, tuple(dict.fromkeys(filter(None, waiting))))
        if status != self.status:
            self.status = status
            self._broadcast(notifications.ThreadStatusChanged(self.id, status))


class ThreadManager:
    """The loaded threads of one app server, which owns it and the nursery of their sessions.

    A session outlives the request that loaded it, so cancelling that request does not unload it.
    """

    def __init__(
        self, services: Services, nursery: trio.Nursery, broadcast: Callable[[Notification], None]
    ) -> None:
        self.services = services
        self.loaded: dict[str, LoadedThread] = {}
        self._nursery = nursery
        self._broadcast = broadcast
        self._stopping = False
        self._kept_unloaded: dict[str, trio.Event] = {}  # Each is set when that ends.
        self._failures: dict[str, str] = {}  # Why a session failed, until its thread is resumed.
        self.last_fault: str | None = None  # An internal error while the server was stopping.

    def store(self, caller: Caller) -> ThreadStore:
        return ThreadStore(caller.home, self.services.unsaved.save)

    def behind(self, caller: Caller) -> list[str]:
        """The unloaded threads whose transcripts wait for space on the disk."""
        folder = caller.home / "threads"
        return [path.stem for path in self.services.unsaved.paths if path.parent == folder]

    def get(self, thread_id: str) -> LoadedThread:
        if thread_id not in self.loaded:
            not_loaded = f"thread {thread_id} is not loaded; resume it first"
            raise TriodeError(self._failures.get(thread_id, not_loaded))
        return self.loaded[thread_id]

    def create(self, state: ThreadState, caller: Caller, ephemeral: bool) -> LoadedThread:
        file = None if ephemeral else ThreadStore(caller.home).creating(state.header.id)
        if file:
            file.add([state.header])
        return self._add(state, file, caller, [])

    async def load(self, thread_id: str, caller: Caller, cwd: str | None = None) -> LoadedThread:
        """Loads it in its own folder, unless `cwd` names another or that folder is gone."""
        while True:
            loaded = self.loaded.get(thread_id)
            if thread_id in self._kept_unloaded:
                await self._kept_unloaded[thread_id].wait()
            elif loaded and loaded.stop.cancel_called:
                await loaded.closed.wait()
            else:
                break
        if loaded:
            return loaded
        store = self.store(caller)
        with ExitStack() as on_failure:
            file = on_failure.enter_context(closing(store.writing(thread_id)))
            if file.path != store.path(thread_id):
                raise TriodeError(f"thread {thread_id} is archived; unarchive it first")
            state, warnings = _read_state(store, file.path)
            own_folder = Path(state.settings.cwd if state.settings else state.header.cwd)
            if cwd is None and not own_folder.is_dir():
                warnings.append(
                    f"The thread's folder {own_folder} is gone; it goes on in {caller.cwd}."
                )
            folder = own_folder if cwd is None and own_folder.is_dir() else caller.cwd / (cwd or "")
            caller = replace(caller, cwd=folder)
            thread_settings(caller, state)  # Bad settings are refused before the thread is touched.
            on_failure.pop_all()
        return self._add(state, file, caller, warnings)

    @asynccontextmanager
    async def borrow(self, thread_id: str, caller: Caller) -> AsyncIterator[LoadedThread]:
        """Loads the thread for this block alone, unless someone else wants it too."""
        was_loaded = thread_id in self.loaded
        loaded = await self.load(thread_id, caller)
        try:
            yield loaded
        finally:
            if not was_loaded:
                await loaded.unload_if_unused()

    @asynccontextmanager
    async def unloaded(self, thread_id: str) -> AsyncIterator[None]:
        """Unloads the thread, and has other requests that would load it wait for this block."""
        while thread_id in self._kept_unloaded:
            await self._kept_unloaded[thread_id].wait()
        self._kept_unloaded[thread_id] = trio.Event()
        try:
            if loaded := self.loaded.get(thread_id):
                await loaded.unload()
            yield
        finally:
            self._kept_unloaded.pop(thread_id).set()

    def stop_all(self) -> None:
        self._stopping = True
        for loaded in self.loaded.values():
            loaded.stop.cancel()

    def _add(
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
        self._nursery.start_soon(self._run, loaded, state, file, caller)
        return loaded

    async def _run(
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
        except Exception as error:  # It must not cancel the other sessions.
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
                self.last_fault = loaded.unreported_fault or self.last_fault


def _read_state(store: ThreadStore, path: Path) -> tuple[ThreadState, list[str]]:
    with store.reading(path) as transcript:
        state = transcript.state(transcript.header())
    if lost := len(transcript.damaged):
        return state, [f"{path}: skipped {lost} damaged or torn line(s); the rest was kept."]
    return state, []

"""One client's connection to the app server.

A client in this process calls a `Connection` directly, with no JSON. For one in another process,
the subclass `Peer` adds the encoding and the transport.

Order. `submit` returns once a request is under way, and its answer arrives later in a `Reply`.
A `SessionRequest` goes into its thread's queue, so those for one thread run in the order sent.
Any other request gets a task of its own: these begin in order, and may finish in any order. Only
`Initialize` is answered before the next request is taken. A `Peer` puts a response into the outbox
in the instant that it is given, so it precedes the events that follow from it. A handler that has
to send events just after its response returns a `ResultWithFollowUp`.

Back-pressure. Delivering an event never waits: it goes into the client's `Outbox`. What happens
when that fills depends on whether the client is the server's only one (`sole`).

- A sole client, embedded or on stdio, sets the pace. After publishing, a thread waits until the
  outbox is below its high-water mark, as a program waits for a pager.
- One of several clients must not slow the others, so no thread waits for it. `Peer` stops reading
  its requests while it is far behind, and drops it if it stays there.

Closing. The client's programs are stopped, and its sign-ins, watches and subscriptions end. Its
turns go on, unless it said in `Initialize` that it stays to the end.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import trio

from triode.actors.config.load import load_settings
from triode.actors.server.app_server import AppServer
from triode.actors.server.outbox import Outbox
from triode.actors.server.threads import LoadedThread
from triode.actors.storage.store import ThreadStore
from triode.actors.system.channels import Event, Question, Reply
from triode.actors.system.faults import start_contained
from triode.pipeline.config.environments import LOCAL, is_over_ssh, only_local
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import OverLimit, check_numbers
from triode.pipeline.protocol.base import ProtocolError, Request, Result
from triode.pipeline.protocol.environments import FolderRequest, ForMachine
from triode.pipeline.protocol.files import FuzzyFileSearch
from triode.pipeline.protocol.handshake import Initialize
from triode.pipeline.protocol.overrides import with_overrides
from triode.pipeline.protocol.requests import JobsClean, JobsList, SessionRequest, TurnInterrupt

if TYPE_CHECKING:
    from triode.actors.sandbox.program import Program
    from triode.actors.server.realtime import Realtime
    from triode.pipeline.file_search import FileFinder
    from triode.pipeline.protocol.account import ChatGptAccount


# Takes the connection and the request, and returns the result or a `ResultWithFollowUp`.
Handler = Callable[["Connection", Any], Awaitable[Any]]
Handlers = dict[type[Request[Any]], Handler]

_SEVERAL_MACHINES = (
    "This folder has open threads on different machines. Close those of one machine, "
    "or give threadId."
)


class ResultWithFollowUp(NamedTuple):
    """What a handler returns if `then` must run just after its response is sent."""

    result: object
    then: Callable[[], None]


@dataclass
class BrowserLogin:
    """A client's latest sign-in with ChatGPT. Once it has `ended`, its `result` stands."""

    id: str
    accept: Callable[[str], None]  # Takes the address where the browser ended.
    result: "ChatGptAccount | str" = "The sign-in was cancelled."
    waiting: trio.CancelScope = field(default_factory=trio.CancelScope)
    ended: trio.Event = field(default_factory=trio.Event)


class McpSignIn:
    """A sign-in to an MCP server, which a client has begun."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self.ended = trio.Event()
        self.problem: str | None = "The sign-in was cancelled."  # Until it ends in another way.


class Connection:
    """The server's side of one client: its caller, its unread events and its programs.

    Whoever accepts the client owns it. Cancelling `call` abandons the answer, but the request still
    runs.
    """

    def __init__(
        self,
        server: AppServer,
        handler_for: Callable[[Request[Any]], Handler],
        caller: Caller,
        sole: bool,
    ) -> None:
        self.server = server
        self.threads = server.threads
        self.caller = caller
        # Empty for Codex's clients, which share a thread's settings as they do in Codex.
        self.client_id = ""
        self.outbox = Outbox()
        self.initialize_request: Initialize | None = None
        self.muted: frozenset[str] = frozenset()
        self.programs: dict[str, Program] = {}
        self.conversations: dict[str, Realtime] = {}  # Spoken ones, by thread.
        self.login: BrowserLogin | None = None
        self.watches: dict[str, trio.CancelScope] = {}
        self.mcp_logins: dict[str, McpSignIn] = {}  # By server.
        self.finders: dict[str, tuple[float, FileFinder]] = {}  # By folder, with when it was read.
        self.searching = trio.StrictFIFOLock()
        self.is_closed = False
        self._sole = sole
        self._handler_for = handler_for

    @property
    def store(self) -> ThreadStore:
        return self.threads.store(self.caller)

    def settings(self, cwd: str | None = None) -> Settings:
        """Loads the settings afresh, for this client's folder or for `cwd`."""
        return load_settings(with_overrides(self.caller, {}, cwd))

    def thread_settings(self, thread_id: str | None) -> Settings:
        """The settings for a loaded thread's folder, or with no thread for this client's."""
        return self.settings(self.threads.get(thread_id).describe().cwd if thread_id else None)

    def project_settings(self, cwd: str | None, thread_id: str | None) -> Settings:
        """Like `settings`, but in the environment of the client's threads in that folder."""
        names = _hosted_in(self._threads_meant([cwd or "."], thread_id))
        if len(names) > 1:
            raise TriodeError(_SEVERAL_MACHINES)
        overrides = {"environment": names.pop() or LOCAL} if names else {}
        return load_settings(with_overrides(self.caller, overrides, cwd))

    def require_local(self, what: str, cwd: str | None, thread_id: str | None = None) -> None:
        """Refuses work on the folder here, if the client's threads use another machine's."""
        config, meant = self.settings(cwd).config, self._threads_meant([cwd or "."], thread_id)
        names = _hosted_in(meant) or {config.environment if is_over_ssh(config) else ""}
        if all(names):
            raise only_local(what, min(names))

    def _elsewhere(self, request: FolderRequest) -> LoadedThread | None:
        """The thread on another machine whose folder is meant, if there is one."""
        if request.thread_id == "":
            return None
        folders = request.roots if isinstance(request, FuzzyFileSearch) else [request.cwd]
        if request.thread_id:
            self.threads.get(request.thread_id)  # Raises, since it may be on another machine.
        meant = self._threads_meant(folders, request.thread_id)
        if len(_hosted_in(meant)) > 1:
            raise TriodeError(_SEVERAL_MACHINES)
        return next((each for each in meant if each.connection), None)

    def _threads_meant(self, folders: Sequence[str], thread_id: str | None) -> list[LoadedThread]:
        """A client that knows nothing of environments names only the folder of its thread."""
        if named := self.threads.loaded.get(thread_id or ""):
            return [named]
        paths = {str(self.caller.cwd / folder) for folder in folders}
        own = (each for each in self.threads.loaded.values() if self in each.subscribers)
        return [each for each in own if each.describe().cwd in paths]

    @contextmanager
    def registered(self) -> Iterator[None]:
        """Makes this a client of the server for the block. Its threads may outlive it."""
        self.server.connections.add(self)
        try:
            yield
        finally:
            self.server.connections.remove(self)
            self.disconnect("the connection is closed")
            for loaded in self.close():
                if not self.server.stopping.is_set():
                    end = partial(self.end_own_work, loaded)
                    start_contained(self.server.handlers, "Ending a client's work", end)

    async def submit(self, request: Request[Any], reply: Reply[Any]) -> None:
        """Returns once the request is under way. Its result or error goes to `reply`."""
        with reply.catching():
            if self.initialize_request is None and not isinstance(request, Initialize):
                raise ProtocolError("Not initialized")
            if self.is_closed or self.server.stopping.is_set():
                raise ProtocolError("the connection is closing")
            try:  # An embedded client's request has not been through the checks on JSON.
                check_numbers(request)
            except OverLimit as error:
                raise ProtocolError(f"Invalid request: {error}") from None
            if isinstance(request, SessionRequest):
                await self.threads.get(request.thread_id).submit(request, reply, self)
            elif isinstance(request, FolderRequest) and (loaded := self._elsewhere(request)):
                await loaded.submit(ForMachine(request), reply, self)
            elif isinstance(request, Initialize):
                await self._answer(request, reply)
            else:
                await self.server.handlers.start(self._answer, request, reply)

    async def call(self, request: Request[Result]) -> Result:
        reply: Reply[Result] = Reply()
        await self.submit(request, reply)
        return await reply.wait()

    async def receive(self) -> list[Event]:
        return cast(list[Event], await self.outbox.take())

    def deliver(self, event: Event) -> None:
        if self.initialize_request and (
            isinstance(event, Question) or event.method not in self.muted
        ):
            self._put(event)

    async def wait_until_caught_up(self) -> None:
        """Only the server's sole client may hold up a thread."""
        if self._sole:
            await self.outbox.wait_until_below()

    def disconnect(self, reason: str) -> None:
        """The client can still read what it was sent, and is then given the reason."""
        self.outbox.close(reason)

    def close(self) -> list[LoadedThread]:
        """Stops the client's programs, and returns the threads that it was subscribed to."""
        self.is_closed = True
        for program in self.programs.values():
            program.stop()
        for conversation in self.conversations.values():
            conversation.scope.cancel()
        if self.login:
            self.login.waiting.cancel()
        for scope in (*self.watches.values(), *(each.scope for each in self.mcp_logins.values())):
            scope.cancel()
        watched = [loaded for loaded in self.threads.loaded.values() if self in loaded.subscribers]
        for loaded in watched:
            loaded.unsubscribe(self)
        return watched

    async def end_own_work(self, loaded: LoadedThread) -> None:
        """Ends the turn that this client started, and the thread's jobs, if it asked for that."""
        info = self.initialize_request and self.initialize_request.caller
        if not (info and info.stays_to_the_end and loaded.last_requester is self):
            return
        if not loaded.subscribers:
            await loaded.unload()
            return
        with suppress(TriodeError):
            await loaded.call(JobsList(loaded.id))  # Waits for a turn that is still starting.
            await loaded.call(TurnInterrupt(loaded.id, loaded.last_turn))
            await loaded.call(JobsClean(loaded.id))

    def _put(self, event: Event) -> None:
        self.outbox.put(event)

    async def _answer(
        self,
        request: Request[Any],
        reply: Reply[Any],
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        task_status.started()  # This makes handlers begin in the order of their requests.
        with reply.catching():
            answer = await self._handler_for(request)(self, request)
            if isinstance(answer, ResultWithFollowUp):
                reply.send(answer.result)
                answer.then()
            else:
                reply.send(answer)


def _hosted_in(threads: list[LoadedThread]) -> set[str]:
    """The environment of each, which is empty for one on this machine."""
    return {each.connection.environment_id if each.connection else "" for each in threads}

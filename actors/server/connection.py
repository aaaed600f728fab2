"""One client's link to the app server. An embedded client uses it as it is, with no JSON."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import trio

from triode.actors.config.load import load_settings
from triode.actors.question import Event, Question
from triode.actors.reply import Reply
from triode.actors.server.methods import handler_for
from triode.actors.server.outbox import Outbox
from triode.actors.storage.store import ThreadStore
from triode.pipeline.config.settings import Launch, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_limits import OverLimit, check_numbers
from triode.pipeline.protocol.base import ProtocolError, Request, Result
from triode.pipeline.protocol.handshake import Initialize
from triode.pipeline.protocol.overrides import relaunched
from triode.pipeline.protocol.requests import JobsClean, JobsList, SessionRequest, TurnInterrupt

if TYPE_CHECKING:
    from triode.actors.server.app_server import AppServer
    from triode.actors.server.loaded_thread import LoadedThread
    from triode.actors.server.program import Program


class Followed(NamedTuple):
    """What a handler returns if something must come right after its response."""

    result: object
    then: Callable[[], None]


class Connection:
    def __init__(self, server: "AppServer", launch: Launch, sole: bool) -> None:
        self.server = server
        self.threads = server.threads
        self.launch = launch
        self.outbox = Outbox()
        self.hello: Initialize | None = None
        self.muted: frozenset[str] = frozenset()
        self.programs: dict[str, Program] = {}
        self.gone = False
        self._sole = sole

    @property
    def store(self) -> ThreadStore:
        return ThreadStore(self.launch.home)

    def settings(self, cwd: str | None = None) -> Settings:
        """As they are now, in this client's folder or in another."""
        return load_settings(relaunched(self.launch, {}, cwd))

    async def submit(self, request: Request[Any], reply: Reply[Any]) -> None:
        """Returns once the request is under way. Those for one session keep their order."""
        with reply.catching():
            if self.hello is None and not isinstance(request, Initialize):
                raise ProtocolError("Not initialized")
            if self.gone or self.server.stopping.is_set():
                raise ProtocolError("the connection is closing")
            try:  # An embedded client's request has not been through the checks on JSON.
                check_numbers(request)
            except OverLimit as error:
                raise ProtocolError(f"Invalid request: {error}") from None
            if isinstance(request, SessionRequest):
                await self.threads.get(request.thread_id).submit(request, reply, self)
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
        if self.hello and (isinstance(event, Question) or event.method not in self.muted):
            self._put(event)

    async def keep_up(self) -> None:
        """A sole client sets the pace, as a pager does."""
        if self._sole:
            await self.outbox.wait_for_room()

    def hang_up(self, reason: str) -> None:
        """The client can still read what it was sent, and then learns the reason."""
        self.outbox.close(reason)

    def let_go(self) -> list["LoadedThread"]:
        """Stops the client's programs, and returns the threads that it no longer watches."""
        self.gone = True
        for program in self.programs.values():
            program.stop()
        watched = [loaded for loaded in self.threads.loaded.values() if self in loaded.subscribers]
        for loaded in watched:
            loaded.unsubscribe(self)
        return watched

    async def end_own_work(self, loaded: "LoadedThread") -> None:
        """Only a client that stays to the end takes its turn and the thread's jobs with it."""
        caller = self.hello and self.hello.caller
        if not (caller and caller.stays_to_the_end and loaded.driver is self):
            return
        if not loaded.subscribers:
            await self.threads.unload(loaded.id)
            return
        with suppress(TriodeError):
            await loaded.call(JobsList(loaded.id))  # Queues behind a turn that is still starting.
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
        task_status.started()  # So handlers begin in the order of their requests.
        with reply.catching():
            answer = await handler_for(request)(self, request)
            if isinstance(answer, Followed):
                reply.send(answer.result)
                answer.then()
            else:
                reply.send(answer)

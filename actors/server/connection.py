"""One client's link to the app server. An embedded client uses it as it is, with no JSON."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.config.load import load_settings
from triode.actors.server.methods import handler_for
from triode.actors.storage.store import ThreadStore
from triode.actors.system.channels import Reply
from triode.actors.transcript_writer import Event, Question
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import OverLimit, check_numbers
from triode.pipeline.protocol.base import ProtocolError, Request, Result
from triode.pipeline.protocol.handshake import Initialize
from triode.pipeline.protocol.notifications import Delta, ItemCompleted, ItemStarted
from triode.pipeline.protocol.overrides import with_overrides
from triode.pipeline.protocol.requests import JobsClean, JobsList, SessionRequest, TurnInterrupt

if TYPE_CHECKING:
    from triode.actors.sandbox.program import Program
    from triode.actors.server.app_server import AppServer
    from triode.actors.server.threads import LoadedThread


# MERGED actors/server/outbox: What waits to be read by one client.
# Past this, a sole client holds up its threads. The unit is roughly a byte.
HIGH_WATER = 2**20
_MESSAGE_WEIGHT = 256
_ITEM_WEIGHT = 4096


class _Deltas(Struct):
    """A run of deltas for one item, joined only when it is taken."""

    first: Delta
    texts: list[str]


class Outbox:
    """Putting never waits, so one client cannot stall another. Deltas merge while they wait."""

    def __init__(self) -> None:
        self.weight = 0
        self._messages: list[object] = []
        self._runs: dict[Delta, _Deltas] = {}
        self._closed_because: str | None = None
        self._arrived = trio.lowlevel.ParkingLot()
        self._emptied = trio.lowlevel.ParkingLot()

    def put(self, message: object) -> None:
        if self._closed_because:
            return
        if isinstance(message, Delta):
            self.weight += len(message.delta)
            stream = replace(message, delta="")
            if run := self._runs.get(stream):
                run.texts.append(message.delta)
                return
            message = self._runs[stream] = _Deltas(message, [message.delta])
        else:
            self._runs.clear()  # No delta may overtake it.
        self.weight += _weight(message)
        self._messages.append(message)
        self._arrived.unpark_all()

    async def take(self) -> list[object]:
        """All that waits. Once it is closed and empty, raises the reason."""
        if self._messages:
            await trio.lowlevel.checkpoint()
        while not self._messages:
            if self._closed_because:
                raise TriodeError(self._closed_because)
            await self._arrived.park()
        messages = self._messages
        self.discard()
        return [
            replace(m.first, delta="".join(m.texts)) if isinstance(m, _Deltas) else m
            for m in messages
        ]

    async def wait_for_room(self, limit: int = HIGH_WATER) -> None:
        while self.weight > limit and not self._closed_because:
            await self._emptied.park()

    def discard(self) -> None:
        self._messages, self._runs, self.weight = [], {}, 0
        self._emptied.unpark_all()

    def close(self, reason: str) -> None:
        self._closed_because = self._closed_because or reason
        self._arrived.unpark_all()
        self._emptied.unpark_all()


def _weight(message: object) -> int:
    if isinstance(message, bytes):
        return len(message)
    return _ITEM_WEIGHT if isinstance(message, ItemStarted | ItemCompleted) else _MESSAGE_WEIGHT


# MERGED actors/server/connection: One client's link to the app server. An embedded client uses it as it is, with no JSON.
class Followed(NamedTuple):
    """What a handler returns if something must come right after its response."""

    result: object
    then: Callable[[], None]


class Connection:
    def __init__(self, server: "AppServer", caller: Caller, sole: bool) -> None:
        self.server = server
        self.threads = server.threads
        self.caller = caller
        self.outbox = Outbox()
        self.hello: Initialize | None = None
        self.muted: frozenset[str] = frozenset()
        self.programs: dict[str, Program] = {}
        self.gone = False
        self._sole = sole

    @property
    def store(self) -> ThreadStore:
        return ThreadStore(self.caller.home)

    def settings(self, cwd: str | None = None) -> Settings:
        """As they are now, in this client's folder or in another."""
        return load_settings(with_overrides(self.caller, {}, cwd))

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
        info = self.hello and self.hello.caller
        if not (info and info.stays_to_the_end and loaded.driver is self):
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

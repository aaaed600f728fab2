"""Serves a client in another process, in JSON-RPC over a transport."""

import logging
import math
from functools import partial
from typing import Any, get_origin

import outcome
import trio
from msgspec.structs import replace

from triode.actors.server.app_server import AppServer
from triode.actors.server.connection import Connection
from triode.actors.server.methods import handler_for
from triode.actors.system.channels import Event, PendingRequests, Question, Reply
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.protocol import catalog, jsonrpc, unserved
from triode.pipeline.protocol.base import ProtocolError, Request, Transport
from triode.pipeline.protocol.extensions import plan_events
from triode.pipeline.protocol.notifications import Delta, QuestionResolved, TurnCompleted
from triode.pipeline.protocol.paging import Paging
from triode.pipeline.protocol.settings import known_policy
from triode.pipeline.protocol.threads import ThreadSettings

_log = logging.getLogger(__name__)

MAX_OPEN_REQUESTS = 256
# A burst of requests is only slowed down. They are refused once none has ended for this long.
_STUCK_SECONDS = 2
# Past this, a client's requests are not read. A client may send thousands before it reads.
MAX_UNREAD_BYTES = 16 * 2**20
MAX_BEHIND_SECONDS = 5  # A socket client that stays past that for this long is dropped.
_ANSWERING_SECONDS = 2  # For the requests that are open when a client stops writing.
_FLUSH_SECONDS = 30  # For a client that has left, or was dropped, to read the rest.


class Peer(Connection):
    """A `Connection` that encodes its messages. Every request gets exactly one response.

    The task that accepted the client owns it. Cancelling `serve` closes the connection and drops
    what was not yet sent.
    """

    def __init__(self, server: AppServer, caller: Caller, sole: bool) -> None:
        super().__init__(server, handler_for, caller, sole)
        self._questions = PendingRequests[jsonrpc.Envelope]()
        self._open: set[Reply[Any]] = set()
        self._stuck = False
        self._answered = trio.lowlevel.ParkingLot()
        self._reading = trio.CancelScope()
        self._behind_since = math.inf
        self.dropped_for: TriodeError | None = None

    @property
    def _is_codex_client(self) -> bool:
        """Only triode's own front ends describe their caller in `Initialize`."""
        return not (self.initialize_request and self.initialize_request.caller)

    async def serve(self, transport: Transport) -> None:
        """Runs until the client leaves. One that only stops writing still gets its answers."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._write, transport, nursery.cancel_scope)
            with self.registered(), self._reading:
                try:
                    await self._read(transport)
                except Exception as error:
                    self._drop(explained(error))
                self._reading.relative_deadline = _ANSWERING_SECONDS
                while self._open:
                    await self._answered.park()
            seconds = _ANSWERING_SECONDS if self._sole else _FLUSH_SECONDS
            nursery.cancel_scope.relative_deadline = seconds

    def deliver(self, event: Event) -> None:
        try:
            if isinstance(event, TurnCompleted) and event.proposes_plan and self._is_codex_client:
                for plan_event in plan_events(event):
                    super().deliver(plan_event)
            super().deliver(event)
        except Exception as error:  # This runs in a session, which other clients may be using.
            self._drop(explained(error))

    def disconnect(self, reason: str) -> None:
        for reply in list(self._open):
            reply.fail(TriodeError(reason))
        super().disconnect(reason)

    async def _read(self, transport: Transport) -> None:
        while messages := await transport.receive():
            for data in messages:
                await self.outbox.wait_until_below(MAX_UNREAD_BYTES)
                try:
                    await self._handle(jsonrpc.parse(data))
                except jsonrpc.Unreadable as error:
                    self.outbox.put(jsonrpc.failure(error.id, error))

    async def _write(self, transport: Transport, serving: trio.CancelScope) -> None:
        try:
            while True:
                messages = await self.outbox.take()
                self._behind_since = math.inf
                await transport.send([_encoded(message) for message in messages])
        except (TriodeError, trio.BrokenResourceError):
            serving.cancel()

    async def _handle(self, message: jsonrpc.Envelope) -> None:
        if message.id is not None and message.method is not None:
            await self._request(message.id, message.method, message.params)
        else:
            self._questions.deliver(message.id, message)

    async def _request(self, id: jsonrpc.Id, method: str, params: Any) -> None:
        if not await self._wait_for_free_slot():
            busy = f"Server overloaded: {MAX_OPEN_REQUESTS} requests are still open; retry later."
            self.outbox.put(jsonrpc.failure(id, ProtocolError(busy, ProtocolError.OVERLOADED)))
            return
        paging = Paging()
        reply: Reply[Any] = Reply(lambda answer: self._respond(id, reply, answer, paging))
        self._open.add(reply)
        with reply.catching():
            if (kind := catalog.client_requests().get(method)) is None:
                raise unserved.refusal_of(method)
            unserved.check_fields(method, params)
            if _is_listed_whole(kind):
                paging = jsonrpc.typed(params, Paging)
            await self.submit(jsonrpc.typed(params, kind), reply)

    async def _wait_for_free_slot(self) -> bool:
        if len(self._open) >= MAX_OPEN_REQUESTS and not self._stuck:
            with trio.move_on_after(_STUCK_SECONDS):
                await self._answered.park()
        self._stuck = len(self._open) >= MAX_OPEN_REQUESTS
        return not self._stuck

    def _respond(
        self, id: jsonrpc.Id, reply: Reply[Any], answer: outcome.Maybe[Any], paging: Paging
    ) -> None:
        self._open.remove(reply)
        self._answered.unpark_all()
        self.outbox.put(
            jsonrpc.response(id, lambda: paging.cut(self._adapt_for_client(answer.unwrap())))
        )

    def _adapt_for_client(self, result: object) -> object:
        if isinstance(result, ThreadSettings) and self._is_codex_client:
            return replace(result, approval_policy=known_policy(result.approval_policy))
        return result

    def _put(self, event: Event) -> None:
        """Encodes at once, so that the outbox knows the true size. Deltas are merged first."""
        if isinstance(event, Delta):
            self.outbox.put(event)
        elif isinstance(event, Question):
            self._questions.add(event.id, partial(_answer_question, event))
            self.outbox.put(jsonrpc.request(event.id, event.request))
        else:
            if isinstance(event, QuestionResolved):
                self._questions.discard(event.request_id)
            self.outbox.put(jsonrpc.notification(event))
        if self.outbox.size > MAX_UNREAD_BYTES and not self._sole:
            self._drop_if_behind_too_long()

    def _drop_if_behind_too_long(self) -> None:
        self._behind_since = min(self._behind_since, trio.current_time())
        if trio.current_time() - self._behind_since >= MAX_BEHIND_SECONDS:
            reason = (
                f"the server dropped this client, as it stayed {MAX_UNREAD_BYTES:,} bytes behind"
            )
            _log.warning(reason)
            self.outbox.discard()
            self._drop(ProtocolError(reason, ProtocolError.OVERLOADED))

    def _drop(self, reason: TriodeError) -> None:
        self.dropped_for = reason
        self.outbox.put(jsonrpc.failure(None, reason))
        self.outbox.close(str(reason))
        self._reading.cancel()


def _is_listed_whole(kind: type[Request[Any]]) -> bool:
    result = kind.result_type()
    result_fields = (get_origin(result) or result).__struct_fields__
    return "next_cursor" in result_fields and "cursor" not in kind.__struct_fields__


def _answer_question(question: Question, response: jsonrpc.Envelope) -> None:
    with question.reply.catching():
        question.reply.send(response.outcome(question.request.result_type()))


def _encoded(message: Any) -> bytes:
    return message if isinstance(message, bytes) else jsonrpc.notification(message)

"""Requests in both directions over one connection, which either side can cancel.

A network can fail without closing anything. So each side sends a heartbeat, and gives the
connection up when it has heard nothing for too long.
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, get_args

import trio

from triode.actors.system.channels import PendingRequests, batches
from triode.actors.system.streams import Lines
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.protocol import jsonrpc
from triode.pipeline.protocol.base import Notification, ProtocolError, Request, Result
from triode.pipeline.protocol.jsonrpc import Envelope

_BEATS = 6  # In the time that the other side waits.
_STOPPING_SECONDS = 10
_MAX_OPEN_REQUESTS = 1000


class Heartbeat(Notification):
    method = "heartbeat"


class Cancel(Notification):
    method = "cancel"
    id: int


class _Watched(trio.abc.ReceiveStream):
    """Any byte counts as a sign of life, since one long message can take a while."""

    def __init__(self, stream: trio.abc.ReceiveStream, seconds: float) -> None:
        self._stream = stream
        self._seconds = seconds

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        with trio.move_on_after(self._seconds):
            return await self._stream.receive_some(max_bytes)
        raise TriodeError(f"Nothing came from it for {self._seconds:g} seconds.")

    async def aclose(self) -> None:
        await self._stream.aclose()


class Link:
    """One end of the connection. Messages leave in the order in which they are given."""

    def __init__(
        self, incoming: trio.abc.ReceiveStream, outgoing: trio.abc.SendStream, seconds: float
    ) -> None:
        self.failure: TriodeError | None = None  # What every request raises after `close`.
        self._lines = Lines(_Watched(incoming, seconds), outgoing)
        self._seconds = seconds
        self._to_send, self._outbox = trio.open_memory_channel[bytes](math.inf)
        self._pending = PendingRequests[Envelope | None]()
        self._serving: dict[jsonrpc.Id, trio.CancelScope] = {}
        self._running = trio.CancelScope()
        self._cause = ""

    async def run(self, accepted: Any, handle: Callable[[Any], Awaitable[object]]) -> str:
        """Serves until the connection ends, and returns the cause if it did not simply close.

        `accepted` is the union of the messages that `handle` takes. Notifications are handled in
        order, and each request in a task of its own.
        """
        kinds = {kind.method: kind for kind in (*get_args(accepted), Heartbeat, Cancel)}
        try:
            with self._running:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._write)
                    nursery.start_soon(self._beat)
                    while lines := await self._lines.receive():
                        for line in lines:
                            await self._take(jsonrpc.parse(line), kinds, handle, nursery)
                    self._running.cancel()
        except Exception as error:
            return self._cause or str(explained(error))
        return self._cause

    def give_up(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._running.cancel()

    def close(self, failure: TriodeError) -> None:
        self.failure = failure
        self._outbox.close()
        self._pending.deliver_to_all(None)

    def notify(self, message: Notification) -> None:
        self._send(jsonrpc.notification(message))

    async def call(self, request: Request[Result], awaits_stop: bool = False) -> Result:
        """With `awaits_stop`, a cancelled call returns only once the other side has stopped it."""
        if self.failure:
            raise self.failure
        with self._pending.open() as (id, replies):
            self._send(jsonrpc.request(id, request))
            try:
                reply = await replies.receive()
            except trio.Cancelled:
                self.notify(Cancel(id))
                if awaits_stop:
                    with trio.move_on_after(_STOPPING_SECONDS, shield=True) as patience:
                        await replies.receive()
                    if patience.cancelled_caught:
                        self.give_up("It did not stop a call that was interrupted.")
                raise
        if reply is None:
            assert self.failure
            raise self.failure
        result: Result = reply.outcome(request.result_type())
        return result

    def _send(self, line: bytes) -> None:
        with suppress(trio.BrokenResourceError):
            self._to_send.send_nowait(line)

    async def _write(self) -> None:
        with suppress(trio.BrokenResourceError):
            async for lines in batches(self._outbox):
                await self._lines.send(lines)
        self._running.cancel()

    async def _beat(self) -> None:
        while True:
            await trio.sleep(self._seconds / _BEATS)
            self.notify(Heartbeat())

    async def _take(
        self,
        envelope: Envelope,
        kinds: dict[str, Any],
        handle: Callable[[Any], Awaitable[object]],
        nursery: trio.Nursery,
    ) -> None:
        if envelope.method is None:
            self._pending.deliver(envelope.id, envelope)
            return
        if (kind := kinds.get(envelope.method)) is None:
            raise ProtocolError(f"It sent the unknown message {envelope.method[:100]!r}.")
        match message := jsonrpc.typed(envelope.params, kind):
            case Heartbeat():
                pass
            case Cancel():
                if scope := self._serving.get(message.id):
                    scope.cancel()
            case Notification():
                await handle(message)
            case _ if envelope.id is None or envelope.id in self._serving:
                raise ProtocolError("It sent a request with no id of its own.")
            case _ if len(self._serving) >= _MAX_OPEN_REQUESTS:
                raise ProtocolError("It sent too many requests.")
            case _:
                self._serving[envelope.id] = trio.CancelScope()
                nursery.start_soon(self._answer, envelope.id, message, handle)

    async def _answer(
        self, id: jsonrpc.Id, request: object, handle: Callable[[Any], Awaitable[object]]
    ) -> None:
        line = jsonrpc.failure(id, TriodeError("It was cancelled."))
        try:
            with self._serving[id]:
                result = await handle(request)
                line = jsonrpc.response(id, lambda: result)
        except Exception as error:
            line = jsonrpc.failure(id, explained(error))
        del self._serving[id]
        self._send(line)

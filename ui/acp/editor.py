"""The editor at the other end: JSON-RPC 2.0, a message on each line."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import trio

from triode.actors.server.client import PendingRequests
from triode.pipeline.errors import NotSignedIn, explained
from triode.pipeline.protocol import jsonrpc
from triode.pipeline.protocol.base import Notification, ProtocolError, Request, Result, Transport

_MAX_UNSENT = 64  # Beyond this, turns wait for the editor to read.
_GRACE_SECONDS = 1
_SIGN_IN_NEEDED = -32000
# A handler returns at once, so that messages take effect in order. It returns the work to await.
Handler = Callable[[str, object], Callable[[], Awaitable[object]]]


class WithFollowUp(NamedTuple):
    """A request's result, and work whose notifications must come after it."""

    result: object
    follow_up: Callable[[], Awaitable[None]]


class Editor:
    """The connection to the editor, for requests in both directions."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._requests = PendingRequests[jsonrpc.Envelope]()
        self._to_writer, self._unsent = trio.open_memory_channel[bytes](_MAX_UNSENT)

    async def serve(self, handle: Handler) -> None:
        """Serves until the editor closes its end. Every request gets an answer."""
        async with trio.open_nursery() as connection:
            connection.start_soon(self._write)
            async with self._to_writer, trio.open_nursery() as handlers:
                while lines := await self._transport.receive():
                    for line in lines:
                        await self._receive(line, handle, handlers)
                # A script may pipe in a few requests and wait for their answers.
                handlers.cancel_scope.relative_deadline = _GRACE_SECONDS
            connection.cancel_scope.relative_deadline = _GRACE_SECONDS

    async def notify(self, notification: Notification) -> None:
        await self._send(jsonrpc.notification(notification))

    async def ask(self, request: Request[Result]) -> Result:
        with self._requests.open() as (id, responses):
            await self._send(jsonrpc.request(id, request))
            result: Result = (await responses.receive()).outcome(request.result_type())
            return result

    async def _receive(self, line: bytes, handle: Handler, handlers: trio.Nursery) -> None:
        try:
            message = jsonrpc.parse(line)
        except jsonrpc.Unreadable as error:
            await self._send(jsonrpc.failure(error.id, error))
            return
        if message.method is None:
            self._requests.deliver(message.id, message)
            return
        try:
            handlers.start_soon(self._answer, message.id, handle(message.method, message.params))
        except Exception as error:
            await self._fail(message.id, error)

    async def _answer(self, id: jsonrpc.Id | None, work: Callable[[], Awaitable[object]]) -> None:
        try:
            result = await work()
        except Exception as error:
            await self._fail(id, error)
        else:
            result, follow_up = result if isinstance(result, WithFollowUp) else (result, None)
            if id is not None:
                await self._send(jsonrpc.response(id, lambda: result))
            if follow_up:
                await follow_up()

    async def _fail(self, id: jsonrpc.Id | None, raised: Exception) -> None:
        if not isinstance(error := explained(raised), ProtocolError):
            code = _SIGN_IN_NEEDED if isinstance(error, NotSignedIn) else ProtocolError.INTERNAL
            error = ProtocolError(str(error), code)
        if id is not None:
            await self._send(jsonrpc.failure(id, error))

    async def _send(self, message: bytes) -> None:
        with suppress(trio.BrokenResourceError):  # The editor is gone, and its input ends too.
            await self._to_writer.send(b'{"jsonrpc":"2.0",' + message[1:])

    async def _write(self) -> None:
        """The only writer, so that no cancelled turn can tear a line."""
        with self._unsent, suppress(trio.BrokenResourceError):
            async for message in self._unsent:
                await self._transport.send([message])

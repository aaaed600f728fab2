"""Responses over a WebSocket that stays open from one request to the next."""

import logging
from urllib.parse import urlsplit

import trio
from trio_websocket import ConnectionClosed, HandshakeError, WebSocketConnection, wrap_client_stream

from triode.actors.providers.http import CONNECT_SECONDS, ResponseBuffer, tls_context
from triode.pipeline.models.endpoint import Endpoint
from triode.pipeline.wire.encoder import Increments
from triode.pipeline.wire.faults import Fault, dropped
from triode.pipeline.wire.parser import MAX_EVENT_BYTES, Parser

_log = logging.getLogger(__name__)

_BETA = {"openai-beta": "responses_websockets=2026-02-06"}
_START_OVER = ("websocket_connection_limit_reached", "previous_response_not_found")
_MAX_BREAKS = 3

Stream = trio.SocketStream | trio.SSLStream[trio.SocketStream]


class ResponsesSocket:
    """A WebSocket to one provider, which its `ProviderConnection` owns.

    It carries one response at a time, so hold `lock` from `connect` to `finish_response`.
    """

    def __init__(self, nursery: trio.Nursery, endpoint: Endpoint) -> None:
        self.lock = trio.Lock()
        self.increments = Increments()
        # Why the rest of the session uses HTTP.
        self.disabled_because: str | None = None
        self._nursery = nursery
        self._endpoint = endpoint
        self._connection: WebSocketConnection | None = None
        self._scope = trio.CancelScope()
        self._reused = False
        self._has_received = False
        self._breaks = 0

    async def connect(self, headers: dict[str, str]) -> bool:
        self._reused = self._connection is not None and not self._connection.closed
        if not self._reused and not self.disabled_because:
            self.close()
            self.increments = Increments()
            self._scope = trio.CancelScope()
            self._connection = await self._nursery.start(self._keep_open, headers, self._scope)
        return self._connection is not None

    def close(self) -> None:
        self._scope.cancel()
        self._connection = None

    async def stream(self, frame: bytes, buffer: ResponseBuffer) -> None:
        """Runs until it is cancelled, or the connection ends."""
        assert self._connection
        connection, self._has_received = self._connection, False
        try:
            await connection.send_message(frame.decode())
            buffer.request_sent.set()
            while True:
                message = await connection.get_message()
                self._has_received = True
                buffer.put(
                    [message.encode() if isinstance(message, str) else message], len(message)
                )
        except ConnectionClosed:
            buffer.close(dropped())

    def finish_response(self, response: Parser) -> bool:
        """Notes how a response ended. True if it only needs sending again, on a new connection."""
        fault = response.outcome
        if not isinstance(fault, Fault):
            self._breaks = 0
            self.increments.remember(response)
            return False
        # After an error event the connection is in order. After anything else, more may be coming.
        if fault.code in _START_OVER or fault.kind == "connection" or not response.ended_by_server:
            self.close()
        if fault.kind == "connection":
            self._breaks += 1
            if self._breaks >= _MAX_BREAKS:
                self.disabled_because = "the connection keeps breaking"
        went_stale = self._reused and not self._has_received and fault == dropped()
        return went_stale or (fault.code in _START_OVER and not response.items)

    async def _keep_open(
        self,
        headers: dict[str, str],
        scope: trio.CancelScope,
        task_status: trio.TaskStatus[WebSocketConnection | None],
    ) -> None:
        connection, endpoint, headers = None, self._endpoint, _BETA | headers
        scope.relative_deadline = CONNECT_SECONDS
        try:
            with scope:
                async with await open_stream(endpoint) as stream, trio.open_nursery() as reader:
                    connection = await handshake(reader, stream, endpoint, "responses", headers)
                    scope.deadline = float("inf")
                    task_status.started(connection)
        except* HandshakeError as refusal:
            status = getattr(refusal.exceptions[0], "status_code", None)
            # These say nothing against WebSockets, and HTTP will report them in full.
            if status not in (401, 429):
                self.disabled_because = f"the server answered the handshake with status {status}"
        except* Exception as errors:
            # HTTP is tried next, and reports a network that is down in its own words.
            _log.info("The WebSocket to %s failed: %r", self._endpoint.origin, errors.exceptions[0])
        if connection is None:
            if scope.cancelled_caught:
                self.disabled_because = "the handshake timed out"
            task_status.started(None)


async def open_stream(endpoint: Endpoint) -> Stream:
    url = urlsplit(endpoint.origin)
    if url.scheme == "http":
        return await trio.open_tcp_stream(url.hostname or "", url.port or 80)
    context = tls_context(endpoint)
    return await trio.open_ssl_over_tcp_stream(
        url.hostname or "", url.port or 443, https_compatible=True, ssl_context=context
    )


async def handshake(
    reader: trio.Nursery, stream: Stream, endpoint: Endpoint, path: str, headers: dict[str, str]
) -> WebSocketConnection:
    if isinstance(stream, trio.SSLStream):
        # The library would swallow a TLS failure, and go on waiting.
        await stream.do_handshake()
    return await wrap_client_stream(
        reader,
        stream,
        endpoint.host,
        endpoint.resource(path),
        extra_headers=[(k.encode(), v.encode()) for k, v in headers.items()],
        # This holds a burst, so that its events are parsed together.
        message_queue_size=256,
        max_message_size=MAX_EVENT_BYTES,
        receive_buffer_size=None,
    )

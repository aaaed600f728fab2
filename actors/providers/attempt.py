"""One attempt at a model request.

Transports. A provider that supports it gets a WebSocket, which stays open between requests so that
only what is new has to be sent. HTTP is used for compaction, while the socket carries another
response, and when it cannot connect. A socket that is refused or keeps breaking is disabled for the
rest of the session. Either transport runs in a task that puts raw events into a `ResponseBuffer`,
while this task parses and emits them. The buffer never makes the transport wait, so a slow client
cannot be mistaken for a stalled server.

Deadlines. `Deadline` is the nearest of three: for the first byte, for silence between bytes, and
for progress, which heartbeats do not count as. When it passes, the response ends with a `Fault`.

Retries. A failed response is returned with a `Fault` as its outcome, and whoever made the attempt
decides whether to back off and make another. A request is sent again here only if the connection
was at fault: a reused one had been closed by the server, or the server asked for a new one.

Cancellation drops the request. It also closes the WebSocket, since the rest of the response would
be read as the start of the next one.
"""

import logging
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trio
from msgspec import Raw

from triode.actors.providers.http import ResponseBuffer
from triode.actors.providers.model import Model
from triode.actors.system.files import open_private, private_folder
from triode.pipeline.json_text import encode_lines
from triode.pipeline.sampling import ModelRequest, Notice, StreamEvent
from triode.pipeline.wire import anthropic
from triode.pipeline.wire.faults import Deadline, Fault, dropped, with_headers
from triode.pipeline.wire.parser import Parser
from triode.pipeline.wire.payload import encode

if TYPE_CHECKING:
    from triode.actors.providers.websocket import ResponsesSocket


_log = logging.getLogger(__name__)

Emit = Callable[[list[StreamEvent]], Awaitable[None]]

_TRACE_VERSION = 1
_LITE = {"x-openai-internal-codex-responses-lite": "true"}
# How long to wait for the end of an HTTP body after its last event, to keep the connection.
_LINGER_SECONDS = 0.05


class Attempt:
    """Sends a request and parses its response. It is used once."""

    def __init__(self, model: Model, request: ModelRequest, emit: Emit) -> None:
        self._model = model
        self._connection = model.connection
        self._request = request
        self._emit = emit
        self._trace: Trace | None = None

    async def run(self) -> Parser:
        """Emits the response's deltas and items. Returns it with its `outcome` set."""
        socket = self._connection.socket
        # While the socket is busy a request uses HTTP, unless that is only the warm-up.
        if (
            socket
            and not socket.disabled_because
            and self._request.purpose in ("sample", "warm_up")
        ):
            is_free = not socket.lock.locked() or self._model.warming_up
            if is_free and (response := await self.over_socket(socket)):
                return response
        return await self._over_http()

    async def over_socket(self, socket: "ResponsesSocket") -> Parser | None:
        """Returns None if the socket cannot connect."""
        response = None
        async with socket.lock:
            for _ in range(2):
                if not await socket.connect(await self._headers()):
                    return None
                try:
                    response = await self._exchange_frames(socket)
                except BaseException:
                    # The rest of this response would be read as the next one.
                    socket.close()
                    raise
                if not socket.finish_response(response):
                    break
        return response

    async def _exchange_frames(self, socket: "ResponsesSocket") -> Parser:
        turn_state = self._connection.turn_state(self._request.turn_id)
        frame = encode(socket.increments.frame(self._request, self._model.encoder, turn_state))
        return await self._receive("websocket", frame, partial(socket.stream, frame))

    async def _over_http(self) -> Parser:
        if reason := self._connection.socket and self._connection.socket.disabled_because:
            self._connection.socket = None
            await self._emit([Notice(f"Using HTTP in place of WebSocket: {reason}.")])
        encoder = self._model.encoder
        body = encode(encoder.body(self._request))
        headers = await self._headers(body) | self._connection.turn_state(self._request.turn_id)
        stream = partial(self._connection.http.stream, encoder.path, headers, body)
        return await self._receive("http", body, stream)

    async def _headers(self, body: bytes | None = None) -> dict[str, str]:
        headers = await self._connection.headers(self._model.encoder.path, body)
        if self._model.target.wire == "responses":
            headers |= dict.fromkeys(("session-id", "thread-id"), self._model.target.thread_id)
        elif beta := anthropic.beta(self._model.encoder.target):
            headers["anthropic-beta"] = ",".join(
                filter(None, [headers.get("anthropic-beta"), beta])
            )
        return headers | _LITE if self._model.facts.lite else headers

    async def _receive(
        self, transport: str, body: bytes, stream: Callable[[ResponseBuffer], Awaitable[None]]
    ) -> Parser:
        encoder, buffer = self._model.encoder, ResponseBuffer()
        response = encoder.codec.parser(self._request, encoder.target)
        self._begin_trace(transport, body)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stream, buffer)
            nursery.start_soon(self._emit_when_sent, buffer)
            await self._parse(buffer, response)
            lingers = transport == "http" and response.ended_by_server
            nursery.cancel_scope.relative_deadline = _LINGER_SECONDS if lingers else 0
        self._connection.note_turn_state(self._request.turn_id, buffer.headers | response.headers)
        if isinstance(response.outcome, Fault):
            response.outcome = with_headers(response.outcome, response.headers, time.time())
        if self._trace:
            self._trace.write("end", outcome=response.outcome)
        return response

    async def _emit_when_sent(self, buffer: ResponseBuffer) -> None:
        """An empty batch tells the consumer that the request is on its way."""
        await buffer.request_sent.wait()
        await self._emit([])

    async def _parse(self, buffer: ResponseBuffer, response: Parser) -> None:
        deadline = Deadline(self._connection.policy, trio.current_time())
        while response.outcome is None:
            payloads = await buffer.take(deadline.at)
            if self._trace and payloads:
                self._trace.write("events", data=[p.decode(errors="replace") for p in payloads])
            events = response.feed(payloads or [])
            if payloads is not None:
                deadline.heard(trio.current_time(), response.progress)
            if buffer.closed:
                events += response.end(buffer.fault)
            elif trio.current_time() >= deadline.at:
                events += response.end(dropped(deadline.cause))
            if events:
                await self._emit(events)

    def _begin_trace(self, transport: str, body: bytes) -> None:
        model, endpoint = self._model, self._connection.endpoint
        if model.settings.config.trace:
            path = trace_path(model.settings.caller.home, model.target.thread_id)
            self._trace = Trace(path, self._connection.redact)
            url = endpoint.url(model.encoder.path).partition("?")[0]
            self._trace.write("request", url=url, transport=transport, body=Raw(body))


def trace_path(home: Path, thread_id: str) -> Path:
    return home / "traces" / f"{thread_id}.jsonl"


class Trace:
    """With `trace`, records one request and its raw response as JSON lines, without keys.

    The lines share an id, since two requests may overlap.
    """

    def __init__(self, path: Path, redact: Callable[[str], str]) -> None:
        self._path = path
        self._redact = redact
        self._request = os.urandom(4).hex()

    def write(self, kind: str, **fields: Any) -> None:
        head = {
            "version": _TRACE_VERSION,
            "time": time.time(),
            "request": self._request,
            "kind": kind,
        }
        line = self._redact(encode_lines([head | fields]).decode())
        try:
            private_folder(self._path.parent)
            with open_private(self._path, "ab") as file:
                file.write(line.encode())
        except OSError as error:
            _log.warning("Cannot write the trace %s: %s", self._path, error)

"""A spoken conversation about one thread: a WebSocket to the voice model, and a subscriber."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

import msgspec
import trio
from trio_websocket import ConnectionClosed, HandshakeError, WebSocketConnection

from triode.actors.providers.auth import Authentication, Outgoing
from triode.actors.providers.http import CONNECT_SECONDS
from triode.actors.providers.websocket import handshake, open_stream
from triode.actors.server.threads import LoadedThread, Requester
from triode.actors.system.channels import Event, Question
from triode.pipeline.errors import TriodeError, explained, first_cause
from triode.pipeline.protocol import voice
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.items import TextInput
from triode.pipeline.protocol.notifications import TurnCompleted
from triode.pipeline.protocol.questions import DynamicToolRequest
from triode.pipeline.protocol.requests import TurnInterrupt, TurnStart
from triode.pipeline.wire import realtime
from triode.pipeline.wire.realtime import Call, Conversation, ServerEvent

_MAX_UNSENT = 600  # Messages. A front end sends ten pieces of audio a second.


class _Task(msgspec.Struct):
    prompt: str


class Realtime:
    """It sees the thread's questions only to say that one is waiting, and never answers one.

    Cancelling `scope` ends the conversation, and a turn that it has started goes on.
    """

    def __init__(self, thread: LoadedThread, client: Requester, auth: Authentication) -> None:
        self.scope = trio.CancelScope()
        self.ended = trio.Event()
        self.conversation = Conversation(thread.id, self._send, self._show, trio.current_time)
        self._thread, self._client, self._auth = thread, client, auth
        self._name = auth.endpoint.provider.name
        self._unsent, self._to_send = trio.open_memory_channel[dict[str, Any]](_MAX_UNSENT)
        self._failure: str | None = None

    async def run(
        self,
        model: str,
        on_end: Callable[[], object],
        task_status: trio.TaskStatus[voice.RealtimeStarted],
    ) -> None:
        """Raises `TriodeError` if it cannot begin. After that, the client is told how it ends."""
        started = None
        try:
            self.scope.relative_deadline = CONNECT_SECONDS
            with self.scope:
                path = f"realtime?{urlencode({'model': model})}"
                endpoint = self._auth.endpoint
                headers = await self._auth.headers(Outgoing(endpoint.url(path)))
                async with await open_stream(endpoint) as stream, trio.open_nursery() as nursery:
                    socket = await handshake(nursery, stream, endpoint, path, headers)
                    nursery.start_soon(self._write, socket)
                    started = await self._accepted(socket)
                    self.scope.deadline = math.inf
                    task_status.started(started)
                    self._thread.subscribe(self, knows_turn=True)
                    self._thread.release(self)
                    nursery.start_soon(self._end_with_thread)
                    await self._read(socket)
        except Exception as error:
            self._failure = self._explain(error)
        finally:
            self._thread.unsubscribe(self)
            on_end()
            self.ended.set()
        if not started:
            raise TriodeError(self._failure or f"{self._name} did not begin the conversation.")
        if self._failure:
            self._show(voice.RealtimeError(self._thread.id, self._failure))
        self._show(voice.RealtimeClosed(self._thread.id, "error" if self._failure else "requested"))

    def deliver(self, event: Event) -> None:
        if isinstance(event, Question) and not isinstance(event.request, DynamicToolRequest):
            self.conversation.report("The agent waits for the user's answer on the screen.")
        elif isinstance(event, TurnCompleted):
            turn = event.turn
            if turn.error:
                self.conversation.report(f"The work failed: {turn.error.message}")
            elif turn.status == "interrupted":
                self.conversation.report("The work was interrupted.", aloud=False)
            elif turn.answer:
                self.conversation.report(turn.answer)

    async def wait_until_caught_up(self) -> None:
        """The conversation never holds up its thread."""

    def _show(self, event: Notification) -> None:
        if isinstance(event, voice.RealtimeError):
            event = voice.RealtimeError(event.thread_id, self._redact(event.message))
        self._client.deliver(event)

    def _send(self, event: dict[str, Any]) -> None:
        try:
            self._unsent.send_nowait(event)
        except trio.WouldBlock:
            self._end(f"The connection to {self._name} cannot keep up with the audio.")

    def _end(self, failure: str) -> None:
        self._failure = failure
        self.scope.cancel()

    async def _end_with_thread(self) -> None:
        await self._thread.closed.wait()
        self._end("The thread was closed.")

    async def _write(self, socket: WebSocketConnection) -> None:
        with suppress(ConnectionClosed):  # The reader first gets what the provider said last.
            async for event in self._to_send:
                await socket.send_message(msgspec.json.encode(event).decode())

    async def _accepted(self, socket: WebSocketConnection) -> voice.RealtimeStarted:
        while (event := await _receive(socket)).type != "session.updated":
            if event.error:
                raise TriodeError(f"{self._name} refused the conversation: {event.error.message}")
        return voice.RealtimeStarted(self._thread.id, event.session.id, self._name)

    async def _read(self, socket: WebSocketConnection) -> None:
        while True:
            event = await _receive(socket)
            for call in self.conversation.receive(event):
                try:
                    self.conversation.answer(call, await self._carry_out(call))
                except (TriodeError, msgspec.DecodeError) as error:
                    self.conversation.answer(call, f"That failed: {error}", aloud=True)
            if event.type in ("response.done", "error"):
                self.conversation.respond_if_due()

    async def _carry_out(self, call: Call) -> str:
        thread = self._thread
        if call.name == realtime.HAND_OFF:
            text = msgspec.json.decode(call.arguments, type=_Task).prompt
            heard = self.conversation.heard
            if heard and heard != text:  # The voice model may have left something out.
                text += f"\n\n(Heard: {heard})"
            await thread.call(TurnStart(thread.id, input=(TextInput(text),)), self._client)
            return "The agent has it. Its result will come in a [BACKEND] message."
        if call.name == realtime.STOP:
            if not thread.active_turn:
                raise TriodeError("The agent is not working.")
            await thread.call(TurnInterrupt(thread.id, thread.active_turn), self._client)
        elif call.name != realtime.KEEP_SILENT:
            raise TriodeError(f"There is no function {call.name}.")
        return "Done."

    def _explain(self, raised: Exception) -> str:
        error, name = first_cause(raised), self._name
        if isinstance(error, HandshakeError):
            status = getattr(error, "status_code", None)
            advice = f" Check {self._auth.endpoint.key_source}." * (status in (401, 403))
            return f"{name} refused the conversation, with status {status}.{advice}"
        if isinstance(error, ConnectionClosed):
            reason = error.reason.reason if error.reason else None
            return self._redact(f"{name} closed the conversation. {reason or ''}".strip())
        if isinstance(error, OSError | trio.BrokenResourceError):
            return f"Cannot reach {name} at {self._auth.endpoint.host}: {error.__cause__ or error}"
        if isinstance(error, msgspec.DecodeError):
            return f"{name} sent what is not a realtime event: {error}"
        return self._redact(str(explained(raised)))

    def _redact(self, text: str) -> str:
        return self._auth.endpoint.redact(text, self._auth.key)


async def _receive(socket: WebSocketConnection) -> ServerEvent:
    return msgspec.json.decode(await socket.get_message(), type=ServerEvent)

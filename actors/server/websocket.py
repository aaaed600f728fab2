"""The app server's WebSocket transport, for both the server's end and the client's."""

import socket
import ssl
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TypeAlias

import trio
import trio_websocket
from trio_websocket import ConnectionClosed, ConnectionRejected, WebSocketConnection

from triode.pipeline.errors import TriodeError, first_cause
from triode.pipeline.protocol import jsonrpc
from triode.pipeline.protocol.address import WebAddress

_CLOSING_SECONDS = 1
_CONNECTING_SECONDS = 15
_DRAINING_SECONDS = 3
_ENDED = (trio.BrokenResourceError, trio.ClosedResourceError)
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_Stream: TypeAlias = "trio.SocketStream | trio.SSLStream[trio.SocketStream]"


class Frames:
    """A `Transport` with one message in each WebSocket frame."""

    def __init__(self, websocket: WebSocketConnection) -> None:
        self._websocket = websocket

    async def receive(self) -> list[bytes]:
        try:
            message = await self._websocket.get_message()
        except ConnectionClosed:
            return []
        return [message.encode() if isinstance(message, str) else message]

    async def send(self, messages: list[bytes]) -> None:
        try:
            for message in messages:
                await self._websocket.send_message(message.decode())
        except ConnectionClosed as closed:
            raise trio.BrokenResourceError from closed

    async def close(self) -> None:
        with trio.move_on_after(_CLOSING_SECONDS):
            await self._websocket.aclose()


@asynccontextmanager
async def accept_websocket(stream: trio.abc.Stream, deadline: float) -> AsyncIterator[Frames]:
    async with trio.open_nursery() as reader:
        with trio.fail_at(deadline):
            request = await trio_websocket.wrap_server_stream(
                reader, stream, max_message_size=jsonrpc.MAX_MESSAGE_BYTES, receive_buffer_size=None
            )
            frames = Frames(await request.accept())
        yield frames
        await frames.close()
        reader.cancel_scope.cancel()
    # Closing with input unread would reset the connection, and lose the reason for closing.
    with trio.move_on_after(_DRAINING_SECONDS), suppress(*_ENDED):
        async for _ in stream:
            pass


@asynccontextmanager
async def open_websocket(address: WebAddress, token: str | None) -> AsyncIterator[Frames]:
    frames = None
    try:
        async with trio.open_nursery() as reader:
            with trio.fail_after(_CONNECTING_SECONDS):
                stream = await _connect(address)
            async with stream:
                with trio.fail_after(_CONNECTING_SECONDS):
                    frames = Frames(await _upgrade(reader, stream, address, token))
                yield frames
                await frames.close()
            reader.cancel_scope.cancel()
    except Exception as raised:
        if frames:
            raise
        raise TriodeError(f"Cannot connect to {address}: {_reason(raised)}") from None


def enable_keep_alive(stream: trio.SocketStream) -> None:
    """Detects an end that drops off the network, which sends nothing to say so."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            stream.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def _connect(address: WebAddress) -> _Stream:
    enable_keep_alive(stream := await trio.open_tcp_stream(address.host, address.port))
    if not address.tls:
        return stream
    context = ssl.create_default_context()
    secured = trio.SSLStream(stream, context, server_hostname=address.host, https_compatible=True)
    try:
        await secured.do_handshake()
    except BaseException:
        await trio.aclose_forcefully(secured)
        raise
    return secured


async def _upgrade(
    reader: trio.Nursery, stream: _Stream, address: WebAddress, token: str | None
) -> WebSocketConnection:
    return await trio_websocket.wrap_client_stream(
        reader,
        stream,
        address.authority,
        address.resource,
        extra_headers=[(b"Authorization", f"Bearer {token}".encode())] if token else [],
        max_message_size=sys.maxsize,
        receive_buffer_size=None,
    )


def _reason(raised: BaseException) -> str:
    match error := first_cause(raised):
        case ConnectionRejected(status_code=401):
            return (
                "it needs its token. Put it in a variable, and pass --remote-auth-token-env NAME."
            )
        case ConnectionRejected():
            return f"it answered with HTTP status {error.status_code}."
        case trio.TooSlowError():
            return "it does not answer."
    return _reason(error.__cause__) if error.__cause__ else str(error)

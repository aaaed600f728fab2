"""Listens on a unix socket or a TCP port, and accepts only the clients that may connect."""

import errno
import logging
import os
import socket
import ssl
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.server.app_server import AppServer
from triode.actors.server.peer import Peer
from triode.actors.server.websocket import accept_websocket, enable_keep_alive
from triode.actors.system.files import locked, private_folder, read_text, update_text
from triode.actors.system.handover import GREETING
from triode.actors.system.streams import Lines
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError, first_cause
from triode.pipeline.protocol import jsonrpc
from triode.pipeline.protocol.address import WebAddress
from triode.pipeline.protocol.admission import MAX_HEAD_BYTES, plain_answer
from triode.pipeline.protocol.base import ProtocolError

_log = logging.getLogger(__name__)
_HANDSHAKE_SECONDS = 10
_REFUSING_SECONDS = 0.1
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


class Listening(Struct, frozen=True):
    """The sockets on which the server listens, and what a client needs to connect to them."""

    url: str
    listeners: list[trio.SocketListener]
    token: str | None = None  # None on a unix socket, whose mode keeps others out.
    tls: ssl.SSLContext | None = None
    fork_server: socket.socket | None = None  # It takes the connections of `exec`'s handover.


@asynccontextmanager
async def listen_on_unix_socket(path: Path) -> AsyncIterator[Listening]:
    if sys.platform == "win32":
        from triode.actors.windows.pipes import PipeListener

        try:
            private_folder(path.parent)
            pipe = PipeListener(path)
        except OSError as error:
            raise TriodeError(f"Cannot listen on {path}: {error.strerror}.") from None
        with closing(pipe):
            yield Listening(f"unix://{path}", [pipe])
        return
    with socket.socket(socket.AF_UNIX) as server_socket:
        try:
            private_folder(path.parent)
            with locked(path):
                _remove_stale_socket(path)
                server_socket.bind(str(path))
                path.chmod(0o600)  # Nobody can connect before `listen`.
                server_socket.listen(socket.SOMAXCONN)
        except OSError as error:
            raise TriodeError(f"Cannot listen on {path}: {error.strerror or error}.") from None
        with server_socket.dup():  # No other server may take the path before it is removed.
            try:
                listener = trio.SocketListener(trio.socket.from_stdlib_socket(server_socket))
                yield Listening(f"unix://{path}", [listener])
            finally:
                path.unlink(missing_ok=True)


@asynccontextmanager
async def listen_on_tcp(
    address: WebAddress, token: str, tls: ssl.SSLContext | None
) -> AsyncIterator[Listening]:
    try:
        listeners = await trio.open_tcp_listeners(address.port, host=address.host)
    except OSError as error:
        raise TriodeError(f"Cannot listen on {address}: {error.strerror}.") from None
    host, port, *_ = listeners[0].socket.getsockname()
    yield Listening(str(replace(address, host=host, port=port)), listeners, token, tls)


def read_token(path: Path) -> str:
    if not (token := (read_text(path) or "").strip()):
        raise TriodeError(f"The token file {path} is missing or empty.")
    return token


def own_token(path: Path) -> str:
    """Reads the token, or creates it. It is kept so that clients can connect after a restart."""
    update_text(path, lambda text: text.strip() or os.urandom(32).hex())
    return read_token(path)


def server_tls(certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise TriodeError(f"Cannot use {certificate} with the key {key}: {error}") from None
    return context


async def accept_clients(
    server: AppServer, caller: Caller, listening: Listening, clients: trio.Nursery
) -> None:
    """Serves each client in `clients`. Cancelling this only stops new ones from coming."""

    async def serve(stream: trio.SocketStream) -> None:
        try:
            async with stream:
                await _serve_client(Peer(server, caller, sole=False), listening, stream)
        except Exception as error:  # It must not cancel the other clients.
            _log.warning("a connection failed: %r", first_cause(error))

    async with trio.open_nursery() as accepting:
        for listener in listening.listeners:
            accepting.start_soon(
                _accept, listener, lambda stream: clients.start_soon(serve, stream)
            )


async def _accept(
    listener: trio.SocketListener, serve: Callable[[trio.SocketStream], None]
) -> None:
    """Keeps a spare descriptor, with which to refuse clients once the process has run out."""
    while sys.platform == "win32" and not isinstance(listener, trio.SocketListener):
        serve(await listener.accept())
    async with listener:
        with ExitStack() as spare:
            while True:
                spare.close()
                with suppress(OSError):
                    spare.enter_context(open(os.devnull))
                # Without a descriptor, `accept` fails even when no client waits.
                await trio.lowlevel.wait_readable(listener.socket)
                try:
                    serve(await listener.accept())
                except OSError as error:
                    if error.errno not in _OUT_OF_RESOURCES:
                        raise
                    spare.close()
                    await _refuse_one_client(listener, error)


async def _refuse_one_client(listener: trio.SocketListener, cause: OSError) -> None:
    reason = f"it can take no more clients for now ({cause.strerror})"
    refusal = jsonrpc.failure(None, ProtocolError(reason, ProtocolError.OVERLOADED))
    with trio.move_on_after(_REFUSING_SECONDS):
        try:
            async with await listener.accept() as stream:
                with suppress(trio.BrokenResourceError):
                    await stream.send_all(refusal + b"\n")
        except OSError:  # Another task took the descriptor.
            await trio.sleep_forever()


async def _serve_client(peer: Peer, listening: Listening, connected: trio.SocketStream) -> None:
    """Tells from the first bytes whether the client speaks JSON lines, plain HTTP or WebSocket."""
    stream: trio.abc.Stream = connected
    if listening.token:
        enable_keep_alive(connected)
    if listening.tls:
        stream = trio.SSLStream(connected, listening.tls, server_side=True, https_compatible=True)
    with trio.fail_after(_HANDSHAKE_SECONDS) as handshake:
        head = await _read_head(stream)
    incoming = trio.StapledStream(stream, _WithHead(head, stream))
    if head.startswith(b"{") and not listening.token:
        await peer.serve(Lines(incoming, stream))
    elif head == GREETING and listening.fork_server:
        socket.send_fds(listening.fork_server, [b"."], [connected.socket.fileno()])
    elif answer := plain_answer(head, listening.token):
        with suppress(trio.BrokenResourceError):
            await stream.send_all(answer)
    else:
        async with accept_websocket(incoming, handshake.deadline) as frames:
            await peer.serve(frames)


async def _read_head(stream: trio.abc.ReceiveStream) -> bytes:
    """Reads up to the end of an HTTP head, or enough to see that it is JSON instead."""
    head = b""
    async for data in stream:
        head += data
        if head.startswith(b"{") or b"\r\n\r\n" in head or len(head) > MAX_HEAD_BYTES:
            break
    return head


class _WithHead(trio.abc.ReceiveStream):
    """A stream that first gives the bytes which were already read from it."""

    def __init__(self, head: bytes, rest: trio.abc.ReceiveStream) -> None:
        self._head = head
        self._rest = rest

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        head, self._head = self._head, b""
        return head or await self._rest.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self._rest.aclose()


def _remove_stale_socket(path: Path) -> None:
    """A server that was killed leaves its socket behind. Anything else there is not ours."""
    if not path.is_socket():
        return None
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            return path.unlink()
    raise TriodeError(f"A server is already listening on {path}.")

"""Listening on a unix socket or a TCP port, and letting in only those who may."""

import errno
import logging
import os
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.server.app_server import AppServer, open_app_server
from triode.actors.server.peer import Peer
from triode.actors.server.websocket import accept_websocket, notice_silence
from triode.actors.system.files import locked, private_folder, read_text, update_text
from triode.actors.system.streams import Lines, StandardInput, StandardOutput
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError, first_cause
from triode.pipeline.protocol import jsonrpc
from triode.pipeline.protocol.address import WebAddress
from triode.pipeline.protocol.admission import MAX_HEAD_BYTES, plain_answer
from triode.pipeline.protocol.base import ProtocolError

# MERGED actors/server/listeners: Listening on a unix socket or a TCP port, and letting in only those who may.
_log = logging.getLogger(__name__)
_GREETING_SECONDS = 10
_REFUSING_SECONDS = 0.1
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


class Door(Struct, frozen=True):
    url: str
    listeners: list[trio.SocketListener]
    token: str | None = None  # None on a unix socket, whose mode keeps others out.
    tls: ssl.SSLContext | None = None


@asynccontextmanager
async def open_unix_door(path: Path) -> AsyncIterator[Door]:
    with socket.socket(socket.AF_UNIX) as listening:
        try:
            private_folder(path.parent)
            with locked(path):
                _clear_stale(path)
                listening.bind(str(path))
                path.chmod(0o600)  # Nobody can connect before `listen`.
                listening.listen(socket.SOMAXCONN)
        except OSError as error:
            raise TriodeError(f"Cannot listen on {path}: {error.strerror or error}.") from None
        with listening.dup():  # Keeps the socket alive, and so the path ours, until it is removed.
            try:
                listener = trio.SocketListener(trio.socket.from_stdlib_socket(listening))
                yield Door(f"unix://{path}", [listener])
            finally:
                path.unlink(missing_ok=True)


@asynccontextmanager
async def open_tcp_door(
    address: WebAddress, token: str, tls: ssl.SSLContext | None
) -> AsyncIterator[Door]:
    try:
        listeners = await trio.open_tcp_listeners(address.port, host=address.host)
    except OSError as error:
        raise TriodeError(f"Cannot listen on {address}: {error.strerror}.") from None
    host, port, *_ = listeners[0].socket.getsockname()
    yield Door(str(replace(address, host=host, port=port)), listeners, token, tls)


def read_token(path: Path) -> str:
    if not (token := (read_text(path) or "").strip()):
        raise TriodeError(f"The token file {path} is missing or empty.")
    return token


def own_token(path: Path) -> str:
    """Made once, so that clients still get in after a restart."""
    update_text(path, lambda text: text.strip() or os.urandom(32).hex())
    return read_token(path)


def server_tls(certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise TriodeError(f"Cannot use {certificate} with the key {key}: {error}") from None
    return context


async def admit(server: AppServer, caller: Caller, door: Door, clients: trio.Nursery) -> None:
    """Serves each client in `clients`. Cancelling this only stops new ones from coming."""

    async def serve(stream: trio.SocketStream) -> None:
        try:
            await _greet(Peer(server, caller, sole=False), door, stream)
        except Exception as error:  # One client's fault is not the others'.
            _log.warning("a connection failed: %r", first_cause(error))

    async with trio.open_nursery() as listening:
        for listener in door.listeners:
            listening.start_soon(
                _accept, listener, lambda stream: clients.start_soon(serve, stream)
            )


async def _accept(
    listener: trio.SocketListener, serve: Callable[[trio.SocketStream], None]
) -> None:
    """Out of descriptors, it uses a spare one to tell each client so, and none is left waiting."""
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
                    await _turn_away(listener, error)


async def _turn_away(listener: trio.SocketListener, cause: OSError) -> None:
    reason = f"it can take no more clients for now ({cause.strerror})"
    refusal = jsonrpc.failure(None, ProtocolError(reason, ProtocolError.OVERLOADED))
    with trio.move_on_after(_REFUSING_SECONDS):
        try:
            async with await listener.accept() as stream:
                with suppress(trio.BrokenResourceError):
                    await stream.send_all(refusal + b"\n")
        except OSError:  # Another task took the descriptor.
            await trio.sleep_forever()


async def _greet(peer: Peer, door: Door, connected: trio.SocketStream) -> None:
    stream: trio.abc.Stream = connected
    if door.token:
        notice_silence(connected)
    if door.tls:
        stream = trio.SSLStream(connected, door.tls, server_side=True, https_compatible=True)
    with trio.fail_after(_GREETING_SECONDS) as greeting:
        head = await _read_head(stream)
    replayed = trio.StapledStream(stream, _Replayed(head, stream))
    if head.startswith(b"{") and not door.token:
        await peer.serve(Lines(replayed, stream))
    elif answer := plain_answer(head, door.token):
        with suppress(trio.BrokenResourceError):
            await stream.send_all(answer)
    else:
        async with accept_websocket(replayed, greeting.deadline) as frames:
            await peer.serve(frames)


async def _read_head(stream: trio.abc.ReceiveStream) -> bytes:
    """Up to the end of an HTTP head, or enough to see that it is JSON instead."""
    head = b""
    async for data in stream:
        head += data
        if head.startswith(b"{") or b"\r\n\r\n" in head or len(head) > MAX_HEAD_BYTES:
            break
    return head


class _Replayed(trio.abc.ReceiveStream):
    def __init__(self, head: bytes, rest: trio.abc.ReceiveStream) -> None:
        self._head = head
        self._rest = rest

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        head, self._head = self._head, b""
        return head or await self._rest.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self._rest.aclose()


def _clear_stale(path: Path) -> None:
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


# MERGED actors/server/serving: An app server as a process of its own, from its first client to its orderly end.
# Takes clients until it is cancelled, and serves each in the nursery.
Intake = Callable[[AppServer, trio.Nursery], Awaitable[None]]

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PARTING_SECONDS = 5  # For clients to read how their turns ended.


async def serve(intake: Intake) -> None:
    """Until a signal or a client stops it."""
    with trio.open_signal_receiver(*_SIGNALS) as signals:
        async with open_app_server() as server, trio.open_nursery() as clients:
            async with trio.open_nursery() as taking:
                taking.start_soon(intake, server, clients)
                taking.start_soon(_stop_on_signal, server, signals)
                await server.stopping.wait()
                taking.cancel_scope.cancel()
            clients.cancel_scope.relative_deadline = _PARTING_SECONDS
            await server.wind_down()


async def serve_standard_streams(caller: Caller) -> None:
    async def sole_client(server: AppServer) -> None:
        peer = Peer(server, caller, sole=True)
        await peer.serve(Lines(StandardInput(), StandardOutput(1)))
        if peer.dropped_for:
            raise peer.dropped_for
        server.stopping.set()

    async def intake(server: AppServer, clients: trio.Nursery) -> None:
        clients.start_soon(sole_client, server)

    await serve(intake)


async def _stop_on_signal(server: AppServer, signals: AsyncIterator[int]) -> None:
    await anext(signals)
    server.stopping.set()

"""Connects to an app server in another process: the daemon, or one at an address."""

import logging
import math
import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import outcome
import trio
from msgspec.structs import replace

from triode.actors.server.outbox import Outbox
from triode.actors.system.channels import Event, PendingRequests, Question, Reply
from triode.actors.system.installation import installed_build, running_build
from triode.actors.system.streams import Lines
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import catalog, jsonrpc
from triode.pipeline.protocol.address import daemon_socket, parse_address
from triode.pipeline.protocol.base import ProtocolError, Request, Result, Transport
from triode.pipeline.protocol.handshake import ConnectionClose, Initialize, Initialized
from triode.pipeline.protocol.items import ImageInput, Input, LocalImageInput
from triode.pipeline.protocol.requests import TurnStart
from triode.version import __version__

_log = logging.getLogger(__name__)
_INITIALIZE_SECONDS = 10
_CLOSE_SECONDS = 10
_SOL_LOCAL, _LOCAL_PEERPID = 0, 2  # These socket options of macOS are missing from `socket`.


class RemoteClient:
    """A `Client` that speaks JSON-RPC over a transport. `open_remote_client` owns it.

    It stops reading while many events are unread and no call is waiting, which passes back-pressure
    on to the server. Cancelling `call` abandons the answer, but the request still runs.
    """

    def __init__(self, transport: Transport) -> None:
        self.disconnected = trio.Event()
        self._transport = transport
        self._calls = PendingRequests[jsonrpc.Envelope | None]()  # None if the connection ends.
        self._events, self._outgoing = Outbox(), Outbox()
        self._paused = trio.CancelScope()
        self._close_reason = "the connection to the app server was lost"

    async def call(self, request: Request[Result]) -> Result:
        if self.disconnected.is_set():
            raise TriodeError(self._close_reason)
        with self._calls.open() as (id, responses):
            self._outgoing.put(jsonrpc.request(id, request))
            self._paused.cancel()
            if (response := await responses.receive()) is None:
                raise TriodeError(self._close_reason)
        result: Result = response.outcome(request.result_type(), is_ours=True)
        return result

    async def receive(self) -> list[Event]:
        return cast(list[Event], await self._events.take())

    async def write(self) -> None:
        with suppress(trio.BrokenResourceError):
            while True:
                await self._transport.send(cast(list[bytes], await self._outgoing.take()))

    async def read(self) -> None:
        try:
            while messages := await self._transport.receive():
                for data in messages:
                    self._handle(jsonrpc.parse_unbounded(data))
                if not self._calls:  # Otherwise read on, as a response may follow many events.
                    with trio.CancelScope() as self._paused:
                        await self._events.wait_until_below()
        finally:
            self.disconnected.set()
            self._events.close(self._close_reason)
            self._calls.deliver_to_all(None)

    def _handle(self, message: jsonrpc.Envelope) -> None:
        if message.method is not None:
            try:
                self._events.put(self._event(message.method, message))
            except (KeyError, ProtocolError) as error:  # The server is of another version.
                _log.warning("cannot read %s: %r", message.method, error)
                if message.id is not None:
                    self._answer(
                        message.id, outcome.Error(TriodeError("The client cannot ask it."))
                    )
        elif message.id is None:
            self._close_reason = jsonrpc.typed(message.error, jsonrpc.Failure).message
        else:
            self._calls.deliver(message.id, message)

    def _event(self, method: str, message: jsonrpc.Envelope) -> object:
        if not isinstance(message.id, int):
            return jsonrpc.typed(message.params, catalog.notifications()[method], is_ours=True)
        request = jsonrpc.typed(message.params, catalog.server_requests()[method], is_ours=True)
        return Question(message.id, request, Reply(partial(self._answer, message.id)))

    def _answer(self, id: jsonrpc.Id, answer: outcome.Maybe[Any]) -> None:
        self._outgoing.put(jsonrpc.response(id, answer.unwrap))


class ImageInliningClient:
    """A `Client` of a server that cannot read this machine's files, so images go in the request."""

    def __init__(self, client: RemoteClient) -> None:
        self._client = client

    async def call(self, request: Request[Result]) -> Result:
        if given := getattr(request, "input", None):
            parts = tuple([await _with_image_inlined(part) for part in given])
            request = cast(Request[Result], replace(cast(TurnStart, request), input=parts))
        return await self._client.call(request)

    async def receive(self) -> list[Event]:
        return await self._client.receive()


async def join_daemon(
    stack: AsyncExitStack, home: Path, initialize: Initialize
) -> RemoteClient | None:
    """Returns None if no usable daemon runs, in which case the caller runs its own server."""
    try:
        async with AsyncExitStack() as attempt:
            client, mismatch = await attempt.enter_async_context(open_daemon(home, initialize))
            if mismatch is None:
                stack.push_async_exit(attempt.pop_all())
                return client
        problem = f"{mismatch}; `triode daemon start` replaces it."
    except* TriodeError as errors:
        problem = str(errors.exceptions[0])
    print(f"{problem} Going on without it.", file=sys.stderr)
    return None


async def join_remote(
    stack: AsyncExitStack, caller: Caller, initialize: Initialize
) -> ImageInliningClient:
    assert caller.server
    client = await stack.enter_async_context(
        open_remote_client(await _open_transport(stack, caller))
    )
    await _initialize(client, initialize, f"The server at {caller.server}")
    return ImageInliningClient(client)


@asynccontextmanager
async def open_remote_client(transport: Transport) -> AsyncIterator[RemoteClient]:
    """However the block ends, it waits for the server to end this client's work."""
    client = RemoteClient(transport)
    async with trio.open_nursery() as nursery:
        transfer = trio.CancelScope(shield=True)
        nursery.start_soon(_read_and_write, client, transfer)
        try:
            yield client
        finally:
            with trio.move_on_after(_CLOSE_SECONDS, shield=True), suppress(TriodeError):
                await client.call(ConnectionClose())
            transfer.cancel()


@asynccontextmanager
async def open_daemon(
    home: Path, initialize: Initialize
) -> AsyncIterator[tuple[RemoteClient, str | None] | tuple[None, None]]:
    """Yields a client of this user's daemon, if one runs, and how its code differs from ours."""
    if (stream := await _connect_to_daemon(home)) is None:
        yield None, None
        return
    async with stream, open_remote_client(Lines(stream, stream, math.inf)) as client:
        yield (
            client,
            _version_mismatch(
                await _initialize(client, initialize, f"The daemon at {daemon_socket(home)}")
            ),
        )


async def daemon_pid(home: Path) -> int | None:
    """Asks the kernel, which also works for a daemon that can no longer accept connections."""
    if (stream := await _connect_to_daemon(home)) is None:
        return None
    async with stream:
        if sys.platform == "win32":
            return stream.server_pid
        if sys.platform == "linux":
            found = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        else:
            found = stream.getsockopt(_SOL_LOCAL, _LOCAL_PEERPID, 4)
    return int.from_bytes(found[:4], sys.byteorder) or None  # 0 is in another process namespace.


async def _read_and_write(client: RemoteClient, scope: trio.CancelScope) -> None:
    with scope:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.write)
            await client.read()
            nursery.cancel_scope.cancel()


async def _connect_to_daemon(home: Path) -> trio.SocketStream | None:
    path = daemon_socket(home)
    with suppress(OSError):
        # `Initialize` holds the caller's keys, so it goes to no other user's socket.
        owner = path.stat().st_uid
        if sys.platform == "win32" or owner == os.geteuid():
            return await _open_local_socket(path)
    return None


async def _open_local_socket(path: Path) -> trio.SocketStream:
    if sys.platform == "win32":
        from triode.actors.windows.pipes import connect

        return await connect(path)  # It checks the pipe's owner.
    return await trio.open_unix_socket(path)


def _version_mismatch(daemon: Initialized) -> str | None:
    if daemon.server_info.version != __version__:
        return f"The daemon is triode {daemon.server_info.version}"
    if daemon.build != (running_build() or installed_build()):
        return "The daemon runs another installation of triode"
    return None


async def _open_transport(stack: AsyncExitStack, caller: Caller) -> Transport:
    address = parse_address(caller.server or "", caller.home)
    if not isinstance(address, Path):
        from triode.actors.server.websocket import open_websocket

        return await stack.enter_async_context(open_websocket(address, _token(caller)))
    try:
        stream = await stack.enter_async_context(await _open_local_socket(address))
    except OSError as error:
        raise TriodeError(f"Cannot connect to {address}: {error.strerror or error}.") from None
    return Lines(stream, stream, math.inf)


def _token(caller: Caller) -> str | None:
    if (name := caller.server_token_variable) is None:
        return None
    token = caller.env.get(name, "").strip()
    if not (token and token.isprintable()):
        raise TriodeError(f"--remote-auth-token-env names ${name}, which holds no token.")
    return token


async def _initialize(client: RemoteClient, initialize: Initialize, who: str) -> Initialized:
    try:
        with trio.fail_after(_INITIALIZE_SECONDS):
            return await client.call(initialize)
    except trio.TooSlowError:
        client.disconnected.set()
        raise TriodeError(f"{who} does not answer.") from None
    except TriodeError as error:
        raise TriodeError(f"{who} refused: {error}.") from None


async def _with_image_inlined(part: Input) -> Input:
    if not isinstance(part, LocalImageInput):
        return part
    from triode.actors.system.files import as_spelled_on_disk
    from triode.actors.system.images import load_image

    return ImageInput((await load_image(as_spelled_on_disk(Path(part.path)))).url)

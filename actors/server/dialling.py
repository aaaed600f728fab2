"""Reaching the daemon, or a server at an address."""

import math
import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import cast

import trio
from msgspec.structs import replace

from triode import __version__
from triode.actors.installation import installed_build, running_build
from triode.actors.lines import Lines
from triode.actors.question import Event
from triode.actors.server.remote import RemoteClient, open_remote_client
from triode.pipeline.config.settings import Launch
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.address import daemon_socket, parse_address
from triode.pipeline.protocol.base import Request, Result
from triode.pipeline.protocol.handshake import Initialize, Initialized
from triode.pipeline.protocol.items import ImageInput, Input, LocalImageInput
from triode.pipeline.protocol.requests import TurnStart, TurnSteer
from triode.pipeline.protocol.transport import Transport

_GREETING_SECONDS = 10
_SOL_LOCAL, _LOCAL_PEERPID = 0, 2  # Of macOS.


@asynccontextmanager
async def open_daemon(
    home: Path, hello: Initialize
) -> AsyncIterator[tuple[RemoteClient, str | None] | tuple[None, None]]:
    """The daemon's client, if this user has one running, and how its code differs from ours."""
    if (stream := await _connect(home)) is None:
        yield None, None
        return
    async with stream, open_remote_client(Lines(stream, stream, math.inf)) as client:
        yield (
            client,
            _difference(await _greet(client, hello, f"The daemon at {daemon_socket(home)}")),
        )


async def daemon_pid(home: Path) -> int | None:
    """The system tells it, even of a daemon that can accept no connection."""
    if (stream := await _connect(home)) is None:
        return None
    async with stream:
        if sys.platform == "linux":
            found = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        else:
            found = stream.getsockopt(_SOL_LOCAL, _LOCAL_PEERPID, 4)
    return int.from_bytes(found[:4], sys.byteorder) or None  # 0 is in another process namespace.


async def _connect(home: Path) -> trio.SocketStream | None:
    path = daemon_socket(home)
    with suppress(OSError):
        # The greeting holds the caller's keys, so it goes to no other user's socket.
        if path.stat().st_uid == os.geteuid():
            return await trio.open_unix_socket(path)
    return None


def _difference(daemon: Initialized) -> str | None:
    if daemon.server_info.version != __version__:
        return f"The daemon is triode {daemon.server_info.version}"
    if daemon.build != (running_build() or installed_build()):
        return "The daemon runs another installation of triode"
    return None


async def join_daemon(stack: AsyncExitStack, home: Path, hello: Initialize) -> RemoteClient | None:
    """None if the caller had better run by itself."""
    try:
        async with AsyncExitStack() as attempt:
            client, difference = await attempt.enter_async_context(open_daemon(home, hello))
            if difference is None:
                stack.push_async_exit(attempt.pop_all())
                return client
        problem = f"{difference}; `triode daemon start` replaces it."
    except* TriodeError as errors:
        problem = str(errors.exceptions[0])
    print(f"{problem} Going on without it.", file=sys.stderr)
    return None


class FarClient:
    """The server cannot read this machine's files, so images travel in the request."""

    def __init__(self, client: RemoteClient) -> None:
        self._client = client

    async def call(self, request: Request[Result]) -> Result:
        if isinstance(request, TurnStart | TurnSteer):
            parts = tuple([await _portable(part) for part in request.input])
            request = cast(Request[Result], replace(cast(TurnStart, request), input=parts))
        return await self._client.call(request)

    async def receive(self) -> list[Event]:
        return await self._client.receive()


async def join_remote(stack: AsyncExitStack, launch: Launch, hello: Initialize) -> FarClient:
    assert launch.server
    client = await stack.enter_async_context(open_remote_client(await _dial(stack, launch)))
    await _greet(client, hello, f"The server at {launch.server}")
    return FarClient(client)


async def _dial(stack: AsyncExitStack, launch: Launch) -> Transport:
    address = parse_address(launch.server or "", launch.home)
    if not isinstance(address, Path):
        from triode.actors.server.websocket import open_websocket

        return await stack.enter_async_context(open_websocket(address, _token(launch)))
    try:
        stream = await stack.enter_async_context(await trio.open_unix_socket(address))
    except OSError as error:
        raise TriodeError(f"Cannot connect to {address}: {error.strerror or error}.") from None
    return Lines(stream, stream, math.inf)


def _token(launch: Launch) -> str | None:
    if (name := launch.server_token_variable) is None:
        return None
    token = launch.env.get(name, "").strip()
    if not (token and token.isprintable()):
        raise TriodeError(f"--remote-auth-token-env names ${name}, which holds no token.")
    return token


async def _greet(client: RemoteClient, hello: Initialize, who: str) -> Initialized:
    try:
        with trio.fail_after(_GREETING_SECONDS):
            return await client.call(hello)
    except trio.TooSlowError:
        client.hung_up.set()
        raise TriodeError(f"{who} does not answer.") from None
    except TriodeError as error:
        raise TriodeError(f"{who} refused: {error}.") from None


async def _portable(part: Input) -> Input:
    if not isinstance(part, LocalImageInput):
        return part
    from triode.actors.images import load_image

    return ImageInput((await load_image(Path(part.path))).url)

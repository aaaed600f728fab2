"""A session's proxy, which is the only way from its sandbox to the network.

It serves HTTP proxy requests, and the plain connections that the listener sends to it.
"""

import base64
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, unquote, urlsplit

import trio

from triode.actors.sandbox.relay import join, serve_connections
from triode.actors.sandbox.route import Route
from triode.actors.supervisor.messages import PLAIN_CONNECTED
from triode.actors.supervisor.ports import listening_ports
from triode.pipeline.hosts import is_localhost
from triode.pipeline.models.endpoint import proxy_for
from triode.pipeline.sandbox.proxy_requests import BadRequest, ProxyRequest, parse_request, refusal

if TYPE_CHECKING:
    from triode.actors.sandbox.watching import OwnServers

_MAX_HEAD_BYTES = 2**16
_TIMEOUT_SECONDS = 30


class Proxy:
    """Serves one `Sandbox`. Each command has a token, which it sends as the proxy's password."""

    def __init__(
        self, env: dict[str, str], is_forwarded: Callable[[int], bool], own: "OwnServers | None"
    ) -> None:
        """`env` is the user's own, and may name an upstream proxy.

        With `own`, commands reach the session's own servers through here too.
        """
        self._own = own
        self._env = env
        self._is_forwarded = is_forwarded
        self._routes: dict[str, Route] = {}

    def add(self, token: str, route: Route) -> None:
        self._routes[token] = route

    def remove(self, token: str) -> None:
        for connection in self._routes.pop(token).connections:
            connection.cancel()

    async def serve(self, listener: socket.socket) -> None:
        await serve_connections(listener, self._serve_client)

    async def _serve_client(self, client: trio.SocketStream) -> None:
        try:
            await self._answer(client)
        except BadRequest as error:
            with suppress(trio.BrokenResourceError):
                await client.send_all(refusal(error.status, str(error)))

    async def _answer(self, client: trio.SocketStream) -> None:
        head, body = await _read_head(client)
        request = parse_request(head)
        if not (route := self._routes.get(request.token)):
            raise BadRequest(407, "Use the address in $HTTPS_PROXY, with its password.")
        if request.method == "PLAIN" and not self._leads_anywhere(request, route):
            raise BadRequest(502, "Nothing listens there.")
        with trio.CancelScope() as connection:
            route.connections.add(connection)
            try:
                await self._relay(client, request, body, route)
            finally:
                route.connections.discard(connection)

    def _leads_anywhere(self, request: ProxyRequest, route: Route) -> bool:
        """A command that waits for its own server to start must cause no question."""
        if self._is_forwarded(request.port):
            return False
        is_granted = route.hosts_for(request).admits(request.host, request.port)
        return is_granted or request.port in listening_ports()

    async def _relay(
        self, client: trio.SocketStream, request: ProxyRequest, body: bytes, route: Route
    ) -> None:
        server = upstream = None
        if self._own and is_localhost(request.host):
            server = await self._own.connect(request.port)
            is_granted = route.hosts.admits("127.0.0.1", request.port)
            if not (server or is_granted or await self._own.is_the_users(request.port)):
                return  # With no answer, a command that waits for its server goes on waiting.
        if not server:
            addresses = await route.admit(request)
            upstream = _upstream_proxy(request, self._env)
            server = await _connect(request, addresses, upstream)
        with server.socket:
            early = b""
            if request.is_tunnel:
                early = await _tunnel_through(server, request, upstream) if upstream else b""
                is_plain = request.method == "PLAIN"
                connected = PLAIN_CONNECTED if is_plain else b"HTTP/1.1 200 Connected\r\n\r\n"
                await client.send_all(connected + early)
            elif upstream:
                body = request.for_proxy(_credentials(upstream)) + body
            else:
                body = request.for_server() + body
            registries = route.registries.at(request.host, request.port)
            if route.mirrors and any(registry.authorization for registry in registries):
                await route.mirrors.relay(client, server, body, registries)
            else:
                await server.send_all(body)
                await join(client, server)


async def _connect(
    request: ProxyRequest, addresses: list[str], upstream: SplitResult | None
) -> trio.SocketStream:
    if not (addresses or upstream):  # In some networks only the proxy can look names up.
        raise BadRequest(502, f"Cannot find the host {request.host}.")
    try:
        with trio.fail_after(_TIMEOUT_SECONDS):
            if upstream:
                return await trio.open_tcp_stream(upstream.hostname or "", upstream.port or 80)
            for address in addresses[:-1]:
                with suppress(OSError), trio.move_on_after(3):
                    return await trio.open_tcp_stream(address, request.port)
            return await trio.open_tcp_stream(addresses[-1], request.port)
    except (OSError, trio.TooSlowError):
        raise BadRequest(502, f"Cannot connect to {request.host}:{request.port}.") from None


async def _tunnel_through(
    server: trio.SocketStream, request: ProxyRequest, upstream: SplitResult
) -> bytes:
    """Returns what the host has sent already. After a refusal, the proxy would take any request."""
    await server.send_all(request.for_proxy(_credentials(upstream)))
    head, early = await _read_head(server)
    status = re.match(rb"HTTP/\S+ (\d{3})", head)
    if not (status and status[1].startswith(b"2")):
        code = status[1].decode() if status else "no status"
        raise BadRequest(502, f"The user's proxy refused {request.authority} with {code}.")
    return early


def _upstream_proxy(request: ProxyRequest, env: dict[str, str]) -> SplitResult | None:
    address = proxy_for(f"{'https' if request.is_tunnel else 'http'}://{request.authority}", env)
    if address and not address.lower().startswith("http://"):
        raise BadRequest(502, "The sandbox can go on only through an http:// proxy.")
    return urlsplit(address) if address else None


def _credentials(proxy: SplitResult) -> str | None:
    pair = f"{unquote(proxy.username or '')}:{unquote(proxy.password or '')}"
    return base64.b64encode(pair.encode()).decode() if proxy.username else None


async def _read_head(stream: trio.SocketStream) -> tuple[bytes, bytes]:
    received = b""
    with trio.fail_after(_TIMEOUT_SECONDS):
        while b"\r\n\r\n" not in received:
            if len(received) > _MAX_HEAD_BYTES or not (data := await stream.receive_some()):
                raise BadRequest(400, "The HTTP head is incomplete or too long.")
            received += data
    head, _, body = received.partition(b"\r\n\r\n")
    return head, body

"""A session's HTTP proxy, which is the only way from its sandbox to the network."""

import base64
import logging
import re
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import SplitResult, unquote, urlsplit

import trio
from msgspec import Struct, field

from triode.pipeline.hosts import Hosts
from triode.pipeline.models.endpoint import proxy_for
from triode.pipeline.sandbox.proxy_requests import BadRequest, ProxyRequest, parse_request, refusal

AskHost = Callable[[str, int], Awaitable[bool]]
OnConnection = Callable[[str, int, bool], object]

_MAX_HEAD_BYTES = 2**16
# A command must not be able to use up triode's descriptors.
_MAX_CONNECTIONS = 128
_TIMEOUT_SECONDS = 30

_log = logging.getLogger(__name__)


class ProxyRoute(Struct):
    """The hosts that one command may reach. Its connections and questions end with it."""

    hosts: Hosts
    ask_host: AskHost | None
    on_connection: OnConnection | None
    blocked: list[str]
    answers: dict[str, bool] = {}
    asking: trio.Lock = field(default_factory=trio.Lock)
    connections: set[trio.CancelScope] = set()

    async def permits(self, host: str, port: int) -> bool:
        verdict = self.hosts.judge(host)
        if verdict != "ask" or not self.ask_host:
            return verdict == "allow"
        async with self.asking:
            if host not in self.answers:
                self.answers[host] = await self.ask_host(host, port)
        return self.answers[host]

    def record(self, request: ProxyRequest, blocked: str | None) -> None:
        if blocked and blocked not in self.blocked:
            self.blocked.append(blocked)
        if self.on_connection:
            self.on_connection(request.host, request.port, not blocked)


class Proxy:
    """Serves one `Sandbox`. Each command has a token, which it sends as the proxy's password."""

    def __init__(self, listener: socket.socket, env: dict[str, str]) -> None:
        """`listener` is bound already. `env` is the user's own, and may name an upstream proxy."""
        self._env = env
        listener.listen()
        listener.setblocking(False)
        self._listener = listener
        self._routes: dict[str, ProxyRoute] = {}

    def url(self, token: str) -> str:
        return f"http://triode:{token}@127.0.0.1:{self._listener.getsockname()[1]}"

    def add(self, token: str, route: ProxyRoute) -> None:
        self._routes[token] = route

    def remove(self, token: str) -> None:
        for connection in self._routes.pop(token).connections:
            connection.cancel()

    async def serve(self) -> None:
        slots = trio.Semaphore(_MAX_CONNECTIONS)
        async with trio.open_nursery() as nursery:
            while True:
                await slots.acquire()
                nursery.start_soon(self._serve_client, await self._accept(), slots)

    async def _accept(self) -> trio.SocketStream:
        while True:
            await trio.lowlevel.wait_readable(self._listener)
            try:
                return trio.SocketStream(trio.socket.from_stdlib_socket(self._listener.accept()[0]))
            except OSError:
                await trio.sleep(0.05)

    async def _serve_client(self, client: trio.SocketStream, slots: trio.Semaphore) -> None:
        try:
            await self._answer(client)
        except BadRequest as error:
            with suppress(trio.BrokenResourceError):
                await client.send_all(refusal(error.status, str(error)))
        except Exception:  # Whatever a connection meets, the session goes on.
            _log.info("A proxied connection failed", exc_info=True)
        finally:
            client.socket.close()
            slots.release()

    async def _answer(self, client: trio.SocketStream) -> None:
        head, body = await _read_head(client)
        request = parse_request(head)
        if not (route := self._routes.get(request.token)):
            raise BadRequest(407, "Use the address in $HTTPS_PROXY, with its password.")
        with trio.CancelScope() as connection:
            route.connections.add(connection)
            try:
                await _relay(client, request, body, route, self._env)
            finally:
                route.connections.discard(connection)


async def _relay(
    client: trio.SocketStream,
    request: ProxyRequest,
    body: bytes,
    route: ProxyRoute,
    env: dict[str, str],
) -> None:
    addresses = await _admitted_addresses(request, route)
    upstream = _upstream_proxy(request, env)
    if not (addresses or upstream):  # In some networks only the proxy can look names up.
        raise BadRequest(502, f"Cannot find the host {request.host}.")
    try:
        with trio.fail_after(_TIMEOUT_SECONDS):
            if upstream:
                server = await trio.open_tcp_stream(upstream.hostname or "", upstream.port or 80)
            else:
                server = await _connect(addresses, request.port)
    except (OSError, trio.TooSlowError):
        raise BadRequest(502, f"Cannot connect to {request.host}:{request.port}.") from None
    with server.socket:
        if request.is_tunnel:
            early = await _tunnel_through(server, request, upstream) if upstream else b""
            await client.send_all(b"HTTP/1.1 200 Connected\r\n\r\n" + early)
        elif upstream:
            await server.send_all(request.for_proxy(_credentials(upstream)))
        else:
            await server.send_all(request.for_server())
        await server.send_all(body)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_pump, client, server, nursery.cancel_scope)
            nursery.start_soon(_pump, server, client, nursery.cancel_scope)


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


async def _admitted_addresses(request: ProxyRequest, route: ProxyRoute) -> list[str]:
    """The host's allowed addresses. Connect to these: a second DNS lookup might differ."""
    host = request.host
    if not await route.permits(host, request.port):
        route.record(request, blocked=host)
        raise BadRequest(403, f"The sandbox blocked {host}: it is not an allowed host.")
    addresses = await _look_up(host, request.port)
    hosts = route.hosts.allowing([host] if route.answers.get(host) else [])
    admitted = list(filter(hosts.admits, addresses))
    route.record(request, blocked=addresses[0] if addresses and not admitted else None)
    if addresses and not admitted:
        raise BadRequest(403, f"The sandbox blocked {host}: {addresses[0]} is private or denied.")
    return admitted


async def _look_up(host: str, port: int) -> list[str]:
    with suppress(OSError):
        found = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        return [str(entry[4][0]) for entry in found]
    return []


async def _connect(addresses: list[str], port: int) -> trio.SocketStream:
    for address in addresses[:-1]:
        with suppress(OSError), trio.move_on_after(3):
            return await trio.open_tcp_stream(address, port)
    return await trio.open_tcp_stream(addresses[-1], port)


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


async def _pump(source: trio.SocketStream, sink: trio.SocketStream, both: trio.CancelScope) -> None:
    try:
        async for data in source:
            await sink.send_all(data)
        await sink.send_eof()
    except trio.BrokenResourceError:
        both.cancel()

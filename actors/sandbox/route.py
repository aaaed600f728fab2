"""What one command may reach through the proxy, and what the user is asked if it wants more."""

import socket
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import trio
from msgspec import Struct, field
from msgspec.structs import replace

from triode.pipeline.hosts import (
    Hosts,
    is_local_name,
    is_localhost,
    is_loopback,
    local_port,
    plain_host,
    port_in,
)
from triode.pipeline.protocol.questions import Grant, NetworkContext
from triode.pipeline.sandbox.proxy_requests import BadRequest, ProxyRequest
from triode.pipeline.sandbox.registries import Registries

if TYPE_CHECKING:
    from triode.actors.sandbox.mirrors import Mirrors

# It gets what is wanted, why, and the connection that waits for the answer.
Ask = Callable[[Grant, str, NetworkContext], Awaitable[bool]]
OnConnection = Callable[[str, int, bool], object]

_LOOK_UP_SECONDS = 3  # For the hosts that no connection is waiting for.


class Route(Struct):
    """One command's way through the proxy. Its connections and questions end with it."""

    hosts: Hosts
    registries: Registries
    mirrors: "Mirrors | None"  # Set if a registry has a credential.
    ask: Ask | None
    on_connection: OnConnection | None
    blocked: list[str] = []
    declined: set[str] = set()
    asking: trio.Lock = field(default_factory=trio.Lock)
    connections: set[trio.CancelScope] = set()

    def hosts_for(self, request: ProxyRequest) -> Hosts:
        return self.hosts.only_ports() if request.method == "PLAIN" else self.hosts

    async def admit(self, request: ProxyRequest) -> list[str]:
        """The host's allowed addresses. Connect to these: a second look-up might differ."""
        host, port = request.host, request.port
        if self.hosts.judge(host, port) == "deny":
            raise self._refusal(request, [], "the user's settings deny it")
        if not _may_look_up(host, port, self.hosts, self.registries):
            await self._require(request, [])
        addresses = await look_up(host, port)
        await self._require(request, addresses)
        admitted = [
            address for address in addresses if self.hosts_for(request).admits(address, port)
        ]
        if addresses and not admitted:
            reason = f"{addresses[0]} is denied, or must be listed in network.allow"
            raise self._refusal(request, addresses[:1], reason)
        if self.on_connection:
            self.on_connection(host, port, True)
        return admitted

    async def _require(self, request: ProxyRequest, addresses: list[str]) -> None:
        host, port = request.host, request.port
        if not self._lacking(request, addresses):
            return  # Without waiting for a question about another host.
        async with self.asking:
            if not (lacking := self._lacking(request, addresses)):
                return
            if self.ask and self.declined.isdisjoint(lacking):
                is_private = lacking != [host] and not is_loopback(host)
                more = await _for_registries(host, port, self.hosts, self.registries, is_private)
                # The host is named even if it is allowed already, so that the address makes sense.
                wanted = list(dict.fromkeys([*[host] * is_private, *lacking, *more]))
                reason = _reason(host, port, addresses * is_private, self.registries)
                context = NetworkContext(
                    _name(request), "https" if request.method == "CONNECT" else "http"
                )
                if await self.ask(grant_of_hosts(wanted), reason, context):
                    self.hosts = self.hosts.allowing(wanted)
                    return
                self.declined.update(wanted)
        raise self._refusal(request, lacking, "it is not an allowed host")

    def _lacking(self, request: ProxyRequest, addresses: list[str]) -> list[str]:
        host = "localhost" if request.method == "PLAIN" else request.host
        return self.hosts_for(request).lacking(host, request.port, addresses)

    def _refusal(self, request: ProxyRequest, blocked: list[str], reason: str) -> BadRequest:
        name = _name(request)
        self.blocked += [each for each in blocked or [name] if each not in self.blocked]
        if self.on_connection:
            self.on_connection(request.host, request.port, False)
        return BadRequest(403, f"The sandbox blocked {name}: {reason}.")


def grant_of_hosts(patterns: Iterable[str]) -> Grant:
    ports = {pattern: local_port(pattern) for pattern in patterns}
    hosts = tuple(pattern for pattern, port in ports.items() if not port)
    return Grant(hosts=hosts, ports=tuple(dict.fromkeys(filter(None, ports.values()))))


async def completed(grant: Grant, hosts: Hosts, registries: Registries) -> Grant:
    """Adds to a grant that is asked for in advance what the proxy would go on to ask for."""
    named = [*grant.hosts, *(f"localhost:{port}" for port in grant.ports)]
    wanted = list(named)
    for host, port in ((plain_host(name), port_in(name)) for name in named):
        port = port or next((each.port for each in registries.all if each.host == host), 443)
        addresses = []
        if _may_look_up(host, port, hosts, registries):
            with trio.move_on_after(_LOOK_UP_SECONDS):
                addresses = await look_up(host, port)
        private = hosts.allowing(named).lacking(host, port, addresses)
        wanted += private + await _for_registries(host, port, hosts, registries, bool(private))
    found = grant_of_hosts(wanted)
    return replace(grant, hosts=found.hosts, ports=found.ports)


async def look_up(host: str, port: int) -> list[str]:
    with suppress(OSError):
        name = "localhost" if host.endswith(".localhost") else host
        found = await trio.socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
        return [str(entry[4][0]) for entry in found]
    return []


def _name(request: ProxyRequest) -> str:
    by_port = request.method == "PLAIN" or is_localhost(request.host)
    return f"localhost:{request.port}" if by_port else request.host


def _may_look_up(host: str, port: int, hosts: Hosts, registries: Registries) -> bool:
    """A name that a command made up could carry data to its domain's server, unasked."""
    if hosts.judge(host, port) == "allow" or registries.at(host, port):
        return True
    return is_local_name(host, _system_file("hosts"), _system_file("resolv.conf"))


def _system_file(name: str) -> str:
    with suppress(OSError):
        return Path("/etc", name).read_text(errors="replace")
    return ""


async def _for_registries(
    host: str, port: int, hosts: Hosts, registries: Registries, is_private: bool
) -> list[str]:
    """If the host is one of the registries, what all of them lack."""
    if not (asked := registries.at(host, port)):
        return []
    addresses: dict[tuple[str, int], list[str]] = {(r.host, r.port): [] for r in registries.all}
    # The public ones have private addresses only in a network that redirects them.
    redirected = is_private and asked[0].is_default

    async def find(place: tuple[str, int]) -> None:
        addresses[place] = await look_up(*place)

    with trio.move_on_after(_LOOK_UP_SECONDS):
        async with trio.open_nursery() as nursery:
            for place in {
                (r.host, r.port) for r in registries.all if redirected or not r.is_default
            }:
                nursery.start_soon(find, place)
    return [
        pattern for place, found in addresses.items() for pattern in hosts.lacking(*place, found)
    ]


def _reason(host: str, port: int, private: list[str], registries: Registries) -> str:
    where = f" {host} is at the private address {private[0]}." if private else ""
    if registries.at(host, port):
        reason = (
            "The command wants packages. This covers the registries that your tools are set to."
        )
        if logins := ", ".join(dict.fromkeys(r.host for r in registries.all if r.authorization)):
            reason += f" Downloads from {logins} get your credential, which commands do not see."
        return reason + where
    if is_loopback(host):
        return "The command is trying to reach a server on your machine, outside the sandbox."
    return f"The command is trying to reach a host that is not on the allow list.{where}"

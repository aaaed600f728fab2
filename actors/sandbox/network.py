"""A session's network: the ways out of its sandbox, and the ways in.

a command -> the proxy -> an allowed host, or a granted port        proxy.py, route.py
                      `-> a registry, with the user's credential    mirrors.py
the user's browser -> a forwarded port -> a job's server            forwarding.py
"""

import os
import socket
import sys
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import trio
from msgspec import Struct

from triode.actors.sandbox.backend import Backend
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.forwarding import Forwarder, Servers
from triode.actors.sandbox.proxy import Proxy
from triode.actors.sandbox.route import Ask, OnConnection, Route
from triode.actors.sandbox.tool_settings import ToolSettings
from triode.actors.supervisor.messages import PROXY_ALIAS, Network
from triode.actors.supervisor.ports import listening_ports
from triode.actors.system.faults import start_contained
from triode.actors.system.ports import app_port
from triode.pipeline.config.settings import Settings
from triode.pipeline.hosts import Hosts, is_loopback, local_port
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.environment import own_ports, proxy_variables, without_proxies

if TYPE_CHECKING:
    from triode.actors.sandbox.mirrors import Mirrors
    from triode.actors.sandbox.watching import OwnServers, Tree

EVERYWHERE = Hosts(allow=("*", "0.0.0.0/0", "::/0"))
# Java ignores the usual variables, and cannot be given a proxy's password.
_JAVA_PROXY = [
    f"-D{scheme}.proxy{name}={value}"
    for scheme in ("http", "https")
    for name, value in zip(("Host", "Port"), PROXY_ALIAS, strict=True)
]
# That address takes the listener. Seatbelt's `localhost` lacks the form that Java gives 127.0.0.1.
_JAVA_IPV4 = ["-Djava.net.preferIPv4Stack=true"]
# From 3.9, Maven does not use those unless it is told to.
_MAVEN_PROXY = [
    f"-Daether.{part}.useSystemProperties=true" for part in ("connector.http", "transport.apache")
]


class Link(Struct, frozen=True):
    """One command's part of the session's network."""

    token: str
    route: Route
    for_listener: Network
    servers: Servers | None
    proxy: Proxy
    tree: "Tree | None"  # Set if the back end is watched.

    def close(self) -> None:
        """Ends its connections, its questions and its forwarded ports."""
        self.proxy.remove(self.token)
        if self.servers:
            self.servers.close()
        if self.tree:
            self.tree.close()


class SessionNetwork:
    """Owned by a `Sandbox`, in whose nursery its tasks run."""

    def __init__(
        self,
        backend: Backend,
        folder: SessionFolder,
        tools: ToolSettings,
        env: dict[str, str],
        nursery: trio.Nursery,
    ) -> None:
        self._folder = folder
        self._tools = tools
        self._nursery = nursery
        self._own: OwnServers | None = None
        if backend.is_watched:
            from triode.actors.sandbox import watching

            self._own = watching.OwnServers()
        listening = self._own.ports if self._own else listening_ports
        self._forwarder = Forwarder(backend.own_network, listening, nursery)
        self._proxy = Proxy(env, self._forwarder.is_forwarded, self._own)
        self._port = self._serve_on(backend.proxy_socket)
        self._has_own_network = backend.own_network is not None
        self._outside: socket.socket | None = None
        self._mirrors: Mirrors | None = None
        self._forwards = False
        self._reserved: set[int] = set()
        self._fetch = folder.path / "fetch.cjs"  # Commands may not be able to read triode's files.
        self._fetch.write_bytes(_fetch_script())

    async def configure(self, settings: Settings) -> None:
        """Call this after the tools' settings have been read."""
        registries = self._tools.registries
        self._forwards = settings.config.network.forward_ports
        self._reserved = own_ports(settings)
        self._reserved.update(filter(None, [app_port(settings.caller.home)]))
        self._reserved.update(each.port for each in registries.all if is_loopback(each.host))
        if not any(each.authorization for each in registries.all):
            self._mirrors = None
        elif not (self._mirrors and self._mirrors.registries == registries):
            from triode.actors.sandbox.mirrors import Mirrors

            self._mirrors = await trio.to_thread.run_sync(Mirrors, registries, self._folder.path)

    def link(
        self, permissions: Permissions, ask: Ask | None, on_connection: OnConnection | None
    ) -> Link:
        """Close it once the command has ended."""
        token = os.urandom(12).hex()
        hosts = EVERYWHERE if permissions.open_network else permissions.hosts
        route = Route(hosts, self._tools.registries, self._mirrors, ask, on_connection)
        self._proxy.add(token, route)
        # A job must not stand in for a granted service that happens to be down.
        reserved = (*self._reserved, *filter(None, map(local_port, hosts.allow)))
        self._forwarder.reserved = reserved
        servers = Servers(self._forwarder) if self._forwards else None
        network = Network(self._port, token.encode(), reserved)
        tree = self._own.new_tree(permissions.open_network) if self._own else None
        return Link(token, route, network, servers, self._proxy, tree)

    def environment(
        self, env: dict[str, str], permissions: Permissions, link: Link
    ) -> dict[str, str]:
        """`env`, with what makes a command's tools use the proxy and the cleaned settings."""
        mirrors, port = link.route.mirrors, self._port
        env = env | self._tools.redirects
        java = [*_JAVA_IPV4] if self._own else _JAVA_PROXY * (sys.platform == "linux")
        if permissions.open_network:
            if not mirrors:
                return env
            port, java = self._port_outside(), []  # It is needed only for the credentials.
        if mirrors:
            env |= mirrors.variables
            java += mirrors.java_options
        url = f"http://triode:{link.token}@127.0.0.1:{port}"
        env = without_proxies(env) | proxy_variables(url, link.route.hosts)
        if self._own and not permissions.open_network:  # Only the proxy can reach its own servers.
            env |= {"no_proxy": "", "NO_PROXY": ""}
        _append(env, "NODE_OPTIONS", [f'--require="{self._fetch}"'])
        _append(env, "JAVA_TOOL_OPTIONS", java)
        _append(env, "MAVEN_OPTS", _MAVEN_PROXY)
        return env

    def close(self) -> None:
        if self._outside:
            self._outside.close()

    def _port_outside(self) -> int:
        if not self._has_own_network:
            return self._port
        if not self._outside:
            self._outside = socket.create_server(("127.0.0.1", 0))
            self._serve_on(self._outside)
        return int(self._outside.getsockname()[1])

    def _serve_on(self, listener: socket.socket) -> int:
        listener.listen(socket.SOMAXCONN)
        start_contained(self._nursery, "The network proxy", partial(self._proxy.serve, listener))
        return int(listener.getsockname()[1])


@cache
def _fetch_script() -> bytes:
    return Path(__file__).with_name("fetch.cjs").read_bytes()


def _append(env: dict[str, str], name: str, options: list[str]) -> None:
    if options:
        env[name] = " ".join(filter(None, [env.get(name), *options]))

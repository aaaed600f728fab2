"""Shares MCP servers between sessions. The rest of the package is imported on first use."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

import msgspec
import trio

from triode.actors.sandbox.supervisor import SupervisorHost
from triode.actors.system.faults import start_contained
from triode.pipeline.config.settings import Settings

if TYPE_CHECKING:
    from triode.actors.extensions.mcp.servers import SharedServer
    from triode.pipeline.mcp import Route


class ServerPool:
    """The running servers of one app server, each with a count of its leases."""

    def __init__(self, nursery: trio.Nursery, supervisor_host: SupervisorHost) -> None:
        self._nursery = nursery
        self._supervisor_host = supervisor_host
        self._servers: dict[str, SharedServer] = {}
        self._leases: Counter[str] = Counter()

    @contextmanager
    def lease(self, route: "Route", settings: Settings) -> Iterator["SharedServer"]:
        """Starts the server if nobody else holds it, and does not wait for it."""
        from triode.actors.extensions.mcp.servers import SharedServer

        key = repr(msgspec.to_builtins(route, order="sorted"))
        if key not in self._servers:
            self._servers[key] = SharedServer(route, settings, self._supervisor_host)
            start_contained(self._nursery, f"The MCP server {route.name}", self._servers[key].run)
        self._leases[key] += 1
        try:
            yield self._servers[key]
        finally:
            self._leases[key] -= 1
            if not self._leases[key]:
                del self._leases[key]
                self._servers.pop(key).stop()


@asynccontextmanager
async def open_server_pool(supervisor_host: SupervisorHost) -> AsyncIterator[ServerPool]:
    async with trio.open_nursery() as nursery:
        yield ServerPool(nursery, supervisor_host)
        nursery.cancel_scope.cancel()

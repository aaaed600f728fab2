"""The MCP servers that the sessions of one app server share."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

import msgspec
import trio

from triode.actors.faults import start_contained
from triode.actors.sandbox.keeper import Keeper
from triode.pipeline.config.settings import Settings

if TYPE_CHECKING:
    from triode.actors.extensions.mcp.server import SharedServer
    from triode.pipeline.mcp.route import Route


class ServerPool:
    def __init__(self, nursery: trio.Nursery, keeper: Keeper) -> None:
        self._nursery = nursery
        self._keeper = keeper
        self._servers: dict[str, SharedServer] = {}
        self._leases: Counter[str] = Counter()

    @contextmanager
    def lease(self, route: "Route", settings: Settings) -> Iterator["SharedServer"]:
        """Starts the server if nobody else holds it, and does not wait for it."""
        from triode.actors.extensions.mcp.server import SharedServer

        key = repr(msgspec.to_builtins(route, order="sorted"))
        if key not in self._servers:
            self._servers[key] = SharedServer(route, settings, self._keeper)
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
async def open_server_pool(keeper: Keeper) -> AsyncIterator[ServerPool]:
    async with trio.open_nursery() as nursery:
        yield ServerPool(nursery, keeper)
        nursery.cancel_scope.cancel()

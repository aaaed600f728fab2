"""Requests for the status and the prompts of the configured MCP servers."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec
import trio
from msgspec.structs import replace

from triode.actors.extensions.mcp.extension import checked_route
from triode.actors.extensions.mcp.requests import WaitingCall
from triode.actors.extensions.mcp.servers import SharedServer
from triode.actors.server.connection import Connection, Handlers
from triode.pipeline.config.schema import McpServer
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.mcp import StdioRoute, blocks_of, text_in
from triode.pipeline.protocol.extensions import (
    AuthStatus,
    McpPrompt,
    McpPromptGet,
    McpServerStatus,
    McpServerStatusList,
)
from triode.pipeline.protocol.requests import Page

if TYPE_CHECKING:
    from triode.actors.extensions.mcp.connection import McpConnection


# These are short, since a user is waiting for the answer.
_STARTING_SECONDS, _LISTING_SECONDS = 3, 5


async def list_statuses(
    connection: Connection, request: McpServerStatusList
) -> Page[McpServerStatus]:
    settings = _settings(connection, request.thread_id)
    found: dict[str, McpServerStatus] = {}

    async def read_status(name: str, config: McpServer) -> None:
        try:
            with connection.threads.services.mcp.lease(
                checked_route(name, settings), settings
            ) as server:
                with trio.move_on_after(_STARTING_SECONDS if request.thread_id else math.inf):
                    while server.state == "starting":
                        await server.changed.wait()
                found[name] = await _status(server, config)
        except TriodeError as error:
            found[name] = McpServerStatus(name, "failed", tools_error=str(error))

    async with trio.open_nursery() as nursery:
        for name, config in settings.config.mcp_servers.items():
            if request.server_name in (None, name):
                found[name] = McpServerStatus(name, "disabled")
                if config.enabled:
                    nursery.start_soon(read_status, name, config)
    return Page(tuple(found.values()))


async def get_prompt(connection: Connection, request: McpPromptGet) -> McpPrompt:
    settings = _settings(connection, request.thread_id)
    config = settings.config.mcp_servers.get(request.server)
    if config is None or not config.enabled:
        raise TriodeError(f"There is no MCP server named {request.server}.")
    with connection.threads.services.mcp.lease(
        checked_route(request.server, settings), settings
    ) as server:
        result = await server.ask(
            WaitingCall(config.tool_timeout_sec),
            lambda remote: remote.get_prompt(request.name, request.arguments),
        )
    return McpPrompt(text_in(blocks_of(result)))


def _settings(connection: Connection, thread_id: str | None) -> Settings:
    cwd = connection.threads.get(thread_id).describe().cwd if thread_id else None
    return connection.settings(cwd)


async def _status(server: SharedServer, config: McpServer) -> McpServerStatus:
    name, catalog = server.route.name, server.catalog
    if server.state == "failed":
        status = McpServerStatus(name, "failed", tools_error=str(server.problem))
        signed_out = {"runtime_status": "authenticationRequired", "auth_status": "notLoggedIn"}
        return replace(status, **signed_out) if server.needs_login else status
    if server.state == "starting" or catalog is None:
        return McpServerStatus(name, "starting")

    async def listed(
        offered: bool, request: Callable[["McpConnection"], Awaitable[Any]]
    ) -> tuple[Any, ...]:
        with suppress(TriodeError):
            return tuple(
                await server.ask(WaitingCall(_LISTING_SECONDS), request) if offered else ()
            )
        return ()

    return McpServerStatus(
        name,
        "connected",
        await _auth_status(server),
        {t.name: msgspec.to_builtins(t) for t in catalog.tools if config.offers(t.name)},
        resources=await listed(catalog.has_resources, lambda remote: remote.resources()),
        resource_templates=await listed(
            catalog.has_resources, lambda remote: remote.resource_templates()
        ),
        prompts=await listed(catalog.has_prompts, lambda remote: remote.prompts()),
    )


async def _auth_status(server: SharedServer) -> AuthStatus:
    if isinstance(server.route, StdioRoute):
        return "unsupported"
    if server.route.has_token:
        return "bearerToken"
    return "oAuth" if await (await server.connect()).is_logged_in() else "unsupported"


HANDLERS: Handlers = {
    McpServerStatusList: list_statuses,
    McpPromptGet: get_prompt,
}

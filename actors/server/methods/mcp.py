"""Requests that inspect, use and sign in to the configured MCP servers."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec
import trio
from msgspec.structs import replace

from triode.actors.extensions.mcp.extension import checked_route
from triode.actors.extensions.mcp.requests import LoginNeeded, WaitingCall
from triode.actors.extensions.mcp.servers import SharedServer
from triode.actors.server.connection import Connection, Handlers, McpSignIn
from triode.actors.system.clock import new_id
from triode.pipeline.config.schema import McpServer
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.mcp import StdioRoute, blocks_of, text_in
from triode.pipeline.protocol.base import Empty
from triode.pipeline.protocol.extensions import (
    AuthStatus,
    McpLogin,
    McpLoginCompleted,
    McpLoginStarted,
    McpPrompt,
    McpPromptGet,
    McpReload,
    McpResource,
    McpResourceRead,
    McpServerStatus,
    McpServerStatusList,
    McpToolCallRequest,
    McpToolResult,
)
from triode.pipeline.protocol.requests import Page

if TYPE_CHECKING:
    from triode.actors.extensions.mcp.connection import McpConnection


# These are short, since a user is waiting for the answer.
_STARTING_SECONDS, _LISTING_SECONDS = 3, 5


async def list_statuses(
    connection: Connection, request: McpServerStatusList
) -> Page[McpServerStatus]:
    settings = connection.thread_settings(request.thread_id)
    names = [name for name in settings.config.mcp_servers if request.server_name in (None, name)]
    seconds = _STARTING_SECONDS if request.thread_id else math.inf
    return Page(await statuses(connection, settings, names, seconds, request.detail == "full"))


async def statuses(
    connection: Connection,
    settings: Settings,
    names: Sequence[str],
    seconds: float,
    is_full: bool = False,
    retries: bool = False,
) -> tuple[McpServerStatus, ...]:
    """It waits `seconds` for servers to start, and with `retries` restarts those that failed."""
    found = {name: McpServerStatus(name, "disabled") for name in names}

    async def read_status(name: str, config: McpServer) -> None:
        try:
            with connection.threads.services.mcp.lease(
                checked_route(name, settings), settings
            ) as server:
                if (retries or is_full) and server.state == "ready" and config.url:
                    await _check(server)
                if retries:
                    server.try_again()
                with trio.move_on_after(seconds):
                    while server.state == "starting":
                        await server.changed.wait()
                found[name] = await _status(server, config, is_full)
        except TriodeError as error:
            found[name] = _failed(name, error)

    async with trio.open_nursery() as nursery:
        for name in names:
            if (config := settings.config.mcp_servers[name]).enabled:
                nursery.start_soon(read_status, name, config)
    return tuple(found.values())


async def get_prompt(connection: Connection, request: McpPromptGet) -> McpPrompt:
    result = await _ask(
        connection, request, lambda remote: remote.get_prompt(request.name, request.arguments)
    )
    return McpPrompt(text_in(blocks_of(result)))


async def read_resource(connection: Connection, request: McpResourceRead) -> McpResource:
    result = await _ask(connection, request, lambda remote: remote.read_resource(request.uri))
    return McpResource(tuple(result["contents"]))


async def call_tool(connection: Connection, request: McpToolCallRequest) -> McpToolResult:
    async def ignore_progress(progress: float, total: float | None, message: str | None) -> None:
        pass

    tool, arguments = request.tool, request.arguments
    if not _server(request.server, connection.thread_settings(request.thread_id)).offers(tool):
        raise TriodeError(f"The settings of {request.server} switch its tool {tool} off.")
    result = await _ask(
        connection, request, lambda remote: remote.call_tool(tool, arguments, ignore_progress)
    )
    return msgspec.convert(result, McpToolResult)


async def reload(connection: Connection, _: McpReload) -> Empty:
    connection.settings()
    return Empty()


async def start_login(connection: Connection, request: McpLogin) -> McpLoginStarted:
    started = await connection.server.handlers.start(_sign_in, connection, request)
    assert isinstance(started, McpLoginStarted)
    return started


async def _sign_in(
    connection: Connection, request: McpLogin, task_status: trio.TaskStatus[McpLoginStarted]
) -> None:
    """A failure before the page is known answers the request. A later one is a notification."""
    from triode.actors.extensions.mcp.http import log_in, route_for_login

    name, settings = request.name, connection.thread_settings(request.thread_id)
    _server(name, settings)
    route = route_for_login(checked_route(name, settings))
    route = replace(route, scopes=request.scopes or route.scopes)
    started: McpLoginStarted | None = None

    async def show(url: str) -> None:
        nonlocal started
        task_status.started(started := McpLoginStarted(url, new_id()))

    if earlier := connection.mcp_logins.get(name):
        earlier.scope.cancel()
    login = connection.mcp_logins[name] = McpSignIn()
    with login.scope:
        try:
            await log_in(route, show, request.timeout_secs)
            login.problem = None
        except Exception as error:
            login.problem = str(explained(error))
    login.ended.set()
    problem = login.problem
    if started is None:
        raise TriodeError(problem or f"{name} did not ask for a sign-in.")
    ended = McpLoginCompleted(name, started.login_id, request.thread_id, not problem, problem)
    connection.deliver(ended)


async def _ask(
    connection: Connection,
    request: McpPromptGet | McpResourceRead | McpToolCallRequest,
    ask: Callable[["McpConnection"], Awaitable[Any]],
) -> Any:
    settings = connection.thread_settings(request.thread_id)
    seconds = _server(request.server, settings).tool_timeout_sec
    route = checked_route(request.server, settings)
    with connection.threads.services.mcp.lease(route, settings) as server:
        return await server.ask(WaitingCall(seconds), ask)


def _server(name: str, settings: Settings) -> McpServer:
    config = settings.config.mcp_servers.get(name)
    if config is None or not config.enabled:
        raise TriodeError(f"There is no MCP server named {name}.")
    return config


async def _check(server: SharedServer) -> None:
    """Over HTTP, only a request shows that a server has gone, or that its sign-in has lapsed."""
    with trio.move_on_after(_LISTING_SECONDS):  # One that is busy is still connected.
        await server.ask(WaitingCall(math.inf), lambda remote: remote.check())


def _failed(name: str, problem: TriodeError | None) -> McpServerStatus:
    status = McpServerStatus(name, "failed", tools_error=str(problem))
    if isinstance(problem, LoginNeeded):
        return replace(status, runtime_status="authenticationRequired", auth_status="notLoggedIn")
    return status


async def _status(server: SharedServer, config: McpServer, is_full: bool) -> McpServerStatus:
    name, catalog = server.route.name, server.catalog
    if server.state == "failed":
        return _failed(name, server.problem)
    if server.state == "starting" or catalog is None:
        return McpServerStatus(name, "starting")

    async def listed(
        offered: bool, request: Callable[["McpConnection"], Awaitable[Any]]
    ) -> tuple[Any, ...]:
        with suppress(TriodeError):
            return tuple(
                await server.ask(WaitingCall(_LISTING_SECONDS), request)
                if offered and is_full
                else ()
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
    McpResourceRead: read_resource,
    McpToolCallRequest: call_tool,
    McpReload: reload,
    McpLogin: start_login,
}

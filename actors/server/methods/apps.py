"""Requests that list and connect apps: the remote MCP servers in the settings."""

from urllib.parse import urlsplit

from triode.actors.server.connection import Connection, Handlers
from triode.actors.server.methods.mcp import start_login, statuses
from triode.pipeline.config.schema import McpServer
from triode.pipeline.errors import TriodeError
from triode.pipeline.mcp import checked_server_name, checked_url
from triode.pipeline.protocol.apps import (
    App,
    AppConnect,
    AppConnecting,
    AppConnectWait,
    AppDetails,
    AppInstalled,
    AppList,
    AppListUpdated,
    AppRead,
    AppsRead,
    AppTool,
    InstalledApp,
    InstalledApps,
)
from triode.pipeline.protocol.extensions import McpLogin, McpServerStatus
from triode.pipeline.protocol.requests import Page

_CONNECTING_SECONDS = 10


async def list_apps(connection: Connection, request: AppList) -> Page[App]:
    found = await _look_up(connection, request.thread_id)
    return Page(tuple(app for app, _ in found.values()))


async def list_installed(connection: Connection, request: AppInstalled) -> InstalledApps:
    found = await _look_up(connection, request.thread_id, connects=request.force_refresh)
    return InstalledApps(
        tuple(InstalledApp(app.id, app.is_enabled, bool(s.tools)) for app, s in found.values())
    )


async def read(connection: Connection, request: AppRead) -> AppsRead:
    found = await _look_up(connection, request.thread_id, connects=request.include_tools)
    details, missing = [], []
    for name in dict.fromkeys(request.app_ids):
        if name not in found:
            missing.append(name)
            continue
        app, status = found[name]
        tools = tuple(
            AppTool(tool["name"], tool["description"], tool["annotations"]["readOnlyHint"])
            for tool in (status.tools.values() if request.include_tools else ())
        )
        details.append(AppDetails(app.id, app.name, app.description, tools))
    return AppsRead(tuple(details), tuple(missing))


async def connect(connection: Connection, request: AppConnect) -> AppConnecting:
    from triode.actors.config.edit import write_values

    name, key = request.id, ("mcp_servers", request.id)
    if request.url:
        if name in connection.thread_settings(request.thread_id).config.mcp_servers:
            raise TriodeError(f"There is an MCP server named {name} already. Choose another name.")
        checked_server_name(name)
        try:
            url = checked_url(request.url)
        except TriodeError as error:
            raise TriodeError(f"Could not connect {name}: {error}") from None
        write_values(connection.caller, {key: {"url": url}})
    try:
        app = await _app(connection, request)
        if app.state == "disabled":
            raise TriodeError(f"{name} is switched off by `mcp_servers.{name}.enabled`.")
        if app.state not in ("connected", "authenticationRequired"):
            raise TriodeError(f"Could not connect {name}: {app.error or 'it does not answer'}")
    except BaseException:
        if request.url:
            write_values(connection.caller, {key: None})
        raise
    if app.is_accessible:
        connection.mcp_logins.pop(name, None)
        return AppConnecting()
    login = await start_login(connection, McpLogin(name, request.thread_id))
    return AppConnecting(login.authorization_url)


async def wait(connection: Connection, request: AppConnectWait) -> App:
    if login := connection.mcp_logins.get(request.id):
        await login.ended.wait()
        if login.problem:
            raise TriodeError(login.problem)
    app = await _app(connection, request)
    known = await _look_up(connection, request.thread_id, connects=False)
    listed = {name: each for name, (each, _) in known.items()} | {app.id: app}
    connection.deliver(AppListUpdated(tuple(listed.values())))
    return app


async def _app(connection: Connection, request: AppConnect | AppConnectWait) -> App:
    if not (found := await _look_up(connection, request.thread_id, only=request.id)):
        raise TriodeError(f"There is no app named {request.id}.")
    return found[request.id][0]


async def _look_up(
    connection: Connection, thread_id: str | None, only: str | None = None, connects: bool = True
) -> dict[str, tuple[App, McpServerStatus]]:
    settings = connection.thread_settings(thread_id)
    servers = settings.config.mcp_servers
    names = [name for name, server in servers.items() if server.url and only in (None, name)]
    seconds = _CONNECTING_SECONDS if connects else 0
    found = await statuses(connection, settings, names, seconds, retries=connects)
    return {status.name: (_described(status, servers[status.name]), status) for status in found}


def _described(status: McpServerStatus, server: McpServer) -> App:
    # The user, the path and the query of an address may each hold a key.
    host = urlsplit(server.url or "").netloc.rpartition("@")[2]
    name, state = status.name, status.runtime_status
    error = status.tools_error if state == "failed" else None
    return App(name, name, host, state == "connected", server.enabled, state, error)


HANDLERS: Handlers = {
    AppList: list_apps,
    AppInstalled: list_installed,
    AppRead: read,
    AppConnect: connect,
    AppConnectWait: wait,
}

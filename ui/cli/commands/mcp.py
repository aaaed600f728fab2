"""`triode mcp`: add, inspect and remove MCP servers, and sign in to them."""

import os
import re
import shlex
from typing import Any

import click
import msgspec
import trio

from triode.actors.config.edit import write_values
from triode.actors.config.load import load_settings
from triode.actors.config.project import read_table
from triode.actors.config.spelling import as_saved
from triode.pipeline.config.schema import McpServer
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.mcp import HttpRoute, checked_server_name, checked_url, route_to
from triode.pipeline.protocol.extensions import McpServerStatusList
from triode.pipeline.text import spelled_line
from triode.ui.cli.caller import current_caller
from triode.ui.cli.client import with_client
from triode.ui.cli.options import config_options
from triode.ui.cli.printing import echo, echo_warnings
from triode.ui.text import one_line

_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group()
@config_options
def command() -> None:
    """Manage MCP servers."""


@command.command()
@click.argument("name")
@click.argument("argv", nargs=-1, metavar="[-- COMMAND [ARGUMENTS]...]")
@click.option("--url", help="The address of a streamable HTTP server.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="Set a variable for the command.")
@click.option("--bearer-token-env-var", "token", metavar="NAME", help="The variable with a token.")
@click.option("--oauth-client-id", "client_id", metavar="ID", help="A client that you registered.")
@click.option("--oauth-client-secret", "client_secret", metavar="SECRET", help="Its secret.")
@config_options
def add(
    name: str,
    argv: tuple[str, ...],
    url: str | None,
    env: tuple[str, ...],
    token: str | None,
    **oauth: str | None,
) -> None:
    """Add a server to your config.toml."""
    try:
        checked_server_name(name)
    except TriodeError as error:
        raise click.UsageError(str(error)) from None
    if bool(argv) == bool(url) or (url and env) or (argv and (token or any(oauth.values()))):
        raise click.UsageError("Give a command after -- (and any --env), or --url (and a token).")
    if not all(re.match(r"[^=]+=", pair) for pair in env):
        raise click.UsageError("--env takes NAME=VALUE.")
    caller = current_caller()
    if name in _own_servers(caller):
        raise TriodeError(f"There is a server {name} already. `triode mcp remove {name}` first.")
    server: dict[str, Any] = {
        "command": argv[0] if argv else None,
        "args": list(argv[1:]),
        "env": dict(pair.split("=", 1) for pair in env),
        "url": url and checked_url(url),
        "bearer_token_env_var": token,
        "oauth": {key: value for key, value in oauth.items() if value},
    }
    write_values(caller, {("mcp_servers", name): {k: v for k, v in server.items() if v}})
    echo(f"Added {name} to {caller.config_file}. Try it with `triode mcp get {name}`.")


@command.command()
@click.argument("name")
@config_options
def remove(name: str) -> None:
    """Take a server out of your config.toml."""
    caller = current_caller()
    if name not in _own_servers(caller):
        raise TriodeError(f"{caller.config_file} has no MCP server named {name}.")
    write_values(caller, {("mcp_servers", name): None})
    echo(f"Removed {name}.")


@command.command("list")
@_as_json
@config_options
def list_servers(as_json: bool) -> None:
    """List the servers, without starting any."""
    servers = _settings().config.mcp_servers
    if as_json:
        _print_json([_summary(name, server) for name, server in servers.items()])
    elif not servers:
        echo("There are no MCP servers. Add one with `triode mcp add NAME -- COMMAND`.")
    else:
        width = max(map(len, servers))
        for name, server in servers.items():
            where = spelled_line(server.url or shlex.join([server.command or "", *server.args]))
            echo(f"{name:{width}}  {where}{'' if server.enabled else '  (disabled)'}")


@command.command()
@click.argument("name")
@_as_json
@config_options
def get(name: str, as_json: bool) -> None:
    """Start a server, and show what it offers."""
    _server(name, _settings())
    request = McpServerStatusList(server_name=name)
    [status] = with_client(lambda client, _: client.call(request)).data
    if as_json:
        _print_json(status)
    if status.tools_error:
        raise TriodeError(f"The MCP server {name} did not start: {status.tools_error}")
    if not as_json:
        echo(f"{name}: {status.runtime_status}")
        kinds = {
            "tool": status.tools.values(),
            "resource": status.resources,
            "prompt": status.prompts,
        }
        for kind, entries in kinds.items():
            for each in entries:
                about = one_line(each.get("description", ""), 60)
                echo(spelled_line(f"  {kind:8} {each.get('uri', each['name'])}  {about}"))


@command.command()
@click.argument("name")
@config_options
def login(name: str) -> None:
    """Sign in to a server with OAuth, in your browser."""
    route = _http_route(name)
    from triode.actors.extensions.mcp.http import log_in
    from triode.actors.system.programs import outside_environment

    os.environ["PATH"] = outside_environment(_settings())["PATH"]  # The browser is found by it.
    trio.run(log_in, route)
    echo(f"Signed in to {name}.")


@command.command()
@click.argument("name")
@config_options
def logout(name: str) -> None:
    """Forget a server's sign-in."""
    route = _http_route(name)
    from triode.actors.extensions.mcp.http import log_out

    echo(f"Signed out of {name}." if trio.run(log_out, route) else f"Not signed in to {name}.")


def _settings() -> Settings:
    settings = load_settings(current_caller())
    echo_warnings(settings.warnings)
    return settings


def _server(name: str, settings: Settings) -> McpServer:
    if name not in settings.config.mcp_servers:
        raise TriodeError(f"There is no MCP server named {name}. See `triode mcp list`.")
    return settings.config.mcp_servers[name]


def _http_route(name: str) -> HttpRoute:
    from triode.actors.extensions.mcp.http import route_for_login

    settings = _settings()
    return route_for_login(route_to(name, _server(name, settings), settings))


def _own_servers(caller: Caller) -> Any:
    return (read_table(as_saved(caller.config_file)) or {}).get("mcp_servers", {})


def _summary(name: str, server: McpServer) -> dict[str, Any]:
    """Without variables and headers, which hold secrets."""
    stdio = {"type": "stdio", "command": server.command, "args": server.args, "cwd": server.cwd}
    transport = {"type": "streamable_http", "url": server.url} if server.url else stdio
    return {"name": name, "enabled": server.enabled, "transport": transport}


def _print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))

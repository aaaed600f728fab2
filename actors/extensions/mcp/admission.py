"""Whether a configured server may start."""

import os
import shlex
from pathlib import Path

from msgspec.structs import replace

from triode.actors.config.project import trust_entry
from triode.actors.config.scripts import server_scripts
from triode.actors.sandbox.programs import outside_environment
from triode.pipeline.config.mcp import McpServer
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.mcp.route import Route, route_to
from triode.pipeline.script_words import named_paths


def admit(name: str, settings: Settings) -> Route:
    """Raises with the reason if it may not."""
    server = settings.config.mcp_servers[name]
    # Without trust, no server is the project's.
    own = server_scripts(settings).get(name) if settings.trust == "trusted" else None
    for script in own or ():
        if not script.is_approved(trust_entry(settings)):
            raise TriodeError(
                f"{script.file} is new or has changed. Approve it with `triode trust`"
            )
    if own is None and server.command and not server.cwd:
        server = _independent_of_workspace(server, settings)
    launch = replace(settings.launch, env=outside_environment(settings))
    return route_to(name, server, replace(settings, launch=launch))


def _independent_of_workspace(server: McpServer, settings: Settings) -> McpServer:
    """The user's server starts in any project, and none of them may supply its code."""
    cwd, command = settings.launch.cwd, server.command or ""
    words = [Path(command).name, *(word for word in server.args if not word.startswith("/"))]
    files = [path for path, is_script in named_paths(shlex.join(words), cwd, cwd) if is_script]
    files += [cwd / command] * ("/" in command and not command.startswith("/"))
    # The sandbox does not make all of a home writable.
    in_project = not settings.launch.user_home.is_relative_to(cwd)
    if in_project and (supplied := next(filter(os.path.isfile, files), None)):
        raise TriodeError(
            f"it would run {supplied}, a file of this project, outside the sandbox. "
            "Give its full path, or set `cwd`"
        )
    # With these options, Python would import from the working folder first.
    if {"-m", "-c"} & {*server.args}:
        return replace(server, env={"PYTHONSAFEPATH": "1"} | server.env)
    return server

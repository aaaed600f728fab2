"""The scripts in a project that guards, MCP servers and unsandboxed hooks run, by content."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from triode.actors.config.project import project_layer
from triode.actors.paths import resolved
from triode.pipeline.config.layers import combine
from triode.pipeline.config.mcp import McpServer
from triode.pipeline.config.settings import Settings
from triode.pipeline.config.trust import RUNS_OUTSIDE, FileGrant
from triode.pipeline.script_words import named_paths


def scripts_of(line: str, cwd: Path, settings: Settings) -> tuple[FileGrant, ...]:
    """A grant for each script of the project that this command line names, as it is now."""
    root = settings.trust_folder or settings.launch.cwd
    if settings.launch.user_home.is_relative_to(root):
        return ()  # The sandbox does not make all of a home writable.
    found = set()
    for named, is_script in named_paths(line, cwd, root):
        if os.path.isfile(named) and (is_script or os.access(named, os.X_OK)):
            found.add(resolved(named.parent) / named.name)
    inside = sorted(path for path in found if path.is_relative_to(root))
    return tuple(map(script_grant, inside))


def script_grant(path: Path) -> FileGrant:
    return FileGrant(path, (f"{RUNS_OUTSIDE} ({_digest(path)})",))


def scripts_of_server(server: McpServer, settings: Settings) -> tuple[FileGrant, ...]:
    line = shlex.join([server.command or "", *server.args])
    return scripts_of(line, Path(server.cwd or settings.launch.cwd), settings)


def server_scripts(settings: Settings) -> dict[str, tuple[FileGrant, ...]]:
    """By server, the scripts that the project's own settings name."""
    layers = (project_layer(folder, settings.launch) for folder in settings.project_folders)
    servers = combine(filter(None, layers))[0].mcp_servers
    return {name: scripts_of_server(server, settings) for name, server in servers.items()}


def changed_file(before: Iterable[FileGrant], now: Iterable[FileGrant]) -> Path | None:
    """The first file that is new, or no longer what it was."""
    return min((grant.file for grant in {*now} - {*before}), default=None)


def _digest(path: Path) -> str:
    from hashlib import file_digest

    with suppress(OSError), path.open("rb") as file:
        return f"sha256:{file_digest(file, 'sha256').hexdigest()}"
    return "unreadable"

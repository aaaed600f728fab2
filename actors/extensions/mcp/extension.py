"""One session's MCP servers, as tools."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import trio
from msgspec.structs import replace

from triode.actors.config.hooks import server_scripts
from triode.actors.config.project import trust_entry
from triode.actors.extensions.base import Extension, PromptContribution
from triode.actors.extensions.mcp.calls import LeasedServer, call_tool, resource_and_prompt_tools
from triode.actors.extensions.mcp.pool import ServerPool
from triode.actors.extensions.mcp.servers import SharedServer
from triode.actors.system.faults import start_contained
from triode.actors.system.programs import outside_environment
from triode.actors.tools.tool import Tool
from triode.actors.transcript_writer import Journal
from triode.pipeline.config.schema import McpServer
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Message
from triode.pipeline.mcp import (
    Catalog,
    Route,
    app_introduction,
    app_note,
    mentioned_apps,
    model_names,
    route_to,
    servers_layer,
    tools_to_list,
)
from triode.pipeline.paths import is_absolute, slashed
from triode.pipeline.paths_in_commands import named_paths
from triode.pipeline.protocol.extensions import McpStartupUpdated
from triode.pipeline.protocol.items import UserMessage
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.turn_config import TurnConfig

# A search waits for servers that have never been up, but a hung one must not hold it for long.
_SEARCH_WAIT_SECONDS = 10


class Mcp(Extension):
    """Holds a lease on each server that the settings name, and offers their tools."""

    def __init__(
        self,
        journal: Journal,
        pool: ServerPool,
        output_dir: Callable[[], Path],
        nursery: trio.Nursery,
    ) -> None:
        self._journal = journal
        self._pool = pool
        self._output_dir = output_dir
        self._nursery = nursery
        self._leased: dict[str, LeasedServer] = {}
        self._leases = ExitStack()
        self._watching: dict[SharedServer, trio.CancelScope] = {}
        self._search_deadline = 0.0
        self._tools_cache: tuple[list[Catalog | None], list[Tool]] | None = None

    async def configure(self, config: TurnConfig) -> PromptContribution:
        # A sub-agent shares the user's servers, even if it works in another folder.
        settings = replace(config.settings, caller=config.root.settings.caller)
        warnings = self._renew_leases(settings)
        for leased in self._leased.values():
            leased.server.try_again()
        for leased in self._leased.values():
            if leased.config.required:
                await leased.server.connect()
        catalogs = {name: leased.server.catalog for name, leased in self._leased.items()}
        return PromptContribution({"tools": servers_layer(catalogs)}, tuple(warnings))

    def listed_tools(self, spare_bytes: int) -> list[ToolSpec]:
        return tools_to_list(self._specs().values(), spare_bytes)

    def tools(self) -> list[Tool]:
        catalogs = [leased.server.catalog for leased in self._leased.values()]
        if self._tools_cache is None or self._tools_cache[0] != catalogs:
            self._tools_cache = (
                catalogs,
                [*self._remote_tools(), *resource_and_prompt_tools(self._leased)],
            )
        return self._tools_cache[1]

    async def wait_for_tools(self) -> None:
        with trio.move_on_at(self._search_deadline):
            for leased in list(self._leased.values()):
                if leased.server.catalog is None:
                    await leased.server.first_attempt_done.wait()

    async def on_input(self, typed: UserMessage) -> Sequence[Message]:
        """Gives the model the tools of each app that the message mentions, to save it a search."""
        apps = (name for name, leased in self._leased.items() if leased.config.url)
        notes, deadline = [], trio.current_time() + _SEARCH_WAIT_SECONDS
        for name in mentioned_apps(typed, apps):
            server = self._leased[name].server
            with trio.move_on_at(deadline), suppress(TriodeError):
                await server.connect()
            if server.state == "ready":
                tools = app_note(app_introduction(name, self._specs()[name]))
                again = app_note(f"The app {name} is connected, with the tools given above.")
                notes.append(again if tools in self._journal.state.history else tools)
            else:
                why = self._journal.redactor.redact(str(server.problem or "it is still starting"))
                text = f"The user mentioned the app {name}, which is not connected: {why}"
                notes.append(app_note(text))
        return notes

    async def close(self) -> None:
        self._leases.close()

    def _renew_leases(self, settings: Settings) -> list[str]:
        """The new leases are taken before the old ones end, so what is unchanged keeps running."""
        pool, leased, warnings = self._pool, {}, []
        with ExitStack() as leases:
            for name, config in settings.config.mcp_servers.items():
                try:
                    if config.enabled:
                        server = leases.enter_context(
                            pool.lease(checked_route(name, settings), settings)
                        )
                        leased[name] = LeasedServer(name, server, config, self._output_dir)
                except TriodeError as error:
                    warnings.append(f"The MCP server {name} did not start: {error}")
                    if config.required:
                        raise TriodeError(warnings[-1]) from None
            earlier, self._leases = self._leases, leases.pop_all()
        earlier.close()
        self._leased, self._tools_cache = leased, None
        self._watch({each.server for each in leased.values()})
        return warnings

    def _watch(self, servers: set[SharedServer]) -> None:
        for server in self._watching.keys() - servers:
            self._watching.pop(server).cancel()
        for server in servers - self._watching.keys():
            self._watching[server] = trio.CancelScope()
            self._search_deadline = trio.current_time() + _SEARCH_WAIT_SECONDS
            report = partial(self._report, server, self._watching[server])
            start_contained(self._nursery, f"Watching the MCP server {server.route.name}", report)

    async def _report(self, server: SharedServer, scope: trio.CancelScope) -> None:
        journal, name = self._journal, server.route.name
        with scope:
            while True:
                changed, error = server.changed, str(server.problem) if server.problem else None
                error = error and journal.redactor.redact(error)
                outcome = "stopped, and restarts" if server.died else "did not start"
                await journal.record(
                    McpStartupUpdated(journal.thread_id, name, server.state, error)
                )
                if error:
                    await journal.warn_once(f"The MCP server {name} {outcome}: {error}")
                for problem in server.catalog.problems if server.catalog else ():
                    await journal.warn_once(f"Left out a tool of the MCP server {name}: {problem}.")
                await changed.wait()

    def _specs(self) -> dict[str, list[ToolSpec]]:
        servers = self._leased.values()
        names = model_names((leased.name, tool.name) for leased in servers for tool in leased.tools)
        return {h.name: [t.spec(names[h.name, t.name]) for t in h.tools] for h in servers}

    def _remote_tools(self) -> Iterator[Tool]:
        specs = self._specs()
        for leased in self._leased.values():
            for tool, spec in zip(leased.tools, specs[leased.name], strict=True):
                overlaps = (
                    tool.annotations.read_only_hint or leased.config.supports_parallel_tool_calls
                )
                yield Tool(
                    spec.name,
                    spec.description,
                    spec.parameters,
                    partial(call_tool, leased, tool.name),
                    "shared" if overlaps else "exclusive",
                )


def checked_route(name: str, settings: Settings) -> Route:
    """How to reach a configured server. Raises with the reason if it may not start."""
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
    caller = replace(settings.caller, env=outside_environment(settings))
    return route_to(name, server, replace(settings, caller=caller))


def _independent_of_workspace(server: McpServer, settings: Settings) -> McpServer:
    """The user's server starts in any project, and none of them may supply its code."""
    cwd, command = settings.caller.cwd, server.command or ""
    words = [Path(command).name, *(word for word in server.args if not is_absolute(word))]
    files = [path for path, is_script in named_paths(shlex.join(words), cwd, cwd) if is_script]
    files += [cwd / command] * ("/" in slashed(command) and not is_absolute(command))
    # The sandbox does not make all of a home writable.
    in_project = not settings.caller.user_home.is_relative_to(cwd)
    if in_project and (supplied := next(filter(os.path.isfile, files), None)):
        raise TriodeError(
            f"it would run {supplied}, a file of this project, outside the sandbox. "
            "Give its full path, or set `cwd`"
        )
    # With these options, Python would import from the working folder first.
    if {"-m", "-c"} & {*server.args}:
        return replace(server, env={"PYTHONSAFEPATH": "1"} | server.env)
    return server

"""Lists skills, prompts and plugins, and reads a project's notes."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec
import trio
from msgspec.structs import replace

from triode.actors.config.hooks import find_hooks, grants_of, is_approved
from triode.actors.config.load import load_settings
from triode.actors.config.project import notes_file, trust_entry
from triode.actors.extensions.mcp.extension import admit
from triode.actors.extensions.mcp.servers import SharedServer, WaitingCall
from triode.actors.extensions.skills import Found, find_prompts, find_skills
from triode.actors.plugins.reading import installed_plugins
from triode.actors.sandbox.permissions import permissions_for
from triode.actors.server.connection import Connection
from triode.actors.server.methods import handles
from triode.actors.system.files import read_text
from triode.pipeline.config.schema import McpServer
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.config.trust import FileGrant
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import Hook
from triode.pipeline.mcp import Stdio, blocks_of, text_in
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol import extensions
from triode.pipeline.protocol.extensions import (
    AuthStatus,
    FolderHooks,
    HookError,
    HooksList,
    ListedHook,
    McpPrompt,
    McpPromptGet,
    McpServerStatus,
    McpServerStatusList,
    TrustStatus,
)
from triode.pipeline.protocol.overrides import with_overrides
from triode.pipeline.protocol.requests import Page

if TYPE_CHECKING:
    from triode.actors.extensions.mcp.connection import McpLink


# MERGED actors/server/methods/addons: Lists skills, prompts and plugins, and reads a project's notes.
@handles(extensions.SkillsList)
async def skills(connection: Connection, request: extensions.SkillsList) -> extensions.SkillLists:
    folders = [connection.settings(cwd) for cwd in request.cwds or (None,)]
    return extensions.SkillLists(
        tuple([await _listed_skills(find_skills, each) for each in folders])
    )


@handles(extensions.PromptsList)
async def prompts(
    connection: Connection, request: extensions.PromptsList
) -> extensions.FolderSkills:
    return await _listed_skills(find_prompts, connection.settings(request.cwd))


@handles(extensions.PluginsList)
async def plugins(
    connection: Connection, request: extensions.PluginsList
) -> Page[extensions.ListedPlugin]:
    settings = connection.settings(request.cwd)
    found, _ = installed_plugins(settings.caller, settings.config)
    return Page(
        tuple(extensions.ListedPlugin(p.name, p.version, p.description, p.state) for p in found)
    )


@handles(extensions.MemoryRead)
async def read_notes(connection: Connection, request: extensions.MemoryRead) -> extensions.Notes:
    settings = connection.settings(request.cwd)
    file = notes_file(settings)
    return extensions.Notes(str(file), read_text(file) or "", settings.config.memories.use_memories)


async def _listed_skills(
    find: Callable[[Settings, Permissions], Found], settings: Settings
) -> extensions.FolderSkills:
    # No session exists, so its scratch folder is one that does not either.
    permissions = permissions_for(settings, settings.caller.home / "no/session/tmp", ())
    found = await trio.to_thread.run_sync(find, settings, permissions)
    listed = (
        extensions.ListedSkill(
            s.name, s.description, str(s.path), s.scope, s.enabled, s.plugin, s.argument_hint
        )
        for s in found.skills
    )
    errors = (extensions.SkillError(str(path), why) for path, why in found.problems.items())
    return extensions.FolderSkills(str(settings.caller.cwd), tuple(listed), tuple(errors))


# MERGED actors/server/methods/hooks: Which hooks apply in a folder.
@handles(HooksList)
async def list_hooks(connection: Connection, request: HooksList) -> Page[FolderHooks]:
    launches = [with_overrides(connection.caller, {}, cwd) for cwd in request.cwds]
    return Page(tuple(map(_hooks_for, launches or [connection.caller])))


def _hooks_for(caller: Caller) -> FolderHooks:
    cwd = str(caller.cwd)
    try:
        settings = load_settings(caller)
        hooks, warnings = find_hooks(settings)
    except TriodeError as error:
        return FolderHooks(cwd, errors=(HookError(cwd, str(error)),))
    listed = (_listed_hook(hook, place, settings) for place, hook in enumerate(hooks))
    return FolderHooks(cwd, tuple(listed), tuple(warnings))


def _listed_hook(hook: Hook, place: int, settings: Settings) -> ListedHook:
    lines = (line for grant in grants_of(hook, settings) for line in grant.lines)
    return ListedHook(
        key=hook.key,
        event_name=hook.event_name,
        matcher=hook.matcher,
        command=hook.line,
        timeout_sec=math.ceil(hook.seconds),
        status_message=hook.handler.status_message,
        source=hook.owner,
        source_path=hook.source,
        display_order=place,
        current_hash=FileGrant(settings.caller.cwd, (hook.line, *lines)).digest,
        trust_status=_trust(hook, settings),
        is_managed=hook.owner == "system",
        enabled=settings.config.bypass_hook_trust or is_approved(hook, settings),
        in_background=hook.handler.in_background,
    )


def _trust(hook: Hook, settings: Settings) -> TrustStatus:
    if is_approved(hook, settings):
        return "managed" if hook.owner == "system" else "trusted"
    return "modified" if hook.source in trust_entry(settings).approved else "untrusted"


# MERGED actors/server/methods/mcp: What the configured MCP servers offer.
# Someone is waiting at a keyboard.
_GLANCE_SECONDS, _LISTING_SECONDS = 3, 5


@handles(McpServerStatusList)
async def statuses(connection: Connection, request: McpServerStatusList) -> Page[McpServerStatus]:
    settings = _settings(connection, request.thread_id)
    found: dict[str, McpServerStatus] = {}

    async def look_at(name: str, config: McpServer) -> None:
        try:
            with connection.threads.services.mcp.lease(admit(name, settings), settings) as server:
                with trio.move_on_after(_GLANCE_SECONDS if request.thread_id else math.inf):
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
                    nursery.start_soon(look_at, name, config)
    return Page(tuple(found.values()))


@handles(McpPromptGet)
async def prompt(connection: Connection, request: McpPromptGet) -> McpPrompt:
    settings = _settings(connection, request.thread_id)
    config = settings.config.mcp_servers.get(request.server)
    if config is None or not config.enabled:
        raise TriodeError(f"There is no MCP server named {request.server}.")
    with connection.threads.services.mcp.lease(admit(request.server, settings), settings) as server:
        result = await server.ask(
            WaitingCall(config.tool_timeout_sec),
            lambda link: link.get_prompt(request.name, request.arguments),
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
        offered: bool, request: Callable[["McpLink"], Awaitable[Any]]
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
        resources=await listed(catalog.has_resources, lambda link: link.resources()),
        resource_templates=await listed(
            catalog.has_resources, lambda link: link.resource_templates()
        ),
        prompts=await listed(catalog.has_prompts, lambda link: link.prompts()),
    )


async def _auth_status(server: SharedServer) -> AuthStatus:
    if isinstance(server.route, Stdio):
        return "unsupported"
    if server.route.has_token:
        return "bearerToken"
    return "oAuth" if await (await server.link()).is_logged_in() else "unsupported"

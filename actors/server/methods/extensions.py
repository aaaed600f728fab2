"""Requests that list skills, prompts, plugins and hooks, and read a project's notes."""

import math
from collections.abc import Callable
from functools import partial

import trio

from triode.actors.config.hooks import find_hooks, grants_of, is_approved
from triode.actors.config.load import load_settings
from triode.actors.config.project import notes_file, trust_entry
from triode.actors.extensions.skill_files import (
    Found,
    find_prompts,
    find_skills,
    permissions_outside_a_thread,
)
from triode.actors.plugins import installed_plugins
from triode.actors.server.connection import Connection, Handlers
from triode.actors.system.files import read_text, update_text
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.config.trust import FileGrant
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import Hook
from triode.pipeline.memory import with_note
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol import extensions
from triode.pipeline.protocol.extensions import (
    FolderHooks,
    HookError,
    HooksList,
    ListedHook,
    TrustStatus,
)
from triode.pipeline.protocol.overrides import with_overrides
from triode.pipeline.protocol.requests import Page


async def list_skills(
    connection: Connection, request: extensions.SkillsList
) -> extensions.SkillLists:
    folders = [connection.settings(cwd) for cwd in request.cwds or (None,)]
    return extensions.SkillLists(
        tuple([await _listed_skills(find_skills, each) for each in folders])
    )


async def list_prompts(
    connection: Connection, request: extensions.PromptsList
) -> extensions.FolderSkills:
    return await _listed_skills(find_prompts, connection.settings(request.cwd))


async def list_plugins(
    connection: Connection, request: extensions.PluginsList
) -> Page[extensions.ListedPlugin]:
    settings = connection.settings(request.cwd)
    found, _ = installed_plugins(settings.caller, settings.config)
    return Page(
        tuple(extensions.ListedPlugin(p.name, p.version, p.description, p.state) for p in found)
    )


async def read_notes(connection: Connection, request: extensions.MemoryRead) -> extensions.Notes:
    settings = connection.project_settings(request.cwd, request.thread_id)
    file = notes_file(settings)
    return extensions.Notes(str(file), read_text(file) or "", settings.config.memories.use_memories)


async def write_note(connection: Connection, request: extensions.MemoryWrite) -> extensions.Notes:
    change = partial(with_note, note=request.note, replaces=request.replaces)
    file = notes_file(connection.project_settings(request.cwd, request.thread_id))
    await trio.to_thread.run_sync(update_text, file, change)
    return await read_notes(connection, extensions.MemoryRead(request.cwd, request.thread_id))


async def search_memory(
    connection: Connection, request: extensions.MemorySearch
) -> extensions.Remembered:
    from triode.actors.extensions.past_threads import PastThreads

    settings = connection.project_settings(request.cwd, request.thread_id)
    if not settings.config.memories.use_memories:
        raise TriodeError("Memory is off: memories.use_memories is false.")
    return extensions.Remembered(await PastThreads(settings).search(request.query, limit=8))


async def list_hooks(connection: Connection, request: HooksList) -> Page[FolderHooks]:
    callers = [with_overrides(connection.caller, {}, cwd) for cwd in request.cwds]
    if request.thread_id:
        callers = [connection.thread_settings(request.thread_id).caller]
    return Page(tuple(map(_hooks_for, callers or [connection.caller])))


def _hooks_for(caller: Caller) -> FolderHooks:
    cwd = str(caller.cwd)
    try:
        settings = load_settings(caller)
        hooks, warnings = find_hooks(settings)
    except TriodeError as error:
        return FolderHooks(cwd, errors=(HookError(cwd, str(error)),))
    listed = (_listed_hook(hook, position, settings) for position, hook in enumerate(hooks))
    return FolderHooks(cwd, tuple(listed), tuple(warnings))


def _listed_hook(hook: Hook, position: int, settings: Settings) -> ListedHook:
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
        display_order=position,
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


async def _listed_skills(
    find: Callable[[Settings, Permissions], Found], settings: Settings
) -> extensions.FolderSkills:
    found = await trio.to_thread.run_sync(find, settings, permissions_outside_a_thread(settings))
    listed = (
        extensions.ListedSkill(
            s.name, s.description, str(s.path), s.scope, s.enabled, s.plugin, s.argument_hint
        )
        for s in found.skills
    )
    errors = (extensions.SkillError(str(path), why) for path, why in found.problems.items())
    return extensions.FolderSkills(str(settings.caller.cwd), tuple(listed), tuple(errors))


HANDLERS: Handlers = {
    extensions.SkillsList: list_skills,
    extensions.PromptsList: list_prompts,
    extensions.PluginsList: list_plugins,
    extensions.MemoryRead: read_notes,
    extensions.MemoryWrite: write_note,
    extensions.MemorySearch: search_memory,
    HooksList: list_hooks,
}

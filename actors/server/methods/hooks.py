"""Which hooks apply in a folder."""

import math

from triode.actors.config.hooks import find_hooks, grants_of, is_approved
from triode.actors.config.load import load_settings
from triode.actors.config.project import trust_entry
from triode.actors.server.connection import Connection
from triode.actors.server.methods import handles
from triode.pipeline.config.settings import Launch, Settings
from triode.pipeline.config.trust import FileGrant
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import Hook
from triode.pipeline.protocol.hooks import (
    FolderHooks,
    HookError,
    HooksList,
    ListedHook,
    TrustStatus,
)
from triode.pipeline.protocol.overrides import relaunched
from triode.pipeline.protocol.requests import Page


@handles(HooksList)
async def list_hooks(connection: Connection, request: HooksList) -> Page[FolderHooks]:
    launches = [relaunched(connection.launch, {}, cwd) for cwd in request.cwds]
    return Page(tuple(map(_hooks_for, launches or [connection.launch])))


def _hooks_for(launch: Launch) -> FolderHooks:
    cwd = str(launch.cwd)
    try:
        settings = load_settings(launch)
        hooks, warnings = find_hooks(settings)
    except TriodeError as error:
        return FolderHooks(cwd, errors=(HookError(cwd, str(error)),))
    listed = (_listed(hook, place, settings) for place, hook in enumerate(hooks))
    return FolderHooks(cwd, tuple(listed), tuple(warnings))


def _listed(hook: Hook, place: int, settings: Settings) -> ListedHook:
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
        current_hash=FileGrant(settings.launch.cwd, (hook.line, *lines)).digest,
        trust_status=_trust(hook, settings),
        is_managed=hook.owner == "system",
        enabled=settings.config.bypass_hook_trust or is_approved(hook, settings),
        in_background=hook.handler.in_background,
    )


def _trust(hook: Hook, settings: Settings) -> TrustStatus:
    if is_approved(hook, settings):
        return "managed" if hook.owner == "system" else "trusted"
    return "modified" if hook.source in trust_entry(settings).approved else "untrusted"

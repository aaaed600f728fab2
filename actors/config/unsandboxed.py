"""Decides whether a hook may run outside the sandbox, and records the user's approval of that."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from triode.actors.config.edit import write_values
from triode.actors.config.hooks import find_hooks, scripts_of
from triode.actors.config.project import trust_entry
from triode.actors.system.files import private_folder, replace_file, resolved
from triode.actors.system.programs import outside_environment, workspace_folders
from triode.pipeline.config.keys import show
from triode.pipeline.config.schema import Handler
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.config.trust import FileGrant
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import NOTIFY, Hook
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.paths import is_within
from triode.pipeline.paths_in_commands import absolute_paths

_NOTIFY_SECONDS = 60
_NOTICES = "hook-data/notices"


class HookContent(Struct, frozen=True):
    """What a hook would run if it started now, away from the workspace."""

    # A digest of its command and scripts, so that an approval ends when any of them changes.
    id: str
    scripts: tuple[FileGrant, ...]
    # Whether the user has approved those scripts, if there are any.
    approved: bool
    # A path that leads into the workspace wherever the hook starts.
    into_workspace: Path | None


def content_of(hook: Hook, settings: Settings) -> HookContent:
    caller, root = settings.caller, settings.trust_folder or settings.caller.cwd
    scripts = scripts_of(hook.line, caller.cwd, settings)
    listed = [(str(script.file.relative_to(root)), script.digest) for script in scripts]
    digest = FileGrant(root, (show([hook.line, hook.handler.env, listed]),)).digest
    entry = trust_entry(settings)
    approved = all(hook.owner == "project" and script.is_approved(entry) for script in scripts)
    named = list(
        absolute_paths(" ".join([hook.line, *hook.handler.env.values()]), caller.user_home)
    )
    # A program on PATH may be a link into the workspace.
    folders = outside_environment(settings)["PATH"]
    words = (word for word in re.findall(r"[\w./+-]+", hook.line) if "/" not in word)
    named += map(Path, filter(None, (shutil.which(word, path=folders) for word in words)))
    return HookContent(
        id=digest[-32:],
        scripts=scripts,
        approved=approved or settings.config.bypass_hook_trust,
        into_workspace=next((path for path in named if in_workspace(path, settings)), None),
    )


def in_workspace(path: Path, settings: Settings) -> bool:
    """Whether a command or a checkout may have put it there, or what it links to."""
    own, roots = resolved(settings.caller.home), workspace_folders(settings)
    return any(
        # triode's own home stays closed to commands, even inside a writable folder.
        is_within(place, root) and not (is_within(place, own) and is_within(own, root))
        for place in (
            resolved(path),
            resolved(path.parent) / path.name,
            Path(os.path.normpath(path)),
        )
        for root in roots
    )


def obstacle(hook: Hook, content: HookContent, settings: Settings) -> str | None:
    """Why the hook cannot run outside the sandbox even with approval, if it cannot."""
    if hook.owner != "system" and not settings.requirements.may_leave_sandbox:
        return "The administrator lets nothing of yours leave the sandbox."
    if content.into_workspace:
        return (
            f"It cannot run outside while it names {content.into_workspace}, which the model can "
            "change. Name a script of the project by a relative path, or keep it in "
            f"{settings.caller.home}/hooks."
        )
    return None


def notify_hook(settings: Settings) -> Hook | None:
    """`notify` is there to reach the desktop, so it is a hook that asks to run outside."""
    argv = settings.config.notify
    if not argv or settings.requirements.allow_managed_hooks_only:
        return None
    handler = Handler(command=argv[0], args=argv[1:], sandbox=False, timeout=_NOTIFY_SECONDS)
    return Hook("Stop", None, handler, NOTIFY, "user", NOTIFY)


def find_by_id(content_id: str, settings: Settings) -> tuple[Hook, HookContent]:
    for hook in filter(None, [*find_hooks(settings)[0], notify_hook(settings)]):
        if not hook.refusal and (content := content_of(hook, settings)).id == content_id:
            if why := obstacle(hook, content, settings):
                raise TriodeError(f"The {hook} stays in the sandbox. {why}")
            return hook, content
    raise TriodeError(
        f"No hook in {settings.caller.cwd} has the id {show(content_id)}. Run this in the folder "
        "where the hook was blocked. The id changes with the hook and its scripts."
    )


def save_unsandboxed(caller: Caller, hook: Hook, content: HookContent) -> None:
    description = valid_unicode(f"{hook} of {hook.source}")
    write_values(caller, {("unsandboxed_hooks", content.id): description})


def revoke_unsandboxed(content_id: str, settings: Settings) -> str:
    """Removes an approval, even if its hook has since changed or gone. Returns its description."""
    saved = settings.config.unsandboxed_hooks
    if content_id not in saved:
        known = "; ".join(f"{each} ({saved[each]})" for each in saved) or "none"
        raise TriodeError(f"No approved hook has the id {show(content_id)}. Approved: {known}.")
    write_values(settings.caller, {("unsandboxed_hooks", content_id): None})
    return str(saved[content_id])


def leave_notice(content: HookContent, text: str, settings: Settings) -> None:
    """Saves a message for the next session, since the user may have left this one."""
    folder = private_folder(settings.caller.home / _NOTICES)
    replace_file(folder / content.id, text.encode(errors="replace"))


def take_notices(settings: Settings) -> Iterator[str]:
    for file in (settings.caller.home / _NOTICES).glob("[0-9a-f]*"):
        with suppress(OSError):  # Another session may have taken it.
            text = file.read_bytes().decode(errors="replace")
            file.unlink()
            if file.name not in settings.config.unsandboxed_hooks:
                yield text

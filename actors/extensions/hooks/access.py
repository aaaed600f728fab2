"""What a hook may read and write in the sandbox, and what it is given outside the sandbox."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from triode.actors.config.hooks import script_grant
from triode.actors.config.unsandboxed import HookContent, in_workspace
from triode.actors.sandbox.permissions import permissions_for
from triode.actors.system.files import private_folder, resolved
from triode.actors.system.project_root import project_top
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import Hook, data_folder_of
from triode.pipeline.paths import is_absolute
from triode.pipeline.paths_in_commands import SCRIPT_SUFFIXES, absolute_paths
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.environment import command_environment

# In triode's and Codex's homes. Neither keeps anything of its own under these names.
_SCRIPT_FOLDERS = ("hooks", "scripts", "bin", "lib")
_SET_BY_SANDBOX = {"TMPDIR", "TMP", "TEMP", "TMPPREFIX", "TRIODE_THREAD_ID"}
_READ_IF_NAMED = {*SCRIPT_SUFFIXES, ".md", ".txt", ".jq", ".awk"}


def data_folder(hook: Hook, settings: Settings, sandboxed: bool) -> Path:
    return private_folder(data_folder_of(hook.source, resolved(settings.caller.home), sandboxed))


def hook_permissions(
    hook: Hook, settings: Settings, base: Permissions, data: Path, transcript: Path | None
) -> Permissions:
    """Those of commands, `base`, and also its scripts, the transcript and its data folder."""
    base = base.outside_image()
    if own := _users_config(hook, settings):
        base = _without_project_denials(base, settings, own)
    if hook.owner != "project":  # Its scripts and their settings may be among the dot-files.
        base = replace(base, toolchains=(base.user_home, *base.private))
    homes = {resolved(settings.caller.home), resolved(settings.caller.codex_home)}
    # Only the homes are opened: what `deny_read` names inside them stays hidden.
    others = replace(base, hidden=tuple(path for path in base.hidden if path not in homes))
    wanted = {path for home in homes for path in _scripts_in(home, hook, settings)}
    wanted |= {resolved(transcript)} if transcript else set()
    shown = sorted(path for path in wanted if others.can_read(path) and not base.is_sealed(path))
    granted = () if base.is_sealed(data) else (data,)
    return replace(base, shown=(*base.shown, *shown), granted=(*base.granted, *granted))


def restored_variables(hook: Hook, settings: Settings) -> dict[str, str]:
    """The variables that the project excludes from commands, but a user's guard still gets."""
    if not (own := _users_config(hook, settings)):
        return {}
    usual, narrowed = (
        command_environment(settings.caller.env, config, unattended=True)
        for config in (own, settings.config)
    )
    return {name: usual[name] for name in usual.keys() - narrowed.keys() - _SET_BY_SANDBOX}


def _users_config(hook: Hook, settings: Settings) -> Config | None:
    """The config without the project's settings, if the hook is a guard and not the project's.

    A project's restrictions need no trust, so they must not be able to disable such a guard.
    """
    return settings.without_project if hook.is_guard and hook.owner != "project" else None


def _without_project_denials(base: Permissions, settings: Settings, own: Config) -> Permissions:
    """Unhides what the project hides outside itself, such as a script or its interpreter."""
    hidden_by_user = permissions_for(replace(settings, config=own), base.temp, ()).hidden
    top = project_top(settings.caller.cwd, settings)
    return replace(
        base, hidden=tuple(p for p in base.hidden if p in hidden_by_user or top in p.parents)
    )


def _scripts_in(home: Path, hook: Hook, settings: Settings) -> Iterator[Path]:
    with suppress(OSError):
        for name in os.listdir(home):
            if name in _SCRIPT_FOLDERS or os.path.splitext(name)[1] in SCRIPT_SUFFIXES:
                yield home / name
    if hook.owner == "project":
        return
    line = re.sub(r"\$\{?TRIODE_HOME\b\}?", lambda _: str(settings.caller.home), hook.line)
    for named in absolute_paths(line, settings.caller.user_home):
        path = resolved(named.parent) / named.name
        is_script = path.suffix in _READ_IF_NAMED or os.access(path, os.X_OK)
        if is_script and path.is_relative_to(home) and os.path.isfile(path):
            yield path


def copy_scripts(content: HookContent, settings: Settings, parent: Path) -> tuple[Path, Path]:
    """A working folder and a project root that hold the approved scripts and nothing else.

    A Makefile, an imported module or a script that the command's words did not give away is not
    there to be run. No command may be able to write in `parent`.
    """
    cwd = resolved(settings.caller.cwd)
    project = resolved(settings.project_root or cwd)
    top = min(project, settings.trust_folder or cwd, key=lambda folder: len(folder.parts))
    # The copy keeps the project's name, since notifiers often show it.
    copy = Path(tempfile.mkdtemp(prefix="hook-", dir=parent), top.name)
    for script in content.scripts:
        target = copy / script.file.relative_to(top)
        private_folder(target.parent)
        shutil.copy(script.file, target)
        if script_grant(target).digest != script.digest:
            raise TriodeError(f"{script.file} changed as the hook was starting.")
    places = [
        copy / each.relative_to(top) if each.is_relative_to(top) else copy
        for each in (cwd, project)
    ]
    return private_folder(places[0]), private_folder(places[1])


def without_workspace(env: dict[str, str], settings: Settings) -> dict[str, str]:
    """Variables such as PATH, PYTHONPATH and BASH_ENV, without their entries in the workspace."""

    def cleaned(value: str) -> str:
        entries = value.split(os.pathsep)
        kept = (e for e in entries if not (is_absolute(e) and in_workspace(Path(e), settings)))
        return os.pathsep.join(kept)

    return {name: cleaned(value) for name, value in env.items()}

"""What a hook may read and write beyond a command, and what it sees from outside the sandbox."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from triode.actors.config.scripts import script_grant
from triode.actors.config.unsandboxed import HookContent, in_workspace
from triode.actors.files import private_folder
from triode.actors.paths import resolved
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import Hook
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.script_words import SCRIPT_SUFFIXES, absolute_paths

# In triode's and Codex's homes. Neither keeps anything of its own under these names.
_SCRIPT_FOLDERS = ("hooks", "scripts", "bin", "lib")
_READ_IF_NAMED = {*SCRIPT_SUFFIXES, ".md", ".txt", ".jq", ".awk"}


def data_folder(hook: Hook, settings: Settings, sandboxed: bool) -> Path:
    """The hooks of one file share it. What ran in the sandbox leaves nothing for a run outside."""
    digest = sha256(os.fsencode(hook.source)).hexdigest()[:12]
    name = f"{re.sub(r'[^A-Za-z0-9]+', '-', hook.source)[-40:].strip('-')}-{digest}"
    home = resolved(settings.launch.home)
    return private_folder(home / "hook-data" / (name if sandboxed else f"{name}-outside"))


def hook_permissions(
    hook: Hook, settings: Settings, held: Permissions, data: Path, transcript: Path | None
) -> Permissions:
    homes = {resolved(settings.launch.home), resolved(settings.launch.codex_home)}
    # Only the homes are opened: what `deny_read` names inside them stays hidden.
    others = replace(held, hidden=tuple(path for path in held.hidden if path not in homes))
    wanted = {path for home in homes for path in _scripts_in(home, hook, settings)}
    wanted |= {resolved(transcript)} if transcript else set()
    shown = sorted(path for path in wanted if others.can_read(path) and not held.is_sealed(path))
    granted = () if held.is_sealed(data) else (data,)
    return replace(held, shown=(*held.shown, *shown), granted=(*held.granted, *granted))


def _scripts_in(home: Path, hook: Hook, settings: Settings) -> Iterator[Path]:
    with suppress(OSError):
        for name in os.listdir(home):
            if name in _SCRIPT_FOLDERS or os.path.splitext(name)[1] in SCRIPT_SUFFIXES:
                yield home / name
    if hook.owner == "project":
        return
    line = re.sub(r"\$\{?TRIODE_HOME\b\}?", lambda _: str(settings.launch.home), hook.line)
    for named in absolute_paths(line, settings.launch.user_home):
        path = resolved(named.parent) / named.name
        is_script = path.suffix in _READ_IF_NAMED or os.access(path, os.X_OK)
        if is_script and path.is_relative_to(home) and os.path.isfile(path):
            yield path


def copy_scripts(content: HookContent, settings: Settings, parent: Path) -> tuple[Path, Path]:
    """A working folder and a project root that hold the approved scripts and nothing else.

    A Makefile, an imported module or a script that the command's words did not give away is not
    there to be run. No command may be able to write in `parent`.
    """
    cwd = resolved(settings.launch.cwd)
    project = resolved(settings.project_root or cwd)
    top = min(project, settings.trust_folder or cwd, key=lambda folder: len(folder.parts))
    # Under its own name, which notifiers often show.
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
    """Variables such as PATH, PYTHONPATH and BASH_ENV, less what leads into the workspace."""

    def cleaned(value: str) -> str:
        entries = value.split(":")
        kept = (e for e in entries if not (e.startswith("/") and in_workspace(Path(e), settings)))
        return ":".join(kept)

    return {name: cleaned(value) for name, value in env.items()}

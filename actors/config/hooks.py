"""Finds the hooks that apply, and the project's scripts that hooks and MCP servers would run.

The user approves a script by the digest of its content, so an edit withdraws the approval.
"""

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from triode.actors.config.project import (
    check_in_project,
    name_outside_batch,
    project_layer,
    read_table,
    trust_entry,
    whole_project_layer,
)
from triode.actors.config.spelling import as_saved, spellings
from triode.actors.system.files import read_text, resolved
from triode.pipeline.config.layers import combine
from triode.pipeline.config.schema import HookTable, McpServer
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.config.trust import DECIDES, RUNS_OUTSIDE, FileGrant
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import Hook, Owner, hooks_in, switched_off, table_in
from triode.pipeline.json_text import parse_table
from triode.pipeline.paths_in_commands import named_paths

_SourcedTable = tuple[HookTable, str, Owner]


def find_hooks(settings: Settings) -> tuple[list[Hook], list[str]]:
    """The hooks that apply, approved or not, and warnings. Raises if a file is broken."""
    hooks: list[Hook] = []
    warnings: list[str] = []
    for table, source, owner in _tables(settings):
        if not table or not (settings.config.run_hooks or owner == "system"):
            continue
        if settings.requirements.allow_managed_hooks_only and owner != "system":
            warnings.append(f"{source}: skipped its hooks; the administrator allows no others.")
            continue
        usable, unusable = hooks_in(table, source, owner)
        hooks += usable
        warnings += unusable
    for folder in settings.project_folders if settings.trust == "trusted" else ():
        warnings += filter(None, [_link_problem(folder / "hooks.json", settings)])
    for folder in settings.project_folders if settings.trust != "trusted" else ():
        found = list(_readable_hooks(folder, settings))
        allowed = settings.config.run_hooks and not settings.requirements.allow_managed_hooks_only
        # A batch's copy is not trusted, but the guards that were approved in its original hold.
        guards = [hook for hook in found if hook.is_guard and settings.trust == "unknown"]
        kept = [hook for hook in guards if allowed and is_approved(hook, settings)]
        hooks += kept
        skipped = [hook.source for hook in found if hook not in kept]
        for file in dict.fromkeys(skipped if found else map(str, spellings(folder, "hooks.json"))):
            which = "its other hooks" if any(h.source == file for h in kept) else "its hooks"
            if name := name_outside_batch(file, settings):
                why = "since a batch runs only the guard hooks that you approved in a project"
                warnings.append(f"{name}: skipped {which}, {why}.")
            else:
                warnings.append(f"{file}: skipped {which} until you run `triode trust` here.")
    off = _switched_off(hooks, settings.caller)
    warnings += (f"{h.source}: skipped the {h}, which [hooks.state] switches off." for h in off)
    return [hook for hook in hooks if hook not in off], warnings


def hooks_in_file(file: Path) -> tuple[list[Hook], list[str]]:
    """Reads the file as the user's own hooks, and raises if it would stop a run."""
    return hooks_in(*_json_table(file, "user"))


def table_in_file(file: Path) -> HookTable:
    return _json_table(file, "user")[0]


def grants_of(hook: Hook, settings: Settings) -> tuple[FileGrant, ...]:
    """What the user must approve before this hook runs.

    Its scripts count only if it makes decisions or runs unsandboxed. Otherwise the sandbox limits
    them, whoever edits them.
    """
    pinned = hook.decides or not hook.handler.sandbox
    scripts = scripts_of(hook.line, settings.caller.cwd, settings) if pinned else ()
    if hook.handler.sandbox:
        scripts = tuple(
            FileGrant(s.file, (s.lines[0].replace(RUNS_OUTSIDE, DECIDES),)) for s in scripts
        )
    return (hook.definition, *scripts) if hook.definition else scripts


def is_approved(hook: Hook, settings: Settings) -> bool:
    if hook.owner != "project":
        return True
    entry = trust_entry(settings)
    return all(grant.is_approved(entry) for grant in grants_of(hook, settings))


def project_hook_grants(settings: Settings) -> Iterator[FileGrant]:
    for folder in settings.project_folders:
        for hook in _readable_hooks(folder, settings):
            yield from grants_of(hook, settings)


def hook_sources(settings: Settings) -> Iterator[str]:
    """The file of each of the project's hooks, approved or not."""
    for folder in settings.project_folders:
        yield from (hook.source for hook in _readable_hooks(folder, settings))


def scripts_of(line: str, cwd: Path, settings: Settings) -> tuple[FileGrant, ...]:
    """A grant for each script of the project that this command line names, as it is now."""
    root = settings.trust_folder or settings.caller.cwd
    if settings.caller.user_home.is_relative_to(root):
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
    return scripts_of(line, Path(server.cwd or settings.caller.cwd), settings)


def server_scripts(settings: Settings) -> dict[str, tuple[FileGrant, ...]]:
    """By server, the scripts that the project's own settings name."""
    layers = (project_layer(folder, settings.caller) for folder in settings.project_folders)
    servers = combine(filter(None, layers))[0].mcp_servers
    return {name: scripts_of_server(server, settings) for name, server in servers.items()}


def changed_file(before: Iterable[FileGrant], now: Iterable[FileGrant]) -> Path | None:
    """The first file that is new, or no longer what it was."""
    return min((grant.file for grant in {*now} - {*before}), default=None)


def _readable_hooks(folder: Path, settings: Settings) -> Iterator[Hook]:
    with suppress(TriodeError):  # A broken file grants nothing, and is reported once in use.
        for found in _project_tables(folder, settings):
            yield from hooks_in(*found)[0]


def _switched_off(hooks: list[Hook], caller: Caller) -> list[Hook]:
    """Only the user's own config can switch hooks off, and never the administrator's."""
    if caller.ignore_user_config or not hooks:
        return []
    off = set()
    for file, place in switched_off(read_table(as_saved(caller.config_file)) or {}):
        if file.is_absolute():
            off.add((resolved(file), place))
            # A config that was copied from Codex's home, here or elsewhere, names the originals.
            if file.parent == caller.codex_home or not os.path.exists(file.parent):
                off.add((resolved(as_saved(caller.home / file.name)), place))
    return [
        hook
        for hook in hooks
        if hook.owner != "system"
        and (resolved(hook.source.removesuffix(" [hooks]")), hook.place) in off
    ]


def _tables(settings: Settings) -> Iterator[_SourcedTable]:
    system = settings.system_folder
    if system:
        yield _json_table(system / "hooks.json", "system")
    if not settings.caller.ignore_user_config:
        yield _json_table(settings.caller.home / "hooks.json", "user")
    configured = settings.config.hooks
    for source in dict.fromkeys(g["source"] for groups in configured.values() for g in groups):
        table = {e: tuple(g for g in gs if g["source"] == source) for e, gs in configured.items()}
        yield table, source, "system" if Path(source).parent == system else "user"
    for folder in settings.project_folders if settings.trust == "trusted" else ():
        yield from _project_tables(folder, settings)


def _project_tables(folder: Path, settings: Settings) -> Iterator[_SourcedTable]:
    if not _link_problem(folder / "hooks.json", settings):
        yield _json_table(folder / "hooks.json", "project")
    is_own = not _link_problem(folder / "config.toml", settings)
    if is_own and (layer := whole_project_layer(folder, settings.caller)):
        yield combine([layer])[0].hooks, f"{layer.source} [hooks]", "project"


def _link_problem(file: Path, settings: Settings) -> str | None:
    """Why this file of a project's settings folder is not read, if it is not."""
    saved = as_saved(file)
    try:
        check_in_project(saved, file.parents[1], settings)
    except TriodeError as error:
        return f"Hooks skipped: {error}"
    return None


def _json_table(path: Path, owner: Owner) -> _SourcedTable:
    file = as_saved(path)
    text = (read_text(file) or "").rstrip()
    complaint = f"{file} is not a valid file of hooks"
    table = table_in(parse_table(text, complaint), str(file)) if text else {}
    return table, str(file), owner


def _digest(path: Path) -> str:
    from hashlib import file_digest

    with suppress(OSError), path.open("rb") as file:
        return f"sha256:{file_digest(file, 'sha256').hexdigest()}"
    return "unreadable"

"""Finds the roles of sub-agents that the user, a project or a plugin defines."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from triode.actors.config.project import check_in_project, read_table
from triode.actors.config.spelling import files_ending
from triode.actors.plugins import enabled_plugins
from triode.actors.system.files import resolved
from triode.pipeline.config.keys import Table
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.subagents import BUILT_IN_ROLES, Role, parse_role


def load_roles(settings: Settings) -> tuple[list[Role], list[str]]:
    """A later role replaces an earlier one of its name. Also returns warnings."""
    roles = {role.name: role for role in BUILT_IN_ROLES}
    files: dict[tuple[Path, str], Path] = {}  # By folder and name.
    warnings: list[str] = []
    plugins = enabled_plugins(settings)
    for file, declared in _sources(settings, warnings):
        try:
            if file and file.parent.parent in settings.project_folders:
                check_in_project(file, file.parents[2], settings)
            role, notices = _read(file, declared, roles)
        except TriodeError as error:
            warnings.append(f"Role skipped: {error}")
            continue
        for plugin in (each for each in plugins if file and file.parent in each.agents):
            home = resolved(settings.caller.home)
            text = plugin.filled(role.developer_instructions, home, settings.project)
            role = replace(role, developer_instructions=text)
        name = role.name.casefold()
        if file and (earlier := files.setdefault((file.parent, name), file)) != file:
            notices.append(f"{file} replaces the role of the same name in {earlier.name}.")
        roles[name] = role
        warnings += notices
    return list(roles.values()), warnings


def _role_folders(settings: Settings) -> list[Path]:
    """Weakest first. A role widens nothing, so trust in the project is all that one needs."""
    projects = settings.project_folders if settings.trust == "trusted" else ()
    bundled = [folder for plugin in enabled_plugins(settings) for folder in plugin.agents]
    return [*bundled, *(folder / "agents" for folder in (settings.caller.home, *projects))]


def _sources(settings: Settings, warnings: list[str]) -> Iterator[tuple[Path | None, Table]]:
    """Each role's file, and what the config says of it."""
    declared = settings.config.agent_roles
    named = {Path(entry.config_file) for entry in declared.values() if entry.config_file}
    for folder in _role_folders(settings):
        try:
            yield from ((file, {}) for file in files_ending(folder, ".toml") if file not in named)
        except TriodeError as error:
            warnings.append(f"Roles skipped: {error}")
    for name, entry in declared.items():
        described = {"description": entry.description} if entry.description else {}
        yield Path(entry.config_file) if entry.config_file else None, {"name": name, **described}


def _read(file: Path | None, declared: Table, earlier: dict[str, Role]) -> tuple[Role, list[str]]:
    if file is None:
        role = earlier.get(declared["name"].casefold()) or Role(declared["name"])
        return replace(role, **declared), []
    if (table := read_table(file)) is None:
        raise TriodeError(f"{file} does not exist.")
    return parse_role(file, table | declared)

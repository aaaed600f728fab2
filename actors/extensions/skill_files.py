"""Finds and reads the skills and custom prompts that apply in a folder."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from triode.actors.config.project import check_in_project
from triode.actors.config.spelling import as_saved, files_ending
from triode.actors.extensions.skill_folders import SearchFolder, prompt_folders, skill_folders
from triode.actors.sandbox.permissions import permissions_for
from triode.actors.system.files import read_prose, read_text, resolved
from triode.actors.system.trees import walk
from triode.pipeline.config.layers import resolve
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.skills import Skill, is_on, parse_skill, read_yaml

if TYPE_CHECKING:
    from triode.pipeline.plugins import Plugin

MAX_SKILL_BYTES = 2**18
MAX_DEPTH = 32  # Checking a folder costs more the deeper it lies.
MAX_FOLDERS = 10_000

_Filter = Callable[[Path], bool]
_parse = lru_cache(maxsize=2048)(parse_skill)


class Found(Struct):
    """The skills or prompts that were found, nearest first, and why others were skipped."""

    skills: list[Skill] = []
    problems: dict[Path, str] = {}


def find_skills(settings: Settings, permissions: Permissions) -> Found:
    found = _read_all(skill_folders(settings), _skill_files, settings, permissions)
    found.skills = [_with_switches(skill, settings) for skill in found.skills]
    return found


def find_prompts(settings: Settings, permissions: Permissions) -> Found:
    return _read_all(prompt_folders(settings), _prompt_files, settings, permissions)


def skills_of_plugin(plugin: "Plugin", settings: Settings) -> list[Skill]:
    """It need not be installed."""
    places = [SearchFolder(path, "user", plugin.name) for path in plugin.skills]
    found = _read_all(places, _skill_files, settings, permissions_outside_a_thread(settings))
    return [_with_switches(skill, settings) for skill in found.skills]


def permissions_outside_a_thread(settings: Settings) -> Permissions:
    """A path that does not exist stands in for a session's temporary folder."""
    return permissions_for(settings, settings.caller.home / "no/session/tmp", ())


def _read_all(
    places: list[SearchFolder],
    files_in: Callable[[Path, _Filter], Iterator[Path]],
    settings: Settings,
    permissions: Permissions,
) -> Found:
    found, seen = Found(), set()

    def may_read(place: SearchFolder, path: Path) -> bool:
        try:
            if place.scope == "repo":
                check_in_project(path, place.path.parents[1], settings)
        except TriodeError as error:
            found.problems[Path(_shown(path))] = _shown(error)
            return False
        return True

    for place in places:
        is_allowed = partial(may_read, place)
        if not (os.path.exists(place.path) and is_allowed(place.path)):
            continue
        try:
            for file in filter(is_allowed, files_in(place.path, is_allowed)):
                if (real := resolved(file)) not in seen:
                    seen.add(real)
                    _read_one(file, real, place, permissions, found)
        except TriodeError as error:
            found.problems[place.path] = str(error)
    return found


def _shown(value: object) -> str:
    return os.fsencode(str(value)).decode(errors="replace")


def _read_one(
    file: Path, real: Path, place: SearchFolder, permissions: Permissions, found: Found
) -> None:
    try:
        # A link in what others wrote must not carry a credential file to the provider.
        if not (permissions.can_read(real) or _is_own(real, place)):
            raise TriodeError(f"{file} leads to a file that the sandbox hides.")
        if not str(file).isprintable():
            raise TriodeError(f"{file!a} has a name that cannot be shown.")
        if file.name.lower() == "skill.md" and file.name != "SKILL.md":
            as_saved(file)  # Raises if the skill has a second file.
        skill = _parse(read_prose(file, MAX_SKILL_BYTES) or "", file, place.scope, place.plugin)
        if not skill.description:
            raise TriodeError(f"{file} is empty or leads nowhere.")
        if file.name.lower() != "skill.md":  # A prompt's name begins with those of its subfolders.
            *plugin, name = skill.name.split(":")
            folders = file.relative_to(place.path).parts[:-1]
            skill = replace(skill, name=":".join([*plugin, *folders, name]))
        found.skills.append(skill)
    except TriodeError as error:
        found.problems[Path(_shown(file))] = str(error)


def _is_own(real: Path, place: SearchFolder) -> bool:
    return place.scope != "repo" and real.is_relative_to(resolved(place.path))


def _skill_files(root: Path, is_allowed: _Filter) -> Iterator[Path]:
    for parent, files in _folders_in(root, is_allowed):
        yield from (parent / name for name in sorted(files) if name.lower() == "skill.md")


def _folders_in(root: Path, is_allowed: _Filter) -> Iterator[tuple[Path, list[str]]]:
    """Links to folders are followed, since that is how people share skills between agents."""
    visited: set[tuple[int, int]] = set()
    for parent, folders, files in walk(root, follow_links=True):
        is_new = (identity := _identity(parent)) not in visited
        visited.add(identity)
        if len(visited) > MAX_FOLDERS:
            raise TriodeError(f"{root} was searched only as far as {MAX_FOLDERS:,} folders.")
        yield Path(parent), files
        wanted = (name for name in folders if name[0] != "." and name != "node_modules")
        descends = is_new and parent.count("/") - str(root).count("/") < MAX_DEPTH
        folders[:] = [
            name for name in sorted(wanted) if descends and is_allowed(Path(parent, name))
        ]


def _identity(folder: str) -> tuple[int, int]:
    with suppress(OSError):  # It was removed just now.
        stat = os.stat(folder)
        return stat.st_dev, stat.st_ino
    return 0, 0


def _prompt_files(place: Path, is_allowed: _Filter) -> Iterator[Path]:
    yield from [place] if os.path.isfile(place) else files_ending(place, ".md")
    for folder, _ in _folders_in(place, is_allowed):
        yield from files_ending(folder, ".md") if folder != place else ()


def _with_switches(skill: Skill, settings: Settings) -> Skill:
    caller, enabled = settings.caller, True
    for switch in settings.config.skills.config:
        path = Path(resolve(switch.path, caller.home, caller)) if switch.path else None
        if switch.name == skill.name or (path and lies_at(skill, path)):
            enabled = switch.enabled
    return replace(skill, enabled=enabled, implicit=skill.implicit and _allows_implicit(skill))


def lies_at(skill: Skill, path: Path) -> bool:
    return os.path.exists(path) and resolved(path) in map(resolved, (skill.path, skill.path.parent))


def _allows_implicit(skill: Skill) -> bool:
    with suppress(TriodeError):
        text = read_text(skill.path.parent / "agents" / "openai.yaml")
        match text and read_yaml(text):
            case {"policy": {"allow_implicit_invocation": allowed}}:
                return is_on(allowed, True)
    return True

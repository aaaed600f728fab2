"""Where skills and custom prompts may be. The code that reads them loads only if there are any."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from triode.actors.plugins import enabled_plugins
from triode.actors.system.project_root import project_span
from triode.pipeline.config.settings import Settings

if TYPE_CHECKING:
    from triode.pipeline.skills import Scope


class SearchFolder(NamedTuple):
    """A folder to search, and whose it is."""

    path: Path
    scope: "Scope"
    plugin: str | None = None


def has_skills(settings: Settings) -> bool:
    places = (*skill_folders(settings), *prompt_folders(settings))
    return any(os.path.exists(place.path) for place in places)


def skill_folders(settings: Settings) -> list[SearchFolder]:
    caller, system = settings.caller, settings.system_folder
    in_project = [*_settings_folders(settings), *_shared_folders(settings)]
    return [
        *(
            SearchFolder(folder / "skills", "repo")
            for folder in sorted(in_project, key=_nearest_first)
        ),
        SearchFolder(caller.home / "skills", "user"),
        SearchFolder(caller.user_home / ".agents" / "skills", "user"),
        *(SearchFolder(Path(root), "user") for root in settings.config.skills.extra_roots),
        *(
            SearchFolder(path, "user", p.name)
            for p in enabled_plugins(settings)
            for path in p.skills
        ),
        *([SearchFolder(system / "skills", "admin")] if system else []),
    ]


def prompt_folders(settings: Settings) -> list[SearchFolder]:
    """The user's come first: a checkout must not change what a command of their own does."""
    return [
        SearchFolder(settings.caller.home / "prompts", "user"),
        *(
            SearchFolder(folder / "prompts", "repo")
            for folder in reversed(_settings_folders(settings))
        ),
        *(
            SearchFolder(folder / "commands", "repo")
            for folder in _shared_folders(settings)
            if folder.name == ".claude"
        ),
        *(
            SearchFolder(path, "user", p.name)
            for p in enabled_plugins(settings)
            for path in p.prompts
        ),
    ]


def _settings_folders(settings: Settings) -> tuple[Path, ...]:
    return () if settings.trust == "untrusted" else settings.project_folders


def _shared_folders(settings: Settings) -> list[Path]:
    """The project's folders that other coding agents read too."""
    home = settings.caller.user_home
    span = project_span(settings.caller.cwd, settings.config, home)
    folders = [] if settings.trust == "untrusted" else [each for each in span if each != home]
    return [folder / name for folder in folders for name in (".agents", ".claude")]


def _nearest_first(folder: Path) -> int:
    return -len(folder.parts)

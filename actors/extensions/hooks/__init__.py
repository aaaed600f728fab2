"""Hooks: the user's own commands, run at twelve points of a session, and `notify`."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from triode.actors.config.spelling import as_saved, spellings
from triode.actors.extensions.base import Extension
from triode.actors.system.files import read_text
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError

if TYPE_CHECKING:
    from triode.actors.turn.resources import SessionResources


def wanted(settings: Settings) -> bool:
    folders = (settings.system_folder, settings.caller.home, *settings.project_folders)
    return bool(
        settings.config.hooks
        or settings.config.notify
        or any(_mentions_hooks(folder / "config.toml") for folder in settings.project_folders)
        or any(spellings(folder, "hooks.json") for folder in folders if folder)
    )


def create(around: "SessionResources", nursery: trio.Nursery) -> Extension:
    from triode.actors.extensions.hooks.extension import Hooks

    return Hooks(around, nursery)


def _mentions_hooks(file: Path) -> bool:
    """A project's hooks are not in the settings, as they are approved by themselves."""
    with suppress(TriodeError):
        return "hooks" in (read_text(as_saved(file)) or "")
    return False

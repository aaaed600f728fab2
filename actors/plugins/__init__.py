"""Plugins. Each folder in the home's `plugins` is one; with none, nothing more is imported."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from triode.pipeline.config.settings import Caller, Settings

if TYPE_CHECKING:
    from triode.pipeline.plugins import Plugin


def plugins_folder(caller: Caller) -> Path:
    return caller.home / "plugins"


def plugin_roots(caller: Caller) -> list[Path]:
    folder = plugins_folder(caller)
    if caller.ignore_user_config or not os.path.isdir(folder):
        return []
    return sorted(root for root in folder.iterdir() if root.name[0] != "." and root.is_dir())


def enabled_plugins(settings: Settings) -> "list[Plugin]":
    if not plugin_roots(settings.caller):
        return []
    from triode.actors.plugins.reading import installed_plugins

    plugins, _ = installed_plugins(settings.caller, settings.config)
    return [plugin for plugin in plugins if plugin.enabled]

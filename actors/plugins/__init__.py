"""The plugins that the user has installed. With none, the code that reads them is not imported."""

from typing import TYPE_CHECKING

from triode.actors.config.load import plugin_roots, plugins_folder
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller, Settings

if TYPE_CHECKING:
    from triode.pipeline.plugins import Plugin

__all__ = ["enabled_plugins", "installed_plugins", "plugin_roots", "plugins_folder"]


def installed_plugins(caller: Caller, config: Config) -> "tuple[list[Plugin], list[str]]":
    """Also returns a warning for each plugin that is broken and not switched off."""
    if not (roots := plugin_roots(caller)):
        return [], []
    from triode.actors.config.plugins import read_plugins

    return read_plugins(roots, config)


def enabled_plugins(settings: Settings) -> "list[Plugin]":
    plugins, _ = installed_plugins(settings.caller, settings.config)
    return [plugin for plugin in plugins if plugin.enabled]

"""Tells the model what a plugin offers, when the user mentions it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import trio

from triode.actors.config.spelling import files_ending
from triode.actors.extensions.base import Extension
from triode.actors.extensions.skills import find_skills
from triode.actors.plugins import enabled_plugins, plugin_roots
from triode.pipeline.config.settings import Settings
from triode.pipeline.history import Message
from triode.pipeline.plugins import Plugin
from triode.pipeline.prompt.context import SPARE_BYTES
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol.items import MentionInput, UserMessage
from triode.pipeline.skills import catalogue, words_after

if TYPE_CHECKING:
    from triode.actors.turn.resources import SessionResources
    from triode.actors.turn.turn import Turn


# MERGED actors/extensions/plugins/__init__: Tells the model what a plugin offers, when the user mentions it.
def wanted(settings: Settings) -> bool:
    return bool(plugin_roots(settings.caller))


def create(around: "SessionResources", nursery: trio.Nursery) -> Extension:

    return Mentions()


# MERGED actors/extensions/plugins/mentions: A plugin is mentioned as `@name` or `$name`, or by a `mention` input.
class Mentions(Extension):
    async def on_input(self, turn: "Turn", typed: UserMessage) -> Sequence[Message]:
        names = _names_in(typed)
        plugins = enabled_plugins(turn.setup.settings) if names else []
        mentioned = (plugin for plugin in plugins if plugin.name.casefold() in names)
        return [note("plugin", _introduction(plugin, turn)) for plugin in mentioned]


def _names_in(typed: UserMessage) -> set[str]:
    names = words_after("@$", typed.text)
    for part in typed.content:
        if isinstance(part, MentionInput):
            names += [part.name, part.path.removeprefix("plugin://").partition("@")[0]]
    return {name.casefold() for name in names}


def _introduction(plugin: Plugin, turn: "Turn") -> str:
    skills = find_skills(turn.setup.settings, turn.setup.permissions).skills
    own = [s for s in skills if s.plugin == plugin.name and s.enabled and s.implicit]
    roles = sorted(file.stem for folder in plugin.agents for file in files_ending(folder, ".toml"))
    servers = ", ".join(plugin.servers)
    reach = "tool_search finds their tools" if plugin.trusted else "off until the user trusts it"
    lines = [
        f"The user mentioned the plugin {plugin.name}. {plugin.description[:1024]}".strip(),
        catalogue(own, SPARE_BYTES),
        servers and f"Its MCP servers ({reach}): {servers}",
        f"Its sub-agent roles: {', '.join(roles)}" if roles else "",
    ]
    return "\n".join(filter(None, lines))

"""The list of extensions, and those of them that one session has in use.

An extension is created when a turn's settings first call for it, and then lasts for the session.
The larger ones are imported only at that point, so what is switched off costs no start-up time.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal

import trio

from triode.actors.config.secrets import Secrets
from triode.actors.config.spelling import as_saved, spellings
from triode.actors.extensions.base import Extension, PromptContribution
from triode.actors.extensions.folder_instructions import FolderInstructions
from triode.actors.extensions.mcp.pool import ServerPool
from triode.actors.extensions.memory import Memory
from triode.actors.extensions.project_facts import ProjectFacts
from triode.actors.extensions.skill_folders import has_skills
from triode.actors.extensions.web import Web
from triode.actors.plugins import plugin_roots
from triode.actors.sandbox import Sandbox
from triode.actors.sandbox.supervisor import SupervisorHost
from triode.actors.system.faults import contained
from triode.actors.system.files import read_text
from triode.actors.transcript_writer import Journal
from triode.pipeline.config.environments import is_over_ssh
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Message
from triode.pipeline.modes import mode_layer
from triode.pipeline.prompt.context import Layers, spare_bytes_after
from triode.pipeline.prompt.notes import fresh_image
from triode.pipeline.protocol.items import UserMessage
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.turn_config import TurnConfig

# Whether the settings call for an extension, and how to create it.
_Entry = tuple[Callable[[Settings], object], Callable[[], Extension]]


class Extensions:
    """The extensions of one session. `active` has those in use, in the list's order."""

    def __init__(self, entries: list[_Entry]) -> None:
        self.active: tuple[Extension, ...] = ()
        self._entries = entries
        self._created: dict[int, Extension] = {}

    async def configure(self, config: TurnConfig) -> PromptContribution:
        """Creates those that the settings now call for, and gathers what all of them add."""
        for place, (wanted, create) in enumerate(self._entries):
            if place not in self._created and wanted(config.settings):
                self._created[place] = create()
                self.active = tuple(extension for _, extension in sorted(self._created.items()))
        parts = [await extension.configure(config) for extension in self.active]
        layers = {topic: text for part in parts for topic, text in part.layers.items()}
        for extension in self.active:
            layers |= extension.optional_layers(spare_bytes_after(layers))
        warnings = tuple(text for part in parts for text in part.warnings)
        may_approve = any(part.may_approve for part in parts)
        checks_output = any(part.checks_output for part in parts)
        return PromptContribution(layers, warnings, may_approve, checks_output)

    def listed_tools(self, layers: Layers) -> tuple[ToolSpec, ...]:
        specs = (
            spec for each in self.active for spec in each.listed_tools(spare_bytes_after(layers))
        )
        return tuple(sorted(specs, key=lambda spec: spec.name))

    async def on_compaction(
        self, stage: Literal["before", "after"], trigger: Literal["manual", "auto"]
    ) -> None:
        for extension in self.active:
            await extension.on_compaction(stage, trigger)


@asynccontextmanager
async def open_extensions(
    journal: Journal,
    sandbox: Sandbox,
    secrets: Secrets,
    supervisor_host: SupervisorHost,
    mcp_servers: ServerPool,
    goals: Extension,
    machine: Callable[[], Extension],
    root: Extensions | None,
) -> AsyncIterator[Extensions]:
    """For a sub-agent, `root` has the extensions of the user's own session."""

    def hooks() -> Extension:
        from triode.actors.extensions.hooks.extension import Hooks

        users = (
            next((each for each in root.active if isinstance(each, Hooks)), None) if root else None
        )
        return Hooks(journal, sandbox, secrets, supervisor_host, nursery, users)

    def mcp() -> Extension:
        from triode.actors.extensions.mcp.extension import Mcp

        return Mcp(journal, mcp_servers, lambda: sandbox.output_dir, nursery)

    def memory() -> Extension:
        return Memory(journal, nursery)

    def plugin_mentions() -> Extension:
        from triode.actors.extensions.skills import PluginMentions

        return PluginMentions()

    def skills() -> Extension:
        from triode.actors.extensions.skills import Skills

        return Skills(journal)

    # Each point calls them in this order. Hooks come before plugins, goals and skills, so that a
    # prompt which a hook blocks reaches none. Skills come last, to get the bytes that are left.
    extensions = Extensions(
        [
            (lambda settings: is_over_ssh(settings.config), machine),
            (lambda settings: root is None and _has_image(settings), partial(_FreshImage, journal)),
            (lambda settings: settings.config.project_doc_max_bytes, FolderInstructions),
            (lambda settings: settings.config.project_facts, partial(ProjectFacts, journal)),
            (_has_hooks, hooks),
            (_has_mcp_servers, mcp),
            (lambda _: root is None, partial(_UnknownApps, journal)),
            (lambda settings: settings.config.memories.use_memories, memory),
            (lambda settings: settings.config.shell_tool or settings.config.search_service, Web),
            (lambda settings: mode_layer(settings.config), _Modes),
            (lambda settings: plugin_roots(settings.caller), plugin_mentions),
            (lambda _: root is None, lambda: goals),
            (has_skills, skills),
        ]
    )
    async with trio.open_nursery() as nursery:
        try:
            yield extensions
        finally:
            with trio.CancelScope(shield=True):
                for extension in extensions.active:
                    async with contained("Closing an extension"):
                        await extension.close()
            nursery.cancel_scope.cancel()


class _Modes(Extension):
    """Tells the model of plan mode and its personality. `within_mode` enforces plan mode."""

    async def configure(self, config: TurnConfig) -> PromptContribution:
        return PromptContribution({"mode": mode_layer(config.settings.config)})


class _FreshImage(Extension):
    """Tells the model of a resumed thread that its changes to the image ended with the session."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._is_first_step = True

    async def before_step(self) -> list[Message]:
        is_first, self._is_first_step = self._is_first_step, False
        return fresh_image(self._journal.state.history) if is_first else []


class _UnknownApps(Extension):
    """Warns of an `app://name` that names no app, also when there is no MCP server at all."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._apps: list[str] = []

    async def configure(self, config: TurnConfig) -> PromptContribution:
        servers = config.settings.config.mcp_servers
        self._apps = [name for name, server in servers.items() if server.url and server.enabled]
        return PromptContribution()

    async def on_input(self, typed: UserMessage) -> list[Message]:
        if "app://" in str(typed.content):
            from triode.pipeline.mcp import unknown_apps

            for name in unknown_apps(typed, self._apps):
                await self._journal.warn(
                    f"There is no app {name} (found: {', '.join(self._apps) or 'none'}), so "
                    f"app://{name} was sent as plain text. `/apps {name} URL` adds one."
                )
        return []


def _has_image(settings: Settings) -> bool:
    return bool(settings.config.sandbox.image) and not is_over_ssh(settings.config)


def _has_mcp_servers(settings: Settings) -> bool:
    return any(server.enabled for server in settings.config.mcp_servers.values())


def _has_hooks(settings: Settings) -> bool:
    folders = (settings.system_folder, settings.caller.home, *settings.project_folders)
    return bool(
        settings.config.hooks
        or settings.config.notify
        or any(_mentions_hooks(folder / "config.toml") for folder in settings.project_folders)
        or any(spellings(folder, "hooks.json") for folder in folders if folder)
    )


def _mentions_hooks(file: Path) -> bool:
    """A project's hooks are not in the settings, since they need an approval of their own."""
    with suppress(TriodeError):
        return "hooks" in (read_text(as_saved(file)) or "")
    return False

"""Skills, custom prompts and plugins: text that costs tokens only when it is called for."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from triode.actors.config.spelling import files_ending
from triode.actors.extensions.base import Extension, PromptContribution
from triode.actors.extensions.skill_files import find_prompts, find_skills, lies_at
from triode.actors.plugins import enabled_plugins
from triode.actors.system.files import resolved
from triode.actors.tools.tool import Call, Tool, ToolOutput, run_shown
from triode.actors.transcript_writer import Journal
from triode.pipeline import skills
from triode.pipeline.history import Message, Text
from triode.pipeline.prompt.context import SPARE_BYTES, Layers
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol.items import MentionInput, SkillInput, UserMessage
from triode.pipeline.skills import Skill, catalogue, words_after
from triode.pipeline.turn_config import TurnConfig

if TYPE_CHECKING:
    from triode.pipeline.plugins import Plugin

_NO_ARGUMENTS = {"type": "object", "properties": {}}


class Skills(Extension):
    """Offers a short catalogue, and a skill's text once the user names it or the model asks."""

    _config: TurnConfig

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._skills: list[Skill] = []
        self._offered: dict[str, Skill] = {}

    async def configure(self, config: TurnConfig) -> PromptContribution:
        self._config = config
        found = await trio.to_thread.run_sync(find_skills, config.settings, config.permissions)
        self._skills, self._offered = [skill for skill in found.skills if skill.enabled], {}
        for skill in self._skills:
            self._offered.setdefault(skill.name, skill)
        warnings = tuple(f"Skill skipped: {problem}" for problem in found.problems.values())
        return PromptContribution(warnings=warnings)

    def optional_layers(self, spare_bytes: int) -> Layers:
        return {"skills": skills.catalogue(self._implicit(), spare_bytes)}

    def tools(self) -> Iterator[Tool]:
        """As tools, skills are found by the one search, however many there are."""
        for skill in self._implicit():
            description = f"Read this skill. {skill.description}"
            yield Tool(
                skill.tool_name,
                description,
                _NO_ARGUMENTS,
                partial(self._read, skill),
                "independent",
            )

    async def on_input(self, typed: UserMessage) -> Sequence[Message]:
        prompt = await self._prompt_for(typed.text)
        named = list(skills.skills_in(f"{typed.text}\n{prompt}", self._skills))
        for part in skills.skill_inputs(typed):
            if skill := self._chosen(part):
                named = [*(other for other in named if other.name != skill.name), skill]
            else:
                await self._journal.warn(f"There is no skill {part.name} at {part.path}.")
        await self._journal.warn_once(*(text for skill in named for text in skill.warnings))
        # With no topic, a prompt counts as the user's own request, which outlasts a compaction.
        asked = [Message("user", (Text(prompt),))] if prompt else []
        texts = (self._instructions(skill) for skill in dict.fromkeys(named))
        return [*asked, *(note("skill", text) for text in texts)]

    async def _read(self, skill: Skill, call: Call, arguments: object) -> ToolOutput:
        async def instructions() -> str:
            text = self._instructions(skill)
            if len(text.encode()) <= call.output_limit:
                return text
            start = text.encode()[: call.output_limit].decode(errors="ignore")
            rest = "" if self._config.remote else f"; read {skill.path} for the rest"
            return f"{start}\n[truncated{rest}]"

        await call.journal.warn_once(*skill.warnings)
        return await run_shown(call, "skill", {"name": skill.name}, instructions)

    async def _prompt_for(self, text: str) -> str:
        """What a message like `/fix 12` stands for, if there is a prompt of that name."""
        if not (command := skills.split_command(text)):
            return ""
        name, arguments = command
        found = find_prompts(self._config.settings, self._config.permissions)
        await self._journal.warn_once(*(f"Prompt skipped: {p}" for p in found.problems.values()))
        if not (prompt := skills.skill_named(name, found.skills)):
            return ""
        await self._journal.warn_once(*prompt.warnings)
        body = skills.fill_arguments(self._filled(prompt).body, arguments)
        return f"/{name} stands for:\n\n{body}"

    def _instructions(self, skill: Skill) -> str:
        return self._filled(skill).instructions(has_files=not self._config.remote)

    def _filled(self, skill: Skill) -> Skill:
        """With the variables filled in that Claude Code and Codex document."""
        settings = self._config.settings
        variables = {
            "CLAUDE_SKILL_DIR": str(skill.path.parent),
            "CLAUDE_PROJECT_DIR": str(self._config.project),
            "CLAUDE_SESSION_ID": self._journal.thread_id,
        }
        for plugin in enabled_plugins(settings) if skill.plugin else ():
            if plugin.name == skill.plugin:
                variables |= plugin.placeholders(
                    resolved(settings.caller.home), self._config.project
                )
        return replace(skill, body=skills.fill_variables(skill.body, variables))

    def _implicit(self) -> list[Skill]:
        return [skill for skill in self._offered.values() if skill.implicit]

    def _chosen(self, part: SkillInput) -> Skill | None:
        there = (skill for skill in self._skills if lies_at(skill, Path(part.path)))
        return next(there, None) or skills.skill_named(part.name, self._skills)


class PluginMentions(Extension):
    """Tells the model what a plugin offers, when the user mentions it as `@name` or `$name`."""

    _config: TurnConfig

    async def configure(self, config: TurnConfig) -> PromptContribution:
        self._config = config
        return PromptContribution()

    async def on_input(self, typed: UserMessage) -> Sequence[Message]:
        names = _names_in(typed)
        plugins = enabled_plugins(self._config.settings) if names else []
        mentioned = (plugin for plugin in plugins if plugin.name.casefold() in names)
        return [note("plugin", _introduction(plugin, self._config)) for plugin in mentioned]


def _names_in(typed: UserMessage) -> set[str]:
    names = words_after("@$", typed.text)
    for part in typed.content:
        if isinstance(part, MentionInput):
            names += [part.name, part.path.removeprefix("plugin://").partition("@")[0]]
    return {name.casefold() for name in names}


def _introduction(plugin: "Plugin", config: TurnConfig) -> str:
    skills = find_skills(config.settings, config.permissions).skills
    own = [s for s in skills if s.plugin == plugin.name and s.enabled and s.implicit]
    roles = sorted(file.stem for folder in plugin.agents for file in files_ending(folder, ".toml"))
    servers = ", ".join(plugin.servers)
    reach = "find_tools finds their tools" if plugin.trusted else "off until the user trusts it"
    lines = [
        f"The user mentioned the plugin {plugin.name}. {plugin.description[:1024]}".strip(),
        catalogue(own, SPARE_BYTES),
        servers and f"Its MCP servers ({reach}): {servers}",
        f"Its sub-agent roles: {', '.join(roles)}" if roles else "",
    ]
    return "\n".join(filter(None, lines))

"""Offers a short catalogue, and a skill's text once the user names it or the model asks."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from triode.actors.extensions.extension import Extension, Offer
from triode.actors.extensions.skills.finding import find_prompts, find_skills, lies_at
from triode.actors.tools.shown import run_shown
from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.pipeline import skills
from triode.pipeline.config.settings import Settings
from triode.pipeline.history import Message, Text
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol.items import SkillInput, UserMessage
from triode.pipeline.skills import Skill

if TYPE_CHECKING:
    from triode.actors.turn.turn import Turn

_NO_ARGUMENTS = {"type": "object", "properties": {}}


class Skills(Extension):
    def __init__(self) -> None:
        self._skills: list[Skill] = []
        self._offered: dict[str, Skill] = {}

    async def offer(self, settings: Settings, permissions: Permissions) -> Offer:
        found = await trio.to_thread.run_sync(find_skills, settings, permissions)
        self._skills, self._offered = [skill for skill in found.skills if skill.enabled], {}
        for skill in self._skills:
            self._offered.setdefault(skill.name, skill)
        warnings = tuple(f"Skill skipped: {problem}" for problem in found.problems.values())
        return Offer(warnings=warnings)

    def catalogue(self, room: int) -> dict[str, str]:
        return {"skills": skills.catalogue(self._implicit(), room)}

    def tools(self) -> Iterator[Tool]:
        """As tools, skills are found by the one search, however many there are."""
        for skill in self._implicit():
            description = f"Read this skill. {skill.description}"
            yield Tool(skill.tool_name, description, _NO_ARGUMENTS, partial(_read, skill), "none")

    async def on_input(self, turn: "Turn", typed: UserMessage) -> Sequence[Message]:
        prompt = await _prompt_for(typed.text, turn)
        named = list(skills.skills_in(f"{typed.text}\n{prompt}", self._skills))
        for part in skills.skill_inputs(typed):
            if skill := self._chosen(part):
                named = [*(other for other in named if other.name != skill.name), skill]
            else:
                await turn.journal.warn(f"There is no skill {part.name} at {part.path}.")
        await turn.around.warn_once(*(text for skill in named for text in skill.warnings))
        # With no topic, a prompt counts as the user's own request, which outlasts a compaction.
        asked = [Message("user", (Text(prompt),))] if prompt else []
        return [*asked, *(note("skill", skill.instructions) for skill in dict.fromkeys(named))]

    def _implicit(self) -> list[Skill]:
        return [skill for skill in self._offered.values() if skill.implicit]

    def _chosen(self, part: SkillInput) -> Skill | None:
        there = (skill for skill in self._skills if lies_at(skill, Path(part.path)))
        return next(there, None) or skills.called(part.name, self._skills)


async def _read(skill: Skill, call: Call, arguments: object) -> ToolOutput:
    async def instructions() -> str:
        text = skill.instructions
        if len(text.encode()) <= call.output_limit:
            return text
        start = text.encode()[: call.output_limit].decode(errors="ignore")
        return f"{start}\n[truncated; read {skill.path} for the rest]"

    await call.turn.around.warn_once(*skill.warnings)
    return await run_shown(call, "skill", {"name": skill.name}, instructions)


async def _prompt_for(text: str, turn: "Turn") -> str:
    """What a message like `/fix 12` stands for, if there is a prompt of that name."""
    if not (command := skills.split_command(text)):
        return ""
    name, arguments = command
    found = find_prompts(turn.setup.settings, turn.setup.permissions)
    await turn.around.warn_once(*(f"Prompt skipped: {why}" for why in found.problems.values()))
    prompt = skills.called(name, found.skills)
    await turn.around.warn_once(*(prompt.warnings if prompt else ()))
    return f"/{name} stands for:\n\n{skills.filled(prompt.body, arguments)}" if prompt else ""

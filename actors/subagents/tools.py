"""The tools with which an agent starts others, writes to them and waits for them."""

import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import trio
from msgspec import Meta, Struct
from msgspec.structs import replace

from triode.actors.config.project import check_in_project, read_table
from triode.actors.config.spelling import files_ending
from triode.actors.extensions.base import Extension, PromptContribution
from triode.actors.plugins import enabled_plugins
from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.pipeline.config.keys import Table
from triode.pipeline.config.schema import Effort
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.items import AgentState, CollabAgentToolCall
from triode.pipeline.subagents import BUILT_IN, Role, parse_role, role_named

if TYPE_CHECKING:
    from triode.actors.subagents.team import Team
    from triode.actors.turn.resources import SessionResources
    from triode.pipeline.protocol.extensions import AgentSummary


# MERGED actors/extensions/agents/roles: Finds the roles that users define.
def role_folders(settings: Settings) -> list[Path]:
    """Weakest first. A role widens nothing, so trust in the project is all that one needs."""
    projects = settings.project_folders if settings.trust == "trusted" else ()
    bundled = [folder for plugin in enabled_plugins(settings) for folder in plugin.agents]
    return [*bundled, *(folder / "agents" for folder in (settings.caller.home, *projects))]


def load_roles(settings: Settings) -> tuple[list[Role], list[str]]:
    """A later role replaces an earlier one of its name. Also returns warnings."""
    roles = {role.name: role for role in BUILT_IN}
    files: dict[tuple[Path, str], Path] = {}  # By folder and name.
    warnings: list[str] = []
    for file, declared in _sources(settings, warnings):
        try:
            if file and file.parent.parent in settings.project_folders:
                check_in_project(file, file.parents[2], settings)
            role, notices = _read(file, declared, roles)
        except TriodeError as error:
            warnings.append(f"Role skipped: {error}")
            continue
        name = role.name.casefold()
        if file and (earlier := files.setdefault((file.parent, name), file)) != file:
            notices.append(f"{file} replaces the role of the same name in {earlier.name}.")
        roles[name] = role
        warnings += notices
    return list(roles.values()), warnings


def _sources(settings: Settings, warnings: list[str]) -> Iterator[tuple[Path | None, Table]]:
    """Each role's file, and what the config says of it."""
    declared = settings.config.agent_roles
    named = {Path(entry.config_file) for entry in declared.values() if entry.config_file}
    for folder in role_folders(settings):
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


# MERGED actors/extensions/agents/extension: Offers the tools for sub-agents, and in the user's own session keeps the team.
class Agents(Extension):
    def __init__(self, around: "SessionResources") -> None:
        self._around = around
        self._team: Team | None = None

    async def offer(self, settings: Settings, permissions: Permissions) -> PromptContribution:
        self._settings = settings
        self.roles, warnings = load_roles(settings)
        return PromptContribution(warnings=tuple(warnings))

    def tools(self) -> Iterable[Tool]:

        return agent_tools(self.roles) if self._settings.config.agents.max_depth else ()

    @property
    def team(self) -> "Team":
        """One for the whole tree."""
        from triode.actors.subagents.team import Team

        if parent := self._around.parent:
            return agents_of(parent.root.around).team
        self._team = self._team or Team(self._around, self._settings.caller.home)
        return self._team

    async def close(self) -> None:
        if self._team:
            await self._team.archive.close()


def agents_of(around: "SessionResources") -> Agents:
    return next(extension for extension in around.extensions if isinstance(extension, Agents))


# MERGED actors/extensions/agents/tools: The tools with which an agent starts others, writes to them and waits for them.
_SHORTEST_WAIT_MS, _LONGEST_WAIT_MS = 10_000, 3_600_000
Words = Annotated[str, Meta(min_length=1)]


class SpawnAgent(Struct, frozen=True):
    task_name: Annotated[str, Meta(description="Lower-case letters, digits and _.")]
    message: Words
    role: str = "default"
    worktree: Annotated[
        bool, Meta(description="Work in a checkout of its own, and hand back a patch.")
    ] = False
    fork_turns: Annotated[
        Literal["none", "all"], Meta(description="`all` gives it this conversation too.")
    ] = "none"
    model: str | None = None
    reasoning_effort: Effort | None = None


class Addressee(Struct, frozen=True):
    target: str


class Letter(Addressee, frozen=True):
    message: Words


class WaitAgent(Struct, frozen=True):
    timeout_ms: int = _LONGEST_WAIT_MS


class ListAgents(Struct, frozen=True):
    path_prefix: str = ""


async def _spawn_agent(call: Call, arguments: SpawnAgent) -> ToolOutput:
    team, item = await _begin(call, "spawnAgent", arguments.message)
    role = role_named(agents_of(call.turn.around).roles, arguments.role)
    role = replace(
        role,
        model=role.model or arguments.model,
        model_reasoning_effort=role.model_reasoning_effort or arguments.reasoning_effort,
    )
    forks = arguments.fork_turns == "all"
    agent = await team.spawn(
        call.turn, arguments.task_name, role, arguments.message, arguments.worktree, forks
    )
    return _done(item, {"task_name": agent.path}, agent)


async def _send_message(call: Call, arguments: Letter) -> ToolOutput:
    team, item = await _begin(call, "sendMessage", arguments.message)
    path, at_work = team.send(call.turn, arguments.target, arguments.message)
    when = "at its next step" if at_work else "with its next task"
    return _done(replace(item, agent_path=path), {"message": f"{path} will read it {when}."})


async def _followup_task(call: Call, arguments: Letter) -> ToolOutput:
    team, item = await _begin(call, "followupTask", arguments.message)
    agent = await team.follow_up(call.turn, arguments.target, arguments.message)
    return _done(item, {"task_name": agent.path}, agent)


async def _wait_agent(call: Call, arguments: WaitAgent) -> ToolOutput:
    team, item = await _begin(call, "wait")
    inbox, began = call.turn.inbox, time.monotonic()
    if not (inbox.has_input or team.may_send_message(call.turn)):
        return _done(item, {"message": "No sub-agent of yours is running.", "timed_out": False})
    milliseconds = min(max(arguments.timeout_ms, _SHORTEST_WAIT_MS), _LONGEST_WAIT_MS)
    with trio.move_on_after(milliseconds / 1000):
        await inbox.wait_for_input()
    # With the time in it, one wait after another is not taken for a model in a loop.
    news = "Mail follows" if inbox.has_input else "Nothing came"
    message = f"{news} (waited {time.monotonic() - began:.3f} s)."
    return _done(item, {"message": message, "timed_out": not inbox.has_input})


async def _interrupt_agent(call: Call, arguments: Addressee) -> ToolOutput:
    team, item = await _begin(call, "interruptAgent")
    before, after = await team.interrupt(call.turn, arguments.target)
    return _done(item, {"previous_status": before.status}, after)


async def _list_agents(call: Call, arguments: ListAgents) -> ToolOutput:
    team, item = await _begin(call, "listAgents")
    agents = [
        {"agent_name": agent.path, "agent_status": agent.status, "role": agent.role}
        for agent in team.listing()
        if agent.path.startswith(arguments.path_prefix)
    ]
    return _done(item, {"agents": agents})


async def _begin(
    call: Call, tool: str, prompt: str | None = None
) -> tuple["Team", CollabAgentToolCall]:
    item = CollabAgentToolCall(call.id, tool, call.journal.thread_id, prompt=prompt)
    await call.start(item)
    return agents_of(call.turn.around).team, item


def _done(
    item: CollabAgentToolCall, result: object, agent: "AgentSummary | None" = None
) -> ToolOutput:
    if agent:
        item = replace(
            item,
            receiver_thread_ids=(agent.thread_id,),
            agents_states={agent.thread_id: AgentState(agent.status)},
            agent_path=agent.path,
        )
    return ToolOutput(msgspec.json.encode(result).decode(), item=replace(item, status="completed"))


def agent_tools(roles: Sequence[Role]) -> list[Tool]:
    """Those that start work or write to an agent run in call order, after earlier patches."""
    spawning = (
        "Start a sub-agent, to delegate a task that can run in parallel with your work or needs a "
        "context of its own. It knows only `message`, so say all that it needs. Its answer "
        "reaches you as mail, and your turn lasts until then. Roles:\n"
    ) + "\n".join(f"- {role.name}: {role.description}" for role in roles)
    return [
        Tool("spawn_agent", spawning, SpawnAgent, _spawn_agent, "alone"),
        Tool(
            "send_message",
            "Write to any agent, such as a sub-agent or /root. It does not wake an idle one.",
            Letter,
            _send_message,
            "alone",
        ),
        Tool(
            "followup_task",
            "Give your sub-agent more work. It remembers its earlier tasks.",
            Letter,
            _followup_task,
            "alone",
        ),
        Tool(
            "wait_agent",
            "Wait until mail comes from a sub-agent or the user. Do not poll.",
            WaitAgent,
            _wait_agent,
            "shared",
        ),
        Tool(
            "interrupt_agent",
            "Stop your sub-agent, with its commands and its own sub-agents.",
            Addressee,
            _interrupt_agent,
            "shared",
        ),
        Tool("list_agents", "List the sub-agents.", ListAgents, _list_agents, "shared"),
    ]

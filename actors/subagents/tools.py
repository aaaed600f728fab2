"""The tools with which an agent starts others, writes to them and waits for them."""

import time
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import msgspec
import trio
from msgspec import Meta, Struct
from msgspec.structs import replace

from triode.actors.subagents.team import Team
from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.actors.turn.turn import Turn
from triode.pipeline.config.schema import Effort
from triode.pipeline.protocol.extensions import AgentSummary
from triode.pipeline.protocol.items import AgentState, CollabAgentToolCall
from triode.pipeline.subagents import Role, role_named

_SHORTEST_WAIT_MS, _LONGEST_WAIT_MS = 10_000, 3_600_000
_Text = Annotated[str, Meta(min_length=1)]


class SpawnAgent(Struct, frozen=True):
    task_name: Annotated[str, Meta(description="Lower-case letters, digits and _.")]
    message: _Text
    role: str = "default"
    worktree: Annotated[
        bool, Meta(description="Work in a checkout of its own, and hand back a patch.")
    ] = False
    fork_turns: Annotated[
        Literal["none", "all"], Meta(description="`all` gives it this conversation too.")
    ] = "none"
    model: str | None = None
    reasoning_effort: Effort | None = None


class AgentTarget(Struct, frozen=True):
    target: str


class AgentMessage(AgentTarget, frozen=True):
    message: _Text


class WaitAgent(Struct, frozen=True):
    timeout_ms: int = _LONGEST_WAIT_MS


class ListAgents(Struct, frozen=True):
    path_prefix: str = ""


class AgentTools:
    """The tools for sub-agents, as one turn uses them."""

    def __init__(self, team: Callable[[], Team], turn: Turn, roles: Sequence[Role]) -> None:
        self._team = team
        self._turn = turn
        self._roles = roles

    def tools(self) -> list[Tool]:
        """Those that start work or write to an agent run in call order, after earlier patches."""
        spawning = (
            "Start a sub-agent, to delegate a task that can run in parallel with your work or "
            "needs a context of its own. It knows only `message`, so say all that it needs. Its "
            "answer reaches you as mail, and your turn lasts until then. Roles:\n"
        ) + "\n".join(f"- {role.name}: {role.description}" for role in self._roles)
        return [
            Tool("spawn_agent", spawning, SpawnAgent, self._spawn_agent, "exclusive"),
            Tool(
                "send_message",
                "Write to any agent, such as a sub-agent or /root. It does not wake an idle one.",
                AgentMessage,
                self._send_message,
                "exclusive",
            ),
            Tool(
                "followup_task",
                "Give your sub-agent more work. It remembers its earlier tasks.",
                AgentMessage,
                self._followup_task,
                "exclusive",
            ),
            Tool(
                "wait_agent",
                "Wait until mail comes from a sub-agent or the user. Do not poll.",
                WaitAgent,
                self._wait_agent,
                "shared",
            ),
            Tool(
                "interrupt_agent",
                "Stop your sub-agent, with its commands and its own sub-agents.",
                AgentTarget,
                self._interrupt_agent,
                "shared",
            ),
            Tool("list_agents", "List the sub-agents.", ListAgents, self._list_agents, "shared"),
        ]

    async def _spawn_agent(self, call: Call, arguments: SpawnAgent) -> ToolOutput:
        item = await _begin(call, "spawnAgent", arguments.message)
        role = role_named(self._roles, arguments.role)
        role = replace(
            role,
            model=role.model or arguments.model,
            model_reasoning_effort=role.model_reasoning_effort or arguments.reasoning_effort,
        )
        forks = arguments.fork_turns == "all"
        agent = await self._team().spawn(
            self._turn, arguments.task_name, role, arguments.message, arguments.worktree, forks
        )
        return _done(item, {"task_name": agent.path}, agent)

    async def _send_message(self, call: Call, arguments: AgentMessage) -> ToolOutput:
        item = await _begin(call, "sendMessage", arguments.message)
        path, is_running = self._team().send(self._turn, arguments.target, arguments.message)
        when = "at its next step" if is_running else "with its next task"
        return _done(replace(item, agent_path=path), {"message": f"{path} will read it {when}."})

    async def _followup_task(self, call: Call, arguments: AgentMessage) -> ToolOutput:
        item = await _begin(call, "followupTask", arguments.message)
        agent = await self._team().follow_up(self._turn, arguments.target, arguments.message)
        return _done(item, {"task_name": agent.path}, agent)

    async def _wait_agent(self, call: Call, arguments: WaitAgent) -> ToolOutput:
        item = await _begin(call, "wait")
        inbox, began = self._turn.inbox, time.monotonic()
        if not (inbox.has_input or self._team().has_running_children(self._turn)):
            return _done(item, {"message": "No sub-agent of yours is running.", "timed_out": False})
        milliseconds = min(max(arguments.timeout_ms, _SHORTEST_WAIT_MS), _LONGEST_WAIT_MS)
        with trio.move_on_after(milliseconds / 1000) as limit:
            await inbox.wait_until(lambda: inbox.has_input or call.is_released)
        timed_out = limit.cancelled_caught and not inbox.has_input
        if inbox.has_steer:
            outcome = "A message from the user follows"
        elif inbox.has_input:
            outcome = "Mail follows"
        elif timed_out:
            outcome = "Nothing came"
        else:
            outcome = "The user did not want to wait. No sub-agent was stopped"
        # With the time in it, one wait after another is not taken for a model in a loop.
        message = f"{outcome} (waited {time.monotonic() - began:.3f} s)."
        return _done(item, {"message": message, "timed_out": timed_out})

    async def _interrupt_agent(self, call: Call, arguments: AgentTarget) -> ToolOutput:
        item = await _begin(call, "interruptAgent")
        before, after = await self._team().interrupt(self._turn, arguments.target)
        return _done(item, {"previous_status": before.status}, after)

    async def _list_agents(self, call: Call, arguments: ListAgents) -> ToolOutput:
        item = await _begin(call, "listAgents")
        agents = [
            {"agent_name": agent.path, "agent_status": agent.status, "role": agent.role}
            for agent in self._team().listing()
            if agent.path.startswith(arguments.path_prefix)
        ]
        return _done(item, {"agents": agents})


async def _begin(call: Call, tool: str, prompt: str | None = None) -> CollabAgentToolCall:
    item = CollabAgentToolCall(call.id, tool, call.journal.thread_id, prompt=prompt)
    await call.start(item)
    call.note_begun()
    return item


def _done(
    item: CollabAgentToolCall, result: object, agent: AgentSummary | None = None
) -> ToolOutput:
    if agent:
        item = replace(
            item,
            receiver_thread_ids=(agent.thread_id,),
            agents_states={agent.thread_id: AgentState(agent.status)},
            agent_path=agent.path,
        )
    return ToolOutput(msgspec.json.encode(result).decode(), item=replace(item, status="completed"))

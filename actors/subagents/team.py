"""A thread's tree of sub-agents, and the messages between them.

Each agent has a path, such as `/root/tests/unit`, where `/root` is the user's own agent. One `Team`
holds the whole tree, and every session in the tree uses it.

An agent is idle or running. An idle one is only a summary, a stored transcript and its unread
messages: it holds no slot, process or descriptor. Giving it a task takes one of the
`agents.max_threads` slots, and loads a session for one turn. Its settings are derived from its
parent's at that moment, so it never has rights that the parent has since lost.

That session runs in the nursery of the turn that gave the task. So interrupting a turn stops every
agent below it, and no agent outlives the user's turn. The parent's inbox is told to expect a
result, which keeps the parent's turn open. However the task ends, exactly one result is put there.
An agent's failure is such a result, and never an exception in its parent.

Any agent may send a message to any other. A running one reads it at its next step, and an idle one
with its next task. Only an agent's parent may give it a task or interrupt it, or else a read-only
agent could have another write for it.

The tree is saved whenever a task starts or ends, so a resumed thread can follow up on its agents.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from triode.actors.subagents.agent import RunSession, SubAgent
from triode.actors.subagents.archive import Archive
from triode.actors.subagents.worktree import AgentWorktree
from triode.actors.system.channels import first_of
from triode.actors.turn.inbox import PendingInput
from triode.actors.turn.resources import Parent
from triode.actors.turn.turn import Turn
from triode.pipeline import subagents
from triode.pipeline.config.schema import AgentLimits
from triode.pipeline.errors import InternalError, TriodeError, explained
from triode.pipeline.history import BYTES_PER_TOKEN, Item
from triode.pipeline.output import clip
from triode.pipeline.protocol import threads
from triode.pipeline.protocol.extensions import ROOT, AgentStatus, AgentSummary
from triode.pipeline.subagents import (
    Role,
    StoredAgent,
    child_path,
    child_settings,
    find_path,
    parent_of,
)

_MAX_TASK_CHARACTERS = 500


class Team:
    """All the sub-agents of one thread, by path. Each method takes the turn that is acting."""

    def __init__(self, archive: Archive, run_session: RunSession) -> None:
        self.archive = archive
        self._run_session = run_session
        self._agents = {
            stored.summary.path: SubAgent(stored) for stored in self.archive.stored_agents()
        }

    def listing(self) -> tuple[AgentSummary, ...]:
        paths = sorted(self._agents, key=lambda path: path.split("/"))
        return tuple(self._agents[path].summary for path in paths)

    def named(self, path: str) -> SubAgent:
        if path not in self._agents:
            raise TriodeError(f"this thread has no sub-agent {path}")
        return self._agents[path]

    def has_running_children(self, turn: Turn) -> bool:
        return any(parent_of(agent.path) == turn.agent_path for agent in self._running())

    async def spawn(
        self, turn: Turn, name: str, role: Role, task: str, worktree: bool, forks: bool
    ) -> AgentSummary:
        path = child_path(turn.agent_path, name, turn.settings.config.agents.max_depth)
        if path in self._agents:
            raise TriodeError(f"{path} exists. Use followup_task, or another task_name.")
        self._require_slot(turn)
        history = subagents.inherited_history(turn.journal.state.history) if forks else ()
        agent = self._create_agent(turn, path, role, worktree, history)
        try:
            await self._assign(turn, agent, task)
        except TriodeError:
            del self._agents[path]
            self._save()
            raise
        return agent.summary

    async def follow_up(self, turn: Turn, target: str, task: str) -> AgentSummary:
        agent = self._child(turn, target)
        if agent.accepts_messages:
            agent.deliver(subagents.task_message(task))
        else:
            await agent.idle.wait()
            self._require_slot(turn)
            await self._assign(turn, agent, task)
        return agent.summary

    async def run_and_wait(
        self, turn: Turn, role: Role, task: str, schema: dict[str, Any]
    ) -> SubAgent:
        """Has a new agent do a task for triode itself, such as a review, and shows its commands."""
        numbered = (f"{ROOT}/{role.name}_{n}" for n in range(1, len(self._agents) + 2))
        agent = self._create_agent(turn, next(p for p in numbered if p not in self._agents), role)
        agent.is_inline = True
        agent.begin_task(task.partition("\n")[0][:_MAX_TASK_CHARACTERS])
        agent.deliver(subagents.task_message(task))
        parent = _parent(turn, agent)
        # It gets no agent tools: a message from it would make the user's own agent take a step.
        config = replace(parent.settings.config, agents=AgentLimits(max_depth=0))
        alone = replace(parent, settings=replace(parent.settings, config=config))

        async def pass_on_releases() -> None:
            while True:
                await turn.inbox.wait_for_user(steers=False)
                agent.release_calls()

        await first_of(partial(self._run, turn, agent, alone, None, schema), pass_on_releases)
        return agent

    def send(self, turn: Turn, target: str, text: str) -> tuple[str, bool]:
        """Returns the receiver's path, and whether it is running."""
        sender = turn.agent_path
        path = self._find(turn, target)
        message = subagents.agent_message(sender, _clipped(turn, text))
        if path == sender:
            raise TriodeError(f"You are {path}.")
        if path == ROOT:
            turn.root.inbox.put(PendingInput(message, needs_answer=True))
            return path, True
        agent = self._agents[path]
        agent.deliver(message)
        self._save()
        return path, agent.accepts_messages

    async def interrupt(self, turn: Turn, target: str) -> tuple[AgentSummary, AgentSummary]:
        """Returns the agent as it was and as it is, once its commands are dead."""
        agent = self._child(turn, target)
        before = agent.summary
        agent.scope.cancel()
        await agent.idle.wait()
        return before, agent.summary

    def _create_agent(
        self,
        turn: Turn,
        path: str,
        role: Role,
        worktree: bool = False,
        history: tuple[Item, ...] = (),
    ) -> SubAgent:
        thread_id = self.archive.create(turn.settings.caller.cwd, history)
        summary = AgentSummary(path, thread_id, role.name, worktree=worktree)
        agent = self._agents[path] = SubAgent(StoredAgent(summary, role))
        return agent

    async def _assign(self, turn: Turn, agent: SubAgent, task: str) -> None:
        """Returns once the agent is under way. If this raises, it has not been given the task."""
        parent, worktree, before = _parent(turn, agent), None, agent.summary
        agent.begin_task(task[:_MAX_TASK_CHARACTERS])  # Takes the slot, before anything waits.
        try:
            if agent.summary.worktree:
                worktree = AgentWorktree(self.archive.worktrees, agent.path, turn.config)
                parent = await worktree.enter(parent)
        except BaseException:
            agent.summary = replace(before, status="interrupted")
            agent.end_task()
            raise
        agent.deliver(subagents.task_message(task))
        turn.inbox.expect()
        turn.nursery.start_soon(self._run_and_report, turn, agent, parent, worktree)

    async def _run_and_report(
        self, turn: Turn, agent: SubAgent, parent: Parent, worktree: AgentWorktree | None
    ) -> None:
        try:
            await self._run(turn, agent, parent, worktree, None)
        finally:
            result = replace(agent.summary, message=_clipped(turn, agent.summary.message))
            is_news = agent.stopped_by_user or not agent.scope.cancel_called
            turn.inbox.fulfil(PendingInput(subagents.result_message(result), needs_answer=is_news))

    async def _run(
        self,
        turn: Turn,
        agent: SubAgent,
        parent: Parent,
        worktree: AgentWorktree | None,
        schema: dict[str, Any] | None,
    ) -> None:
        status: AgentStatus = "interrupted"
        answer, files = "", worktree.unfinished if worktree else ""
        try:
            with agent.scope:
                await agent.update(turn.root)
                self._save()
                ended_as, answer = _outcome(
                    await agent.run_turn(self._run_session, self.archive, parent, schema)
                )
                files = await worktree.leave() if worktree else ""
                status = ended_as
        except Exception as error:  # One agent's fault is only reported to its parent.
            failure = explained(error)
            status, answer = "errored", f"{failure}\n\n{answer}"
            if isinstance(failure, InternalError):
                await turn.root.journal.warn(f"{agent.path}: {failure}")
        finally:
            if status == "interrupted" and agent.stopped_by_user:
                answer = "The user stopped it."
            message = f"{answer.strip()}\n\n{files}".strip()
            await agent.update(turn.root, status=status, message=message)
            agent.end_task()
            with suppress(OSError):  # The transcript's writer is reporting the same full disk.
                self._save()

    def _running(self) -> Iterator[SubAgent]:
        return (agent for agent in self._agents.values() if not agent.idle.is_set())

    def _require_slot(self, turn: Turn) -> None:
        busy = [agent.path for agent in self._running()]
        if len(busy) >= turn.settings.config.agents.max_threads:
            raise TriodeError(
                f"{len(busy)} sub-agents are running, which is the limit (agents.max_threads): "
                f"{', '.join(busy)}. Wait for one of yours, or do the task yourself."
            )

    def _find(self, turn: Turn, target: str) -> str:
        if path := find_path(target, turn.agent_path, self._agents):
            return path
        raise TriodeError(
            f"There is no agent {target!r}. There are: {', '.join([ROOT, *self._agents])}."
        )

    def _child(self, turn: Turn, target: str) -> SubAgent:
        """Raises unless the target is a direct child of the agent that is acting."""
        if parent_of(path := self._find(turn, target)) != turn.agent_path:
            raise TriodeError(f"{path} is not your own sub-agent. Use send_message.")
        return self._agents[path]

    def _save(self) -> None:
        self.archive.save(agent.stored for agent in self._agents.values())


def _parent(turn: Turn, agent: SubAgent) -> Parent:
    """What the agent inherits for one task, from its parent's present settings."""
    users_own = turn.root.config.settings.config.developer_instructions
    settings = child_settings(turn.settings, users_own, agent.role, agent.path)
    permissions = turn.config.permissions
    roots = permissions.writable if permissions.confined else (permissions.workspace,)
    return Parent(
        turn.root, agent.path, agent.role.name, settings, frozenset(roots), permissions.shown
    )


def _outcome(turn: threads.Turn) -> tuple[AgentStatus, str]:
    answer = turn.answer or ""
    if turn.error:
        return "errored", f"{turn.error.message}\n\n{answer}"
    return "completed" if turn.status == "completed" else "interrupted", answer


def _clipped(turn: Turn, text: str) -> str:
    return clip(text, turn.settings.config.tool_output_token_limit * BYTES_PER_TOKEN)

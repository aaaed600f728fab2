"""A thread's tree of agents.

A sub-agent runs in the nursery of the turn that gave it its task, so stopping a turn stops all
below it. It is loaded for that task alone: an idle one holds no slot, process or descriptor.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from triode.actors.sandbox import Sandboxes
from triode.actors.subagents.agent import RunSession, SubAgent
from triode.actors.subagents.archive import Archive
from triode.actors.subagents.worktree import Worktree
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

_SHOWN_TASK = 500


class Team:
    """All the sub-agents of one thread, by path. Each method takes the turn that is acting."""

    def __init__(self, archive: Archive, sandboxes: Sandboxes, run_session: RunSession) -> None:
        self.archive = archive
        self._sandboxes = sandboxes
        self._run_session = run_session
        self._agents = {member.summary.path: SubAgent(member) for member in self.archive.members()}

    def listing(self) -> tuple[AgentSummary, ...]:
        paths = sorted(self._agents, key=lambda path: path.split("/"))
        return tuple(self._agents[path].summary for path in paths)

    def may_send_message(self, turn: Turn) -> bool:
        return any(parent_of(agent.path) == turn.agent_path for agent in self._at_work())

    async def spawn(
        self, turn: Turn, name: str, role: Role, task: str, worktree: bool, forks: bool
    ) -> AgentSummary:
        path = child_path(turn.agent_path, name, turn.settings.config.agents.max_depth)
        if path in self._agents:
            raise TriodeError(f"{path} exists. Use followup_task, or another task_name.")
        self._require_slot(turn)
        history = subagents.inherited_history(turn.journal.state.history) if forks else ()
        agent = self._enrol(turn, path, role, worktree, history)
        try:
            await self._assign(turn, agent, task)
        except TriodeError:
            del self._agents[path]
            self._save()
            raise
        return agent.summary

    async def follow_up(self, turn: Turn, target: str, task: str) -> AgentSummary:
        agent = self._own(turn, target)
        if agent.is_listening:
            agent.post(subagents.task_message(task))
        else:
            await agent.idle.wait()
            self._require_slot(turn)
            await self._assign(turn, agent, task)
        return agent.summary

    async def consult(
        self, turn: Turn, role: Role, task: str, schema: dict[str, Any]
    ) -> AgentSummary:
        """Has a new agent do one task in the user's view, for triode itself, and waits for it."""
        numbered = (f"{ROOT}/{role.name}_{n}" for n in range(1, len(self._agents) + 2))
        agent = self._enrol(turn, next(p for p in numbered if p not in self._agents), role)
        agent.in_view = True
        agent.wake(task.partition("\n")[0][:_SHOWN_TASK])
        agent.post(subagents.task_message(task))
        parent = _parent(turn, agent)
        # It gets no agent tools: mail from it would set the user's own agent to work.
        config = replace(parent.settings.config, agents=AgentLimits(max_depth=0))
        alone = replace(parent, settings=replace(parent.settings, config=config))
        await self._run(turn, agent, alone, None, schema)
        return agent.summary

    def send(self, turn: Turn, target: str, text: str) -> tuple[str, bool]:
        """Returns the receiver's path, and whether it is at work."""
        sender = turn.agent_path
        path = self._find(turn, target)
        message = subagents.agent_message(sender, _fitted(turn, text))
        if path == sender:
            raise TriodeError(f"You are {path}.")
        if path == ROOT:
            turn.root.inbox.put(PendingInput(message, needs_answer=True))
            return path, True
        agent = self._agents[path]
        agent.post(message)
        self._save()
        return path, agent.is_listening

    async def interrupt(self, turn: Turn, target: str) -> tuple[AgentSummary, AgentSummary]:
        """Returns the agent as it was and as it is, once its commands are dead."""
        agent = self._own(turn, target)
        before = agent.summary
        agent.scope.cancel()
        await agent.idle.wait()
        return before, agent.summary

    def _enrol(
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
        agent.wake(task[:_SHOWN_TASK])  # Takes the slot, before anything waits.
        try:
            if agent.summary.worktree:
                worktree = Worktree(
                    self.archive.worktrees, agent.path, turn.config, self._sandboxes
                )
                parent = await worktree.enter(parent)
        except BaseException:
            agent.summary = replace(before, status="interrupted")
            agent.rest()
            raise
        agent.post(subagents.task_message(task))
        turn.inbox.expect()
        turn.nursery.start_soon(self._run_and_report, turn, agent, parent, worktree)

    async def _run_and_report(
        self, turn: Turn, agent: SubAgent, parent: Parent, worktree: Worktree | None
    ) -> None:
        try:
            await self._run(turn, agent, parent, worktree, None)
        finally:
            told = replace(agent.summary, message=_fitted(turn, agent.summary.message))
            turn.inbox.fulfil(
                PendingInput(
                    subagents.result_message(told), needs_answer=not agent.scope.cancel_called
                )
            )

    async def _run(
        self,
        turn: Turn,
        agent: SubAgent,
        parent: Parent,
        worktree: Worktree | None,
        schema: dict[str, Any] | None,
    ) -> None:
        status: AgentStatus = "interrupted"
        answer, files = "", worktree.unfinished if worktree else ""
        try:
            with agent.scope:
                await agent.announce(turn.root)
                self._save()
                ending, answer = _ending(
                    await agent.work(self._run_session, self.archive, parent, schema)
                )
                files = await worktree.leave() if worktree else ""
                status = ending
        except Exception as error:  # One agent's fault is news for its parent, no more.
            failure = explained(error)
            status, answer = "errored", f"{failure}\n\n{answer}"
            if isinstance(failure, InternalError):
                await turn.root.journal.warn(f"{agent.path}: {failure}")
        finally:
            message = f"{answer.strip()}\n\n{files}".strip()
            await agent.announce(turn.root, status=status, message=message)
            agent.rest()
            with suppress(OSError):  # The transcript's writer is reporting the same full disk.
                self._save()

    def _at_work(self) -> Iterator[SubAgent]:
        return (agent for agent in self._agents.values() if not agent.idle.is_set())

    def _require_slot(self, turn: Turn) -> None:
        if (
            len(busy := [agent.path for agent in self._at_work()])
            >= turn.settings.config.agents.max_threads
        ):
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

    def _own(self, turn: Turn, target: str) -> SubAgent:
        """Only its parent directs an agent, or a read-only one could have another write for it."""
        if parent_of(path := self._find(turn, target)) != turn.agent_path:
            raise TriodeError(f"{path} is not your own sub-agent. Use send_message.")
        return self._agents[path]

    def _save(self) -> None:
        self.archive.save(agent.member for agent in self._agents.values())


def _parent(turn: Turn, agent: SubAgent) -> Parent:
    """Made anew for each task, so the agent's rights follow its parent's present ones."""
    users_own = turn.root.config.settings.config.developer_instructions
    settings = child_settings(turn.settings, users_own, agent.role, agent.path)
    held = turn.config.permissions
    roots = held.writable if held.confined else (held.workspace,)
    return Parent(turn.root, agent.path, agent.role.name, settings, frozenset(roots), held.shown)


def _ending(turn: threads.Turn) -> tuple[AgentStatus, str]:
    answer = turn.answer or ""
    if turn.error:
        return "errored", f"{turn.error.message}\n\n{answer}"
    return "completed" if turn.status == "completed" else "interrupted", answer


def _fitted(turn: Turn, text: str) -> str:
    return clip(text, turn.settings.config.tool_output_token_limit * BYTES_PER_TOKEN)

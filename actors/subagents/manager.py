"""A session's entry point to sub-agents. The rest of this package is imported on first use."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from triode.actors.config.secrets import Secrets
from triode.actors.sandbox import Sandboxes
from triode.actors.storage.unsaved import Unsaved
from triode.actors.subagents.roles import load_roles
from triode.actors.tools.tool import Tool
from triode.actors.transcript_writer import Journal
from triode.actors.turn.turn import Turn
from triode.pipeline.compaction import Window
from triode.pipeline.config.settings import Settings
from triode.pipeline.protocol.base import Empty
from triode.pipeline.protocol.extensions import (
    AgentInterrupt,
    AgentItems,
    AgentRead,
    AgentSteer,
    AgentSummary,
    ReviewTarget,
)
from triode.pipeline.subagents import Role
from triode.pipeline.worktrees import kept_work_text

if TYPE_CHECKING:
    from triode.actors.subagents.agent import RunSession
    from triode.actors.subagents.team import Team


class SubAgents:
    """Offers one session the tools for sub-agents. All sessions of a tree share the root's team."""

    def __init__(
        self,
        home: Path,
        journal: Journal,
        sandboxes: Sandboxes,
        unsaved: Unsaved,
        secrets: Secrets,
        run_session: "RunSession",
        root: "SubAgents | None",
    ) -> None:
        self._home = home
        self._journal = journal
        self._sandboxes = sandboxes
        self._unsaved = unsaved
        self._secrets = secrets
        self._run_session = run_session
        self._root = root
        self._own_team: Team | None = None
        self._roles: list[Role] = []
        self._turn: Turn | None = None

    def configure(self, settings: Settings) -> list[str]:
        """Loads the roles, and returns warnings about them."""
        self._roles, warnings = load_roles(settings)
        return warnings

    def begin_turn(self, turn: Turn) -> None:
        self._turn = turn

    def tools(self) -> Iterable[Tool]:
        if not (self._turn and self._turn.settings.config.agents.max_depth):
            return ()
        from triode.actors.subagents.tools import AgentTools

        return AgentTools(self._team, self._turn, self._roles).tools()

    async def wait_for_tools(self) -> None:
        """They are always ready."""

    def listing(self) -> tuple[AgentSummary, ...]:
        return self._team().listing()

    async def answer(self, request: AgentRead | AgentSteer | AgentInterrupt) -> AgentItems | Empty:
        """The user's own requests, which may name any agent in the tree."""
        team = self._team()
        agent = team.named(request.path)
        match request:
            case AgentRead():
                if not agent.log.is_loaded:
                    agent.log.load(team.archive.items(agent.summary.thread_id))
                await agent.log.wait_for_change(request.revision)
                return agent.log.read(agent.summary, request.skip)
            case AgentSteer():
                await agent.steer(request.input)
            case AgentInterrupt():
                await agent.stop_for_user()
        return Empty()

    async def review(self, turn: Turn, target: ReviewTarget, window: Window) -> None:
        from triode.actors.subagents.review import Review

        review = Review(turn, self._team(), self._roles, self._sandboxes, self._secrets)
        await review.run(target, window)

    async def aclose(self) -> None:
        """An ephemeral thread ends for good, so its sub-agents' worktrees go."""
        if self._own_team and self._turn and not self._journal.path:
            from triode.actors.subagents.worktree import remove_worktrees

            worktrees = self._own_team.archive.worktrees
            with trio.CancelScope(shield=True):
                if kept := await remove_worktrees(worktrees, self._turn.settings):
                    await self._journal.warn(kept_work_text(kept))

    def _team(self) -> "Team":
        if self._root:
            return self._root._team()
        if self._own_team is None:
            from triode.actors.subagents.archive import Archive
            from triode.actors.subagents.team import Team

            ephemeral = self._journal.path is None
            archive = Archive(self._home, self._journal.thread_id, ephemeral, self._unsaved.save)
            self._own_team = Team(archive, self._run_session)
        return self._own_team

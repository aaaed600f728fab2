"""What one turn's tasks have in common."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.system.clock import new_id
from triode.actors.tools.approvals import Approvals
from triode.actors.turn.inbox import Inbox
from triode.actors.turn.resources import SessionResources
from triode.actors.turn.setup import Setup
from triode.actors.undo.turn_checkpoints import TurnSnapshots
from triode.pipeline.config.settings import Settings
from triode.pipeline.limits import Budget
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.items import AgentMessage
from triode.pipeline.protocol.notifications import TokenUsageUpdated
from triode.pipeline.protocol.threads import TokenUsage
from triode.pipeline.sampling import ModelRequest, Usage
from triode.pipeline.transcript.records import TurnBegan, UsageRecord
from triode.pipeline.transcript.state import ThreadState
from triode.pipeline.transcript.views import token_counts

if TYPE_CHECKING:
    from triode.pipeline.output_schema import OutputSchema


# MERGED actors/turn/turn: What one turn's tasks have in common.
class Turn:
    nursery: trio.Nursery  # For what runs beside the steps. It is inside `scope`.

    def __init__(
        self, around: SessionResources, setup: Setup, schema: "OutputSchema | None"
    ) -> None:
        self.id = new_id()
        self.began = TurnBegan(self.id, time.time())
        self._started = trio.current_time()
        self.around = around
        self.journal = around.journal
        self.setup = setup
        self.config = setup.settings.config
        self.schema = schema
        self.scope = trio.CancelScope()
        self.ended = trio.Event()
        self.inbox = Inbox(self.journal.state.waiting.values())
        # The user's own turn: this one, unless it is a sub-agent's.
        self.root: Turn = around.parent.root if around.parent else self
        self.budget: Budget = self.root.budget.shared() if around.parent else Budget(self.config)
        self.approvals = Approvals(self)
        self.snapshots = TurnSnapshots(self)
        self.answer: AgentMessage | None = None

    @property
    def seconds(self) -> float:
        """How long it has run, whatever has happened to the wall clock."""
        return trio.current_time() - self._started

    @property
    def has_plan(self) -> bool:
        """A review has an answer too, but takes no step of its own."""
        answered = bool(self.budget.steps and self.answer and self.answer.text.strip())
        return answered and self.config.collaboration_mode == "plan"

    def interrupt(self) -> None:
        self.inbox.open = False
        self.scope.cancel()

    def request(self) -> ModelRequest:
        return ModelRequest(
            instructions=self.setup.instructed.text,
            tools=self.setup.toolbox.specs,
            items=tuple(self.journal.state.history),
            turn_id=self.id,
            output_schema=self.schema.schema if self.schema else None,
        )

    async def count(self, usage: Usage, step: bool) -> None:
        model = self.setup.model
        cost = model.cost(usage)
        if step and not usage.total:  # Limits must hold on a server that counts nothing, too.
            estimate = Usage(input=self.journal.state.tokens_used(self.setup.overhead))
            self.budget.spend(estimate, model.cost(estimate))
        else:
            self.budget.spend(usage, cost)
        await self.journal.record(UsageRecord(time.time(), model.name, usage, cost, step))
        await self.report_usage()

    async def report_usage(self) -> None:
        await self.journal.record(usage_update(self.journal.state, self.setup))


def usage_update(state: ThreadState, setup: Setup) -> TokenUsageUpdated:
    usage = TokenUsage(
        total=token_counts(state.usage),
        last=token_counts(state.last_usage),
        model_context_window=setup.model.facts.context_window,
        context_tokens=state.tokens_used(setup.overhead),
        cost=state.cost,
    )
    return TokenUsageUpdated(state.header.id, state.last_turn_id, usage)


# MERGED actors/turn/parent: What makes a session a sub-agent.
class Parent(Struct, frozen=True):
    root: "Turn"  # The user's turn, whose budget, rules, approvals and undo it shares.
    path: str
    role: str
    # Handed down, not loaded, so that no file can give a sub-agent more than its parent has.
    settings: Settings
    writable: frozenset[Path]
    # What the parent can read in hidden folders, such as its saved output, which a task may name.
    shown: tuple[Path, ...]

    def bounding(self, permissions: Permissions) -> Permissions:
        """A root may have become a link to somewhere else since the parent resolved it."""
        roots = tuple(root for root in permissions.writable if root in self.writable)
        # In a worktree, a relative denial alone would no longer name the user's own file.
        users = self.root.setup.permissions
        hidden = tuple(dict.fromkeys((*permissions.hidden, *users.hidden)))
        sealed = tuple(dict.fromkeys((*permissions.sealed, *users.sealed)))
        shown = tuple(dict.fromkeys((*permissions.shown, *self.shown)))
        return replace(permissions, writable=roots, hidden=hidden, sealed=sealed, shown=shown)

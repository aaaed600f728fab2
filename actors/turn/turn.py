"""What one turn's tasks have in common."""

import time
from typing import TYPE_CHECKING

import trio

from triode.actors.ids import new_id
from triode.actors.turn.approvals import Approvals
from triode.actors.turn.inbox import Inbox
from triode.actors.turn.setup import Setup
from triode.actors.turn.snapshots import Snapshots
from triode.actors.turn.surroundings import Surroundings
from triode.pipeline.limits import Budget
from triode.pipeline.protocol.items import AgentMessage
from triode.pipeline.protocol.notifications import TokenUsageUpdated
from triode.pipeline.protocol.threads import TokenUsage
from triode.pipeline.sampling import ModelRequest, Usage
from triode.pipeline.transcript.records import Sampled, TurnBegan
from triode.pipeline.transcript.state import ThreadState
from triode.pipeline.transcript.views import token_counts

if TYPE_CHECKING:
    from triode.pipeline.output_schema import OutputSchema


class Turn:
    nursery: trio.Nursery  # For what runs beside the steps. It is inside `scope`.

    def __init__(self, around: Surroundings, setup: Setup, schema: "OutputSchema | None") -> None:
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
        self.snapshots = Snapshots(self)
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
        await self.journal.record(Sampled(time.time(), model.name, usage, cost, step))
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

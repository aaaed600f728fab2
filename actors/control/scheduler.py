"""Runs at most one turn at a time, and decides which turn follows it.

A turn follows by itself for steers that an interrupt handed over, or else, if the last one went
well, for the first queued message or for the goal.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import trio

from triode.actors.control.configuration import Configuration
from triode.actors.subagents.manager import SubAgents
from triode.actors.system.channels import Reply
from triode.actors.system.faults import contained
from triode.actors.transcript_writer import Flush, JournalEntry
from triode.actors.turn.inbox import PendingInput
from triode.actors.turn.loop import TurnTask, run_turn
from triode.actors.turn.queue import Queue
from triode.actors.turn.resources import SessionResources
from triode.actors.turn.setup import TurnSetup
from triode.actors.turn.turn import Turn
from triode.pipeline import sampling
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.transcript.reader import turn_of


class Scheduler:
    """A turn is a task in the controller's nursery, so the controller reads on while it runs."""

    def __init__(
        self,
        session: SessionResources,
        subagents: SubAgents,
        config: Configuration,
        nursery: trio.Nursery,
    ) -> None:
        self._session = session
        self._journal = session.journal
        self._subagents = subagents
        self._config = config
        self._nursery = nursery
        self.queue = Queue(session.journal, session.secrets)
        self.turn: Turn | None = None  # The latest, which may have ended.
        self.followed_id = ""  # The turn before, if this one followed it by itself.
        self.deciding = trio.StrictFIFOLock()  # Held for a request, or to start the next turn.

    def setup_in_use(self) -> TurnSetup | None:
        return self.turn.setup if self.turn and not self.turn.ended.is_set() else None

    async def setup(self) -> TurnSetup:
        """That of the running turn, or else that of the next."""
        return self.setup_in_use() or await self._config.set_up(self._config.caller)

    async def running(self) -> Turn | None:
        """The turn that still takes input. One that is about to end is waited for."""
        if self.turn and self.turn.inbox.open:
            return self.turn
        if self.turn:
            await self.turn.ended.wait()
        return None

    async def require_idle(self) -> None:
        if await self.running():
            raise TriodeError("a turn is running; wait for it or interrupt it first")

    async def new_turn(
        self, caller: Caller | None = None, output_schema: dict[str, Any] | None = None
    ) -> Turn:
        assert not self.setup_in_use()
        setup = await self._config.set_up(caller or await self._config.changed({}, None))
        if setup.config.settings.config.max_cost and setup.model.cost(sampling.Usage()) is None:
            raise TriodeError(
                f"max_cost cannot be enforced: the price of {setup.model.name} is not known. "
                f'Set it under [models."{setup.model.name}"], or use max_tokens.'
            )
        await self._journal.warn_once(*setup.warnings)
        if output_schema is None:
            return Turn(self._session, setup, None)
        from triode.pipeline.output_schema import OutputSchema  # jsonschema is slow to load.

        return Turn(self._session, setup, OutputSchema(output_schema))

    async def start(self, turn: Turn, task: TurnTask | None, *opening: JournalEntry) -> None:
        async def run(task_status: trio.TaskStatus[None]) -> None:
            status = await run_turn(self._session, turn, task, opening, task_status)
            async with self.deciding:
                went_well = status == "completed" and not turn.scope.cancel_called
                if turn is self.turn and (went_well or turn.hands_over):
                    await self.start_next(turn)

        self.turn, self.followed_id = turn, ""
        self._subagents.begin_turn(turn)
        await self._nursery.start(run)

    async def start_next(self, ended: Turn | None = None) -> None:
        """Starts the turn that is due, if one is. `ended` is the turn that it follows."""
        async with contained("Starting the next turn"):
            if ended and ended.hands_over:
                if self._journal.state.unshown_input():
                    await self.start(await self.new_turn(), None)
            elif self.queue.has_turn:
                await self.start_queued(None, None)
            elif note := self._session.goals.next_turn:
                self._config.refuse_plan_mode(self._config.caller)
                turn = await self.new_turn()
                if ended:
                    turn.share_limits(ended)
                turn.inbox.put(PendingInput(note, needs_answer=True))
                await self.start(turn, None)
        if ended and ended is not self.turn:
            self.followed_id = ended.id

    async def start_queued(self, submission_id: str | None, reply: Reply[Any] | None) -> None:
        received = self.queue.find(submission_id)
        if received.is_command:
            raise TriodeError("that is a command: delete it from the queue, and run it")
        turn = await self.new_turn()
        turn.inbox.put(PendingInput(received.message, received.typed, needs_answer=True))
        answer = [acknowledge(reply, requests.TurnResult(turn_of(turn.began)))] if reply else []
        await self.start(turn, None, received, *answer, self.queue.update(received))

    def answer_later(self, reply: Reply[Any], work: Callable[[], Awaitable[object]]) -> None:
        async def answer() -> None:
            with reply.catching():
                reply.send(await work())

        self._nursery.start_soon(answer)


def acknowledge(reply: Reply[Any], result: object) -> Flush:
    """Has the writer send the answer, so that it keeps its place among the turn's events.

    It is sent even if the write fails: the turn goes on, and the writer warns and retries.
    """
    return Flush(Reply(lambda _: reply.send(result)))

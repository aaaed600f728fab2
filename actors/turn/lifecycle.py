"""A turn's beginning and its end, which is recorded whatever cut it short."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence

import trio
from msgspec.structs import replace

from triode.actors import telemetry
from triode.actors.faults import contained
from triode.actors.transcript_writer import JournalEntry
from triode.actors.turn.delivery import keep_mail
from triode.actors.turn.loop import converse
from triode.actors.turn.turn import Turn
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.limits import LimitReached
from triode.pipeline.prompt import notes
from triode.pipeline.protocol.failures import turn_error
from triode.pipeline.protocol.notifications import TurnCompleted, TurnErrored, TurnStarted
from triode.pipeline.protocol.overrides import to_remember
from triode.pipeline.protocol.threads import TurnError, TurnStatus
from triode.pipeline.transcript.reader import turn_of
from triode.pipeline.transcript.records import TurnEnded

_log = logging.getLogger(__name__)
# What a turn does first, if it was started for something other than the user's input.
Errand = Callable[[Turn], Awaitable[None]]


async def run_turn(
    turn: Turn,
    errand: Errand | None,
    opening: Sequence[JournalEntry],
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """The `opening` is recorded with the turn's beginning, ahead of all its events."""
    status: TurnStatus = "interrupted"
    error: TurnError | None = None
    try:
        await _begin(turn, opening)
    except Exception:  # Its request fails, and the thread must be free for the next.
        turn.inbox.open = False
        turn.ended.set()
        raise
    try:
        with (
            telemetry.turn_span(turn.setup.model),
            turn.scope,
            trio.move_on_after(turn.config.max_time or math.inf) as time_limit,
        ):
            async with trio.open_nursery() as turn.nursery:
                task_status.started()
                if errand:
                    await errand(turn)
                while await turn.inbox.input_or_close():
                    await converse(turn)
                await turn.journal.flush()  # A turn that cannot be stored has not succeeded.
                status = "completed"
                turn.nursery.cancel_scope.cancel()
        if status == "completed" and not (errand or turn.budget.steps):
            raise TriodeError("The prompt was blocked, so the model was not asked.")
        if time_limit.cancelled_caught:
            raise LimitReached.of("max_time", turn.config.max_time or 0)
    except Exception as raised:
        status, error = "failed", turn_error(explained(raised))
        _log.warning("turn %s failed: %s", turn.id, error.message)
    finally:
        with trio.CancelScope(shield=True):
            await _end(turn, status, error)


async def _begin(turn: Turn, opening: Sequence[JournalEntry]) -> None:
    state, setup, model = turn.journal.state, turn.setup, turn.setup.model
    configured = to_remember(state.configured, setup.settings.launch, model.provider_id, model.name)
    recorded = (state.configured, state.instructed)
    changed = [record for record in (configured, setup.instructed) if record not in recorded]
    started = TurnStarted(turn.journal.thread_id, turn_of(turn.began))
    await turn.journal.record(turn.began, *changed, *opening, started)


async def _end(turn: Turn, status: TurnStatus, error: TurnError | None) -> None:
    journal, around = turn.journal, turn.around
    error = error and replace(error, message=journal.redactor.redact(error.message))
    turn.inbox.open = False
    turn.approvals.close()
    around.cage.rest()
    try:
        if status == "interrupted":
            around.room.abandon()
            await journal.say(notes.INTERRUPTED)
        await keep_mail(turn)
        for extension in around.extensions:
            async with contained("Ending the turn"):
                await extension.turn_ended(turn, status)
        async with contained("Saving the turn for undo"):
            await turn.snapshots.finish()
    finally:
        ended = TurnEnded(turn.id, time.time(), status, error, round(turn.seconds, 3))
        shown = replace(turn_of(turn.began, ended), items=(turn.answer,) if turn.answer else ())
        failure = [TurnErrored(*journal.ids, error, will_retry=False)] if error else []
        completed = TurnCompleted(journal.thread_id, shown, status == "completed" and turn.has_plan)
        asked_to_stop = turn.scope.cancel_called or around.stop.cancel_called
        if status == "interrupted" and not asked_to_stop:
            await journal.record(ended)  # The session is failing. Its host will tell clients why.
        else:
            await journal.record(ended, *failure, completed)
        turn.ended.set()

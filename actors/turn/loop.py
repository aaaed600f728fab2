"""The turn loop: sample, run the calls, record the results, and go round again."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence

import trio
from msgspec.structs import replace

from triode.actors.providers import telemetry
from triode.actors.stream_reader import read_stream
from triode.actors.system.faults import contained
from triode.actors.tool_pool import Admitted, run_tool_pool
from triode.actors.tools.tool import Declined
from triode.actors.transcript_writer import Erase, JournalEntry
from triode.actors.turn.inbox import PendingInput
from triode.actors.turn.response import Response
from triode.actors.turn.turn import Turn
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.history import ToolResult
from triode.pipeline.limits import LimitReached, Repeats
from triode.pipeline.prompt import context, notes
from triode.pipeline.protocol.errors import ModelFailed, turn_error
from triode.pipeline.protocol.notifications import TurnCompleted, TurnErrored, TurnStarted
from triode.pipeline.protocol.overrides import to_remember
from triode.pipeline.protocol.threads import TurnError, TurnStatus
from triode.pipeline.sampling import Failed, StreamEvent
from triode.pipeline.transcript.reader import turn_of
from triode.pipeline.transcript.records import DroppedInputRecord, HistoryRecord, TurnEnded


# MERGED actors/turn/delivery: What joins the history between steps.
async def append_pending_input(turn: Turn) -> bool:
    """Appends context that changed, news of background jobs, and the mail.

    False if the model has nothing to answer, because an extension dropped the user's input.
    """
    journal = turn.journal
    await journal.catch_up()
    in_mid_task = bool(turn.budget.steps and isinstance(journal.state.history[-1], ToolResult))
    await journal.add_history(*context.changes(turn.setup.layers, journal.state.latest_by_topic))
    await journal.add_history(*turn.around.processes.take_notes())
    for extension in turn.around.extensions:
        await journal.add_history(*await extension.before_step(turn))
    dropped = woken = False
    while mail := turn.inbox.peek():
        delivered = await _deliver(turn, mail)
        turn.inbox.pop()
        dropped |= not delivered
        woken |= delivered and mail.wakes
    return in_mid_task or woken or not dropped


async def keep_pending_input(turn: Turn) -> None:
    """For what the turn's end overtook. Notes join the history now.

    The user's input is only shown. It waits for the next turn, where extensions see it first.
    """
    journal = turn.journal
    if left := [mail.message for mail in turn.inbox.drain() if mail.typed is None]:
        await journal.add_history(
            *context.changes(turn.setup.layers, journal.state.latest_by_topic), *left
        )
    for typed in journal.state.unshown_input():
        await journal.emit_item(typed)


async def _deliver(turn: Turn, mail: PendingInput) -> bool:
    journal = turn.journal
    if mail.typed is None:
        await journal.add_history(mail.message)
        return True
    received = journal.state.waiting[mail.typed.id]
    said = [HistoryRecord(mail.message, mail.typed.id)]
    try:
        for extension in turn.around.extensions:
            said += map(HistoryRecord, await extension.on_input(turn, mail.typed))
    except Declined as refusal:
        await journal.record(DroppedInputRecord(mail.typed.id), Erase(received))
        await journal.warn(str(refusal))
        return False
    if received.shown:
        await journal.record(*said, HistoryRecord(notes.OVERTAKEN))
    else:
        await journal.emit_item(mail.typed, *said)
    return True


# MERGED actors/turn/loop: The turn loop: sample, run the calls, record the results, and go round again.
async def run_steps(turn: Turn) -> None:
    """Takes steps until the model asks for nothing more."""
    journal, room = turn.journal, turn.around.room
    repeats, may_repair = Repeats(), True
    turn.snapshots.begin_early(turn.nursery)
    while await append_pending_input(turn):
        await journal.add_history(*turn.budget.next_step(turn.seconds))
        await room.make(turn)

        response = await _step(turn)

        match response.end:
            case Failed(kind="overflow") as overflow:
                await room.recover(turn, overflow)
                continue
            case Failed() as failure:
                raise ModelFailed(failure)
        room.fitted()
        calls = response.calls_and_results()
        repeats.count_cut(response.hit_output_limit and not calls)
        await journal.add_history(*repeats.check(calls))
        if response.wants_more:
            continue

        await _before_stop(turn)
        if turn.inbox.has_input or (problem := _mismatch(turn)) is None:
            return
        if not may_repair:
            raise TriodeError(f"The answer does not match the output schema: {problem}")
        may_repair = False
        await journal.add_history(notes.schema_mismatch(problem))


async def _step(turn: Turn) -> Response:
    """One sampling request. Each call starts as soon as it has streamed in whole."""
    response = Response(turn)
    # One batch may wait, so that the reader gets on with the next meanwhile.
    to_turn, events = trio.open_memory_channel[list[StreamEvent]](1)
    # The pool takes each call at once, so the buffer only saves a wait for the scheduler.
    to_pool, calls = trio.open_memory_channel[Admitted](turn.config.max_parallel_tools)
    try:
        async with trio.open_nursery() as step:
            step.start_soon(read_stream, turn.setup.model, turn.request(), to_turn)
            step.start_soon(run_tool_pool, turn, calls, response.results)
            await response.follow(events, to_pool)
    finally:
        await response.close()
    return response


async def _before_stop(turn: Turn) -> None:
    """The model has asked for nothing more. An extension may still send it on, by mail."""
    if turn.inbox.has_input:
        return
    if not (turn.answer and turn.answer.text.strip()):
        await turn.journal.warn("The model ended its turn without an answer.")
    for extension in turn.around.extensions:
        await extension.before_stop(turn)


def _mismatch(turn: Turn) -> str | None:
    answer = turn.answer.text if turn.answer else ""
    return turn.schema.problem_with(answer) if turn.schema else None


# MERGED actors/turn/lifecycle: A turn's beginning and its end, which is recorded whatever cut it short.
_log = logging.getLogger(__name__)
# What a turn does first, if it was started for something other than the user's input.
TurnTask = Callable[[Turn], Awaitable[None]]


async def run_turn(
    turn: Turn,
    task: TurnTask | None,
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
                if task:
                    await task(turn)
                while await turn.inbox.input_or_close():
                    await run_steps(turn)
                await turn.journal.flush()  # A turn that cannot be stored has not succeeded.
                status = "completed"
                turn.nursery.cancel_scope.cancel()
        if status == "completed" and not (task or turn.budget.steps):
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
    configured = to_remember(state.configured, setup.settings.caller, model.provider_id, model.name)
    recorded = (state.configured, state.instructed)
    changed = [record for record in (configured, setup.instructed) if record not in recorded]
    started = TurnStarted(turn.journal.thread_id, turn_of(turn.began))
    await turn.journal.record(turn.began, *changed, *opening, started)


async def _end(turn: Turn, status: TurnStatus, error: TurnError | None) -> None:
    journal, around = turn.journal, turn.around
    error = error and replace(error, message=journal.redactor.redact(error.message))
    turn.inbox.open = False
    turn.approvals.close()
    around.sandbox.rest()
    try:
        if status == "interrupted":
            around.room.abandon()
            await journal.add_history(notes.INTERRUPTED)
        await keep_pending_input(turn)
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

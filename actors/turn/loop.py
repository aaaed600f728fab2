"""The turn loop: ask the model, run its calls, record the results, and ask again.

`run_turn` records a turn's beginning and its end, whatever ends it. Between them, `run_steps`
repeats one step until the model asks for nothing more:

    append waiting input and changed context to the history
    check the turn's limits, and compact the history if it is too long
    stream reader --events--> Response --calls--> tool pool

The three parts of the last line run side by side, so a call starts while the model still writes.
Each result is recorded as it comes, and joins the history in call order.
"""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice

import trio
from msgspec.structs import replace

from triode.actors.extensions.base import Extension
from triode.actors.providers import telemetry
from triode.actors.stream_reader import read_stream
from triode.actors.system.channels import first_of
from triode.actors.system.faults import contained
from triode.actors.system.files import resolved
from triode.actors.tool_pool import CallRequest, run_tool_pool
from triode.actors.tools.approvals import Declined
from triode.actors.transcript_writer import Erase, Journal, JournalEntry
from triode.actors.turn.inbox import PendingInput
from triode.actors.turn.resources import SessionResources
from triode.actors.turn.response import Response
from triode.actors.turn.turn import Turn
from triode.pipeline.errors import SchemaMismatch, TriodeError, explained
from triode.pipeline.history import Message, ToolResult, text_of
from triode.pipeline.limits import LimitReached, Repeats
from triode.pipeline.prompt import context, notes
from triode.pipeline.protocol.errors import ModelFailed, turn_error
from triode.pipeline.protocol.notifications import TurnCompleted, TurnErrored, TurnStarted
from triode.pipeline.protocol.threads import TurnError, TurnStatus
from triode.pipeline.sampling import Failed, StreamEvent
from triode.pipeline.transcript.reader import turn_of
from triode.pipeline.transcript.records import DroppedInputRecord, HistoryRecord, TurnEndRecord
from triode.pipeline.transcript.settings import to_remember

_log = logging.getLogger(__name__)
# What a turn does first, if it was started for something other than input, such as a review.
TurnTask = Callable[[Turn], Awaitable[None]]


async def run_turn(
    session: SessionResources,
    turn: Turn,
    task: TurnTask | None,
    opening: Sequence[JournalEntry],
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> TurnStatus:
    """`opening` is recorded with the turn's beginning, ahead of all its events."""
    status: TurnStatus = "interrupted"
    error: TurnError | None = None
    max_time = turn.settings.config.max_time
    try:
        await _begin_turn(session, turn, opening)
    except Exception:  # The client's request fails, and the thread must be free for the next.
        turn.inbox.open = False
        turn.ended.set()
        raise
    try:
        with (
            telemetry.turn_span(turn.setup.model),
            turn.scope,
            trio.move_on_at(turn.limits_began + (max_time or math.inf)) as time_limit,
        ):
            async with trio.open_nursery() as turn.nursery:
                task_status.started()
                session.code_mode.begin_turn(turn.for_scripts())
                if task:
                    await task(turn)
                while await turn.inbox.input_or_close():
                    await run_steps(session, turn)
                    await _end_round(session, turn)
                await turn.journal.flush()  # A turn that cannot be stored has not succeeded.
                status = "completed"
                turn.nursery.cancel_scope.cancel()
        if status == "completed" and not (task or turn.steps):
            raise TriodeError("The prompt was blocked, so the model was not asked.")
        if time_limit.cancelled_caught:
            raise LimitReached.of("max_time", max_time or 0)
    except Exception as raised:
        status, error = "failed", turn_error(explained(raised))
        _log.warning("turn %s failed: %s", turn.id, error.message)
    finally:
        with trio.CancelScope(shield=True):
            await _end_turn(session, turn, status, error)
    return status


async def run_steps(session: SessionResources, turn: Turn) -> None:
    """Takes steps until the model asks for nothing more."""
    if turn.settings.config.sandbox.deny_read and not (session.parent or turn.config.remote):
        turn.nursery.start_soon(_warn_of_tracked_denials, turn)
    journal, context_window = turn.journal, session.context_window
    repeats, may_repair = Repeats(), True
    while await _append_pending_input(session, turn):
        seconds = trio.current_time() - turn.limits_began
        await journal.add_history(*turn.sampler.budget.next_step(seconds))
        await context_window.compact_if_needed()

        response = await _step(session, turn)

        match response.end:
            case Failed(kind="overflow") as overflow:
                await context_window.recover_from(overflow)
                continue
            case Failed() as failure:
                raise ModelFailed(failure)
        context_window.reset_overflows()
        calls = await response.calls_and_results()
        repeats.count_cut(response.hit_output_limit and not calls)
        await journal.add_history(*repeats.check(calls))
        if response.wants_more:
            continue

        await _before_stop(turn, session.extensions.active)
        if turn.inbox.has_input or (problem := _schema_mismatch(turn)) is None:
            return
        if not may_repair:
            raise SchemaMismatch(f"The answer does not match the output schema: {problem}")
        may_repair = False
        await journal.add_history(notes.schema_mismatch(problem))


async def _end_round(session: SessionResources, turn: Turn) -> None:
    """Once the model and its sub-agents have stopped, a goal may ask for more.

    A steer stops the goal's check, which runs again when the model has dealt with it.
    """

    async def consult_goal() -> None:
        if note := await session.goals.end_round():
            inbox.put(PendingInput(note, needs_answer=True))

    inbox = turn.inbox
    if turn.steps and session.goals.in_force:
        await inbox.wait_for_expected()
        if not inbox.has_input:
            await first_of(consult_goal, partial(inbox.wait_until, lambda: inbox.has_steer))


async def _step(session: SessionResources, turn: Turn) -> Response:
    """One request to the model, and the calls in its response."""
    # One batch may wait, so that the reader gets on with the next meanwhile.
    to_response, events = trio.open_memory_channel[list[StreamEvent]](1)
    # The pool takes each call at once, so this buffer only saves a wait for the scheduler.
    to_pool, calls = trio.open_memory_channel[CallRequest](turn.settings.config.max_parallel_tools)
    response = Response(turn.journal, turn.sampler, turn.config, turn.schema)
    try:
        async with trio.open_nursery() as step:
            step.start_soon(read_stream, turn.setup.model, turn.sampler.request(), to_response)
            step.start_soon(
                run_tool_pool,
                calls,
                turn.setup.toolbox,
                turn.call_context(),
                session.extensions.active,
                session.secrets,
            )
            prepare = partial(_prepare_for_calls, session, turn)
            await response.follow(events, to_pool, prepare, session.code_mode.prepare)
    finally:
        turn.answer = response.answer or turn.answer
        await response.close()
    return response


def _prepare_for_calls(session: SessionResources, turn: Turn) -> None:
    """Uses the time in which the model thinks, so that its first call need not wait."""
    if not turn.config.remote:
        session.sandbox.prepare(turn.approvals.permissions)
    session.secrets.search_early(turn.nursery)
    session.secrets.add_key(turn.setup.model.connection.auth.key)  # It may have been renewed.


async def _warn_of_tracked_denials(turn: Turn) -> None:
    """The sandbox hides a file, but not git's copies of it. This runs beside the first step."""
    from triode.actors.system.git import tracked

    permissions, root = turn.config.permissions, turn.settings.project_root
    if root and permissions.confined and any(map(permissions.can_read, permissions.git_folders)):
        hidden = (*permissions.hidden, *permissions.sealed)
        for path in await tracked(turn.settings, resolved(root), hidden):
            await turn.journal.warn_once(
                f"The sandbox hides {path}, but git tracks it, so commands can still read it with "
                "`git show` or `git log -p`. Keep it outside the repository and its history."
            )


async def _append_pending_input(session: SessionResources, turn: Turn) -> bool:
    """Appends context that changed, notes about background jobs, and the inbox to the history.

    False if the model has nothing to answer, because an extension dropped the user's input.
    """
    journal, extensions = turn.journal, session.extensions.active
    await journal.require_writable()
    has_results = bool(turn.steps and isinstance(journal.state.history[-1], ToolResult))
    await journal.add_history(*context.changed_layers(turn.layers, journal.state.latest_by_topic))
    await journal.add_history(*session.jobs.take_notes())
    for extension in extensions:
        await journal.add_history(*await extension.before_step())
    dropped = needs_answer = False
    while pending := turn.inbox.peek():
        appended = await _append(journal, pending, extensions)
        turn.inbox.pop()
        dropped |= not appended
        needs_answer |= appended and pending.needs_answer
    return has_results or needs_answer or not dropped


async def _append(journal: Journal, pending: PendingInput, extensions: Sequence[Extension]) -> bool:
    """False if an extension refused the input, which is then erased from the transcript."""
    if (typed := pending.typed) is None:
        await journal.add_history(pending.message)
        return True
    received = journal.state.waiting[typed.id]
    records = [HistoryRecord(pending.message, typed.id)]
    try:
        for extension in extensions:
            records += map(HistoryRecord, await extension.on_input(typed))
    except Declined as refusal:
        await journal.record(DroppedInputRecord(typed.id), Erase(received))
        await journal.warn(str(refusal))
        return False
    if received.context is not None:
        latest = journal.state.latest_by_topic
        changes = context.changed_layers(received.context, latest, context.FROM_CLIENT)
        records[:0] = map(HistoryRecord, changes)
    if received.shown:  # An earlier turn ended before the model had read it.
        await journal.record(*records, HistoryRecord(notes.SENT_BEFORE_STOP))
    else:
        await journal.emit_item(typed, *records)
    return True


async def _before_stop(turn: Turn, extensions: Sequence[Extension]) -> None:
    """The model has asked for nothing more, but an extension may still make it go on."""
    if turn.inbox.has_input:
        return
    if not _has_answer(turn):
        await turn.journal.warn("The model ended its turn without an answer.")
    for extension in extensions:
        if message := await extension.before_stop(turn.answer_text):
            turn.inbox.put(PendingInput(message, needs_answer=True))


def _has_answer(turn: Turn) -> bool:
    return bool((turn.answer_text or "").strip())


def _schema_mismatch(turn: Turn) -> str | None:
    return turn.schema.problem_with(turn.answer_text or "") if turn.schema else None


async def _begin_turn(
    session: SessionResources, turn: Turn, opening: Sequence[JournalEntry]
) -> None:
    state, model = turn.journal.state, turn.setup.model
    if turn.is_root:
        await session.grants.configure(turn.settings)
    written = turn.root.recorder.changed_so_far if turn.is_root else None
    session.context_window.begin_turn(turn.sampler, turn.settings, written)
    for extension in session.extensions.active:
        extension.begin_turn(turn.for_extensions())
    caller, config = turn.settings.caller, turn.settings.config
    settings = to_remember(state.settings, caller, model.provider_id, model.name, config)
    recorded = (state.settings, state.instructions)
    changed = [record for record in (settings, turn.setup.instructions) if record not in recorded]
    started = TurnStarted(turn.journal.thread_id, turn_of(turn.began))
    await turn.journal.record(turn.began, *changed, *opening, started)


async def _end_turn(
    session: SessionResources, turn: Turn, status: TurnStatus, error: TurnError | None
) -> None:
    turn.inbox.open = False
    turn.approvals.close()
    session.code_mode.end_turn()
    session.sandbox.end_turn()
    try:
        if status == "interrupted":
            session.context_window.cancel_summary()
            await turn.journal.add_history(notes.INTERRUPTED)
        await _keep_pending_input(turn)
        for extension in session.extensions.active:
            async with contained("Ending the turn"):
                await extension.end_turn(status, turn.answer_text)
        async with contained("Keeping files from /tmp"):
            await _keep_files_in_tmp(session, turn)
        if turn.is_root:
            async with contained("Saving the turn for undo"):
                await turn.root.recorder.finish(
                    lambda: turn.scope.cancel_called or session.stop.cancel_called
                )
    finally:
        asked_to_stop = turn.scope.cancel_called or session.stop.cancel_called
        await _record_end(turn, status, error, status == "interrupted" and not asked_to_stop)
        turn.ended.set()


async def _keep_files_in_tmp(session: SessionResources, turn: Turn) -> None:
    """A file in /tmp that the user asked for, or is told of, is a result and no scratch file."""
    caller, history = turn.root.config.settings.caller, reversed(turn.journal.state.history)
    typed = (m for m in history if isinstance(m, Message) and m.role == "user" and not m.topic)
    texts = [*(text_of(message.content) for message in islice(typed, 1)), turn.answer_text or ""]
    if not (session.sandbox.folder.exists and any("/tmp/" in text for text in texts)):
        return
    if turn.config.remote or caller.cwd.is_relative_to(resolved(caller.home) / "batch"):
        return
    from triode.actors.sandbox.kept_files import keep_named

    keeping = keep_named(texts, turn.approvals.permissions)
    for path, kept in await trio.to_thread.run_sync(lambda: list(keeping)):
        owner = "The sandbox" if turn.is_root else "A sub-agent"
        await turn.root.journal.warn_once(f"{owner} has its own /tmp. You find {path} at {kept}")


async def _keep_pending_input(turn: Turn) -> None:
    """Saves what the turn ended too soon to read.

    Notes join the history now. The user's input is only shown: it waits for the next turn, so
    that hooks check it before the model reads it. If that turn follows at once, it shows it.
    """
    journal = turn.journal
    if left := [pending.message for pending in turn.inbox.drain() if pending.typed is None]:
        changes = context.changed_layers(turn.layers, journal.state.latest_by_topic)
        await journal.add_history(*changes, *left)
    for typed in () if turn.hands_over else journal.state.unshown_input():
        await journal.emit_item(typed)


async def _record_end(
    turn: Turn, status: TurnStatus, error: TurnError | None, session_failed: bool
) -> None:
    journal = turn.journal
    error = error and replace(error, message=journal.redactor.redact(error.message))
    ended = TurnEndRecord(turn.id, time.time(), status, error, round(turn.seconds, 3))
    if session_failed:  # The server reports the turn's end, as only it knows the cause.
        await journal.record(ended)
        return
    shown = replace(turn_of(turn.began, ended), items=(turn.answer,) if turn.answer else ())
    failure = [TurnErrored(*journal.ids, error, will_retry=False)] if error else []
    # A review has an answer too, but it takes no step of its own and is no plan.
    in_plan_mode = turn.settings.config.collaboration_mode == "plan"
    is_plan = status == "completed" and in_plan_mode and turn.steps > 0 and _has_answer(turn)
    follows = bool(turn.hands_over and journal.state.unshown_input())
    await journal.record(ended, *failure, TurnCompleted(journal.thread_id, shown, is_plan, follows))

"""Going back: undo, redo, rewinds, and closing a turn that a crash left open."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from triode.actors.storage.store import ThreadStore
from triode.actors.system.project_root import worktree_folder
from triode.actors.transcript_writer import Journal
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.goals import after_rewind
from triode.pipeline.prompt import notes
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.goals import GoalCleared, GoalUpdated
from triode.pipeline.protocol.notifications import ThreadReverted
from triode.pipeline.protocol.requests import FilesReverted, RevertedTurn, UndoOptions
from triode.pipeline.transcript import records
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.transcript.views import live_thread
from triode.pipeline.undo.stack import (
    ELSEWHERE,
    TurnChanges,
    earlier_redos,
    numbers_in,
    prompts_in,
    stacks_in,
)
from triode.pipeline.undo.steps import UndoError

if TYPE_CHECKING:
    from triode.actors.ssh.machine import Machine
    from triode.actors.undo.reversal import Reversal

_Reverse = Callable[[list[TurnChanges], bool, UndoOptions], Awaitable[FilesReverted]]


async def go_back(
    request: requests.ThreadUndo | requests.ThreadRedo | requests.ThreadRevert,
    journal: Journal,
    caller: Caller,
    cancel_summary: Callable[[], None],
    machine: "Machine | None",
) -> FilesReverted | requests.RevertResult:
    """`cancel_summary` stops a compaction, whose history a rewind is about to replace."""
    from triode.actors.undo.store import UndoStore

    await journal.flush()
    with _reading(journal, caller) as transcript:
        kept = await machine.journals(transcript) if machine else UndoStore(caller.home).journals()
        reverse = machine.reverse if machine else _reversal(journal, caller).run
        stacks = stacks_in(transcript, kept.__contains__)
        # Such a turn would be taken for one in a renamed project, and reversed in the user's files.
        gone = [each for each in stacks.turns.values() if _is_removed(each.workspace, caller.home)]
        for stack in (stacks.to_undo, stacks.to_redo):
            stack[:] = (each for each in stack if each not in gone)
        if isinstance(request, requests.ThreadRevert):
            return await _rewind(
                request, transcript, stacks.to_undo, journal, reverse, cancel_summary
            )
        undoing = isinstance(request, requests.ThreadUndo)
        try:
            turn = stacks.next(undoing, request.turn_id)
        except UndoError as error:
            if undoing or not (commands := earlier_redos(stacks, transcript)):
                raise
            hint = "To redo a turn that you undid or rewound earlier:"
            raise UndoError("\n".join([str(error), hint, *commands])) from None
        if turn in gone:
            raise TriodeError("that turn worked in a worktree that has been removed")
        return await _reverse([turn], undoing, request.options, transcript, journal, reverse)


async def recover(journal: Journal, caller: Caller) -> None:
    """Closes a turn that was running when its process died, and keeps it undoable.

    Its unfinished commands, and the input that it never read, are shown as part of it.
    """
    unread = [records.ItemRecord(each) for each in journal.state.unshown_input()]
    if (turn := journal.state.open_turn) is None:
        await journal.record(*unread)
        return
    died_at = turn.at
    if journal.path:
        died_at = journal.path.stat().st_mtime
        with _reading(journal, caller) as transcript:
            last = next(transcript.backward(records.CheckpointRecord), (0, None))[1]
            spans = (span for span in transcript.spans() if span.began.turn_id == turn.turn_id)
            cut_off = transcript.unfinished_commands(span) if (span := next(spans, None)) else []
        await journal.record(*map(records.ItemRecord, cut_off))
        is_old = last and last.turn_id == turn.turn_id and not last.after
        with suppress(TriodeError, OSError):
            if changes := await _reversal(journal, caller).recover(
                turn.turn_id, last if is_old else None
            ):
                await journal.record(changes)
    await journal.record(*unread)
    await journal.add_history(notes.CRASHED)
    await journal.record(records.TurnEndRecord(turn.turn_id, died_at, "interrupted"))


async def _rewind(
    request: requests.ThreadRevert,
    transcript: Transcript,
    to_undo: list[TurnChanges],
    journal: Journal,
    reverse: _Reverse,
    cancel_summary: Callable[[], None],
) -> requests.RevertResult:
    state = journal.state
    start = transcript.span_of(request.before_turn_id).start
    files = None
    if request.scope != "conversation":
        later = transcript.select(records.TurnStartRecord, start=start)
        since = {request.before_turn_id, *(began.turn_id for began in later)}
        turns = [turn for turn in reversed(to_undo) if turn.turn_id in since]
        files = await _reverse(turns, True, request.options, transcript, journal, reverse)
    if request.scope != "files" and (files.applied if files else not request.options.dry_run):
        cancel_summary()
        then = transcript.state(state.header, start)
        earlier = then.conversation()
        # Input that was not shown by then began the turn that goes, so it goes too.
        earlier = replace(earlier, waiting=tuple(each for each in earlier.waiting if each.shown))
        rewound, news = state.state_record(earlier), list[GoalUpdated | GoalCleared]()
        if (goal := after_rewind(then.goal, state.goal)) != state.goal:
            rewound = replace(rewound, goal=goal, goal_tests=then.goal_tests)
            thread_id = journal.thread_id
            news.append(GoalUpdated(thread_id, goal, None) if goal else GoalCleared(thread_id))
        await journal.record(
            records.RewindRecord(request.before_turn_id),
            rewound,
            ThreadReverted(journal.thread_id),
            *news,
        )
    await journal.flush()
    return requests.RevertResult(live_thread(state, journal.path), files)


async def _reverse(
    turns: list[TurnChanges],
    undoing: bool,
    options: UndoOptions,
    transcript: Transcript,
    journal: Journal,
    reverse: _Reverse,
) -> FilesReverted:
    prompts, numbers = prompts_in(transcript), numbers_in(transcript)
    files = await reverse(turns, undoing, options)
    if files.restored:
        if {*files.turn_ids} <= _reverts_among(files.turn_ids, transcript):
            await journal.add_history(notes.revert_reversed(files.restored, undoing))
        else:
            await journal.add_history(notes.files_reverted(files.restored, undoing, files.worktree))
        await journal.flush()
    named = (RevertedTurn(id, numbers.get(id), prompts.get(id, "")) for id in files.turn_ids)
    return replace(files, turns=tuple(named))


def _reverts_among(turn_ids: tuple[str, ...], transcript: Transcript) -> set[str]:
    """The turns in which the user took a change back, and the model did nothing."""
    return {
        span.began.turn_id
        for span in transcript.spans()
        if span.began.turn_id in turn_ids
        for record in transcript.select(records.HistoryRecord, start=span.start, end=span.end)
        if notes.is_change_reverted(record.item)
    }


def _is_removed(workspace: str, home: Path) -> bool:
    """Whether it was a worktree, and is no more."""
    is_here = not workspace.startswith(ELSEWHERE)
    return is_here and bool(worktree_folder(Path(workspace), home)) and not Path(workspace).is_dir()


def _reversal(journal: Journal, caller: Caller) -> "Reversal":
    from triode.actors.undo.reversal import Reversal

    async def record(entry: records.UndoRecord) -> None:
        await journal.record(entry)
        await journal.flush()

    settings = journal.state.settings
    is_own_folder = settings is not None and Path(settings.cwd) == caller.cwd
    return Reversal(caller, is_own_folder, record)


def _reading(journal: Journal, caller: Caller) -> AbstractContextManager[Transcript]:
    if journal.path is None or not journal.path.exists():
        raise TriodeError("this thread has stored no turns to go back through")
    return ThreadStore(caller.home).reading(journal.path)

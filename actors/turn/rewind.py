"""Going back: undo, redo, rewinds, and closing a turn that a crash left open."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from tempfile import TemporaryFile

import trio
from msgspec.structs import replace

from triode.actors.config.load import load_settings
from triode.actors.storage.store import ThreadStore
from triode.actors.transcript_writer import Journal
from triode.actors.undo import UndoStore, UndoStores
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.prompt import notes
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.notifications import ThreadReverted
from triode.pipeline.protocol.requests import FilesReverted
from triode.pipeline.transcript import reader, records
from triode.pipeline.transcript.reader import Edits, Transcript
from triode.pipeline.transcript.views import live_thread


async def go_back(
    request: requests.ThreadUndo | requests.ThreadRedo | requests.ThreadRevert,
    journal: Journal,
    stores: UndoStores,
    caller: Caller,
    cancel_summary: Callable[[], None],
) -> FilesReverted | requests.RevertResult:
    """`cancel_summary` stops a compaction, whose history a rewind is about to replace."""
    await journal.flush()
    with _reading(journal, caller) as transcript:
        made = reader.edits_in(transcript)
        if isinstance(request, requests.ThreadRevert):
            return await _rewind(request, transcript, made, journal, stores, caller, cancel_summary)
    undoing = isinstance(request, requests.ThreadUndo)
    turns = reader.to_undo(made) if undoing else reader.to_redo(made)
    return await _move_files(turns, journal, stores, caller, undoing=undoing)


async def recover(journal: Journal, stores: UndoStores, caller: Caller) -> None:
    """Closes a turn that was running when its process died, and keeps it undoable."""
    if (turn := journal.state.open_turn) is None:
        return
    died_at = turn.at
    if journal.path:
        last_seen = journal.path.stat().st_mtime_ns
        died_at = last_seen / 1e9
        with _reading(journal, caller) as transcript:
            saved = next(
                (record for _, record in transcript.backward(records.CheckpointRecord)), None
            )
        if saved and saved.turn_id == turn.turn_id and not saved.after:
            with suppress(TriodeError):
                store = _undo_store(stores, caller, saved.workspace)
                now = await store.checkpoint()
                after = await store.with_authorship(saved.tree, now.name, turn.turn_id, last_seen)
                await journal.record(
                    replace(saved, tree=after.name, after=True, uncovered=after.uncovered)
                )
    await journal.add_history(notes.CRASHED)
    await journal.record(records.TurnEndRecord(turn.turn_id, died_at, "interrupted"))


async def _rewind(
    request: requests.ThreadRevert,
    transcript: Transcript,
    made: list[Edits],
    journal: Journal,
    stores: UndoStores,
    caller: Caller,
    cancel_summary: Callable[[], None],
) -> requests.RevertResult:
    state = journal.state
    start = transcript.span_of(request.before_turn_id).start
    files = None
    if request.scope != "conversation":
        since = {s.turn_id for s in transcript.select(records.CheckpointRecord, start=start)}
        turns = [turn for turn in reversed(reader.not_undone(made)) if turn.turn_id in since]
        files = await _move_files(turns, journal, stores, caller, undoing=True)
    if request.scope != "files":
        cancel_summary()
        earlier = transcript.state(state.header, start).conversation()
        await journal.record(
            records.RewindRecord(request.before_turn_id),
            state.state_record(earlier),
            ThreadReverted(journal.thread_id),
        )
    await journal.flush()
    return requests.RevertResult(live_thread(state, journal.path), files)


async def _move_files(
    turns: list[Edits], journal: Journal, stores: UndoStores, caller: Caller, *, undoing: bool
) -> FilesReverted:
    if not turns:
        return FilesReverted((), (), (), ())
    if len({turn.workspace for turn in turns}) > 1:
        raise TriodeError("these turns ran in different folders; undo them one at a time")
    assert journal.path
    _require_room(journal.path.parent)
    store = _undo_store(stores, caller, turns[0].workspace)
    steps = [(t.after, t.before) if undoing else (t.before, t.after) for t in turns]
    with trio.CancelScope(shield=True):  # Once files are restored, that must be recorded.
        reverted = await store.revert(steps, caller.umask)
    # After a failed write, or if conflicts stopped it all, the same command can be tried again.
    if not reverted.failures and (reverted.restored or not reverted.conflicts):
        await journal.record(*(records.UndoRecord(t.turn_id, undoing) for t in turns))
    if reverted.restored:
        await journal.add_history(notes.files_reverted(reverted.restored, undoing))
    await journal.flush()
    if reverted.failures:
        written = f"{len(reverted.restored)} of {len(reverted.restored + reverted.failures)}"
        raise TriodeError(f"{reverted.failures[0]} Restored {written} files; mend that and retry.")
    uncovered = dict.fromkeys([*reverted.uncovered, *(p for t in turns for p in t.uncovered)])
    ids = tuple(turn.turn_id for turn in turns)
    return FilesReverted(
        ids, reverted.restored, reverted.conflicts, tuple(uncovered), reverted.shared
    )


def _require_room(folder: Path) -> None:
    """Raises if the folder cannot be written: an undo that is not recorded cannot be redone."""
    try:
        with TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\n")
    except OSError as error:
        raise TriodeError(
            f"No file was changed. Cannot write in {folder}: {error.strerror}."
        ) from None


def _reading(journal: Journal, caller: Caller) -> AbstractContextManager[Transcript]:
    if journal.path is None or not journal.path.exists():
        raise TriodeError("this thread has stored no turns to go back through")
    return ThreadStore(caller.home).reading(journal.path)


def _undo_store(stores: UndoStores, caller: Caller, workspace: str) -> UndoStore:
    return stores.for_workspace(load_settings(replace(caller, cwd=Path(workspace))))

"""Requests for the diffs of turns, and for the net change of a working tree or of a thread."""

from pathlib import Path
from typing import cast

import trio
from msgspec.structs import replace

from triode.actors.config.load import load_settings
from triode.actors.config.secrets import Secrets, redactor_for
from triode.actors.server.connection import Connection, Handlers
from triode.actors.undo.store import UndoStore
from triode.actors.undo.turn_diffs import diff_of, further_part
from triode.actors.undo.working_tree import open_working_tree
from triode.pipeline.config.settings import Settings
from triode.pipeline.diffs import net_change
from triode.pipeline.protocol.diffs import (
    ChangedFile,
    Diff,
    DiffPart,
    ThreadDiffRead,
    ThreadDiffsPart,
    WorkingTreeDiffRead,
)
from triode.pipeline.protocol.environments import ForMachine
from triode.pipeline.protocol.requests import Page, ThreadDiffsList, TurnDiff
from triode.pipeline.redaction import Redactor
from triode.pipeline.undo.diff import redacted_diff
from triode.pipeline.undo.stack import (
    TurnChanges,
    numbers_in,
    prompts_in,
    stacks_in,
    turns_elsewhere,
)
from triode.pipeline.undo.steps import UndoError

_MAX_CHARACTERS = 4 * 2**20


async def read_working_tree(connection: Connection, request: WorkingTreeDiffRead) -> Diff:
    settings = connection.settings(request.cwd)
    async with open_working_tree(settings) as tree:
        if tree is None:
            return Diff(())
        return Diff(await fit_to_show(tree.files, settings), tree.left_out, str(tree.root))


async def read_thread(connection: Connection, request: ThreadDiffRead) -> Diff:
    turns, left_out = await _turn_diffs(connection, request.thread_id)
    diffs = [turn.diff for turn in turns]
    files = await trio.to_thread.run_sync(net_change, diffs)
    standing = sorted(_standing_turns(connection, request.thread_id)[0], key=lambda t: t.turn_id)
    return Diff(_shortened(files), left_out, standing[-1].workspace if standing else "")


async def list_diffs(connection: Connection, request: ThreadDiffsList) -> Page[TurnDiff]:
    return Page(tuple((await _turn_diffs(connection, request.thread_id))[0]))


async def _turn_diffs(connection: Connection, thread_id: str) -> tuple[list[TurnDiff], int]:
    """With the number of files that they leave out."""
    if _is_elsewhere(connection, thread_id):
        return cast(tuple[list[TurnDiff], int], await _ask(connection, ThreadDiffsList(thread_id)))
    turns, prompts, numbers = _standing_turns(connection, thread_id)
    diffs, left_out, secrets = [], 0, Secrets(connection.caller.home)
    for turn in sorted(turns, key=lambda turn: turn.turn_id):
        settings, prompt = _settings_of(connection, turn), prompts.get(turn.turn_id, "")
        number = numbers.get(turn.turn_id)
        try:
            diff, more = await diff_of(turn, settings)
        except UndoError as error:
            diffs.append(TurnDiff(turn.turn_id, prompt, "", str(error), number))
            continue
        left_out += more
        if diff or more:
            secrets.configure(settings)
            await secrets.prepare()
            diff = redacted_diff(diff, secrets.redactor.redact)
            diffs.append(
                TurnDiff(turn.turn_id, secrets.redactor.redact(prompt), diff, number=number)
            )
    return diffs, left_out


async def read_part(connection: Connection, request: ThreadDiffsPart) -> DiffPart:
    if _is_elsewhere(connection, request.thread_id):
        return cast(DiffPart, await _ask(connection, request))
    turns, *_ = _standing_turns(connection, request.thread_id)
    if (turn := next((each for each in turns if each.turn_id == request.turn_id), None)) is None:
        raise UndoError("The thread has no such turn with changes that still stand.")
    settings = _settings_of(connection, turn)
    part = await further_part(turn.turn_id, request.part, settings)
    redactor = await redactor_for(settings)
    redacted = await trio.to_thread.run_sync(
        redacted_diff, part.diff, redactor.redact, abandon_on_cancel=True
    )
    return replace(part, diff=redacted)


async def fit_to_show(files: list[ChangedFile], settings: Settings) -> tuple[ChangedFile, ...]:
    """Shortens and redacts them."""
    if not files:
        return ()
    return await trio.to_thread.run_sync(_redacted, _shortened(files), await redactor_for(settings))


def _standing_turns(
    connection: Connection, thread_id: str
) -> tuple[list[TurnChanges], dict[str, str], dict[str, int]]:
    """The turns whose changes have not been undone, and the prompts and numbers of all turns."""
    if (loaded := connection.threads.loaded.get(thread_id)) and not loaded.is_stored:
        return [], {}, {}
    has_journal = UndoStore(connection.caller.home).journals().__contains__
    with connection.store.reading(connection.store.find(thread_id)) as transcript:
        turns = stacks_in(transcript, has_journal).to_undo
        return turns, prompts_in(transcript), numbers_in(transcript)


def _is_elsewhere(connection: Connection, thread_id: str) -> bool:
    if (loaded := connection.threads.loaded.get(thread_id)) and not loaded.is_stored:
        return False
    with connection.store.reading(connection.store.find(thread_id)) as transcript:
        return bool(turns_elsewhere(transcript))


async def _ask(connection: Connection, request: ThreadDiffsList | ThreadDiffsPart) -> object:
    async with connection.threads.borrow(request.thread_id, connection.caller) as loaded:
        return await loaded.call(ForMachine(request))


def _settings_of(connection: Connection, turn: TurnChanges) -> Settings:
    folder = Path(turn.workspace) if Path(turn.workspace).is_dir() else connection.caller.cwd
    return load_settings(replace(connection.caller, cwd=folder))


def _shortened(files: list[ChangedFile]) -> tuple[ChangedFile, ...]:
    """Every file stays listed, but the longest lose their hunks."""
    room, kept = _MAX_CHARACTERS, set()
    for file in sorted(files, key=lambda file: len(file.hunks)):
        if (room := room - len(file.hunks)) >= 0:
            kept.add(file)
    return tuple(f if f in kept else replace(f, hunks="", note="too large to show") for f in files)


def _redacted(files: tuple[ChangedFile, ...], redactor: Redactor) -> tuple[ChangedFile, ...]:
    return tuple(replace(file, hunks=redactor.redact(file.hunks)) for file in files)


HANDLERS: Handlers = {
    WorkingTreeDiffRead: read_working_tree,
    ThreadDiffRead: read_thread,
    ThreadDiffsList: list_diffs,
    ThreadDiffsPart: read_part,
}

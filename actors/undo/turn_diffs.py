"""Reads a turn's diff from its journal, and makes the parts that the turn's end left out."""

from contextlib import suppress
from pathlib import Path

import trio
from msgspec.structs import replace

from triode.actors.supervisor.messages import JournalSpec
from triode.actors.system.git import plain_git
from triode.actors.undo.conclusion import conclude
from triode.actors.undo.diff import git_diff, with_content
from triode.actors.undo.reversal import SEE_LIMITS, journals_for
from triode.actors.undo.store import DIFF, DIFF_PARTS, UndoStore, journals_after, read_log
from triode.actors.undo.workspace import workspace_root
from triode.pipeline.config.settings import Settings
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.paths import relative, slashed
from triode.pipeline.protocol.diffs import DiffPart
from triode.pipeline.undo.diff import FileChange, decoded_part, files_in_parts
from triode.pipeline.undo.stack import TurnChanges
from triode.pipeline.undo.steps import Move, State, Step, Tree, UndoError, saved_versions

_GONE = f"A turn's diff is no longer kept. {SEE_LIMITS}"
_TOO_LARGE = "it is over undo.max_file_bytes"
_NOT_KEPT = "it has changed since, or its earlier content is not kept"


async def diff_of(turn: TurnChanges, settings: Settings) -> tuple[str, int]:
    """The diff that was made at the turn's end, and the number of files in its further parts."""
    journals = await journals_for([turn], UndoStore(settings.caller.home), settings)
    if (journal := journals.get(turn.turn_id)) is None:
        if not turn.unrecorded and turn.turn_id in turn.done:
            raise UndoError(_GONE)
        return "", 0
    diff, more = "", 0
    if not (journal / DIFF).exists():  # An interrupt has cut the turn's end short.
        root, room = workspace_root(settings), settings.config.undo.max_store_bytes
        await conclude(JournalSpec(bytes(journal), bytes(root), None, room), settings)
    with suppress(FileNotFoundError):
        diff = (journal / DIFF).read_bytes().decode()
        with (journal / DIFF_PARTS).open(encoding="utf-8") as lines:
            more = files_in_parts(lines)
    return diff, more


async def further_part(turn_id: str, number: int, settings: Settings) -> DiffPart:
    """Past the last part, it is empty."""
    journals, root = UndoStore(settings.caller.home).journals(), slashed(workspace_root(settings))
    if (journal := journals.get(turn_id)) is None:
        raise UndoError(_GONE)
    changes, has_more = list[FileChange](), False
    with suppress(FileNotFoundError), (journal / DIFF_PARTS).open(encoding="utf-8") as lines:
        changes = decoded_part(lines, number, root, slashed(journal))
        has_more = bool(changes) and next(lines, None) is not None
    if not changes:
        return DiffPart("")
    limit = settings.config.undo.max_file_bytes
    missing = {change.path: _TOO_LARGE for change in changes if max(change.sizes) > limit}
    wanted = [change for change in changes if change.path not in missing]
    found, lost = await trio.to_thread.run_sync(with_content, wanted)
    if lost:
        later = journals_after(turn_id, journals)
        more, lost = await trio.to_thread.run_sync(_found_later, lost, later, root)
        found += more
    missing |= {change.path: _NOT_KEPT for change in lost}
    named = {valid_unicode(relative(path, root)): why for path, why in missing.items()}
    diff = await git_diff(found, root, plain_git(settings, journal), journal)
    return DiffPart(diff, named, has_more)


def _found_later(
    changes: list[FileChange], journals: list[Path], root: str
) -> tuple[list[FileChange], list[FileChange]]:
    """Later turns and undos have saved what they changed, and logged where they moved the rest."""
    steps: list[Step] = []
    for journal in journals:
        with suppress(UndoError):  # It has just expired.
            steps += read_log(journal, lambda _: root).steps()
    saved, tree = saved_versions(steps), Tree[str]()
    for change in changes:
        tree.node(change.path).value = change.path
    for step in steps:
        if isinstance(step, Move):
            tree.move(step)
    moved = {node.value: path for path, node in tree.walk() if node.value}

    def completed(state: State | None) -> State | None:
        return state and replace(state, content=state.content or saved.get(state.version))

    return with_content([replace(c, after=completed(c.after)) for c in changes], moved)

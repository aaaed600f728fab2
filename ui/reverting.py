"""What the front ends ask and say about an undo, a redo or a rewind of files."""

from collections.abc import Awaitable, Callable
from typing import Literal

from msgspec.structs import replace

from triode.pipeline.protocol.requests import FileOutcome, FilesReverted, RevertedTurn, UndoOptions
from triode.pipeline.text import spelled_line
from triode.ui.text import one_line

Verb = Literal["undo", "redo"]
Revert = Callable[[UndoOptions], Awaitable[FilesReverted | None]]
# It gets a question and the lines that explain it. None cancels.
Confirm = Callable[[str, list[str]], Awaitable[bool | None]]

HEAD_STAYS = "Undo and redo do not move HEAD, so your files would differ from its commit."
_PAST = {"undo": "Undid", "redo": "Redid"}
_ASKED_PATHS = 15


async def reverted_with_consent(
    revert: Revert, options: UndoOptions, confirm: Confirm, offers_skip: bool = False
) -> FilesReverted | None:
    """Asks whatever the plan leaves open. If the user backs out, the result is that plan."""
    if (plan := await revert(replace(options, dry_run=True))) is None:
        return await revert(options)
    if plan.head_moved and not options.force:
        if not await confirm("Change the files anyway?", [plan.head_moved, HEAD_STAYS]):
            return plan
        options = replace(options, force=True)
    if unknown := [file for file in plan.files if file.action == "unknown"]:
        question = "These changes may be your own. Reverse them too?"
        if (takes := await confirm(question, _some_lines(unknown))) is None:
            return plan
        # What the user has claimed is no longer the turn's to wait for.
        is_all = not plan.problems and all(f in unknown or not f.reason for f in plan.files)
        options = replace(options, all=takes, skip=options.skip or (is_all and not takes))
    changes_nothing = not (unknown or plan.whole) and all(file.reason for file in plan.files)
    if offers_skip and changes_nothing:
        lines = [*_some_lines(list(plan.files)), *plan.problems]
        if (skips := await confirm("Leave this, and count the turn as finished?", lines)) is None:
            return plan
        options = replace(options, skip=skips)
    return await revert(options)


def heading(verb: Verb, files: FilesReverted) -> str:
    if not files.turns:
        return "No turn since then has changed a file."
    turns = ", ".join(map(_turn_name, files.turns))
    if files.worktree:
        turns += f" in the worktree {spelled_line(files.worktree)}"
    if not files.applied:
        return f"Would {verb} {turns}"
    if files.whole:
        return f"{_PAST[verb]} {turns}"
    return f"{_PAST[verb]} part of {turns}" if files.restored else f"Could not {verb} {turns}"


def path_line(file: FileOutcome) -> str:
    path = spelled_line(file.path)
    if file.reason:
        where = f"{spelled_line(file.source)} -> " if file.source else ""
        kept = f"; the other version is {spelled_line(file.kept)}" if file.kept else ""
        return f"left      {where}{path} ({spelled_line(file.reason)}{kept})"
    source = f"{spelled_line(file.source)} -> " if file.source else ""
    count = f" ({file.count:,} files)" * (file.count > 1)
    return f"{file.action:9} {source}{path}{count}"


def _turn_name(turn: RevertedTurn) -> str:
    prompt = turn.prompt and f" “{one_line(turn.prompt, 60)}”"
    return f"turn {turn.number}{prompt}" if turn.number else f"the rewound turn{prompt}"


def _some_lines(files: list[FileOutcome]) -> list[str]:
    more = len(files) - _ASKED_PATHS
    lines = [spelled_line(f"{file.path}: {file.reason}") for file in files[:_ASKED_PATHS]]
    return lines + [f"and {more:,} more"] * (more > 0)

"""What an editor says that it shows, as context for the model. editor.js gets it from ui/vscode."""

import json
from pathlib import PurePath

import msgspec
from msgspec import Struct

from triode.pipeline.protocol.requests import ClientContext, ContextEntry
from triode.ui.chat.state import AnyChat
from triode.ui.text import fenced


class Problem(Struct, frozen=True):
    line: int
    severity: str
    message: str


class OpenFile(Struct, frozen=True):
    path: str
    is_saved: bool
    first: int  # The selection's first line, or else the cursor's.
    last: int
    selected: str
    is_cut: bool
    problem_count: int  # Of the selection, or else of the file. Not all may be listed.
    problems: list[Problem]


def editor_context(open_files: object, chat: AnyChat) -> ClientContext | None:
    """No files clear the thread's context. None, from outside an editor, keeps it.

    A path in the thread's folder is relative, so that in a new worktree it names the copy.
    """
    if open_files is None:
        return None

    def named(file: OpenFile) -> str:
        path = PurePath(file.path)
        is_inside = not chat.host and path.is_relative_to(chat.cwd)
        return str(path.relative_to(chat.cwd)) if is_inside else file.path

    return {
        f"Open in the editor: {named(file)}": ContextEntry("untrusted", _described(file))
        for file in msgspec.convert(open_files, list[OpenFile])
    }


def context_in(fields: dict[str, str], chat: AnyChat) -> ClientContext | None:
    """Of a form that has `data-with-editor`."""
    return editor_context(json.loads(fields.get("open_files", "null")), chat)


def _described(file: OpenFile) -> str:
    parts = [] if file.is_saved else ["It has unsaved changes, so the file on disk differs."]
    if file.selected:
        cut = ", of which this is the start" * file.is_cut
        parts.append(f"Lines {file.first} to {file.last} are selected{cut}:")
        parts.append(fenced(file.selected).strip())
    else:
        parts.append(f"The cursor is on line {file.first}.")
    if file.problems:
        parts.append(f"Diagnostics ({len(file.problems)} of {file.problem_count}):")
        parts += (f"- line {each.line}, {each.severity}: {each.message}" for each in file.problems)
    return "\n".join(parts)

"""Requests for the net change of a working tree or of a thread."""

import os

import trio
from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.server.connection import Connection, Handlers
from triode.actors.server.methods.threads import list_diffs
from triode.actors.undo.working_tree import working_tree_diff
from triode.actors.undo.workspace import Workspace
from triode.pipeline.config.settings import Settings
from triode.pipeline.diffs import changed_files, net_change
from triode.pipeline.protocol.diffs import ChangedFile, Diff, ThreadDiffRead, WorkingTreeDiffRead
from triode.pipeline.protocol.requests import ThreadDiffsList
from triode.pipeline.redaction import Redactor

_MAX_CHARACTERS = 4 * 2**20


async def read_working_tree(connection: Connection, request: WorkingTreeDiffRead) -> Diff:
    settings = connection.settings(request.cwd)
    workspace = Workspace.of(settings)
    text, left_out = await working_tree_diff(settings, workspace.root)
    files = [
        file
        for file in changed_files(text)
        if not any(workspace.hiding(os.fsencode(p)) for p in (file.path, file.old_path) if p)
    ]
    return Diff(await fit_to_show(files, settings), left_out)


async def read_thread(connection: Connection, request: ThreadDiffRead) -> Diff:
    turns = (await list_diffs(connection, ThreadDiffsList(request.thread_id))).data
    diffs = [turn.diff for turn in turns]
    return Diff(_shortened(await trio.to_thread.run_sync(net_change, diffs)))


async def fit_to_show(files: list[ChangedFile], settings: Settings) -> tuple[ChangedFile, ...]:
    """Shortens and redacts them."""
    if not files:
        return ()
    secrets = Secrets(settings.caller.home)
    secrets.configure(settings)
    await secrets.prepare()
    return await trio.to_thread.run_sync(_redacted, _shortened(files), secrets.redactor)


def _shortened(files: list[ChangedFile]) -> tuple[ChangedFile, ...]:
    """Every file stays listed, but the longest lose their hunks."""
    room, kept = _MAX_CHARACTERS, set()
    for file in sorted(files, key=lambda file: len(file.hunks)):
        if (room := room - len(file.hunks)) >= 0:
            kept.add(file)
    return tuple(f if f in kept else replace(f, hunks="", note="too large to show") for f in files)


def _redacted(files: tuple[ChangedFile, ...], redactor: Redactor) -> tuple[ChangedFile, ...]:
    return tuple(replace(file, hunks=redactor.redact(file.hunks)) for file in files)


HANDLERS: Handlers = {WorkingTreeDiffRead: read_working_tree, ThreadDiffRead: read_thread}

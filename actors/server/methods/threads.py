"""Requests that list, read, rename, archive and delete threads, and undo their file changes."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import trio
from msgspec import UNSET
from msgspec.structs import replace

from triode.actors.server.connection import Connection, Handlers
from triode.actors.storage.index import list_threads
from triode.actors.storage.labels import Labels, erase_labels, read_labels
from triode.actors.system.files import resolved
from triode.actors.system.project_root import copies_of, project_span
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import notifications, requests
from triode.pipeline.protocol.base import Empty, ProtocolError
from triode.pipeline.protocol.extensions import ThreadExport, WholeThread
from triode.pipeline.protocol.items import AgentMessage, UserMessage
from triode.pipeline.protocol.paging import offset_and_limit, page_of
from triode.pipeline.protocol.requests import Page, ThreadResult
from triode.pipeline.protocol.threads import Thread, Turn
from triode.pipeline.transcript import views
from triode.pipeline.transcript.records import NameRecord

_COSTLY_RESULTS = 10


async def list_stored(connection: Connection, request: requests.ThreadList) -> Page[Thread]:
    relatives = (
        request.parent_thread_id,
        request.ancestor_thread_id,
        request.attached_to_thread_id,
    )
    if any(relatives) or request.project_id:
        return Page(())
    request = _with_section_as_ids(request, labels := read_labels(connection.caller.home))
    if request.or_renamed and request.folders:
        former = await trio.to_thread.run_sync(_former_paths, request, connection.caller.home)
    else:
        former = []
    if request.or_above:
        spans = (_up_to_project_root(connection.settings(cwd)) for cwd in request.folders)
        request = replace(request, cwd=tuple(chain.from_iterable(spans)))
    if request.or_in_worktrees:
        copies = (copies_of(resolved(Path(cwd)), connection.caller.home) for cwd in request.folders)
        request = replace(request, cwd=(*request.folders, *map(str, chain.from_iterable(copies))))
    request = replace(request, cwd=(*request.folders, *former))
    offset, limit = offset_and_limit(request.cursor, request.limit)
    found = await trio.to_thread.run_sync(
        list_threads, connection.store, request, offset, limit + 1
    )
    return page_of((_with_status(connection, labels.added_to(t)) for t in found), offset, limit)


async def list_loaded(connection: Connection, _: requests.ThreadLoadedList) -> Page[str]:
    return Page(tuple(connection.threads.loaded))


async def read(connection: Connection, request: requests.ThreadRead) -> ThreadResult:
    labels = read_labels(connection.caller.home)
    if loaded := _unstored(connection, request.thread_id):
        return ThreadResult(labels.added_to(loaded))
    path = connection.store.find(request.thread_id)
    with connection.store.reading(path) as transcript:
        thread = views.stored_thread(transcript)
        turns = (
            transcript.turns(_active_turn(connection, thread.id)) if request.include_turns else ()
        )
    thread = replace(thread, path=str(path), updated_at=int(path.stat().st_mtime), turns=turns)
    return ThreadResult(_with_status(connection, labels.added_to(thread)))


async def export(connection: Connection, request: ThreadExport) -> WholeThread:
    from triode.actors.config.secrets import redactor_for

    whole = _whole_thread(connection, request)
    cwd = whole.thread.cwd
    redactor = await redactor_for(connection.settings(cwd if os.path.isdir(cwd) else None))
    return await trio.to_thread.run_sync(redactor.redact_thread, whole, abandon_on_cancel=True)


def _whole_thread(connection: Connection, request: ThreadExport) -> WholeThread:
    from triode.actors.subagents.archive import Archive
    from triode.pipeline.transcript.whole import whole_thread

    if loaded := _unstored(connection, request.thread_id):
        return WholeThread(loaded)
    with connection.store.reading(connection.store.find(request.thread_id)) as transcript:
        thread = whole_thread(transcript, _active_turn(connection, request.thread_id))
    archive = Archive(connection.store.home, request.thread_id, ephemeral=False)
    agents = map(whole_thread, archive.transcripts())
    return WholeThread(thread, {agent.id: agent for agent in agents})


async def list_turns(connection: Connection, request: requests.ThreadTurnsList) -> Page[Turn]:
    return turns_page(connection, request)


def turns_page(connection: Connection, request: requests.ThreadTurnsList) -> Page[Turn]:
    offset, limit = offset_and_limit(request.cursor, request.limit)
    if _unstored(connection, request.thread_id):
        return Page(())
    active = _active_turn(connection, request.thread_id)
    with connection.store.reading(connection.store.find(request.thread_id)) as transcript:
        newest_first = transcript.spans()
        spans = newest_first if request.sort_direction == "desc" else reversed(list(newest_first))
        turns = (transcript.turn(span, active) for span in islice(spans, offset, None))
        return page_of((_with_items_view(turn, request) for turn in turns), offset, limit)


async def list_items(
    connection: Connection, request: requests.ThreadItemsList
) -> Page[requests.ItemOfTurn]:
    offset, limit = offset_and_limit(request.cursor, request.limit)
    if _unstored(connection, request.thread_id):
        return Page(())
    step = 1 if request.sort_direction == "asc" else -1
    with connection.store.reading(connection.store.find(request.thread_id)) as transcript:
        spans = [s for s in transcript.spans() if request.turn_id in (None, s.began.turn_id)]
        rows = (
            requests.ItemOfTurn(span.began.turn_id, item)
            for span in spans[::-step]
            for item in transcript.turn(span).items[::step]
        )
        return page_of(islice(rows, offset, None), offset, limit)


async def set_name(connection: Connection, request: requests.ThreadNameSet) -> Empty:
    if not (name := " ".join(request.name.split())):
        raise ProtocolError("a thread's name cannot be empty")
    if name == "last":
        raise ProtocolError("`last` stands for a folder's latest thread, so choose another name")
    if loaded := connection.threads.loaded.get(request.thread_id):
        await loaded.call(replace(request, name=name))
    else:
        connection.store.append(request.thread_id, NameRecord(name))
    connection.server.broadcast(notifications.ThreadNameUpdated(request.thread_id, name))
    return Empty()


async def archive(connection: Connection, request: requests.ThreadArchive) -> Empty:
    if _unstored(connection, request.thread_id):
        raise TriodeError(f"thread {request.thread_id} has stored nothing to archive")
    async with connection.threads.unloaded(request.thread_id):
        connection.store.move(request.thread_id, archived=True)
    connection.server.broadcast(notifications.ThreadArchived(request.thread_id))
    return Empty()


async def unarchive(connection: Connection, request: requests.ThreadUnarchive) -> ThreadResult:
    if request.thread_id not in connection.threads.loaded:  # A loaded one is not archived.
        async with connection.threads.unloaded(request.thread_id):
            connection.store.move(request.thread_id, archived=False)
    connection.server.broadcast(notifications.ThreadUnarchived(request.thread_id))
    return await read(connection, requests.ThreadRead(request.thread_id))


async def delete(connection: Connection, request: requests.ThreadDelete) -> requests.Deleted:
    from triode.actors.server.deletion import delete_agent_worktrees, delete_thread

    threads, path = connection.threads, connection.store.path(request.thread_id)
    is_here = request.thread_id in (*threads.loaded, *threads.behind(connection.caller))
    async with threads.unloaded(request.thread_id):
        threads.services.unsaved.discard(request.thread_id)
        remove = delete_agent_worktrees if is_here and not path.exists() else delete_thread
        kept = await remove(connection.store, request.thread_id, connection.settings)
    await trio.to_thread.run_sync(erase_labels, connection.caller.home, request.thread_id)
    connection.server.broadcast(notifications.ThreadDeleted(request.thread_id))
    return requests.Deleted(kept)


async def unsubscribe(
    connection: Connection, request: requests.ThreadUnsubscribe
) -> requests.Unsubscribed:
    loaded = connection.threads.loaded.get(request.thread_id)
    if loaded is None:
        return requests.Unsubscribed("notLoaded")
    if connection not in loaded.subscribers:
        return requests.Unsubscribed("notSubscribed")
    loaded.unsubscribe(connection)
    await loaded.unload_if_unused(ends_jobs=True)
    return requests.Unsubscribed("unsubscribed")


async def read_usage(connection: Connection, request: requests.UsageRead) -> requests.UsageReport:
    store, since = connection.store, time.time() - request.days * 86400

    def build_report() -> requests.UsageReport:
        if request.thread_id:
            paths = [str(store.find(request.thread_id))]
        else:
            paths = [entry.path for entry in store.entries() if entry.stat().st_mtime >= since]
        rows: list[requests.UsageRow] = []
        costly: list[requests.CostlyResult] = []
        for path in paths:
            with suppress(TriodeError, FileNotFoundError), store.reading(path) as transcript:
                rows += views.usage_by_day(transcript, 0 if request.thread_id else since)
                costly += views.costly_results(transcript, _COSTLY_RESULTS)
        rows.sort(key=lambda row: (row.day, row.thread_id))
        return requests.UsageReport(tuple(rows), tuple(views.most_costly(costly, _COSTLY_RESULTS)))

    return await trio.to_thread.run_sync(build_report, abandon_on_cancel=True)


async def undo_redo_or_revert(
    connection: Connection,
    request: requests.ThreadUndo | requests.ThreadRedo | requests.ThreadRevert,
) -> Any:
    # The thread's own folder may be another project by now, which took its name.
    cwd = str(connection.caller.cwd / (request.options.cwd or ""))
    request = replace(request, options=replace(request.options, cwd=cwd))
    async with connection.threads.borrow(request.thread_id, connection.caller) as loaded:
        return await loaded.call(request)


def _with_section_as_ids(query: requests.ThreadList, labels: Labels) -> requests.ThreadList:
    if query.section_id is UNSET:
        return query
    if query.section_id is None:
        return replace(query, excluded_thread_ids=(*query.excluded_thread_ids, *labels.placed))
    only = query.included_thread_ids
    members = (each for each in labels.members(query.section_id) if only is None or each in only)
    return replace(query, included_thread_ids=tuple(members))


def _former_paths(request: requests.ThreadList, home: Path) -> list[str]:
    """Undo knows a folder by its identity, and so under any name."""
    from triode.actors.undo.store import UndoStore

    store = UndoStore(home)
    return [str(path) for cwd in request.folders for path in store.former_paths(Path(cwd))]


def _up_to_project_root(settings: Settings) -> Iterable[str]:
    return map(str, project_span(settings.caller.cwd, settings.config, settings.caller.user_home))


def _unstored(connection: Connection, thread_id: str) -> Thread | None:
    loaded = connection.threads.loaded.get(thread_id)
    return loaded.describe() if loaded and not loaded.is_stored else None


def _active_turn(connection: Connection, thread_id: str) -> str | None:
    loaded = connection.threads.loaded.get(thread_id)
    return loaded.active_turn if loaded else None


def _with_status(connection: Connection, thread: Thread) -> Thread:
    loaded = connection.threads.loaded.get(thread.id)
    return replace(thread, status=loaded.status) if loaded else thread


def _with_items_view(turn: Turn, request: requests.ThreadTurnsList) -> Turn:
    if request.items_view == "full":
        return turn
    prompts = [item for item in turn.items if isinstance(item, UserMessage)]
    answers = [item for item in turn.items if isinstance(item, AgentMessage)]
    items = (*prompts[:1], *answers[-1:]) if request.items_view == "summary" else ()
    return replace(turn, items=items, items_view=request.items_view)


HANDLERS: Handlers = {
    requests.ThreadList: list_stored,
    requests.ThreadLoadedList: list_loaded,
    requests.ThreadRead: read,
    ThreadExport: export,
    requests.ThreadTurnsList: list_turns,
    requests.ThreadItemsList: list_items,
    requests.ThreadNameSet: set_name,
    requests.ThreadArchive: archive,
    requests.ThreadUnarchive: unarchive,
    requests.ThreadDelete: delete,
    requests.ThreadUnsubscribe: unsubscribe,
    requests.UsageRead: read_usage,
    requests.ThreadUndo: undo_redo_or_revert,
    requests.ThreadRedo: undo_redo_or_revert,
    requests.ThreadRevert: undo_redo_or_revert,
}

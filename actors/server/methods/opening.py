"""Requests that start, resume and fork threads."""

import time
from typing import Any

import trio
from msgspec.structs import asdict, replace

from triode.actors.server.connection import Connection, Handlers, ResultWithFollowUp
from triode.actors.server.threads import LoadedThread
from triode.actors.system.clock import new_id
from triode.actors.turn_controller import Attach
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.notifications import ThreadStarted, ThreadWarning
from triode.pipeline.protocol.overrides import overrides_of, with_overrides
from triode.pipeline.protocol.requests import ThreadOpened
from triode.pipeline.protocol.settings import profile_of
from triode.pipeline.protocol.threads import Source, Turn
from triode.pipeline.transcript.records import (
    FORMAT,
    DroppedInputRecord,
    HeaderRecord,
    NameRecord,
    QueueOrderRecord,
    Record,
)
from triode.pipeline.transcript.state import ThreadState
from triode.version import __version__

_SOURCES: dict[str, Source] = {
    "triode-exec": "exec",
    "codex_exec": "exec",
    "triode-terminal": "cli",
    "codex-tui": "cli",
}


async def start(connection: Connection, request: requests.ThreadStart) -> ResultWithFollowUp:
    caller = with_overrides(connection.caller, overrides_of(request), request.cwd)
    header = replace(
        _header(connection, str(caller.cwd)),
        dynamic_tools=request.dynamic_tools,
        follows_clear=request.session_start_source == "clear",
    )
    loaded = connection.threads.create(ThreadState(header), caller, request.ephemeral)
    return await _attach(connection, loaded, request, with_turns=False)


async def resume(connection: Connection, request: requests.ThreadResume) -> ResultWithFollowUp:
    caller = with_overrides(connection.caller, overrides_of(request), None)
    cwd, notice = await _folder_for(connection, request, caller)
    request = replace(request, cwd=cwd)
    loaded = await connection.threads.load(request.thread_id, caller, request.cwd)
    return await _attach(connection, loaded, request, not request.exclude_turns, notice)


async def fork(connection: Connection, request: requests.ThreadFork) -> ResultWithFollowUp:
    store, threads = connection.store, connection.threads
    caller = with_overrides(connection.caller, overrides_of(request), None)
    cwd, notice = await _folder_for(connection, request, caller)
    request = replace(request, cwd=cwd)
    with store.reading(store.find(request.thread_id)) as source:
        parent, last = source.header(), request.last_turn_id
        end = source.span_of(last).end if last else len(source.data)
        if request.before_turn_id:
            if last:
                raise TriodeError("give lastTurnId or beforeTurnId, but not both")
            end = source.span_of(request.before_turn_id).start
        header = replace(
            _header(connection, parent.cwd),
            forked_from=parent.id,
            dynamic_tools=parent.dynamic_tools,
        )
        # The name stays with the original, so that it still finds one thread.
        # So does the queue, or its messages would be sent twice.
        added: list[Record] = [NameRecord(None), QueueOrderRecord(())]
        if end < len(source.data) and (grants := source.state(parent).grants):
            added.append(grants)  # Some may have been revoked since.
        if end < len(source.data):
            # These are steers that began the next turn, which the fork does not have.
            added += (DroppedInputRecord(m.id) for m in source.state(parent, end).unshown_input())
        if request.ephemeral:
            state = source.state(header, end)
            for record in added:
                state.apply(record)
            cwd = request.cwd or (state.settings.cwd if state.settings else parent.cwd)
            loaded = threads.create(state, with_overrides(caller, {}, cwd), ephemeral=True)
        else:
            await trio.to_thread.run_sync(store.copy, source, end, header, added)
    try:
        if not request.ephemeral:
            loaded = await threads.load(header.id, caller, request.cwd)
        return await _attach(connection, loaded, request, not request.exclude_turns, notice)
    except Exception:  # Nobody has been told of the copy.
        if header.id not in threads.loaded:
            store.path(header.id).unlink(missing_ok=True)
        raise


async def _folder_for(
    connection: Connection, request: requests.ThreadResume | requests.ThreadFork, caller: Caller
) -> tuple[str | None, str | None]:
    """The folder to go on in, if not the thread's own, and what to tell the user of it."""
    if request.cwd is not None or not connection.store.run_file(request.thread_id).exists():
        return request.cwd, None
    from triode.actors.batch.reopening import reopen

    return await reopen(request.thread_id, caller)


def _header(connection: Connection, cwd: str) -> HeaderRecord:
    assert connection.initialize_request
    source = _SOURCES.get(connection.initialize_request.client_info.name, "appServer")
    return HeaderRecord(FORMAT, new_id(), time.time(), cwd, source, __version__)


async def _attach(
    connection: Connection,
    loaded: LoadedThread,
    request: requests.ThreadOpening[Any],
    with_turns: bool,
    notice: str | None = None,
) -> ResultWithFollowUp:
    """Subscribes the client to the thread, and describes the thread to it.

    No task runs between reading the turns and subscribing, so no event is missed or sent twice.
    """
    cwd = None if request.cwd is None else str(connection.caller.cwd / request.cwd)
    was_subscribed = connection in loaded.subscribers
    try:
        turns = _turns(connection, loaded) if with_turns else ()
        page = None
        if isinstance(request, requests.ThreadResume) and (first := request.initial_turns_page):
            from triode.actors.server.methods.threads import turns_page

            page = turns_page(connection, requests.ThreadTurnsList(loaded.id, **asdict(first)))
        loaded.subscribe(connection, knows_turn=bool(turns))
        settings = await loaded.call(Attach(overrides_of(request), cwd), connection)
        if connection.is_closed:
            raise TriodeError("the connection is closed")
    except Exception:
        if was_subscribed:
            loaded.release(connection, with_missed=False)
        else:
            loaded.unsubscribe(connection)
            await loaded.unload_if_unused()
        raise
    thread = replace(
        loaded.describe(),
        cwd=settings.cwd,
        model=settings.model,
        model_provider=settings.model_provider,
    )

    def send_held_events() -> None:
        if not isinstance(request, requests.ThreadResume):
            connection.server.broadcast(ThreadStarted(thread))
        if notice:
            connection.deliver(ThreadWarning(loaded.id, notice))
        loaded.release(connection)

    opened = ThreadOpened(
        **asdict(settings),
        thread=replace(thread, turns=turns),
        active_permission_profile=profile_of(settings.sandbox),
        initial_turns_page=page,
    )
    return ResultWithFollowUp(opened, send_held_events)


def _turns(connection: Connection, loaded: LoadedThread) -> tuple[Turn, ...]:
    if not loaded.is_stored:
        return ()
    with connection.store.reading(connection.store.find(loaded.id)) as transcript:
        return transcript.turns(loaded.active_turn)


HANDLERS: Handlers = {
    requests.ThreadStart: start,
    requests.ThreadResume: resume,
    requests.ThreadFork: fork,
}

"""Opening a connection, and starting, resuming and forking threads."""

import os
import sys
import time
from typing import Any

import trio
from msgspec.structs import asdict, replace

from triode.actors.server.connection import Connection, Followed
from triode.actors.server.methods import handles
from triode.actors.server.threads import LoadedThread
from triode.actors.system.clock import new_id
from triode.actors.system.installation import running_build
from triode.actors.turn_controller import Attach
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import handshake, requests
from triode.pipeline.protocol.base import Empty, ProtocolError
from triode.pipeline.protocol.handshake import ClientInfo, Initialize, Initialized, caller_from
from triode.pipeline.protocol.notifications import ThreadStarted
from triode.pipeline.protocol.overrides import overrides_of, with_overrides
from triode.pipeline.protocol.requests import ThreadOpened
from triode.pipeline.protocol.settings import profile_of
from triode.pipeline.protocol.threads import Source, Turn
from triode.pipeline.transcript.records import FORMAT, Header
from triode.pipeline.transcript.state import ThreadState
from triode.version import __version__

# MERGED actors/server/methods/opening: Opening a connection, and starting, resuming and forking threads.
_SOURCES: dict[str, Source] = {
    "triode-exec": "exec",
    "codex_exec": "exec",
    "triode-terminal": "cli",
    "codex-tui": "cli",
}


@handles(Initialize)
async def initialize(connection: Connection, request: Initialize) -> Initialized:
    if connection.hello:
        raise ProtocolError("Already initialized")
    if request.caller:
        caller = caller_from(request.caller, connection.caller)
        if not caller.cwd.is_dir():
            raise ProtocolError(
                f"the server has no folder {caller.cwd}; name one of its folders with -C"
            )
        connection.caller = caller
    connection.hello = request
    connection.muted = frozenset(request.capabilities.opt_out_notification_methods)
    return Initialized(
        user_agent=f"triode/{__version__}",
        server_info=ClientInfo("triode", __version__),
        codex_home=str(connection.caller.home),
        platform_family="unix",
        platform_os="macos" if sys.platform == "darwin" else sys.platform,
        build=running_build(),
    )


@handles(requests.ThreadStart)
async def start(connection: Connection, request: requests.ThreadStart) -> Followed:
    caller = with_overrides(connection.caller, overrides_of(request), request.cwd)
    header = replace(_header(connection, str(caller.cwd)), dynamic_tools=request.dynamic_tools)
    loaded = connection.threads.create(ThreadState(header), caller, request.ephemeral)
    return await _attach(connection, loaded, request, with_turns=False)


@handles(requests.ThreadResume)
async def resume(connection: Connection, request: requests.ThreadResume) -> Followed:
    caller = with_overrides(connection.caller, overrides_of(request), None)
    loaded = await connection.threads.load(request.thread_id, caller, request.cwd)
    return await _attach(connection, loaded, request, not request.exclude_turns)


@handles(requests.ThreadFork)
async def fork(connection: Connection, request: requests.ThreadFork) -> Followed:
    store, threads = connection.store, connection.threads
    caller = with_overrides(connection.caller, overrides_of(request), None)
    with store.reading(store.find(request.thread_id)) as source:
        parent, last = source.header(), request.last_turn_id
        end = source.span_of(last).end if last else len(source.data)
        header = replace(
            _header(connection, parent.cwd),
            forked_from=parent.id,
            dynamic_tools=parent.dynamic_tools,
        )
        if request.ephemeral:
            state = source.state(header, end)
            cwd = request.cwd or (state.configured.cwd if state.configured else parent.cwd)
            loaded = threads.create(state, with_overrides(caller, {}, cwd), ephemeral=True)
        else:
            await trio.to_thread.run_sync(store.copy, source, end, header)
            loaded = await threads.load(header.id, caller, request.cwd)
    return await _attach(connection, loaded, request, not request.exclude_turns)


def _header(connection: Connection, cwd: str) -> Header:
    assert connection.hello
    source = _SOURCES.get(connection.hello.client_info.name, "appServer")
    return Header(FORMAT, new_id(), time.time(), cwd, source, __version__)


async def _attach(
    connection: Connection,
    loaded: LoadedThread,
    request: requests.ThreadOpening[Any],
    with_turns: bool,
) -> Followed:
    """The turns are read in the instant of subscribing, so no event is missed or doubled."""
    cwd = None if request.cwd is None else str(connection.caller.cwd / request.cwd)
    try:
        turns = _turns(connection, loaded) if with_turns else ()
        loaded.subscribe(connection, knows_turn=bool(turns))
        settings = await loaded.call(Attach(overrides_of(request), cwd), connection)
        if connection.gone:
            raise TriodeError("the connection is closed")
    except TriodeError:
        loaded.unsubscribe(connection)
        if not loaded.in_use:
            await connection.threads.unload(loaded.id)
        raise
    thread = replace(
        loaded.describe(),
        cwd=settings.cwd,
        model=settings.model,
        model_provider=settings.model_provider,
    )

    def catch_up() -> None:
        if not isinstance(request, requests.ThreadResume):
            connection.server.broadcast(ThreadStarted(thread))
        loaded.release(connection)

    opened = ThreadOpened(
        **asdict(settings),
        thread=replace(thread, turns=turns),
        active_permission_profile=profile_of(settings.sandbox),
    )
    return Followed(opened, catch_up)


def _turns(connection: Connection, loaded: LoadedThread) -> tuple[Turn, ...]:
    if not loaded.is_stored:
        return ()
    with connection.store.reading(connection.store.find(loaded.id)) as transcript:
        return transcript.turns(loaded.active_turn)


# MERGED actors/server/methods/lifetime: The end of a connection, and the state and the end of the server.
@handles(handshake.ConnectionClose)
async def close(connection: Connection, _: handshake.ConnectionClose) -> Empty:
    async def leave(loaded: LoadedThread) -> None:
        await connection.end_own_work(loaded)
        if not loaded.in_use:  # At once, so that another process can take the thread.
            await connection.threads.unload(loaded.id)

    async with trio.open_nursery() as leaving:
        for loaded in connection.let_go():
            leaving.start_soon(leave, loaded)
    return Empty()


@handles(handshake.ServerStatusRead)
async def status(connection: Connection, _: handshake.ServerStatusRead) -> handshake.ServerStatus:
    loaded = connection.threads.loaded.values()
    busy = tuple(thread.id for thread in loaded if thread.busy)
    clients = sum(not other.gone for other in connection.server.connections) - 1
    return handshake.ServerStatus(os.getpid(), __version__, clients, len(loaded), busy)


@handles(handshake.ServerStop)
async def stop(connection: Connection, _: handshake.ServerStop) -> Followed:
    return Followed(Empty(), connection.server.stopping.set)

"""Opening a connection, and starting, resuming and forking threads."""

import sys
import time
from typing import Any

import trio
from msgspec.structs import asdict, replace

from triode import __version__
from triode.actors.ids import new_id
from triode.actors.installation import running_build
from triode.actors.server.connection import Connection, Followed
from triode.actors.server.loaded_thread import LoadedThread
from triode.actors.server.methods import handles
from triode.actors.turn_controller import Attach
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.base import ProtocolError
from triode.pipeline.protocol.handshake import ClientInfo, Initialize, Initialized, launch_for
from triode.pipeline.protocol.notifications import ThreadStarted
from triode.pipeline.protocol.overrides import overrides_of, relaunched
from triode.pipeline.protocol.requests import ThreadOpened
from triode.pipeline.protocol.thread_settings import profile_of
from triode.pipeline.protocol.threads import Source, Turn
from triode.pipeline.transcript.records import FORMAT, Header
from triode.pipeline.transcript.state import ThreadState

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
        launch = launch_for(request.caller, connection.launch)
        if not launch.cwd.is_dir():
            raise ProtocolError(
                f"the server has no folder {launch.cwd}; name one of its folders with -C"
            )
        connection.launch = launch
    connection.hello = request
    connection.muted = frozenset(request.capabilities.opt_out_notification_methods)
    return Initialized(
        user_agent=f"triode/{__version__}",
        server_info=ClientInfo("triode", __version__),
        codex_home=str(connection.launch.home),
        platform_family="unix",
        platform_os="macos" if sys.platform == "darwin" else sys.platform,
        build=running_build(),
    )


@handles(requests.ThreadStart)
async def start(connection: Connection, request: requests.ThreadStart) -> Followed:
    launch = relaunched(connection.launch, overrides_of(request), request.cwd)
    header = replace(_header(connection, str(launch.cwd)), dynamic_tools=request.dynamic_tools)
    loaded = connection.threads.create(ThreadState(header), launch, request.ephemeral)
    return await _attach(connection, loaded, request, with_turns=False)


@handles(requests.ThreadResume)
async def resume(connection: Connection, request: requests.ThreadResume) -> Followed:
    launch = relaunched(connection.launch, overrides_of(request), None)
    loaded = await connection.threads.load(request.thread_id, launch, request.cwd)
    return await _attach(connection, loaded, request, not request.exclude_turns)


@handles(requests.ThreadFork)
async def fork(connection: Connection, request: requests.ThreadFork) -> Followed:
    store, threads = connection.store, connection.threads
    launch = relaunched(connection.launch, overrides_of(request), None)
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
            loaded = threads.create(state, relaunched(launch, {}, cwd), ephemeral=True)
        else:
            await trio.to_thread.run_sync(store.copy, source, end, header)
            loaded = await threads.load(header.id, launch, request.cwd)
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
    cwd = None if request.cwd is None else str(connection.launch.cwd / request.cwd)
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

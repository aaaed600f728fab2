"""Requests that open and close a connection, and that inspect and stop the server."""

import os
import sys

import trio

from triode.actors.server.connection import Connection, Handlers, ResultWithFollowUp
from triode.actors.server.threads import LoadedThread
from triode.actors.system.clock import new_id
from triode.actors.system.files import checked_path, open_private
from triode.actors.system.installation import running_build
from triode.pipeline.json_text import encode_json
from triode.pipeline.protocol import handshake
from triode.pipeline.protocol.base import Empty, ProtocolError
from triode.pipeline.protocol.handshake import ClientInfo, Initialize, Initialized, caller_from
from triode.version import __version__


async def initialize(connection: Connection, request: Initialize) -> Initialized:
    if connection.initialize_request:
        raise ProtocolError("Already initialized")
    if request.caller:
        caller = caller_from(request.caller, connection.caller)
        if not caller.cwd.is_dir():
            raise ProtocolError(
                f"the server has no folder {caller.cwd}; name one of its folders with -C"
            )
        connection.caller, connection.client_id = caller, new_id()
    connection.initialize_request = request
    connection.muted = frozenset(request.capabilities.opt_out_notification_methods)
    return Initialized(
        user_agent=f"triode/{__version__}",
        server_info=ClientInfo("triode", __version__),
        codex_home=str(connection.caller.home),
        platform_family="unix",
        platform_os="macos" if sys.platform == "darwin" else sys.platform,
        build=running_build(),
    )


async def close(connection: Connection, _: handshake.ConnectionClose) -> Empty:
    async def leave(loaded: LoadedThread) -> None:
        await connection.end_own_work(loaded)
        await loaded.unload_if_unused()  # Now, so that another process can take it.

    async with trio.open_nursery() as leaving:
        for loaded in connection.close():
            leaving.start_soon(leave, loaded)
    return Empty()


async def status(connection: Connection, _: handshake.ServerStatusRead) -> handshake.ServerStatus:
    loaded = connection.threads.loaded.values()
    # A thread with unwritten records counts, so that nothing replaces this server meanwhile.
    behind = connection.threads.behind(connection.caller)
    busy = tuple(dict.fromkeys([*(thread.id for thread in loaded if thread.busy), *behind]))
    clients = sum(not other.is_closed for other in connection.server.connections) - 1
    return handshake.ServerStatus(os.getpid(), __version__, clients, len(loaded), busy)


async def save_feedback(
    connection: Connection, request: handshake.FeedbackSave
) -> handshake.FeedbackSaved:
    from zipfile import ZIP_DEFLATED, ZipFile

    caller, store = connection.caller, connection.store
    target = caller.cwd / checked_path(request.save_path)
    logs = [caller.home / "log" / "triode.log"]
    logs += (caller.cwd / checked_path(name) for name in request.extra_log_files)
    if thread_id := request.thread_id:
        logs += (store.path(thread_id, archived) for archived in (False, True))

    def write() -> None:
        with open_private(target, "xb") as file, ZipFile(file, "w", ZIP_DEFLATED) as archive:
            archive.writestr(
                "feedback.json", encode_json({"version": __version__, "report": request})
            )
            for log in filter(os.path.isfile, logs if request.include_logs else ()):
                archive.write(log, log.name)

    await trio.to_thread.run_sync(write)
    return handshake.FeedbackSaved(str(target), thread_id or "")


async def stop(connection: Connection, _: handshake.ServerStop) -> ResultWithFollowUp:
    return ResultWithFollowUp(Empty(), connection.server.stopping.set)


HANDLERS: Handlers = {
    Initialize: initialize,
    handshake.ConnectionClose: close,
    handshake.ServerStatusRead: status,
    handshake.ServerStop: stop,
    handshake.FeedbackSave: save_feedback,
}

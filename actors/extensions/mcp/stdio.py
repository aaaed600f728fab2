"""The SDK's message streams over the pipes of a process that the keeper owns."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import trio
from mcp.shared.message import SessionMessage
from mcp.types import PARSE_ERROR, ErrorData, JSONRPCError, jsonrpc_message_adapter
from msgspec.structs import asdict

from triode.actors.extensions.outside import Outsider
from triode.actors.lines import Lines
from triode.pipeline.protocol import jsonrpc

_AFTER_EXIT = 0.2  # For its last words, if something that it started holds the pipe open.
_GONE = (trio.BrokenResourceError, anyio.BrokenResourceError, anyio.ClosedResourceError)
_MAX_UNREAD = 10_000  # A server that keeps asking, and reads none of the answers, is dropped.


@asynccontextmanager
async def stdio_streams(program: Outsider, on_end: Callable[[], None]) -> AsyncIterator[Any]:
    lines = Lines(program.stdout, program.stdin)
    to_client, incoming = anyio.create_memory_object_stream[SessionMessage]()
    # Unbounded, so that cancelling a call never waits for a server that has stopped reading.
    outgoing, from_client = anyio.create_memory_object_stream[SessionMessage](math.inf)
    reading = trio.CancelScope()

    async def read() -> None:
        with reading, to_client, suppress(*_GONE):
            while batch := await lines.receive():
                for message in filter(None, map(_message, batch)):
                    await to_client.send(message)
                if outgoing.statistics().current_buffer_used > _MAX_UNREAD:
                    break
        on_end()

    async def write() -> None:
        with from_client, suppress(*_GONE):
            async for each in from_client:
                line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                await lines.send([line.encode()])

    async def outlast() -> None:
        await program.exited.wait()
        reading.deadline = trio.current_time() + _AFTER_EXIT

    with incoming, outgoing:
        async with trio.open_nursery() as nursery:
            for task in (read, write, outlast):
                nursery.start_soon(task)
            yield incoming, outgoing
            nursery.cancel_scope.cancel()


def _message(line: bytes) -> SessionMessage | None:
    """Many servers print banners and logs here too, which are passed over."""
    try:
        parsed = jsonrpc.parse(line.decode(errors="replace").encode())
    except jsonrpc.Unreadable as error:
        return _unreadable(error.id, str(error))
    given = {name: value for name, value in asdict(parsed).items() if value is not None}
    with suppress(ValueError):
        return SessionMessage(jsonrpc_message_adapter.validate_python({"jsonrpc": "2.0", **given}))
    return _unreadable(parsed.id, "not JSON-RPC") if parsed.method is None else None


def _unreadable(request: jsonrpc.Id | None, why: str) -> SessionMessage | None:
    """The request fails now, not when its time is up."""
    if request is None:
        return None
    error = ErrorData(code=PARSE_ERROR, message=f"the server's reply is unreadable: {why}")
    return SessionMessage(JSONRPCError(jsonrpc="2.0", id=request, error=error))

"""Runs batch tasks in a worker process, and defines the messages to and from it.

The batch sends a handshake with its version and options, and the worker answers with its settings.
The batch then sends a request for each run. The worker replies to each with what it spends, as it
goes, and at last with the result. Closing the connection stops the worker's runs.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, suppress

import msgspec
import trio
from msgspec import Struct

from triode.actors.server.client import PendingRequests
from triode.pipeline.batch.runs import (
    BatchOptions,
    Deferred,
    FinishedRun,
    Notice,
    Run,
    RunResult,
    Spent,
)
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.base import Transport
from triode.ui.batch.phases import LocalWorker
from triode.ui.batch.worker import ByVariant, Report, Worker, WorkerPool
from triode.version import __version__

_Update = Spent | Notice | FinishedRun | Deferred
_LOST = Deferred("lost", "its worker was lost")


class _Handshake(Struct, frozen=True):
    version: str
    options: msgspec.Raw  # Decoded only once the versions are known to match.


class _RunRequest(Struct, frozen=True):
    id: int
    run: Run


class _RunReply(Struct, frozen=True):
    id: int
    update: _Update


class _MessageStream:
    """Sends and receives one JSON message at a time over a transport."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._unread: Iterator[bytes] = iter(())
        self._sending = trio.Lock()

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if (message := next(self._unread, None)) is None:
            self._unread = iter(await self._transport.receive())
            if (message := next(self._unread, None)) is None:
                raise StopAsyncIteration
        return message

    async def send(self, message: object) -> None:
        """Ignores a closed connection, which the task that reads from it will notice."""
        async with self._sending:
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                await self._transport.send([msgspec.json.encode(message)])


class _RemoteWorker:
    """The batch's end of the connection. Runs in progress when it closes are deferred as lost."""

    def __init__(self, messages: _MessageStream) -> None:
        self._messages = messages
        self._running = PendingRequests[_Update]()

    async def run(self, run: Run, report: Report) -> RunResult:
        with self._running.open() as (id, updates):
            await self._messages.send(_RunRequest(id, run))
            while isinstance(update := await updates.receive(), Spent | Notice):
                await report(update)
            return update

    async def listen(self) -> None:
        with suppress(msgspec.DecodeError):  # The worker died in the middle of a message.
            async for message in self._messages:
                reply = msgspec.json.decode(message, type=_RunReply)
                is_last = not isinstance(reply.update, Spent | Notice)
                self._running.deliver(reply.id, reply.update, is_last)
        self._running.deliver_to_all(_LOST)


async def attach_worker(
    pool: WorkerPool, options: BatchOptions, machine: str, transport: Transport
) -> None:
    """Keeps the worker at the other end in the pool until the connection closes."""
    messages = _MessageStream(transport)
    await messages.send(_Handshake(__version__, msgspec.Raw(msgspec.json.encode(options))))
    if greeting := await anext(messages, None):
        conditions = msgspec.json.decode(greeting, type=ByVariant)
        with pool.registered(worker := _RemoteWorker(messages), machine, conditions):
            await worker.listen()


async def serve_batch(
    transport: Transport,
    open_worker: Callable[[BatchOptions], AbstractAsyncContextManager[LocalWorker]],
) -> None:
    """The worker's end of the connection: does the runs that the batch requests."""
    messages = _MessageStream(transport)
    if (first := await anext(messages, None)) is None:
        return
    if (handshake := msgspec.json.decode(first, type=_Handshake)).version != __version__:
        raise TriodeError(f"it has triode {__version__}, and the batch has {handshake.version}")

    async def execute(worker: Worker, request: _RunRequest) -> None:
        async def send_update(update: _Update) -> None:
            await messages.send(_RunReply(request.id, update))

        await send_update(await worker.run(request.run, send_update))

    options = msgspec.json.decode(handshake.options, type=BatchOptions)
    async with open_worker(options) as worker, trio.open_nursery() as runs:
        await messages.send(
            {name: worker.conditions_for(own) for name, own in options.variants.items()}
        )
        with suppress(msgspec.DecodeError):  # The batch stopped in the middle of a request.
            async for message in messages:
                runs.start_soon(execute, worker, msgspec.json.decode(message, type=_RunRequest))
        runs.cancel_scope.cancel()

"""A workshop in another process, and both ends of the talk with it.

The batch sends its terms and then orders. The worker says that it is ready, and then sends news.
Closing the connection stops the worker's runs.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, suppress

import msgspec
import trio
from msgspec import Struct

from triode.actors.server.client import PendingRequests
from triode.pipeline.batch.runs import BatchOptions, Deferred, Ending, FinishedRun, Run, Spent
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.base import Transport
from triode.ui.batch.worker import Spend, Worker, WorkerPool
from triode.version import __version__

_Said = Spent | FinishedRun | Deferred
_LOST = Deferred("lost", "its worker was lost")


class _Hello(Struct, frozen=True):
    version: str
    terms: msgspec.Raw  # Not read by another version.


class _Order(Struct, frozen=True):
    number: int
    run: Run


class _News(Struct, frozen=True):
    number: int
    said: _Said


class _Messages:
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
        """If the other end is gone, the reader finds that out."""
        async with self._sending:
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                await self._transport.send([msgspec.json.encode(message)])


class _RemoteWorker:
    def __init__(self, messages: _Messages) -> None:
        self._messages = messages
        self._running = PendingRequests[_Said]()

    async def run(self, run: Run, spend: Spend) -> Ending:
        with self._running.open() as (number, news):
            await self._messages.send(_Order(number, run))
            while isinstance(said := await news.receive(), Spent):
                await spend(said)
            return said

    async def listen(self) -> None:
        with suppress(msgspec.DecodeError):  # It died in the middle of a message.
            async for message in self._messages:
                news = msgspec.json.decode(message, type=_News)
                is_last = not isinstance(news.said, Spent)
                self._running.deliver(news.number, news.said, is_last)
        self._running.deliver_to_all(_LOST)


async def attach_worker(crews: WorkerPool, terms: BatchOptions, transport: Transport) -> None:
    """Lets the worker at the other end take runs, for as long as it is there."""
    messages = _Messages(transport)
    await messages.send(_Hello(__version__, msgspec.Raw(msgspec.json.encode(terms))))
    if await anext(messages, None):
        with crews.including(crew := _RemoteWorker(messages)):
            await crew.listen()


async def work_for(
    transport: Transport, open_crew: Callable[[BatchOptions], AbstractAsyncContextManager[Worker]]
) -> None:
    messages = _Messages(transport)
    if (first := await anext(messages, None)) is None:
        return
    if (hello := msgspec.json.decode(first, type=_Hello)).version != __version__:
        raise TriodeError(f"it has triode {__version__}, and the batch has {hello.version}")

    async def carry_out(crew: Worker, order: _Order) -> None:
        async def tell(said: _Said) -> None:
            await messages.send(_News(order.number, said))

        await tell(await crew.run(order.run, tell))

    terms = msgspec.json.decode(hello.terms, type=BatchOptions)
    async with open_crew(terms) as crew, trio.open_nursery() as runs:
        await messages.send("ready")
        with suppress(msgspec.DecodeError):  # The batch stopped in the middle of an order.
            async for message in messages:
                runs.start_soon(carry_out, crew, msgspec.json.decode(message, type=_Order))
        runs.cancel_scope.cancel()

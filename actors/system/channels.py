"""Passing messages between tasks: batches, replies, and matching replies with requests."""

import itertools
import math
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import outcome
import trio
from msgspec import Struct

from triode.pipeline.errors import TriodeError, explained, first_cause
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.questions import ServerRequest

Message = TypeVar("Message")
Value = TypeVar("Value")


class batches(Generic[Message]):
    """Iterates over a channel in lists of all the messages that have arrived, at least one each.

    Switching tasks costs far more than handling a message, so a busy reader takes many at once.
    """

    def __init__(self, channel: trio.MemoryReceiveChannel[Message]) -> None:
        self._channel = channel

    def __aiter__(self) -> "batches[Message]":
        return self

    async def __anext__(self) -> list[Message]:
        batch = [await anext(self._channel)]
        waiting = self._channel.statistics().current_buffer_used
        return batch + [self._channel.receive_nowait() for _ in range(waiting)]


class Abandoned(TriodeError):
    """The task that was to answer a request was cancelled."""


class Reply(Generic[Value]):
    """The slot in which one request gets its answer, which is a value or an error.

    The requester creates it and sends it along with the request. Only the first answer counts.
    Answering never waits, so a requester that was cancelled holds up nobody.
    """

    def __init__(self, on_answer: Callable[[outcome.Maybe[Value]], None] | None = None) -> None:
        # Called at once, so that a response can leave before the events that follow it.
        self._on_answer = on_answer
        self._answer: outcome.Maybe[Value] | None = None
        self._answered = trio.Event()

    @property
    def answered(self) -> bool:
        return self._answered.is_set()

    def send(self, value: Value) -> None:
        self.resolve(outcome.Value(value))

    def fail(self, error: TriodeError) -> None:
        self.resolve(outcome.Error(error))

    @contextmanager
    def catching(self) -> Iterator[None]:
        """An exception or a cancellation in the block becomes the answer, so none is missing."""
        try:
            yield
        except Exception as error:
            self.fail(explained(error))
        except BaseException:
            self.fail(Abandoned("the thread or the server closed before it could answer"))
            raise

    async def wait(self) -> Value:
        await self._answered.wait()
        assert self._answer is not None
        return self._answer.unwrap()

    def resolve(self, answer: outcome.Maybe[Value]) -> None:
        if not self.answered:
            self._answer = answer
            self._answered.set()
            if self._on_answer:
                self._on_answer(answer)


class Question(Struct, frozen=True):
    """A request from a session to its clients, which travels in order with the notifications.

    A client answers with `reply.send`. `QuestionResolved` names the id once no answer is needed.
    """

    id: int
    request: ServerRequest[Any]
    reply: Reply[Any]


Event = Notification | Question


class PendingRequests(Generic[Message]):
    """The requests that were sent over one connection and still wait for a reply, by id.

    The task that reads the connection hands each reply to `deliver`. A reply with an unknown id is
    ignored, since its requester may have been cancelled in the meantime.
    """

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._receivers: dict[Hashable, Callable[[Message], None]] = {}

    def __len__(self) -> int:
        return len(self._receivers)

    @contextmanager
    def open(self) -> Iterator[tuple[int, trio.MemoryReceiveChannel[Message]]]:
        """Yields an id for a new request, and the channel on which its replies arrive."""
        id = next(self._ids)
        to_requester, replies = trio.open_memory_channel[Message](math.inf)
        self.add(id, to_requester.send_nowait)
        try:
            yield id, replies
        finally:
            self.discard(id)

    def add(self, id: Hashable, on_reply: Callable[[Message], None]) -> None:
        """Registers a request that already has an id, and for which no task waits here."""
        self._receivers[id] = on_reply

    def discard(self, id: Hashable) -> None:
        self._receivers.pop(id, None)

    def deliver(self, id: Hashable, reply: Message, is_last: bool = True) -> None:
        if receiver := self._receivers.get(id):
            if is_last:
                self.discard(id)
            receiver(reply)

    def deliver_to_all(self, reply: Message) -> None:
        """Ends every request with this reply, as when the connection is lost."""
        for id in list(self._receivers):
            self.deliver(id, reply)


async def gather(*jobs: Callable[[], Awaitable[Any]]) -> list[Any]:
    """Runs the jobs concurrently, and returns their results in order.

    The first failure cancels the other jobs, and is raised without an `ExceptionGroup` around it.
    """
    results: list[Any] = [None] * len(jobs)

    async def run(position: int) -> None:
        results[position] = await jobs[position]()

    try:
        async with trio.open_nursery() as nursery:
            for position in range(len(jobs)):
                nursery.start_soon(run, position)
    except ExceptionGroup as group:
        raise first_cause(group) from None
    return results


async def first_of(*waits: Callable[[], Awaitable[object]]) -> None:
    """Runs them side by side until one returns, and cancels the others."""

    async def run(wait: Callable[[], Awaitable[object]]) -> None:
        await wait()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for wait in waits:
            nursery.start_soon(run, wait)

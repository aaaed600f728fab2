"""Reading a memory channel in batches, since a hop costs far more than an item."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import outcome
import trio

from triode.pipeline.errors import TriodeError, explained, first_cause

# MERGED actors/channels: Reading a memory channel in batches, since a hop costs far more than an item.
Message = TypeVar("Message")


class batches(Generic[Message]):
    """`async for` gives all that has arrived each time, and at least one message."""

    def __init__(self, channel: trio.MemoryReceiveChannel[Message]) -> None:
        self._channel = channel

    def __aiter__(self) -> "batches[Message]":
        return self

    async def __anext__(self) -> list[Message]:
        batch = [await anext(self._channel)]
        waiting = self._channel.statistics().current_buffer_used
        return batch + [self._channel.receive_nowait() for _ in range(waiting)]


# MERGED actors/reply: The one-shot slot in which a request gets its answer.
Value = TypeVar("Value")


class Abandoned(TriodeError):
    """Whoever was to answer was cancelled."""


class Reply(Generic[Value]):
    """The first answer counts. Answering never waits, so an asker that left holds up nobody."""

    def __init__(self, on_answer: Callable[[outcome.Maybe[Value]], None] | None = None) -> None:
        # Called at once, so that a response can leave before the events that follow it.
        self._on_answer = on_answer
        self._answer: outcome.Maybe[Value] | None = None
        self._answered = trio.Event()

    @property
    def answered(self) -> bool:
        return self._answered.is_set()

    def send(self, value: Value) -> None:
        self.settle(outcome.Value(value))

    def fail(self, error: TriodeError) -> None:
        self.settle(outcome.Error(error))

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Whatever cuts the block short becomes the answer, so no request goes without one."""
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

    def settle(self, answer: outcome.Maybe[Value]) -> None:
        if not self.answered:
            self._answer = answer
            self._answered.set()
            if self._on_answer:
                self._on_answer(answer)


# MERGED actors/gather: Waits for several results at once.
async def gather(*jobs: Callable[[], Awaitable[Any]]) -> list[Any]:
    """Their results, in order. The first failure stops the rest, and is raised as it is."""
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

"""The one-shot slot in which a request gets its answer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import outcome
import trio

from triode.pipeline.errors import TriodeError, explained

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

"""Who waits for a server's answer, and so whose user its questions are for."""

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import trio

from triode.pipeline.protocol.mcp import Elicited

Elicit = Callable[[dict[str, Any]], Awaitable[Elicited]]

MAX_QUESTIONS = 16  # Open at once, for one call.


class WaitingCall:
    def __init__(self, seconds: float, user: str = "", elicit: Elicit | None = None) -> None:
        self.seconds = seconds
        self.user = user  # The id of the thread in which questions are shown.
        self._elicit = elicit
        self._clock = trio.CancelScope()
        self._questions: set[trio.CancelScope] = set()

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Leaves the block when time is up. Any open question is withdrawn as it ends."""
        try:
            with trio.move_on_after(self.seconds) as self._clock:
                yield
        finally:
            for question in self._questions:
                question.cancel()

    async def elicit(self, asked: dict[str, Any]) -> Elicited:
        """The clock stands while the user thinks."""
        answer = Elicited("cancel")
        if self._elicit and len(self._questions) < MAX_QUESTIONS:
            self._clock.deadline = math.inf
            with trio.CancelScope() as question:
                self._questions.add(question)
                answer = await self._elicit(asked)
            self._questions.remove(question)
            if not self._questions:
                self._clock.deadline = trio.current_time() + self.seconds
        return answer


class WaitingCalls:
    def __init__(self) -> None:
        self._waiting: list[WaitingCall] = []

    @contextmanager
    def waiting(self, caller: WaitingCall) -> Iterator[None]:
        self._waiting.append(caller)
        try:
            with caller.timed():
                yield
        finally:
            self._waiting.remove(caller)

    async def elicit(self, asked: dict[str, Any]) -> Elicited:
        """A question does not say which call it belongs to, and must not reach the wrong user."""
        asking = [caller for caller in self._waiting if caller.user]
        if len({caller.user for caller in asking}) != 1:
            return Elicited("cancel")
        return await asking[-1].elicit(asked)

"""A request to a server: its time limit, the server's questions meanwhile, and its failures."""

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import trio

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.extensions import Elicited

Elicit = Callable[[dict[str, Any]], Awaitable[Elicited]]

MAX_QUESTIONS = 16  # Open at once, for one call.


class WaitingCall:
    """A request that awaits its answer. `elicit` puts the server's questions to the user."""

    def __init__(self, seconds: float, thread_id: str = "", elicit: Elicit | None = None) -> None:
        self.seconds = seconds
        self.thread_id = thread_id  # The thread in which questions are shown.
        self._elicit = elicit
        self._timeout = trio.CancelScope()
        self._questions: set[trio.CancelScope] = set()

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Leaves the block when time is up. Any open question is withdrawn as it ends."""
        try:
            with trio.move_on_after(self.seconds) as self._timeout:
                yield
        finally:
            for question in self._questions:
                question.cancel()

    async def elicit(self, asked: dict[str, Any]) -> Elicited:
        """The time limit is suspended while a question is open, and then starts again."""
        answer = Elicited("cancel")
        if self._elicit and len(self._questions) < MAX_QUESTIONS:
            self._timeout.deadline = math.inf
            with trio.CancelScope() as question:
                self._questions.add(question)
                answer = await self._elicit(asked)
            self._questions.remove(question)
            if not self._questions:
                self._timeout.deadline = trio.current_time() + self.seconds
        return answer


class WaitingCalls:
    """The open requests to one server, from all sessions."""

    def __init__(self) -> None:
        self._waiting: list[WaitingCall] = []

    @contextmanager
    def waiting(self, call: WaitingCall) -> Iterator[None]:
        self._waiting.append(call)
        try:
            with call.timed():
                yield
        finally:
            self._waiting.remove(call)

    async def elicit(self, asked: dict[str, Any]) -> Elicited:
        """A question does not say which call it belongs to, and must not reach the wrong user."""
        asking = [call for call in self._waiting if call.thread_id]
        if len({call.thread_id for call in asking}) != 1:
            return Elicited("cancel")
        return await asking[-1].elicit(asked)


class LoginNeeded(TriodeError):
    """The user must sign in to the server."""


class NotSent(TriodeError):
    """The server had forgotten the session, so the request did nothing."""


class InitializeRefused(TriodeError):
    """The server refused `initialize`, as a server that speaks only the 2026 protocol does."""

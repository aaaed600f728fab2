"""The result of a turn, and how it is built from the turn's events."""

import operator
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import notifications
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.items import ThreadItem
from triode.pipeline.protocol.threads import (
    TokenCounts,
    TokenUsage,
    Turn,
    TurnError,
    TurnStatus,
)

Output = TypeVar("Output")


class Result(Struct, Generic[Output], frozen=True, kw_only=True):
    """What one turn produced. Its tokens and cost are the turn's own, not the thread's."""

    thread_id: str
    status: TurnStatus
    answer: str
    output: Output  # The answer as the type that was asked for.
    error: TurnError | None
    items: tuple[ThreadItem, ...]
    diff: str
    warnings: tuple[str, ...]
    steps: int
    tokens: TokenCounts
    cost: float | None


class TurnFailed(TriodeError):
    """The turn failed, met a limit or was interrupted. Its thread can take another."""

    def __init__(self, message: str, result: Result[None]) -> None:
        super().__init__(message)
        self.result = result


class ResultBuilder:
    """Folds a turn's events into its result.

    The server reports usage for the whole thread, so the usage before the turn is subtracted.
    """

    def __init__(self, thread_id: str, turn: Turn, usage: TokenUsage | None) -> None:
        self.usage = self._before = usage
        self._thread_id = thread_id
        self._turn = turn
        self._items: list[ThreadItem] = []
        self._warnings: list[str] = []
        self._diff = ""
        self._steps = 0

    @property
    def ended(self) -> bool:
        return self._turn.status != "inProgress"

    def add(self, event: Notification) -> None:
        match event:
            case notifications.ItemCompleted():
                self._items.append(event.item)
            case notifications.DiffUpdated():
                self._diff = event.diff
            case notifications.ThreadWarning():
                self._warnings.append(event.message)
            case notifications.TokenUsageUpdated(token_usage=usage):
                known = self.usage and self.usage.total.total_tokens  # Some servers count none.
                self._steps += not known or usage.total.total_tokens != known
                self.usage = usage
            case notifications.TurnCompleted():
                self._turn = event.turn

    def set_baseline(self, usage: TokenUsage) -> None:
        """Takes the usage of earlier turns, which a resumed thread reports first."""
        self.usage = self._before = usage

    def result(self) -> Result[Any]:
        now, before = (u.total if u else TokenCounts() for u in (self.usage, self._before))
        cost, cost_before = (u.cost if u else None for u in (self.usage, self._before))
        return Result(
            thread_id=self._thread_id,
            status=self._turn.status,
            answer=self._turn.answer or "",
            output=None,
            error=self._turn.error,
            items=tuple(self._items),
            diff=self._diff,
            warnings=tuple(self._warnings),
            steps=self._steps,
            tokens=TokenCounts(*map(operator.sub, astuple(now), astuple(before))),
            cost=None if cost is None else cost - (cost_before or 0),
        )

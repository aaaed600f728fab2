"""Which of the browser's messages have arrived. See delivery.js for the other end."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import trio

from triode.pipeline.errors import TriodeError


@dataclass
class _Delivery:
    is_taken: bool = False
    ended: trio.Event = field(default_factory=trio.Event)


class Deliveries:
    """A reload can lose the reply to a message, so the next connection asks what became of it."""

    def __init__(self) -> None:
        self._known: dict[str, _Delivery] = {}

    async def take(self, delivery_id: str, work: Callable[[], Awaitable[object]]) -> None:
        if delivery_id in self._known:
            raise TriodeError("That took too long to arrive, so it is a draft again.")
        delivery = self._known[delivery_id] = _Delivery()
        try:
            await work()
            delivery.is_taken = True
        finally:
            delivery.ended.set()

    async def was_taken(self, delivery_id: str) -> bool:
        """A no is final: the browser restores its draft, so a late arrival is refused."""
        if delivery_id not in self._known:
            self._known[delivery_id] = _Delivery()
            self._known[delivery_id].ended.set()
        await self._known[delivery_id].ended.wait()
        return self._known[delivery_id].is_taken

"""The queue of messages that one end of a connection has not read yet."""

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.notifications import Delta, ItemCompleted, ItemStarted

# Past this size, the threads of a server's only client wait for it. Sizes are roughly in bytes.
HIGH_WATER = 2**20
_MESSAGE_SIZE = 256
_ITEM_SIZE = 4096


class Outbox:
    """An unbounded queue in which consecutive deltas of one item merge while they wait.

    `put` never waits, so one client cannot stall another. A producer that wants back-pressure calls
    `wait_until_below`. Cancelling `take` loses no message.
    """

    def __init__(self) -> None:
        self.size = 0
        self._messages: list[object] = []
        self._runs: dict[Delta, _Deltas] = {}
        self._closed_because: str | None = None
        self._arrived = trio.lowlevel.ParkingLot()
        self._emptied = trio.lowlevel.ParkingLot()

    def put(self, message: object) -> None:
        if self._closed_because:
            return
        if isinstance(message, Delta):
            self.size += len(message.delta)
            stream = replace(message, delta="")
            if run := self._runs.get(stream):
                run.texts.append(message.delta)
                return
            message = self._runs[stream] = _Deltas(message, [message.delta])
        else:
            self._runs.clear()  # A later delta must not be merged into one before this message.
        self.size += _size_of(message)
        self._messages.append(message)
        self._arrived.unpark_all()

    async def take(self) -> list[object]:
        """Returns all waiting messages, or raises the reason once it is closed and empty."""
        if self._messages:
            await trio.lowlevel.checkpoint()
        while not self._messages:
            if self._closed_because:
                raise TriodeError(self._closed_because)
            await self._arrived.park()
        messages = self._messages
        self.discard()
        return [
            replace(m.first, delta="".join(m.texts)) if isinstance(m, _Deltas) else m
            for m in messages
        ]

    async def wait_until_below(self, limit: int = HIGH_WATER) -> None:
        while self.size > limit and not self._closed_because:
            await self._emptied.park()

    def discard(self) -> None:
        self._messages, self._runs, self.size = [], {}, 0
        self._emptied.unpark_all()

    def close(self, reason: str) -> None:
        self._closed_because = self._closed_because or reason
        self._arrived.unpark_all()
        self._emptied.unpark_all()


def _size_of(message: object) -> int:
    if isinstance(message, bytes):
        return len(message)
    return _ITEM_SIZE if isinstance(message, ItemStarted | ItemCompleted) else _MESSAGE_SIZE


class _Deltas(Struct):
    """A run of deltas for one item, joined only when it is taken."""

    first: Delta
    texts: list[str]

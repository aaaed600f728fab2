"""Where a transport leaves a response's events for the task that parses them."""

import trio

from triode.pipeline.wire.faults import Fault

# The server is never held back, so that a slow client cannot look like a stalled server.
MAX_RESPONSE_BYTES = 256 * 2**20
MAX_EVENTS = 1_000_000


class Arrivals:
    """Unlike a channel, it hands over all that has arrived in one step."""

    def __init__(self) -> None:
        self.request_sent = trio.Event()
        self.closed = False
        self.fault: Fault | None = None
        self.headers: dict[str, str] = {}
        self._payloads: list[bytes] = []
        self._size = 0
        self._count = 0
        self._stirred = trio.Event()

    def put(self, payloads: list[bytes], size: int = 0) -> None:
        """With no payloads, this still shows that the server is alive."""
        if self.closed:
            return
        self._payloads += payloads
        self._count += len(payloads)
        self._size += size
        self._stirred.set()
        if self._size > MAX_RESPONSE_BYTES:
            limit = MAX_RESPONSE_BYTES >> 20
            self.close(Fault("server", f"The response is larger than the limit of {limit} MB."))
        elif self._count > MAX_EVENTS:
            self.close(Fault("server", f"The response has more than {MAX_EVENTS:,} events."))

    def close(self, fault: Fault | None = None) -> None:
        if not self.closed:
            self.closed, self.fault = True, fault
            self._stirred.set()

    async def take(self, deadline: float) -> list[bytes] | None:
        """None if nothing at all has come by the deadline."""
        if not self._stirred.is_set():
            with trio.move_on_at(deadline):
                await self._stirred.wait()
        if not self._stirred.is_set():
            return None
        if not self.closed:
            self._stirred = trio.Event()
        payloads, self._payloads = self._payloads, []
        return payloads

"""A Dask cluster as a source of workers.

Each worker gets one long Dask task, a shift, which runs many sessions. It talks to the batch
through two of the scheduler's queues, so the machines need no disk or port in common.
"""

import logging
import math
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from triode.actors.batch.workers import WIND_DOWN_SECONDS, AttachWorker
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.protocol.base import Transport

try:
    import distributed
except ImportError:
    raise TriodeError(
        "--scheduler needs Dask. Install triode again with '.[cluster]' in place of '.'"
    ) from None

_POLL_SECONDS = 1
# A shift that hears nothing for this long takes its batch for killed, and stops its sessions.
_LEASE_SECONDS = 60
_BEAT, _END = b"beat", b"end"


class _Queues:
    """A `Transport`. It never polls, since the scheduler logs each time-out as an error."""

    def __init__(self, incoming: Any, outgoing: Any, lease: float = math.inf) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._lease = lease

    async def receive(self) -> list[bytes]:
        message = _BEAT
        while message == _BEAT:
            message = _END
            with trio.move_on_after(self._lease), suppress(OSError):
                message = bytes(await _blocking(self._incoming.get))
        return [] if message == _END else [message]

    async def send(self, messages: list[bytes]) -> None:
        try:
            for message in messages:
                await _blocking(self._outgoing.put, message)
        except OSError as error:
            raise trio.BrokenResourceError from error

    def hang_up(self) -> None:
        """Wakes the readers at both ends."""
        with suppress(OSError):
            self._outgoing.put(_END)
            self._incoming.put(_END)

    def close(self) -> None:
        with suppress(OSError):
            self._outgoing.close()
            self._incoming.close()


def _work_a_shift(name: str, work: Callable[[Transport], Awaitable[None]]) -> None:
    """Runs on a worker."""
    distributed.secede()  # It mostly waits, so it should not take the place of other Dask work.
    orders, news = distributed.Queue(f"{name}-orders"), distributed.Queue(f"{name}-news")
    queues = _Queues(orders, news, _LEASE_SECONDS)
    try:
        trio.run(work, queues)
    except Exception as error:
        raise explained(error) from None
    finally:
        queues.hang_up()
        queues.close()


class Cluster:
    def __init__(
        self,
        work: Callable[[Transport], Awaitable[None]],
        employ: AttachWorker,
        say: Callable[[str], None],
    ) -> None:
        self._work = work
        self._employ = employ
        self._say = say
        self._workers: set[str] = set()
        self._unfit: set[str] = set()

    async def tend(self, address: str) -> None:
        """Gives each worker a shift, also those that join later."""
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # What matters is reported.
        client = await _connect(address)
        try:
            async with trio.open_nursery() as shifts:
                if not await self._look(client, shifts):
                    self._say(f"Waiting for a worker to join {address}.")
                while True:
                    await trio.sleep(_POLL_SECONDS)
                    await self._look(client, shifts)
        finally:
            with trio.move_on_after(WIND_DOWN_SECONDS, shield=True):
                await _blocking(client.close)

    async def _look(self, client: Any, shifts: trio.Nursery) -> set[str]:
        try:
            known, self._workers = self._workers, set(await _blocking(client.nthreads))
        except Exception as error:
            raise TriodeError(f"lost the Dask scheduler: {error}") from None
        if self._workers and self._workers <= self._unfit:
            raise TriodeError("no worker of the cluster can run tasks")
        for worker in self._workers - known:
            self._unfit.discard(worker)
            shifts.start_soon(self._keep_busy, client, worker)
        return self._workers

    async def _keep_busy(self, client: Any, worker: str) -> None:
        """A shift also ends if this process was suspended for longer than its lease."""
        try:
            while worker in self._workers:
                await self._shift(client, worker)
                await trio.sleep(_POLL_SECONDS)
        except Exception as error:
            self._unfit.add(worker)
            self._say(f"The worker {worker} cannot run tasks: {error}")

    async def _shift(self, client: Any, worker: str) -> None:
        name = f"triode-{uuid.uuid4().hex}"
        news = await _blocking(distributed.Queue, f"{name}-news", client)
        queues = _Queues(news, await _blocking(distributed.Queue, f"{name}-orders", client))
        submit = partial(client.submit, key=name, workers=[worker])
        shift = await _blocking(submit, _work_a_shift, name, self._work)

        def goes_on() -> bool:
            """Dask would wait for ever for a lost worker to take its task again."""
            return not shift.done() and worker in self._workers

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_beat, queues, goes_on)
                await self._employ(queues)
                nursery.cancel_scope.cancel()
        finally:
            with trio.move_on_after(WIND_DOWN_SECONDS, shield=True), suppress(Exception):
                await _blocking(queues.hang_up)
                while goes_on() and worker in await _blocking(client.nthreads):  # noqa: ASYNC110
                    await trio.sleep(0.1)
                await _blocking(queues.close)
        if shift.status == "error":
            await _blocking(shift.result)


async def _beat(queues: _Queues, goes_on: Callable[[], bool]) -> None:
    with suppress(trio.BrokenResourceError):
        while goes_on():
            await queues.send([_BEAT])
            await trio.sleep(_POLL_SECONDS)
    await _blocking(queues.hang_up)


async def _connect(address: str) -> Any:
    try:
        return await _blocking(partial(distributed.Client, address, set_as_default=False))
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise TriodeError(f"cannot reach the Dask scheduler at {address}: {error}") from None


async def _blocking(function: Callable[..., Any], *arguments: Any) -> Any:
    """Outside trio's shared limit, since each worker keeps a thread waiting."""
    unlimited = trio.CapacityLimiter(math.inf)
    return await trio.to_thread.run_sync(
        function, *arguments, abandon_on_cancel=True, limiter=unlimited
    )

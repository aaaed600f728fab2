"""A Dask cluster as a source of workers.

Each Dask worker gets one long task, which does many runs. It talks to the batch through two of the
scheduler's queues, so the machines need no disk or port in common.
"""

import logging
import math
import uuid
from collections.abc import Awaitable, Callable, Set
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from triode.actors.batch.processes import SHUTDOWN_SECONDS
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.protocol.base import Transport

try:
    import distributed
except ImportError:
    raise TriodeError(
        "--scheduler needs Dask. Install triode again with '.[cluster]' in place of '.'"
    ) from None

_POLL_SECONDS = 1
# With no heartbeat for this long, a worker assumes that the batch was killed and stops its runs.
_LEASE_SECONDS = 60
_JOINING_SECONDS = 20
_HEARTBEAT, _END = b"beat", b"end"


class _QueueTransport:
    """A `Transport` on two Dask queues. It never polls, as the scheduler logs every time-out."""

    def __init__(self, incoming: Any, outgoing: Any, lease: float = math.inf) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._lease = lease

    async def receive(self) -> list[bytes]:
        message = _HEARTBEAT
        while message == _HEARTBEAT:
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

    def disconnect(self) -> None:
        """Wakes the readers at both ends."""
        with suppress(OSError):
            self._outgoing.put(_END)
            self._incoming.put(_END)

    def close(self) -> None:
        with suppress(OSError):
            self._outgoing.close()
            self._incoming.close()


def _run_worker_task(name: str, work: Callable[[Transport], Awaitable[None]]) -> None:
    """The long task, which runs on a Dask worker."""
    distributed.secede()  # It mostly waits, so it should not take the place of other Dask work.
    requests, replies = distributed.Queue(f"{name}-requests"), distributed.Queue(f"{name}-replies")
    transport = _QueueTransport(requests, replies, _LEASE_SECONDS)
    try:
        trio.run(work, transport)
    except Exception as error:
        raise explained(error) from None
    finally:
        transport.disconnect()
        transport.close()


class Cluster:
    """Keeps a task running on every Dask worker, and attaches each to the batch as a worker."""

    def __init__(
        self,
        work: Callable[[Transport], Awaitable[None]],
        attach: Callable[[str, Transport], Awaitable[None]],
        print_status: Callable[[str], None],
    ) -> None:
        self._work = work
        self._attach = attach
        self._print_status = print_status
        self._workers: set[str] = set()
        self._failed: set[str] = set()

    async def run(self, address: str) -> None:
        """Serves the workers, also those that join later. Cancelling it ends their tasks."""
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # We report errors ourselves.
        client = await _connect(address)
        try:
            async with trio.open_nursery() as nursery:
                if not await self._poll_workers(client, nursery):
                    self._print_status(f"Waiting for a worker to join {address}.")
                while True:
                    await trio.sleep(_POLL_SECONDS)
                    await self._poll_workers(client, nursery)
        finally:
            with trio.move_on_after(SHUTDOWN_SECONDS, shield=True):
                await _blocking(client.close)

    async def wait_for_workers(self, attached: Set[str]) -> None:
        """Until one is `attached`, and the others that are there have had time to follow."""
        while not attached:  # noqa: ASYNC110
            await trio.sleep(0.05)
        with trio.move_on_after(_JOINING_SECONDS):
            while self._workers - self._failed - attached:  # noqa: ASYNC110
                await trio.sleep(0.05)

    async def _poll_workers(self, client: Any, nursery: trio.Nursery) -> set[str]:
        try:
            known, self._workers = self._workers, set(await _blocking(client.nthreads))
        except Exception as error:
            raise TriodeError(f"lost the Dask scheduler: {error}") from None
        if self._workers and self._workers <= self._failed:
            raise TriodeError("no worker of the cluster can run tasks")
        for worker in self._workers - known:
            self._failed.discard(worker)
            nursery.start_soon(self._supervise, client, worker)
        return self._workers

    async def _supervise(self, client: Any, worker: str) -> None:
        """Starts the task again when it ends, as it does if this process is suspended for long."""
        try:
            while worker in self._workers:
                await self._run_task_on(client, worker)
                await trio.sleep(_POLL_SECONDS)
        except Exception as error:
            self._failed.add(worker)
            self._print_status(f"The worker {worker} cannot run tasks: {error}")

    async def _run_task_on(self, client: Any, worker: str) -> None:
        name = f"triode-{uuid.uuid4().hex}"
        replies = await _blocking(distributed.Queue, f"{name}-replies", client)
        transport = _QueueTransport(
            replies, await _blocking(distributed.Queue, f"{name}-requests", client)
        )
        submit = partial(client.submit, key=name, workers=[worker])
        future = await _blocking(submit, _run_worker_task, name, self._work)

        def is_running() -> bool:
            """Also checks the worker, since Dask would wait for ever for a lost one to return."""
            return not future.done() and worker in self._workers

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_send_heartbeats, transport, is_running)
                await self._attach(worker, transport)
                nursery.cancel_scope.cancel()
        finally:
            with trio.move_on_after(SHUTDOWN_SECONDS, shield=True), suppress(Exception):
                await _blocking(transport.disconnect)
                while is_running() and worker in await _blocking(client.nthreads):  # noqa: ASYNC110
                    await trio.sleep(0.1)
                await _blocking(transport.close)
        if future.status == "error":
            await _blocking(future.result)


async def _send_heartbeats(transport: _QueueTransport, is_running: Callable[[], bool]) -> None:
    with suppress(trio.BrokenResourceError):
        while is_running():
            await transport.send([_HEARTBEAT])
            await trio.sleep(_POLL_SECONDS)
    await _blocking(transport.disconnect)


async def _connect(address: str) -> Any:
    try:
        return await _blocking(partial(distributed.Client, address, set_as_default=False))
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise TriodeError(f"cannot reach the Dask scheduler at {address}: {error}") from None


async def _blocking(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls Dask in a thread, outside trio's shared limit since each worker keeps one waiting."""
    unlimited = trio.CapacityLimiter(math.inf)
    return await trio.to_thread.run_sync(
        function, *arguments, abandon_on_cancel=True, limiter=unlimited
    )

"""Runs one session's hooks outside the sandbox, in flat memory whatever they print."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import trio
from msgspec import Struct

from triode.actors.capture import Capture
from triode.actors.extensions.outside import Outsider, open_outsider
from triode.actors.faults import contained
from triode.actors.reply import Reply
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import LAST_SECONDS
from triode.pipeline.hooks.verdict import MAX_TEXT_BYTES

if TYPE_CHECKING:
    from triode.actors.turn.surroundings import Surroundings

_MAX_ANSWER_BYTES = 2**20
_SHOWN_OF_A_FLOOD = MAX_TEXT_BYTES // 2
# For the last output of a hook that has left something behind which holds its pipes.
_DRAIN = 0.2


class Order(Struct, frozen=True):
    argv: Sequence[str]
    env: dict[str, str]
    cwd: Path
    stdin: bytes
    seconds: float
    umask: int | None = None


class Ended(Struct, frozen=True):
    status: int
    stdout: str
    stderr: str
    # What the sandbox kept it from doing, and what it had to put back.
    blocked: str | None = None
    warnings: tuple[str, ...] = ()


class Launcher:
    def __init__(self, around: "Surroundings", nursery: trio.Nursery) -> None:
        self._around = around
        self._nursery = nursery
        self._errands: set[trio.Event] = set()

    async def run(self, order: Order) -> Ended:
        """Raises if it cannot start or takes too long. What it leaves lasts for the session."""
        reply, scope = Reply[Ended](), trio.CancelScope()
        self._nursery.start_soon(self._own, order, reply, scope)
        try:
            with trio.move_on_after(order.seconds):
                return await reply.wait()
            raise TriodeError(f"it timed out after {order.seconds:g} s.")
        finally:
            if not reply.answered:
                scope.cancel()

    def in_background(self, errand: Callable[[], Awaitable[object]]) -> None:
        async def carry_out() -> None:
            async with contained("A hook"):
                await errand()
            self._errands.remove(done)
            done.set()

        self._errands.add(done := trio.Event())
        self._nursery.start_soon(carry_out)

    async def finish(self) -> None:
        with trio.move_on_after(LAST_SECONDS):
            while self._errands:
                await next(iter(self._errands)).wait()

    async def _own(self, order: Order, reply: Reply[Ended], scope: trio.CancelScope) -> None:
        keeper = self._around.services.sandboxes.keeper
        with scope, reply.catching():
            async with open_outsider(
                keeper, order.argv, order.env, order.cwd, umask=order.umask
            ) as program:
                reply.send(await self._converse(program, order.stdin))
                await program.alone.wait()

    async def _converse(self, program: Outsider, stdin: bytes) -> Ended:
        with closing(self.capture()) as stdout, closing(self.capture()) as stderr:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(feed, program.stdin, stdin)
                nursery.start_soon(collect, program.stdout, stdout)
                nursery.start_soon(collect, program.stderr, stderr)
                await program.exited.wait()
                nursery.cancel_scope.relative_deadline = _DRAIN
            return Ended(program.status, text_of(stdout), text_of(stderr))

    def capture(self) -> Capture:
        return Capture(_MAX_ANSWER_BYTES, lambda: self._around.cage.spill_dir)


async def feed(stream: trio.abc.SendStream, data: bytes) -> None:
    async with stream:
        with suppress(trio.BrokenResourceError):  # A hook need not read it.
            await stream.send_all(data)


async def collect(stream: trio.abc.ReceiveStream, capture: Capture) -> None:
    async for data in stream:
        capture.add(bytes(data))


def text_of(capture: Capture) -> str:
    whole = capture.size <= _MAX_ANSWER_BYTES
    return capture.take(_MAX_ANSWER_BYTES if whole else _SHOWN_OF_A_FLOOD)

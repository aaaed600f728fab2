"""Lets the API, which is written for trio, be awaited under asyncio too.

Each public coroutine and context manager passes through `on_trio` or `entered_on_trio`, and each of
the program's callbacks through `on_program_loop`. Under trio these add nothing.

Under asyncio the work goes to one trio loop, in a thread that starts at the first use and stays.
Turns and their commands are thus looked after even while the program's loop is blocked, as it is
in a notebook's plain cells. Cancellation crosses in both directions, and the cancelled side waits
until the other has cleaned up, as it would within one loop.
"""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial, wraps
from typing import Any, Generic, TypeVar, cast

import outcome
import trio
from trio.lowlevel import TrioToken, in_trio_task

from triode.pipeline.errors import TriodeError

Value = TypeVar("Value")
Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])

# Set in a trio task that works for an asyncio program, and so in the tasks that it starts.
_program_loop = ContextVar[asyncio.AbstractEventLoop | None]("program_loop", default=None)
_starting = threading.Lock()
# Jupyter's kernel acts on an interrupt only once something else wakes its loop.
_WAKE_SECONDS = 0.25


def on_trio(method: Method) -> Method:
    @wraps(method)
    async def from_either_loop(*args: Any, **kwargs: Any) -> Any:
        work = partial(method, *args, **kwargs)
        return await (work() if in_trio_task() else _from_asyncio(work))

    return cast(Method, from_either_loop)


def entered_on_trio(
    manager: AbstractAsyncContextManager[Value],
) -> AbstractAsyncContextManager[Value]:
    return manager if in_trio_task() else _HeldOpen(manager)


async def on_program_loop(function: Callable[[], Any]) -> Any:
    """Calls a function on the program's own loop, and awaits there what it returns."""

    async def call() -> Any:
        value = function()
        return await value if inspect.isawaitable(value) else value

    loop = _program_loop.get()
    return await (call() if loop is None else _from_trio(loop, call))


def blocking(work: Callable[[], Awaitable[Value]]) -> Value:
    """Runs the work on a trio loop of its own, in this thread."""
    context = copy_context()
    context.run(_program_loop.set, None)  # The caller may be a callback of an asyncio program.
    return context.run(lambda: trio.run(work, restrict_keyboard_interrupt_to_checkpoints=True))


class _HeldOpen(Generic[Value]):
    """A trio context manager under asyncio. One trio task enters it, waits, and leaves it.

    Any asyncio task may end the block, since each cell of a notebook is a task of its own.
    """

    _holding: asyncio.Task[None]

    def __init__(self, manager: AbstractAsyncContextManager[Value]) -> None:
        self._manager = manager
        self._waiting = trio.CancelScope()

    async def __aenter__(self) -> Value:
        loop = asyncio.get_running_loop()
        entered: asyncio.Future[Value] = loop.create_future()

        async def hold() -> None:
            async with self._manager as value:
                loop.call_soon_threadsafe(entered.set_result, value)
                with self._waiting:
                    await trio.sleep_forever()

        # As a task of the loop it is cancelled when `asyncio.run` ends, so nothing stays open.
        self._holding = loop.create_task(_from_asyncio(hold))
        either: list[asyncio.Future[Any]] = [entered, self._holding]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._holding.cancel()
            await _to_its_end(self._holding)
            raise
        if not entered.done():
            self._holding.result()
        return entered.result()

    async def __aexit__(self, *_: object) -> None:
        _trio_token().run_sync_soon(self._waiting.cancel)
        await _to_its_end(self._holding)


async def _from_asyncio(work: Callable[[], Awaitable[Value]]) -> Value:
    loop, token, scope = asyncio.get_running_loop(), _trio_token(), trio.CancelScope()
    ended: asyncio.Future[outcome.Outcome[Any]] = loop.create_future()

    async def cancellable() -> Any:
        with scope:
            return await work()

    async def run() -> None:
        _program_loop.set(loop)
        result = await outcome.acapture(cancellable)
        with suppress(RuntimeError):  # The loop was closed, so nobody waits.
            loop.call_soon_threadsafe(ended.set_result, result)

    token.run_sync_soon(partial(trio.lowlevel.spawn_system_task, run, context=copy_context()))
    result = await _to_its_end(ended, partial(token.run_sync_soon, scope.cancel))
    return cast(Value, result.unwrap())


async def _to_its_end(
    future: asyncio.Future[Value], on_cancel: Callable[[], object] = lambda: None
) -> Value:
    """Awaits the future. A cancellation is passed on, and raised only once the future is done."""
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future], timeout=_WAKE_SECONDS)
        except asyncio.CancelledError as error:
            cancelled = error
            on_cancel()
    if cancelled:
        raise cancelled
    return future.result()


async def _from_trio(
    loop: asyncio.AbstractEventLoop, work: Callable[[], Coroutine[Any, Any, Value]]
) -> Value:
    token, ended = trio.lowlevel.current_trio_token(), trio.Event()
    started = Future[asyncio.Task[Value]]()

    def start() -> None:
        started.set_result(task := loop.create_task(work()))
        task.add_done_callback(lambda _: token.run_sync_soon(ended.set))

    loop.call_soon_threadsafe(start)
    try:
        await ended.wait()
    except trio.Cancelled:
        with suppress(RuntimeError), trio.CancelScope(shield=True):  # The loop may be closed.
            loop.call_soon_threadsafe(lambda: started.result().cancel())
            await ended.wait()
        raise
    if started.result().cancelled():
        raise TriodeError("the program cancelled its callback")
    return started.result().result()


def _trio_token() -> TrioToken:
    with _starting:
        return _start_trio()


@cache
def _start_trio() -> TrioToken:
    """The loop never ends, since a child process is killed when the thread that started it ends."""
    started = Future[TrioToken]()

    async def stay() -> None:
        started.set_result(trio.lowlevel.current_trio_token())
        await trio.sleep_forever()

    threading.Thread(target=trio.run, args=[stay], name="triode", daemon=True).start()
    return started.result()


if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_start_trio.cache_clear)

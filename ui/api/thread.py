"""Threads and their turns, as a program sees them.

An agent has one client of the app server. `Router` sorts that client's events into a channel for
each thread. While a turn runs, its `Turn` reads the channel, builds the result, calls the program's
callbacks and passes the events on to whoever iterates over it.
"""

import math
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial
from os import PathLike, fspath
from typing import Any, Generic, Self, overload

import msgspec
import trio

from triode.actors.server.client import Client, Question
from triode.actors.server.client import Event as ServerEvent
from triode.pipeline.errors import TriodeError, ungrouped
from triode.pipeline.protocol import items, notifications, requests, threads
from triode.pipeline.protocol.items import TextInput
from triode.pipeline.protocol.notifications import ThreadClosed, ThreadWarning
from triode.pipeline.tools import Schema
from triode.ui.api.events import Event
from triode.ui.api.loops import entered_on_trio, on_program_loop, on_trio
from triode.ui.api.result import Output, Result, ResultBuilder, TurnFailed
from triode.ui.api.shapes import Mismatch, Shape, shape_of
from triode.ui.api.tools import QuestionHandler, ThreadOptions, call_user_function

# How long a cancelled turn may take to end its commands and run its last callbacks.
_SHUTDOWN_SECONDS = 15
# Text, or several parts: text, the path of an image, or the protocol's own inputs.
Prompt = str | Sequence[str | PathLike[str] | items.Input]
_CLOSING_SECONDS = 15


class Router:
    """Sorts one client's events by thread, so that many threads can run on it at once."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._channels: dict[str, trio.MemorySendChannel[ServerEvent]] = {}
        # A new thread may send warnings before the reply that gives its id.
        self._early_warnings: defaultdict[str, list[ServerEvent]] = defaultdict(list)

    def subscribe(self, thread_id: str) -> trio.MemoryReceiveChannel[ServerEvent]:
        """Opens the channel for a thread's events.

        It is unbounded, so that a slow reader cannot stall other threads. A turn's own limits bound
        what it can hold.
        """
        if thread_id in self._channels:
            raise TriodeError(f"thread {thread_id} is already open here")
        self._channels[thread_id], channel = trio.open_memory_channel[ServerEvent](math.inf)
        for event in self._early_warnings.pop(thread_id, ()):
            self._channels[thread_id].send_nowait(event)
        return channel

    def unsubscribe(self, thread_id: str) -> None:
        if channel := self._channels.pop(thread_id, None):
            channel.close()

    async def run(self, scope: trio.CancelScope) -> None:
        with scope:
            try:
                while True:
                    for event in await self.client.receive():
                        self._route(event)
            finally:
                for thread_id in list(self._channels):
                    self.unsubscribe(thread_id)

    def _route(self, event: ServerEvent) -> None:
        about = event.request if isinstance(event, Question) else event
        thread_id = getattr(about, "thread_id", "")
        if channel := self._channels.get(thread_id):
            channel.send_nowait(event)
        elif isinstance(event, Question):
            event.reply.fail(TriodeError("Nobody is here to answer."))
        elif isinstance(event, ThreadWarning):
            self._early_warnings[thread_id].append(event)
        elif isinstance(event, ThreadClosed):
            self._early_warnings.pop(thread_id, None)


class ThreadConnection:
    """What a thread's turns share: its events, its callbacks and its usage so far."""

    def __init__(
        self, router: Router, thread_id: str, options: ThreadOptions, handler: QuestionHandler
    ) -> None:
        self.id = thread_id
        self.router = router
        self.client = router.client
        self.options = options
        self.handler = handler
        self.usage: threads.TokenUsage | None = None
        self._events = router.subscribe(thread_id)

    async def next_event(self) -> ServerEvent:
        event = await anext(self._events, None)
        if event is None or isinstance(event, ThreadClosed):
            raise TriodeError(f"thread {self.id} was closed before its turn ended")
        return event


class Turn(Generic[Output]):
    """A running turn. Iterate over it for its events, which end with `TurnCompleted`.

    It belongs to the `Thread.stream` block that made it. Leaving that block early, also by
    cancellation, interrupts the turn and records it.
    """

    def __init__(
        self,
        connection: ThreadConnection,
        started: threads.Turn,
        output: Shape | None,
        streamed: bool,
    ) -> None:
        self.id = started.id
        self._connection = connection
        self._output = output
        self._builder = ResultBuilder(connection.id, started, connection.usage)
        self._to_reader, self._events = trio.open_memory_channel[Event](math.inf)
        self._streamed = streamed
        self._following = trio.CancelScope(shield=True)
        self._followed = trio.Event()
        self._questions: dict[int, trio.CancelScope] = {}
        self._failure: Exception | None = None

    def __aiter__(self) -> AsyncIterator[Event]:
        return self

    @on_trio
    async def __anext__(self) -> Event:
        if (event := await anext(self._events, None)) is None:
            await self._wait_for_end()
            raise StopAsyncIteration
        return event

    @on_trio
    async def result(self) -> Result[Output]:
        """Waits for the end. Raises `TurnFailed` unless the turn completed."""
        await self._wait_for_end()
        result = self._builder.result()
        if result.status != "completed":
            reason = result.error.message if result.error else "the turn was interrupted"
            raise TurnFailed(reason, result)
        if self._output is None:
            return result
        try:
            output = self._output.decode(result.answer)
        except Mismatch as error:
            raise TurnFailed(f"the answer does not fit its type: {error}", result) from None
        return msgspec.structs.replace(result, output=output)

    @on_trio
    async def steer(self, text: str) -> None:
        """Adds input, which the model reads at its next step."""
        if self._builder.ended:
            raise TriodeError("the turn has ended; run another")
        request = requests.TurnSteer(self._connection.id, self.id, (TextInput(text),))
        with trio.CancelScope(shield=True):
            steered_turn = (await self._connection.client.call(request)).turn_id
            if steered_turn != self.id:  # The input began a new turn, which nobody would read.
                await self._interrupt(steered_turn)
                raise TriodeError("the turn has ended; run another")

    @on_trio
    async def interrupt(self) -> None:
        """Returns once the turn's commands have ended."""
        if not self._builder.ended:
            await self._interrupt(self.id)

    async def _interrupt(self, turn_id: str) -> None:
        with suppress(TriodeError):  # It ended by itself meanwhile.
            await self._connection.client.call(requests.TurnInterrupt(self._connection.id, turn_id))

    async def _wait_for_end(self) -> None:
        """If a callback failed, that is the error to raise.

        Under trio it has cancelled the turn's block. An asyncio task is outside that scope.
        """
        await self._followed.wait()
        await trio.lowlevel.checkpoint()
        if self._failure:
            raise self._failure

    @contextmanager
    def _failure_kept(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error
            raise

    async def _follow(self, nursery: trio.Nursery) -> None:
        """Shielded, so that callbacks also see the end of a turn that was cancelled."""
        try:
            with self._following, self._failure_kept():
                while not self._builder.ended:
                    await self._handle(await self._connection.next_event(), nursery)
                if on_turn_end := self._connection.options.get("on_turn_end"):
                    await on_program_loop(partial(on_turn_end, self._builder.result()))
        except BaseException:
            nursery.cancel_scope.cancel()  # Or a reader would take this for a normal end.
            raise
        finally:
            self._connection.usage = self._builder.usage
            self._to_reader.close()
            self._followed.set()

    async def _shut_down(self) -> None:
        with trio.move_on_after(_SHUTDOWN_SECONDS, shield=True):
            await self.interrupt()
            await self._followed.wait()
        self._following.cancel()
        for question in self._questions.values():
            question.cancel()

    async def _handle(self, event: Event | Question, nursery: trio.Nursery) -> None:
        match event:
            case Question() if event.request.turn_id == self.id:
                self._questions[event.id] = trio.CancelScope()
                nursery.start_soon(self._answer, event, self._questions[event.id])
            case Question():
                event.reply.fail(TriodeError("Nobody is here to answer."))
            case notifications.QuestionResolved():
                self._questions.pop(event.request_id, trio.CancelScope()).cancel()
            case notifications.TokenUsageUpdated() if event.turn_id != self.id:
                self._builder.set_baseline(event.token_usage)
            case _ if _turn_of(event) in (None, self.id):
                self._builder.add(event)
                if self._streamed:
                    self._to_reader.send_nowait(event)
                if on_event := self._connection.options.get("on_event"):
                    await on_program_loop(partial(on_event, event))

    async def _answer(self, question: Question, scope: trio.CancelScope) -> None:
        with scope, self._failure_kept():
            await self._connection.handler.answer(question)


class Thread:
    """A conversation that takes one turn at a time.

    It comes from `Agent.start` or `Agent.resume`, and stays loaded until it or its agent is closed.
    """

    def __init__(self, connection: ThreadConnection, settings: threads.ThreadSettings) -> None:
        self.id = connection.id
        self.settings = settings
        self._connection = connection
        self._busy = False
        self._closed = False

    @overload
    async def run(self, prompt: Prompt, *, output: type[Output]) -> Result[Output]: ...
    @overload
    async def run(self, prompt: Prompt, *, output: None = None) -> Result[None]: ...
    @overload
    async def run(self, prompt: Prompt, *, output: Schema) -> Result[Any]: ...
    @on_trio
    async def run(self, prompt: Prompt, *, output: Any = None) -> Result[Any]:
        """Runs one turn to its end. Cancelling it interrupts the turn, and the thread lives on."""
        async with self._turn(prompt, output, streamed=False) as turn:
            return await turn.result()

    @overload
    def stream(
        self, prompt: Prompt, *, output: type[Output]
    ) -> AbstractAsyncContextManager[Turn[Output]]: ...
    @overload
    def stream(
        self, prompt: Prompt, *, output: Schema | None = None
    ) -> AbstractAsyncContextManager[Turn[Any]]: ...
    def stream(self, prompt: Prompt, *, output: Any = None) -> AbstractAsyncContextManager[Any]:
        """Starts a turn. Leaving the block before its end interrupts it."""
        return entered_on_trio(self._turn(prompt, output, streamed=True))

    @on_trio
    async def history(self) -> tuple[threads.Turn, ...]:
        """The stored turns with their items, oldest first."""
        read = await self._connection.client.call(requests.ThreadRead(self.id, include_turns=True))
        return read.thread.turns

    @on_trio
    async def aclose(self) -> None:
        """Unloads the thread and ends its background jobs. It can be resumed."""
        if self._closed:
            return
        self._closed = True
        with trio.move_on_after(_CLOSING_SECONDS, shield=True), suppress(TriodeError):
            await self._connection.client.call(requests.ThreadUnsubscribe(self.id))
        self._connection.router.unsubscribe(self.id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @asynccontextmanager
    async def _turn(self, prompt: Prompt, output: Any, streamed: bool) -> AsyncIterator[Turn[Any]]:
        if self._closed:
            raise TriodeError(f"thread {self.id} is closed; resume it first")
        if self._busy:
            raise TriodeError(f"thread {self.id} is in a turn; wait for it, or start another")
        self._busy = True
        try:
            shape, schema = _expected(output)
            request = await self._request(prompt, schema)
            async with open_ungrouped_nursery() as nursery:
                await trio.lowlevel.checkpoint_if_cancelled()
                with trio.CancelScope(shield=True):  # Without its id it could not be interrupted.
                    started = (await self._connection.client.call(request)).turn
                turn: Turn[Any] = Turn(self._connection, started, shape, streamed)
                nursery.start_soon(turn._follow, nursery)
                try:
                    yield turn
                finally:
                    await turn._shut_down()
        finally:
            self._busy = False

    async def _request(self, prompt: Prompt, schema: Schema | None) -> requests.TurnStart:
        parts = [_input(part) for part in ([prompt] if isinstance(prompt, str) else prompt)]
        if context := self._connection.options.get("context"):
            text = "\n".join(part.text for part in parts if isinstance(part, items.TextInput))
            if added := await call_user_function(context, text):
                parts.append(items.TextInput(f"<context>\n{added}\n</context>"))
        return requests.TurnStart(self.id, input=tuple(parts), output_schema=schema)


@asynccontextmanager
async def open_ungrouped_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery that raises a single error without a group, so a plain `except` catches it."""
    with ungrouped():
        async with trio.open_nursery() as nursery:
            yield nursery


def _expected(output: Any) -> tuple[Shape | None, Schema | None]:
    """How to read the answer, and the schema that the model gets."""
    if output is None:
        return None, None
    if isinstance(output, dict):
        return shape_of(Any), output
    return (shape := shape_of(output)), shape.schema("strict")


def _turn_of(event: Event) -> str | None:
    if isinstance(event, notifications.TurnStarted | notifications.TurnCompleted):
        return event.turn.id
    return event.turn_id if isinstance(event, notifications.TurnEvent) else None


def _input(part: str | PathLike[str] | items.Input) -> items.Input:
    if isinstance(part, str):
        return items.TextInput(part)
    if isinstance(part, PathLike):
        return items.LocalImageInput(fspath(part))
    if isinstance(part, items.Input):
        return part
    raise TypeError(f"a prompt is made of texts and image paths, not {type(part).__name__}")

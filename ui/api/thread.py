"""A conversation that takes one turn at a time."""

import math
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from os import PathLike, fspath
from typing import Any, Generic, Self, overload

import msgspec
import trio

from triode.actors.server.client import Client, Question
from triode.actors.server.client import Event as ServerEvent
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import items, notifications, requests, threads
from triode.pipeline.protocol.items import TextInput
from triode.pipeline.protocol.notifications import ThreadClosed, ThreadWarning
from triode.ui.api.events import Event
from triode.ui.api.result import Output, Result, Tally, ThreadOptions, TurnFailed
from triode.ui.api.tools import Answerer, Schema, call, open_plain_nursery, schema_of, settled

# MERGED ui/api/turn: A running turn: its events, its questions and its end.
# For a cancelled turn's commands to die and its last callbacks to run.
_WIND_DOWN_SECONDS = 15


class Turn(Generic[Output]):
    """Iterate over it for its events, which end with `TurnCompleted`."""

    def __init__(
        self, link: "ThreadLink", began: threads.Turn, output: Any, streamed: bool
    ) -> None:
        self.id = began.id
        self._link = link
        self._output = output
        self._tally = Tally(link.id, began, link.usage)
        self._to_reader, self._events = trio.open_memory_channel[Event](math.inf)
        self._streamed = streamed
        self._following = trio.CancelScope(shield=True)
        self._followed = trio.Event()
        self._questions: dict[int, trio.CancelScope] = {}

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._events

    async def result(self) -> Result[Output]:
        """Waits for the end. Raises `TurnFailed` unless the turn completed."""
        await self._followed.wait()
        await trio.lowlevel.checkpoint()  # If a callback failed, that is the error to raise.
        result = self._tally.result()
        if result.status != "completed":
            reason = result.error.message if result.error else "the turn was interrupted"
            raise TurnFailed(reason, result)
        if self._output is None:
            return result
        try:
            output = msgspec.json.decode(result.answer, type=self._output)
        except msgspec.DecodeError as error:
            raise TurnFailed(f"the answer does not fit its type: {error}", result) from None
        return msgspec.structs.replace(result, output=output)

    async def steer(self, text: str) -> None:
        """Adds input, which the model reads at its next step."""
        if self._tally.ended:
            raise TriodeError("the turn has ended; run another")
        request = requests.TurnSteer(self._link.id, self.id, (TextInput(text),))
        with trio.CancelScope(shield=True):
            landed = (await self._link.client.call(request)).turn_id
            if landed != self.id:  # It began a turn that nobody would follow.
                await self._interrupt(landed)
                raise TriodeError("the turn has ended; run another")

    async def interrupt(self) -> None:
        """Returns once the turn's commands are dead."""
        if not self._tally.ended:
            await self._interrupt(self.id)

    async def _interrupt(self, turn_id: str) -> None:
        with suppress(TriodeError):  # It ended by itself meanwhile.
            await self._link.client.call(requests.TurnInterrupt(self._link.id, turn_id))

    async def _follow(self, nursery: trio.Nursery) -> None:
        """Shielded, so that callbacks also see the end of a turn that was cancelled."""
        try:
            with self._following:
                while not self._tally.ended:
                    await self._take(await self._link.next_event(), nursery)
                if on_turn_end := self._link.options.get("on_turn_end"):
                    await settled(on_turn_end(self._tally.result()))
        except BaseException:
            nursery.cancel_scope.cancel()  # Before a reader can take this for the end.
            raise
        finally:
            self._link.usage = self._tally.usage
            self._to_reader.close()
            self._followed.set()

    async def _wind_down(self) -> None:
        with trio.move_on_after(_WIND_DOWN_SECONDS, shield=True):
            await self.interrupt()
            await self._followed.wait()
        self._following.cancel()
        for question in self._questions.values():
            question.cancel()

    async def _take(self, event: Event | Question, nursery: trio.Nursery) -> None:
        match event:
            case Question() if event.request.turn_id == self.id:
                self._questions[event.id] = trio.CancelScope()
                nursery.start_soon(self._answer, event, self._questions[event.id])
            case Question():
                event.reply.fail(TriodeError("Nobody is here to answer."))
            case notifications.QuestionResolved():
                self._questions.pop(event.request_id, trio.CancelScope()).cancel()
            case notifications.TokenUsageUpdated() if event.turn_id != self.id:
                self._tally.add_earlier(event.token_usage)
            case _ if _turn_of(event) in (None, self.id):
                self._tally.add(event)
                if self._streamed:
                    self._to_reader.send_nowait(event)
                if on_event := self._link.options.get("on_event"):
                    await settled(on_event(event))

    async def _answer(self, question: Question, scope: trio.CancelScope) -> None:
        with scope:
            await self._link.answerer.answer(question)


def _turn_of(event: Event) -> str | None:
    if isinstance(event, notifications.TurnStarted | notifications.TurnCompleted):
        return event.turn.id
    return event.turn_id if isinstance(event, notifications.TurnEvent) else None


# MERGED ui/api/router: Sorts one client's events by thread, so that many threads can run on it at once.
class Router:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._mailboxes: dict[str, trio.MemorySendChannel[ServerEvent]] = {}
        # A new thread may warn before its id is known here.
        self._early: defaultdict[str, list[ServerEvent]] = defaultdict(list)

    def open_mailbox(self, thread_id: str) -> trio.MemoryReceiveChannel[ServerEvent]:
        """Unbounded: a slow reader must not stall other threads, and a turn's limits bound it."""
        if thread_id in self._mailboxes:
            raise TriodeError(f"thread {thread_id} is already open here")
        self._mailboxes[thread_id], mailbox = trio.open_memory_channel[ServerEvent](math.inf)
        for event in self._early.pop(thread_id, ()):
            self._mailboxes[thread_id].send_nowait(event)
        return mailbox

    def close_mailbox(self, thread_id: str) -> None:
        if mailbox := self._mailboxes.pop(thread_id, None):
            mailbox.close()

    async def run(self, scope: trio.CancelScope) -> None:
        with scope:
            try:
                while True:
                    for event in await self.client.receive():
                        self._route(event)
            finally:
                for thread_id in list(self._mailboxes):
                    self.close_mailbox(thread_id)

    def _route(self, event: ServerEvent) -> None:
        about = event.request if isinstance(event, Question) else event
        thread_id = getattr(about, "thread_id", "")
        if mailbox := self._mailboxes.get(thread_id):
            mailbox.send_nowait(event)
        elif isinstance(event, Question):
            event.reply.fail(TriodeError("Nobody is here to answer."))
        elif isinstance(event, ThreadWarning):
            self._early[thread_id].append(event)
        elif isinstance(event, ThreadClosed):
            self._early.pop(thread_id, None)


# MERGED ui/api/thread: A conversation that takes one turn at a time.
# Text, or several parts: text, the path of an image, or the protocol's own inputs.
Prompt = str | Sequence[str | PathLike[str] | items.Input]
_CLOSING_SECONDS = 15


class ThreadLink:
    """What a thread's turns share."""

    def __init__(
        self, router: Router, thread_id: str, options: ThreadOptions, answerer: Answerer
    ) -> None:
        self.id = thread_id
        self.router = router
        self.client = router.client
        self.options = options
        self.answerer = answerer
        self.usage: threads.TokenUsage | None = None
        self._mailbox = router.open_mailbox(thread_id)

    async def next_event(self) -> ServerEvent:
        event = await anext(self._mailbox, None)
        if event is None or isinstance(event, ThreadClosed):
            raise TriodeError(f"thread {self.id} was closed before its turn ended")
        return event


class Thread:
    """From `Agent.start` or `Agent.resume`. It stays loaded until it or its agent is closed."""

    def __init__(self, link: ThreadLink, settings: threads.ThreadSettings) -> None:
        self.id = link.id
        self.settings = settings
        self._link = link
        self._busy = False
        self._closed = False

    @overload
    async def run(self, prompt: Prompt, *, output: type[Output]) -> Result[Output]: ...
    @overload
    async def run(self, prompt: Prompt, *, output: None = None) -> Result[None]: ...
    @overload
    async def run(self, prompt: Prompt, *, output: Schema) -> Result[Any]: ...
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
        return self._turn(prompt, output, streamed=True)

    async def history(self) -> tuple[threads.Turn, ...]:
        """The stored turns with their items, oldest first."""
        read = await self._link.client.call(requests.ThreadRead(self.id, include_turns=True))
        return read.thread.turns

    async def aclose(self) -> None:
        """Unloads the thread and ends its background jobs. It can be resumed."""
        if self._closed:
            return
        self._closed = True
        with trio.move_on_after(_CLOSING_SECONDS, shield=True), suppress(TriodeError):
            await self._link.client.call(requests.ThreadUnsubscribe(self.id))
        self._link.router.close_mailbox(self.id)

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
            request = await self._request(prompt, output)
            kind = Any if isinstance(output, dict) else output
            async with open_plain_nursery() as nursery:
                await trio.lowlevel.checkpoint_if_cancelled()
                with trio.CancelScope(shield=True):  # Without its id it could not be interrupted.
                    began = (await self._link.client.call(request)).turn
                turn: Turn[Any] = Turn(self._link, began, kind, streamed)
                nursery.start_soon(turn._follow, nursery)
                try:
                    yield turn
                finally:
                    await turn._wind_down()
        finally:
            self._busy = False

    async def _request(self, prompt: Prompt, output: Any) -> requests.TurnStart:
        parts = [_input(part) for part in ([prompt] if isinstance(prompt, str) else prompt)]
        if context := self._link.options.get("context"):
            text = "\n".join(part.text for part in parts if isinstance(part, items.TextInput))
            if added := await call(context, text):
                parts.append(items.TextInput(f"<context>\n{added}\n</context>"))
        as_given = output is None or isinstance(output, dict)
        schema = output if as_given else schema_of(output, strict=True)
        return requests.TurnStart(self.id, input=tuple(parts), output_schema=schema)


def _input(part: str | PathLike[str] | items.Input) -> items.Input:
    if isinstance(part, str):
        return items.TextInput(part)
    if isinstance(part, PathLike):
        return items.LocalImageInput(fspath(part))
    if isinstance(part, items.Input):
        return part
    raise TypeError(f"a prompt is made of texts and image paths, not {type(part).__name__}")

"""The stream reader: one request to the model goes in, and the events of its response come out.

`read_stream` is the actor, started anew for each request. It hides the network from the turn:
it retries, waits out rate limits and renews keys, and always ends with one `Finished` or `Failed`.
A turn builds its requests, and counts what they cost, with a `Sampler`.
"""

import logging
import random
import time
from contextlib import suppress

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.providers import telemetry
from triode.actors.providers.attempt import Attempt, Emit
from triode.actors.providers.model import Model
from triode.actors.transcript_writer import Journal
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Hosted, Message, ToolCall, text_of
from triode.pipeline.limits import Budget
from triode.pipeline.protocol.notifications import TokenUsageUpdated
from triode.pipeline.protocol.threads import TokenUsage
from triode.pipeline.sampling import (
    Failed,
    Finished,
    ItemDone,
    ModelRequest,
    Notice,
    Retrying,
    StreamEvent,
    Usage,
    Wasted,
)
from triode.pipeline.transcript.records import UsageRecord
from triode.pipeline.transcript.state import ThreadState
from triode.pipeline.transcript.views import token_counts
from triode.pipeline.wire.faults import OMISSION_NOTICES, Fault, jittered, with_advice
from triode.pipeline.wire.parser import Parser

_log = logging.getLogger(__name__)
_WARM_UP_SECONDS = 20


async def read_stream(
    model: Model, request: ModelRequest, events: trio.MemorySendChannel[list[StreamEvent]]
) -> None:
    """Sends batches of events, the last of them one `Finished` or `Failed`, and closes the channel.

    An empty batch means that the request has been sent, so the receiver can prepare for calls.
    Cancelling this task drops the request. So does closing the receiver, at the next batch.
    """
    try:
        with events:
            await events.send([await _RetryingRequest(model, request, events.send).run()])
    except* trio.BrokenResourceError:
        _log.debug("Nobody reads the response any more.")


async def warm_up(model: Model, request: ModelRequest) -> None:
    """Opens the provider's WebSocket, if it has one, and sends the tools and instructions ahead."""
    socket = model.connection.socket
    if socket is None or socket.lock.locked():
        return

    async def ignore(events: list[StreamEvent]) -> None:
        pass

    model.warming_up = True
    try:
        with suppress(TriodeError), trio.move_on_after(_WARM_UP_SECONDS):
            await Attempt(model, replace(request, purpose="warm_up"), ignore).over_socket(socket)
    finally:
        model.warming_up = False


class Sample(Struct, frozen=True):
    """The outcome of `sample_once`."""

    text: str  # Empty unless the response was finished.
    usage: Usage = Usage()
    failure: Failed | None = None
    compaction: Hosted | None = None
    has_calls: bool = False


async def sample_once(model: Model, request: ModelRequest) -> Sample:
    """Makes a request outside the turn's steps, such as for a summary, and collects its text."""
    to_here, events = trio.open_memory_channel[list[StreamEvent]](1)
    texts: list[str] = []
    sample, compaction, has_calls = Sample(""), None, False
    spent = Usage()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(read_stream, model, request, to_here)
        async for batch in events:
            for event in batch:
                match event:
                    case ItemDone(Message() as message):
                        texts.append(text_of(message.content))
                    case ItemDone(Hosted(kind="compaction") as hosted):
                        compaction = hosted
                    case ItemDone(ToolCall()):
                        has_calls = True
                    case Wasted():
                        spent += event.usage
                    case Finished():
                        spent += event.usage
                        sample = Sample("\n".join(texts) if event.reason == "done" else "")
                    case Failed():
                        sample = Sample("", failure=event)
    return replace(sample, usage=spent, compaction=compaction, has_calls=has_calls)


class Sampler:
    """One turn's use of its model: it builds each request, and accounts for what it cost."""

    def __init__(
        self, journal: Journal, model: Model, template: ModelRequest, overhead: int, budget: Budget
    ) -> None:
        """`template` is a request with no history, which takes `overhead` tokens."""
        self.model = model
        self.overhead = overhead
        self.budget = budget
        self._journal = journal
        self._template = template

    @property
    def tokens_used(self) -> int:
        """How much of the context window the next request would take."""
        return self._journal.state.tokens_used(self.overhead)

    def request(self) -> ModelRequest:
        return replace(self._template, items=tuple(self._journal.state.history))

    async def count(self, usage: Usage, step: bool) -> None:
        """Records a response's usage, and charges it to the turn's budget."""
        await self.model.wait_for_price()
        model, cost = self.model, self.model.cost(usage)
        if step and not usage.total:  # Limits must also hold on a server that reports no usage.
            estimate = Usage(input=self.tokens_used)
            self.budget.spend(estimate, estimated := model.cost(estimate))
            cost = None if estimated else cost  # It was not free, and what it cost is not known.
        else:
            self.budget.spend(usage, cost)
        await self._journal.record(UsageRecord(time.time(), model.name, usage, cost, step))
        await self.report_usage()

    async def report_usage(self) -> None:
        await self._journal.record(usage_update(self._journal.state, self.model, self.overhead))


def usage_update(state: ThreadState, model: Model, overhead: int) -> TokenUsageUpdated:
    usage = TokenUsage(
        total=token_counts(state.usage),
        last=token_counts(state.last_usage),
        model_context_window=model.facts.context_window,
        context_tokens=state.tokens_used(overhead),
        cost=state.cost,
    )
    return TokenUsageUpdated(state.header.id, state.last_turn_id, usage)


class _RetryingRequest:
    """Sends one request until it succeeds or fails for good.

    If a broken response had already delivered whole items, their calls may be running. Then the
    request is not repeated: it ends as unfinished, and the turn goes on with a new step.
    """

    def __init__(self, model: Model, request: ModelRequest, emit: Emit) -> None:
        self._model = model
        self._connection = model.connection
        self._request = request
        self._emit = emit
        self._failures = model.carried_failures.pop(request.turn_id, 0)
        self._renewed_key = False

    async def run(self) -> Finished | Failed:
        with telemetry.request_span(self._model) as span:
            try:
                ending = await self._until_it_ends()
            except TriodeError as error:
                ending = Failed("auth", str(error))
            span.end_request(ending)
        return ending

    async def _until_it_ends(self) -> Finished | Failed:
        while self._model.notices:
            await self._emit([Notice(self._model.notices.pop(0))])
        while True:
            await self._cool_down()
            response = await Attempt(self._model, self._request, self._emit).run()
            if isinstance(response.outcome, Finished):
                return await self._finish(response.outcome, response)
            assert response.outcome
            fault = replace(
                response.outcome, message=self._connection.redact(response.outcome.message)
            )
            _log.info("A request to %s failed: %s", self._model.provider_id, fault)
            if not response.items:
                await self._report_waste(response)
                if await self._adapt_request(fault):
                    continue
            if not await self._back_off(fault):
                if response.items:
                    await self._report_waste(response)
                return with_advice(fault, self._connection.endpoint, self._failures)
            if response.items:
                self._model.carried_failures[self._request.turn_id] = self._failures
                return Finished(response.usage, "more")

    async def _report_waste(self, response: Parser) -> None:
        if response.usage.total:
            await self._emit([Wasted(response.usage)])

    async def _finish(self, finished: Finished, response: Parser) -> Finished | Failed:
        """After a cut prompt, work can go on in a shorter history, but an answer must not stand."""
        if problem := self._model.truncation.problem(self._request, finished.usage.input):
            await self._report_waste(response)
            has_calls = ToolCall in map(type, response.items)
            return Failed("overflow" if has_calls else "request", problem)
        return finished

    async def _adapt_request(self, fault: Fault) -> bool:
        """Changes what the server objected to, if triode can. Each change happens only once."""
        # AWS answers 403 to credentials that have expired.
        is_stale = fault.status == 401 or (fault.status == 403 and "expired" in fault.message)
        if is_stale and not self._renewed_key:
            self._renewed_key = True
            return self._connection.renew_key()
        if not fault.objection or not self._model.encoder.leave_out(fault.objection, self._request):
            return False
        if notice := OMISSION_NOTICES.get(fault.objection):
            await self._emit([Notice(f"{notice} The server said: {fault.message}")])
        return True

    async def _back_off(self, fault: Fault) -> bool:
        self._failures += 1
        delay = self._connection.policy.delay(fault, self._failures)
        if delay is None:
            return False
        if fault.kind == "rate" or fault.delay is not None:
            self._connection.cool_down.extend(delay)
        await self._wait(fault.message, delay, fault.status)
        return True

    async def _cool_down(self) -> None:
        while remaining := self._connection.cool_down.remaining:
            await self._wait("The provider asked for a pause.", remaining)

    async def _wait(self, cause: str, least: float, status: int | None = None) -> None:
        delay = jittered(least, random.random())
        retries = self._connection.policy.retries
        await self._emit([Retrying(cause, max(1, self._failures), max(1, retries), delay, status)])
        await trio.sleep(delay)

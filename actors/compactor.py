"""The compactor. It summarises old history beside the turn, and never comes back empty."""

import logging
import time
from typing import TYPE_CHECKING, Literal

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.providers.model import Model
from triode.actors.stream_reader import Sample, sample_once
from triode.actors.system.channels import Reply
from triode.actors.system.clock import new_id
from triode.actors.transcript_writer import Journal
from triode.pipeline import compaction
from triode.pipeline.compaction import Window
from triode.pipeline.history import Hosted, Message, tokens_in
from triode.pipeline.prompt import notes
from triode.pipeline.protocol.errors import ModelFailed
from triode.pipeline.protocol.items import ContextCompaction
from triode.pipeline.sampling import Failed, ModelRequest, Usage
from triode.pipeline.transcript.records import UsageRecord

if TYPE_CHECKING:
    from triode.actors.turn.turn import Turn


# MERGED actors/compactor: The compactor. It summarises old history beside the turn, and never comes back empty.
_log = logging.getLogger(__name__)
_TRIES = 3


class Summary(Struct, frozen=True):
    text: str
    usage: Usage
    hosted: Hosted | None = None
    mechanical: bool = False


class SummaryJob(Struct, frozen=True):
    model: Model
    # The turn's own request, cut to the older items, so that the provider's cache serves it.
    request: ModelRequest
    ask: Message
    plain: bool  # With no focus or prompt of the user's, which a provider's own would ignore.
    window: Window
    reply: Reply[Summary]
    scope: trio.CancelScope


async def run_compactor(journal: Journal, jobs: trio.MemoryReceiveChannel[SummaryJob]) -> None:
    async for job in jobs:
        with job.scope, job.reply.catching():
            job.reply.send(await _summarise(job, journal))


async def _summarise(job: SummaryJob, journal: Journal) -> Summary:
    older, model, spent = job.request.items, job.model, Usage()

    async def ask(request: ModelRequest) -> Sample:
        nonlocal spent
        sample = await sample_once(model, request)
        if sample.failure is None:
            spent += sample.usage
            cost = model.cost(sample.usage)
            await journal.record(
                UsageRecord(time.time(), model.name, sample.usage, cost, step=False)
            )
        return sample

    digest = compaction.digest(older, job.window.summary // 2)
    if model.facts.remote_compaction and job.plain:
        sample = await ask(replace(job.request, purpose="compact"))
        if sample.compaction:  # Only its issuer can read it; the digest is for any other.
            return Summary(digest, spent, sample.compaction)
    items = list(older)
    for _ in range(_TRIES):
        sample = await ask(replace(job.request, items=(*items, job.ask), tool_choice="none"))
        if compaction.useful(sample.text, older, job.window):
            return Summary(sample.text, spent)
        if not (sample.failure and sample.failure.kind == "overflow"):
            break
        items = compaction.halved(items)
    _log.warning("no usable summary: %s", sample.failure or f"{len(sample.text)} characters")
    return Summary(digest, spent, mechanical=True)


# MERGED actors/turn/room: Keeps the history inside the model's window, by giving the compactor its work in good time.
_MOST_OVERFLOWS = 4  # In a row, with no response between them.


class _Pending(Struct, frozen=True):
    split: int  # History only grows meanwhile, so this stays true.
    job: SummaryJob
    manual: bool


class ContextWindow:
    """It lasts for the session: a summary begun in one turn may serve the next."""

    def __init__(self, journal: Journal, to_compactor: trio.MemorySendChannel[SummaryJob]) -> None:
        self._journal = journal
        self._state = journal.state
        self._to_compactor = to_compactor
        self._pending: _Pending | None = None
        self._learned: dict[str, int] = {}  # Windows that proved smaller than was thought.
        self._overflows = 0

    def window(self, turn: "Turn") -> Window:
        model = turn.setup.model
        size = model.facts.context_window
        return Window.of(min(size, self._learned.get(model.name, size)), turn.config)

    async def make(self, turn: "Turn") -> None:
        """Before each request. It waits for a summary only if the request would not fit."""
        window = self.window(turn)
        if self._pending and self._pending.job.reply.answered:
            await self._finish(turn)
        due = self._pending is None and self._used(turn) >= window.threshold
        # Without a least gain, a history that cannot shrink would be summarised at each step.
        if due and await self._begin(turn, window.recent, least_gain=window.threshold // 5):
            if notes.WINDOW_NEARLY_FULL in self._state.latest_by_topic.values():
                await self._finish(turn)  # The last was paid for and lost, as when `exec` ends.
            else:
                await self._journal.add_history(notes.WINDOW_NEARLY_FULL)
        if self._pending and self._used(turn) >= window.usable:
            await self._finish(turn)
        if (excess := self._used(turn) - window.usable) > 0:  # Some servers would cut it silently.
            await self._clip(window, least_gain=excess)

    def fitted(self) -> None:
        self._overflows = 0

    async def recover(self, turn: "Turn", overflow: Failed) -> None:
        """After the provider refused a request as too long. Raises if nothing more can go."""
        self._overflows += 1
        used, name = self._used(turn), turn.setup.model.name
        learned = self._learned.get(name)
        self._learned[name] = min(overflow.window or used, used * 9 // 10)
        window = self.window(turn)
        if self._pending or await self._begin(turn, window.recent, least_gain=used // 10):
            await self._finish(turn)
        if self._used(turn) >= min(window.usable, used):
            await self._clip(window, least_gain=1)
        if self._used(turn) >= used or self._overflows > _MOST_OVERFLOWS:
            self._overflows = 0
            self._learned[name] = overflow.window or learned or used
            advice = "Compaction cannot make it fit; shorten the input or use a larger window."
            raise ModelFailed(replace(overflow, message=f"{overflow.message}\n{advice}"))

    async def compact_now(self, turn: "Turn", focus: str | None) -> None:
        self.abandon()
        if await self._begin(turn, keep=0, least_gain=1, focus=focus):
            await self._finish(turn)
        else:
            await self._journal.warn("There is nothing to compact yet.")

    def abandon(self) -> None:
        if self._pending:
            self._pending.job.scope.cancel()
            self._pending = None

    async def _tell_extensions(
        self, turn: "Turn", stage: Literal["before", "after"], manual: bool
    ) -> None:
        for extension in turn.around.extensions:
            await extension.on_compaction(turn, stage, "manual" if manual else "auto")

    def _used(self, turn: "Turn") -> int:
        return self._state.tokens_used(turn.setup.overhead)

    async def _clip(self, window: Window, least_gain: int) -> None:
        smaller = compaction.clipped(self._state.conversation(), window.recent)
        if tokens_in(self._state.history) - tokens_in(smaller.history) >= least_gain:
            await self._journal.record(self._state.checkpoint(smaller))

    async def _begin(
        self, turn: "Turn", keep: int, least_gain: int, focus: str | None = None
    ) -> bool:
        window, conversation = self.window(turn), self._state.conversation()
        history = conversation.history
        # Sizes here are estimates, so scale by what the provider really counted.
        scale = min(1, (tokens_in(history) + turn.setup.overhead) / self._used(turn))
        split = compaction.choose_split(history, int(keep * scale))
        if compaction.gain(conversation, split, window) < max(1, least_gain * scale * scale):
            return False
        request = replace(turn.request(), items=history[:split], output_schema=None)
        ask = compaction.summary_request(window, turn.config, focus)
        plain = not (focus or turn.config.compact_prompt)
        job = SummaryJob(turn.setup.model, request, ask, plain, window, Reply(), trio.CancelScope())
        await self._tell_extensions(turn, "before", manual=not keep)
        await self._to_compactor.send(job)
        self._pending = _Pending(split, job, manual=not keep)
        return True

    async def _finish(self, turn: "Turn") -> None:
        assert self._pending
        pending, item, before = self._pending, ContextCompaction(new_id()), self._used(turn)
        await self._journal.start(item)
        try:
            summary = await pending.job.reply.wait()
            conversation = compaction.compacted(
                self._state.conversation(),
                pending.split,
                summary.text,
                self.window(turn),
                summary.hosted,
            )
            await self._journal.record(self._state.checkpoint(conversation))
            item = replace(item, tokens_before=before, tokens_after=self._used(turn))
        finally:
            self.abandon()
            await self._journal.complete(item)
        turn.budget.spend(summary.usage, pending.job.model.cost(summary.usage))
        await turn.report_usage()
        await self._tell_extensions(turn, "after", pending.manual)
        if summary.mechanical:
            await self._journal.warn(
                "The model gave no usable summary, so old history was trimmed."
            )

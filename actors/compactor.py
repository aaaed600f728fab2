"""The compactor, which summarises old history, and the `ContextWindow` that gives it its jobs.

Compaction runs beside the turn, so that the turn seldom waits for it:

1. When the history passes a threshold, the window picks a split point, and sends the items
   before it to the compactor. The turn goes on.
2. The compactor asks the model for a summary. If it gets no usable one, it makes a digest, which
   is a shortened log of those items, so a job always has a result.
3. Before a later request, the window replaces those items with the summary. History only grows
   meanwhile, so the split point is still right.

The turn waits for step 2 only if its next request would not fit. An interrupt or a rewind
cancels the job. pipeline/compaction.py decides what is kept.
"""

import logging
import time
from collections.abc import Awaitable, Callable
from typing import Literal

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.providers.model import Model
from triode.actors.stream_reader import Sample, Sampler, sample_once
from triode.actors.system.channels import Reply
from triode.actors.system.clock import new_id
from triode.actors.transcript_writer import Journal
from triode.pipeline import compaction
from triode.pipeline.compaction import Window
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Settings
from triode.pipeline.history import Hosted, Message, tokens_in
from triode.pipeline.prompt import notes
from triode.pipeline.protocol.errors import ModelFailed
from triode.pipeline.protocol.items import ContextCompaction
from triode.pipeline.sampling import Failed, ModelRequest, Usage
from triode.pipeline.transcript.records import UsageRecord

_log = logging.getLogger(__name__)
_TRIES = 3
_MOST_OVERFLOWS = 4  # In a row, with no response between them.
_CANNOT_FIT = "Compaction cannot make it fit; shorten the input or use a larger window."

OnCompaction = Callable[[Literal["before", "after"], Literal["manual", "auto"]], Awaitable[None]]
Written = Callable[[], Awaitable[tuple[str, ...]]]  # Lists files that the turn has changed.


class Summary(Struct, frozen=True):
    """What replaces the older items."""

    text: str
    usage: Usage
    hosted: Hosted | None = None  # The provider's own compaction, which only it can read.
    mechanical: bool = False  # The text is a digest, since the model gave no usable summary.


class SummaryJob(Struct, frozen=True):
    """A request to the compactor. Cancelling `scope` drops it."""

    model: Model
    # The turn's own request, cut to the older items, so that the provider's cache serves it.
    request: ModelRequest
    ask: Message
    # The user gave no focus or prompt, both of which a provider's own compaction would ignore.
    may_use_provider: bool
    window: Window
    reply: Reply[Summary]
    scope: trio.CancelScope


async def run_compactor(journal: Journal, jobs: trio.MemoryReceiveChannel[SummaryJob]) -> None:
    """The actor. It takes one job at a time, until `jobs` is closed."""
    async for job in jobs:
        with job.scope, job.reply.catching():
            job.reply.send(await _summarise(job, journal))


async def _summarise(job: SummaryJob, journal: Journal) -> Summary:
    older, model, spent = job.request.items, job.model, Usage()

    async def ask(request: ModelRequest) -> Sample:
        nonlocal spent
        sample = await sample_once(model, request)
        if sample.failure is None or sample.usage.total:
            spent += sample.usage
            cost = model.cost(sample.usage)
            await journal.record(
                UsageRecord(time.time(), model.name, sample.usage, cost, step=False)
            )
        return sample

    digest = compaction.fallback_summary(older, job.window.summary // 2)
    if model.facts.remote_compaction and job.may_use_provider:
        sample = await ask(replace(job.request, purpose="compact"))
        if sample.compaction:  # The digest serves if the user changes provider.
            return Summary(digest, spent, sample.compaction)
    items = list(older)
    # On Claude, a change of `tool_choice` would have the whole history read at the full price.
    is_claude = model.target.wire == "anthropic" or "claude" in model.name
    request = job.request if is_claude else replace(job.request, tool_choice="none")
    for _ in range(_TRIES):
        sample = await ask(replace(request, items=(*items, job.ask)))
        if sample.has_calls and request.tool_choice != "none":
            request = replace(request, tool_choice="none")
            continue
        if compaction.is_useful(sample.text, older, job.window):
            return Summary(sample.text, spent)
        if not (sample.failure and sample.failure.kind == "overflow"):
            break
        items = compaction.halved(items)
    _log.warning("no usable summary: %s", sample.failure or f"{len(sample.text)} characters")
    return Summary(digest, spent, mechanical=True)


class _Pending(Struct, frozen=True):
    split: int  # How many items of the history the summary replaces.
    job: SummaryJob
    manual: bool


class ContextWindow:
    """Keeps a thread's history small enough for its model.

    It belongs to the session, so a summary that is begun in one turn can serve the next.
    """

    _sampler: Sampler
    _config: Config
    _cwd: str
    _written: Written | None

    def __init__(
        self,
        journal: Journal,
        to_compactor: trio.MemorySendChannel[SummaryJob],
        on_compaction: OnCompaction,
    ) -> None:
        self._journal = journal
        self._state = journal.state
        self._to_compactor = to_compactor
        self._on_compaction = on_compaction
        self._pending: _Pending | None = None
        self._learned: dict[str, int] = {}  # By model: a window that proved smaller than stated.
        self._overflows = 0

    def begin_turn(self, sampler: Sampler, settings: Settings, written: Written | None) -> None:
        self._sampler, self._config = sampler, settings.config
        self._cwd, self._written = str(settings.caller.cwd), written

    @property
    def size(self) -> Window:
        model = self._sampler.model
        stated = model.facts.context_window
        return Window.of(min(stated, self._learned.get(model.name, stated)), self._config)

    async def compact_if_needed(self) -> None:
        """Call before each request. It waits for a summary only if the request would not fit."""
        window = self.size
        if self._pending and self._pending.job.reply.answered:
            await self._apply_summary()
        due = self._pending is None and self._used >= window.threshold
        # Without `least_gain`, a history that cannot shrink would be summarised at each step.
        if due and await self._request_summary(window.recent, least_gain=window.threshold // 5):
            if notes.WINDOW_NEARLY_FULL in self._state.latest_by_topic.values():
                # The note shows that an earlier summary was begun and never used, as happens when
                # `exec` exits first. Waiting keeps a series of short runs from paying again.
                await self._apply_summary()
            else:
                await self._journal.add_history(notes.WINDOW_NEARLY_FULL)
        if self._pending and self._used >= window.usable:
            await self._apply_summary()
        if (excess := self._used - window.usable) > 0:  # Some servers would cut it silently.
            await self._shorten_results(window, least_gain=excess)
        if (size := self._sampler.model.truncation.limit) and self._used > size:
            problem = f"The prompt has about {self._used:,} tokens, and the window {size:,}."
            raise ModelFailed(Failed("overflow", f"{problem}\n{_CANNOT_FIT}"))

    async def compact_now(self, focus: str | None) -> None:
        self.cancel_summary()
        if await self._request_summary(keep=0, least_gain=1, focus=focus):
            await self._apply_summary()
        else:
            await self._journal.warn("There is nothing to compact yet.")

    async def recover_from(self, overflow: Failed) -> None:
        """Shrinks a history that the provider refused as too long. Raises if it cannot."""
        self._overflows += 1
        used, name = self._used, self._sampler.model.name
        learned = self._learned.get(name)
        self._learned[name] = min(overflow.window or used, used * 9 // 10)
        window = self.size
        if self._pending or await self._request_summary(window.recent, least_gain=used // 10):
            await self._apply_summary()
        if self._used >= min(window.usable, used):
            await self._shorten_results(window, least_gain=1)
        if self._used >= used or self._overflows > _MOST_OVERFLOWS:
            self._overflows = 0
            self._learned[name] = overflow.window or learned or used
            raise ModelFailed(replace(overflow, message=f"{overflow.message}\n{_CANNOT_FIT}"))

    def reset_overflows(self) -> None:
        """Call after a request that the provider accepted."""
        self._overflows = 0

    def cancel_summary(self) -> None:
        if self._pending:
            self._pending.job.scope.cancel()
            self._pending = None

    @property
    def _used(self) -> int:
        return self._sampler.tokens_used

    async def _shorten_results(self, window: Window, least_gain: int) -> None:
        smaller = compaction.clipped(self._state.conversation(), window.recent)
        if tokens_in(self._state.history) - tokens_in(smaller.history) >= least_gain:
            await self._journal.record(self._state.state_record(smaller))

    async def _request_summary(self, keep: int, least_gain: int, focus: str | None = None) -> bool:
        """Asks the compactor to summarise all but the last `keep` tokens.

        Returns False, without asking, if that would save fewer than `least_gain` tokens.
        """
        sampler, window, conversation = self._sampler, self.size, self._state.conversation()
        history = conversation.history
        # Sizes here are estimates, so scale by what the provider really counted.
        scale = min(1, (tokens_in(history) + sampler.overhead) / self._used)
        split = compaction.choose_split(history, int(keep * scale))
        if compaction.tokens_freed(conversation, split, window) < max(
            1, least_gain * scale * scale
        ):
            return False
        job = SummaryJob(
            model=sampler.model,
            request=replace(sampler.request(), items=history[:split], output_schema=None),
            ask=compaction.summary_request(window, self._config, focus),
            may_use_provider=not (focus or self._config.compact_prompt),
            window=window,
            reply=Reply(),
            scope=trio.CancelScope(),
        )
        await self._on_compaction("before", "auto" if keep else "manual")
        await self._to_compactor.send(job)
        self._pending = _Pending(split, job, manual=not keep)
        return True

    async def _apply_summary(self) -> None:
        """Waits for the pending summary, and puts it in place of the older items."""
        assert self._pending
        pending, item, before = self._pending, ContextCompaction(new_id()), self._used
        await self._journal.start(item)
        try:
            summary = await pending.job.reply.wait()
            written = await self._written() if self._written else ()
            conversation = compaction.compacted(
                self._state.conversation(),
                pending.split,
                summary.text,
                self.size,
                summary.hosted,
                written,
                self._cwd,
            )
            target = self._sampler.model.target
            if target.wire == "anthropic" and target.facts.thinking == "adaptive":
                conversation = compaction.without_reasoning(conversation)
            await self._journal.record(self._state.state_record(conversation))
            item = replace(item, tokens_before=before, tokens_after=self._used)
        finally:
            self.cancel_summary()
            await self._journal.complete(item)
        self._sampler.budget.spend(summary.usage, pending.job.model.cost(summary.usage))
        await self._sampler.report_usage()
        await self._on_compaction("after", "manual" if pending.manual else "auto")
        if summary.mechanical:
            await self._journal.warn(
                "The model gave no usable summary, so old history was trimmed."
            )

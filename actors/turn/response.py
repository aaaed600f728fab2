"""Follows one response as it streams: shows it, records it, and hands its calls to the pool."""

import base64
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from triode.actors.stream_reader import Sampler
from triode.actors.system.channels import Reply
from triode.actors.system.clock import new_id
from triode.actors.system.files import private_folder, replace_file
from triode.actors.tool_pool import CallRequest
from triode.actors.tools.patch import outline
from triode.actors.transcript_writer import Journal
from triode.pipeline import history, sampling
from triode.pipeline.history import Hosted, Message, Text, ToolCall, ToolResult, text_of
from triode.pipeline.patch import PatchParser
from triode.pipeline.prompt import notes
from triode.pipeline.protocol import errors, items, notifications
from triode.pipeline.protocol.notifications import PatchUpdated
from triode.pipeline.sampling import CallDelta
from triode.pipeline.tools import admitted
from triode.pipeline.transcript.records import HistoryRecord, ResultRecord, StepEndRecord
from triode.pipeline.turn_config import TurnConfig

if TYPE_CHECKING:
    from triode.pipeline.output_schema import OutputSchema

# The most files that a patch's preview lists. Each update repeats the whole list.
_MOST_NAMED_FILES = 100
_BEGIN = "*** Begin Patch"


class Response:
    """One step's response. It turns the stream's events into records, items and calls.

    `close` must follow `follow`, however that ends: it completes each open item, and gives a
    result to each call that never began, so the history stays valid for the next request.
    """

    def __init__(
        self, journal: Journal, sampler: Sampler, config: TurnConfig, schema: "OutputSchema | None"
    ) -> None:
        self.end: sampling.Finished | sampling.Failed | None = None
        self.answer: items.AgentMessage | None = None  # The last whole message.
        self._journal = journal
        self._sampler = sampler
        self._home = config.settings.caller.home
        self._schema = schema
        self._calls: dict[str, CallRequest] = {}
        self._message: items.AgentMessage | None = None
        self._text: list[str] = []
        self._reasoning: items.Reasoning | None = None
        self._summary_index = -1
        self._patches: dict[str, _PatchPreview] = defaultdict(
            lambda: _PatchPreview(journal, Path(config.remote.cwd) if config.remote else config.cwd)
        )

    @property
    def wants_more(self) -> bool:
        unfinished = isinstance(self.end, sampling.Finished) and self.end.reason != "done"
        return unfinished or bool(self._calls)

    @property
    def hit_output_limit(self) -> bool:
        return isinstance(self.end, sampling.Finished) and self.end.reason == "length"

    async def calls_and_results(self) -> list[tuple[ToolCall, ToolResult]]:
        return [(request.call, await request.result.wait()) for request in self._calls.values()]

    async def follow(
        self,
        events: trio.MemoryReceiveChannel[list[sampling.StreamEvent]],
        to_pool: trio.MemorySendChannel[CallRequest],
        on_request_sent: Callable[[], None],
        on_script: Callable[[], None],
    ) -> None:
        with to_pool:
            async for batch in events:
                if not batch:
                    on_request_sent()
                for event in batch:
                    match event:
                        case sampling.ItemDone(ToolCall() as call):
                            await to_pool.send(await self._record_call(call, event.cut_off))
                        case sampling.CallDelta(name="exec"):
                            on_script()
                        case _:
                            await self._follow(event)

    async def close(self) -> None:
        """Ends the step. Text that was cut short stays in the history, marked as cut."""
        await self._drop_reasoning()
        if self._message:
            text = "".join(self._text)
            kept = [HistoryRecord(Message("assistant", (Text(text + notes.CUT),)))] if text else []
            await self._journal.complete(replace(self._message, text=text, cut=True), *kept)
        unstarted = (
            ResultRecord(request.call.failed(notes.NOT_STARTED))
            for request in self._calls.values()
            if not request.result.answered
        )
        await self._journal.record(*unstarted, StepEndRecord())
        if self.hit_output_limit:
            await self._journal.add_history(notes.OUTPUT_LIMIT)

    async def _follow(self, event: sampling.StreamEvent) -> None:
        journal = self._journal
        match event:
            case sampling.TextDelta():
                message = await self._open_message(event.phase)
                self._text.append(event.text)
                await journal.stream(
                    notifications.AgentMessageDelta(*journal.ids, message.id, event.text)
                )
            case sampling.ReasoningDelta():
                await self._show_reasoning(event)
            case sampling.CallDelta(name="apply_patch"):
                await self._patches[event.call_id].feed(event)
            case sampling.ItemDone(Message() as message):
                await self._record_message(message)
            case sampling.ItemDone(history.Reasoning() as reasoning):
                await self._record_reasoning(reasoning)
            case sampling.ItemDone(history.Hosted() as hosted):
                await journal.emit_item(
                    _hosted_item(hosted, self._home / "images" / journal.thread_id),
                    HistoryRecord(hosted),
                )
            case sampling.Retrying():
                await self._discard_partial_items()
                await journal.record(errors.retrying(*journal.ids, event))
            case sampling.Notice():
                await journal.warn(event.message)
            case sampling.Wasted():
                await self._sampler.count(event.usage, step=False)
            case sampling.Finished():
                self.end = event
                await self._sampler.count(event.usage, step=True)
            case sampling.Failed():
                self.end = event
                await self._discard_partial_items()

    async def _record_call(self, call: ToolCall, cut_off: bool) -> CallRequest:
        if call.call_id in self._calls:
            call = replace(call, native=None)
        # Some servers reuse ids in each response, but clients and providers need unique ones.
        if not call.call_id or call.call_id in self._journal.state.call_ids:
            call = replace(call, call_id=f"call_{new_id()[-12:]}")
        call, problem = admitted(call, cut_off)
        request = self._calls[call.call_id] = CallRequest(call, Reply(), problem)
        await self._journal.add_history(call)
        return request

    async def _open_message(self, phase: history.Phase | None) -> items.AgentMessage:
        if self._message is None:
            self._message = items.AgentMessage(new_id(), phase=phase)
            await self._journal.start(self._message)
        return self._message

    async def _record_message(self, message: Message) -> None:
        text = text_of(message.content)
        if not text and not self._message:
            return
        if self._schema:
            text = self._schema.unfence(text)
        opened = await self._open_message(message.phase)
        self._message, self._text = None, []
        self.answer = replace(opened, text=text, phase=message.phase)
        await self._journal.complete(self.answer, HistoryRecord(message))

    async def _open_reasoning(self) -> items.Reasoning:
        if self._reasoning is None:
            self._reasoning, self._summary_index = items.Reasoning(new_id()), -1
            await self._journal.start(self._reasoning)
        return self._reasoning

    async def _show_reasoning(self, delta: sampling.ReasoningDelta) -> None:
        journal, index = self._journal, delta.summary_index
        where = (*journal.ids, (await self._open_reasoning()).id)
        if index is None:
            await journal.stream(notifications.ReasoningTextDelta(*where, delta.text))
            return
        if index > self._summary_index:
            self._summary_index = index
            await journal.stream(notifications.ReasoningSummaryPartAdded(*where, index))
        await journal.stream(notifications.ReasoningSummaryDelta(*where, delta.text, index))

    async def _record_reasoning(self, reasoning: history.Reasoning) -> None:
        if not (reasoning.summary or reasoning.text or self._reasoning):
            await self._journal.add_history(reasoning)
            return
        opened, self._reasoning = await self._open_reasoning(), None
        content = (reasoning.text,) if reasoning.text else ()
        shown = replace(opened, summary=reasoning.summary, content=content)
        await self._journal.complete(shown, HistoryRecord(reasoning))

    async def _drop_reasoning(self) -> None:
        if opened := self._reasoning:
            self._reasoning = None
            await self._journal.complete(opened)

    async def _discard_partial_items(self) -> None:
        await self._drop_reasoning()
        self._patches.clear()
        if opened := self._message:
            self._message, self._text = None, []
            await self._journal.complete(opened)


class _PatchPreview:
    """Names a patch's files to clients while the model is still writing it."""

    def __init__(self, journal: Journal, cwd: Path) -> None:
        self._journal = journal
        self._cwd = cwd
        self._parser = PatchParser()
        self._unfed = ""
        self._begun = False
        self._named = 0

    async def feed(self, delta: CallDelta) -> None:
        self._parser.feed(delta.text if delta.freeform else self._out_of_json(delta.text))
        operations = self._parser.operations[:_MOST_NAMED_FILES]
        if len(operations) > self._named:
            self._named = len(operations)
            changes = outline(operations, self._cwd)
            await self._journal.stream(PatchUpdated(*self._journal.ids, delta.call_id, changes))

    def _out_of_json(self, text: str) -> str:
        """Decodes only the line breaks of a JSON string, which is enough to find the headers."""
        self._unfed += text
        if not self._begun:
            _, begin, rest = self._unfed.partition(_BEGIN)
            self._begun, self._unfed = bool(begin), begin + rest or self._unfed[-len(_BEGIN) :]
            if not begin:
                return ""
        text = self._unfed.replace("\\\\", "/").replace("\\n", "\n")
        ready = text.removesuffix("\\")
        self._unfed = text[len(ready) :]
        return ready


def _hosted_item(hosted: Hosted, folder: Path) -> items.ThreadItem:
    """The item for work that the provider did itself. An image is saved in `folder`."""
    item_id = new_id()
    if hosted.kind == "web_search":
        return items.WebSearch(item_id, hosted.description)
    if hosted.kind == "compaction":
        return items.ContextCompaction(item_id)
    if hosted.image is None:
        return items.ImageGeneration(item_id, None, hosted.description, "failed")
    head, _, data = hosted.image.url.partition(";base64,")
    path = private_folder(folder) / f"{item_id}.{head.rpartition('/')[2]}"
    replace_file(path, base64.b64decode(data))
    return items.ImageGeneration(item_id, str(path), hosted.description)

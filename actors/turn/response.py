"""Follows one response as it streams: shows it, records it, and hands its calls to the pool."""

import base64
from collections import defaultdict

import trio
from msgspec.structs import replace

from triode.actors.system.clock import new_id
from triode.actors.system.files import private_folder, replace_file
from triode.actors.tool_pool import Admitted
from triode.actors.tools.patch import outline
from triode.actors.turn.turn import Turn
from triode.pipeline import history, sampling
from triode.pipeline.history import Hosted, Message, Text, ToolCall, ToolResult, text_of
from triode.pipeline.patch import PatchParser
from triode.pipeline.prompt import notes
from triode.pipeline.protocol import errors, items, notifications
from triode.pipeline.protocol.notifications import PatchUpdated
from triode.pipeline.sampling import CallDelta
from triode.pipeline.tools import admitted
from triode.pipeline.transcript.records import HistoryRecord, ResultRecord, StepEnded


# MERGED actors/turn/hosted: Shows the work that a provider did on its own side.
def shown_as(hosted: Hosted, turn: Turn) -> items.ThreadItem:
    item_id = new_id()
    if hosted.kind == "web_search":
        return items.WebSearch(item_id, hosted.description)
    if hosted.kind == "compaction":
        return items.ContextCompaction(item_id)
    if hosted.image is None:
        return items.ImageGeneration(item_id, None, hosted.description, "failed")
    head, _, data = hosted.image.url.partition(";base64,")
    folder = turn.setup.settings.caller.home / "images" / turn.journal.thread_id
    path = private_folder(folder) / f"{item_id}.{head.rpartition('/')[2]}"
    replace_file(path, base64.b64decode(data))
    return items.ImageGeneration(item_id, str(path), hosted.description)


# MERGED actors/turn/streaming_patch: Names a patch's files while the model is still writing it.
_MOST_NAMED = 100  # Each update repeats the list.
_BEGIN = "*** Begin Patch"


class StreamingPatch:
    def __init__(self, turn: Turn) -> None:
        self._journal = turn.journal
        self._cwd = turn.setup.settings.caller.cwd
        self._parser = PatchParser()
        self._unfed = ""
        self._begun = False
        self._named = 0

    async def feed(self, delta: CallDelta) -> None:
        self._parser.feed(delta.text if delta.freeform else self._out_of_json(delta.text))
        operations = self._parser.operations[:_MOST_NAMED]
        if len(operations) > self._named:
            self._named = len(operations)
            changes = outline(operations, self._cwd)
            await self._journal.stream(PatchUpdated(*self._journal.ids, delta.call_id, changes))

    def _out_of_json(self, text: str) -> str:
        """Enough of a JSON string to find the headers: its line ends."""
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


# MERGED actors/turn/response: Follows one response as it streams: shows it, records it, and hands its calls to the pool.
class Response:
    def __init__(self, turn: Turn) -> None:
        self.results: dict[str, ToolResult] = {}  # A slot for each call, which the pool fills.
        self.end: sampling.Finished | sampling.Failed | None = None
        self._turn = turn
        self._journal = turn.journal
        self._calls: dict[str, ToolCall] = {}
        self._message: items.AgentMessage | None = None
        self._text: list[str] = []
        self._reasoning: items.Reasoning | None = None
        self._summary_index = -1
        self._patches: dict[str, StreamingPatch] = defaultdict(lambda: StreamingPatch(turn))

    @property
    def wants_more(self) -> bool:
        unfinished = isinstance(self.end, sampling.Finished) and self.end.reason != "done"
        return unfinished or bool(self._calls)

    @property
    def hit_output_limit(self) -> bool:
        return isinstance(self.end, sampling.Finished) and self.end.reason == "length"

    def calls_and_results(self) -> list[tuple[ToolCall, ToolResult]]:
        return [(call, self.results[call.call_id]) for call in self._calls.values()]

    async def follow(
        self,
        events: trio.MemoryReceiveChannel[list[sampling.StreamEvent]],
        to_pool: trio.MemorySendChannel[Admitted],
    ) -> None:
        with to_pool:
            async for batch in events:
                if not batch:  # The model is at work, which leaves time to start a sandbox.
                    self._turn.around.sandbox.prepare(self._turn.setup.permissions)
                    self._turn.around.secrets.search_early(self._turn.nursery)
                for event in batch:
                    match event:
                        case sampling.ItemDone(ToolCall() as call):
                            await to_pool.send(await self._record_call(call, event.cut_off))
                        case _:
                            await self._follow(event)

    async def close(self) -> None:
        """Ends the step, however it went. Text that was cut short stays, marked as cut."""
        await self._drop_reasoning()
        if self._message:
            text = "".join(self._text)
            kept = [HistoryRecord(Message("assistant", (Text(text + notes.CUT),)))] if text else []
            await self._journal.complete(replace(self._message, text=text, cut=True), *kept)
        unstarted = (
            ResultRecord(call.failed(notes.NOT_STARTED))
            for call in self._calls.values()
            if call.call_id not in self.results
        )
        await self._journal.record(*unstarted, StepEnded())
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
                await journal.emit_item(shown_as(hosted, self._turn), HistoryRecord(hosted))
            case sampling.Retrying():
                await self._void_deltas()
                await journal.record(errors.retrying(*journal.ids, event))
            case sampling.Notice():
                await journal.warn(event.message)
            case sampling.Finished():
                self.end = event
                await self._turn.count(event.usage, step=True)
            case sampling.Failed():
                self.end = event
                await self._void_deltas()

    async def _record_call(self, call: ToolCall, cut_off: bool) -> Admitted:
        if call.call_id in self._calls:
            call = replace(call, native=None)
        # Some servers number their calls afresh each time. Clients and other providers would balk.
        if not call.call_id or call.call_id in self._journal.state.call_ids:
            call = replace(call, call_id=f"call_{new_id()[-12:]}")
        call, problem = admitted(call, cut_off)
        self._calls[call.call_id] = call
        await self._journal.add_history(call)
        return call, problem

    async def _open_message(self, phase: history.Phase | None) -> items.AgentMessage:
        if self._message is None:
            self._message = items.AgentMessage(new_id(), phase=phase)
            await self._journal.start(self._message)
        return self._message

    async def _record_message(self, message: Message) -> None:
        text = text_of(message.content)
        if not text and not self._message:
            return
        if self._turn.schema:
            text = self._turn.schema.unfence(text)
        opened = await self._open_message(message.phase)
        self._message, self._text = None, []
        self._turn.answer = replace(opened, text=text, phase=message.phase)
        await self._journal.complete(self._turn.answer, HistoryRecord(message))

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

    async def _void_deltas(self) -> None:
        await self._drop_reasoning()
        self._patches.clear()
        if opened := self._message:
            self._message, self._text = None, []
            await self._journal.complete(opened)

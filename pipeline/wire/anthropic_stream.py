"""Reads a stream in Anthropic's Messages format."""

from typing import Any, Literal

from msgspec import Struct

from triode.pipeline.history import Message, Reasoning, Text, ToolCall
from triode.pipeline.sampling import (
    CallDelta,
    Finished,
    ModelRequest,
    ReasoningDelta,
    TextDelta,
    Usage,
)
from triode.pipeline.wire import faults
from triode.pipeline.wire.parser import MAX_ITEMS, Parser, argument_text, count, keep_within
from triode.pipeline.wire.payload import Json, is_object
from triode.pipeline.wire.target import Target

_REASONS: dict[str, Literal["done", "more", "length"]] = {
    "pause_turn": "more",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}


class _Block(Struct):
    start: Json
    pieces: list[str] = []
    signature: list[str] = []


class AnthropicParser(Parser):
    def __init__(self, request: ModelRequest, target: Target) -> None:
        super().__init__(request, target)
        self._blocks: dict[int, _Block] = {}
        # Calls that wait for the stop reason, which says whether they may run.
        self._held: list[ToolCall] = []
        self._usage: Json = {}
        self._stop: Json = {}

    def _read(self, event: Any) -> None:
        if event == "[DONE]":
            return
        match event.get("type"):
            case "content_block_delta":
                self._grow(self._blocks[event["index"]], event["delta"])
            case "content_block_start":
                self._begin(event["index"], event["content_block"])
            case "content_block_stop" if event["index"] in self._blocks:
                self._end_block(self._blocks.pop(event["index"]))
            case "message_start":
                self._count(event["message"])
            case "message_delta":
                self._count(event)
                self._stop |= event["delta"]
                keep_within(len(self._stop), MAX_ITEMS, "fields in an item")
            case "message_stop":
                self._finish()
            case "error" | None if "error" in event:
                self.outcome = faults.from_error(event)
            case "ping":
                self._heartbeats += 1

    def _count(self, holder: Json) -> None:
        self._usage |= {key: value for key, value in (holder.get("usage") or {}).items() if value}
        keep_within(len(self._usage), MAX_ITEMS, "fields in an item")

    def _begin(self, index: int, start: Json) -> None:
        if start["type"] == "tool_use":
            start["id"] = str(start.get("id") or self._invent_id())
            start["name"] = self._tool_named(str(start["name"]))
        block = self._blocks[index] = _Block(start, signature=[start.get("signature") or ""])
        keep_within(len(self._blocks) + len(self._held), MAX_ITEMS, "items")
        if start.get("text") or start.get("thinking"):
            self._grow(block, start)

    def _grow(self, block: _Block, delta: Json) -> None:
        event: TextDelta | ReasoningDelta | CallDelta
        match delta:
            case {"text": str(text)}:
                event = TextDelta(text)
            case {"thinking": str(text)}:
                event = ReasoningDelta(text, 0)
            case {"partial_json": str(text)} if block.start["type"] == "tool_use":
                event = CallDelta(block.start["id"], block.start["name"], text)
            case _:
                block.signature.append(delta.get("signature", ""))
                return
        block.pieces.append(text)
        if text:
            self._events.append(event)

    def _end_block(self, block: _Block) -> None:
        text = "".join(block.pieces)
        match block.start["type"]:
            case "text" if text:
                self._done(Message("assistant", (Text(text),)))
            case "thinking":
                native = self._native(signature="".join(block.signature))
                self._done(Reasoning((text,) if text else (), native=native))
            case "redacted_thinking":
                self._done(Reasoning(native=self._native(data=block.start["data"])))
            case "tool_use":
                self._end_call(block.start, text)

    def _end_call(self, start: Json, text: str) -> None:
        arguments = text.strip() or argument_text(start.get("input")) or "{}"
        call = ToolCall(start["id"], start["name"], arguments)
        if self._held or self.request.output_schema or not is_object(text):
            self._held.append(call)
        else:
            self._done(call)

    def _close(self) -> None:
        if self._stop.get("stop_reason"):
            self._finish()

    def _finish(self) -> None:
        stop = self._stop.get("stop_reason")
        if stop == "refusal":
            details = self._stop.get("stop_details") or {}
            self.outcome = faults.refused(str(details.get("explanation") or ""))
        elif stop == "schema_enforcement_failed":
            self.outcome = faults.Fault("server", "The answer broke its schema.", transient=True)
        else:
            reason = _REASONS.get(str(stop), "done")
            for block in self._blocks.values():
                self._end_block(block)
            for call in self._held:
                self._done(call, cut_off=reason == "length" and call is self._held[-1])
            self.outcome = Finished(_usage(self._usage), reason)


def _usage(usage: Json) -> Usage:
    cached = count(usage, "cache_read_input_tokens")
    written = count(usage, "cache_creation_input_tokens")
    return Usage(
        input=count(usage, "input_tokens") + cached + written,
        cached=cached,
        cache_written=written,
        output=count(usage, "output_tokens"),
        reasoning=count(usage, "output_tokens_details", "thinking_tokens"),
    )

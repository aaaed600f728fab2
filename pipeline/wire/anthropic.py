"""Anthropic's Messages format: builds its requests and parses its streams."""

from typing import Any, Literal
from urllib.parse import quote

from msgspec import Raw, Struct, json

from triode.pipeline.history import (
    Hosted,
    Item,
    Message,
    Native,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from triode.pipeline.models.clouds import VERTEX
from triode.pipeline.models.facts import Target
from triode.pipeline.sampling import (
    CallDelta,
    Finished,
    ModelRequest,
    ReasoningDelta,
    TextDelta,
    ToolSpec,
    Usage,
)
from triode.pipeline.wire import faults
from triode.pipeline.wire.adapt import (
    Run,
    as_one_object,
    by_model,
    safe_name,
    wire_name,
    without_trailing_reasoning,
)
from triode.pipeline.wire.parser import MAX_ITEMS, Parser, argument_text, keep_within, token_count
from triode.pipeline.wire.payload import Json, is_object, present

_DEFAULT_MAX_TOKENS = 16_384
_LEAST_BUDGET = 1024
_BUDGETS = {"minimal": _LEAST_BUDGET, "low": 2048, "medium": 8192}
_LARGEST_BUDGET = 24_576
_ID_LIMIT = 64
_VERTEX_VERSION = "vertex-2023-10-16"
# Thinking is valid only after the exact prefix that it was made with. With this beta, the server
# drops a block whose prefix has changed, in place of refusing the request.
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
_BINDING = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}


_REASONS: dict[str, Literal["done", "more", "length"]] = {
    "pause_turn": "more",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}


def path(target: Target) -> str:
    return f"{quote(target.model, safe='@')}:streamRawPredict" if _on_vertex(target) else "messages"


def beta(target: Target) -> str | None:
    """The feature to name in the `anthropic-beta` header."""
    is_adaptive = target.wire == "anthropic" and target.facts.thinking == "adaptive"
    return _BINDING_BETA if is_adaptive and target.service == "anthropic" else None


def body(request: ModelRequest, target: Target, history: list[Raw]) -> Json:
    facts = target.facts
    max_tokens = facts.max_output_tokens or min(_DEFAULT_MAX_TOKENS, facts.context_window // 4)
    system = {"type": "text", "text": request.instructions, "cache_control": {"type": "ephemeral"}}
    schema = request.output_schema
    searches = bool(request.tools) and target.web_search != "disabled"
    thinking = _thinking(target, max_tokens)
    return present(
        model=None if _on_vertex(target) else target.served_as or target.model,
        anthropic_version=_VERTEX_VERSION if _on_vertex(target) else None,
        max_tokens=max_tokens,
        system=[system] if request.instructions.strip() else None,
        tools=[_tool(spec, target) for spec in request.tools] + [_SEARCH] * searches,
        tool_choice={"type": "none"} if request.tools and request.tool_choice == "none" else None,
        thinking=thinking,
        output_config=present(
            effort=_effort(target), format=schema and {"type": "json_schema", "schema": schema}
        ),
        temperature=None if thinking else facts.temperature,
        stream=True,
        messages=_with_breakpoints(history),
    )


def encode_run(run: Run, target: Target) -> list[Json]:
    role = "assistant" if by_model(run[0]) else "user"
    results_first = sorted(without_trailing_reasoning(run), key=lambda i: type(i) is not ToolResult)
    return [{"role": role, "content": [block for item in results_first for block in _blocks(item)]}]


class _Block(Struct):
    start: Json
    pieces: list[str] = []
    signature: list[str] = []
    sources: list[str] = []


class AnthropicParser(Parser):
    """Reads content blocks, each of which starts, grows by deltas and stops."""

    def __init__(self, request: ModelRequest, target: Target) -> None:
        super().__init__(request, target)
        self._blocks: dict[int, _Block] = {}
        # Calls that wait for the stop reason, which says whether they may run.
        self._held: list[ToolCall] = []
        # A search joins the history with its result, since the server refuses either one alone.
        self._searches: dict[str, Json] = {}
        # After a search, one answer comes as a block for each passage that cites a source.
        self._cited: list[str] = []
        self._usage: Json = {}
        self._stop: Json = {}

    @property
    def usage(self) -> Usage:
        return _usage(self._usage)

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
            case {"partial_json": str(text)}:
                block.pieces.append(text)
                return
            case {"citation": {"url": str(url)}}:
                block.sources.append(url)
                return
            case _:
                block.signature.append(delta.get("signature", ""))
                return
        block.pieces.append(text)
        if text:
            self._events.append(event)

    def _end_block(self, block: _Block) -> None:
        for url in dict.fromkeys(block.sources):
            self._grow(block, {"text": f" (<{url}>)"})
        text = "".join(block.pieces)
        if block.start["type"] != "text":
            self._end_cited()
        match block.start["type"]:
            case "text" if self._searches:
                self._cited.append(text)
            case "server_tool_use":
                asked = json.decode(text) if is_object(text) else block.start.get("input", {})
                self._searches[block.start["id"]] = block.start | {"input": asked}
                keep_within(len(self._searches), MAX_ITEMS, "items")
            case "web_search_tool_result" if use := self._searches.get(block.start["tool_use_id"]):
                both = Native(self.target.issuer, {"blocks": [use, block.start]})
                self._done(Hosted("web_search", both, str(use["input"].get("query", ""))))
            case "text" if text:
                self._done(Message("assistant", (Text(text),)))
            case "thinking":
                native = self._native(signature="".join(block.signature))
                self._done(Reasoning((text,) if text else (), native=native))
            case "redacted_thinking":
                self._done(Reasoning(native=self._native(data=block.start["data"])))
            case "tool_use":
                self._end_call(block.start, text)

    def _end_cited(self) -> None:
        text, self._cited = "".join(self._cited), []
        if text:
            self._done(Message("assistant", (Text(text),)))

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
            self._end_cited()
            for call in self._held:
                self._done(call, cut_off=reason == "length" and call is self._held[-1])
            self.outcome = Finished(self.usage, reason)


def _on_vertex(target: Target) -> bool:
    return target.service == VERTEX


def _tool(spec: ToolSpec, target: Target) -> Json:
    about: Json = {"name": wire_name(spec.name), "description": spec.description}
    if spec.grammar and target.service == "anthropic":
        # Otherwise a long patch arrives only when it is whole, and looks like a stalled stream.
        about["eager_input_streaming"] = True
    return about | {"input_schema": as_one_object(spec.parameters)}


def _thinking(target: Target, max_tokens: int) -> Json | None:
    if target.effort == "none" or target.facts.thinking == "none":
        return None
    if target.facts.thinking == "adaptive":
        thinking = {"type": "adaptive", "display": "summarized" if target.summary else "omitted"}
        return {**thinking, **_BINDING} if beta(target) else thinking
    budget = min(_BUDGETS.get(target.effort or "", _LARGEST_BUDGET), max_tokens * 3 // 4)
    fits = target.effort and budget >= _LEAST_BUDGET
    return {"type": "enabled", "budget_tokens": budget} if fits else None


def _effort(target: Target) -> str | None:
    takes_effort = target.facts.thinking == "adaptive" and target.effort not in ("none", "minimal")
    return target.effort if takes_effort else None


def _with_breakpoints(history: list[Raw]) -> list[Raw]:
    """Marks the last two user messages for the cache.

    The server looks only a few blocks back from a mark, and a step with many calls adds more than
    that, so the place where the previous request ended is marked again.
    """
    marked = list(history)
    for index in range(len(marked))[::-2][:2]:
        last_block_open = bytes(marked[index]).removesuffix(b"}]}")
        marked[index] = Raw(last_block_open + b',"cache_control":{"type":"ephemeral"}}]}')
    return marked


def _blocks(item: Item) -> list[Json]:
    match item:
        case Message():
            return _parts(item.content)
        case Reasoning(native=native) if native:
            if "data" in native.fields:
                return [{"type": "redacted_thinking", **native.fields}]
            return [{"type": "thinking", "thinking": "".join(item.summary), **native.fields}]
        case Hosted():
            return list(item.native.fields.get("blocks", ()))
        case ToolCall():
            about = {"id": safe_name(item.call_id, _ID_LIMIT), "name": item.name}
            return [{"type": "tool_use", **about, "input": _on_one_line(item.arguments)}]
        case ToolResult():
            content = _parts(item.content) or _parts((Text("(no output)"),))
            about = {"type": "tool_result", "tool_use_id": safe_name(item.call_id, _ID_LIMIT)}
            return [about | present(content=content, is_error=item.failed or None)]
    return []


def _on_one_line(arguments: str) -> Raw:
    return Raw(json.format(arguments, indent=-1))


def _parts(parts: tuple[Part, ...]) -> list[Json]:
    return [_part(part) for part in parts if not isinstance(part, Text) or part.text.strip()]


def _part(part: Part) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if not part.url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": part.url}}
    head, _, data = part.url.partition(",")
    media_type = head.removeprefix("data:").partition(";")[0]
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _usage(usage: Json) -> Usage:
    cached = token_count(usage, "cache_read_input_tokens")
    written = token_count(usage, "cache_creation_input_tokens")
    return Usage(
        input=token_count(usage, "input_tokens") + cached + written,
        cached=cached,
        cache_written=written,
        output=token_count(usage, "output_tokens"),
        reasoning=token_count(usage, "output_tokens_details", "thinking_tokens"),
    )

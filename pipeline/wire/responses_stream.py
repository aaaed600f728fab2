"""Reads a stream in OpenAI's Responses format."""

from typing import Any, get_args

from msgspec.structs import replace

from triode.pipeline.history import (
    Hosted,
    Message,
    Native,
    Phase,
    Reasoning,
    Text,
    ToolCall,
    image_at,
)
from triode.pipeline.sampling import CallDelta, Finished, ModelRequest, ReasoningDelta, TextDelta
from triode.pipeline.wire import faults
from triode.pipeline.wire.parser import MAX_ITEMS, Parser, argument_text, keep_within, openai_usage
from triode.pipeline.wire.payload import Json
from triode.pipeline.wire.target import Target

_CALLS = ("function_call", "custom_tool_call")


class ResponsesParser(Parser):
    def __init__(self, request: ModelRequest, target: Target) -> None:
        super().__init__(request, target)
        self._phase: Phase | None = None
        # By item id; the latest is also under None, as llama.cpp's calls have no id.
        self._calls: dict[str | None, CallDelta] = {}

    def _read(self, event: Any) -> None:
        if event == "[DONE]":
            return
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self._events.append(TextDelta(str(event["delta"]), self._phase))
            case "response.function_call_arguments.delta" | "response.custom_tool_call_input.delta":
                if call := self._calls.get(event.get("item_id")) or self._calls.get(None):
                    self._events.append(replace(call, text=argument_text(event["delta"])))
            case "response.reasoning_summary_text.delta":
                index = int(event.get("summary_index") or 0)
                self._events.append(ReasoningDelta(str(event["delta"]), index))
            case "response.reasoning_text.delta":
                self._events.append(ReasoningDelta(str(event["delta"])))
            case "response.output_item.added":
                self._begin(event["item"])
            case "response.output_item.done":
                self._finish_item(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self._finish(event["response"], event["type"])
            case "response.metadata":
                self.headers |= _headers(event)
                keep_within(len(self.headers), MAX_ITEMS, "headers")
            case "error" | None if "error" in event or "message" in event:
                status = event["status"] if isinstance(event.get("status"), int) else None
                self.outcome = faults.from_error(event, status)
                self.headers |= _headers(event)
            case "keepalive" | "ping" | "response.in_progress" | "response.queued":
                self._heartbeats += 1

    def _close(self) -> None:
        """Only the closing event shows that no more items were to come."""

    def _begin(self, item: Json) -> None:
        self._phase = _phase(item)
        if item.get("type") in _CALLS and item.get("call_id"):
            call = self._call(item)
            delta = CallDelta(call.call_id, call.name, "", call.freeform)
            self._calls[item.get("id")] = self._calls[None] = delta
            keep_within(len(self._calls) - 1, MAX_ITEMS, "items")

    def _finish_item(self, item: Json) -> None:
        if whole := self._item(item):
            self._done(whole, cut_off=item.get("status") == "incomplete")

    def _item(self, item: Json) -> Message | Reasoning | ToolCall | Hosted | None:
        match item.get("type"):
            case "message":
                text = Text("".join(_texts(item.get("content"))))
                native = self._native(id=item.get("id"))
                return Message("assistant", (text,), _phase(item), native=native)
            case "reasoning":
                secret = item.get("encrypted_content") or None
                native = self._native(id=item.get("id"), encrypted_content=secret)
                text_parts = _texts(item.get("content"))
                return Reasoning(_texts(item.get("summary")), "".join(text_parts), native)
            case "function_call" | "custom_tool_call":
                return self._call(item)
        return self._hosted(item)

    def _call(self, item: Json) -> ToolCall:
        freeform = item["type"] == "custom_tool_call"
        arguments = argument_text(item.get("input" if freeform else "arguments"))
        return ToolCall(
            call_id=str(item.get("call_id") or self._invent_id()),
            name=self._tool_named(str(item.get("name") or "")),
            arguments=arguments if freeform or arguments.strip() else "{}",
            freeform=freeform,
            native=self._native(id=item.get("id"), namespace=item.get("namespace")),
        )

    def _hosted(self, item: Json) -> Hosted | None:
        issuer = self.target.issuer
        match item:
            case {"type": "web_search_call"}:
                return Hosted("web_search", Native(issuer, item), _query(item.get("action")))
            case {"type": "image_generation_call", "result": str(data)}:
                kind = item.get("output_format") or "png"
                image = image_at(f"data:image/{kind};base64,{data}")
                native = Native(issuer, {key: item.get(key) for key in ("type", "id", "status")})
                prompt = str(item.get("revised_prompt") or "")
                return Hosted("image_generation", native, prompt, image)
            case {"type": "compaction", "encrypted_content": str()}:
                kept = {k: v for k, v in item.items() if k in ("type", "id", "encrypted_content")}
                return Hosted("compaction", Native(issuer, kept))
        return None

    def _finish(self, response: Json, kind: str) -> None:
        reason = (response.get("incomplete_details") or {}).get("reason")
        if kind == "response.failed":
            self.outcome = faults.from_error(response.get("error"))
        elif reason == "content_filter":
            self.outcome = faults.refused("Its content filter stopped the response.")
        else:
            # Some gateways send the items only here.
            for item in () if self.items else response.get("output") or ():
                self._finish_item(item)
            self.response_id = response.get("id")
            usage = openai_usage(response.get("usage"), "input_tokens", "output_tokens")
            if kind == "response.incomplete":
                self.outcome = Finished(usage, "more" if reason == "steered" else "length")
            else:
                more = response.get("end_turn") is False
                self.outcome = Finished(usage, "more" if more else "done")


def _headers(event: Json) -> dict[str, str]:
    return {name.lower(): str(value) for name, value in (event.get("headers") or {}).items()}


def _phase(item: Json) -> Phase | None:
    return item["phase"] if item.get("phase") in get_args(Phase) else None


def _texts(parts: Any) -> tuple[str, ...]:
    if isinstance(parts, str):
        return (parts,)
    return tuple(str(part.get("text") or part.get("refusal") or "") for part in parts or ())


def _query(action: Any) -> str:
    match action:
        case {"query": str(text)} | {"queries": [str(text), *_]} | {"url": str(text)}:
            return text
    return ""

"""OpenAI's Responses format: builds its requests and parses its streams."""

from collections.abc import Iterable
from typing import Any, get_args

from msgspec import Raw
from msgspec.structs import replace

from triode.pipeline.history import (
    Hosted,
    Item,
    Message,
    Native,
    Part,
    Phase,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    image_at,
    text_of,
)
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
    is_strict,
    short_id,
    wire_name,
    without_trailing_reasoning,
)
from triode.pipeline.wire.parser import MAX_ITEMS, Parser, argument_text, keep_within, openai_usage
from triode.pipeline.wire.payload import Json, present

_COMPACTION_TRIGGER = Raw(b'{"type":"compaction_trigger"}')


_CALLS = ("function_call", "custom_tool_call")


def body(request: ModelRequest, target: Target, history: list[Raw]) -> Json:
    tools = _grouped([_tool(spec, target) for spec in request.tools], target) + _hosted_tools(
        target
    )
    lite, encrypts = target.facts.lite, target.facts.efforts and target.encrypted_reasoning
    if request.purpose == "compact":
        history = [*history, _COMPACTION_TRIGGER]
    return present(
        model=target.served_as or target.model,
        instructions=None if lite else request.instructions,
        tools=None if lite else tools,
        tool_choice=request.tool_choice if tools else None,
        parallel_tool_calls=not lite if tools else None,
        reasoning=present(
            effort=target.effort, summary=target.summary, context="all_turns" if lite else None
        ),
        text=present(verbosity=target.verbosity, format=_format(request.output_schema)),
        temperature=target.facts.temperature,
        max_output_tokens=target.facts.max_output_tokens,
        service_tier=target.service_tier,
        cache_control=target.cache_control,
        include=["reasoning.encrypted_content"] if encrypts else None,
        prompt_cache_key=target.thread_id,
        store=False,
        stream=True,
    ) | {"input": [*_lite_prefix(request, tools), *history] if lite else history}


def encode_run(run: Run, target: Target) -> list[Json]:
    """Ids tie reasoning to what followed it, so a run keeps all of them or none."""
    run = without_trailing_reasoning(run)
    linked = all(map(_can_link, run))
    return [encoded for item in run if (encoded := _item(item, linked, target))]


class ResponsesParser(Parser):
    """Reads deltas for display, and takes each whole item from its `done` event."""

    def __init__(self, request: ModelRequest, target: Target) -> None:
        super().__init__(request, target)
        self._usage = Usage()
        self._phase: Phase | None = None
        # By item id; the latest is also under None, as llama.cpp's calls have no id.
        self._calls: dict[str | None, CallDelta] = {}

    @property
    def usage(self) -> Usage:
        return self._usage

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

    def _add_unstreamed(self, output: Iterable[Json]) -> None:
        """Some gateways send all items, or all of one kind, only in the closing event.

        Items are not matched by id, since other gateways give the same item a new one here.
        """
        streamed = {type(item) for item in self.items}
        for item in output:
            kind = ToolCall if item.get("type") in _CALLS else Message
            is_missing = item.get("type") in ("message", *_CALLS) and kind not in streamed
            if is_missing or not streamed:
                self._finish_item(item)

    def _finish(self, response: Json, kind: str) -> None:
        self._usage = usage = openai_usage(response.get("usage"), "input_tokens", "output_tokens")
        reason = (response.get("incomplete_details") or {}).get("reason")
        if kind == "response.failed":
            self.outcome = faults.from_error(response.get("error"))
        elif reason == "content_filter":
            self.outcome = faults.refused("Its content filter stopped the response.")
        else:
            self._add_unstreamed(response.get("output") or ())
            self.response_id = response.get("id")
            if kind == "response.incomplete":
                self.outcome = Finished(usage, "more" if reason == "steered" else "length")
            else:
                more = response.get("end_turn") is False
                self.outcome = Finished(usage, "more" if more else "done")


def _lite_prefix(request: ModelRequest, tools: list[Json]) -> list[Json]:
    instructions = _message(Message("developer", (Text(request.instructions),)), None)
    return [{"type": "additional_tools", "role": "developer", "tools": tools}, instructions]


def _tool(spec: ToolSpec, target: Target) -> Json:
    about = {"name": wire_name(spec.name), "description": spec.description}
    if spec.grammar and target.facts.freeform_tools:
        grammar = {"type": "grammar", "syntax": "lark", "definition": spec.grammar}
        return {"type": "custom", **about, "format": grammar}
    return {
        "type": "function",
        **about,
        "strict": False,
        "parameters": as_one_object(spec.parameters),
    }


def _grouped(tools: list[Json], target: Target) -> list[Json]:
    if not (tools and target.namespace):
        return tools
    return [
        {"type": "namespace", "name": target.namespace, "description": "Tools.", "tools": tools}
    ]


def _hosted_tools(target: Target) -> list[Json]:
    search = {"type": "web_search", "external_web_access": target.web_search == "live"}
    if target.service == "xai" and target.web_search == "live":  # It has no other kind of search.
        search = {"type": "web_search"}
    tools: list[Json] = [] if target.web_search == "disabled" else [search]
    return [*tools, {"type": "image_generation"}] if target.image_generation else tools


def _format(schema: Json | None) -> Json | None:
    if schema is None:
        return None
    return {"type": "json_schema", "name": "answer", "strict": is_strict(schema), "schema": schema}


def _native(item: Item) -> Json:
    return {} if isinstance(item, ToolResult) or item.native is None else item.native.fields


def _can_link(item: Item) -> bool:
    if isinstance(item, Reasoning) and not (item.text or _native(item).get("encrypted_content")):
        return False
    return "id" in _native(item)


def _item(item: Item, linked: bool, target: Target) -> Json | None:
    item_id = _native(item)["id"] if linked else None
    match item:
        case Message():
            return _message(item, item_id)
        case Reasoning():
            return _reasoning(item) if linked or item.text else None
        case ToolCall():
            return _call(item, item_id, target)
        case ToolResult():
            return _result(item)
        case Hosted() if linked or item.kind == "compaction":
            return _native(item) | present(result=item.image and item.image.url.partition(",")[2])
    return None


def _message(message: Message, item_id: str | None) -> Json:
    head = {"type": "message", "role": message.role}
    if message.role != "assistant":
        return head | {"content": [_part(part) for part in message.content]}
    text = text_of(message.content)
    if item_id is None:
        return head | present(content=text, phase=message.phase)
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return head | present(id=item_id, status="completed", content=content, phase=message.phase)


def _part(part: Part) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    return {"type": "input_image", "image_url": part.url, "detail": "auto"}


def _reasoning(item: Reasoning) -> Json:
    summary = [{"type": "summary_text", "text": text} for text in item.summary]
    content = [{"type": "reasoning_text", "text": item.text}] if item.text else None
    return {"type": "reasoning", "summary": summary} | present(content=content, **_native(item))


def _call(call: ToolCall, item_id: str | None, target: Target) -> Json:
    kind, key = ("custom_tool_call", "input") if call.freeform else ("function_call", "arguments")
    about = {"type": kind, "call_id": short_id(call.call_id, 64), "name": call.name}
    native = present(id=item_id, namespace=_native(call).get("namespace") or target.namespace)
    return about | native | {key: call.arguments}


def _result(result: ToolResult) -> Json:
    only_text = all(isinstance(part, Text) for part in result.content)
    return {
        "type": "custom_tool_call_output" if result.freeform else "function_call_output",
        "call_id": short_id(result.call_id, 64),
        "output": text_of(result.content) if only_text else [_part(p) for p in result.content],
    }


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

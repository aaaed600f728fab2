"""The Chat Completions format: builds requests that most servers accept, and parses any dialect."""

import re
from functools import cached_property
from typing import Any

from msgspec import Raw, Struct

from triode.pipeline.history import (
    Image,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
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
    by_model,
    digest,
    is_strict,
    short_id,
    wire_name,
)
from triode.pipeline.wire.parser import MAX_ITEMS, Parser, argument_text, keep_within, openai_usage
from triode.pipeline.wire.payload import Json, decode_leniently, is_object, present

_ID_LIMIT = 40
# Gemini's documented signature for calls that another model made.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
# Their requests have no `stream_options`, and they report usage unasked.
_ALWAYS_REPORT_USAGE = ("mistral", "groq")
# Templates that need alternating roles take a user's message only after one of the model's.
_BETWEEN_ROLES = {"role": "assistant", "content": "OK."}


_OPEN, _CLOSE = "<think>", "</think>"


_REASONING_KEYS = ("reasoning_content", "reasoning", "reasoning_text")
# Words in the finish reasons of a response that is not whole. Servers make up their own, such as
# vLLM's "abort", Mistral's "model_length" and Gemini's "content_filter: RECITATION".
_FAILED = re.compile(r"error|abort|cancel|timeout|insufficient|function_call_filter|malformed")
_FILTERED = re.compile(r"content_filter|sensitive|safety|recitation|prohibited|refusal|guardrail")
_CUT_OFF = re.compile(r"length|max_\w*tokens|context_window")
_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}
# Checking whether a call is whole reads all of its arguments again. Past this many characters, the
# call waits for the end of the response.
_MAX_SCANNED = 2**27


def body(request: ModelRequest, target: Target, history: list[Raw]) -> Json:
    openai = target.facts.chat_dialect == "openai"
    no_thinking = target.service == "deepseek" and target.effort == "none"
    return present(
        model=target.served_as or target.model,
        tools=[_tool(spec) for spec in request.tools],
        tool_choice="none" if request.tools and request.tool_choice == "none" else None,
        reasoning_effort=None if no_thinking else target.effort,
        thinking={"type": "disabled"} if no_thinking else None,
        verbosity=target.verbosity,
        response_format=_format(request.output_schema),
        temperature=target.facts.temperature,
        max_tokens=None if openai else target.facts.max_output_tokens,
        max_completion_tokens=target.facts.max_output_tokens if openai else None,
        service_tier=target.service_tier,
        cache_control=target.cache_control,
        stream=True,
        stream_options=None if target.service in _ALWAYS_REPORT_USAGE else {"include_usage": True},
        prompt_cache_key=target.thread_id if target.service == "mistral" else None,
        messages=[{"role": "system", "content": request.instructions}, *history],
    )


def encode_run(run: Run, target: Target) -> list[Json]:
    return [_assistant(run, target)] if by_model(run[0]) else _results_then_user(run, target)


class _Call(Struct):
    """A call that is being put together from fragments."""

    call_id: str
    sent_id: Any
    index: Any
    name: str = ""
    fragments: list[str] = []
    extra_content: Any = None
    whole: bool = False
    scanned: int = 0  # Characters that were read to see whether it is whole.
    shares_id_with: "_Call | None" = None  # The whole call before it, with the same id and index.


class ChatParser(Parser):
    """Reads a stream that marks no item boundaries, and so infers where each item ends."""

    def __init__(self, request: ModelRequest, target: Target) -> None:
        super().__init__(request, target)
        self._tags = ThinkTags()
        self._text: list[str] = []
        self._thought: list[str] = []
        self._thought_key: str | None = None
        self._signature: str | None = None
        self._details: list[Json] = []
        self._detail_pieces: list[str] = []  # What has come since for the last of them.
        self._calls: list[_Call] = []
        self._calls_done = 0
        self._finish_reason = ""
        self._usage: Any = None

    @property
    def usage(self) -> Usage:
        return openai_usage(self._usage, "prompt_tokens", "completion_tokens")

    def _read(self, chunk: Any) -> None:
        if chunk == "[DONE]":
            self._finish_reason = self._finish_reason or "stop"
            self._close()
            return
        choice = (chunk.get("choices") or [{}])[0]
        self._finish_reason = str(choice.get("finish_reason") or self._finish_reason)
        groq = chunk.get("x_groq") or {}
        self._usage = chunk.get("usage") or choice.get("usage") or groq.get("usage") or self._usage
        if error := chunk.get("error") or choice.get("error") or groq.get("error"):
            self.outcome = faults.from_error(error)
        elif self._finish_reason and _FAILED.search(self._finish_reason.lower()):
            self.outcome = faults.from_error(f"The response ended with {self._finish_reason!r}.")
        else:
            self._read_delta(choice.get("delta") or {})

    def _read_delta(self, delta: Json) -> None:
        key = next(filter(delta.get, _REASONING_KEYS), None)
        text = delta.get("content") or delta.get("refusal")
        details, calls = delta.get("reasoning_details"), delta.get("tool_calls")
        if key:
            self._thought_key = key
            self._think(str(delta[key]))
        for detail in details or ():
            self._add_detail(detail)
        if text:
            self._read_content(text)
        for fragment in calls or ():
            self._add_fragment(fragment)
        if not (key or text or details or calls):
            self._heartbeats += 1

    def _read_content(self, content: Any) -> None:
        """Mistral sends a list of parts, some of which are reasoning."""
        for part in [{"text": content}] if isinstance(content, str) else content:
            if "thinking" in part:
                self._thought_key = "content"
                self._signature = part.get("signature") or self._signature
                self._think(_content_text(part["thinking"]))
            else:
                self._write(*self._tags.feed(part.get("text", "")))

    def _close(self) -> None:
        if _FILTERED.search(self._finish_reason.lower()):
            self.outcome = faults.refused(f"The response ended with {self._finish_reason!r}.")
        elif self._finish_reason:
            cut_off = bool(_CUT_OFF.search(self._finish_reason.lower()))
            self._end_prose(cut_off)
            for call in self._calls[self._calls_done :]:
                self._end_call(call, cut_off and not call.whole)
            self.outcome = Finished(self.usage, "length" if cut_off else "done")

    def _think(self, text: str) -> None:
        self._thought.append(text)
        self._events.append(ReasoningDelta(text))

    def _add_detail(self, detail: Json) -> None:
        """OpenRouter streams a block in pieces, and signs only the whole."""
        last = self._details[-1] if self._details else {}
        key = _DETAIL_TEXT.get(detail.get("type", ""))
        if key and all(last.get(name) == detail.get(name) for name in ("type", "index")):
            self._detail_pieces.append(detail.get(key) or "")
            last |= {name: value for name, value in detail.items() if value and name != key}
            keep_within(len(last), MAX_ITEMS, "fields in an item")
        else:
            self._join_detail()
            self._details.append(detail)
            keep_within(len(self._details), MAX_ITEMS, "items")

    def _join_detail(self) -> None:
        if self._detail_pieces:
            last = self._details[-1]
            key = _DETAIL_TEXT[last["type"]]
            last[key] = "".join([last.get(key) or "", *self._detail_pieces])
            self._detail_pieces = []

    def _write(self, thought: str, text: str) -> None:
        if thought:
            self._think(thought)
        if text:
            self._end_thought()
            self._text.append(text)
            self._events.append(TextDelta(text))

    def _end_thought(self) -> None:
        if self._thought or self._details:
            self._join_detail()
            native = self._native(
                key=self._thought_key, details=self._details or None, signature=self._signature
            )
            self._done(Reasoning(text="".join(self._thought), native=native))
            self._thought, self._details, self._signature = [], [], None

    def _end_prose(self, cut_off: bool = False) -> None:
        self._write(*self._tags.flush())
        self._end_thought()
        if self._text:
            self._done(Message("assistant", (Text("".join(self._text)),)), cut_off)
            self._text = []

    def _add_fragment(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        name, text = function.get("name"), argument_text(function.get("arguments"))
        call = self._call_for(fragment.get("id"), fragment.get("index"), name)
        call.name = call.name or self._tool_named(str(name or ""))
        call.extra_content = fragment.get("extra_content") or call.extra_content
        if text and not call.whole:
            # An empty object may be only a placeholder for the arguments that follow.
            if call.fragments == ["{}"] and text.strip():
                call.fragments.clear()
            call.fragments.append(text)
            if call.shares_id_with is None:
                self._events.append(CallDelta(call.call_id, call.name, text))
            if (
                text.rstrip().endswith("}")
                and call.fragments != ["{}"]
                and call.scanned < _MAX_SCANNED
            ):
                call.scanned += len(so_far := "".join(call.fragments))
                call.whole = is_object(so_far)
        self._end_whole_calls()

    def _call_for(self, sent_id: Any, index: Any, name: Any) -> _Call:
        """Routes by id, else by index, else to the latest call."""
        calls = self._calls[::-1]
        if sent_id:
            calls = [call for call in calls if call.sent_id == sent_id]
            calls = [call for call in calls if call.index == index or not name] or calls
        elif index is not None:
            calls = [call for call in calls if call.index == index]
        if not calls or (name and self._is_another(calls[0], sent_id, index)):
            self._end_prose()
            keep_within(len(self._calls) + 1, MAX_ITEMS, "items")
            call = _Call(self._unused_id(sent_id), sent_id, index)
            if sent_id and calls and not _differ(index, calls[0].index):
                call.shares_id_with = calls[0]
            self._calls.append(call)
            return call
        return calls[0]

    @staticmethod
    def _is_another(call: _Call, sent_id: Any, index: Any) -> bool:
        """Whether a fragment with a name starts a new call, though it points at this one."""
        if sent_id and not call.whole:
            return bool(call.name) and _differ(index, call.index)
        return bool(call.name) and (index is None or call.whole)

    @cached_property
    def _used_ids(self) -> set[str]:
        return {item.call_id for item in self.request.items if type(item) is ToolCall}

    def _unused_id(self, sent_id: Any) -> str:
        """Some servers send no id, and some number the calls of every response from zero."""
        usable = isinstance(sent_id, str) and sent_id and sent_id not in self._used_ids
        call_id: str = sent_id if usable else self._invent_id()
        self._used_ids.add(call_id)
        return call_id

    def _end_whole_calls(self) -> None:
        # Gemini may send a call's signature after the call.
        if self.target.facts.chat_dialect != "gemini":
            for call in self._calls[self._calls_done :]:
                if not (call.whole and call.name):
                    break
                self._end_call(call)

    def _end_call(self, call: _Call, cut_off: bool = False) -> None:
        self._calls_done += 1
        if _is_a_repeat(call):
            return
        arguments = "".join(call.fragments).strip() or "{}"
        native = self._native(extra_content=call.extra_content)
        self._done(ToolCall(call.call_id, call.name, arguments, native=native), cut_off)


class ThinkTags:
    """Separates reasoning that a server leaves at the start of the text, in `<think>` tags.

    It also drops the white space before the text, which is all that some messages hold.
    """

    def __init__(self) -> None:
        self._held = ""
        self._thinking = False
        self._in_text = False

    def feed(self, piece: str) -> tuple[str, str]:
        """The reasoning and the text that are now certain. What may be half a tag is held."""
        if self._in_text:
            return "", piece
        piece, self._held = self._held + piece, ""
        return self._inside(piece) if self._thinking else self._outside(piece.lstrip())

    def flush(self) -> tuple[str, str]:
        """Gives up what is held, and starts afresh for a new message."""
        held, self._held, self._in_text = self._held, "", False
        return (held, "") if self._thinking else ("", held)

    def _outside(self, piece: str) -> tuple[str, str]:
        if piece.startswith(_OPEN):
            self._thinking = True
            return self._inside(piece.removeprefix(_OPEN))
        if _OPEN.startswith(piece):
            self._held = piece
            return "", ""
        self._in_text = True
        return "", piece

    def _inside(self, piece: str) -> tuple[str, str]:
        thought, closed, rest = piece.partition(_CLOSE)
        if closed:
            self._thinking = False
            more, text = self._outside(rest.lstrip())
            return thought + more, text
        start = piece.rfind("<")
        if start >= 0 and _CLOSE.startswith(piece[start:]):
            thought, self._held = piece[:start], piece[start:]
        return thought, ""


def _differ(index: Any, other: Any) -> bool:
    return None not in (index, other) and index != other


def _is_a_repeat(call: _Call) -> bool:
    """Some servers give all calls one id, while others repeat a call, which must run only once."""
    if (earlier := call.shares_id_with) is None or earlier.name != call.name:
        return False
    new, old = ("".join(each.fragments) for each in (call, earlier))
    return not call.whole or decode_leniently(new) == decode_leniently(old)


def _tool(spec: ToolSpec) -> Json:
    about = {"name": wire_name(spec.name), "description": spec.description}
    return {"type": "function", "function": about | {"parameters": as_one_object(spec.parameters)}}


def _format(schema: Json | None) -> Json | None:
    if schema is None:
        return None
    about = {"name": "answer", "strict": is_strict(schema), "schema": schema}
    return {"type": "json_schema", "json_schema": about}


def _assistant(run: Run, target: Target) -> Json:
    texts = [text_of(item.content) for item in run if isinstance(item, Message)]
    calls = [_call(item, target) for item in run if isinstance(item, ToolCall)]
    message = {"role": "assistant", "content": "\n\n".join(texts)} | present(tool_calls=calls)
    if calls and target.facts.chat_dialect == "gemini":
        calls[0].setdefault("extra_content", _UNSIGNED)
    for item in run:
        if isinstance(item, Reasoning) and item.native:
            _add_reasoning(message, item.text, item.native.fields)
    if target.facts.chat_dialect == "deepseek":  # It refuses this field if it is absent or empty.
        message["reasoning_content"] = message.get("reasoning_content") or " "
    return message


def _add_reasoning(message: Json, text: str, native: Json) -> None:
    if (key := native.get("key")) == "content":
        thought = {"type": "thinking", "thinking": [_part(Text(text))]}
        said = message["content"]
        parts = said if isinstance(said, list) else [_part(Text(said))] if said else []
        place = sum(part["type"] == "thinking" for part in parts)
        parts.insert(place, thought | present(signature=native.get("signature")))
        message["content"] = parts
    elif key:
        message[key] = message.get(key, "") + text
    if details := native.get("details"):
        message.setdefault("reasoning_details", []).extend(details)


def _call_id(call_id: str, target: Target) -> str:
    if target.facts.chat_dialect != "mistral":
        return short_id(call_id, _ID_LIMIT)
    return call_id if re.fullmatch(r"[A-Za-z0-9]{9}", call_id) else digest(call_id)[:9]


def _call(call: ToolCall, target: Target) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    native = call.native.fields if call.native else {}
    call_id = _call_id(call.call_id, target)
    return {"id": call_id, "type": "function", "function": function} | native


def _results_then_user(run: Run, target: Target) -> list[Json]:
    """Many templates allow no later system message and no two user messages in a row."""
    results = [item for item in run if isinstance(item, ToolResult)]
    parts: list[Part] = [p for result in results for p in result.content if isinstance(p, Image)]
    if parts:
        parts.insert(0, Text("The images from the tool results above:"))
    parts += [part for item in run if isinstance(item, Message) for part in item.content]
    messages = [_result(result, target) for result in results]
    if results and parts and target.facts.chat_dialect == "mistral":
        messages.append(_BETWEEN_ROLES)
    return [*messages, _user(parts)] if parts else messages


def _result(result: ToolResult, target: Target) -> Json:
    has_image = Image in map(type, result.content)
    text = text_of(result.content) or ("The image follows." if has_image else "")
    return {"role": "tool", "tool_call_id": _call_id(result.call_id, target), "content": text}


def _user(parts: list[Part]) -> Json:
    texts = [part.text for part in parts if isinstance(part, Text)]
    only_text = len(texts) == len(parts)
    return {"role": "user", "content": "\n\n".join(texts) if only_text else list(map(_part, parts))}


def _part(part: Part) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image_url", "image_url": {"url": part.url}}


def _content_text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)

"""Scripted parts as the events of each wire format."""

import itertools
import json
from dataclasses import replace

from tests.support.model.parts import Call, Finish, HostedItem, Say, StreamError, Think, Usage

_numbers = itertools.count(1)


class Formatter:
    """Renders one reply: `start`, then `part` for each part, then `end`."""

    def __init__(self, tools=None):
        self.tools = tools or {}
        self.id = f"resp_{next(_numbers)}"
        self.usage = Usage()
        self.reason = "done"
        self.called = False
        self.index = -1

    def part(self, part):
        if isinstance(part, Say | Think | Call | HostedItem):
            self.index += 1
        match part:
            case Usage():
                self.usage = part
            case Finish():
                self.reason = part.reason
            case Say():
                yield from self.say(part)
            case Think():
                yield from self.think(part)
            case Call():
                yield from self.call(self._as_offered(part))
            case HostedItem():
                yield from self.hosted(part.item)
            case StreamError():
                yield self.error(part)
            case _:
                raise TypeError(f"{part!r} is not part of a reply")

    def _as_offered(self, call):
        self.called = True
        if call.cut_off:
            self.reason = "length"
        if call.freeform and self.tools.get(call.name, {}).get("type") != "custom":
            call = replace(call, arguments=json.dumps({"input": call.arguments}), freeform=False)
        return replace(call, call_id=call.call_id or f"call_{next(_numbers)}")

    def stop_reason(self, calls, **names):
        return calls if self.called and self.reason == "done" else names[self.reason]


def _halves(call):
    middle = len(call.arguments) // 2
    return [call.arguments[:middle], call.arguments[middle:]][: 2 if call.whole else 1]


class Responses(Formatter):
    def __init__(self, tools=None):
        super().__init__(tools)
        self.output = []
        self._sequence = itertools.count()

    def _event(self, kind, **fields):
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}

    def _response(self, status, **fields):
        about = {"id": self.id, "object": "response", "created_at": 0, "model": "scripted"}
        tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        return about | tools | {"status": status, "output": list(self.output), **fields}

    def _item(self, item, blank, kind="", pieces=(), whole=True, **delta):
        item = {"id": f"item_{next(_numbers)}", **item}
        place = {"output_index": self.index}
        yield self._event("output_item.added", item=item | blank, **place)
        for piece in pieces:
            yield self._event(f"{kind}.delta", item_id=item["id"], delta=piece, **place, **delta)
        if whole:
            self.output.append(item)
            yield self._event("output_item.done", item=item, **place)

    def start(self):
        yield self._event("created", response=self._response("in_progress"))

    def say(self, part):
        content = [{"type": "output_text", "text": "".join(part.pieces), "annotations": []}]
        item = {"type": "message", "role": "assistant", "status": "completed", "content": content}
        item |= {"phase": part.phase} if part.phase else {}
        delta = {"content_index": 0, "logprobs": []}
        return self._item(item, {"content": []}, "output_text", part.pieces, part.whole, **delta)

    def think(self, part):
        summary = [{"type": "summary_text", "text": "".join(part.pieces)}]
        item = {"type": "reasoning", "summary": summary, "encrypted_content": part.signature}
        blank = {"summary": [], "encrypted_content": "partial"}
        kind = "reasoning_summary_text"
        return self._item(item, blank, kind, part.pieces, part.whole, summary_index=0)

    def call(self, part):
        kind, key = ("custom_tool", "input") if part.freeform else ("function", "arguments")
        item = {"type": f"{kind}_call", "call_id": part.call_id, "name": part.name}
        item |= {key: part.arguments, "status": "incomplete" if part.cut_off else "completed"}
        return self._item(item, {key: ""}, f"{kind}_call_{key}", _halves(part), part.whole)

    def hosted(self, item):
        return self._item(item, {})

    def error(self, part):
        error = {"code": part.code, "message": part.message}
        return self._event("failed", response=self._response("failed", error=error))

    def end(self):
        usage = {
            "input_tokens": self.usage.input,
            "input_tokens_details": {"cached_tokens": self.usage.cached, "cache_write_tokens": 0},
            "output_tokens": self.usage.output,
            "output_tokens_details": {"reasoning_tokens": self.usage.reasoning},
            "total_tokens": self.usage.input + self.usage.output,
        }
        status, fields = {
            "done": ("completed", {}),
            "more": ("completed", {"end_turn": False}),
            "length": ("incomplete", {"incomplete_details": {"reason": "max_output_tokens"}}),
            "refusal": ("incomplete", {"incomplete_details": {"reason": "content_filter"}}),
        }[self.reason]
        yield self._event(status, response=self._response(status, usage=usage, **fields))


class Chat(Formatter):
    def _chunk(self, finish_reason=None, **delta):
        about = {"id": self.id, "object": "chat.completion.chunk", "created": 0, "model": "m"}
        return about | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    def start(self):
        yield self._chunk(role="assistant", content=None)

    def say(self, part):
        return (self._chunk(content=piece) for piece in part.pieces)

    def think(self, part):
        return (self._chunk(reasoning_content=piece) for piece in part.pieces)

    def call(self, part):
        head = {"id": part.call_id, "type": "function", "function": {"name": part.name}}
        for fragment in [head, *({"function": {"arguments": text}} for text in _halves(part))]:
            yield self._chunk(tool_calls=[{"index": self.index, **fragment}])

    def error(self, part):
        return {"error": {"code": part.code, "message": part.message}}

    def end(self):
        names = {"done": "stop", "more": "stop", "length": "length", "refusal": "content_filter"}
        yield self._chunk(self.stop_reason("tool_calls", **names))
        usage = {
            "prompt_tokens": self.usage.input,
            "prompt_tokens_details": {"cached_tokens": self.usage.cached},
            "completion_tokens": self.usage.output,
            "completion_tokens_details": {"reasoning_tokens": self.usage.reasoning},
            "total_tokens": self.usage.input + self.usage.output,
        }
        yield self._chunk() | {"choices": [], "usage": usage}
        yield b"data: [DONE]\n\n"


class Anthropic(Formatter):
    def _block(self, block, deltas, whole):
        yield {"type": "content_block_start", "index": self.index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": self.index, "delta": delta}
        if whole:
            yield {"type": "content_block_stop", "index": self.index}

    def start(self):
        message = {"id": self.id, "type": "message", "role": "assistant", "model": "scripted"}
        message |= {"content": [], "usage": {"input_tokens": 1, "output_tokens": 1}}
        yield {"type": "message_start", "message": message}

    def say(self, part):
        deltas = [{"type": "text_delta", "text": piece} for piece in part.pieces]
        return self._block({"type": "text", "text": ""}, deltas, part.whole)

    def think(self, part):
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in part.pieces]
        deltas.append({"type": "signature_delta", "signature": part.signature})
        block = {"type": "thinking", "thinking": "", "signature": ""}
        return self._block(block, deltas, part.whole)

    def call(self, part):
        block = {"type": "tool_use", "id": part.call_id, "name": part.name, "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": text} for text in _halves(part)]
        return self._block(block, deltas, part.whole)

    def error(self, part):
        return {"type": "error", "error": {"type": part.code, "message": part.message}}

    def end(self):
        names = {"done": "end_turn", "more": "pause_turn", "length": "max_tokens"}
        delta = {"stop_reason": self.stop_reason("tool_use", refusal="refusal", **names)}
        usage = {
            "input_tokens": self.usage.input - self.usage.cached,
            "cache_read_input_tokens": self.usage.cached,
            "output_tokens": self.usage.output,
            "output_tokens_details": {"thinking_tokens": self.usage.reasoning},
        }
        yield {"type": "message_delta", "delta": delta, "usage": usage}
        yield {"type": "message_stop"}


FORMATTERS = {"responses": Responses, "chat": Chat, "anthropic": Anthropic}


def as_json(event):
    """Characters go out raw, as real servers send them; a lone surrogate as its escape."""
    return json.dumps(event, ensure_ascii=False).encode(errors="backslashreplace")


def as_sse(event):
    if isinstance(event, bytes):
        return event
    name = f"event: {event['type']}\n".encode() if "type" in event else b""
    return name + b"data: " + as_json(event) + b"\n\n"

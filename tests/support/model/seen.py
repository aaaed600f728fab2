"""A request that the scripted model received, read the same way on every wire."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Entry:
    """`kind` is developer, user, assistant, reasoning, call, output, image or a hosted type."""

    kind: str
    text: str = ""
    call_id: str = ""
    name: str = ""
    freeform: bool = False


@dataclass
class SeenRequest:
    wire: str
    path: str
    headers: dict  # Names in lower case.
    raw: bytes
    body: dict
    websocket: bool = False
    # What `previous_response_id` stands for.
    earlier: list = field(default_factory=list)

    @cached_property
    def entries(self):
        """The conversation, without the instructions."""
        if self.wire == "responses":
            return [e for item in self.earlier + self.body["input"] for e in _responses(item)]
        read = _chat if self.wire == "chat" else _anthropic
        return [e for m in self.body["messages"] if m["role"] != "system" for e in read(m)]

    @property
    def instructions(self):
        if self.wire == "chat":
            return "".join(m["content"] for m in self.body["messages"] if m["role"] == "system")
        return _text(self.body.get("instructions") or self.body.get("system") or "")

    @property
    def tools(self):
        """Each tool's definition, by name."""
        lite = [t for i in self.earlier + self.body.get("input", []) for t in i.get("tools", [])]
        tools = [tool.get("function", tool) for tool in self.body.get("tools", lite)]
        tools = [tool for group in tools for tool in group.get("tools", [group])]  # Namespaces
        return {tool.get("name") or tool["type"]: tool for tool in tools}

    def texts(self, *roles):
        """Message texts. Only Responses keeps `developer` apart from `user`."""
        return [e.text for e in self._of(*roles or ("developer", "user", "assistant"))]

    @property
    def text(self):
        return "\n".join(self.texts())

    @property
    def asks_for_summary(self):
        return self.body.get("tool_choice") == "none"

    @property
    def calls(self):
        return self._of("call")

    @property
    def outputs(self):
        return [entry.text for entry in self._of("output")]

    @property
    def images(self):
        return [entry.text for entry in self._of("image")]

    def _of(self, *kinds):
        return [entry for entry in self.entries if entry.kind in kinds]

    def objection(self):
        """Why a strict provider would refuse this request, if it would."""
        try:
            json.dumps(self.body, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return "the body holds a lone surrogate"
        if self.wire == "anthropic" and (objection := _anthropic_objection(self)):
            return objection
        functions = [tool.get("name") for tool in self.tools.values()]  # A hosted tool has none.
        if "tool_search" in {*functions, *(call.name for call in self.calls)}:
            return "the function name tool_search is reserved"
        return _bad_call(self.calls) or _unpaired(self.entries, self.wire)


def _text(content):
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)


def _parts(role, content):
    for part in [{"text": content}] if isinstance(content, str) else content or []:
        if "text" in part:
            yield Entry(role, part["text"])
        elif source := part.get("source"):
            data = f"data:{source.get('media_type')};base64,{source.get('data')}"
            yield Entry("image", source.get("url", data))
        elif "thinking" not in part:
            url = part["image_url"]
            yield Entry("image", url if isinstance(url, str) else url["url"])


def _output(call_id, content, freeform=False):
    yield Entry("output", _text(content), call_id, freeform=freeform)
    yield from (entry for entry in _parts("", content) if entry.kind == "image")


def _responses(item):
    match kind := item["type"]:
        case "message":
            yield from _parts(item["role"], item["content"])
        case "function_call":
            yield Entry("call", item["arguments"], item["call_id"], item["name"])
        case "custom_tool_call":
            yield Entry("call", item["input"], item["call_id"], item["name"], freeform=True)
        case "function_call_output" | "custom_tool_call_output":
            yield from _output(item["call_id"], item["output"], kind.startswith("custom"))
        case _:
            yield Entry(kind, item.get("encrypted_content") or "")


def _chat(message):
    if message["role"] == "tool":
        yield from _output(message["tool_call_id"], message["content"])
        return
    if thought := message.get("reasoning_content") or message.get("reasoning"):
        yield Entry("reasoning", thought)
    yield from _parts(message["role"], message.get("content") or None)
    for call in message.get("tool_calls", []):
        yield Entry("call", call["function"]["arguments"], call["id"], call["function"]["name"])


def _anthropic(message):
    for block in message["content"]:
        match block["type"]:
            case "tool_use":
                yield Entry("call", json.dumps(block["input"]), block["id"], block["name"])
            case "tool_result":
                yield from _output(block["tool_use_id"], block.get("content", ""))
            case "thinking" | "redacted_thinking":
                yield Entry("reasoning", block.get("signature") or block["data"])
            case _:
                yield from _parts(message["role"], [block])


def _bad_call(calls):
    for call in calls:
        if not re.fullmatch(r"[\w-]{1,64}", call.name, re.ASCII):
            return f"{call.name!r} is not a valid tool name"
        try:
            if not call.freeform and not isinstance(json.loads(call.text), dict):
                return f"the arguments of {call.call_id} are not an object"
        except ValueError:
            return f"the arguments of {call.call_id} are not JSON"
    return None


def _unpaired(entries, wire):
    waiting = {}
    may_come_between = ("image", "assistant", "reasoning")
    for entry in entries:
        if entry.kind == "call":
            waiting[entry.call_id] = entry.freeform
        elif entry.kind == "output":
            if waiting.pop(entry.call_id, None) != entry.freeform:
                return f"the output for {entry.call_id} matches no call"
        elif waiting and wire != "responses" and entry.kind not in may_come_between:
            break
    return f"no output follows {', '.join(waiting)}" if waiting else None


def _anthropic_objection(request):
    messages = request.body["messages"]
    if not messages or messages[0]["role"] != "user" or messages[-1]["role"] != "user":
        return "messages must start and end with the user"
    if not all(m["content"] for m in messages) or not all(map(str.strip, request.texts())):
        return "a message or text block is blank"
    ids = [call.call_id for call in request.calls]
    if len(set(ids)) < len(ids) or not all(re.fullmatch(r"[\w-]+", i, re.ASCII) for i in ids):
        return "tool_use ids must be plain and unique"
    return None

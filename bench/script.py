"""The model's replies, encoded ahead of time so that serving them costs almost nothing."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

RESPONSE_SECONDS = 0.03
WORD = "word "
ANSWER = "All done."
USAGE = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}

Event = dict[str, Any]


class Write(Struct, frozen=True):
    """One HTTP chunk, sent after a pause."""

    pause: float
    data: bytes


Reply = list[Write]


def call(call_id: str, name: str, **arguments: Any) -> Event:
    return function_call(call_id, name, msgspec.json.encode(arguments).decode())


def function_call(call_id: str, name: str, arguments: str) -> Event:
    return _done(type="function_call", call_id=call_id, name=name, arguments=arguments)


def freeform_call(call_id: str, name: str, text: str) -> Event:
    return _done(type="custom_tool_call", call_id=call_id, name=name, input=text)


def command(call_id: str, cmd: str) -> Event:
    return call(call_id, "exec_command", cmd=cmd, yield_time_ms=30_000)


def echo(number: int, command: Callable[[str, str], Event] = command) -> Event:
    """Only a shell that really ran it prints `echoed(number)`."""
    return command(f"call_{number}", f"echo ran-$(({number}+1))-times")


def echoed(number: int) -> str:
    return f"ran-{number + 1}-times"


def patch(call_id: str, text: str) -> Event:
    return freeform_call(call_id, "apply_patch", text)


def message(item_id: str, text: str) -> Event:
    return _done(**_message(text) | {"id": item_id})


def note(number: int) -> Event:
    return message(f"note_{number}", f"Note {number}.")


def reply(*items: Event, seconds: float = RESPONSE_SECONDS, usage: dict | None = USAGE) -> Reply:
    """The items come at the very end, so no agent can run them during the response."""
    return [_opening(), _write(seconds, *items, _completed(usage))]


def answer() -> Reply:
    return reply(_done(**_message(ANSWER)))


def summary() -> Reply:
    return reply(_done(**_message(f"So far: {WORD * 200}")), usage=None)


def stream(deltas: int, *items: Event, pause: float = 0, per_write: int = 1) -> Reply:
    """A message of `deltas` words, then the items."""
    added = {"type": "response.output_item.added", "item": _message("")}
    delta = {"type": "response.output_text.delta", "item_id": "msg", "delta": WORD}
    words = [_write(pause, *[delta] * per_write)] * (deltas // per_write)
    ending = _write(0, _done(**_message(WORD * deltas)), *items, _completed())
    return [_opening(), _write(0, added), *words, ending]


def _message(text: str) -> Event:
    content = [{"type": "output_text", "text": text}] if text else []
    return {"type": "message", "id": "msg", "role": "assistant", "content": content}


def _done(**item: Any) -> Event:
    return {"type": "response.output_item.done", "item": item}


def _opening() -> Write:
    return _write(0, {"type": "response.created", "response": {"id": "resp"}})


def _completed(usage: dict | None = USAGE) -> Event:
    return {"type": "response.completed", "response": {"id": "resp", "usage": usage}}


def _write(pause: float, *events: Event) -> Write:
    data = b"".join(
        b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))
        for event in events
    )
    return Write(pause, b"%x\r\n%b\r\n" % (len(data), data))

"""What all wire formats share in reading a response: server-sent events, and the base parser."""

from abc import ABC, abstractmethod
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from triode.pipeline.history import Hosted, Message, Native, Reasoning, ToolCall, text_of
from triode.pipeline.json_text import MAX_DEPTH, MAX_VALUES, OverLimit, check_depth, count_values
from triode.pipeline.models.facts import Target
from triode.pipeline.sampling import (
    CallDelta,
    Finished,
    ItemDone,
    ModelRequest,
    ReasoningDelta,
    StreamEvent,
    TextDelta,
    Usage,
)
from triode.pipeline.wire.adapt import digest, wire_name
from triode.pipeline.wire.faults import Fault, dropped
from triode.pipeline.wire.payload import decode_leniently, encode, whole_characters

MAX_EVENT_BYTES = 32 * 2**20
_BOM = b"\xef\xbb\xbf"


_DELTAS = (TextDelta, ReasoningDelta, CallDelta)
_decode = msgspec.json.Decoder().decode
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
# Limits on one response, far above what any model writes.
MAX_ITEMS = 1024
MAX_CHARACTERS = 16 * 2**20
_MAX_TOKENS = 2**40
_SMALL_EVENT = 4096  # Bytes. So few of these are kept whole that their values need no counting.


class EventSplitter:
    """Splits bytes into the data of server-sent events.

    It works on bytes, so a split character or a U+2028 inside an event changes nothing. An event
    that outgrows the limit comes out at once as more bytes than the limit, which the parser
    refuses. Nothing comes after it.
    """

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._size = 0  # Of all the event's lines so far, whatever their fields.
        self._after_cr = False
        self._gave_up = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._gave_up:
            return []
        events = []
        data = self._data
        for line in self._whole_lines(chunk):
            if line:
                self._size += len(line) + 1
                if line.startswith((b"data:", _BOM + b"data:")):
                    data += line.partition(b":")[2] + b"\n"
            else:
                if event := bytes(data).strip():
                    events.append(event)
                data.clear()
                self._size = 0
        if self._size + len(self._line) > MAX_EVENT_BYTES:
            self._gave_up = True
            events.append(bytes(MAX_EVENT_BYTES + 1))
        return events

    def end(self) -> list[bytes]:
        """The last event, if the server left off its blank line."""
        return self.feed(b"\r\n\n")

    def _whole_lines(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        return lines


class Parser(ABC):
    """Turns the events of one response into `StreamEvent`s.

    Each wire format has a subclass. It never raises for bad input: `outcome` becomes a `Fault`.
    Once `outcome` is set, further input is ignored.
    """

    def __init__(self, request: ModelRequest, target: Target) -> None:
        self.request = request
        self.target = target
        self.outcome: Finished | Fault | None = None
        # False if the stream broke, stalled or made no sense.
        self.ended_by_server = False
        self.items: list[Message | Reasoning | ToolCall | Hosted] = []
        self.response_id: str | None = None
        # Headers that came inside the stream.
        self.headers: dict[str, str] = {}
        self._events: list[StreamEvent] = []
        self._payloads = 0
        # Payloads that only show that the server is alive.
        self._heartbeats = 0
        self._saw_surrogates = False
        self._invented_ids = 0
        self._values = 0
        self._streamed = 0  # Characters in deltas.
        self._completed = 0  # Characters in whole items.

    @property
    def progress(self) -> int:
        return self._payloads - self._heartbeats

    @property
    @abstractmethod
    def usage(self) -> Usage:
        """What the server has reported so far, however the response ends."""

    def feed(self, payloads: list[bytes]) -> list[StreamEvent]:
        """Returns what these payloads add, with adjacent deltas merged."""
        self._payloads += len(payloads)
        for payload in payloads:
            if self.outcome is not None:
                break
            try:
                self._read(self._decode(payload))
                self.ended_by_server = self.outcome is not None
            except _MALFORMED as error:
                self.outcome = _unreadable(error, payload)
        return self._take_events()

    def end(self, fault: Fault | None = None) -> list[StreamEvent]:
        """No more will come: the stream ended, or broke with `fault`."""
        if self.outcome is None:
            try:
                self._close()
            except _MALFORMED as error:
                self.outcome = _unreadable(error, b"the last one")
        self.outcome = self.outcome or fault or dropped()
        return self._take_events()

    @abstractmethod
    def _read(self, event: Any) -> None:
        """Takes one decoded event, or the text `[DONE]`."""

    @abstractmethod
    def _close(self) -> None:
        """Sets the outcome, if the response is whole without its closing event."""

    def _decode(self, payload: bytes) -> Any:
        size = len(payload)
        if size > MAX_EVENT_BYTES:
            raise OverLimit(f"an event may hold {MAX_EVENT_BYTES >> 20} MiB at most")
        if size > _SMALL_EVENT:
            self._values += count_values(payload)
            keep_within(self._values, MAX_VALUES, "JSON values")
        try:
            event = _decode(payload)
        except ValueError:
            if payload == b"[DONE]":
                return "[DONE]"
            self._saw_surrogates = True
            return decode_leniently(payload)
        if size > 2 * MAX_DEPTH and payload.count(b"[") + payload.count(b"{") > MAX_DEPTH:
            check_depth(event)
        return event

    def _take_events(self) -> list[StreamEvent]:
        events, self._events = _merged(self._events), []
        self._streamed += sum(len(e.text) for e in events if isinstance(e, _DELTAS))
        if self._streamed > MAX_CHARACTERS and self.outcome is None:
            self.outcome = _unreadable(_over(MAX_CHARACTERS, "characters"), b"")
        return whole_characters(events) if self._saw_surrogates else events

    def _done(self, item: Message | Reasoning | ToolCall | Hosted, cut_off: bool = False) -> None:
        self._completed += _length(item)
        keep_within(self._completed, MAX_CHARACTERS, "characters")
        keep_within(len(self.items) + 1, MAX_ITEMS, "items")
        self.items.append(item)
        self._events.append(ItemDone(item, cut_off))

    def _native(self, **fields: Any) -> Native | None:
        kept = {key: value for key, value in fields.items() if value is not None}
        return Native(self.target.issuer, kept) if kept else None

    def _tool_named(self, name: str) -> str:
        return next((t.name for t in self.request.tools if wire_name(t.name) == name), name)

    def _invent_id(self) -> str:
        self._invented_ids += 1
        place = f"{self.request.turn_id} {len(self.request.items)} {self._invented_ids}"
        return f"call_{digest(place)}"


def keep_within(amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise _over(limit, unit)


def argument_text(arguments: Any) -> str:
    """Some servers send the object itself in place of its JSON text."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return encode(arguments).decode()


def token_count(usage: Any, *path: str) -> int:
    """The token count at this path, or 0 where the server left it out or it makes no sense."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return usage if type(usage) is int and 0 <= usage < _MAX_TOKENS else 0


def openai_usage(usage: Any, sent: str, received: str) -> Usage:
    """Gemini and Grok leave thinking out of the output. It shows in the total, and is billed."""
    prompt, written = token_count(usage, sent), token_count(usage, received)
    unlisted = max(0, token_count(usage, "total_tokens") - prompt - written) if prompt else 0
    return Usage(
        input=prompt,
        cached=token_count(usage, f"{sent}_details", "cached_tokens"),
        cache_written=token_count(usage, f"{sent}_details", "cache_write_tokens"),
        output=written + unlisted,
        reasoning=token_count(usage, f"{received}_details", "reasoning_tokens") or unlisted,
    )


def _over(limit: int, unit: str) -> OverLimit:
    return OverLimit(f"it may hold {limit:,} {unit} at most")


def _unreadable(error: Exception, payload: bytes) -> Fault:
    """A response that is too large is not asked for again."""
    if isinstance(error, OverLimit):
        return Fault("server", f"The response is too large: {error}.")
    start = payload[:200].decode(errors="replace")
    return Fault("server", f"Unreadable event: {start}", transient=True)


def _length(item: Message | Reasoning | ToolCall | Hosted) -> int:
    match item:
        case Message():
            return len(text_of(item.content))
        case Reasoning():
            return len(item.text) + sum(map(len, item.summary))
        case ToolCall():
            return len(item.name) + len(item.arguments)
    return 0


def _merged(events: list[StreamEvent]) -> list[StreamEvent]:
    if len(events) < 2:
        return events
    merged: list[StreamEvent] = []
    for key, group in groupby(events, _merge_key):
        run: list[Any] = list(group)
        merged += run if key is None else [replace(run[0], text="".join([d.text for d in run]))]
    return merged


def _merge_key(event: StreamEvent) -> object:
    if isinstance(event, TextDelta):
        return event.phase or "text"
    if isinstance(event, ReasoningDelta):
        return ("reasoning", event.summary_index)
    return ("call", event.call_id, event.name) if isinstance(event, CallDelta) else None

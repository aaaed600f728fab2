"""A stored thread with all that its model did, for exports and reports.

Clients get no item for a call that was stopped before it began, or for a tool that has nothing to
show while it runs. The history has those calls and their results, so items are made from it.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from triode.pipeline.history import Image, Message, Text, ToolCall, ToolResult
from triode.pipeline.protocol import items
from triode.pipeline.protocol.threads import Thread, Turn
from triode.pipeline.transcript.reader import Transcript, TurnSpan
from triode.pipeline.transcript.records import HistoryRecord, ItemRecord, ResultRecord
from triode.pipeline.transcript.views import stored_thread

_AGENT_RESULT = re.compile(r"(?s)<agent_result>\n(\S+) (\w+)\.\n(.*?)\n?</agent_result>")


def whole_thread(transcript: Transcript, active_turn: str | None = None) -> Thread:
    spans = reversed(list(transcript.spans()))
    turns = tuple(_whole_turn(transcript, span, active_turn) for span in spans)
    return replace(stored_thread(transcript), turns=turns)


def _whole_turn(transcript: Transcript, span: TurnSpan, active: str | None) -> Turn:
    turn = transcript.turn(span, active)
    kinds = HistoryRecord, ItemRecord, ResultRecord
    records = list(transcript.select(*kinds, start=span.start, end=span.end))
    results = {r.result.call_id: r.result for r in records if isinstance(r, ResultRecord)}
    # The item of a patch that did not parse lacks its text, which the history has.
    unparsed = {i.id for i in turn.items if isinstance(i, items.FileChange) and not i.changes}
    shown = {item.id for item in turn.items} - (unparsed & results.keys())

    def in_order() -> Iterator[items.ThreadItem]:
        for number, record in enumerate(records):
            match record:
                case ItemRecord(item) if item.id in shown:
                    yield _with_result(item, results.get(item.id))
                case HistoryRecord(ToolCall() as call) if call.call_id not in shown:
                    yield item_of(call, results.get(call.call_id), turn.status == "inProgress")
                case HistoryRecord(Message(topic="agent_result", content=(Text(text),))):
                    yield from _agent_result(text, f"{turn.id}-{number}")

    recorded = {record.item.id for record in records if isinstance(record, ItemRecord)}
    unread = (item for item in turn.items if item.id not in recorded)
    return replace(turn, items=(*in_order(), *unread))


def _with_result(item: items.ThreadItem, result: ToolResult | None) -> items.ThreadItem:
    """Adds what the model was told, where the item lacks it."""
    match item:
        case items.DynamicToolCall(content_items=None) if result:
            return replace(item, content_items=_content(result))
        case items.ImageView() if result:  # The file may be gone, but the result has its image.
            call = items.DynamicToolCall(item.id, "view_image", {"path": item.path})
            return replace(call, status="completed", content_items=_content(result), success=True)
        case items.CollabAgentToolCall(status="failed") if result:
            return replace(item, agents_states={"": items.AgentState("errored", _text(result))})
    return item


def item_of(call: ToolCall, result: ToolResult | None, may_run: bool) -> items.DynamicToolCall:
    item = items.DynamicToolCall(call.call_id, call.name, _arguments(call))
    if result is None:
        return replace(item, status="inProgress" if may_run else "failed")
    status: items.Status = "failed" if result.failed else "completed"
    return replace(item, status=status, content_items=_content(result), success=not result.failed)


def _arguments(call: ToolCall) -> Any:
    try:
        return call.arguments if call.freeform else msgspec.json.decode(call.arguments)
    except (msgspec.DecodeError, RecursionError):
        return call.arguments


def _content(result: ToolResult) -> tuple[dict[str, Any], ...]:
    images = (part.url for part in result.content if isinstance(part, Image))
    text = {"type": "inputText", "text": _text(result)}
    return text, *({"type": "inputImage", "imageUrl": url} for url in images)


def _text(result: ToolResult) -> str:
    return "\n".join(part.text for part in result.content if isinstance(part, Text))


def _agent_result(note: str, item_id: str) -> Iterator[items.CollabAgentToolCall]:
    if found := _AGENT_RESULT.fullmatch(note):
        path, status, message = found.groups()
        yield items.CollabAgentToolCall(
            item_id,
            "result",
            "",
            agents_states={path: items.AgentState(status, message)},
            status="completed" if status == "completed" else "failed",
            agent_path=path,
        )

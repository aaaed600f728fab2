"""A thread's events as the updates that an editor shows."""

import re
from collections.abc import Iterator
from uuid import uuid4

from triode.pipeline.protocol import items, notifications
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.threads import PlanStep, TokenUsage
from triode.pipeline.text import spelled_line, spelled_out
from triode.ui.acp.messages import Json
from triode.ui.text import fenced, one_line, printable, printable_output, printable_prose
from triode.ui.wording import agent_action, command_parts, outcome_text

_HUNK = re.compile(r"^@@ -[\d,]+ \+(\d+).*\n", re.MULTILINE)
_TITLE_WIDTH = 200
_LIVE_OUTPUT_CHARS = 4000  # Each update replaces the last, so only the end is sent.


class UpdateTranslator:
    """Turns one thread's events into updates, and remembers what has been sent of each item."""

    def __init__(self) -> None:
        self.cwd = ""  # The thread's folder, once it is open.
        self.running: dict[str, items.ThreadItem] = {}
        self._streamed: dict[str, str] = {}

    def for_event(self, event: Notification) -> Iterator[Json]:
        match event:
            case notifications.AgentMessageDelta():
                self._streamed[event.item_id] = ""
                yield _chunk("agent_message", event.delta, event.item_id)
            case notifications.ReasoningSummaryDelta() | notifications.ReasoningTextDelta():
                self._streamed[event.item_id] = ""
                yield _chunk("agent_thought", event.delta, event.item_id)
            case notifications.ReasoningSummaryPartAdded() if event.summary_index:
                yield _chunk("agent_thought", "\n\n", event.item_id)
            case notifications.CommandOutputDelta() if event.item_id in self.running:
                yield self._output(event.item_id, event.delta)
            case notifications.ItemStarted(item=item) if call := tool_call(
                item, self.cwd, ended=False
            ):
                self.running[item.id] = item
                yield {"sessionUpdate": "tool_call", **call}
            case notifications.ItemCompleted(item=item) if not isinstance(item, items.UserMessage):
                yield from self.for_completed(item)
            case notifications.PlanUpdated():
                yield {"sessionUpdate": "plan", "entries": [_entry(step) for step in event.plan]}
            case notifications.TokenUsageUpdated(token_usage=usage) if usage.model_context_window:
                yield _usage(usage)
            case notifications.JobListening():
                yield notice(str(event))
            case notifications.ThreadWarning():
                yield notice(event.message)
            case notifications.TurnErrored(will_retry=True):
                yield notice(f"{event.error.message} Trying again.")

    def for_completed(self, item: items.ThreadItem) -> Iterator[Json]:
        """The updates that are still to be sent for an item that has ended."""
        streamed = self._streamed.pop(item.id, None) is not None
        match item:
            case items.UserMessage():
                yield _chunk("user_message", item.text, item.id)
            case items.AgentMessage() if item.text and not streamed:
                yield _chunk("agent_message", item.text, item.id)
            case items.Reasoning() if (item.summary or item.content) and not streamed:
                yield _chunk("agent_thought", "\n\n".join(item.summary or item.content), item.id)
            case _ if call := tool_call(item, self.cwd, ended=True):
                announced = self.running.pop(item.id, None)
                yield {"sessionUpdate": "tool_call_update" if announced else "tool_call", **call}

    def _output(self, item_id: str, delta: str) -> Json:
        tail = (self._streamed.get(item_id, "") + delta)[-_LIVE_OUTPUT_CHARS:]
        self._streamed[item_id] = tail
        content = [verbatim(tail)]
        return {"sessionUpdate": "tool_call_update", "toolCallId": item_id, "content": content}


def notice(words: str) -> Json:
    """A message from triode itself, set apart from the model's as a quotation."""
    return _chunk("agent_message", f"\n\n> {' '.join(printable(words).split())}\n\n", str(uuid4()))


def listing(lines: str) -> Json:
    """Lines from triode itself, in a code fence, since editors render Markdown."""
    return _chunk("agent_message", fenced(lines), str(uuid4()))


def tool_call(item: items.ThreadItem, cwd: str, ended: bool) -> Json | None:
    """The item as an editor's tool call, or None if it is not one."""
    if (details := _details(item, cwd)) is None:
        return None
    # A background job is still in progress when its call has ended.
    failed = getattr(item, "status", None) in ("failed", "declined")
    status = "in_progress" if not ended else "failed" if failed else "completed"
    title = one_line(spelled_line(details["title"].strip("\n")), _TITLE_WIDTH)
    return {"toolCallId": item.id, "status": status, **details, "title": title}


def verbatim(text: str) -> Json:
    """Content that is shown as it is. It needs a code fence, since editors render Markdown."""
    block = fenced(printable_output(text).rstrip())
    return {"type": "content", "content": {"type": "text", "text": block}}


def _details(item: items.ThreadItem, cwd: str) -> Json | None:
    match item:
        case items.CommandExecution():
            return _command(item, cwd)
        case items.FileChange():
            return _edit(item)
        case items.McpToolCall():
            title, shown = f"{item.server}: {item.tool}", _output_content(outcome_text(item))
            return {"title": title, "rawInput": item.arguments, "content": shown}
        case items.DynamicToolCall(tool="read_file", arguments={"file_path": str(path)}):
            return {"title": f"Read {path}", "kind": "read", "locations": [{"path": path}]}
        case items.DynamicToolCall():
            text = "\n".join(str(part.get("text", "")) for part in item.content_items or ())
            return {
                "title": item.tool,
                "rawInput": item.arguments,
                "content": _output_content(text),
            }
        case items.CollabAgentToolCall():
            return {"title": " ".join(agent_action(item)), "content": _output_content(item.prompt)}
        case items.ImageView():
            at = [{"path": item.path}]
            return {"title": f"View {item.path}", "kind": "read", "locations": at}
        case items.WebSearch():
            return {"title": f"Search the web: {item.query}", "kind": "fetch"}
        case items.ImageGeneration():
            return {"title": "Generate an image", "content": _output_content(item.saved_path)}
        case items.ContextCompaction():
            return {"title": "Summarise earlier history", "kind": "think"}
    return None


def _command(item: items.CommandExecution, cwd: str) -> Json:
    title = " ".join(filter(None, command_parts(item, cwd)))
    # A title is cut short, so a long command is repeated in the content.
    whole = [verbatim(title)] if len(spelled_line(title)) > _TITLE_WIDTH else []
    given = {"command": item.script, "cwd": item.cwd, "shell": item.shell, "stdin": item.stdin}
    return {
        "title": title,
        "kind": "execute",
        "rawInput": {name: value for name, value in given.items() if value is not None},
        "content": whole + _output_content(item.aggregated_output),
    }


def _output_content(output: str | None) -> list[Json]:
    return [verbatim(output)] if output else []


def _edit(item: items.FileChange) -> Json:
    names = ", ".join(change.path.rpartition("/")[2] for change in item.changes)
    return {
        "title": f"Edit {names or 'files'}",
        "kind": "edit",
        "locations": [_location(change) for change in item.changes],
        "content": [
            *(part for c in item.changes for part in _diffs(c)),
            *_output_content(item.error),
        ],
    }


def _location(change: items.Change) -> Json:
    first = _HUNK.search(change.diff) if change.kind.type == "update" else None
    return {"path": change.final_path, "line": int(first[1]) if first else None}


def _diffs(change: items.Change) -> Iterator[Json]:
    diff = {"type": "diff", "path": change.final_path}
    if change.kind.move_path:
        yield verbatim(spelled_out(f"Move {change.path}\n  to {change.kind.move_path}"))
    if change.kind.type == "add":
        yield diff | {"oldText": None, "newText": change.diff}
    elif change.kind.type == "delete":
        yield diff | {"oldText": change.diff, "newText": ""}
    else:
        for hunk in _HUNK.split(change.diff)[2::2]:
            yield diff | {"oldText": _side(hunk, "-"), "newText": _side(hunk, "+")}


def _side(hunk: str, mark: str) -> str:
    lines = re.findall(rf"^[ {mark}](.*)\n(\\)?", hunk, re.MULTILINE)
    return "".join(line if unterminated else f"{line}\n" for line, unterminated in lines)


def _chunk(kind: str, text: str, message_id: str) -> Json:
    content = {"type": "text", "text": text}
    return {"sessionUpdate": f"{kind}_chunk", "messageId": message_id, "content": content}


def _entry(step: PlanStep) -> Json:
    status = "in_progress" if step.status == "inProgress" else step.status
    return {"content": str(printable_prose(step.step)), "status": status, "priority": "medium"}


def _usage(usage: TokenUsage) -> Json:
    return {
        "sessionUpdate": "usage_update",
        "used": usage.context_tokens,
        "size": usage.model_context_window,
        "cost": None if usage.cost is None else {"amount": usage.cost, "currency": "USD"},
    }

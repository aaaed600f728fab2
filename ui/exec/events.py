"""`--json`: the event stream that Codex's TypeScript SDK and its users' scripts read."""

import re
from typing import Any

from msgspec.structs import asdict

from triode.pipeline.json_text import encode_lines, valid_unicode
from triode.pipeline.protocol import items, notifications
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.diffs import ChangedFile
from triode.pipeline.protocol.goals import GoalUpdated
from triode.pipeline.protocol.requests import ThreadOpened
from triode.pipeline.protocol.threads import TokenCounts
from triode.ui.exec.ending import EndReason, Tally
from triode.ui.exec.run import ExecView
from triode.ui.text import printable

# The items that get an `item.started` event. Others appear only once they are complete.
_Announced = (
    items.CommandExecution
    | items.FileChange
    | items.WebSearch
    | items.McpToolCall
    | items.CollabAgentToolCall
)
_PLAN = "plan"
_USAGE = (
    "input_tokens",
    "cached_input_tokens",
    "cache_write_input_tokens",
    "output_tokens",
    "reasoning_output_tokens",
)


class JsonEvents(ExecView):
    """Writes one JSON object a line on standard output, and warnings on standard error too."""

    def __init__(self) -> None:
        super().__init__()
        self._count = 0
        self._open_ids: dict[str, str] = {}
        self._plan: dict[str, Any] | None = None
        self._total = TokenCounts()

    def opened(self, thread: ThreadOpened) -> None:
        self._emit("thread.started", thread_id=thread.thread.id)

    def show(self, event: Notification) -> None:
        match event:
            case notifications.TurnStarted():
                self._emit("turn.started")
            case notifications.ItemStarted(item=item) if isinstance(item, _Announced):
                self._item("item.started", item.id, _fields(item))
            case notifications.ItemCompleted(item=item):
                self._item("item.completed", item.id, _fields(item))
            case notifications.PlanUpdated(plan=plan):
                kind = "item.updated" if self._plan else "item.started"
                steps = [{"text": s.step, "completed": s.status == "completed"} for s in plan]
                self._plan = {"type": "todo_list", "items": steps}
                self._item(kind, _PLAN, self._plan)
            case notifications.TokenUsageUpdated(token_usage=usage):
                self._total = usage.total
            case GoalUpdated(goal=goal) if goal.status != "active" and event.turn_id:
                fields = {"status": goal.status, "changed_tests": goal.changed_tests}
                self._emit("goal.updated", objective=goal.objective, check=goal.check, **fields)
            case notifications.JobListening():
                self._emit("job.listening", port=event.port, url=event.url, message=str(event))
            case notifications.ThreadWarning(message=message):
                self._item("item.completed", "", {"type": "error", "message": message})
                self.stderr += f"warning: {printable(message)}\n".encode()
            case notifications.TurnErrored(will_retry=True):
                self._emit(
                    "error",
                    message=event.error.message,
                    will_retry=True,
                    attempt=event.attempt,
                    max_attempts=event.max_attempts,
                    delay_ms=event.delay_ms,
                )

    def report(self, text: str, event: dict[str, Any] | None = None) -> None:
        if text:
            self.stderr += f"{printable(text)}\n".encode()
        if event:
            self.stdout += encode_lines([event])

    def succeeded(self, answer: str | None, reason: EndReason, tally: Tally) -> None:
        self._item("item.completed", _PLAN, self._plan)
        self._emit("turn.completed", **self._ending(reason, tally))

    def failed(self, message: str, reason: EndReason, tally: Tally) -> None:
        message = valid_unicode(message)
        self._item("item.completed", _PLAN, self._plan)
        self._emit("error", message=message, will_retry=False)
        self._emit("turn.failed", error={"message": message}, **self._ending(reason, tally))
        self.stderr += f"Error: {printable(message)}\n".encode()

    def _ending(self, reason: EndReason, tally: Tally) -> dict[str, Any]:
        """These are fields of Codex's last events, since scripts take those for the last line."""
        return {
            "usage": {name: getattr(self._total, name) for name in _USAGE},
            "reason": reason,
            "cost": tally.cost,
            "changed_files": tally.changes and [_changed(file) for file in tally.changes],
        }

    def _item(self, kind: str, key: str, fields: dict[str, Any] | None) -> None:
        if fields is None:
            return
        if key not in self._open_ids:
            self._open_ids[key] = f"item_{self._count}"
            self._count += 1
        item_id = self._open_ids.pop(key) if kind == "item.completed" else self._open_ids[key]
        self._emit(kind, item={"id": item_id, **fields})

    def _emit(self, kind: str, **fields: object) -> None:
        self.stdout += encode_lines([{"type": kind, **fields}])


def _fields(item: items.ThreadItem) -> dict[str, Any] | None:
    match item:
        case items.AgentMessage() if item.text:
            return {"type": "agent_message", "text": item.text}
        case items.Reasoning() if item.summary or item.content:
            return {"type": "reasoning", "text": "\n\n".join(item.summary or item.content)}
        case items.CommandExecution():
            return {
                "type": "command_execution",
                "command": item.command,
                "aggregated_output": item.aggregated_output or "",
                "exit_code": item.exit_code,
                "status": _status(item.status),
                **({"stdin": item.stdin} if item.stdin else {}),
                **({"is_check": True} if item.is_check else {}),
            }
        case items.FileChange():
            changes = [{"path": c.final_path, "kind": c.kind.type} for c in item.changes]
            return {"type": "file_change", "changes": changes, "status": _status(item.status)}
        case items.CollabAgentToolCall():
            return {
                "type": "collab_tool_call",
                "tool": re.sub("[A-Z]", r"_\g<0>", item.tool).lower(),
                "sender_thread_id": item.sender_thread_id,
                "receiver_thread_ids": item.receiver_thread_ids,
                "prompt": item.prompt,
                "agents_states": item.agents_states,
                "status": _status(item.status),
            }
        case items.ExitedReviewMode() if item.findings is not None:
            return {
                "type": "review",
                "findings": item.findings,
                "summary": item.summary,
                "unread": item.unread,
            }
        case items.McpToolCall(result=result):
            return {
                "type": "mcp_tool_call",
                "server": item.server,
                "tool": item.tool,
                "arguments": item.arguments,
                "result": result and asdict(result),
                "error": item.error,
                "status": _status(item.status),
            }
        case items.WebSearch():
            return {"type": "web_search", "query": item.query}
    return None


def _changed(file: ChangedFile) -> dict[str, str]:
    moved = {"old_path": file.old_path} if file.old_path else {}
    return {"path": file.path, "kind": file.kind, **moved}


def _status(status: items.Status) -> str:
    """Scripts written for Codex know a refusal only as a failure."""
    return {"inProgress": "in_progress", "declined": "failed"}.get(status, status)

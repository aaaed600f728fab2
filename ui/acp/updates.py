"""A thread's events as the updates that an editor shows."""

from collections.abc import Iterator

from triode.pipeline.protocol import items, notifications
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.threads import PlanStep, TokenUsage
from triode.ui.acp.messages import Json
from triode.ui.acp.tool_calls import tool_call, verbatim
from triode.ui.text import printable

_LIVE_OUTPUT_CHARS = 4000  # Each update replaces the last, so only the end is sent.


class Updates:
    def __init__(self) -> None:
        self.running: dict[str, items.ThreadItem] = {}
        self._streamed: dict[str, str] = {}

    def of(self, event: Notification) -> Iterator[Json]:
        match event:
            case notifications.AgentMessageDelta():
                self._streamed[event.item_id] = ""
                yield _chunk("agent_message", event.delta)
            case notifications.ReasoningSummaryDelta() | notifications.ReasoningTextDelta():
                self._streamed[event.item_id] = ""
                yield _chunk("agent_thought", event.delta)
            case notifications.ReasoningSummaryPartAdded() if event.summary_index:
                yield _chunk("agent_thought", "\n\n")
            case notifications.CommandOutputDelta() if event.item_id in self.running:
                yield self._output(event.item_id, event.delta)
            case notifications.ItemStarted(item=item) if call := tool_call(item, ended=False):
                self.running[item.id] = item
                yield {"sessionUpdate": "tool_call", **call}
            case notifications.ItemCompleted(item=item) if not isinstance(item, items.UserMessage):
                yield from self.whole(item)
            case notifications.PlanUpdated():
                yield {"sessionUpdate": "plan", "entries": [_entry(step) for step in event.plan]}
            case notifications.TokenUsageUpdated(token_usage=usage) if usage.model_context_window:
                yield _usage(usage)
            case notifications.ThreadWarning():
                yield remark(event.message)
            case notifications.TurnErrored(will_retry=True):
                yield remark(f"{event.error.message} Trying again.")

    def whole(self, item: items.ThreadItem) -> Iterator[Json]:
        """What is left to say of an item that has ended."""
        streamed = self._streamed.pop(item.id, None) is not None
        match item:
            case items.UserMessage():
                yield _chunk("user_message", item.text)
            case items.AgentMessage() if item.text and not streamed:
                yield _chunk("agent_message", item.text)
            case items.Reasoning() if (item.summary or item.content) and not streamed:
                yield _chunk("agent_thought", "\n\n".join(item.summary or item.content))
            case _ if call := tool_call(item, ended=True):
                announced = self.running.pop(item.id, None)
                yield {"sessionUpdate": "tool_call_update" if announced else "tool_call", **call}

    def _output(self, item_id: str, delta: str) -> Json:
        tail = (self._streamed.get(item_id, "") + delta)[-_LIVE_OUTPUT_CHARS:]
        self._streamed[item_id] = tail
        content = [verbatim(tail)]
        return {"sessionUpdate": "tool_call_update", "toolCallId": item_id, "content": content}


def remark(words: str) -> Json:
    """From triode, not from the model."""
    return _chunk("agent_message", f"\n\n> {' '.join(printable(words).split())}\n\n")


def _chunk(kind: str, text: str) -> Json:
    return {"sessionUpdate": f"{kind}_chunk", "content": {"type": "text", "text": text}}


def _entry(step: PlanStep) -> Json:
    status = "in_progress" if step.status == "inProgress" else step.status
    return {"content": printable(step.step), "status": status, "priority": "medium"}


def _usage(usage: TokenUsage) -> Json:
    return {
        "sessionUpdate": "usage_update",
        "used": usage.context_tokens,
        "size": usage.model_context_window,
        "cost": None if usage.cost is None else {"amount": usage.cost, "currency": "USD"},
    }

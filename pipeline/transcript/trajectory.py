"""A transcript in Harbor's Agent Trajectory Interchange Format (ATIF)."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from triode.pipeline.history import Hosted, Item, Message, Reasoning, ToolCall, ToolResult, text_of
from triode.pipeline.sampling import Usage
from triode.pipeline.transcript import records

Json = dict[str, Any]


def trajectory(transcript: Iterable[records.Record]) -> Json:
    """Each request to the model is one step. The totals include sub-agents and summaries."""
    writer = _Writer()
    for record in transcript:
        writer.add(record)
    return writer.result()


class _Writer:
    def __init__(self) -> None:
        self._head: Json = {"schema_version": "ATIF-v1.7"}
        self._agent: Json = {"name": "triode"}
        self._steps: list[Json] = []
        self._response: Json | None = None  # The step that the model's next item belongs to.
        self._callers: dict[str, Json] = {}  # The step of each call that has no result yet.
        self._usage = Usage()
        self._costs: list[float | None] = []

    def add(self, record: records.Record) -> None:
        match record:
            case records.HeaderRecord():
                self._head |= {"session_id": record.id, "trajectory_id": record.id}
                self._agent["version"] = record.version
            case records.InstructionsRecord():
                self._agent["model_name"] = record.model
                self._new_step("system", record.text)
            case records.HistoryRecord(item=item) | records.ResultRecord(result=item):
                self._add_item(item)
            case records.UsageRecord():
                self._add_usage(record)
            case records.StepEndRecord() | records.TurnEndRecord():
                self._response = None

    def result(self) -> Json:
        cost = None if None in self._costs else sum(filter(None, self._costs))
        totals = {f"total_{name}": value for name, value in _metrics(self._usage, cost).items()}
        totals["total_steps"] = len(self._steps)
        return self._head | {"agent": self._agent, "steps": self._steps, "final_metrics": totals}

    def _add_item(self, item: Item) -> None:
        match item:
            case Message(role="assistant"):
                self._append("message", text_of(item.content))
            case Message():
                is_typed = item.role == "user" and item.topic is None
                self._new_step("user" if is_typed else "system", text_of(item.content))
            case Reasoning():
                self._append("reasoning_content", item.text or "\n".join(item.summary))
            case ToolCall():
                self._add_call(item.call_id, item.name, _arguments(item))
            case Hosted():
                name = f"{item.kind}-{len(self._callers)}-{len(self._steps)}"
                self._add_call(name, item.kind, {"input": item.description})
            case ToolResult() if step := self._callers.pop(item.call_id, None):
                result = {"source_call_id": item.call_id, "content": text_of(item.content)}
                step.setdefault("observation", {"results": []})["results"].append(result)

    def _add_call(self, call_id: str, name: str, arguments: Json) -> None:
        step = self._callers[call_id] = self._agent_step()
        call = {"tool_call_id": call_id, "function_name": name, "arguments": arguments}
        step.setdefault("tool_calls", []).append(call)

    def _add_usage(self, record: records.UsageRecord) -> None:
        self._usage += record.usage
        self._costs.append(record.cost)
        if record.step:
            self._agent_step().update(
                timestamp=datetime.fromtimestamp(record.at, UTC).isoformat(),
                model_name=record.model,
                metrics=_metrics(record.usage, record.cost),
            )

    def _append(self, key: str, text: str) -> None:
        if text:
            step = self._agent_step()
            step[key] = "\n\n".join(filter(None, [step.get(key), text]))

    def _agent_step(self) -> Json:
        self._response = self._response or self._new_step("agent", "")
        return self._response

    def _new_step(self, source: str, message: str) -> Json:
        self._response = None
        self._steps.append({"step_id": len(self._steps) + 1, "source": source, "message": message})
        return self._steps[-1]


def _arguments(call: ToolCall) -> Json:
    if not call.freeform:
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(call.arguments, type=Json)
    return {"input": call.arguments}


def _metrics(usage: Usage, cost: float | None) -> Json:
    tokens = {"prompt": usage.input, "completion": usage.output, "cached": usage.cached}
    counts: Json = {f"{kind}_tokens": count for kind, count in tokens.items()}
    return counts if cost is None else counts | {"cost_usd": cost}

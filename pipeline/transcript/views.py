"""Stored state in the shapes that clients read."""

from collections import Counter
from collections.abc import Iterator
from datetime import date
from pathlib import Path

from msgspec.structs import replace

from triode.pipeline.history import Item, Message, Reasoning, ToolCall, ToolResult, item_tokens
from triode.pipeline.protocol.items import UserMessage
from triode.pipeline.protocol.requests import ContextShare, CostlyResult, UsageRow
from triode.pipeline.protocol.threads import Thread, TokenCounts
from triode.pipeline.sampling import Usage
from triode.pipeline.transcript import records
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.transcript.state import ThreadState, preview_of


def _thread_of(
    header: records.HeaderRecord,
    configured: records.SettingsRecord | None,
    name: str | None,
    preview: str,
) -> Thread:
    values = configured.values if configured else {}
    return Thread(
        id=header.id,
        session_id=header.id,
        cwd=configured.cwd if configured else header.cwd,
        source=header.source,
        cli_version=header.version,
        created_at=int(header.at),
        updated_at=int(header.at),
        preview=preview,
        name=name,
        model=values.get("model"),
        model_provider=values.get("model_provider", ""),
        forked_from_id=header.forked_from,
    )


def live_thread(state: ThreadState, path: Path | None) -> Thread:
    thread = _thread_of(state.header, state.settings, state.name, state.preview)
    return replace(thread, path=str(path) if path else None, ephemeral=path is None)


def stored_thread(transcript: Transcript) -> Thread:
    prompts = (
        s.item for s in transcript.select(records.ItemRecord) if isinstance(s.item, UserMessage)
    )
    return _thread_of(
        transcript.header(),
        next((record for _, record in transcript.backward(records.SettingsRecord)), None),
        next((record.name for _, record in transcript.backward(records.NameRecord)), None),
        next(filter(None, map(preview_of, prompts)), ""),
    )


def token_counts(usage: Usage) -> TokenCounts:
    return TokenCounts(
        usage.total, usage.input, usage.cached, usage.cache_written, usage.output, usage.reasoning
    )


def usage_by_day(transcript: Transcript, since: float) -> Iterator[UsageRow]:
    thread = stored_thread(transcript)
    # The records that a fork copied count towards its parent's usage.
    since = max(since, transcript.header().at)
    days: dict[str, list[records.UsageRecord]] = {}
    for record in transcript.select(records.UsageRecord):
        if record.at >= since:
            days.setdefault(date.fromtimestamp(record.at).isoformat(), []).append(record)
    for day, requests in days.items():
        counted = [record for record in requests if record.usage.total]
        costs = [record.cost for record in counted if record.cost is not None]
        tokens = token_counts(sum((record.usage for record in counted), Usage()))
        cost = sum(costs) if costs else None
        unreported = len(requests) - len(counted)
        yield UsageRow(day, thread.id, thread.title, len(requests), tokens, cost, unreported)


def costly_results(transcript: Transcript, most: int) -> list[CostlyResult]:
    """The tool results that cost the most input tokens.

    A result is paid for again in every request, until compaction or rewind replaces the history.
    """
    header = transcript.header()
    calls: dict[str, str] = {}
    carried: list[tuple[str, int, int]] = []  # The call, its size, the requests made before it.
    results: list[CostlyResult] = []
    requests = 0

    def close_carried() -> None:
        results.extend(CostlyResult(header.id, c, size, requests - at) for c, size, at in carried)
        carried.clear()

    for record in transcript.select(
        records.HistoryRecord, records.ResultRecord, records.UsageRecord, records.StateRecord
    ):
        match record:
            case records.HistoryRecord(ToolCall() as call):
                calls[call.call_id] = f"{call.name} {call.arguments[:200]}"
            case records.ResultRecord(result):
                carried.append((calls.pop(result.call_id, ""), item_tokens(result), requests))
            case records.UsageRecord(step=True):
                requests += record.at >= header.at
            case records.StateRecord():
                close_carried()
    close_carried()
    return most_costly(results, most)


def most_costly(results: list[CostlyResult], most: int) -> list[CostlyResult]:
    paid = (result for result in results if result.requests)
    return sorted(paid, key=lambda result: -result.tokens * result.requests)[:most]


def context_shares(history: list[Item], overhead: int) -> tuple[ContextShare, ...]:
    shares = Counter({"instructions and tools": overhead})
    for item in history:
        shares[_share_name(item)] += item_tokens(item)
    return tuple(ContextShare(*share) for share in shares.most_common())


def _share_name(item: Item) -> str:
    match item:
        case Message(topic="project_instructions" | "summary" as topic):
            return topic.replace("_", " ")
        case Message(topic=str()):
            return "context and notes"
        case Message(role="user"):
            return "your messages"
        case ToolCall():
            return "tool calls"
        case ToolResult():
            return "tool results"
        case Reasoning():
            return "reasoning"
    return "model's messages"

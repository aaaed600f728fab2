"""Converts a Codex rollout, the file of one session, into the records of a transcript.

A rollout holds both the items that the model saw and the events that the user saw. The first become
history, and the second become the items that front ends show.
"""

import re
import shlex
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline import compaction
from triode.pipeline.history import Image, Item, Message, Part, Text, ToolCall, ToolResult, text_of
from triode.pipeline.prompt import notes
from triode.pipeline.protocol import items
from triode.pipeline.protocol.items import ContextCompaction, UserMessage
from triode.pipeline.protocol.threads import TurnError, TurnStatus
from triode.pipeline.transcript import records
from triode.pipeline.transcript.records import Conversation, HeaderRecord, Record
from triode.pipeline.transcript.state import ThreadState

# These messages describe Codex's tools and sandbox. They are dropped, as triode sends its own.
_CONTEXT = re.compile(
    r"\s*(# AGENTS\.md instructions|<(environment_context|user_instructions|turn_aborted)>)"
)
_NOT_TYPED = re.compile(r"\s*<(skill|user_shell_command|user_action|subagent_notification)>")
_FINAL_STATUSES = ("completed", "failed", "declined")
_DIGEST_TOKENS = 6000
# The first line of a summary is addressed to Codex's model.
_LEAD_IN = "Another language model"


class RolloutLine(Struct, frozen=True):
    timestamp: datetime
    type: str
    payload: dict[str, Any]


class HistoryBase(Struct, frozen=True):
    """A fork or a revert copies nothing: it names the file that it goes on from."""

    thread_id: str  # The last id in that file's name.
    end_byte_offset: int


class SessionMeta(Struct, frozen=True):
    id: str
    cwd: str
    timestamp: datetime
    source: Any = "cli"  # A table for a sub-agent.
    forked_from_id: str | None = None
    history_base: HistoryBase | None = None


class FirstLine(Struct, frozen=True):
    payload: SessionMeta


def transcript_of(header: HeaderRecord, lines: Iterable[RolloutLine]) -> list[Record]:
    """Leaves out the model and permissions, so the thread continues under the user's settings."""
    converter = _Converter(header)
    for line in lines:
        converter.add_line(line)
    converter.end_turn("interrupted")
    return [replace(header, cwd=converter.cwd), *converter.records]


class _Converter:
    """Builds the records line by line, with the thread's state that compaction needs."""

    def __init__(self, header: HeaderRecord) -> None:
        self.records: list[Record] = []
        self.cwd = header.cwd
        self._state = ThreadState(header)
        self._at = header.at
        self._unanswered: set[str] = set()
        self._explicit_turn = False  # Older files do not say where a turn begins and ends.
        self._user_turns: list[int] = []  # The index of the first record of each.
        self._turn_start = 0

    def add_line(self, line: RolloutLine) -> None:
        self._at = line.timestamp.timestamp()
        match line.type, line.payload:
            case "response_item", stored:
                for item in history_items(stored):
                    self._add_history(item)
            case "compacted", stored:
                self._compact(stored)
            case "turn_context", {"cwd": str(cwd)}:
                self.cwd = cwd
            case "event_msg", event:
                self._add_event(event)

    def _add_event(self, event: dict[str, Any]) -> None:
        match event:
            case {"type": "task_started"}:
                self._begin_turn(explicit=True)
            case {"type": "task_complete", "error": {"message": str(message)}}:
                self.end_turn("failed", TurnError(message))
            case {"type": "task_complete"}:
                self.end_turn("completed")
            case {"type": "turn_aborted"}:
                self._add_history(notes.INTERRUPTED)
                self._explicit_turn = True
                self.end_turn("interrupted")
            case {"type": "thread_rolled_back", "num_turns": int(count)} if count > 0:
                self._roll_back(count)
            case _ if item := shown_item(self._next_id(), event):
                self._add(records.ItemRecord(item))

    def _add(self, *new: Record) -> None:
        for record in new:
            self.records.append(record)
            self._state.apply(record)

    def _next_id(self) -> str:
        return f"imported-{len(self.records)}"

    def _begin_turn(self, explicit: bool) -> None:
        self.end_turn("interrupted")
        self._explicit_turn, self._turn_start = explicit, len(self.records)
        self._add(records.TurnStartRecord(self._next_id(), self._at))

    def end_turn(self, status: TurnStatus, error: TurnError | None = None) -> None:
        if turn := self._state.open_turn:
            status = status if self._explicit_turn else "completed"
            self._add(records.TurnEndRecord(turn.turn_id, self._at, status, error))
        self._explicit_turn = False
        self._unanswered.clear()

    def _add_history(self, item: Item) -> None:
        match item:
            case ToolResult() if item.call_id in self._unanswered:
                self._unanswered.remove(item.call_id)
                self._add(records.ResultRecord(item))
                if not self._unanswered:
                    self._add(records.StepEndRecord())
            case ToolCall():
                self._unanswered.add(item.call_id)
                self._add(records.HistoryRecord(item))
            case Message(role="user", topic=None):
                self._show_prompt(user_message(self._next_id(), item))
                self._add(records.HistoryRecord(item))
            case Message():
                self._add(records.HistoryRecord(item))

    def _show_prompt(self, typed: UserMessage) -> None:
        if not self._explicit_turn:
            self._begin_turn(explicit=False)
        if self._turn_start not in self._user_turns[-1:]:
            self._user_turns.append(self._turn_start)
        self._add(records.ItemRecord(typed))

    def _roll_back(self, count: int) -> None:
        if dropped := self._user_turns[-count:]:
            del self._user_turns[-count:]
            kept, self.records = self.records[: dropped[0]], []
            self._state, self._explicit_turn = ThreadState(self._state.header), False
            self._add(*kept)

    def _compact(self, stored: dict[str, Any]) -> None:
        """Records a compaction. What it replaced stays in the transcript, where search finds it."""
        self._add(records.StepEndRecord())
        message = str(stored.get("message") or "")
        summarised = self._summarised(message)
        kept = [
            item
            for entry in stored.get("replacement_history") or ()
            for item in history_items(entry)
            if isinstance(item, Message) and text_of(item.content) != message
        ]
        history = (*kept, *summarised.history)
        conversation = replace(summarised, history=history, live_from=len(history))
        shown = records.ItemRecord(ContextCompaction(self._next_id()))
        self._add(self._state.state_record(conversation), shown)

    def _summarised(self, message: str) -> Conversation:
        """A summary that the provider encrypted is of no use, so a digest takes its place."""
        history = tuple(self._state.history)
        text = message.partition("\n")[2] if message.startswith(_LEAD_IN) else message
        text = text or compaction.fallback_summary(history, _DIGEST_TOKENS)
        finished = replace(self._state.conversation(), live_from=len(history))
        return compaction.compacted(finished, len(history), text, compaction.Window(0, 0), None)


def history_items(stored: dict[str, Any]) -> Iterator[Item]:
    """Reasoning is left out, since only the provider that encrypted it can read it."""
    match stored:
        case {"type": "message", "role": "assistant", "content": content}:
            yield Message("assistant", _parts(content))
        case {"type": "message", "role": "user", "content": list()}:
            yield from _from_user(stored)
        case {"type": "function_call", "call_id": str(id), "name": str(), "arguments": str(text)}:
            yield ToolCall(id, _tool_name(stored), text)
        case {"type": "custom_tool_call", "call_id": str(id), "name": str(), "input": str(text)}:
            yield ToolCall(id, _tool_name(stored), text, freeform=True)
        case {"type": "local_shell_call", "call_id": str(id), "action": action}:
            yield ToolCall(id, "shell", msgspec.json.encode(action).decode())
        case {"type": "function_call_output", "call_id": str(id), "output": output}:
            yield ToolResult(id, _parts(output) or (Text(""),))
        case {"type": "custom_tool_call_output", "call_id": str(id), "output": output}:
            yield ToolResult(id, _parts(output) or (Text(""),), freeform=True)


def _tool_name(call: dict[str, Any]) -> str:
    return "__".join(filter(None, [str(call.get("namespace") or "").rstrip("_"), call["name"]]))


def _parts(content: object) -> tuple[Part, ...]:
    match content:
        case str(text) | {"text": str(text)} | {"content": str(text)}:
            return (Text(text),)
        case {"image_url": str(url)}:
            return (Image(url),)
        case list():
            return tuple(part for each in content for part in _parts(each))
    return ()


def _from_user(stored: dict[str, Any]) -> Iterator[Message]:
    """Codex sends its own notes in the user's role too, and newer versions say which is which."""
    match stored.get("internal_chat_message_metadata_passthrough"):
        case {"content_item_kinds": list(kinds)} if len(kinds) == len(stored["content"]):
            pass
        case _:
            kinds = ["unknown"] * len(stored["content"])
    typed: list[Part] = []
    noted: list[Part] = []
    for kind, entry in zip(map(str, kinds), stored["content"], strict=True):
        for part in _parts(entry):
            text = part.text if isinstance(part, Text) else ""
            if kind.startswith("user."):
                typed.append(part)
            elif not _CONTEXT.match(text):
                (typed if kind == "unknown" and not _NOT_TYPED.match(text) else noted).append(part)
    if typed:
        yield Message("user", tuple(typed))
    if noted:
        yield Message("user", tuple(noted), topic="imported")


def user_message(id: str, message: Message) -> items.UserMessage:
    inputs = (
        items.TextInput(part.text) if isinstance(part, Text) else items.ImageInput(part.url)
        for part in message.content
    )
    return items.UserMessage(id, tuple(inputs))


def shown_item(id: str, item: dict[str, Any]) -> items.ThreadItem | None:
    """The item that an event showed to the user, other than the user's own messages."""
    status: items.Status = item["status"] if item.get("status") in _FINAL_STATUSES else "completed"
    match item:
        case {"type": "item_completed", "item": dict(inner)}:
            return shown_item(id, inner)
        case {"type": "agent_message", "message": str(text)}:
            return items.AgentMessage(id, text)
        case {"type": "AgentMessage", "content": content}:
            texts = (part.text for part in _parts(content) if isinstance(part, Text))
            return items.AgentMessage(id, "".join(texts))
        case {"type": "agent_reasoning", "text": str(text)}:
            return items.Reasoning(id, (text,))
        case {"type": "Reasoning", "summary_text": [_, *_] as summary}:
            return items.Reasoning(id, tuple(map(str, summary)))
        case {"type": "CommandExecution", "command": [_, *_], "cwd": str()}:
            return _command(id, item, status)
        case {"type": "FileChange" | "patch_apply_end", "changes": dict(changes)}:
            return items.FileChange(id, tuple(_changes(changes)), status)
        case {"type": "McpToolCall", "server": str(server), "tool": str(tool)}:
            return items.McpToolCall(id, server, tool, item.get("arguments"), status)
    return None


def _command(id: str, item: dict[str, Any], status: items.Status) -> items.CommandExecution:
    argv = list(map(str, item["command"]))
    script = argv[2] if len(argv) == 3 and argv[1] in ("-c", "-lc") else shlex.join(argv)
    code = item.get("exit_code")
    return items.CommandExecution(
        id,
        shlex.join(argv),
        unquote(item["cwd"].removeprefix("file://")),
        (items.CommandAction(script),),
        status,
        aggregated_output=str(item.get("aggregated_output") or ""),
        exit_code=code if type(code) is int else None,
    )


def _changes(changes: dict[str, Any]) -> Iterator[items.Change]:
    for path, change in changes.items():
        match change:
            case {"type": "add" | "delete" as kind, "content": str(content)}:
                yield items.Change(path, items.ChangeKind(kind), content)
            case {"type": "update", "unified_diff": str(diff)}:
                moved = str(change.get("move_path") or "") or None
                yield items.Change(path, items.ChangeKind("update", moved), diff)

"""Edits a project's notes, and reads what was said and done in its threads for a search."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from itertools import islice
from typing import NamedTuple

from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Item, Message, ToolCall, ToolResult, text_of
from triode.pipeline.output import clip
from triode.pipeline.transcript.reader import Transcript, TurnSpan
from triode.pipeline.transcript.records import HistoryRecord, ResultRecord

MAX_NOTES_BYTES = 2**16
NOTES = "notes"  # In place of a thread's id.
LESSON = "lesson"  # The topic of the reminder that follows a correction.
# The notes that tell what was said or done. Others, such as reminders, skills and an app's tools,
# are the same in any thread, and would crowd a search's results.
_TOLD = {
    *("summary", "review", "files", "imported", "injected", "user_shell_command"),
    *("agent_message", "agent_result", "agent_steered", "background_job", "cell", "hook"),
}
_PAGE_BYTES = 12_000
_SEARCH_TOOLS = re.compile(r"\b(search_threads|read_thread|find_tools|tool_search)\b")
_CORRECTION = re.compile(
    r"^\W*(no[,.!]|nope|wrong|not like that|actually,|(please )?(don't|do not|never|always)\b)"
    r"|\b(i (already )?(told you|said)|that's (wrong|not)|from now on|next time|we (never|always)"
    r"|we don't|you (should not|shouldn't) have)\b",
    re.IGNORECASE,
)


def with_note(text: str, note: str, replaces: str) -> str:
    """The notes with one line added or replaced. The rest stays as the user left it."""
    lines, note = text.splitlines(keepends=True), " ".join(note.split()).removeprefix("- ")
    end = "\r\n" if "\r\n" in text else "\n"
    if replaces := replaces.strip():
        same = [line for line in lines if replaces == line.strip()]
        old = same[:1] or [line for line in lines if replaces in line]
        if len(old) != 1:
            raise TriodeError(f"`replaces` must match one note, and matches {len(old)}.")
        lines.remove(old[0])
    elif not note:
        raise TriodeError("Give a note to save, or one to remove.")
    text = "".join(lines)
    if note and f"- {note}" not in map(str.strip, lines):
        text += f"{end if text and not text.endswith(end) else ''}- {note}{end}"
        if len(text.encode()) > MAX_NOTES_BYTES:
            raise TriodeError(f"The notes are full ({MAX_NOTES_BYTES:,} bytes). Remove old ones.")
    return text


class PastEntry(NamedTuple):
    """A message, call or result of a stored thread."""

    thread_id: str
    number: int
    at: float
    kind: str
    text: str

    @property
    def is_prose(self) -> bool:
        return self.kind in ("user", "assistant", "note")

    def shown(self, text: str) -> str:
        if self.thread_id == NOTES:
            return f"[saved note]\n{text}"
        day = date.fromtimestamp(self.at)
        return f"[thread {self.thread_id} entry {self.number}, {day}, {self.kind}]\n{text}"


def note_entries(notes: str) -> list[PastEntry]:
    lines = filter(None, map(str.strip, notes.splitlines()))
    return [PastEntry(NOTES, number, 0, "note", line) for number, line in enumerate(lines)]


def entries_in(transcript: Transcript) -> Iterator[PastEntry]:
    """Messages, calls and results, oldest first, less rewound turns and earlier searches."""
    thread_id, number = transcript.header().id, 0
    for span in reversed(list(transcript.spans())):
        for entry in entries_of_turn(transcript, thread_id, span, number):
            yield entry
            number += 1


def entries_of_turn(
    transcript: Transcript, thread_id: str, span: TurnSpan, number: int
) -> Iterator[PastEntry]:
    """`number` is that of its first entry."""
    without_images = Transcript(transcript.data, lambda line: line, transcript.name)
    searches = set()
    for record in without_images.select(
        HistoryRecord, ResultRecord, start=span.start, end=span.end
    ):
        item = record.item if isinstance(record, HistoryRecord) else record.result
        if isinstance(item, ToolCall) and _is_search(item):
            searches.add(item.call_id)
        kind, text = _described(item)
        if text and getattr(item, "call_id", None) not in searches:
            yield PastEntry(thread_id, number, span.began.at, kind, text)
            number += 1


def _is_search(call: ToolCall) -> bool:
    is_wrapped = call.name in ("call_tool", "exec")
    return bool(_SEARCH_TOOLS.search(call.arguments if is_wrapped else call.name))


def _described(item: Item) -> tuple[str, str]:
    match item:
        case Message() if item.topic is None or item.topic in _TOLD:
            return item.role if item.topic is None else "note", text_of(item.content)
        case ToolCall():
            return f"call of {item.name}", item.arguments
        case ToolResult():
            return "result", text_of(item.content)
    return "", ""


def not_in(history: Iterable[Item]) -> Callable[[str], bool]:
    """Tells the passages that the model cannot see in `history`."""
    in_view = "\n".join(
        text_of(item.content) if isinstance(item, Message) else _described(item)[1]
        for item in history
    )
    return lambda passage: passage.strip("…") not in in_view


def is_correction(text: str) -> bool:
    """A guess from its words, in English only. The model judges whether there is a lesson."""
    return bool(_CORRECTION.search(text[:300].replace("’", "'")))


def page(entries: Iterable[PastEntry], start: int, most_bytes: int) -> str:
    """The first entry gets up to `most_bytes`. More follow while the page is short."""
    shown: list[str] = []
    size = 0
    for entry in islice(entries, min(start, 2**31), None):
        text = entry.shown(clip(entry.text, most_bytes))
        size += len(text.encode())
        if shown and size > min(most_bytes, _PAGE_BYTES):
            shown.append(f"[goes on at entry {entry.number}]")
            break
        shown.append(text)
    return "\n\n".join(shown) or f"The thread has no entry {start}."

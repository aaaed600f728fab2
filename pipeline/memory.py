"""Edits a project's notes, and searches what was said and done in its threads."""

import heapq
import re
from collections.abc import Iterable, Iterator
from datetime import date
from itertools import islice
from typing import NamedTuple

from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Item, Message, ToolCall, ToolResult, text_of
from triode.pipeline.output import clip
from triode.pipeline.prompt.context import TOPICS
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.transcript.records import HistoryRecord, ResultRecord

MAX_NOTES_BYTES = 2**16
_EXCERPT_CHARS = 400
_PAGE_BYTES = 12_000
_SEARCH_TOOLS = re.compile(r"\b(search_threads|read_thread|find_tools|tool_search)\b")


def with_note(text: str, note: str, replaces: str) -> str:
    """The notes with one line added or replaced. The rest stays as the user left it."""
    lines, note = text.splitlines(keepends=True), " ".join(note.split()).removeprefix("- ")
    end = "\r\n" if "\r\n" in text else "\n"
    if replaces := replaces.strip():
        old = [line for line in lines if replaces in line]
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

    def shown(self, text: str) -> str:
        day = date.fromtimestamp(self.at)
        return f"[thread {self.thread_id} entry {self.number}, {day}, {self.kind}]\n{text}"


def entries_in(transcript: Transcript) -> Iterator[PastEntry]:
    """Messages, calls and results, oldest first, less rewound turns and earlier searches."""
    thread_id, number = transcript.header().id, 0
    without_images = Transcript(transcript.data, lambda line: line, transcript.name)
    for span in reversed(list(transcript.spans())):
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
        case Message() if item.topic not in TOPICS:
            return item.role if item.topic is None else "note", text_of(item.content)
        case ToolCall():
            return f"call of {item.name}", item.arguments
        case ToolResult():
            return "result", text_of(item.content)
    return "", ""


def search(entries: Iterable[PastEntry], query: str, limit: int, in_view: Iterable[Item]) -> str:
    """The entries that match the most of the query, latest first, less those already `in_view`."""
    words = set(filter(None, (word.strip("\"'`,?") for word in query.lower().split())))
    if not words:
        raise TriodeError("The query is empty.")
    seen = {hash(_described(item)[1]) for item in in_view}

    def matches() -> Iterator[tuple[tuple[int, float, int], PastEntry]]:
        for entry in entries:
            lower = entry.text.lower()
            # Long words are the rare ones, so they count for more.
            score = sum(len(word) ** 2 for word in words if word in lower)
            if score and hash(entry.text) not in seen:  # A fork repeats its parent.
                seen.add(hash(entry.text))
                yield (score, entry.at, entry.number), entry

    best = heapq.nlargest(limit, matches(), key=lambda match: match[0])
    found = "\n\n".join(entry.shown(_excerpt(entry.text, words)) for _, entry in best)
    return found or "Nothing matches, apart from what you can already see."


def _excerpt(text: str, words: set[str]) -> str:
    longest_first = sorted(words, key=lambda word: (-len(word), word))
    hits = (re.search(re.escape(word), text, re.IGNORECASE) for word in longest_first)
    middle = next((hit.start() for hit in hits if hit), 0)
    start = max(0, min(middle - _EXCERPT_CHARS // 3, len(text) - _EXCERPT_CHARS))
    end = start + _EXCERPT_CHARS
    return f"{'…' if start else ''}{text[start:end].strip()}{'…' if end < len(text) else ''}"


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

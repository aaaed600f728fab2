"""Lists and searches threads.

No turn ever waits for the index: each query first reads what transcripts have gained since the
last one. So it can be deleted, damaged, out of date or unwritable, and still give the right answer.
Messages are read only for a search.
"""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec.structs import replace

from triode.actors.system.files import locked
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.items import AgentMessage, UserMessage
from triode.pipeline.protocol.requests import ThreadList
from triode.pipeline.protocol.threads import Thread
from triode.pipeline.transcript import records, views
from triode.pipeline.transcript.reader import Transcript

_NAME = "index-1.sqlite"
_CANNOT_WRITE = (
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR),
    *(sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN),
)
_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
CREATE TABLE IF NOT EXISTS threads (
    path TEXT PRIMARY KEY, size, inode, read_to, created_at, updated_at,
    cwd, source, provider, name, archived, thread
);
CREATE TABLE IF NOT EXISTS messages (path TEXT, text);
CREATE INDEX IF NOT EXISTS messages_by_path ON messages (path);
"""
_PATHS_OF = "SELECT path FROM threads WHERE instr(path, ?)"
_SAVE = "REPLACE INTO threads VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
# A substring search needs no word boundaries, so it serves Chinese as well as English.
# A path ends in the thread's id, which has 36 characters, and ".jsonl".
_QUERY = """
SELECT thread FROM threads
WHERE archived = :archived AND thread IS NOT NULL
  AND (:cwds = '[]' OR cwd IN (SELECT value FROM json_each(:cwds)))
  AND (:not_below = '' OR instr(cwd, :not_below || '/') != 1)
  AND (:providers = '[]' OR provider IN (SELECT value FROM json_each(:providers)))
  AND iif(:sources = '[]', source != 'exec', source IN (SELECT value FROM json_each(:sources)))
  AND (:included = 'null' OR substr(path, -42, 36) IN (SELECT value FROM json_each(:included)))
  AND substr(path, -42, 36) NOT IN (SELECT value FROM json_each(:excluded))
  AND NOT EXISTS (
    SELECT 1 FROM json_each(:words) AS word
    WHERE NOT instr(name, word.value) AND NOT EXISTS (
      SELECT 1 FROM messages WHERE messages.path = threads.path AND instr(text, word.value)))
ORDER BY :sign * CASE :sort_key
    WHEN 'section_position' THEN instr(:included, substr(path, -42, 36))
    WHEN 'created_at' THEN created_at ELSE updated_at END,
  path DESC
LIMIT :limit OFFSET :offset
"""


class Transcripts(Protocol):
    """The part of a `ThreadStore` that the index reads."""

    home: Path

    def entries(self) -> Iterator[os.DirEntry[str]]: ...

    def reading(self, path: str) -> AbstractContextManager[Transcript]: ...


def list_threads(store: Transcripts, query: ThreadList, offset: int, limit: int) -> list[Thread]:
    """`section_position` sorts in the order of `included_thread_ids`."""
    usual = "asc" if query.sort_key == "section_position" else "desc"
    lists = {
        "included": query.included_thread_ids,
        "excluded": query.excluded_thread_ids,
        "cwds": query.folders,
        "providers": query.model_providers,
        "sources": query.source_kinds,
        "words": query.search_term.casefold().split(),
    }
    values = {name: msgspec.json.encode(value).decode() for name, value in lists.items()} | {
        "archived": query.archived,
        "not_below": query.not_below,
        "sort_key": query.sort_key,
        "sign": 1 if (query.sort_direction or usual) == "asc" else -1,
        "limit": limit,
        "offset": offset,
    }
    path = store.home / _NAME
    try:
        with locked(path):
            try:
                rows = _query(store, path, values)
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF in _CANNOT_WRITE:
                    raise
                path.unlink()
                rows = _query(store, path, values)
    except (OSError, sqlite3.OperationalError):  # The disk is full, or the home is read-only.
        rows = _query(store, None, values)
    return [msgspec.json.decode(row, type=Thread) for row in rows]


def erase_thread(home: Path, thread_id: str) -> None:
    """Leaves no byte of it in the index. If its transcript stays, the next query reads it anew."""
    if not (path := home / _NAME).exists():
        return
    with locked(path):
        try:
            with _opened(path) as database:
                for (transcript,) in database.execute(_PATHS_OF, (thread_id,)).fetchall():
                    _delete_rows(database, transcript)
                database.commit()
                # Even with secure_delete, a row that once moved between pages leaves a copy.
                database.execute("VACUUM")
        except sqlite3.DatabaseError:
            for file in (path, path.with_name(f"{_NAME}-journal")):
                file.unlink(missing_ok=True)


def _query(store: Transcripts, path: Path | None, values: Mapping[str, object]) -> list[bytes]:
    with _opened(path) as database:
        _catch_up(store, database, searching=values["words"] != "[]")
        return [row for (row,) in database.execute(_QUERY, values)]


@contextmanager
def _opened(path: Path | None) -> Iterator[sqlite3.Connection]:
    """With no path, an empty index in memory."""
    if path:
        os.close(os.open(path, os.O_CREAT, 0o600))
    with closing(sqlite3.connect(path or ":memory:")) as database, database:
        database.executescript(_SCHEMA)
        yield database


def _catch_up(store: Transcripts, database: sqlite3.Connection, searching: bool) -> None:
    rows = database.execute("SELECT path, size, inode, read_to FROM threads")
    known = {row[0]: row[1:] for row in rows}
    for entry in store.entries():
        with suppress(FileNotFoundError):
            stat = entry.stat()
            size, inode, read_to = known.pop(entry.path, (0, stat.st_ino, 0))
            unread = searching and read_to + 1 < size
            if (size, inode) == (stat.st_size, stat.st_ino) and not unread:
                continue
            if inode != stat.st_ino or size > stat.st_size:
                _delete_rows(database, entry.path)
                read_to = 0
            # A file that is no transcript is left out; opening it says why.
            with suppress(TriodeError), store.reading(entry.path) as transcript:
                row = _row(entry.path, stat, transcript)
                if searching:
                    read_to = _read_messages(database, entry.path, transcript, read_to)
                database.execute(_SAVE, (entry.path, stat.st_size, stat.st_ino, read_to, *row))
    for path in known:
        _delete_rows(database, path)


def _delete_rows(database: sqlite3.Connection, path: str) -> None:
    database.execute("DELETE FROM threads WHERE path = ?", (path,))
    database.execute("DELETE FROM messages WHERE path = ?", (path,))


def _read_messages(
    database: sqlite3.Connection, path: str, transcript: Transcript, start: int
) -> int:
    """Returns how far it read. One row holds them all, since no word sought has a line end."""
    end = transcript.data.rfind(b"\n")  # The last line may be half written.
    items = (record.item for record in transcript.select(records.ItemRecord, start=start, end=end))
    if texts := [item.text for item in items if isinstance(item, UserMessage | AgentMessage)]:
        database.execute("INSERT INTO messages VALUES (?, ?)", (path, "\n".join(texts).casefold()))
    return end


def _row(path: str, stat: os.stat_result, transcript: Transcript) -> tuple[object, ...]:
    thread = replace(views.stored_thread(transcript), path=path, updated_at=int(stat.st_mtime))
    return (
        *(transcript.header().at, stat.st_mtime),
        *(thread.cwd, thread.source, thread.model_provider, (thread.name or "").casefold()),
        os.path.basename(os.path.dirname(path)) == "archived",
        msgspec.json.encode(thread),
    )

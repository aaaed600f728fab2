"""The index for searching one project's notes and past threads: a SQLite file beside the notes.

Each search first reads the turns that have changed, and drops those that were rewound or deleted.
So the file can be deleted or damaged, and still give the right answer. A text is cut into passages,
and each is stored once however often it was said. All are found by their words. Notes and messages
also get vectors, a few at a time, which commands and their output are too many for.
"""

import hashlib
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from triode.actors.search.ranking import CANDIDATES, WORDS_TABLE, word_scores
from triode.actors.storage.index import Transcripts
from triode.actors.system.files import locked
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.memory import NOTES, PastEntry, entries_of_turn, note_entries
from triode.pipeline.search import best_first, passages_of, spaced
from triode.pipeline.transcript.reader import Transcript

if TYPE_CHECKING:
    from triode.actors.search.embedding import Embedder, VectorTable

Result = TypeVar("Result")

SUFFIX = ".index-1.sqlite"  # A change to the schema or to `spaced` needs a new number.
_EMBEDDED_AT_ONCE = 16
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# A turn is known by where it starts in its transcript, and has changed if it ends elsewhere.
_SCHEMA = f"""
PRAGMA synchronous = OFF;
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
CREATE TABLE IF NOT EXISTS threads (id TEXT PRIMARY KEY, stamp) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS turns (thread, start, end, entries, PRIMARY KEY (thread, start));
CREATE TABLE IF NOT EXISTS passages (id INTEGER PRIMARY KEY AUTOINCREMENT, digest UNIQUE, text);
CREATE TABLE IF NOT EXISTS uses (passage, thread, start, number, at, kind);
CREATE INDEX IF NOT EXISTS uses_by_passage ON uses (passage, at);
CREATE INDEX IF NOT EXISTS uses_by_turn ON uses (thread, start);
CREATE TABLE IF NOT EXISTS waiting (passage INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS vectors (id INTEGER PRIMARY KEY AUTOINCREMENT, passage UNIQUE, vector);
{WORDS_TABLE}
"""
_WAIT_FOR_VECTOR = """
INSERT OR IGNORE INTO waiting SELECT ?1
WHERE EXISTS (SELECT 1 FROM passages WHERE id = ?1)
  AND NOT EXISTS (SELECT 1 FROM vectors WHERE passage = ?1)
"""
_LATEST_USE = """
SELECT thread, number, at, kind, text FROM uses JOIN passages ON id = passage
WHERE passage = ? ORDER BY at DESC LIMIT 1
"""


class PassageIndex:
    """Its methods block, and several threads and processes may call them at once."""

    def __init__(self, notes_file: Path) -> None:
        self.path = notes_file.with_suffix(SUFFIX)

    def catch_up(
        self,
        store: Transcripts,
        notes: str,
        is_ours: Callable[[Transcript], bool],
        between_threads: Callable[[], None],
    ) -> None:
        """`between_threads` may raise to stop it. What has been read until then is kept."""

        def catch_up(database: sqlite3.Connection) -> None:
            known = dict(database.execute("SELECT id, stamp FROM threads"))
            if known.pop(NOTES, None) != (stamp := _digest(notes)):
                unused = _drop_turns(database, NOTES)
                _add_turn(database, NOTES, 0, 0, note_entries(notes))
                _finish(database, NOTES, stamp, unused)
            for file in store.entries():
                thread_id = file.name.removesuffix(".jsonl")
                # One may be deleted meanwhile, or be no transcript at all.
                with suppress(OSError, TriodeError):
                    stamp = f"{(status := file.stat()).st_ino} {status.st_size}".encode()
                    if known.get(thread_id) != stamp:
                        between_threads()
                        with store.reading(file.path) as transcript, database:
                            if is_ours(transcript):
                                unused = _read_thread(database, thread_id, transcript)
                            else:
                                unused = _drop_turns(database, thread_id)
                            _finish(database, thread_id, stamp, unused)
                    known.pop(thread_id, None)
            for thread_id in known:
                _forget(database, thread_id)

        self._with_database(catch_up)

    def embed_some(self, embedder: "Embedder") -> int:
        """Gives the newest waiting passages their vectors. Returns how many still wait."""
        from triode.actors.search.embedding import packed

        def take(database: sqlite3.Connection) -> list[tuple[int, str]]:
            _use_model(database, embedder)
            newest = "SELECT id, text FROM waiting JOIN passages ON id = passage ORDER BY 1 DESC"
            return database.execute(f"{newest} LIMIT {_EMBEDDED_AT_ONCE}").fetchall()

        def store(database: sqlite3.Connection) -> int:
            _use_model(database, embedder)
            for (key, _), vector in zip(taken, vectors, strict=True):
                # It may have been deleted meanwhile, or embedded by another process.
                if database.execute("DELETE FROM waiting WHERE passage = ?", (key,)).rowcount:
                    add = "INSERT INTO vectors (passage, vector) VALUES (?, ?)"
                    database.execute(add, (key, packed(vector)))
            return _count(database, "waiting")

        if not (taken := self._with_database(take)):
            return 0
        vectors = embedder.embed([text for _, text in taken])
        return self._with_database(store)

    def search(
        self, query: str, embedder: "Embedder | None", limit: int, wanted: Callable[[str], bool]
    ) -> list[PastEntry]:
        """The best passages, each with the entry that held it last, and one for each entry."""

        def search(database: sqlite3.Connection) -> list[PastEntry]:
            by_words = word_scores(database, query, _count(database, "words_docsize"))
            by_meaning = self._cosines(database, query, embedder, by_words) if embedder else {}
            found: dict[tuple[str, int], PastEntry] = {}
            for key in best_first(by_words, by_meaning):
                entry = PastEntry(*database.execute(_LATEST_USE, (key,)).fetchone())
                if wanted(entry.text):
                    found.setdefault((entry.thread_id, entry.number), entry)
                if len(found) == limit:
                    break
            return [*found.values()]

        return self._with_database(search)

    def _cosines(
        self, database: sqlite3.Connection, query: str, embedder: "Embedder", also: Iterable[int]
    ) -> dict[int, float]:
        _use_model(database, embedder)
        table = self._vectors(database)
        own = f"SELECT id FROM vectors WHERE passage IN ({','.join(map(str, also))})"
        keys = [key for (key,) in database.execute(own)]
        cosines = table.cosines(embedder.embed([query])[0], CANDIDATES, keys)
        passages = f"SELECT id, passage FROM vectors WHERE id IN ({','.join(map(str, cosines))})"
        return {passage: cosines[key] for key, passage in database.execute(passages)}

    def _vectors(self, database: sqlite3.Connection) -> "VectorTable":
        """Reads only the vectors that are new to this process, unless some have been deleted."""
        table = _table_for(self.path, database.execute("PRAGMA application_id").fetchone()[0])
        last = int(table.keys[-1]) if len(table.keys) else 0
        rows = database.execute("SELECT id, vector FROM vectors WHERE id > ? ORDER BY id", (last,))
        while some := rows.fetchmany(10_000):
            table.extend(some)
        if len(table.keys) == _count(database, "vectors"):
            return table
        _table_for.cache_clear()
        return self._vectors(database)

    def _with_database(self, use: Callable[[sqlite3.Connection], Result]) -> Result:
        try:
            with locked(self.path):
                try:
                    with _opened(self.path) as database:
                        return use(database)
                except sqlite3.DatabaseError as error:
                    if error.sqlite_errorcode & 0xFF not in _DAMAGED:
                        raise
                    _delete(self.path)
                with _opened(self.path) as database:
                    return use(database)
        except (OSError, sqlite3.DatabaseError) as error:
            raise TriodeError(f"The search index {self.path} cannot be used: {error}") from None


def erase_thread(home: Path, thread_id: str) -> None:
    """Leaves no byte of it in any index. If its transcript stays, the next search reads it anew."""
    for path in home.glob(f"memories/*{SUFFIX}"):
        with locked(path):
            try:
                with _opened(path) as database:
                    held = "SELECT 1 FROM turns WHERE thread = ?"
                    if database.execute(held, (thread_id,)).fetchone():
                        _forget(database, thread_id)
                        # A deleted text's words stay until their tables are merged.
                        database.execute("INSERT INTO words (words) VALUES ('optimize')")
                        database.commit()
                        database.execute("VACUUM")
            except sqlite3.DatabaseError:
                _delete(path)


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    os.close(os.open(path, os.O_CREAT, 0o600))
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(_SCHEMA)
        if not database.execute("PRAGMA application_id").fetchone()[0]:
            # It tells a rebuilt file from the one whose vectors a process has in memory.
            database.execute(f"PRAGMA application_id = {int.from_bytes(os.urandom(3)) + 1}")
        yield database


def _delete(path: Path) -> None:
    for file in (path, path.with_name(f"{path.name}-journal")):
        file.unlink(missing_ok=True)


@lru_cache(maxsize=2)
def _table_for(path: Path, file_id: int) -> "VectorTable":
    from triode.actors.search.embedding import VectorTable

    return VectorTable()


def _use_model(database: sqlite3.Connection, embedder: "Embedder") -> None:
    """The vectors of two models cannot be compared."""
    model = zlib.crc32(embedder.name.encode(errors="replace")) >> 1
    if database.execute("PRAGMA user_version").fetchone()[0] != model:
        database.execute("INSERT OR IGNORE INTO waiting SELECT passage FROM vectors")
        database.execute("DELETE FROM vectors")
        database.execute(f"PRAGMA user_version = {model}")


def _read_thread(database: sqlite3.Connection, thread_id: str, transcript: Transcript) -> list[int]:
    """Reads from its first changed turn on. Returns the passages that may now be unused."""
    spans = [*transcript.spans()][::-1]
    stored = "SELECT start, end, entries FROM turns WHERE thread = ? ORDER BY start"
    kept = number = 0
    for span, (start, end, entries) in zip(
        spans, database.execute(stored, (thread_id,)).fetchall(), strict=False
    ):
        if (span.start, span.end) != (start, end):
            break
        kept, number = kept + 1, number + entries
    unused = _drop_turns(database, thread_id, spans[kept - 1].end if kept else 0)
    for span in spans[kept:]:
        new = [*entries_of_turn(transcript, thread_id, span, number)]
        _add_turn(database, thread_id, span.start, span.end, new)
        number += len(new)
    return unused


def _add_turn(
    database: sqlite3.Connection, thread_id: str, start: int, end: int, entries: list[PastEntry]
) -> None:
    database.execute("INSERT INTO turns VALUES (?, ?, ?, ?)", (thread_id, start, end, len(entries)))
    for entry in entries:
        for text in passages_of(valid_unicode(entry.text)):
            key = _passage(database, text)
            use = key, thread_id, start, entry.number, entry.at, valid_unicode(entry.kind)
            database.execute("INSERT INTO uses VALUES (?, ?, ?, ?, ?, ?)", use)
            if entry.is_prose:
                database.execute(_WAIT_FOR_VECTOR, (key,))


def _passage(database: sqlite3.Connection, text: str) -> int | None:
    digest = _digest(text)
    if known := database.execute("SELECT id FROM passages WHERE digest = ?", (digest,)).fetchone():
        return int(known[0])
    add = "INSERT INTO passages (digest, text) VALUES (?, ?)"
    key = database.execute(add, (digest, text)).lastrowid
    database.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (key, spaced(text)))
    return key


def _drop_turns(database: sqlite3.Connection, thread_id: str, start: int = 0) -> list[int]:
    """Returns their passages, which keep their vectors in case the new turns have them too."""
    later, values = "WHERE thread = ? AND start >= ?", (thread_id, start)
    used = [key for (key,) in database.execute(f"SELECT passage FROM uses {later}", values)]
    for table in ("uses", "turns"):
        database.execute(f"DELETE FROM {table} {later}", values)
    return used


def _finish(database: sqlite3.Connection, thread_id: str, stamp: bytes, unused: list[int]) -> None:
    database.execute("REPLACE INTO threads VALUES (?, ?)", (thread_id, stamp))
    _delete_if_unused(database, unused)


def _forget(database: sqlite3.Connection, thread_id: str) -> None:
    database.execute("DELETE FROM threads WHERE id = ?", (thread_id,))
    _delete_if_unused(database, _drop_turns(database, thread_id))


def _delete_if_unused(database: sqlite3.Connection, passages: list[int]) -> None:
    unused = "SELECT text FROM passages WHERE id = ?1 AND NOT EXISTS "
    unused += "(SELECT 1 FROM uses WHERE passage = ?1)"
    for key in passages:
        if row := database.execute(unused, (key,)).fetchone():
            unindex = "INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)"
            database.execute(unindex, (key, spaced(row[0])))
            database.execute("DELETE FROM passages WHERE id = ?", (key,))
            for table in ("vectors", "waiting"):
                database.execute(f"DELETE FROM {table} WHERE passage = ?", (key,))


def _count(database: sqlite3.Connection, table: str) -> int:
    return int(database.execute(f"SELECT count(*) FROM {table}").fetchone()[0])


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()[:16]

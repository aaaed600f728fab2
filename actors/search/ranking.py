"""Scores texts by their words, and ranks a short list that is not stored."""

import math
import sqlite3
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import trio

from triode.pipeline.config.schema import Memories
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.search import best_first, spaced, terms_of

if TYPE_CHECKING:
    from triode.actors.search.embedding import Embedder, Vectors

# It holds no text, so deleting a row takes the text that was inserted.
WORDS_TABLE = """
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(
    text, content = '', tokenize = 'porter unicode61 remove_diacritics 2'
);
"""
CANDIDATES = 200  # From each of the two scores.
_COMMON = 2000  # A word in more texts than this says little, and scoring them all is slow.
_LOADING_SECONDS = 5
_RETRY_SECONDS = 600
_EXTRA = ("onnxruntime", "tokenizers", "huggingface_hub")
_loading = threading.Lock()


def word_scores(database: sqlite3.Connection, query: str, texts: int) -> dict[int, float]:
    """BM25 by row, as a share of what an average text with every word of the query would get."""
    count = "SELECT count(*) FROM (SELECT 1 FROM words WHERE words MATCH ? LIMIT ?)"
    terms = (f'"{term}"' for term in terms_of(valid_unicode(query)))
    holders = {term: database.execute(count, (term, _COMMON)).fetchone()[0] for term in terms}
    if not (found := [term for term in holders if holders[term]]):
        return {}
    rare = [term for term in found if holders[term] < _COMMON]
    # The weights are SQLite's own.
    whole = sum(max(math.log((texts - n + 0.5) / (n + 0.5)), 1e-6) for n in holders.values())
    best = "SELECT rowid, -rank FROM words WHERE words MATCH ? ORDER BY rank, rowid DESC LIMIT ?"
    rows = database.execute(best, (" OR ".join(rare) or " AND ".join(found), CANDIDATES))
    return {row: score / whole for row, score in rows}


async def ranked(texts: Sequence[str], query: str, options: Memories) -> list[int]:
    """The positions of the texts that match, best first."""
    try:
        embedder = await embedder_for(options)
    except TriodeError:
        embedder = None

    def rank() -> list[int]:
        with closing(sqlite3.connect(":memory:")) as database:
            database.executescript(WORDS_TABLE)
            # The keys are negative, so that the earlier text wins a tie.
            rows = ((-at, spaced(valid_unicode(text))) for at, text in enumerate(texts))
            database.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", rows)
            by_words = word_scores(database, query, len(texts))
        by_meaning = {}
        for at, text in enumerate(texts if embedder else ()):
            trio.from_thread.check_cancelled()
            by_meaning[-at] = float(_vector(embedder, text) @ _vector(embedder, query))
        return [-key for key in best_first(by_words, by_meaning)]

    return await trio.to_thread.run_sync(rank)


async def embedder_for(options: Memories) -> "Embedder | None":
    """None if search by meaning is off or not installed. Raises if the model cannot be had now."""
    if not (options.search_by_meaning and all(map(find_spec, _EXTRA))):
        return None
    with trio.move_on_after(_LOADING_SECONDS):  # The thread goes on, for the next search.
        return await trio.to_thread.run_sync(_load, options.embedding_model, abandon_on_cancel=True)
    raise TriodeError(f"{options.embedding_model} is still being downloaded or loaded")


def _load(model: str) -> "Embedder":
    with _loading:
        if isinstance(loaded := _attempt(model), _Failure):
            if time.monotonic() > loaded.at + _RETRY_SECONDS:
                _attempt.cache_clear()
            raise TriodeError(f"{model} could not be loaded: {loaded.cause}")
        return loaded


class _Failure:
    def __init__(self, error: Exception) -> None:
        self.at, self.cause = time.monotonic(), str(error).strip().partition("\n")[0]


@lru_cache(maxsize=1)
def _attempt(model: str) -> "Embedder | _Failure":
    try:
        from triode.actors.search.embedding import Embedder

        return Embedder(model)
    except Exception as error:  # The hub's client and the runtime each have kinds of their own.
        return _Failure(error)


@lru_cache(maxsize=4096)
def _vector(embedder: "Embedder", text: str) -> "Vectors":
    vector: Vectors = embedder.embed([text])[0]
    return vector

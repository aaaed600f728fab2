"""Finds the workspace's files by a few letters of their paths."""

from collections.abc import Iterable, Iterator
from itertools import compress, islice, repeat

from triode.pipeline.text import spelled_out
from triode.ui.terminal.look.choices import Choice

MOST_SUGGESTIONS = 30


class FileFinder:
    """Sorts once, so that a key costs no more than finding the first few matches."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._paths = sorted(sorted(paths), key=len)
        self._lower = [path.lower() for path in self._paths]
        self._names = [path.rpartition("/")[2] for path in self._lower]

    def suggest(self, query: str) -> list[Choice[str]]:
        """Paths with the query's letters in order. Those that hold it whole in their name lead."""
        best = islice(_each_once(self._matches(query.lower())), MOST_SUGGESTIONS)
        return [Choice(spelled_out(path), path) for path in best]

    def _matches(self, query: str) -> Iterator[str]:
        yield from compress(self._paths, map(str.startswith, self._names, repeat(query)))
        for texts in (self._names, self._lower):
            yield from compress(self._paths, map(str.__contains__, texts, repeat(query)))

        from rapidfuzz import process
        from rapidfuzz.distance import LCSseq

        scattered = process.extract_iter(
            query, self._lower, scorer=LCSseq.similarity, score_cutoff=len(query)
        )
        yield from (self._paths[position] for _, _, position in scattered)


def _each_once(paths: Iterable[str]) -> Iterator[str]:
    seen: set[str] = set()
    for path in paths:
        if path not in seen:
            seen.add(path)
            yield path

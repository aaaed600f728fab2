"""Finds files by a few letters of their paths."""

from collections.abc import Iterable, Iterator
from itertools import compress, islice, repeat

MAX_MATCHES = 30


class FileFinder:
    """Finds files and their folders by a few letters of their paths. A folder ends with a slash.

    It sorts once, so that a key costs no more than finding the first few matches.
    """

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._paths = sorted(sorted(_with_folders(paths)), key=len)
        self._lower = [path.lower() for path in self._paths]
        self._names = [path.rstrip("/").rpartition("/")[2] for path in self._lower]

    def find(self, query: str) -> list[str]:
        """Paths that have the query's letters in order, with matches in the file name first."""
        return list(islice(_unique(self._matches(query.lower())), MAX_MATCHES))

    def _matches(self, query: str) -> Iterator[str]:
        if query.endswith("/"):
            below = compress(self._paths, map(str.startswith, self._lower, repeat(query)))
            yield from (path for path in below if "/" not in path[len(query) : -1])
        yield from compress(self._paths, map(str.startswith, self._names, repeat(query)))
        for texts in (self._names, self._lower):
            yield from compress(self._paths, map(str.__contains__, texts, repeat(query)))

        from rapidfuzz import process
        from rapidfuzz.distance import LCSseq

        scattered = process.extract_iter(
            query, self._lower, scorer=LCSseq.similarity, score_cutoff=len(query)
        )
        yield from (self._paths[position] for _, _, position in scattered)


def matched_letters(query: str, path: str) -> tuple[int, ...]:
    """Where the query is in a path that it found: in one piece if it can be, and else spread."""
    query, path = query.lower(), path.lower()
    if (start := path.rfind(query)) >= 0:
        return tuple(range(start, start + len(query)))
    places = [-1]
    for letter in query:
        places.append(path.find(letter, places[-1] + 1))
    return tuple(place for place in places if place >= 0)


def _with_folders(files: Iterable[str]) -> list[str]:
    paths, folders = [], {""}
    for file in files:
        paths.append(file)
        folder = file.rstrip("/").rpartition("/")[0]
        while folder not in folders:
            folders.add(folder)
            paths.append(f"{folder}/")
            folder = folder.rpartition("/")[0]
    return paths


def _unique(paths: Iterable[str]) -> Iterator[str]:
    seen: set[str] = set()
    for path in paths:
        if path not in seen:
            seen.add(path)
            yield path

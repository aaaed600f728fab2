"""Decides where in a file each chunk of a patch belongs, and refuses to guess.

A chunk has no line numbers. It has its old lines (context and removals), and perhaps an anchor: the
text after `@@`, which names a line above the change. Chunks come in file order and do not overlap.
Placing has two passes:

1. Forwards, each chunk is put at the earliest place after the one before it.
2. Backwards, each chunk is tried again further down, as far as the next chunk. Since all are as
   early as they can be, any other valid placement must move one of them into such a gap. If one
   fits there, the patch is ambiguous and is refused, with the line numbers.

A model often copies lines imperfectly, so a search tries the `_COMPARISONS` from the strictest to
the loosest, and stops at the first that matches. Ambiguity is judged under that same comparison. A
chunk with no old lines goes below its anchor, or at the end of the file if it has none.

For speed, each comparison has a `View` of the file: a string with one character for each line, in
which equal lines have the same character and lines that the patch does not mention are NUL. Finding
a run of lines is then `str.find`.

When a chunk fits nowhere, the error shows the most similar lines, so that the model can correct its
patch without reading the file again.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice, repeat

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.output import to_word_end
from triode.pipeline.patch.parser import Chunk, PatchError

_PLAIN = {
    **dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-"),
    **dict.fromkeys(range(0x2018, 0x201C), "'"),
    **dict.fromkeys(range(0x201C, 0x2020), '"'),
    **dict.fromkeys([0xA0, *range(0x2002, 0x200B), 0x202F, 0x205F, 0x3000], " "),
}


_SHOWN_LINES = 8
_SHOWN_COLUMNS = 200


class View:
    """The file as a string with a character for each line, so that `str.find` does the search."""

    def __init__(self, lines: list[bytes], wanted: list[bytes], overlooks: str) -> None:
        self.overlooks = overlooks
        self._key = _COMPARISONS[overlooks]
        self._codes = dict(zip(self._keys(wanted), map(chr, count(1)), strict=False))
        self._text = "".join(map(self._codes.get, self._keys(lines), repeat("\0")))
        self._present = set(self._text)

    def find(self, run: list[bytes], start: int, end: int | None = None) -> int:
        needle = self._needle(run)
        # Without this test, each chunk of a large fuzzy patch would scan the whole file.
        return self._text.find(needle, start, end) if self._present.issuperset(needle) else -1

    def find_last(self, line: bytes, end: int) -> int:
        return self._text.rfind(self._needle([line]), 0, end)

    def _needle(self, run: list[bytes]) -> str:
        return "".join(map(self._codes.__getitem__, self._keys(run)))

    def _keys(self, lines: list[bytes]) -> Iterable[bytes]:
        return map(self._key, lines) if self._key else lines


class Placement(Struct, frozen=True):
    """Where one chunk goes. `number` counts from 1, and `start` from 0."""

    number: int
    chunk: Chunk
    start: int
    view: View
    anchor_view: View | None

    @property
    def end(self) -> int:
        return self.start + len(self.chunk.old)


def place_chunks(lines: list[bytes], chunks: list[Chunk]) -> list[Placement]:
    """The one way to place the chunks, in file order. `lines` have no endings."""
    anchors = [chunk.anchor for chunk in chunks if chunk.anchor]
    finder = Finder(lines, anchors + [line for chunk in chunks for line in chunk.old])
    placed: list[Placement] = []
    appended: list[Placement] = []
    for number, chunk in enumerate(map(_normalize_anchor, chunks), 1):
        placement = _place(finder, number, chunk, placed[-1].end if placed else 0)
        (placed if placement.chunk.old else appended).append(placement)
    _refuse_ambiguity(placed, len(lines))
    return placed + appended


def _plain(line: bytes) -> bytes:
    if line.isascii():
        return line.strip()
    # Bytes that are not UTF-8 become U+FFFD, which is how the model saw them.
    return line.decode(errors="replace").translate(_PLAIN).strip().encode()


# Strictest first, each with what it overlooks.
_COMPARISONS: dict[str, Callable[[bytes], bytes] | None] = {
    "": None,
    "trailing whitespace": bytes.rstrip,
    "indentation": bytes.strip,
    "typographic characters": _plain,
}


class Finder:
    """Finds runs made of the `wanted` lines. A looser view is built only when it is needed."""

    def __init__(self, lines: list[bytes], wanted: list[bytes]) -> None:
        self.lines = lines
        self._wanted = wanted
        self._views: dict[str, View] = {}

    def find(self, run: list[bytes], start: int) -> tuple[int, View] | None:
        for view in self._each_view():
            if (index := view.find(run, start)) >= 0:
                return index, view
        return None

    def _each_view(self) -> Iterator[View]:
        for overlooks in _COMPARISONS:
            if overlooks not in self._views:
                self._views[overlooks] = View(self.lines, self._wanted, overlooks)
            yield self._views[overlooks]


def _nearest(lines: list[bytes], run: list[bytes]) -> int | None:
    """Where the file looks most like `run`, which it does not hold."""
    offsets = {_plain(line): offset for offset, line in enumerate(run) if line.strip()}
    places: defaultdict[bytes, list[int]] = defaultdict(list)
    for index, key in enumerate(map(_plain, lines)):
        if key in offsets:
            places[key].append(index)
    # Each shared line votes for a start. A rare line counts for more than a closing brace.
    votes: Counter[int] = Counter()
    for key, indexes in places.items():
        for index in indexes:
            votes[max(0, index - offsets[key])] += 1 + 1000 // len(indexes)
    return votes.most_common(1)[0][0] if votes else _most_similar(lines, run)


def _most_similar(lines: list[bytes], run: list[bytes]) -> int | None:
    from rapidfuzz import fuzz, process

    longest = max(run, key=len)
    best = process.extractOne(
        longest.strip()[:200],
        [line.strip()[:200] for line in lines],
        scorer=fuzz.ratio,
        score_cutoff=50,
    )
    return max(0, best[2] - run.index(longest)) if best else None


def _normalize_anchor(chunk: Chunk) -> Chunk:
    """Makes an insertion's anchor its context, and drops one that repeats the first old line."""
    if chunk.anchor is None or chunk.at_end:
        return chunk
    if not chunk.old:
        return Chunk([b" " + chunk.anchor, *chunk.lines])
    repeated = chunk.old[0].strip() == chunk.anchor.strip()
    return Chunk(chunk.lines) if repeated else chunk


def _place(finder: Finder, number: int, chunk: Chunk, cursor: int) -> Placement:
    anchor_view = None
    if chunk.anchor:
        anchored = finder.find([chunk.anchor], cursor)
        if not anchored:
            raise _mismatch(finder, f"the '@@' line of chunk {number}", [chunk.anchor])
        cursor, anchor_view = anchored[0] + 1, anchored[1]
    old = chunk.old
    last = len(finder.lines) - len(old)
    if found := finder.find(old, max(cursor, last) if chunk.at_end or not old else cursor):
        return Placement(number, chunk, *found, anchor_view)
    if trimmed := _without_blank_tail(chunk):
        return _place(finder, number, _normalize_anchor(trimmed), cursor - bool(anchor_view))
    raise _mismatch(finder, f"chunk {number}", old)


def _without_blank_tail(chunk: Chunk) -> Chunk | None:
    """Models leave blank lines between chunks, and see one after a file's last newline."""
    lines = list(chunk.lines)
    while lines and lines[-1] == b" ":
        lines.pop()
    return replace(chunk, lines=lines) if lines != chunk.lines else None


def _refuse_ambiguity(placed: list[Placement], limit: int) -> None:
    """Each chunk is as early as it can be, so any other way moves one toward its successor."""
    for placement in reversed(placed):
        if others := list(islice(_later_starts(placement, limit), _SHOWN_LINES)):
            starts = ", ".join(str(start + 1) for start in [placement.start, *others])
            more = " and maybe more" if len(others) == _SHOWN_LINES else ""
            raise PatchError(
                f"chunk {placement.number} fits at lines {starts}{more}. "
                "Add context lines, or '@@ ' and a unique line above the change."
            )
        limit = placement.start
        if placement.anchor_view and placement.chunk.anchor:
            limit = placement.anchor_view.find_last(placement.chunk.anchor, limit)


def _later_starts(placement: Placement, limit: int) -> Iterator[int]:
    chunk, start = placement.chunk, placement.start
    while True:
        if placement.anchor_view and chunk.anchor:
            start = placement.anchor_view.find([chunk.anchor], start, limit)
        if start < 0 or (start := placement.view.find(chunk.old, start + 1, limit)) < 0:
            return
        yield start


def _mismatch(finder: Finder, subject: str, run: list[bytes]) -> PatchError:
    if found := finder.find(run, 0):
        return PatchError(
            f"{subject} fits at line {found[0] + 1}, which is too early. Chunks go in file order, "
            "without overlap, below their '@@' line; '*** End of File' means the very end."
        )
    return not_found(finder.lines, subject, run)


def not_found(lines: list[bytes], subject: str, run: list[bytes]) -> PatchError:
    """The error for lines that the file does not hold. It shows those that are most like them."""
    start = _nearest(lines, run)
    if start is None:
        return PatchError(f"{subject} is not in the file, nor anything like: {_show(run[0])}")
    pairs = zip(run, lines[start:], strict=False)
    same = [sought.strip() == line.strip() for sought, line in pairs]
    offset = min([*same, False].index(False), len(run) - 1)
    first = max(0, start + offset - 2)
    shown = enumerate(lines[first : first + _SHOWN_LINES], first + 1)
    return PatchError(
        f"{subject} is not in the file. It expects:\n{_show(run[offset])}\nNearest lines:\n"
        + "\n".join(f"{number}:{_show(line)}" for number, line in shown)
    )


def _show(line: bytes) -> str:
    if len(line) > _SHOWN_COLUMNS:
        line = to_word_end(b" " + line[:_SHOWN_COLUMNS], _SHOWN_COLUMNS + 1)[1:] + b"..."
    return line.decode(errors="replace")
